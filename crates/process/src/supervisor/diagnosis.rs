//! Turns what is known of a failed process into a cause. It names nothing without evidence.

use std::time::Duration;

use paceline_model::libraries::{KNOWN_ERRORS, PEER_ERRORS, WORKER_KILLED, WORKER_OUT_OF_SHM};
use paceline_model::{Failure, FailureKind, exit_code, text};

use crate::host::shm::Space;
use crate::sys::{self, Exit, Signal};

const LINES_QUOTED: usize = 15;

const MORE_MEMORY: &str =
    "raise the pod's memory limit, or use a smaller batch or fewer loader workers; /dev/shm counts too";
const INSTALL_IT: &str = "install it in the image, or with --setup 'pip install NAME'";
const MORE_SHM: &str = "mount a larger /dev/shm: an emptyDir with `medium: Memory`, or docker's --shm-size";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Exception {
    /// Such as "ValueError: boom".
    pub summary: String,
    pub traceback: String,
    /// Since the attempt started.
    pub after: Duration,
}

impl Exception {
    /// What Python exits with after it.
    pub(super) fn exit_code(&self) -> u8 {
        self.summary.strip_prefix("SystemExit: ").and_then(|code| code.parse().ok()).unwrap_or(1)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Evidence {
    /// Absent for a process that raised and then did not exit, or whose launcher has not told.
    pub exit: Option<Exit>,
    pub exception: Option<Exception>,
    pub last_output: String,
    /// The cgroup's count of out-of-memory kills rose during this attempt.
    pub oom_killed: bool,
    pub shm: Option<Space>,
}

/// The cause, without the machine, the process or the attempt.
pub(super) fn diagnose(evidence: &Evidence) -> Failure {
    let lines: Vec<&str> = evidence.last_output.lines().filter(|line| !line.trim().is_empty()).collect();
    let last_lines = lines.get(lines.len().saturating_sub(LINES_QUOTED)..).unwrap_or_default().join("\n");
    let (code, signal) = match evidence.exit {
        Some(Exit::Code(code)) => (Some(code), None),
        Some(Exit::Signal(signal)) => (None, Some(signal)),
        None => (None, None),
    };
    // A shell passes on its child's death as 128 + the signal.
    let died_of =
        signal.or(code.and_then(|code| code.checked_sub(128)).filter(|signal| (1..32).contains(signal)));
    let died_by = |expected: Signal| died_of == Some(expected as u8);
    let ending = match (code, died_of.map(sys::signal_name)) {
        (Some(code), Some(name)) => format!("exited with code {code}, as a shell does after {name}"),
        (Some(code), None) => format!("exited with code {code}"),
        (None, Some(name)) => format!("was killed by {name}"),
        (None, None) if evidence.exception.is_some() => "did not exit".into(),
        (None, None) => "ended under its launcher, with no exception".into(),
    };

    let (mut kind, mut summary, detail, said) = match &evidence.exception {
        Some(raised) => (
            FailureKind::Exception,
            format!("{} (then {ending})", text::line(&raised.summary, 700)),
            &raised.traceback,
            &raised.summary,
        ),
        None if died_of.is_some() => (FailureKind::Killed, ending, &last_lines, &last_lines),
        None if matches!(code, Some(exit_code::CANNOT_RUN | exit_code::NOT_FOUND)) => (
            FailureKind::CannotRun,
            format!("{ending}: a command was not found, or cannot be run"),
            &last_lines,
            &last_lines,
        ),
        None => (FailureKind::Exited, ending, &last_lines, &last_lines),
    };
    let says = |marks: &[&str]| marks.iter().any(|mark| said.contains(mark));
    // What a process printed before somebody killed it is not why it died.
    let is_known = evidence.exit.is_some() || evidence.exception.is_some();
    let ended_itself =
        is_known && kind != FailureKind::CannotRun && (died_of.is_none() || died_by(Signal::SIGABRT));

    let full_shm = evidence.shm.filter(|space| space.free < space.size / 20);
    let explanation = if evidence.oom_killed && (died_by(Signal::SIGKILL) || says(WORKER_KILLED)) {
        Some(("the pod is out of memory".into(), MORE_MEMORY))
    } else if let Some(space) = full_shm.filter(|_| died_by(Signal::SIGBUS) || says(WORKER_OUT_OF_SHM)) {
        Some((format!("/dev/shm is full, at {}", text::bytes(space.size)), MORE_SHM))
    } else if ended_itself && said.lines().last().is_some_and(|line| line.contains(": No module named")) {
        // Only as the last word: libraries often say it of a module that they can do without.
        Some(("a Python module is missing".into(), INSTALL_IT))
    } else {
        KNOWN_ERRORS
            .iter()
            .find(|(marks, ..)| ended_itself && says(marks))
            .map(|(_, name, hint)| (name.to_string(), *hint))
    };
    if let Some((name, _)) = &explanation {
        summary = format!("{name}: {summary}");
    } else if ended_itself && says(PEER_ERRORS) {
        kind = FailureKind::PeerError;
    }
    let meant = evidence.exception.as_ref().filter(|_| evidence.exit.is_none()).map(Exception::exit_code);
    let failure = Failure { exit_code: code.or(meant), signal, ..Failure::new(kind, None, summary) };
    failure.with_detail(detail).with_hint(explanation.map_or("", |(_, hint)| hint))
}

#[cfg(test)]
mod tests {
    use super::FailureKind::{CannotRun, Exception, Exited, Killed, PeerError};
    use super::*;

    fn died(exit: Exit, output: &str) -> Evidence {
        Evidence { exit: Some(exit), last_output: output.into(), ..Evidence::default() }
    }

    fn raised(summary: &str) -> Evidence {
        let exception =
            super::Exception { summary: summary.into(), traceback: "trace".into(), after: Duration::ZERO };
        Evidence { exception: Some(exception), ..died(Exit::Code(1), "") }
    }

    #[test]
    fn causes_are_named_on_evidence_and_only_then() {
        let (kill, bus, abort) = (Exit::Signal(9), Exit::Signal(7), Exit::Signal(6));
        let shm = |free| Some(Space { size: 64 << 20, free });
        for (evidence, kind, summary) in [
            (died(kill, ""), Killed, "was killed by SIGKILL"),
            (died(kill, "CUDA out of memory, retrying"), Killed, "was killed by SIGKILL"),
            (
                Evidence { oom_killed: true, ..died(kill, "") },
                Killed,
                "the pod is out of memory: was killed by SIGKILL",
            ),
            (Evidence { oom_killed: true, ..died(Exit::Code(3), "") }, Exited, "exited with code 3"),
            (
                Evidence { shm: shm(0), ..died(bus, "") },
                Killed,
                "/dev/shm is full, at 64 MiB: was killed by SIGBUS",
            ),
            (Evidence { shm: shm(60 << 20), ..died(bus, "") }, Killed, "was killed by SIGBUS"),
            (died(Exit::Code(137), ""), Killed, "exited with code 137, as a shell does after SIGKILL"),
            (died(abort, "Watchdog caught collective operation timeout"), PeerError, "was killed by SIGABRT"),
            (died(Exit::Code(127), ""), CannotRun, "exited with code 127: a command was not found"),
            (died(Exit::Code(1), "note: No module named apex\nloss is NaN"), Exited, "exited with code 1"),
            (raised("ValueError: boom"), Exception, "ValueError: boom (then exited with code 1)"),
            (Evidence { exit: None, ..raised("E") }, Exception, "E (then did not exit)"),
            (raised("RuntimeError: Connection reset by peer"), PeerError, "RuntimeError"),
            (raised("DistNetworkError: Address already in use"), Exception, "a port is in use: "),
            (raised("OutOfMemoryError: CUDA out of memory."), Exception, "the GPU is out of memory: "),
            (raised("ModuleNotFoundError: No module named 'x'"), Exception, "a Python module is missing: "),
        ] {
            let failure = diagnose(&evidence);
            assert!(failure.kind == kind && failure.summary.starts_with(summary), "{failure:?}");
            let explained = summary.contains(": was") || summary.ends_with(": ");
            assert_eq!(!failure.hint.is_empty(), explained, "{failure:?}");
        }
    }
}

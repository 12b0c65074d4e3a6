//! Turns what is known of a failed process into a cause. It names nothing without evidence.

use std::time::Duration;

use paceline_model::libraries::{
    self, BACKTRACE, FAILED_WRITES, IN_SHM, KNOWN_ERRORS, NO_SHM, NO_SPACE, OWN_ERRORS, PEER_ERRORS,
    WORKER_BUS_ERROR, WORKER_KILLED,
};
use paceline_model::{
    Failure, FailureKind, Footprint, Memory, OUT_OF_MEMORY, SHM_IS_MEMORY, exit_code, text,
};
use paceline_plan::reports::{self, Crash};

use crate::host::space::Space;
use crate::output::without_colours;
use crate::sys::{self, Exit, Signal};

const LINES_QUOTED: usize = 15;

const MORE_MEMORY: &str =
    "raise the pod's memory limit, or use a smaller batch or fewer loader workers; /dev/shm counts too";
const INSTALL_IT: &str = "install it in the image, or with --setup 'pip install NAME'";
const MORE_SHM: &str = "mount a larger /dev/shm: an emptyDir with `medium: Memory` and a higher memory limit, or docker's --shm-size";
const MORE_DISK: &str = "remove old checkpoints, or use a larger volume";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Exception {
    /// What Python exits with after it.
    pub code: u8,
    /// Such as "ValueError: boom". It may have many lines.
    pub summary: String,
    pub traceback: String,
    /// Since the attempt started.
    pub after: Duration,
}

impl Exception {
    /// PyTorch colours some of its messages, even where there is no terminal.
    pub(super) fn new(code: u8, summary: String, traceback: String, after: Duration) -> Self {
        let [summary, traceback] = [summary, traceback].map(|text| without_colours(text.into()).into_owned());
        Self { code, summary, traceback, after }
    }

    pub(super) fn headline(&self) -> String {
        reports::headline(&self.summary, &self.traceback)
    }

    pub(super) fn is_peers(&self) -> bool {
        is_peers(&self.summary)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Evidence {
    /// Absent for a process that has yet to exit, or that went without a word and whose parent has not told.
    pub exit: Option<Exit>,
    pub exception: Option<Exception>,
    pub crash: Option<Crash>,
    pub last_output: String,
    /// The cgroup's count of out-of-memory kills rose during this attempt.
    pub oom_killed: bool,
    pub shm: Option<Space>,
    pub memory: Option<Memory>,
    /// Where each is mounted.
    pub full_disks: Vec<String>,
}

fn has_any(text: &str, marks: &[&str]) -> bool {
    marks.iter().any(|mark| text.contains(mark))
}

fn is_peers(error: &str) -> bool {
    has_any(error, PEER_ERRORS) && !has_any(error, OWN_ERRORS)
}

impl Evidence {
    fn last_lines(&self) -> String {
        let says_something = |line: &&str| !line.trim().is_empty() && !has_any(line, BACKTRACE);
        let lines = Vec::from_iter(self.last_output.lines().filter(says_something));
        lines.get(lines.len().saturating_sub(LINES_QUOTED)..).unwrap_or_default().join("\n")
    }

    fn died_of(&self) -> Option<u8> {
        match self.exit {
            Some(Exit::Signal(signal)) => Some(signal),
            // A shell passes on its child's death as 128 + the signal.
            Some(Exit::Code(code)) => code.checked_sub(128).filter(|signal| (1..32).contains(signal)),
            None => self.crash.as_ref().map(|crash| crash.signal as u8),
        }
    }

    fn died_by(&self, signal: Signal) -> bool {
        self.died_of() == Some(signal as u8)
    }

    /// It is not known to have been killed by anything else.
    fn has_vanished(&self) -> bool {
        self.exit.is_none() && self.exception.is_none() && self.crash.is_none()
    }

    /// Whether it is worth looking for a dump of its stack.
    pub(super) fn may_have_crashed(&self) -> bool {
        self.exception.is_none()
            && (self.has_vanished() || self.died_of().is_some())
            && !self.died_by(Signal::SIGKILL)
    }

    /// Whether it is worth looking for a full disk.
    pub(super) fn has_failed_to_write(&self) -> bool {
        has_any(&self.error(), FAILED_WRITES)
    }

    fn abort_message(&self) -> Option<&str> {
        reports::abort_message(&self.last_output).filter(|_| self.died_by(Signal::SIGABRT))
    }

    /// The process's own account of its end. What it printed before somebody killed it is not why it died.
    fn error(&self) -> String {
        match (&self.exception, self.abort_message()) {
            (Some(raised), _) => format!("{}\n{}", raised.summary, raised.headline()),
            _ if self.has_vanished() || (self.died_of().is_some() && !self.died_by(Signal::SIGABRT)) => {
                String::new()
            }
            (None, Some(message)) => message.into(),
            (None, None) => self.last_lines(),
        }
    }

    fn ending(&self) -> String {
        let ending = match (self.exit, self.died_of().map(sys::signal_name)) {
            (Some(Exit::Code(code)), Some(name)) => {
                format!("exited with code {code}, as a shell does after {name}")
            }
            (Some(Exit::Code(code)), None) => format!("exited with code {code}"),
            (_, Some(name)) => format!("was killed by {name}"),
            (_, None) => "died without exiting, so it was probably killed".into(),
        };
        let crash = self.crash.as_ref().filter(|crash| self.died_by(crash.signal));
        match (self.abort_message(), crash.and_then(|crash| libraries::own_frame(&crash.frames))) {
            // It comes from another thread, so where Python stood says little.
            (Some(message), _) => format!("{ending}: {}", reports::headline(message, "")),
            (None, Some(frame)) => format!("{ending} at {frame}"),
            (None, None) => ending,
        }
    }

    /// A loader's files go with its workers, so /dev/shm may be empty again by the time that we look.
    fn names_shm(&self, error: &str) -> bool {
        let traceback = self.exception.iter().flat_map(|raised| raised.traceback.lines().rev().take(3));
        let is_in_shm = traceback.chain([error]).any(|text| has_any(text, IN_SHM));
        error.contains(NO_SHM) || (error.contains(NO_SPACE) && is_in_shm)
    }

    /// A name for what went wrong, and what to try.
    fn explanation(&self) -> Option<(String, &'static str)> {
        let error = self.error();
        let shm_size = self.shm.map(|space| format!(", at {}", text::bytes(space.size))).unwrap_or_default();
        let is_shm_full = self.shm.is_some_and(|space| space.free < space.size / 20)
            && (self.died_by(Signal::SIGBUS) || has_any(&error, &["Bus error", NO_SPACE]));
        let was_killed =
            self.died_by(Signal::SIGKILL) || self.has_vanished() || has_any(&error, WORKER_KILLED);
        let footprint = self.memory.zip(self.shm);
        let footprint =
            footprint.map(|(memory, shm)| Footprint { memory, shm: shm.size.saturating_sub(shm.free) });
        if self.oom_killed && was_killed {
            Some(match footprint.filter(|it| it.is_mostly_shm()).map(|it| text::bytes(it.shm)) {
                Some(shm) => (format!("{OUT_OF_MEMORY}, as /dev/shm holds {shm}"), SHM_IS_MEMORY),
                None => (OUT_OF_MEMORY.into(), MORE_MEMORY),
            })
        } else if is_shm_full || self.names_shm(&error) {
            Some((format!("/dev/shm is full{shm_size}"), MORE_SHM))
        } else if error.contains(WORKER_BUS_ERROR) {
            Some((format!("/dev/shm was probably full{shm_size}"), MORE_SHM))
        } else if self.has_failed_to_write() && !self.full_disks.is_empty() {
            Some((format!("the file system at {} is full", self.full_disks.join(" or ")), MORE_DISK))
        } else if error.contains(NO_SPACE) {
            Some(("a disk is full".into(), MORE_DISK))
        } else if self.has_failed_to_write() {
            Some(("a write failed".into(), "check the free space and the quota where it saves"))
        } else if error.lines().last().is_some_and(|line| line.contains(": No module named")) {
            // Only as the last word: libraries often say it of a module that they can do without.
            Some(("a Python module is missing".into(), INSTALL_IT))
        } else {
            let known = KNOWN_ERRORS.iter().find(|(marks, ..)| has_any(&error, marks));
            known.map(|(_, name, hint)| (name.to_string(), *hint))
        }
    }
}

/// The cause, without the machine, the process or the attempt.
pub(super) fn diagnose(evidence: &Evidence) -> Failure {
    let (code, signal) = match evidence.exit {
        Some(Exit::Code(code)) => (Some(code), None),
        Some(Exit::Signal(signal)) => (None, Some(signal)),
        None => (evidence.exception.as_ref().map(|exception| exception.code), evidence.died_of()),
    };
    let (mut kind, mut summary) = match &evidence.exception {
        Some(raised) => (FailureKind::Exception, raised.headline()),
        None if evidence.died_of().is_some() || evidence.has_vanished() => {
            (FailureKind::Killed, evidence.ending())
        }
        None if matches!(code, Some(exit_code::CANNOT_RUN | exit_code::NOT_FOUND)) => (
            FailureKind::CannotRun,
            format!("{}: a command was not found, or cannot be run", evidence.ending()),
        ),
        None => (FailureKind::Exited, evidence.ending()),
    };
    let explanation = evidence.explanation().filter(|_| kind != FailureKind::CannotRun);
    if let Some((name, _)) = &explanation {
        summary = format!("{name}: {summary}");
    } else if kind != FailureKind::CannotRun && is_peers(&evidence.error()) {
        kind = FailureKind::PeerError;
    }
    let detail = match (&evidence.exception, &evidence.crash) {
        (Some(raised), _) => raised.traceback.clone(),
        (None, Some(crash)) if !crash.frames.is_empty() => {
            format!("{}\nPython was at:\n    {}", evidence.last_lines(), crash.frames.join("\n    "))
        }
        (None, _) => evidence.last_lines(),
    };
    let failure = Failure { exit_code: code, signal, ..Failure::new(kind, None, summary) };
    failure
        .with_traceback(detail.trim_start_matches('\n'))
        .with_hint(explanation.map_or("", |(_, hint)| hint))
}

#[cfg(test)]
mod tests {
    use super::FailureKind::{CannotRun, Exception, Exited, Killed, PeerError};
    use super::*;

    fn died(exit: Exit, output: &str) -> Evidence {
        Evidence { exit: Some(exit), last_output: output.into(), ..Evidence::default() }
    }

    fn raised(summary: &str) -> Evidence {
        let exception = super::Exception {
            code: 1,
            summary: summary.into(),
            traceback: "trace".into(),
            after: Duration::ZERO,
        };
        Evidence { exception: Some(exception), ..died(Exit::Code(1), "") }
    }

    /// As NCCL's watchdog ends a process.
    fn watchdog(message: &str) -> Evidence {
        let frame =
            |number| format!("frame #{number}: {} + 0x96 (0x7f in libc10.so)\n", "c10::Error".repeat(15));
        let backtrace =
            format!("Exception raised from f at a.cpp:1:\n{}\n", String::from_iter((0..10).map(frame)));
        let message =
            format!("[PG 0 Rank 2] Process group watchdog thread terminated with exception: {message}");
        died(Exit::Signal(6), &format!("terminate called\n  what():  {message}\n{backtrace}{backtrace}"))
    }

    #[test]
    fn an_abort_of_nccl_is_a_peers_error_unless_the_gpu_itself_failed() {
        for (message, kind, name) in [
            ("[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)", PeerError, ""),
            ("NCCL error: remote process exited or there was a network error", PeerError, ""),
            ("CUDA error: an illegal memory access was encountered", Killed, ""),
            ("NCCL error: unhandled cuda error, NCCL version 2.21.5", Killed, ""),
            ("CUDA error: uncorrectable ECC error encountered", Killed, "the GPU is faulty: "),
        ] {
            let failure = diagnose(&watchdog(message));
            assert_eq!(
                (failure.kind, failure.summary),
                (kind, format!("{name}was killed by SIGABRT: {message}"))
            );
            assert!(!failure.detail.contains("frame #"));
        }
    }

    #[test]
    fn an_error_about_shared_memory_names_it_even_when_it_is_empty_again() {
        for (error, name) in [
            (
                "unable to allocate shared memory(shm) for file </torch_1_2_0>: Success (0)",
                "/dev/shm is full",
            ),
            ("unable to write to file </torch_1_2_0>: No space left on device (28)", "/dev/shm is full"),
            ("[Errno 28] No space left on device: '/dev/shm/cache'", "/dev/shm is full"),
            ("DataLoader worker (pid 7) is killed by signal: Bus error.", "/dev/shm was probably full"),
            ("unable to open shared memory object </torch_1_2_0>: Too many open files", "the process has"),
            ("[Errno 28] No space left on device: '/data/last.pt'", "a disk is full"),
        ] {
            let shm = Some(Space { size: 64 << 20, free: 64 << 20 });
            let failure = diagnose(&Evidence { shm, ..raised(error) });
            assert!(failure.summary.starts_with(name), "{failure:?}");
        }
    }

    #[test]
    fn causes_are_named_on_evidence_and_only_then() {
        let (kill, bus, abort) = (Exit::Signal(9), Exit::Signal(7), Exit::Signal(6));
        let shm = |free| Some(Space { size: 64 << 20, free });
        for (evidence, kind, summary) in [
            (died(kill, ""), Killed, "was killed by SIGKILL"),
            (died(Exit::Code(1), "uncorrectable ECC errors: 0\nno config"), Exited, "exited with code 1"),
            (
                died(
                    abort,
                    "  what():  [enforce fail at /build/gloo/pair.cc:464] op.preamble.length <= op.nbytes. 8 vs 4",
                ),
                Killed,
                "the ranks' collectives do not match: was killed by SIGABRT: op.preamble.length <= op.nbytes. 8 vs 4",
            ),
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
            (
                died(abort, "due to timeout - timeout watchdog detected operation timeout"),
                PeerError,
                "was killed",
            ),
            (died(abort, "due to error - nccl hit async error: unhandled cuda error"), Killed, "was killed"),
            (died(Exit::Code(127), ""), CannotRun, "exited with code 127: a command was not found"),
            (died(Exit::Code(1), "note: No module named apex\nloss is NaN"), Exited, "exited with code 1"),
            (raised("ValueError: boom"), Exception, "ValueError: boom"),
            (Evidence { exit: None, ..raised("E") }, Exception, "E"),
            (raised("RuntimeError: Connection reset by peer"), PeerError, "RuntimeError"),
            (raised("DistNetworkError: Address already in use"), Exception, "a port is in use: "),
            (raised("OutOfMemoryError: CUDA out of memory."), Exception, "the GPU is out of memory: "),
            (Evidence::default(), Killed, "died without exiting"),
            (
                raised("OSError: [Errno 24] Too many open files"),
                Exception,
                "the process has too many open files: ",
            ),
            (raised("OSError: [Errno 28] No space left on device"), Exception, "a disk is full: "),
            (raised("RuntimeError: unexpected pos 704 vs 598"), Exception, "a write failed: "),
            (
                Evidence {
                    full_disks: vec!["/data".into()],
                    ..raised("RuntimeError: unexpected pos 704 vs 598")
                },
                Exception,
                "the file system at /data is full: ",
            ),
            (raised("ModuleNotFoundError: No module named 'x'"), Exception, "a Python module is missing: "),
        ] {
            let failure = diagnose(&evidence);
            assert!(failure.kind == kind && failure.summary.starts_with(summary), "{failure:?}");
            let explained = summary.contains(": was") || summary.ends_with(": ");
            assert_eq!(!failure.hint.is_empty(), explained, "{failure:?}");
        }
    }
}

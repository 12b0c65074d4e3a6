//! The job's course, as every agent logs it.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Hello, Ledger, Span};

use super::{Action, Severity};

const SOONEST_CHANGE: Duration = Duration::from_secs(1);
const REPEATS: usize = 3;
const REMINDER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Narrator {
    last_wait: Option<(Instant, String)>,
    /// The last attempt that went on without this machine.
    left_out_of: Option<u32>,
}

impl Narrator {
    /// Says what is awaited when that changes, and now and then when it does not.
    pub(super) fn waiting(&mut self, now: Instant, text: String) -> Option<Action> {
        if let Some((at, said)) = &self.last_wait
            && now < *at + if *said == text { REMINDER } else { SOONEST_CHANGE }
        {
            return None;
        }
        self.last_wait = Some((now, text.clone()));
        Some(Action::Log(Severity::Info, text))
    }

    pub(super) fn standing_by(&mut self, ledger: &Ledger) -> Option<Action> {
        let attempt =
            ledger.attempt().filter(|&attempt| self.left_out_of.replace(attempt) != Some(attempt))?;
        Some(Action::Log(Severity::Info, format!("standing by while attempt {attempt} runs")))
    }

    pub(super) fn done_waiting(&mut self) {
        self.last_wait = None;
    }
}

/// Names no failure yet: the first cause is known only when every machine has stopped.
pub(super) fn stopping(cause: &Failure) -> Action {
    let text = match cause.kind {
        _ if cause.lets_trainers_save() => {
            format!("asking the trainers to save and stop: {}", cause.headline())
        }
        FailureKind::Hang => "stopping: the job hangs".into(),
        _ => "stopping after a failure in the job".into(),
    };
    Action::Log(Severity::Info, text)
}

/// It may yet turn out to follow from a failure elsewhere.
pub(super) fn failed_here(failure: &Failure) -> Action {
    let process = failure.process().unwrap_or("a process".into());
    Action::Log(Severity::Info, format!("stopping after {process} failed here"))
}

/// What there is to say of an attempt that has ended since the ledger of `hello`.
pub(super) fn attempt_ended(hello: &Hello, after: &Ledger, is_task: bool) -> Vec<Action> {
    let (before, max_restarts) = (&hello.ledger, hello.policy.max_restarts);
    let Some(cause) = after.failures.last().filter(|&cause| before.failures.last() != Some(cause)) else {
        return Vec::new();
    };
    // The verdict names the cause of the last.
    let outcome = cause.attempt.filter(|_| after.verdict.is_none()).map(|attempt| {
        let free = |what| format!("{what}, which does not count as a restart");
        let (severity, what) = match cause.kind {
            // Whether the scheduler cancelled, requeued or timed out the job, the signal is the same.
            FailureKind::Preempted if is_task => (Severity::Warning, "was stopped".into()),
            FailureKind::Preempted => (Severity::Warning, free("was preempted")),
            FailureKind::Resized | FailureKind::Replaced => (Severity::Info, free("was ended")),
            _ if cause.unreadable.is_some() && after.restarts == before.restarts => {
                (Severity::Warning, free("failed to load a checkpoint"))
            }
            _ => (Severity::Warning, format!("failed (restart {} of {max_restarts})", after.spent)),
        };
        (severity, format!("attempt {attempt} {what}: {cause}"))
    });
    // Only an exception says enough to be known as the same failure.
    let is_same = |other: &&Failure| other.kind == FailureKind::Exception && other.summary == cause.summary;
    let repeated = (after.failures.iter().rev().take_while(is_same).count() >= REPEATS).then(|| {
        format!("the last {REPEATS} attempts had the same failure, so restarting is unlikely to help")
    });
    let killed_save =
        after.account.spans.iter().rfind(|span| span.ended.is_some()).and_then(Span::killed_save);
    let warnings = repeated.into_iter().chain(killed_save).map(|text| (Severity::Warning, text));
    outcome.into_iter().chain(warnings).map(|(severity, text)| Action::Log(severity, text)).collect()
}

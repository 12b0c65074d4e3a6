//! The job's course, as every agent logs it.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Ledger};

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
    Action::Log(
        Severity::Info,
        format!("stopping after {} failed here", failure.process().as_deref().unwrap_or("a process")),
    )
}

/// The first cause of an attempt that the job will get over.
pub(super) fn attempt_ended(before: &Ledger, after: &Ledger, max_restarts: u32) -> Option<Action> {
    let cause = after.failures.last().filter(|&cause| before.failures.last() != Some(cause))?;
    let attempt = cause.attempt.filter(|_| after.verdict.is_none())?;
    let text = match cause.kind {
        FailureKind::Preempted => {
            format!("attempt {attempt} was preempted, which spends no restart: {cause}")
        }
        FailureKind::Resized => {
            return Some(Action::Log(
                Severity::Info,
                format!("attempt {attempt} was ended, which spends no restart: {cause}"),
            ));
        }
        _ => format!("attempt {attempt} failed (restart {} of {max_restarts}): {cause}", after.spent),
    };
    Some(Action::Log(Severity::Warning, text))
}

/// Only an exception says enough to be known as the same failure.
pub(super) fn repeated(before: &Ledger, after: &Ledger) -> Option<Action> {
    let cause = after.failures.last().filter(|&cause| before.failures.last() != Some(cause))?;
    let is_same = |other: &&Failure| other.kind == FailureKind::Exception && other.summary == cause.summary;
    (after.failures.iter().rev().take_while(is_same).count() >= REPEATS).then(|| {
        let text =
            format!("the last {REPEATS} attempts had the same failure, so restarting is unlikely to help");
        Action::Log(Severity::Warning, text)
    })
}

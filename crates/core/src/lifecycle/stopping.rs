//! A stop: the monitors collect evidence, ranks that listen save, and then the processes are signalled.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Occasion, Stage, saving};

use super::{Action, Lifecycle, Work};

/// Longer than any one monitor may take.
const COLLECT_WITHIN: Duration = Duration::from_secs(11);

/// How long before SIGKILL the last stacks are taken.
const LAST_STACKS_TAKE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug)]
pub(super) struct Halt {
    pub deadline: Instant,
    /// The services are included.
    pub complete: bool,
    /// The signal waits until the ranks have saved on a call.
    pub awaits_save: bool,
    /// When the collect stage began, while it lasts.
    collecting_since: Option<Instant>,
    /// The grace is long enough to take the stacks near its end, and that has yet to be done.
    wants_last_stacks: bool,
}

impl Lifecycle {
    pub(super) fn stop(&mut self, now: Instant) {
        // Trainers that are saving keep the time that they were given.
        let saving = self.halt.is_some() && self.state.stage == Stage::Training;
        let grace = match self.rules.restart_grace {
            _ if saving => self.rules.shutdown_grace,
            Duration::ZERO => Duration::ZERO,
            grace => grace + self.save_requests.rescue_time,
        };
        self.halt(now, grace, true);
    }

    /// Of the failure that the attempt is being stopped for.
    pub fn failure(&self) -> Option<FailureKind> {
        self.state.cause.as_ref().filter(|cause| !cause.lets_trainers_save()).map(|cause| cause.kind)
    }

    /// Begins a stop, widens it to the services, or brings its deadline forward.
    pub(super) fn halt(&mut self, now: Instant, grace: Duration, complete: bool) {
        let (before, is_attempt) = (self.halt, self.work == Work::Attempt);
        if self.work == Work::None
            || before.is_some_and(|before| before.complete && complete && !grace.is_zero())
        {
            return;
        }
        let complete = complete || !is_attempt || before.is_some_and(|before| before.complete);
        let deadline = before.map_or(now + grace, |before| before.deadline.min(now + grace));
        if before.is_some_and(|before| (before.complete, before.deadline) == (complete, deadline)) {
            return;
        }
        // Trainers that were to be asked to save get that signal, and not the next.
        self.collected(now, None);
        let awaits_save =
            !complete && !grace.is_zero() && before.map_or(self.state.listens, |it| it.awaits_save);
        let collecting_since = (before.is_none() && is_attempt).then_some(now);
        let wants_last_stacks = is_attempt && deadline > now + LAST_STACKS_TAKE;
        self.halt = Some(Halt { deadline, complete, awaits_save, collecting_since, wants_last_stacks });
        if complete && is_attempt {
            self.state.stage = Stage::Stopping;
        }
        if let Some(started) = self.started.as_mut().filter(|_| collecting_since.is_some()) {
            started.lasted = Some(now.saturating_duration_since(started.since));
            let occasion = match &self.state.cause {
                Some(cause) if cause.may_be_mismatch() => Occasion::Mismatch,
                Some(cause) if !cause.lets_trainers_save() => Occasion::Failure,
                _ => Occasion::Stop,
            };
            return self.actions.push(Action::Collect(occasion));
        }
        self.signal_processes();
    }

    /// A pod's grace period runs on whatever we do, and so does the wait of a machine whose trainers are saving.
    fn has_time_to_collect(&self, halt: Halt) -> bool {
        halt.complete && !self.state.leaving
    }

    pub(super) fn collect_deadline(&self) -> Option<Instant> {
        let halt = self.halt?;
        let end = halt.collecting_since? + COLLECT_WITHIN;
        Some(if self.has_time_to_collect(halt) { end } else { end.min(halt.deadline) })
    }

    /// Ends the collect stage, if that is under way.
    pub(super) fn collected(&mut self, now: Instant, cause: Option<Failure>) {
        let Some(halt @ Halt { collecting_since: Some(since), .. }) = self.halt else { return };
        let took = now.saturating_duration_since(since);
        let deadline = if self.has_time_to_collect(halt) { halt.deadline + took } else { halt.deadline };
        self.halt = Some(Halt { deadline, collecting_since: None, ..halt });
        if let Some(cause) = cause {
            self.found_here(Failure { attempt: self.state.attempt, ..cause });
        }
        self.signal_processes();
    }

    pub(super) fn last_stacks_deadline(&self) -> Option<Instant> {
        let halt = self.halt.filter(|halt| halt.wants_last_stacks && halt.collecting_since.is_none())?;
        halt.deadline.checked_sub(LAST_STACKS_TAKE)
    }

    pub(super) fn log_last_stacks(&mut self) {
        self.halt.iter_mut().for_each(|halt| halt.wants_last_stacks = false);
        self.actions.push(Action::LogLastStacks);
    }

    pub(super) fn save_deadline(&self) -> Option<Instant> {
        let halt = self.halt.filter(|halt| halt.awaits_save)?;
        halt.deadline.checked_sub(saving::reserve(self.rules.shutdown_grace))
    }

    pub(super) fn stop_awaiting_save(&mut self) {
        if let Some(halt) = self.halt.as_mut().filter(|halt| halt.awaits_save) {
            (halt.awaits_save, self.state.listens) = (false, false);
            if halt.collecting_since.is_none() {
                self.signal_processes();
            }
        }
    }

    fn signal_processes(&mut self) {
        let halt = self.halt.filter(|halt| !halt.awaits_save);
        self.actions.extend(halt.map(|Halt { deadline, complete, .. }| match self.work {
            Work::Attempt if complete => Action::Stop { deadline },
            Work::Attempt => Action::Save { deadline },
            Work::Preparing(_) | Work::None => Action::Abort { deadline },
        }));
    }
}

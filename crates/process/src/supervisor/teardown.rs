//! The order of a stop: trainers, then services, then SIGKILL, then a bounded wait.

use std::time::{Duration, Instant};

use paceline_model::saving;

/// A killed process runs none of its own code again, so after this long a job that can need not wait for it.
const STUCK_AFTER: Duration = Duration::from_secs(5);
/// Freeing a large process's memory can take this long. Beyond it, the process is stuck in the kernel.
const KILL_WAIT: Duration = Duration::from_secs(60);

/// What is left of an attempt.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Remaining {
    /// The trainers that we started.
    pub trainers: bool,
    /// Those, or any descendant that is not a service's.
    pub trainer_side: bool,
    pub anything: bool,
    /// A save that was under way when the stop began, or a survivor's.
    pub save: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The stop signal, to each rank's outermost Python process.
    AskToSave,
    /// SIGTERM, to whatever on the trainers' side has had no signal.
    TerminateTrainers,
    TrainersGone,
    TerminateServices,
    SaveKilled,
    Kill,
    Stuck,
    Done,
    GiveUp,
}

#[derive(Debug)]
pub(super) struct Teardown {
    deadline: Instant,
    saving: bool,
    keep_services: bool,
    /// How much of the grace is kept for the signal, when a save holds that back.
    reserve: Duration,
    is_held: bool,
    taken: Vec<Step>,
}

impl Teardown {
    pub(super) fn new(now: Instant, deadline: Instant, saving: bool) -> Self {
        let reserve = saving::reserve(deadline.saturating_duration_since(now));
        Self { deadline, saving, keep_services: saving, reserve, is_held: false, taken: Vec::new() }
    }

    /// Trainers that are saving get no second signal, whatever comes later.
    pub(super) fn revise(&mut self, deadline: Instant, keep_services: bool) {
        if !self.has_killed() {
            self.deadline = self.deadline.min(deadline);
        }
        self.keep_services &= keep_services;
    }

    pub(super) fn is_saving(&self) -> bool {
        self.saving
    }

    pub(super) fn has_killed(&self) -> bool {
        self.taken.contains(&Step::Kill)
    }

    pub(super) fn next_deadline(&self) -> Instant {
        match (self.has_killed(), self.taken.contains(&Step::Stuck)) {
            (false, _) if self.is_held => self.deadline - self.reserve,
            (false, _) => self.deadline,
            (true, false) => self.deadline + STUCK_AFTER,
            (true, true) => self.deadline + KILL_WAIT,
        }
    }

    /// Call it whenever a process ends, and at the deadline.
    pub(super) fn steps(&mut self, now: Instant, remaining: Remaining) -> Vec<Step> {
        self.is_held = remaining.save && self.taken.is_empty() && now + self.reserve < self.deadline;
        if self.is_held {
            return Vec::new();
        }
        let over = !remaining.anything && !self.keep_services;
        let late = now >= self.deadline;
        let due = [
            (Step::AskToSave, self.saving),
            // What a trainer leaves behind may be writing its checkpoint, until the trainer is gone.
            (Step::TerminateTrainers, !self.saving || !remaining.trainers),
            (Step::TrainersGone, !remaining.trainer_side),
            (Step::TerminateServices, !remaining.trainer_side && !self.keep_services && !over),
            (Step::SaveKilled, self.saving && late && remaining.trainer_side),
            (Step::Stuck, self.has_killed() && now >= self.deadline + STUCK_AFTER && !over),
            (Step::GiveUp, self.has_killed() && now >= self.deadline + KILL_WAIT && !over),
            (Step::Done, over),
        ];
        let mut steps: Vec<_> = due
            .into_iter()
            .filter(|(step, due)| *due && !self.taken.contains(step))
            .map(|(step, _)| step)
            .collect();
        if late && !over {
            // Again each time, for any process that was forked just as we looked.
            steps.push(Step::Kill);
            self.deadline = if self.has_killed() { self.deadline } else { now };
        }
        self.taken.extend(steps.iter().filter(|step| !self.taken.contains(step)).collect::<Vec<_>>());
        steps
    }
}

#[cfg(test)]
mod tests {
    use super::Step::*;
    use super::*;

    const ALL: Remaining = Remaining { trainers: true, trainer_side: true, anything: true, save: false };
    const STRAYS: Remaining = Remaining { trainers: false, ..ALL };
    const SERVICES: Remaining = Remaining { trainer_side: false, ..STRAYS };
    const NOTHING: Remaining = Remaining { anything: false, ..SERVICES };
    const GRACE: Duration = Duration::from_secs(10);

    #[test]
    fn services_are_stopped_after_the_last_of_the_trainers_descendants() {
        let now = Instant::now();
        let mut teardown = Teardown::new(now, now + GRACE, false);
        assert_eq!(teardown.steps(now, ALL), [TerminateTrainers]);
        assert_eq!(teardown.steps(now, STRAYS), []);
        assert_eq!(teardown.steps(now, SERVICES), [TrainersGone, TerminateServices]);
        assert_eq!(teardown.steps(now, NOTHING), [Done]);
    }

    #[test]
    fn saving_trainers_get_one_signal_and_keep_their_services() {
        let now = Instant::now();
        let mut teardown = Teardown::new(now, now + GRACE, true);
        assert_eq!(teardown.steps(now, ALL), [AskToSave]);
        assert_eq!(teardown.steps(now, STRAYS), [TerminateTrainers]);
        assert_eq!(teardown.steps(now, SERVICES), [TrainersGone]);
        teardown.revise(now + GRACE, false);
        assert_eq!(teardown.steps(now, SERVICES), [TerminateServices]);
    }

    #[test]
    fn a_save_holds_the_signal_back_until_it_ends_or_the_grace_nearly_has() {
        let (now, saving) = (Instant::now(), Remaining { save: true, ..ALL });
        let mut teardown = Teardown::new(now, now + GRACE, false);
        assert_eq!(teardown.steps(now, saving), []);
        assert_eq!(teardown.steps(now, ALL), [TerminateTrainers]);

        let mut teardown = Teardown::new(now, now + GRACE, true);
        assert_eq!(teardown.steps(now, saving), []);
        assert_eq!(teardown.next_deadline(), now + GRACE - Duration::from_secs(1));
        assert_eq!(teardown.steps(teardown.next_deadline(), saving), [AskToSave]);
        assert_eq!(teardown.next_deadline(), now + GRACE);
    }

    #[test]
    fn the_wait_after_sigkill_is_bounded_and_counts_from_the_kill() {
        let start = Instant::now();
        let mut teardown = Teardown::new(start, start + GRACE, false);
        teardown.steps(start, ALL);
        let woken_late = start + GRACE + 2 * KILL_WAIT;
        assert_eq!(teardown.steps(woken_late, ALL), [Kill]);
        assert_eq!(teardown.steps(teardown.next_deadline(), ALL), [Stuck, Kill]);
        assert_eq!(teardown.next_deadline(), woken_late + KILL_WAIT);
        assert!(teardown.steps(woken_late + KILL_WAIT, ALL).contains(&GiveUp));
    }
}

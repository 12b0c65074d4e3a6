//! The attempt's steps, as its machines tell them, and what they say of how long a silence may be.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use paceline_model::{Account, Steps, Training};

#[derive(Default)]
pub(super) struct Pace {
    pub expects_steps: bool,
    pub steps: Option<Steps>,
    pub bad_loss_step: Option<u64>,
    /// By machine. A rank that got over one bad loss reports a later step if its weights then go bad.
    bad_loss_steps: BTreeMap<u32, u64>,
    /// The count has gone back, as in each epoch, so the numbers do not show what is made again.
    pub counts_anew: bool,
    printed_total: Option<u64>,
    /// Whose word `steps` is. Only that machine can take the count back, as a script that trains twice does.
    speaker: u32,
    /// The machines that train, and have yet to make their first step.
    starting: BTreeSet<u32>,
}

impl Pace {
    pub(super) fn observe(&mut self, machine: u32, training: &Training) {
        self.expects_steps |= training.expects_steps;
        match training.expects_steps && training.steps.is_none() {
            true => self.starting.insert(machine),
            false => self.starting.remove(&machine),
        };
        if let Some(step) = training.bad_loss_step {
            self.bad_loss_step = match self.bad_loss_steps.insert(machine, step) {
                Some(earlier) if earlier != step => self.bad_loss_steps.values().min().copied(),
                _ => Some(self.bad_loss_step.map_or(step, |known| known.min(step))),
            };
        }
        // Often only rank 0 prints its steps or their total, and the hook elsewhere counts ahead of it.
        self.printed_total =
            training.steps.filter(|it| it.is_named).and_then(|it| it.total).or(self.printed_total);
        let standing = |it: &Steps| (it.is_named, it.latest);
        let is_news = |new: &Steps| {
            machine == self.speaker || self.steps.is_none_or(|old| standing(new) > standing(&old))
        };
        if let Some(steps) = training.steps.filter(is_news) {
            self.counts_anew |= machine == self.speaker
                && self.steps.is_some_and(|old| old.is_named == steps.is_named && steps.latest < old.latest);
            (self.steps, self.speaker) = (Some(steps), machine);
        }
        if let Some(steps) = self.steps.as_mut().filter(|it| it.is_named) {
            steps.total = steps.total.or(self.printed_total.filter(|total| steps.latest <= *total));
        }
    }

    /// How long the next step may well take. Until there are two, the way to the first is all that we know.
    pub(super) fn slack(&self, account: &Account) -> Option<Duration> {
        let mut stepped = account.spans.iter().rev().filter(|span| span.first_step.is_some());
        let earlier_start = stepped.find_map(|span| Some(span.first_progress?.saturating_sub(span.started)));
        self.steps.map(|steps| steps.time.map_or(steps.first_after, |time| 3 * time)).or(earlier_start)
    }

    /// If they are this machine's word. Another's were reported a while ago.
    pub(super) fn steps_of(&self, machine: u32) -> Option<Steps> {
        self.steps.filter(|_| machine == self.speaker)
    }

    pub(super) fn have_all_stepped(&self) -> bool {
        self.steps.is_some() && self.starting.is_empty()
    }

    pub(super) fn is_complete(&self) -> bool {
        self.steps.is_some_and(|steps| steps.total.is_some_and(|total| steps.latest >= total))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printed_steps_and_their_total_are_the_jobs_whichever_machine_has_them() {
        let mut pace = Pace::default();
        for (machine, is_named, latest, total, expected) in [
            (1, false, 12, None, (12, None)),
            (0, true, 10, Some(60), (10, Some(60))),
            (1, false, 19, None, (10, Some(60))),
            (2, true, 37, None, (37, Some(60))),
            (0, true, 10, Some(60), (37, Some(60))),
            (2, true, 61, None, (61, None)),
        ] {
            let steps = Some(Steps { is_named, latest, total, ..Steps::default() });
            pace.observe(machine, &Training { steps, ..Training::default() });
            assert_eq!(pace.steps.map(|it| (it.latest, it.total)), Some(expected));
        }
    }
}

//! Where a job's time went. Moments are ages of the job, so no clocks are compared.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::serial::{optional_seconds, seconds};
use crate::{FailureKind, Steps, limits, saving, text};

pub const KILLED_SAVE: &str =
    "the trainers were killed at the end of --shutdown-grace, so their save may be incomplete";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub attempt: u32,
    #[serde(rename = "started_seconds", with = "seconds")]
    pub started: Duration,
    #[serde(rename = "first_progress_seconds", with = "optional_seconds")]
    pub first_progress: Option<Duration>,
    /// When it ceased to be of use: for a hang, that is its last progress.
    #[serde(rename = "ended_seconds", with = "optional_seconds")]
    pub ended: Option<Duration>,
    /// On how many machines trainers were killed while they had been asked to save.
    pub saves_killed: u32,
    pub first_step: Option<u64>,
    pub last_step: Option<u64>,
    /// Of its steps, those that an earlier attempt had made.
    pub steps_redone: u64,
    /// Where a loss that is not finite was first logged.
    pub bad_loss_step: Option<u64>,
    /// It resumed inside an epoch, and could not skip the batches that had been used.
    pub repeats_batches: bool,
}

impl Span {
    /// For people, if there is anything to say.
    pub fn killed_save(&self) -> Option<String> {
        let machines = text::counted(self.saves_killed, "machine");
        (self.saves_killed > 0).then(|| format!("on {machines} {KILLED_SAVE}"))
    }

    /// All that the summary should say of it, besides its cause.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        let repeats = self.repeats_batches.then(|| saving::REPEATED_BATCHES.into());
        self.killed_save().into_iter().chain(repeats)
    }

    /// How long it was starting, and how long running. Steps that it made again are neither.
    pub fn split(&self, now: Duration) -> (Duration, Duration) {
        let end = self.ended.unwrap_or(now).min(now).max(self.started);
        let first_progress = self.first_progress.unwrap_or(end).clamp(self.started, end);
        // The first step belongs to the start.
        let made = self.last_step.unwrap_or(0).saturating_sub(self.first_step.unwrap_or(0));
        let redone = (self.steps_redone.saturating_sub(1) as f64 / made.max(1) as f64).min(1.0);
        (first_progress - self.started, (end - first_progress).mul_f64(1.0 - redone))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Account {
    /// The latest attempts, oldest first.
    pub spans: Vec<Span>,
    /// When the first attempt started.
    pub waited: Duration,
    /// Of the attempts that `spans` no longer has.
    pub earlier_starting: Duration,
    pub earlier_running: Duration,
    pub earlier_steps_redone: u64,
    /// Of the attempts before the latest.
    pub highest_step: u64,
    /// Every first cause so far.
    pub failures: BTreeMap<FailureKind, u32>,
    pub finished: Option<Duration>,
}

/// They add up to the job's age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    /// For the machines, before the first attempt.
    #[serde(rename = "waiting_seconds", with = "seconds")]
    pub waiting: Duration,
    /// From each attempt's start to its first step, or where there are none to its first progress.
    #[serde(rename = "starting_seconds", with = "seconds")]
    pub starting: Duration,
    #[serde(rename = "running_seconds", with = "seconds")]
    pub running: Duration,
    /// From each failure to the next start, and the time of the steps that were made again.
    #[serde(rename = "recovering_seconds", with = "seconds")]
    pub recovering: Duration,
}

impl Times {
    pub fn named(&self) -> [(&'static str, Duration); 4] {
        let Self { waiting, starting, running, recovering } = *self;
        [("waiting", waiting), ("starting", starting), ("running", running), ("recovering", recovering)]
    }

    pub fn total(&self) -> Duration {
        self.named().iter().fold(Duration::ZERO, |sum, (_, part)| sum.saturating_add(*part))
    }

    pub fn lost(&self) -> Duration {
        self.total().saturating_sub(self.running)
    }

    /// The share that was running, to four places.
    pub fn goodput(&self) -> f64 {
        (self.running.div_duration_f64(self.total().max(Duration::from_micros(1))) * 1e4).round() / 1e4
    }
}

impl Account {
    pub fn begin(&mut self, attempt: u32, now: Duration) {
        if self.spans.is_empty() {
            self.waited = now;
        }
        self.highest_step = self.highest_step.max(self.step().unwrap_or(0));
        self.spans.push(Span { attempt, started: now, ..Span::default() });
        // One more than the failures, for the attempt after the last of them.
        for span in self.spans.drain(..self.spans.len().saturating_sub(limits::FAILURES + 1)) {
            let (starting, running) = span.split(now);
            self.earlier_starting += starting;
            self.earlier_running += running;
            self.earlier_steps_redone = self.earlier_steps_redone.saturating_add(span.steps_redone);
        }
    }

    /// The latest that any attempt has made.
    pub fn step(&self) -> Option<u64> {
        self.spans.iter().rev().find_map(|span| span.last_step)
    }

    /// Whether the latest attempt got further than those before it. A job that shows no steps is taken to have.
    pub fn has_got_further(&self, is_relative: bool) -> bool {
        let mut ranges = self.spans.iter().rev().map(|span| span.first_step.zip(span.last_step));
        let Some((first, last)) = ranges.next().flatten() else { return self.highest_step == 0 };
        match ranges.flatten().next() {
            // Relative numbers always rise. An error that comes back shows as the same number of steps, give or take a rank's lag.
            Some((began, ended)) if is_relative => {
                last.saturating_sub(first).abs_diff(ended.saturating_sub(began)) > 1
            }
            // A second training counts from 1 again, and may never reach the first one's numbers.
            Some((began, ended)) if first > began && last > ended => true,
            _ => last > self.highest_step,
        }
    }

    pub fn steps_redone(&self) -> u64 {
        self.spans.iter().fold(self.earlier_steps_redone, |sum, span| sum.saturating_add(span.steps_redone))
    }

    /// When the open attempt's work began, if it has. Where steps are to come, no output counts.
    pub fn start_of_work(
        &self,
        first_progress: Option<Duration>,
        steps: Option<Steps>,
        expects_steps: bool,
    ) -> Option<Duration> {
        let by_output = first_progress.filter(|_| !expects_steps && self.highest_step == 0);
        steps.map(|steps| steps.first_after).or(by_output)
    }

    /// Fills in the open attempt's steps. Call it before [`Self::update`] ends that.
    pub fn update_steps(&mut self, steps: Option<Steps>, bad_loss_step: Option<u64>) {
        let Some((span, steps)) = self.spans.last_mut().filter(|span| span.ended.is_none()).zip(steps) else {
            return;
        };
        // Nothing shows how much such a script lost, so its count goes on.
        let offset = if steps.is_relative { self.highest_step } else { 0 };
        let [first, last] = [steps.first, steps.latest].map(|step| step.saturating_add(offset));
        (span.first_step, span.last_step, span.bad_loss_step) = (Some(first), Some(last), bad_loss_step);
        span.steps_redone = last.min(self.highest_step).saturating_sub(first.saturating_sub(1));
    }

    /// Fills in the open attempt. Both are counted from its start.
    pub fn update(&mut self, first_progress: Option<Duration>, ended: Option<Duration>) {
        if let Some(span) = self.spans.last_mut().filter(|span| span.ended.is_none()) {
            // What a process says as it dies is no progress.
            let first_progress = first_progress.filter(|first| ended.is_none_or(|ended| *first <= ended));
            span.first_progress = first_progress.map(|after| span.started + after);
            span.ended = ended.map(|after| span.started + after);
        }
    }

    pub fn times(&self, now: Duration) -> Times {
        let now = self.finished.unwrap_or(now);
        let waiting = if self.spans.is_empty() { now } else { self.waited };
        let mut times = Times {
            waiting,
            starting: self.earlier_starting,
            running: self.earlier_running,
            ..Times::default()
        };
        for (starting, running) in self.spans.iter().map(|span| span.split(now)) {
            times.starting += starting;
            times.running += running;
        }
        Times { recovering: now.saturating_sub(times.total()), ..times }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_that_are_no_longer_listed_still_count() {
        let (mut account, seconds) = (Account::default(), Duration::from_secs);
        assert_eq!(account.times(seconds(5)), Times { waiting: seconds(5), ..Times::default() });
        for attempt in 0..20 {
            account.begin(attempt, seconds(5 + 10 * u64::from(attempt)));
            account.update(Some(seconds(1)), Some(seconds(8)));
        }
        let times = account.times(seconds(205));
        assert_eq!(times.named().map(|(_, time)| time.as_secs()), [5, 20, 140, 40]);
        assert_eq!((account.spans.len(), times.goodput()), (limits::FAILURES + 1, 0.6829));
    }

    #[test]
    fn an_attempt_gets_further_by_its_steps_where_there_are_any() {
        for (attempts, is_relative, is_further) in [
            (&[None, None][..], false, true),
            (&[Some((1, 89)), None], false, false),
            (&[Some((1, 89)), Some((51, 89))], false, false),
            (&[Some((1, 40)), Some((41, 80))], false, true),
            (&[Some((1, 89)), Some((51, 60)), Some((51, 89))], false, false),
            (&[Some((1, 900)), Some((1, 50)), Some((41, 90))], false, true),
            (&[Some((1, 39)), Some((1, 39))], true, false),
            (&[Some((1, 39)), Some((1, 20))], true, true),
        ] {
            let mut account = Account::default();
            for (attempt, range) in (0..).zip(attempts) {
                account.begin(attempt, Duration::ZERO);
                let steps =
                    range.map(|(first, latest)| Steps { first, latest, is_relative, ..Steps::default() });
                account.update_steps(steps, None);
            }
            assert_eq!(account.has_got_further(is_relative), is_further, "{attempts:?}");
        }
    }

    #[test]
    fn steps_that_are_made_twice_are_no_goodput() {
        for (first, is_relative, step, redone, running) in [
            (101, false, 201, 0, 200),
            (61, false, 161, 40, 161),
            (1, false, 101, 100, 101),
            (1, true, 201, 0, 200),
        ] {
            let (mut account, seconds) = (Account::default(), Duration::from_secs);
            let first_try = Steps { first: 1, latest: 100, ..Steps::default() };
            for (attempt, steps) in
                [(0, first_try), (1, Steps { first, latest: first + 100, is_relative, ..first_try })]
            {
                account.begin(attempt, seconds(110 * u64::from(attempt)));
                account.update_steps(Some(steps), None);
                account.update(Some(seconds(10)), Some(seconds(110)));
            }
            let time = account.times(seconds(220)).running.as_secs_f64().round();
            assert_eq!(
                (account.step(), account.steps_redone(), time),
                (Some(step), redone, f64::from(running))
            );
        }
    }
}

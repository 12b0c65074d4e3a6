//! How the ranks of an attempt come to save at one step, on Paceline's call.
//!
//! A **boundary** is a place between two steps where the script can save. All ranks number them alike.

use std::time::Duration;

use crate::{Span, text};

/// Of the job's time, what `--save-every auto` may spend on saves.
const SHARE_PERCENT: u32 = 3;
/// Before a run has shown its own rate, faults that lose work are taken to come this far apart. Young runs fail often.
const PRIOR: Duration = Duration::from_secs(600);
/// The same where a survivor would save. What is left is mostly the loss of every machine at once.
const PRIOR_WITH_SURVIVORS: Duration = Duration::from_secs(7 * 24 * 3600);
pub const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SaveEvery {
    #[default]
    Off,
    Auto,
    Interval(Duration),
}

impl SaveEvery {
    /// How long to train after a save that takes this long. Under `auto` that is Young and Daly's interval.
    pub fn interval(self, save: Duration, between_losses: Duration) -> Option<Duration> {
        match self {
            Self::Off => None,
            Self::Auto => {
                let best = (2.0 * save.as_secs_f64() * between_losses.as_secs_f64()).sqrt();
                let affordable = save * (100 - SHARE_PERCENT) / SHARE_PERCENT;
                Some(Duration::try_from_secs_f64(best).ok()?.max(affordable).max(SHORTEST_INTERVAL))
            }
            Self::Interval(interval) => Some(interval),
        }
    }
}

/// The mean time between the faults that have cost a job of this age more than the step in flight.
pub fn between_losses(spans: &[Span], age: Duration, covered_permille: u32) -> Duration {
    let watched = spans.first().map_or(Duration::ZERO, |first| age.saturating_sub(first.started));
    let losses = spans.iter().filter(|span| span.steps_redone > 1).count() as u32;
    // One loss may be bad luck. A second shows that the survivors do not save this job.
    let covered = if losses < 2 { f64::from(covered_permille.min(1000)) / 1000.0 } else { 0.0 };
    let rate = covered / PRIOR_WITH_SURVIVORS.as_secs_f64() + (1.0 - covered) / PRIOR.as_secs_f64();
    Duration::from_secs(rate.recip().round() as u64).saturating_add(watched) / (1 + losses)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// `--save-every`. It is skipped where a disk is short of room.
    Routine,
    /// `agent checkpoint`.
    Asked,
    /// The attempt ends with it. A call that is under way may become one of these.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// A rank that comes to a boundary waits there.
    Pending,
    At(u64),
    /// All have saved, or none is to.
    Over,
}

/// The coordinator's, to every member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SaveRequest {
    /// Random, and never 0.
    pub id: u32,
    pub purpose: Purpose,
    pub decision: Decision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub call: u32,
    pub reply: Reply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// None of this machine's `ranks` will pass the boundary `next` without a decision. They are in a group of `world`.
    Ready {
        next: u64,
        ranks: u32,
        world: u32,
    },
    Saved {
        step: u64,
        took: Duration,
    },
    NoRoom,
    /// Its ranks are not in their training loop, or have left it, or gave up waiting.
    Declined,
}

/// Of one machine's ranks, while they listen for calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SaveTimes {
    /// That of the last save, the script's or ours. Until there is one, it is a guess from the model's size.
    pub took: Duration,
    pub is_measured: bool,
    pub unsaved_for: Duration,
    /// How much of the time some rank would save the last step alone, after any one fault.
    pub covered_permille: u32,
}

/// What becomes of a request to save now.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Outcome {
    Waiting,
    Saved { step: u64 },
    Refused(String),
}

/// How much of a grace is left for the stop signal, when a save holds that back.
pub fn reserve(grace: Duration) -> Duration {
    (grace / 10).min(Duration::from_secs(1))
}

/// If a stop that comes as a step begins would end before the save does.
pub fn grace_warning(step: Duration, save: Option<Duration>, grace: Duration) -> Option<String> {
    let needed = step + save.unwrap_or_default();
    let save = save.map(|save| format!(" and a save {}", text::duration(save))).unwrap_or_default();
    (needed + reserve(grace) > grace).then(|| {
        format!(
            "a step takes {}{save}, so a preemption may not leave the time to save; raise --shutdown-grace from {} to \
             more than {}, and the pod's grace period with it",
            text::duration(step),
            text::duration(grace),
            text::duration(needed + reserve(needed)),
        )
    })
}

pub const REPEATED_BATCHES: &str = "it resumed inside an epoch whose order could not be reproduced, so some batches were used twice and others not at all";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_follows_the_faults_that_have_lost_work() {
        let interval = |redone: &[u64], hours: u64, covered| {
            let spans = Vec::from_iter(redone.iter().map(|it| Span { steps_redone: *it, ..Span::default() }));
            let between = between_losses(&spans, Duration::from_secs(hours * 3600), covered);
            SaveEvery::Auto.interval(Duration::from_secs(2), between).unwrap().as_secs()
        };
        assert_eq!([0, 3, 168].map(|hours| interval(&[0], hours, 0)), [64, 213, 1556]);
        assert_eq!([&[0, 1, 1], &[0, 90, 90]].map(|redone| interval(redone, 3, 0)), [213, 123]);
        assert_eq!(
            [&[0, 1, 1], &[0, 1, 90], &[0, 90, 90]].map(|it| interval(it, 3, 1000)),
            [1569, 1109, 123]
        );
        assert_eq!([1000, 990, 800].map(|covered| interval(&[0], 0, covered)), [1555, 467, 109]);
    }
}

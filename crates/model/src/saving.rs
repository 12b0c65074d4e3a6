//! How the ranks of an attempt come to save at one step, on Paceline's call.
//!
//! A **boundary** is a place between two steps where the script can save. All ranks number them alike.

use std::time::Duration;

use crate::text;

/// Of the job's time, what `--save-every auto` may spend on saves.
const SHARE_PERCENT: u32 = 3;
pub const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SaveEvery {
    #[default]
    Off,
    Auto,
    Interval(Duration),
}

impl SaveEvery {
    /// How long to train after a save that takes this long.
    pub fn interval(self, save: Duration) -> Option<Duration> {
        match self {
            Self::Off => None,
            Self::Auto => Some((save * (100 - SHARE_PERCENT) / SHARE_PERCENT).max(SHORTEST_INTERVAL)),
            Self::Interval(interval) => Some(interval),
        }
    }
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

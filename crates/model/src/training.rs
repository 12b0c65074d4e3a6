//! What an agent sees of the training itself: its steps, and how each rank spends them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::saving::SaveTimes;
use crate::serial::named;
use crate::{Clue, Feature};

/// One machine's, in the latest attempt. It is empty where the hook sees no torch and no pattern captures a step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Training {
    /// An optimizer exists, so the work has not begun until it steps.
    pub expects_steps: bool,
    pub steps: Option<Steps>,
    /// Since the last step, batch, collective or touch of the heartbeat file.
    pub idle_for: Option<Duration>,
    /// Where a loss that is not finite was first logged.
    pub bad_loss_step: Option<u64>,
    /// Of a few ranks that stand for the rest, and always the slowest.
    pub timings: Vec<Timing>,
    pub saves: Option<SaveTimes>,
    pub clues: Vec<Clue>,
    /// All of them on the machine of rank 0, and elsewhere those that have failed.
    pub features: Vec<Feature>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Steps {
    /// The number of the attempt's first, and how long after the attempt's start it ended.
    pub first: u64,
    pub first_after: Duration,
    pub latest: u64,
    pub latest_ago: Duration,
    pub total: Option<u64>,
    /// The script has resumed from a step that we do not know, so the numbers begin at 1.
    pub is_relative: bool,
    /// They come from the group `step` of `--progress-pattern`, so the user means them, whatever the hook counts.
    pub is_named: bool,
    /// The median of the last few.
    pub time: Option<Duration>,
}

/// A rank's own part of its last steps, which leaves out its waits for other ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    pub rank: u32,
    pub lower_quartile: Duration,
    pub median: Duration,
    pub upper_quartile: Duration,
    /// How much of the median it waits for data.
    pub data: Duration,
    /// In a step, how long it could have run and had no CPU.
    pub cpu_wait: Duration,
    /// How much of the median comes between one step's end and the next one's work, where scripts log.
    pub between_steps: Duration,
    /// Of its main thread, in a step.
    pub page_faults: u32,
    /// That thread prints or writes in most steps.
    pub writes: bool,
    pub is_on_gpu: bool,
    /// The quartiles are the GPU's own. Otherwise they show only the CPU's side.
    pub is_timed_on_gpu: bool,
}

named!(Bottleneck {
    Data = "data",
    /// Also one of a later release.
    #[serde(other)]
    Compute = "compute",
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Straggler {
    pub rank: u32,
    pub machine: u32,
    pub node: Option<String>,
    /// Its own time for a step, as a multiple of a typical rank's.
    pub slowdown: f64,
    pub bottleneck: Bottleneck,
    /// Such as throttling. It may be empty.
    pub evidence: String,
}

impl Straggler {
    pub fn in_words(&self) -> String {
        let by = match self.slowdown {
            ..2.0 => format!("{:.0}% slower than", (self.slowdown - 1.0) * 100.0),
            _ => format!("{:.1} times as slow as", self.slowdown),
        };
        let part = if self.bottleneck == Bottleneck::Data { "waiting for data" } else { "computing" };
        let joint = if self.evidence.is_empty() { "" } else { "; " };
        format!("rank {} is {by} its peers, and the time goes to {part}{joint}{}", self.rank, self.evidence)
    }
}

/// What the job's own history says of its silences. It is carried from attempt to attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pauses {
    /// The longest that ended well.
    pub longest: Duration,
    /// The same, for those in which a rank was evaluating, saving or compiling.
    pub longest_busy: Duration,
    /// Where `--hang-timeout auto` last ended an attempt, and how often it has ended one at the same step as before.
    pub hang_step: Option<u64>,
    pub doublings: u32,
}

//! How one machine's trainers stand, for the watch over `--checkpoint-dir`.

use crate::Steps;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trainers {
    /// Of the rank whose last step is the oldest, as no rank speaks for another.
    pub steps: Option<Steps>,
    /// The worst of those that have ended. It is a success only once all have.
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    /// With code 0, and unasked.
    Succeeded,
    /// With an error, or when it was told to stop.
    Exited,
    /// By SIGTERM or SIGINT, which a script may pass on to itself after a last save.
    Stopped,
    Killed,
}

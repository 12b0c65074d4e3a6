//! How `agent logs` reads another machine's files through the coordinator.

use serde::{Deserialize, Serialize};

/// Numbers only: it cannot name a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogQuery {
    /// Absent for the one that has `rank`.
    pub machine: Option<u32>,
    /// Absent for the latest.
    pub attempt: Option<u32>,
    /// Absent for all of the machine's processes.
    pub rank: Option<u32>,
    /// The rank is a service's, and not a trainer's.
    pub service: bool,
    /// The `next` of each piece of the last excerpt.
    pub offsets: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excerpt {
    /// What the machine has logs of, oldest first.
    pub attempts: Vec<u32>,
    /// One for each process that was asked for, in the attempt that was asked for.
    pub pieces: Vec<Piece>,
    /// Why there are no pieces.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub role: String,
    pub rank: u32,
    /// Bytes before `text` that are no longer kept.
    pub skipped: u64,
    /// Whole lines, as the process wrote them.
    pub text: String,
    pub next: u64,
    /// The file had more than fitted.
    pub has_more: bool,
}

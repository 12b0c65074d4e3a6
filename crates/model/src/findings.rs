//! A training that runs, and is wrong. These only ever warn.

use serde::{Deserialize, Serialize};

use crate::serial::named;

named!(FindingKind {
    Unsynchronized = "unsynchronized",
    SameData = "same_data",
    SameOrder = "same_order",
    BadLoss = "bad_loss",
    /// One of a later release.
    #[serde(other)]
    Other = "other",
});

impl FindingKind {
    /// With nothing that the job wrote.
    pub fn in_general(self) -> &'static str {
        match self {
            Self::Unsynchronized => "the replicas of a DDP model drift apart",
            Self::SameData => "data-parallel ranks read the same batches",
            Self::SameOrder => "a DistributedSampler repeats its order",
            Self::BadLoss => "the loss is not finite",
            Self::Other => "the training may be wrong",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub text: String,
}

/// What one rank has seen. Healthy ranks send some too, as most faults show only between two ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Clue {
    pub kind: FindingKind,
    pub rank: u32,
    pub step: u64,
    /// The script's line. It may be empty.
    pub place: String,
    /// Absent if this rank's word is enough.
    pub digests: Option<Digests>,
}

/// Two ranks have the fault if the first of these is equal on both, and the second is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digests {
    pub alike: u64,
    pub unlike: u64,
}

/// Something that the Python hook does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feature {
    /// It follows "the hook can".
    pub name: String,
    /// Absent if it is on.
    pub why_off: Option<String>,
}

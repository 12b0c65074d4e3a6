//! What is worth a look on a machine.

use serde::{Deserialize, Serialize};

use crate::serial::named;

// The gravest first.
named!(ConcernKind {
    /// The cause of the present hang or stop points here.
    Suspect = "suspect",
    SetAside = "set_aside",
    Silent = "silent",
    Gpu = "gpu",
    Process = "process",
    OutputBlocked = "output_blocked",
    Memory = "memory",
    Shm = "shm",
    NotListening = "not_listening",
    Straggler = "straggler",
    Throttled = "throttled",
    GpuThrottled = "gpu_throttled",
    /// Also one of a later release.
    #[serde(other)]
    Other = "other",
});

impl ConcernKind {
    pub(crate) fn is_grave(self) -> bool {
        matches!(self, Self::Silent | Self::Gpu | Self::Process)
    }

    /// For many machines at once.
    pub fn in_general(self) -> &'static str {
        match self {
            Self::Suspect => "suspected",
            Self::SetAside => "set aside",
            Self::Silent => "silent",
            Self::Gpu => "trouble with a GPU",
            Self::Process => "trouble with a process",
            Self::OutputBlocked => "output blocked",
            Self::Memory => "memory nearly full",
            Self::Shm => "/dev/shm nearly full",
            Self::NotListening => "a server is not listening",
            Self::Throttled => "CPU throttled",
            Self::Straggler => "a rank is slow",
            Self::GpuThrottled => "a GPU is throttled",
            Self::Other => "unhealthy",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Concern {
    pub kind: ConcernKind,
    pub text: String,
}

impl Concern {
    pub fn output_blocked() -> Self {
        Self { kind: ConcernKind::OutputBlocked, text: "nothing reads its output".into() }
    }
}

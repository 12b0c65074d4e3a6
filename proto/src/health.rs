//! A machine's readings, and which of them deserve a look.

use serde::{Deserialize, Serialize};

use crate::{Memory, Process, Vitals, text};

const THROTTLED_PERMILLE: u32 = 500;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Of the latest scheduling periods, the thousandths in which the CPU limit held the pod back.
    pub throttled: Option<u32>,
    pub shm: Option<Memory>,
    pub gpus: Vec<Gpu>,
    /// Why there are no fresh readings of the GPUs.
    pub gpu_error: Option<String>,
    /// Nothing reads the agent's output, which holds up the processes.
    pub is_output_blocked: bool,
}

/// What the driver does not offer is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: u32,
    pub utilization_percent: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    /// Since the driver was loaded.
    pub uncorrected_errors: Option<u64>,
}

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConcernKind {
    /// The cause of the present hang or stop points here.
    Suspect,
    SetAside,
    Silent,
    Gpu,
    Process,
    OutputBlocked,
    Memory,
    Shm,
    NotListening,
    Throttled,
    /// One of a later release.
    #[serde(other)]
    Other,
}

impl ConcernKind {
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
            Self::Other => "unhealthy",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Concern {
    pub kind: ConcernKind,
    pub text: String,
}

impl Memory {
    pub fn is_nearly_full(&self) -> bool {
        self.limit.is_some_and(|limit| self.used >= limit - limit / 10)
    }
}

pub(crate) fn concerns(vitals: &Vitals) -> Vec<Concern> {
    let health = &vitals.health;
    let faulty_gpu = health.gpus.iter().find_map(|gpu| {
        let errors = gpu.uncorrected_errors.filter(|errors| *errors > 0)?;
        Some(format!("GPU {} has {}", gpu.index, text::counted(errors, "uncorrected memory error")))
    });
    let running = || vitals.processes.iter().filter(|process| process.is_running());
    let who = |process: &Process| format!("{} rank {}", process.role, process.rank);
    let impaired = running()
        .find_map(|process| Some(format!("{} is {}", who(process), process.usage.condition.as_ref()?)));
    let deaf: Vec<_> = running()
        .filter(|process| process.usage.listening == Some(false))
        .map(|process| process.rank)
        .collect();
    let full = |what: &str, space: Option<Memory>| {
        space.filter(Memory::is_nearly_full).map(|space| format!("{what} is nearly full: {space}"))
    };
    let throttled = health.throttled.filter(|share| *share >= THROTTLED_PERMILLE);
    let found = [
        (ConcernKind::Gpu, faulty_gpu.or(health.gpu_error.clone())),
        (ConcernKind::Process, impaired),
        (ConcernKind::OutputBlocked, health.is_output_blocked.then(|| "nothing reads its output".into())),
        (ConcernKind::Memory, full("memory", vitals.memory)),
        (ConcernKind::Shm, full("/dev/shm", health.shm)),
        (
            ConcernKind::NotListening,
            deaf.first()
                .map(|_| format!("not listening: server {}", text::numbered("rank", &deaf, deaf.len()))),
        ),
        (
            ConcernKind::Throttled,
            throttled.map(|share| format!("its CPU limit throttles it {}% of the time", share / 10)),
        ),
    ];
    found.into_iter().filter_map(|(kind, text)| Some(Concern { kind, text: text? })).collect()
}

//! What an agent has measured of its machine and its processes.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::samples::{CPU_THROTTLED, MEMORY, SHM};
use crate::serial::named;
use crate::{Concern, ConcernKind, Memory, Samples, Training, text};

const THROTTLED_SHARE: f64 = 0.5;

/// Taken whenever a report is sent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Readings {
    /// Absent on a leader that leaves it to the address that its peers dial.
    pub address: Option<IpAddr>,
    /// Reserved for the next attempt's store.
    pub store_port: u16,
    /// This machine's port in the roster.
    pub service_port: u16,
    /// Where it answers a peer's probe. 0 if it takes no part in those.
    pub probe_port: u16,
    pub processes: Vec<Process>,
    pub running_for: Duration,
    /// The agent's own age.
    pub uptime: Duration,
    /// Absent until the attempt's first progress on this machine.
    pub quiet_for: Option<Duration>,
    /// Since the attempt started.
    pub first_progress_after: Option<Duration>,
    pub training: Training,
    pub health: Health,
    /// Only while the machine fetches its data.
    pub fetched: Option<Fetched>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fetched {
    pub bytes: u64,
    /// 0 while the store is still being asked what there is.
    pub total_bytes: u64,
}

impl fmt::Display for Fetched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.total_bytes {
            0 => f.write_str("listing what to fetch"),
            total => write!(f, "fetched {} of {}", text::bytes(self.bytes), text::bytes(total)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub role: String,
    pub rank: u32,
    pub pid: u32,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub usage: Usage,
    /// Since its last output.
    pub quiet_for: Option<Duration>,
    pub last_line: String,
    /// Only for an interpreter that waits to be this rank in the next attempt.
    pub warmth: Option<Warmth>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Warmth {
    Warming,
    Parked,
}

impl Process {
    pub fn is_running(&self) -> bool {
        self.exit_code.is_none() && self.signal.is_none() && self.warmth.is_none()
    }
}

/// What the monitors say of a process and its descendants.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub samples: Samples,
    /// Only for a service with a known port.
    pub listening: Option<bool>,
    /// Why it cannot run, such as being stopped.
    pub condition: Option<String>,
}

/// Why the monitors are asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    Heartbeat,
    /// The coordinator or a user wants the stacks.
    Request,
    /// The attempt's processes are about to be signalled, though nothing has failed.
    Stop,
    /// The same, after a failure.
    Failure,
    /// The same, after what may be a collective of the wrong size. The other ranks know whose it was.
    Mismatch,
    /// The grace is nearly over, and SIGKILL follows.
    Kill,
    /// The next attempt may wait this long for word of the GPUs.
    Restart(Duration),
}

/// What the monitors say of a machine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    pub samples: Samples,
    pub gpus: Vec<Gpu>,
    /// Why one of them should not be trained on.
    pub gpu_fault: Option<String>,
    pub findings: Vec<Concern>,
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
    pub throttling: Option<Throttling>,
}

named!(Throttling {
    Thermal = "thermal",
    /// The power supply has pulled its brake, or the hardware slows down for a reason that it does not give.
    PowerBrake = "power_brake",
    /// Usual under full load. Also a reason of a later release.
    #[serde(other)]
    PowerCap = "power_cap",
});

impl Gpu {
    /// Only for throttling that a sound GPU does not have.
    pub fn slowdown(&self) -> Option<String> {
        let why = match self.throttling? {
            Throttling::Thermal => "it is too hot",
            Throttling::PowerBrake => "of its power supply",
            Throttling::PowerCap => return None,
        };
        Some(format!("GPU {} is slowed down because {why}", self.index))
    }
}

impl Readings {
    pub fn memory(&self) -> Option<Memory> {
        self.health.samples.space(MEMORY)
    }

    pub fn footprint(&self) -> Option<crate::Footprint> {
        let shm = self.health.samples.space(SHM).map_or(0, |shm| shm.used);
        Some(crate::Footprint { memory: self.memory()?, shm })
    }

    /// In words, if it happens in at least this share of the periods.
    pub fn cpu_throttling(&self, least: f64) -> Option<String> {
        let share = self.health.samples.get(CPU_THROTTLED).filter(|share| *share >= least)?;
        Some(format!("its CPU limit throttles it {} of the time", text::percent(share)))
    }

    /// The monitor's verdict on a GPU, or else its uncorrected errors.
    pub fn gpu_trouble(&self) -> Option<String> {
        let errors = |gpu: &Gpu| {
            let errors = gpu.uncorrected_errors.filter(|errors| *errors > 0)?;
            Some(format!("GPU {} has {}", gpu.index, text::counted(errors, "uncorrected memory error")))
        };
        self.health.gpu_fault.clone().or_else(|| self.health.gpus.iter().find_map(errors))
    }

    /// The monitors' findings, and the readings that deserve a look. The gravest first.
    pub(crate) fn concerns(&self) -> Vec<Concern> {
        let Health { samples, gpus, findings, .. } = &self.health;
        let running = || self.processes.iter().filter(|process| process.is_running());
        let impaired = running().find_map(|Process { role, rank, usage, .. }| {
            Some(format!("{role} rank {rank} is {}", usage.condition.as_ref()?))
        });
        let deaf =
            Vec::from_iter(running().filter(|one| one.usage.listening == Some(false)).map(|one| one.rank));
        let deaf = deaf
            .first()
            .map(|_| format!("not listening: server {}", text::numbered("rank", &deaf, deaf.len())));
        let full = |what: &str, gauges| {
            samples
                .space(gauges)
                .filter(Memory::is_nearly_full)
                .map(|space| format!("{what} is nearly full: {space}"))
        };
        let derived = [
            (ConcernKind::Gpu, self.gpu_trouble()),
            (ConcernKind::Process, impaired),
            (ConcernKind::Memory, full("memory", MEMORY)),
            (ConcernKind::Shm, full("/dev/shm", SHM)),
            (ConcernKind::NotListening, deaf),
            (ConcernKind::Throttled, self.cpu_throttling(THROTTLED_SHARE)),
            (ConcernKind::GpuThrottled, gpus.iter().find_map(Gpu::slowdown)),
        ];
        let derived = derived.into_iter().filter_map(|(kind, text)| Some(Concern { kind, text: text? }));
        let mut concerns = Vec::from_iter(derived.chain(findings.iter().cloned()));
        concerns.sort_by_key(|concern| concern.kind);
        concerns
    }
}

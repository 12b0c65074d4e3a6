//! The document that `agent status --json` prints.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Failure, Ledger, Process, Stage, State, Verdict, Vitals, exit_code};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: String,
    pub run: Option<String>,
    pub phase: Phase,
    #[serde(rename = "phase_seconds", with = "seconds")]
    pub phase_for: Duration,
    /// The attempt under way, or the one that the job waits to start.
    pub attempt: u32,
    /// Restarts after a failure. A preemption is not one.
    pub restarts: u32,
    pub restarts_left: u32,
    pub size: u32,
    pub waiting_for: Vec<u32>,
    pub machines: Vec<MachineStatus>,
    pub failures: Vec<Failure>,
    pub verdict: Option<Verdict>,
    /// Set when an agent answers from its own knowledge.
    pub coordinator_error: Option<String>,
}

impl JobStatus {
    /// What the ledger alone tells. The caller adds the machines.
    pub fn new(job: &str, size: u32, max_restarts: u32, ledger: &Ledger) -> Self {
        let phase = match ledger.verdict.as_ref().map(|verdict| verdict.exit_code) {
            Some(exit_code::SUCCESS) => Phase::Succeeded,
            Some(exit_code::CANCELLED) => Phase::Cancelled,
            Some(_) => Phase::Failed,
            None if ledger.open => Phase::Running,
            None => Phase::Waiting,
        };
        Self {
            job: job.to_owned(),
            run: ledger.run.map(|run| run.to_string()),
            phase,
            phase_for: Duration::ZERO,
            attempt: if phase == Phase::Waiting { ledger.attempts } else { ledger.attempt().unwrap_or(0) },
            restarts: ledger.restarts,
            restarts_left: max_restarts.saturating_sub(ledger.spent),
            size,
            waiting_for: Vec::new(),
            machines: Vec::new(),
            failures: ledger.failures.clone(),
            verdict: ledger.verdict.clone(),
            coordinator_error: None,
        }
    }
}

/// An enum whose variants have the same name in JSON, in metrics and on screen.
macro_rules! named {
    ($name:ident { $($variant:ident = $text:literal),+ $(,)? }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name { $(#[serde(rename = $text)] $variant),+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),+ }
            }
        }
    };
}

named!(Phase {
    Waiting = "waiting",
    Running = "running",
    Stopping = "stopping",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
});

// In the order in which they deserve a reader's attention.
named!(MachineState {
    Lost = "lost",
    Missing = "missing",
    Leaving = "leaving",
    Stopping = "stopping",
    Preparing = "preparing",
    Ready = "ready",
    Running = "running",
    Done = "done",
    Finished = "finished",
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineStatus {
    pub id: u32,
    pub address: Option<IpAddr>,
    pub state: MachineState,
    pub memory_used_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    pub processes: Vec<ProcessStatus>,
}

impl MachineStatus {
    pub fn new(id: u32, state: &State, vitals: &Vitals) -> Self {
        Self {
            id,
            address: vitals.address,
            state: match state.stage {
                Stage::Finished => MachineState::Finished,
                _ if state.leaving => MachineState::Leaving,
                Stage::Preparing => MachineState::Preparing,
                Stage::Ready => MachineState::Ready,
                Stage::Training | Stage::Serving if state.cause.is_some() => MachineState::Stopping,
                Stage::Training | Stage::Serving => MachineState::Running,
                Stage::Done => MachineState::Done,
                Stage::Stopping => MachineState::Stopping,
            },
            memory_used_bytes: vitals.memory.map(|memory| memory.used),
            memory_limit_bytes: vitals.memory.and_then(|memory| memory.limit),
            processes: vitals.processes.iter().map(ProcessStatus::from).collect(),
        }
    }

    pub fn missing(id: u32) -> Self {
        Self { state: MachineState::Missing, ..Self::new(id, &State::default(), &Vitals::default()) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub role: String,
    pub rank: u32,
    pub pid: u32,
    /// `running`, `exited` or `killed`.
    pub state: String,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
}

impl From<&Process> for ProcessStatus {
    fn from(process: &Process) -> Self {
        let Process { role, rank, pid, exit_code, signal } = process.clone();
        let state = match (exit_code, signal) {
            (None, None) => "running",
            (Some(_), _) => "exited",
            (None, Some(_)) => "killed",
        };
        Self { role, rank, pid, state: state.into(), exit_code, signal }
    }
}

/// A duration as a JSON number of seconds.
pub(crate) mod seconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(crate) fn serialize<S: Serializer>(value: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(value.as_millis() as f64 / 1000.0)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

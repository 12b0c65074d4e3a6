//! What an agent tells the coordinator.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::{Excerpt, Failure, Health, Ledger, Peer, Size, text};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Only in the first report of a stream.
    pub hello: Option<Box<Hello>>,
    pub state: State,
    pub vitals: Vitals,
    pub stacks: Option<Stacks>,
    /// With the id of the query that it answers.
    pub excerpt: Option<Box<(u64, Excerpt)>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub job: String,
    /// Absent when the coordinator is to give out an id.
    pub machine: Option<u32>,
    pub incarnation: u64,
    /// 0 if never admitted, which makes this agent the newest claimant to its machine.
    pub admission: u64,
    pub trainers: u32,
    pub lost_after: Duration,
    pub shape: Shape,
    pub policy: Policy,
    pub ledger: Ledger,
    /// The last reading from the machine that hosted the coordinator.
    pub host_memory: Option<Memory>,
    /// The job's as far as this agent knows, which at first is its own.
    pub age: Duration,
    /// Since it last heard from a coordinator that gave it a place.
    pub silence: Duration,
}

/// What all machines must agree on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub size: Size,
    pub needs_roster: bool,
    /// Settings by name, which the coordinator compares and does not interpret.
    pub terms: BTreeMap<String, String>,
}

/// Job-wide settings. Machine 0's apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub max_restarts: u32,
    pub refill_after: Duration,
    pub join_timeout: Duration,
    pub hang_timeout: Option<Duration>,
    pub startup_timeout: Duration,
    /// The wait for more machines, once there are enough.
    pub last_call: Duration,
    /// First causes in a row that set a machine aside.
    pub set_aside_after: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// Running the set-up, the checks or the command before a restart.
    #[default]
    Preparing,
    Ready,
    Training,
    /// The trainers are gone, and services are up for the other machines.
    Serving,
    /// The trainers succeeded, and no other machine needs anything from this one.
    Done,
    Stopping,
    /// Has the verdict, and no process left.
    Finished,
}

impl Stage {
    /// Whether every process of every attempt has been reaped.
    pub fn is_idle(self) -> bool {
        matches!(self, Self::Preparing | Self::Ready | Self::Finished)
    }
}

/// The part of an agent's state that decisions rest on. A change is reported at once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub stage: Stage,
    /// The latest attempt that this agent started, or was told to stop.
    pub attempt: Option<u32>,
    /// Every trainer of that attempt exited 0 without being asked to stop.
    pub succeeded: bool,
    /// This agent is on its way out.
    pub leaving: bool,
    /// The best explanation that this agent has, its own or one it was told.
    pub cause: Option<Failure>,
    /// Set by an agent that must prepare anew for each attempt.
    pub ready_for: Option<u32>,
    /// Why this machine can take part in no attempt, such as a failed check.
    pub unfit: Option<Box<Failure>>,
    /// It must prepare for whichever slot it is given, and has begun to for `slot`.
    pub needs_slot: bool,
    pub slot: Option<u32>,
    pub probed: Option<Probed>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probed {
    pub peer: Peer,
    pub error: Option<String>,
}

/// Readings, taken whenever a report is sent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vitals {
    /// Absent on a leader that leaves it to the address that its peers dial.
    pub address: Option<IpAddr>,
    /// Reserved for the next attempt's store.
    pub store_port: u16,
    /// This machine's port in the roster.
    pub service_port: u16,
    /// Where it answers a peer's probe. 0 if it takes no part in those.
    pub probe_port: u16,
    pub processes: Vec<Process>,
    pub memory: Option<Memory>,
    pub running_for: Duration,
    /// Absent until the attempt's first progress on this machine.
    pub quiet_for: Option<Duration>,
    /// Since the attempt started.
    pub first_progress_after: Option<Duration>,
    pub health: Health,
    /// Only while the machine fetches its data.
    pub fetched: Option<Fetched>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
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

/// A pod's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub used: u64,
    pub limit: Option<u64>,
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::bytes(self.used))?;
        self.limit.map_or(Ok(()), |limit| write!(f, " of {}", text::bytes(limit)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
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

/// What /proc says of a process and its descendants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub millicores: Option<u32>,
    /// Resident bytes.
    pub memory: Option<u64>,
    /// Only for a service with a known port.
    pub listening: Option<bool>,
    /// Why it cannot run, such as being stopped.
    pub condition: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stacks {
    pub survey: u64,
    pub stacks: Vec<Stack>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    pub role: String,
    pub rank: u32,
    /// Why the process cannot answer, such as being stopped. Empty if it can.
    pub condition: String,
    /// Innermost first.
    pub frames: Vec<String>,
}

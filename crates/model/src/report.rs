//! What an agent tells the coordinator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::checkpoint::{Inventory, Resume};
use crate::facts::Reads;
use crate::saving::{Answer, SaveEvery};
use crate::{Excerpt, Failure, Footprint, Ledger, Peer, Readings, Size, Sizes, Stacks};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// Only in the first report of a stream.
    pub hello: Option<Box<Hello>>,
    pub state: State,
    pub readings: Readings,
    pub stacks: Option<Stacks>,
    /// With the id of the query that it answers.
    pub excerpt: Option<Box<(u64, Excerpt)>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub job: String,
    /// Absent when the coordinator is to give out an id.
    pub machine: Option<u32>,
    pub node: Option<String>,
    pub incarnation: u64,
    /// 0 if never admitted, which makes this agent the newest claimant to its machine.
    pub admission: u64,
    pub trainers: u32,
    /// The same on machines whose trainers have one torchrun `--role`, and 0 for the default.
    pub role: u64,
    pub lost_after: Duration,
    pub shape: Shape,
    pub policy: Policy,
    pub ledger: Ledger,
    /// The last reading from the machine that hosted the coordinator, and its node.
    pub host_memory: Option<Footprint>,
    pub host_node: Option<String>,
    /// The job's as far as this agent knows, which at first is its own.
    pub age: Duration,
    /// Since it last heard from a coordinator that had admitted it.
    pub silence: Duration,
}

/// What all machines must agree on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub size: Size,
    pub needs_roster: bool,
    /// Settings by name, which the coordinator compares and does not interpret.
    pub settings: BTreeMap<String, String>,
}

/// Job-wide settings. Machine 0's apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub max_restarts: u32,
    pub refill_after: Duration,
    pub join_timeout: Duration,
    /// Where nothing starts a machine again: how long to wait for one that is gone, and that the job needs.
    pub return_timeout: Option<Duration>,
    pub hang_timeout: HangTimeout,
    pub startup_timeout: Duration,
    /// The wait for more machines, once there are enough.
    pub last_call: Duration,
    /// First causes in a row that set a machine aside.
    pub set_aside_after: Option<u32>,
    pub replaces_stragglers: bool,
    pub save_every: SaveEvery,
    /// The user has set `--checkpoint-copies` above 0.
    pub asks_for_copies: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HangTimeout {
    #[default]
    Off,
    /// Learned from the job's steps.
    Auto,
    After(Duration),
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
    /// Its trainers were asked to save, and were killed at the end of their grace.
    pub save_killed: bool,
    /// This agent is on its way out.
    pub leaving: bool,
    /// The best explanation that this agent has, its own or one it was told.
    pub cause: Option<Failure>,
    /// Set by an agent that must prepare anew for each attempt.
    pub ready_for: Option<u32>,
    /// Why this machine can take part in no attempt, such as a failed check. Only processes that
    /// outlive SIGKILL are reported before the machine is idle, and only that report may be taken back.
    pub unfit: Option<Box<Failure>>,
    /// It must prepare for whichever slot it is given, and has begun to for `slot`.
    pub needs_slot: bool,
    pub slot: Option<u32>,
    pub probed: Option<Probed>,
    /// Absent on a machine that has no `--checkpoint-dir` and has seen no save.
    pub inventory: Option<Arc<Inventory>>,
    /// The lowest and the highest of this machine's ranks, in that attempt.
    pub resumes: Vec<[Resume; 2]>,
    /// A rank of that attempt resumed inside an epoch, and could not skip the batches that it had used.
    pub repeats_batches: bool,
    /// Every server of that attempt listens.
    pub serves: bool,
    /// Every trainer is in a loop that saves on a call.
    pub listens: bool,
    /// To the latest call that its ranks were given.
    pub answer: Option<Answer>,
    /// It has a `--checkpoint-dir`, and obeys `Order::is_delivering`.
    pub can_deliver: bool,
    /// In any attempt that this agent has run.
    pub reads: Reads,
    /// As the latest training here has said.
    pub sizes: Option<Sizes>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probed {
    pub peer: Peer,
    pub error: Option<String>,
}

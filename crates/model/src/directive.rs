//! What the coordinator wants of an agent.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::checkpoint::DiskTask;
use crate::saving::SaveRequest;
use crate::{Failure, Footprint, Ledger, LogQuery, Topic, text};

/// With every field empty, it only shows that the coordinator is alive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Directive {
    /// Absent when the last one stands.
    pub order: Option<Box<Order>>,
    pub waiting: Waiting,
    /// Its id, while the coordinator wants stacks.
    pub stack_request: Option<u64>,
    /// For the agent's log.
    pub notice: Option<Arc<str>>,
    /// Of the notice, if people are to be told of it too.
    pub topic: Option<Topic>,
    /// Of the machine that hosts this coordinator, which cannot report its own loss.
    pub host_memory: Option<Footprint>,
    /// The same machine's. It comes with each order.
    pub host_node: Option<String>,
    /// The job's.
    pub age: Duration,
    /// While the open attempt is in a stall, or is being stopped in one: how long after its start that began.
    pub stalled_after: Option<Duration>,
    /// With its id. A directive with this says nothing else.
    pub log_query: Option<Box<(u64, LogQuery)>>,
}

/// The machines that the job waits for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Waiting {
    pub first: Vec<u32>,
    pub count: u32,
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::numbered("machine", &self.first, self.count as usize))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Order {
    /// 0 in an order to an agent that has not been admitted.
    pub admission: u64,
    pub machine: u32,
    pub ledger: Arc<Ledger>,
    pub want: Want,
    /// This is the first of the machines in contact, which speaks for the job where only one should.
    pub writes_report: bool,
    /// In the open attempt, or else as planned for the next. Absent for a machine that is to stand by.
    pub slot: Option<u32>,
    /// To be dialed before the first attempt.
    pub probe: Option<Peer>,
    pub disk_task: Option<Arc<DiskTask>>,
    /// The open attempt's latest.
    pub call: Option<SaveRequest>,
    /// Every trainer of the open attempt has exited 0, and the verdict waits for the last inventory and upload.
    pub is_delivering: bool,
    /// The servers of every machine in the open attempt listen.
    pub all_serve: bool,
}

impl Order {
    /// For an agent that has not been admitted.
    pub fn to_unadmitted(admission: u64, ledger: Arc<Ledger>, want: Want) -> Directive {
        let order = Self { admission, ledger, want, ..Self::default() };
        Directive { order: Some(order.into()), ..Directive::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub machine: u32,
    pub address: SocketAddr,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Want {
    /// No attempt is open, or this machine has no part in it.
    #[default]
    Wait,
    Start(Assignment),
    /// The open attempt goes on. A coordinator that did not start it has no assignment to repeat.
    CarryOn,
    /// Ask the trainers to save and exit, and keep the services up.
    Save(Failure),
    Stop(Failure),
    /// Stop: the ledger has the verdict.
    Finish,
    /// Nobody needs this agent any more, so it may exit.
    Dismiss,
    /// A newer agent or a newer run has this one's place.
    GiveWay,
    Refuse(String),
}

/// One machine's part in one attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub attempt: u32,
    pub slot: u32,
    pub machines: u32,
    pub first_rank: u32,
    pub world_size: u32,
    /// The same two, among the machines of its own role.
    pub role_first_rank: u32,
    pub role_size: u32,
    pub max_restarts: u32,
    /// What the peers dial to reach this machine.
    pub address: IpAddr,
    /// A port on slot 0 that no earlier attempt is using.
    pub store: SocketAddr,
    /// By slot; empty unless the job's shape asks for it.
    pub roster: Arc<[SocketAddr]>,
    /// For `--resume-args`, as the first member that knows of a checkpoint has it.
    pub resume_path: Option<String>,
}

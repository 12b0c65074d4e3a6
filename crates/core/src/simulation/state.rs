//! What the simulation knows of a pod. The models of its parts act on this, and `pod` drives them.

use std::time::{Duration, Instant};

use paceline_model::{Activity, Assignment, Failure, Gpu, Ledger, Verdict, Warmth};

use super::storage::CheckpointManager;
use super::{Happening, seconds};
use crate::lifecycle::Lifecycle;

pub(super) const TRAINERS: u32 = 2;
pub(super) const FATAL_CODE: u8 = 64;
pub(super) const LOST_AFTER: Duration = seconds(10);

pub(super) struct Processes {
    pub assignment: Assignment,
    pub since: Instant,
    pub training: bool,
    pub asked_to_stop: bool,
    pub stuck_since: Option<Instant>,
    /// How long they will outlive SIGKILL.
    pub resists: Option<Duration>,
    pub is_killed: bool,
    pub listener: Listener,
}

/// One pod's ranks, in one attempt.
#[derive(Default)]
pub(super) struct Listener {
    /// The call that they have yet to hear a decision on, and the boundary where they wait.
    pub waits: Option<(u32, u64)>,
    /// The call that they are not through with.
    pub open: Option<u32>,
    pub last: Option<u32>,
    /// When their last save ended, and how long it took.
    pub saved: Option<(Instant, Duration)>,
}

/// What is amiss with a pod's first rank.
#[derive(Default)]
pub(super) struct Trouble {
    /// What it does while it is stuck.
    pub activity: Activity,
    pub is_working: bool,
    /// Every rank's script has ended, and this one waits for a thread.
    pub is_held_at_exit: bool,
    pub collective: Option<&'static str>,
    /// What it loses in each step, and how much of that to waiting for data and for a CPU.
    pub late: Duration,
    pub data: Duration,
    pub cpu_wait: Duration,
    pub gpu: Option<Gpu>,
    pub gpu_fault: Option<String>,
    pub bad_loss_step: Option<u64>,
    /// Its lateness comes between the steps.
    pub is_logging: bool,
    pub is_transferring: bool,
    pub page_faults: u32,
    /// Otherwise every attempt begins at step 1.
    pub first_step: Option<u64>,
    pub is_short_of_room: bool,
    /// Of the interpreter that waits to be this rank.
    pub warmth: Option<Warmth>,
}

pub(super) struct Pod {
    /// As the controller numbers it.
    pub machine: u32,
    pub born: Instant,
    pub agent: Lifecycle,
    pub exit: Option<(Instant, u8)>,
    pub verdict: Option<Verdict>,
    pub concluded_at: Option<Instant>,
    /// When its processes last outlived SIGKILL.
    pub stuck_at: Option<Instant>,
    pub frozen: bool,
    pub cut_off: bool,
    /// What it sends arrives, and nothing from another pod does.
    pub deaf: bool,
    pub is_busy: bool,
    pub link: Option<u64>,
    pub redial_pause: Duration,
    pub last_good: Option<usize>,
    pub agenda: Vec<(Instant, Happening)>,
    pub processes: Option<Processes>,
    /// What the checks will find.
    pub defect: Option<Failure>,
    /// What the monitors will find.
    pub evidence: Option<Failure>,
    pub trouble: Trouble,
    pub manager: CheckpointManager,
    pub checks: u32,
    pub has_failed_check: bool,
    /// It reaches the coordinator, and no peer reaches it.
    pub is_firewalled: bool,
    /// The slots whose data it has.
    pub fetched: Vec<u32>,
    pub store_port: u16,
    pub starts: Vec<(Instant, Assignment)>,
    /// On a call.
    pub saved_steps: Vec<u64>,
    pub log: Vec<String>,
}

impl Pod {
    pub(super) fn is_alive(&self) -> bool {
        self.exit.is_none()
    }

    /// As the job numbers it.
    pub(super) fn id(&self) -> Option<u32> {
        self.agent.hello().machine
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.agent.hello().ledger
    }
}

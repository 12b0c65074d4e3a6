//! What goes into the lifecycle, and what comes out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::checkpoint::{DiskTask, Inventory, Resume};
use paceline_model::facts::Fact;
use paceline_model::saving::{Answer, SaveRequest};
use paceline_model::{
    Announcement, Assignment, Directive, Failure, Hello, Occasion, Peer, Probed, State, Training, Verdict,
};

/// Where the coordinator runs, which decides what its silence means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosting {
    Here,
    /// On machine 0, which is lost with it.
    Leader,
    Standalone,
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub hosting: Hosting,
    /// For messages: "the coordinator at HOST:PORT".
    pub coordinator: String,
    pub disconnected_timeout: Duration,
    pub restart_grace: Duration,
    pub shutdown_grace: Duration,
    pub max_errors: Option<u32>,
    pub fatal_exit_codes: BTreeSet<u8>,
    pub prepares_each_restart: bool,
    pub prepares_each_slot: bool,
    pub stays_after_verdict: bool,
    pub has_checkpoint_dir: bool,
    pub auto_resume: bool,
    /// Of `srun` or `mpirun`, and no pod.
    pub is_task: bool,
}

/// A part of getting ready. One that the user has not asked for succeeds at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// `part` is that of the graph, if it is known yet.
    Fetch {
        stages: bool,
        part: Option<u32>,
    },
    Command {
        command: Command,
        attempt: u32,
    },
    /// Our own.
    Checks {
        slot: Option<u32>,
    },
    AwaitTpu,
    /// Has the GPUs read anew, and waits this long for the reading.
    Gpus {
        patience: Duration,
    },
}

/// A shell command of the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Setup,
    BeforeRestart,
    Check,
}

impl Command {
    pub fn option(self) -> &'static str {
        match self {
            Self::Setup => "setup",
            Self::BeforeRestart => "before-restart",
            Self::Check => "check",
        }
    }
}

#[derive(Debug)]
pub enum Event {
    Connected,
    Disconnected(String),
    /// The coordinator will not have us, and trying again would not change that.
    Refused(String),
    Directive(Directive),
    /// Ends [`Action::Prepare`], with the failure if there was one.
    Prepared(Option<Failure>),
    Probed(Probed),
    /// Ends [`Action::Start`], unless that fails.
    Started,
    /// A process failed by itself.
    Failed(Failure),
    /// No attempt can run on this machine.
    Unfit(Failure),
    /// A rank had finished when the stop began.
    Finished(Failure),
    /// Processes have outlived SIGKILL by some seconds. `Unfit` follows, unless they go after all.
    Stuck(Failure),
    /// Trainers that were asked to save outlasted their grace.
    SaveKilled,
    /// Ends [`Action::Collect`], with any cause that the monitors found.
    Collected(Option<Failure>),
    TrainersGone {
        succeeded: bool,
        serving: bool,
    },
    /// Ends [`Action::Stop`] or [`Action::Abort`]: no descendant is left.
    Reaped,
    /// It comes after each change, and ends [`Action::TakeInventory`] and a restore.
    Inventory(Box<Inventory>),
    /// In place of that.
    CannotKeepCheckpoints(Failure),
    Resumed(Resume),
    /// A rank resumed inside an epoch, and could not skip the batches that it had used.
    RepeatsBatches,
    /// Every server of the attempt listens.
    Serves,
    /// Whether every trainer is in a loop that saves on a call.
    Listens(bool),
    /// It comes at once after a new [`Action::SaveRequest`], and after `Ready` again when the ranks are through with that.
    Answered(Answer),
    Fact(Fact),
    /// At each heartbeat.
    Paced(Box<Training>),
    /// Somebody has asked for this machine's logs.
    LogsRead,
    /// This pod must go, and the job may go on.
    Terminate {
        signal: u8,
        name: &'static str,
    },
    /// The whole job must end.
    Cancel,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Report {
        hello: Option<Box<Hello>>,
        state: State,
    },
    /// Offer another port for the next store. The last may be in an assignment that we never saw,
    /// and a straggler of that attempt must not find a later one there.
    RenewPort,
    /// Drop the stream and dial again.
    Redial,
    Prepare(Step),
    /// Stop that step.
    Abort {
        deadline: Instant,
    },
    /// Dial this peer, in place of any other.
    Probe(Option<Peer>),
    /// No machine has processes of an earlier attempt than this.
    TakeInventory {
        attempt: u32,
    },
    /// Report `--checkpoint-dir` as it is, and change nothing in it: other machines may be saving there.
    OfferDisk,
    /// In place of any other.
    DiskTask(Option<Arc<DiskTask>>),
    /// No peer will dial us any more.
    CloseProbePort,
    /// Lets the trainers dial the servers, as all of the job's listen.
    ReleaseClients,
    /// This machine has no part for now, and should be quick to take one.
    StandBy,
    Start(Assignment),
    /// Gather evidence while the processes are still there. The next `Save` or `Stop` calls it off.
    Collect(Occasion),
    /// Pass it on to the ranks: a new call, or more of the last.
    SaveRequest(SaveRequest),
    /// Ask the trainers to save and exit, and leave the services up until the deadline.
    Save {
        deadline: Instant,
    },
    Stop {
        deadline: Instant,
    },
    TakeStacks {
        request: u64,
    },
    /// Processes that are still there are about to be killed, so say where they are.
    LogLastStacks,
    Log(Severity, String),
    /// For `--notify`. No other agent of the job does so.
    Announce(Announcement),
    /// This attempt's processes are gone, so its logs are whole.
    UploadLogs {
        attempt: u32,
    },
    /// Another attempt has ended, and this machine writes the job's report.
    UploadReport,
    /// Say how it ended. This comes before the coordinator learns that we know.
    Conclude(Verdict),
    /// Say what the job cost.
    Summarize {
        verdict: Verdict,
        uploads: bool,
    },
    Exit(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Info,
    Warning,
}

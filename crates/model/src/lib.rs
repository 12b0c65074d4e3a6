//! The ids, states, failures, readings and status that all of Paceline shares. Nothing here does I/O.

mod account;
mod announcement;
mod attempts;
pub mod checkpoint;
mod checkpoint_status;
mod concern;
mod directive;
mod ending;
pub mod exit_code;
pub mod facts;
mod failure;
mod findings;
mod histogram;
mod incident;
pub mod keys;
mod ledger;
pub mod libraries;
pub mod limits;
mod logs;
mod policy;
mod readings;
mod record;
mod report;
pub mod samples;
pub mod saving;
mod serial;
mod size;
mod stack;
mod status;
mod step_times;
pub mod text;
pub mod traceback;
pub mod trainers;
pub mod training;

pub use account::{Account, KILLED_SAVE, Span, Times};
pub use announcement::{Announcement, JobEvent, Topic};
pub use attempts::{Attempts, PastAttempt};
pub use concern::{Concern, ConcernKind};
pub use directive::{Assignment, Directive, Order, Peer, Waiting, Want};
pub use ending::Figures;
pub use failure::{Failure, NO_REPLACEMENT, OUT_OF_MEMORY, SHM_IS_MEMORY};
pub use findings::{Clue, Digests, Feature, Finding, FindingKind};
pub use histogram::Histogram;
pub use incident::{Incident, IncidentKind, NodeReport};
pub use ledger::{Ledger, Replacement, RunId, Streak, Verdict};
pub use logs::{Excerpt, LogQuery, Piece};
pub use policy::{Blame, Cost, FailureKind, Fatality, Scope};
pub use readings::{Fetched, Gpu, Health, Occasion, Process, Readings, Throttling, Usage, Warmth};
pub use record::{HistoryQuery, Listing, RECORD_VERSION, Record, RunState, split_job_name};
pub use report::{HangTimeout, Hello, Policy, Probed, Report, Shape, Stage, State};
pub use samples::{Footprint, Memory, Samples};
pub use size::{Bounds, Members, Size, Sizes};
pub use stack::{Activity, Collective, Group, Presence, Stack, Stacks};
pub use status::{
    Detail, JobStatus, MachineState, MachineStatus, Phase, ProcessStatus, SetAside, SetAsideReason, Trouble,
};
pub use step_times::{StepTime, StepTimes};
pub use training::{Bottleneck, Pauses, Steps, Straggler, Timing, Training};

/// The coordinator's gRPC port, unless an address names another.
pub const DEFAULT_PORT: u16 = 29410;

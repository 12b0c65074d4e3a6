//! What counts against a node, and what is concluded from that.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::failure::OUT_OF_MEMORY;
use crate::serial::{named, seconds, timestamp};
use crate::{Failure, FailureKind, libraries, limits};

named!(IncidentKind {
    /// The command failed or hung there, which is more often its own doing.
    Error = "error",
    /// The machine was lost, or a process was killed from outside.
    Fault = "fault",
    Straggler = "straggler",
    Gpu = "gpu",
});

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incident {
    pub kind: IncidentKind,
    pub node: String,
    pub machine: Option<u32>,
    /// The job's.
    #[serde(rename = "age_seconds", with = "seconds")]
    pub age: Duration,
    pub text: String,
}

impl Incident {
    /// `None` for a cause that somebody meant, that came from another machine, or that is in the image.
    pub(crate) fn of(cause: &Failure, age: Duration) -> Option<Self> {
        use FailureKind::*;
        let kind = match cause.kind {
            _ if cause.summary.starts_with(libraries::FAULTY_GPU) => IncidentKind::Gpu,
            Cancelled | Absent | CannotRun | Preempted | Resized | Replaced | FinishedEarly | PeerError => {
                return None;
            }
            Killed if cause.is_the_commands_error() || cause.summary.starts_with(OUT_OF_MEMORY) => {
                IncidentKind::Error
            }
            Lost | CutOff | Killed | Unkillable => IncidentKind::Fault,
            Check | Setup | Exception | Exited | BadOutput | Hang | Other => IncidentKind::Error,
        };
        Some(Self {
            kind,
            node: cause.node.clone()?,
            machine: cause.machine,
            age,
            text: cause.summary.clone(),
        })
    }

    /// A lasting condition counts once in a run.
    pub fn add_to(self, known: &mut Vec<Self>) {
        if known.len() < limits::INCIDENTS
            && known.iter().all(|it| (it.kind, &it.node) != (self.kind, &self.node))
        {
            known.push(self);
        }
    }
}

/// A row of `paceline nodes`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub node: String,
    pub suspect: bool,
    pub reason: String,
    /// The jobs that had trouble here, without those that fail everywhere.
    pub jobs: u32,
    /// All that had a machine here.
    pub runs: u32,
    /// These three leave out the jobs that fail everywhere too.
    pub faults: u32,
    pub stragglers: u32,
    pub bad_gpus: u32,
    /// The first few.
    pub jobs_failing_everywhere: Vec<String>,
    #[serde(with = "timestamp")]
    pub last_at: SystemTime,
    pub last_job: String,
    pub last_text: String,
}

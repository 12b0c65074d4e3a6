//! A job's rules, and where it stands. Every part of the job reads this, and only `Job` changes it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use paceline_model::{Failure, Hello, Ledger, Memory, Policy, Shape};

use super::turn::{Candidate, Effect, Turn};

#[derive(PartialEq, Eq)]
pub(super) enum Phase {
    Gathering {
        not_before: Instant,
    },
    Running,
    /// While `saving`, services stay up for the trainers' checkpoint.
    Stopping {
        cause: Failure,
        saving: bool,
    },
    Finished {
        lingering: bool,
    },
    /// To be forgotten. That is always safe: any agent that is left brings the ledger back.
    Abandoned,
}

pub(super) struct JobState {
    pub name: String,
    pub shape: Shape,
    pub policy: Policy,
    pub ledger: Arc<Ledger>,
    pub phase: Phase,
    pub phase_since: Instant,
    /// When the run was first learned from an agent. Absent for a run that began here.
    pub recovered_at: Option<Instant>,
    /// Machine 0, if its agent hosts this coordinator.
    pub host: Option<Host>,
}

/// What the other agents tell of the host, and of the one before it.
#[derive(Default)]
pub(super) struct Host {
    address: Option<IpAddr>,
    former_memory: Option<Memory>,
    former_heard: Option<Instant>,
}

impl Host {
    pub(super) fn learn(&mut self, now: Instant, Candidate { hello, reached_at, .. }: &Candidate) {
        if self.address.is_none_or(|address| address.is_loopback()) {
            self.address = reached_at.or(self.address);
        }
        self.former_memory = self.former_memory.or(hello.host_memory);
        self.former_heard =
            self.former_heard.or(now.checked_sub(hello.silence).filter(|_| hello.admission > 0));
    }

    /// When the host before this one was last heard from, and its memory then.
    pub(super) fn former(&self) -> (Option<Instant>, Option<Memory>) {
        (self.former_heard, self.former_memory)
    }
}

impl JobState {
    pub(super) fn new(now: Instant, hello: &Hello, is_hosted: bool) -> Self {
        Self {
            name: hello.job.clone(),
            shape: hello.shape.clone(),
            policy: hello.policy,
            ledger: Arc::default(),
            phase: Phase::Gathering { not_before: now },
            phase_since: now,
            recovered_at: None,
            host: is_hosted.then(Host::default),
        }
    }

    pub(super) fn is_host(&self, machine: u32) -> bool {
        self.host.is_some() && machine == 0
    }

    /// As its peers dial it.
    pub(super) fn host_address(&self) -> Option<IpAddr> {
        self.host.as_ref()?.address
    }

    pub(super) fn is_gathering(&self) -> bool {
        matches!(self.phase, Phase::Gathering { .. })
    }

    pub(super) fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished { .. })
    }

    pub(super) fn log(&self, turn: &mut Turn, text: String) {
        turn.effects.push(Effect::Log { job: self.name.clone(), text });
    }
}

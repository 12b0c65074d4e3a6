//! A job's rules, and where it stands. Every part of the job reads this, and only `Job` changes it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use paceline_model::{Bounds, Failure, Hello, Ledger, Policy, Shape, Sizes};

use super::context::{Context, Effect};
use super::host::Host;

#[derive(PartialEq, Eq)]
pub(super) enum Phase {
    Gathering {
        not_before: Instant,
    },
    Running,
    /// Every trainer has exited 0. The attempt stays open, so that another coordinator would come here again.
    Delivering,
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
    /// When the attempt began that was open then.
    pub recovered_attempt: Option<Instant>,
    /// When the verdict was reached, here or under an earlier coordinator.
    pub ended_at: Option<Instant>,
    /// Machine 0, if its agent hosts this coordinator.
    pub host: Option<Host>,
    /// As the agents of the latest attempt say.
    pub sizes: Sizes,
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
            ended_at: None,
            recovered_attempt: None,
            host: is_hosted.then(Host::default),
            sizes: Sizes::default(),
        }
    }

    /// A training that can take none of the job's sizes is left to say so itself.
    pub(super) fn bounds(&self) -> Bounds {
        let size = self.shape.size;
        Some(size.within(self.sizes))
            .filter(|it| it.fit(size.most).is_some())
            .unwrap_or(size.within(Sizes::default()))
    }

    pub(super) fn is_host(&self, machine: u32) -> bool {
        self.host.is_some() && machine == 0
    }

    /// As its peers dial it.
    pub(super) fn host_address(&self) -> Option<IpAddr> {
        self.host.as_ref()?.address
    }

    pub(super) fn checkpoint_url(&self) -> Option<&str> {
        self.shape.settings.get("--checkpoint-url").map(String::as_str)
    }

    pub(super) fn is_gathering(&self) -> bool {
        matches!(self.phase, Phase::Gathering { .. })
    }

    pub(super) fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished { .. })
    }

    pub(super) fn log(&self, ctx: &mut Context, text: String) {
        ctx.effects.push(Effect::Log { job: self.name.clone(), text });
    }
}

//! What the coordinator knows of a machine's agent.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::checkpoint::{DiskTask, Restored};
use paceline_model::{Failure, FailureKind, Hello, Ledger, Peer, Readings, RunId, Stage, State, limits};

use super::context::{Stranger, StreamId};

const PREDECESSORS_KEPT: usize = 8;

pub(super) struct Agent {
    pub incarnation: u64,
    pub node: Option<String>,
    pub admission: u64,
    /// The run that it carried when it came.
    pub run: Option<RunId>,
    pub trainers: u32,
    pub role: u64,
    pub lost_after: Duration,
    pub stream: Option<StreamId>,
    pub heard: Instant,
    /// When its last stream ended.
    pub closed_at: Option<Instant>,
    /// At the latest, since a report takes time to come.
    pub born: Instant,
    pub state: State,
    pub readings: Readings,
    /// First admitted here, and in no attempt yet: newer than any agent that carries a number.
    pub fresh: bool,
    /// How its calls are known, if nothing vouches for it.
    pub stranger: Option<Stranger>,
    /// It is unproven, younger than the run, and has been in no attempt. It may read no text, and end nothing.
    pub is_guest: bool,
    /// It came with no id.
    pub was_given_id: bool,
    /// This coordinator sent it the start of the open attempt.
    pub launched: bool,
    /// The last attempt that it is known to have had processes of.
    pub started: Option<u32>,
    /// The last attempt that it was sent on this stream. Until it reports that one, its stage is stale.
    pub told_to_start: Option<u32>,
    /// Its predecessor had finished its part of the open attempt.
    pub inherited_success: bool,
    /// It stood by, and has been given a slot in the next attempt.
    pub is_promoted: bool,
    /// Its machine has been the first cause too often in a row, or was a straggler.
    pub is_suspect: bool,
    /// The next attempt cannot do without it, whatever its GPUs say.
    pub is_needed: bool,
    pub is_known_unfit: bool,
    /// Whom it is to dial before the first attempt.
    pub probe: Option<Peer>,
    pub disk_task: Option<Arc<DiskTask>>,
    /// Why it is unfit, though it does not know: its probe or a peer's failed.
    pub unreachable: Option<Box<Failure>>,
    /// Told that a newer agent has come for its machine.
    pub giving_way: bool,
    pub is_dismissed: bool,
    /// Silent for too long, or gone for good.
    pub lost: bool,
    /// The last few incarnations that lost this machine, which never win it back.
    pub predecessors: Vec<u64>,
}

/// Improves on what is `known` of when an agent started.
pub(super) fn born(known: Instant, now: Instant, readings: &Readings) -> Instant {
    known.min(now.checked_sub(readings.uptime).unwrap_or(now))
}

impl Agent {
    /// `former` is the agent that it replaces.
    pub(super) fn new(
        now: Instant,
        hello: &Hello,
        admission: u64,
        former: Option<&Self>,
        attempt: Option<u32>,
    ) -> Self {
        let predecessors = former
            .into_iter()
            .flat_map(|former| [&former.incarnation].into_iter().chain(&former.predecessors));
        Self {
            incarnation: hello.incarnation,
            node: hello.node.clone(),
            admission,
            run: hello.ledger.run,
            trainers: hello.trainers,
            role: hello.role,
            lost_after: hello.lost_after,
            stream: None,
            heard: now,
            closed_at: None,
            born: now,
            state: State::default(),
            readings: Readings::default(),
            fresh: hello.admission == 0,
            stranger: None,
            is_guest: false,
            was_given_id: hello.machine.is_none(),
            launched: false,
            started: None,
            told_to_start: None,
            inherited_success: former.is_some_and(|former| former.is_dispensable(attempt)),
            is_promoted: false,
            is_suspect: false,
            is_needed: false,
            is_known_unfit: false,
            probe: None,
            disk_task: None,
            unreachable: None,
            giving_way: false,
            is_dismissed: false,
            lost: false,
            predecessors: predecessors.copied().take(PREDECESSORS_KEPT).collect(),
        }
    }

    pub(super) fn hear(&mut self, now: Instant, state: State, readings: Readings) {
        self.born = born(self.born, now, &readings);
        self.started = if readings.running_for.is_zero() { self.started } else { state.attempt };
        (self.heard, self.state, self.readings) = (now, state, readings);
        self.state.cause.take_if(|_| self.is_guest);
        self.state.unfit = self.state.unfit.take().or_else(|| self.unreachable.clone());
    }

    pub(super) fn heartbeat(&self) -> Duration {
        limits::heartbeat_interval(self.lost_after)
    }

    /// Whether it is connected, or hung up only after a silence, as one does that gets no answer. One that dies hangs up at once.
    pub(super) fn may_be_calling(&self) -> bool {
        self.stream.is_some() || self.closed_at > Some(self.heard + self.heartbeat() * 3 / 2)
    }

    /// Whether it came with a run that `ledger` does not know.
    pub(super) fn is_of_another_run(&self, ledger: &Ledger) -> bool {
        self.run.is_some_and(|run| !ledger.covers(run))
    }

    /// What its peers dial. `host_address` stands in for that of a host that gave none.
    pub(super) fn address(&self, host_address: Option<IpAddr>) -> IpAddr {
        self.readings.address.or(host_address).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// The outcome of the probe that it was told to make, with the error if there was one.
    pub(super) fn probed(&self) -> Option<Option<&str>> {
        let probed = self.state.probed.as_ref()?;
        (Some(probed.peer) == self.probe).then_some(probed.error.as_deref())
    }

    pub(super) fn is_probing(&self) -> bool {
        self.probe.is_some() && self.probed().is_none()
    }

    pub(super) fn restore_round(&self) -> Option<u64> {
        if let DiskTask::Restore(restore) = &**self.disk_task.as_ref()? { Some(restore.round) } else { None }
    }

    /// The outcome of the restore that it was told to make.
    pub(super) fn restored(&self) -> Option<Restored> {
        self.state.inventory.as_ref()?.restored.filter(|it| Some(it.round) == self.restore_round())
    }

    pub(super) fn is_restoring(&self) -> bool {
        self.restore_round().is_some() && self.restored().is_none_or(|restored| restored.is_damaged)
    }

    /// An agent that is given its id may have failed its checks before that.
    pub(super) fn unfit(&self, machine: u32) -> Option<Failure> {
        let why = self.state.unfit.as_deref()?;
        let own = self.node.as_deref().filter(|_| why.machine.is_none_or(|it| it == machine));
        Some(Failure { machine: why.machine.or(Some(machine)), ..why.clone() }.on_node(own))
    }

    /// Whether it is used only for want of others.
    pub(super) fn is_doubted(&self) -> bool {
        self.is_suspect || (self.readings.health.gpu_fault.is_some() && !self.is_needed)
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.state.leaving || self.giving_way
    }

    pub(super) fn has_succeeded(&self, attempt: Option<u32>) -> bool {
        self.inherited_success || (self.state.succeeded && self.state.attempt == attempt)
    }

    pub(super) fn has_reaped(&self, attempt: Option<u32>) -> bool {
        self.state.attempt == attempt && (self.state.stage.is_idle() || self.is_stuck())
    }

    /// Its processes have had SIGKILL, and are still there. It counts as unreachable.
    pub(super) fn is_stuck(&self) -> bool {
        !self.state.stage.is_idle()
            && self.state.unfit.as_ref().is_some_and(|why| why.kind == FailureKind::Unkillable)
    }

    /// Whether it has gone to exit with the verdict, so that no controller will replace it.
    pub(super) fn has_had_verdict(&self) -> bool {
        self.state.stage == Stage::Finished && (self.is_dismissed || self.state.leaving)
    }

    /// Whether the attempt can succeed without this machine from here on.
    pub(super) fn is_dispensable(&self, attempt: Option<u32>) -> bool {
        self.has_succeeded(attempt) && self.state.stage != Stage::Serving
    }
}

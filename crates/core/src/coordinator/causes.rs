//! The failures that only the coordinator can see. Agents report the rest.

use std::time::Instant;

use paceline_model::{Failure, FailureKind};

use super::agent::Agent;
use super::attempt::Attempt;
use super::machines::Machines;
use super::state::{Host, JobState, Phase};

pub(super) const REPLACED: &str = "was lost, and a new pod took its place";

/// Judges one machine's part in the open attempt.
pub(super) struct Causes<'a> {
    pub job: &'a JobState,
    pub machines: &'a Machines,
    pub attempt: &'a Attempt,
}

impl Causes<'_> {
    /// Why a machine that names no failure is nevertheless not taking part in the running attempt.
    pub(super) fn absence(&self, now: Instant, machine: u32) -> Option<Failure> {
        let (agent, attempt) = (self.machines.get(machine)?, self.job.ledger.attempt());
        let is_member = self.machines.slot(machine).is_some();
        // The attempt ends with its coordinator's host, even if that has no part in it.
        let is_needed = if is_member { !agent.is_dispensable(attempt) } else { self.job.is_host(machine) };
        let (kind, summary) = if self.job.phase != Phase::Running || !is_needed {
            return None;
        } else if agent.giving_way {
            (FailureKind::Lost, "a newer agent came for its place")
        } else if agent.state.leaving {
            (FailureKind::Preempted, "was told to stop")
        } else if is_member && agent.state.attempt != attempt && !agent.launched {
            (FailureKind::CutOff, "missed the start of the attempt, because the coordinator went away")
        } else if is_member && agent.state.unfit.is_some() {
            (FailureKind::Lost, "failed a check as the attempt began")
        } else {
            return None;
        };
        Some(self.attempt.dated(now, Failure::new(kind, Some(machine), summary)))
    }

    pub(super) fn is_in_attempt(&self, machine: u32) -> bool {
        self.job.ledger.open && self.machines.slot(machine).is_some()
    }

    /// The failure that an agent's disappearance is, if the open attempt still needed it.
    pub(super) fn loss(&self, now: Instant, machine: u32, agent: &Agent, summary: &str) -> Option<Failure> {
        let attempt = self.job.ledger.attempt();
        let is_needed =
            self.is_in_attempt(machine) && !agent.is_dispensable(attempt) && !agent.has_reaped(attempt);
        let loss =
            Failure::new(FailureKind::Lost, Some(machine), summary).with_last_memory(agent.readings.memory());
        is_needed.then(|| self.attempt.dated(agent.heard.min(now), loss))
    }

    /// A new agent in a recovered attempt means that the one who ran it is gone.
    pub(super) fn replacement(&self, now: Instant, machine: u32) -> Option<Failure> {
        self.machines.get(machine).filter(|agent| agent.fresh && self.is_in_attempt(machine))?;
        let (heard, memory) =
            self.job.host.as_ref().filter(|_| machine == 0).map(Host::former).unwrap_or_default();
        let loss = Failure::new(FailureKind::Lost, Some(machine), REPLACED).with_last_memory(memory);
        Some(self.attempt.dated(heard.unwrap_or(now), loss))
    }
}

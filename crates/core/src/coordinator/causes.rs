//! The failures that only the coordinator can see. Agents report the rest.

use std::time::Instant;

use paceline_model::{Failure, FailureKind, text};

use super::agent::Agent;
use super::attempt::Attempt;
use super::host::Host;
use super::machines::{Machines, Mark};
use super::state::{JobState, Phase};
use crate::DISPLACED;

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
            (FailureKind::Lost, DISPLACED)
        } else if agent.state.leaving {
            (FailureKind::Preempted, "was told to stop")
        } else if is_member && agent.state.attempt != attempt && !agent.launched {
            // A standalone coordinator cannot tell its own absence from that of all its machines.
            let (blamed, summary) = match self.job.host {
                Some(_) => (0, format!("went away before machine {machine} had the start of the attempt")),
                None => (machine, "was disconnected from the coordinator, and missed the start".into()),
            };
            return Some(self.attempt.dated(now, Failure::new(FailureKind::CutOff, Some(blamed), summary)));
        } else if is_member && agent.state.unfit.is_some() {
            (FailureKind::Lost, "failed a check as the attempt began")
        } else {
            return None;
        };
        Some(self.attempt.dated(now, Failure::new(kind, Some(machine), summary)))
    }

    /// For a recovered attempt whose machines have had their time to come back.
    pub(super) fn no_return(&self, now: Instant) -> Option<Failure> {
        let (machine, summary) = match self.machines.awaited_members()[..] {
            [] => return None,
            [_, _, ..] if self.job.host.is_some() && self.machines.count(Mark::Heard) == 1 => {
                (0, "was cut off: no other machine came back to it")
            }
            [first, ..] => (first, "was lost: it did not find the new coordinator"),
        };
        Some(self.attempt.dated(now, Failure::new(FailureKind::Lost, Some(machine), summary)))
    }

    pub(super) fn is_in_attempt(&self, machine: u32) -> bool {
        self.job.ledger.open && self.machines.slot(machine).is_some()
    }

    /// The failure that an agent's disappearance is, if the open attempt still needed it.
    pub(super) fn loss(&self, now: Instant, machine: u32, agent: &Agent, summary: &str) -> Option<Failure> {
        let attempt = self.job.ledger.attempt();
        let is_needed =
            self.is_in_attempt(machine) && !agent.is_dispensable(attempt) && !agent.has_reaped(attempt);
        let loss = Failure::new(FailureKind::Lost, Some(machine), summary)
            .with_last_memory(agent.readings.footprint());
        is_needed.then(|| self.attempt.dated(agent.heard.min(now), loss))
    }

    /// The same, for one that has been silent for too long.
    pub(super) fn silence(
        &self,
        now: Instant,
        machine: u32,
        agent: &Agent,
        summary: &str,
    ) -> Option<Failure> {
        let loss = self.loss(now, machine, agent, summary)?;
        if !self.is_host_doubted(now) {
            return Some(loss);
        }
        let summary =
            format!("was cut off: it heard from no other machine for {}", text::duration(agent.lost_after));
        Some(Failure {
            attempt: loss.attempt,
            after: loss.after,
            ..Failure::new(FailureKind::Lost, Some(0), summary)
        })
    }

    /// An agent that hears nothing blames the host. If the host was in touch with others, the fault is that agent's.
    pub(super) fn as_seen_here(&self, now: Instant, machine: u32, agent: &Agent, cause: &Failure) -> Failure {
        let blames_host = cause.kind == FailureKind::CutOff && cause.machine == Some(0) && machine != 0;
        // Once that is the attempt's cause, every agent repeats it.
        let is_accepted = matches!(&self.job.phase, Phase::Stopping { cause: best, .. } if best.kind == FailureKind::CutOff);
        if !blames_host
            || is_accepted
            || self.job.host.is_none()
            || !agent.launched
            || self.is_host_doubted(now)
        {
            return cause.clone();
        }
        let own = Failure::new(
            FailureKind::Lost,
            Some(machine),
            "was cut off from machine 0, and stopped its trainers",
        );
        Failure { attempt: cause.attempt, after: cause.after, ..own }
    }

    fn is_host_doubted(&self, now: Instant) -> bool {
        self.job.host.as_ref().is_some_and(|host| host.is_doubted(now))
    }

    /// A new agent in a recovered attempt means that the one who ran it is gone.
    pub(super) fn replacement(&self, now: Instant, machine: u32) -> Option<Failure> {
        let is_new = |agent: &Agent| {
            agent.fresh
                || (agent.run.is_none() && self.job.recovered_attempt.is_some_and(|began| agent.born > began))
        };
        self.machines.get(machine).filter(|agent| is_new(agent) && self.is_in_attempt(machine))?;
        let (heard, memory) =
            self.job.host.as_ref().filter(|_| machine == 0).map(Host::former).unwrap_or_default();
        let loss = Failure::new(FailureKind::Lost, Some(machine), REPLACED).with_last_memory(memory);
        Some(self.attempt.dated(heard.unwrap_or(now), loss))
    }
}

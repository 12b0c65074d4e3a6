//! The failures that only the coordinator can see. Agents report the rest.

use std::time::Instant;

use paceline_model::{Failure, FailureKind, text};

use super::Job;
use crate::DISPLACED;
use crate::coordinator::agent::Agent;
use crate::coordinator::machines::Mark;
use crate::coordinator::state::Phase;

pub(super) const REPLACED: &str = "was lost, and a new pod took its place";

impl Job {
    /// Why a machine that names no failure is nevertheless not taking part in the running attempt.
    pub(super) fn absence(&self, now: Instant, machine: u32) -> Option<Failure> {
        let (agent, attempt) = (self.machines.get(machine)?, self.state.ledger.attempt());
        let is_member = self.machines.slot(machine).is_some();
        // The attempt ends with its coordinator's host, even if that has no part in it.
        let is_needed = if is_member { !agent.is_dispensable(attempt) } else { self.state.is_host(machine) };
        let (kind, summary) = if self.state.phase != Phase::Running || !is_needed {
            return None;
        } else if agent.giving_way {
            (FailureKind::Lost, DISPLACED)
        } else if agent.state.leaving {
            (FailureKind::Preempted, "was told to stop")
        } else if is_member && agent.state.attempt != attempt && !agent.launched {
            // A standalone coordinator cannot tell its own absence from that of all its machines.
            let (blamed, summary) = match self.state.host {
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
            [_, _, ..] if self.state.host.is_some() && self.machines.count(Mark::Heard) == 1 => {
                (0, "was cut off: no other machine came back to it")
            }
            [first, ..] => (first, "was lost: it did not find the new coordinator"),
        };
        Some(self.attempt.dated(now, Failure::new(FailureKind::Lost, Some(machine), summary)))
    }

    pub(super) fn is_in_attempt(&self, machine: u32) -> bool {
        self.state.ledger.open && self.machines.slot(machine).is_some()
    }

    /// The failure that an agent's disappearance is, if the open attempt still needed it.
    pub(super) fn loss(&self, now: Instant, machine: u32, agent: &Agent, summary: &str) -> Option<Failure> {
        let attempt = self.state.ledger.attempt();
        let is_needed =
            self.is_in_attempt(machine) && !agent.is_dispensable(attempt) && !agent.has_reaped(attempt);
        let loss = Failure::new(FailureKind::Lost, Some(machine), summary)
            .with_last_memory(agent.readings.footprint())
            .on_node(agent.node.as_deref());
        is_needed.then(|| self.attempt.dated(agent.heard.min(now), loss))
    }

    /// The loss of an agent that has been silent for too long may be the host's own.
    pub(super) fn blame_for_silence(&self, now: Instant, agent: &Agent, loss: Failure) -> Failure {
        if !self.is_host_doubted(now) {
            return loss;
        }
        let summary =
            format!("was cut off: it heard from no other machine for {}", text::duration(agent.lost_after));
        lost_instead(&loss, 0, &summary)
    }

    /// An agent that hears nothing blames the host. If the host was in touch with others, the fault is that agent's.
    pub(super) fn as_seen_here(&self, now: Instant, machine: u32, agent: &Agent, cause: &Failure) -> Failure {
        let blames_host = cause.kind == FailureKind::CutOff && cause.machine == Some(0) && machine != 0;
        // Once that is the attempt's cause, every agent repeats it.
        let is_accepted = matches!(&self.state.phase, Phase::Stopping { cause: best, .. } if best.kind == FailureKind::CutOff);
        if !blames_host
            || is_accepted
            || self.state.host.is_none()
            || !agent.launched
            || self.is_host_doubted(now)
        {
            return cause.clone();
        }
        lost_instead(cause, machine, "was cut off from machine 0, and stopped its trainers")
    }

    fn is_host_doubted(&self, now: Instant) -> bool {
        self.state.host.as_ref().is_some_and(|host| host.is_doubted(now))
    }

    /// A new agent in a recovered attempt means that the one who ran it is gone.
    pub(super) fn replacement(&self, now: Instant, machine: u32) -> Option<Failure> {
        let is_new = |agent: &Agent| {
            agent.fresh
                || (agent.run.is_none()
                    && self.state.recovered_attempt.is_some_and(|began| agent.born > began))
        };
        self.machines.get(machine).filter(|agent| is_new(agent) && self.is_in_attempt(machine))?;
        let host = self.state.host.as_ref().filter(|_| machine == 0);
        let (heard, memory) = host.map(|host| (host.former_heard, host.former_memory)).unwrap_or_default();
        let loss = Failure::new(FailureKind::Lost, Some(machine), REPLACED).with_last_memory(memory);
        let loss = loss.on_node(host.and_then(|host| host.former_node.as_deref()));
        Some(self.attempt.dated(heard.unwrap_or(now), loss))
    }
}

/// The loss of `machine`, with the date of `cause`.
fn lost_instead(cause: &Failure, machine: u32, summary: &str) -> Failure {
    let loss = Failure::new(FailureKind::Lost, Some(machine), summary);
    Failure { attempt: cause.attempt, after: cause.after, ..loss }
}

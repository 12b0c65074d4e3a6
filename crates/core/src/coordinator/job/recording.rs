//! What a standalone coordinator passes on to its history. No decision reads any of it.

use std::time::Instant;

use paceline_model::{
    Announcement, Failure, FailureKind, Hello, Incident, IncidentKind, JobStatus, Record, RunId, RunState,
    Topic,
};

use super::Job;
use crate::coordinator::context::{Context, Effect};
use crate::coordinator::machines::Mark;

/// The history has the earlier ones. These bound what a job holds in memory.
const ATTEMPTS_KEPT: usize = 100;
const DETAILS_KEPT: usize = 16;

/// It changes whenever the job's record is worth writing at once.
pub(in crate::coordinator) type Milestone = (u32, bool, bool, bool, usize);

impl Job {
    pub(in crate::coordinator) fn milestone(&self) -> Milestone {
        let ledger = &self.state.ledger;
        let notes = ledger.findings.len() + self.incidents.len();
        (ledger.attempts, ledger.open, ledger.verdict.is_some(), self.is_abandoned(), notes)
    }

    pub(in crate::coordinator) fn pass_milestone(&mut self, ctx: &mut Context, before: Milestone) {
        self.past.absorb(&self.state.ledger.account.spans, &self.state.ledger.failures);
        self.past.keep_latest(ATTEMPTS_KEPT, DETAILS_KEPT);
        let (_, _, had_verdict, ..) = before;
        let record = self.record_to_keep(ctx.now).filter(|_| !had_verdict);
        ctx.effects.extend(record.map(|record| Effect::Record(record.into())));
    }

    /// `None` while a job waits for its first attempt, since that gives the run its id. A leader wants only the last, for its page.
    pub(in crate::coordinator) fn record_to_keep(&self, now: Instant) -> Option<Record> {
        let ledger = &self.state.ledger;
        // Agents that only pass through on their way out of an earlier run are no job.
        let has_ended_early = || {
            ledger.verdict.is_some()
                || (self.is_abandoned()
                    && self.machines.count(Mark::Heard) > 0
                    && self.machines.iter().all(|(_, agent)| agent.run.is_none()))
        };
        let is_wanted = self.state.host.is_none() || self.is_abandoned();
        (is_wanted && (ledger.run.is_some() || has_ended_early())).then(|| Record {
            nodes: self.machines.iter().filter_map(|(_, agent)| agent.node.clone()).collect(),
            ..self.record(now)
        })
    }

    pub(in crate::coordinator) fn record(&self, now: Instant) -> Record {
        let ledger = &self.state.ledger;
        let is_gone = self.is_abandoned() && ledger.verdict.is_none();
        let last = self.machines.iter().map(|(_, agent)| agent).filter(|_| is_gone).max_by_key(|it| it.heard);
        let heard = last.map_or(now, |agent| agent.heard);
        let mut status = self.status(heard, None);
        status.failures.extend(self.last_cause.clone());
        let phase =
            last.map(|agent| if agent.state.leaving { RunState::Stopped } else { RunState::Vanished });
        if phase == Some(RunState::Vanished) && ledger.open {
            status.failures.push(self.attempt.dated(heard, self.attempt.with_last_stall(self.silence())));
        }
        let record = Record::new(ledger.run.unwrap_or(RunId(self.founder)).to_string(), &status, &self.past);
        Record {
            phase: phase.unwrap_or(record.phase),
            remarks: ledger.remarks.clone(),
            step_times: self.step_times.points.clone(),
            incidents: self.incidents.clone(),
            ..record
        }
    }

    /// Only in a job of one machine does it point to a node.
    fn silence(&self) -> Failure {
        match self.machines.iter().next().filter(|_| self.machines.len() == 1) {
            Some((machine, agent)) => Failure::new(FailureKind::Lost, Some(machine), "fell silent")
                .with_last_memory(agent.readings.footprint())
                .on_node(agent.node.as_deref()),
            None => Failure::new(FailureKind::Lost, None, "every machine fell silent"),
        }
    }

    pub(super) fn note_incident(&mut self, now: Instant, kind: IncidentKind, machine: u32, text: String) {
        if let Some(node) = self.machines.node_of(machine) {
            Incident { kind, node: node.into(), machine: Some(machine), age: self.clock.age(now), text }
                .add_to(&mut self.incidents);
        }
    }

    pub(super) fn publish(&self, ctx: &mut Context, topic: Topic, text: String) {
        let ledger = &self.state.ledger;
        let announcement =
            Announcement { topic, text, run: ledger.run, attempt: ledger.attempt(), cause: None };
        ctx.effects.push(Effect::Announce { job: self.state.name.clone(), announcement });
    }
}

/// For a verdict that an agent brings from an earlier coordinator, which may have died before it wrote that down.
pub(in crate::coordinator) fn record_of(hello: &Hello) -> Option<Record> {
    let ledger = &hello.ledger;
    let mut status = JobStatus::new(&hello.job, hello.shape.size, hello.policy.max_restarts, ledger);
    status.set_time(ledger.account.clone(), hello.age);
    let record = Record::new(ledger.run?.to_string(), &status, &Default::default());
    Some(Record { remarks: ledger.remarks.clone(), ..record })
}

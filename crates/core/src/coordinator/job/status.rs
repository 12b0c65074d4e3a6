//! The job as `agent status` shows it, and where its ranks are.

use std::time::{Duration, Instant};

use paceline_model::{
    Concern, ConcernKind, Detail, FailureKind, JobStatus, LogQuery, MachineState, MachineStatus, SetAside,
    SetAsideReason, Trouble, text,
};

use super::Job;
use crate::coordinator::agent::Agent;
use crate::coordinator::state::Phase;
use crate::coordinator::{StreamId, streaks};

/// A machine that has missed this many heartbeats is worth a look, though it is not lost yet.
const MISSED_HEARTBEATS: u32 = 2;
/// For a job that makes steps. It may be no stall yet, as nothing shows where its ranks are.
const NOTABLE_SILENCE: Duration = Duration::from_secs(30);

impl Job {
    /// With no detail at all, it has no machines.
    pub(in crate::coordinator) fn status(&self, now: Instant, detail: Option<Detail>) -> JobStatus {
        let Self { state: job, machines, rendezvous, attempt, watch, clock, .. } = self;
        let mut status = JobStatus::new(&job.name, job.shape.size, job.policy.max_restarts, &job.ledger);
        status.set_time(attempt.account(job, watch), clock.age(now));
        status.phase_for = now.saturating_duration_since(job.phase_since);
        let stall = watch.stall(now).map(|stall| machines.locate(attempt.dated(now, stall)));
        let cause = match &job.phase {
            Phase::Gathering { .. } => {
                status.waiting_for = rendezvous.awaited(machines);
                if job.ledger.attempts == 0 {
                    status.phase_for = status.time.waiting;
                }
                None
            }
            Phase::Running => {
                (status.phase_for, status.waiting_for) = (attempt.age(now), machines.awaited_members());
                status.progress_age = watch.last_progress().map(|at| now.saturating_duration_since(at));
                status.stall = stall.clone();
                status.stragglers = attempt.stragglers.named.iter().map(|it| it.straggler.clone()).collect();
                stall.as_ref()
            }
            Phase::Delivering => None,
            Phase::Stopping { cause, .. } => {
                let is_unreaped = |agent: &Agent| !agent.lost && !agent.has_reaped(job.ledger.attempt());
                let is_pending =
                    |&id: &u32| machines.slot(id).is_some() && machines.get(id).is_none_or(is_unreaped);
                status.waiting_for = (0..machines.len()).filter(is_pending).collect();
                status.phase = paceline_model::Phase::Stopping;
                status.failures.push(cause.clone());
                Some(cause)
            }
            Phase::Finished { .. } | Phase::Abandoned => {
                job.ledger.verdict.as_ref().and_then(|verdict| verdict.cause.as_ref())
            }
        };
        status.set_pace(attempt.pace.steps);
        if let Some(detail) = detail {
            status.machines = (0..machines.len()).map(|id| self.machine_status(now, id, detail)).collect();
            let members = machines.members().iter().filter_map(|&id| machines.get(id));
            status.failures.iter_mut().for_each(|failure| self.past.complete(failure));
            members.for_each(|agent| status.add_features(&agent.readings.training.features));
        }
        for straggler in &status.stragglers {
            if let Some(MachineStatus { concerns, .. }) = status.machines.get_mut(straggler.machine as usize)
            {
                let place = concerns.partition_point(|other| other.kind <= ConcernKind::Straggler);
                concerns.insert(place, Concern { kind: ConcernKind::Straggler, text: straggler.in_words() });
            }
        }
        if let Some((cause, suspect)) =
            cause.and_then(|cause| Some((cause, status.machines.get_mut(cause.machine? as usize)?)))
        {
            let what =
                if cause.kind == FailureKind::Hang { "holds up the job" } else { "is the first cause" };
            let text = format!("{} {what}", cause.process().unwrap_or("it".into()));
            suspect.concerns.insert(0, Concern { kind: ConcernKind::Suspect, text });
        }
        status.find_trouble();
        let silence = status
            .progress_age
            .filter(|it| *it >= NOTABLE_SILENCE && self.step_times.is_paused(status.attempt));
        let pause = silence
            .map(|it| Trouble { grave: false, text: format!("no progress for {}", text::duration(it)) });
        status.time_left.take_if(|_| pause.is_some() || status.stall.is_some());
        status.trouble = status.trouble.take().filter(|it| it.grave || pause.is_none()).or(pause);
        JobStatus { checkpoint: self.checkpoints.status(now, &status), ..status }
    }

    fn machine_status(&self, now: Instant, machine: u32, detail: Detail) -> MachineStatus {
        let Self { state: job, machines, .. } = self;
        let slot = machines.slot(machine);
        let Some(agent) = machines.get(machine) else { return MachineStatus::missing(machine, slot) };
        let silence = now.saturating_duration_since(agent.heard);
        let mut status = MachineStatus::new(machine, slot, &agent.state, &agent.readings, silence, detail);
        (status.node, status.address) = (agent.node.clone(), status.address.or(job.host_address()));
        if status.state == MachineState::Finished {
            return status;
        }
        let gpu_fault = agent
            .readings
            .health
            .gpu_fault
            .clone()
            .map(|text| SetAside { reason: SetAsideReason::Check, text });
        let objection = streaks::against(job, machine, agent.incarnation).or(gpu_fault);
        if let Some(SetAside { reason, text }) =
            objection.filter(|_| slot.is_none() && status.set_aside.is_none())
        {
            status.put_aside(reason, text);
        }
        if agent.lost {
            status.state = MachineState::Lost;
        }
        if agent.lost || silence > MISSED_HEARTBEATS * agent.heartbeat() {
            let text = format!("not heard from for {}", text::duration(silence));
            status.concerns.insert(0, Concern { kind: ConcernKind::Silent, text });
        }
        status
    }

    /// The agent that has the logs asked for.
    pub(in crate::coordinator) fn stream_with_logs(&self, query: &LogQuery) -> Result<StreamId, String> {
        let machines = &self.machines;
        let (mut ranks, rank) = (0, query.rank.unwrap_or(0));
        let has_rank = |&machine: &u32| match machines.get(machine) {
            Some(agent) if query.service => agent
                .readings
                .processes
                .iter()
                .any(|process| process.role != "trainer" && process.rank == rank),
            // One that has never come is most likely the same as the others.
            agent => {
                ranks += agent
                    .or(machines.iter().next().map(|(_, other)| other))
                    .map_or(0, |agent| agent.trainers);
                ranks > rank
            }
        };
        let machine = query
            .machine
            .or_else(|| machines.members().iter().copied().find(has_rank))
            .ok_or_else(|| match query.service {
                true => {
                    format!("no machine runs a service of rank {rank} now; if one did, give its --machine")
                }
                false => format!("the job has no trainer of rank {rank}"),
            })?;
        machines.stream_of(machine).ok_or_else(|| match machine < machines.len() {
            true => format!("machine {machine} has those logs, and it is not connected"),
            false => format!("the job has {}, numbered from 0", text::counted(machines.len(), "machine")),
        })
    }
}

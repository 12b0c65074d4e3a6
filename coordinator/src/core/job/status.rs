//! The job as `agent status` shows it, and where its ranks are.

use std::time::Instant;

use paceline_model::{
    self as proto, Concern, ConcernKind, Detail, JobStatus, LogQuery, MachineState, MachineStatus,
    SetAsideReason, limits, text,
};

use super::{Job, Phase};
use crate::core::StreamId;

/// A machine that has missed this many heartbeats is worth a look, though it is not lost yet.
const MISSED_HEARTBEATS: u32 = 2;

impl Job {
    /// With no detail at all, it has no machines.
    pub(in crate::core) fn status(&self, now: Instant, detail: Option<Detail>) -> JobStatus {
        let mut status = JobStatus::new(&self.name, self.shape.size, self.policy.max_restarts, &self.ledger);
        status.set_time(self.account(), self.books.age(now));
        status.phase_for = now.saturating_duration_since(self.phase_since);
        let mut cause = None;
        match &self.phase {
            Phase::Gathering { .. } => {
                status.waiting_for = self.awaited_for_the_start();
                status.phase_for =
                    if self.ledger.attempts == 0 { status.time.waiting } else { status.phase_for };
            }
            Phase::Running { .. } => {
                status.phase_for = now.saturating_duration_since(self.attempt_since);
                status.waiting_for = self.awaited_members();
                status.progress_age = self.watch.last_progress().map(|at| now.saturating_duration_since(at));
                cause = self.stall();
                status.stall = cause.cloned().map(|mut stall| {
                    let silence = text::duration(self.watch.silence(now));
                    stall.summary = text::line(
                        &format!("no progress for {silence}: {}", stall.summary),
                        limits::LINE_BYTES,
                    );
                    stall
                });
            }
            Phase::Stopping { cause: best, .. } => {
                let attempt = self.ledger.attempt();
                let pending =
                    |&id: &u32| self.seats.get(id).is_none_or(|h| !h.lost && !h.has_reaped(attempt));
                status.waiting_for = (0..self.seats.len())
                    .filter(|&id| self.seats.slot(id).is_some())
                    .filter(pending)
                    .collect();
                status.phase = proto::Phase::Stopping;
                status.failures.push(best.clone());
                cause = Some(best);
            }
            Phase::Finished { .. } | Phase::Abandoned => {
                cause = self.ledger.verdict.as_ref().and_then(|verdict| verdict.cause.as_ref())
            }
        }
        if let Some(detail) = detail {
            status.machines =
                (0..self.seats.len()).map(|machine| self.machine_status(now, machine, detail)).collect();
        }
        if let Some((cause, suspect)) =
            cause.and_then(|cause| Some((cause, status.machines.get_mut(cause.machine? as usize)?)))
        {
            let who = cause
                .role
                .as_ref()
                .zip(cause.rank)
                .map_or("it".into(), |(role, rank)| format!("{role} rank {rank}"));
            let what =
                if cause.kind == proto::FailureKind::Hang { "the odd one out" } else { "the first cause" };
            suspect
                .concerns
                .insert(0, Concern { kind: ConcernKind::Suspect, text: format!("{who} is {what}") });
        }
        status
    }

    fn machine_status(&self, now: Instant, machine: u32, detail: Detail) -> MachineStatus {
        let slot = self.seats.slot(machine);
        let Some(holder) = self.seats.get(machine) else { return MachineStatus::missing(machine, slot) };
        let silence = now.saturating_duration_since(holder.heard);
        let mut status = MachineStatus::new(machine, slot, &holder.state, &holder.readings, silence, detail);
        status.address = status.address.or(self.host_address);
        if status.state == MachineState::Finished {
            return status;
        }
        if let Some(strikes) = self.strikes_against(machine, holder.incarnation).filter(|_| slot.is_none()) {
            status.put_aside(
                SetAsideReason::Failures,
                format!("was the first cause {} running", text::counted(strikes, "time")),
            );
        }
        if holder.lost {
            status.state = MachineState::Lost;
        }
        if holder.lost || silence > MISSED_HEARTBEATS * limits::heartbeat_interval(holder.lost_after) {
            let text = format!("not heard from for {}", text::duration(silence));
            status.concerns.insert(0, Concern { kind: ConcernKind::Silent, text });
        }
        status
    }

    /// The agent that has the logs asked for.
    pub(in crate::core) fn keeper_of(&self, query: &LogQuery) -> Result<StreamId, String> {
        let (mut ranks, rank) = (0, query.rank.unwrap_or(0));
        let has_rank = |&machine: &u32| match self.seats.get(machine) {
            Some(holder) if query.service => holder
                .readings
                .processes
                .iter()
                .any(|process| process.role != "trainer" && process.rank == rank),
            // One that has never come is most likely the same as the others.
            holder => {
                ranks += holder
                    .or(self.seats.iter().next().map(|(_, other)| other))
                    .map_or(0, |holder| holder.trainers);
                ranks > rank
            }
        };
        let machine = query
            .machine
            .or_else(|| self.seats.lineup().iter().copied().find(has_rank))
            .ok_or_else(|| match query.service {
                true => {
                    format!("no machine runs a service of rank {rank} now; if one did, give its --machine")
                }
                false => format!("the job has no trainer of rank {rank}"),
            })?;
        self.stream_of(machine).ok_or_else(|| match machine < self.seats.len() {
            true => format!("machine {machine} has those logs, and it is not connected"),
            false => format!("the job has {}, numbered from 0", text::counted(self.seats.len(), "machine")),
        })
    }
}

//! The job as `agent status` shows it.

use std::time::Instant;

use paceline_proto::{self as proto, JobStatus, MachineState, MachineStatus};

use super::{Job, Phase};

impl Job {
    pub(in crate::core) fn status(&self, now: Instant) -> JobStatus {
        let mut status = JobStatus::new(&self.name, self.seats.len(), self.policy.max_restarts, &self.ledger);
        status.phase_for = now.saturating_duration_since(self.phase_since);
        status.machines = (0..self.seats.len()).map(|machine| self.machine_status(machine)).collect();
        match &self.phase {
            Phase::Gathering { .. } => status.waiting_for = self.seats.unready().iter().copied().collect(),
            Phase::Running { .. } => {
                status.phase_for = now.saturating_duration_since(self.attempt_since);
                status.waiting_for =
                    (0..self.seats.len()).filter(|&id| self.seats.get(id).is_none()).collect();
            }
            Phase::Stopping { cause, .. } => {
                let attempt = self.ledger.attempt();
                let pending =
                    |&id: &u32| self.seats.get(id).is_none_or(|h| !h.lost && !h.has_reaped(attempt));
                status.waiting_for = (0..self.seats.len()).filter(pending).collect();
                status.phase = proto::Phase::Stopping;
                status.failures.push(cause.clone());
            }
            Phase::Finished { .. } | Phase::Abandoned => {}
        }
        status
    }

    fn machine_status(&self, machine: u32) -> MachineStatus {
        let Some(holder) = self.seats.get(machine) else { return MachineStatus::missing(machine) };
        let mut status = MachineStatus::new(machine, &holder.state, &holder.vitals);
        status.address = status.address.or(self.host_address);
        if holder.lost && status.state != MachineState::Finished {
            status.state = MachineState::Lost;
        }
        status
    }
}

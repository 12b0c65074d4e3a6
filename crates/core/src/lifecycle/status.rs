//! What an agent can say of itself and its job without asking the coordinator.

use std::time::{Duration, Instant};

use paceline_model::{Detail, JobStatus, MachineStatus, Phase, Readings, Stage, Training};

use super::{Hosting, Lifecycle, Work};

impl Lifecycle {
    /// Adds the agent's age, and the attempt's. That goes on after the processes, as the attempt may be accounted for only then.
    pub fn timed(&self, now: Instant, mut readings: Readings) -> Readings {
        self.leave_out_suspension(now, &mut readings);
        let readings = Readings { uptime: now.saturating_duration_since(self.born), ..readings };
        let Some(started) = self.started_as(self.state.attempt) else {
            return Readings { first_progress_after: None, training: Training::default(), ..readings };
        };
        let counts = |first: &Duration| self.work == Work::Attempt || Some(*first) <= started.lasted;
        Readings {
            running_for: now.saturating_duration_since(started.since).max(Duration::from_micros(1)),
            first_progress_after: readings.first_progress_after.filter(counts),
            ..readings
        }
    }

    /// The job as far as this machine knows it, with only itself among the machines.
    pub fn status(&self, now: Instant, readings: &Readings) -> JobStatus {
        self.status_until(now, readings, None)
    }

    /// The open attempt was of use until `stalled_after`, or else until its stop.
    pub(super) fn status_until(
        &self,
        now: Instant,
        readings: &Readings,
        stalled_after: Option<Duration>,
    ) -> JobStatus {
        let Self { hello, state, .. } = self;
        let mut status =
            JobStatus::new(&hello.job, hello.shape.size, hello.policy.max_restarts, &hello.ledger);
        if status.phase == Phase::Running && state.cause.is_some() {
            status.phase = if state.stage == Stage::Ready { Phase::Waiting } else { Phase::Stopping };
        }
        let (mut account, started) = (hello.ledger.account.clone(), self.started);
        let stopped_after = self.started_as(hello.ledger.attempt()).and_then(|started| started.lasted);
        let lasted = stalled_after.or(stopped_after.map(|it| self.succeeded_unheard_after().unwrap_or(it)));
        let Training { steps, expects_steps, bad_loss_step, .. } = readings.training;
        account.update_steps(steps, bad_loss_step);
        account.update(account.start_of_work(readings.first_progress_after, steps, expects_steps), lasted);
        status.set_time(account, self.age(now));
        status.set_pace(steps);
        status.add_features(&readings.training.features);
        if status.phase == Phase::Running {
            (status.phase_for, status.progress_age) = (readings.running_for, readings.quiet_for);
        } else {
            let stopped_at = started.and_then(|started| Some(started.since + started.lasted?));
            status.phase_for = now.saturating_duration_since(stopped_at.unwrap_or(self.born));
        }
        status.failures.iter_mut().for_each(|failure| self.history.complete(failure));
        let unfit = state.unfit.as_deref().filter(|_| !hello.shape.size.is_flexible());
        status.failures.extend(state.cause.as_ref().or(unfit).filter(|_| status.verdict.is_none()).cloned());
        let slot =
            self.slot.or(hello.machine.filter(|&id| hello.admission == 0 && id < hello.shape.size.most));
        let id = hello.machine.unwrap_or(0);
        let own = MachineStatus::new(id, slot, state, readings, Duration::ZERO, Detail::All);
        status.machines = vec![MachineStatus { node: hello.node.clone(), ..own }];
        status.coordinator_error = self.link_error().map(String::from);
        status.waiting_for = match status.coordinator_error {
            None => self.waiting.first.clone(),
            Some(_) if self.rules.hosting == Hosting::Leader => vec![0],
            Some(_) => Vec::new(),
        };
        status
    }
}

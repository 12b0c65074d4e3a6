//! What the main loop tells those who ask.

use std::time::{Duration, Instant};

use paceline_model::{Detail, JobStatus, LogQuery, MachineStatus, Phase, Stage};

use super::driver::Driver;
use crate::status::{self, Query};

impl Driver<'_> {
    pub(super) fn answer(&mut self, query: Query) {
        match query {
            Query::Knowledge(asker) => drop(asker.send(self.knowledge())),
            Query::Environment(asker) => drop(asker.send(status::environment(&self.config, &self.plan))),
            Query::Stacks(asker) => {
                let stacks = self.supervisor.stacks();
                tokio::spawn(async move { asker.send(stacks.await) });
            }
            Query::Logs(query, asker) => {
                let excerpt = self.excerpt(query);
                tokio::spawn(async move { asker.send(excerpt.await) });
            }
        }
    }

    pub(super) fn excerpt(
        &mut self,
        query: LogQuery,
    ) -> impl Future<Output = paceline_model::Excerpt> + use<> {
        self.logs_read_at = Some(Instant::now());
        let error = match &self.config.export {
            Some(_) => Some("that agent starts no process, so it has no logs"),
            None => self
                .config
                .logs
                .size
                .is_none()
                .then_some("that machine keeps no logs, as its --log-size is off"),
        };
        let excerpt = self.console.archive.read(query);
        async move {
            let excerpt = excerpt.await;
            paceline_model::Excerpt { error: error.map(String::from).or(excerpt.error), ..excerpt }
        }
    }

    /// The job as far as this machine knows it.
    pub(super) fn knowledge(&mut self) -> JobStatus {
        let readings = self.readings();
        let (hello, state) = (self.lifecycle.hello(), self.lifecycle.state());
        let mut status =
            JobStatus::new(&hello.job, hello.shape.size, hello.policy.max_restarts, &hello.ledger);
        if status.phase == Phase::Running && state.cause.is_some() {
            status.phase = if state.stage == Stage::Ready { Phase::Waiting } else { Phase::Stopping };
        }
        let mut account = hello.ledger.account.clone();
        match self.stopped.filter(|stopped| Some(stopped.attempt) == hello.ledger.attempt()) {
            Some(stopped) => account.update(stopped.first_progress, Some(stopped.lasted)),
            None => account.update(readings.first_progress_after, None),
        }
        status.set_time(account, self.lifecycle.age(Instant::now()));
        status.phase_for =
            if status.phase == Phase::Running { readings.running_for } else { self.idle_since.elapsed() };
        status.progress_age = readings.quiet_for.filter(|_| status.phase == Phase::Running);
        status.failures.extend(
            state
                .cause
                .clone()
                .or(state.unfit.as_deref().cloned().filter(|_| !hello.shape.size.is_flexible()))
                .filter(|_| status.verdict.is_none()),
        );
        status.machines = vec![MachineStatus::new(
            hello.machine.unwrap_or(0),
            self.lifecycle.slot(),
            state,
            &readings,
            Duration::ZERO,
            Detail::All,
        )];
        status.coordinator_error = self.lifecycle.link_error().map(String::from);
        status.waiting_for = self.lifecycle.waiting_for();
        status
    }
}

//! Every deadline that the agent keeps, and what happens when it passes.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Stage, Verdict, exit_code, limits, text};

use super::{Action, Lifecycle, Severity, Venue, Work};

/// For a last exchange with a coordinator that is in working order.
const FAREWELL: Duration = Duration::from_secs(2);

impl Lifecycle {
    pub fn next_deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.heartbeat_deadline(),
            self.redial_deadline(),
            self.cut_off_deadline(),
            self.saving_deadline(),
            self.join_deadline(),
            self.exit_deadline(),
        ];
        deadlines.into_iter().flatten().min().filter(|_| !self.exited)
    }

    pub(super) fn expire(&mut self, now: Instant) {
        let passed = |deadline: Option<Instant>| deadline.is_some_and(|deadline| now >= deadline);
        if passed(self.cut_off_deadline()) {
            self.cut_off(now);
        }
        if passed(self.redial_deadline()) {
            self.actions.push(Action::Redial);
            self.disconnected(now, "it does not answer".into());
        }
        if passed(self.saving_deadline()) {
            self.stop(now);
        }
        if passed(self.join_deadline()) {
            self.give_up(now);
        }
    }

    pub(super) fn heartbeat_deadline(&self) -> Option<Instant> {
        let (at, _) = self.stream.as_ref()?.reported.as_ref()?;
        Some(*at + limits::heartbeat_interval(self.hello.lost_after))
    }

    /// Early enough that a new connection can still keep this machine from being lost.
    fn redial_deadline(&self) -> Option<Instant> {
        Some(self.stream.as_ref()?.heard + self.hello.lost_after * 3 / 5)
    }

    fn patience(&self) -> Duration {
        match self.rules.venue {
            Venue::Here | Venue::Leader => self.hello.lost_after,
            // Less than this would pass between two heartbeats of a healthy coordinator.
            Venue::Standalone => self.rules.disconnected_timeout.max(self.hello.lost_after * 3 / 5),
        }
    }

    fn cut_off_deadline(&self) -> Option<Instant> {
        // The only machine of a job cannot be cut off from itself, however long it was frozen.
        let alone = self.rules.venue == Venue::Here && self.hello.shape.size.pods() == 1;
        let running = matches!(self.work, Work::Attempt { .. }) && self.halt.is_none();
        (running && !alone).then(|| self.heard + self.patience())
    }

    fn cut_off(&mut self, now: Instant) {
        let silence = text::duration(now.saturating_duration_since(self.heard));
        let summary = match self.rules.venue {
            Venue::Here => format!("was frozen for {silence}"),
            Venue::Leader => {
                format!("heard nothing for {silence} from machine 0, which hosts the coordinator")
            }
            Venue::Standalone => format!("heard nothing for {silence} from {}", self.rules.coordinator),
        };
        let memory = self.hello.host_memory.filter(|_| self.rules.venue == Venue::Leader);
        let cause =
            self.own_failure(now, FailureKind::CutOff, summary).map(|cause| cause.with_last_memory(memory));
        if let Some(cause) = cause {
            self.log(Severity::Warning, format!("stopping the trainers: {cause}"));
            self.consider(cause);
        }
        self.stop(now);
    }

    fn saving_deadline(&self) -> Option<Instant> {
        self.halt.filter(|halt| !halt.complete).map(|halt| halt.deadline)
    }

    /// While we have a place, it is the coordinator that waits for the others.
    fn join_deadline(&self) -> Option<Instant> {
        let is_over = self.departure.is_some() || self.hello.ledger.verdict.is_some();
        if is_over || self.link_error().is_none() || matches!(self.work, Work::Attempt { .. }) {
            return None;
        }
        let timeout = self.hello.policy.join_timeout;
        let wait = if self.fatal_cause().is_some() { timeout.min(limits::LINGER) } else { timeout };
        Some(self.heard.max(self.idle_since) + wait)
    }

    fn fatal_cause(&self) -> Option<&Failure> {
        let unfit = self.state.unfit.as_deref().filter(|_| !self.hello.shape.size.is_flexible());
        self.state.cause.as_ref().filter(|cause| cause.is_fatal()).or(unfit)
    }

    fn give_up(&mut self, now: Instant) {
        let cause = self.fatal_cause().cloned().unwrap_or_else(|| {
            let (coordinator, error) = (&self.rules.coordinator, self.link_error().unwrap_or_default());
            let waited = text::duration(self.hello.policy.join_timeout);
            let earlier = self.state.cause.as_ref().map(|cause| format!("before that, {cause}"));
            Failure::new(
                FailureKind::Absent,
                None,
                format!("could not join {coordinator} within {waited}: {error}"),
            )
            .with_hint(
                "check that it is running, that its name resolves, and that its port is open to this pod",
            )
            .with_detail(&earlier.unwrap_or_default())
        });
        let (size, hello) = (self.hello.shape.size, &self.hello);
        // If the coordinator is really gone, it is the first machines' replacements that say so.
        let may_be_spared = size.is_flexible() && (hello.admission > 0 || hello.machine >= Some(size.least));
        if may_be_spared && cause.kind == FailureKind::Absent {
            let reason = "this pod gives up its place, as the job may be going on without it".into();
            return self
                .depart_with(now, Verdict { exit_code: exit_code::SUPERSEDED, reason, cause: Some(cause) });
        }
        self.depart_with(now, Verdict::fatal(cause));
    }

    /// When an agent with nothing left to do exits, whether or not it has been dismissed.
    pub(super) fn exit_deadline(&self) -> Option<Instant> {
        if self.work != Work::None {
            return None;
        }
        let leaving = self.departure.as_ref().map(|departure| match self.rules.venue {
            _ if self.stream.is_none() => self.idle_since,
            // The others need their coordinator until they have saved and stopped.
            Venue::Here => departure.since + self.rules.shutdown_grace + FAREWELL,
            Venue::Leader | Venue::Standalone => self.idle_since.max(departure.since) + FAREWELL,
        });
        let finished = (self.state.stage == Stage::Finished).then(|| {
            let patience = self.patience().min(limits::RECONNECT_WINDOW);
            (self.idle_since + limits::LINGER + FAREWELL).min(self.heard + patience)
        });
        let deadline = leaving.into_iter().chain(finished).min()?;
        Some(if self.free_to_go { self.idle_since } else { deadline })
    }
}

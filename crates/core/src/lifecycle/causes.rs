//! The failures that an agent finds or is told of, and the best explanation that it has.

use std::time::{Duration, Instant};

use paceline_model::{Blame, Failure, FailureKind};

use super::{Lifecycle, Severity, Work, narrator};

impl Lifecycle {
    pub(super) fn failed(&mut self, now: Instant, failure: Failure) {
        if self.halt.is_none() {
            self.actions.push(narrator::failed_here(&failure));
        }
        self.found_here(failure);
        self.stop(now);
    }

    pub(super) fn found_here(&mut self, failure: Failure) {
        let is_own = failure.kind.treatment().blames != Blame::Peer;
        self.started.iter_mut().for_each(|started| started.has_failed_here |= is_own);
        let is_named = failure.shells_code().is_some_and(|code| self.rules.fatal_exit_codes.contains(&code));
        let errors = self.hello.ledger.failures.iter().filter(|it| it.is_the_commands_error()).count();
        let limit =
            self.rules.max_errors.filter(|it| failure.is_the_commands_error() && errors >= *it as usize);
        self.consider_own(match limit {
            Some(limit) if failure.hint.is_empty() => failure.permanent().with_hint(&format!(
                "--max-errors is {limit}; on Kubernetes that comes from the manifest's own limit, such as backoffLimit"
            )),
            _ if is_named || limit.is_some() => failure.permanent(),
            _ => failure,
        });
    }

    /// What is wrong with this machine ends only the attempt, in a job that may do without it.
    pub(super) fn unfit(&mut self, now: Instant, failure: Failure) {
        if !self.hello.shape.size.is_flexible() {
            return self.failed(now, failure);
        }
        self.is_stuck = false;
        self.state.unfit = Some(Failure { attempt: None, ..self.located(failure.clone()) }.into());
        // The attempt's first cause is whatever began its stop.
        if self.halt.is_none() {
            self.failed(now, failure.retried());
        }
    }

    pub(super) fn stuck(&mut self, failure: Failure) {
        self.log(Severity::Warning, format!("still waiting: {}", failure.summary));
        if self.hello.shape.size.is_flexible() {
            self.is_stuck = self.state.unfit.replace(self.located(failure).into()).is_none();
        }
    }

    /// It is a cause only of an attempt that nothing else explains.
    pub(super) fn finished(&mut self, failure: Failure) {
        if let Some(error) = self.state.cause.as_ref().filter(|cause| cause.kind == FailureKind::PeerError) {
            self.consider_own(failure.with_detail(&format!("Then {}", error.headline())));
        }
    }

    /// A failure at this moment of the running attempt, if there is one.
    pub(super) fn dated(&self, now: Instant, failure: Failure) -> Option<Failure> {
        let started = self.started.filter(|_| self.work == Work::Attempt)?;
        Some(failure.during(started.attempt, now.saturating_duration_since(started.since)))
    }

    /// For one that is dated from this machine's own start of the attempt.
    pub(super) fn consider_own(&mut self, failure: Failure) {
        let late = self.started_as(failure.attempt).map_or(Duration::ZERO, |started| started.late);
        self.consider(Failure { after: failure.after + late, ..self.located(failure) });
    }

    /// For one that was found here. The coordinator's word of this machine may be about an earlier pod.
    fn located(&self, failure: Failure) -> Failure {
        let is_here = failure.machine == self.hello.machine;
        failure.on_node(self.hello.node.as_deref().filter(|_| is_here))
    }

    pub(super) fn consider(&mut self, cause: Failure) {
        // Trainers can still fail in the collect stage of an attempt that the job has put behind it.
        let is_past = cause.attempt.is_some() && cause.attempt != self.hello.ledger.open_attempt();
        if !is_past && self.state.cause.as_ref().is_none_or(|best| cause.outranks(best)) {
            self.state.cause = Some(cause);
        }
    }

    /// Any word of the job's age is stale by its time on the way, so the highest estimate is the best.
    pub(super) fn note_lateness(&mut self, now: Instant) {
        let (age, span) = (self.age(now), self.hello.ledger.account.spans.last());
        if let Some((started, span)) =
            self.started.as_mut().zip(span).filter(|(own, span)| own.attempt == span.attempt)
        {
            let began_at = age.saturating_sub(now.saturating_duration_since(started.since));
            started.late = started.late.max(began_at.saturating_sub(span.started));
        }
    }
}

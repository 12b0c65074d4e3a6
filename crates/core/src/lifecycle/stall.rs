//! What an agent keeps of a stall for its history. A hung job is often killed, and then has no time to write of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::{Directive, Failure, FailureKind, JobStatus, Readings, Topic, Training, text};

use super::Lifecycle;

/// The coordinator says when one is over, as any one machine may be silent for good.
#[derive(Default)]
pub(super) struct Stall {
    /// While it lasts: how long after the attempt's start it began, and when this agent heard of that.
    began: Option<(Duration, Instant)>,
    /// The latest. It stays, since a stall that a traceback interrupts is not told again.
    notice: Arc<str>,
}

impl Stall {
    pub(super) fn hear(&mut self, now: Instant, directive: &Directive) {
        let heard = self.began.map_or(now, |(_, heard)| heard);
        self.began = directive.stalled_after.map(|after| (after, heard));
        if let Some(notice) = directive.notice.as_ref().filter(|_| directive.topic == Some(Topic::Stall)) {
            self.notice = notice.clone();
        }
    }

    /// A step ends it even while the coordinator is away.
    pub(super) fn observe(&mut self, now: Instant, training: &Training) {
        let active = training.idle_for.or(training.steps.map(|steps| steps.latest_ago));
        self.began.take_if(|(_, heard)| active.is_some_and(|ago| *heard + ago < now));
    }
}

impl Lifecycle {
    pub fn is_stalled(&self) -> bool {
        self.stall.began.is_some()
    }

    /// As [`Self::status`], with a stall as the end of the open attempt.
    pub fn status_to_keep(&self, now: Instant, readings: &Readings) -> JobStatus {
        let ledger = &self.hello.ledger;
        let stall = self.stall.began.zip(ledger.attempt()).filter(|_| ledger.open);
        let Some(((after, _), attempt)) = stall else { return self.status(now, readings) };
        let mut status = self.status_until(now, readings, Some(after));
        let cause = match status.failures.pop_if(|cause| cause.attempt == Some(attempt)) {
            Some(cause) => cause.during_stall(&self.stall.notice),
            None => {
                let began = status.attempts.last().and_then(|span| span.ended).unwrap_or_default();
                let silence = text::duration(status.time.total().saturating_sub(began));
                let hang = Failure::new(FailureKind::Hang, None, format!("no progress for {silence}"));
                hang.during(attempt, after).with_detail(&self.stall.notice)
            }
        };
        status.failures.push(cause);
        status
    }
}

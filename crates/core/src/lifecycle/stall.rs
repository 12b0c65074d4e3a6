//! What an agent keeps of a stall for its history. A hung job is often killed, and then has no time to write of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::{Directive, Failure, FailureKind, JobStatus, Readings, Topic, text};

use super::Lifecycle;

/// Of the open attempt. Only the coordinator knows when it is over, as any one machine may be silent for good.
pub(super) struct Stall {
    /// From the attempt's start.
    after: Duration,
    /// Empty if this agent was away when it was told.
    notice: Arc<str>,
}

impl Lifecycle {
    pub(super) fn note_stall(&mut self, directive: &Directive) {
        let told = directive.notice.clone().filter(|_| directive.topic == Some(Topic::Stall));
        let notice = told.or(self.stall.take().map(|stall| stall.notice));
        self.stall = directive.stalled_after.map(|after| Stall { after, notice: notice.unwrap_or_default() });
    }

    pub fn is_stalled(&self) -> bool {
        self.stall.is_some()
    }

    /// As [`Self::status`], with a stall as the end of the open attempt.
    pub fn status_to_keep(&self, now: Instant, readings: &Readings) -> JobStatus {
        let ledger = &self.hello.ledger;
        let stall = self.stall.as_ref().zip(ledger.attempt()).filter(|_| ledger.open);
        let Some((Stall { after, notice }, attempt)) = stall else { return self.status(now, readings) };
        let mut status = self.status_until(now, readings, Some(*after));
        let cause = match status.failures.pop_if(|cause| cause.attempt == Some(attempt)) {
            Some(cause) => cause.during_stall(notice),
            None => {
                let began = status.attempts.last().and_then(|span| span.ended).unwrap_or_default();
                let silence = text::duration(status.time.total().saturating_sub(began));
                let hang = Failure::new(FailureKind::Hang, None, format!("no progress for {silence}"));
                hang.during(attempt, *after).with_detail(notice)
            }
        };
        status.failures.push(cause);
        status
    }
}

//! The job's age, and how long it has waited for its attempts.

use std::time::{Duration, Instant};

use paceline_model::{Histogram, Ledger};

/// Each since this coordinator took up the job.
#[derive(Clone, Debug, Default)]
pub struct Timings {
    /// The wait for every machine to be ready, for each attempt.
    pub rendezvous: Histogram,
    /// From a failure to the next start.
    pub recovery: Histogram,
}

pub(super) struct Clock {
    /// The job had this age at that moment.
    age: (Duration, Instant),
    pub timings: Timings,
}

impl Clock {
    pub(super) fn new(now: Instant) -> Self {
        Self { age: (Duration::ZERO, now), timings: Timings::default() }
    }

    pub(super) fn age(&self, now: Instant) -> Duration {
        self.age.0 + now.saturating_duration_since(self.age.1)
    }

    /// An agent has been with the job for longer than we have.
    pub(super) fn catch_up(&mut self, now: Instant, age: Duration) {
        self.age = (self.age(now).max(age), now);
    }

    /// Of the ledger's latest attempt.
    pub(super) fn since_start(&self, now: Instant, ledger: &Ledger) -> Option<Duration> {
        ledger.account.spans.last().map(|span| self.age(now).saturating_sub(span.started))
    }

    pub(super) fn record_start(&mut self, now: Instant, gathering_since: Instant, ledger: &mut Ledger) {
        let (age, failed_at) = (self.age(now), ledger.account.spans.last().and_then(|span| span.ended));
        if let Some(failed_at) = failed_at {
            self.timings.recovery.observe(age.saturating_sub(failed_at));
        }
        let waited = failed_at.map_or(age, |_| now.saturating_duration_since(gathering_since));
        self.timings.rendezvous.observe(waited);
        ledger.account.begin(ledger.attempts, age);
    }
}

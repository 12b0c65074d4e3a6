//! Keeps the job's clock, and books each attempt's time.

use std::time::{Duration, Instant};

use paceline_model::{Account, Failure, FailureKind, Ledger, Readings};
use paceline_support::metrics::Histogram;

use super::{Job, Phase};

/// Each since this coordinator took up the job.
#[derive(Clone, Debug, Default)]
pub struct Timings {
    /// The wait for every machine to be ready, for each attempt.
    pub rendezvous: Histogram,
    /// From a failure to the next start.
    pub recovery: Histogram,
}

pub(super) struct Books {
    /// The job had this age at that moment.
    age: (Duration, Instant),
    /// Both count from the open attempt's start.
    first_progress: Option<Duration>,
    failed_after: Option<Duration>,
    pub timings: Timings,
}

fn earliest(known: &mut Option<Duration>, another: Option<Duration>) {
    *known = known.iter().copied().chain(another).min();
}

impl Books {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            age: (Duration::ZERO, now),
            first_progress: None,
            failed_after: None,
            timings: Timings::default(),
        }
    }

    pub(super) fn age(&self, now: Instant) -> Duration {
        self.age.0 + now.saturating_duration_since(self.age.1)
    }

    /// An agent has been with the job for longer than we have.
    pub(super) fn catch_up(&mut self, now: Instant, age: Duration) {
        self.age = (self.age(now).max(age), now);
    }

    pub(super) fn begin_attempt(&mut self) {
        (self.first_progress, self.failed_after) = (None, None);
    }

    pub(super) fn observe(&mut self, readings: &Readings) {
        earliest(&mut self.first_progress, readings.first_progress_after);
    }
}

impl Job {
    pub(in crate::core) fn timings(&self) -> &Timings {
        &self.books.timings
    }

    /// A hang's silence was of no use.
    fn useful_until(&self, cause: &Failure) -> Duration {
        let last_progress = self.watch.last_progress().filter(|_| cause.kind == FailureKind::Hang);
        last_progress.map_or(cause.after, |at| at.saturating_duration_since(self.attempt_since))
    }

    /// The earliest sign of trouble dates the attempt's end, whichever turns out to be its first cause.
    pub(super) fn book_failure(&mut self, cause: &Failure) {
        let after = cause.attempt.map(|_| self.useful_until(cause));
        earliest(&mut self.books.failed_after, after);
    }

    pub(super) fn book_start(&mut self, now: Instant, ledger: &mut Ledger) {
        let (age, timings) = (self.books.age(now), &mut self.books.timings);
        let failed_at = ledger.account.spans.last().and_then(|span| span.ended);
        failed_at.into_iter().for_each(|failed_at| timings.recovery.observe(age.saturating_sub(failed_at)));
        timings
            .rendezvous
            .observe(failed_at.map_or(age, |_| now.saturating_duration_since(self.phase_since)));
        ledger.account.begin(ledger.attempts, age);
    }

    /// With the open attempt as it stands.
    pub(super) fn account(&self) -> Account {
        let mut account = self.ledger.account.clone();
        let stalled_after = self
            .stall()
            .filter(|_| matches!(self.phase, Phase::Running { .. }))
            .map(|stall| self.useful_until(stall));
        account.update(self.books.first_progress, self.books.failed_after.or(stalled_after));
        account
    }

    /// The ledger with the open attempt's time booked, as it ends.
    pub(super) fn closed_ledger(&self, now: Instant, has_succeeded: bool) -> Ledger {
        let mut ledger = (*self.ledger).clone();
        let lasted = ledger.account.spans.last().map(|span| self.books.age(now).saturating_sub(span.started));
        if has_succeeded {
            // A job may do all its work without a word.
            ledger.account.update(self.books.first_progress.min(lasted).or(Some(Duration::ZERO)), lasted);
        } else {
            ledger.account.update(self.books.first_progress, self.books.failed_after.min(lasted).or(lasted));
        }
        ledger
    }
}

//! Failures, in a form that every release can read.

use std::collections::BTreeMap;

use paceline_model::{Failure, FailureKind, Fatality, JobStatus, limits, text};

use super::{Malformed, byte, duration, line, micros, name};
use crate::v1;

/// Its number, and for a kind that the first release lacks, the kind that stands in for it there.
fn on_the_wire(kind: FailureKind) -> (v1::FailureKind, Option<FailureKind>) {
    match kind {
        FailureKind::Cancelled => (v1::FailureKind::Cancelled, None),
        FailureKind::Check => (v1::FailureKind::Check, None),
        FailureKind::Setup => (v1::FailureKind::Setup, None),
        FailureKind::CannotRun => (v1::FailureKind::CannotRun, None),
        FailureKind::Unkillable => (v1::FailureKind::Unkillable, None),
        FailureKind::Absent => (v1::FailureKind::Absent, None),
        FailureKind::Preempted => (v1::FailureKind::Preempted, None),
        FailureKind::Resized => (v1::FailureKind::Resized, None),
        FailureKind::Lost => (v1::FailureKind::Lost, None),
        FailureKind::Killed => (v1::FailureKind::Killed, None),
        FailureKind::Exception => (v1::FailureKind::Exception, None),
        FailureKind::Exited => (v1::FailureKind::Exited, None),
        FailureKind::Hang => (v1::FailureKind::Hang, None),
        FailureKind::CutOff => (v1::FailureKind::CutOff, None),
        FailureKind::PeerError => (v1::FailureKind::PeerError, None),
        FailureKind::FinishedEarly => (v1::FailureKind::FinishedEarly, Some(FailureKind::PeerError)),
        FailureKind::Replaced => (v1::FailureKind::Replaced, Some(FailureKind::Resized)),
        FailureKind::BadOutput => (v1::FailureKind::BadOutput, Some(FailureKind::Exited)),
        FailureKind::Other => (v1::FailureKind::Other, Some(FailureKind::Exited)),
    }
}

pub(super) fn number(kind: FailureKind) -> i32 {
    on_the_wire(kind).0.into()
}

fn as_first_released(kind: FailureKind) -> FailureKind {
    on_the_wire(kind).1.unwrap_or(kind)
}

fn known(wanted: i32) -> Option<FailureKind> {
    FailureKind::ALL.iter().copied().find(|kind| number(*kind) == wanted)
}

/// Adds up the counts that fall to one kind.
fn summed(counts: impl IntoIterator<Item = (FailureKind, u32)>) -> BTreeMap<FailureKind, u32> {
    counts.into_iter().fold(BTreeMap::new(), |mut sums, (kind, count)| {
        sums.entry(kind).and_modify(|sum| *sum = sum.saturating_add(count)).or_insert(count);
        sums
    })
}

pub(super) fn counts(by_number: impl IntoIterator<Item = (i32, u32)>) -> BTreeMap<FailureKind, u32> {
    summed(by_number.into_iter().map(|(number, count)| (known(number).unwrap_or(FailureKind::Other), count)))
}

/// The status for a caller of `GetStatus` or `ListJobs`, who may not be able to read every kind.
pub fn status_json(mut status: JobStatus, any_kind: bool) -> serde_json::Result<String> {
    if !any_kind {
        status.failures_mut().for_each(|failure| failure.kind = as_first_released(failure.kind));
        status.failure_counts =
            summed(status.failure_counts.iter().map(|(kind, count)| (as_first_released(*kind), *count)));
    }
    serde_json::to_string(&status)
}

impl From<Failure> for v1::Failure {
    fn from(failure: Failure) -> Self {
        let kind = as_first_released(failure.kind);
        Self {
            kind: number(kind),
            exact_kind: if kind == failure.kind { 0 } else { number(failure.kind) },
            fatal: failure.is_fatal(),
            attempt: failure.attempt,
            machine: failure.machine,
            role: failure.role,
            rank: failure.rank,
            exit_code: failure.exit_code.map(u32::from),
            signal: failure.signal.map(u32::from),
            after: micros(failure.after),
            summary: failure.summary,
            detail: failure.detail,
            hint: failure.hint,
        }
    }
}

impl TryFrom<v1::Failure> for Failure {
    type Error = Malformed;

    fn try_from(failure: v1::Failure) -> Result<Self, Malformed> {
        Ok(Self {
            kind: known(failure.exact_kind).or(known(failure.kind)).unwrap_or(FailureKind::Other),
            attempt: failure.attempt,
            machine: failure.machine,
            role: failure.role.as_deref().map(name),
            rank: failure.rank,
            exit_code: byte(failure.exit_code, "exit code")?,
            signal: byte(failure.signal, "signal")?,
            after: duration(failure.after),
            fatal: Fatality::as_reported(failure.fatal),
            summary: line(&failure.summary),
            detail: text::block(&failure.detail, limits::DETAIL_BYTES),
            hint: line(&failure.hint),
        })
    }
}

use std::collections::BTreeMap;

use paceline_model::{Failure, FailureKind, Fatality, limits, text};

use super::{Malformed, byte, duration, line, micros, name};
use crate::v1;

pub(super) fn number(kind: FailureKind) -> i32 {
    let kind = match kind {
        FailureKind::Cancelled => v1::FailureKind::Cancelled,
        FailureKind::Check => v1::FailureKind::Check,
        FailureKind::Setup => v1::FailureKind::Setup,
        FailureKind::CannotRun => v1::FailureKind::CannotRun,
        FailureKind::Unkillable => v1::FailureKind::Unkillable,
        FailureKind::Absent => v1::FailureKind::Absent,
        FailureKind::Preempted => v1::FailureKind::Preempted,
        FailureKind::Resized => v1::FailureKind::Resized,
        FailureKind::Lost => v1::FailureKind::Lost,
        FailureKind::Killed => v1::FailureKind::Killed,
        FailureKind::Exception => v1::FailureKind::Exception,
        FailureKind::Exited => v1::FailureKind::Exited,
        FailureKind::Hang => v1::FailureKind::Hang,
        FailureKind::CutOff => v1::FailureKind::CutOff,
        FailureKind::PeerError => v1::FailureKind::PeerError,
        FailureKind::FinishedEarly => v1::FailureKind::FinishedEarly,
        FailureKind::Replaced => v1::FailureKind::Replaced,
        FailureKind::BadOutput => v1::FailureKind::BadOutput,
        FailureKind::Other => v1::FailureKind::Other,
    };
    kind.into()
}

fn known(wanted: i32) -> Option<FailureKind> {
    FailureKind::ALL.iter().copied().find(|kind| number(*kind) == wanted)
}

/// The counts of unknown kinds are added up as `other`.
pub(super) fn counts(by_number: impl IntoIterator<Item = (i32, u32)>) -> BTreeMap<FailureKind, u32> {
    by_number.into_iter().fold(BTreeMap::new(), |mut sums, (number, count)| {
        let sum: &mut u32 = sums.entry(known(number).unwrap_or(FailureKind::Other)).or_default();
        *sum = sum.saturating_add(count);
        sums
    })
}

impl From<Failure> for v1::Failure {
    fn from(failure: Failure) -> Self {
        Self {
            kind: number(failure.kind),
            exact_kind: 0,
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
            // The last release sends four kinds in `exact_kind`, with a coarser one in `kind`.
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

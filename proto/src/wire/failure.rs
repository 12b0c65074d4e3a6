use std::collections::BTreeMap;

use paceline_model::{Failure, FailureKind, Fatality, limits, text};

use super::{Malformed, byte, duration, line, micros, name};
use crate::v1;

/// A kind has the same name in the model and in the `.proto` file.
const PREFIX: &str = "FAILURE_KIND_";

pub(super) fn number(kind: FailureKind) -> i32 {
    let name = format!("{PREFIX}{}", kind.name().to_ascii_uppercase());
    v1::FailureKind::from_str_name(&name).unwrap_or(v1::FailureKind::Other).into()
}

fn known(number: i32) -> Option<FailureKind> {
    let name = v1::FailureKind::try_from(number).ok()?.as_str_name().strip_prefix(PREFIX)?;
    FailureKind::ALL.iter().copied().find(|kind| kind.name().eq_ignore_ascii_case(name))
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
            node: failure.node.unwrap_or_default(),
            role: failure.role,
            rank: failure.rank,
            exit_code: failure.exit_code.map(u32::from),
            signal: failure.signal.map(u32::from),
            after: micros(failure.after),
            summary: failure.summary,
            detail: failure.detail,
            hint: failure.hint,
            unreadable: failure.unreadable.map(|it| (*it).into()),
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
            node: text::node_name(&failure.node),
            role: failure.role.as_deref().map(name),
            rank: failure.rank,
            exit_code: byte(failure.exit_code, "exit code")?,
            signal: byte(failure.signal, "signal")?,
            after: duration(failure.after),
            fatal: Fatality::as_reported(failure.fatal),
            summary: line(&failure.summary),
            detail: text::block(&failure.detail, limits::DETAIL_BYTES),
            hint: line(&failure.hint),
            unreadable: failure.unreadable.map(|it| Box::new(it.into())),
        })
    }
}

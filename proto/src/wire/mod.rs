//! Conversions between the generated messages and the checked types.

mod checkpoint;
mod directive;
mod failure;
mod ledger;
mod logs;
mod readings;
mod report;
mod saving;
mod stacks;
#[cfg(test)]
mod tests;
mod training;

use std::str::FromStr;
use std::time::Duration;

use paceline_model::{Detail, HistoryQuery, limits, text};

use crate::v1;

const PROTOCOL: u32 = 1;
const RELEASE: &str = env!("CARGO_PKG_VERSION");
const NAME_BYTES: usize = 64;
/// Trainers and services together.
const PROCESSES: usize = 2 * limits::PROCESSES as usize;

/// A message that cannot be acted on.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error(
        "the agent (release {release}) speaks protocol {protocol}, and the coordinator (release \
         {RELEASE}) speaks protocol {PROTOCOL}; run the same release on both"
    )]
    Protocol { protocol: u32, release: String },
    #[error("release {RELEASE} cannot read the peer's {0}; run the same release on both sides")]
    Field(&'static str),
    #[error("{what} is {value}, and the limit is {limit}")]
    Limit { what: &'static str, value: u64, limit: u64 },
}

fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}

fn duration(micros: u64) -> Duration {
    Duration::from_micros(micros).min(limits::DURATION)
}

fn name(value: &str) -> String {
    text::line(value, NAME_BYTES)
}

fn line(value: &str) -> String {
    text::line(value, limits::LINE_BYTES)
}

fn required<T>(value: Option<T>, field: &'static str) -> Result<T, Malformed> {
    value.ok_or(Malformed::Field(field))
}

fn parsed<T: FromStr>(value: &str, field: &'static str) -> Result<T, Malformed> {
    required(value.parse().ok(), field)
}

fn narrowed<T: TryFrom<u32>>(value: u32, field: &'static str) -> Result<T, Malformed> {
    required(T::try_from(value).ok(), field)
}

fn byte(value: Option<u32>, field: &'static str) -> Result<Option<u8>, Malformed> {
    value.map(|value| narrowed(value, field)).transpose()
}

fn at_most(value: u32, limit: u32, what: &'static str) -> Result<u32, Malformed> {
    if value > limit {
        return Err(Malformed::Limit { what, value: value.into(), limit: limit.into() });
    }
    Ok(value)
}

impl From<HistoryQuery> for v1::HistoryQuery {
    fn from(
        HistoryQuery { namespace, name, limit, within_seconds, brief, unfinished }: HistoryQuery,
    ) -> Self {
        Self { namespace, name, limit, within_seconds, brief, unfinished }
    }
}

impl From<v1::HistoryQuery> for HistoryQuery {
    fn from(
        v1::HistoryQuery { namespace, name, limit, within_seconds, brief, unfinished }: v1::HistoryQuery,
    ) -> Self {
        Self { namespace, name, limit, within_seconds, brief, unfinished }
    }
}

impl From<Detail> for v1::GetStatusRequest {
    fn from(detail: Detail) -> Self {
        let machine = if let Detail::Only(machine) = detail { machine } else { None };
        Self { brief: detail != Detail::All, machine, any_kind: true }
    }
}

impl From<v1::GetStatusRequest> for Detail {
    fn from(request: v1::GetStatusRequest) -> Self {
        if request.brief { Self::Only(request.machine) } else { Self::All }
    }
}

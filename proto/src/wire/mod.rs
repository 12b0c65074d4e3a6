//! Conversions between the generated messages and the checked types.

mod directive;
mod ledger;
mod logs;
mod report;
#[cfg(test)]
mod tests;
mod vitals;

use std::str::FromStr;
use std::time::Duration;

use crate::{Detail, limits, text, v1};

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

/// Maps an enum to its generated twin, which has the same variants and `Unspecified`.
macro_rules! mirror {
    ($name:ident: $($variant:ident),+) => {
        impl From<$name> for i32 {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => v1::$name::$variant.into()),+ }
            }
        }

        impl TryFrom<i32> for $name {
            type Error = Malformed;

            fn try_from(value: i32) -> Result<Self, Malformed> {
                match v1::$name::try_from(value) {
                    $(Ok(v1::$name::$variant) => Ok(Self::$variant),)+
                    Ok(v1::$name::Unspecified) | Err(_) => Err(Malformed::Field(stringify!($name))),
                }
            }
        }
    };
}
use mirror;

impl From<Detail> for v1::GetStatusRequest {
    fn from(detail: Detail) -> Self {
        match detail {
            Detail::All => Self::default(),
            Detail::Only(machine) => Self { brief: true, machine },
        }
    }
}

impl From<v1::GetStatusRequest> for Detail {
    fn from(request: v1::GetStatusRequest) -> Self {
        if request.brief { Self::Only(request.machine) } else { Self::All }
    }
}

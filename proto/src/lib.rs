//! Paceline's gRPC protocol, and the checked types that cross it.
//!
//! The generated messages in [`v1`] are converted at the edge. A checked value is within
//! [`limits`], and its text is safe to print. Other programs should build on the `.proto` file:
//! the Rust items serve Paceline's own crates.

mod account;
mod directive;
mod failure;
mod health;
mod ledger;
#[doc(hidden)]
pub mod limits;
mod lineup;
mod logs;
mod report;
mod status;
#[doc(hidden)]
pub mod text;
mod wire;

#[doc(hidden)]
pub use {
    account::{Account, Span, Times},
    directive::{Assignment, Directive, Order, Peer, Waiting, Want},
    failure::{Failure, FailureKind},
    health::{Concern, ConcernKind, Gpu, Health},
    ledger::{Ledger, RunId, Strikes, Verdict, exit_code},
    lineup::{Lineup, Size},
    logs::{Excerpt, LogQuery, Piece},
    report::{
        Fetched, Hello, Memory, Policy, Probed, Process, Report, Shape, Stack, Stacks, Stage, State, Usage,
        Vitals, Warmth,
    },
    status::{
        Detail, JobStatus, MachineState, MachineStatus, Phase, ProcessStatus, SetAside, SetAsideReason,
    },
    wire::Malformed,
};

/// The generated messages, client and server.
#[allow(unreachable_pub, clippy::all, clippy::unwrap_used)]
pub mod v1 {
    tonic::include_proto!("paceline.v1");
}

/// The coordinator's gRPC port, unless an address names another.
pub const DEFAULT_PORT: u16 = 29410;
/// The metadata key that names the job of a call.
pub const JOB_HEADER: &str = "paceline-job";
/// The metadata key that holds the token.
pub const TOKEN_HEADER: &str = "authorization-bin";

//! What a running agent tells people and Prometheus.

mod client;
mod metrics;
mod screen;
mod server;

use paceline_proto::{JobStatus, Stack};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub(crate) use client::{stacks, status};
pub(crate) use server::Desk;

/// One line of JSON on the agent's socket. The answer is a `Result` with a text for its error.
#[derive(Serialize, Deserialize)]
enum Request {
    Status,
    Stacks,
}

/// What the socket and the HTTP port ask of the agent's main loop.
pub(crate) enum Query {
    /// The job as far as this machine knows it, with only itself in `machines`.
    Knowledge(oneshot::Sender<JobStatus>),
    Stacks(oneshot::Sender<Vec<Stack>>),
}

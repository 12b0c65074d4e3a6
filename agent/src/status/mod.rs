//! What a running agent tells people and Prometheus.

mod client;
mod environment;
mod logs;
mod metrics;
mod server;
mod socket;

pub(crate) use client::{commands, run};
use environment::Environment;
pub(crate) use environment::environment;
pub(crate) use metrics::measure;
use paceline_model::{Detail, Excerpt, JobStatus, LogQuery, Stack};
use paceline_support::metrics::Scrape;
use serde::{Deserialize, Serialize};
pub(crate) use server::StatusServer;
use tokio::sync::oneshot;

/// One line of JSON on the agent's socket. The answer is a `Result` with a text for its error.
#[derive(Serialize, Deserialize)]
enum Request {
    /// With this machine's number. Without a detail it does not ask the coordinator.
    Status(Option<Detail>),
    Environment,
    Stacks,
    Logs(LogQuery),
    /// With a ticket, which is sent again until there is an outcome.
    Save(u64),
}

/// What the socket and the HTTP port ask of the agent's main loop.
pub(crate) enum Query {
    /// The job as far as this machine knows it, with only itself in `machines`.
    Status(oneshot::Sender<JobStatus>),
    Metrics(oneshot::Sender<Scrape>),
    Environment(oneshot::Sender<Environment>),
    Stacks(oneshot::Sender<Vec<Stack>>),
    Logs(LogQuery, oneshot::Sender<Excerpt>),
}

//! Buckets, Google's APIs and `--notify`, through one HTTP client, and the files of checkpoints.

mod backoff;
pub mod bucket;
pub mod checkpoint;
mod client;
mod google;
pub mod notifier;
pub mod tpu;

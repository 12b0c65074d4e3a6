//! Buckets and Google's APIs, through one HTTP client.

mod backoff;
pub mod bucket;
mod client;
mod google;
pub mod tpu;

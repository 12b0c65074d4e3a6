//! Waiting for a state machine's next deadline.

use std::time::Instant;

/// With no deadline, sleeps for ever.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}

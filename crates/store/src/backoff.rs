//! The pauses between tries. They double, and have jitter so that machines spread out.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub(crate) struct Backoff(ExponentialBackoff);

impl Backoff {
    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        // The jitter adds up to as much again.
        let pauses = ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(longest / 2);
        Self(pauses.with_jitter().without_max_times().build())
    }

    pub(crate) fn for_buckets() -> Self {
        Self::new(Duration::from_millis(50), Duration::from_secs(5))
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        self.0.next().unwrap_or_default()
    }

    pub(crate) async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }
}

//! Durations, counted by how long they were.

use std::time::Duration;

/// From a restart in place to a wait for a new node, in seconds.
const BOUNDS: [f64; 11] = [0.01, 0.05, 0.25, 1.0, 5.0, 15.0, 60.0, 180.0, 600.0, 1800.0, f64::INFINITY];

/// A plain value, unlike a metrics library's, so that a state machine can keep it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Histogram {
    counts: [u64; BOUNDS.len()],
    pub sum: f64,
}

impl Histogram {
    /// Each upper bound, and how many fell between it and the one before.
    pub fn buckets(&self) -> Vec<(f64, u64)> {
        BOUNDS.into_iter().zip(self.counts).collect()
    }

    pub fn observe(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.sum += seconds;
        let bucket = self.counts.iter_mut().zip(BOUNDS).find(|(_, bound)| seconds <= *bound);
        bucket.into_iter().for_each(|(count, _)| *count += 1);
    }
}

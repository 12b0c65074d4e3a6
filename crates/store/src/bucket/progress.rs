//! What the tasks of one fetch share: how far it is, and what last went wrong.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use paceline_model::Fetched;
use paceline_plan::location::Location;
use tokio::sync::Semaphore;

use super::error::BucketError;
use super::lock;
use crate::backoff::Backoff;

/// Of all objects together. Each has a connection.
const RANGES_AT_ONCE: usize = 16;
const LONGEST_SILENCE: Duration = Duration::from_secs(20);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

pub(crate) struct Progress {
    pub ranges: Semaphore,
    /// How long one request may be silent.
    patience: Duration,
    state: Mutex<State>,
}

struct State {
    fetched: Fetched,
    progressed_at: Instant,
    /// Since the last progress.
    error: Option<String>,
    warned_at: Option<Instant>,
}

impl Progress {
    pub(crate) fn new(timeout: Duration) -> Self {
        let state = State {
            fetched: Fetched::default(),
            progressed_at: Instant::now(),
            error: None,
            warned_at: None,
        };
        Self {
            ranges: Semaphore::new(RANGES_AT_ONCE),
            patience: LONGEST_SILENCE.min(timeout / 3),
            state: state.into(),
        }
    }

    pub(crate) fn fetched(&self) -> Fetched {
        let Fetched { bytes, total_bytes } = lock(&self.state).fetched;
        // An object may have grown since it was listed.
        Fetched { bytes, total_bytes: total_bytes.max(bytes) }
    }

    /// When it last got on, and what has gone wrong since.
    pub(super) fn last_progress(&self) -> (Instant, Option<String>) {
        let state = lock(&self.state);
        (state.progressed_at, state.error.clone())
    }

    pub(super) fn expect(&self, bytes: u64) {
        let total = &mut lock(&self.state).fetched.total_bytes;
        *total = total.saturating_add(bytes);
    }

    /// With no bytes, it is progress of another kind.
    pub(super) fn arrived(&self, bytes: u64) {
        let mut state = lock(&self.state);
        state.fetched.bytes = state.fetched.bytes.saturating_add(bytes);
        (state.progressed_at, state.error) = (Instant::now(), None);
    }

    pub(super) fn discarded(&self, bytes: u64) {
        let done = &mut lock(&self.state).fetched.bytes;
        *done = done.saturating_sub(bytes);
    }

    pub(super) fn note(&self, error: String) {
        lock(&self.state).error = Some(error);
    }

    pub(super) fn note_retry(&self, url: &Location, why: &str) {
        self.note(format!("{url}: {why}"));
        let mut state = lock(&self.state);
        if state.warned_at.is_none_or(|at| at.elapsed() >= BETWEEN_WARNINGS) {
            state.warned_at = Some(Instant::now());
            tracing::warn!("trying {url} again: {why}");
        }
    }

    pub(super) async fn promptly<T>(&self, step: impl Future<Output = T>) -> Result<T, BucketError> {
        let silent = |_| BucketError::Passing("the store does not answer".into());
        tokio::time::timeout(self.patience, step).await.map_err(silent)
    }

    /// Asks until the answer is final. It is the whole fetch that has a deadline.
    pub(super) async fn persist<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        url: &Location,
        ask: impl Fn() -> F,
    ) -> Result<T, BucketError> {
        let mut backoff = Backoff::for_buckets();
        loop {
            match self.promptly(ask()).await.and_then(|answer| Ok(answer?)) {
                Err(BucketError::Passing(why)) => self.note_retry(url, &why),
                outcome => return outcome,
            }
            backoff.pause().await;
        }
    }
}

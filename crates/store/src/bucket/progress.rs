//! What the tasks of one transfer share: how far it is, whether it is still wanted, and what last went wrong.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use paceline_model::Fetched;
use paceline_plan::location::Location;
use tokio::sync::{Notify, Semaphore};

use super::error::Trouble;
use super::lock;
use crate::backoff::Backoff;
use crate::client::SENDING;

/// Of all objects together. Each has a connection.
const RANGES_AT_ONCE: usize = 16;
const LONGEST_SILENCE: Duration = Duration::from_secs(20);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);
/// For a request that has a way round it, or a caller who tries again.
const FEW_TRIES: u32 = 4;

/// Its clones are views of one transfer.
#[derive(Clone)]
pub(crate) struct Progress {
    pub is_cancelled: Arc<AtomicBool>,
    /// Its last try failed in a way that waiting will not mend.
    pub is_hopeless: Arc<AtomicBool>,
    pub(super) ranges: Arc<Semaphore>,
    /// How long one request may be silent.
    patience: Duration,
    state: Arc<Mutex<State>>,
}

struct State {
    fetched: Fetched,
    progressed_at: Instant,
    /// Since the last progress.
    error: Option<String>,
    warned_at: Option<Instant>,
}

impl Default for Progress {
    fn default() -> Self {
        Self::new(LONGEST_SILENCE)
    }
}

impl Progress {
    pub(super) fn new(patience: Duration) -> Self {
        let state = State {
            fetched: Fetched::default(),
            progressed_at: Instant::now(),
            error: None,
            warned_at: None,
        };
        Self {
            is_cancelled: Arc::default(),
            is_hopeless: Arc::default(),
            ranges: Semaphore::new(RANGES_AT_ONCE).into(),
            patience: LONGEST_SILENCE.min(patience),
            state: Mutex::new(state).into(),
        }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    pub(crate) fn fetched(&self) -> Fetched {
        let Fetched { bytes, total_bytes } = lock(&self.state).fetched;
        // An object may have grown since it was listed.
        Fetched { bytes, total_bytes: total_bytes.max(bytes) }
    }

    /// When it last got on, and what has gone wrong since.
    pub(crate) fn last_progress(&self) -> (Instant, Option<String>) {
        let state = lock(&self.state);
        (state.progressed_at, state.error.clone())
    }

    /// So many are still to come.
    pub(crate) fn expect(&self, bytes: u64) {
        let fetched = &mut lock(&self.state).fetched;
        fetched.total_bytes = fetched.bytes.saturating_add(bytes);
    }

    /// For work that blocks, and so must see for itself that it has been called off.
    pub(crate) fn advance(&self, bytes: u64) -> Result<(), Trouble> {
        self.arrived(bytes);
        if self.is_cancelled() { Err(Trouble::Passing("it was called off".into())) } else { Ok(()) }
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

    pub(super) async fn promptly<T>(&self, step: impl Future<Output = T>) -> Result<T, Trouble> {
        unless_silent(self.patience, step).await.ok_or_else(silent)
    }

    /// Asks until the answer is final. It is the whole transfer that has a deadline.
    pub(crate) async fn persist<T, E: Into<Trouble>, F: Future<Output = Result<T, E>>>(
        &self,
        url: &Location,
        ask: impl Fn() -> F,
    ) -> Result<T, Trouble> {
        self.try_up_to(u32::MAX, url, ask).await
    }

    pub(crate) async fn try_a_few_times<T, E: Into<Trouble>, F: Future<Output = Result<T, E>>>(
        &self,
        url: &Location,
        ask: impl Fn() -> F,
    ) -> Result<T, Trouble> {
        self.try_up_to(FEW_TRIES, url, ask).await
    }

    async fn try_up_to<T, E: Into<Trouble>, F: Future<Output = Result<T, E>>>(
        &self,
        mut tries: u32,
        url: &Location,
        ask: impl Fn() -> F,
    ) -> Result<T, Trouble> {
        let (mut backoff, mut patience) = (Backoff::for_buckets(), self.patience);
        loop {
            let answer = unless_silent(patience, Box::pin(ask())).await.map(|it| it.map_err(E::into));
            if answer.is_none() {
                // One request may be stuck where the next gets through, or the store may need longer.
                patience = patience.saturating_mul(2);
            }
            tries -= 1;
            match answer.unwrap_or_else(|| Err(silent())) {
                Err(Trouble::Passing(why)) if tries > 0 => self.note_retry(url, &why),
                outcome => return outcome,
            }
            backoff.pause().await;
        }
    }
}

fn silent() -> Trouble {
    Trouble::Passing("the store is slow, or does not answer".into())
}

async fn unless_silent<T>(patience: Duration, step: impl Future<Output = T>) -> Option<T> {
    let sending = Arc::new(Notify::new());
    let mut step = pin!(SENDING.scope(sending.clone(), step));
    loop {
        tokio::select! {
            biased;
            done = &mut step => return Some(done),
            sent = tokio::time::timeout(patience, sending.notified()) => sent.ok()?,
        }
    }
}

//! A standalone coordinator's finished jobs. One thread has the file, so that no job ever waits for a disk.

mod database;
mod queries;
#[cfg(test)]
mod tests;
mod worker;

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use paceline_model::{HistoryQuery, Listing, NodeReport, Record};
use parking_lot::{Condvar, Mutex};
pub(crate) use queries::Usage;
use tokio::sync::oneshot;

use crate::reader::Reader;

/// How often the records of running jobs are brought up to date.
pub(crate) const REFRESH: Duration = Duration::from_secs(60);
/// The time that the metrics cover.
pub(crate) const WINDOW: Duration = Duration::from_secs(7 * 24 * 3600);
/// Runs that wait in memory for a disk that takes nothing.
const UNWRITTEN: usize = 4096;
const UNANSWERED: usize = 64;
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const CLOSED_WITHIN: Duration = Duration::from_secs(2);

pub(crate) struct Settings {
    /// With none, it lasts as long as the process.
    pub file: Option<PathBuf>,
    pub retention: Duration,
    pub most_bytes: u64,
}

#[derive(Clone, Default)]
pub(crate) struct History(Arc<(Mutex<Shared>, Condvar)>);

#[derive(Default)]
struct Shared {
    /// By job and run.
    unwritten: BTreeMap<(String, String), Record>,
    unanswered: VecDeque<Question>,
    figures: Arc<Figures>,
    /// Why the last write failed.
    error: Option<String>,
    /// When the thread began what it is doing.
    busy_since: Option<std::time::Instant>,
    /// Dropped by the thread when it has written its last.
    closing: Option<oneshot::Sender<()>>,
}

/// For the metrics, which must not wait for the disk.
#[derive(Default)]
pub(crate) struct Figures {
    pub nodes: Vec<NodeReport>,
    pub usage: Vec<Usage>,
}

struct Question {
    query: HistoryQuery,
    reader: Reader,
    asker: Asker,
}

type Reply<T> = oneshot::Sender<Result<Listing<T>, Refusal>>;

enum Asker {
    Records(Reply<Record>),
    Nodes(Reply<NodeReport>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Denied(&'static str),
    Unavailable(String),
}

impl History {
    /// Trouble with the file is logged and tried again. A coordinator that exited over it would harm every job.
    pub(crate) fn start(settings: Settings) -> Result<Self, String> {
        let history = Self::default();
        let own = history.clone();
        let thread = std::thread::Builder::new().name("history".into()).spawn(|| worker::work(own, settings));
        thread.map(|_| history).map_err(|error| format!("cannot start the history's thread: {error}"))
    }

    pub(crate) fn keep(&self, record: Record) {
        self.change(|shared| shared.queue(record, Record::after));
    }

    pub(crate) async fn records(
        &self,
        query: HistoryQuery,
        reader: &Reader,
    ) -> Result<Listing<Record>, Refusal> {
        let mut listing = self.ask(query, reader, Asker::Records).await?;
        if reader.is_stranger() {
            listing.items = listing.items.into_iter().map(Record::without_text).collect();
        }
        Ok(listing)
    }

    pub(crate) async fn nodes(
        &self,
        query: HistoryQuery,
        reader: &Reader,
    ) -> Result<Listing<NodeReport>, Refusal> {
        if reader.is_stranger() {
            return Err(Refusal::Denied(crate::reader::FOR_INSIDERS));
        }
        self.ask(query, reader, Asker::Nodes).await
    }

    async fn ask<T>(
        &self,
        query: HistoryQuery,
        reader: &Reader,
        asker: impl FnOnce(Reply<T>) -> Asker,
    ) -> Result<Listing<T>, Refusal> {
        let (reply, answer) = oneshot::channel();
        let question = Question { query, reader: reader.clone(), asker: asker(reply) };
        self.change(|shared| {
            shared.unanswered.drain(..shared.unanswered.len().saturating_sub(UNANSWERED - 1));
            shared.unanswered.push_back(question);
        });
        let answer = tokio::time::timeout(ANSWER_WITHIN, answer).await.ok().and_then(Result::ok);
        answer.unwrap_or(Err(Refusal::Unavailable("the history's disk does not answer".into())))
    }

    /// With whether the history is being written.
    pub(crate) fn figures(&self) -> (Arc<Figures>, bool) {
        let shared = self.0.0.lock();
        let is_stuck = shared.busy_since.is_some_and(|since| since.elapsed() > REFRESH);
        (shared.figures.clone(), shared.error.is_none() && !is_stuck)
    }

    /// Waits a moment for what is still to be written.
    pub(crate) async fn close(&self) {
        let (closing, closed) = oneshot::channel();
        self.change(|shared| shared.closing = Some(closing));
        let _ = tokio::time::timeout(CLOSED_WITHIN, closed).await;
    }

    fn change(&self, change: impl FnOnce(&mut Shared)) {
        let (shared, changed) = &*self.0;
        change(&mut shared.lock());
        changed.notify_one();
    }
}

impl Shared {
    /// `merge` gets this record, and then the one of the same run that waits already.
    fn queue(&mut self, record: Record, merge: impl FnMut(Record, Record) -> Record) {
        let key = (record.job.clone(), record.run.clone());
        let record = self.unwritten.remove(&key).into_iter().fold(record, merge);
        if self.unwritten.len() < UNWRITTEN {
            self.unwritten.insert(key, record);
        }
    }
}

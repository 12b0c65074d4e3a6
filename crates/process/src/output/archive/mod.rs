//! The log files. One thread does everything to them, in order, so a slow or hung disk holds up only that.

mod file;
mod writer;

use std::cell::Cell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use paceline_model::{Excerpt, LogQuery};
use parking_lot::Mutex;
use writer::{Task, Writer};

/// Above this backlog the processes' pipes are left unread, unless the disk has stopped altogether.
const FULL: usize = 1 << 20;
/// Above this, lines are left out of the files. The console still gets them.
const OVERFLOWING: usize = 16 << 20;
/// What any task counts for in the backlog, so that many short lines add up too.
const TASK_BYTES: usize = 80;
const STUCK_AFTER: Duration = Duration::from_secs(1);
/// The thread cannot wake a task: it does not share our file descriptors.
const POLL: Duration = Duration::from_millis(1);
const READ_WITHIN: Duration = Duration::from_secs(5);
const STUCK: &str = "the disk that has those logs does not answer";

/// A log's name, and the files that make it up. An empty log has none.
type NamedFiles = (String, Vec<PathBuf>);

#[derive(Clone)]
pub struct Archive {
    tasks: mpsc::Sender<Task>,
    backlog: Arc<Backlog>,
    opened: Rc<Cell<u64>>,
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    tasks: AtomicUsize,
    /// When the thread began the task that it is at, if it is at one.
    busy_since: Mutex<Option<Instant>>,
}

/// What makes a file one that `agent logs` reads.
#[derive(Clone, Copy)]
pub(crate) struct RankLog {
    pub attempt: u32,
    pub role: &'static str,
    pub rank: u32,
    pub size: u64,
    /// It is deleted after a few more attempts.
    pub is_temporary: bool,
}

pub(super) struct LogFile {
    archive: Archive,
    id: u64,
    /// It is the only copy, so the process waits for it however long that takes.
    is_only_copy: bool,
    left_out: Cell<u64>,
}

impl Backlog {
    fn is_stuck(&self, patience: Duration) -> bool {
        self.busy_since.lock().is_some_and(|since| since.elapsed() > patience)
    }
}

impl Archive {
    pub(super) fn start() -> io::Result<Self> {
        let (tasks, inbox) = mpsc::channel();
        let backlog = Arc::new(Backlog::default());
        let theirs = backlog.clone();
        std::thread::Builder::new()
            .name("logs".into())
            .spawn(move || Writer::default().serve(&inbox, &theirs))?;
        Ok(Self { tasks, backlog, opened: Rc::default() })
    }

    /// `held` is how many bytes the work has to write.
    fn send(&self, held: usize, work: impl FnOnce(&mut Writer) + Send + 'static) {
        let task = Task { bytes: TASK_BYTES + held, work: Box::new(work) };
        self.backlog.tasks.fetch_add(1, Ordering::Relaxed);
        self.backlog.bytes.fetch_add(task.bytes, Ordering::Relaxed);
        let _ = self.tasks.send(task);
    }

    /// Without `rank`, it is a file of the framework's, which has no cap.
    pub(super) fn open(&self, path: PathBuf, rank: Option<RankLog>) -> LogFile {
        let id = self.opened.replace(self.opened.get() + 1);
        self.send(0, move |writer| writer.open(id, path, rank));
        LogFile { archive: self.clone(), id, is_only_copy: rank.is_none(), left_out: Cell::new(0) }
    }

    /// Keeps a whole file with an attempt's logs.
    pub(crate) fn attach(&self, attempt: u32, path: PathBuf, bytes: Vec<u8>) {
        if !self.backlog.is_stuck(STUCK_AFTER) {
            self.send(bytes.capacity(), move |writer| writer.attach(attempt, path, &bytes));
        }
    }

    /// `None` if the disk does not answer.
    fn ask<T: Send + 'static, F: FnOnce(&Writer) -> T + Send + 'static>(
        &self,
        question: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let (reply, answer) = mpsc::sync_channel(1);
        if !self.backlog.is_stuck(READ_WITHIN) {
            self.send(0, move |writer| drop(reply.send(question(writer))));
        }
        async move { tokio::task::spawn_blocking(move || answer.recv_timeout(READ_WITHIN)).await.ok()?.ok() }
    }

    pub fn read(&self, query: LogQuery) -> impl Future<Output = Excerpt> + use<> {
        let excerpt = self.ask(move |writer| writer.read(&query));
        async move { excerpt.await.unwrap_or_else(|| Excerpt { error: Some(STUCK.into()), ..Excerpt::default() }) }
    }

    /// The logs of an attempt, once all that was said before this call is in them.
    pub fn files(&self, attempt: u32) -> impl Future<Output = Vec<NamedFiles>> + use<> {
        let files = self.ask(move |writer| writer.list(attempt));
        async move {
            files.await.unwrap_or_else(|| {
                tracing::warn!("cannot upload the logs of attempt {attempt}: {STUCK}");
                Vec::new()
            })
        }
    }

    pub(super) async fn flush(&self, patience: Duration) {
        while self.backlog.tasks.load(Ordering::Relaxed) > 0 && !self.backlog.is_stuck(patience) {
            tokio::time::sleep(POLL).await;
        }
    }
}

impl LogFile {
    pub(super) async fn room(&self) {
        let backlog = &self.archive.backlog;
        while backlog.bytes.load(Ordering::Relaxed) > FULL
            && (self.is_only_copy || !backlog.is_stuck(STUCK_AFTER))
        {
            tokio::time::sleep(if backlog.is_stuck(STUCK_AFTER) { STUCK_AFTER } else { POLL }).await;
        }
    }

    /// It never blocks.
    pub(super) fn push(&self, bytes: Vec<u8>) {
        if self.archive.backlog.bytes.load(Ordering::Relaxed) > OVERFLOWING {
            self.left_out.set(self.left_out.get() + bytes.len() as u64);
        } else if !bytes.is_empty() {
            let (id, left_out) = (self.id, self.left_out.take());
            self.archive.send(bytes.capacity(), move |writer| writer.write(id, &bytes, left_out));
        }
    }
}

impl Drop for LogFile {
    fn drop(&mut self) {
        let (id, left_out) = (self.id, self.left_out.get());
        self.archive.send(0, move |writer| writer.close(id, left_out));
    }
}

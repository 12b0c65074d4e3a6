//! The agent's handle on its checkpoints. No call waits for a disk, and a job with no checkpoints starts no thread.

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use paceline_model::checkpoint::{Copying, DiskTask, Restore, Review, SaveId, Source};
use paceline_model::trainers::{End, Trainers};
use paceline_model::{Failure, Fetched, limits, text};
use paceline_plan::{buckets, checkpoints};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;

use super::bucket_store::BucketStore;
use super::cache::Cache;
use super::folder::Folders;
use super::peer::{self, Key};
use super::transfers::Transfers;
use super::workers::{Command, News, Observer, Stocktaking, Workers, failure};
use super::{Progress, lock};

const CLOSED_WITHIN: Duration = Duration::from_secs(5);
const LAST_UPLOAD_SILENCE: Duration = Duration::from_secs(60);

pub struct Settings {
    pub given: Option<checkpoints::Settings>,
    pub buckets: buckets::Settings,
    pub job: String,
    pub state_dir: PathBuf,
    pub workdir: PathBuf,
    /// With the socket for the peers.
    pub token: Option<(String, TcpListener)>,
    pub least_ranks: usize,
    pub most_ranks: u64,
    pub has_peers: bool,
    /// With `--save-every`.
    pub saves_routinely: bool,
    pub has_resume_args: bool,
    /// Random.
    pub unique: u64,
}

#[derive(Clone, Copy)]
pub struct Ending {
    /// No attempt will follow, and no machine has processes.
    pub is_final: bool,
    pub has_succeeded: bool,
    /// When the pod's grace runs out.
    pub deadline: Option<Instant>,
}

/// A thread at work on `what`. It is called off when dropped.
struct Worker<T> {
    what: T,
    progress: Arc<Progress>,
    thread: JoinHandle<()>,
}

impl<T> Worker<T> {
    async fn ends_by(&self, deadline: Option<Instant>) {
        let deadline = deadline.unwrap_or(Instant::now() + CLOSED_WITHIN);
        while !self.thread.is_finished() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        self.progress.is_cancelled.store(true, Ordering::Relaxed);
    }
}

pub struct CheckpointManager {
    workers: Workers,
    /// Until the thread that takes them starts.
    commands: Option<mpsc::Receiver<Command>>,
    first_id: Option<SaveId>,
    news: UnboundedReceiver<News>,
    /// The last order of that kind, which is for the attempt that is running or about to.
    restore: Option<Restore>,
    restoring: Option<Worker<()>>,
    copying: Option<Worker<(SaveId, Vec<Source>)>>,
    uploading: Option<Worker<(SaveId, Vec<u32>)>>,
    pinning: Option<Worker<SaveId>>,
    /// How the last attempt's trainers stand, and what calls its watcher off.
    watching: Option<(Observer, Arc<Progress>)>,
    /// When an inventory must have come, and for which attempt.
    awaited: Option<(Instant, u32)>,
}

impl CheckpointManager {
    pub fn new(settings: Settings) -> io::Result<Self> {
        let Settings {
            given,
            buckets,
            job,
            state_dir,
            workdir,
            token,
            least_ranks,
            saves_routinely,
            unique,
            ..
        } = settings;
        let cache = || if saves_routinely { Cache::start() } else { Ok(Cache::default()) };
        let mut folders = Folders::new(&state_dir, workdir);
        (folders.cache, folders.ranks, folders.has_peers) =
            (cache()?, settings.most_ranks, settings.has_peers);
        folders.finds_resume_path = settings.has_resume_args;
        let ((commands, taken), (tell, news)) = (mpsc::channel(), unbounded_channel());
        let transfers = Transfers {
            folders: Mutex::new(folders).into(),
            cache: cache()?,
            key: token.as_ref().map(|(token, _)| Key::new(token, &job)),
            timeout: buckets.timeout,
            bucket_store: given
                .as_ref()
                .and_then(|it| it.url.clone())
                .map(|url| BucketStore { url, settings: buckets }),
        };
        let mut port = 0;
        if let Some(((_, listener), key)) = token.zip(transfers.key.clone()) {
            listener.set_nonblocking(false)?;
            port = listener.local_addr()?.port();
            let transfers = transfers.clone();
            let serve = move || peer::serve(&listener, key, move |id| transfers.copies_with(id));
            std::thread::Builder::new().name("copy-port".into()).spawn(serve)?;
        }
        Ok(Self {
            workers: Workers { transfers, commands, news: tell, given, port, least_ranks, unique },
            commands: Some(taken),
            first_id: None,
            news,
            restore: None,
            restoring: None,
            copying: None,
            uploading: None,
            pinning: None,
            watching: None,
            awaited: None,
        })
    }

    fn send(&mut self, command: Command) {
        if let Some(commands) = self.commands.take() {
            let workers = self.workers.clone();
            self.spawn((), move |_| workers.obey(&commands));
            self.first_id.into_iter().for_each(|id| _ = self.workers.commands.send(Command::Begin(id)));
        }
        let _ = self.workers.commands.send(command);
    }

    fn spawn<T>(&self, what: T, work: impl FnOnce(&Progress) + Send + 'static) -> Option<Worker<T>> {
        let progress = Arc::new(Progress::default());
        let its = progress.clone();
        let thread = std::thread::Builder::new().name("checkpoints".into()).spawn(move || work(&its));
        let refused = |error: io::Error| {
            _ = self.workers.news.send(News::Failed(failure("cannot start a thread", &error.to_string())))
        };
        Some(Worker { what, progress, thread: thread.map_err(refused).ok()? })
    }

    pub fn journal_grew(&mut self) {
        self.send(Command::JournalGrew);
    }

    /// It ends in [`News::Reviewed`].
    pub fn review(&mut self, process: Review) {
        self.send(Command::Review(process));
    }

    /// As an attempt starts. Gives the value of `PACELINE_HOOK_SAVES`, which the hook reads in `agent.py`.
    pub fn begin(&mut self, first: SaveId) -> String {
        self.first_id = Some(first);
        if self.commands.is_none() {
            self.send(Command::Begin(first));
        }
        let restore = self.restore.take().filter(|it| it.before.attempt == first.attempt);
        let Restore { choice, holds, is_partial, .. } = restore.unwrap_or_default();
        let (step, flags) = (choice.map_or(0, |(_, step)| step), [(holds, 's'), (is_partial, 'p')]);
        let flags = String::from_iter(flags.into_iter().filter_map(|(is_on, it)| is_on.then_some(it)));
        let folder = self
            .workers
            .given
            .iter()
            .flat_map(|it| std::path::absolute(&it.folder))
            .next()
            .unwrap_or_default();
        let SaveId { generation, attempt, run, branch, .. } = first;
        format!("{generation}-{attempt}-#-{run:08x}{branch:04x} {step} {flags} {}", folder.display())
    }

    /// Once the attempt's trainers have started.
    pub fn watch(&mut self, trainers: impl Fn() -> Trainers + Send + Sync + 'static) {
        self.stop_watching(true);
        if self.workers.given.is_some() {
            let (trainers, progress) = self.watching.insert((Arc::new(trainers), Arc::default())).clone();
            self.send(Command::Watch(trainers, progress));
        }
    }

    /// On a shared folder, our own trainers' success says nothing of a save that another machine has cut off.
    fn stop_watching(&mut self, has_failed: bool) -> End {
        let Some((trainers, progress)) = self.watching.take() else { return End::Killed };
        progress.is_cancelled.store(true, Ordering::Relaxed);
        trainers().end.filter(|it| !has_failed || *it > End::Succeeded).unwrap_or(End::Killed)
    }

    /// Of the machines that know the bucket already, only one `asks_bucket` again. `cause` ended the attempt before.
    pub fn take_inventory(&mut self, attempt: u32, asks_bucket: bool, cause: Option<&Failure>) {
        let (unreadable, end) =
            (cause.and_then(|it| it.unreadable.as_deref().copied()), self.stop_watching(cause.is_some()));
        // A bucket has as long again.
        self.awaited = Some((Instant::now() + 2 * self.workers.transfers.timeout, attempt));
        self.send(Command::TakeInventory(Stocktaking { attempt, asks_bucket, unreadable, end }));
    }

    pub fn offer_disk(&mut self) {
        self.send(Command::OfferDisk);
    }

    pub fn take_up(&mut self, disk_task: Option<&DiskTask>) {
        let (restore, copying) = match disk_task {
            Some(DiskTask::Restore(restore)) => (Some(restore.clone()), None),
            Some(DiskTask::Copy(copying)) => (None, Some(copying.clone())),
            None => (None, None),
        };
        self.send(Command::Follow(copying.clone()));
        let Copying { fetch, upload, pinned, .. } = copying.unwrap_or_default();
        if let Some(id) = pinned.filter(|id| self.pinning.as_ref().is_none_or(|task| task.what != *id)) {
            let transfers = self.workers.transfers.clone();
            self.pinning = self.spawn(id, move |progress| _ = transfers.pin(id, progress));
        }
        // An upload is of use through a restart, and the next task will most likely ask for it again.
        if upload.is_some() && upload.as_ref() != self.uploading.as_ref().map(|task| &task.what) {
            let workers = self.workers.clone();
            self.uploading = upload.and_then(|(id, parts)| {
                self.spawn((id, parts.clone()), move |it| workers.upload(id, &parts, it))
            });
        }
        // Its sources change as others get their copies, which is no reason to begin again.
        let goes_on = |task: &Worker<(SaveId, Vec<Source>)>| {
            let is_covered = |wanted: &Source| {
                task.what.1.iter().any(|its| {
                    its.part == wanted.part && its.peers.iter().any(|peer| wanted.peers.contains(peer))
                })
            };
            !task.thread.is_finished()
                && fetch.as_ref().is_some_and(|(id, all)| *id == task.what.0 && all.iter().all(is_covered))
        };
        if !self.copying.as_ref().is_some_and(goes_on) {
            let workers = self.workers.clone();
            self.copying = fetch.and_then(|(id, sources)| {
                self.spawn((id, sources.clone()), move |progress| {
                    workers.transfers.copy(id, &sources, progress, |is_failing| {
                        lock(&workers.transfers.folders).inventory.cannot_copy = is_failing;
                        let _ = workers.commands.send(Command::Look);
                    });
                })
            });
        }
        let workers = self.workers.clone();
        self.restoring =
            restore.clone().and_then(|it| self.spawn((), move |progress| workers.restore(&it, progress)));
        self.restore = restore.or(self.restore.take());
    }

    /// Only while an attempt waits for it.
    pub fn fetched(&self) -> Option<Fetched> {
        self.restoring.as_ref().filter(|task| !task.thread.is_finished()).map(|task| task.progress.fetched())
    }

    /// It may be cancelled at any point.
    pub async fn next(&mut self) -> News {
        let deadline = self.awaited.map_or(Instant::now() + limits::DURATION, |(at, _)| at);
        match tokio::time::timeout_at(deadline.into(), self.news.recv()).await.ok().flatten() {
            Some(news) => {
                self.awaited.take_if(
                    |(_, attempt)| matches!(&news, News::Inventory(it) if it.for_attempt == Some(*attempt)),
                );
                news
            }
            None => {
                self.awaited = None;
                let waited = text::duration(2 * self.workers.transfers.timeout);
                News::Failed(failure(
                    "the checkpoints' folder has not answered",
                    &format!("it was asked {waited} ago"),
                ))
            }
        }
    }

    /// Waits for the last upload, and clears up.
    pub async fn finish(&mut self, Ending { is_final, has_succeeded, deadline }: Ending) {
        (self.restoring, self.copying) = (None, None);
        let end = self.stop_watching(!has_succeeded);
        if let Some(task) = self.uploading.take() {
            let mut last = (task.progress.fetched(), Instant::now());
            while !task.thread.is_finished() {
                last = if task.progress.fetched() == last.0 {
                    last
                } else {
                    (task.progress.fetched(), Instant::now())
                };
                let is_stuck = task.progress.is_hopeless.load(Ordering::Relaxed)
                    || last.1.elapsed() >= LAST_UPLOAD_SILENCE.min(self.workers.transfers.timeout);
                if is_stuck || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    tracing::warn!("this machine's part of the last checkpoint has not reached the bucket");
                    break;
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            // It then aborts its unfinished uploads, which the store would charge for.
            task.progress.is_cancelled.store(true, Ordering::Relaxed);
            task.ends_by(deadline).await;
        }
        if let Some(task) = &self.pinning {
            task.ends_by(deadline).await;
        }
        if is_final && self.commands.is_none() {
            let (tell, closed) = oneshot::channel();
            self.send(Command::Close(has_succeeded, end, tell));
            let _ = tokio::time::timeout(CLOSED_WITHIN, closed).await;
        }
    }
}

//! What the manager's threads do: obey its commands, restore and upload.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use paceline_core::checkpoint::{Findings, Verdict};
use paceline_model::checkpoint::{
    Copying, Folder, Holding, Inventory, Restore, Restored, Resume, Review, SaveId, Unreadable,
};
use paceline_model::trainers::{End, Trainers};
use paceline_model::{Failure, FailureKind, limits, text};
use paceline_plan::checkpoints;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::bucket_store::BucketStore;
use super::folder::Folders;
use super::transfers::Transfers;
use super::{Progress, Trouble, lock, watcher};
use crate::backoff::Backoff;

/// A script may save at every step, and each change is a report.
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
/// On a shared folder, other machines' ranks write the journal too.
const IDLE_LOOK: Duration = Duration::from_secs(2);
/// A restart that has its checkpoint at hand does not wait longer for a bucket.
const BRIEF_LISTING: Duration = Duration::from_secs(3);

const MIXED: &str = "nothing has been moved; replace or remove those files before the next run. To prevent this, save one \
                     file, put the step in the names, or set --checkpoint-dir";

/// Before an attempt, or after the last.
#[derive(Clone, Copy)]
pub(super) struct Stocktaking {
    pub attempt: u32,
    pub asks_bucket: bool,
    /// What the first cause of the attempt before could not load, and how this machine's trainers ended.
    pub unreadable: Option<Unreadable>,
    pub end: End,
}

pub(super) type Observer = Arc<dyn Fn() -> Trainers + Send + Sync>;

pub(super) enum Command {
    Watch(Observer, Arc<Progress>),
    JournalGrew,
    Review(Review),
    Begin(SaveId),
    TakeInventory(Stocktaking),
    OfferDisk,
    Follow(Option<Copying>),
    Look,
    Close(bool, End, oneshot::Sender<()>),
}

pub enum News {
    Inventory(Box<Inventory>),
    /// In place of that.
    Failed(Box<Failure>),
    /// With the process's id, and the step that it trains from or the end of its attempt.
    Reviewed {
        pid: u32,
        verdict: Result<u64, Box<Failure>>,
        resume: Option<Resume>,
    },
}

/// What the threads share.
#[derive(Clone)]
pub(super) struct Workers {
    pub transfers: Transfers,
    pub commands: mpsc::Sender<Command>,
    pub news: UnboundedSender<News>,
    pub given: Option<checkpoints::Settings>,
    pub port: u16,
    pub least_ranks: usize,
    pub unique: u64,
}

pub(super) fn failure(what: &str, why: &str) -> Box<Failure> {
    Failure::new(FailureKind::Check, None, format!("{what}: {why}")).into()
}

impl Workers {
    pub(super) fn obey(&self, commands: &mpsc::Receiver<Command>) {
        let (mut due, mut told) = (None::<Instant>, None);
        loop {
            let wait = due.map_or(IDLE_LOOK, |due| due.saturating_duration_since(Instant::now()));
            let command = match commands.recv_timeout(wait) {
                Ok(command) => command,
                Err(_) if due.is_some() || self.given.is_some() => Command::Look,
                Err(_) => continue,
            };
            let mut is_quiet = false;
            match command {
                Command::JournalGrew => {
                    let folders = lock(&self.transfers.folders);
                    let pause = if folders.needs_prompt_looks() { Duration::ZERO } else { BETWEEN_LOOKS };
                    due.get_or_insert(Instant::now() + pause);
                    continue;
                }
                Command::Review(process) => self.review(process),
                Command::Begin(first) => lock(&self.transfers.folders).begin(first),
                Command::Follow(copying) => lock(&self.transfers.folders).follow(copying.as_ref()),
                Command::Watch(trainers, progress) => self.watch(trainers, progress),
                Command::TakeInventory(occasion) => match self.take_stock(occasion) {
                    Ok(()) => is_quiet = true,
                    Err(failure) => _ = self.news.send(News::Failed(failure)),
                },
                Command::OfferDisk => {
                    if let Err(error) = self.open(&mut lock(&self.transfers.folders)) {
                        tracing::warn!("this machine can hold no copy of a checkpoint: {error}");
                    }
                }
                Command::Look => {}
                Command::Close(has_succeeded, end, _tell) => {
                    return lock(&self.transfers.folders).close(has_succeeded, end);
                }
            }
            let mut folders = lock(&self.transfers.folders);
            folders.refresh(is_quiet);
            due = folders.awaits_other_ranks().then(|| Instant::now() + BETWEEN_LOOKS);
            if told.as_ref() != Some(&folders.inventory) {
                told = Some(folders.inventory.clone());
                let _ = self.news.send(News::Inventory(folders.inventory.clone().into()));
            }
        }
    }

    fn review(&self, process: Review) {
        let Findings { verdict, resume, .. } = lock(&self.transfers.folders).review(process);
        let verdict = match verdict {
            Verdict::Trains(step) => Ok(step),
            Verdict::GoesBack(path) => Err(Box::new(Failure {
                unreadable: Some(Unreadable::new(&path, false).into()),
                ..Failure::new(
                    FailureKind::Exited,
                    None,
                    format!("the script has loaded {}, whose save is incomplete", path.display()),
                )
            })),
            Verdict::Ends(why) => Err(Failure::new(FailureKind::Check, None, why).with_hint(MIXED).into()),
        };
        let _ = self.news.send(News::Reviewed { pid: process.pid, verdict, resume });
    }

    fn open(&self, folders: &mut Folders) -> io::Result<()> {
        if let Some(given) = &self.given {
            let disk = folders.open(&given.folder, self.unique)?;
            folders.inventory.folder =
                Some(Folder { disk, port: self.port, copies: given.copies, has_bucket: given.url.is_some() });
        }
        Ok(())
    }

    fn watch(&self, trainers: Observer, progress: Arc<Progress>) {
        let (folders, commands) = (self.transfers.folders.clone(), self.commands.clone());
        let run = move || watcher::run(&folders, &*trainers, &progress, || _ = commands.send(Command::Look));
        if let Err(error) = std::thread::Builder::new().name("watch".into()).spawn(run) {
            tracing::warn!("--checkpoint-dir is not watched: {error}");
        }
    }

    fn take_stock(
        &self,
        Stocktaking { attempt, asks_bucket, unreadable, end }: Stocktaking,
    ) -> Result<(), Box<Failure>> {
        let is_known = lock(&self.transfers.folders).inventory.uploaded.is_some();
        let listed = match self.transfers.bucket_store.as_ref().filter(|_| asks_bucket || !is_known) {
            Some(bucket_store) => self.list(bucket_store, attempt == 0)?,
            None => None,
        };
        let mut folders = lock(&self.transfers.folders);
        let unusable = |error: io::Error| failure("cannot use the checkpoints' folder", &error.to_string());
        self.open(&mut folders).map_err(unusable)?;
        folders.take_stock(attempt, unreadable, end);
        folders.inventory.uploaded = listed.or(folders.inventory.uploaded.take());
        folders.inventory.for_attempt = Some(attempt);
        Ok(())
    }

    /// A first attempt must not start from nothing for want of an answer.
    fn list(
        &self,
        bucket_store: &BucketStore,
        is_needed: bool,
    ) -> Result<Option<Vec<Holding>>, Box<Failure>> {
        let patience = if is_needed { self.transfers.timeout } else { BRIEF_LISTING };
        let (until, mut backoff) = (Instant::now() + patience, Backoff::for_buckets());
        let trouble = loop {
            match bucket_store
                .list(until.saturating_duration_since(Instant::now()).max(Duration::from_secs(1)))
            {
                Ok(holdings) => return Ok(Some(holdings)),
                Err(Trouble::Passing(why)) if Instant::now() < until => {
                    lock(&self.transfers.folders)
                        .warn_once(format!("trying {} again: {why}", bucket_store.url));
                    std::thread::sleep(backoff.next_pause());
                }
                Err(trouble) => break trouble,
            }
        };
        let failure = failure(&format!("cannot read {}", bucket_store.url), trouble.text());
        if is_needed {
            return Err(failure);
        }
        tracing::warn!("{}", failure.summary);
        Ok(None)
    }

    pub(super) fn upload(&self, id: SaveId, parts: &[u32], progress: &Progress) {
        self.transfers.upload(id, parts, progress, |outcome| {
            let mut folders = lock(&self.transfers.folders);
            folders.inventory.upload_trouble = outcome.clone().err().map(|why| (id, why));
            if let Ok(holding) = outcome {
                let uploaded = folders.inventory.uploaded.get_or_insert_default();
                uploaded.insert(0, holding);
                uploaded.truncate(limits::CHECKPOINTS);
            }
            let _ = self.commands.send(Command::Look);
        });
    }

    pub(super) fn restore(&self, restore: &Restore, progress: &Progress) {
        let (began, (id, step)) = (Instant::now(), restore.choice.unwrap_or_default());
        let fetched = match &*restore.sources {
            [] => Ok(()),
            sources => self.transfers.fetch_now(id, sources, progress),
        };
        let mut folders = lock(&self.transfers.folders);
        if progress.is_cancelled() {
            return;
        }
        let is_damaged = match fetched.and_then(|()| Ok(folders.restore(restore, self.least_ranks)?)) {
            Ok(()) => false,
            Err(Trouble::Damaged(why)) => {
                tracing::warn!("the checkpoint of step {step} is refused, {why}");
                true
            }
            Err(trouble) => {
                let _ =
                    self.news.send(News::Failed(failure("cannot restore the checkpoint", trouble.text())));
                return;
            }
        };
        if !is_damaged && !restore.sources.is_empty() {
            let (bytes, took) =
                (text::bytes(progress.fetched().total_bytes), text::duration(began.elapsed()));
            tracing::info!("the checkpoint of step {step} is in place; fetched {bytes} of it in {took}");
        }
        folders.inventory.restored = Some(Restored { round: restore.round, is_damaged });
        let _ = self.commands.send(Command::Look);
    }
}

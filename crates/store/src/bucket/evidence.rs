//! `--upload`: stores files in the background. Whatever goes wrong is only a warning.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use paceline_model::text;
use paceline_plan::buckets::Settings;
use paceline_plan::location::Location;
use tokio::task::JoinSet;

use super::store::{self, Access};
use super::{Payload, Progress, Trouble, Unfinished, Uploader, lock, on_own_threads};

const AT_ONCE: usize = 4;
/// What is left then waits for the next round.
const ROUND_WITHIN: Duration = Duration::from_secs(600);
/// Of those that a store which is down has left over.
const PENDING_KEPT: usize = 4096;

#[derive(Clone)]
pub enum Content {
    Text(Arc<str>),
    /// One after another. Some of them must be there, if any is named.
    Files(Vec<PathBuf>),
}

/// By name, with a number that tells a newer content from an older.
type Pending = BTreeMap<String, (u64, Content)>;

/// Files that are stored in rounds, one round at a time, so that an older report cannot land on a newer.
struct Lane {
    settings: Settings,
    folder: Location,
    progress: Progress,
    /// A round that ran out of time leaves these for the next to abort.
    unfinished: Unfinished,
    pending: Mutex<Pending>,
    one_at_a_time: tokio::sync::Mutex<()>,
}

pub struct Uploads {
    /// The report and the stacks are small, and must not wait behind the logs.
    texts: Arc<Lane>,
    files: Arc<Lane>,
    rounds: JoinSet<()>,
    begun: u64,
}

impl Uploads {
    /// `None` without `--upload`. `grace` is the time that there will be at the end.
    pub fn new(settings: &Settings, grace: Duration) -> Option<Self> {
        let folder = settings.upload.as_ref()?;
        let lane = || Lane {
            folder: folder.clone(),
            settings: settings.clone(),
            progress: Progress::new(grace / 4),
            unfinished: Unfinished::default(),
            pending: Mutex::default(),
            one_at_a_time: Default::default(),
        };
        Some(Self { texts: lane().into(), files: lane().into(), rounds: JoinSet::new(), begun: 0 })
    }

    /// Begins to store these, and whatever earlier rounds left.
    pub fn add(&mut self, named: impl Future<Output = Vec<(String, Content)>> + Send + 'static) {
        while self.rounds.try_join_next().is_some() {}
        self.begun += 1;
        let (texts, files, number) = (self.texts.clone(), self.files.clone(), self.begun);
        self.rounds.spawn(async move {
            for (name, content) in named.await {
                let lane = if matches!(content, Content::Text(_)) { &texts } else { &files };
                let mut pending = lock(&lane.pending);
                if pending.len() < PENDING_KEPT || pending.contains_key(&name) {
                    pending.insert(name, (number, content));
                }
            }
            tokio::join!(texts.round(), files.round());
        });
    }

    pub async fn finish(mut self, deadline: Instant) {
        let all = async { while self.rounds.join_next().await.is_some() {} };
        if tokio::time::timeout_at(deadline.into(), all).await.is_err() {
            [self.texts, self.files].iter().for_each(|lane| lane.give_up("within the shutdown grace"));
        }
    }
}

impl Lane {
    fn give_up(&self, when: &str) {
        let (count, folder) = (lock(&self.pending).len() as u64, &self.folder);
        let why = self.progress.last_progress().1.unwrap_or("the store is slow, or does not answer".into());
        if count > 0 {
            tracing::warn!("could not upload {} to {folder} {when}: {why}", text::counted(count, "file"));
        }
    }

    async fn round(self: Arc<Self>) {
        let round = async {
            let _guard = self.one_at_a_time.lock().await;
            let mut files = Vec::from_iter(lock(&self.pending).clone());
            files.sort_by_key(|(_, (number, _))| Reverse(*number));
            let what = match &*files {
                [] => return,
                [(only, _)] => only.clone(),
                several => text::counted(several.len() as u64, "file"),
            };
            match on_own_threads(1, self.clone().store_all(files)).await.flatten() {
                Ok(()) => tracing::info!("uploaded {what} to {}", self.folder),
                Err(why) => tracing::warn!("could not upload to {}: {why}", self.folder),
            }
        };
        if tokio::time::timeout(ROUND_WITHIN, round).await.is_err() {
            self.give_up(&format!("within {}", text::duration(ROUND_WITHIN)));
        }
    }

    async fn store_all(self: Arc<Self>, files: Vec<(String, (u64, Content))>) -> Result<(), String> {
        let store =
            store::open(&self.settings, &self.folder, Access::Write).map_err(|why| why.to_string())?;
        let uploader = Uploader::new(store, &self.progress, &self.unfinished);
        // A log may have grown or been rotated since.
        uploader.abort(&self.folder).await;
        let store_one = |(name, file)| self.clone().store_one(uploader.clone(), name, file);
        let outcomes: Vec<_> = stream::iter(files).map(store_one).buffer_unordered(AT_ONCE).collect().await;
        uploader.abort(&self.folder).await;
        let Some(trouble) = outcomes.into_iter().find_map(Result::err) else { return Ok(()) };
        Err(store::explained(trouble, &self.settings, &self.folder, Access::Write).await.to_string())
    }

    async fn store_one(
        self: Arc<Self>,
        uploader: Uploader,
        name: String,
        (number, content): (u64, Content),
    ) -> Result<(), Trouble> {
        let url = self.folder.join(&name).map_err(Trouble::Lasting)?;
        let outcome = async { uploader.put(&url, content.open()?, None).await };
        let outcome = outcome.await.map_err(|trouble| trouble.about(&name));
        let (mut pending, is_over) =
            (lock(&self.pending), matches!(outcome, Ok(()) | Err(Trouble::Damaged(_))));
        if is_over && pending.get(&name).is_some_and(|(latest, _)| *latest == number) {
            pending.remove(&name);
        }
        outcome
    }
}

impl Content {
    fn open(&self) -> Result<Payload, Trouble> {
        let paths = match self {
            Self::Text(text) => return Ok(Payload::Bytes(text.to_string().into())),
            Self::Files(paths) => paths,
        };
        let files = Vec::from_iter(paths.iter().flat_map(std::fs::File::open));
        if files.is_empty() && !paths.is_empty() {
            return Err(Trouble::Damaged("that log is no longer on this machine".into()));
        }
        Ok(Payload::growing(files)?)
    }
}

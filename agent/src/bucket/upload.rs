//! `--upload`: stores files in the background. Whatever goes wrong is only a warning.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use object_store::ObjectStoreExt;
use paceline_proto::text;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

use super::aside;
use super::location::Location;
use super::settings::Settings;
use super::store::{self, Access, Store};
use super::trouble::{Backoff, Trouble};

const AT_ONCE: usize = 4;
/// A larger file goes in parts of this size.
const PART_BYTES: usize = 8 << 20;
/// One request may be stuck, where the next would get through.
const TRY_WITHIN: Duration = Duration::from_secs(60);
/// Of those that a store which is down has left over.
const PENDING_KEPT: usize = 4096;

#[derive(Clone)]
pub(crate) enum Content {
    Text(Arc<str>),
    /// One after another. Those that are not there are left out.
    Files(Vec<PathBuf>),
}

/// By name, with a number that tells a newer content from an older.
type Pending = BTreeMap<String, (u64, Content)>;

struct Shared {
    settings: Settings,
    folder: Location,
    pending: Mutex<Pending>,
    /// One round at a time, so that an older report cannot land on a newer.
    turn: tokio::sync::Mutex<()>,
    trouble: Mutex<Option<String>>,
}

pub(crate) struct Uploads {
    shared: Arc<Shared>,
    /// How long one round may go on.
    patience: Duration,
    rounds: JoinSet<()>,
    begun: u64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Uploads {
    /// `None` without `--upload`.
    pub(crate) fn new(settings: &Settings, patience: Duration) -> Option<Self> {
        let shared = Shared {
            folder: settings.upload.clone()?,
            settings: settings.clone(),
            pending: Mutex::default(),
            turn: Default::default(),
            trouble: Mutex::default(),
        };
        Some(Self { shared: shared.into(), patience, rounds: JoinSet::new(), begun: 0 })
    }

    /// Begins a round for these, and for whatever earlier rounds left.
    pub(crate) fn add(&mut self, files: impl Future<Output = Vec<(String, Content)>> + Send + 'static) {
        while self.rounds.try_join_next().is_some() {}
        let (shared, patience) = (self.shared.clone(), self.patience);
        self.begun += 1;
        let number = self.begun;
        self.rounds.spawn(async move {
            let files = files.await;
            {
                let mut pending = lock(&shared.pending);
                pending.extend(files.into_iter().map(|(name, content)| (name, (number, content))));
                while pending.len() > PENDING_KEPT && pending.pop_first().is_some() {}
            }
            if tokio::time::timeout(patience, shared.clone().round()).await.is_err() {
                shared.give_up(&format!("within {}", text::duration(patience)));
            }
        });
    }

    pub(crate) async fn finish(mut self, deadline: Instant) {
        let all = async { while self.rounds.join_next().await.is_some() {} };
        if tokio::time::timeout_at(deadline.into(), all).await.is_err() {
            self.shared.give_up("within the shutdown grace");
        }
    }
}

impl Shared {
    fn give_up(&self, when: &str) {
        let (files, folder) = (text::counted(lock(&self.pending).len() as u64, "file"), &self.folder);
        let why = lock(&self.trouble).clone().unwrap_or("the store is slow, or does not answer".into());
        tracing::warn!("could not upload {files} to {folder} {when}: {why}");
    }

    async fn round(self: Arc<Self>) {
        let _turn = self.turn.lock().await;
        let files = lock(&self.pending).clone();
        if files.is_empty() {
            return;
        }
        let (shared, count) = (self.clone(), text::counted(files.len() as u64, "file"));
        match aside(1, async move { shared.store_all(files).await }).await.flatten() {
            Ok(()) => tracing::info!("uploaded {count} to {}", self.folder),
            Err(why) => tracing::warn!("could not upload to {}: {why}", self.folder),
        }
    }

    async fn store_all(self: Arc<Self>, files: Pending) -> Result<(), String> {
        let store = store::open(&self.settings, &self.folder, Access::Write);
        let store = store.map_err(|trouble| trouble.text().to_owned())?;
        let store_one = |(name, file)| self.clone().store_one(store.clone(), name, file);
        let outcomes: Vec<_> = stream::iter(files).map(store_one).buffer_unordered(AT_ONCE).collect().await;
        match outcomes.into_iter().find_map(Result::err) {
            Some(Trouble::Forbidden(why)) => Err(format!(
                "{why}; {}",
                store::missing_role(&self.settings, &self.folder, Access::Write).await
            )),
            trouble => trouble.map_or(Ok(()), |trouble| Err(trouble.text().into())),
        }
    }

    async fn store_one(
        self: Arc<Self>,
        store: Store,
        name: String,
        (number, content): (u64, Content),
    ) -> Result<(), Trouble> {
        let (url, mut backoff) = (self.folder.join(&name).map_err(Trouble::Lasting)?, Backoff::new());
        loop {
            let outcome = tokio::time::timeout(TRY_WITHIN, put(&store, &url, &content)).await;
            match outcome.unwrap_or(Err(Trouble::Passing("the store does not answer".into()))) {
                Ok(()) => break,
                Err(Trouble::Passing(why)) => *lock(&self.trouble) = Some(why),
                Err(trouble) => return Err(trouble),
            }
            backoff.pause().await;
        }
        let mut pending = lock(&self.pending);
        if pending.get(&name).is_some_and(|(latest, _)| *latest == number) {
            pending.remove(&name);
        }
        Ok(())
    }
}

async fn put(store: &Store, url: &Location, content: &Content) -> Result<(), Trouble> {
    let paths = match content {
        Content::Text(text) => return Ok(store.put(&url.key, text.to_string().into()).await.map(drop)?),
        Content::Files(paths) => paths,
    };
    let mut writer =
        object_store::buffered::BufWriter::with_capacity(store.clone(), url.key.clone(), PART_BYTES)
            .with_max_concurrency(2);
    let copied = async {
        for path in paths {
            match tokio::fs::File::open(path).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => _ = tokio::io::copy(&mut file?, &mut writer).await?,
            }
        }
        writer.shutdown().await
    };
    copied.await.map_err(|error: io::Error| match error.downcast::<object_store::Error>() {
        Ok(error) => error.into(),
        Err(error) => Trouble::Lasting(format!("cannot read a log: {error}")),
    })
}

//! Fetching and uploading parts, with their retries. Each runs on a thread of its own.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use paceline_model::checkpoint::{Holding, SaveId, Source};
use paceline_model::text;

use super::bucket_store::BucketStore;
use super::cache::Cache;
use super::folder::Folders;
use super::local_copies::LocalCopies;
use super::peer::{self, Key, Wanted};
use super::{Progress, Trouble, give_way_to_training, lock, snapshot};
use crate::backoff::Backoff;
use crate::bucket::Unfinished;

/// A neighbour that has just gone is no news, as the coordinator is about to say so.
const WARN_AFTER: Duration = Duration::from_secs(15);
const AFTER_LASTING_TROUBLE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Transfers {
    pub folders: Arc<Mutex<Folders>>,
    /// For the copies that it fetches in the background.
    pub cache: Cache,
    pub key: Option<Key>,
    pub bucket_store: Option<BucketStore>,
    /// How long a restore may get nowhere.
    pub timeout: Duration,
}

fn pause(progress: &Progress, time: Duration) {
    let until = Instant::now() + time;
    while Instant::now() < until && !progress.is_cancelled() {
        std::thread::sleep(until.saturating_duration_since(Instant::now()).min(Duration::from_millis(100)));
    }
}

impl Transfers {
    pub(super) fn copies_with(&self, id: SaveId) -> Option<LocalCopies> {
        let mut folders = lock(&self.folders);
        if let Err(error) = folders.ensure_own_part(id) {
            folders.warn_once(format!("a checkpoint cannot be copied: {error}"));
        }
        folders.given.as_ref().map(|(_, local_copies)| local_copies.clone())
    }

    /// Tries each place once. It is damaged only if it is so in all of them.
    fn fetch_part(
        &self,
        local_copies: &LocalCopies,
        source: &Source,
        wanted: &Wanted,
    ) -> Result<(), Trouble> {
        let from_peers = source.peers.iter().filter_map(|&address| {
            Some((address.to_string(), peer::fetch(address, self.key.as_ref()?, local_copies, wanted)))
        });
        let bucket_store = self.bucket_store.iter().filter(|_| source.is_in_bucket);
        let mut worst = Trouble::Damaged("nobody has it".into());
        for (place, outcome) in
            from_peers.chain(bucket_store.map(|it| (it.url.to_string(), it.fetch(local_copies, wanted))))
        {
            let Err(trouble) = outcome else { return Ok(()) };
            let why = format!("from {place}: {}", trouble.text());
            worst = match (trouble, worst) {
                (Trouble::Damaged(_), Trouble::Damaged(_)) => Trouble::Damaged(why),
                (Trouble::Damaged(_), other) | (_, other @ Trouble::Passing(_)) => other,
                (Trouble::Passing(_), _) => Trouble::Passing(why),
                _ => Trouble::Lasting(why),
            };
        }
        Err(worst)
    }

    fn fetch_once(
        &self,
        id: SaveId,
        sources: &[Source],
        room: u64,
        progress: &Progress,
    ) -> Result<(), Trouble> {
        let local_copies =
            self.copies_with(id).ok_or(Trouble::Passing("the folder is not open yet".into()))?;
        for source in sources {
            let (id, part) = (source.stand_in.unwrap_or(id), source.part);
            if !local_copies.has(id, part) && source.stand_in != Some(SaveId::default()) {
                self.fetch_part(&local_copies, source, &Wanted { id, part, room, progress })?;
            }
        }
        let mut stand_ins = sources.iter().filter_map(|source| Some((source.part, source.stand_in?)));
        stand_ins.try_for_each(|(part, earlier)| snapshot::stand_in(&local_copies, id, part, earlier))
    }

    /// For an attempt that waits.
    pub(super) fn fetch_now(
        &self,
        id: SaveId,
        sources: &[Source],
        progress: &Progress,
    ) -> Result<(), Trouble> {
        let (mut backoff, mut last) = (Backoff::for_buckets(), (0, Instant::now()));
        loop {
            let why = match self.fetch_once(id, sources, 1, progress) {
                Err(Trouble::Passing(why)) if !progress.is_cancelled() => why,
                outcome => return outcome,
            };
            if progress.fetched().bytes != last.0 {
                last = (progress.fetched().bytes, Instant::now());
            }
            if last.1.elapsed() >= self.timeout {
                let waited = text::duration(self.timeout);
                return Err(Trouble::Lasting(format!("nothing arrived for {waited}: {why}")));
            } else if last.1.elapsed() >= WARN_AFTER {
                lock(&self.folders).warn_once(format!("the checkpoint has yet to arrive {why}"));
            }
            pause(progress, backoff.next_pause());
        }
    }

    /// Tries until it works or is called off. Training goes on whatever happens here.
    fn persist<T>(
        &self,
        what: &str,
        progress: &Progress,
        on_warning: impl Fn(),
        on_hopeless: impl Fn(&str),
        mut work: impl FnMut() -> Result<T, Trouble>,
    ) -> Option<T> {
        let (mut backoff, began) = (Backoff::for_buckets(), Instant::now());
        let (mut furthest, mut has_been_refused) = ((0, began), false);
        while !progress.is_cancelled() {
            let before = progress.fetched().bytes;
            let trouble = match work() {
                Ok(result) => return Some(result),
                Err(trouble) => trouble,
            };
            let is_refused = !matches!(trouble, Trouble::Passing(_));
            // One refusal may be a token that has just expired.
            let is_final = std::mem::replace(&mut has_been_refused, is_refused) && is_refused;
            let is_lasting = is_final && matches!(trouble, Trouble::Lasting(_));
            let bytes = progress.fetched().bytes.saturating_sub(before);
            if bytes > furthest.0 {
                furthest = (bytes, progress.last_progress().0);
            }
            let is_hopeless = is_final || furthest.1.elapsed() >= self.timeout;
            progress.is_hopeless.store(is_hopeless, Ordering::Relaxed);
            if is_hopeless && !progress.is_cancelled() {
                on_hopeless(trouble.text());
            }
            if !progress.is_cancelled() && (is_lasting || began.elapsed() >= WARN_AFTER) {
                lock(&self.folders).warn_once(format!("{what}: {}; the training goes on", trouble.text()));
                on_warning();
            }
            pause(progress, if is_lasting { AFTER_LASTING_TROUBLE } else { backoff.next_pause() });
        }
        None
    }

    /// `tell` hears whether it keeps failing.
    pub(super) fn copy(&self, id: SaveId, sources: &[Source], progress: &Progress, tell: impl Fn(bool)) {
        give_way_to_training();
        let work = || self.fetch_once(id, sources, 2, progress);
        self.cache.write_begins();
        let outcome =
            self.persist("cannot hold a copy of the checkpoint", progress, || tell(true), |_| {}, work);
        tell(false);
        if let Some(local_copies) = outcome.and_then(|()| self.copies_with(id)) {
            self.cache.write_has_ended(|| {
                sources.iter().map(|source| local_copies.place(id, source.part)).collect()
            });
        }
    }

    /// `tell` hears of each part that is in the bucket, and why one will not get there.
    pub(super) fn upload(
        &self,
        id: SaveId,
        parts: &[u32],
        progress: &Progress,
        tell: impl Fn(Result<Holding, String>),
    ) {
        let Some((bucket_store, local_copies)) = self.bucket_store.as_ref().zip(self.copies_with(id)) else {
            return;
        };
        give_way_to_training();
        let what = format!("cannot upload the checkpoint to {}", bucket_store.url);
        let (unfinished, mut rotates) = (Unfinished::default(), false);
        for &part in parts {
            let work = || bucket_store.upload(&local_copies, id, part, progress, &unfinished);
            let Some(holding) = self.persist(&what, progress, || {}, |why| tell(Err(why.into())), work)
            else {
                break;
            };
            rotates |= part == 0;
            tell(Ok(holding));
        }
        bucket_store.abort(&unfinished);
        // Its pin may still be on its way.
        let pinned = lock(&self.folders).inventory.pinned;
        if rotates && let Err(trouble) = bucket_store.rotate(id, pinned) {
            let warning =
                format!("cannot remove old checkpoints from {}: {}", bucket_store.url, trouble.text());
            lock(&self.folders).warn_once(warning);
        }
    }

    /// Keeps it in the bucket until a newer one is pinned and whole. It may be uploaded afterwards.
    /// False if there is no bucket, or it was called off.
    pub(super) fn pin(&self, id: SaveId, progress: &Progress) -> bool {
        let Some(bucket_store) = &self.bucket_store else { return false };
        let what = format!("cannot pin the checkpoint in {}", bucket_store.url);
        self.persist(&what, progress, || {}, |_| {}, || bucket_store.pin(id, progress)).is_some()
    }
}

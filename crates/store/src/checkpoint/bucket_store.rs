//! Checkpoints in the bucket: `ID/part-N/` has a part's files under their own names, and `ID/part-N.json` comes last.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::buffered::BufWriter;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};
use paceline_model::checkpoint::{Holding, SaveId};
use paceline_model::limits;
use paceline_plan::buckets;
use paceline_plan::location::Location;
use tokio::io::AsyncWriteExt;

use super::local_copies::{self, Likeness, LocalCopies};
use super::manifest::{self, Item, Manifest};
use super::peer::Wanted;
use super::{Progress, Trouble};
use crate::bucket::{self, Access, BucketError, Lister, Store};

const WHOLE_KEPT: usize = 2;
const PART_BYTES: u64 = 8 << 20;
/// S3 allows 10,000 to an object.
const MOST_PARTS: u64 = 9000;
const FILES_AT_ONCE: usize = 8;
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct BucketStore {
    pub url: Location,
    pub settings: buckets::Settings,
}

impl BucketStore {
    fn at(&self, name: &str) -> Result<Location, BucketError> {
        self.url.join(name).map_err(BucketError::Lasting)
    }

    fn key(&self, name: &str) -> Result<Key, BucketError> {
        Ok(bucket::key(&self.at(name)?)?)
    }

    /// It gives up when `progress` has stood still for `patience`.
    fn run<T>(
        &self,
        access: Access,
        progress: &Progress,
        patience: Duration,
        work: impl AsyncFnOnce(&Store) -> Result<T, Trouble>,
    ) -> Result<T, Trouble> {
        let watch = async {
            let mut last = (progress.fetched(), Instant::now());
            while last.1.elapsed() < patience && !progress.is_cancelled() {
                tokio::time::sleep(Duration::from_millis(100)).await;
                last = if progress.fetched() == last.0 { last } else { (progress.fetched(), Instant::now()) };
            }
        };
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("bucket")
            .enable_all()
            .build()?;
        let outcome = runtime.block_on(async {
            let store = bucket::open(&self.settings, &self.url, access)?;
            let outcome = tokio::select! {
                outcome = work(&store) => outcome,
                () = watch => Err(Trouble::Passing("the store does not answer".into())),
            };
            match outcome {
                Err(Trouble::Lasting(why)) if why.contains("401") || why.contains("403") => {
                    let hint = bucket::missing_role(&self.settings, &self.url, access).await;
                    Err(Trouble::Lasting(format!("{why}; {hint}")))
                }
                outcome => outcome,
            }
        });
        runtime.shutdown_background();
        outcome
    }

    /// The newest first, down to the second that is whole.
    pub(super) fn list(&self, patience: Duration) -> Result<Vec<Holding>, Trouble> {
        let listed =
            self.run(Access::Read, &Progress::default(), patience, async |store| self.holdings(store).await);
        // It is the bucket that is missing, or something would be listed.
        listed.map(|(holdings, _)| holdings).map_err(|trouble| match trouble {
            Trouble::Damaged(why) => Trouble::Lasting(why),
            other => other,
        })
    }

    /// With the ids that are older than those.
    async fn holdings(&self, store: &Store) -> Result<(Vec<Holding>, Vec<SaveId>), Trouble> {
        let folders = store.list_with_delimiter(Some(&bucket::key(&self.url)?)).await?.common_prefixes;
        let mut ids =
            Vec::<SaveId>::from_iter(folders.iter().filter_map(|folder| folder.filename()?.parse().ok()));
        ids.sort_unstable();
        let (mut holdings, mut whole) = (Vec::new(), 0);
        while whole < WHOLE_KEPT
            && let Some(id) = ids.pop()
        {
            let objects = store.list_with_delimiter(Some(&self.key(&id.to_string())?)).await?.objects;
            let part = |name: &str| name.strip_prefix("part-")?.strip_suffix(".json")?.parse::<u32>().ok();
            let parts = Vec::from_iter(objects.iter().filter_map(|it| part(it.location.filename()?)));
            let Some(&first) = parts.iter().min() else { continue };
            let holding = match self.manifest(store, id, first).await {
                Ok(manifest) => manifest.holding(parts.into_iter().filter(|part| *part < manifest.total)),
                Err(Trouble::Damaged(why)) => {
                    tracing::warn!("passing over {}: {why}", self.at(&id.to_string())?);
                    continue;
                }
                Err(other) => return Err(other),
            };
            let is_whole = holding.parts.size() == holding.total;
            whole += usize::from(is_whole);
            holdings.extend((is_whole || holdings.len() < limits::CHECKPOINTS / 2).then_some(holding));
        }
        Ok((holdings, ids))
    }

    async fn manifest(&self, store: &Store, id: SaveId, part: u32) -> Result<Manifest, Trouble> {
        let object = store.get(&self.key(&format!("{id}/part-{part}.json"))?).await?;
        if object.meta.size > manifest::MOST_BYTES {
            return Err(Trouble::Damaged("its list of files is too large".into()));
        }
        Manifest::parse(&object.bytes().await?, id, part)
    }

    fn url_of(&self, manifest: &Manifest, item: &Item) -> Result<Location, BucketError> {
        self.at(&format!("{}/part-{}/{}", manifest.id, manifest.part, item.name))
    }

    pub(super) fn fetch(
        &self,
        local_copies: &LocalCopies,
        &Wanted { id, part, room, progress }: &Wanted,
    ) -> Result<(), Trouble> {
        self.run(Access::Read, progress, LONGEST_SILENCE, async |store| {
            let draft = local_copies.draft(self.manifest(store, id, part).await?, Likeness::Hash)?;
            draft.check_room(room)?;
            progress.expect(draft.missing_bytes());
            let listed = Arc::new(bucket::Progress::new(LONGEST_SILENCE));
            let lister = Lister { store: store.clone(), progress: listed.clone() };
            let fetch_one = async |(number, item): &(usize, Item)| {
                let (path, url) = (draft.path(*number), self.url_of(&draft.manifest, item)?);
                let download = lister.object(&url, path.clone()).await?;
                if download.object.size != item.size {
                    return Err(Trouble::Damaged(format!("{url} has the wrong size")));
                }
                download.run().await?;
                tokio::task::block_in_place(|| {
                    item.verify(local_copies::hash(&path, |_| progress.advance(0))?)
                })?;
                item.stamp(&File::open(&path)?);
                Ok(())
            };
            let all = stream::iter(&draft.missing).map(Ok).try_for_each_concurrent(FILES_AT_ONCE, &fetch_one);
            let count = async {
                let mut counted = 0;
                loop {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    let bytes = listed.fetched().bytes;
                    let _ = progress.advance(bytes.saturating_sub(std::mem::replace(&mut counted, bytes)));
                }
            };
            tokio::select! {
                outcome = all => outcome?,
                () = count => {}
            }
            Ok(local_copies.put(draft)?)
        })
    }

    pub(super) fn upload(
        &self,
        local_copies: &LocalCopies,
        id: SaveId,
        part: u32,
        progress: &Progress,
    ) -> Result<Holding, Trouble> {
        let manifest = local_copies.hashed(id, part, |bytes| progress.advance(bytes))?;
        self.run(Access::Write, progress, LONGEST_SILENCE, async |store| {
            for (number, item) in manifest.contents() {
                let file = File::open(local_copies.path(&manifest, number))
                    .map_err(|error| Trouble::Damaged(error.to_string()))?;
                let key = bucket::key(&self.url_of(&manifest, item)?)?;
                let capacity = PART_BYTES.max(item.size / MOST_PARTS) as usize;
                let mut writer =
                    BufWriter::with_capacity(store.clone(), key, capacity).with_max_concurrency(2);
                if let Err(trouble) = write(file, &mut writer, progress).await {
                    let _ = writer.abort().await;
                    return Err(trouble);
                }
                writer.shutdown().await.map_err(of_the_store)?;
            }
            local_copies.check(&manifest)?;
            let key = self.key(&format!("{id}/part-{part}.json"))?;
            store.put(&key, manifest.to_bytes()?.into()).await?;
            Ok(manifest.holding([part]))
        })
    }

    /// Removes what we uploaded before the last two whole checkpoints.
    pub(super) fn rotate(&self, progress: &Progress) -> Result<(), Trouble> {
        self.run(Access::Write, progress, LONGEST_SILENCE, async |store| {
            for id in self.holdings(store).await?.1 {
                let mut objects: Vec<_> = store.list(Some(&self.key(&id.to_string())?)).try_collect().await?;
                // The lists go first, so that none names a file that has gone.
                objects.sort_by_key(|object| object.location.parts().count());
                for object in objects {
                    store.delete(&object.location).await?;
                    let _ = progress.advance(1);
                }
            }
            Ok(())
        })
    }
}

impl From<object_store::Error> for Trouble {
    fn from(error: object_store::Error) -> Self {
        BucketError::from(error).into()
    }
}

fn of_the_store(error: std::io::Error) -> Trouble {
    error.downcast::<object_store::Error>().map_or_else(Trouble::from, Trouble::from)
}

async fn write(mut file: File, writer: &mut BufWriter, progress: &Progress) -> Result<(), Trouble> {
    let mut buffer = vec![0; local_copies::BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        writer.write_all(buffer.get(..count).unwrap_or_default()).await.map_err(of_the_store)?;
        progress.advance(count as u64)?;
    }
    Ok(())
}

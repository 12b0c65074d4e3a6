//! Checkpoints in the bucket: `ID/part-N/` has a part's files under their own names, and `ID/part-N.json` comes last.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::time::{Duration, Instant};

use bytes::Bytes;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStoreExt};
use paceline_model::checkpoint::{Holding, SaveId};
use paceline_model::limits;
use paceline_plan::buckets;
use paceline_plan::location::{Location, Scheme};
use serde_json::json;

use super::local_copies::{self, Likeness, LocalCopies};
use super::manifest::{self, Item, Manifest};
use super::own_folder::VERSION;
use super::peer::Wanted;
use super::{Progress, Trouble};
use crate::bucket::{self, Access, Lister, Store, Unfinished, Uploader};

const WHOLE_KEPT: usize = 2;
/// In `ID/`. Whatever it holds, it keeps the checkpoint.
const PIN: &str = "pinned.json";
const FILES_AT_ONCE: usize = 16;
const MOST_THREADS: usize = 4;
pub(super) const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const ABORT_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct BucketStore {
    pub url: Location,
    pub settings: buckets::Settings,
}

/// The bucket, opened for one piece of work.
pub(super) struct Session<'a> {
    pub url: &'a Location,
    pub store: Store,
    pub progress: &'a Progress,
}

impl BucketStore {
    /// It gives up when `progress` has stood still for `patience`.
    pub(super) fn run<T>(
        &self,
        access: Access,
        progress: &Progress,
        patience: Duration,
        work: impl AsyncFnOnce(&Session) -> Result<T, Trouble>,
    ) -> Result<T, Trouble> {
        let watch = async {
            let began = Instant::now();
            while progress.last_progress().0.max(began).elapsed() < patience && !progress.is_cancelled() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Trouble::Passing(progress.last_progress().1.unwrap_or("the store does not answer".into()))
        };
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(
                std::thread::available_parallelism().map_or(2, usize::from).clamp(2, MOST_THREADS),
            )
            .thread_name("bucket")
            .enable_all()
            .build()?;
        let outcome = runtime.block_on(async {
            let session =
                Session { url: &self.url, store: bucket::open(&self.settings, &self.url, access)?, progress };
            let outcome = tokio::select! {
                outcome = work(&session) => outcome,
                trouble = watch => Err(trouble),
            };
            match outcome {
                Ok(result) => Ok(result),
                Err(Trouble::Missing(why)) => Err(Trouble::Damaged(why)),
                Err(trouble) => Err(bucket::explained(trouble, &self.settings, &self.url, access).await),
            }
        });
        runtime.shutdown_background();
        outcome
    }

    /// The newest first, down to the second that is whole. A pin adds none.
    pub(super) fn list(&self, patience: Duration) -> Result<Vec<Holding>, Trouble> {
        self.run(Access::Read, &Progress::default(), patience, async |session| {
            let (mut holdings, mut whole) = (Vec::new(), 0);
            // It is the bucket that is missing, or something would be listed.
            let ids = session.ids().await.map_err(|trouble| match trouble {
                Trouble::Missing(why) => Trouble::Lasting(why),
                other => other,
            });
            for id in ids? {
                let Some(holding) = session.holding(id, &session.names(id).await?).await? else { continue };
                whole += usize::from(is_whole(&holding));
                if is_whole(&holding) || holdings.len() < limits::CHECKPOINTS / 2 {
                    holdings.push(holding);
                }
                if whole == WHOLE_KEPT {
                    break;
                }
            }
            Ok(holdings)
        })
    }

    pub(super) fn fetch(
        &self,
        local_copies: &LocalCopies,
        &Wanted { id, part, room, progress }: &Wanted,
    ) -> Result<(), Trouble> {
        // What has arrived goes with the draft, so it waits as long as a restore would.
        self.run(Access::Read, progress, self.settings.timeout, async |session| {
            let draft = local_copies.draft(session.manifest(id, part).await?, Likeness::Hash)?;
            draft.check_room(room)?;
            progress.expect(draft.missing_bytes());
            let (folder, lister) = (session.folder_of(id, part)?, session.lister());
            let mut objects = session.objects(&folder).await?;
            let fetch_one = |(number, item): &(usize, Item)| {
                let (path, item, progress) = (draft.path(*number), item.clone(), progress.clone());
                let object = objects.remove(&item.name).filter(|it| it.size == item.size);
                let download = object.map(|object| lister.download(&folder, object, path.clone()));
                async move {
                    let lacking =
                        || Trouble::Damaged(format!("{} is missing, or has the wrong size", item.name));
                    download.ok_or_else(lacking)?.run().await?;
                    let check = move || {
                        item.verify(local_copies::hash(&path, |_| progress.advance(0))?)?;
                        item.stamp(&File::open(&path)?);
                        Ok(())
                    };
                    tokio::task::spawn_blocking(check).await.map_err(std::io::Error::from)?
                }
            };
            bucket::side_by_side(FILES_AT_ONCE, draft.missing.iter().map(fetch_one)).await?;
            Ok(local_copies.put(draft)?)
        })
    }

    pub(super) fn pin(&self, id: SaveId, progress: &Progress) -> Result<(), Trouble> {
        self.run(Access::Write, progress, LONGEST_SILENCE, async |session| {
            session.write(&format!("{id}/{PIN}"), json!({"version": VERSION}).to_string().into()).await
        })
    }

    /// What it cannot abort now goes when its checkpoint does.
    pub(super) fn abort(&self, unfinished: &Unfinished) {
        if !unfinished.is_empty() {
            let _ = self.run(Access::Write, &Progress::default(), ABORT_WITHIN, async |session| {
                session.uploader(unfinished).abort(&self.url).await;
                Ok(())
            });
        }
    }

    /// Removes what is older than `uploaded` and than the last two whole checkpoints, unless a pin keeps it.
    pub(super) fn rotate(&self, uploaded: SaveId, pinned: Option<SaveId>) -> Result<(), Trouble> {
        // By now the coordinator may have called the upload off, as done.
        self.run(Access::Write, &Progress::default(), LONGEST_SILENCE, async |session| {
            let (mut whole, mut are_pins_released) = (0, false);
            for id in session.ids().await? {
                let names = session.names(id).await?;
                let is_pinned = !are_pins_released && names.iter().any(|name| name == PIN);
                if whole < WHOLE_KEPT || is_pinned {
                    let is_whole = session.holding(id, &names).await?.as_ref().is_some_and(is_whole);
                    whole += usize::from(is_whole);
                    are_pins_released |= is_pinned && is_whole;
                } else if id < uploaded && Some(id) != pinned {
                    // The lists go first, so that none names a file that has gone.
                    session.remove(&session.at(&id.to_string())?, &names).await?;
                    session.clear(&session.at(&id.to_string())?, &Unfinished::default()).await?;
                }
            }
            Ok(())
        })
    }
}

fn is_whole(holding: &Holding) -> bool {
    holding.parts.size() == holding.total
}

impl Session<'_> {
    pub(super) fn at(&self, name: &str) -> Result<Location, Trouble> {
        self.url.join(name).map_err(Trouble::Lasting)
    }

    pub(super) fn folder_of(&self, id: SaveId, part: u32) -> Result<Location, Trouble> {
        self.at(&format!("{id}/part-{part}"))
    }

    fn lister(&self) -> Lister {
        Lister { store: self.store.clone(), progress: self.progress.clone() }
    }

    pub(super) fn uploader(&self, unfinished: &Unfinished) -> Uploader {
        Uploader::new(self.store.clone(), self.progress, unfinished)
    }

    /// The newest first.
    pub(super) async fn ids(&self) -> Result<Vec<SaveId>, Trouble> {
        let key = bucket::key(self.url)?;
        let listed =
            self.progress.try_a_few_times(self.url, || self.store.list_with_delimiter(Some(&key))).await?;
        let mut ids = Vec::<SaveId>::from_iter(
            listed.common_prefixes.iter().filter_map(|it| it.filename()?.parse().ok()),
        );
        ids.sort_unstable_by(|a, b| b.cmp(a));
        Ok(ids)
    }

    /// Of the objects in `ID/` itself.
    async fn names(&self, id: SaveId) -> Result<Vec<String>, Trouble> {
        let key = bucket::key(&self.at(&id.to_string())?)?;
        let listed =
            self.progress.try_a_few_times(self.url, || self.store.list_with_delimiter(Some(&key))).await?;
        Ok(listed.objects.iter().filter_map(|it| Some(it.location.filename()?.into())).collect())
    }

    /// At any depth, by their names in that folder.
    pub(super) async fn objects(&self, folder: &Location) -> Result<BTreeMap<String, ObjectMeta>, Trouble> {
        let prefix = format!("{}/", folder.key);
        let named = |it: ObjectMeta| Some((it.location.as_ref().strip_prefix(&prefix)?.to_owned(), it));
        Ok(self.lister().list(folder).await?.into_iter().filter_map(named).collect())
    }

    async fn holding(&self, id: SaveId, names: &[String]) -> Result<Option<Holding>, Trouble> {
        let part = |name: &String| name.strip_prefix("part-")?.strip_suffix(".json")?.parse::<u32>().ok();
        let parts = names.iter().filter_map(part);
        let Some(first) = parts.clone().min() else { return Ok(None) };
        match self.manifest(id, first).await {
            Ok(manifest) => Ok(Some(manifest.holding(parts.filter(|part| *part < manifest.total)))),
            Err(Trouble::Damaged(why) | Trouble::Missing(why)) => {
                tracing::warn!("passing over {}: {why}", self.at(&id.to_string())?);
                Ok(None)
            }
            Err(other) => Err(other),
        }
    }

    pub(super) async fn manifest(&self, id: SaveId, part: u32) -> Result<Manifest, Trouble> {
        Manifest::parse(&self.read(&format!("{id}/part-{part}.json")).await?, id, part)
    }

    pub(super) async fn read(&self, name: &str) -> Result<Bytes, Trouble> {
        let url = self.at(name)?;
        let get = || async {
            let object = self.store.get(&bucket::key(&url)?).await?;
            if object.meta.size > manifest::MOST_BYTES {
                return Err(Trouble::Damaged("its list of files is too large".into()));
            }
            Ok(object.bytes().await?)
        };
        self.progress.try_a_few_times(&url, get).await
    }

    pub(super) async fn write(&self, name: &str, bytes: Bytes) -> Result<(), Trouble> {
        let url = self.at(name)?;
        let key = bucket::key(&url)?;
        self.progress.persist(&url, || self.store.put(&key, bytes.clone().into())).await.map(drop)
    }

    pub(super) async fn remove(&self, folder: &Location, names: &[String]) -> Result<(), Trouble> {
        let keys = names.iter().map(|name| Key::parse(format!("{}/{name}", folder.key)));
        let keys = keys.collect::<Result<Vec<_>, _>>().map_err(object_store::Error::from)?;
        bucket::remove(&self.store, folder, &keys, self.progress).await
    }

    /// Removes all that is in a folder, or on its way there.
    pub(super) async fn clear(&self, folder: &Location, unfinished: &Unfinished) -> Result<(), Trouble> {
        let uploader = self.uploader(unfinished);
        uploader.adopt(folder).await;
        uploader.abort(folder).await;
        self.remove(folder, &Vec::from_iter(self.objects(folder).await?.into_keys())).await?;
        if folder.scheme == Scheme::File {
            // No listing shows its empty folders, or a killed agent's unfinished files.
            let _ = fs::remove_dir_all(folder.local_path());
        }
        Ok(())
    }
}

//! A part's way into the bucket, sending only what is not there yet.
//!
//! `ID/part-N.begun` comes first, with a hash of the part's names and hashes. While that matches, whatever is in
//! `ID/part-N/` is this part's, whichever try or agent sent it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use object_store::path::Path as Key;
use paceline_model::checkpoint::{Holding, SaveId};
use serde_json::json;

use super::bucket_store::{BucketStore, LONGEST_SILENCE, Session};
use super::local_copies::LocalCopies;
use super::manifest::{Item, Manifest};
use super::own_folder::{VERSION, about};
use super::{Progress, Trouble};
use crate::bucket::{self, Access, Payload, Unfinished};

const FILES_AT_ONCE: usize = 32;
/// The two that are kept, a pinned one, and one that was cut short.
const UPLOADS_SEARCHED: usize = 4;

/// Objects of other uploads, by their hashes.
type Twins<'a> = BTreeMap<&'a str, Option<Key>>;

impl BucketStore {
    pub(super) fn upload(
        &self,
        local_copies: &LocalCopies,
        id: SaveId,
        part: u32,
        progress: &Progress,
        unfinished: &Unfinished,
    ) -> Result<Holding, Trouble> {
        let manifest = local_copies.hashed(id, part, |bytes| progress.advance(bytes))?;
        let sent =
            self.run(Access::Write, progress, LONGEST_SILENCE.min(self.settings.timeout), async |session| {
                let mut files = Vec::from_iter(manifest.contents());
                // The largest first, so that none is left to run alone at the end.
                files.sort_by_key(|(_, item)| Reverse(item.size));
                let (folder, uploader) = (session.folder_of(id, part)?, session.uploader(unfinished));
                let lacking = async |files: &mut Vec<(usize, &Item)>| {
                    let there = session.objects(&folder).await?;
                    files.retain(|(_, item)| there.get(&item.name).is_none_or(|it| it.size != item.size));
                    Ok::<_, Trouble>(())
                };
                let send = async |files: &[(usize, &Item)], twins: &Twins| {
                    let send_one = |&(number, item): &(usize, &Item)| {
                        let twin = item.blake3.as_deref().and_then(|hash| twins.get(hash)?.clone());
                        let (url, path) = (folder.join(&item.name), local_copies.path(&manifest, number));
                        let (uploader, item) = (uploader.clone(), item.clone());
                        async move {
                            uploader.put(&url.map_err(Trouble::Lasting)?, open(&path, &item)?, twin).await
                        }
                    };
                    bucket::side_by_side(FILES_AT_ONCE, files.iter().map(send_one)).await
                };
                if session.claim(&manifest, unfinished).await? {
                    uploader.adopt(&folder).await;
                    lacking(&mut files).await?;
                }
                let twins = session.twins(&manifest, &files).await;
                send(&files, &twins).await?;
                if !twins.is_empty() {
                    // A twin may not have been what its list says.
                    lacking(&mut files).await?;
                    send(&files, &Twins::new()).await?;
                }
                session.write(&format!("{id}/part-{part}.json"), manifest.to_bytes()?.into()).await
            });
        // This also drops a part that has changed.
        sent.or_else(|trouble| local_copies.check(&manifest).and(Err(trouble)))?;
        Ok(manifest.holding([part]))
    }
}

fn open(path: &Path, item: &Item) -> Result<Payload, Trouble> {
    let file = File::open(path).map_err(|error| Trouble::Damaged(about(path)(error).to_string()))?;
    match file.metadata()? {
        now if item.is(&now) => Ok(Payload::Files(vec![(file, item.size, now.modified().ok())])),
        _ => Err(Trouble::Damaged(format!("{} has changed since it was saved", item.name))),
    }
}

impl Session<'_> {
    /// Whether an upload of these very files had begun before.
    async fn claim(&self, manifest: &Manifest, unfinished: &Unfinished) -> Result<bool, Trouble> {
        let (Manifest { id, part, .. }, mut hasher) = (manifest, blake3::Hasher::new());
        for (_, item) in manifest.contents() {
            hasher.update(
                format!("{}\0{}\0", item.name, item.blake3.as_deref().unwrap_or_default()).as_bytes(),
            );
        }
        let claim = json!({"version": VERSION, "blake3": hasher.finalize().to_string()}).to_string();
        let name = format!("{id}/part-{part}.begun");
        match self.read(&name).await {
            Ok(found) if found == claim => return Ok(true),
            Ok(_) => {
                self.remove(self.url, &[format!("{id}/part-{part}.json")]).await?;
                self.clear(&self.folder_of(*id, *part)?, unfinished).await?;
            }
            // S3 answers 403 for what is not there, to one who may list only a prefix.
            Err(Trouble::Missing(_) | Trouble::Forbidden(_)) => {}
            Err(trouble) => return Err(trouble),
        }
        self.write(&name, claim.into()).await.map(|()| false)
    }

    /// In the same part of the newest other uploads. It passes over what it cannot read.
    async fn twins<'a>(&self, manifest: &Manifest, files: &[(usize, &'a Item)]) -> Twins<'a> {
        // An empty file is not worth a copy.
        let hashes =
            files.iter().filter(|(_, item)| item.size > 0).filter_map(|(_, it)| it.blake3.as_deref());
        let mut twins = Twins::from_iter(hashes.map(|hash| (hash, None)));
        let others = self.ids().await.unwrap_or_default().into_iter().filter(|id| *id != manifest.id);
        for id in others.take(UPLOADS_SEARCHED) {
            if twins.values().all(Option::is_some) {
                break;
            }
            let Ok(other) = self.manifest(id, manifest.part).await else { continue };
            for (_, item) in other.contents() {
                if let Some(twin @ None) = item.blake3.as_deref().and_then(|hash| twins.get_mut(hash)) {
                    let url = self.at(&format!("{id}/part-{}/{}", other.part, item.name));
                    *twin = url.ok().and_then(|url| bucket::key(&url).ok());
                }
            }
        }
        twins.retain(|_, twin| twin.is_some());
        twins
    }
}

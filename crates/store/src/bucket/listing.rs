//! Which objects a source stands for, and where each goes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use futures_util::StreamExt;
use object_store::path::Path as Key;
use object_store::{ObjectMeta, ObjectStoreExt};
use paceline_model::text;
use paceline_plan::location::{Location, Scheme};
use paceline_plan::partition::Listing;
use walkdir::{DirEntry, WalkDir};

use super::download::Download;
use super::error::Trouble;
use super::progress::Progress;
use super::store::{self, Store};
use crate::backoff::Backoff;

pub(crate) struct Lister {
    pub store: Store,
    pub progress: Progress,
}

impl Lister {
    pub(crate) fn download(&self, within: &Location, object: ObjectMeta, destination: PathBuf) -> Download {
        let (store, progress) = (self.store.clone(), self.progress.clone());
        Download { store, progress, url: within.at(&object.location), object, destination }
    }

    pub(super) async fn object(&self, url: &Location, destination: PathBuf) -> Result<Download, Trouble> {
        let key = store::key(url)?;
        let object = self.progress.persist(url, || self.store.head(&key)).await;
        self.progress.arrived(0);
        Ok(self.download(url, object.map_err(|error| error.about(url))?, destination))
    }

    /// Everything under `url`, or else the one object of that name.
    pub(super) async fn prefix(&self, url: &Location, folder: &Path) -> Result<Vec<Download>, Trouble> {
        let (mut downloads, key) = (Vec::new(), store::key(url)?);
        if let Some(hidden) = (url.scheme == Scheme::File).then(|| hidden_file(&url.local_path())).flatten() {
            let why = "a file URL cannot take a name that ends in # and digits";
            return Err(Trouble::Lasting(format!("{url}: {why}, as {} does", hidden.display())));
        }
        let mut objects = self.list(url).await.map_err(|error| error.about(url))?;
        // A folder that a console made is an object, whose closing slash the listing drops.
        let parents = |object: &ObjectMeta| std::iter::successors(object.location.parent(), Key::parent);
        let folders: BTreeSet<Key> = objects.iter().flat_map(parents).collect();
        for object in objects
            .extract_if(.., |object| folders.contains(&object.location))
            .filter(|object| object.size > 0)
        {
            tracing::warn!("{} is left out, as a folder has that name too", url.at(object.location));
        }
        for object in objects {
            let Some(name) = object.location.prefix_match(&key).map(Vec::from_iter) else {
                let why = format!("{url}: its listing has {}, which is outside it", object.location);
                return Err(Trouble::Lasting(why));
            };
            if !name.is_empty() {
                let destination = name.iter().fold(folder.to_owned(), |path, part| path.join(part.as_ref()));
                downloads.push(self.download(url, object, destination));
            }
        }
        let empty = || Trouble::Missing(format!("{url}: nothing has that name, and nothing is under it"));
        if downloads.is_empty() {
            downloads.push(match self.object(url, folder.join(key.filename().ok_or_else(empty)?)).await {
                Err(Trouble::Missing(_)) => Err(empty()),
                only => only,
            }?);
        }
        Ok(downloads)
    }

    pub(crate) async fn list(&self, url: &Location) -> Result<Vec<ObjectMeta>, Trouble> {
        let key = &store::key(url)?;
        let (mut objects, mut backoff) = (Vec::<ObjectMeta>::new(), Backoff::for_buckets());
        loop {
            // A bucket lists in order, so a cut listing can go on. A folder does not.
            objects.retain(|_| url.scheme != Scheme::File);
            let mut pages = match objects.last() {
                Some(last) => self.store.list_with_offset(Some(key), &last.location),
                None => self.store.list(Some(key)),
            };
            let listed = async {
                while let Some(object) = self.progress.promptly(pages.next()).await?.transpose()? {
                    objects.push(object);
                    self.progress.arrived(0);
                }
                Ok::<_, Trouble>(())
            };
            match listed.await {
                Err(Trouble::Passing(why)) => self.progress.note_retry(url, &why),
                outcome => return outcome.map(|()| objects),
            }
            backoff.pause().await;
        }
    }

    /// The files of one part. Of the graph's two forms, it takes those that are there.
    pub(super) async fn part(
        &self,
        json: &Location,
        listing: &Listing,
        stage_dir: &Path,
    ) -> Result<Vec<Download>, Trouble> {
        let find = async |name: &String| {
            let url = json.parent().join(name).map_err(|why| {
                let name = text::line(name, 200);
                Trouble::Lasting(format!("{json} names \"{name}\", which would leave its folder: {why}"))
            })?;
            self.object(&url, url.copy_in(stage_dir)).await
        };
        let (mut downloads, mut missing) = (Vec::new(), None);
        for name in &listing.structures {
            match find(name).await {
                Err(error @ Trouble::Missing(_)) => missing = Some(error),
                // S3 answers 403 for what is not there, to one who may not list.
                Err(error @ Trouble::Forbidden(_)) if json.scheme == Scheme::S3 => {
                    tracing::warn!("taking this for absent: {error}");
                    missing = Some(error);
                }
                found => {
                    downloads.push(found?);
                    continue;
                }
            }
            // DGL would read an earlier job's copy.
            let _ = json.parent().join(name).map(|url| std::fs::remove_file(url.copy_in(stage_dir)));
        }
        missing.filter(|_| downloads.is_empty()).map_or(Ok(()), Err)?;
        for name in &listing.features {
            downloads.push(find(name).await?);
        }
        Ok(downloads)
    }
}

/// object_store takes such a file for an upload of its own, and would pass over it without a word.
fn hidden_file(folder: &Path) -> Option<PathBuf> {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_digit());
    let is_hidden = |file: &DirEntry| {
        let name = file.file_name().to_str().and_then(|name| name.split_once('#'));
        file.file_type().is_file() && name.is_some_and(|(_, suffix)| is_number(suffix))
    };
    WalkDir::new(folder).follow_links(true).into_iter().flatten().find(is_hidden).map(DirEntry::into_path)
}

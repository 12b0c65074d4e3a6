//! The parts that this disk holds, apart from the script's own files: `held/ID/PART/`.
//!
//! A part is put together elsewhere and renamed into place, so it is whole or absent. Its files are numbered, so no
//! peer's name is used here.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use paceline_model::checkpoint::{Holding, SaveId};
use tempfile::TempDir;

use super::manifest::{self, Item, Manifest};
use super::own_folder::{self, OwnFolder, about};
use super::{Trouble, lock};

const MANIFEST: &str = "manifest.json";
const INCOMING: &str = "incoming-";
pub(super) const BUFFER_BYTES: usize = 1 << 18;

#[derive(Clone)]
pub(super) struct LocalCopies {
    folder: PathBuf,
    /// A neighbour and the bucket may want one part at once.
    hashing: Arc<Mutex<()>>,
}

/// What shows that a file among the local copies is the one that a draft wants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Likeness {
    /// Its name, size and date, which are enough for the script's files on this disk.
    Date,
    Hash,
}

/// A part that is being put together. It is removed when dropped.
pub(super) struct Draft {
    folder: TempDir,
    pub manifest: Manifest,
    /// The files that it did not find among the local copies.
    pub missing: Vec<(usize, Item)>,
}

impl Draft {
    pub(super) fn path(&self, number: usize) -> PathBuf {
        self.folder.path().join(number.to_string())
    }

    pub(super) fn missing_bytes(&self) -> u64 {
        self.missing.iter().fold(0, |sum, (_, item)| sum.saturating_add(item.size))
    }

    /// `times` its size must be free, since a copy must not take the room of the script's next save.
    pub(super) fn check_room(&self, times: u64) -> Result<(), Trouble> {
        own_folder::check_room(self.folder.path(), self.missing_bytes().saturating_mul(times))
            .map_err(|room| Trouble::Lasting(format!("the disk of --checkpoint-dir {room}")))
    }
}

pub(super) fn hash(
    path: &Path,
    mut on_progress: impl FnMut(u64) -> Result<(), Trouble>,
) -> Result<blake3::Hash, Trouble> {
    let unreadable = |error: io::Error| Trouble::Damaged(about(path)(error).to_string());
    let (mut file, mut hasher, mut buffer) =
        (File::open(path).map_err(unreadable)?, blake3::Hasher::new(), vec![0; BUFFER_BYTES]);
    while let count @ 1.. = file.read(&mut buffer).map_err(unreadable)? {
        hasher.update(buffer.get(..count).unwrap_or_default());
        on_progress(count as u64)?;
    }
    Ok(hasher.finalize())
}

impl LocalCopies {
    pub(super) fn new(own_folder: &OwnFolder) -> Self {
        Self { folder: own_folder.path("held"), hashing: Arc::default() }
    }

    pub(super) fn place(&self, id: SaveId, part: u32) -> PathBuf {
        self.folder.join(id.to_string()).join(part.to_string())
    }

    pub(super) fn path(&self, manifest: &Manifest, number: usize) -> PathBuf {
        self.place(manifest.id, manifest.part).join(number.to_string())
    }

    /// The oldest first.
    pub(super) fn ids(&self) -> Vec<SaveId> {
        let mut ids =
            Vec::from_iter(own_folder::names(&self.folder).into_iter().filter_map(|name| name.parse().ok()));
        ids.sort_unstable();
        ids
    }

    fn parts(&self, id: SaveId) -> Vec<u32> {
        let names = own_folder::names(&self.folder.join(id.to_string()));
        let mut parts = Vec::from_iter(names.into_iter().filter_map(|name| name.parse().ok()));
        parts.sort_unstable();
        parts
    }

    pub(super) fn has(&self, id: SaveId, part: u32) -> bool {
        self.place(id, part).exists()
    }

    pub(super) fn manifest(&self, id: SaveId, part: u32) -> Result<Manifest, Trouble> {
        let bytes = fs::read(self.place(id, part).join(MANIFEST));
        Manifest::parse(&bytes.map_err(|_| Trouble::Damaged("it does not hold that part".into()))?, id, part)
    }

    pub(super) fn manifests(&self, id: SaveId) -> impl Iterator<Item = Manifest> {
        self.parts(id).into_iter().filter_map(move |part| self.manifest(id, part).ok())
    }

    pub(super) fn holding(&self, id: SaveId) -> Option<Holding> {
        Some(self.manifests(id).next()?.holding(self.parts(id)))
    }

    /// Takes from the last few checkpoints whatever has not changed.
    pub(super) fn draft(&self, mut manifest: Manifest, likeness: Likeness) -> io::Result<Draft> {
        fs::create_dir_all(&self.folder).map_err(about(&self.folder))?;
        let folder = tempfile::Builder::new()
            .prefix(INCOMING)
            .tempdir_in(&self.folder)
            .map_err(about(&self.folder))?;
        let mut known = BTreeMap::new();
        for earlier in
            self.ids().into_iter().rev().filter_map(|id| self.manifest(id, manifest.part).ok()).take(3)
        {
            for (number, item) in earlier.contents() {
                known.entry(item.name.clone()).or_insert((item.clone(), self.path(&earlier, number)));
            }
        }
        let mut missing = Vec::new();
        for (number, item) in manifest.files.iter_mut().enumerate().filter(|(_, item)| item.link.is_none()) {
            let same = known.get(&item.name).filter(|(its, path)| {
                its.is_same_as(item)
                    && item
                        .blake3
                        .as_ref()
                        .map_or(likeness == Likeness::Date, |hash| its.blake3.as_ref() == Some(hash))
                    && fs::metadata(path).is_ok_and(|file| its.is(&file))
            });
            match same.filter(|(_, path)| fs::hard_link(path, folder.path().join(number.to_string())).is_ok())
            {
                Some((its, _)) => *item = its.clone(),
                None => missing.push((number, item.clone())),
            }
        }
        Ok(Draft { folder, manifest, missing })
    }

    pub(super) fn put(&self, mut draft: Draft) -> io::Result<()> {
        for (number, _) in &draft.missing {
            // This file system may keep coarser dates.
            let date = manifest::modified_nanos(&fs::metadata(draft.path(*number))?);
            draft.manifest.files.get_mut(*number).into_iter().for_each(|item| item.modified_nanos = date);
        }
        own_folder::write_json(&draft.folder.path().join(MANIFEST), &draft.manifest)?;
        let place = self.place(draft.manifest.id, draft.manifest.part);
        own_folder::make_parent(&place)?;
        match fs::rename(draft.folder.path(), &place) {
            Err(error) if !place.exists() => Err(about(&place)(error)),
            _ => Ok(()),
        }
    }

    /// Drops a part if something has written into one of its files through the script's name for it.
    pub(super) fn check(&self, manifest: &Manifest) -> Result<(), Trouble> {
        let has_changed = |(number, item): &(usize, &Item)| {
            !fs::metadata(self.path(manifest, *number)).is_ok_and(|file| item.is(&file))
        };
        let Some((_, item)) = manifest.contents().find(has_changed) else { return Ok(()) };
        self.remove_folder(&self.place(manifest.id, manifest.part));
        Err(Trouble::Damaged(format!("{} has changed since it was saved", item.name)))
    }

    /// With every hash, ready to be sent.
    pub(super) fn hashed(
        &self,
        id: SaveId,
        part: u32,
        mut on_progress: impl FnMut(u64) -> Result<(), Trouble>,
    ) -> Result<Manifest, Trouble> {
        let _guard = lock(&self.hashing);
        let before = self.manifest(id, part)?;
        let mut manifest = before.clone();
        for (number, item) in
            manifest.files.iter_mut().enumerate().filter(|(_, it)| it.link.is_none() && it.blake3.is_none())
        {
            item.blake3 = Some(hash(&self.path(&before, number), &mut on_progress)?.to_string());
        }
        self.check(&manifest)?;
        if manifest.files != before.files {
            // On a full disk it can still be sent.
            let _ = own_folder::write_json(&self.place(id, part).join(MANIFEST), &manifest);
        }
        Ok(manifest)
    }

    /// By a rename first, so that no part is ever there by half.
    fn remove_folder(&self, folder: &Path) {
        let name = folder.strip_prefix(&self.folder).unwrap_or(folder).to_string_lossy().replace('/', "-");
        let doomed = self.folder.join(format!("{INCOMING}{name}"));
        let _ = fs::remove_dir_all(if fs::rename(folder, &doomed).is_ok() { &doomed } else { folder });
    }

    pub(super) fn retain(&self, stays: impl Fn(SaveId) -> bool) {
        let unwanted = self.ids().into_iter().filter(|id| !stays(*id));
        unwanted.for_each(|id| self.remove_folder(&self.folder.join(id.to_string())));
    }

    /// What a killed agent was putting together.
    pub(super) fn remove_drafts(&self) {
        let drafts = own_folder::names(&self.folder).into_iter().filter(|name| name.starts_with(INCOMING));
        drafts.for_each(|name| _ = fs::remove_dir_all(self.folder.join(name)));
    }
}

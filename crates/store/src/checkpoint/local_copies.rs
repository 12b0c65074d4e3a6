//! The parts that this disk holds, apart from the script's own files: `held/ID/PART/`.
//!
//! A part is whole when its manifest is there, which comes last and goes first: a mounted bucket renames no folder.
//! Its files are numbered, so no peer's name is used here. Where a file that has not changed cannot be hard-linked,
//! `NUMBER.same` names the earlier part's, which then outlives that part.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use paceline_core::checkpoint::watch::SECOND;
use paceline_model::checkpoint::{Holding, SaveId};
use tempfile::TempDir;

use super::manifest::{self, Item, Manifest};
use super::own_folder::{self, OwnFolder, about};
use super::{Trouble, lock};

const MANIFEST: &str = "manifest.json";
const INCOMING: &str = "incoming-";
const SAME: &str = ".same";
/// Only where dates are coarse. Its own date is from before the part's files were read.
const BEGUN: &str = "begun";
pub(super) const BUFFER_BYTES: usize = 1 << 18;

#[derive(Clone)]
pub(super) struct LocalCopies {
    folder: PathBuf,
    /// A neighbour and the bucket may want one part at once.
    hashing: Arc<Mutex<()>>,
    /// A part that is coming, or a file that is being borrowed, must not be swept away.
    arranging: Arc<Mutex<()>>,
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

/// The names that are such a number, the least first.
fn numbered<T: FromStr + Ord>(folder: &Path) -> Vec<T> {
    let mut all = Vec::from_iter(own_folder::names(folder).into_iter().filter_map(|name| name.parse().ok()));
    all.sort_unstable();
    all
}

fn is_coarse(item: &Item) -> bool {
    item.modified_nanos.is_multiple_of(SECOND)
}

impl LocalCopies {
    pub(super) fn new(own_folder: &OwnFolder) -> Self {
        Self { folder: own_folder.path("held"), hashing: Arc::default(), arranging: Arc::default() }
    }

    pub(super) fn place(&self, id: SaveId, part: u32) -> PathBuf {
        self.folder.join(id.to_string()).join(part.to_string())
    }

    pub(super) fn path(&self, manifest: &Manifest, number: usize) -> PathBuf {
        let place = self.place(manifest.id, manifest.part);
        self.lent_to(&place.join(format!("{number}{SAME}"))).unwrap_or_else(|| place.join(number.to_string()))
    }

    fn lent_to(&self, pointer: &Path) -> Option<PathBuf> {
        let name = fs::read_to_string(pointer).ok().filter(|it| own_folder::is_inside(it))?;
        Some(self.folder.join(name))
    }

    /// Those that have a whole part, the oldest first.
    pub(super) fn ids(&self) -> Vec<SaveId> {
        let mut ids = numbered(&self.folder);
        ids.retain(|id| !self.parts(*id).is_empty());
        ids
    }

    fn parts(&self, id: SaveId) -> Vec<u32> {
        let mut parts = numbered(&self.folder.join(id.to_string()));
        parts.retain(|part| self.has(id, *part));
        parts
    }

    pub(super) fn has(&self, id: SaveId, part: u32) -> bool {
        self.place(id, part).join(MANIFEST).exists()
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
        let _guard = lock(&self.arranging);
        fs::create_dir_all(&self.folder).map_err(about(&self.folder))?;
        let folder = tempfile::Builder::new()
            .prefix(INCOMING)
            .tempdir_in(&self.folder)
            .map_err(about(&self.folder))?;
        if likeness == Likeness::Date && manifest.contents().any(|(_, item)| is_coarse(item)) {
            File::create(folder.path().join(BEGUN)).map_err(about(folder.path()))?;
        }
        let mut known = BTreeMap::new();
        for earlier in
            self.ids().into_iter().rev().filter_map(|id| self.manifest(id, manifest.part).ok()).take(3)
        {
            let begun = fs::metadata(self.place(earlier.id, earlier.part).join(BEGUN));
            let begun = begun.map_or(0, |it| manifest::modified_nanos(&it));
            for (number, item) in earlier.contents() {
                // It may have been written again within the same second.
                let is_date_sure = !is_coarse(item) || begun > item.modified_nanos.saturating_add(SECOND);
                known
                    .entry(item.name.clone())
                    .or_insert_with(|| (item.clone(), self.path(&earlier, number), is_date_sure));
            }
        }
        let mut missing = Vec::new();
        for (number, item) in manifest.files.iter_mut().enumerate().filter(|(_, item)| item.link.is_none()) {
            let same = known.get(&item.name).filter(|(its, path, is_date_sure)| {
                let is_alike = match &item.blake3 {
                    Some(hash) => its.blake3.as_ref() == Some(hash),
                    None => likeness == Likeness::Date && *is_date_sure,
                };
                is_alike && its.is_same_as(item) && fs::metadata(path).is_ok_and(|file| its.is(&file))
            });
            match same.filter(|(_, path, _)| self.borrow(path, folder.path(), number).is_ok()) {
                Some((its, ..)) => *item = its.clone(),
                None => missing.push((number, item.clone())),
            }
        }
        Ok(Draft { folder, manifest, missing })
    }

    fn borrow(&self, file: &Path, draft: &Path, number: usize) -> io::Result<()> {
        fs::hard_link(file, draft.join(number.to_string())).or_else(|_| {
            let (name, pointer) =
                (file.strip_prefix(&self.folder).unwrap_or(file), draft.join(format!("{number}{SAME}")));
            own_folder::write(&pointer, name.as_os_str().as_encoded_bytes())
                .inspect_err(|_| _ = fs::remove_file(&pointer))
        })
    }

    pub(super) fn put(&self, mut draft: Draft) -> io::Result<()> {
        let _guard = lock(&self.arranging);
        if self.has(draft.manifest.id, draft.manifest.part) {
            return Ok(());
        }
        let place = self.place(draft.manifest.id, draft.manifest.part);
        fs::create_dir_all(&place).map_err(about(&place))?;
        // An agent may have been killed here.
        for name in own_folder::names(&place).into_iter().filter(|it| it.ends_with(SAME)) {
            fs::remove_file(place.join(name)).map_err(about(&place))?;
        }
        for entry in fs::read_dir(draft.folder.path())?.collect::<io::Result<Vec<_>>>()? {
            fs::rename(entry.path(), place.join(entry.file_name())).map_err(about(&place))?;
        }
        for (number, _) in &draft.missing {
            // This file system may keep coarser dates.
            let date = manifest::modified_nanos(&fs::metadata(place.join(number.to_string()))?);
            draft.manifest.files.get_mut(*number).into_iter().for_each(|item| item.modified_nanos = date);
        }
        own_folder::write_json(&place.join(MANIFEST), &draft.manifest)
    }

    /// Drops a part if something has written into one of its files through the script's name for it.
    pub(super) fn check(&self, manifest: &Manifest) -> Result<(), Trouble> {
        let has_changed = |(number, item): &(usize, &Item)| {
            !fs::metadata(self.path(manifest, *number)).is_ok_and(|file| item.is(&file))
        };
        let Some((_, item)) = manifest.contents().find(has_changed) else { return Ok(()) };
        self.remove([(manifest.id, manifest.part)]);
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
        let _guard = lock(&self.arranging);
        if manifest.files != before.files && self.has(id, part) {
            // On a full disk it can still be sent.
            let _ = own_folder::write_json(&self.place(id, part).join(MANIFEST), &manifest);
        }
        Ok(manifest)
    }

    pub(super) fn retain(&self, stays: impl Fn(SaveId) -> bool) {
        let unwanted = Vec::from_iter(self.ids().into_iter().filter(|id| !stays(*id)));
        if !unwanted.is_empty() {
            self.remove(
                unwanted.into_iter().flat_map(|id| self.parts(id).into_iter().map(move |it| (id, it))),
            );
        }
    }

    /// What a killed agent was putting together, or removing.
    pub(super) fn remove_drafts(&self) {
        let drafts = own_folder::names(&self.folder).into_iter().filter(|name| name.starts_with(INCOMING));
        drafts.for_each(|name| _ = fs::remove_dir_all(self.folder.join(name)));
        self.remove([]);
    }

    /// And every file that belongs to no whole part and no draft.
    fn remove(&self, parts: impl IntoIterator<Item = (SaveId, u32)>) {
        let _guard = lock(&self.arranging);
        parts.into_iter().for_each(|(id, part)| _ = fs::remove_file(self.place(id, part).join(MANIFEST)));
        let inside =
            |folder: &Path| Vec::from_iter(own_folder::names(folder).iter().map(|it| folder.join(it)));
        let saves = numbered::<SaveId>(&self.folder).into_iter().map(|id| self.folder.join(id.to_string()));
        let (whole, remains): (Vec<_>, Vec<_>) = saves
            .filter(|it| !it.is_symlink())
            .flat_map(|it| inside(&it))
            .partition(|it| !matches!(it.join(MANIFEST).try_exists(), Ok(false)));
        let drafts = own_folder::names(&self.folder).into_iter().filter(|name| name.starts_with(INCOMING));
        let in_use =
            whole.into_iter().chain(drafts.map(|it| self.folder.join(it))).flat_map(|it| inside(&it));
        let pointers = in_use.filter(|it| it.as_os_str().as_encoded_bytes().ends_with(SAME.as_bytes()));
        let lent = BTreeSet::from_iter(pointers.filter_map(|it| self.lent_to(&it)));
        for part in remains.iter().filter(|it| !it.is_symlink()) {
            inside(part).iter().filter(|it| !lent.contains(*it)).for_each(|it| _ = fs::remove_file(it));
            let _ = part.ancestors().take(2).try_for_each(fs::remove_dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn id(count: u64) -> SaveId {
        SaveId { count, ..SaveId::default() }
    }

    /// Says whether the part's one file had to be copied.
    fn put(copies: &LocalCopies, count: u64, modified_nanos: u64) -> bool {
        let files = vec![Item { name: "base".into(), size: 1, modified_nanos, ..Item::default() }];
        let manifest =
            Manifest { version: 1, id: id(count), step: count, total: 1, files, ..Manifest::default() };
        let draft = copies.draft(manifest, Likeness::Date).unwrap();
        for (number, item) in &draft.missing {
            fs::write(draft.path(*number), "x").unwrap();
            item.stamp(&File::open(draft.path(*number)).unwrap());
        }
        let is_copied = !draft.missing.is_empty();
        copies.put(draft).unwrap();
        is_copied
    }

    fn empty() -> (TempDir, LocalCopies) {
        let folder = tempfile::tempdir().unwrap();
        let copies = LocalCopies::new(&OwnFolder { root: folder.path().into() });
        (folder, copies)
    }

    #[test]
    fn a_part_without_its_manifest_is_not_held_and_can_be_put_again() {
        let (_folder, copies) = empty();
        put(&copies, 1, 5);
        fs::remove_file(copies.place(id(1), 0).join(MANIFEST)).unwrap();
        assert!(copies.ids().is_empty() && !copies.has(id(1), 0));
        assert!(put(&copies, 1, 5) && copies.has(id(1), 0));
    }

    #[test]
    fn a_file_outlives_its_part_while_a_later_one_names_it() {
        let (_folder, copies) = empty();
        assert!(put(&copies, 1, 5) && !put(&copies, 2, 5));
        // As on a disk without hard links.
        fs::remove_file(copies.place(id(2), 0).join("0")).unwrap();
        fs::write(copies.place(id(2), 0).join("0.same"), format!("{}/0/0", id(1))).unwrap();
        copies.retain(|it| it == id(2));
        copies.remove_drafts();
        assert_eq!(copies.ids(), [id(2)]);
        copies.check(&copies.manifest(id(2), 0).unwrap()).unwrap();
        copies.retain(|_| false);
        assert!(own_folder::names(&copies.folder).is_empty());
    }

    #[test]
    fn a_date_in_whole_seconds_counts_only_if_it_was_past_when_the_file_was_read() {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        for (seconds, is_copied_again) in [(now + 60, true), (now - 60, false)] {
            let (_folder, copies) = empty();
            put(&copies, 1, seconds * SECOND);
            assert_eq!(put(&copies, 2, seconds * SECOND), is_copied_again);
        }
    }
}

//! `versions/`: the files of the watch's last checkpoint, to go back to if the script overwrites or removes them.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{fs, os};

use paceline_core::checkpoint::watch::File;

use super::Progress;
use super::files::open_unseen;
use super::look::version_of;
use super::manifest::Item;
use super::own_folder::{self, OwnFolder, about};

const PIECE_BYTES: u64 = 64 << 20;
const LINK: &str = "link";

/// How to keep a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    /// Nothing will write into it. Without hard links it is not kept, as a script seldom removes its only checkpoint.
    Link,
    /// A reflink where the file system has those, if so many times its size are free.
    Copy(u64),
}

#[derive(Clone)]
pub(super) struct Versions {
    root: PathBuf,
    folder: PathBuf,
}

fn has_changed() -> io::Error {
    io::ErrorKind::Interrupted.into()
}

impl Versions {
    pub(super) fn new(own_folder: &OwnFolder) -> Self {
        Self { root: own_folder.root.clone(), folder: own_folder.path("versions") }
    }

    fn place(&self, name: &str, File { size, date }: File) -> PathBuf {
        self.folder.join(blake3::hash(format!("{size} {date} {name}").as_bytes()).to_hex().split_at(32).0)
    }

    /// A link counts only while nothing has written into it.
    pub(super) fn get(&self, name: &str, file: File) -> Option<PathBuf> {
        let (copy, version) =
            (self.place(name, file), |it: &Path| it.symlink_metadata().map(|it| version_of(&it)));
        let link = Some(copy.with_extension(LINK)).filter(|it| version(it).is_ok_and(|it| it == file));
        link.or(Some(copy).filter(|it| version(it).is_ok_and(|it| it.size == file.size)))
    }

    /// With their folder, which is the empty name.
    pub(super) fn names(&self) -> BTreeSet<String> {
        own_folder::names(&self.folder).into_iter().chain(self.folder.exists().then(String::new)).collect()
    }

    /// The error is `Interrupted` if the script has changed the file, or is removing our folder.
    pub(super) fn keep(
        &self,
        name: &str,
        file: File,
        way: Way,
        progress: &Progress,
        is_being_removed: impl Fn() -> bool,
    ) -> io::Result<()> {
        let (source, place) = (self.root.join(name), self.place(name, file));
        let look =
            || source.symlink_metadata().ok().filter(|it| version_of(it) == file).ok_or_else(has_changed);
        let metadata = look()?;
        own_folder::make_parent(&place)?;
        let room = match way {
            _ if metadata.is_symlink() => {
                return fs::read_link(&source).and_then(|it| os::unix::fs::symlink(it, place));
            }
            Way::Link => return Ok(_ = fs::hard_link(&source, place.with_extension(LINK))),
            Way::Copy(times) => own_folder::check_room(&self.folder, file.size.saturating_mul(times)),
        };
        room.map_err(|room| io::Error::new(io::ErrorKind::StorageFull, format!("its disk {room}")))?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder).map_err(about(&self.folder))?;
        let original = open_unseen(&source).map_err(|_| has_changed())?;
        while io::copy(&mut (&original).take(PIECE_BYTES), draft.as_file_mut()).map_err(about(&source))? > 0 {
            look().ok().filter(|_| !progress.is_cancelled()).ok_or_else(has_changed)?;
        }
        Item::of(name.into(), &look()?).stamp(draft.as_file());
        if is_being_removed() || !draft.path().exists() {
            draft.disable_cleanup(true);
            return Err(has_changed());
        }
        Ok(draft.into_temp_path().persist(place)?)
    }

    /// A copy of that file for the script's folder, since the script may write into what it gets.
    pub(super) fn stage(&self, source: &Path) -> io::Result<PathBuf> {
        let place = self.folder.join(format!("back-{:016x}", fastrand::u64(..)));
        own_folder::make_parent(&place)?;
        match source.symlink_metadata()? {
            it if it.is_symlink() => os::unix::fs::symlink(fs::read_link(source)?, &place)?,
            it => {
                let item = Item {
                    is_stable: source.extension() == Some(LINK.as_ref()),
                    ..Item::of(String::new(), &it)
                };
                super::snapshot::link_or_copy(&item, source, &place)?
            }
        }
        Ok(place.strip_prefix(&self.root).unwrap_or(&place).into())
    }

    pub(super) fn retain<'a>(&self, wanted: impl IntoIterator<Item = (&'a str, File)>) {
        let wanted = BTreeSet::from_iter(wanted.into_iter().map(|(name, file)| self.place(name, file)));
        let paths = own_folder::names(&self.folder).into_iter().map(|it| self.folder.join(it));
        paths.filter(|it| !wanted.contains(&it.with_extension(""))).for_each(|it| _ = fs::remove_file(it));
    }

    /// Not during an attempt, as the script may be about to remove that folder itself.
    pub(super) fn clear(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

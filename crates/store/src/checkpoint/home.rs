//! Our folder inside one that the script saves in, and the one way in which a user's file is moved.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{self, statfs};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) const NAME: &str = ".paceline";
/// Of every JSON file in it. Raised only for a change that an earlier release would misread.
pub(super) const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Home {
    /// The script's folder.
    pub root: PathBuf,
}

/// Puts the path into an error, which has none.
pub(super) fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// The names in a folder. There are none in one that is not there.
pub(super) fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// Paths that differ only in their numbers, as one checkpoint's from the next's, have the same series.
pub(super) fn series(path: &str) -> String {
    let mut marks = Vec::from_iter(path.chars().map(|c| if c.is_ascii_digit() { '#' } else { c }));
    marks.dedup_by(|a, b| (*a, *b) == ('#', '#'));
    marks.into_iter().collect()
}

/// Whether a name from a file or a peer stays inside the script's folder, and out of ours.
pub(super) fn is_inside(name: &str) -> bool {
    let is_plain = |part: &str| !matches!(part, "" | "." | ".." | NAME) && !part.contains(char::is_control);
    name.split('/').all(is_plain)
}

pub(super) fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(about(parent)))
}

/// `None` also for a file of a later version.
pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let value: serde_json::Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    serde_json::from_value(Some(value).filter(|it| it.get("version").is_some_and(|its| *its == VERSION))?)
        .ok()
}

pub(super) fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, serde_json::to_vec(value)?).and_then(|()| fs::rename(&draft, path)).map_err(about(path))
}

impl Home {
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.root.join(NAME).join(name)
    }

    /// Makes agents that share the folder take turns, where its file system has locks.
    pub(super) fn take_turn(&self) -> Option<File> {
        File::create(self.path("lock")).ok().inspect(|file| _ = file.lock())
    }

    /// Moves a file or a folder to where the script will not look, and never over another.
    pub(super) fn set_aside(&self, path: &Path, heading: &str, why: &str) -> io::Result<()> {
        let name = path.strip_prefix(&self.root).ok().filter(|name| !name.starts_with(NAME));
        let name = name.or(path.file_name().map(Path::new)).unwrap_or(path);
        let place = |number: u32| match number {
            1 => self.path("set-aside").join(heading).join(name),
            _ => self.path("set-aside").join(format!("{heading}.{number}")).join(name),
        };
        let place = (1..).map(place).find(|place| place.symlink_metadata().is_err()).unwrap_or_default();
        make_parent(&place)?;
        fs::rename(path, &place).map_err(about(path))?;
        tracing::warn!("set aside {}, {why}; it is now {}", path.display(), place.display());
        Ok(())
    }

    /// A number that is the same wherever this very folder is mounted, and differs for a copy of it.
    pub(super) fn disk(&self, unique: u64) -> io::Result<u64> {
        let path = self.path("disk");
        make_parent(&path)?;
        if let Ok(mut file) = File::create_new(&path) {
            write!(file, "{VERSION} {unique:016x}")
                .map_err(about(&path))
                .inspect_err(|_| _ = fs::remove_file(&path))?;
        }
        // Another agent may be between those two calls.
        let mut tries = (0..50).map(|wait| {
            std::thread::sleep(std::time::Duration::from_millis(wait));
            fs::read(&path).map_err(about(&path))
        });
        let mut identity =
            tries.find(|read| !read.as_ref().is_ok_and(Vec::is_empty)).unwrap_or(Ok(Vec::new()))?;
        let local = [
            statfs::EXT4_SUPER_MAGIC,
            statfs::XFS_SUPER_MAGIC,
            statfs::BTRFS_SUPER_MAGIC,
            statfs::TMPFS_MAGIC,
            statfs::OVERLAYFS_SUPER_MAGIC,
        ];
        if statfs(&path).is_ok_and(|disk| local.contains(&disk.filesystem_type())) {
            let file = fs::metadata(&path)?;
            identity.extend(fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
            identity.extend([file.dev(), file.ino()].map(u64::to_le_bytes).concat());
        }
        Ok(crc_fast::crc64_nvme(&identity))
    }

    /// Leaves nothing of ours behind, unless something has been set aside or is held.
    pub(super) fn remove_if_unused(&self) {
        let _ = ["saves", "held"].map(|name| fs::remove_dir(self.path(name)));
        if names(&self.path("")).iter().all(|name| matches!(&**name, "lock" | "disk")) {
            let _ = fs::remove_dir_all(self.path(""));
        }
    }
}

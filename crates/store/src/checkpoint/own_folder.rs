//! Our folder inside `--checkpoint-dir`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use paceline_core::checkpoint::OURS;
use paceline_model::text;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Of every JSON file in it. Raised only for a change that an earlier release would misread.
pub(super) const VERSION: u32 = 1;

/// Begins the name of a machine's claim to a turn.
pub(super) const CLAIM: &str = "turn-";

#[derive(Clone, Debug)]
pub(super) struct OwnFolder {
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

/// Whether a name from a file or a peer stays inside the script's folder, and out of ours.
pub(super) fn is_inside(name: &str) -> bool {
    let is_plain = |part: &str| {
        !matches!(part, "" | "." | "..") && !part.starts_with(OURS) && !part.contains(char::is_control)
    };
    name.split('/').all(is_plain)
}

pub(super) fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(about(parent)))
}

/// The error says how much is free.
pub(super) fn check_room(folder: &Path, needed: u64) -> Result<(), String> {
    let disk = nix::sys::statvfs::statvfs(folder).ok().filter(|disk| disk.blocks() > 0);
    let free = disk.map_or(u64::MAX, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
    let (has, needs) = (text::bytes(free), text::bytes(needed));
    (free >= needed).then_some(()).ok_or(format!("is too full: it has {has} free, and needs {needs}"))
}

/// `None` also for a file of a later version.
pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let value: serde_json::Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    serde_json::from_value(Some(value).filter(|it| it.get("version").is_some_and(|its| *its == VERSION))?)
        .ok()
}

/// A mounted bucket uploads a file as it is closed, and `fs::write` does not see that fail.
pub(super) fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    Ok(nix::unistd::close(file)?)
}

/// Whole or not at all, also if two machines write it at once. Where nothing can be renamed, it is written in place.
pub(super) fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let (draft, bytes) =
        (path.with_extension(format!("{:08x}.new", fastrand::u32(..))), serde_json::to_vec(value)?);
    write(&draft, &bytes)
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| _ = fs::remove_file(&draft))
        .or_else(
            |error| if error.kind() == ErrorKind::Unsupported { write(path, &bytes) } else { Err(error) },
        )
        .map_err(about(path))
}

impl OwnFolder {
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.root.join(OURS).join(name)
    }

    pub(super) fn forget_saves(&self) {
        let _ = ["journal", "kept", "saves"].map(|name| fs::remove_dir_all(self.path(name)));
    }

    /// Leaves nothing of ours behind, unless something has been set aside or is held.
    pub(super) fn remove_if_unused(&self) {
        self.forget_saves();
        let _ = fs::remove_dir(self.path("held"));
        if names(&self.path(""))
            .iter()
            .all(|name| matches!(&**name, "lock" | "disk") || name.starts_with(CLAIM))
        {
            let _ = fs::remove_dir_all(self.path(""));
        }
    }
}

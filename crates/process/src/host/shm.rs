//! Removes the shared memory that a dead attempt made, and nothing else.
//!
//! /dev/shm may be shared with a sidecar or a whole node, and a file does not say who made it. So a file goes
//! only if it is new since the attempt began, has a name that the frameworks give their own, was seen in the
//! hands of the attempt's processes, and is now in nobody's.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use paceline_model::libraries::SHM_NAMES;
use parking_lot::Mutex;
use regex_lite::Regex;

use super::space::{self, Space};
use crate::sys;

pub(crate) const FOLDER: &str = "/dev/shm";
/// A process that is stuck on a mount can hold its memory maps locked.
pub(crate) const MAPS_WITHIN: Duration = Duration::from_secs(2);

pub fn space() -> Option<Space> {
    space::of(FOLDER.as_ref())
}

#[derive(Default)]
pub(crate) struct Leftovers {
    before: HashSet<String>,
    patterns: Vec<String>,
    /// Made of those when it is first needed, which most attempts never do.
    known_names: OnceLock<Option<Regex>>,
    /// By inode, since a semaphore's maker has it mapped under a temporary name.
    seen: Mutex<HashSet<u64>>,
}

impl Leftovers {
    /// Call it before the attempt starts, with any patterns of its framework's own.
    pub(crate) fn begin(own_names: &[String]) -> Self {
        let patterns = [own_names, &[SHM_NAMES.into()]].concat();
        Self { before: names().collect(), patterns, ..Self::default() }
    }

    /// The new files that have a framework's name, with their inodes.
    fn candidates(&self) -> impl Iterator<Item = (PathBuf, u64)> {
        let is_known = |name: &String| {
            let known = self.known_names.get_or_init(|| Regex::new(&self.patterns.join("|")).ok());
            known.as_ref().is_some_and(|known| known.is_match(name))
        };
        names().filter(|name| !self.before.contains(name)).filter(is_known).filter_map(|name| {
            let path = Path::new(FOLDER).join(name);
            let file = path.symlink_metadata().ok()?;
            (file.is_file() && file.uid() == nix::unistd::geteuid().as_raw()).then(|| (path, file.ino()))
        })
    }

    /// Whether [`Self::observe`] could learn anything.
    pub(crate) fn has_unknown_files(&self) -> bool {
        self.candidates().any(|(_, inode)| !self.seen.lock().contains(&inode))
    }

    /// Notes which files these processes of the attempt hold.
    pub(crate) fn observe(&self, pids: Vec<u32>) {
        let held = HashSet::<u64>::from_iter(pids.into_iter().flat_map(held_by));
        let candidates = Vec::from_iter(self.candidates().map(|(_, inode)| inode));
        let mut seen = self.seen.lock();
        *seen = candidates.into_iter().filter(|inode| held.contains(inode) || seen.contains(inode)).collect();
    }

    /// The attempt's own.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        self.candidates()
            .filter(|(_, inode)| self.seen.lock().contains(inode))
            .map(|(path, _)| path)
            .collect()
    }
}

/// Says whether it did. Freeing gigabytes takes seconds.
pub(crate) fn remove_unless_in_use(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| sys::is_only_holder(&file)) && fs::remove_file(path).is_ok()
}

/// Removes the second names that the hook's kept_memory.py has given a partition's files, and the first.
pub(crate) fn remove_kept() {
    let inode = |name: &str| Path::new(FOLDER).join(name).symlink_metadata().ok().map(|file| file.ino());
    let all = Vec::from_iter(names().filter_map(|name| Some((inode(&name)?, name))));
    let kept = all.iter().filter(|(_, name)| name.starts_with("paceline-kept-"));
    let kept = HashSet::<_>::from_iter(kept.map(|(inode, _)| inode));
    for (_, name) in all.iter().filter(|(inode, _)| kept.contains(inode)) {
        let _ = fs::remove_file(Path::new(FOLDER).join(name));
    }
}

fn names() -> impl Iterator<Item = String> {
    fs::read_dir(FOLDER)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}

/// The inodes of the files in /dev/shm that a process has mapped or open.
fn held_by(pid: u32) -> Vec<u64> {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mapped = maps
        .lines()
        .filter_map(|line| line.split_once(" /dev/shm/")?.0.split_whitespace().nth(4)?.parse().ok());
    let open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().filter_map(|link| {
        fs::read_link(link.path()).ok().filter(|path| path.starts_with(FOLDER))?;
        Some(fs::metadata(link.path()).ok()?.ino())
    });
    mapped.chain(open).collect()
}

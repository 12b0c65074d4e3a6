//! Removes the shared memory that a dead attempt made, and nothing else.
//!
//! /dev/shm may be shared with a sidecar or a whole node, and a file does not say who made it. So
//! a file goes only if it is new since the attempt began, belongs to our user, is in use by no
//! process, and either has a name that the frameworks use or was seen mapped by the attempt.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use paceline_model::libraries::SHM_NAMES;
use regex_lite::Regex;

use super::processes;
use crate::disk::Disk;

const FOLDER: &str = "/dev/shm";
/// A process that is stuck on a mount can hold its memory maps locked.
pub(crate) const MAPS_WITHIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub size: u64,
    pub free: u64,
}

pub fn space() -> Option<Space> {
    let stats = nix::sys::statvfs::statvfs(FOLDER).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size());
    Some(Space { size: bytes(stats.blocks()), free: bytes(stats.blocks_available()) })
        .filter(|space| space.size > 0)
}

pub(crate) struct Leftovers {
    before: HashSet<String>,
    patterns: Vec<String>,
    /// Made of those when it is first needed, which most attempts never do.
    known_names: OnceLock<Option<Regex>>,
    seen_mapped: Mutex<HashSet<String>>,
}

impl Leftovers {
    /// Call it before the attempt starts, with any patterns of its framework's own.
    pub(crate) fn begin(own_names: &[String]) -> Self {
        Self {
            before: names().collect(),
            patterns: [own_names, &[SHM_NAMES.into()]].concat(),
            known_names: OnceLock::new(),
            seen_mapped: Mutex::default(),
        }
    }

    fn new_files(&self) -> impl Iterator<Item = String> {
        let user = nix::unistd::geteuid().as_raw();
        let is_ours = move |name: &String| {
            fs::symlink_metadata(Path::new(FOLDER).join(name))
                .is_ok_and(|file| file.is_file() && file.uid() == user)
        };
        names().filter(|name| !self.before.contains(name)).filter(is_ours)
    }

    fn has_a_known_name(&self, name: &str) -> bool {
        let known = self.known_names.get_or_init(|| Regex::new(&self.patterns.join("|")).ok());
        known.as_ref().is_some_and(|known| known.is_match(name))
    }

    fn seen_mapped(&self) -> MutexGuard<'_, HashSet<String>> {
        self.seen_mapped.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether [`Self::observe`] could learn anything.
    pub(crate) fn has_unknown_files(&self) -> bool {
        self.new_files().any(|name| !self.has_a_known_name(&name) && !self.seen_mapped().contains(&name))
    }

    /// Notes which files these processes of the attempt use as shared memory.
    pub(crate) fn observe(&self, pids: Vec<u32>) {
        let held: Vec<_> = pids.into_iter().flat_map(held_by).filter(|held| held.is_shared_memory).collect();
        self.seen_mapped().extend(held.into_iter().map(|held| held.name));
    }

    /// Call it when every process of the attempt is gone. What trainers that `succeeded` leave
    /// under a name of their own may be their result.
    pub(crate) async fn remove(&self, succeeded: bool, disk: &Disk) -> Vec<String> {
        let is_dead =
            |name: &String| self.has_a_known_name(name) || (!succeeded && self.seen_mapped().contains(name));
        let dead: BTreeSet<String> = self.new_files().filter(is_dead).collect();
        if dead.is_empty() {
            return Vec::new();
        }
        // By inode, since a semaphore's maker has it mapped under a temporary name.
        let in_use = || HashSet::<u64>::from_iter(processes::pids().flat_map(held_by).map(|held| held.inode));
        let Some(in_use) = disk.run(MAPS_WITHIN, in_use).await else { return Vec::new() };
        let remove = move |name: &String| {
            let path = Path::new(FOLDER).join(name);
            path.symlink_metadata().is_ok_and(|file| !in_use.contains(&file.ino()))
                && fs::remove_file(path).is_ok()
        };
        // Freeing gigabytes takes seconds.
        tokio::task::spawn_blocking(move || dead.into_iter().filter(remove).collect())
            .await
            .unwrap_or_default()
    }
}

fn names() -> impl Iterator<Item = String> {
    fs::read_dir(FOLDER)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}

struct Held {
    name: String,
    inode: u64,
    is_shared_memory: bool,
}

/// The files of our /dev/shm that a process has mapped or open. Another pod's have the same paths.
fn held_by(pid: u32) -> Vec<Held> {
    let device = |path: &str| fs::metadata(path).map(|folder| folder.dev()).ok();
    if device(&format!("/proc/{pid}/root{FOLDER}")) != device(FOLDER) {
        return Vec::new();
    }
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mapped = maps.lines().filter_map(|line| {
        let (head, name) = line.split_once(" /dev/shm/")?;
        let inode = head.split_whitespace().nth(4)?.parse().ok()?;
        Some(Held { name: name.into(), inode, is_shared_memory: head.contains(" rw-s ") })
    });
    let open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().filter_map(|link| {
        let name = fs::read_link(link.path()).ok()?.strip_prefix(FOLDER).ok()?.to_str()?.into();
        Some(Held { name, inode: fs::metadata(link.path()).ok()?.ino(), is_shared_memory: false })
    });
    mapped.chain(open).collect()
}

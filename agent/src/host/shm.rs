//! Removes the shared memory that a dead attempt made, and nothing else.
//!
//! /dev/shm may be shared with a sidecar or a whole node, and a file does not say who made it. So
//! a file goes only if it is new since the attempt began, belongs to our user, is in use by no
//! process, and either has a name that the frameworks use or was seen held by the attempt.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::processes;

const FOLDER: &str = "/dev/shm";
/// Python's multiprocessing, torch, NCCL and CUDA.
const PREFIXES: &[&str] = &["sem.mp-", "psm_", "pym-", "torch_", "nccl-", "cuda.shm."];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Space {
    pub size: u64,
    pub free: u64,
}

pub(crate) fn space() -> Option<Space> {
    let stats = nix::sys::statvfs::statvfs(FOLDER).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size());
    Some(Space { size: bytes(stats.blocks()), free: bytes(stats.blocks_available()) })
        .filter(|space| space.size > 0)
}

pub(crate) struct Leftovers {
    before: HashSet<String>,
    /// DGL names its segments after the graph.
    graph: Option<String>,
    seen_held: HashSet<String>,
}

impl Leftovers {
    /// Call it before the attempt starts.
    pub(crate) fn begin(graph: Option<String>) -> Self {
        Self { before: names().collect(), graph, seen_held: HashSet::new() }
    }

    fn new_files(&self) -> impl Iterator<Item = String> {
        let user = nix::unistd::geteuid().as_raw();
        let is_ours = move |name: &String| {
            fs::symlink_metadata(Path::new(FOLDER).join(name))
                .is_ok_and(|file| file.is_file() && file.uid() == user)
        };
        names().filter(|name| !self.before.contains(name)).filter(is_ours)
    }

    fn is_the_attempts(&self, name: &str) -> bool {
        let of_graph = |graph: &String| {
            let rest = name.strip_prefix(graph);
            name.contains("-kvdata-")
                || rest
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('_') || rest.starts_with(graph))
        };
        let known = PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        known || self.graph.as_ref().is_some_and(of_graph) || self.seen_held.contains(name)
    }

    /// Notes which new files the attempt's processes are writing. It reads nothing if all are known.
    pub(crate) fn observe(&mut self, pids: impl FnOnce() -> Vec<u32>) {
        if self.new_files().any(|name| !self.is_the_attempts(&name)) {
            self.seen_held.extend(
                pids().into_iter().flat_map(held_by).filter(|held| held.writable).map(|held| held.name),
            );
        }
    }

    /// Call it when every process of the attempt is gone. Says how many files went.
    pub(crate) fn remove(&self) -> usize {
        let mut dead: HashSet<String> = self.new_files().filter(|name| self.is_the_attempts(name)).collect();
        if !dead.is_empty() {
            for held in processes::pids().flat_map(held_by) {
                dead.remove(&held.name);
            }
        }
        dead.iter().filter(|name| fs::remove_file(Path::new(FOLDER).join(name)).is_ok()).count()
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
    writable: bool,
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
        Some(Held { name: name.into(), writable: head.contains(" rw-s ") })
    });
    let open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().filter_map(|link| {
        let name = fs::read_link(link.path()).ok()?.strip_prefix(FOLDER).ok()?.to_str()?.into();
        // The link's own mode is how the file was opened.
        Some(Held { name, writable: link.metadata().ok()?.mode() & 0o200 != 0 })
    });
    mapped.chain(open).collect()
}

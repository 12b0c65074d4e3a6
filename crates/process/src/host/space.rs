//! How full a file system is.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::statvfs::{FsFlags, statvfs};
use procfs::FromRead;
use procfs::process::MountInfos;

/// More than this is not full, however large the file system.
const LITTLE: u64 = 256 << 20;
const NAMED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub size: u64,
    pub free: u64,
}

/// `None` for one that nothing can be stored in.
pub(crate) fn of(path: &Path) -> Option<Space> {
    let stats = statvfs(path).ok().filter(|stats| !stats.flags().contains(FsFlags::ST_RDONLY))?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size());
    let has_inodes = stats.files() == 0 || stats.files_available() > 0;
    let free = if has_inodes { bytes(stats.blocks_available()) } else { 0 };
    Some(Space { size: bytes(stats.blocks()), free }).filter(|space| space.size > 0)
}

/// Where the full ones are mounted. It blocks on a hung mount.
pub(crate) fn full() -> Vec<String> {
    let mounts = MountInfos::from_file("/proc/self/mountinfo").map(|mounts| mounts.0).unwrap_or_default();
    let mut devices = HashSet::new();
    // Looking at one of these would mount it.
    let paths = mounts.into_iter().filter(|mount| mount.fs_type != "autofs").map(|mount| mount.mount_point);
    paths
        .filter(|path| of(path).is_some_and(|space| space.free <= LITTLE.min(space.size / 100)))
        // A pod has single files mounted too, such as /etc/hosts.
        .filter(|path| fs::metadata(path).is_ok_and(|folder| folder.is_dir() && devices.insert(folder.dev())))
        .map(|path| path.display().to_string())
        .take(NAMED)
        .collect()
}

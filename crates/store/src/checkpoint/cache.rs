//! Keeps the frequent saves of `--save-every` from filling the page cache.
//!
//! Each checkpoint is flushed in the background, and leaves the cache as the next one begins. That one then gets the
//! same memory. Fresh memory would push the dataset out, and some virtual machines take ten times as long to write to it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, XFS_SUPER_MAGIC, statfs};
use walkdir::WalkDir;

/// Flushes keep the disk busy for at most one part in this many. What is saved meanwhile is left to the kernel.
const DISK_SHARE: u32 = 10;
/// A smaller file is not worth a flush of its own.
const LEAST_BYTES: u64 = 1 << 20;

enum Event {
    Begins,
    Ended(Vec<PathBuf>),
}

/// For one succession of checkpoints. The default does nothing.
#[derive(Clone, Default)]
pub(super) struct Cache(Option<Sender<Event>>);

impl Cache {
    /// Its thread ends with the last clone.
    pub(super) fn start() -> std::io::Result<Self> {
        let (sender, events) = mpsc::channel();
        std::thread::Builder::new().name("flush".into()).spawn(move || follow(&events))?;
        Ok(Self(Some(sender)))
    }

    pub(super) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn write_begins(&self) {
        self.0.iter().for_each(|sender| _ = sender.send(Event::Begins));
    }

    /// `paths` gives files and folders.
    pub(super) fn write_has_ended(&self, paths: impl FnOnce() -> Vec<PathBuf>) {
        let _ = self.0.as_ref().map(|sender| sender.send(Event::Ended(paths())));
    }
}

fn follow(events: &Receiver<Event>) {
    let (mut flushed, mut rests_until) = (Vec::<PathBuf>::new(), Instant::now());
    for event in events {
        let began = Instant::now();
        match event {
            Event::Begins => {
                for file in flushed.drain(..).flat_map(File::open) {
                    let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
                }
            }
            Event::Ended(paths) if began >= rests_until => {
                flushed = large_files(&paths);
                flushed.retain(|path| File::open(path).and_then(|file| file.sync_data()).is_ok());
                rests_until = began + began.elapsed() * DISK_SHARE;
            }
            Event::Ended(_) => {}
        }
    }
}

/// A network's file system flushes by itself, and on NFS a file that we had open could make the script's `rmtree` fail.
fn is_on_a_local_disk(path: &Path) -> bool {
    let local = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC];
    statfs(path).is_ok_and(|it| local.contains(&it.filesystem_type()))
}

fn large_files(paths: &[PathBuf]) -> Vec<PathBuf> {
    let walk = |path| {
        WalkDir::new(path).into_iter().filter_entry(|it| it.file_name() != paceline_core::checkpoint::OURS)
    };
    let entries = paths.iter().filter(|path| is_on_a_local_disk(path)).flat_map(walk).flatten();
    let large =
        entries.filter(|it| it.metadata().is_ok_and(|file| file.is_file() && file.len() >= LEAST_BYTES));
    large.map(walkdir::DirEntry::into_path).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn is_read_from_the_disk(path: &Path) -> bool {
        let bytes_read = || {
            let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
            counts.lines().find_map(|line| line.strip_prefix("read_bytes: ")?.parse::<u64>().ok()).unwrap()
        };
        let before = bytes_read();
        fs::read(path).unwrap();
        bytes_read() - before >= LEAST_BYTES
    }

    fn after(events: impl IntoIterator<Item = Event>) {
        let (sender, receiver) = mpsc::channel();
        events.into_iter().for_each(|event| sender.send(event).unwrap());
        drop(sender);
        follow(&receiver);
    }

    #[test]
    fn a_checkpoint_stays_in_the_cache_until_the_next_begins() {
        // The usual place may be in memory.
        let folder = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        if !is_on_a_local_disk(folder.path()) {
            assert!(std::env::var_os("CI").is_none(), "in CI the build's folder must be on a local disk");
            return eprintln!("SKIPPED: the build's folder is not on a local disk");
        }
        let (file, content) =
            (folder.path().join("model.pt"), Vec::from_iter((0..4 << 20).map(|it: u32| it as u8)));
        let ended = || Event::Ended(vec![folder.path().into()]);
        fs::write(&file, &content).unwrap();
        after([Event::Begins, ended()]);
        assert!(!is_read_from_the_disk(&file));
        after([ended(), Event::Begins]);
        assert!(is_read_from_the_disk(&file));
        assert!(fs::read(&file).unwrap() == content);
    }
}

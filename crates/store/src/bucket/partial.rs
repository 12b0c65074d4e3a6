//! A file that is being fetched, beside the place that it will have when it is whole.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::stamp::Stamp;

pub(super) struct Partial {
    pub file: Arc<File>,
    /// Absent once it has been renamed.
    path: Option<PathBuf>,
}

impl Partial {
    /// Always the same, so that what a killed agent left is taken over, and agents on one disk take turns.
    pub(super) fn path_for(destination: &Path) -> PathBuf {
        let name = destination.file_name().unwrap_or_default().as_bytes();
        destination.with_file_name(format!(".paceline-{:016x}.partial", crc_fast::crc64_nvme(name)))
    }

    /// `None` while another agent has it.
    pub(super) fn claim(destination: &Path) -> io::Result<Option<Self>> {
        let path = Self::path_for(destination);
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).custom_flags(libc::O_NOFOLLOW).open(&path)?;
        // Any other error is that of a file system without locks.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Ok(None);
        }
        // The last holder may have renamed it between our opening and our lock.
        let is_ours = fs::metadata(&path).ok().map(|named| named.ino()) == Some(file.metadata()?.ino());
        Ok(is_ours.then(|| Self { file: file.into(), path: Some(path) }))
    }

    pub(super) fn empty(&self) -> io::Result<()> {
        // ext4 writes a file that was truncated to the disk as it is closed, even if it was empty.
        if self.file.metadata()?.len() > 0 { self.file.set_len(0) } else { Ok(()) }
    }

    pub(super) fn finish(mut self, destination: &Path, stamp: Stamp) -> io::Result<()> {
        // Objects have no modes, and staged code must run. Some file systems have no modes or times either.
        let mut start = [0; 4];
        if self.file.read_at(&mut start, 0).is_ok() && (start.starts_with(b"#!") || start == *b"\x7fELF") {
            let mode = self.file.metadata()?.mode();
            let _ = self.file.set_permissions(PermissionsExt::from_mode(mode | ((mode & 0o444) >> 2)));
        }
        let _ = stamp.put_on(&self.file);
        self.path.iter().try_for_each(|path| fs::rename(path, destination))?;
        self.path = None;
        Ok(())
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = self.path.as_ref().map(fs::remove_file);
    }
}

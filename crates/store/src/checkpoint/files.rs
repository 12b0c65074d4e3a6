//! The planner's view of the script's folders.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use paceline_core::checkpoint::Disk;

use super::{manifest, own_folder};

/// Our own read must not pass for the script's. Only a file's owner may ask for that.
pub(super) fn open_unseen(path: &Path) -> std::io::Result<File> {
    File::options().read(true).custom_flags(OFlag::O_NOATIME.bits()).open(path).or_else(|_| File::open(path))
}

/// The journal's paths are relative to `--checkpoint-dir`. Without that they are absolute.
#[derive(Clone, Default)]
pub(super) struct Files(pub PathBuf);

impl Disk for Files {
    fn date_and_size(&self, path: &Path) -> Option<(u64, u64)> {
        self.0.join(path).symlink_metadata().ok().map(|it| (manifest::modified_nanos(&it), it.len()))
    }

    fn names(&self, folder: &Path) -> Vec<String> {
        let folder = self.0.join(folder);
        if folder.is_symlink() { Vec::new() } else { own_folder::names(&folder) }
    }

    fn was_read(&self, path: &Path) -> bool {
        self.0
            .join(path)
            .symlink_metadata()
            .is_ok_and(|it| it.is_file() && it.accessed().ok() > it.modified().ok())
    }

    fn read(&self, path: &Path, offset: u64, length: u64) -> Vec<u8> {
        let (path, mut bytes) = (self.0.join(path), Vec::new());
        if let Ok(target) = fs::read_link(&path) {
            return target.into_os_string().into_vec();
        }
        // A pipe would block.
        if let Some(Ok(mut file)) = path.is_file().then(|| open_unseen(&path)) {
            let _ =
                file.seek(SeekFrom::Start(offset)).and_then(|_| file.take(length).read_to_end(&mut bytes));
        }
        bytes
    }
}

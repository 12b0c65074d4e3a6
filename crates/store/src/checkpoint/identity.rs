//! Which machines have the same `--checkpoint-dir`.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use nix::sys::statfs::{self, statfs};

use super::own_folder::{OwnFolder, VERSION, about, write};
use super::turns::in_turn;

impl OwnFolder {
    /// A number that is the same wherever this very folder is mounted, and differs for a copy of it.
    pub(super) fn disk(&self, unique: u64) -> io::Result<u64> {
        let path = self.path("disk");
        let read = || fs::read(&path).ok().filter(|it| !it.is_empty());
        let name = || write(&path, format!("{VERSION} {unique:016x}").as_bytes());
        in_turn(&self.path(""), || read().is_none(), name);
        // A folder that takes no name holds no copy either, so it may as well pass for shared if it is on a network.
        let (mut identity, path) = read().map_or((Vec::new(), &self.root), |name| (name, &path));
        let local = [
            statfs::EXT4_SUPER_MAGIC,
            statfs::XFS_SUPER_MAGIC,
            statfs::BTRFS_SUPER_MAGIC,
            statfs::TMPFS_MAGIC,
            statfs::OVERLAYFS_SUPER_MAGIC,
        ];
        if statfs(path).is_ok_and(|disk| local.contains(&disk.filesystem_type())) {
            let file = fs::metadata(path).map_err(about(path))?;
            identity.extend(fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
            identity.extend([file.dev(), file.ino()].map(u64::to_le_bytes).concat());
        }
        Ok(crc_fast::crc64_nvme(&identity))
    }
}

//! Whether the disks have room for what is about to be fetched.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use paceline_model::text;

use super::download::{Download, cannot_write};
use super::error::Trouble;
use super::partial::Partial;

/// Makes the folders, and adds up what goes onto each file system.
pub(super) fn make_room(downloads: &[Download]) -> Result<(), Trouble> {
    let mut disks = BTreeMap::<u64, (&Path, u64)>::new();
    for Download { destination, object, .. } in downloads {
        let folder = destination.parent().unwrap_or(destination);
        let made = fs::create_dir_all(folder).and_then(|()| fs::metadata(folder));
        let disk = made.map_err(cannot_write(folder))?.dev();
        let taken = fs::metadata(Partial::path_for(destination)).map_or(0, |partial| partial.blocks() * 512);
        let (_, needed) = disks.entry(disk).or_insert((folder, 0));
        *needed = needed.saturating_add(object.size.saturating_sub(taken));
    }
    for (folder, needed) in disks.into_values() {
        // Some file systems give no size at all.
        let disk = nix::sys::statvfs::statvfs(folder).ok().filter(|disk| disk.blocks() > 0);
        let free = disk.map_or(u64::MAX, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
        if free < needed {
            let (folder, needed, free) = (folder.display(), text::bytes(needed), text::bytes(free));
            return Err(Trouble::Lasting(format!(
                "the disk of {folder} has {free} free, and {needed} is to go there; give it a larger volume"
            )));
        }
    }
    Ok(())
}

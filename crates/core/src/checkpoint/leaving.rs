//! A folder is set aside file by file, so an agent that is killed leaves a part of it. A note in it says so.

use std::path::Path;

use super::evidence::{Disk, OURS};

/// The note's name. It is written first, and removed last.
pub const LEAVING: &str = ".paceline-leaving";

/// The note counts only while nothing has been saved there since.
pub(super) fn is_half_gone(folder: &Path, disk: &impl Disk) -> bool {
    disk.date(&folder.join(LEAVING)).is_some_and(|noted| !has_file_after(noted, folder, disk))
}

/// Of the few folders nearest to a file, or that path itself.
pub(super) fn half_gone_around<'a>(path: &'a Path, disk: &impl Disk) -> Option<&'a Path> {
    path.ancestors().take(4).find(|it| it.file_name().is_some() && is_half_gone(it, disk))
}

fn has_file_after(date: u64, folder: &Path, disk: &impl Disk) -> bool {
    disk.names(folder).iter().filter(|it| !it.starts_with(OURS)).map(|it| folder.join(it)).any(|path| {
        (disk.date(&path) > Some(date) && !disk.read(&path, 0, 1).is_empty())
            || has_file_after(date, &path, disk)
    })
}

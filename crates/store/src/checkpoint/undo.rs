//! Taking a save back: what it wrote is set aside, and what it replaced is put back.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::home::{self, Home, about};
use super::layouts;
use super::records::Record;

/// A record's folder gets this ending between the two halves, so that neither is done twice.
const UNDOING: &str = "undoing";

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_file()).map(|it| it.into_path())
}

/// Each file that a save replaced, and where it belongs.
pub(super) fn kept(home: &Home, record: &Path) -> Vec<(PathBuf, PathBuf)> {
    let folder = record.join("kept");
    let with_its_place = |file: PathBuf| {
        let name = file.strip_prefix(&folder).ok()?.to_str()?.strip_suffix(".kept")?;
        Some((file.clone(), home.root.join(name)))
    };
    files_in(&folder).filter_map(with_its_place).collect()
}

/// Call it in the folder's turn. `why` completes "set aside PATH, ".
pub(super) fn undo(record: &Record, why: &str) -> io::Result<()> {
    let (home, folder, heading) = (&record.home, record.folder(), record.id.to_string());
    if !folder.exists() {
        return Ok(());
    }
    let kept = kept(home, &folder);
    for written in record.paths().into_iter().filter(|it| it.path != ".") {
        let path = home.root.join(&written.path);
        let was_there = !written.is_new || kept.iter().any(|(_, place)| place.starts_with(&path));
        let is_torn_in_place = !written.is_stable && record.is_unfinished() && layouts::is_torn_file(&path);
        if path.symlink_metadata().is_ok() && (!was_there || is_torn_in_place) {
            home.set_aside(&path, &heading, why)?;
        }
    }
    for rank in home::names(&folder).into_iter().filter(|name| name.parse::<u32>().is_ok()) {
        files_in(&folder.join(rank)).try_for_each(|draft| home.set_aside(&draft, &heading, why))?;
    }
    let undoing = folder.with_extension(UNDOING);
    fs::rename(&folder, &undoing).map_err(about(&folder))?;
    put_back(home, &undoing, why)
}

/// For an agent that was killed halfway.
pub(super) fn finish_undoing(home: &Home) -> io::Result<()> {
    let all = home::names(&home.path("saves")).into_iter().filter(|name| name.ends_with(UNDOING));
    for folder in all.map(|name| home.path("saves").join(name)) {
        let _turn = home.take_turn();
        put_back(home, &folder, "as its save was taken back")?;
    }
    Ok(())
}

fn put_back(home: &Home, undoing: &Path, why: &str) -> io::Result<()> {
    let heading = undoing.file_stem().unwrap_or_default().to_string_lossy();
    let inode = |path: &Path| path.symlink_metadata().ok().map(|file| file.ino());
    for (file, place) in kept(home, undoing).into_iter().filter(|(file, place)| inode(file) != inode(place)) {
        if inode(&place).is_some() {
            home.set_aside(&place, &heading, why)?;
        }
        home::make_parent(&place)?;
        fs::rename(&file, &place).map_err(about(&place))?;
        tracing::info!("put back the {} that this save had replaced", place.display());
    }
    let _ = fs::remove_dir_all(undoing);
    Ok(())
}

//! Snapshots: making this disk's part of a checkpoint out of what is in the script's folder.
//!
//! A part has what has changed since the last, and the newest of every other series. So it has a pointer such as
//! `latest`, and a `best.pt` of some earlier step, but not every old checkpoint. It also has this disk's share of the
//! checkpoint that Trainer or Lightning holds to be the best, which whoever is rank 0 at the end will load.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use paceline_core::checkpoint::{OURS, Write, watch};
use paceline_model::checkpoint::{SaveId, series};
use walkdir::WalkDir;

use super::Trouble;
use super::local_copies::{Draft, Likeness, LocalCopies};
use super::manifest::{Item, MOST_FILES, Manifest};
use super::own_folder::{OwnFolder, about};

pub(super) const MOST_ENTRIES: usize = 200_000;
/// Writers rewrite such files in place, and a copy costs nothing.
pub(super) const SMALL_BYTES: u64 = 64 << 10;
const LOG_ENDINGS: [&str; 6] = [".log", ".out", ".err", ".csv", ".jsonl", ".wandb"];
const LOG_FOLDERS: [&str; 2] = ["wandb", "mlruns"];

/// By name.
pub(super) type Listing = BTreeMap<String, Item>;

pub(super) fn list(own_folder: &OwnFolder) -> io::Result<Listing> {
    let entries =
        WalkDir::new(&own_folder.root).min_depth(1).into_iter().filter_entry(|it| it.file_name() != OURS);
    let item = |entry: walkdir::DirEntry| {
        let name = entry.path().strip_prefix(&own_folder.root).ok()?.to_str()?.to_owned();
        let item = match entry.metadata().ok()? {
            file if file.is_symlink() => {
                Item { link: Some(link_target(own_folder, &name)?), name, ..Item::default() }
            }
            file if file.is_file() => Item::of(name, &file),
            _ => return None,
        };
        item.stays_inside().then(|| (item.name.clone(), item))
    };
    let listing = Listing::from_iter(entries.flatten().filter_map(item).take(MOST_ENTRIES + 1));
    if listing.len() > MOST_ENTRIES {
        return Err(io::Error::other(format!(
            "{} has more than {MOST_ENTRIES} files",
            own_folder.root.display()
        )));
    }
    Ok(listing)
}

/// For that version of a file, which is at `source`. `None` if it cannot be part of a checkpoint.
pub(super) fn item_of(
    own_folder: &OwnFolder,
    name: &str,
    version: watch::File,
    source: &Path,
) -> Option<Item> {
    let item = match source.symlink_metadata() {
        Ok(it) if it.is_symlink() => {
            Item { link: Some(target_of(own_folder, name, source)?), ..Item::default() }
        }
        it => {
            let mode = it.map_or(0o644, |it| Item::of(String::new(), &it).mode);
            Item { size: version.size, modified_nanos: version.date, mode, ..Item::default() }
        }
    };
    Some(Item { name: name.into(), ..item }).filter(Item::stays_inside)
}

pub(super) fn link_target(own_folder: &OwnFolder, name: &str) -> Option<String> {
    target_of(own_folder, name, &own_folder.root.join(name))
}

/// As a relative path, since the folder may be elsewhere on another machine.
fn target_of(own_folder: &OwnFolder, name: &str, link: &Path) -> Option<String> {
    let target = fs::read_link(link).ok()?;
    Some(match target.strip_prefix(&own_folder.root) {
        Ok(inside) => "../".repeat(name.matches('/').count()) + inside.to_str()?,
        Err(_) => target.to_str()?.trim_start_matches("./").trim_end_matches('/').into(),
    })
}

/// A log is no part of a checkpoint: each machine has its own, and it goes on growing.
pub(super) fn is_log(name: &str) -> bool {
    name.contains("tfevents")
        || LOG_ENDINGS.iter().any(|ending| name.ends_with(ending))
        || name.split('/').any(|part| LOG_FOLDERS.contains(&part))
}

/// The files of the next part. `carried` are those of the last, and `saved` what the hook has seen written since.
pub(super) fn choose(
    before: &Listing,
    now: &Listing,
    carried: &[Item],
    saved: &[&Write],
    is_of_the_best: impl Fn(&str) -> bool,
) -> Vec<Item> {
    let with_stability = |item: &Item| {
        // The hook has those replaced by a new file, so nothing writes into them again.
        let mut own = saved.iter().filter(|it| Path::new(&item.name).starts_with(&it.path));
        let is_stable = own.any(|it| it.draft.is_some() || it.declared.is_some());
        Item { is_stable: is_stable && item.size > SMALL_BYTES, ..item.clone() }
    };
    let is_saved = |item: &Item| {
        saved.iter().any(|it| it.path != Path::new("") && Path::new(&item.name).starts_with(&it.path))
    };
    let has_changed =
        |item: &&Item| before.get(&item.name) != Some(item) && (is_saved(item) || !is_log(&item.name));
    let changed = Vec::from_iter(now.values().filter(has_changed).map(with_stability));
    let renewed = BTreeSet::from_iter(changed.iter().map(|item| series(&item.name)));
    let stays = |item: &&Item| {
        (is_of_the_best(&item.name) || !renewed.contains(&series(&item.name)))
            && now.get(&item.name).is_some_and(|it| it.is_same_as(item))
    };
    let mut files = Vec::from_iter(carried.iter().filter(stays).cloned().chain(changed));
    // An earlier run may have saved it.
    let names = BTreeSet::from_iter(files.iter().map(|item| item.name.clone()));
    files.extend(now.values().filter(|it| is_of_the_best(&it.name) && !names.contains(&it.name)).cloned());
    files
}

/// Links or copies the files into a draft. `kept` gives a copy of ours, if there is one already.
pub(super) fn gather(
    own_folder: &OwnFolder,
    local_copies: &LocalCopies,
    manifest: Manifest,
    kept: impl Fn(&Item) -> Option<PathBuf>,
) -> io::Result<Draft> {
    if manifest.files.len() > MOST_FILES {
        return Err(io::Error::other(format!("it has more than {MOST_FILES} files on this disk")));
    }
    let draft = local_copies.draft(manifest, Likeness::Date)?;
    for (number, item) in &draft.missing {
        if let Some(copy) = kept(item) {
            link_or_copy(&Item { is_stable: true, ..item.clone() }, &copy, &draft.path(*number))?;
            continue;
        }
        let source = own_folder.root.join(&item.name);
        link_or_copy(item, &source, &draft.path(*number))?;
        if !fs::metadata(&source).is_ok_and(|file| item.is(&file)) {
            return Err(io::Error::other(format!("{} is still being written", source.display())));
        }
    }
    Ok(draft)
}

/// Makes a lost part of a survivor's save out of the files that an earlier checkpoint had in it, if there is one.
pub(super) fn stand_in(
    local_copies: &LocalCopies,
    id: SaveId,
    part: u32,
    earlier: SaveId,
) -> Result<(), Trouble> {
    let survivors =
        local_copies.manifests(id).next().ok_or(Trouble::Damaged("no part of it is here".into()))?;
    let earlier = local_copies.manifest(earlier, part).ok();
    let files = earlier.iter().flat_map(|it| it.files.clone()).collect();
    let draft = local_copies.draft(Manifest { part, files, ..survivors }, Likeness::Hash)?;
    for ((number, item), earlier) in draft.missing.iter().zip(earlier.iter().cycle()) {
        let copy = local_copies.path(earlier, *number);
        link_or_copy(&Item { is_stable: true, ..item.clone() }, &copy, &draft.path(*number))?;
    }
    Ok(local_copies.put(draft)?)
}

/// Where the file system can, a copy is a reflink.
pub(super) fn link_or_copy(item: &Item, from: &Path, to: &Path) -> io::Result<()> {
    if item.is_stable && fs::hard_link(from, to).is_ok() {
        return Ok(());
    }
    let mut copy = File::create(to).map_err(about(to))?;
    io::copy(&mut File::open(from).map_err(about(from))?, &mut copy).map_err(about(to))?;
    item.stamp(&copy);
    // A mounted bucket uploads it now.
    nix::unistd::close(copy).map_err(|error| about(to)(error.into()))
}

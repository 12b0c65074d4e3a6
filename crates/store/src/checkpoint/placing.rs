//! Putting a checkpoint's files where the script will look.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use paceline_core::checkpoint::Proof;
use serde::{Deserialize, Serialize};

use super::apply::Places;
use super::local_copies::LocalCopies;
use super::manifest::{Item, Manifest};
use super::own_folder::{self, OwnFolder, VERSION, about};
use super::snapshot;

const PLACED: &str = "placed.json";

/// The other disks' files that we have put here. No script of this machine rotates those, so we do.
#[derive(Default, Serialize, Deserialize)]
struct Placed {
    version: u32,
    files: Vec<Item>,
}

fn is_there(own_folder: &OwnFolder, item: &Item) -> bool {
    match &item.link {
        Some(link) => snapshot::link_target(own_folder, &item.name).as_ref() == Some(link),
        None => own_folder.root.join(&item.name).symlink_metadata().is_ok_and(|file| item.is(&file)),
    }
}

/// Gives the files that are this disk's own from here on. Where two parts have one name, the own part's file stands.
///
/// `is_the_users` is asked about a file that is newer than the checkpoint's, and stays if so.
pub(super) fn place(
    own_folder: &OwnFolder,
    local_copies: &LocalCopies,
    parts: &[Manifest],
    is_own: impl Fn(u32) -> bool,
    is_the_users: impl Fn(&Item) -> bool,
) -> io::Result<Vec<Item>> {
    let (own, others): (Vec<_>, Vec<_>) = parts.iter().partition(|it| is_own(it.part));
    let mut files = BTreeMap::<&str, (&Manifest, usize, &Item)>::new();
    for manifest in own.into_iter().chain(others) {
        for (number, item) in manifest.files.iter().enumerate() {
            files.entry(&item.name).or_insert((manifest, number, item));
        }
    }
    let earlier = own_folder::read_json::<Placed>(&own_folder.path(PLACED)).unwrap_or_default().files;
    let mut edited = Vec::new();
    files.retain(|name, (manifest, _, item)| {
        let there = own_folder.root.join(name).symlink_metadata().ok().filter(|it| it.is_file());
        let newer = there
            .map(|it| Item::of(item.name.clone(), &it))
            .filter(|it| it.modified_nanos > item.modified_nanos);
        let Some(own) = newer.filter(|it| is_the_users(it) && !earlier.iter().any(|its| its.is_same_as(it)))
        else {
            return true;
        };
        tracing::info!("{name} has been changed since the checkpoint, and is left as it is");
        edited.extend(is_own(manifest.part).then_some(own));
        false
    });
    let of = |own: bool| {
        Vec::from_iter(files.values().filter(|it| is_own(it.0.part) == own).map(|it| it.2.clone()))
    };
    let is_wanted = |item: &Item| files.get(&*item.name).is_some_and(|(.., wanted)| wanted.is_same_as(item));
    for item in
        earlier.iter().filter(|item| item.stays_inside() && !is_wanted(item) && is_there(own_folder, item))
    {
        let path = own_folder.root.join(&item.name);
        if let Err(error) = fs::remove_file(&path) {
            tracing::warn!("cannot remove an older checkpoint's file: {}", about(&path)(error));
        }
        let mut folders = path.ancestors().skip(1).take_while(|folder| *folder != own_folder.root);
        let _ = folders.try_for_each(fs::remove_dir);
    }
    // What this machine once wrote itself, or had as its own part, stays the user's.
    let mut copies = of(false);
    copies.retain(|item| !is_there(own_folder, item) || earlier.iter().any(|it| it.is_same_as(item)));
    let placed = Placed { version: VERSION, files: copies };
    if let Err(error) = own_folder::write_json(&own_folder.path(PLACED), &placed) {
        tracing::warn!("the other machines' files will stay in this folder: {error}");
    }

    for (manifest, number, item) in files.values().filter(|(.., item)| !is_there(own_folder, item)) {
        let (path, draft) = (place_for(own_folder, item)?, own_folder.path("placing"));
        let _ = fs::remove_file(&draft);
        match &item.link {
            Some(link) => {
                if let Err(error) = std::os::unix::fs::symlink(link, &draft) {
                    tracing::warn!("cannot restore a link: {}", about(&path)(error));
                    continue;
                }
            }
            None => snapshot::link_or_copy(item, &local_copies.path(manifest, *number), &draft)?,
        }
        if path.symlink_metadata().is_ok() {
            let proof = Proof::in_the_way_of(parts.iter().map(|it| it.step).max().unwrap_or(0));
            let places = Places { root: own_folder.root.clone(), ..Places::default() };
            places.set_aside(&path, &format!("for-{}", manifest.id), &proof)?;
        }
        fs::rename(&draft, &path).map_err(about(&path))?;
    }
    Ok([of(true), edited].concat())
}

/// Makes its folders. None of them may be a link, which could lead anywhere.
fn place_for(own_folder: &OwnFolder, item: &Item) -> io::Result<PathBuf> {
    let mut folders = Path::new(&item.name).ancestors().skip(1).filter(|it| *it != Path::new(""));
    if let Some(link) = folders.find(|folder| own_folder.root.join(folder).is_symlink()) {
        return Err(io::Error::other(format!(
            "{} would leave the folder, as {} is a link",
            item.name,
            link.display()
        )));
    }
    let path = own_folder.root.join(&item.name);
    own_folder::make_parent(&path).map(|()| path)
}

//! Migrates the records of saves that came before the journal, which are in `saves/ID/`.
//!
//! Each has a file `RANK.STATE` for each rank, its drafts in `RANK/`, and the files that it replaced in `kept/`.

use std::path::{Path, PathBuf};

use paceline_core::checkpoint::{Declared, Disk, Journal, Outcome, Save, Write};
use paceline_model::checkpoint::SaveId;
use serde::Deserialize;
use walkdir::WalkDir;

use super::files::Files;
use super::journal::by_id;
use super::own_folder::{self, OwnFolder};

#[derive(Deserialize)]
struct Mark {
    step: u64,
    ranks: u32,
    is_sharded: bool,
    paths: Vec<Written>,
    #[serde(default)]
    best: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Written {
    path: String,
    is_new: bool,
}

/// The next restore writes them into the journal.
pub(super) fn migrate(own_folder: &OwnFolder, from: SaveId, journal: &mut Journal) {
    for (id, name) in by_id(&own_folder.path("saves")).into_iter().filter(|(id, _)| *id >= from) {
        let save = read(own_folder, &own_folder.path("saves").join(&name), name.ends_with(".undoing"));
        journal.saves.insert(id, save);
    }
}

fn read(own_folder: &OwnFolder, folder: &Path, was_being_undone: bool) -> Save {
    let (mut save, disk) = (
        Save { is_spread: folder.join("spread").exists(), ..Save::default() },
        Files(own_folder.root.clone()),
    );
    let files_in = |name: &str| {
        let files =
            WalkDir::new(folder.join(name)).into_iter().flatten().filter(|it| it.file_type().is_file());
        files.filter_map(|it| Some(it.path().strip_prefix(&own_folder.root).ok()?.to_owned()))
    };
    for held in files_in("kept") {
        let path = held.to_str().and_then(|it| it.split_once("/kept/")?.1.strip_suffix(".kept"));
        save.held.extend(path.map(|path| (path.into(), held.clone())));
    }
    for name in own_folder::names(folder) {
        let Some((Ok(rank), state)) = name.split_once('.').map(|(rank, state)| (rank.parse::<u32>(), state))
        else {
            continue;
        };
        let Some(mark) = own_folder::read_json::<Mark>(&folder.join(&name)).filter(|_| state != "new") else {
            continue;
        };
        let is_open = was_being_undone || matches!(state, "saving" | "failed");
        let outcome = if is_open { Outcome::Open } else { Outcome::Returned };
        (save.step, save.best) = (save.step.max(mark.step), mark.best);
        save.at = save.at.max(disk.date(&folder.join(&name)).unwrap_or(0) / 1_000_000);
        save.is_proven |= !is_open && state != "returned";
        save.passed.extend((state == "passed" && !is_open).then_some(rank));
        for (call, Written { path, is_new }) in
            (0..).zip(mark.paths).filter(|(_, it)| it.path == "." || own_folder::is_inside(&it.path))
        {
            let path = PathBuf::from(if path == "." { "" } else { &path });
            let is_new = is_new && !save.held.keys().any(|it| it.starts_with(&path));
            let (ranks, is_sharded) = (mark.ranks, mark.is_sharded);
            let declared = own_folder.root.join(&path).is_dir().then(|| Declared {
                ranks,
                is_sharded,
                ..Declared::default()
            });
            save.writes.push(Write {
                rank,
                call,
                path,
                outcome,
                was: (!is_new).then_some(0),
                declared,
                ..Write::default()
            });
        }
        let drafts = files_in(&rank.to_string()).map(|path| Write { rank, path, ..Write::default() });
        save.writes.extend(drafts);
    }
    // One rank's word stood for all of them.
    save.writes.iter_mut().filter(|_| save.is_proven).for_each(|it| it.outcome = Outcome::Returned);
    save
}

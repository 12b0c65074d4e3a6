//! Carries out the planner's operations. No other code moves a user's file, and none deletes one.
//!
//! It renames only files, as a mounted bucket renames no folder. Whoever plans again after a kill can finish the work.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use paceline_core::checkpoint::{LEAVING, OURS, Operation, Proof};
use walkdir::WalkDir;

use super::own_folder::{self, about};
use super::turns::in_turn;

/// Where the user's files go.
#[derive(Clone, Default)]
pub(super) struct Places {
    /// `--checkpoint-dir`, or nothing.
    pub root: PathBuf,
    /// The script's working folder.
    pub workdir: PathBuf,
}

impl Places {
    /// Our own trouble with a file ends no job, and another agent may have been quicker.
    pub(super) fn apply(&self, operations: &[Operation]) {
        let goes_aside = |path: &Path| {
            operations
                .iter()
                .any(|it| matches!(it, Operation::SetAside { path: its, .. } if path.starts_with(its)))
        };
        let mut ordered = Vec::from_iter(operations);
        // After a kill, nothing would show that a pointer dangles. And our notes are what shows a save to be unfinished.
        ordered.sort_by_key(|it| match it {
            Operation::Repoint { .. } => 0,
            Operation::Discard(path) if !goes_aside(path) => 2,
            _ => 1,
        });
        for error in ordered.into_iter().filter_map(|it| self.apply_one(it).err()) {
            if error.kind() != ErrorKind::NotFound {
                tracing::warn!("cannot put a checkpoint's file in order: {error}");
            }
        }
    }

    /// Whoever can write the journal in `--checkpoint-dir` must not be able to have other files moved.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let is_inside =
            self.root == Path::new("") || path.components().all(|it| matches!(it, Component::Normal(_)));
        let error = || io::Error::other(format!("{} is outside --checkpoint-dir", path.display()));
        is_inside.then(|| self.root.join(path)).ok_or_else(error)
    }

    fn apply_one(&self, operation: &Operation) -> io::Result<()> {
        match operation {
            Operation::SetAside { path, heading, proof } => {
                self.set_aside(&self.resolve(path)?, heading, proof)
            }
            Operation::PutBack { held, path, heading, proof } => {
                let (held, path) = (self.resolve(held)?, self.resolve(path)?);
                // Had another agent put it back meanwhile, this one would set the good file aside.
                self.in_turn(&held, || {
                    match is_there(&path) {
                        true => self.take_away(&path, heading, proof)?,
                        false => own_folder::make_parent(&path)?,
                    }
                    fs::rename(&held, &path).map_err(about(&held))
                })?;
                tracing::info!("put back the {} that this save had replaced", path.display());
                Ok(())
            }
            Operation::Repoint { path, text: None, heading, proof } => {
                self.set_aside(&self.resolve(path)?, heading, proof)
            }
            Operation::Repoint { path, text: Some(text), heading, proof } => {
                let path = self.resolve(path)?;
                self.in_turn(&path, || self.repoint(&path, text, heading, proof))
            }
            Operation::Discard(path) => fs::remove_file(self.resolve(path)?).map_err(about(path)),
            Operation::Keep { path, heading, step, start } => {
                let path = self.resolve(path)?;
                let outcome = self.in_first_fit(&path, heading, |place| copy(&path, &place).map(|()| place));
                let outcome = outcome.map_or_else(
                    |error| format!("it cannot be kept: {error}"),
                    |it| format!("a copy is kept as {}", it.display()),
                );
                tracing::warn!(
                    "the script begins again at step {start}, and may overwrite {} of step {step}; {outcome}",
                    path.display()
                );
                Ok(())
            }
        }
    }

    /// Without its pointer a script would start over, so the old one is copied and then replaced.
    fn repoint(&self, path: &Path, text: &str, heading: &str, proof: &Proof) -> io::Result<()> {
        let (link, draft) = (fs::read_link(path).ok(), path.with_file_name(format!("{OURS}-pointer")));
        let old =
            link.clone().map_or_else(|| fs::read(path), |it| Ok(it.into_os_string().into_encoded_bytes()))?;
        let write = |path: &Path, bytes: &[u8]| match link {
            Some(_) => std::os::unix::fs::symlink(std::ffi::OsStr::from_bytes(bytes), path),
            None => own_folder::write(path, bytes),
        };
        if old == text.as_bytes() {
            return Ok(());
        }
        let place = self.in_first_fit(path, heading, |place| {
            let place = vacant(&place);
            write(&place, &old).map(|()| place)
        })?;
        let _ = fs::remove_file(&draft);
        write(&draft, text.as_bytes())
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| _ = [&draft, &place].map(fs::remove_file))
            .map_err(about(path))?;
        tracing::warn!("set aside {}, {proof}; it is now {}", path.display(), place.display());
        Ok(())
    }

    /// Moves a file or a folder to where the script will not look, and never over another.
    pub(super) fn set_aside(&self, path: &Path, heading: &str, proof: &Proof) -> io::Result<()> {
        self.in_turn(path, || self.take_away(path, heading, proof))
    }

    fn take_away(&self, path: &Path, heading: &str, proof: &Proof) -> io::Result<()> {
        // A draft's own name is long, hidden, and has a backslash.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.rsplit_once('\\').filter(|_| name.starts_with(OURS)).map_or(&*name, |(_, stem)| stem);
        let name = name.split_once("_held_").filter(|_| name.starts_with(OURS)).map_or(name, |(_, own)| own);
        let place = self.in_first_fit(path, heading, |place| move_noted(path, &place.with_file_name(name)));
        // A full disk has no room for a new folder. Listings hide this name too.
        let place = place.or_else(|error| {
            let beside = vacant(&path.with_file_name(format!("{OURS}-set-aside-{heading}-{name}")));
            fs::rename(path, &beside).map(|()| beside).map_err(|_| error)
        })?;
        tracing::warn!(
            "set aside {}, {proof}; it is now {}",
            path.with_file_name(name).display(),
            place.display()
        );
        Ok(())
    }

    /// Does the work if that path is still there when it is this machine's turn.
    fn in_turn(&self, path: &Path, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let Some(ours) = self.tops(path)?.first().map(|it| it.join(OURS)) else { return work() };
        let outcome = in_turn(&ours, || is_there(path), work);
        let _ = fs::remove_dir(&ours);
        outcome.unwrap_or_else(|| {
            path.symlink_metadata()
                .and(Err(io::Error::other("another machine is still moving it")))
                .map_err(about(path))
        })
    }

    /// The folders that may have a `.paceline` for it. Without `--checkpoint-dir`, the best is outside the one that the script lists.
    fn tops<'a>(&'a self, path: &'a Path) -> io::Result<Vec<&'a Path>> {
        let device = path.symlink_metadata().map_err(about(path))?.dev();
        let is_numbered =
            |it: &Path| it.file_name().is_some_and(|it| it.as_encoded_bytes().iter().any(u8::is_ascii_digit));
        let above = Vec::from_iter(
            path.ancestors().skip(1).take(2 + usize::from(path.parent().is_some_and(is_numbered))),
        );
        let tops = [&*self.root, &self.workdir].into_iter().chain(above.into_iter().rev());
        let is_fit = |top: &&Path| {
            top.parent().is_some()
                && path.starts_with(top)
                && path != *top
                && top.metadata().is_ok_and(|it| it.dev() == device)
        };
        Ok(tops.filter(is_fit).collect())
    }

    /// Tries the places that it may have.
    fn in_first_fit(
        &self,
        path: &Path,
        heading: &str,
        put: impl Fn(PathBuf) -> io::Result<PathBuf>,
    ) -> io::Result<PathBuf> {
        let mut outcome = Err(io::Error::other(format!("{} has no folder to go to", path.display())));
        for top in self.tops(path)? {
            let name = path
                .strip_prefix(top)
                .ok()
                .filter(|it| !it.starts_with(OURS))
                .or(path.file_name().map(Path::new));
            let place = top.join(OURS).join("set-aside").join(heading).join(name.unwrap_or(path));
            outcome = own_folder::make_parent(&place).and_then(|()| put(place.clone()));
            if outcome.is_ok() {
                break;
            }
            let _ = place.ancestors().skip(1).take_while(|it| *it != top).try_for_each(fs::remove_dir);
        }
        outcome
    }
}

fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir())
}

/// With a number added if it is taken.
fn vacant(place: &Path) -> PathBuf {
    let numbered = (2..).map(|number| PathBuf::from(format!("{}.{number}", place.display())));
    [place.into()].into_iter().chain(numbered).find(|it| !is_there(it)).unwrap_or_default()
}

/// A folder has a note for as long as a part of it is gone.
fn move_noted(path: &Path, place: &Path) -> io::Result<PathBuf> {
    let (note, mut moved) = (path.join(LEAVING), 0);
    let is_noted_here = is_folder(path) && !is_there(&note) && own_folder::write(&note, b"").is_ok();
    move_to(path, place, &mut moved).inspect_err(|_| {
        if is_noted_here && moved == 0 {
            let _ = fs::remove_file(&note);
        }
    })
}

/// Gives the place. A folder joins what has been set aside of it already. `moved` counts the files.
fn move_to(path: &Path, place: &Path, moved: &mut usize) -> io::Result<PathBuf> {
    let place = if is_folder(path) && is_folder(place) { place.into() } else { vacant(place) };
    if !is_folder(path) {
        fs::rename(path, &place).map_err(about(path))?;
        *moved += 1;
        return Ok(place);
    }
    let entries =
        fs::read_dir(path).and_then(|it| it.collect::<io::Result<Vec<_>>>()).map_err(about(path))?;
    fs::create_dir_all(&place).map_err(about(&place))?;
    let mut names = entries.iter().map(fs::DirEntry::file_name).filter(|it| it != LEAVING);
    names
        .try_for_each(|name| move_to(&path.join(&name), &place.join(name), moved).map(drop))
        .inspect_err(|_| _ = fs::remove_dir(&place))?;
    let _ = fs::remove_file(path.join(LEAVING));
    // In a bucket, a folder may go with its last file.
    match fs::remove_dir(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(about(path)(error)),
        _ => Ok(place),
    }
}

/// In place of any earlier copy. It must not take the room of the script's next save.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let entries = WalkDir::new(from).into_iter().collect::<Result<Vec<_>, _>>()?;
    let size: u64 = entries.iter().filter_map(|it| it.metadata().ok()).map(|it| it.len()).sum();
    let folder = tempfile::tempdir_in(to.parent().unwrap_or(to))?;
    own_folder::check_room(folder.path(), size.saturating_mul(2))
        .map_err(|room| io::Error::other(format!("its disk {room}")))?;
    let draft = folder.path().join("new");
    for entry in entries {
        let place =
            PathBuf::from_iter(draft.iter().chain(entry.path().strip_prefix(from).into_iter().flatten()));
        match entry.file_type() {
            kind if kind.is_dir() => fs::create_dir(place)?,
            kind if kind.is_file() => copy_file(entry.path(), &place)?,
            _ => {}
        }
    }
    if is_there(to) {
        move_to(to, &folder.path().join("old"), &mut 0)?;
    }
    move_to(&draft, to, &mut 0).map(drop)
}

/// `fs::copy` fails where modes are refused.
fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    let (mut source, mut copy) = (File::open(from)?, File::create(to)?);
    let _ = copy.set_permissions(source.metadata()?.permissions());
    io::copy(&mut source, &mut copy)?;
    Ok(nix::unistd::close(copy)?)
}

#[cfg(test)]
mod tests {
    use paceline_core::checkpoint::{Journal, Occasion};

    use super::super::files::Files;
    use super::*;

    fn places_with(files: &[(&str, &str)]) -> (tempfile::TempDir, Places) {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            own_folder::make_parent(&path).and_then(|()| fs::write(path, text)).unwrap();
        }
        let places = Places { root: folder.path().into(), ..Places::default() };
        (folder, places)
    }

    fn tree(places: &Places) -> Vec<String> {
        let files = WalkDir::new(&places.root).sort_by_file_name().into_iter().flatten();
        let line = |path: &Path| {
            Some(format!(
                "{}={}",
                path.strip_prefix(&places.root).ok()?.display(),
                fs::read_to_string(path).ok()?
            ))
        };
        files.filter_map(|it| line(it.path())).collect()
    }

    #[test]
    fn machines_that_undo_one_save_at_once_leave_what_one_would() {
        let (heading, proof) = (String::from("save"), Proof::in_the_way_of(1));
        let operations = [
            Operation::SetAside { path: "ckpt-2".into(), heading: heading.clone(), proof: proof.clone() },
            Operation::PutBack {
                held: "old".into(),
                path: "last".into(),
                heading: heading.clone(),
                proof: proof.clone(),
            },
            Operation::Repoint { path: "latest".into(), text: Some("ckpt-1".into()), heading, proof },
        ];
        for _ in 0..20 {
            let (_folder, places) = places_with(&[
                ("ckpt-2/a", "a"),
                ("ckpt-2/in/b", "b"),
                ("old", "whole"),
                ("last", "torn"),
                ("latest", "ckpt-2"),
            ]);
            std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| places.apply(&operations))));
            let aside = ["ckpt-2/a=a", "ckpt-2/in/b=b", "last=torn", "latest=ckpt-2"];
            let aside = aside.map(|it| format!(".paceline/set-aside/save/{it}"));
            assert_eq!(tree(&places), [&aside[..], &["last=whole".into(), "latest=ckpt-1".into()]].concat());
            assert!(!places.root.join("ckpt-2").exists());
        }
    }

    #[test]
    fn a_folder_that_a_killed_agent_left_by_half_follows_unless_it_was_saved_again() {
        for is_saved_again in [false, true] {
            let (_folder, places) = places_with(&[("ckpt-2/b", "b"), ("ckpt-2/.paceline-leaving", "")]);
            let later = std::time::SystemTime::now() + std::time::Duration::from_secs(5);
            let file = File::open(places.root.join("ckpt-2/b")).unwrap();
            is_saved_again.then(|| file.set_modified(later).unwrap());
            let mut journal = Journal::default();
            journal.unreadable.push(("ckpt-2/a".into(), true));
            let occasion = Occasion { restore: None, has_folder: true };
            places.apply(&journal.repair(occasion, &Files(places.root.clone())));
            assert_eq!(places.root.join("ckpt-2").exists(), is_saved_again);
            assert!(tree(&places).iter().any(|it| it.ends_with("ckpt-2/b=b")));
        }
    }

    #[test]
    fn where_no_folder_of_ours_can_be_made_the_old_file_still_comes_back() {
        let files = [".paceline", "a/.paceline", "a/b/.paceline", "a/b/old", "a/b/last"].map(|it| (it, it));
        let (_folder, places) = places_with(&files);
        let (heading, proof) = ("save".into(), Proof::in_the_way_of(1));
        places.apply(&[Operation::PutBack {
            held: "a/b/old".into(),
            path: "a/b/last".into(),
            heading,
            proof,
        }]);
        assert_eq!(tree(&places)[3..], ["a/b/.paceline-set-aside-save-last=a/b/last", "a/b/last=a/b/old"]);
        assert!(own_folder::OwnFolder { root: places.root }.disk(1).is_ok());
    }
}

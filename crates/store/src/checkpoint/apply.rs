//! Carries out the planner's operations. No other code moves a user's file, and none deletes one.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use paceline_core::checkpoint::{OURS, Operation, Proof};
use walkdir::WalkDir;

use super::own_folder::{self, about};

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
        for error in operations.iter().filter_map(|it| self.apply_one(it).err()) {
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
                // Of several agents that find it, only one can rename it.
                let claimed = held.with_file_name(format!("{OURS}-{heading}_claimed_{}", fastrand::u64(..)));
                fs::rename(&held, &claimed).map_err(about(&held))?;
                let cleared = path
                    .symlink_metadata()
                    .map_or(own_folder::make_parent(&path), |_| self.set_aside(&path, heading, proof));
                cleared
                    .and_then(|()| fs::rename(&claimed, &path))
                    .inspect_err(|_| _ = fs::rename(&claimed, &held))?;
                tracing::info!("put back the {} that this save had replaced", path.display());
                Ok(())
            }
            Operation::Repoint { path, text, heading, proof } => {
                let path = self.resolve(path)?;
                let is_link = path.is_symlink();
                self.set_aside(&path, heading, proof)?;
                let write = |text| {
                    if is_link { std::os::unix::fs::symlink(text, &path) } else { fs::write(&path, text) }
                };
                text.iter().try_for_each(write).map_err(about(&path))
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

    /// Moves a file or a folder to where the script will not look, and never over another.
    pub(super) fn set_aside(&self, path: &Path, heading: &str, proof: &Proof) -> io::Result<()> {
        // A draft's own name is long, hidden, and has a backslash.
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.rsplit_once('\\').filter(|_| name.starts_with(OURS)).map_or(&*name, |(_, stem)| stem);
        let name = name.split_once("_held_").filter(|_| name.starts_with(OURS)).map_or(name, |(_, own)| own);
        let place = self.in_first_fit(path, heading, |place| move_to(path, &place.with_file_name(name)))?;
        tracing::warn!(
            "set aside {}, {proof}; it is now {}",
            path.with_file_name(name).display(),
            place.display()
        );
        Ok(())
    }

    /// Tries the places that it may have. Without `--checkpoint-dir`, the best is outside the folder that the script lists.
    fn in_first_fit(
        &self,
        path: &Path,
        heading: &str,
        put: impl Fn(PathBuf) -> io::Result<PathBuf>,
    ) -> io::Result<PathBuf> {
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
        let mut outcome = Err(io::Error::other(format!("{} has no folder to go to", path.display())));
        for top in tops.filter(is_fit) {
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

/// Gives the place, which has a number added if it was taken. A folder joins what has been set aside of it already.
fn move_to(path: &Path, place: &Path) -> io::Result<PathBuf> {
    if [path, place].iter().all(|it| it.symlink_metadata().is_ok_and(|it| it.is_dir())) {
        own_folder::names(path).iter().for_each(|name| _ = move_to(&path.join(name), &place.join(name)));
        if fs::remove_dir(path).is_ok() {
            return Ok(place.into());
        }
    }
    let numbered = (2..).map(|number| PathBuf::from(format!("{}.{number}", place.display())));
    let place = [place.into()]
        .into_iter()
        .chain(numbered)
        .find(|it| it.symlink_metadata().is_err())
        .unwrap_or_default();
    fs::rename(path, &place).map(|()| place).map_err(about(path))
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
            kind if kind.is_file() => _ = fs::copy(entry.path(), place)?,
            _ => {}
        }
    }
    let _ = fs::rename(to, folder.path().join("old"));
    fs::rename(draft, to)
}

//! The files that processes need and those that they leave, handled off the main thread.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use paceline_model::{Failure, FailureKind, text};
use paceline_plan::process::{Plan, ProcessPlan};
use paceline_plan::reports::{self, Crash};

use super::hook::{self, Hook};
use crate::disk::Disk;
use crate::host::{shm, space};

/// For a folder that the user chose. The job goes on without it.
const USER_FOLDER_PATIENCE: Duration = Duration::from_millis(500);

/// With the hook's pipe, if that is a new one.
pub(super) type Written = Result<Option<Hook>, Box<Failure>>;

#[derive(Clone, Default)]
pub(super) struct Files {
    pub state_dir: PathBuf,
    /// Emptied for each attempt.
    pub attempt_folder: PathBuf,
    has_hook: bool,
    patience: Duration,
    state_disk: Disk,
    user_disk: Disk,
    mounts: Disk,
}

fn make_folder(folder: &PathBuf) -> io::Result<()> {
    fs::create_dir_all(folder).map_err(|error| io::Error::other(format!("{}: {error}", folder.display())))
}

impl Files {
    pub(super) fn new(state_dir: &Path, has_hook: bool, patience: Duration) -> Self {
        let attempt_folder = state_dir.join("attempt");
        Self { state_dir: state_dir.into(), attempt_folder, has_hook, patience, ..Self::default() }
    }

    /// Sees that the hook is in place. With a plan, it also makes the attempt's folder anew.
    pub(super) fn write(
        &self,
        hook: Option<&Hook>,
        plan: Option<&Plan>,
    ) -> impl Future<Output = Written> + use<> {
        let (state_dir, folder) = (self.state_dir.clone(), self.attempt_folder.clone());
        let (has_hook, inode, is_fresh) = (self.has_hook, hook.map(|hook| hook.inode), plan.is_some());
        let heartbeats = Vec::from_iter(
            plan.iter().flat_map(|plan| &plan.processes).filter_map(ProcessPlan::heartbeat_file),
        );
        let (files, folders) =
            plan.map(|plan| (plan.files.clone(), plan.folders.clone())).unwrap_or_default();
        let ours = self.state_disk.run(self.patience, move || {
            DirBuilder::new().recursive(true).mode(0o700).create(&state_dir)?;
            let _ = is_fresh.then(|| fs::remove_dir_all(&folder));
            make_folder(&folder)?;
            // Dated long ago, so that a touch within the clock's first tick still shows.
            heartbeats
                .iter()
                .try_for_each(|file| File::create(file)?.set_modified(SystemTime::UNIX_EPOCH))?;
            files.iter().try_for_each(|(path, text)| fs::write(path, text))?;
            if has_hook { hook::install(&state_dir, inode) } else { Ok(None) }
        });
        let make_folders = Some(folders)
            .filter(|folders| !folders.is_empty())
            .map(|folders| move || folders.iter().try_for_each(make_folder));
        let theirs = make_folders.map(|work| self.user_disk.run(USER_FOLDER_PATIENCE, work));
        let (name, waited) = (self.state_dir.display().to_string(), text::duration(self.patience));
        async move {
            // A mount may come back, so this is no failed check.
            let silent = || {
                let summary = format!("the state folder {name} has not answered for {waited}");
                Failure::new(FailureKind::Lost, None, summary)
                    .with_hint("put --state-dir, or TMPDIR, on a local disk")
            };
            let unwritable = |error| {
                Failure::new(FailureKind::Check, None, format!("cannot write the attempt's files: {error}"))
                    .with_hint("check the free space of the state folder, and of any log folder")
            };
            let pipe = ours.await.ok_or_else(silent)?.map_err(unwritable)?;
            if let Some(theirs) = theirs {
                theirs.await.transpose().map_err(unwritable)?;
            }
            Ok(pipe.map(Hook::new).transpose().map_err(unwritable)?)
        }
    }

    /// The summary and the traceback that a process left in its error file.
    pub(super) async fn recorded_exception(&self, file: PathBuf) -> Option<(String, String)> {
        self.user_disk
            .run(USER_FOLDER_PATIENCE, || reports::recorded_exception(&fs::read(file).ok()?))
            .await?
    }

    /// What the hook had faulthandler write as this Python process crashed.
    pub(super) async fn crash(&self, pid: u32) -> Option<Crash> {
        let file = self.attempt_folder.join(format!("stack-{pid}"));
        let read = || reports::crash(&String::from_utf8_lossy(&fs::read(file).ok()?));
        self.state_disk.run(USER_FOLDER_PATIENCE, read).await?
    }

    /// Of each pair whose first file is there: the second path, and the first's content.
    pub(super) async fn read_records(&self, pairs: Vec<(PathBuf, PathBuf)>) -> Vec<(PathBuf, Vec<u8>)> {
        if pairs.is_empty() {
            return Vec::new();
        }
        let read = || pairs.into_iter().filter_map(|(from, to)| Some((to, fs::read(from).ok()?))).collect();
        self.state_disk.run(USER_FOLDER_PATIENCE, read).await.unwrap_or_default()
    }

    pub(super) async fn full_disks(&self) -> Vec<String> {
        self.mounts.run(USER_FOLDER_PATIENCE, space::full).await.unwrap_or_default()
    }

    /// Removes what a dead attempt made, and gives what it did remove.
    pub(super) async fn remove(&self, files: BTreeSet<PathBuf>) -> Vec<PathBuf> {
        let remove = |file: &PathBuf| match file.starts_with(shm::FOLDER) {
            true => shm::remove_unless_in_use(file),
            false => fs::remove_file(file).is_ok(),
        };
        let work = move || files.into_iter().filter(remove).collect();
        self.user_disk.run(self.patience, work).await.unwrap_or_default()
    }
}

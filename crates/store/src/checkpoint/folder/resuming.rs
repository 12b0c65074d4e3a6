//! The path for `--resume-args`, once a restore has set aside whatever is incomplete.

use std::path::{Path, PathBuf};

use paceline_core::checkpoint::{Disk, is_named_like_a_checkpoint, resume_path_among};
use paceline_model::checkpoint::Restore;

use super::super::snapshot;
use super::Folders;

impl Folders {
    pub(super) fn resume_path(&self, restore: &Restore) -> Option<PathBuf> {
        let disk = self.disk();
        let Some((own_folder, local_copies)) = &self.given else {
            let path = self.journal.resume_path(&disk)?;
            let workdir = self.places.workdir.canonicalize().ok()?;
            return Some(path.strip_prefix(workdir).unwrap_or(&path).into());
        };
        let first_part = restore.choice.and_then(|(id, _)| local_copies.manifest(id, 0).ok());
        let noted = first_part.as_ref().and_then(|it| it.resume_path.clone()).filter(|it| disk.has(it));
        // This disk's journal may be older than what it has fetched.
        let journaled = || restore.sources.is_empty().then(|| self.journal.resume_path(&disk)).flatten();
        noted.or_else(journaled).or_else(|| {
            let listed = || snapshot::list(own_folder).unwrap_or_default().into_values().collect();
            let files = first_part.map_or_else(listed, |it| it.files);
            let files = files.iter().filter(|it| it.link.is_none() && !snapshot::is_log(&it.name));
            let files = Vec::from_iter(files.map(|it| Path::new(&it.name)));
            // Without a choice, these are from before Paceline, or no checkpoints at all.
            let has_one = restore.choice.is_some() || files.iter().any(|it| is_named_like_a_checkpoint(it));
            has_one.then(|| resume_path_among(&files, &disk)).flatten()
        })
    }
}

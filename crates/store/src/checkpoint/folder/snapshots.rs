//! This disk's part of each checkpoint that the journal has.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use paceline_model::checkpoint::{Holding, SaveId};

use super::super::manifest::{Item, Manifest};
use super::super::own_folder::VERSION;
use super::super::snapshot::{self, Listing};
use super::Folders;

/// For a disk that makes a part of each of one attempt's checkpoints.
pub(super) struct Snapshots {
    pub part: u32,
    pub total: u32,
    /// The latest that is snapshotted, or the attempt's least id. Absent until the attempt starts.
    pub latest: Option<SaveId>,
    /// The folder at that save.
    pub listing: Listing,
    pub carried: Vec<Item>,
    /// The files that the restore took from other disks' parts, which those disks carry on.
    pub others: BTreeSet<String>,
}

impl Snapshots {
    pub(super) fn manifest(&self, id: SaveId) -> Manifest {
        Manifest { version: VERSION, id, part: self.part, total: self.total, ..Manifest::default() }
    }
}

impl Folders {
    /// The saves of this attempt that no part has taken in yet.
    pub(super) fn without_snapshot(
        &self,
    ) -> impl DoubleEndedIterator<Item = (&SaveId, &paceline_core::checkpoint::Save)> {
        self.snapshots
            .iter()
            .flat_map(|snapshots| snapshots.latest)
            .flat_map(|latest| self.journal.after(latest))
    }

    pub(super) fn take_snapshot(&mut self, is_quiet: bool) -> io::Result<()> {
        let (Some((own_folder, local_copies)), Some(snapshots)) = (self.given.clone(), &self.snapshots)
        else {
            return Ok(());
        };
        let Some(latest) = snapshots.latest else { return Ok(()) };
        self.journal.saves.range_mut(latest..).for_each(|(_, save)| save.is_spread |= snapshots.total > 1);
        let Some((id, newest)) = self.journal.ready_after(latest, is_quiet, &self.disk()) else {
            return Ok(());
        };
        let saved = Vec::from_iter(self.without_snapshot().flat_map(|(_, save)| &save.writes));
        let is_of_the_best = |name: &str| {
            newest.best.iter().any(|it| Path::new(name).starts_with(it)) && !snapshots.others.contains(name)
        };
        let drafted = snapshot::list(&own_folder).and_then(|listing| {
            let files =
                snapshot::choose(&snapshots.listing, &listing, &snapshots.carried, &saved, is_of_the_best);
            let manifest = Manifest {
                step: newest.step,
                is_sharded: newest.is_sharded(),
                files,
                resume_path: self.finds_resume_path.then(|| self.journal.resume_path(&self.disk())).flatten(),
                ..snapshots.manifest(id)
            };
            Ok((snapshot::gather(&own_folder, &local_copies, manifest, |_| None)?, listing))
        });
        self.read();
        // If the next save has begun, some of its files may be among ours.
        let is_undisturbed = self.without_snapshot().next_back().is_some_and(|(last, _)| *last == id);
        if let Some(snapshots) = self.snapshots.as_mut().filter(|_| is_undisturbed) {
            let (draft, listing) = drafted?;
            let carried = draft.manifest.files.clone();
            carried.iter().for_each(|item| _ = snapshots.others.remove(&item.name));
            local_copies.put(draft)?;
            (snapshots.latest, snapshots.listing, snapshots.carried) = (Some(id), listing, carried);
            self.watching.trouble = None;
        }
        Ok(())
    }

    pub(super) fn unchanged(&self) -> Option<Holding> {
        let is_at_rest = self.without_snapshot().next().is_none() && !self.watching.is_behind;
        let snapshots = self.snapshots.as_ref().filter(|_| is_at_rest)?;
        Some(snapshots.manifest(snapshots.latest?).holding([snapshots.part]))
    }

    /// Makes this disk's part of a checkpoint to which only other disks have added.
    pub(in crate::checkpoint) fn ensure_own_part(&mut self, id: SaveId) -> io::Result<()> {
        self.read();
        let (Some((own_folder, local_copies)), Some(snapshots)) = (&self.given, &self.snapshots) else {
            return Ok(());
        };
        let is_as_it_was = snapshots.latest.is_some_and(|it| id >= it && id.is_of_the_attempt_of(it))
            && self.without_snapshot().all(|(later, _)| *later > id)
            && !self.watching.is_behind;
        if is_as_it_was && !local_copies.has(id, snapshots.part) {
            let manifest = Manifest { files: snapshots.carried.clone(), ..snapshots.manifest(id) };
            local_copies.put(snapshot::gather(own_folder, local_copies, manifest, |_| None)?)?;
        }
        Ok(())
    }
}

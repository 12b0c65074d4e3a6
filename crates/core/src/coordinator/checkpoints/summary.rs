//! The last complete checkpoint, and the work that a fault would cost.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use paceline_model::JobStatus;
use paceline_model::checkpoint::{CheckpointStatus, SaveId};

use super::catalog::{Catalog, Entry};
use super::copies;

/// As of the last review.
pub(super) struct Summary {
    status: CheckpointStatus,
    saved_at: Option<Instant>,
    /// When the last was saved that the loss of a machine would leave.
    safe_at: Option<Instant>,
}

impl Summary {
    pub(super) fn of(catalog: &Catalog) -> Option<Self> {
        let exists = |entry: &Entry| !entry.witnesses.is_empty() || catalog.is_whole(entry);
        let (_, entry) = catalog.complete().find(|(_, entry)| exists(entry))?;
        let managers = catalog.disks_with(entry).map(|disk| disk.manager);
        let machines = BTreeSet::from_iter(managers.chain(entry.witnesses.iter().copied()));
        let shared = matches!(&*catalog.disks, [only] if only.machines.len() > 1);
        let has_copies = catalog.folder.is_some_and(|folder| folder.copies > 0 && catalog.disks.len() > 1);
        let has_bucket = catalog.folder.is_some_and(|folder| folder.has_bucket);
        let needs_neither = !has_copies && (shared || !has_bucket);
        let copied = copies::copied(catalog).next().filter(|_| has_copies).map(|(id, _)| id);
        let is_safe = |(id, entry): &(SaveId, &Entry)| {
            Some(*id) == copied || entry.is_in_bucket() || (needs_neither && exists(entry))
        };
        let safe = catalog.complete().find(is_safe).map(|(_, entry)| entry);
        let copies = entry.fewest_holders(|_| true).saturating_sub(1) as u32;
        let status = CheckpointStatus {
            step: entry.step,
            machines: machines.into_iter().collect(),
            shared,
            copies,
            in_bucket: entry.is_in_bucket(),
            unmanaged: catalog.folder.is_none(),
            awaits_copies: has_copies && copies == 0,
            awaits_upload: has_bucket && !entry.is_in_bucket(),
            safe_step: safe.map(|entry| entry.step),
            ..CheckpointStatus::default()
        };
        Some(Self { status, saved_at: entry.saved_at, safe_at: safe.and_then(|entry| entry.saved_at) })
    }

    pub(super) fn status(&self, now: Instant, job: &JobStatus) -> CheckpointStatus {
        let Self { status, saved_at, safe_at } = self;
        let since = |at: &Option<Instant>| at.map(|at| now.saturating_duration_since(at));
        let (steps_at_risk, worked) = match status.step {
            // A program that shows no progress is "starting" for all its life.
            0 => (0, job.time.running + job.time.starting),
            step => match job.step.unwrap_or(step).saturating_sub(status.safe_step.unwrap_or(0)) {
                0 => (0, Duration::ZERO),
                steps => (steps, job.time.running),
            },
        };
        let time_at_risk = job.verdict.is_none().then(|| since(safe_at).map_or(worked, |it| it.min(worked)));
        CheckpointStatus { age: since(saved_at), steps_at_risk, time_at_risk, ..status.clone() }
    }
}

//! The checkpoint options that can do nothing for this job.

use super::catalog::{Catalog, inventories};
use crate::coordinator::machines::Machines;
use crate::coordinator::state::JobState;

/// If no machine knows of a checkpoint, of this run or an earlier one.
pub(super) fn unused_folder(job: &JobState, machines: &Machines, catalog: &Catalog) -> Vec<String> {
    if catalog.folder.is_none() || !catalog.entries.is_empty() {
        return Vec::new();
    }
    let options = match job.checkpoint_url() {
        Some(_) => "--checkpoint-dir and --checkpoint-url have",
        None => "--checkpoint-dir has",
    };
    let trouble = inventories(machines).find_map(|(.., its)| its.snapshot_trouble.as_deref());
    vec![format!("{options} done nothing: {}", trouble.unwrap_or("the job has saved nothing in that folder"))]
}

pub(super) fn unused_copies(job: &JobState, machines: &Machines, catalog: &Catalog) -> Option<String> {
    let is_one_disk = matches!(&*catalog.disks, [only] if only.machines.len() == machines.len() as usize);
    let why =
        if machines.len() == 1 { "the job has one machine" } else { "all machines share --checkpoint-dir" };
    (job.policy.asks_for_copies && is_one_disk).then(|| {
        format!("--checkpoint-copies does nothing, as {why}; --checkpoint-url keeps a copy elsewhere")
    })
}

//! The script's checkpoints: setting torn ones aside, holding complete ones, and copying them.
//!
//! The coordinator and the planner decide, and the [`CheckpointManager`] does. docs/internals/checkpoints.md has the layout of our files.

mod apply;
mod arrival;
mod bucket_store;
mod bucket_upload;
mod cache;
mod files;
mod folder;
mod identity;
mod journal;
mod local_copies;
mod look;
mod manager;
mod manifest;
mod own_folder;
mod peer;
mod placing;
mod records;
mod scan;
mod snapshot;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod transfer_tests;
mod transfers;
mod turns;
mod versions;
mod watcher;
mod workers;

pub use manager::{CheckpointManager, Ending, Settings};
pub use workers::News;

use crate::bucket::{Progress, Trouble, lock};

/// In a pod with no free core, this thread and those that it starts get about a tenth of one.
fn give_way_to_training() {
    // On Linux it applies only to the calling thread.
    let _ = rustix::process::nice(10);
}

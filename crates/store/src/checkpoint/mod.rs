//! The script's checkpoints: setting torn ones aside, holding complete ones, and copying them.
//!
//! The coordinator and the planner decide, and the [`CheckpointManager`] does. docs/checkpoints.md has the layout of our files.

mod apply;
mod bucket_store;
mod cache;
mod files;
mod folder;
mod journal;
mod local_copies;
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
mod transfers;
mod turns;

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use manager::{CheckpointManager, Ending, News, Settings};
use paceline_model::Fetched;

use crate::bucket::BucketError;

/// Why a part could not be had, or sent.
#[derive(Debug, PartialEq, Eq)]
enum Trouble {
    Passing(String),
    /// This source has no sound copy of it.
    Damaged(String),
    Lasting(String),
}

impl Trouble {
    fn text(&self) -> &str {
        let (Self::Passing(text) | Self::Damaged(text) | Self::Lasting(text)) = self;
        text
    }
}

/// Of our own disk.
impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        Self::Lasting(error.to_string())
    }
}

impl From<BucketError> for Trouble {
    fn from(error: BucketError) -> Self {
        match error {
            BucketError::Passing(why) => Self::Passing(why),
            BucketError::Missing(why) | BucketError::Spoiled(why) => Self::Damaged(why),
            BucketError::Forbidden(why) | BucketError::Lasting(why) => Self::Lasting(why),
        }
    }
}

/// How far one transfer has got, and whether it is still wanted.
#[derive(Default)]
struct Progress {
    is_cancelled: AtomicBool,
    bytes: AtomicU64,
    total_bytes: AtomicU64,
    /// Its last try failed in a way that waiting will not mend.
    is_hopeless: AtomicBool,
}

impl Progress {
    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    fn expect(&self, bytes: u64) {
        self.total_bytes.store(self.fetched().bytes.saturating_add(bytes), Ordering::Relaxed);
    }

    fn advance(&self, bytes: u64) -> Result<(), Trouble> {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        if self.is_cancelled() { Err(Trouble::Passing("it was called off".into())) } else { Ok(()) }
    }

    fn fetched(&self) -> Fetched {
        Fetched {
            bytes: self.bytes.load(Ordering::Relaxed),
            total_bytes: self.total_bytes.load(Ordering::Relaxed),
        }
    }
}

/// In a pod with no free core, this thread and those that it starts get about a tenth of one.
fn give_way_to_training() {
    // On Linux it applies only to the calling thread.
    let _ = rustix::process::nice(10);
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

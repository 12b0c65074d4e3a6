//! The thread that looks at `--checkpoint-dir` during an attempt. One machine of each disk has it.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use paceline_core::checkpoint::watch::Look;
use paceline_model::trainers::Trainers;

use super::folder::Folders;
use super::own_folder::OwnFolder;
use super::versions::{Versions, Way};
use super::{Progress, give_way_to_training, lock, look};

/// The pause between two looks, and how many times a look's own time it is at the least: during a save, and otherwise.
const BUSY: (Duration, u32) = (Duration::from_millis(10), 10);
const IDLE: (Duration, u32) = (Duration::from_millis(50), 200);
const LARGE_BYTES: u64 = 32 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const BETWEEN_SIGNS_OF_LIFE: Duration = Duration::from_secs(5);
/// For a script to remove the whole folder. After that, it has only removed a file of ours.
const LONGEST_REMOVAL: Duration = Duration::from_secs(10);
/// Each costs a listing of the versions.
const CHECKED_KEEPS: usize = 8;

/// Our files. A script that removes the whole folder, as Keras does at its end, fails if one comes or goes meanwhile.
struct Census {
    records: Vec<PathBuf>,
    versions: BTreeSet<String>,
}

impl Census {
    fn take(own_folder: &OwnFolder) -> Self {
        let records =
            super::folder::RECORDS.map(|it| own_folder.path(it)).into_iter().filter(|it| it.exists());
        Self { records: records.collect(), versions: Versions::new(own_folder).names() }
    }

    fn has_lost_a_record(&self) -> bool {
        !self.records.iter().all(|it| it.exists())
    }

    fn has_lost_any(&self, versions: &Versions) -> bool {
        self.has_lost_a_record() || !self.versions.is_subset(&versions.names())
    }
}

/// Until the script writes in a folder that has nothing of ours.
fn sit_out_a_removal(own_folder: &OwnFolder, last: &Look, progress: &Progress) {
    let began = Instant::now();
    while !progress.is_cancelled() && (began.elapsed() < LONGEST_REMOVAL || !own_folder.root.exists()) {
        let is_new = |(name, file): (String, _)| !name.ends_with('/') && last.files.get(&name) != Some(&file);
        if !own_folder.path("").exists()
            && look::list(&own_folder.root).is_ok_and(|it| it.into_iter().any(is_new))
        {
            return;
        }
        std::thread::sleep(IDLE.0);
    }
}

/// A thread that has given way cannot take its priority back, and a late look misses a save.
fn in_the_background_if(is_long: bool, work: impl Fn() -> io::Result<()> + Sync) -> io::Result<()> {
    if !is_long {
        return work();
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("keep".into()).spawn_scoped(scope, || {
            give_way_to_training();
            work()
        });
        thread?.join().unwrap_or(Err(io::ErrorKind::Other.into()))
    })
}

/// Returns when it is called off. `tell` hears that the inventory may have changed.
pub(super) fn run(
    folders: &Mutex<Folders>,
    trainers: &dyn Fn() -> Trainers,
    progress: &Progress,
    tell: impl Fn(),
) {
    let Some((own_folder, resumed_at)) = lock(folders).watched_folder() else { return };
    let (versions, mut last, mut signed_at) = (Versions::new(&own_folder), Look::default(), None::<Instant>);
    // On a busy machine, a look takes far longer than it costs.
    let mut costs = [Duration::ZERO; 4];
    // Once it is called off, the attempt's end is another thread's to judge.
    let folders = || Some(lock(folders)).filter(|_| !progress.is_cancelled());
    let mut census = Census::take(&own_folder);
    loop {
        let began = Instant::now();
        let look = look::take(&own_folder.root, &last, trainers, resumed_at);
        let Some(mut held) = folders() else { return };
        if census.has_lost_any(&versions) {
            drop(held);
            sit_out_a_removal(&own_folder, &last, progress);
            (census, signed_at) = (Census::take(&own_folder), None);
            continue;
        }
        let seen = look.inspect(|it| last = it.clone()).map(|it| held.see(it));
        let seen =
            seen.map_err(|error| held.warn_once(format!("--checkpoint-dir is not watched, as {error}")));
        let seen = seen.unwrap_or_default();
        drop(held);
        costs.rotate_right(1);
        costs[0] = began.elapsed();
        let is_time_to_sign = signed_at.is_none_or(|at| at.elapsed() >= BETWEEN_SIGNS_OF_LIFE);
        if is_time_to_sign && !census.has_lost_a_record() {
            signed_at = Some(Instant::now());
            super::folder::sign_life(&own_folder);
        }
        if (seen.has_written || is_time_to_sign) && !census.has_lost_a_record() {
            census = Census::take(&own_folder);
        }
        seen.has_news.then(&tell);
        for (left, (name, file, way)) in seen.to_keep.iter().rev().enumerate().rev() {
            // The largest come last.
            let is_being_removed = || left < CHECKED_KEEPS && census.has_lost_any(&versions);
            if is_being_removed() {
                break;
            }
            let keep = || versions.keep(name, *file, *way, progress, is_being_removed);
            let Err(error) = in_the_background_if(file.size > LARGE_BYTES, keep) else { continue };
            let Some(mut held) = folders() else { return };
            match error.kind() {
                io::ErrorKind::Interrupted => held.drop_draft(),
                // Where nothing can be renamed, nothing can be put back either.
                io::ErrorKind::Unsupported => {}
                // It was there before the run, and may be no checkpoint at all.
                io::ErrorKind::StorageFull if *way != Way::Copy(2) => {}
                _ => held.warn_once(format!("cannot keep a copy of the last checkpoint, so a kill during the next save may leave none: {error}")),
            }
        }
        if !seen.to_keep.is_empty() {
            census.versions.extend(versions.names());
        }
        let (least, times) = if seen.is_busy { BUSY } else { IDLE };
        if seen.to_keep.is_empty() {
            std::thread::sleep(
                (costs.into_iter().min().unwrap_or_default() * times).clamp(least, LONGEST_PAUSE),
            );
        }
    }
}

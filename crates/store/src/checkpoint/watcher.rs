//! The thread that looks at `--checkpoint-dir` during an attempt. One machine of each disk has it.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use paceline_core::checkpoint::watch::Look;
use paceline_model::trainers::Trainers;

use super::folder::Folders;
use super::versions::{Versions, Way};
use super::{Progress, give_way_to_training, lock, look};

/// The pause between two looks, and how many times a look's own time it is at the least: during a save, and otherwise.
const BUSY: (Duration, u32) = (Duration::from_millis(10), 10);
const IDLE: (Duration, u32) = (Duration::from_millis(50), 200);
const LARGE_BYTES: u64 = 32 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const BETWEEN_SIGNS_OF_LIFE: Duration = Duration::from_secs(5);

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
    loop {
        if signed_at.is_none_or(|at| at.elapsed() >= BETWEEN_SIGNS_OF_LIFE) {
            signed_at = Some(Instant::now());
            super::folder::sign_life(&own_folder);
        }
        let began = Instant::now();
        let look = look::take(&own_folder.root, &last, trainers, resumed_at);
        let Some(mut held) = folders() else { return };
        let seen = look.inspect(|it| last = it.clone()).map(|it| held.see(it));
        let seen =
            seen.map_err(|error| held.warn_once(format!("--checkpoint-dir is not watched, as {error}")));
        let seen = seen.unwrap_or_default();
        drop(held);
        costs.rotate_right(1);
        costs[0] = began.elapsed();
        seen.has_news.then(&tell);
        for (name, file, way) in &seen.to_keep {
            let Err(error) =
                in_the_background_if(file.size > LARGE_BYTES, || versions.keep(name, *file, *way, progress))
            else {
                continue;
            };
            let Some(mut held) = folders() else { return };
            match error.kind() {
                io::ErrorKind::Interrupted => held.drop_draft(),
                // It was there before the run, and may be no checkpoint at all.
                io::ErrorKind::StorageFull if *way != Way::Copy(2) => {}
                _ => held.warn_once(format!("cannot keep a copy of the last checkpoint, so a kill during the next save may leave none: {error}")),
            }
        }
        let (least, times) = if seen.is_busy { BUSY } else { IDLE };
        if seen.to_keep.is_empty() {
            std::thread::sleep(
                (costs.into_iter().min().unwrap_or_default() * times).clamp(least, LONGEST_PAUSE),
            );
        }
    }
}

//! Files that a script writes by other means just before its checkpoint, such as a `state.json`.
//!
//! If the checkpoint's write is cut off, the hook has kept the old one. It then loads, though it is behind them.

use std::path::{Path, PathBuf};

use super::evidence::{Disk, OURS};
use super::journal::{Save, Write};

/// A file's date may lag so many nanoseconds behind the clock.
const TICK: u64 = 10_000_000;
const COUNTER_BYTES: u64 = 4096;
/// What scripts call their place in the training.
const COUNTERS: [&str; 9] =
    ["step", "global_step", "epoch", "last_epoch", "iter", "iter_num", "iteration", "it", "num_updates"];

impl Save {
    /// Those in its folder and the one above, from between the last step and a write that never returned.
    pub(super) fn written_before(&self, write: &Write, disk: &impl Disk) -> Vec<PathBuf> {
        let is_cut_off =
            write.stepped_at > 0 && !write.has_returned(disk) && self.folder_around(&write.path).is_none();
        let Some(was) = write.was.filter(|_| is_cut_off) else { return Vec::new() };
        let lag = TICK.min(write.stepped_at.saturating_sub(was) / 2);
        let dates = write.stepped_at - lag..self.at.saturating_add(1).saturating_mul(1_000_000);
        let folders = write.path.ancestors().skip(1).take(2);
        let paths = folders.flat_map(|folder| {
            disk.names(folder).into_iter().filter(|it| !it.starts_with(OURS)).map(|it| folder.join(it))
        });
        let is_unseen = |path: &PathBuf| self.writes.iter().all(|it| it.path != *path);
        paths.filter(is_unseen).filter(|path| disk.date(path).is_some_and(|it| dates.contains(&it))).collect()
    }
}

/// Whether it tells one step or epoch. A history or a log tells many, and does no harm by being ahead.
pub(super) fn is_a_counter(path: &Path, disk: &impl Disk) -> bool {
    let text = String::from_utf8(disk.read(path, 0, COUNTER_BYTES)).unwrap_or_default().to_lowercase();
    let words = Vec::from_iter(
        text.split(|it: char| it.is_whitespace() || "\"':=,{}".contains(it)).filter(|it| !it.is_empty()),
    );
    let is_whole_number = |word: &str| word.parse::<u64>().is_ok();
    let numbers_of = |name: &str| {
        words
            .windows(2)
            .filter(|it| matches!(it, [key, value] if *key == name && is_whole_number(value)))
            .count()
    };
    matches!(*words, [only] if is_whole_number(only)) || COUNTERS.map(numbers_of).into_iter().max() == Some(1)
}

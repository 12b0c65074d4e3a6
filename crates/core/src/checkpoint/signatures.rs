//! What a file's date tells of its save, where the journal has gone with its machine. fence.py signs the dates.

use std::path::{Path, PathBuf};

use paceline_model::checkpoint::SaveId;
use paceline_model::{Ledger, RunId};

use super::evidence::{Disk, OURS, earlier_siblings, name_of, numbers};

/// As in fence.py.
const DIGITS: u64 = 100_000;
const FIRST: u64 = 73_100;
const ATTEMPTS: u64 = 64;
/// How many attempts may have failed for other reasons since the machine was lost.
const ATTEMPTS_SINCE: u32 = 4;

/// A new run's id, changed so that its signatures go on from the former run's. By chance they might be the same.
pub(crate) fn signing_after(former: Option<&Ledger>, RunId(new): RunId) -> RunId {
    let next = former.and_then(|it| Some(it.run?.0.wrapping_add(it.attempts.into()) % ATTEMPTS));
    RunId(next.map_or(new, |next| new - new % ATTEMPTS + next))
}

pub(super) struct Signature {
    date: u64,
    number: u64,
    /// Its save has only half of its usual pair, and the script has not gone on since.
    is_short: bool,
}

impl Signature {
    fn of(path: &Path, disk: &impl Disk) -> Option<Self> {
        let date = disk.date(path)?;
        let number = (date % DIGITS).checked_sub(FIRST).filter(|it| *it < 2 * ATTEMPTS)?;
        Some(Self { date, number: number % ATTEMPTS, is_short: number >= ATTEMPTS })
    }

    fn is_of_an_attempt_before(&self, next: SaveId) -> bool {
        (next.attempt.saturating_sub(ATTEMPTS_SINCE)..next.attempt)
            .any(|attempt| (u64::from(next.run) + u64::from(attempt)) % ATTEMPTS == self.number)
    }
}

/// Whether the save that wrote `new` was short of a file, and `old` is still from an earlier save.
pub(super) fn are_of_two_saves(new: &Path, old: &Path, disk: &impl Disk) -> bool {
    let signatures = Signature::of(new, disk).zip(Signature::of(old, disk));
    new.parent() == old.parent()
        && signatures.is_some_and(|(new, old)| {
            new.is_short && !old.is_short && old.date < new.date.saturating_sub(DIGITS)
        })
}

/// What this run's save created before it was cut short of `file`, which the attempt `next` has found missing or corrupt.
pub(super) fn created_without(file: &Path, next: SaveId, disk: &impl Disk) -> Vec<PathBuf> {
    let signature = |it: &Path| Signature::of(it, disk).filter(|it| it.is_of_an_attempt_before(next));
    let is_short = |it: &PathBuf| signature(it).is_some_and(|it| it.is_short);
    let (folder, own) = (file.parent().unwrap_or(file), numbers(&name_of(file)));
    let mut paths = Vec::from_iter(disk.names(folder).iter().map(|it| folder.join(it)));
    // A draft is better evidence, and may be of another run that is still at work.
    if Signature::of(file, disk).is_some() || paths.iter().any(|it| name_of(it).contains(&format!("{OURS}-")))
    {
        return Vec::new();
    }
    paths.retain(|it| Signature::of(it, disk).is_some());
    if !paths.is_empty() && paths.iter().all(is_short) && !earlier_siblings(disk, folder).is_empty() {
        return vec![folder.into()];
    }
    // The hook signs a file once its write has returned.
    let is_of_a_series = earlier_siblings(disk, file).first().and_then(|it| signature(it)).is_some();
    paths.retain(|it| is_short(it) && numbers(&name_of(it)) == own);
    paths.into_iter().chain([file.into()]).filter(|_| is_of_a_series).collect()
}

//! What machines know of the script's checkpoints, and what they are told to do about them.
//!
//! It is all numbers and addresses, but for the one path that `--resume-args` needs.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Ledger;
pub use crate::checkpoint_status::{CheckpointStatus, checkpoint_of};

/// Names all that the ranks save at one step. Later ones are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SaveId {
    /// Puts a run after those whose checkpoints it found.
    pub generation: u32,
    pub attempt: u32,
    /// Grows with the attempt's steps, alike on every rank.
    pub count: u64,
    /// Tells apart two runs that use one folder.
    pub run: u32,
    /// Tells apart two groups of one run that were cut off from each other, and made attempts of one number.
    #[serde(default)]
    pub branch: u16,
}

impl SaveId {
    /// The least of the ledger's latest attempt, which has this store.
    pub fn first_of(ledger: &Ledger, store: SocketAddr) -> Self {
        let branch = store
            .to_string()
            .bytes()
            .fold(0, |sum: u16, byte| sum.wrapping_mul(251).wrapping_add(byte.into()));
        let (generation, attempt) = (ledger.checkpoints.generation, ledger.attempt().unwrap_or(0));
        Self { generation, attempt, count: 0, run: ledger.run.map_or(0, |run| run.0 as u32), branch }
    }

    pub fn is_of_the_attempt_of(self, other: Self) -> bool {
        Self { count: other.count, ..self } == other
    }
}

impl fmt::Display for SaveId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}-{:08x}{:04x}", self.generation, self.attempt, self.count, self.run, self.branch)
    }
}

impl FromStr for SaveId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let read = || {
            let [generation, attempt, count, run] = *Vec::from_iter(text.split('-')) else { return None };
            let (run, branch) = run.split_at_checked(8)?;
            Some(Self {
                generation: generation.parse().ok()?,
                attempt: attempt.parse().ok()?,
                count: count.parse().ok()?,
                run: u32::from_str_radix(run, 16).ok()?,
                branch: u16::from_str_radix(branch, 16).ok()?,
            })
        };
        // So that a folder of the user's, such as 2026-12-29-1, is never taken for ours.
        read().filter(|id| id.to_string() == text).ok_or(())
    }
}

/// A set of ranks or parts, as sorted runs that do not touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Numbers(Vec<Range<u32>>);

impl Numbers {
    pub fn of_runs(runs: impl IntoIterator<Item = Range<u32>>) -> Self {
        let mut sorted = Vec::from_iter(runs.into_iter().filter(|run| !run.is_empty()));
        sorted.sort_unstable_by_key(|run| run.start);
        sorted.dedup_by(|next, run| {
            let touches = next.start <= run.end;
            run.end = if touches { run.end.max(next.end) } else { run.end };
            touches
        });
        Self(sorted)
    }

    pub fn runs(&self) -> impl Iterator<Item = Range<u32>> {
        self.0.iter().cloned()
    }

    pub fn size(&self) -> u32 {
        self.runs().map(|run| run.end - run.start).sum()
    }

    pub fn includes(&self, other: &Self) -> bool {
        other.runs().all(|its| self.runs().any(|run| run.start <= its.start && its.end <= run.end))
    }
}

impl FromIterator<u32> for Numbers {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        Self::of_runs(numbers.into_iter().map(|number| number..number.saturating_add(1)))
    }
}

/// A save, as the records on one machine's disk show it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Save {
    pub id: SaveId,
    pub step: u64,
    /// In milliseconds since this agent started.
    pub at: i64,
    /// The same for saves whose paths differ only in their numbers.
    pub series: u64,
    /// The ranks that began it and have not returned, and those that have.
    pub unfinished: Numbers,
    pub returned: Numbers,
    /// How many must return, if its writer says.
    pub ranks: u32,
    /// Its writer's last collective, or its files, show that all have returned.
    pub is_proven: bool,
    /// Its ranks were on several disks.
    pub is_spread: bool,
    /// A survivor wrote all of it, so any other disk's part has only older files.
    pub is_alone: bool,
}

/// Parts of a checkpoint that are kept apart from the script's files. A part is what one disk had.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    pub id: SaveId,
    pub step: u64,
    pub parts: Numbers,
    pub total: u32,
    /// Its first part does not load alone.
    pub is_sharded: bool,
}

/// `--checkpoint-dir` on one machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Folder {
    /// The same on machines that share the folder.
    pub disk: u64,
    /// Where it serves its parts. 0 without a token.
    pub port: u16,
    pub copies: u32,
    pub has_bucket: bool,
}

/// A checkpoint that a rank could not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage {
    pub id: SaveId,
    /// The script would find the one before, if this one were set aside.
    pub has_earlier: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restored {
    pub round: u64,
    /// No source had a sound copy of some part.
    pub is_damaged: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// It was taken when all attempts before this one had ended.
    pub for_attempt: Option<u32>,
    pub folder: Option<Folder>,
    /// The latest few, as are the holdings.
    pub saves: Vec<Save>,
    pub held: Vec<Holding>,
    /// This disk has had no save since, so this is also its part of the attempt's later checkpoints.
    pub unchanged: Option<Holding>,
    /// `None` if the bucket could not be asked.
    pub uploaded: Option<Vec<Holding>>,
    pub damage: Option<Damage>,
    /// Since an earlier run, the user has removed or replaced its checkpoint.
    pub is_reset: bool,
    pub restored: Option<Restored>,
    /// Its copy keeps failing, so nobody should stay for it.
    pub cannot_copy: bool,
    /// The last [`Copying::pinned`] that this disk was told, in this run or an earlier one.
    pub pinned: Option<SaveId>,
    /// The store's answer, once an upload has been refused for good or has got nowhere for `--stage-timeout`.
    pub upload_trouble: Option<(SaveId, String)>,
    /// Why there is no snapshot of what the job has last written in the folder.
    pub snapshot_trouble: Option<String>,
    /// With `--resume-args`, as of its last restore. It is relative to `--checkpoint-dir`, or else to the working folder.
    pub resume_path: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskTask {
    /// Before an attempt, and only when no machine has processes.
    Restore(Restore),
    Copy(Copying),
}

/// Make the chosen checkpoint the newest that the script will find.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restore {
    pub round: u64,
    /// With its step. Later saves are set aside.
    pub choice: Option<(SaveId, u64)>,
    /// The coming attempt's least id. A machine that acts late must not touch what that saves.
    pub before: SaveId,
    /// Of the machines that share a folder, one acts for all.
    pub acts: bool,
    /// One for each part. Empty if the files are in place.
    pub sources: Vec<Source>,
    /// This disk's part in the coming attempt, and how many disks there are.
    pub part: u32,
    pub disks: u32,
    /// Whether the coming attempt's checkpoints will be copied or uploaded.
    pub holds: bool,
    /// Other disks' parts are left out of `sources`, so a file that the script misses proves nothing of the save.
    pub is_partial: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    pub part: u32,
    pub peers: Vec<SocketAddr>,
    pub is_in_bucket: bool,
    /// The part is lost, and that of this earlier checkpoint takes its place. The least id stands for no files.
    pub stand_in: Option<SaveId>,
}

/// For the background.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Copying {
    pub fetch: Option<(SaveId, Vec<Source>)>,
    /// With the parts.
    pub upload: Option<(SaveId, Vec<u32>)>,
    /// The last two that have all their copies. A coordinator that has yet to hear from every machine may know of none.
    pub safe: Vec<SaveId>,
    /// Those that are on their way, or about to be restored.
    pub wanted: Vec<SaveId>,
    /// The last from before a bad loss, which the disks and the bucket keep until another takes its place.
    pub pinned: Option<SaveId>,
}

/// Which of its parts a disk may drop.
#[derive(Clone, Debug, Default)]
pub struct Retention {
    /// The last that it was told of, or what it held after a restore. Until then it drops nothing.
    safe: Option<Vec<SaveId>>,
    wanted: Vec<SaveId>,
    pub pinned: Option<SaveId>,
}

impl Retention {
    /// A coordinator may be about to choose one of a disk's latest.
    const LATEST_KEPT: usize = 2;

    pub fn follow(&mut self, copying: &Copying) {
        (self.wanted, self.pinned) = (copying.wanted.clone(), copying.pinned.or(self.pinned));
        if !copying.safe.is_empty() {
            self.safe = Some(copying.safe.clone());
        }
    }

    /// `held` has the oldest first, here and below.
    pub fn restored(&mut self, held: &[SaveId]) {
        self.safe = Some(held.iter().rev().take(Self::LATEST_KEPT).copied().collect());
    }

    pub fn named(&self) -> impl Iterator<Item = SaveId> {
        self.safe.iter().flatten().chain(&self.wanted).copied()
    }

    pub fn keeps(&self, held: &[SaveId], id: SaveId) -> bool {
        self.safe.is_none()
            || self.pinned == Some(id)
            || self.named().chain(held.iter().rev().take(Self::LATEST_KEPT).copied()).any(|it| it == id)
    }
}

/// What the ledger remembers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lineage {
    pub generation: u32,
    /// The damaged checkpoint that this run has fallen back from.
    pub rejected: Option<SaveId>,
    /// The step that the latest attempt was given, if its restore was partial.
    pub partial_step: Option<u64>,
    /// The attempt for which a partial restore was not enough. Its saves do not count, and no other is tried.
    pub failed_trial: Option<u32>,
}

/// How it is known where a rank resumes. Only steps with one basis can be compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// By Adam's count, or by a number in a file. The script may have passed on another.
    #[default]
    Inferred,
    Framework,
    /// It restored its state from a file that it wrote at that step, in a series that all ranks saved together.
    OwnFile,
}

/// The step that a rank resumed from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Resume {
    pub basis: Basis,
    pub step: u64,
    pub rank: u32,
    /// Sums up weights that DDP keeps alike, after the first step. 0 if there are none.
    pub replica: u32,
}

/// For each basis, the lowest and the highest of these.
pub fn extremes(known: &[[Resume; 2]], more: impl IntoIterator<Item = Resume>) -> Vec<[Resume; 2]> {
    let mut all = Vec::from_iter(known.iter().flatten().copied().chain(more));
    all.sort_unstable();
    all.chunk_by(|a, b| a.basis == b.basis).filter_map(|its| Some([*its.first()?, *its.last()?])).collect()
}

/// A process that waits, before its first step, to hear whether it may train on from what it has loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Review {
    pub pid: u32,
    pub rank: u32,
    /// How many Pythons of its rank have trained before it.
    pub place: u32,
    pub has_peers: bool,
    pub has_loaded: bool,
    /// Where it begins by the script's own count, or 0.
    pub step: u64,
}

/// Paths that differ only in their numbers, as one checkpoint's from the next's, have the same series.
pub fn series(path: impl AsRef<Path>) -> String {
    let text = path.as_ref().to_string_lossy();
    let mut marks = Vec::from_iter(text.chars().map(|c| if c.is_ascii_digit() { '#' } else { c }));
    marks.dedup_by(|a, b| (*a, *b) == ('#', '#'));
    marks.into_iter().collect()
}

/// FNV-1a, which is the same in every release.
pub fn fingerprint(path: impl AsRef<Path>) -> u64 {
    let bytes = path.as_ref().as_os_str().as_encoded_bytes().iter();
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3))
}

/// A file that a rank failed to load before its first step. The agent that saw it saved may be another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unreadable {
    /// The fingerprints of its path, and of the folders above it.
    pub places: [u64; 4],
    pub series: u64,
    /// Otherwise it is truncated or corrupt.
    pub is_missing: bool,
}

impl Unreadable {
    pub fn new(path: &Path, is_missing: bool) -> Self {
        let mut above = path.ancestors().map(fingerprint);
        let places = std::array::from_fn(|_| above.next().unwrap_or(0));
        Self { places, series: fingerprint(series(path)), is_missing }
    }

    pub fn is_within(&self, path: &Path) -> bool {
        self.places.contains(&fingerprint(path))
    }

    pub fn is_beside(&self, path: &Path) -> bool {
        path.parent().is_some_and(|folder| self.places[1] == fingerprint(folder))
    }

    pub fn is_of_the_series_of(&self, path: &Path) -> bool {
        self.series == fingerprint(series(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_spelling_is_an_id() {
        let id = SaveId { generation: 1, attempt: 2, count: 640, run: 0xab, branch: 0xc };
        assert_eq!("1-2-640-000000ab000c".parse(), Ok(id));
        assert!(
            ["2026-12-29-1", "1-2-640", "+1-2-640-000000ab000c", ""]
                .iter()
                .all(|it| it.parse::<SaveId>().is_err())
        );
    }

    #[test]
    fn runs_that_touch_or_overlap_become_one() {
        let all = Numbers::of_runs([4..6, 0..2, 2..3, 5..9, 1..2]);
        assert_eq!((Vec::from_iter(all.runs()), all.size()), (vec![0..3, 4..9], 8));
        assert!(all.includes(&Numbers::from_iter([0, 8])) && !all.includes(&Numbers::from_iter([2, 3])));
    }
}

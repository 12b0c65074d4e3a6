//! What the ranks have saved and loaded, as the hook's journal.py has it, and whether each save is complete.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use paceline_model::checkpoint::{self, Numbers, SaveId, Unreadable, fingerprint, series};
use serde::{Deserialize, Serialize};

use super::evidence::Disk;

/// Of each rank in one save. A script that writes more is making data.
const WRITES_KEPT: usize = 256;
/// Of complete saves, whatever their series.
const SAVES_KEPT: usize = 8;
/// The journal shows when a save began, and a large one may go on for an hour.
const LONGEST_SAVE_MILLIS: u64 = 3_600_000;

/// One line. Dates are in nanoseconds since 1970, by the file system's clock.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Entry {
    Begins {
        count: u64,
        step: u64,
        at: u64,
        #[serde(flatten)]
        write: Box<Write>,
    },
    Ends {
        count: u64,
        call: u64,
        has_raised: bool,
        date: Option<u64>,
    },
    /// A folder.
    Makes {
        count: u64,
        path: PathBuf,
    },
    Holds {
        count: u64,
        path: PathBuf,
        held: PathBuf,
        /// The script is about to rename another file to that path.
        #[serde(default)]
        for_a_rename: bool,
    },
    /// A file that the script opens itself, and so will empty before the hook can hold it.
    Copies {
        count: u64,
        path: PathBuf,
        held: PathBuf,
    },
    Renames {
        count: u64,
        from: PathBuf,
        to: PathBuf,
        was: Option<u64>,
    },
    Prefers {
        count: u64,
        best: Vec<PathBuf>,
    },
    /// This rank has made a step since.
    Passes {
        count: u64,
    },
    /// This rank has died of an exception since, and was not killed.
    Raises {
        count: u64,
    },
    /// Before its first step. Each file has what was restored from it: "weights" or "state".
    Loads {
        files: BTreeMap<PathBuf, BTreeSet<String>>,
        unreadable: Option<(PathBuf, bool)>,
    },
    /// It has made its first step.
    Trains,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Open,
    Raised,
    Returned,
}

/// What a framework says of a call of its own that writes a folder.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Declared {
    /// How many must make the call, where it says.
    pub ranks: u32,
    /// No rank returns before all have written.
    pub is_collective: bool,
    pub is_sharded: bool,
    /// A file that is written once all ranks are through, with its date before the call.
    pub marker: Option<(PathBuf, Option<u64>)>,
    /// The names of rank 0's last file, and of each rank's with `#` for the rank.
    pub last: String,
    pub each: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Write {
    pub rank: u32,
    pub call: u64,
    pub path: PathBuf,
    pub outcome: Outcome,
    /// The date of what was there before, and the file's own at the end.
    pub was: Option<u64>,
    pub date: Option<u64>,
    /// How many of the folders above it were made for this save.
    pub made: usize,
    /// The date of the step before, if the writer alone would have torn the old file. Otherwise 0.
    pub stepped_at: u64,
    /// Its name until it is whole. Absent if it is written in place.
    pub draft: Option<String>,
    /// Its writer says that it is a checkpoint by itself.
    pub is_whole: bool,
    /// A survivor of a fault makes it for all ranks.
    pub is_alone: bool,
    pub declared: Option<Declared>,
}

/// All that the ranks wrote between two steps.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Save {
    pub step: u64,
    /// In milliseconds since 1970.
    pub at: u64,
    pub writes: Vec<Write>,
    /// By the path that it replaced, where the hook holds the old file.
    pub held: BTreeMap<PathBuf, PathBuf>,
    /// The held paths whose rename has not returned, each with its rank.
    pub renaming: BTreeSet<(u32, PathBuf)>,
    /// By path, where the hook has a copy of what this save wrote.
    pub copies: BTreeMap<PathBuf, PathBuf>,
    /// The ranks that have made a step since.
    pub passed: BTreeSet<u32>,
    /// Earlier checkpoints that the script will load again.
    pub best: Vec<PathBuf>,
    /// Notes of ours in its folders, left by calls that never returned.
    pub notes: BTreeSet<PathBuf>,
    pub is_proven: bool,
    /// The script went on to an error of its own, so it may well have saved all that it meant to.
    pub ends_in_an_error: bool,
    /// Its ranks were on several disks.
    pub is_spread: bool,
    /// A restore has dealt with it. It then says whether the coordinator held it to be incomplete.
    pub is_settled: bool,
    pub is_doubted: bool,
    /// A later attempt has trained with it in place.
    pub is_followed: bool,
    /// A load has shown it to be incomplete.
    pub is_refuted: bool,
}

/// By rank and path, what was restored from each file.
pub(super) type Loads = BTreeMap<(u32, PathBuf), BTreeSet<String>>;

#[derive(Clone, Debug, Default)]
pub struct Journal {
    pub saves: BTreeMap<SaveId, Save>,
    /// Of the last few attempts, each by its least id.
    pub(super) loads: BTreeMap<SaveId, Loads>,
    /// The last folders that the script made, if no step has followed.
    pub(super) made: VecDeque<(SaveId, PathBuf)>,
    /// Since the last restore.
    pub unreadable: Vec<(PathBuf, bool)>,
    pub(super) unreadable_elsewhere: Option<Unreadable>,
    /// By series, the step of the latest file that has been copied away.
    pub(super) kept: BTreeMap<(u32, String), u64>,
}

impl Write {
    pub fn draft_path(&self) -> Option<PathBuf> {
        self.draft.as_ref().map(|name| self.path.with_file_name(name))
    }

    /// A kill may have come between the draft's rename and the journal's line.
    pub(super) fn has_returned(&self, disk: &impl Disk) -> bool {
        let is_in_place = |draft: PathBuf| {
            !disk.has(&draft) && disk.date(&self.path).is_some_and(|it| Some(it) != self.was)
        };
        match (self.outcome, &self.declared) {
            (Outcome::Returned, _) => true,
            (_, Some(Declared { marker: Some((marker, before)), .. })) => {
                disk.date_and_size(marker).is_some_and(|(date, size)| Some(date) != *before && size > 0)
            }
            (outcome, _) => outcome == Outcome::Open && self.draft_path().is_some_and(is_in_place),
        }
    }

    /// `None` where its writer names no files.
    pub(super) fn has_all_files(&self, disk: &impl Disk) -> Option<bool> {
        let Declared { ranks, last, each, .. } = self.declared.as_ref().filter(|it| !it.last.is_empty())?;
        let ranks = (0..*ranks).filter(|_| !each.is_empty()).map(|rank| each.replace('#', &rank.to_string()));
        Some([last.clone()].into_iter().chain(ranks).all(|name| disk.has(&self.path.join(name))))
    }
}

impl Save {
    pub fn ranks(&self) -> BTreeSet<u32> {
        self.writes.iter().map(|it| it.rank).collect()
    }

    pub fn has_open_writes(&self) -> bool {
        self.writes.iter().any(|it| it.outcome == Outcome::Open)
    }

    /// No rank speaks for another, as on a GPU its host runs ahead of theirs.
    pub fn is_passed(&self) -> bool {
        !self.has_open_writes() && self.passed.is_superset(&self.ranks())
    }

    fn declared(&self) -> impl Iterator<Item = &Declared> {
        self.writes.iter().filter_map(|it| it.declared.as_ref())
    }

    pub fn is_sharded(&self) -> bool {
        self.declared().any(|it| it.is_sharded)
    }

    /// Whether every rank that its writer needs has been seen here.
    pub fn has_all_ranks(&self) -> bool {
        self.is_proven || self.declared().all(|it| self.ranks().len() >= it.ranks as usize)
    }

    /// An error that the script has got over fails no save, and nor does a file that is a checkpoint by itself.
    pub fn unfinished(&self, disk: &impl Disk) -> BTreeSet<u32> {
        let counts = |write: &&Write| match write.outcome {
            _ if self.is_refuted => true,
            Outcome::Raised if write.declared.is_none() || self.passed.contains(&write.rank) => false,
            _ if write.is_whole && self.writes.iter().any(|it| it.is_whole && it.has_returned(disk)) => false,
            _ => !write.has_returned(disk),
        };
        self.writes.iter().filter(counts).map(|it| it.rank).collect()
    }

    /// Whether somebody has removed or replaced what it saved. Ask only of a folder's newest save.
    pub fn is_outdated(&self, disk: &impl Disk) -> bool {
        let mut outermost = self
            .writes
            .iter()
            .filter(|it| self.folder_around(&it.path).is_none_or(|folder| folder.path == it.path));
        if !self.unfinished(disk).is_empty() || !self.has_all_ranks() {
            let mut files = outermost.flat_map(|it| {
                disk.names(&it.path).into_iter().map(|name| it.path.join(name)).chain([it.path.clone()])
            });
            return files.any(|it| {
                disk.date(&it)
                    .is_some_and(|date| date / 1_000_000 > self.at.saturating_add(LONGEST_SAVE_MILLIS))
            });
        }
        let is_changed = |it: &Write| {
            disk.date(&it.path).is_none_or(|date| {
                !self.writes.iter().any(|own| own.path == it.path && own.date.is_none_or(|own| own == date))
            })
        };
        outermost.any(|it| it.outcome == Outcome::Returned && is_changed(it))
    }

    fn series(&self) -> u64 {
        let first = self.ranks().first().copied();
        let own = self.writes.iter().filter(|it| Some(it.rank) == first);
        fingerprint(Vec::from_iter(BTreeSet::from_iter(own.map(|it| series(&it.path)))).join("\n"))
    }

    fn add(&mut self, rank: u32, entry: Entry) {
        match entry {
            Entry::Begins { step, at, write, .. } => {
                (self.step, self.at) = (self.step.max(step), self.at.max(at));
                // A write may begin again, in place.
                self.writes.retain(|it| (it.rank, it.call, &it.path) != (rank, write.call, &write.path));
                self.writes.push(Write { rank, ..*write });
                self.passed.remove(&rank);
                if self.writes.iter().filter(|it| it.rank == rank).count() > WRITES_KEPT {
                    let is_spare =
                        |it: &Write| it.rank == rank && it.outcome != Outcome::Open && it.declared.is_none();
                    self.writes.iter().position(is_spare).map(|oldest| self.writes.remove(oldest));
                }
            }
            Entry::Ends { call, has_raised, date, .. } => {
                if let Some(write) = self.writes.iter_mut().rfind(|it| (it.rank, it.call) == (rank, call)) {
                    (write.outcome, write.date) =
                        (if has_raised { Outcome::Raised } else { Outcome::Returned }, date);
                }
            }
            Entry::Holds { path, held, for_a_rename, .. } => {
                self.renaming.extend(for_a_rename.then(|| (rank, path.clone())));
                self.held.insert(path, held);
            }
            Entry::Copies { path, held, .. } => _ = self.copies.insert(path, held),
            Entry::Renames { from, to, was, .. } => {
                self.renaming.remove(&(rank, to.clone()));
                for write in &mut self.writes {
                    match write.path.strip_prefix(&from).map(|rest| (rest.iter().count(), to.join(rest))) {
                        Ok((0, _)) => (write.path, write.was) = (to.clone(), was),
                        Ok((levels, path)) => {
                            (write.path, write.made) =
                                (path, write.made.max(levels * usize::from(was.is_none())))
                        }
                        Err(_) => {}
                    }
                }
            }
            Entry::Prefers { best, .. } => self.best = best,
            Entry::Passes { .. } => _ = self.passed.insert(rank),
            Entry::Raises { .. } => self.ends_in_an_error = true,
            Entry::Makes { .. } | Entry::Loads { .. } | Entry::Trains => {}
        }
    }
}

impl Journal {
    /// `first` is the least id of the attempt that wrote it.
    pub fn add(&mut self, first: SaveId, rank: u32, entry: Entry) {
        self.made.retain(|(id, _)| match entry {
            Entry::Passes { count } => *id != SaveId { count, ..first },
            Entry::Trains => *id >= first,
            _ => true,
        });
        match entry {
            Entry::Makes { count, path } => {
                self.made.push_front((SaveId { count, ..first }, path));
                self.made.truncate(SAVES_KEPT);
            }
            Entry::Loads { files, unreadable } => {
                let loads = self.loads.entry(first).or_default();
                loads.extend(files.into_iter().map(|(path, restored)| ((rank, path), restored)));
                self.unreadable.extend(unreadable);
                while self.loads.len() > SAVES_KEPT {
                    self.loads.pop_first();
                }
            }
            Entry::Trains => self.saves.range_mut(..first).for_each(|(_, save)| save.is_followed = true),
            Entry::Begins { count, .. } => {
                self.saves.entry(SaveId { count, ..first }).or_default().add(rank, entry)
            }
            Entry::Ends { count, .. }
            | Entry::Holds { count, .. }
            | Entry::Copies { count, .. }
            | Entry::Renames { count, .. }
            | Entry::Prefers { count, .. }
            | Entry::Raises { count }
            | Entry::Passes { count } => self
                .saves
                .get_mut(&SaveId { count, ..first })
                .into_iter()
                .for_each(|save| save.add(rank, entry.clone())),
        }
    }

    /// With what a restore has left of the earlier attempts' saves.
    pub fn begin_anew(&mut self, saves: Vec<(SaveId, Save)>) {
        (self.saves, self.unreadable, self.unreadable_elsewhere) =
            (saves.into_iter().collect(), Vec::new(), None);
    }

    /// Whether the run has saved in that file's folder, or beside that folder.
    pub fn is_saving_near(&self, file: &Path) -> bool {
        let around = file.ancestors().skip(1).take(2).last().unwrap_or(file);
        self.saves.values().flat_map(|it| &it.writes).any(|it| it.path.starts_with(around))
    }

    pub fn is_loaded_since(&self, id: SaveId, path: &Path) -> bool {
        self.loads.range(id..).flat_map(|(_, it)| it.keys()).any(|(_, it)| it == path)
    }

    /// Where this attempt has loaded from, and where a framework's call may have been cut off.
    pub fn folders_of_interest(&self, first: SaveId) -> BTreeSet<PathBuf> {
        let loaded = self.loads.get(&first).into_iter().flatten().map(|((_, path), _)| path);
        let loaded =
            loaded.chain(self.unreadable.iter().map(|(path, _)| path)).flat_map(|it| it.ancestors().take(2));
        let writes = self
            .saves
            .range(..=SaveId { count: u64::MAX, ..first })
            .flat_map(|(_, it)| it.writes.iter().filter(|_| !it.is_settled));
        loaded
            .chain(writes.filter(|it| it.declared.is_some()).map(|it| &*it.path))
            .map(Path::to_owned)
            .collect()
    }

    /// For the coordinator, the newest first. `started` is the agent's start, in milliseconds since 1970.
    pub fn summaries(&mut self, disk: &impl Disk, started: u64) -> impl Iterator<Item = checkpoint::Save> {
        self.saves.iter_mut().rev().map(move |(id, save)| {
            let unfinished = save.unfinished(disk);
            let is_shown = |write: &Write| match &write.declared {
                _ if write.is_alone => write.has_returned(disk),
                Some(declared) if declared.is_collective => write.has_returned(disk),
                _ => write.has_all_files(disk).unwrap_or(false),
            };
            save.is_proven = unfinished.is_empty() && (save.is_proven || save.writes.iter().any(is_shown));
            checkpoint::Save {
                id: *id,
                step: save.step,
                at: (save.at as i64).saturating_sub(started as i64),
                series: save.series(),
                returned: save.ranks().difference(&unfinished).copied().collect(),
                unfinished: Numbers::from_iter(unfinished),
                ranks: save.declared().map(|it| it.ranks).max().unwrap_or(0),
                is_proven: save.is_proven,
                is_spread: save.is_spread,
                is_alone: save.writes.iter().any(|it| it.is_alone),
            }
        })
    }

    /// The attempt's newest save, if that is later than `latest` and ready for a snapshot.
    ///
    /// `is_quiet`: no machine has processes, so no step will follow.
    pub fn ready_after(&self, latest: SaveId, is_quiet: bool, disk: &impl Disk) -> Option<(SaveId, &Save)> {
        let mut saves = self.saves.iter().rev().filter(|(id, _)| id.is_of_the_attempt_of(latest));
        let (id, newest) = saves.next().filter(|(id, _)| **id > latest)?;
        // A rank that saved last time may not have come to this save yet.
        let has_the_usual = saves.next().is_none_or(|(_, last)| newest.ranks().is_superset(&last.ranks()));
        let has_all = newest.is_spread || (newest.has_all_ranks() && (is_quiet || has_the_usual));
        let is_at_rest = self.after(latest).all(|(_, save)| save.unfinished(disk).is_empty());
        // The script may yet rename what it has saved, or point to it.
        (has_all && is_at_rest && (is_quiet || newest.is_passed())).then_some((*id, newest))
    }

    /// The later saves of that attempt.
    pub fn after(&self, id: SaveId) -> impl DoubleEndedIterator<Item = (&SaveId, &Save)> {
        self.saves.range(id..).filter(move |(later, _)| **later > id && later.is_of_the_attempt_of(id))
    }

    /// Keeps the last two saves of each series, and every save from `floor` on. Only the last keeps its held files.
    pub fn forget_old(&mut self, floor: Option<SaveId>) {
        let Some(newest) = self.saves.iter().rfind(|(_, it)| it.is_passed()).map(|(id, _)| *id) else {
            return;
        };
        let mut later = BTreeMap::<u64, usize>::new();
        for (id, mut save) in std::mem::take(&mut self.saves).into_iter().rev() {
            let is_needed = id > newest || (save.has_open_writes() && !save.is_settled);
            let (kept, place) = (
                later.values().map(|it| (*it).min(2)).sum::<usize>(),
                later.entry(save.series()).or_default(),
            );
            *place += usize::from(!is_needed);
            if *place > 1 && !is_needed {
                save.held.clear();
            }
            if is_needed || (*place <= 2 && kept < SAVES_KEPT) || floor.is_some_and(|floor| id >= floor) {
                self.saves.insert(id, save);
            }
        }
    }

    /// The paths of each earlier save, and those from which each attempt resumed, the newest first.
    pub(super) fn before(&self, id: SaveId) -> Vec<Vec<(u32, &Path)>> {
        let saves = self.saves.range(..id).map(|(id, save)| {
            let returned = save.writes.iter().filter(|it| it.outcome == Outcome::Returned);
            (id, Vec::from_iter(returned.map(|it| (it.rank, &*it.path))))
        });
        let loads = self
            .loads
            .range(..=id)
            .map(|(id, loads)| (id, loads.keys().map(|(rank, path)| (*rank, &**path)).collect()));
        let mut all = Vec::from_iter(loads.chain(saves));
        all.sort_by_key(|(id, _)| **id);
        all.into_iter().rev().map(|(_, paths)| paths).collect()
    }
}

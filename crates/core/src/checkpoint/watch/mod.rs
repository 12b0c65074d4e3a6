//! The saves of any writer, as they show in `--checkpoint-dir`.
//!
//! A save is whole once its files are closed, and its ranks have gone on. Where nobody counts steps, the earlier saves
//! show what a whole one has. That is an inference, so it only chooses which state to keep. A file is moved only when
//! the job has failed, and has left that file after the checkpoint that it goes back to.
//!
//! Times are nanoseconds since 1970: a file's date by its file system's clock, and the others by ours.

#[cfg(test)]
mod cases;
mod deciding;
mod ending;
mod habits;
mod looking;
mod names;
mod shapes;
mod survey;
#[cfg(test)]
mod tests;
mod undoing;

use std::collections::{BTreeMap, BTreeSet};

use habits::{Habits, History};
use names::is_a_note;
use paceline_model::trainers::End;
use serde::{Deserialize, Serialize};
use survey::Survey;
pub use undoing::Undo;

/// In the nanoseconds that dates have.
pub const SECOND: u64 = 1_000_000_000;
/// Longer than a tick of any kernel's clock.
const REST: u64 = SECOND / 40;
/// For the next file of a first save, or for another machine's.
const PATIENCE: u64 = 5 * SECOND;
/// For a save that is not like the earlier ones, where no step shows that it is over.
const LONG_PATIENCE: u64 = 60 * SECOND;
/// For the news that a writer which has gone was killed.
const DEATH_NOTICE: u64 = SECOND / 2;
/// No log grows so much between two looks.
const STREAM_BYTES: u64 = 64 << 10;
/// A file that a run finds may be needed to resume, as a vocabulary is, unless it is large and old, as a dataset is.
const FOUND_BYTES: u64 = 1 << 20;
const FOUND_KEPT: usize = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct File {
    pub size: u64,
    pub date: u64,
}

/// By name. An empty folder's ends in a slash.
pub type Files = BTreeMap<String, File>;

#[derive(Clone, Debug, Default)]
pub struct Look {
    pub now: u64,
    pub files: Files,
    /// By name, a process that has it open for writing.
    pub writers: BTreeMap<String, u32>,
    /// Those of the last look's processes that have ended.
    pub gone: BTreeSet<u32>,
    pub pace: Option<Pace>,
    /// A trainer has died, or has been stopped.
    pub has_failed: bool,
}

/// The slowest rank's last step, when it ended, and how long one takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    pub step: u64,
    pub at: u64,
    pub each: u64,
}

/// A file that differs from the last checkpoint's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Change {
    file: File,
    /// When it was seen to be so, and for how long before that it had been open.
    since: u64,
    open_for: u64,
    /// By its date, as far as that agrees with the looks.
    written_at: u64,
    step: Option<u64>,
    writer: Option<u32>,
    /// It was open at one look, and its writer had gone by the next. Says whether it had changed meanwhile.
    orphaned: Option<bool>,
    /// In how many looks it has changed, since it was last open or left alone for a second.
    restless: u32,
    has_rested: bool,
    /// For how long it has been closed and left alone, while the trainers lived. For ever, once they have succeeded.
    rested_for: u64,
    /// How often it has changed again after a rest.
    rewrites: u32,
    /// When it last grew as no log does, if that was just now.
    streamed_at: Option<u64>,
}

impl Change {
    /// Once may be a save that no look has seen end.
    fn is_frequent(&self) -> bool {
        self.rewrites > 1
    }

    /// A file of a save is soon closed, or grows fast.
    fn stays_open(&self) -> bool {
        self.writer.is_some() && self.open_for > SECOND / 4
    }

    fn is_old(&self) -> bool {
        self.open_for > PATIENCE
    }
}

/// The folder's state after a save.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// What the save wrote.
    pub changed: Files,
    /// With the newest of all else that the job has written.
    pub all: Files,
    /// Those that are named by their step, and so will not be written again.
    pub numbered: BTreeSet<String>,
    pub step: Option<u64>,
    /// It is much smaller than the job's checkpoints, so the work at risk is as it was.
    pub is_minor: bool,
}

pub struct Version {
    pub name: String,
    pub file: File,
    pub is_numbered: bool,
    /// It was there before the run.
    pub is_found: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Watch {
    history: History,
    changes: BTreeMap<String, Change>,
    /// The last checkpoint's files.
    whole: Files,
    /// The same for the files of saves that were never seen whole. The next checkpoint takes along those that are left.
    loose: Files,
    /// The latest date among the checkpoint's files, and when they were seen.
    whole_until: u64,
    whole_at: u64,
    /// The last checkpoint's largest file.
    leader: Option<String>,
    /// The files of a first save that a kill followed, until the job gets further.
    doubted: Files,
    /// What the last attempt left unfinished, until it is undone.
    unfinished: Files,
    /// The last attempt ended in an error, and its last save was undone.
    has_gone_back: bool,
    #[serde(skip)]
    culprits: BTreeSet<String>,
    /// What a snapshot would have, while the save may still turn out to be whole.
    draft: Option<State>,
    #[serde(skip)]
    files: Files,
    #[serde(skip)]
    is_draft_stale: bool,
    #[serde(skip)]
    pace: Option<Pace>,
    #[serde(skip)]
    looked_at: u64,
    #[serde(skip)]
    failed_at: Option<u64>,
    #[serde(skip)]
    pub job: Job,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Job {
    pub ranks: u64,
    /// Some ranks are on other machines, where we see neither their steps nor their open files.
    pub has_peers: bool,
}

impl Watch {
    /// For a folder that no earlier attempt has left a record in. Its checkpoint has no file from before the date `since`.
    pub fn found(files: &Files, job: Job, since: u64) -> Self {
        let mut watch = Self { job, ..Self::default() };
        watch.history.add(0, files.iter().map(|(name, file)| (name, *file, false)));
        let shapes = Habits::new(&watch.history, &[], job.ranks).shapes;
        let is_needed = |(name, file): &(&String, &File)| {
            (file.date >= since || file.size <= FOUND_BYTES) && shapes.unit(name).is_none()
        };
        let mut needed = Vec::from_iter(files.iter().filter(is_needed));
        needed.sort_by_key(|(_, it)| std::cmp::Reverse(it.date));
        watch.whole = needed.into_iter().take(FOUND_KEPT).map(|(name, file)| (name.clone(), *file)).collect();
        watch
    }

    /// As an attempt starts, with the folder as the restore has left it. Nothing there is a change.
    pub fn begin(&mut self, files: Files, restored: impl IntoIterator<Item = String>) {
        self.learn_from_first_text(&files);
        let names = Vec::from_iter(
            self.whole.keys().chain(self.loose.keys()).chain(self.changes.keys()).cloned().chain(restored),
        );
        self.whole = names.into_iter().filter_map(|it| files.get(&it).map(|file| (it, *file))).collect();
        self.whole_until = files.values().map(|it| it.date).max().unwrap_or(0);
        self.doubted.retain(|name, file| files.get(name) == Some(file));
        (self.changes, self.loose, self.unfinished, self.culprits) = Default::default();
        (self.files, self.draft, self.pace, self.failed_at) = (files, None, None, None);
    }

    /// The files to keep a version of: the last checkpoint's, and those of the save that may be the next.
    pub fn versions(&self) -> Vec<Version> {
        let shapes = self.survey().habits.shapes;
        let draft = self.draft.iter().flat_map(|it| &it.all).map(|(name, file)| (name, *file));
        let all = BTreeSet::from_iter(self.whole.iter().map(|(name, it)| (name, *it)).chain(draft));
        let found = BTreeSet::from_iter(
            self.history.0.iter().filter(|it| it.round == 0).map(|it| (&it.name, it.file)),
        );
        let version = |(name, file): (&String, File)| Version {
            is_numbered: shapes.unit(name).is_some(),
            is_found: found.contains(&(name, file)),
            name: name.clone(),
            file,
        };
        // The job has saved twice, and has left it alone.
        let is_untouched =
            |it: &Version| it.is_found && it.file.size > FOUND_BYTES && self.history.round() > 2;
        all.into_iter().map(version).filter(|it| !is_untouched(it)).collect()
    }

    /// The script has changed one of its files before that could be kept.
    pub fn drop_draft(&mut self) {
        self.draft = None;
    }

    /// Unless a file has changed since it was made.
    pub fn draft(&self) -> Option<&State> {
        self.draft.as_ref().filter(|_| !self.is_draft_stale)
    }

    /// The latest date among the last checkpoint's files.
    pub fn whole_until(&self) -> u64 {
        self.whole_until
    }

    /// The next look should come soon.
    pub fn is_busy(&self, now: u64) -> bool {
        let changes = self.changes.values().filter(|it| it.restless < 8 && !it.is_old());
        changes.map(|it| it.since).chain([self.whole_at]).any(|at| now < at.saturating_add(SECOND))
    }

    fn is_there(&self, name: &str, file: &File) -> bool {
        self.files.get(name) == Some(file)
    }

    fn survey(&self) -> Survey<'_> {
        Survey::new(&self.history, &self.changes, self.job.ranks, |_, _| false)
    }

    /// Whether this disk is in the midst of a save, so that its last files are no part of another disk's next.
    pub fn is_saving(&self) -> bool {
        // Its trainer may have died just before its share.
        if self.failed_at.is_some() && self.takes_part(End::Exited) {
            return true;
        }
        let Some(survey) = (!self.changes.is_empty()).then(|| self.survey()) else { return false };
        !survey.flawed.is_empty()
            || (!survey.is_minor && (survey.interval().is_some() || !are_notes(&survey)))
    }
}

impl Pace {
    /// A look comes a little after the write.
    fn step_at(self, moment: u64) -> u64 {
        let since = self.at.saturating_sub(moment).saturating_sub(REST / 5);
        self.step.saturating_sub(if self.each == 0 { 0 } else { since.div_ceil(self.each) })
    }
}

fn are_notes(survey: &Survey) -> bool {
    survey.files.keys().all(|name| is_a_note(name))
}

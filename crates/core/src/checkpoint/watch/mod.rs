//! The saves of any writer, as they show in `--checkpoint-dir`.
//!
//! A save is whole once its files are closed, and its ranks have gone on. Where nobody counts steps, the earlier saves
//! show what a whole one has. That is an inference, so it only chooses which state to keep. A file is moved only when
//! the job has failed, and has left that file after the checkpoint that it goes back to.
//!
//! Times are nanoseconds since 1970: a file's date by its file system's clock, and the others by ours.

#[cfg(test)]
mod cases;
mod habits;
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

const SECOND: u64 = 1_000_000_000;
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
        let names = Vec::from_iter(
            self.whole.keys().chain(self.loose.keys()).chain(self.changes.keys()).cloned().chain(restored),
        );
        self.whole = names.into_iter().filter_map(|it| files.get(&it).map(|file| (it, *file))).collect();
        self.whole_until = files.values().map(|it| it.date).max().unwrap_or(0);
        self.doubted.retain(|name, file| files.get(name) == Some(file));
        (self.changes, self.loose, self.unfinished, self.culprits) = Default::default();
        (self.files, self.draft, self.pace, self.failed_at) = (files, None, None, None);
    }

    /// For a record whose agent did not see its attempt end. That attempt wrote nothing after the date `until`.
    pub fn catch_up(&mut self, files: &Files, until: u64, now: u64) -> Option<State> {
        let is_earlier = |file: &File| file.date <= self.whole_until || file.date > until;
        self.files =
            files.iter().filter(|(_, it)| is_earlier(it)).map(|(name, it)| (name.clone(), *it)).collect();
        self.changes.retain(|name, _| !self.files.contains_key(name));
        self.files.extend(self.changes.iter().map(|(name, it)| (name.clone(), it.file)));
        self.last_look(files.clone(), now)
    }

    /// When no machine has processes.
    pub fn last_look(&mut self, files: Files, now: u64) -> Option<State> {
        let gone = self.changes.values().filter_map(|it| it.writer).collect();
        self.look(Look { now, files, gone, pace: self.pace, has_failed: true, ..Look::default() })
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

    /// The files that have kept the last attempt's save from being whole.
    pub fn culprits(&self) -> impl Iterator<Item = &String> {
        self.culprits.iter()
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
        let Some(survey) = (!self.changes.is_empty()).then(|| self.survey()) else { return false };
        !survey.flawed.is_empty()
            || (!survey.is_minor && (survey.interval().is_some() || !are_notes(&survey)))
    }

    /// Whether a save of another disk's would lack this one's files. Timing cannot tell, as saves come at odd moments too.
    ///
    /// A file that was written only once may be a tokenizer, unless a kill here has kept it from coming again.
    pub fn takes_part(&self, end: End) -> bool {
        let habits = Habits::new(&self.history, &[], self.job.ranks);
        self.whole.keys().any(|name| {
            let shape = habits.shapes.shape(name);
            let is_repeated = habits.of(&shape).len() > 1 && !habits.is_frequent(&shape);
            (is_repeated && self.leader.as_ref() == Some(name)) || (!is_a_note(name) && end >= End::Stopped)
        })
    }

    /// Takes in a look. Gives the draft if the next save has begun, which shows that the draft was whole.
    pub fn look(&mut self, look: Look) -> Option<State> {
        let Look { now, files, writers, gone, pace, has_failed } = look;
        self.failed_at = self.failed_at.or(has_failed.then_some(now));
        // A draft that is made in an empty folder changes its date, and is no second save.
        for (name, change) in self.changes.iter_mut().filter(|(name, _)| name.ends_with('/')) {
            change.file = files.get(name).copied().unwrap_or(change.file);
            self.files.insert(name.clone(), change.file);
        }
        let is_new = |(name, file): &(&String, &File)| self.files.get(*name) != Some(*file);
        let new = Vec::from_iter(files.iter().filter(is_new));
        let state = if !new.is_empty() && self.is_repeated(&new) { self.end_round(now) } else { None };
        // A log that grows meanwhile does not spoil it.
        let adds_to_a_save = |(name, _): &(&String, &File)| !self.changes.contains_key(*name);
        self.is_draft_stale |= !new.is_empty();
        if new.iter().any(adds_to_a_save) && !self.are_frequent(&new)
            || self.changes.keys().any(|it| !files.contains_key(it))
        {
            self.draft = None;
        }
        self.changes.retain(|name, _| files.contains_key(name));
        for (name, change) in &mut self.changes {
            if change.writer.is_some_and(|it| gone.contains(&it)) && !writers.contains_key(name) {
                change.orphaned = Some(files.get(name) != Some(&change.file));
            }
            change.open_for += now.saturating_sub(change.since) * u64::from(change.writer.is_some());
            // A close is a change too, and the steps before it show nothing.
            if change.writer.is_some() {
                (change.since, change.written_at) = (now, now);
            }
            self.draft.take_if(|_| change.writer.is_some() && !writers.contains_key(name));
            change.writer = writers.get(name).copied();
        }
        let has_new_names = new.iter().any(|(name, _)| !self.changes.contains_key(*name));
        for (name, file) in new {
            let step = pace.map(|it| it.step_at(file.date.max(now.saturating_sub(SECOND))));
            let change = self.changes.entry(name.clone()).or_insert(Change { step, ..Change::default() });
            change.restless = if change.writer.is_none() { change.restless.saturating_add(1) } else { 0 };
            if file.size > change.file.size.saturating_add(STREAM_BYTES) {
                change.streamed_at = Some(now);
            }
            change.written_at = file.date.saturating_add(REST / 2).max(self.looked_at).min(now);
            change.orphaned.take_if(|_| change.has_rested);
            change.rested_for = 0;
            change.rewrites = change.rewrites.saturating_add(change.has_rested.into());
            (change.file, change.since, change.has_rested) = (*file, now, false);
            change.writer = writers.get(name).copied();
        }
        for change in self.changes.values_mut() {
            let quiet = now.saturating_sub(change.written_at);
            // Time that passes after a death is no rest.
            change.has_rested |= !has_failed && change.writer.is_none() && quiet >= REST;
            if !has_failed && change.writer.is_none() {
                change.rested_for = quiet;
            }
            change.restless *= u32::from(quiet < SECOND);
            change.streamed_at.take_if(|at| now > at.saturating_add(PATIENCE));
        }
        if pace.is_some() {
            self.doubted.clear();
        }
        (self.files, self.pace, self.looked_at) = (files, pace, now);
        has_new_names.then(|| self.learn_from_missed_saves());
        state
    }

    /// Whether one of these new files takes the place of a change, and so begins the next save.
    fn is_repeated(&self, new: &[(&String, &File)]) -> bool {
        let survey = self.survey();
        let Some((leader, _)) = survey.leader.filter(|(_, it)| it.has_rested && !survey.is_minor) else {
            return false;
        };
        let mut names = Vec::from_iter(self.changes.iter().map(|(name, it)| (it.file.date, &**name)));
        names.sort_unstable();
        let names = names.into_iter().map(|it| it.1).chain(new.iter().map(|(name, _)| &***name));
        let shapes = Habits::new(&self.history, &Vec::from_iter(names), self.job.ranks).shapes;
        let kind = |name| shapes.unit(name).map(|unit| (shapes.shape(unit), unit));
        let is_occasional = |it: &Change| it.has_rested && it.rewrites == 0;
        let kinds =
            survey.files.iter().filter(|(_, (it, _))| is_occasional(it)).filter_map(|(name, _)| kind(name));
        let kinds = BTreeMap::from_iter(kinds);
        new.iter().any(|(name, file)| match survey.files.get(&***name) {
            // A file that has grown by much is still being added to.
            Some((it, _)) if *name == leader => file.size <= it.file.size.saturating_add(it.file.size / 10),
            Some((it, _)) => {
                is_occasional(it) && file.size <= it.file.size && !self.are_frequent(&[(*name, *file)])
            }
            None => kind(name).is_some_and(|(shape, unit)| kinds.get(&shape).is_some_and(|it| *it != unit)),
        })
    }

    fn are_frequent(&self, files: &[(&String, &File)]) -> bool {
        let is_frequent = |name: &String| self.history.0.iter().any(|it| it.is_frequent && it.name == *name);
        files.iter().all(|(name, _)| is_frequent(name))
    }

    /// With no draft, the save is only learned from.
    fn end_round(&mut self, now: u64) -> Option<State> {
        if let Some(draft) = self.draft.take() {
            return Some(self.commit(draft, now));
        }
        let rested = self.changes.iter().filter(|(_, it)| it.has_rested).map(|(name, _)| name.clone());
        self.learn_from(Vec::from_iter(rested));
        None
    }

    fn learn_from(&mut self, names: Vec<String>) {
        let past = Vec::from_iter(names.iter().filter_map(|name| self.changes.remove_entry(name)));
        self.history.add(
            self.history.round().max(1) + 1,
            past.iter().map(|(name, it)| (name, it.file, it.is_frequent())),
        );
        self.loose.extend(past.into_iter().map(|(name, it)| (name, it.file)));
        self.loose.retain(|name, _| self.files.contains_key(name));
    }

    /// Several saves may come between two looks. Those with numbered names are then all there.
    fn learn_from_missed_saves(&mut self) {
        const MOST: usize = 2;
        let Survey { files, habits, .. } = self.survey();
        let mut kinds = BTreeMap::<String, BTreeMap<&str, Vec<(&str, &Change)>>>::new();
        for (name, (change, _)) in &files {
            if let Some(unit) = habits.shapes.unit(name) {
                kinds
                    .entry(habits.shapes.shape(unit))
                    .or_default()
                    .entry(unit)
                    .or_default()
                    .push((name, change));
            }
        }
        // By how many saves have followed.
        let mut past = BTreeMap::<usize, Vec<String>>::new();
        for mut units in kinds.into_values().map(|it| Vec::from_iter(it.into_values())) {
            units.sort_by_key(|its| {
                std::cmp::Reverse(its.iter().map(|(name, it)| (it.file.date, name.len(), *name)).max())
            });
            let closed = units
                .into_iter()
                .enumerate()
                .skip(1)
                .filter(|(_, its)| its.iter().all(|it| it.1.writer.is_none()));
            closed.for_each(|(age, its)| {
                past.entry(age.min(MOST)).or_default().extend(its.iter().map(|it| it.0.into()))
            });
        }
        past.into_values().rev().for_each(|names| self.learn_from(names));
    }

    /// Call it after a look, and again once the draft's versions are kept. Gives the draft when it is whole.
    pub fn decide(&mut self, now: u64) -> Option<State> {
        let survey = (self.failed_at.is_none() && !self.changes.is_empty()).then(|| self.survey())?;
        let quiet = now.saturating_sub(survey.changed_at()?);
        if quiet < survey.tick() || !survey.files.values().all(|(it, _)| it.has_rested) {
            return None;
        }
        let has_stepped = self.has_stepped(&survey);
        let is_orphaned = survey.files.values().any(|(it, _)| it.orphaned.is_some());
        let wait = match survey.interval() {
            _ if survey.is_minor && survey.flawed.is_empty() => {
                // Each checkpoint costs the bucket a copy of the large files too.
                let pause = 2 * PATIENCE + survey.habits.largest().saturating_mul(100);
                pause.saturating_sub(now.saturating_sub(self.whole_at).saturating_sub(quiet))
            }
            // The writer may be another thread's.
            _ if !survey.flawed.is_empty() && has_stepped => SECOND,
            _ if !survey.flawed.is_empty() => LONG_PATIENCE * if self.pace.is_some() { 10 } else { 1 },
            _ if has_stepped && !self.job.has_peers => 0,
            Some(interval) if self.job.has_peers => (interval / 4).min(PATIENCE),
            _ if survey.is_marked && !self.job.has_peers => 0,
            Some(_) => 0,
            None if has_stepped || survey.is_marked => PATIENCE / 10,
            None if are_notes(&survey) => LONG_PATIENCE,
            None => PATIENCE,
        };
        let is_due = quiet >= wait.max(DEATH_NOTICE * u64::from(is_orphaned && !has_stepped));
        let may_be_whole = survey.flawed.is_empty() && !survey.is_minor;
        if (self.draft.is_none() || self.is_draft_stale)
            && survey.leader.is_some()
            && (is_due || may_be_whole)
        {
            (self.draft, self.is_draft_stale) = (self.state(&survey), false);
            return None;
        }
        let draft = self.draft.take_if(|_| is_due)?;
        Some(self.commit(draft, now))
    }

    fn has_stepped(&self, survey: &Survey) -> bool {
        self.pace.zip(survey.changed_at()).is_some_and(|(pace, changed_at)| pace.at > changed_at)
    }

    /// `None` if only folders have been made.
    fn state(&self, survey: &Survey) -> Option<State> {
        let files = survey.files.iter().filter(|(name, _)| !survey.strays.contains(*name));
        let changed = Files::from_iter(files.map(|(name, (it, _))| (name.to_string(), it.file)));
        let (leader, change) = survey.leader.filter(|_| changed.keys().any(|it| !it.ends_with('/')))?;
        let shapes = &survey.habits.shapes;
        let kind = |name| shapes.unit(name).map(|unit| (shapes.shape(unit), unit));
        let renewed = BTreeSet::from_iter(changed.keys().filter_map(|it| kind(it)));
        // A file that is in flux stays as it was.
        let whole = self
            .whole
            .iter()
            .filter(|(name, file)| self.is_there(name, file) || self.changes.contains_key(*name));
        let earlier = whole.chain(self.loose.iter().filter(|(name, file)| self.is_there(name, file)));
        let kinds = BTreeSet::from_iter(renewed.iter().map(|(kind, _)| kind));
        let is_old = |own: (String, &str)| {
            shapes.is_superseded(own.1) && kinds.contains(&own.0) && !renewed.contains(&own)
        };
        let earlier = earlier.filter(|(name, _)| !kind(name).is_some_and(is_old));
        let all = earlier.map(|(name, file)| (name.clone(), *file)).chain(changed.clone());
        Some(State {
            all: all.collect(),
            numbered: changed.keys().filter(|it| shapes.unit(it).is_some()).cloned().collect(),
            step: change.step.or(shapes::step_in(leader)),
            is_minor: survey.is_minor,
            changed,
        })
    }

    fn commit(&mut self, state: State, now: u64) -> State {
        let changes = Vec::from_iter(
            state.changed.iter().filter_map(|(name, file)| Some((name, *file, self.changes.remove(name)?))),
        );
        let since = changes.iter().map(|(.., it)| it.since).max().unwrap_or(now);
        let written = changes.iter().map(|(name, file, it)| (*name, *file, it.is_frequent()));
        self.history.add(self.history.round().max(1) + u64::from(!state.is_minor), written);
        self.changes.extend(
            changes
                .into_iter()
                .filter(|(_, file, it)| it.file != *file)
                .map(|(name, _, it)| (name.clone(), it)),
        );
        self.whole = state.all.clone();
        self.whole_until = state.changed.values().map(|it| it.date).fold(self.whole_until, u64::max);
        if !state.is_minor {
            let largest = state.changed.iter().max_by_key(|(_, it)| (it.size, it.date));
            self.leader = largest.map(|(name, _)| name.clone());
            (self.doubted, self.has_gone_back) = Default::default();
        }
        (self.whole_at, self.loose) = (since, BTreeMap::new());
        state
    }

    /// After the last look at an attempt, when no machine has processes. Gives what it has saved since its last checkpoint.
    pub fn end(&mut self, end: End, now: u64) -> Option<State> {
        self.draft = None;
        if end == End::Succeeded {
            self.changes.values_mut().for_each(|it| (it.writer, it.rested_for) = (None, u64::MAX));
            self.doubted.clear();
        }
        let is_killed = end >= End::Stopped;
        let is_cut_off = |change: &Change, usual: u64| {
            // A file that has had no rest since may lack its last few bytes.
            let is_hasty =
                !change.has_rested && change.file.size < if usual < 1024 { usual * 3 / 4 } else { usual };
            let was_open =
                change.orphaned.is_some_and(|has_changed| !has_changed || change.file.size != usual);
            (end == End::Killed && is_hasty) || (is_killed && was_open)
        };
        let mut survey = Survey::new(&self.history, &self.changes, self.job.ranks, is_cut_off);
        let quiet = self.failed_at.unwrap_or(now).saturating_sub(survey.changed_at().unwrap_or(now));
        let has_stepped = self.has_stepped(&survey);
        // An error that comes back between two files, as in an evaluation, would never be got past.
        let is_an_error_again = end == End::Exited && self.has_gone_back && !survey.has_torn;
        if end == End::Succeeded || (has_stepped && quiet >= SECOND) || is_an_error_again {
            (survey.flawed, survey.strays, survey.culprits) = Default::default();
        }
        let with_file = |name: &&str| Some((name.to_string(), self.changes.get(*name)?.file));
        let mut unfinished = Files::from_iter(survey.flawed.union(&survey.strays).filter_map(with_file));
        // A save that was never seen whole has replaced the last checkpoint's files too.
        let replaced = self.loose.iter().filter(|(name, _)| {
            let shape = survey.habits.shapes.shape(name);
            let is_a_mate = |it: &&str| survey.habits.were_together(&shape, &survey.habits.shapes.shape(it));
            self.whole.contains_key(*name)
                && !self.changes.contains_key(*name)
                && survey.flawed.iter().take(16).any(is_a_mate)
        });
        unfinished.extend(replaced.map(|(name, it)| (name.clone(), *it)));
        // Beside a file that has only just been made, a log may be the largest.
        let is_known = |name: &str, it: &Change| {
            it.rewrites > 0 || !survey.habits.of(&survey.habits.shapes.shape(name)).is_empty()
        };
        let is_first = survey
            .leader
            .is_none_or(|(name, it)| !is_known(name, it) || (is_a_note(name) && self.leader.is_none()))
            && !survey.is_marked
            && !has_stepped;
        // It has failed by itself, with that save in place, and has got nowhere.
        let is_refuted = end == End::Exited
            && self.pace.is_none()
            && !self.doubted.is_empty()
            && (survey.is_minor
                || are_notes(&survey)
                    && self.doubted.iter().any(|(name, it)| self.files.get(name) == Some(it)));
        let mut doubted = Files::new();
        if is_first
            && is_killed
            && self.changes.values().any(|it| !it.is_old() && it.rested_for < SECOND && it.rewrites == 0)
        {
            let is_recent = |it: &Change| !it.is_old() && now < it.since.saturating_add(LONG_PATIENCE);
            let new = self.changes.iter().filter(|(name, it)| is_recent(it) && !is_known(name, it));
            doubted = without_settings(new.map(|(name, it)| (name.clone(), it.file)).collect());
        } else if is_refuted {
            unfinished.append(&mut self.doubted.clone());
        }
        let is_hasty = |(name, it): (&String, &Change)| {
            !name.ends_with(".txt") && (it.orphaned.is_some() || !it.has_rested)
        };
        let is_whole = survey.flawed.is_empty()
            && !is_refuted
            && !(is_first && is_killed && self.changes.iter().any(is_hasty))
            && (end == End::Succeeded || !(survey.is_minor || (is_first && is_killed && are_notes(&survey))));
        let state = self.state(&survey).filter(|_| is_whole);
        self.culprits = std::mem::take(&mut survey.culprits);
        let state = state.map(|it| self.commit(it, now));
        self.doubted.extend(doubted);
        self.has_gone_back = end == End::Exited && !unfinished.is_empty();
        self.unfinished = unfinished;
        state
    }

    /// What the last attempt has left unfinished, and whether that is because the save before it did not load.
    pub fn unfinished(&self) -> (&Files, bool) {
        (&self.unfinished, self.unfinished.keys().any(|it| self.doubted.contains_key(it)))
    }

    /// Whether somebody has removed or replaced the last checkpoint since the date `until`.
    pub fn is_outdated(&self, files: &Files, until: u64) -> bool {
        let leader = self.leader.as_ref().and_then(|name| Some((name, *self.whole.get(name)?)));
        leader.is_some_and(|(name, own)| match files.get(name) {
            Some(file) => *file != own && (file.date > until || file.date < own.date),
            None => !files.values().any(|it| (self.whole_until + 1..=until).contains(&it.date)),
        })
    }
}

impl Pace {
    /// A look comes a little after the write.
    fn step_at(self, moment: u64) -> u64 {
        let since = self.at.saturating_sub(moment).saturating_sub(REST / 5);
        self.step.saturating_sub(if self.each == 0 { 0 } else { since.div_ceil(self.each) })
    }
}

/// Of the files that came with a first save. The script has written its settings and its logs before that.
fn without_settings(mut files: Files) -> Files {
    let is_data = |name: &str| !is_a_note(name) || name.ends_with('/');
    let began = files.iter().filter(|(name, _)| is_data(name)).map(|(_, it)| it.date).min();
    let began = began.or(files.values().map(|it| it.date).max()).unwrap_or(0);
    let is_json =
        |name: &str, file: &File| name.ends_with(".json") && began < file.date.saturating_add(SECOND);
    files.retain(|name, file| is_data(name) || is_json(name, file) || file.date > began);
    files
}

fn are_notes(survey: &Survey) -> bool {
    survey.files.keys().all(|name| is_a_note(name))
}

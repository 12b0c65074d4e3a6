//! What an attempt has left: a whole save, one to undo, or one to doubt.

use paceline_model::trainers::End;

use super::habits::Habits;
use super::names::is_a_note;
use super::survey::Survey;
use super::{Change, File, Files, LONG_PATIENCE, Look, SECOND, State, Watch, are_notes};

impl Watch {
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

    /// After the last look at an attempt, when no machine has processes. Gives what it has saved since its last checkpoint.
    pub fn end(&mut self, end: End, now: u64) -> Option<State> {
        self.draft = None;
        if end == End::Succeeded {
            self.changes.values_mut().for_each(|it| (it.writer, it.rested_for) = (None, u64::MAX));
            self.doubted.clear();
        }
        let is_killed = end >= End::Stopped;
        let is_cut_off = |change: &Change, usual| is_cut_off(change, usual, end);
        let mut survey = Survey::new(&self.history, &self.changes, self.job.ranks, is_cut_off);
        let quiet = self.failed_at.unwrap_or(now).saturating_sub(survey.changed_at().unwrap_or(now));
        let has_stepped = self.has_stepped(&survey);
        // An error that comes back between two files, as in an evaluation, would never be got past.
        let is_an_error_again = end == End::Exited && self.has_gone_back && !survey.has_torn;
        if end == End::Succeeded || (has_stepped && quiet >= SECOND) || is_an_error_again {
            (survey.flawed, survey.strays, survey.culprits) = Default::default();
        }
        let mut unfinished = self.files_of_flawed(&survey);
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

    fn files_of_flawed(&self, survey: &Survey) -> Files {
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
        unfinished
    }

    /// What the last attempt has left unfinished, and whether that is because the save before it did not load.
    pub fn unfinished(&self) -> (&Files, bool) {
        (&self.unfinished, self.unfinished.keys().any(|it| self.doubted.contains_key(it)))
    }

    /// The files that have kept the last attempt's save from being whole.
    pub fn culprits(&self) -> impl Iterator<Item = &String> {
        self.culprits.iter()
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

    /// Whether somebody has removed or replaced the last checkpoint since the date `until`.
    pub fn is_outdated(&self, files: &Files, until: u64) -> bool {
        let leader = self.leader.as_ref().and_then(|name| Some((name, *self.whole.get(name)?)));
        leader.is_some_and(|(name, own)| match files.get(name) {
            Some(file) => *file != own && (file.date > until || file.date < own.date),
            None => !files.values().any(|it| (self.whole_until + 1..=until).contains(&it.date)),
        })
    }
}

/// `usual` is the size that such a file had last time.
fn is_cut_off(change: &Change, usual: u64, end: End) -> bool {
    // A file that has had no rest since may lack its last few bytes.
    let is_hasty = !change.has_rested && change.file.size < if usual < 1024 { usual * 3 / 4 } else { usual };
    let was_open = change.orphaned.is_some_and(|has_changed| !has_changed || change.file.size != usual);
    (end == End::Killed && is_hasty) || (end >= End::Stopped && was_open)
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

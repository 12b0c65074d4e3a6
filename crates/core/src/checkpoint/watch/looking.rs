//! Following the changes from look to look, and seeing where one save ends and the next begins.

use std::collections::BTreeMap;

use super::habits::Habits;
use super::survey::Survey;
use super::{Change, File, Files, Look, PATIENCE, REST, SECOND, STREAM_BYTES, State, Watch};

impl Watch {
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

    /// Text that the last attempt has left was no checkpoint yet, and still shows what the next save will be like.
    pub(super) fn learn_from_first_text(&mut self, files: &Files) {
        if self.leader.is_some() {
            return;
        }
        self.history.0.retain(|it| self.unfinished.get(&it.name) != Some(&it.file));
        let is_left = |(name, it): &(&String, &Change)| {
            name.ends_with(".json") && it.has_rested && files.get(*name) == Some(&it.file)
        };
        let names = Vec::from_iter(self.changes.iter().filter(is_left).map(|(name, _)| name.clone()));
        if !names.is_empty() {
            self.learn_from(names);
        }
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
}

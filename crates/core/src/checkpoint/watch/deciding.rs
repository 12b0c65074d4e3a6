//! When the changes become a checkpoint, and which files that has.

use std::collections::{BTreeMap, BTreeSet};

use super::survey::Survey;
use super::{DEATH_NOTICE, Files, LONG_PATIENCE, PATIENCE, SECOND, State, Watch, are_notes, shapes};

impl Watch {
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

    pub(super) fn has_stepped(&self, survey: &Survey) -> bool {
        self.pace.zip(survey.changed_at()).is_some_and(|(pace, changed_at)| pace.at > changed_at)
    }

    /// `None` if only folders have been made.
    pub(super) fn state(&self, survey: &Survey) -> Option<State> {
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

    pub(super) fn commit(&mut self, state: State, now: u64) -> State {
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
}

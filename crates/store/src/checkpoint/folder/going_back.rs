//! The watch's part in a restore: undoing what came after the chosen checkpoint, and beginning anew.

use std::collections::BTreeSet;
use std::fs;

use paceline_core::checkpoint::watch::{Files, Job, SECOND, Undo, Watch};
use paceline_core::checkpoint::{Disk, Outcome, Save};
use paceline_model::checkpoint::{Restore, SaveId};
use paceline_model::trainers::End;

use super::super::look;
use super::super::manifest::Item;
use super::super::own_folder::{self, OwnFolder};
use super::super::versions::Versions;
use super::Folders;
use super::watching::{Mark, RECORD, Record, SIGN_OF_LIFE, Watching, is_journaled};

/// An agent that is killed may be so long past its last sign of life.
const AFTER_LAST_SIGN: u64 = 11 * SECOND;
/// Of the files that a run finds, those that are so much older than the newest are of no checkpoint.
const LONGEST_SAVE: u64 = 3600 * SECOND;

/// What the job itself has written in the folder, as opposed to a user.
#[derive(Default)]
pub(super) struct Traces {
    /// It wrote nothing after this date. `None` if it has never run here.
    pub until: Option<u64>,
    /// The files that are of none of its saves, though they have changed while it ran.
    pub seldom: BTreeSet<String>,
}

impl Traces {
    /// For a file that is newer than the checkpoint's of that name, whose largest file has so many bytes.
    pub(super) fn is_the_users(&self, file: &Item, largest: u64) -> bool {
        match self.until {
            Some(until) => file.modified_nanos > until || self.seldom.contains(&file.name),
            // Such as settings that a new pod has been given, and not its first weights.
            None => file.size < largest / 2,
        }
    }
}

impl Folders {
    /// Another machine may have written it.
    pub(super) fn read_record(&mut self) {
        let path = self.given.as_ref().map(|(own_folder, _)| own_folder.path(RECORD));
        let stored = path.and_then(|it| own_folder::read_json::<Record>(&it));
        let latest = |it: &Record| (it.marks.last().map(|it| it.id), it.ended_at.is_some());
        if let Some(stored) = stored.filter(|it| latest(it) > latest(&self.watching.record)) {
            self.watching = Watching { record: stored, ..Watching::default() };
        }
    }

    /// The job wrote nothing here after that date.
    fn active_until(&self, attempt: u32) -> Option<u64> {
        let Record { marks, ended_at, .. } = &self.watching.record;
        let sign = self.given.as_ref().and_then(|(it, _)| self.disk().date(&it.path(SIGN_OF_LIFE)));
        let journal = self.journal.saves.values().map(|it| it.at.saturating_mul(1_000_000)).max();
        match ended_at {
            None if marks.is_empty() => journal.map(|at| at.saturating_add(6 * AFTER_LAST_SIGN)),
            // The other machines' ranks may have gone on for a while.
            None if attempt > 0 => Some(u64::MAX),
            None => Some(sign.unwrap_or(0).saturating_add(AFTER_LAST_SIGN)),
            ended_at => *ended_at,
        }
    }

    /// Whether a user has removed or replaced the watch's last checkpoint since the last run.
    pub(super) fn is_record_outdated(&self) -> bool {
        let Record { watch, marks, .. } = &self.watching.record;
        let newest = marks.iter().rfind(|it| it.is_own).map(|it| it.id);
        let files = self.given.as_ref().filter(|_| newest > self.journal.saves.keys().next_back().copied());
        let files = files.and_then(|(own_folder, _)| look::list(&own_folder.root).ok());
        files.zip(self.active_until(0)).is_some_and(|(files, until)| watch.is_outdated(&files, until))
    }

    pub(super) fn forget_record(&mut self, own_folder: &OwnFolder) {
        self.watching = Watching::default();
        Versions::new(own_folder).clear();
        let _ = [RECORD, SIGN_OF_LIFE].map(|name| fs::remove_file(own_folder.path(name)));
    }

    /// The other machines of a shared folder do not know of a save that the watch has refuted.
    pub(super) fn corrected(&self, restore: &Restore) -> Restore {
        let is_refuted = |id: SaveId| Some(id) == self.watching.refuted && restore.sources.is_empty();
        let before = self.journal.saves.iter().rev().nth(1).map(|(id, it)| (*id, it.step));
        let choice =
            restore.choice.filter(|(id, _)| !is_refuted(*id)).or(before.filter(|_| restore.choice.is_some()));
        Restore { choice, ..restore.clone() }
    }

    /// Call it before the journal's repair, which forgets what it undoes. With no restore, the run has ended.
    pub(super) fn go_back(&mut self, restore: Option<&Restore>) -> Traces {
        let Some((own_folder, local_copies)) = self.given.clone() else { return Traces::default() };
        self.read_record();
        let until = self.active_until(restore.map_or(1, |it| it.before.attempt));
        let Ok(files) = look::list(&own_folder.root) else { return Traces { until, ..Traces::default() } };
        let record = &mut self.watching.record;
        if let Some(until) = until.filter(|_| record.ended_at.is_none() && !record.marks.is_empty()) {
            record.watch.catch_up(&files, until, look::now());
            record.watch.end(End::Killed, look::now());
            record.ended_at = Some(until.min(files.values().map(|it| it.date).max().unwrap_or(0)));
        }
        let Record { watch, marks, .. } = &self.watching.record;
        let last = marks.iter().rfind(|it| it.id.count > 0).map(|it| (it.id, it.step));
        let (choice, step) = restore.map_or(last, |it| it.choice).unwrap_or_default();
        let is_fetched = restore.is_some_and(|it| !it.sources.is_empty());
        let from = marks.iter().rfind(|it| it.id <= choice).or(marks.first()).map(|it| it.until);
        let is_abandoned = is_fetched || marks.iter().any(|it| it.id > choice && it.is_own);
        let heading = format!("after-{}", marks.last().map_or(choice, |it| it.id));
        let undo = Undo { files: &files, abandoned: from.zip(until).filter(|_| is_abandoned), step, heading };
        let mut later = watch.later(&undo);
        later.retain(|name| !is_journaled(&self.journal, name));
        let mut traces = Traces { until, seldom: watch.seldom() };
        traces.seldom.retain(|name| !later.contains(name) && !is_journaled(&self.journal, name));

        // Where the journal has the checkpoint, the watch may have missed it, or know of a later.
        let is_journals = self.journal.saves.keys().next_back().is_some_and(|id| *id >= choice);
        // The repair takes back a write that has raised, though the coordinator may have chosen its save.
        let has_failed = |it: &Save| {
            let has_raised = it.passed.is_empty() && it.writes.iter().any(|it| it.outcome == Outcome::Raised);
            it.is_refuted || it.has_open_writes() || has_raised
        };
        let mut standing = self.journal.saves.iter().filter(|(_, it)| !has_failed(it)).map(|(id, _)| *id);
        let standing = standing.rfind(|id| restore.is_none() || *id <= choice);
        let is_in_step = last.is_some_and(|(id, _)| id <= choice && Some(id) >= standing);
        if is_journals && !is_fetched && !is_in_step {
            return traces;
        }
        let parts = local_copies.manifests(choice).filter(|_| is_fetched);
        let replaced = BTreeSet::from_iter(parts.flat_map(|it| it.files).map(|it| it.name));
        let (versions, held) = (Versions::new(&own_folder), self.held_files());
        let earlier = |name: &str, file| {
            let source = versions.get(name, file).or_else(|| held.get(&(name.to_owned(), file)).cloned());
            versions.stage(&source?).ok()
        };
        let is_anothers = |name: &str| replaced.contains(name) || is_journaled(&self.journal, name);
        match watch.undo(&undo, &later, earlier, is_anothers) {
            Ok(operations) => self.places.apply(&operations),
            Err(_) if is_journals => {}
            Err(name) => tracing::warn!(
                "{} may be of a save that was cut off, and no earlier checkpoint is left to go back to",
                own_folder.root.join(name).display()
            ),
        }
        if watch.unfinished().1 {
            // That first save is set aside, so no copy of it may come back.
            let refuted = self.watching.record.marks.extract_if(.., |it| it.is_own).map(|it| it.id).min();
            local_copies.retain(|id| refuted.is_none_or(|first| id < first));
        }
        traces
    }

    /// After the restore. `restored` has the files that are this disk's own.
    pub(super) fn prepare_watch(&mut self, restore: &Restore, restored: Vec<String>) {
        let Some((own_folder, _)) = &self.given else { return };
        let Ok(files) = look::list(&own_folder.root) else { return };
        let Record { mut watch, mut marks, .. } = std::mem::take(&mut self.watching.record);
        let job = Job { ranks: self.ranks, has_peers: self.has_peers };
        if marks.is_empty() {
            watch = found(&files, job);
        }
        watch.job = job;
        watch.begin(files, restored);
        let choice = restore.choice.map(|(id, _)| id);
        marks.retain(|it| !it.is_own || Some(it.id) <= choice);
        let record = Record { watch, marks, ..Record::default() };
        self.watching =
            Watching { record, is_spread: restore.disks > 1, is_prepared: true, ..Watching::default() };
        if restore.before.attempt > 0 {
            self.keep_small_versions();
        }
    }

    /// As the attempt starts.
    pub(super) fn begin_watch(&mut self, first: SaveId) {
        let restore = self.restore.as_ref().filter(|it| it.acts && it.before.attempt == first.attempt);
        self.watching.is_live = std::mem::take(&mut self.watching.is_prepared) && restore.is_some();
        if self.watching.is_live {
            self.watching.needs_versions = true;
            let step = restore.and_then(|it| it.choice).map_or(0, |(_, step)| step);
            let (at, until) = (look::now() / 1_000_000, self.watching.record.watch.whole_until());
            self.add_mark(Mark { id: first, step, at, until, ..Mark::default() });
        }
    }
}

fn found(files: &Files, job: Job) -> Watch {
    let newest = files.values().map(|it| it.date).max().unwrap_or(0);
    Watch::found(files, job, newest.saturating_sub(LONGEST_SAVE))
}

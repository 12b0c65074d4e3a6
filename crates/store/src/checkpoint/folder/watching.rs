//! The checkpoints that the watch finds: their record, their versions, and their parts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use paceline_core::checkpoint::watch::{File, Look, State, Watch};
use paceline_core::checkpoint::{Disk, Journal};
use paceline_model::checkpoint::{Save, SaveId};
use paceline_model::trainers::End;
use serde::{Deserialize, Serialize};

use super::super::Progress;
use super::super::look;
use super::super::manifest::{Item, Manifest};
use super::super::own_folder::{self, OwnFolder, VERSION};
use super::super::snapshot;
use super::super::versions::{Versions, Way};
use super::Folders;

pub(super) const RECORD: &str = "watch.json";
pub(super) const SIGN_OF_LIFE: &str = "alive";
/// Nothing of ours removes these during an attempt.
pub(in crate::checkpoint) const RECORDS: [&str; 3] = [RECORD, SIGN_OF_LIFE, "disk"];
/// A larger file that the run has found, and has not changed, is taken for data.
const FOUND_BYTES: u64 = 64 << 20;
const MARKS_KEPT: usize = 64;
const KEPT_AT_ONCE_BYTES: u64 = 64 << 20;
/// The hook gives each of these a new file, so a link keeps the old one.
const TORCH_ENDINGS: [&str; 6] = [".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp"];

/// A checkpoint, or the start of an attempt.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Mark {
    pub id: SaveId,
    pub step: u64,
    /// In milliseconds since 1970.
    pub at: u64,
    /// The latest date among its files.
    pub until: u64,
    /// Otherwise the journal has it, or it is a start.
    pub is_own: bool,
    pub is_spread: bool,
}

/// What the next attempt needs to know, if this agent is lost.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub version: u32,
    pub watch: Watch,
    /// The oldest first.
    pub marks: Vec<Mark>,
    /// The latest date in the folder when the attempt had ended.
    pub ended_at: Option<u64>,
}

#[derive(Default)]
pub(super) struct Watching {
    pub record: Record,
    /// A restore has set it up for the next attempt.
    pub is_prepared: bool,
    /// This agent has begun the record's attempt, and has yet to see its end.
    pub is_live: bool,
    pub is_spread: bool,
    /// Its files would not go with a later checkpoint of another disk's.
    pub is_behind: bool,
    /// The journal's save that has turned out to lack a file of another writer's.
    pub refuted: Option<SaveId>,
    /// The draft or the checkpoint is not the one whose versions were last sought.
    pub needs_versions: bool,
    /// Why its last save has no part.
    pub trouble: Option<String>,
}

/// What the watcher's thread is to do after a look.
#[derive(Default)]
pub(in crate::checkpoint) struct Seen {
    pub to_keep: Vec<(String, File, Way)>,
    pub is_busy: bool,
    pub has_news: bool,
    /// In our folder.
    pub has_written: bool,
}

/// Its date, which is by the folder's own clock, tells what a user has changed afterwards.
pub(in crate::checkpoint) fn sign_life(own_folder: &OwnFolder) {
    let _ = fs::write(own_folder.path(SIGN_OF_LIFE), "1");
}

/// The hook looks after such a file.
pub(super) fn is_journaled(journal: &Journal, name: &str) -> bool {
    journal.saves.values().flat_map(|it| &it.writes).any(|it| Path::new(name).starts_with(&it.path))
}

impl Folders {
    /// With the step that the attempt resumes from, if this agent is to watch it.
    pub(in crate::checkpoint) fn watched_folder(&self) -> Option<(OwnFolder, u64)> {
        let (own_folder, _) = self.given.clone().filter(|_| self.watching.is_live)?;
        Some((own_folder, self.restore.as_ref()?.choice.map_or(0, |(_, step)| step)))
    }

    pub(in crate::checkpoint) fn drop_draft(&mut self) {
        self.watching.record.watch.drop_draft();
    }

    pub(in crate::checkpoint) fn see(&mut self, look: Look) -> Seen {
        let (now, watch) = (look.now, &mut self.watching.record.watch);
        let before = watch.look(look);
        let had_draft = watch.draft().is_some();
        let state = before.or_else(|| watch.decide(now));
        let (is_busy, is_behind) = (watch.is_busy(now), self.watching.is_spread && watch.is_saving());
        self.watching.needs_versions |= state.is_some() || (watch.draft().is_some() && !had_draft);
        let has_news =
            state.is_some() | (std::mem::replace(&mut self.watching.is_behind, is_behind) != is_behind);
        state.into_iter().for_each(|state| self.adopt(&state, false));
        if self.watching.needs_versions && self.watching.record.watch.draft().is_some() {
            self.write_record();
        }
        let to_keep = std::mem::take(&mut self.watching.needs_versions).then(|| self.missing_versions());
        Seen { has_written: to_keep.is_some(), to_keep: to_keep.unwrap_or_default(), is_busy, has_news }
    }

    /// By name, the files of the newest checkpoints that this disk holds.
    pub(super) fn held_files(&self) -> BTreeMap<(String, File), PathBuf> {
        let Some((_, local_copies)) = &self.given else { return BTreeMap::new() };
        let parts = local_copies.ids().into_iter().rev().take(2).flat_map(|id| local_copies.manifests(id));
        let files_of = |part: Manifest| {
            let key = |it: &Item| (it.name.clone(), File { size: it.size, date: it.modified_nanos });
            Vec::from_iter(
                part.contents().map(|(number, item)| (key(item), local_copies.path(&part, number))),
            )
        };
        parts.flat_map(files_of).collect()
    }

    /// And removes those that are no longer needed. The small ones come first, as a log may soon change again.
    fn missing_versions(&mut self) -> Vec<(String, File, Way)> {
        self.read();
        let Some(versions) = self.given.as_ref().map(|(own_folder, _)| Versions::new(own_folder)) else {
            return Vec::new();
        };
        let (held, mut wanted) = (self.held_files(), self.watching.record.watch.versions());
        wanted.retain(|it| !it.name.ends_with('/') && !is_journaled(&self.journal, &it.name));
        versions.retain(wanted.iter().map(|it| (&*it.name, it.file)));
        wanted.retain(|it| {
            versions.get(&it.name, it.file).is_none() && !held.contains_key(&(it.name.clone(), it.file))
        });
        wanted.sort_by_key(|it| it.file.size);
        let with_way = |it: paceline_core::checkpoint::watch::Version| {
            let way = match it.is_found {
                _ if it.is_numbered && it.file.size > snapshot::SMALL_BYTES => Way::Link,
                true if TORCH_ENDINGS.iter().any(|ending| it.name.ends_with(ending)) => Way::Link,
                true => Way::Copy(10),
                false => Way::Copy(2),
            };
            (it.name, it.file, way)
        };
        wanted.into_iter().map(with_way).collect()
    }

    /// A restart may overwrite a small file before the watch has copied it. A large one takes as long to save.
    pub(super) fn keep_small_versions(&mut self) {
        let Some(versions) = self.given.as_ref().map(|(own_folder, _)| Versions::new(own_folder)) else {
            return;
        };
        let mut room = KEPT_AT_ONCE_BYTES;
        for (name, file, way) in self.missing_versions() {
            let Some(left) = room.checked_sub(file.size.max(KEPT_AT_ONCE_BYTES / 64)) else { return };
            room = left;
            // The watch tries again, and warns.
            let _ = versions.keep(&name, file, way, &Progress::default(), || false);
        }
    }

    /// Makes a checkpoint of a whole save, unless the journal has that. `is_final`: the job has succeeded.
    fn adopt(&mut self, state: &State, is_final: bool) {
        self.read();
        let (journal, disk) = (&self.journal, self.disk());
        let (journaled, own): (Vec<_>, Vec<_>) =
            state.changed.iter().partition(|(name, _)| is_journaled(journal, name));
        // The journal may have the next save already.
        let has_written = |save: &paceline_core::checkpoint::Save| {
            save.writes.iter().any(|write| journaled.iter().any(|(_, it)| write.date == Some(it.date)))
        };
        let last = journal.saves.iter().rfind(|(_, it)| has_written(it));
        let last = last.or(journal.saves.iter().rfind(|(_, it)| !it.has_open_writes()));
        let sizes = last.iter().flat_map(|(_, it)| &it.writes).filter_map(|it| disk.date_and_size(&it.path));
        let usual = sizes.map(|(_, size)| size).max().unwrap_or(0);
        let is_minor = state.is_minor || own.iter().all(|(_, it)| it.size < usual / 2);
        let last = last.map(|(id, it)| Mark { id: *id, step: it.step, at: it.at, ..Mark::default() });
        let last = last.into_iter().chain(self.watching.record.marks.last().copied()).max_by_key(|it| it.id);
        let mut mark = Mark { is_own: false, ..last.unwrap_or_default() };
        if journaled.is_empty() && (is_final || !is_minor || self.journal.saves.is_empty()) {
            let (id, now) = (self.next_id(), look::now() / 1_000_000);
            let (step, at) = if is_minor { (mark.step, mark.at) } else { (state.step.unwrap_or(0), now) };
            match self.make_part(id, step, state, is_final) {
                Ok(false) => {}
                Ok(true) => {
                    mark = Mark { id, step, at, is_own: true, is_spread: self.watching.is_spread, ..mark };
                    self.watching.trouble = None;
                }
                // The script no longer wants it, as Keras does not its last backup.
                Err(_) if state.changed.keys().any(|it| disk.date(Path::new(it)).is_none()) => {}
                Err(error) => self.cannot_snapshot(&error),
            }
        }
        self.add_mark(Mark { until: self.watching.record.watch.whole_until(), ..mark });
    }

    fn cannot_snapshot(&mut self, error: &io::Error) {
        let why = self.watching.trouble.insert(format!("a checkpoint cannot be copied: {error}")).clone();
        self.warn_once(why);
    }

    pub(super) fn add_mark(&mut self, mark: Mark) {
        let marks = &mut self.watching.record.marks;
        match marks.last_mut().filter(|it| it.id == mark.id) {
            Some(last) => last.until = mark.until,
            None => marks.push(mark),
        }
        marks.drain(..marks.len().saturating_sub(MARKS_KEPT));
        self.write_record();
    }

    pub(super) fn write_record(&mut self) {
        // A folder that the script has removed stays so.
        let given = self.given.as_ref().filter(|(own_folder, _)| own_folder.root.exists());
        let Some(path) = given.map(|(own_folder, _)| own_folder.path(RECORD)) else { return };
        self.watching.record.version = VERSION;
        let written = own_folder::make_parent(&path)
            .and_then(|()| own_folder::write_json(&path, &self.watching.record));
        if let Err(error) = written {
            self.warn_once(format!("cannot keep a record of the saves: {error}"));
        }
    }

    /// After all that this disk has heard of. Disks that save together then mostly agree, and need not.
    fn next_id(&self) -> SaveId {
        let first = self.first.unwrap_or_default();
        let held = self.given.iter().flat_map(|(_, local_copies)| local_copies.ids());
        let marks = self.watching.record.marks.iter().map(|it| it.id);
        let known = self.journal.saves.keys().copied().chain(marks).chain(held).chain(self.retention.named());
        let latest = known.filter(|it| it.is_of_the_attempt_of(first)).max().unwrap_or(first);
        SaveId { count: latest.count.saturating_add(1), ..first }
    }

    /// Says whether that is a new checkpoint.
    fn make_part(&mut self, id: SaveId, step: u64, state: &State, is_final: bool) -> io::Result<bool> {
        self.take_snapshot(is_final)?;
        let (Some((own_folder, local_copies)), Some(snapshots)) = (self.given.clone(), &self.snapshots)
        else {
            return Ok(!is_final || !state.is_minor && self.journal.saves.is_empty());
        };
        let versions = Versions::new(&own_folder);
        let source = |name: &str, file| versions.get(name, file).unwrap_or(own_folder.root.join(name));
        let is_as_it_was = |name: &str, file| {
            own_folder.root.join(name).symlink_metadata().is_ok_and(|it| look::version_of(&it) == file)
        };
        let carried = BTreeMap::from_iter(snapshots.carried.iter().map(|it| (&it.name, it)));
        let (mut files, mut is_new) = (Vec::new(), false);
        for (name, file) in state.all.iter().filter(|(name, _)| !name.ends_with('/')) {
            let is_stable = state.numbered.contains(name) && file.size > snapshot::SMALL_BYTES;
            let item = snapshot::item_of(&own_folder, name, *file, &source(name, *file));
            let Some(item) = item.map(|it| Item { is_stable, ..it }) else { continue };
            match carried.get(name).filter(|it| it.is_same_as(&item)) {
                Some(same) => files.push((*same).clone()),
                None if snapshots.listing.get(name).is_some_and(|it| it.is_same_as(&item)) => {
                    // An earlier run may have written what a resume needs.
                    files.extend(
                        (file.size <= FOUND_BYTES && !snapshots.others.contains(name)).then_some(item),
                    )
                }
                None if !state.changed.contains_key(name)
                    && versions.get(name, *file).is_none()
                    && !is_as_it_was(name, *file) => {}
                None => {
                    is_new = true;
                    files.push(item)
                }
            }
        }
        if !is_new || self.without_snapshot().next().is_some() {
            return Ok(false);
        }
        // A part of the journal's may have more, such as the best checkpoint.
        let is_journals = |it: &&Item| !state.all.contains_key(&it.name) && !self.journal.saves.is_empty();
        let is_there =
            |it: &&Item| own_folder.root.join(&it.name).symlink_metadata().is_ok_and(|file| it.is(&file));
        files.extend(snapshots.carried.iter().filter(is_journals).filter(is_there).cloned());
        // The other disks' files are needed too, as far as we can tell.
        let manifest = Manifest { step, is_sharded: snapshots.part > 0, files, ..snapshots.manifest(id) };
        let kept = |it: &Item| versions.get(&it.name, File { size: it.size, date: it.modified_nanos });
        let draft = snapshot::gather(&own_folder, &local_copies, manifest, kept)?;
        let carried = draft.manifest.files.clone();
        local_copies.put(draft)?;
        if let Some(snapshots) = &mut self.snapshots {
            snapshots.listing.extend(
                carried
                    .iter()
                    .map(|it| (it.name.clone(), Item { is_stable: false, blake3: None, ..it.clone() })),
            );
            carried.iter().for_each(|item| _ = snapshots.others.remove(&item.name));
            (snapshots.latest, snapshots.carried) = (Some(id), carried);
        }
        Ok(true)
    }

    /// When no machine has processes any more.
    pub(super) fn end_watch(&mut self, end: End) {
        let Some((own_folder, _)) = self.watched_folder() else { return };
        self.watching.is_live = false;
        let Ok(mut files) = look::list(&own_folder.root).map_err(|it| self.cannot_snapshot(&it)) else {
            return;
        };
        let marks = &self.watching.record.marks;
        let began = marks.last().map_or(0, |it| it.until);
        let has_saved = !self.journal.saves.is_empty() || marks.iter().any(|it| it.is_own);
        if end == End::Succeeded {
            // What has a draft's name is a result after all. So is a log, if there is nothing else.
            let has_only_logs = !has_saved && files.values().all(|it| it.date <= began);
            let is_new = |item: &Item| {
                let is_same = |it: &Item| it.is_same_as(item);
                self.snapshots.as_ref().is_some_and(|it| !it.listing.get(&item.name).is_some_and(is_same))
            };
            let is_a_result = |it: &Item| match snapshot::is_log(&it.name) {
                true => has_only_logs && it.modified_nanos > began,
                false => it.link.is_none() && is_new(it),
            };
            let results = snapshot::list(&own_folder).unwrap_or_default().into_values().filter(is_a_result);
            files.extend(results.map(|it| (it.name, File { size: it.size, date: it.modified_nanos })));
        }
        let (record, now) = (&mut self.watching.record, look::now());
        record.ended_at = files.values().map(|it| it.date).max().max(Some(record.watch.whole_until()));
        let before = record.watch.last_look(files, now);
        before.into_iter().for_each(|state| self.adopt(&state, false));
        let state = self.watching.record.watch.end(end, now);
        if end >= End::Stopped {
            self.refute_journal();
        }
        if state.is_some() && end != End::Succeeded {
            let _ = self.take_snapshot(true);
        }
        state.iter().for_each(|state| self.adopt(state, end == End::Succeeded));
        let watch = &self.watching.record.watch;
        // A disk that had no share of the other disks' last checkpoint is not expected in their next.
        let own = self.watching.record.marks.iter().rfind(|it| it.is_own).map_or(0, |it| it.id.count);
        let end_here = if self.next_id().count > own + 2 { end.min(End::Exited) } else { end };
        let is_short = !watch.unfinished().0.is_empty() || (state.is_none() && watch.takes_part(end_here));
        // The journal knows better what its own saves have.
        let last = self.watching.record.marks.iter().rfind(|it| it.id.count > 0);
        let has_own = self.journal.saves.is_empty() || last.is_some_and(|it| it.is_own);
        self.watching.is_behind = end != End::Succeeded && has_own && is_short;
        self.write_record();
    }

    /// A kill may come between a `torch.save` and a file that the script writes beside it each time.
    fn refute_journal(&mut self) {
        let watch = &self.watching.record.watch;
        let is_anothers = watch.culprits().any(|name| !is_journaled(&self.journal, name));
        let Some(mut last) = self.journal.saves.last_entry().filter(|_| is_anothers) else { return };
        let is_plain = last.get().writes.iter().all(|it| it.declared.is_none());
        let is_among = |it: &Path| it.to_str().is_some_and(|it| watch.unfinished().0.contains_key(it));
        if is_plain && last.get().passed.is_empty() && last.get().writes.iter().any(|it| is_among(&it.path)) {
            (last.get_mut().is_refuted, self.watching.refuted) = (true, Some(*last.key()));
        }
    }

    /// For the coordinator, the newest first.
    pub(super) fn watched_saves(&self) -> impl Iterator<Item = Save> {
        let marks = self.watching.record.marks.iter().rev().filter(|it| it.is_own);
        marks.map(|&Mark { id, step, at, is_spread, .. }| Save {
            id,
            step,
            at: (at as i64).saturating_sub(self.started as i64),
            is_spread,
            ..Save::default()
        })
    }
}

//! What one agent knows of the script's folders, and all that it does to them. Every call may block.

mod going_back;
mod resuming;
mod snapshots;
mod watching;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use going_back::Traces;
use paceline_core::checkpoint::{Disk, Findings, Journal, Occasion, Search, Start, Verdict};
use paceline_model::checkpoint::{
    Copying, Damage, Inventory, Restore, Retention, Review, SaveId, Unreadable, series,
};
use paceline_model::limits;
use paceline_model::trainers::End;
use snapshots::Snapshots;
use watching::Watching;
pub(super) use watching::{RECORDS, sign_life};

use super::apply::Places;
use super::cache::Cache;
use super::files::Files;
use super::journal::{Reader, by_id};
use super::local_copies::LocalCopies;
use super::manifest::Item;
use super::own_folder::{self, OwnFolder, VERSION};
use super::scan;
use super::snapshot;
use super::versions::Versions;
use super::{placing, records};

/// In `.paceline`: the id of the held checkpoint that no rotation removes, for a rerun.
const PINNED: &str = "pinned.json";

#[derive(serde::Serialize, serde::Deserialize)]
struct Pinned {
    version: u32,
    id: SaveId,
}

#[derive(Default)]
pub(super) struct Folders {
    /// `--checkpoint-dir`.
    pub given: Option<(OwnFolder, LocalCopies)>,
    /// The script had removed it, when it was last opened.
    was_removed: bool,
    places: Places,
    reader: Reader,
    journal: Journal,
    /// The least id of the last attempt that this machine started.
    first: Option<SaveId>,
    /// The last that was done, of this attempt or the one to come.
    restore: Option<Restore>,
    snapshots: Option<Snapshots>,
    /// It has a task in the background, and so acts for its disk.
    is_copying: bool,
    retention: Retention,
    watching: Watching,
    /// The most ranks that the job may have, and whether some are on other machines.
    pub ranks: u64,
    pub has_peers: bool,
    /// With `--resume-args`.
    pub finds_resume_path: bool,
    pub inventory: Inventory,
    pub cache: Cache,
    /// The newest save that the cache has been told of, and whether that had ended.
    cached: Option<(SaveId, bool)>,
    /// In milliseconds since 1970.
    started: u64,
    warned: BTreeSet<String>,
}

impl Folders {
    pub(super) fn new(state_dir: &Path, workdir: PathBuf) -> Self {
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let (places, reader) =
            (Places { workdir, ..Places::default() }, Reader::new(state_dir.join("journal")));
        Self { places, reader, started, ..Self::default() }
    }

    /// Gives the number of its disk.
    pub(super) fn open(&mut self, folder: &Path, unique: u64) -> io::Result<u64> {
        self.was_removed = self.given.is_some() && !folder.exists();
        let root = fs::create_dir_all(folder)
            .and_then(|()| folder.canonicalize())
            .map_err(own_folder::about(folder))?;
        let own_folder = OwnFolder { root };
        if self.given.is_none() {
            (self.places.root, self.reader) =
                (own_folder.root.clone(), Reader::new(own_folder.path("journal")));
            self.given = Some((own_folder.clone(), LocalCopies::new(&own_folder)));
            self.read();
            records::migrate(&own_folder, self.reader.settled_before, &mut self.journal);
            self.retention.pinned = own_folder::read_json(&own_folder.path(PINNED)).map(|it: Pinned| it.id);
        }
        own_folder.disk(unique)
    }

    pub(super) fn begin(&mut self, first: SaveId) {
        (self.first, self.inventory.damage, self.inventory.is_reset) = (Some(first), None, false);
        self.snapshots.iter_mut().for_each(|snapshots| snapshots.latest = Some(first));
        self.begin_watch(first);
    }

    pub(super) fn follow(&mut self, copying: Option<&Copying>) {
        self.is_copying = copying.is_some();
        let before = self.retention.pinned;
        copying.into_iter().for_each(|it| self.retention.follow(it));
        if let Some(((own_folder, _), id)) = self.given.as_ref().zip(self.retention.pinned)
            && Some(id) != before
            && let Err(error) =
                own_folder::write_json(&own_folder.path(PINNED), &Pinned { version: VERSION, id })
        {
            self.warn_once(format!(
                "a rerun will not know which checkpoint came before the bad loss: {error}"
            ));
        }
    }

    /// The hook may be waiting for a snapshot, or be about to write a save that needs the last one's memory.
    pub(super) fn needs_prompt_looks(&self) -> bool {
        self.snapshots.is_some() || self.cache.is_on()
    }

    pub(super) fn warn_once(&mut self, warning: String) {
        if self.warned.insert(series(&warning)) {
            tracing::warn!("{warning}");
        }
    }

    fn read(&mut self) {
        self.reader.read(&mut self.journal);
    }

    fn disk(&self) -> Files {
        Files(self.places.root.clone())
    }

    /// Other machines' ranks are about to pass the newest save, and will not say so here.
    pub(super) fn awaits_other_ranks(&self) -> bool {
        self.without_snapshot()
            .next_back()
            .is_some_and(|(_, save)| !save.passed.is_empty() && !save.is_passed())
    }

    /// `is_quiet`: no machine has processes, so no step will follow the last save.
    pub(super) fn refresh(&mut self, is_quiet: bool) {
        self.read();
        self.tell_cache(is_quiet);
        let passed =
            Vec::from_iter(self.without_snapshot().filter(|(_, save)| save.is_passed()).map(|(id, _)| *id));
        let taken = self.take_snapshot(is_quiet);
        // A later look that tries nothing does not mend it.
        if taken.is_err() || self.without_snapshot().next().is_none() {
            let trouble = taken.as_ref().err().map(|it| format!("a checkpoint cannot be copied: {it}"));
            self.inventory.snapshot_trouble = trouble.or(self.watching.trouble.clone());
        }
        if let Err(error) = taken {
            self.warn_once(format!("a checkpoint cannot be copied: {error}"));
        }
        // The hook waits for this before its next save.
        for sign in self
            .given
            .iter()
            .flat_map(|(own_folder, _)| passed.iter().map(|id| own_folder.path(&format!("kept/{id}.seen"))))
        {
            let _ = own_folder::make_parent(&sign).and_then(|()| fs::File::create_new(sign));
        }
        self.tidy();
        self.inventory.pinned = self.retention.pinned;
        let keep = Vec::from_iter(self.retention.named().chain(self.retention.pinned));
        let is_listed = |(place, id): (usize, SaveId)| place < limits::CHECKPOINTS - 6 || keep.contains(&id);
        let disk = self.disk();
        let mut saves = Vec::from_iter(self.watched_saves());
        saves.extend(self.journal.summaries(&disk, self.started));
        saves.sort_by_key(|it| std::cmp::Reverse(it.id));
        let saves = saves.into_iter().enumerate();
        self.inventory.saves =
            saves.filter(|(place, it)| is_listed((*place, it.id))).map(|(_, it)| it).collect();
        if let Some((_, local_copies)) = &self.given {
            let ids = local_copies.ids().into_iter().rev().enumerate().filter(|it| is_listed(*it));
            self.inventory.held = ids.filter_map(|(_, id)| local_copies.holding(id)).collect();
        }
        self.inventory.unchanged = self.unchanged();
    }

    fn tell_cache(&mut self, is_quiet: bool) {
        let Some((id, newest)) = self.journal.saves.last_key_value() else { return };
        let has_ended = is_quiet || newest.is_passed();
        if self.cached >= Some((*id, has_ended)) {
            return;
        }
        self.cached = Some((*id, has_ended));
        let paths = || newest.writes.iter().map(|it| self.places.root.join(&it.path)).collect();
        if has_ended { self.cache.write_has_ended(paths) } else { self.cache.write_begins() }
    }

    fn tidy(&mut self) {
        // A lost machine may send the job back to any of those, past all the saves since.
        let may_go_back = self.snapshots.as_ref().is_some_and(|snapshots| snapshots.total > 1);
        self.journal.forget_old(may_go_back.then(|| self.retention.named().min().unwrap_or_default()));
        // Of the machines that share the folder, only one removes anything.
        let Some((own_folder, local_copies)) = self.given.as_ref().filter(|_| self.is_copying) else {
            return;
        };
        let held = local_copies.ids();
        local_copies
            .retain(|id| id > held.last().copied().unwrap_or_default() || self.retention.keeps(&held, id));
        let newest = self.journal.saves.keys().next_back().copied().unwrap_or_default();
        for folder in ["kept", "saves"].map(|it| own_folder.path(it)) {
            for (id, name) in by_id(&folder).into_iter().filter(|(id, _)| *id < newest) {
                if self
                    .journal
                    .saves
                    .get(&id)
                    .is_none_or(|it| it.is_passed() && it.held.is_empty() && !name.ends_with(".seen"))
                {
                    let _ = fs::remove_file(folder.join(&name))
                        .or_else(|_| fs::remove_dir_all(folder.join(name)));
                }
            }
        }
    }

    /// Before this attempt. `unreadable` is what the first cause of the last one could not load.
    pub(super) fn take_stock(&mut self, attempt: u32, unreadable: Option<Unreadable>, end: End) {
        self.read();
        self.end_watch(end);
        self.read_record();
        let disk = self.disk();
        match self.first.filter(|_| self.given.is_none()) {
            Some(first) if first.attempt + 1 == attempt => {
                self.find_leftovers(first, SaveId { attempt, ..first })
            }
            // The job has gone on without this machine, and may have written those files since.
            Some(_) => self.journal = Journal::default(),
            None => {}
        }
        // It is asked again after the training's end, as the store may have recovered.
        self.inventory.upload_trouble = None;
        let is_partial = self.restore.as_ref().is_some_and(|it| it.is_partial);
        let unreadable = unreadable.filter(|it| !(is_partial && it.is_missing));
        self.journal.unreadable.retain(|(_, is_missing)| !(is_partial && *is_missing));
        let damage = self.journal.weigh_failed_loads(unreadable, &disk);
        self.inventory.damage = damage;
        let Some((own_folder, local_copies)) = self.given.clone() else { return };
        let fetched = self.restore.as_ref().filter(|it| !it.sources.is_empty()).and_then(|it| it.choice);
        let is_corrupt = |item: Item| {
            self.journal
                .unreadable
                .iter()
                .any(|(path, is_missing)| !is_missing && Path::new(&item.name).starts_with(path))
        };
        let fetched =
            fetched.filter(|(id, _)| local_copies.manifests(*id).flat_map(|it| it.files).any(is_corrupt));
        self.inventory.damage = fetched
            .map(|(id, _)| Damage { id, has_earlier: false })
            .or(damage)
            .or_else(|| self.journal.adopt_corrupt(&disk));
        let differs = |item: Item| {
            disk.date_and_size(item.name.as_ref()).is_some_and(|it| it != (item.modified_nanos, item.size))
        };
        let is_outdated = |(id, save): (&SaveId, &paceline_core::checkpoint::Save)| {
            let is_its = |item: &Item| save.writes.iter().any(|it| it.path == Path::new(&item.name));
            save.is_outdated(&disk)
                || local_copies.manifests(*id).flat_map(|it| it.files).filter(is_its).any(differs)
        };
        if attempt == 0
            && (self.journal.saves.last_key_value().is_some_and(is_outdated) || self.is_record_outdated())
        {
            tracing::info!(
                "--checkpoint-dir has been changed since the last run, so that run's copies are not used"
            );
            self.journal = Journal::default();
            own_folder.forget_saves();
            self.forget_record(&own_folder);
            local_copies.retain(|_| false);
            self.given.iter().for_each(|(own_folder, _)| _ = fs::remove_file(own_folder.path(PINNED)));
            self.retention.pinned = None;
            self.inventory.is_reset = true;
        }
        for manifest in local_copies.ids().into_iter().flat_map(|id| local_copies.manifests(id)) {
            if let Err(trouble) = local_copies.check(&manifest) {
                tracing::warn!(
                    "this machine's part of step {} is of no use: {}",
                    manifest.step,
                    trouble.text()
                );
            }
        }
    }

    fn find_leftovers(&mut self, first: SaveId, before: SaveId) {
        for folder in self.journal.folders_of_interest(first) {
            if let Some(path) = scan::leftovers(&mut self.journal, &folder, before) {
                let path = path.display();
                self.warn_once(format!("{path} is of a save that another run has not finished, so the files beside it may be incomplete"));
            }
        }
        // Outside a review, no other run's save may be in the journal.
        if before != first {
            self.journal.saves.remove(&SaveId::default());
        }
    }

    /// For a process that is about to train. It waits while any later files are copied.
    pub(super) fn review(&mut self, process: Review) -> Findings {
        self.read();
        let (first, has_folder) = (self.first.unwrap_or_default(), self.given.is_some());
        if !has_folder {
            self.find_leftovers(first, first);
        }
        let choice =
            self.restore.as_ref().filter(|it| it.before.attempt == first.attempt).and_then(|it| it.choice);
        let findings = self.journal.review(Start { first, choice, process, has_folder }, &self.disk());
        self.journal.saves.remove(&SaveId::default());
        self.places.apply(&findings.operations);
        findings.warning.clone().into_iter().for_each(|warning| self.warn_once(warning));
        if let Verdict::GoesBack(path) = &findings.verdict {
            self.journal.unreadable.push((path.clone(), false));
        }
        findings
    }

    /// Call it once every part of the choice is among the local copies.
    pub(super) fn restore(&mut self, restore: &Restore, least_ranks: usize) -> io::Result<()> {
        self.snapshots = None;
        if restore.acts {
            self.read();
            let restore = &self.corrected(restore);
            let traces = self.go_back(Some(restore));
            self.repair(Some(restore), restore.before);
            self.place(restore, least_ranks, &traces)?;
        }
        let path = (self.finds_resume_path && restore.acts).then(|| self.resume_path(restore)).flatten();
        self.inventory.resume_path = path.and_then(|it| it.into_os_string().into_string().ok());
        self.restore = Some(restore.clone());
        Ok(())
    }

    fn repair(&mut self, restore: Option<&Restore>, before: SaveId) {
        self.read();
        let (occasion, disk) = (Occasion { restore, has_folder: self.given.is_some() }, self.disk());
        let unreadable =
            self.journal.unreadable.first().cloned().filter(|_| self.first.is_some_and(|it| it.attempt > 0));
        let operations = self.journal.repair(occasion, &disk);
        self.places.apply(&operations);
        let is_beyond_help = operations.is_empty() && restore.is_none_or(|it| it.sources.is_empty());
        if let Some((path, _)) = unreadable
            .filter(|(path, is_missing)| is_beyond_help && (!is_missing || self.journal.is_saving_near(path)))
        {
            let path = self.places.root.join(path);
            tracing::warn!(
                "{} cannot be loaded, and no earlier checkpoint is left to go back to",
                path.display()
            );
        }
        if let Err(error) = self.reader.settle(&self.journal, before) {
            self.warn_once(format!("cannot write the journal of the saves: {error}"));
        }
    }

    fn place(&mut self, restore: &Restore, least_ranks: usize, traces: &Traces) -> io::Result<()> {
        let Some((own_folder, local_copies)) = self.given.clone() else { return Ok(()) };
        let choice = restore.choice.map(|(id, _)| id);
        // Later attempts have the journal, and another machine's part of a checkpoint has no marker.
        if self.restore.is_none() {
            let sees_all_ranks = restore.disks == 1 && restore.sources.is_empty();
            let search = Search { disk: &self.disk(), journal: &self.journal, sees_all_ranks, least_ranks };
            self.places.apply(&search.torn());
        }
        local_copies.remove_drafts();
        let parts = Vec::from_iter(choice.into_iter().flat_map(|id| local_copies.manifests(id)));
        let mut others = BTreeSet::from_iter(parts.iter().flat_map(|it| &it.files).map(|it| it.name.clone()));
        let carried: Vec<Item> = match &*restore.sources {
            [] => parts.into_iter().flat_map(|part| part.files).collect(),
            _ => {
                let largest = parts.iter().flat_map(|it| &it.files).map(|it| it.size).max().unwrap_or(0);
                let is_own = |part| part % restore.disks.max(1) == restore.part;
                placing::place(&own_folder, &local_copies, &parts, is_own, |it| {
                    traces.is_the_users(it, largest)
                })?
            }
        };
        local_copies.retain(|id| Some(id) <= choice || id >= restore.before);
        self.retention.restored(&local_copies.ids());
        self.prepare_watch(restore, carried.iter().map(|it| it.name.clone()).collect());
        if restore.holds {
            // The next snapshot meets the same trouble, and warns of it.
            let listing = snapshot::list(&own_folder).unwrap_or_default();
            let (part, total) = (restore.part, restore.disks);
            carried.iter().for_each(|item| _ = others.remove(&item.name));
            self.snapshots = Some(Snapshots { part, total, latest: None, listing, carried, others });
        }
        Ok(())
    }

    /// At the end of the run, when no machine has processes.
    pub(super) fn close(&mut self, has_succeeded: bool, end: End) {
        let Some(first) =
            self.first.filter(|_| self.given.is_none() || self.restore.as_ref().is_some_and(|it| it.acts))
        else {
            return;
        };
        let next = SaveId { attempt: first.attempt + 1, ..first };
        if !has_succeeded && self.inventory.for_attempt <= Some(next.attempt) {
            self.read();
            if self.given.is_none() {
                self.find_leftovers(first, next);
            }
            self.end_watch(end);
            self.go_back(None);
            self.repair(None, next);
        }
        let Some((own_folder, _)) = self.given.clone().filter(|_| has_succeeded) else { return };
        Versions::new(&own_folder).clear();
        if self.restore.as_ref().is_some_and(|it| it.disks == 1 && !it.holds) {
            self.forget_record(&own_folder);
            own_folder.remove_if_unused();
            if self.was_removed {
                let _ = fs::remove_dir(&own_folder.root);
            }
        }
    }
}

//! What one agent knows of the script's folders, and all that it does to them. Every call may block.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use paceline_model::checkpoint::{Copying, Damage, Holding, Inventory, Restore, Retention, SaveId};
use paceline_model::limits;

use super::cache::Cache;
use super::home::{self, Home, VERSION};
use super::manifest::{Item, Manifest};
use super::records::{Record, Records, SPREAD};
use super::shelf::Shelf;
use super::snapshot::{self, Listing};
use super::{layouts, placing, undo};

/// The hook waits for this flag before its next save.
const SEALED: &str = "sealed";
/// A restore has left this record standing.
const SETTLED: &str = "settled";

/// For a disk that makes a part of each of one attempt's checkpoints.
struct Sealing {
    part: u32,
    total: u32,
    /// The latest that is sealed, or the attempt's least id. Absent until the attempt starts.
    latest: Option<SaveId>,
    /// As of then.
    listing: Listing,
    carried: Vec<Item>,
    /// The files that the restore took from other disks' parts, which those disks carry on.
    others: BTreeSet<String>,
}

pub(super) struct Folders {
    /// `--checkpoint-dir`.
    pub given: Option<(Home, Shelf)>,
    homes: BTreeSet<Home>,
    records: Records,
    /// With no `--checkpoint-dir`, only these runs' saves are ours to touch.
    runs: BTreeSet<u32>,
    /// The last that was done, of this attempt or the one to come.
    restore: Option<Restore>,
    sealing: Option<Sealing>,
    /// It has a duty in the background, and so acts for its disk.
    is_copying: bool,
    retention: Retention,
    pub inventory: Inventory,
    pub cache: Cache,
    /// The newest save that the cache has been told of, and whether that had ended.
    cached: Option<(SaveId, bool)>,
    started: SystemTime,
    warned: BTreeSet<String>,
}

impl Folders {
    pub(super) fn new(started: SystemTime) -> Self {
        Self {
            given: None,
            homes: BTreeSet::new(),
            records: Records::default(),
            runs: BTreeSet::new(),
            restore: None,
            sealing: None,
            is_copying: false,
            retention: Retention::default(),
            inventory: Inventory::default(),
            cache: Cache::default(),
            cached: None,
            started,
            warned: BTreeSet::new(),
        }
    }

    /// Gives the number of its disk.
    pub(super) fn open(&mut self, folder: &Path, unique: u64) -> io::Result<u64> {
        let root = std::fs::create_dir_all(folder)
            .and_then(|()| folder.canonicalize())
            .map_err(home::about(folder))?;
        let home = Home { root };
        self.given.get_or_insert_with(|| (home.clone(), Shelf::new(&home)));
        self.homes.insert(home.clone());
        home.disk(unique)
    }

    pub(super) fn watch(&mut self, root: PathBuf) {
        self.homes.retain(|home| self.given.is_some() || home.root.exists());
        self.homes.insert(Home { root });
    }

    pub(super) fn begin(&mut self, first: SaveId) {
        self.runs.insert(first.run);
        (self.inventory.damage, self.inventory.is_reset) = (None, false);
        self.sealing.iter_mut().for_each(|sealing| sealing.latest = Some(first));
    }

    pub(super) fn follow(&mut self, copying: Option<&Copying>) {
        self.is_copying = copying.is_some();
        copying.into_iter().for_each(|it| self.retention.follow(it));
    }

    /// The hook may be waiting for a seal, or be about to write a save that needs the last one's memory.
    pub(super) fn needs_prompt_looks(&self) -> bool {
        self.sealing.is_some() || self.cache.is_on()
    }

    pub(super) fn warn_once(&mut self, warning: String) {
        if self.warned.insert(home::series(&warning)) {
            tracing::warn!("{warning}");
        }
    }

    fn read(&mut self) {
        self.records.refresh(&self.homes, |id| self.given.is_some() || self.runs.contains(&id.run));
    }

    /// Of the machines that share `--checkpoint-dir`, only one removes anything.
    fn acts(&self) -> bool {
        // A coordinator of the first release gives no duties.
        self.given.is_none() || self.is_copying || (self.restore.is_none() && !self.runs.is_empty())
    }

    /// `is_quiet`: no machine has processes, so no step will follow the last save.
    pub(super) fn refresh(&mut self, is_quiet: bool) {
        self.read();
        self.tell_cache(is_quiet);
        if let Err(error) = self.seal(is_quiet) {
            self.warn_once(format!("a checkpoint cannot be copied: {error}"));
        }
        if self.acts() {
            self.tidy();
        }
        let keep = Vec::from_iter(self.retention.named());
        let is_listed = |(place, id): (usize, SaveId)| place < limits::CHECKPOINTS - 6 || keep.contains(&id);
        let records =
            self.records.0.iter().rev().enumerate().filter(|(place, it)| is_listed((*place, it.id)));
        self.inventory.saves = records.map(|(_, record)| record.to_save(self.started)).collect();
        if let Some((_, shelf)) = &self.given {
            let ids = shelf.ids().into_iter().rev().enumerate().filter(|it| is_listed(*it));
            self.inventory.held = ids.filter_map(|(_, id)| shelf.holding(id)).collect();
        }
        self.inventory.unchanged = self.unchanged();
    }

    fn tell_cache(&mut self, is_quiet: bool) {
        let Some(newest) = self.records.0.last() else { return };
        let has_ended = is_quiet || newest.has(&["passed"]);
        if self.cached >= Some((newest.id, has_ended)) {
            return;
        }
        self.cached = Some((newest.id, has_ended));
        let paths = || newest.paths().into_iter().map(|it| newest.home.root.join(it.path)).collect();
        if has_ended { self.cache.write_has_ended(paths) } else { self.cache.write_begins() }
    }

    fn tidy(&mut self) {
        // A lost machine may send the job back to any of those, past all the saves since.
        let may_go_back = self.sealing.as_ref().is_some_and(|sealing| sealing.total > 1);
        self.records.tidy(may_go_back.then(|| self.retention.named().min().unwrap_or_default()));
        if let Some((_, shelf)) = &self.given {
            let held = shelf.ids();
            shelf.retain(|id| {
                id > held.last().copied().unwrap_or_default() || self.retention.keeps(&held, id)
            });
        }
    }

    /// The records of this attempt that no part has taken in yet.
    fn unsealed(&self) -> impl DoubleEndedIterator<Item = &Record> {
        let latest = self.sealing.as_ref().and_then(|sealing| sealing.latest);
        let is_unsealed = move |id: SaveId| latest.is_some_and(|it| id > it && id.is_of_the_attempt_of(it));
        self.records.0.iter().filter(move |record| is_unsealed(record.id))
    }

    fn seal(&mut self, is_quiet: bool) -> io::Result<()> {
        let (Some((home, shelf)), Some(sealing)) = (self.given.clone(), &self.sealing) else { return Ok(()) };
        let Some(newest) = self.unsealed().next_back().cloned() else { return Ok(()) };
        self.unsealed().filter(|_| sealing.total > 1).for_each(|record| record.flag(SPREAD));
        // The script may yet rename what it has saved, or point to it.
        let is_over = newest.has(&["passed"]) || (is_quiet && (sealing.total > 1 || newest.has_all_ranks()));
        if !is_over || newest.is_unfinished() || self.unsealed().any(|record| record.has(&["saving"])) {
            return Ok(());
        }
        let saved = Vec::from_iter(self.unsealed().flat_map(Record::paths));
        let is_of_the_best = |name: &str| {
            newest.best().iter().any(|it| Path::new(name).starts_with(it)) && !sealing.others.contains(name)
        };
        let drafted = snapshot::list(&home).and_then(|listing| {
            let files =
                snapshot::choose(&sealing.listing, &listing, &sealing.carried, &saved, is_of_the_best);
            let manifest = Manifest {
                step: newest.step(),
                is_sharded: newest.is_sharded(),
                files,
                ..sealing.manifest(newest.id)
            };
            Ok((snapshot::gather(&home, &shelf, manifest)?, listing))
        });
        self.read();
        // If the next save has begun, some of its files may be among ours.
        let is_undisturbed = self.unsealed().next_back().is_some_and(|record| record.id == newest.id);
        newest.flag(SEALED);
        if let Some(sealing) = self.sealing.as_mut().filter(|_| is_undisturbed) {
            let (draft, listing) = drafted?;
            let carried = draft.manifest.files.clone();
            carried.iter().for_each(|item| _ = sealing.others.remove(&item.name));
            shelf.put(draft)?;
            (sealing.latest, sealing.listing, sealing.carried) = (Some(newest.id), listing, carried);
        }
        Ok(())
    }

    fn unchanged(&self) -> Option<Holding> {
        let sealing = self.sealing.as_ref().filter(|_| self.unsealed().next().is_none())?;
        Some(sealing.manifest(sealing.latest?).holding([sealing.part]))
    }

    /// Makes this disk's part of a checkpoint to which only other disks have added.
    pub(super) fn ensure_own_part(&mut self, id: SaveId) -> io::Result<()> {
        self.read();
        let (Some((home, shelf)), Some(sealing)) = (&self.given, &self.sealing) else { return Ok(()) };
        let is_as_it_was = sealing.latest.is_some_and(|it| id >= it && id.is_of_the_attempt_of(it))
            && self.unsealed().all(|record| record.id > id);
        if is_as_it_was && !shelf.has(id, sealing.part) {
            let manifest = Manifest { files: sealing.carried.clone(), ..sealing.manifest(id) };
            shelf.put(snapshot::gather(home, shelf, manifest)?)?;
        }
        Ok(())
    }

    /// Between attempts.
    pub(super) fn take_stock(&mut self, is_first_attempt: bool) -> io::Result<()> {
        self.homes.iter().try_for_each(undo::finish_undoing)?;
        self.read();
        let Some((_, shelf)) = self.given.clone() else { return Ok(()) };
        let differs_from_its_part = |record: &Record| {
            let (paths, files) =
                (record.paths(), Vec::from_iter(shelf.manifests(record.id).flat_map(|it| it.files)));
            paths.iter().any(|written| {
                let mut held = files.iter().filter(|item| item.name == written.path).peekable();
                let file = record.home.root.join(&written.path).metadata();
                held.peek().is_some() && file.is_ok_and(|file| !held.any(|item| item.is(&file)))
            })
        };
        let is_outdated = |record: &Record| record.is_outdated() || differs_from_its_part(record);
        if is_first_attempt && self.records.0.last().is_some_and(is_outdated) {
            tracing::info!(
                "--checkpoint-dir has been changed since the last run, so that run's copies are not used"
            );
            self.records.0.drain(..).for_each(|record| record.remove());
            shelf.retain(|_| false);
            self.inventory.is_reset = true;
        }
        for manifest in shelf.ids().into_iter().flat_map(|id| shelf.manifests(id)) {
            if let Err(trouble) = shelf.check(&manifest) {
                tracing::warn!(
                    "this machine's part of step {} is of no use: {}",
                    manifest.step,
                    trouble.text()
                );
            }
        }
        Ok(())
    }

    /// A rank could not read this file or folder.
    pub(super) fn note_damage(&mut self, path: &Path) {
        self.read();
        let recorded = self.records.0.iter().rev().find_map(|record| Some((record, record.path_with(path)?)));
        let fetched = self.restore.as_ref().filter(|it| !it.sources.is_empty()).and_then(|it| it.choice);
        let is_fetched = |(id, _): &(SaveId, u64)| {
            let Some((home, shelf)) = &self.given else { return false };
            shelf
                .manifests(*id)
                .flat_map(|it| it.files)
                .any(|item| home.root.join(item.name).starts_with(path))
        };
        let damage = match (fetched.filter(is_fetched), recorded) {
            (Some((id, _)), _) => Some(Damage { id, has_earlier: false }),
            (_, Some((record, own))) => {
                let own = record.home.root.join(own);
                let was_kept = undo::kept(&record.home, &record.folder())
                    .iter()
                    .any(|(_, place)| place.starts_with(&own));
                Some(Damage {
                    id: record.id,
                    has_earlier: was_kept || !layouts::earlier_siblings(&own).is_empty(),
                })
            }
            _ => self.adopt(path),
        };
        self.inventory.damage = self.inventory.damage.or(damage);
    }

    /// Makes records of a damaged checkpoint that an earlier run saved, and of the one before it.
    fn adopt(&self, path: &Path) -> Option<Damage> {
        let (home, _) = self.given.as_ref().filter(|_| self.records.0.is_empty())?;
        let inside = path.ancestors().take_while(|it| it.starts_with(&home.root) && *it != home.root);
        let has_earlier =
            |it: &Path| Some((it.to_owned(), layouts::earlier_siblings(it).into_iter().next()?));
        // Not a rank's own file, whose siblings are the other ranks'.
        let (own, (earlier, earlier_step)) =
            Vec::from_iter(inside.take(2)).into_iter().rev().find_map(has_earlier)?;
        let name = |path: &Path| Some(path.strip_prefix(&home.root).ok()?.to_str()?.to_owned());
        let step = layouts::last_number(&name(&own)?).max(earlier_step.saturating_add(1));
        Record::adopt(home, earlier_step, name(&earlier)?).ok()?;
        Some(Damage { id: Record::adopt(home, step, name(&own)?).ok()?, has_earlier: true })
    }

    /// Call it once every part of the choice is on the shelf.
    pub(super) fn restore(&mut self, restore: &Restore, least_ranks: usize) -> io::Result<()> {
        self.sealing = None;
        if restore.acts {
            self.undo_after(restore)?;
            self.place(restore, least_ranks)?;
        }
        self.restore = Some(restore.clone());
        Ok(())
    }

    fn undo_after(&mut self, restore: &Restore) -> io::Result<()> {
        self.read();
        for record in self.records.0.iter().rev().filter(|record| record.id < restore.before) {
            // A machine that has been away may have saves of an attempt that the job has gone back on.
            let is_abandoned = |(id, step): (SaveId, u64)| {
                !restore.sources.is_empty()
                    && !record.id.is_of_the_attempt_of(id)
                    && record.step() > step
                    && !record.is_flagged(SETTLED)
            };
            if restore.choice.is_none_or(|choice| record.id > choice.0 || is_abandoned(choice)) {
                // A checkpoint that is fetched brings its own pointers.
                self.undo(record, restore.sources.is_empty())?;
            } else {
                record.flag(SETTLED);
            }
        }
        self.read();
        Ok(())
    }

    fn undo(&self, record: &Record, repoints: bool) -> io::Result<()> {
        let why = match self.inventory.damage {
            Some(damage) if damage.id == record.id => "which is truncated or corrupt".into(),
            _ if record.is_unfinished() || !record.has_all_ranks() => {
                format!("as the save of step {} is incomplete", record.step())
            }
            _ => format!("as the job resumes from before step {}", record.step()),
        };
        let (_turn, paths) = (record.home.take_turn(), record.paths());
        undo::undo(record, &why)?;
        paths
            .iter()
            .filter(|_| repoints)
            .try_for_each(|it| layouts::repoint(&record.home, &record.home.root.join(&it.path)))
    }

    fn place(&mut self, restore: &Restore, least_ranks: usize) -> io::Result<()> {
        let Some((home, shelf)) = self.given.clone() else { return Ok(()) };
        let (_turn, choice) = (home.take_turn(), restore.choice.map(|(id, _)| id));
        let recorded =
            Vec::from_iter(self.records.0.iter().flat_map(Record::paths).map(|it| home.root.join(it.path)));
        let is_recorded = |path: &Path| recorded.iter().any(|it| it == path);
        // Later attempts have records, and another machine's part of a checkpoint has no marker.
        if self.restore.is_none() {
            let sees_all_ranks = restore.disks == 1 && restore.sources.is_empty();
            layouts::Search { home: &home, sees_all_ranks, least_ranks, is_recorded: &is_recorded }
                .set_aside_torn()?;
        }
        shelf.remove_drafts();
        let parts = Vec::from_iter(choice.into_iter().flat_map(|id| shelf.manifests(id)));
        let mut others = BTreeSet::from_iter(parts.iter().flat_map(|it| &it.files).map(|it| it.name.clone()));
        let carried: Vec<Item> = match &*restore.sources {
            [] => parts.into_iter().flat_map(|part| part.files).collect(),
            _ => placing::place(&home, &shelf, &parts, |part| part % restore.disks.max(1) == restore.part)?,
        };
        shelf.retain(|id| Some(id) <= choice || id >= restore.before);
        self.retention.restored(&shelf.ids());
        if restore.holds {
            let (part, total, listing) = (restore.part, restore.disks, snapshot::list(&home)?);
            carried.iter().for_each(|item| _ = others.remove(&item.name));
            self.sealing = Some(Sealing { part, total, latest: None, listing, carried, others });
        }
        Ok(())
    }

    /// At the end of the run, when no machine has processes.
    pub(super) fn close(&mut self, has_succeeded: bool) -> io::Result<()> {
        self.read();
        // The next run would not know it for torn.
        if self.given.is_none() && !has_succeeded {
            let torn = self.records.0.iter().rev().take_while(|it| it.is_unfinished() && !it.is_proven());
            torn.into_iter().try_for_each(|record| self.undo(record, true))?;
        }
        let is_on_one_disk = self.restore.as_ref().is_some_and(|it| it.acts && it.disks == 1 && !it.holds);
        if self.given.is_none() || (has_succeeded && is_on_one_disk) {
            self.records.0.iter().for_each(Record::remove);
            self.homes.iter().for_each(Home::remove_if_unused);
        }
        Ok(())
    }
}

impl Sealing {
    fn manifest(&self, id: SaveId) -> Manifest {
        Manifest {
            version: VERSION,
            id,
            step: 0,
            part: self.part,
            total: self.total,
            is_sharded: false,
            files: Vec::new(),
        }
    }
}

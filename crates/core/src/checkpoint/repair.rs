//! What to set aside and to put back, when no machine has processes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use paceline_model::checkpoint::{Damage, Restore, SaveId, Unreadable, series};

use super::evidence::{Disk, Fact, Operation, Proof, earlier_siblings, name_of, numbers, repoint};
use super::journal::{Journal, Outcome, Save, Write};
use super::leaving::half_gone_around;
use super::progress_files::is_a_counter;
use super::signatures;

#[derive(Clone, Copy)]
pub struct Occasion<'a> {
    /// Absent when the run has ended.
    pub restore: Option<&'a Restore>,
    /// `--checkpoint-dir`, by which the user has declared every save there a checkpoint.
    pub has_folder: bool,
}

/// The operations for one save.
struct Plan<'a, D> {
    journal: &'a Journal,
    disk: &'a D,
    id: SaveId,
    save: &'a Save,
    operations: &'a mut Vec<Operation>,
}

impl Save {
    /// Each rank's writes since it last wrote a path with the same key. Where no step is seen, one save has many rounds.
    pub(super) fn last_round<K: Ord>(&self, key: impl Fn(&Path) -> K) -> Vec<&Write> {
        let of_rank = |rank| {
            let (mut keys, mut round) = (BTreeSet::new(), Vec::new());
            for write in self.writes.iter().filter(|it| it.rank == rank) {
                if !keys.insert(key(&write.path)) {
                    (keys, round) = ([key(&write.path)].into(), Vec::new());
                }
                round.push(write);
            }
            round
        };
        self.ranks().into_iter().flat_map(of_rank).collect()
    }

    /// Whether it may be incomplete, though nothing has shown that yet.
    pub(super) fn is_in_doubt(&self) -> bool {
        !self.is_followed && (self.is_doubted || !self.is_passed())
    }

    pub(super) fn folder_around(&self, path: &Path) -> Option<&Write> {
        self.writes.iter().rfind(|it| it.declared.is_some() && path.starts_with(&it.path))
    }

    /// What came into being with this write: its file, or a numbered folder that the script made for this save.
    pub(super) fn created<'a>(&'a self, write: &'a Write, disk: &impl Disk) -> Option<&'a Path> {
        if let Some(folder) = self.folder_around(&write.path) {
            // Only the rank that came first saw what was there before.
            let is_new = |it: &Write| it.path == folder.path && it.was.is_none();
            let is_first_call = self
                .writes
                .iter()
                .all(|it| it.path != folder.path || it.rank != folder.rank || it.call == folder.call);
            let is_ours_alone = is_first_call && self.writes.iter().any(is_new);
            return if is_ours_alone {
                Some(&folder.path)
            } else {
                write.was.is_none().then_some(&*write.path).filter(|it| *it != folder.path)
            };
        }
        let made = write.path.ancestors().skip(1).take(write.made);
        let made = Vec::from_iter(made.filter(|it| !numbers(&name_of(it)).is_empty()));
        let one_of_many = made.iter().find(|it| !earlier_siblings(disk, it).is_empty());
        let is_new = self.writes.iter().all(|it| it.path != write.path || it.was.is_none());
        one_of_many.or(made.first()).copied().or(is_new.then_some(&write.path))
    }

    /// Whether this is a framework's call that did not finish on some rank.
    pub(super) fn is_unfinished(&self, write: &Write, disk: &impl Disk) -> bool {
        let Some(declared) = &write.declared else { return false };
        let calls = || self.writes.iter().filter(|it| it.path == write.path);
        let is_last = |call: &&Write| !calls().any(|it| it.rank == call.rank && it.call > call.call);
        let mut last_calls = calls().filter(is_last);
        let has_ended = |it: &Write| {
            it.has_returned(disk) || (it.outcome == Outcome::Raised && self.passed.contains(&it.rank))
        };
        if declared.is_collective { !last_calls.any(has_ended) } else { !last_calls.all(has_ended) }
    }
}

impl<D: Disk> Plan<'_, D> {
    /// Whether the script has anything to go back to. To take its only checkpoint would have it train from step 0.
    fn may_take(&self, path: &Path) -> bool {
        let (own, depth) = (series(path), path.iter().count());
        let earlier = self.journal.before(self.id).into_iter().flatten();
        let like_it = |(_, it): (u32, &Path)| {
            Some(PathBuf::from_iter(it.iter().take(depth))).filter(|it| series(it) == own)
        };
        let earlier = Vec::from_iter(earlier.filter_map(like_it));
        earlier.is_empty()
            || earlier.iter().any(|it| it != path && self.disk.has(it))
            || !earlier_siblings(self.disk, path).is_empty()
    }

    fn is_dealt_with(&self, path: &Path) -> bool {
        self.operations.iter().any(|it| match it {
            Operation::SetAside { path: taken, .. } | Operation::PutBack { path: taken, .. } => {
                path.starts_with(taken)
            }
            _ => false,
        })
    }

    fn is_taken(&self, path: &Path) -> bool {
        self.operations
            .iter()
            .any(|it| matches!(it, Operation::SetAside { path: taken, .. } if taken == path))
    }

    fn set_aside(&mut self, path: &Path, fact: &Fact) {
        if self.disk.has(path) && !self.is_dealt_with(path) {
            self.operations.push(Operation::SetAside {
                path: path.into(),
                heading: self.id.to_string(),
                proof: Proof(fact.clone()),
            });
        }
    }

    /// Says whether the old file was there to be put back.
    fn put_back(&mut self, path: &Path, fact: &Fact) -> bool {
        let Some(held) = self.save.held.get(path).filter(|held| self.disk.has(held)) else { return false };
        let look = |it| (self.disk.date_and_size(it), self.disk.read(it, 0, 4096));
        let operation = match look(held) == look(path) && !self.is_dealt_with(path) && self.is_untouched(path)
        {
            true => Operation::Discard(held.clone()),
            false => Operation::PutBack {
                held: held.clone(),
                path: path.into(),
                heading: self.id.to_string(),
                proof: Proof(fact.clone()),
            },
        };
        if !self.operations.iter().any(|it| matches!(it, Operation::PutBack { held: its, .. } if its == held))
        {
            self.operations.push(operation);
        }
        true
    }

    fn is_untouched(&self, path: &Path) -> bool {
        !self.save.writes.iter().any(|it| it.path == path && it.outcome == Outcome::Returned)
    }

    /// Sets aside what these writes created, and puts back what they replaced.
    fn take_back(&mut self, writes: &[&Write], fact: &Fact, is_replaced: bool) {
        for write in writes {
            let created = self.save.created(write, self.disk);
            if write.declared.is_some() && created.is_none() {
                let marker = write.declared.iter().flat_map(|it| &it.marker).map(|(path, _)| path);
                let held = self.save.held.keys().filter(|it| it.starts_with(&write.path));
                held.chain(marker).for_each(|path| _ = self.put_back(path, fact));
            } else if self.is_dealt_with(&write.path) && created.is_some()
                || !self.put_back(&write.path, fact)
            {
                created
                    .filter(|it| is_replaced || self.may_take(it))
                    .into_iter()
                    .for_each(|it| self.set_aside(it, fact));
            }
        }
    }

    /// What the hook saw begin and never end. `is_short`: the coordinator has not heard from every rank.
    ///
    /// Where the journal ends with the run, only a draft can show the next run that a pair is mixed.
    fn mend_cut_offs(&mut self, is_short: bool, Occasion { restore, has_folder }: Occasion) {
        let (save, disk, is_last_word) = (self.save, self.disk, restore.is_none() && !has_folder);
        let is_torn = |it: &&Write| {
            save.is_unfinished(it, disk)
                || (is_short && it.has_all_files(disk) == Some(false) && disk.has(&it.path))
        };
        for folder in save.writes.iter().filter(is_torn) {
            let inner = save.writes.iter().filter(|it| it.path.starts_with(&folder.path));
            let inner = inner.filter(|it| it.rank != folder.rank || it.call >= folder.call);
            self.take_back(&Vec::from_iter(inner), &Fact::Unfinished(save.step), false);
        }
        let fact = Fact::CutOff(save.step);
        let has_replaced =
            |it: &Write| it.was.is_some() && it.has_returned(disk) && save.folder_around(&it.path).is_none();
        let keeps_drafts = is_last_word && save.last_round(Path::to_owned).into_iter().any(has_replaced);
        for (place, write) in save.writes.iter().enumerate().filter(|(_, it)| it.declared.is_none()) {
            let may_mislead =
                !has_folder && save.written_before(write, disk).iter().any(|it| is_a_counter(it, disk));
            let is_torn = match (write.outcome, write.draft_path()) {
                (Outcome::Open, Some(draft)) => {
                    (!keeps_drafts && !may_mislead).then(|| self.set_aside(&draft, &fact));
                    false
                }
                // With no draft to warn the next run, the torn file must stay to stop it.
                _ if may_mislead => {
                    save.held
                        .get(&write.path)
                        .into_iter()
                        .for_each(|held| self.set_aside(held, &Fact::Behind(save.step)));
                    false
                }
                (Outcome::Raised, _) => !save.passed.contains(&write.rank) && write.date != write.was,
                (outcome, _) => outcome == Outcome::Open,
            };
            let is_rewritten = save.writes.iter().skip(place + 1).any(|it| it.path == write.path)
                || self.journal.after(self.id).flat_map(|(_, it)| &it.writes).any(|it| it.path == write.path);
            if is_torn
                && !is_rewritten
                && !self.is_dealt_with(&write.path)
                && !self.put_back(&write.path, &fact)
                && write.was.is_none()
                && self.may_take(&write.path)
            {
                self.set_aside(&write.path, &fact);
            }
        }
    }

    /// Without hard links the hook moves a file away to hold it, and a kill may come before the new one has its name.
    fn mend_gaps(&mut self) {
        let (save, disk) = (self.save, self.disk);
        let drafted = save
            .writes
            .iter()
            .filter(|it| it.outcome == Outcome::Open && it.draft.is_some() && it.was.is_some());
        for path in drafted.map(|it| &it.path).chain(save.renaming.iter().map(|(_, path)| path)) {
            if !disk.has(path) && !self.is_dealt_with(path) {
                self.put_back(path, &Fact::CutOff(save.step));
            }
        }
    }

    /// The script has opened a file of this save again, and has written nothing.
    fn mend_emptied(&mut self) {
        let size = |path| self.disk.date_and_size(path).map(|(_, size)| size);
        for (path, held) in
            self.save.copies.iter().filter(|(path, held)| size(path) == Some(0) && size(held) > Some(0))
        {
            if !self.is_dealt_with(path) {
                let (heading, proof) = (self.id.to_string(), Proof(Fact::Emptied));
                self.operations.push(Operation::PutBack {
                    held: held.clone(),
                    path: path.clone(),
                    heading,
                    proof,
                });
            }
        }
    }

    /// The writes that a failure to load this file speaks against. There are none if it is no file of this save.
    fn refuted_by(&self, file: &Unreadable, is_in_doubt: bool) -> Vec<&'_ Write> {
        let (save, disk) = (self.save, self.disk);
        let has_it = |write: &&Write| file.is_within(save.created(write, disk).unwrap_or(&write.path));
        let mut writes = Vec::from_iter(save.writes.iter().filter(has_it));
        let round = save.last_round(|it| series(it));
        let earlier = self.journal.before(self.id).into_iter().flatten().map(|(_, it)| it);
        let is_expected = earlier
            .clone()
            .chain(save.writes.iter().map(|it| &*it.path))
            .any(|it| file.is_of_the_series_of(it));
        let beside = Vec::from_iter(round.into_iter().filter(|it| file.is_beside(&it.path)));
        // Nothing shows what a first save should have had, but that it was killed and is loaded in vain.
        let is_first = !save.ends_in_an_error && !earlier.clone().any(|it| file.is_beside(it));
        let is_loaded = beside.iter().any(|it| self.journal.is_loaded_since(self.id, &it.path));
        let is_missed = file.is_missing && is_in_doubt && (is_expected || (is_first && is_loaded));
        if is_missed || beside.iter().any(|it| file.is_within(&it.path)) {
            writes.extend(beside.into_iter().filter(|it| !it.is_whole || file.is_within(&it.path)));
        }
        writes.retain(|_| is_in_doubt || !file.is_missing);
        writes
    }
}

impl Journal {
    fn plan<'a, D>(
        &'a self,
        id: SaveId,
        save: &'a Save,
        disk: &'a D,
        operations: &'a mut Vec<Operation>,
    ) -> Plan<'a, D> {
        Plan { journal: self, disk, id, save, operations }
    }

    fn unreadable_files(&self) -> impl Iterator<Item = Unreadable> {
        self.unreadable
            .iter()
            .map(|(path, is_missing)| Unreadable::new(path, *is_missing))
            .chain(self.unreadable_elsewhere)
    }

    /// The newest save that a failed load speaks against, and the operations that would take it back.
    fn refutation(&self, disk: &impl Disk) -> Option<(SaveId, Vec<Operation>)> {
        let newest = self.saves.keys().next_back();
        self.saves.iter().rev().find_map(|(id, save)| {
            let is_in_doubt = save.is_in_doubt() && (Some(id) == newest || save.is_doubted);
            let (mut none, mut operations) = (Vec::new(), Vec::new());
            let look = self.plan(*id, save, disk, &mut none);
            let writes =
                Vec::from_iter(self.unreadable_files().flat_map(|it| look.refuted_by(&it, is_in_doubt)));
            let fact = if is_in_doubt { Fact::Refuted(save.step) } else { Fact::Corrupt };
            self.plan(*id, save, disk, &mut operations).take_back(&writes, &fact, false);
            (!writes.is_empty()).then_some((*id, operations))
        })
    }

    /// The folders that were made for a save that no step followed, and in which a load has failed.
    fn made_in_vain(&self) -> impl Iterator<Item = &(SaveId, PathBuf)> {
        self.made.iter().filter(|(_, folder)| self.unreadable_files().any(|it| it.is_within(folder)))
    }

    /// For a load that failed on a save of which the journal has no call: its new folder, or its files.
    fn take_unwritten(&self, disk: &impl Disk, operations: &mut Vec<Operation>) {
        let is_empty = |it: &&Path| {
            disk.names(it).is_empty()
                && disk.read(it, 0, 1).is_empty()
                && !earlier_siblings(disk, it).is_empty()
        };
        let empty = self
            .unreadable
            .iter()
            .filter_map(|(path, is_missing)| path.ancestors().nth(usize::from(*is_missing)))
            .filter(is_empty);
        let newest = self.saves.keys().next_back().copied().unwrap_or_default();
        let made = self.made_in_vain().find(|(_, it)| !numbers(&name_of(it)).is_empty());
        let is_unknown = |path: &PathBuf| {
            !self.saves.values().flat_map(|it| &it.writes).any(|it| it.path.starts_with(path))
        };
        let signed = self.unreadable.iter().filter_map(|(file, _)| {
            Some(signatures::created_without(file, *self.loads.last_key_value()?.0, disk))
        });
        let others = empty.map(Path::to_owned).chain(signed.flatten().filter(is_unknown));
        for (id, path) in made.cloned().into_iter().chain(others.map(|it| (newest, it))) {
            let none = Save::default();
            let mut plan = self.plan(id, &none, disk, operations);
            plan.may_take(&path).then(|| plan.set_aside(&path, &Fact::Unwritten));
        }
    }

    /// Call it after an attempt, with the file that its first cause could not load.
    ///
    /// A save that no step had followed is incomplete from here on. For any other, the coordinator decides.
    pub fn weigh_failed_loads(&mut self, elsewhere: Option<Unreadable>, disk: &impl Disk) -> Option<Damage> {
        self.unreadable_elsewhere = elsewhere;
        let (id, operations) = self.refutation(disk)?;
        let is_refuted = |it: &Operation| matches!(it, Operation::SetAside { proof, .. } | Operation::PutBack { proof, .. } if matches!(proof.0, Fact::Refuted(_)));
        let has_earlier = |it: &Operation| match it {
            Operation::SetAside { path, .. } => !earlier_siblings(disk, path).is_empty(),
            _ => true,
        };
        let save = self.saves.get_mut(&id)?;
        save.is_refuted = operations.iter().any(is_refuted);
        (!save.is_refuted).then(|| Damage { id, has_earlier: operations.iter().any(has_earlier) })
    }

    /// Gives the operations, and changes the journal as if they were done.
    pub fn repair(&mut self, Occasion { restore, has_folder }: Occasion, disk: &impl Disk) -> Vec<Operation> {
        let is_fetched = restore.is_some_and(|it| !it.sources.is_empty());
        let is_later = |id: SaveId, save: &Save| {
            // A machine that has been away may have saves of an attempt that the job has gone back on.
            let is_abandoned = |(choice, step)| {
                is_fetched && !id.is_of_the_attempt_of(choice) && save.step > step && !save.is_settled
            };
            restore.is_some_and(|it| it.choice.is_none_or(|choice| id > choice.0 || is_abandoned(choice)))
        };
        let is_past = |id: &SaveId| restore.is_none_or(|it| *id < it.before);
        let refutation = self
            .refutation(disk)
            .filter(|(id, _)| self.saves.get(id).is_some_and(|it| it.is_refuted || is_later(*id, it)));
        let mut operations = Vec::new();
        for folder in self.unreadable.iter().filter_map(|(path, _)| half_gone_around(path, disk)) {
            let (none, fact) = (Save::default(), Fact::Marked("a part of it was set aside before".into()));
            let id = restore.map(|it| it.before).unwrap_or_default();
            self.plan(id, &none, disk, &mut operations).set_aside(folder, &fact);
        }
        if refutation.is_none() {
            self.take_unwritten(disk, &mut operations);
        }
        for (&id, save) in self.saves.iter().rev().filter(|(id, _)| is_past(id)) {
            operations.extend(refutation.iter().filter(|(its, _)| *its == id).flat_map(|(_, it)| it.clone()));
            let mut plan = self.plan(id, save, disk, &mut operations);
            if !save.is_settled {
                plan.mend_cut_offs(
                    is_later(id, save) && self.after(id).next().is_none(),
                    Occasion { restore, has_folder },
                );
                plan.mend_gaps();
            }
            plan.mend_emptied();
            if has_folder && is_later(id, save) {
                let is_whole = save.unfinished(disk).is_empty() && save.has_all_ranks();
                let fact = if is_whole { Fact::Abandoned(save.step) } else { Fact::Unfinished(save.step) };
                let writes =
                    if is_fetched { save.writes.iter().collect() } else { save.last_round(|it| series(it)) };
                let folders = save.writes.iter().filter(|it| {
                    it.declared.is_some() && writes.iter().any(|own| own.path.starts_with(&it.path))
                });
                let writes = save
                    .writes
                    .iter()
                    .filter(|it| folders.clone().any(|folder| it.path.starts_with(&folder.path)))
                    .chain(writes.clone());
                plan.take_back(&Vec::from_iter(writes), &fact, is_fetched);
            }
            let ours = save.held.values().filter(|_| !has_folder).chain(&save.notes);
            let is_put_back = |held: &PathBuf| {
                plan.operations
                    .iter()
                    .any(|it| matches!(it, Operation::PutBack { held: its, .. } if its == held))
            };
            let spare = Vec::from_iter(
                ours.filter(|it| disk.has(it) && !is_put_back(it) && !plan.is_taken(it)).cloned(),
            );
            // First, as they may be in a folder that is set aside.
            operations.splice(..0, spare.into_iter().map(Operation::Discard));
        }
        for (id, folder) in self.made_in_vain() {
            // Without a number it may be for more than this save, so it goes only once it is empty, but for a draft of safetensors'.
            let none = Save::default();
            let mut plan = self.plan(*id, &none, disk, &mut operations);
            let is_empty =
                disk.names(folder).iter().all(|it| it.starts_with(".tmp") || plan.is_taken(&folder.join(it)));
            (is_empty && plan.may_take(folder)).then(|| plan.set_aside(folder, &Fact::Unwritten));
        }
        for (id, save) in self.saves.iter_mut().filter(|(id, _)| is_past(id)) {
            let is_later = is_later(*id, save);
            save.settle(*id, &operations, disk);
            save.writes.retain(|_| !(is_later && is_fetched));
            (save.is_doubted, save.is_followed) =
                (is_later, save.is_followed || std::mem::take(&mut save.is_refuted));
        }
        self.saves.retain(|_, save| !save.writes.is_empty());
        (self.unreadable, self.unreadable_elsewhere) = (Vec::new(), None);
        // A checkpoint that is fetched brings its own pointers.
        if is_fetched { operations } else { repoint(disk, operations) }
    }
}

impl Save {
    /// Forgets the writes that these operations take back.
    fn settle(&mut self, id: SaveId, operations: &[Operation], disk: &impl Disk) {
        let is_taken = |write: &Write| {
            operations.iter().any(|it| match it {
                Operation::SetAside { path, .. } => write.path.starts_with(path),
                Operation::PutBack { proof: Proof(Fact::Emptied), .. } => false,
                Operation::PutBack { path, heading, .. } => *heading == id.to_string() && write.path == *path,
                _ => false,
            })
        };
        let is_set_aside = |it: &Path| {
            operations
                .iter()
                .any(|own| matches!(own, Operation::SetAside { path, .. } if it.starts_with(path)))
        };
        // A review must still learn of a write whose old file is back.
        let is_undone = |it: &Write| it.stepped_at > 0 && it.outcome == Outcome::Raised && is_taken(it);
        let undone = Vec::from_iter(self.writes.iter().filter(|it| is_undone(it)).cloned());
        self.writes.retain(|it| !is_taken(it));
        self.writes.extend(undone.into_iter().map(|it| Write { outcome: Outcome::Open, draft: None, ..it }));
        for write in &mut self.writes {
            write.outcome = if write.has_returned(disk) { Outcome::Returned } else { write.outcome };
            // Its draft is gone from here on, which must not be taken for a rename.
            let stays = write.draft_path().is_some_and(|it| disk.has(&it) && !is_set_aside(&it));
            write.draft.take_if(|_| write.outcome == Outcome::Open && !stays);
        }
        (self.is_settled, self.notes, self.renaming) = (true, BTreeSet::new(), BTreeSet::new());
    }
}

//! What a rank has loaded, before its first step: whether it may train on, and what it would overwrite.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use paceline_model::checkpoint::{Basis, Resume, Review, SaveId, series};

use super::evidence::{Disk, Fact, Operation, Proof, earlier_siblings};
use super::journal::{Journal, Outcome, Save, Write};
use super::leaving::half_gone_around;
use super::progress_files::is_a_counter;
use super::signatures::are_of_two_saves;

/// As in saves.py.
const COUNTS_PER_PYTHON: u64 = 1 << 44;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Start {
    /// The attempt's least id, and the checkpoint that the coordinator chose for it.
    pub first: SaveId,
    pub choice: Option<(SaveId, u64)>,
    pub process: Review,
    pub has_folder: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// From this step.
    Trains(u64),
    /// It has loaded this path of an incomplete save, and there is a checkpoint to go back to.
    GoesBack(PathBuf),
    /// Seen: it has restored its state from two saves, which this says.
    Ends(String),
}

#[derive(Debug)]
pub struct Findings {
    pub verdict: Verdict,
    pub operations: Vec<Operation>,
    pub warning: Option<String>,
    pub resume: Option<Resume>,
}

/// A file that a save wrote before it was cut short, and one of its usual companions that it did not get to.
struct Pair<'a> {
    save: &'a Save,
    later: &'a Write,
    earlier: &'a Path,
    is_proven: bool,
}

/// Another agent may have put the old file back.
fn is_in_place(write: &Write, disk: &impl Disk) -> bool {
    disk.date(&write.path) != write.was
}

impl Journal {
    /// Gives the operations, and changes the journal as if they were done.
    pub fn review(&mut self, start: Start, disk: &impl Disk) -> Findings {
        let own = self
            .loads
            .get(&start.first)
            .into_iter()
            .flatten()
            .filter(|((rank, _), _)| *rank == start.process.rank);
        let loaded = Vec::from_iter(own.map(|((_, path), restored)| (&**path, restored)));
        let mut findings =
            Findings { verdict: Verdict::Trains(0), operations: Vec::new(), warning: None, resume: None };
        if let Some(folder) = loaded.iter().find_map(|(path, _)| half_gone_around(path, disk)) {
            return Findings { verdict: Verdict::GoesBack(folder.into()), ..findings };
        }
        if let Some(verdict) =
            loaded.iter().find_map(|(path, _)| self.of_an_unfinished_folder(start, path, disk))
        {
            return Findings { verdict, ..findings };
        }
        let ahead = self.read_ahead(start, &loaded, disk);
        let counter = ahead.iter().find(|(new, _)| is_a_counter(new, disk)).map(|(new, old)| (&**new, *old));
        if let Some((new, old)) = counter.or_else(|| self.pair_by_dates(start, &loaded, disk)) {
            let (new, old) = (new.display(), old.display());
            let text = format!(
                "the script has loaded {new} with {old} from before, as their last save was cut short"
            );
            return Findings { verdict: Verdict::Ends(text), ..findings };
        }
        findings.warning = ahead.first().map(|(new, old)| {
            format!("{} is one save ahead of {}, whose write was cut off", new.display(), old.display())
        });
        if let Some(Pair { save, later, earlier, is_proven }) = self.mixed_pair(start, &loaded, disk) {
            let (path, step) = (later.path.display(), save.step);
            let text = format!(
                "the script has loaded {path} of step {step} with {} from before, as that save was cut short",
                earlier.display()
            );
            let has_earlier = save.held.contains_key(&later.path)
                || save.created(later, disk).is_some_and(|it| !earlier_siblings(disk, it).is_empty());
            match is_proven {
                true if has_earlier => {
                    return Findings { verdict: Verdict::GoesBack(later.path.clone()), ..findings };
                }
                true => return Findings { verdict: Verdict::Ends(text), ..findings },
                false => findings.warning = Some(text.replace("was cut short", "may have been cut short")),
            }
        }
        let sources = Vec::from_iter(
            loaded.iter().filter_map(|(path, restored)| Some((self.writer_of(start, path)?, restored))),
        );
        let is_unknown =
            !start.process.has_loaded || start.has_folder || self.saves.range(..start.first).next().is_none();
        let given = start.choice.filter(|_| is_unknown).map_or(0, |(_, step)| step);
        let step = sources.iter().map(|((_, save, _), _)| save.step).max().unwrap_or(given);
        let wrote_the_choice = |id: SaveId, write: &Write| {
            let choice = start
                .choice
                .filter(|(choice, _)| id >= *choice)
                .and_then(|(choice, _)| self.saves.get(&choice));
            choice.is_some_and(|save| {
                save.writes
                    .iter()
                    .any(|it| it.rank == start.process.rank && series(&it.path) == series(&write.path))
            })
        };
        let own = sources.iter().filter(|((id, save, write), restored)| {
            start.process.has_peers
                && (write.declared.is_none() || save.is_sharded())
                && restored.contains("state")
                && write.rank == start.process.rank
                && wrote_the_choice(*id, write)
        });
        let own = own.map(|((_, save, _), _)| save.step).max();
        findings.resume =
            own.map(|step| Resume { basis: Basis::OwnFile, step, rank: start.process.rank, replica: 0 });
        let begins_at =
            start.process.step.max(if sources.is_empty() && start.process.has_loaded && !start.has_folder {
                0
            } else {
                step * u64::from(start.process.has_loaded)
            });
        Findings {
            verdict: Verdict::Trains(step),
            operations: [self.take_drafts(start, disk), self.keep_later_files(start, begins_at, disk)]
                .concat(),
            ..findings
        }
    }

    /// The last write of an earlier attempt that gave this path its content.
    fn writer_of(&self, start: Start, path: &Path) -> Option<(SaveId, &Save, &Write)> {
        self.saves.range(..start.first).rev().find_map(|(id, save)| {
            let writes =
                save.writes.iter().filter(|it| it.outcome == Outcome::Returned && path.starts_with(&it.path));
            // A rank may return from a framework's call while another's is cut off.
            let writes = writes.filter(|it| it.declared.is_none() || !save.is_doubted);
            Some((*id, save, writes.max_by_key(|it| it.rank == start.process.rank)?))
        })
    }

    fn of_an_unfinished_folder(&self, start: Start, path: &Path, disk: &impl Disk) -> Option<Verdict> {
        let save =
            self.saves.range(..start.first).map(|(_, it)| it).rfind(|it| it.folder_around(path).is_some())?;
        let folder =
            save.folder_around(path).filter(|it| !save.is_followed && save.is_unfinished(it, disk))?;
        // Its journal was lost with its machine, so no restore has known of it.
        if !save.is_settled {
            return Some(Verdict::GoesBack(path.into()));
        }
        // A rank that has returned from a save that is not sharded has written all that it loads.
        let is_cut_off = |rank| {
            save.writes
                .iter()
                .any(|it| (it.rank, &it.path) == (rank, &folder.path) && it.outcome != Outcome::Returned)
        };
        let is_overwritten = |it: &&Write| {
            it.path.starts_with(&folder.path)
                && it.was.and(it.date).is_some()
                && is_in_place(it, disk)
                && (save.is_sharded() || is_cut_off(it.rank))
        };
        let (file, step) = (save.writes.iter().find(is_overwritten)?.path.display(), save.step);
        Some(Verdict::Ends(format!(
            "the script has loaded {}, whose save of step {step} was cut short after it had overwritten {file}",
            folder.path.display()
        )))
    }

    /// Each file that has been read, with the loaded checkpoint that it is ahead of.
    fn read_ahead<'a>(
        &self,
        start: Start,
        loaded: &[(&'a Path, &BTreeSet<String>)],
        disk: &impl Disk,
    ) -> Vec<(PathBuf, &'a Path)> {
        let last =
            self.saves.range(..start.first).next_back().map(|(_, it)| it).filter(|it| it.is_in_doubt());
        let Some(save) = last else { return Vec::new() };
        let ahead_of = |write: &Write| {
            let &(old, _) = loaded.iter().find(|(it, _)| *it == write.path && !is_in_place(write, disk))?;
            Some(
                save.written_before(write, disk)
                    .into_iter()
                    .filter(|it| disk.was_read(it))
                    .map(move |it| (it, old)),
            )
        };
        save.writes.iter().filter_map(ahead_of).flatten().collect()
    }

    /// A mixed pair whose newer file the journal does not have.
    fn pair_by_dates<'a>(
        &self,
        start: Start,
        loaded: &[(&'a Path, &BTreeSet<String>)],
        disk: &impl Disk,
    ) -> Option<(&'a Path, &'a Path)> {
        let halves = || loaded.iter().filter(|(_, restored)| restored.len() == 1);
        let mut unknown = halves().filter(|(new, _)| self.writer_of(start, new).is_none());
        unknown.find_map(|&(new, from_new)| {
            let (old, _) =
                halves().find(|(old, from_old)| *from_old != from_new && are_of_two_saves(new, old, disk))?;
            Some((new, *old))
        })
    }

    /// The drafts that a restore has left to warn of a mixed save. This rank trains on, so they have no more to say.
    fn take_drafts(&mut self, start: Start, disk: &impl Disk) -> Vec<Operation> {
        let mut operations = Vec::new();
        for (id, save) in self.saves.range_mut(..start.first).filter(|(_, it)| it.is_settled) {
            for write in save
                .writes
                .iter_mut()
                .filter(|it| it.rank == start.process.rank && it.outcome == Outcome::Open)
            {
                let (heading, proof) = (id.to_string(), Proof(Fact::CutOff(save.step)));
                let draft = write.draft_path().filter(|it| disk.has(it));
                operations.extend(draft.map(|path| Operation::SetAside { path, heading, proof }));
                write.draft = None;
            }
        }
        operations
    }

    fn mixed_pair<'a>(
        &'a self,
        start: Start,
        loaded: &[(&'a Path, &BTreeSet<String>)],
        disk: &impl Disk,
    ) -> Option<Pair<'a>> {
        let (id, save) = self.saves.range(..start.first).next_back().filter(|(_, it)| it.is_in_doubt())?;
        let round = save.last_round(Path::to_owned);
        let rest = save.writes.iter().filter(|it| !round.iter().any(|last| std::ptr::eq(*last, *it)));
        let history = Vec::from_iter(
            [rest.map(|it| (it.rank, &*it.path)).collect()].into_iter().chain(self.before(*id)),
        );
        let pair = |&(new, from_new): &(&Path, &BTreeSet<String>),
                    &(earlier, from_old): &(&'a Path, &BTreeSet<String>)| {
            let is_plain = |it: &Write| !it.is_whole && save.folder_around(&it.path).is_none();
            let later = *round.iter().find(|it| {
                it.path == new && it.has_returned(disk) && is_in_place(it, disk) && is_plain(it)
            })?;
            let has = |paths: &[(u32, &Path)], like: &Path| {
                paths.iter().any(|(rank, it)| *rank == later.rank && series(it) == series(like))
            };
            let companion = round
                .iter()
                .find(|it| it.rank == later.rank && series(&it.path) == series(earlier))
                .or_else(|| round.iter().find(|it| it.path == earlier));
            let past = Vec::from_iter(history.iter().filter(|paths| has(paths, new)));
            let is_cut_short = match companion {
                Some(write) => !write.has_returned(disk),
                None => !past.is_empty() && past.iter().all(|paths| has(paths, earlier)),
            };
            // last.pt has all that is needed, and a script may read an older best.pt beside it.
            let is_partial = !from_new.contains("weights") || (companion.is_some() && from_new.len() == 1);
            // One earlier save is no habit, where nothing but the script itself ended this one.
            let is_proven = (companion.is_some() || !save.ends_in_an_error || past.len() > 1)
                && !from_new.is_empty()
                && (from_old.contains("state") || (!from_old.is_empty() && is_partial));
            // With no step between them, as when a script ends by saving its weights once more.
            let is_of_this_step =
                companion.is_none() && save.writes.iter().filter(|it| it.path == earlier).count() == 1;
            let is_harmless = is_of_this_step || (from_new.len() > 1 && from_old.is_empty());
            (is_cut_short && !is_harmless).then_some(Pair { save, later, earlier, is_proven })
        };
        loaded
            .iter()
            .flat_map(|new| loaded.iter().filter_map(move |old| pair(new, old)))
            .max_by_key(|it| it.is_proven)
    }

    /// A script that begins before its last save will overwrite that, or rotate it away.
    fn keep_later_files(&mut self, start: Start, begins_at: u64, disk: &impl Disk) -> Vec<Operation> {
        let is_own = |id: &SaveId| {
            id.run == start.first.run && id.count / COUNTS_PER_PYTHON == u64::from(start.process.place)
        };
        let mut operations = Vec::new();
        for (_, save) in
            self.saves.range(..start.first).rev().filter(|(id, it)| is_own(id) && it.step > begins_at)
        {
            let round = save
                .last_round(|it| series(it))
                .into_iter()
                .filter(|it| it.rank == start.process.rank && it.outcome == Outcome::Returned);
            // Of the ranks that write one folder, the first copies it.
            let paths = round.filter_map(|it| {
                save.folder_around(&it.path)
                    .map_or(Some(it), |folder| Some(folder).filter(|_| start.process.rank == 0))
            });
            for path in paths.map(|it| &it.path).filter(|it| disk.has(it)) {
                let kept = self.kept.entry((start.process.rank, series(path))).or_default();
                if save.step > *kept {
                    *kept = save.step;
                    let heading = format!("before-restart-{:08x}", start.first.run);
                    operations.push(Operation::Keep {
                        path: path.clone(),
                        heading,
                        step: save.step,
                        start: begins_at,
                    });
                }
            }
        }
        operations
    }
}

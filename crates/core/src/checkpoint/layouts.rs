//! Checkpoints in `--checkpoint-dir` that the journal does not have, known by their writers' own markers.
//!
//! Each rule needs positive evidence. Any other layout is left alone.

use std::path::{Path, PathBuf};

use paceline_model::checkpoint::{Damage, SaveId, series};

use super::evidence::{Disk, Fact, OURS, Operation, Proof, earlier_siblings, name_of, numbers, repoint};
use super::journal::{Journal, Outcome, Save, Write};
use super::leaving::is_half_gone;

const DEPTH: u32 = 3;
const ENDINGS: [&str; 5] = [".pt", ".pth", ".ckpt", ".bin", ".pth.tar"];
/// A zip's end record is in so many last bytes.
const TAIL_BYTES: u64 = 65_557;

fn contains(bytes: &[u8], wanted: &[u8]) -> bool {
    bytes.windows(wanted.len()).any(|window| window == wanted)
}

pub fn is_named_like_a_checkpoint(path: &Path) -> bool {
    ENDINGS.iter().any(|ending| *ending != ".bin" && name_of(path).ends_with(ending))
}

/// Whether torch.save began this file, and did not end it.
fn is_torn_zip(disk: &impl Disk, path: &Path) -> bool {
    let ending = ENDINGS.into_iter().find(|ending| name_of(path).ends_with(ending));
    match ending.zip(disk.date_and_size(path)) {
        None => false,
        Some((ending, (_, 0))) => ending != ".bin",
        Some((_, (_, size))) => {
            let tail = disk.read(path, size.saturating_sub(TAIL_BYTES), TAIL_BYTES);
            // After an exception the zip is closed, with only its bookkeeping in it.
            let is_hollow = size <= TAIL_BYTES
                && contains(&tail, b"/.data/serialization_id")
                && !contains(&tail, b"data.pkl");
            disk.read(path, 0, 4) == b"PK\x03\x04" && (!contains(&tail, b"PK\x05\x06") || is_hollow)
        }
    }
}

pub struct Search<'a, D> {
    pub disk: &'a D,
    pub journal: &'a Journal,
    /// Only where every rank writes to this folder does a missing file mean anything.
    pub sees_all_ranks: bool,
    /// The fewest that this job may have.
    pub least_ranks: usize,
}

impl<D: Disk> Search<'_, D> {
    pub fn torn(&self) -> Vec<Operation> {
        let mut operations = Vec::new();
        self.search(Path::new(""), 1, &mut operations);
        repoint(self.disk, operations)
    }

    fn search(&self, folder: &Path, depth: u32, operations: &mut Vec<Operation>) {
        let mut names = self.disk.names(folder);
        names.retain(|name| !name.starts_with(OURS));
        names.sort_by_key(|name| std::cmp::Reverse(numbers(name)));
        // A script resumes from the newest of a series, and the older ones may have been pruned on purpose.
        let mut sound_series = Vec::new();
        for (path, series) in names.iter().map(|name| (folder.join(name), series(name))) {
            if sound_series.contains(&series) {
                continue;
            }
            let is_known = self.journal.saves.values().flat_map(|it| &it.writes).any(|it| it.path == path);
            let names = self.disk.names(&path);
            let is_marker =
                |it: &String| it == "trainer_state.json" || it == ".metadata" || it.ends_with("_states.pt");
            let flaw = match names.is_empty() {
                _ if is_half_gone(&path, self.disk) => Some("a part of it was set aside before".into()),
                _ if is_known => None,
                true => is_torn_zip(self.disk, &path).then(|| "its zip archive was never finished".into()),
                false => self.flaw(&path, &names),
            };
            if let Some(flaw) = flaw {
                operations.push(Operation::SetAside {
                    path,
                    heading: "found".into(),
                    proof: Proof(Fact::Marked(flaw)),
                });
            } else if !names.is_empty() && !is_known && depth < DEPTH && !names.iter().any(is_marker) {
                self.search(&path, depth + 1, operations);
            } else {
                sound_series.push(series);
            }
        }
    }

    fn has_trainer_state(&self, folder: &Path) -> bool {
        let text = self.disk.read(&folder.join("trainer_state.json"), 0, u64::MAX);
        serde_json::from_slice::<serde::de::IgnoredAny>(&text).is_ok()
    }

    fn flaw(&self, folder: &Path, names: &[String]) -> Option<String> {
        let has = |is_it: &dyn Fn(&str) -> bool| names.iter().any(|name| is_it(name));
        let earlier = earlier_siblings(self.disk, folder);
        let before = earlier.first().map(|it| self.disk.names(it)).unwrap_or_default();
        let lacks_shards = |is_shard: &dyn Fn(&str) -> bool| {
            let count = |names: &[String]| names.iter().filter(|name| is_shard(name)).count();
            let usual = count(&before).min(self.least_ranks);
            (count(names) < usual).then(|| format!("it has {} of {usual} ranks' files", count(names)))
        };
        // A plain script may have a checkpoint-N with an optimizer.pt too.
        let is_trainers = series(name_of(folder)) == "checkpoint-#"
            && (has(&|name| name == "trainer_state.json")
                || earlier.iter().any(|it| self.has_trainer_state(it)));
        let is_deepspeeds =
            |name: &str| name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt");
        let torn = || {
            names
                .iter()
                .find(|name| is_torn_zip(self.disk, &folder.join(name)))
                .map(|name| format!("{name} is cut short"))
        };

        if has(&|name| name == "checkpoint-is-incomplete.txt") {
            Some("Trainer has marked it so".into())
        } else if !self.sees_all_ranks {
            None
        } else if is_trainers && !self.has_trainer_state(folder) {
            Some("it has no whole trainer_state.json".into())
        } else if is_trainers {
            // With `save_only_model` there are none at all.
            torn().or_else(|| {
                lacks_shards(&|name| name.starts_with("rng_state"))
                    .filter(|_| has(&|name| name == "scheduler.pt"))
            })
        } else if has(&|name| name.ends_with(".distcp")) {
            (!has(&|name| name.ends_with(".metadata"))).then(|| "it has shards and no .metadata".into())
        } else if has(&is_deepspeeds) || before.iter().any(|name| is_deepspeeds(name)) {
            torn().or_else(|| lacks_shards(&|name| name.ends_with("_optim_states.pt")))
        } else {
            None
        }
    }
}

impl Journal {
    /// For a corrupt checkpoint that an earlier run saved: takes in that one and the one before it.
    pub fn adopt_corrupt(&mut self, disk: &impl Disk) -> Option<Damage> {
        let (file, _) =
            self.unreadable.iter().find(|(_, is_missing)| !is_missing && self.saves.is_empty())?;
        let with_earlier = |it: &Path| Some((it.to_owned(), earlier_siblings(disk, it).into_iter().next()?));
        // Not a rank's own file, whose siblings are the other ranks'.
        let (own, earlier) =
            Vec::from_iter(file.ancestors().take(2)).into_iter().rev().find_map(with_earlier)?;
        let mut adopt = |path: PathBuf, least: u64| {
            let step = numbers(&name_of(&path)).last().copied().unwrap_or(0).max(least);
            let writes = vec![Write { path, outcome: Outcome::Returned, ..Write::default() }];
            let id = SaveId { count: step, ..SaveId::default() };
            self.saves
                .insert(id, Save { step, writes, passed: [0].into(), is_followed: true, ..Save::default() });
            id
        };
        let earlier = adopt(earlier, 0);
        Some(Damage { id: adopt(own, earlier.count.saturating_add(1)), has_earlier: true })
    }
}

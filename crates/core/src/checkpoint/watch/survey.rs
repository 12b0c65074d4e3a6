//! Whether the files that have changed since the last checkpoint look like a whole save.

use std::collections::{BTreeMap, BTreeSet};

use super::habits::{Habits, History};
use super::names::{file_name, is_a_note, is_optional};
use super::shapes::step_in;
use super::{Change, PATIENCE, SECOND};

/// Their writers put these down last: TensorFlow, Keras, torch.distributed.checkpoint and Megatron-LM.
const LAST_FILES: [&str; 4] =
    ["checkpoint", "training_metadata.json", ".metadata", "latest_checkpointed_iteration.txt"];
/// Orbax names a folder only once it is whole, or else adds the second of these.
const ORBAX: [&str; 2] = ["_CHECKPOINT_METADATA", "commit_success.txt"];
/// Companions are sought for so many of the largest files, as each search visits every shape.
const LEADERS: usize = 16;
/// A file that has changed in so many looks in quick succession keeps no pace with the saves.
const RESTLESS: u32 = 4;

pub(super) struct Survey<'a> {
    pub habits: Habits<'a>,
    /// The changes that may be part of a save, by name, each with its shape. A log is none.
    pub files: BTreeMap<&'a str, (&'a Change, String)>,
    /// The largest of those.
    pub leader: Option<(&'a str, &'a Change)>,
    /// Those that lack a companion, or are smaller than usual, with the companions that they have.
    pub flawed: BTreeSet<&'a str>,
    /// The same for a small file that comes by itself, which says nothing about the others.
    pub strays: BTreeSet<&'a str>,
    /// The files that are torn, and the last of each that is lacking.
    pub culprits: BTreeSet<String>,
    pub has_torn: bool,
    /// Its writer says that it is whole.
    pub is_marked: bool,
    /// It is much smaller than what the job saves, as a sample or a file of metrics is.
    pub is_minor: bool,
}

impl<'a> Survey<'a> {
    /// `is_cut_off` says which files were seen to be left unfinished.
    pub(super) fn new(
        history: &'a History,
        changes: &'a BTreeMap<String, Change>,
        ranks: u64,
        is_cut_off: impl Fn(&Change, u64) -> bool,
    ) -> Self {
        let mut names = Vec::from_iter(changes.iter());
        names.sort_by_key(|(_, it)| it.file.date);
        let habits = Habits::new(history, &Vec::from_iter(names.iter().map(|(name, _)| &***name)), ranks);
        let is_a_log = |change: &Change, shape: &str| match habits.sizes(shape) {
            None => change.restless >= RESTLESS || change.stays_open() || is_cut_off(change, 0),
            Some((least, _)) if change.writer.is_none() => {
                change.restless >= RESTLESS && change.file.size >= least
            }
            Some(_) => habits.of(shape).iter().all(|it| it.round == 0) && change.is_old(),
        };
        let files = changes.iter().map(|(name, it)| (&**name, (it, habits.shapes.shape(name))));
        let files = BTreeMap::from_iter(files.filter(|(_, (it, shape))| {
            it.streamed_at.is_some()
                || it.rested_for == u64::MAX
                || !(is_a_log(it, shape) || habits.only_grows(shape, Some(it.file.size)))
        }));
        let mut by_size = Vec::from_iter(files.iter().map(|(name, (it, shape))| (*name, *it, shape)));
        let weight = |it: &Change, shape| it.file.size.max(habits.sizes(shape).map_or(0, |(_, usual)| usual));
        by_size.sort_by_key(|(_, it, shape)| std::cmp::Reverse((weight(it, shape), it.file.date)));
        let is_minor = by_size.first().is_none_or(|(_, it, shape)| weight(it, shape) < habits.largest() / 2);
        let leader = by_size.first().map(|(name, it, _)| (*name, *it));

        let newest = files.values().map(|(it, _)| it.file.date).max().unwrap_or(0);
        let marked = Vec::from_iter(files.iter().filter_map(|(name, (it, _))| {
            let is_last = LAST_FILES.contains(&file_name(name)) && it.file.date == newest && it.file.size > 0;
            (is_last || ORBAX.contains(&file_name(name))).then(|| name.strip_suffix(file_name(name)))?
        }));
        let is_vouched_for = |name: &str| {
            let is_a_marker = LAST_FILES.iter().chain(&ORBAX).any(|it| *it == file_name(name));
            !is_a_marker && marked.iter().any(|folder| name.starts_with(folder))
        };
        let is_torn = |name: &str, change: &Change, shape: &str| match habits.sizes(shape) {
            _ if is_vouched_for(name) => false,
            // Its writer has lived on. Text is written at once, or by a user.
            _ if change.file.size > 0
                && change.rested_for > if is_a_note(name) { SECOND / 4 } else { PATIENCE } =>
            {
                false
            }
            Some((least, usual)) => change.file.size < least || is_cut_off(change, usual),
            None => name.strip_suffix('/').is_some_and(|folder| habits.shapes.unit(name) == Some(folder)),
        };
        let present = BTreeSet::from_iter(files.values().map(|(_, shape)| &**shape));
        // A log may have passed for a companion, when it had only been seen once.
        let logs = changes.keys().filter(|it| !files.contains_key(&***it));
        let logs = BTreeSet::from_iter(logs.map(|it| habits.shapes.shape(it)));
        let (torn, sound): (Vec<_>, Vec<_>) =
            by_size.iter().partition(|(name, it, shape)| is_torn(name, it, shape));
        let (mut flawed, mut strays, mut shapes) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let has_torn = !torn.is_empty();
        let mut culprits = BTreeSet::new();
        let torn = torn.into_iter().map(|it| (it, true)).enumerate();
        for (place, ((name, change, shape), is_torn)) in
            torn.chain(sound.into_iter().map(|it| (it, false)).enumerate())
        {
            let companions = (place < LEADERS).then(|| habits.companions(shape, change.file.date));
            let companions = Vec::from_iter(companions.into_iter().flatten());
            let is_needed =
                |it: &str| !it.ends_with('/') && (marked.is_empty() || ORBAX.contains(&file_name(it)));
            let lacking = companions
                .iter()
                .filter(|it| !present.contains(*it) && !logs.contains(**it) && is_needed(it));
            let lacking: Vec<&str> =
                Vec::from_iter(lacking.filter_map(|it| Some(&*habits.of(it).first()?.name)));
            let is_short = !lacking.is_empty();
            let mates = present
                .iter()
                .filter(|it| place < LEADERS && *it != shape && habits.were_together(it, shape));
            let mates = Vec::from_iter(mates.copied().chain(companions));
            let is_apart = mates.is_empty() && place < LEADERS && leader.is_some_and(|(it, _)| it != name);
            if is_torn && is_apart {
                strays.insert(name);
            } else if is_torn || is_short {
                flawed.insert(name);
                shapes.extend(mates);
                culprits.extend(lacking.into_iter().chain(is_torn.then_some(name)).map(String::from));
            }
        }
        let units = BTreeSet::from_iter(flawed.iter().filter_map(|it| habits.shapes.unit(it)));
        let is_with_them = |name: &str, change: &Change, shape: &str| {
            (shapes.contains(shape) && change.rewrites < 3)
                || habits.shapes.unit(name).is_some_and(|it| units.contains(it))
        };
        flawed.extend(
            files.iter().filter(|(name, (it, shape))| is_with_them(name, it, shape)).map(|(name, _)| *name),
        );
        // As the index and the data of one step are.
        let steps = BTreeSet::from_iter(flawed.iter().filter_map(|it| step_in(it)));
        flawed.extend(
            files.keys().filter(|it| !is_optional(it) && step_in(it).is_some_and(|it| steps.contains(&it))),
        );
        strays.retain(|it| !flawed.contains(it));
        let is_marked = leader.is_some_and(|(name, _)| is_vouched_for(name));
        Self { habits, files, leader, flawed, strays, culprits, has_torn, is_marked, is_minor }
    }

    /// When the last of its files was seen to change. `None` while one is open.
    pub(super) fn changed_at(&self) -> Option<u64> {
        self.files.values().try_fold(0, |latest, (it, _)| it.writer.is_none().then_some(latest.max(it.since)))
    }

    /// How long its files must be left alone, to be sure that a further write would show in their dates.
    pub(super) fn tick(&self) -> u64 {
        let is_coarse = self.files.values().all(|(it, _)| it.file.date % SECOND == 0);
        SECOND * u64::from(is_coarse)
    }

    /// The time since the leader's last write, if the job has written such a file before.
    pub(super) fn interval(&self) -> Option<u64> {
        let (change, shape) = self.files.get(self.leader?.0)?;
        Some(change.file.date.saturating_sub(self.habits.of(shape).first()?.file.date))
    }
}

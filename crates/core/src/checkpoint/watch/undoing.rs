//! Going back to a checkpoint that the watch has seen.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::{File, Files, Watch};
use crate::checkpoint::evidence::{Fact, Operation, Proof};

/// What a restore is to undo.
pub struct Undo<'a> {
    /// The folder as it is.
    pub files: &'a Files,
    /// The dates after which the chosen checkpoint was no longer the last, and after which the job wrote nothing.
    pub abandoned: Option<(u64, u64)>,
    /// The step of the chosen checkpoint.
    pub step: u64,
    pub heading: String,
}

impl Watch {
    /// The files that the job has saved after the chosen checkpoint. A file that a user has edited is none.
    pub fn later(&self, Undo { files, abandoned, .. }: &Undo) -> BTreeSet<String> {
        let habits = self.survey().habits;
        let leader = self.leader.as_ref().map(|it| habits.shapes.shape(it)).unwrap_or_default();
        let usual = BTreeSet::from_iter(habits.companions(&leader, 0).chain([&*leader]));
        let kind = |name: &str| habits.shapes.unit(name).map(|it| habits.shapes.shape(it));
        let kinds = BTreeSet::from_iter(usual.iter().filter_map(|it| kind(&habits.of(it).first()?.name)));
        let is_abandoned = |name: &str, file: &File| {
            let is_saved = kind(name).is_some_and(|it| kinds.contains(&it))
                || usual.contains(&*habits.shapes.shape(name));
            is_saved && abandoned.is_some_and(|(from, until)| from < file.date && file.date <= until)
        };
        let is_later = |(name, file): &(&String, &File)| {
            self.unfinished.get(*name) == Some(file) || is_abandoned(name, file)
        };
        files.iter().filter(is_later).map(|(name, _)| name.clone()).collect()
    }

    /// The files that have changed since the last checkpoint, and with none of the last few saves.
    pub fn seldom(&self) -> BTreeSet<String> {
        let habits = self.survey().habits;
        let is_seldom = |name: &&String| {
            habits.of(&habits.shapes.shape(name)).iter().all(|it| it.round + 2 < self.history.round())
        };
        self.changes.keys().filter(|_| self.history.round() > 3).filter(is_seldom).cloned().collect()
    }

    /// Sets those files aside, and puts back what they replaced.
    ///
    /// `earlier` gives a copy of the last checkpoint's version of a file. `is_replaced` says that a fetched part has one.
    pub fn undo(
        &self,
        undo: &Undo,
        later: &BTreeSet<String>,
        mut earlier: impl FnMut(&str, File) -> Option<PathBuf>,
        is_replaced: impl Fn(&str) -> bool,
    ) -> Result<Vec<Operation>, String> {
        let (heading, (_, is_refuted)) = (&undo.heading, self.unfinished());
        let proof = Proof(if is_refuted { Fact::Unproven } else { Fact::Interrupted(undo.step) });
        let is_missing = |name: &&String| !undo.files.contains_key(*name) && !name.ends_with('/');
        // The script may have removed its checkpoint to make room for the one that it did not finish.
        let is_gone = self.leader.as_ref().is_some_and(|it| is_missing(&it)) && undo.abandoned.is_none();
        let missing = self.whole.keys().filter(is_missing).filter(|_| is_gone);
        let was_there = |name: &str| {
            self.history.0.iter().any(|it| it.name == name && Some(&it.file) != undo.files.get(name))
        };
        let (mut operations, mut taken) = (Vec::new(), BTreeSet::new());
        for name in later.iter().chain(missing) {
            let whole = self.whole.get(name).copied().filter(|it| undo.files.get(name) != Some(it));
            let is_chosen = |file: &File| undo.abandoned.is_none_or(|(from, _)| file.date <= from);
            match whole.filter(is_chosen).and_then(|file| earlier(name, file)) {
                _ if is_replaced(name) => {}
                Some(held) => {
                    let (heading, proof) = (heading.clone(), proof.clone());
                    operations.push(Operation::PutBack { held, path: name.into(), heading, proof });
                }
                // To take the only checkpoint would have the script train from step 0, and to mix two is worse.
                None if whole.is_some() || was_there(name) => return Err(name.clone()),
                None => _ = taken.insert(&**name),
            }
        }
        // A script takes a folder for a checkpoint, even an empty one.
        let is_emptied = |folder: &str| {
            let inside = undo.files.range(folder.to_owned()..).take_while(|(it, _)| it.starts_with(folder));
            let mut own = self.whole.range(folder.to_owned()..).take_while(|(it, _)| it.starts_with(folder));
            let is_needed = own.any(|(it, _)| !taken.contains(&**it));
            (is_refuted || !is_needed) && inside.into_iter().all(|(it, _)| taken.contains(&**it))
        };
        let outermost = |name: &'_ str| {
            let folders = name.match_indices('/').filter_map(|(end, _)| name.get(..=end));
            let is_numbered = |it: &&str| {
                it.rsplit('/').nth(1).is_some_and(|own| own.contains(|c: char| c.is_ascii_digit()))
            };
            let folder = Vec::from_iter(folders.filter(is_numbered)).into_iter().find(|it| is_emptied(it));
            folder
                .or((!name.ends_with('/')).then_some(name))
                .map(|it| PathBuf::from(it.trim_end_matches('/')))
        };
        let paths = BTreeSet::from_iter(taken.iter().filter_map(|it| outermost(it)));
        let set_aside = |path| Operation::SetAside { path, heading: heading.clone(), proof: proof.clone() };
        operations.extend(paths.into_iter().map(set_aside));
        Ok(operations)
    }
}

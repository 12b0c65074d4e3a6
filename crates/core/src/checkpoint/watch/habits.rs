//! What the job's last saves were like: which files come together, and how large each is.

use std::collections::{BTreeMap, BTreeSet};

use paceline_model::checkpoint::series;
use serde::{Deserialize, Serialize};

use super::names::{are_settings, is_optional, may_be_a_log};
use super::shapes::Shapes;
use super::{File, SECOND};

/// Of each series, as a file of metrics would otherwise push the checkpoints out.
const ROUNDS_KEPT: u64 = 3;
const WRITES_KEPT: usize = 40_000;
const OLD_WRITES_KEPT: usize = 4000;
/// Files that the run has found have no rounds, so only their dates can show that they came together.
const FOUND_TOGETHER: u64 = 5 * SECOND;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Written {
    pub name: String,
    pub file: File,
    /// The writes of one save share it. It is 0 for a file that was there before the run.
    pub round: u64,
    /// It was written several times between two saves, as a log or a file of metrics is.
    pub is_frequent: bool,
}

/// The oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct History(pub Vec<Written>);

impl History {
    pub(super) fn round(&self) -> u64 {
        self.0.last().map_or(0, |it| it.round)
    }

    pub(super) fn add<'a>(&mut self, round: u64, files: impl IntoIterator<Item = (&'a String, File, bool)>) {
        let known = self.0.len();
        let write = |(name, file, is_frequent): (&String, _, _)| Written {
            name: name.clone(),
            file,
            round,
            is_frequent,
        };
        self.0.extend(files.into_iter().map(write));
        self.0.get_mut(known..).into_iter().for_each(|new| new.sort_by_key(|it| it.file.date));
        let (mut rounds, mut others) = (BTreeMap::<String, Vec<u64>>::new(), 0);
        let mut versions = BTreeSet::new();
        let is_kept = |it: &Written| {
            let own = rounds.entry(series(&it.name)).or_default();
            own.extend(Some(it.round).filter(|it| own.last() != Some(it)));
            // A name with a hash in it never comes again.
            others += usize::from(it.round + ROUNDS_KEPT < round);
            own.len() <= ROUNDS_KEPT as usize
                && others <= OLD_WRITES_KEPT
                && versions.insert((it.round, it.name.clone()))
        };
        self.0 = std::mem::take(&mut self.0).into_iter().rev().filter(is_kept).take(WRITES_KEPT).collect();
        self.0.reverse();
    }
}

pub(super) struct Habits<'a> {
    pub shapes: Shapes,
    /// By shape, the last write of each round, the newest first.
    writes: BTreeMap<String, Vec<&'a Written>>,
}

impl<'a> Habits<'a> {
    /// `since` has the names that have been written since, in order.
    pub(super) fn new(history: &'a History, since: &[&str], ranks: u64) -> Self {
        let shapes = Shapes::of(history.0.iter().map(|it| &*it.name).chain(since.iter().copied()), ranks);
        let mut writes = BTreeMap::<String, Vec<&Written>>::new();
        for write in history.0.iter().rev() {
            let own = writes.entry(shapes.shape(&write.name)).or_default();
            own.extend(own.last().is_none_or(|it| it.round != write.round).then_some(write));
        }
        Self { shapes, writes }
    }

    pub(super) fn of(&self, shape: &str) -> &[&'a Written] {
        self.writes.get(shape).map_or(&[], Vec::as_slice)
    }

    /// Of the files that the job writes again and again. A frozen base model is none.
    pub(super) fn largest(&self) -> u64 {
        let repeated = self.writes.values().filter(|it| it.len() > 1);
        repeated.filter_map(|it| Some(it.first()?.file.size)).max().unwrap_or(0)
    }

    /// What a whole file of that shape has at the least, and what it had last time.
    pub(super) fn sizes(&self, shape: &str) -> Option<(u64, u64)> {
        let sizes = || self.of(shape).iter().map(|it| it.file.size);
        let (least, most) = (sizes().min()?, sizes().max()?);
        // A number in a text may have fewer digits than last time.
        let slack = if most < 1024 { least / 2 } else { least / 20 }.max(2 * (most - least));
        Some((least.saturating_sub(slack).max(least.min(1)), sizes().next()?))
    }

    /// As a log does whose name does not say so. `size` is what it has now.
    pub(super) fn only_grows(&self, shape: &str, size: Option<u64>) -> bool {
        let sizes = Vec::from_iter(size.into_iter().chain(self.of(shape).iter().map(|it| it.file.size)));
        may_be_a_log(shape)
            && sizes.len() > 1
            && sizes.is_sorted_by(|later, earlier| later.saturating_sub(2) > *earlier)
    }

    pub(super) fn is_frequent(&self, shape: &str) -> bool {
        self.of(shape).iter().any(|it| it.is_frequent)
    }

    /// Whether their last writes were of one save.
    pub(super) fn were_together(&self, a: &str, b: &str) -> bool {
        let are_of_one = |(a, b): (&&Written, &&Written)| {
            a.round == b.round && (a.round > 0 || a.file.date.abs_diff(b.file.date) < FOUND_TOGETHER)
        };
        let is_regular =
            |shape| !self.of(shape).is_empty() && !are_settings(shape) && !self.is_frequent(shape);
        is_regular(a) && is_regular(b) && self.of(a).iter().zip(self.of(b)).take(2).all(are_of_one)
    }

    /// The shapes that have come with each of that one's writes, which has been written again at `date`.
    pub(super) fn companions(&self, shape: &str, date: u64) -> impl Iterator<Item = &str> {
        let own = self.of(shape);
        let near = own.first().map_or(0, |it| date.saturating_sub(it.file.date) / 4);
        let are_together = move |a: &Written, b: &Written| match a.file.date.abs_diff(b.file.date) {
            apart if a.round.min(b.round) == 0 => apart < near.min(FOUND_TOGETHER),
            apart => a.round == b.round || apart < near,
        };
        let is_a_companion = move |(other, its): &(&String, &Vec<&Written>)| {
            let (Some(last), Some(its_last)) = (own.first(), its.first()) else { return false };
            // Settings are written once, before the first save.
            let may_be_once =
                own.len() == 1 && its_last.file.date < last.file.date && !are_alike(shape, other);
            let is_more_frequent = its.get(1).is_some_and(|it| it.file.date > last.file.date);
            // As `last.pkl` is beside `epoch_5.pkl`. A small file with a fixed name may point to the numbered.
            let is_numbered = |it: &Written| self.shapes.unit(&it.name).is_some();
            let is_another_copy = is_numbered(last) != is_numbered(its_last)
                && (is_numbered(its_last) || its_last.file.size > last.file.size / 2);
            // As `a.pkl` and `b.pkl` do, half a period apart.
            let takes_turns = its_last.file.size.abs_diff(last.file.size) <= last.file.size / 20
                && its_last.file.date.abs_diff(last.file.date).abs_diff(2 * near) < near / 3;
            let is_apart = may_be_once
                || is_more_frequent
                || own.iter().chain(*its).any(|it| it.is_frequent)
                || is_optional(other)
                || are_settings(shape)
                || is_another_copy
                || takes_turns
                || self.only_grows(other, None);
            *other != shape
                && !is_apart
                && its.len() >= own.len()
                && own.iter().zip(*its).all(|(a, b)| are_together(a, b))
        };
        self.writes.iter().filter(is_a_companion).map(|(other, _)| &**other)
    }
}

/// As two ranks' files are.
fn are_alike(a: &str, b: &str) -> bool {
    let letters = |it: &str| String::from_iter(it.chars().filter(|it| !it.is_ascii_digit()));
    letters(a) == letters(b)
}

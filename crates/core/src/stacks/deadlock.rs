//! Collectives that can never end, and whose fault that is.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use paceline_model::libraries::EQUAL_SIZES;
use paceline_model::{Collective, Presence, limits};

use super::positions::Suspicion;
use super::waits::{Member, Wait, Waits, by_group};
use super::{Rank, only, ranks_of, verb, wait_in, with_machines};

const SIDES_NAMED: usize = 3;

/// What one look shows. It is proof once a later look has the same fingerprint.
#[derive(Clone)]
pub(crate) struct Deadlock {
    pub summary: String,
    /// Of every rank's counters.
    pub fingerprint: u64,
    /// The only back end on which this has been run.
    pub is_gloo: bool,
}

pub(crate) struct Mismatch {
    pub summary: String,
    pub machine: u32,
    pub rank: u32,
}

/// The ranks that have entered one operation.
struct Side<'a> {
    collective: &'a Collective,
    ranks: Vec<&'a Rank>,
    /// They have all left their routine.
    is_unusual: bool,
}

/// The smallest first.
fn sides<'a>(members: &[Member<'a>], number: u64) -> Vec<Side<'a>> {
    let mut sides = BTreeMap::new();
    for &(rank, group) in members {
        let Some(collective) = group.open.iter().find(|it| it.number == number) else { continue };
        let size = Some(&collective.size).filter(|_| EQUAL_SIZES.contains(&&*collective.name));
        let empty = Side { collective, ranks: Vec::new(), is_unusual: true };
        let side = sides.entry((&collective.name, size)).or_insert(empty);
        side.ranks.push(rank);
        side.is_unusual &= collective.is_unusual;
    }
    let mut sides = Vec::from_iter(sides.into_values());
    sides.sort_by_key(|side| (side.ranks.len(), !side.is_unusual));
    sides
}

/// Those who have left their routine, or else the fewest.
fn odd<'a>(sides: &[Side<'a>]) -> Vec<&'a Rank> {
    match (&*Vec::from_iter(sides.iter().filter(|side| side.is_unusual)), sides) {
        (_, [] | [_]) => Vec::new(),
        ([unusual], _) => unusual.ranks.clone(),
        (_, [first, second, ..]) if first.ranks.len() < second.ranks.len() => first.ranks.clone(),
        _ => sides.iter().flat_map(|side| side.ranks.clone()).collect(),
    }
}

impl Side<'_> {
    /// "all_reduce 21 (1024 Float)".
    fn operation(&self) -> String {
        let Collective { number, name, size, .. } = self.collective;
        if size.is_empty() { format!("{name} {number}") } else { format!("{name} {number} ({size})") }
    }

    fn sentence(&self, other: Option<&Self>) -> String {
        let (who, is) = (with_machines(&self.ranks), verb(&self.ranks, "is", "are"));
        let [own, other] = [Some(self), other].map(|side| Some(&*side?.ranks.first()?.position));
        let place = own.map(|own| own.whereabouts(other)).unwrap_or_default();
        format!("{who} {is} in {}, {place}", self.operation())
    }
}

/// With the ranks to blame.
pub(super) fn find<'a>(waits: &Waits<'a>, ranks: &[Rank]) -> Option<(Deadlock, Vec<&'a Rank>)> {
    let (wait, (summary, odd)) = waits.all.iter().find_map(|wait| Some((wait, why_endless(wait)?)))?;
    let counters = ranks.iter().flat_map(|rank| {
        rank.groups
            .iter()
            .map(|group| (rank.rank, group.id, group.entered, group.open.first().map(|it| it.number)))
    });
    let hashes = counters.map(|counter| BuildHasherDefault::<DefaultHasher>::new().hash_one(counter));
    let is_gloo = wait.members.iter().any(|(_, group)| group.is_gloo);
    Some((Deadlock { summary, fingerprint: hashes.fold(0, u64::wrapping_add), is_gloo }, odd))
}

/// Without torch's own records, members that are in different collectives prove nothing. They are still named.
pub(super) fn suspect<'a>(waits: &Waits<'a>) -> Option<(String, Vec<&'a Rank>)> {
    let is_unrecorded = |wait: &&Wait| wait.members.iter().all(|(_, group)| !group.is_recorded);
    waits.all.iter().filter(is_unrecorded).find_map(disagreement)
}

fn why_endless<'a>(wait @ &Wait { number, ref members, .. }: &Wait<'a>) -> Option<(String, Vec<&'a Rank>)> {
    let is_exact = |(rank, group): &Member| match rank.presence {
        Presence::Answered => {
            group.is_recorded && group.is_plain && rank.position.suspicion() != Suspicion::Impaired
        }
        presence => presence == Presence::Exited,
    };
    if !members.iter().all(|it| is_exact(it) && it.1.size as usize == members.len()) {
        return None;
    }
    let behind = members.iter().filter(|(_, group)| group.entered < number);
    let gone = Vec::from_iter(behind.map(|it| it.0).filter(|rank| rank.presence == Presence::Exited));
    if let Some(side) = sides(members, number).last().filter(|_| !gone.is_empty()) {
        let waits = wait_in(&side.ranks, &side.operation());
        let (who, has) = (with_machines(&gone), verb(&gone, "has", "have"));
        return Some((format!("{waits}; {who} {has} finished without entering it"), gone));
    }
    disagreement(wait)
}

fn disagreement<'a>(wait: &Wait<'a>) -> Option<(String, Vec<&'a Rank>)> {
    let sides = sides(&wait.members, wait.number);
    if sides.len() < 2 || !wait.is_entered_by_all() {
        return None;
    }
    let other = |index| if index == 0 { sides.last() } else { sides.first() };
    let sentences =
        sides.iter().enumerate().take(SIDES_NAMED).map(|(index, side)| side.sentence(other(index)));
    Some((Vec::from_iter(sentences).join("; "), odd(&sides)))
}

/// Gloo aborts the rank that gets too long a message, which need not be the one with the wrong size.
/// So this finds one of the survivors whose collective was out of line.
pub(super) fn after_abort(ranks: &[Rank]) -> Option<Mismatch> {
    by_group(ranks).find_map(|members| {
        let numbers = members.iter().flat_map(|(_, group)| &group.open).map(|it| it.number);
        // The survivors may have entered a few more by then. Those further back have ended well.
        // The aborted rank has left only a counter, which may be stale.
        let survivors = members.iter().filter(|(_, group)| !group.open.is_empty());
        let entered_by_all = survivors.map(|(_, group)| group.entered).min()?;
        let first = members.iter().filter_map(|(_, group)| group.open.first()).map(|it| it.number).max()?;
        let furthest = first.saturating_add(limits::COLLECTIVES as u64);
        let last = numbers.max()?.min(entered_by_all).min(furthest);
        (first..=last).find_map(|number| {
            let sides = sides(&members, number);
            let is_sole_witness = matches!(&*sides, [side] if side.is_unusual && side.ranks.len() == 1);
            let odd = if is_sole_witness { sides.first()?.ranks.clone() } else { odd(&sides) };
            let (machine, rank) = only(odd.iter().map(|it| (it.machine, it.rank)))?;
            let sentence = |side: &Side| format!("{} entered {}", ranks_of(&side.ranks), side.operation());
            let summary = Vec::from_iter(sides.iter().take(SIDES_NAMED).map(sentence)).join(", and ");
            Some(Mismatch { summary, machine, rank })
        })
    })
}

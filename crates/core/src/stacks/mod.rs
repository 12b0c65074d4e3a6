//! One look at every rank: where each is, who waits for whom, and which of them to blame.

mod deadlock;
mod positions;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(crate) use deadlock::{Deadlock, Mismatch};
use paceline_model::libraries::is_exiting;
use paceline_model::{Activity, Group, Presence, Stack, text};
use positions::{Clusters, Position, Suspicion};
use waits::Waits;

/// Beyond this many different stacks, only the most telling frames of each are kept.
const WHOLE_POSITIONS: usize = 1024;

/// One process. Most ranks of a large job are in the same place, and share its text.
struct Rank {
    machine: u32,
    rank: u32,
    position: Arc<Position>,
    presence: Presence,
    is_idle: bool,
    is_quiet: bool,
    groups: Vec<Group>,
}

#[derive(Default)]
pub(crate) struct Look {
    positions: BTreeSet<Arc<Position>>,
    ranks: Vec<Rank>,
}

pub(crate) struct Analysis {
    /// Who is the odd one out, and where.
    pub summary: String,
    /// Every stack, the most suspect first.
    pub detail: String,
    /// Where to look, as far as there is just one machine, and just one role and rank on it.
    pub machine: Option<u32>,
    pub process: Option<(String, u32)>,
    /// Some rank waits in a collective for another.
    pub has_waiters: bool,
    pub has_exited_rank: bool,
    /// Some machine did not answer.
    pub is_partial: bool,
    /// Every trainer's script has ended, and some Python has yet to exit.
    pub is_held_at_exit: bool,
    /// Members of a group are in different collectives, though nothing proves it.
    pub may_be_deadlock: bool,
    /// Of all the ranks' activities, the one that best excuses a silence.
    pub activity: Activity,
    /// If those that hold up the job do nothing: their machines, each with its number of waiting ranks.
    pub idle_machines: Option<BTreeMap<u32, usize>>,
    pub deadlock: Option<Deadlock>,
}

/// One machine's stacks, for an agent that has no coordinator to ask.
pub fn describe(machine: u32, stacks: Vec<Stack>) -> String {
    of_one(machine, stacks).text()
}

/// The same, with no opinion on who is to blame.
pub fn list(machine: u32, stacks: Vec<Stack>) -> String {
    of_one(machine, stacks).detail
}

fn of_one(machine: u32, stacks: Vec<Stack>) -> Analysis {
    let mut look = Look::default();
    stacks.into_iter().for_each(|stack| look.add(machine, stack));
    look.analyse(&[])
}

impl Analysis {
    pub(crate) fn text(&self) -> String {
        format!("{}\n{}", self.summary, self.detail).trim_end().to_owned()
    }

    /// Some rank evaluates, saves, compiles or sits in a debugger.
    pub(crate) fn is_excused(&self) -> bool {
        self.activity > Activity::Loading
    }
}

impl Look {
    pub(crate) fn add(&mut self, machine: u32, stack: Stack) {
        let waits = positions::waits(&stack);
        let Stack {
            role,
            rank,
            condition,
            frames,
            presence,
            activity,
            worker_frames,
            groups,
            is_idle,
            is_quiet,
        } = stack;
        let has_exited = presence == Presence::Exited;
        let mut position = Position { role, condition, frames, worker_frames, activity, has_exited, waits };
        if self.positions.len() >= WHOLE_POSITIONS && !self.positions.contains(&position) {
            position.shorten();
        }
        let position = self.positions.get(&position).cloned().unwrap_or_else(|| position.into());
        self.positions.insert(position.clone());
        self.ranks.push(Rank { machine, rank, position, presence, is_idle, is_quiet, groups });
    }

    pub(crate) fn analyse(&self, unanswered: &[u32]) -> Analysis {
        let (clusters, waits) = (Clusters::of(&self.ranks), Waits::of(&self.ranks));
        let deadlock = deadlock::find(&waits, &self.ranks);
        // A rank that is itself inside a call to another is not the end of the chain.
        let roots = Some(waits.roots()).filter(|roots| {
            roots.first().is_some_and(|root| root.position.suspicion() > Suspicion::WaitingForOthers)
        });
        // It is still the best guess where every rank is inside such a call.
        let do_all_wait = unanswered.is_empty()
            && self.positions.iter().all(|it| it.suspicion() == Suspicion::WaitingForOthers);
        let awaited =
            roots.clone().or_else(|| Some(waits.roots()).filter(|roots| do_all_wait && !roots.is_empty()));
        let suspected = deadlock::suspect(&waits);
        let (mut sentences, suspects) = match (&deadlock, &awaited, &suspected) {
            (Some((Deadlock { summary, .. }, odd)), ..) | (None, None, Some((summary, odd))) => {
                (vec![summary.clone()], odd.clone())
            }
            (None, Some(roots), _) => (waits.sentences(roots), roots.clone()),
            (None, None, None) if waits.is_stuck_below() => {
                let why = "every member has entered it, so a GPU or the link between them is stuck".into();
                ([waits.headline(), vec![why], clusters.sentences()].concat(), clusters.impaired())
            }
            (None, None, None) => {
                let strays = Some(waits.strays()).filter(|strays| !strays.is_empty());
                let sentences = [waits.headline(), clusters.sentences()].concat();
                (sentences, strays.unwrap_or_else(|| clusters.suspects()))
            }
        };
        let silent = text::numbered("machine", unanswered, unanswered.len());
        sentences.splice(..0, unanswered.first().map(|_| format!("{silent} did not answer")));
        // A machine that does not answer explains more than any rank that is merely somewhere else.
        let is_impaired = suspects.first().is_some_and(|it| it.position.suspicion() == Suspicion::Impaired);
        let (machine, process) = match unanswered.is_empty() || is_impaired || roots.is_some() {
            true => (
                only(suspects.iter().map(|it| it.machine)),
                only(suspects.iter().map(|it| (it.position.role.clone(), it.rank))),
            ),
            false => (only(unanswered.iter().copied()), None),
        };
        let left = self.positions.iter().filter(|it| it.role == "trainer" && !it.has_exited);
        let has_waiters = waits.waiters().next().is_some();
        Analysis {
            is_held_at_exit: only(left.map(|it| is_exiting(&it.frames))) == Some(true)
                && unanswered.is_empty()
                && !has_waiters,
            summary: if sentences.is_empty() { "no trainer is running".into() } else { sentences.join("; ") },
            detail: clusters.listing(&suspects),
            machine,
            process,
            may_be_deadlock: suspected.is_some(),
            has_waiters,
            is_partial: !unanswered.is_empty(),
            has_exited_rank: self.ranks.iter().any(|rank| rank.presence == Presence::Exited),
            activity: self.positions.iter().map(|position| position.activity).max().unwrap_or_default(),
            idle_machines: self.idle_machines(&waits, roots).filter(|_| unanswered.is_empty()),
            deadlock: deadlock.map(|(proof, _)| proof),
        }
    }

    /// For a look at an attempt that a collective of the wrong size has ended.
    pub(crate) fn mismatch(&self) -> Option<Mismatch> {
        deadlock::after_abort(&self.ranks)
    }

    /// Waiting ranks may spin, so they are judged only if there is nobody else.
    fn idle_machines(&self, waits: &Waits, roots: Option<Vec<&Rank>>) -> Option<BTreeMap<u32, usize>> {
        let waits_for_another = |rank: &Rank| waits.is_waiter(rank) || exchanges_on_gpu(&rank.groups);
        let others = Some(Vec::from_iter(self.ranks.iter().filter(|rank| !waits_for_another(rank))));
        let judged =
            roots.or(others.filter(|others| !others.is_empty())).unwrap_or(self.ranks.iter().collect());
        let mut machines = BTreeMap::from_iter(judged.iter().map(|rank| (rank.machine, 0)));
        for waiter in self.ranks.iter().filter(|rank| waits_for_another(rank)) {
            machines.entry(waiter.machine).and_modify(|count| *count += 1);
        }
        let is_stuck = waits.is_stuck_below();
        let is_idle = |rank: &&Rank| {
            rank.is_idle
                || rank.presence == Presence::Exited
                || (is_stuck && rank.is_quiet && waits.is_waiter(rank))
        };
        (!judged.is_empty() && judged.iter().all(is_idle)).then_some(machines)
    }
}

/// NCCL only queues a send or a receive, so the rank's stack does not show that it waits.
fn exchanges_on_gpu(groups: &[Group]) -> bool {
    groups.iter().any(|group| group.is_exchanging && !group.is_gloo)
}

fn only<T: Ord>(items: impl Iterator<Item = T>) -> Option<T> {
    Some(BTreeSet::from_iter(items)).filter(|items| items.len() == 1)?.pop_first()
}

fn numbered(noun: &str, ids: impl Iterator<Item = u32>) -> String {
    let ids = Vec::from_iter(BTreeSet::from_iter(ids));
    text::numbered(noun, &ids, ids.len())
}

/// "ranks 0 and 2-63".
fn ranks_of(ranks: &[&Rank]) -> String {
    numbered("rank", ranks.iter().map(|it| it.rank))
}

/// "rank 1 (machine 0)".
fn with_machines(ranks: &[&Rank]) -> String {
    format!("{} ({})", ranks_of(ranks), numbered("machine", ranks.iter().map(|it| it.machine)))
}

/// "ranks 0 and 2 wait in all_reduce 4812".
fn wait_in(ranks: &[&Rank], operation: &str) -> String {
    format!("{} {} in {operation}", ranks_of(ranks), verb(ranks, "waits", "wait"))
}

fn verb(ranks: &[&Rank], singular: &'static str, plural: &'static str) -> &'static str {
    if ranks.len() == 1 { singular } else { plural }
}

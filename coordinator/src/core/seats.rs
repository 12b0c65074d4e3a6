//! Who holds each machine's place and each slot, with running totals so that a report costs O(1).

use std::collections::BTreeSet;

use paceline_model::{Ledger, Size, Stage, Waiting, limits};

use super::holder::Holder;

/// A property of a seat that some decision counts. A member is a machine that has a slot.
#[derive(Clone, Copy)]
pub(super) enum Mark {
    /// A member that this coordinator has never heard from.
    Awaited,
    Heard,
    /// Heard from, and not lost.
    Present,
    /// Connected and staying, so that it keeps the run alive.
    Carrier,
    /// Has processes, of whichever attempt.
    Busy,
    Training,
    /// A member that may still have processes of the latest attempt.
    Unreaped,
    Succeeded,
    /// A member that is not ready, and is worth waiting for.
    Pending,
    /// Has yet to reach the peer that it was told to dial.
    Probing,
    /// Staying, and neither unfit nor benched.
    Sound,
    /// Would stand by, but for its failures.
    Benched,
    /// Has the verdict.
    Informed,
    InformedMember,
    /// Present, and has yet to confirm the verdict.
    Uninformed,
}

const MARKS: usize = Mark::Uninformed as usize + 1;

/// A property of a seat by which some decision picks machines.
#[derive(Clone, Copy)]
pub(super) enum Group {
    /// Members that could not start an attempt now.
    Unready,
    /// Members whose slot is better given to a machine that stands by.
    Vacant,
    /// Without a slot, and fit to take one.
    Standby,
    /// Failed a check, and staying.
    Unfit,
    Connected,
    Unconnected,
}

const GROUPS: usize = Group::Unconnected as usize + 1;

pub(super) struct Seats {
    size: Size,
    holders: Vec<Option<Box<Holder>>>,
    /// The members by slot: those of the open attempt, or between attempts those of the next.
    lineup: Vec<u32>,
    slots: Vec<Option<u32>>,
    /// The ledger's count of attempts, against which the marks were taken.
    attempts: u32,
    /// Members that have yet to come are no longer waited for.
    is_impatient: bool,
    totals: [u32; MARKS],
    groups: [BTreeSet<u32>; GROUPS],
}

impl Seats {
    pub(super) fn new(size: Size) -> Self {
        let mut seats = Self {
            size,
            holders: (0..size.pods()).map(|_| None).collect(),
            lineup: Vec::new(),
            slots: Vec::new(),
            attempts: 0,
            is_impatient: false,
            totals: [0; MARKS],
            groups: Default::default(),
        };
        seats.line_up(0..size.most);
        seats
    }

    pub(super) fn len(&self) -> u32 {
        self.holders.len() as u32
    }

    pub(super) fn get(&self, machine: u32) -> Option<&Holder> {
        self.holders.get(machine as usize)?.as_deref()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Holder)> {
        (0..).zip(&self.holders).filter_map(|(machine, holder)| Some((machine, holder.as_deref()?)))
    }

    pub(super) fn lineup(&self) -> &[u32] {
        &self.lineup
    }

    pub(super) fn members(&self) -> u32 {
        self.lineup.len() as u32
    }

    pub(super) fn slot(&self, machine: u32) -> Option<u32> {
        *self.slots.get(machine as usize)?
    }

    pub(super) fn count(&self, mark: Mark) -> u32 {
        self.totals.get(mark as usize).copied().unwrap_or(0)
    }

    pub(super) fn group(&self, group: Group) -> &BTreeSet<u32> {
        static NONE: BTreeSet<u32> = BTreeSet::new();
        self.groups.get(group as usize).unwrap_or(&NONE)
    }

    pub(super) fn number_in(&self, group: Group) -> u32 {
        self.group(group).len() as u32
    }

    pub(super) fn first(&self, group: Group) -> Option<u32> {
        self.group(group).first().copied()
    }

    /// The members that are not ready. Where those are all unfit, it is any other machine that the job waits for.
    pub(super) fn wanted(&self) -> &BTreeSet<u32> {
        let (unready, unconnected) = (self.group(Group::Unready), self.group(Group::Unconnected));
        let are_unfit = !unready.is_empty() && unready.is_subset(self.group(Group::Unfit));
        if are_unfit && !unconnected.is_empty() { unconnected } else { unready }
    }

    pub(super) fn waiting(&self) -> Waiting {
        let wanted = self.wanted();
        Waiting {
            first: wanted.iter().copied().take(limits::WAITING_LISTED).collect(),
            count: wanted.len() as u32,
        }
    }

    pub(super) fn is_impatient(&self) -> bool {
        self.is_impatient
    }

    pub(super) fn set_impatient(&mut self, is_impatient: bool) {
        if std::mem::replace(&mut self.is_impatient, is_impatient) != is_impatient {
            self.recount();
        }
    }

    pub(super) fn update(&mut self, machine: u32, change: impl FnOnce(&mut Holder)) {
        self.change(machine, |seats| seats.holders.get_mut(machine as usize)?.as_deref_mut().map(change));
    }

    pub(super) fn replace(&mut self, machine: u32, holder: Option<Holder>) -> Option<Box<Holder>> {
        self.change(machine, |seats| {
            std::mem::replace(seats.holders.get_mut(machine as usize)?, holder.map(Box::new))
        })
    }

    /// Changes every holder for a new ledger.
    pub(super) fn update_all(&mut self, ledger: &Ledger, mut change: impl FnMut(u32, &mut Holder)) {
        for (machine, holder) in (0..).zip(&mut self.holders) {
            holder.iter_mut().for_each(|holder| change(machine, holder));
        }
        self.attempts = ledger.attempts;
        self.recount();
    }

    /// Ids that the job does not have, or that come twice, are passed over.
    pub(super) fn line_up(&mut self, machines: impl IntoIterator<Item = u32>) {
        (self.lineup, self.slots) = (Vec::new(), vec![None; self.holders.len()]);
        for machine in machines {
            if let Some(slot @ None) = self.slots.get_mut(machine as usize) {
                *slot = Some(self.lineup.len() as u32);
                self.lineup.push(machine);
            }
        }
        self.recount();
    }

    /// Gives a machine that stands by the slot of `member`, or else a new one.
    pub(super) fn call_up(&mut self, machine: u32, member: Option<u32>) {
        let slot = member
            .and_then(|member| self.change(member, |seats| seats.slots.get_mut(member as usize)?.take()));
        let slot = slot.unwrap_or(self.members());
        match self.lineup.get_mut(slot as usize) {
            Some(place) => *place = machine,
            None => self.lineup.push(machine),
        }
        self.change(machine, |seats| seats.slots.get_mut(machine as usize)?.replace(slot));
        self.update(machine, |holder| holder.is_called_up = true);
    }

    fn recount(&mut self) {
        self.totals = [0; MARKS];
        (0..self.len()).for_each(|machine| self.add(machine));
    }

    fn change<T>(&mut self, machine: u32, change: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        if machine >= self.len() {
            return None;
        }
        let (before, _) = self.properties(machine);
        self.totals.iter_mut().zip(before).for_each(|(total, mark)| *total -= u32::from(mark));
        let result = change(self);
        self.add(machine);
        result
    }

    fn add(&mut self, machine: u32) {
        let (marks, groups) = self.properties(machine);
        self.totals.iter_mut().zip(marks).for_each(|(total, mark)| *total += u32::from(mark));
        for (group, belongs) in self.groups.iter_mut().zip(groups) {
            if belongs {
                group.insert(machine)
            } else {
                group.remove(&machine)
            };
        }
    }

    /// In the order of [`Mark`] and of [`Group`].
    fn properties(&self, machine: u32) -> ([bool; MARKS], [bool; GROUPS]) {
        let (slot, attempt) = (self.slot(machine), self.attempts.checked_sub(1));
        let member = slot.is_some();
        let Some(holder) = self.get(machine) else {
            let (awaited, pending) = (Mark::Awaited as usize, Mark::Pending as usize);
            let marks = std::array::from_fn(|mark| {
                member && (mark == awaited || (mark == pending && !self.is_impatient))
            });
            return (marks, [member, member && self.is_impatient, false, false, false, true]);
        };
        let (state, present, connected) = (&holder.state, !holder.lost, holder.stream.is_some());
        let staying = present && !holder.is_leaving();
        let usable = connected && staying && state.stage == Stage::Ready && state.unfit.is_none();
        let prepared = state.ready_for.is_none_or(|attempt| attempt == self.attempts)
            && (!state.needs_slot || state.slot == slot);
        let ready = usable && prepared;
        // A pod that is new to the job has yet to do what one that stands by has done.
        let is_new = holder.fresh && !holder.is_called_up && state.slot.is_none();
        let is_late = self.is_impatient && self.size.is_elastic() && !ready;
        let dispensable = !staying || state.unfit.is_some() || (is_new && (self.attempts > 0 || is_late));
        let finished = state.stage == Stage::Finished;
        let marks = [
            false,
            true,
            present,
            connected && !holder.is_leaving(),
            present && (!state.stage.is_idle() || holder.told_to_start > state.attempt),
            member && present && (state.attempt != attempt || state.stage == Stage::Training),
            member && present && !holder.has_reaped(attempt),
            member && holder.has_succeeded(attempt),
            member && !ready && !dispensable,
            holder.probe.is_some() && holder.probed() != Some(None),
            staying && state.unfit.is_none() && (member || !holder.is_suspect),
            !member && staying && holder.is_suspect && state.unfit.is_none(),
            finished,
            member && finished,
            present && !finished,
        ];
        let groups = [
            member && !ready,
            member && (dispensable || holder.is_suspect),
            !member && usable && !holder.is_suspect,
            staying && state.unfit.is_some(),
            connected,
            !connected,
        ];
        (marks, groups)
    }
}

//! Who holds each machine's place, with running totals so that a report costs O(1).

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use paceline_proto::{Ledger, RunId, Stage, State, Vitals, Waiting, limits};

use super::StreamId;

pub(super) struct Holder {
    pub incarnation: u64,
    pub admission: u64,
    /// The run that it carried when it came.
    pub run: Option<RunId>,
    pub trainers: u32,
    pub lost_after: Duration,
    pub stream: Option<StreamId>,
    pub heard: Instant,
    pub state: State,
    pub vitals: Vitals,
    /// First admitted here, and in no attempt yet: newer than any agent that carries a number.
    pub fresh: bool,
    /// This coordinator sent it the start of the open attempt.
    pub launched: bool,
    /// Its predecessor had finished its part of the open attempt.
    pub inherited_success: bool,
    /// Told that a newer agent has come for its place.
    pub giving_way: bool,
    /// Silent for too long, or gone for good.
    pub lost: bool,
    /// The last few incarnations that lost this place, which never win it back.
    pub predecessors: Vec<u64>,
}

impl Holder {
    pub(super) fn is_leaving(&self) -> bool {
        self.state.leaving || self.giving_way
    }

    pub(super) fn has_succeeded(&self, attempt: Option<u32>) -> bool {
        self.inherited_success || (self.state.succeeded && self.state.attempt == attempt)
    }

    pub(super) fn has_reaped(&self, attempt: Option<u32>) -> bool {
        self.state.attempt == attempt && self.state.stage.is_idle()
    }

    /// Whether the attempt can succeed without this machine from here on.
    pub(super) fn is_dispensable(&self, attempt: Option<u32>) -> bool {
        self.has_succeeded(attempt) && self.state.stage != Stage::Serving
    }
}

/// A property of a seat that some decision counts.
#[derive(Clone, Copy)]
pub(super) enum Mark {
    /// Never heard from by this coordinator.
    Awaited,
    /// Heard from, and not lost.
    Present,
    Connected,
    /// Connected and staying, so that it keeps the run alive.
    Carrier,
    Training,
    /// May still have processes of the latest attempt.
    Unreaped,
    Succeeded,
    /// Has the verdict.
    Informed,
    /// Present, and has yet to confirm the verdict.
    Uninformed,
}

const MARKS: usize = Mark::Uninformed as usize + 1;

pub(super) struct Seats {
    holders: Vec<Option<Box<Holder>>>,
    /// The ledger's count of attempts, against which the marks were taken.
    attempts: u32,
    totals: [u32; MARKS],
    unready: BTreeSet<u32>,
    connected: BTreeSet<u32>,
    unconnected: BTreeSet<u32>,
}

impl Seats {
    pub(super) fn new(machines: u32) -> Self {
        let mut seats = Self {
            holders: (0..machines).map(|_| None).collect(),
            attempts: 0,
            totals: [0; MARKS],
            unready: BTreeSet::new(),
            connected: BTreeSet::new(),
            unconnected: BTreeSet::new(),
        };
        seats.recount(&Ledger::default());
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

    pub(super) fn count(&self, mark: Mark) -> u32 {
        self.totals.get(mark as usize).copied().unwrap_or(0)
    }

    /// The machines that could not start an attempt now.
    pub(super) fn unready(&self) -> &BTreeSet<u32> {
        &self.unready
    }

    pub(super) fn waiting(&self) -> Waiting {
        let first = self.unready.iter().copied().take(limits::WAITING_LISTED).collect();
        Waiting { first, count: self.unready.len() as u32 }
    }

    /// The machines with no open stream.
    pub(super) fn unconnected(&self) -> &BTreeSet<u32> {
        &self.unconnected
    }

    pub(super) fn first_connected(&self) -> Option<u32> {
        self.connected.first().copied()
    }

    pub(super) fn update(&mut self, machine: u32, change: impl FnOnce(&mut Holder)) {
        self.change_seat(machine, |seat| seat.as_deref_mut().map(change));
    }

    pub(super) fn replace(&mut self, machine: u32, holder: Option<Holder>) -> Option<Box<Holder>> {
        self.change_seat(machine, |seat| std::mem::replace(seat, holder.map(Box::new)))
    }

    /// Changes every holder for a new ledger.
    pub(super) fn update_all(&mut self, ledger: &Ledger, mut change: impl FnMut(&mut Holder)) {
        self.holders.iter_mut().flatten().for_each(|holder| change(holder));
        self.recount(ledger);
    }

    fn recount(&mut self, ledger: &Ledger) {
        self.attempts = ledger.attempts;
        self.totals = [0; MARKS];
        (0..self.len()).for_each(|machine| self.add(machine));
    }

    fn change_seat<T>(
        &mut self,
        machine: u32,
        change: impl FnOnce(&mut Option<Box<Holder>>) -> Option<T>,
    ) -> Option<T> {
        let before = self.marks(machine);
        let result = change(self.holders.get_mut(machine as usize)?);
        self.totals.iter_mut().zip(before).for_each(|(total, mark)| *total -= u32::from(mark));
        self.add(machine);
        result
    }

    fn add(&mut self, machine: u32) {
        let marks = self.marks(machine);
        self.totals.iter_mut().zip(marks).for_each(|(total, mark)| *total += u32::from(mark));

        let connected = self.get(machine).filter(|holder| holder.stream.is_some());
        let ready = connected.is_some_and(|holder| {
            let prepared = holder.state.ready_for.is_none_or(|attempt| attempt == self.attempts);
            holder.state.stage == Stage::Ready && prepared && !holder.is_leaving()
        });
        let connected = connected.is_some();
        for (set, member) in [
            (&mut self.unready, !ready),
            (&mut self.connected, connected),
            (&mut self.unconnected, !connected),
        ] {
            if member {
                set.insert(machine)
            } else {
                set.remove(&machine)
            };
        }
    }

    /// In the order of [`Mark`].
    fn marks(&self, machine: u32) -> [bool; MARKS] {
        let Some(holder) = self.get(machine) else {
            return std::array::from_fn(|mark| mark == Mark::Awaited as usize);
        };
        let (attempt, state, present) = (self.attempts.checked_sub(1), &holder.state, !holder.lost);
        [
            false,
            present,
            holder.stream.is_some(),
            holder.stream.is_some() && !holder.is_leaving(),
            present && (state.attempt != attempt || state.stage == Stage::Training),
            present && !holder.has_reaped(attempt),
            holder.has_succeeded(attempt),
            state.stage == Stage::Finished,
            present && state.stage != Stage::Finished,
        ]
    }
}

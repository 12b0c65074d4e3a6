//! Each machine's agent and slot, with running totals so that a report costs O(1).

use std::collections::BTreeSet;
use std::time::Instant;

use enum_map::{Enum, EnumMap, enum_map};
use paceline_model::{Failure, Ledger, Size, Stage, Waiting, limits};

use super::agent::Agent;
use super::context::StreamId;

/// A sweep visits every machine, so there are at most this many in one `lost_after`.
const SWEEPS: u32 = 50;

/// A property of a machine that some decision counts. A member is a machine that has a slot.
#[derive(Clone, Copy, Enum)]
pub(super) enum Mark {
    /// A member that this coordinator has never heard from.
    Awaited,
    Heard,
    /// Heard from, and not lost.
    Present,
    /// Present, and not known to have died.
    Calling,
    /// Connected and staying, so that it keeps the run alive.
    Active,
    /// Has processes, of whichever attempt.
    Busy,
    Training,
    /// A member whose ranks would save on a call.
    Listening,
    /// A member that may still have processes of the latest attempt.
    Unreaped,
    Succeeded,
    /// A member that is not ready and is worth waiting for, or one that was and has yet to say what it saved.
    Pending,
    /// Has yet to say whether it reached the peer that it was told to dial.
    Probing,
    HasInventory,
    /// Connected, and has yet to say what the latest attempt left of its checkpoints.
    TakingInventory,
    Restoring,
    /// Its restore found no sound copy of some part.
    FoundDamage,
    /// Staying, and neither unfit nor excluded.
    Usable,
    /// Would stand by, but for its failures, its slowness or its GPUs.
    Excluded,
    /// Has the verdict.
    Informed,
    InformedMember,
    /// Present, and has yet to confirm the verdict.
    Uninformed,
    /// Has gone to exit with the verdict.
    Gone,
}

/// A property of a machine by which some decision picks machines.
#[derive(Clone, Copy, Enum)]
pub(super) enum Group {
    /// Members that could not start an attempt now.
    Unready,
    /// Members whose slot is better given to a machine that stands by.
    Vacant,
    /// Without a slot, and fit to take one.
    Standby,
    /// Failed a check, and staying.
    Unfit,
    /// Members with a faulty GPU.
    Faulty,
    Connected,
    Unconnected,
}

pub(super) struct Machines {
    size: Size,
    agents: Vec<Option<Box<Agent>>>,
    /// The members by slot: those of the open attempt, or between attempts those of the next.
    members: Vec<u32>,
    slots: Vec<Option<u32>>,
    /// The ledger's count of attempts, against which the marks were taken.
    attempts: u32,
    /// Members that have yet to come are no longer waited for.
    skips_absent: bool,
    totals: EnumMap<Mark, u32>,
    groups: EnumMap<Group, BTreeSet<u32>>,
    /// When to look for silent machines.
    sweep_at: Option<Instant>,
}

impl Machines {
    pub(super) fn new(size: Size) -> Self {
        let mut machines = Self {
            size,
            agents: (0..size.pods()).map(|_| None).collect(),
            members: Vec::new(),
            slots: Vec::new(),
            attempts: 0,
            skips_absent: false,
            totals: EnumMap::default(),
            groups: EnumMap::default(),
            sweep_at: None,
        };
        machines.set_members(0..size.most);
        machines
    }

    pub(super) fn len(&self) -> u32 {
        self.agents.len() as u32
    }

    pub(super) fn get(&self, machine: u32) -> Option<&Agent> {
        self.agents.get(machine as usize)?.as_deref()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Agent)> {
        (0..).zip(&self.agents).filter_map(|(machine, agent)| Some((machine, agent.as_deref()?)))
    }

    pub(super) fn members(&self) -> &[u32] {
        &self.members
    }

    pub(super) fn member_count(&self) -> u32 {
        self.members.len() as u32
    }

    pub(super) fn stream_of(&self, machine: u32) -> Option<StreamId> {
        self.get(machine)?.stream
    }

    pub(super) fn node_of(&self, machine: u32) -> Option<&str> {
        self.get(machine)?.node.as_deref()
    }

    /// With its machine's node. A pod that has come since the attempt began is not on the node that failed.
    pub(super) fn locate(&self, cause: Failure) -> Failure {
        let agent = cause.machine.and_then(|machine| self.get(machine));
        let agent =
            agent.filter(|agent| cause.attempt.is_none() || agent.launched || agent.started == cause.attempt);
        cause.on_node(agent.and_then(|agent| agent.node.as_deref()))
    }

    /// The members that this coordinator has never heard from.
    pub(super) fn awaited_members(&self) -> Vec<u32> {
        let unconnected = self.group(Group::Unconnected).iter().copied();
        unconnected.filter(|&id| self.get(id).is_none() && self.slot(id).is_some()).collect()
    }

    pub(super) fn slot(&self, machine: u32) -> Option<u32> {
        *self.slots.get(machine as usize)?
    }

    pub(super) fn count(&self, mark: Mark) -> u32 {
        self.totals[mark]
    }

    pub(super) fn has_inventories(&self) -> bool {
        self.count(Mark::HasInventory) > 0
    }

    pub(super) fn group(&self, group: Group) -> &BTreeSet<u32> {
        &self.groups[group]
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

    pub(super) fn skips_absent(&self) -> bool {
        self.skips_absent
    }

    pub(super) fn set_skips_absent(&mut self, skips_absent: bool) {
        if std::mem::replace(&mut self.skips_absent, skips_absent) != skips_absent {
            self.recount();
        }
    }

    pub(super) fn update(&mut self, machine: u32, change: impl FnOnce(&mut Agent)) {
        self.change(machine, |machines| {
            machines.agents.get_mut(machine as usize)?.as_deref_mut().map(change)
        });
    }

    pub(super) fn replace(&mut self, machine: u32, agent: Option<Agent>) -> Option<Box<Agent>> {
        self.change(machine, |machines| {
            std::mem::replace(machines.agents.get_mut(machine as usize)?, agent.map(Box::new))
        })
    }

    /// Changes every agent for a new ledger.
    pub(super) fn update_all(&mut self, ledger: &Ledger, mut change: impl FnMut(u32, &mut Agent)) {
        for (machine, agent) in (0..).zip(&mut self.agents) {
            agent.iter_mut().for_each(|agent| change(machine, agent));
        }
        self.attempts = ledger.attempts;
        self.recount();
    }

    /// Ids that the job does not have, or that come twice, are passed over.
    pub(super) fn set_members(&mut self, machines: impl IntoIterator<Item = u32>) {
        (self.members, self.slots) = (Vec::new(), vec![None; self.agents.len()]);
        for machine in machines {
            if let Some(slot @ None) = self.slots.get_mut(machine as usize) {
                *slot = Some(self.members.len() as u32);
                self.members.push(machine);
            }
        }
        self.recount();
    }

    /// Gives a machine that stands by the slot of `member`, or else a new one.
    pub(super) fn promote(&mut self, machine: u32, member: Option<u32>) {
        let slot = member.and_then(|member| {
            self.change(member, |machines| machines.slots.get_mut(member as usize)?.take())
        });
        let slot = slot.unwrap_or(self.member_count());
        match self.members.get_mut(slot as usize) {
            Some(member) => *member = machine,
            None => self.members.push(machine),
        }
        self.change(machine, |machines| machines.slots.get_mut(machine as usize)?.replace(slot));
        self.update(machine, |agent| agent.is_promoted = true);
    }

    /// Has the next sweep come no later than `by`.
    pub(super) fn expect_heartbeat(&mut self, by: Instant) {
        self.sweep_at = Some(self.sweep_at.map_or(by, |sweep_at| sweep_at.min(by)));
    }

    pub(super) fn sweep_at(&self) -> Option<Instant> {
        self.sweep_at
    }

    /// If a sweep is due: the machines that have been silent for too long, and whether any was heard lately.
    pub(super) fn sweep(&mut self, now: Instant) -> Option<(Vec<u32>, bool)> {
        self.sweep_at.take_if(|sweep_at| *sweep_at <= now)?;
        let present = || self.iter().filter(|(_, agent)| !agent.lost);
        let (silent, others): (Vec<_>, Vec<_>) =
            present().partition(|(_, agent)| now >= agent.heard + agent.lost_after);
        let is_any_heard = present().any(|(_, agent)| now < agent.heard + agent.lost_after / 2);
        let due = |agent: &Agent| (agent.heard + agent.lost_after).max(now + agent.lost_after / SWEEPS);
        let silent = silent.iter().map(|(id, _)| *id).collect();
        self.sweep_at = others.iter().map(|(_, agent)| due(agent)).min();
        Some((silent, is_any_heard))
    }

    fn recount(&mut self) {
        self.totals = EnumMap::default();
        (0..self.len()).for_each(|machine| self.add(machine));
    }

    fn change<T>(&mut self, machine: u32, change: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        if machine >= self.len() {
            return None;
        }
        let (before, _) = self.properties(machine);
        before.into_iter().for_each(|(mark, has)| self.totals[mark] -= u32::from(has));
        let result = change(self);
        self.add(machine);
        result
    }

    fn add(&mut self, machine: u32) {
        let (marks, groups) = self.properties(machine);
        marks.into_iter().for_each(|(mark, has)| self.totals[mark] += u32::from(has));
        for (group, belongs) in groups {
            let group = &mut self.groups[group];
            _ = if belongs { group.insert(machine) } else { group.remove(&machine) };
        }
    }

    fn properties(&self, machine: u32) -> (EnumMap<Mark, bool>, EnumMap<Group, bool>) {
        let (slot, attempt) = (self.slot(machine), self.attempts.checked_sub(1));
        let member = slot.is_some();
        let Some(agent) = self.get(machine) else {
            let marks = enum_map! { Mark::Awaited => member, Mark::Pending => member && !self.skips_absent, _ => false };
            let groups = enum_map! {
                Group::Unready => member,
                Group::Vacant => member && self.skips_absent,
                Group::Unconnected => true,
                _ => false,
            };
            return (marks, groups);
        };
        let (state, present, connected) = (&agent.state, !agent.lost, agent.stream.is_some());
        let (staying, is_fit) = (present && !agent.is_leaving(), state.unfit.is_none());
        let usable = connected && staying && state.stage == Stage::Ready && is_fit;
        let has_inventory = state.inventory.as_ref().is_none_or(|its| its.for_attempt == Some(self.attempts));
        let prepared = state.ready_for.is_none_or(|attempt| attempt == self.attempts)
            && has_inventory
            && (!state.needs_slot || state.slot == slot);
        let ready = usable && prepared;
        // A pod that is new to the job has yet to do what one that stands by has done.
        let is_new = agent.fresh && !agent.is_promoted && state.slot.is_none();
        let is_late = self.skips_absent && self.size.is_elastic() && !ready;
        let dispensable = !staying || !is_fit || (is_new && (self.attempts > 0 || is_late));
        let may_have_the_newest =
            connected && !has_inventory && state.attempt == attempt && attempt.is_some() && !agent.is_stuck();
        let finished = state.stage == Stage::Finished;
        let marks = enum_map! {
            Mark::Awaited => false,
            Mark::Heard => true,
            Mark::Present => present,
            Mark::Calling => present && agent.may_be_calling(),
            Mark::Active => connected && !agent.is_leaving(),
            Mark::Busy => present && !agent.is_stuck() && (!state.stage.is_idle() || agent.told_to_start > state.attempt),
            Mark::Training => member && present && (state.attempt != attempt || state.stage == Stage::Training),
            Mark::Listening => member && connected && state.attempt == attempt && state.listens,
            Mark::Unreaped => member && present && !agent.has_reaped(attempt),
            Mark::Succeeded => member && agent.has_succeeded(attempt),
            Mark::Pending => (member && !ready && !dispensable) || may_have_the_newest,
            Mark::Probing => agent.is_probing(),
            Mark::HasInventory => state.inventory.is_some(),
            Mark::TakingInventory => connected && !has_inventory,
            Mark::Restoring => agent.is_restoring(),
            Mark::FoundDamage => agent.restored().is_some_and(|restored| restored.is_damaged),
            Mark::Usable => staying && is_fit && (member || !agent.is_doubted()),
            Mark::Excluded => !member && staying && is_fit && agent.is_doubted(),
            Mark::Informed => finished,
            Mark::InformedMember => member && finished,
            Mark::Uninformed => present && !finished,
            Mark::Gone => agent.has_had_verdict(),
        };
        let groups = enum_map! {
            Group::Unready => member && !ready,
            Group::Vacant => member && (dispensable || agent.is_doubted()),
            Group::Standby => !member && usable && !agent.is_doubted(),
            Group::Unfit => staying && !is_fit && !agent.is_stuck(),
            Group::Faulty => member && agent.readings.health.gpu_fault.is_some(),
            Group::Connected => connected,
            Group::Unconnected => !connected,
        };
        (marks, groups)
    }
}

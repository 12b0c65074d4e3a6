//! All that the machines in contact know of the job's checkpoints, put together.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use paceline_model::checkpoint::{Folder, Holding, Inventory, Numbers, Save, SaveId, Source};
use paceline_model::limits;

use crate::coordinator::agent::Agent;
use crate::coordinator::machines::Machines;
use crate::coordinator::state::{JobState, Phase};

/// For each part, so that one damaged copy is no loss.
const PEERS_OFFERED: usize = 3;

/// A `--checkpoint-dir`, which one machine or several have.
pub(super) struct Disk {
    /// The one that acts for all.
    pub manager: u32,
    pub machines: Vec<u32>,
    /// Absent without a token.
    pub address: Option<SocketAddr>,
    pub has_member: bool,
    pub is_staying: bool,
}

#[derive(Default)]
pub(super) struct Entry {
    pub step: u64,
    pub saved_at: Option<Instant>,
    series: u64,
    unfinished: Numbers,
    returned: Numbers,
    ranks: u32,
    is_proven: bool,
    is_spread: bool,
    is_alone: bool,
    /// The machines that have its records.
    pub witnesses: Vec<u32>,
    pub is_complete: bool,
    pub total: u32,
    pub is_sharded: bool,
    /// By part, the disks that can give it.
    pub holders: BTreeMap<u32, BTreeSet<usize>>,
    /// The parts that were made for this very checkpoint, wherever they are.
    snapshotted: BTreeSet<u32>,
    pub uploaded: BTreeSet<u32>,
}

pub(super) struct Catalog {
    pub entries: BTreeMap<SaveId, Entry>,
    /// The members' by slot, and then the others. Empty without `--checkpoint-dir`.
    pub disks: Vec<Disk>,
    /// Its settings are the same on every machine.
    pub folder: Option<Folder>,
}

pub(super) fn inventories(machines: &Machines) -> impl Iterator<Item = (u32, &Agent, &Inventory)> {
    let others = (0..machines.len()).filter(|&machine| machines.slot(machine).is_none());
    machines.members().iter().copied().chain(others).filter_map(|machine| {
        let agent = machines.get(machine).filter(|agent| agent.stream.is_some())?;
        Some((machine, agent, &**agent.state.inventory.as_ref()?))
    })
}

impl Catalog {
    pub(super) fn new(job: &JobState, machines: &Machines) -> Self {
        let mut catalog = Self { entries: BTreeMap::new(), disks: Vec::new(), folder: None };
        // What the user has removed from one machine must not come back from another.
        let is_reset = job.ledger.attempts == 0 && inventories(machines).any(|(.., its)| its.is_reset);
        let (mut places, mut unchanged) = (BTreeMap::new(), Vec::new());
        for (machine, agent, inventory) in inventories(machines) {
            // A spare that came late may have another run's, with ids that this run's do not outrank.
            let is_ours = |id: SaveId| Some(id.run) == job.ledger.run.map(|run| run.0 as u32);
            let lineage = job.ledger.checkpoints;
            let is_void = |id: SaveId| match is_ours(id) {
                true => Some(id.attempt) == lineage.failed_trial,
                // What another run has saved meanwhile must not pass for this one's result.
                false => job.phase == Phase::Delivering && id.generation >= lineage.generation,
            };
            let counts = |id| !is_reset && !is_void(id) && (inventory.for_attempt.is_some() || is_ours(id));
            for save in inventory.saves.iter().filter(|it| counts(it.id)) {
                catalog.entries.entry(save.id).or_default().witness(machine, agent, save);
            }
            let Some(folder) = inventory.folder else { continue };
            catalog.folder.get_or_insert(folder);
            let place = *places.entry(folder.disk).or_insert(catalog.disks.len());
            if let Some(disk) = catalog.disks.get_mut(place) {
                disk.machines.push(machine);
            } else {
                catalog.disks.push(Disk {
                    manager: machine,
                    machines: vec![machine],
                    address: (folder.port != 0)
                        .then(|| (agent.address(job.host_address()), folder.port).into()),
                    has_member: machines.slot(machine).is_some(),
                    is_staying: !agent.is_leaving(),
                });
                for holding in inventory.held.iter().filter(|it| counts(it.id)) {
                    catalog.snapshotted(holding).hold(&holding.parts, place);
                }
                unchanged.extend(inventory.unchanged.as_ref().map(|holding| (place, holding)));
            }
            for holding in inventory.uploaded.iter().flatten().filter(|it| !is_void(it.id)) {
                catalog.snapshotted(holding).uploaded.extend(holding.parts.runs().flatten());
            }
        }
        for (place, holding) in unchanged {
            let later = catalog.entries.range_mut(holding.id..);
            for (_, entry) in later.filter(|(id, _)| id.is_of_the_attempt_of(holding.id)) {
                entry.total = holding.total;
                entry.hold(&holding.parts, place);
            }
        }
        catalog.judge();
        catalog
    }

    fn snapshotted(&mut self, holding: &Holding) -> &mut Entry {
        let entry = self.entries.entry(holding.id).or_default();
        (entry.step, entry.total) = (entry.step.max(holding.step), holding.total);
        entry.is_sharded |= holding.is_sharded;
        // Only a complete checkpoint is copied.
        entry.is_proven |= holding.parts.size() > 1;
        entry.snapshotted.extend(holding.parts.runs().flatten());
        entry
    }

    /// Decides which are complete.
    fn judge(&mut self) {
        // A plain script does not say which ranks save. Those that did last time are expected again.
        let mut usual = BTreeMap::<(SaveId, u64), Numbers>::new();
        for (id, entry) in &mut self.entries {
            let series = (SaveId { count: 0, ..*id }, entry.series);
            let have_all_come = entry.returned.size() >= entry.ranks
                && usual.get(&series).is_none_or(|ranks| entry.returned.includes(ranks));
            // A disk's part is made only when its own ranks have returned.
            let has_all_parts = entry.total > 1 && entry.snapshotted.len() >= entry.total as usize;
            let is_cut_off = !entry.returned.includes(&entry.unfinished);
            entry.is_complete = entry.is_proven || (!is_cut_off && (have_all_come || has_all_parts));
            if !entry.witnesses.is_empty() {
                usual.insert(series, Numbers::of_runs(entry.returned.runs().chain(entry.unfinished.runs())));
            }
        }
    }

    /// The newest first.
    pub(super) fn complete(&self) -> impl Iterator<Item = (SaveId, &Entry)> {
        self.entries.iter().rev().filter(|(_, entry)| entry.is_complete).map(|(id, entry)| (*id, entry))
    }

    /// The complete ones, and those that a lost disk's ranks may have completed, as the others went on to save again.
    pub(super) fn worth_missing(&self) -> impl Iterator<Item = (SaveId, &Entry)> {
        let is_followed = |id: SaveId| {
            self.entries.range(id..).nth(1).is_some_and(|(next, _)| next.is_of_the_attempt_of(id))
        };
        let counts = move |(id, entry): &(SaveId, &Entry)| {
            entry.is_complete
                || (entry.total > 1 && entry.returned.includes(&entry.unfinished) && is_followed(*id))
        };
        self.entries.iter().rev().map(|(id, entry)| (*id, entry)).filter(counts)
    }

    /// A disk comes once for each part that it holds.
    pub(super) fn disks_with(&self, entry: &Entry) -> impl Iterator<Item = &Disk> {
        entry.holders.values().flatten().filter_map(|place| self.disks.get(*place))
    }

    pub(super) fn member_disks(&self) -> u32 {
        self.disks.iter().filter(|disk| disk.has_member).count() as u32
    }

    /// Whether its files can be left where the script put them.
    pub(super) fn is_in_place(&self, entry: &Entry) -> bool {
        let (Some(folder), Some(first)) = (self.folder, self.disks.first()) else { return true };
        let is_only_guarded = folder.port == 0 && !folder.has_bucket;
        let is_on_the_only_disk = self.member_disks() == 1
            && entry.total <= 1
            && !entry.is_spread
            && entry.witnesses.iter().any(|witness| first.machines.contains(witness));
        is_only_guarded || is_on_the_only_disk
    }

    /// Where the disk at `place` can get a part. The order of the peers spreads the load.
    pub(super) fn source(&self, entry: &Entry, part: u32, place: usize) -> Source {
        let holders = entry.holders.get(&part).into_iter();
        let in_turn = holders.flat_map(|disks| disks.range(place + 1..).chain(disks.range(..place)));
        let peers = in_turn.filter_map(|&disk| self.disks.get(disk)?.address).take(PEERS_OFFERED).collect();
        Source { part, peers, is_in_bucket: entry.uploaded.contains(&part), stand_in: None }
    }

    /// The same for a restore, in which a survivor's save does without the parts of lost disks.
    pub(super) fn source_or_stand_in(&self, id: SaveId, part: u32, place: usize) -> Option<Source> {
        let entry = self.entries.get(&id)?;
        if self.can_give(entry, part) {
            return Some(self.source(entry, part, place));
        }
        let has_it =
            |(its, it): &(SaveId, &Entry)| *its < id && it.total == entry.total && self.can_give(it, part);
        self.has_survivors_part(entry).then(|| match self.complete().find(has_it) {
            Some((earlier, entry)) => Source { stand_in: Some(earlier), ..self.source(entry, part, place) },
            None => Source { part, stand_in: Some(SaveId::default()), ..Source::default() },
        })
    }

    /// Whether a survivor wrote it, on a disk that can give it.
    pub(super) fn has_survivors_part(&self, entry: &Entry) -> bool {
        let has_saved = |place: &usize| {
            self.disks
                .get(*place)
                .is_some_and(|it| it.machines.iter().any(|own| entry.witnesses.contains(own)))
        };
        let is_its = |part: &u32| entry.holders.get(part).is_some_and(|disks| disks.iter().any(has_saved));
        entry.is_alone && entry.snapshotted.iter().any(|part| is_its(part) && self.can_give(entry, *part))
    }

    /// Whether every member can have this part.
    pub(super) fn can_give(&self, entry: &Entry, part: u32) -> bool {
        let serves = |&place: &usize| self.disks.get(place).is_some_and(|disk| disk.address.is_some());
        let suffice = |disks: &BTreeSet<usize>| {
            disks.iter().any(serves) || (0..self.member_disks() as usize).all(|place| disks.contains(&place))
        };
        entry.uploaded.contains(&part) || entry.holders.get(&part).is_some_and(suffice)
    }

    pub(super) fn is_whole(&self, entry: &Entry) -> bool {
        entry.total > 0 && (0..entry.total).all(|part| self.can_give(entry, part))
    }
}

impl Entry {
    fn witness(&mut self, machine: u32, agent: &Agent, save: &Save) {
        let offset = Duration::from_millis(save.at.unsigned_abs()).min(limits::DURATION);
        let at = if save.at < 0 { agent.born.checked_sub(offset) } else { Some(agent.born + offset) };
        if self.witnesses.is_empty() {
            self.series = save.series;
        }
        self.witnesses.push(machine);
        (self.step, self.saved_at) = (self.step.max(save.step), self.saved_at.max(at));
        self.unfinished = Numbers::of_runs(self.unfinished.runs().chain(save.unfinished.runs()));
        self.returned = Numbers::of_runs(self.returned.runs().chain(save.returned.runs()));
        self.ranks = self.ranks.max(save.ranks);
        self.is_proven |= save.is_proven;
        self.is_spread |= save.is_spread;
        self.is_alone |= save.is_alone;
    }

    fn hold(&mut self, parts: &Numbers, place: usize) {
        parts.runs().flatten().for_each(|part| _ = self.holders.entry(part).or_default().insert(place));
    }

    pub(super) fn is_held_by(&self, part: u32, place: usize) -> bool {
        self.holders.get(&part).is_some_and(|disks| disks.contains(&place))
    }

    /// On how many disks its rarest part is, of those that `count`.
    pub(super) fn fewest_holders(&self, counts: impl Fn(usize) -> bool) -> usize {
        let holders =
            |part| self.holders.get(&part).into_iter().flatten().filter(|disk| counts(**disk)).count();
        (0..self.total).map(holders).min().unwrap_or(0)
    }

    pub(super) fn is_in_bucket(&self) -> bool {
        self.total > 0 && self.uploaded.len() >= self.total as usize
    }

    /// No disk is still to make its part.
    pub(super) fn is_ready_to_copy(&self) -> bool {
        !self.snapshotted.is_empty() && self.fewest_holders(|_| true) > 0
    }
}

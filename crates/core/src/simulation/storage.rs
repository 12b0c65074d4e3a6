//! A model of a script that saves a shard on each machine, and of the disks and the bucket that hold them.
//!
//! The real planner decides about those disks. The oracle looks only at their files.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::checkpoint::{
    DiskTask, Folder, Holding, Inventory, Restore, Restored, Retention, SaveId, Source,
};
use paceline_model::{Assignment, limits};

use super::network::address_of;
use super::{Happening, World, seconds};
use crate::checkpoint::tests::Memory;
use crate::checkpoint::{Declared, Disk as _, Entry, Journal, Occasion, Write};
use crate::lifecycle::Event;

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub is_shared: bool,
    pub copies: u32,
    pub has_bucket: bool,
    pub has_token: bool,
    /// What the script says of its saves. The model needs every part all the same.
    pub is_sharded: bool,
    pub save_every: Duration,
    /// The longest that these take.
    pub save_time: Duration,
    pub copy_time: Duration,
}

#[derive(Debug)]
pub(super) enum Chore {
    /// With its count.
    BeginSave(u64),
    EndSave(u64),
    /// The step after it.
    Pass(u64),
    TakeInventory(u32),
    OfferDisk,
    Transfer,
    Upload,
}

type Parts = BTreeMap<SaveId, BTreeSet<u32>>;

#[derive(Default)]
pub(super) struct Disk {
    journal: Journal,
    files: Memory,
    pub held: Parts,
    /// The shards that the last restore brought from elsewhere.
    placed: Vec<PathBuf>,
    restore: Restore,
}

/// What is true of a save.
struct Truth {
    began: Instant,
    step: u64,
    slots: u32,
    disks: u32,
    returned: BTreeSet<u32>,
}

#[derive(Default)]
pub(super) struct Storage {
    /// By pod. A shared one is pod 0's.
    pub disks: BTreeMap<usize, Disk>,
    pub bucket: Parts,
    /// While it is set, no upload arrives. With `true`, the agents have given up on the store.
    pub outage: Option<bool>,
    saves: BTreeMap<SaveId, Truth>,
    /// By the attempt's store.
    resumed: BTreeMap<SocketAddr, Option<SaveId>>,
    /// The attempts whose script has come to its end, and begins no further save.
    ended: BTreeSet<SocketAddr>,
}

/// One pod's.
#[derive(Default)]
pub(super) struct CheckpointManager {
    for_attempt: Option<u32>,
    pub took_inventory_at: Option<Instant>,
    disk_task: Option<Arc<DiskTask>>,
    /// The last that it has done.
    restore: Option<Restore>,
    first_id: SaveId,
    /// The latest that it has made its part of.
    snapshotted: SaveId,
    retention: Retention,
    /// The step that each of its attempts resumed from.
    pub resumed: Vec<u64>,
    /// The parts that each of its restores was given.
    pub given: Vec<Vec<u32>>,
    failing_upload: Option<SaveId>,
}

fn folder_of(id: SaveId) -> PathBuf {
    format!("ckpt-{}-{}-{}-{}-{}", id.generation, id.attempt, id.count, id.run, id.branch).into()
}

fn shard_of(id: SaveId, slot: u32) -> PathBuf {
    folder_of(id).join(format!("shard-{slot}"))
}

const WHOLE: &str = "whole";

impl Storage {
    fn is_complete(&self, id: SaveId) -> bool {
        self.saves.get(&id).is_some_and(|truth| truth.returned.len() == truth.slots as usize)
    }

    pub(super) fn latest_step(&self) -> Option<u64> {
        self.saves.values().next_back().map(|truth| truth.step)
    }

    pub(super) fn steps_in(&self, parts: &Parts) -> Vec<u64> {
        parts.keys().map(|id| self.saves[id].step).collect()
    }

    fn holdings(&self, held: &Parts, is_sharded: bool) -> Vec<Holding> {
        let holding = |(id, parts): (&SaveId, &BTreeSet<u32>)| Holding {
            id: *id,
            step: self.saves[id].step,
            parts: parts.iter().copied().collect(),
            total: self.saves[id].disks,
            is_sharded,
        };
        held.iter().rev().take(limits::CHECKPOINTS).map(holding).collect()
    }

    /// The newest complete one, of those begun by then, of which these disks and the bucket have every part.
    pub(super) fn newest_whole(&self, by: Instant, counts: impl Fn(usize) -> bool) -> Option<u64> {
        let disks = self.disks.iter().filter(|(pod, _)| counts(**pod));
        let holders = Vec::from_iter(disks.map(|(_, disk)| &disk.held).chain([&self.bucket]));
        let has = |id, part| holders.iter().any(|held| held.get(id).is_some_and(|its| its.contains(&part)));
        let mut whole = self.saves.iter().filter(|(id, truth)| (0..truth.disks).all(|part| has(*id, part)));
        whole.rfind(|(id, truth)| truth.began <= by && self.is_complete(**id)).map(|(_, truth)| truth.step)
    }
}

impl World {
    fn disk_of(&self, pod: usize) -> usize {
        if self.setup.layout.is_some_and(|layout| layout.is_shared) { 0 } else { pod }
    }

    fn disk(&mut self, pod: usize) -> &mut Disk {
        let disk = self.disk_of(pod);
        self.storage.disks.entry(disk).or_default()
    }

    fn chore_within(&mut self, pod: usize, longest: Duration, chore: Chore) {
        let takes = self.up_to(longest);
        self.schedule(pod, takes, Happening::Chore(chore));
    }

    /// The real checkpoint manager takes its orders in turn, so the last one stands.
    pub(super) fn take_inventory(&mut self, pod: usize, attempt: u32) {
        self.pods[pod].agenda.retain(|(_, it)| !matches!(it, Happening::Chore(Chore::TakeInventory(_))));
        self.chore_within(pod, self.setup.latency, Chore::TakeInventory(attempt));
    }

    pub(super) fn take_up(&mut self, pod: usize, disk_task: Option<Arc<DiskTask>>) {
        let fetch = |disk_task: &Option<Arc<DiskTask>>| match disk_task.as_deref()? {
            DiskTask::Copy(copying) => copying.fetch.as_ref().map(|(id, _)| *id),
            DiskTask::Restore(_) => None,
        };
        let upload = |disk_task: &Option<Arc<DiskTask>>| match disk_task.as_deref()? {
            DiskTask::Copy(copying) => copying.upload.as_ref().map(|(id, _)| *id),
            DiskTask::Restore(_) => None,
        };
        let before = std::mem::replace(&mut self.pods[pod].manager.disk_task, disk_task.clone());
        let copy_time = self.setup.layout.unwrap().copy_time;
        let is_pending = |world: &Self, is_upload: bool| {
            world.pods[pod].agenda.iter().any(|(_, it)| match it {
                Happening::Chore(Chore::Transfer) => !is_upload,
                Happening::Chore(Chore::Upload) => is_upload,
                _ => false,
            })
        };
        // Work on another checkpoint starts afresh.
        if fetch(&disk_task).is_none() || fetch(&disk_task) != fetch(&before) || !is_pending(self, false) {
            self.pods[pod].agenda.retain(|(_, it)| !matches!(it, Happening::Chore(Chore::Transfer)));
            self.chore_within(pod, copy_time, Chore::Transfer);
        }
        if upload(&disk_task) != upload(&before) || !is_pending(self, true) {
            self.pods[pod].agenda.retain(|(_, it)| !matches!(it, Happening::Chore(Chore::Upload)));
            self.chore_within(pod, copy_time, Chore::Upload);
        }
        self.tidy(pod);
    }

    fn tidy(&mut self, pod: usize) {
        if let Some(DiskTask::Copy(copying)) = self.pods[pod].manager.disk_task.clone().as_deref() {
            self.pods[pod].manager.retention.follow(copying);
            let (retention, disk) = (self.pods[pod].manager.retention.clone(), self.disk(pod));
            let held = Vec::from_iter(disk.held.keys().copied());
            disk.held.retain(|id, _| retention.keeps(&held, *id));
        }
    }

    /// A script whose result is to be uploaded does not exit 0 in the midst of a save.
    pub(super) fn has_save_to_finish(&mut self, pod: usize, store: SocketAddr) -> bool {
        if !self.setup.layout.is_some_and(|layout| layout.has_bucket) {
            return false;
        }
        self.storage.ended.insert(store);
        let first_id = self.pods[pod].manager.first_id;
        let is_open = |id: &SaveId| id.is_of_the_attempt_of(first_id) && !self.storage.is_complete(*id);
        self.storage.saves.keys().any(is_open) && self.disk(pod).restore.before <= first_id
    }

    /// Invariant 11, as a pod learns of a success: the bucket has the last checkpoint of that attempt.
    pub(super) fn check_delivered(&self, pod: usize) {
        let (storage, first_id) = (&self.storage, self.pods[pod].manager.first_id);
        let has_bucket = self.setup.layout.is_some_and(|layout| layout.has_bucket);
        let is_its_attempt = self.pods[pod].agent.state().attempt == self.pods[pod].ledger().attempt();
        let is_fenced = storage.disks.get(&self.disk_of(pod)).is_some_and(|it| it.restore.before > first_id);
        let mut saves = storage.saves.iter().filter(|_| has_bucket && is_its_attempt && !is_fenced);
        if let Some((id, truth)) = saves.rfind(|(id, _)| id.is_of_the_attempt_of(first_id)) {
            assert_eq!(
                storage.bucket.get(id).map_or(0, BTreeSet::len),
                truth.disks as usize,
                "invariant 11: pod {pod} succeeds, and the bucket lacks step {}",
                truth.step
            );
        }
    }

    /// Invariant 9, as a pod starts its processes.
    pub(super) fn resume(&mut self, pod: usize, assignment: &Assignment) {
        let Some(layout) = self.setup.layout else { return };
        let restore = self.pods[pod].manager.restore.clone().expect("invariant 9: a start with no restore");
        let first_id = SaveId::first_of(self.pods[pod].ledger(), assignment.store);
        assert_eq!(
            restore.before,
            SaveId { run: 0, branch: 0, ..first_id },
            "invariant 9: a restore for another attempt"
        );
        let disk = &self.storage.disks[&self.disk_of(pod)];
        // Otherwise a pod that was frozen, or another group, has a shared folder that the job has moved on in.
        let newest = if disk.restore.round == restore.round {
            let is_there = |id: &&SaveId| **id < restore.before && disk.files.has(&folder_of(**id));
            let newest = self.storage.saves.keys().rfind(is_there).copied();
            if let Some(id) = newest {
                assert!(
                    self.storage.is_complete(id),
                    "invariant 9: pod {pod} resumes from a torn checkpoint"
                );
                assert!(
                    (0..self.storage.saves[&id].slots)
                        .filter(|slot| !restore.is_partial || [0, assignment.slot].contains(slot))
                        .all(|slot| disk.files.text(shard_of(id, slot)) == WHOLE),
                    "invariant 9: pod {pod} lacks a part of its checkpoint"
                );
            }
            newest
        } else {
            restore.choice.map(|(id, _)| id)
        };
        let others = *self.storage.resumed.entry(assignment.store).or_insert(newest);
        assert_eq!(newest, others, "invariant 9: pod {pod} resumes from another checkpoint than its peers");
        let manager = &mut self.pods[pod].manager;
        (manager.first_id, manager.snapshotted) = (first_id, first_id);
        manager.given.push(restore.sources.iter().map(|source| source.part).collect());
        manager.resumed.push(newest.map_or(0, |id| self.storage.saves[&id].step));
        self.schedule(pod, layout.save_every, Happening::Chore(Chore::BeginSave(1)));
    }

    pub(super) fn do_chore(&mut self, pod: usize, chore: Chore) {
        let (layout, first_id) = (self.setup.layout.unwrap(), self.pods[pod].manager.first_id);
        let id = |count| SaveId { count, ..first_id };
        // One that the job has gone on without could still write to a shared folder, which is not promised.
        let is_fenced = self.disk(pod).restore.before > first_id;
        let processes = self.pods[pod].processes.as_ref().filter(|it| it.training && !is_fenced);
        let assignment = processes.map(|it| it.assignment.clone());
        match (chore, assignment) {
            (Chore::BeginSave(count), Some(Assignment { slot, machines, store, .. })) => {
                if self.storage.ended.contains(&store) && !self.storage.saves.contains_key(&id(count)) {
                    return;
                }
                let is_next = count == 1 || self.storage.is_complete(id(count - 1));
                if !is_next || !self.oracle.is_whole(store) {
                    return self.schedule(pod, seconds(1), Happening::Chore(Chore::BeginSave(count)));
                }
                let manager = &self.pods[pod].manager;
                let (step, disks) =
                    (manager.resumed.last().unwrap() + count, manager.restore.as_ref().unwrap().disks);
                let truth =
                    Truth { began: self.now, step, slots: machines, disks, returned: BTreeSet::new() };
                self.storage.saves.entry(id(count)).or_insert(truth);
                let (disk, path) = (self.disk(pod), folder_of(id(count)));
                let declared =
                    Some(Declared { ranks: machines, is_sharded: layout.is_sharded, ..Declared::default() });
                let write = Write { was: disk.files.date(&path), path, declared, ..Write::default() }.into();
                disk.journal.add(first_id, slot, Entry::Begins { count, step, at: 0, write });
                disk.files.write(shard_of(id(count), slot), "torn");
                self.chore_within(pod, layout.save_time, Chore::EndSave(count));
            }
            (Chore::EndSave(count), Some(Assignment { slot, .. })) => {
                let disk = self.disk(pod);
                disk.files.write(shard_of(id(count), slot), WHOLE);
                disk.journal.add(
                    first_id,
                    slot,
                    Entry::Ends { count, call: 0, has_raised: false, date: None },
                );
                self.storage.saves.get_mut(&id(count)).unwrap().returned.insert(slot);
                self.chore_within(pod, layout.save_every, Chore::Pass(count));
            }
            // As on a GPU, it waits for no other rank's save.
            (Chore::Pass(count), Some(Assignment { slot, .. })) => {
                self.disk(pod).journal.add(first_id, slot, Entry::Passes { count });
                for other in
                    Vec::from_iter((0..self.pods.len()).filter(|it| self.disk_of(*it) == self.disk_of(pod)))
                {
                    if self.pods[other].is_alive()
                        && !self.pods[other].frozen
                        && self.take_snapshot(other, false)
                        && other != pod
                    {
                        self.report_inventory(other);
                    }
                }
                self.schedule(pod, layout.save_every / 2, Happening::Chore(Chore::BeginSave(count + 1)));
            }
            (Chore::BeginSave(_) | Chore::EndSave(_) | Chore::Pass(_), None) => return,
            (Chore::TakeInventory(attempt), _) => {
                self.take_snapshot(pod, true);
                self.pods[pod].manager.for_attempt = Some(attempt);
                self.pods[pod].manager.took_inventory_at = Some(self.now);
            }
            (Chore::OfferDisk, _) => {}
            (Chore::Transfer, _) => self.transfer(pod),
            (Chore::Upload, _) => self.upload(pod),
        }
        self.tidy(pod);
        self.report_inventory(pod);
    }

    /// Says whether it has made a part.
    fn take_snapshot(&mut self, pod: usize, is_quiet: bool) -> bool {
        let CheckpointManager { restore, snapshotted, first_id, .. } = &self.pods[pod].manager;
        let is_current = |it: &Restore| it.acts && it.holds && it.before.attempt == first_id.attempt;
        let (Some(own), latest) = (restore.clone().filter(is_current), *snapshotted) else { return false };
        let Disk { journal, files, held, .. } = self.disk(pod);
        journal.saves.range_mut(latest..).for_each(|(_, save)| save.is_spread |= own.disks > 1);
        let Some((id, _)) = journal.ready_after(latest, is_quiet, files) else { return false };
        held.entry(id).or_default().insert(own.part);
        self.pods[pod].manager.snapshotted = id;
        true
    }

    /// Says whether all are here now.
    fn fetch(&mut self, pod: usize, id: SaveId, sources: &[Source]) -> bool {
        let has = |held: &Parts, part| held.get(&id).is_some_and(|parts| parts.contains(&part));
        let mut are_all_here = true;
        for Source { part, peers, is_in_bucket, .. } in sources {
            let serves = |peer: &usize| {
                let its = &self.pods[*peer];
                peers.iter().any(|address| address.ip() == address_of(*peer))
                    && its.is_alive()
                    && !(its.frozen || its.cut_off || self.pods[pod].cut_off)
            };
            let disks = (0..self.pods.len()).filter(serves).chain([pod]).map(|peer| self.disk_of(peer));
            let mut holders = disks.filter_map(|disk| Some(&self.storage.disks.get(&disk)?.held));
            if holders.any(|held| has(held, *part)) || (*is_in_bucket && has(&self.storage.bucket, *part)) {
                self.disk(pod).held.entry(id).or_default().insert(*part);
            } else {
                are_all_here = false;
            }
        }
        are_all_here
    }

    fn transfer(&mut self, pod: usize) {
        let is_done = match self.pods[pod].manager.disk_task.clone().as_deref() {
            Some(DiskTask::Copy(copying)) => {
                copying.fetch.iter().all(|(id, sources)| self.fetch(pod, *id, sources))
            }
            Some(DiskTask::Restore(restore)) => {
                let choice = restore.choice.map(|(id, _)| id);
                let has_all = choice.is_none_or(|id| self.fetch(pod, id, &restore.sources));
                if has_all && restore.acts {
                    let stays = |id: &SaveId| Some(*id) <= choice || *id >= restore.before;
                    let is_whole = |id: &SaveId| {
                        restore.is_partial || restore.sources.len() == self.storage.saves[id].disks as usize
                    };
                    let is_given =
                        |slot: &u32| !restore.is_partial || restore.sources.iter().any(|it| it.part == *slot);
                    let shards = choice.filter(is_whole).map(|id| {
                        (0..self.storage.saves[&id].slots).filter(is_given).map(move |it| shard_of(id, it))
                    });
                    let disk = self.disk(pod);
                    let operations = disk
                        .journal
                        .repair(Occasion { restore: Some(restore), has_folder: true }, &disk.files);
                    disk.files.apply(&operations);
                    // As placing.rs does with the files that the last restore brought.
                    std::mem::take(&mut disk.placed).iter().for_each(|it| disk.files.remove(it));
                    for shard in shards.into_iter().flatten() {
                        disk.placed.extend((!disk.files.has(&shard)).then(|| shard.clone()));
                        disk.files.write(shard, WHOLE);
                    }
                    disk.held.retain(|id, _| stays(id));
                    disk.restore = restore.clone();
                    let held = Vec::from_iter(self.disk(pod).held.keys().copied());
                    self.pods[pod].manager.retention.restored(&held);
                }
                self.pods[pod].manager.restore = has_all.then(|| restore.clone());
                has_all
            }
            None => true,
        };
        if !is_done {
            self.schedule(pod, seconds(1), Happening::Chore(Chore::Transfer));
        }
    }

    /// An agent that exits by its own choice finishes this first.
    pub(super) fn upload(&mut self, pod: usize) {
        let disk_task = self.pods[pod].manager.disk_task.clone();
        if let Some(DiskTask::Copy(copying)) = disk_task.as_deref()
            && let Some((id, parts)) = &copying.upload
        {
            self.pods[pod].manager.failing_upload = (self.storage.outage == Some(true)).then_some(*id);
            if self.storage.outage.is_some() {
                return self.schedule(pod, seconds(1), Happening::Chore(Chore::Upload));
            }
            let held = self.disk(pod).held.get(id).cloned().unwrap_or_default();
            self.storage
                .bucket
                .entry(*id)
                .or_default()
                .extend(parts.iter().filter(|part| held.contains(part)));
        }
    }

    fn report_inventory(&mut self, pod: usize) {
        let Disk { journal, files, .. } = self.disk(pod);
        let saves = journal.summaries(files, 0).take(limits::CHECKPOINTS).collect();
        let (layout, manager, storage) = (self.setup.layout.unwrap(), &self.pods[pod].manager, &self.storage);
        let disk = &storage.disks[&self.disk_of(pod)];
        let inventory = Inventory {
            for_attempt: manager.for_attempt,
            folder: Some(Folder {
                disk: self.disk_of(pod) as u64,
                port: layout.has_token.into(),
                copies: layout.copies,
                has_bucket: layout.has_bucket,
            }),
            saves,
            held: storage.holdings(&disk.held, layout.is_sharded),
            uploaded: Some(storage.holdings(&storage.bucket, layout.is_sharded)),
            restored: manager.restore.as_ref().map(|it| Restored { round: it.round, is_damaged: false }),
            pinned: manager.retention.pinned,
            upload_trouble: manager.failing_upload.map(|id| (id, "403 Forbidden".into())),
            ..Inventory::default()
        };
        self.handle(pod, Event::Inventory(inventory.into()));
    }
}

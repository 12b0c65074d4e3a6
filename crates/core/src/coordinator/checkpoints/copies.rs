//! Which disk copies what, and who uploads it.
//!
//! All work on one checkpoint at a time. If each skipped ahead by itself, none might ever be whole.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use paceline_model::checkpoint::{Copying, SaveId};
use paceline_model::limits;

use super::catalog::{Catalog, Entry};
use super::pinning::Pin;
use crate::coordinator::state::{JobState, Phase};

/// A small model may be saved every second, and a copy can cost the job more than the save did.
const BETWEEN_COPIES_OF_EXTRAS: Duration = Duration::from_secs(10);

/// The way to the peers, or to the bucket.
#[derive(Default)]
pub(super) struct Lane {
    pub under_way: Option<SaveId>,
    /// An extra save does not set out before then.
    rests_until: Option<Instant>,
    is_holding_back: bool,
}

impl Lane {
    fn admit(&mut self, now: Instant, next: Option<SaveId>, can_wait: impl Fn(SaveId) -> bool) {
        let is_new = next.is_some() && next != self.under_way;
        self.is_holding_back =
            is_new && next.is_some_and(can_wait) && self.rests_until.is_some_and(|until| now < until);
        self.under_way = next.filter(|_| !self.is_holding_back);
        if is_new && !self.is_holding_back {
            self.rests_until = Some(now + BETWEEN_COPIES_OF_EXTRAS);
        }
    }

    fn opens_at(&self) -> Option<Instant> {
        self.rests_until.filter(|_| self.is_holding_back)
    }
}

#[derive(Default)]
pub(in crate::coordinator) struct Copies {
    /// A slow bucket holds up no neighbour.
    pub(super) to_peers: Lane,
    pub(super) to_bucket: Lane,
    /// The steps of the last saves of `--save-every`.
    extras: VecDeque<u64>,
}

/// The disks that may take copies, in the order of the ring.
fn takers(catalog: &Catalog) -> Vec<usize> {
    let disks = catalog.disks.iter().enumerate();
    disks.filter(|(_, disk)| disk.is_staying && disk.address.is_some()).map(|(place, _)| place).collect()
}

/// On how many of those each part should be.
fn wanted(catalog: &Catalog, takers: &[usize]) -> usize {
    catalog.folder.filter(|folder| folder.copies > 0).map_or(0, |it| takers.len().min(it.copies as usize + 1))
}

/// Those that have all their copies, the newest first.
pub(super) fn copied(catalog: &Catalog) -> impl Iterator<Item = (SaveId, &Entry)> {
    let takers = takers(catalog);
    let wanted = wanted(catalog, &takers);
    catalog.complete().filter(move |(_, entry)| {
        entry.is_ready_to_copy() && entry.fewest_holders(|disk| takers.binary_search(&disk).is_ok()) >= wanted
    })
}

/// What is under way goes on until it is `done`, and then come the newest.
fn next(catalog: &Catalog, current: Option<SaveId>, done: Option<SaveId>) -> Option<SaveId> {
    let mut open = catalog.complete().filter(|(id, entry)| Some(*id) > done && entry.is_ready_to_copy());
    let newest = open.next()?.0;
    Some(open.map(|(id, _)| id).find(|id| Some(*id) == current).unwrap_or(newest))
}

impl Copies {
    /// `--save-every` has saved this step.
    pub(in crate::coordinator) fn note_extra(&mut self, step: u64) {
        self.extras.push_front(step);
        self.extras.truncate(limits::CHECKPOINTS);
    }

    /// When to plan again, for a checkpoint that is being held back.
    pub(super) fn next_at(&self) -> Option<Instant> {
        self.to_peers.opens_at().into_iter().chain(self.to_bucket.opens_at()).min()
    }

    /// By machine. At the end, or when a pod is leaving, only the newest is worth the time.
    ///
    /// `is_troubled`: some transfer keeps failing, and a pinned checkpoint must not hold up the others for good.
    pub(super) fn plan(
        &mut self,
        now: Instant,
        job: &JobState,
        catalog: &Catalog,
        pin: &Pin,
        is_troubled: bool,
    ) -> BTreeMap<u32, Copying> {
        let is_finished = job.is_finished();
        let is_hurried = is_finished
            || job.phase == Phase::Delivering
            || catalog.disks.iter().any(|disk| !disk.is_staying);
        let in_turn = |newest: Option<SaveId>, pinned: Option<SaveId>| {
            if is_hurried || is_troubled { newest.or(pinned) } else { pinned.or(newest) }
        };
        let entry = |id: Option<SaveId>| id.and_then(|id| Some((id, catalog.entries.get(&id)?)));
        let (extras, is_calm) = (&self.extras, !is_hurried && job.phase == Phase::Running);
        let can_wait = |id| {
            is_calm && Some(id) != pin.id && entry(Some(id)).is_some_and(|(_, it)| extras.contains(&it.step))
        };
        // The disks may outlive the job, and a rerun needs its last checkpoint whole somewhere.
        let has_bucket = catalog.folder.is_some_and(|folder| folder.has_bucket);
        let safe = Vec::from_iter(copied(catalog).map(|(id, _)| id).take(2));
        let uploaded = catalog.complete().find(|(_, entry)| entry.is_in_bucket()).map(|(id, _)| id);
        let to_copy = next(catalog, self.to_peers.under_way.filter(|_| !is_hurried), safe.first().copied());
        let lacks_copies = |entry: &Entry| entry.is_ready_to_copy() && !wanting(catalog, entry).is_empty();
        let to_copy = in_turn(to_copy, pin.id.filter(|_| pin.entry(catalog).is_some_and(lacks_copies)))
            .filter(|_| !is_finished || !has_bucket);
        self.to_peers.admit(now, to_copy, can_wait);
        // A pod that has left finishes its upload out of our sight, so the others go on with theirs.
        let unfinished =
            self.to_bucket.under_way.filter(|id| Some(*id) > uploaded && job.phase != Phase::Delivering);
        let to_upload = next(catalog, self.to_bucket.under_way.filter(|_| !is_hurried), uploaded);
        let to_upload = in_turn(to_upload.max(unfinished), pin.to_upload(catalog));
        self.to_bucket.admit(now, to_upload.filter(|_| has_bucket), can_wait);

        // Unless it is sharded, the first part has nearly all its bytes, so the others need not wait.
        let is_held_back = self.to_peers.is_holding_back;
        let copy = entry(to_copy).filter(|(_, entry)| !is_held_back || !entry.is_sharded);
        // An agent of an earlier release knows no pin, and keeps what is wanted.
        let wanted =
            copy.map(|(id, _)| id).into_iter().chain(self.to_bucket.under_way).chain(pin.id).collect();
        let mut disk_tasks =
            vec![Copying { safe, wanted, pinned: pin.id, ..Copying::default() }; catalog.disks.len()];
        if let Some((id, entry)) = copy {
            for (part, place) in wanting(catalog, entry) {
                if let Some(disk_task) = disk_tasks.get_mut(place).filter(|_| part > 0 || !is_held_back) {
                    let (_, sources) = disk_task.fetch.get_or_insert((id, Vec::new()));
                    sources.push(catalog.source(entry, part, place));
                }
            }
        }
        if let Some((id, entry)) = entry(self.to_bucket.under_way) {
            for (&part, disks) in entry.holders.iter().filter(|(part, _)| !entry.uploaded.contains(part)) {
                let place = disks.get(&(part as usize)).or(disks.first());
                if let Some(disk_task) = place.and_then(|place| disk_tasks.get_mut(*place)) {
                    disk_task.upload.get_or_insert((id, Vec::new())).1.push(part);
                }
            }
        }
        catalog.disks.iter().map(|disk| disk.manager).zip(disk_tasks).collect()
    }
}

/// Each part with each disk that is to take a copy of it: the next ones round the ring from its own.
fn wanting(catalog: &Catalog, entry: &Entry) -> Vec<(u32, usize)> {
    let takers = takers(catalog);
    let of_part = |part: u32| {
        let has_it = |place: &&usize| entry.is_held_by(part, **place);
        let lacking = wanted(catalog, &takers).saturating_sub(takers.iter().filter(has_it).count());
        let (before, after) = takers.split_at(takers.partition_point(|place| *place <= part as usize));
        let ring = after.iter().chain(before).filter(|place| !has_it(place));
        Vec::from_iter(ring.take(lacking).map(|place| (part, *place)))
    };
    (0..entry.total).flat_map(of_part).collect()
}

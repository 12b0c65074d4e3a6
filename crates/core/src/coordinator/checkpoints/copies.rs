//! Which disk copies what, and who uploads it.
//!
//! All work on one checkpoint at a time. If each skipped ahead by itself, none might ever be whole.

use std::collections::BTreeMap;

use paceline_model::checkpoint::{Copying, SaveId};

use super::catalog::{Catalog, Entry};

#[derive(Default)]
pub(super) struct Copies {
    /// What is on its way. A slow bucket holds up no neighbour.
    to_peers: Option<SaveId>,
    to_bucket: Option<SaveId>,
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
    pub(super) fn is_copying(&self) -> bool {
        self.to_peers.is_some()
    }

    pub(super) fn is_uploading(&self) -> bool {
        self.to_bucket.is_some()
    }

    /// By machine. At the end, or when a pod is leaving, only the newest is worth the time.
    pub(super) fn plan(&mut self, catalog: &Catalog, is_finished: bool) -> BTreeMap<u32, Copying> {
        let is_hurried = is_finished || catalog.disks.iter().any(|disk| !disk.is_staying);
        // The disks may outlive the job, and a rerun needs its last checkpoint whole somewhere.
        let has_bucket = catalog.folder.is_some_and(|folder| folder.has_bucket);
        let safe = Vec::from_iter(copied(catalog).map(|(id, _)| id).take(2));
        let uploaded = catalog.complete().find(|(_, entry)| entry.is_in_bucket()).map(|(id, _)| id);
        self.to_peers = next(catalog, self.to_peers.filter(|_| !is_hurried), safe.first().copied())
            .filter(|_| !is_finished || !has_bucket);
        // A pod that has left finishes its upload out of our sight, so the others go on with theirs.
        let unfinished = self.to_bucket.filter(|id| Some(*id) > uploaded);
        self.to_bucket = next(catalog, self.to_bucket.filter(|_| !is_hurried), uploaded)
            .max(unfinished)
            .filter(|_| has_bucket);

        let wanted = self.to_peers.into_iter().chain(self.to_bucket).collect();
        let mut duties = vec![Copying { safe, wanted, ..Copying::default() }; catalog.disks.len()];
        let entry = |id: Option<SaveId>| id.and_then(|id| Some((id, catalog.entries.get(&id)?)));
        if let Some((id, entry)) = entry(self.to_peers) {
            for (part, place) in wanting(catalog, entry) {
                if let Some(duty) = duties.get_mut(place) {
                    duty.fetch.get_or_insert((id, Vec::new())).1.push(catalog.source(entry, part, place));
                }
            }
        }
        if let Some((id, entry)) = entry(self.to_bucket) {
            for (&part, disks) in entry.holders.iter().filter(|(part, _)| !entry.uploaded.contains(part)) {
                let place = disks.get(&(part as usize)).or(disks.first());
                if let Some(duty) = place.and_then(|place| duties.get_mut(*place)) {
                    duty.upload.get_or_insert((id, Vec::new())).1.push(part);
                }
            }
        }
        catalog.disks.iter().map(|disk| disk.keeper).zip(duties).collect()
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

//! The job's checkpoints: the restore before each attempt, the copies after each save, and their status.

mod catalog;
mod choice;
mod copies;
mod delivery;
pub(super) mod partial;
mod pinning;
mod remarks;
mod summary;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use catalog::{Catalog, inventories};
use choice::{Choice, Obstacle};
use copies::Copies;
pub(super) use delivery::Delivery;
use paceline_model::checkpoint::{CheckpointStatus, DiskTask, Lineage, Restore, SaveId};
use paceline_model::{Failure, JobStatus, Span};
use pinning::Pin;
use summary::Summary;

use super::machines::{Machines, Mark};
use super::state::{JobState, Phase};

/// A review visits every machine, so a larger job has them less often.
const REVIEW_PAUSE_PER_MACHINE: Duration = Duration::from_micros(100);

/// What the next attempt waits for.
enum Round {
    /// With the machines that it relies on and that are not members.
    Restoring { choice: Option<SaveId>, lineage: Lineage, sources: Vec<u32> },
    /// For a machine that may bring the missing files.
    Blocked(Box<Failure>),
}

pub(super) enum Plan {
    /// By machine. With none, the attempt can start at once.
    Restore {
        disk_tasks: BTreeMap<u32, DiskTask>,
        notice: Option<String>,
    },
    Wait(String),
    GiveUp(Box<Failure>),
}

#[derive(Default)]
pub(super) struct Checkpoints {
    round: Option<Round>,
    spoiled: Vec<SaveId>,
    pub copies: Copies,
    pin: Pin,
    delivery: delivery::Wait,
    /// For the summary, by which time the machines may have gone.
    unused_copies: Option<String>,
    summary: Option<Summary>,
    has_folder: bool,
    /// Some are under way, and may well arrive.
    awaits_copies: bool,
    reviewed_at: Option<Instant>,
    /// Set when something has changed since.
    review_at: Option<Instant>,
    /// The step that the open attempt was given to resume from.
    pub given_step: Option<u64>,
}

impl Checkpoints {
    pub(super) fn note_change(&mut self, now: Instant, machines: &Machines) {
        let earliest = self.reviewed_at.map(|at| at + REVIEW_PAUSE_PER_MACHINE * machines.len());
        self.review_at.get_or_insert(earliest.map_or(now, |earliest| earliest.max(now)));
    }

    pub(super) fn review_at(&self) -> Option<Instant> {
        self.review_at.into_iter().chain(self.copies.next_at()).min()
    }

    pub(super) fn is_copying_or_uploading(&self) -> bool {
        self.awaits_copies || self.copies.to_bucket.under_way.is_some()
    }

    pub(super) fn has_round(&self) -> bool {
        self.round.is_some()
    }

    pub(super) fn obstacle(&self) -> Option<Failure> {
        if let Some(Round::Blocked(cause)) = &self.round { Some(Failure::clone(cause)) } else { None }
    }

    /// Call it when the next attempt's members are settled, and no machine has processes.
    pub(super) fn begin_round(&mut self, round: u64, job: &JobState, machines: &Machines) -> Plan {
        let catalog = Catalog::new(job, machines);
        let Choice { checkpoint, mut lineage, notice } =
            match choice::choose(job, machines, &catalog, &self.spoiled) {
                Ok(choice) => choice,
                Err(Obstacle::Missing(cause)) if machines.count(Mark::Active) < machines.len() => {
                    let notice = format!("{}; waiting for the other machines to reconnect", cause.summary);
                    self.round = Some(Round::Blocked(cause));
                    return Plan::Wait(notice);
                }
                Err(Obstacle::Missing(cause) | Obstacle::Lasting(cause)) => return Plan::GiveUp(cause),
            };
        let before =
            SaveId { generation: lineage.generation, attempt: job.ledger.attempts, ..SaveId::default() };
        let is_all_shared =
            catalog.disks.first().is_some_and(|it| it.machines.len() == machines.len() as usize);
        let fetched = checkpoint.map(|(_, entry)| entry).filter(|entry| !catalog.is_in_place(entry));
        let on_trial = fetched.filter(|entry| partial::may_try(job, machines, &catalog, entry));
        lineage.partial_step = on_trial.map(|entry| entry.step);
        let is_partial = on_trial.is_some();
        let restore = Restore {
            round,
            is_partial,
            choice: checkpoint.map(|(id, entry)| (id, entry.step)),
            before,
            acts: catalog.folder.is_none(),
            disks: catalog.member_disks(),
            holds: catalog.folder.is_some_and(|it| it.has_bucket || (it.port != 0 && !is_all_shared)),
            ..Restore::default()
        };
        let choice = checkpoint.map(|(id, _)| id);
        let members = inventories(machines).filter(|(machine, ..)| machines.slot(*machine).is_some());
        let mut disk_tasks =
            BTreeMap::from_iter(members.map(|(machine, ..)| (machine, DiskTask::Restore(restore.clone()))));
        let parts = 0..fetched.map_or(0, |entry| entry.total);
        for (place, disk) in catalog.disks.iter().enumerate().filter(|(_, disk)| disk.has_member) {
            let needed = parts.clone().filter(|part| !is_partial || [0, place].contains(&(*part as usize)));
            let sources =
                needed.filter_map(|part| catalog.source_or_stand_in(choice?, part, place)).collect();
            let restore = Restore { acts: true, sources, part: place as u32, ..restore.clone() };
            disk_tasks.insert(disk.manager, DiskTask::Restore(restore));
        }
        let holders = fetched.into_iter().flat_map(|entry| catalog.disks_with(entry));
        let sources = holders.filter(|disk| !disk.has_member).map(|disk| disk.manager).collect();
        self.round = Some(Round::Restoring { choice, lineage, sources });
        self.given_step = checkpoint.map(|(_, entry)| entry.step);
        let unused = remarks::unused_copies(job, machines, &catalog).filter(|_| job.ledger.attempts == 0);
        self.unused_copies = unused.clone().or(self.unused_copies.take());
        let notices = Vec::from_iter(notice.into_iter().chain(unused));
        Plan::Restore { disk_tasks, notice: (!notices.is_empty()).then(|| notices.join("\n")) }
    }

    /// Whether the round must be planned anew, though its members are as they were.
    pub(super) fn is_round_outdated(&mut self, now: Instant, machines: &Machines) -> bool {
        match &self.round {
            Some(Round::Restoring { choice, .. }) if machines.count(Mark::FoundDamage) > 0 => {
                self.spoiled.extend(*choice);
                true
            }
            Some(Round::Restoring { sources, .. }) => {
                sources.iter().any(|id| machines.stream_of(*id).is_none())
            }
            Some(Round::Blocked(_)) => self.review_at.is_some_and(|at| now >= at),
            None => false,
        }
    }

    /// What the ledger is to remember, once every member has done its task.
    pub(super) fn outcome(&self, machines: &Machines) -> Option<Lineage> {
        let Some(Round::Restoring { lineage, .. }) = self.round else { return None };
        Some(lineage).filter(|_| machines.count(Mark::Restoring) == 0)
    }

    /// Says whether there was one.
    pub(super) fn end_round(&mut self) -> bool {
        self.round.take().is_some()
    }

    pub(super) fn begin_delivery(&mut self) {
        self.delivery = delivery::Wait::default();
    }

    /// `None` while there is something to wait for.
    pub(super) fn delivery(
        &mut self,
        job: &JobState,
        machines: &Machines,
        spans: &[Span],
        is_overdue: bool,
    ) -> Option<Delivery> {
        let catalog = Catalog::new(job, machines);
        self.pin.review(job, machines, &catalog, spans);
        self.delivery.judge(job, machines, &catalog, &self.pin, is_overdue)
    }

    /// For the summary, whatever the verdict.
    pub(super) fn remarks(&mut self, job: &JobState, machines: &Machines, spans: &[Span]) -> Vec<String> {
        let pinned = spans.iter().any(|span| span.bad_loss_step.is_some()).then(|| {
            let catalog = Catalog::new(job, machines);
            self.pin.review(job, machines, &catalog, spans);
            self.pin.remark(job, &catalog)
        });
        pinned.flatten().into_iter().chain(self.unused_copies.clone()).collect()
    }

    pub(super) fn is_review_due(&self, now: Instant) -> bool {
        self.review_at().is_some_and(|at| now >= at)
    }

    /// Gives each machine's task in the background.
    pub(super) fn review(
        &mut self,
        now: Instant,
        job: &JobState,
        machines: &Machines,
        spans: &[Span],
    ) -> BTreeMap<u32, DiskTask> {
        self.review_at = None;
        let catalog = Catalog::new(job, machines);
        (self.reviewed_at, self.has_folder) = (Some(now), self.has_folder || catalog.folder.is_some());
        // At the end the machines go, and their checkpoint is still there.
        let summary = Summary::of(&catalog).filter(|_| !job.is_finished() || machines.count(Mark::Gone) == 0);
        self.summary = summary.or(self.summary.take().filter(|_| job.is_finished()));
        self.pin.review(job, machines, &catalog, spans);
        let is_troubled =
            inventories(machines).any(|(.., its)| its.cannot_copy || its.upload_trouble.is_some());
        let mut disk_tasks = self.copies.plan(now, job, &catalog, &self.pin, is_troubled);
        self.awaits_copies = self.copies.to_peers.under_way.is_some()
            && !inventories(machines).any(|(.., its)| its.cannot_copy);
        if let Some(Round::Restoring { choice: Some(choice), .. }) = self.round {
            disk_tasks.values_mut().for_each(|disk_task| disk_task.wanted.push(choice));
        }
        disk_tasks.into_iter().map(|(machine, task)| (machine, DiskTask::Copy(task))).collect()
    }

    /// Whether a machine that is about to exit may have the only copy of something, or not know yet what to upload.
    pub(super) fn needs_leavers(&self, job: &JobState, machines: &Machines) -> bool {
        let is_unsettled = match job.phase {
            Phase::Stopping { .. } | Phase::Delivering => true,
            Phase::Running => self.review_at.is_some(),
            _ => self.review_at.is_some() || machines.count(Mark::TakingInventory) > 0,
        };
        let is_restoring =
            matches!(&self.round, Some(Round::Restoring { sources, .. }) if !sources.is_empty());
        self.has_folder && (is_unsettled || self.awaits_copies || is_restoring)
    }

    pub(super) fn status(&self, now: Instant, job: &JobStatus) -> Option<CheckpointStatus> {
        Some(self.summary.as_ref()?.status(now, job))
    }
}

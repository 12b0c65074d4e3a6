//! Whether a job whose trainers have all exited 0 has its result where the user asked for it.

use std::collections::BTreeSet;

use paceline_model::checkpoint::{SaveId, checkpoint_of};
use paceline_model::{Failure, FailureKind, Verdict};

use super::catalog::{Catalog, inventories};
use super::pinning::Pin;
use super::remarks;
use crate::coordinator::agent::Agent;
use crate::coordinator::machines::Machines;
use crate::coordinator::state::JobState;

const STILL_THERE: &str = "the files are still in --checkpoint-dir; copy them from there, or mend the cause and run the job again on the same disks";

pub(in crate::coordinator) enum Delivery {
    /// With the remarks for the summary.
    Done(Vec<String>),
    Failed(Box<Verdict>),
    /// This machine has gone with files that nobody else has.
    LostWith(u32),
}

/// A job that waits for its last inventories and its last upload.
#[derive(Default)]
pub(super) struct Wait {
    /// The members that have said what the attempt left on their disks, even if they have gone since.
    heard: BTreeSet<u32>,
}

/// Whether it is the agent that ran its machine's trainers, and may still be heard from.
fn is_at_hand(job: &JobState, agent: &Agent) -> bool {
    !agent.lost && agent.state.attempt == job.ledger.attempt()
}

impl Wait {
    /// `None` while there is something to wait for. `is_overdue`: the wait must end now.
    pub(super) fn judge(
        &mut self,
        job: &JobState,
        machines: &Machines,
        catalog: &Catalog,
        pin: &Pin,
        is_overdue: bool,
    ) -> Option<Delivery> {
        let (mut gone, mut is_any_silent) = (Vec::new(), false);
        for &machine in machines.members() {
            let Some(agent) = machines.get(machine).filter(|agent| is_at_hand(job, agent)) else {
                gone.push(machine);
                continue;
            };
            let taken_for = agent.state.inventory.as_ref().and_then(|it| it.for_attempt);
            if agent.stream.is_some() && taken_for == Some(job.ledger.attempts) {
                self.heard.insert(machine);
            } else {
                is_any_silent = true;
            }
        }
        let Some(url) = job.checkpoint_url() else {
            // Nothing is to be delivered, and the inventories would only show that the folder is in use.
            let is_known = !is_any_silent || is_overdue || catalog.complete().next().is_some();
            return is_known.then(|| Delivery::Done(remarks::unused_folder(job, machines, catalog)));
        };
        if is_any_silent && !is_overdue {
            return None;
        }
        if let Some(machine) = self.needed(machines, catalog, &gone) {
            return Some(Delivery::LostWith(machine));
        }
        let arrived = catalog.complete().find(|(_, entry)| entry.is_in_bucket());
        let bucket_has = match arrived {
            None => "the bucket has no checkpoint".into(),
            Some((_, entry)) if entry.step == 0 => "the bucket has only an earlier one".into(),
            Some((_, entry)) => format!("the bucket has only that of step {}", entry.step),
        };
        let failed = |machine, why: &str| {
            let reason =
                format!("the training finished, but its last checkpoint is not in {url}, and {bucket_has}");
            let cause = Failure::new(FailureKind::Check, machine, why).with_hint(STILL_THERE);
            Some(Delivery::Failed(Verdict::failure(reason, cause).into()))
        };
        let refusal = |id: SaveId| {
            inventories(machines).find_map(|(machine, _, its)| {
                its.upload_trouble.as_ref().filter(|(of, _)| *of == id).map(|(_, why)| (machine, why))
            })
        };
        let later = Vec::from_iter(catalog.complete().take_while(|(_, entry)| !entry.is_in_bucket()));
        if let Some((id, _)) = later.iter().find(|(_, entry)| entry.is_ready_to_copy()) {
            return match refusal(*id) {
                Some((machine, why)) => failed(Some(machine), why),
                None if is_overdue => failed(None, "the upload has not ended within a day"),
                None => None,
            };
        }
        let no_snapshot = inventories(machines)
            .find_map(|(machine, _, its)| Some((machine, its.snapshot_trouble.as_ref()?)));
        if let Some((machine, why)) = no_snapshot {
            return failed(Some(machine), why);
        }
        let is_ours = |id: SaveId| Some(id.run) == job.ledger.run.map(|run| run.0 as u32);
        let mut remarks = remarks::unused_folder(job, machines, catalog);
        // No error shows that such a save was the job's result, so it fails only a job that has uploaded nothing.
        if let Some((_, entry)) = later.iter().find(|(id, _)| is_ours(*id)) {
            let why = format!("no machine could make a snapshot of {}", checkpoint_of(entry.step));
            if !arrived.is_some_and(|(id, _)| is_ours(id)) {
                return failed(None, &why);
            }
            remarks.push(format!("{why}, so {bucket_has}"));
        }
        let awaits_pin = pin.to_upload(catalog).is_some_and(|id| refusal(id).is_none());
        (!awaits_pin || is_overdue).then_some(Delivery::Done(remarks))
    }

    /// Of the members that have gone, one whose files the bucket may never get.
    fn needed(&self, machines: &Machines, catalog: &Catalog, gone: &[u32]) -> Option<u32> {
        let newest = catalog.entries.values().next_back();
        // The first member makes the parts of a folder that all share.
        let has_own_disk =
            |machine| machines.slot(machine) == Some(0) || newest.is_some_and(|it| it.total > 1);
        let is_safe = newest.is_none_or(|it| it.is_in_bucket() || (it.is_complete && it.is_ready_to_copy()));
        let is_needed = |machine: &u32| has_own_disk(*machine) && !(is_safe && self.heard.contains(machine));
        gone.iter().copied().find(is_needed)
    }
}

//! Partial restores: after a restart that lost no disk, each disk gets only its own part and rank 0's.
//!
//! Nothing proves that the script needs no more, so the attempt is a trial. If it fails, the next has every part.

use paceline_model::checkpoint::Lineage;
use paceline_model::facts::Reads;
use paceline_model::{Failure, FailureKind, Members};

use super::catalog::{Catalog, Entry};
use crate::coordinator::attempt::Attempt;
use crate::coordinator::machines::Machines;
use crate::coordinator::state::JobState;

pub(super) fn may_try(job: &JobState, machines: &Machines, catalog: &Catalog, entry: &Entry) -> bool {
    let members = machines.members().iter().copied();
    let reads_own_part = |machine| machines.get(machine).is_some_and(|it| it.state.reads == Reads::OwnPart);
    let disks = Vec::from_iter(catalog.disks.iter().take_while(|disk| disk.has_member));
    let has_own_part = |place: usize| entry.is_held_by(place as u32, place);
    let has_all = |place: usize| (1..entry.total).all(|part| entry.is_held_by(part, place));
    job.ledger.checkpoints.failed_trial.is_none()
        // Only the step can show that the script has resumed from something else.
        && entry.step > 0
        && entry.total as usize == disks.len()
        && !catalog.has_survivors_part(entry)
        && Members::from_iter(members.clone()) == job.ledger.members
        && members.clone().all(reads_own_part)
        && disks.iter().all(|disk| entry.witnesses.contains(&disk.manager))
        && (0..disks.len()).all(has_own_part)
        && !(0..disks.len()).all(has_all)
}

/// Why a trial that is running must not go on. `reads` is what one of its machines reports.
pub(in crate::coordinator) fn objection(
    lineage: Lineage,
    attempt: &Attempt,
    reads: Reads,
) -> Option<Failure> {
    let given = lineage.partial_step?;
    let stepped = attempt.pace.steps.filter(|steps| !steps.is_relative).map(|steps| steps.first);
    let resumed = attempt.resumes.iter().map(|[lowest, _]| lowest.step.saturating_add(1));
    // A later training of the script counts from 1 again.
    let stepped = stepped.filter(|_| !attempt.has_resumed);
    // Scripts differ by one in how they count.
    let is_behind = stepped.into_iter().chain(resumed).any(|first| first < given);
    let why = match reads {
        Reads::WhatIsThere => "it loads whichever shards it finds".into(),
        _ if is_behind => format!("it has not resumed from step {given}"),
        _ => return None,
    };
    Some(Failure::new(FailureKind::Other, None, why))
}

/// The cause to record in place of `cause`, if the missing parts may be what ended a trial.
pub(in crate::coordinator) fn excuse(
    lineage: Lineage,
    attempt: &Attempt,
    cause: &Failure,
) -> Option<Failure> {
    use FailureKind::*;
    let is_from_outside = matches!(cause.kind, Preempted | Resized | Replaced | Lost | CutOff);
    let may_be_why = attempt.is_void || !(attempt.has_resumed || is_from_outside);
    let stands = matches!(cause.kind, Cancelled | Unkillable);
    (lineage.partial_step.is_some() && may_be_why && !stands).then(|| {
        let summary = format!(
            "the script may need other machines' shards, so every machine now fetches them all: {}",
            cause.headline()
        );
        Failure { attempt: cause.attempt, after: cause.after, ..Failure::new(Replaced, None, summary) }
    })
}

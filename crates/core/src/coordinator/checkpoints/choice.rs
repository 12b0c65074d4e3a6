//! Which checkpoint the next attempt resumes from.

use paceline_model::checkpoint::{Lineage, SaveId, checkpoint_of};
use paceline_model::{Failure, FailureKind, limits, text};

use super::catalog::{Catalog, Entry, inventories};
use crate::coordinator::machines::Machines;
use crate::coordinator::state::JobState;

pub(super) struct Choice<'a> {
    /// Absent if the attempt is to start from nothing.
    pub checkpoint: Option<(SaveId, &'a Entry)>,
    /// For the ledger, as the attempt starts.
    pub lineage: Lineage,
    /// For every agent's log, if the choice costs work or is a risk.
    pub notice: Option<String>,
}

pub(super) enum Obstacle {
    /// A machine that is away may bring what is missing.
    Missing(Box<Failure>),
    Lasting(Box<Failure>),
}

fn failure(summary: String, hint: &str) -> Box<Failure> {
    Failure::new(FailureKind::Check, None, summary).with_hint(hint).into()
}

/// `spoiled` are those of which a restore has found no sound copy.
pub(super) fn choose<'a>(
    job: &JobState,
    machines: &Machines,
    catalog: &'a Catalog,
    spoiled: &[SaveId],
) -> Result<Choice<'a>, Obstacle> {
    check_settings(catalog).map_err(Obstacle::Lasting)?;
    let mut lineage = job.ledger.checkpoints;
    let newest = catalog.entries.last_key_value().map(|(id, _)| *id).unwrap_or_default();
    // A group that has trained apart from us may have got further under our own run.
    let is_ours =
        Some(newest.run) == job.ledger.run.map(|run| run.0 as u32) && newest.attempt < job.ledger.attempts;
    lineage.generation = lineage.generation.max(newest.generation.saturating_add((!is_ours).into()));

    let is_rejected = |id: SaveId| lineage.rejected.is_some_and(|it| id >= it && id.is_of_the_attempt_of(it));
    let complete = Vec::from_iter(catalog.complete().filter(|(id, _)| !is_rejected(*id)));
    let known = Vec::from_iter(catalog.worth_missing().filter(|(id, _)| !is_rejected(*id)));
    let mut usable = complete.iter().copied().filter(|(id, entry)| {
        let can_be_had = catalog.is_whole(entry) || catalog.has_survivors_part(entry);
        catalog.is_in_place(entry) || (can_be_had && !spoiled.contains(id))
    });
    let Some(best) = usable.next() else {
        let (checkpoint, notice) = last_resort(machines, catalog, &known, spoiled)?;
        return Ok(Choice { checkpoint, lineage, notice });
    };
    let step = best.1.step;
    let damage =
        inventories(machines).filter_map(|(.., its)| its.damage).max_by_key(|it| (it.id, it.has_earlier));
    let Some(damage) = damage.filter(|damage| damage.id <= best.0 && !is_rejected(damage.id)) else {
        let notice = known
            .first()
            .filter(|(id, newer)| newer.step != step || (step == 0 && *id != best.0))
            .map(|(_, newer)| {
                // The part of a disk that saved nothing has no step.
                let lost = match newer.step {
                    0 => "a later checkpoint".into(),
                    lost => format!("the checkpoint of step {lost}"),
                };
                let kept = if step == 0 { "an earlier one".into() } else { format!("step {step}") };
                format!("some files of {lost} are lost, so the job resumes from {kept}")
            });
        return Ok(Choice { checkpoint: Some(best), lineage, notice });
    };
    let earlier = usable.find(|(id, entry)| {
        *id < damage.id && entry.step > 0 && (damage.has_earlier || !catalog.is_in_place(entry))
    });
    let (checkpoint, outcome) = match earlier {
        _ if lineage.rejected.is_some() => (best, "this run has fallen back once already".into()),
        None => (best, "there is none before it to fall back to".into()),
        Some(earlier) => {
            lineage.rejected = Some(damage.id);
            (earlier, format!("the job falls back to step {}", earlier.1.step))
        }
    };
    let notice = format!("{} is truncated or corrupt, and {outcome}", checkpoint_of(step));
    Ok(Choice { checkpoint: Some(checkpoint), lineage, notice: Some(notice) })
}

fn check_settings(catalog: &Catalog) -> Result<(), Box<Failure>> {
    let Some(folder) = catalog.folder.filter(|_| catalog.disks.len() > 1) else { return Ok(()) };
    if let Some(disk) = catalog.disks.iter().find(|disk| disk.address.is_none() && folder.copies > 0) {
        let summary = format!(
            "--checkpoint-dir is on each machine's own disk, and copies between machines need the job's token, \
             which machine {} lacks",
            disk.manager
        );
        let hint = "whoever can write a checkpoint can run code, so set PACELINE_TOKEN or --token-file on every \
                    machine; or use a shared volume, or --checkpoint-copies 0";
        return Err(failure(summary, hint));
    }
    if catalog.member_disks() > limits::DISKS && (folder.port != 0 || folder.has_bucket) {
        let summary = format!("checkpoints are copied between {} disks at most", limits::DISKS);
        return Err(failure(summary, "put --checkpoint-dir on a shared volume"));
    }
    Ok(())
}

type Resort<'a> = (Option<(SaveId, &'a Entry)>, Option<String>);

/// For when no checkpoint can be had whole. Progress is not given up for the sake of another machine's files.
fn last_resort<'a>(
    machines: &Machines,
    catalog: &Catalog,
    complete: &[(SaveId, &'a Entry)],
    spoiled: &[SaveId],
) -> Result<Resort<'a>, Obstacle> {
    let Some(folder) = catalog.folder else { return Ok((None, None)) };
    if folder.has_bucket && inventories(machines).all(|(.., its)| its.uploaded.is_none()) {
        let summary = "no machine has a whole checkpoint, and --checkpoint-url cannot be read".into();
        return Err(Obstacle::Lasting(failure(summary, "see the machines' logs for the store's answer")));
    }
    let loads_alone = |(id, entry): &&(SaveId, &Entry)| {
        !entry.is_sharded && catalog.can_give(entry, 0) && !spoiled.contains(id)
    };
    if let Some(&(id, entry)) = complete.iter().find(loads_alone) {
        let notice = format!(
            "the job resumes from rank 0's files of {}; any that other machines wrote may be lost",
            if entry.step == 0 { "its checkpoint".into() } else { format!("step {}", entry.step) }
        );
        return Ok((Some((id, entry)), Some(notice)));
    }
    // What only the bucket knows of is an upload that was cut short.
    let is_known = |(id, entry): &&(SaveId, &Entry)| {
        !entry.witnesses.is_empty() || !entry.holders.is_empty() || spoiled.contains(id)
    };
    let known = Vec::from_iter(complete.iter().filter(is_known));
    let Some(&&(id, entry)) = known.first() else { return Ok((None, None)) };
    let (step, holders) =
        (entry.step, entry.holders.values().flatten().collect::<std::collections::BTreeSet<_>>());
    let disks_lost = (entry.total as usize).saturating_sub(holders.len());
    // Finished copies would have outlived so few losses, so this one was never safe, as if its save had been cut short.
    if known.len() == 1 && (1..=folder.copies as usize).contains(&disks_lost) && !spoiled.contains(&id) {
        let which = if step == 0 { String::new() } else { format!(", of step {step},") };
        let notice = format!(
            "a machine was lost before the first checkpoint{which} had been copied, so the job starts over"
        );
        return Ok((None, Some(notice)));
    }
    let missing = Vec::from_iter((0..entry.total).filter(|part| !catalog.can_give(entry, *part)));
    let what = match missing.len() {
        0 => "no intact copy of it is left".into(),
        count => format!("no machine has the files of {}", text::numbered("disk", &missing, count)),
    };
    let which = if step == 0 { String::new() } else { format!(" of step {step}") };
    let summary = format!("the job cannot resume from its checkpoint{which}: {what}");
    let hint = "nothing has been moved; bring those files back, or empty --checkpoint-dir on a machine to start \
                over. More --checkpoint-copies, or --checkpoint-url, prevent this";
    Err(Obstacle::Missing(failure(summary, hint)))
}

//! Between attempts: which machine is to have which slot.

use super::agent::Agent;
use super::context::Context;
use super::machines::{Group, Machines};
use super::state::JobState;

/// Gives slots to the machines that stand by, and gives all whose slot has changed.
pub(super) fn fill(ctx: &mut Context, job: &JobState, machines: &mut Machines) -> Vec<u32> {
    let mut changed = Vec::new();
    while let Some(standby) = machines.first(Group::Standby) {
        // A slot that nobody can fill comes before one whose agent could do.
        let (vacant, unready) = (machines.group(Group::Vacant), machines.group(Group::Unready));
        let has_room = machines.member_count() < job.shape.size.most;
        let member =
            vacant.iter().find(|member| unready.contains(member)).or(vacant.first().filter(|_| !has_room));
        let member = stand_in_for(job, machines, standby).or(member.copied()).filter(|_| member.is_some());
        if member.is_none() && !has_room {
            break;
        }
        machines.promote(standby, member);
        if let Some(member) = member.filter(|_| job.shape.size.spares > 0) {
            job.log(ctx, format!("machine {standby} takes the place of machine {member}"));
        }
        changed.extend(member.into_iter().chain([standby]));
    }
    changed
}

/// Who was given the slot that this agent had in the last attempt. It is better that the newcomer moves.
fn stand_in_for(job: &JobState, machines: &Machines, machine: u32) -> Option<u32> {
    let before = Some(&job.ledger.members).filter(|before| before.has(machine))?;
    machines.get(machine).filter(|agent| !agent.fresh)?;
    let slot = before.machines().position(|member| member == machine)?;
    machines.members().get(slot).copied()
}

/// Of the members that are ready, keeps as many as the attempt takes.
pub(super) fn settle_members(ctx: &mut Context, job: &JobState, machines: &mut Machines, size: u32) {
    let bounds = job.shape.size;
    if !bounds.is_elastic() {
        return;
    }
    let unready = machines.group(Group::Unready);
    let mut kept = Vec::from_iter(machines.members().iter().copied().filter(|id| !unready.contains(id)));
    let is_suspect = |machine: &u32| machines.get(*machine).is_some_and(Agent::is_doubted);
    let size =
        job.bounds().fit(kept.iter().filter(|machine| !is_suspect(machine)).count() as u32).unwrap_or(size);
    kept.sort_by_key(|machine| (is_suspect(machine), !job.ledger.members.has(*machine), *machine));
    kept.truncate(size as usize);
    kept.sort_unstable();
    if bounds.spares > 0 && size == job.ledger.members.size() {
        // Those who stay keep their slots.
        let mut newcomers = kept.iter().copied().filter(|&machine| !job.ledger.members.has(machine));
        let successor =
            |machine| if kept.binary_search(&machine).is_ok() { Some(machine) } else { newcomers.next() };
        kept = job.ledger.members.machines().filter_map(successor).collect();
    }
    if job.ledger.attempts > 0 && size != job.ledger.members.size() {
        job.log(ctx, format!("the size goes from {} to {size}", job.ledger.members.size()));
    }
    machines.set_members(kept);
}

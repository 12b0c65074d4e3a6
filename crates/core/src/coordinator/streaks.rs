//! Machines that are the first cause again and again.

use paceline_model::{Blame, Failure, Ledger, Streak, limits};

use super::machines::{Machines, Mark};
use super::state::JobState;

/// Counts an attempt's first cause against the agent on whose machine it was.
pub(super) fn count(job: &JobState, machines: &Machines, ledger: &mut Ledger, cause: &Failure) {
    if cause.lets_trainers_save() {
        return;
    }
    let blamed = cause.machine.filter(|_| cause.kind.treatment().blames == Blame::Machine);
    let blamed = blamed.and_then(|machine| Some((machine, machines.get(machine)?.incarnation)));
    let is_blamed = |streak: &Streak| blamed == Some((streak.machine, streak.incarnation));
    let count = ledger
        .streaks
        .iter()
        .find(|streak| is_blamed(streak))
        .map_or(1, |streak| streak.count.saturating_add(1));
    let is_current = |streak: &Streak| {
        machines.get(streak.machine).is_none_or(|agent| agent.incarnation == streak.incarnation)
    };
    ledger.streaks.retain(|streak| !is_blamed(streak) && is_too_long(job, streak) && is_current(streak));
    ledger.streaks.extend(blamed.map(|(machine, incarnation)| Streak { machine, incarnation, count }));
    ledger.streaks.drain(..ledger.streaks.len().saturating_sub(limits::SUSPECTS));
}

fn is_too_long(job: &JobState, streak: &Streak) -> bool {
    job.shape.size.is_flexible() && job.policy.set_aside_after.is_some_and(|enough| streak.count >= enough)
}

/// How often in a row this agent's machine was the first cause, if that is too often.
pub(super) fn against(job: &JobState, machine: u32, incarnation: u64) -> Option<u32> {
    let streak = job
        .ledger
        .streaks
        .iter()
        .find(|streak| (streak.machine, streak.incarnation) == (machine, incarnation));
    streak.filter(|streak| is_too_long(job, streak)).map(|streak| streak.count)
}

/// Call it when the ledger's streaks have changed.
pub(super) fn mark_suspects(job: &JobState, machines: &mut Machines) {
    for &Streak { machine, .. } in &job.ledger.streaks {
        machines
            .update(machine, |agent| agent.is_suspect = against(job, machine, agent.incarnation).is_some());
    }
}

/// Better a doubtful machine than a wait for a new pod.
pub(super) fn are_excluded_needed(job: &JobState, machines: &Machines) -> bool {
    let awaited = if machines.skips_absent() { 0 } else { machines.count(Mark::Awaited) };
    let (size, others) = (job.shape.size, machines.count(Mark::Usable) + awaited);
    size.fit(others).is_none() && size.fit(others + machines.count(Mark::Excluded)).is_some()
}

//! Machines that are the first cause again and again, or were replaced for being slow.

use paceline_model::{Blame, Failure, Ledger, SetAside, SetAsideReason, Streak, limits, text};

use super::agent::Agent;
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
    let earlier = ledger.streaks.iter().find(|streak| is_blamed(streak));
    let count = earlier.map_or(1, |streak| streak.count.saturating_add(1));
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

/// What the ledger holds against this agent, if that is enough to set it aside.
pub(super) fn against(job: &JobState, machine: u32, incarnation: u64) -> Option<SetAside> {
    let streak = job.ledger.streaks.iter().find(|it| (it.machine, it.incarnation) == (machine, incarnation));
    if let Some(streak) = streak.filter(|streak| is_too_long(job, streak)) {
        let text = format!("was the first cause {} in a row", text::counted(streak.count, "time"));
        return Some(SetAside { reason: SetAsideReason::Failures, text });
    }
    let was_slow = job.ledger.replacements.iter().any(|it| it.incarnation == incarnation && !it.was_in_vain);
    was_slow
        .then(|| SetAside { reason: SetAsideReason::Failures, text: "was replaced as a straggler".into() })
}

/// Call it when the ledger has changed.
pub(super) fn mark_suspects(job: &JobState, machines: &mut Machines) {
    let was_replaced =
        |agent: &Agent| job.ledger.replacements.iter().any(|it| it.incarnation == agent.incarnation);
    let everyone = job.ledger.replacements.first().map(|_| machines.iter()).into_iter().flatten();
    let replaced =
        Vec::from_iter(everyone.filter(|(_, agent)| was_replaced(agent)).map(|(machine, _)| machine));
    for machine in job.ledger.streaks.iter().map(|streak| streak.machine).chain(replaced) {
        machines
            .update(machine, |agent| agent.is_suspect = against(job, machine, agent.incarnation).is_some());
    }
}

/// Better a doubtful machine than a wait for a new pod.
pub(super) fn are_excluded_needed(job: &JobState, machines: &Machines) -> bool {
    let awaited = if machines.skips_absent() { 0 } else { machines.count(Mark::Awaited) };
    let (size, others) = (job.bounds(), machines.count(Mark::Usable) + awaited);
    size.fit(others).is_none() && size.fit(others + machines.count(Mark::Excluded)).is_some()
}

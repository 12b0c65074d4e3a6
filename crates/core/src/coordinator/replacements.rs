//! When a slow machine, or one with a faulty GPU, hands over its slot. That costs no restart.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Replacement, limits, text};

use super::attempt::Attempt;
use super::machines::{Group, Machines, Mark};
use super::state::JobState;

/// An attempt does not wait for nvidia-smi. If bad news comes within this time, there is little work to lose.
const YOUNG: Duration = Duration::from_secs(60);
/// A slot that has gone this many steps without a straggler was cured by its new machine.
const CURED_AFTER_STEPS: u64 = 1000;

#[derive(Default)]
pub(super) struct Outcome {
    pub notice: Option<String>,
    pub cause: Option<Failure>,
}

pub(super) fn review(now: Instant, job: &JobState, machines: &Machines, attempt: &mut Attempt) -> Outcome {
    // An attempt in which a machine has finished is too near its end.
    if machines.count(Mark::Succeeded) > 0 || machines.count(Mark::Awaited) > 0 {
        return Outcome::default();
    }
    let (gpu, straggler) = (faulty_gpu(now, job, machines, attempt), straggler(job, machines, attempt));
    let cause = gpu.cause.or(straggler.cause).map(|cause| attempt.dated(now, cause));
    let notice = gpu.notice.into_iter().chain(straggler.notice).reduce(|a, b| format!("{a}; {b}"));
    Outcome { notice, cause }
}

fn faulty_gpu(now: Instant, job: &JobState, machines: &Machines, attempt: &mut Attempt) -> Outcome {
    let faulty = machines.group(Group::Faulty).iter();
    let faults = Vec::from_iter(
        faulty.filter_map(|&id| Some((id, machines.get(id)?.readings.health.gpu_fault.as_ref()?))),
    );
    let Some(&(machine, fault)) = faults.first() else { return Outcome::default() };
    let sound = machines.member_count() - faults.len() as u32 + machines.number_in(Group::Standby);
    let (can_do_without, is_young) = (job.bounds().fit(sound).is_some(), attempt.age(now) < YOUNG);
    if can_do_without && is_young {
        let cause = Failure::new(FailureKind::Replaced, Some(machine), fault);
        return Outcome { notice: None, cause: Some(cause) };
    }
    let outlook = if can_do_without {
        "it will be set aside after this attempt"
    } else {
        "it stays in use, because the job cannot run without it"
    };
    let node = text::on_node(machines.node_of(machine));
    let notice =
        attempt.gpu_warnings.insert(machine).then(|| format!("machine {machine}: {fault}; {outlook}{node}"));
    Outcome { notice, cause: None }
}

fn straggler(job: &JobState, machines: &Machines, attempt: &mut Attempt) -> Outcome {
    let made = attempt.pace.steps.map_or(0, |steps| steps.latest.saturating_sub(steps.first));
    let named = &attempt.stragglers.named;
    let slot_of = |machine| machines.slot(machine);
    let mut outcome = Outcome::default();
    for earlier in attempt.replacements.iter_mut().filter(|it| it.slot.is_some() && !it.was_in_vain) {
        if let Some(slow) = named.iter().find(|it| slot_of(it.straggler.machine) == earlier.slot) {
            earlier.was_in_vain = true;
            let rank = slow.straggler.rank;
            outcome.notice =
                Some(format!("rank {rank} is slow on another machine too, so it is not moved again"));
        } else if made >= CURED_AFTER_STEPS {
            earlier.slot = None;
        }
    }
    let is_untried = |machine| attempt.replacements.iter().all(|earlier| earlier.slot != slot_of(machine));
    let has_spare = machines.number_in(Group::Standby) > 0 && attempt.replacements.len() < limits::SUSPECTS;
    let slowest = named.iter().find(|it| it.is_replaceable && is_untried(it.straggler.machine));
    if let Some(slow) =
        slowest.map(|it| &it.straggler).filter(|_| job.policy.replaces_stragglers && has_spare)
        && let Some(agent) = machines.get(slow.machine)
    {
        let slot = slot_of(slow.machine);
        attempt.replacements.push(Replacement { slot, incarnation: agent.incarnation, was_in_vain: false });
        outcome.cause = Some(Failure::new(FailureKind::Replaced, Some(slow.machine), slow.in_words()));
    }
    outcome
}

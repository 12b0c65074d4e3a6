//! The order in which agents are let go, and how long a finished job is kept.

use std::time::{Duration, Instant};

use paceline_model::{FailureKind, Stage, limits};

use super::agent::Agent;
use super::machines::{Group, Machines, Mark};
use super::state::{JobState, Phase};

/// How long a finished job stays in the status and the metrics, for the last scrapes.
const RETENTION: Duration = Duration::from_secs(300);
/// For machines that the job did without. They may never come, as for want of a node.
const EXTRAS_LINGER: Duration = Duration::from_secs(5);

/// For a finished job: when it stops lingering, or after that is forgotten.
/// `latecomers` is until when pods that came after the end are waiting for a rerun.
pub(super) fn deadline(job: &JobState, machines: &Machines, latecomers: Option<Instant>) -> Instant {
    let only_extras_left = machines.count(Mark::InformedMember) == machines.member_count()
        && machines.count(Mark::Uninformed) == 0;
    let wait = match job.phase {
        Phase::Finished { lingering: true } if only_extras_left => EXTRAS_LINGER,
        Phase::Finished { lingering: true } => limits::LINGER.min(job.policy.join_timeout),
        // A pod may yet come for a machine that never had the verdict, and must not do the work again.
        _ if job.ledger.has_succeeded() && machines.count(Mark::Gone) < machines.len() => {
            let until = job.phase_since + RETENTION.max(job.policy.join_timeout);
            return latecomers.map_or(until, |latecomers| until.max(latecomers + RETENTION));
        }
        _ => RETENTION,
    };
    job.phase_since + wait
}

/// Whether there is no use in lingering.
pub(super) fn is_over(job: &JobState, machines: &Machines) -> bool {
    let host_goes = job.host.is_some() && machines.get(0).is_some_and(Agent::has_had_verdict);
    host_goes || are_all_told(job, machines)
}

fn are_all_told(job: &JobState, machines: &Machines) -> bool {
    // Pods that are yet to come should hear of a success, or they would wait for a job that is gone.
    // After a failure before the start, they are simply late.
    let cause = job.ledger.verdict.as_ref().and_then(|verdict| verdict.cause.as_ref());
    let expects_latecomers = cause.is_none_or(|cause| {
        job.ledger.attempts == 0 && !matches!(cause.kind, FailureKind::Absent | FailureKind::Cancelled)
    });
    if expects_latecomers {
        machines.count(Mark::Informed) == machines.len()
    } else {
        machines.count(Mark::Uninformed) == 0
    }
}

fn leader_has_verdict(machines: &Machines) -> bool {
    machines.get(0).is_some_and(|leader| leader.state.stage == Stage::Finished)
}

/// Whether some agents have only been waiting for the leader to get the verdict, which it now has.
pub(super) fn leader_frees_others(machines: &Machines) -> bool {
    // Only those are both informed and present, besides the leader.
    leader_has_verdict(machines) && machines.count(Mark::Present) - machines.count(Mark::Uninformed) > 1
}

/// Whether it stays to carry the verdict to any next coordinator. A host would be lost with this one, so a success has two.
fn is_witness(job: &JobState, machines: &Machines, machine: u32) -> bool {
    let second = machines.group(Group::Connected).range(1..).next();
    machine == 0 || (job.host.is_some() && job.ledger.has_succeeded() && second == Some(&machine))
}

pub(super) fn may_go(job: &JobState, machines: &Machines, machine: u32) -> bool {
    machines.get(machine).filter(|agent| agent.state.stage.is_idle()).is_some_and(|agent| match job.phase {
        Phase::Finished { lingering } => {
            agent.state.stage == Stage::Finished
                && (!lingering
                    || (agent.state.leaving && !job.is_host(machine))
                    || (!is_witness(job, machines, machine) && leader_has_verdict(machines)))
        }
        // A host stays until the others have the settled ledger to carry.
        Phase::Stopping { .. } if job.is_host(machine) => false,
        _ => agent.state.leaving,
    })
}

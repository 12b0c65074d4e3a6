//! Taking up a run from its agents: how long to wait for the rest, and what to do about a second group.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Hello, Ledger, limits};

use super::agent::Agent;
use super::budget;
use super::machines::{Machines, Mark};
use super::state::JobState;

pub(super) const MERGED: &str =
    "two groups of this job were training separately, so both stop and restart as one";

/// Until when machines that this coordinator never heard from may still be finding it.
pub(super) fn reconnects_end(job: &JobState, machines: &Machines) -> Option<Instant> {
    Some(job.recovered_at.filter(|_| machines.count(Mark::Awaited) > 0)? + limits::RECONNECT_WINDOW)
}

/// When the attempt's machines that have not come back are given up.
pub(super) fn deadline(job: &JobState, machines: &Machines) -> Option<Instant> {
    let end = reconnects_end(job, machines)?;
    let timeout = job.phase_since + job.policy.join_timeout;
    Some(if takes_absent_for_lost(job, machines) { end } else { end.max(timeout) })
}

/// Without their leader they have stopped their trainers. If that leader has been replaced they may be with
/// its successor, and the others look for that only between attempts.
pub(super) fn takes_absent_for_lost(job: &JobState, machines: &Machines) -> bool {
    job.host.is_some() || may_go_on_without_some(job, machines)
}

/// With none of the last attempt's machines in sight, they may well have finished the job.
pub(super) fn may_go_on_without_some(job: &JobState, machines: &Machines) -> bool {
    let is_in_sight = |machine| machines.get(machine).is_some();
    job.shape.size.is_flexible()
        && (job.ledger.attempts == 0 || job.ledger.members.machines().any(is_in_sight))
}

/// For an agent of a group that has been training apart from ours, each unaware of the other.
/// One whose id is taken is a rival, and not the rest of the job.
pub(super) fn machine_of_another_group(job: &JobState, machines: &Machines, hello: &Hello) -> Option<u32> {
    let (ours, theirs) = (&*job.ledger, &hello.ledger);
    let has_forked = ours.attempts == theirs.attempts && ours.members != theirs.members;
    let is_apart = job.shape.size.is_flexible()
        && job.shape == hello.shape
        && [ours, theirs].iter().all(|ledger| ledger.run.is_some() && ledger.verdict.is_none())
        && (!ours.is_same_job_as(theirs) || (has_forked && ours.merges <= theirs.merges));
    let is_free = |agent: &Agent| {
        agent.incarnation == hello.incarnation
            || (agent.lost && !agent.predecessors.contains(&hello.incarnation))
    };
    hello.machine.filter(|&machine| is_apart && machines.get(machine).is_none_or(is_free))
}

/// A ledger that is ahead of both, and has no open attempt, so that both groups stop. `age` is the job's.
pub(super) fn merged(ours: &Ledger, theirs: &Ledger, age: Duration) -> Ledger {
    let (higher, lower) = if theirs.attempts > ours.attempts { (theirs, ours) } else { (ours, theirs) };
    let mut ledger = Ledger {
        open: false,
        spent: higher.spent.max(lower.spent),
        restarts: higher.restarts.max(lower.restarts),
        merges: higher.merges.max(lower.merges).saturating_add(1),
        ..higher.clone()
    };
    ledger.learn_runs(lower);
    let lasted = ledger.account.spans.last().map(|span| age.saturating_sub(span.started));
    ledger.account.update(None, lasted);
    if higher.open {
        let cause = Failure::new(FailureKind::Resized, None, MERGED);
        budget::record(&mut ledger, cause.during(higher.attempt().unwrap_or(0), lasted.unwrap_or_default()));
    }
    ledger
}

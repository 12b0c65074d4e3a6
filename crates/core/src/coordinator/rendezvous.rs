//! Between attempts: when the next may start, and how long to wait for it.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, NO_REPLACEMENT, limits, text};

use super::agent::Agent;
use super::machines::{Group, Machines, Mark};
use super::state::JobState;
use super::{probes, recovery};

/// At the first start, pods come minutes apart for no worse reason than their images.
const LEAST_WAIT_BEFORE_A_SPARE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Rendezvous {
    /// Until when some machine is taken to be fetching its data.
    fetching_until: Option<Instant>,
    /// Since when there have been enough machines for a first attempt.
    quorum_since: Option<Instant>,
    /// The next attempt's machines are chosen, and are dialing each other or restoring a checkpoint.
    pub is_settled: bool,
}

impl Rendezvous {
    pub(super) fn observe(&mut self, agent: &Agent) {
        let next_report = agent.readings.fetched.map(|_| agent.heard + 2 * agent.heartbeat());
        self.fetching_until = self.fetching_until.max(next_report);
    }

    pub(super) fn next_deadline(
        &self,
        job: &JobState,
        machines: &Machines,
        earliest_start: Instant,
    ) -> Instant {
        match next_size(job, machines) {
            _ if self.is_settled => self.join_deadline(job, machines),
            Some(_) => earliest_start,
            None => self.patience_ends(job, machines).unwrap_or(self.join_deadline(job, machines)),
        }
    }

    /// A fetch has a deadline of its own, so the wait for the machines counts from its end.
    pub(super) fn join_deadline(&self, job: &JobState, machines: &Machines) -> Instant {
        if let Some(timeout) = wait_for_return(job, machines) {
            return job.phase_since + timeout;
        }
        self.fetching_until.map_or(job.phase_since, |until| until.max(job.phase_since))
            + job.policy.join_timeout
    }

    /// Notes when there were first enough machines, and in time stops waiting for the rest.
    pub(super) fn update_quorum(&mut self, now: Instant, job: &JobState, machines: &mut Machines) {
        let at_hand = ready_members(machines) + machines.number_in(Group::Standby);
        // Spares alone may be left over from a job that has ended.
        let is_enough = job.bounds().fit(at_hand).filter(|_| ready_members(machines) > 0);
        self.quorum_since = is_enough.map(|_| self.quorum_since.unwrap_or(now));
        if self.patience_ends(job, machines).is_some_and(|end| now >= end) {
            machines.set_skips_absent(true);
        }
    }

    fn patience_ends(&self, job: &JobState, machines: &Machines) -> Option<Instant> {
        let end = match job.recovered_at {
            Some(at) => at + limits::RECONNECT_WINDOW,
            None if job.ledger.attempts > 0 => return None,
            None if job.shape.size.is_elastic() => self.quorum_since? + job.policy.last_call,
            None => self.quorum_since? + job.policy.last_call.max(LEAST_WAIT_BEFORE_A_SPARE),
        };
        let can_run_out = !machines.skips_absent() && recovery::may_go_on_without_some(job, machines);
        can_run_out.then(|| end.min(self.join_deadline(job, machines)))
    }

    pub(super) fn begin_probes(&mut self, job: &JobState, machines: &mut Machines) {
        for (machine, peer) in probes::ring(job, machines) {
            machines.update(machine, |agent| agent.probe = Some(peer));
            self.is_settled = true;
        }
    }

    pub(super) fn settle(&mut self) {
        self.is_settled = true;
    }

    /// The agents stop dialing with their next order.
    pub(super) fn unsettle(&mut self, job: &JobState, machines: &mut Machines) {
        if std::mem::take(&mut self.is_settled) {
            machines.update_all(&job.ledger, |_, agent| agent.probe = None);
        }
    }

    /// The machines that hold up the start.
    pub(super) fn awaited(&self, machines: &Machines) -> Vec<u32> {
        let wanted = machines.wanted();
        let is_awaited = |&id: &u32| match machines.get(id) {
            Some(agent) if self.is_settled => agent.is_probing() || agent.is_restoring(),
            Some(agent) if !agent.lost && !agent.state.stage.is_idle() && !agent.is_stuck() => true,
            Some(agent) if agent.stream.is_some() && wanted.is_empty() => {
                agent.state.inventory.as_ref().is_some_and(|it| it.for_attempt <= agent.state.attempt)
            }
            _ => wanted.contains(&id),
        };
        (0..machines.len()).filter(is_awaited).collect()
    }
}

/// If too many machines are gone, and none will be replaced.
fn wait_for_return(job: &JobState, machines: &Machines) -> Option<Duration> {
    let gone = machines.count(Mark::Heard) - machines.count(Mark::Present);
    job.policy.return_timeout.filter(|_| job.bounds().fit(machines.len() - gone).is_none())
}

fn ready_members(machines: &Machines) -> u32 {
    machines.member_count() - machines.number_in(Group::Unready)
}

/// The size of the attempt that could start now.
pub(super) fn next_size(job: &JobState, machines: &Machines) -> Option<u32> {
    // An attempt would end with the coordinator's host, even if that has no part in it.
    let host_stays =
        job.host.is_none() || machines.get(0).is_some_and(|host| host.stream.is_some() && !host.is_leaving());
    let is_quiet = machines.count(Mark::Pending) == 0 && machines.count(Mark::Busy) == 0;
    job.bounds().fit(ready_members(machines)).filter(|_| host_stays && is_quiet)
}

/// The failed check that leaves the job too few machines.
pub(super) fn fatal_unfitness(job: &JobState, machines: &Machines) -> Option<Failure> {
    let fit = machines.len() - machines.number_in(Group::Unfit);
    let unfit = Some(machines.group(Group::Unfit)).filter(|_| job.bounds().fit(fit).is_none())?;
    // The job had got over those that have no slot.
    let latest = unfit.iter().find(|&&machine| machines.slot(machine).is_some()).or(unfit.first())?;
    machines.get(*latest)?.unfit(*latest)
}

pub(super) fn never_came(now: Instant, job: &JobState, machines: &Machines, absent: &[u32]) -> Failure {
    let who = text::numbered("machine", absent, absent.len());
    let waited = text::duration(now.saturating_duration_since(job.phase_since));
    let (what, hint) = if absent.iter().all(|&machine| machines.stream_of(machine).is_some()) {
        ("was connected but not ready after", "see its log; a long --setup needs a longer --join-timeout")
    } else if wait_for_return(job, machines).is_some() {
        ("did not come back within", NO_REPLACEMENT)
    } else {
        ("did not join within", "check that every pod is running and can reach the coordinator")
    };
    Failure::new(FailureKind::Absent, None, format!("{who} {what} {waited}")).with_hint(hint)
}

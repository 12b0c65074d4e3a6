//! Before the first attempt, each machine dials the next, so that a blocked path has a name.

use std::net::SocketAddr;

use paceline_model::{Failure, FailureKind, Peer};

use super::launch::check_addresses;
use super::machines::Machines;
use super::state::JobState;

/// Each machine that is to dial, and whom. In a ring every machine dials once and is dialed once.
pub(super) fn ring(job: &JobState, machines: &Machines) -> Vec<(u32, Peer)> {
    let members = machines.members();
    // The start has the better explanation for addresses that cannot work.
    if job.ledger.attempts > 0 || members.len() < 2 || check_addresses(machines, job.host_address()).is_err()
    {
        return Vec::new();
    }
    let as_peer = |machine| {
        let agent = machines.get(machine).filter(|agent| agent.readings.probe_port != 0)?;
        let address = SocketAddr::new(agent.address(job.host_address()), agent.readings.probe_port);
        Some(Peer { machine, address })
    };
    let pairs = members.iter().zip(members.iter().cycle().skip(1));
    pairs.filter_map(|(&machine, &next)| Some((as_peer(machine)?.machine, as_peer(next)?))).collect()
}

/// Once every machine has answered: the first failure, and the one machine that may account for them all.
pub(super) fn outcome(machines: &Machines) -> Option<(Failure, Option<u32>)> {
    let failed = Vec::from_iter(machines.iter().filter(|(_, agent)| agent.probed().flatten().is_some()));
    let pairs =
        Vec::from_iter(failed.iter().filter_map(|(machine, agent)| Some([agent.probe?.machine, *machine])));
    let mut common =
        pairs.first()?.iter().copied().filter(|machine| pairs.iter().all(|pair| pair.contains(machine)));
    // With one failure it is more often the machine that was dialed. That guess is made only once.
    let is_first_guess = machines.iter().all(|(_, agent)| agent.unreachable.is_none());
    let culprit = common.next().filter(|_| common.next().is_none() || (pairs.len() == 1 && is_first_guess));
    let &(machine, agent) = failed.first()?;
    let (Peer { machine: peer, address }, error) = (agent.probe?, agent.probed()??);
    let summary = format!("cannot reach machine {peer} at {address}: {error}");
    let hint = format!(
        "allow all TCP between the job's pods in any NetworkPolicy or firewall, and check that {} is machine {peer}'s \
             own address (--advertise); --reach-timeout off skips this check",
        address.ip()
    );
    Some((Failure::new(FailureKind::Check, Some(machine), summary).with_hint(&hint), culprit))
}

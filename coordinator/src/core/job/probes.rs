//! Before the first attempt, each machine dials the next, so that a blocked path has a name.

use std::net::SocketAddr;

use paceline_model::{Failure, FailureKind, Peer};

use super::Job;
use crate::core::Turn;
use crate::core::launch::check_addresses;

impl Job {
    /// In a ring every machine dials once and is dialed once.
    pub(super) fn begin_probes(&mut self, turn: &mut Turn) {
        let lineup = self.seats.lineup().to_vec();
        // The start has the better explanation for addresses that cannot work.
        if self.ledger.attempts > 0
            || lineup.len() < 2
            || check_addresses(&self.seats, self.host_address).is_err()
        {
            return;
        }
        for (&machine, &next) in lineup.iter().zip(lineup.iter().cycle().skip(1)) {
            let Some((peer, _)) = self.as_peer(next).zip(self.as_peer(machine)) else { continue };
            self.seats.update(machine, |holder| holder.probe = Some(peer));
            self.is_probing = true;
        }
        if self.is_probing {
            self.broadcast(turn);
        }
    }

    /// `None` for a machine that takes no part in probes.
    fn as_peer(&self, machine: u32) -> Option<Peer> {
        let holder = self.seats.get(machine).filter(|holder| holder.readings.probe_port != 0)?;
        Some(Peer {
            machine,
            address: SocketAddr::new(holder.address(self.host_address), holder.readings.probe_port),
        })
    }

    /// The agents stop dialing with their next order.
    pub(super) fn forget_probes(&mut self) {
        if std::mem::take(&mut self.is_probing) {
            self.seats.update_all(&self.ledger, |_, holder| holder.probe = None);
        }
    }

    pub(super) fn failed_probe(&self, machine: u32) -> Option<Failure> {
        let holder = self.seats.get(machine)?;
        let (Peer { machine: peer, address }, error) = (holder.probe?, holder.probed()??);
        let summary = format!("cannot reach machine {peer} at {address}: {error}");
        let hint = format!(
            "allow all TCP between the job's pods in any NetworkPolicy or firewall, and check that {} is machine {peer}'s \
             own address (--advertise); --reach-timeout off skips this check",
            address.ip()
        );
        Some(Failure::new(FailureKind::Check, Some(machine), summary).with_hint(&hint))
    }
}

//! The address and the ports that this machine offers to its peers.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use paceline_model::Readings;
use paceline_plan::config::Config;
use paceline_plan::identity::Meeting;
use paceline_support::port::Reservation;

use crate::link::probe::ProbePort;

const STORES_HELD: usize = 4;

pub(super) struct Ports {
    /// As given, or as last seen on the route to the coordinator.
    pub address: Option<IpAddr>,
    is_advertised: bool,
    /// The framework's own, if it has one.
    service: Option<u16>,
    /// Until the job's first attempt.
    pub probe: Option<ProbePort>,
    next_store: Reservation,
    /// Offered before, and perhaps in an assignment by now.
    earlier_stores: VecDeque<Reservation>,
}

impl Ports {
    pub(super) fn open(config: &Config) -> Result<Self, String> {
        Ok(Self {
            address: config.advertise.as_ref().map(|advertise| advertise.value),
            is_advertised: config.advertise.is_some(),
            service: config.needs.ports.first().copied(),
            probe: open_probe_port(config),
            next_store: Reservation::new().map_err(|error| format!("cannot reserve a port: {error}"))?,
            earlier_stores: VecDeque::new(),
        })
    }

    pub(super) fn connected_from(&mut self, address: Option<IpAddr>) {
        self.address = if self.is_advertised { self.address } else { address };
    }

    pub(super) fn renew_store(&mut self) {
        match Reservation::new() {
            Ok(next) => self.earlier_stores.push_front(std::mem::replace(&mut self.next_store, next)),
            Err(error) => {
                tracing::warn!("cannot reserve another port, so the next attempt reuses the last: {error}")
            }
        }
        self.earlier_stores.truncate(STORES_HELD);
    }

    pub(super) fn fill(&self, readings: &mut Readings) {
        (readings.address, readings.store_port) = (self.address, self.next_store.port);
        readings.service_port = self.service.unwrap_or(self.next_store.port);
        readings.probe_port = self.probe.as_ref().map_or(0, |probe| probe.port);
    }
}

/// Where the peers can reach this machine, and nowhere else. `None` if it has no peers.
pub(super) fn for_peers(config: &Config) -> Option<SocketAddr> {
    let address = match &config.identity.meeting {
        Meeting::Alone => return None,
        Meeting::Host(address) => Some(address.ip()),
        Meeting::Leader(target) | Meeting::Standalone(target) => target
            .is_loopback()
            .then(|| target.ip().filter(IpAddr::is_ipv6).unwrap_or(Ipv4Addr::LOCALHOST.into())),
    };
    let advertised = config.advertise.as_ref().map(|own| own.value);
    Some(SocketAddr::new(advertised.or(address).unwrap_or(Ipv6Addr::UNSPECIFIED.into()), 0))
}

fn open_probe_port(config: &Config) -> Option<ProbePort> {
    let is_wanted = config.reach_timeout.is_some() && !config.needs.has_given_ports;
    // An advertised address that is not ours fails the checks.
    ProbePort::open(for_peers(config).filter(|_| is_wanted)?).ok()
}

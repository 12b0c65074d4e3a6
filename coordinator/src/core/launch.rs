//! Ranks and addresses for one attempt.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use paceline_model::{Assignment, Failure, FailureKind};

use super::seats::Seats;

/// Fixed at the start, so that a machine that reconnects is told the same again.
pub(super) struct Launch {
    /// Slot 0's. The others differ in `places`.
    common: Assignment,
    /// Each slot's address and first rank.
    places: Vec<(IpAddr, u32)>,
}

pub(super) struct Terms {
    pub attempt: u32,
    pub max_restarts: u32,
    pub needs_roster: bool,
    /// Stands in for the address of a host that gave none.
    pub host_address: Option<IpAddr>,
}

impl Launch {
    /// Every member's seat must be held.
    pub(super) fn new(seats: &Seats, terms: &Terms) -> Result<Self, Box<Failure>> {
        check_addresses(seats, terms.host_address)?;
        let (mut places, mut roster, mut world_size) = (Vec::new(), Vec::new(), 0);
        let members = || seats.lineup().iter().filter_map(|&machine| seats.get(machine));
        for holder in members() {
            let address = holder.address(terms.host_address);
            places.push((address, world_size));
            roster
                .extend(terms.needs_roster.then_some(SocketAddr::new(address, holder.readings.service_port)));
            world_size += holder.trainers;
        }
        let address = places.first().map_or(Ipv4Addr::LOCALHOST.into(), |(address, _)| *address);
        let common = Assignment {
            attempt: terms.attempt,
            slot: 0,
            machines: seats.members(),
            first_rank: 0,
            world_size,
            max_restarts: terms.max_restarts,
            address,
            store: SocketAddr::new(address, members().next().map_or(0, |first| first.readings.store_port)),
            roster: Arc::from(roster),
        };
        Ok(Self { common, places })
    }

    pub(super) fn assignment(&self, slot: u32) -> Option<Assignment> {
        let &(address, first_rank) = self.places.get(slot as usize)?;
        Some(Assignment { slot, address, first_rank, ..self.common.clone() })
    }
}

pub(super) fn check_addresses(seats: &Seats, host_address: Option<IpAddr>) -> Result<(), Box<Failure>> {
    let address = |&machine: &u32| Some((machine, seats.get(machine)?.address(host_address)));
    let find = |loopback| {
        seats.lineup().iter().filter_map(address).find(|(_, address)| address.is_loopback() == loopback)
    };
    let (Some((local, loopback)), Some((remote, address))) = (find(true), find(false)) else {
        return Ok(());
    };
    let summary = format!("its address is {loopback}, which machine {remote} at {address} cannot reach");
    let hint = "set --advertise (or POD_IP) on that machine to an address that its peers can dial";
    Err(Failure::new(FailureKind::Check, Some(local), summary).with_hint(hint).into())
}

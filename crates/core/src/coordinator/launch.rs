//! Ranks and addresses for one attempt.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use paceline_model::{Assignment, Failure, FailureKind};

use super::machines::Machines;
use super::state::JobState;

/// Fixed at the start, so that a machine that reconnects is told the same again.
pub(super) struct Launch {
    /// Slot 0's. The others differ in `slots`.
    common: Assignment,
    slots: Vec<Slot>,
    /// How many ranks each has.
    roles: BTreeMap<u64, u32>,
}

#[derive(Clone, Copy)]
struct Slot {
    address: IpAddr,
    first_rank: u32,
    role: u64,
    role_first_rank: u32,
}

impl Launch {
    /// For the next attempt. Every member must have an agent.
    pub(super) fn new(job: &JobState, machines: &Machines) -> Result<Self, Box<Failure>> {
        check_addresses(machines, job.host_address())?;
        let (mut slots, mut roster, mut world_size) = (Vec::new(), Vec::new(), 0);
        let mut roles = BTreeMap::new();
        let members = || machines.members().iter().filter_map(|&machine| machines.get(machine));
        for agent in members() {
            let address = agent.address(job.host_address());
            let in_role = roles.entry(agent.role).or_default();
            slots.push(Slot { address, first_rank: world_size, role: agent.role, role_first_rank: *in_role });
            *in_role += agent.trainers;
            roster.extend(
                job.shape.needs_roster.then_some(SocketAddr::new(address, agent.readings.service_port)),
            );
            world_size += agent.trainers;
        }
        let address = slots.first().map_or(Ipv4Addr::LOCALHOST.into(), |slot| slot.address);
        let common = Assignment {
            attempt: job.ledger.attempts,
            slot: 0,
            machines: machines.member_count(),
            first_rank: 0,
            world_size,
            role_first_rank: 0,
            role_size: world_size,
            max_restarts: job.policy.max_restarts,
            address,
            store: SocketAddr::new(address, members().next().map_or(0, |first| first.readings.store_port)),
            roster: Arc::from(roster),
            resume_path: members().find_map(|agent| agent.state.inventory.as_ref()?.resume_path.clone()),
        };
        Ok(Self { common, slots, roles })
    }

    pub(super) fn assignment(&self, slot: u32) -> Option<Assignment> {
        let &Slot { address, first_rank, role, role_first_rank } = self.slots.get(slot as usize)?;
        let role_size = *self.roles.get(&role)?;
        Some(Assignment { slot, address, first_rank, role_first_rank, role_size, ..self.common.clone() })
    }
}

pub(super) fn check_addresses(machines: &Machines, host_address: Option<IpAddr>) -> Result<(), Box<Failure>> {
    let address = |&machine: &u32| Some((machine, machines.get(machine)?.address(host_address)));
    let find = |loopback| {
        machines.members().iter().filter_map(address).find(|(_, address)| address.is_loopback() == loopback)
    };
    let (Some((local, loopback)), Some((remote, address))) = (find(true), find(false)) else {
        return Ok(());
    };
    let summary = format!("its address is {loopback}, which machine {remote} at {address} cannot reach");
    let hint = "set --advertise (or POD_IP) on that machine to an address that its peers can dial";
    Err(Failure::new(FailureKind::Check, Some(local), summary).with_hint(hint).into())
}

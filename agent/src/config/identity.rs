//! Who am I, how many are we, and where do we meet.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use paceline_proto::{DEFAULT_PORT, limits, text};
use paceline_support::address::HostPort;
use paceline_support::parse;
use paceline_support::settings::{Reader, Sourced};

use super::options::{COORDINATOR, JOB, LEADER, MACHINE_ID, MACHINES};
use crate::platform;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Meeting {
    /// One machine, which opens no port.
    Alone,
    /// We are machine 0, and listen here.
    Host(SocketAddr),
    Leader(HostPort),
    Standalone(HostPort),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub job: String,
    pub machines: u32,
    /// Absent when the coordinator is to give out an id.
    pub machine: Option<u32>,
    pub meeting: Meeting,
    /// The platform, and where each value came from.
    pub provenance: String,
}

impl Identity {
    pub(super) fn read(reader: &mut Reader) -> Self {
        let mistakes_before = reader.mistakes_so_far();
        let host = |value: &str| HostPort::parse(value, DEFAULT_PORT);
        let job = reader.sourced(JOB, |name| text::check_job_name(name).map(|()| name.to_owned()));
        let machines = reader.sourced(MACHINES, parse::number(1..=limits::MACHINES));
        let machine = reader.sourced(MACHINE_ID, parse::number(0..=limits::MACHINES - 1));
        let (leader, coordinator) = (reader.sourced(LEADER, host), reader.sourced(COORDINATOR, host));

        let is_complete =
            machines.is_some() && machine.is_some() && (leader.is_some() || coordinator.is_some());
        let facts = match platform::detect(reader.env()) {
            Ok(facts) => facts,
            // Flags that say everything are the way past a platform that we cannot read.
            Err(_) if is_complete => platform::Facts::default(),
            Err(mistake) => {
                reader.mistake(mistake);
                platform::Facts::default()
            }
        };
        let job = job.or_else(|| facts.job_name(coordinator.is_some()));
        let (machines, machine) = (machines.or(facts.machines), machine.or(facts.machine));
        let leader = leader.or(facts.leader).filter(|_| coordinator.is_none());

        let size = machines.as_ref().map_or(1, |machines| machines.value);
        let id = machine.as_ref().map_or(0, |machine| machine.value);
        // A value that could not be read would only be reported again, as a missing one.
        if reader.mistakes_so_far() == mistakes_before {
            let (has_leader, has_coordinator) = (leader.is_some(), coordinator.is_some());
            let mistakes = [
                (
                    machines.is_none() && (id > 0 || has_leader),
                    "the job's size is not known: set --machines".into(),
                ),
                (
                    size > 1 && machine.is_none(),
                    "this machine's number is not known: set --machine-id".into(),
                ),
                (
                    id > 0 && !has_leader && !has_coordinator,
                    "machine 0's address is not known: set --leader (or --coordinator)".into(),
                ),
                (
                    has_coordinator && job.is_none(),
                    "a standalone coordinator tells jobs apart by name: set --job".into(),
                ),
                (
                    machines.is_some() && id >= size,
                    format!(
                        "the machine id is {}, but the job's size is {}, and ids start at 0",
                        show(&machine),
                        show(&machines)
                    ),
                ),
            ];
            mistakes
                .into_iter()
                .filter(|(applies, _)| *applies)
                .for_each(|(_, mistake)| reader.mistake(mistake));
        }

        let values = [
            job.as_ref().map(|job| format!("job {job}")),
            machine.as_ref().map(|machine| format!("machine {machine}")),
            Some(machines.as_ref().map_or("the only machine".into(), |machines| format!("size {machines}"))),
            leader.as_ref().map(|leader| format!("leader {leader}")),
            coordinator.as_ref().map(|coordinator| format!("coordinator {coordinator}")),
        ];
        let values = values.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let meeting = match (coordinator, leader) {
            (Some(coordinator), _) => Meeting::Standalone(coordinator.value),
            _ if size == 1 => Meeting::Alone,
            (None, Some(leader)) if id > 0 => Meeting::Leader(leader.value),
            (None, leader) => Meeting::Host(listen_address(leader.map(|leader| leader.value))),
        };
        Self {
            job: job.map_or("default".into(), |job| job.value),
            machines: size,
            machine: Some(id),
            meeting,
            provenance: format!("platform {}: {values}", facts.platform.unwrap_or("none")),
        }
    }
}

fn show(value: &Option<Sourced<u32>>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

/// Every address, unless the job is plainly all on this host.
fn listen_address(leader: Option<HostPort>) -> SocketAddr {
    match leader {
        Some(leader) if leader.is_loopback() => {
            (leader.ip().unwrap_or(Ipv4Addr::LOCALHOST.into()), leader.port).into()
        }
        leader => (Ipv6Addr::UNSPECIFIED, leader.map_or(DEFAULT_PORT, |leader| leader.port)).into(),
    }
}

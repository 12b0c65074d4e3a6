//! Who am I, how many are we, and where do we meet.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use paceline_model::{DEFAULT_PORT, Size, limits, text};

use crate::address::HostPort;
use crate::host::Host;
use crate::options::{CHILD_JOBS, COORDINATOR, JOB, LEADER, MACHINE_ID, SLICES};
use crate::parse;
use crate::platform::{self, Facts, NodeShare, Pod};
use crate::settings::{Reader, Sourced};
use crate::size::RequestedSize;

pub(crate) const DEFAULT_JOB: &str = "default";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Meeting {
    /// One machine, which opens no port.
    Alone,
    /// We are machine 0, and listen here.
    Host(SocketAddr),
    Leader(HostPort),
    Standalone(HostPort),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub job: String,
    pub size: Size,
    /// Absent when the coordinator is to give out an id.
    pub machine: Option<u32>,
    pub meeting: Meeting,
    /// The platform, and where each value came from.
    pub provenance: String,
    /// The platform's number of trainers.
    pub procs: Option<Sourced<String>>,
    pub node_share: Option<NodeShare>,
    /// All machines are the tasks of one `srun` or `mpirun`, so a lost one is never replaced.
    pub is_one_step: bool,
    /// The controller reruns any container that exits.
    pub is_rerun: bool,
}

/// Where to look for what the flags leave out.
pub(crate) enum Source {
    Platform {
        counts_evaluator: bool,
    },
    /// torchrun looks nowhere, and its machines need no id.
    Torchrun(Given),
}

/// What another launcher's command line says, which stands in for our own options.
#[derive(Clone, Default)]
pub(crate) struct Given {
    pub job: Option<Sourced<String>>,
    /// The least and the most.
    pub machines: Option<Sourced<(u32, u32)>>,
    pub machine: Option<Sourced<u32>>,
    pub leader: Option<Sourced<HostPort>>,
}

impl Identity {
    pub(crate) fn read(reader: &mut Reader, host: &Host, source: Source) -> Self {
        let mistakes_before = reader.mistakes_so_far();
        let address = |value: &str| HostPort::parse(value, DEFAULT_PORT);
        let given = if let Source::Torchrun(given) = &source { given.clone() } else { Given::default() };
        let job = given
            .job
            .or_else(|| reader.sourced(JOB, |name| text::check_job_name(name).map(|()| name.to_owned())));
        let requested = RequestedSize::read(reader, given.machines);
        let machine = given.machine.or_else(|| reader.sourced(MACHINE_ID, platform::machine_id));
        let leader = given.leader.or_else(|| reader.sourced(LEADER, address));
        let coordinator = reader.sourced(COORDINATOR, address);

        let given_size = requested.pods();
        let is_alone = given_size == Some(1) && machine.as_ref().is_none_or(|machine| machine.value == 0);
        let is_complete =
            given_size.is_some() && machine.is_some() && (leader.is_some() || coordinator.is_some());
        let mut passed_over = String::new();
        let mut facts = match source {
            Source::Torchrun(_) => Facts { platform: Some("torchrun"), ..Facts::default() },
            Source::Platform { counts_evaluator } => {
                let [child_jobs, slices] = [CHILD_JOBS, SLICES]
                    .map(|setting| reader.get(setting, parse::number(1..=limits::MACHINES)));
                let pod = Pod {
                    env: reader.env(),
                    host,
                    counts_evaluator,
                    machines: given_size,
                    child_jobs,
                    slices,
                };
                // Flags that say everything are the way past a platform that we cannot read.
                platform::detect(&pod).unwrap_or_else(|mistake| {
                    if !is_complete && !is_alone {
                        reader.mistake(mistake.clone());
                    }
                    passed_over = format!("; passed over: {}", mistake.lines().next().unwrap_or_default());
                    Facts::default()
                })
            }
        };
        let job = job.or_else(|| facts.job_name(coordinator.is_some()));
        let (bounds, origin) = requested.settle(reader, facts.machines.take(), facts.least_machines);
        let machines = origin.map(|origin| Sourced::new(bounds, origin));
        let machine = machine.or(facts.machine.take().filter(|_| !is_alone));
        let leader = leader.or(facts.leader.take()).filter(|_| coordinator.is_none());

        let size = bounds.pods();
        let id = machine.as_ref().map(|machine| machine.value).or((size == 1).then_some(0));
        // A value that could not be read would only be reported again, as a missing one.
        if reader.mistakes_so_far() == mistakes_before {
            let advised = |advice: &Option<String>| {
                advice.as_ref().map_or(String::new(), |advice| format!(", or {advice}"))
            };
            let is_one_of_many = id > Some(0) || leader.is_some() || facts.size_advice.is_some();
            if machines.is_none() && is_one_of_many {
                reader.mistake(format!(
                    "the job's size is not known: set --machines (1 to run alone){}",
                    advised(&facts.size_advice)
                ));
            }
            if id.is_none() && !matches!(source, Source::Torchrun(_)) {
                reader.mistake("this machine's number is not known: set --machine-id");
            }
            // Machine 0 could do without, but the others would never find it.
            let needs_leader = id != Some(0) || (size > 1 && facts.leader_advice.is_some());
            if needs_leader && leader.is_none() && coordinator.is_none() {
                reader.mistake(format!(
                    "machine 0's address is not known: set --leader (or --coordinator){}",
                    advised(&facts.leader_advice)
                ));
            }
            if coordinator.is_some() && job.is_none() {
                reader.mistake("a standalone coordinator tells jobs apart by name: set --job");
            }
            if let Some((machine, machines)) =
                machine.as_ref().zip(machines.as_ref()).filter(|_| id >= Some(size))
            {
                reader.mistake(format!(
                    "the machine id is {machine}, but the job's size is {machines}, and ids start at 0"
                ));
            }
        }

        let values = [
            job.as_ref().map(|job| format!("job {job}")),
            machine.as_ref().map(|machine| format!("machine {machine}")),
            Some(machines.as_ref().map_or("the only machine".into(), |machines| format!("size {machines}"))),
            leader.as_ref().filter(|_| size > 1).map(|leader| format!("leader {leader}")),
            coordinator.as_ref().map(|coordinator| format!("coordinator {coordinator}")),
        ];
        let values = values.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let meeting = match (coordinator, leader) {
            (Some(coordinator), _) => Meeting::Standalone(coordinator.value),
            _ if size == 1 => Meeting::Alone,
            (None, Some(leader)) if id != Some(0) => Meeting::Leader(leader.value),
            (None, leader) => Meeting::Host(listen_address(leader.map(|leader| leader.value).as_ref())),
        };
        Self {
            job: job.map_or(DEFAULT_JOB.into(), |job| job.value),
            size: bounds,
            machine: id,
            meeting,
            provenance: format!("platform {}: {values}{passed_over}", facts.platform.unwrap_or("none")),
            procs: facts.procs,
            // With spares, the nodes that train are not numbered as the scheduler numbers them.
            node_share: facts
                .node_share
                .map(|it| NodeShare { node: it.node.filter(|_| !bounds.is_flexible()), ..it }),
            is_one_step: platform::is_one_step(reader.env(), size),
            is_rerun: facts.reruns,
        }
    }
}

/// Every address, unless the job is plainly all on this host.
pub fn listen_address(leader: Option<&HostPort>) -> SocketAddr {
    match leader {
        Some(leader) if leader.is_loopback() => {
            (leader.ip().unwrap_or(Ipv4Addr::LOCALHOST.into()), leader.port).into()
        }
        leader => (Ipv6Addr::UNSPECIFIED, leader.map_or(DEFAULT_PORT, |leader| leader.port)).into(),
    }
}

//! `mpirun`, of Open MPI or of one that speaks PMI. Each of its processes is a machine.

use paceline_model::DEFAULT_PORT;

use super::{Facts, NodeShare, Pod, slurm, step_port};
use crate::address::HostPort;
use crate::settings::Sourced;

/// The rank and the size, in the job and then on the node.
const OPEN_MPI: [&str; 4] = [
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
];
const PMI: [&str; 4] = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
/// Where mpirun itself listens, up to Open MPI 4.
const MPIRUN: &str = "OMPI_MCA_orte_hnp_uri";

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    // srun speaks PMI too, and tells more.
    let is_srun = pod.env.get("PMI_SIZE") == pod.env.get("SLURM_STEP_NUM_TASKS");
    let [rank, size, place, sharers] = match pod.has(OPEN_MPI[0]) {
        true => OPEN_MPI,
        false if pod.has(PMI[0]) && !is_srun => PMI,
        false => return Ok(None),
    };
    let (machine, machines, sharers) = (pod.index(rank)?, pod.size(size)?, pod.size(sharers)?);
    let id = ["OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE", "SLURM_JOB_ID"].iter().find_map(|name| {
        let digest = |sum: u32, byte: u8| sum.wrapping_mul(31).wrapping_add(byte.into());
        Some(Sourced::new(pod.env.get(name)?.bytes().fold(0, digest), *name))
    });
    let port = id.as_ref().map_or(DEFAULT_PORT, |id| step_port(id.value.into()));
    let is_first = machine.as_ref().is_some_and(|machine| machine.value == 0);
    let leader = match (&sharers, &machines) {
        (Some(here), Some(all)) if here.value == all.value => {
            Some(Sourced::new(HostPort { host: "127.0.0.1".into(), port }, &*here.origin))
        }
        _ => first_host(pod, is_first, port)?,
    };
    let share = pod.index(place)?.zip(sharers).map(|(place, sharers)| NodeShare {
        place: place.value,
        sharers: sharers.value,
        node: None,
        has_own_gpus: false,
    });
    let facts = Facts {
        platform: Some("MPI"),
        job: id.map(|id| Sourced::new(format!("mpi-{}", id.value), id.origin)),
        machines,
        machine,
        leader,
        leader_advice: Some("have mpirun pass MASTER_ADDR, with the host of rank 0".into()),
        ..Facts::default()
    };
    Ok(Some(facts.sharing(share)))
}

/// No MPI tells where rank 0 is. It is usually on the first node, beside mpirun.
fn first_host(pod: &Pod, is_first: bool, port: u16) -> Result<Option<Sourced<HostPort>>, String> {
    let at = |host: &str| Ok(HostPort { port, ..HostPort::parse(host, port)? });
    if pod.has("MASTER_ADDR") {
        return pod.read("MASTER_ADDR", at);
    }
    if pod.has("SLURM_JOB_NODELIST") {
        return pod.read("SLURM_JOB_NODELIST", |list| at(&slurm::first_node(list)?));
    }
    // As in 1234.0;tcp://10.0.0.1,172.17.0.1:40000
    let address = pod.env.get(MPIRUN).and_then(|uri| uri.split_once("tcp://")?.1.split([',', ':']).next());
    let is_beside_mpirun = pod.env.get(MPIRUN) == pod.env.get("OMPI_MCA_orte_local_daemon_uri");
    let address = address.filter(|_| is_beside_mpirun || !is_first);
    address.map(|address| Ok(Sourced::new(at(address)?, MPIRUN))).transpose()
}

//! The variables of PJRT and of XRT. Whatever GKE or the user has set is kept.

use std::net::SocketAddr;

use super::{Access, Kind, LOCAL_SERVICE_PORT, Tpu};
use crate::address::HostPort;
use crate::launch::Launch;
use crate::process::Variables;
use crate::settings::Env;

const MESH_SERVICE_PORT: u16 = 8477;
const MESH_CONTROLLER_PORT: u16 = 8476;

impl Tpu {
    /// For a slice, and nothing otherwise.
    pub(crate) fn add_pjrt(&self, variables: &mut Variables, env: &Env, launch: &Launch) {
        let assignment = launch.assignment;
        let per_slice = (assignment.machines / self.slices.unwrap_or(1)).max(1);
        let (slice, by_slot) = (assignment.slot / per_slice, assignment.slot % per_slice);
        let (hosts, worker): (Vec<String>, _) = match (&self.access, launch.tpu) {
            (Access::Slice, _) => {
                let peers =
                    assignment.roster.iter().skip((slice * per_slice) as usize).take(per_slice as usize);
                (peers.map(|peer| peer.ip().to_string()).collect(), by_slot as usize)
            }
            // The API has the hosts in the order of their wiring.
            (Access::Named(_), Some(node)) if node.is_vm => {
                let own = node.endpoints.iter().position(|host| host.ip() == Some(assignment.address));
                (
                    node.endpoints.iter().map(|endpoint| endpoint.host.clone()).collect(),
                    own.unwrap_or(by_slot as usize),
                )
            }
            _ => return,
        };
        variables.offer(env, "PJRT_DEVICE", "TPU").offer(env, "TPU_WORKER_ID", worker).offer(
            env,
            "TPU_WORKER_HOSTNAMES",
            hosts.join(","),
        );
        if let Some(slices) = self.slices {
            variables
                .offer(env, "MEGASCALE_NUM_SLICES", slices)
                .offer(env, "MEGASCALE_SLICE_ID", slice)
                .offer(env, "MEGASCALE_COORDINATOR_ADDRESS", assignment.store.ip());
        }
    }

    /// For a TPU Node: where TensorFlow's resolver looks.
    pub(crate) fn add_resolver_name(&self, variables: &mut Variables, launch: &Launch) {
        if let Some(endpoints) = self.node_endpoints(launch) {
            let urls: Vec<_> = endpoints.iter().map(|endpoint| format!("grpc://{endpoint}")).collect();
            variables.set("TPU_NAME", urls.join(","));
        }
    }

    fn node_endpoints<'a>(&'a self, launch: &Launch<'a>) -> Option<&'a [HostPort]> {
        match &self.access {
            Access::Endpoints(endpoints) => Some(endpoints),
            Access::Named(_) => launch.tpu.filter(|node| !node.is_vm).map(|node| &*node.endpoints),
            _ => None,
        }
    }

    /// For a TPU Node or a TPU VM under XRT, and nothing otherwise.
    pub(crate) fn add_xrt(&self, variables: &mut Variables, env: &Env, launch: &Launch) {
        let assignment = launch.assignment;
        let (slot, leader, is_pod) = (assignment.slot, assignment.store.ip(), assignment.machines > 1);
        let (worker, endpoints): (_, Vec<String>) = match (&self.access, self.node_endpoints(launch)) {
            (_, Some(endpoints)) => ("tpu_worker", endpoints.iter().map(ToString::to_string).collect()),
            (Access::Local, _) if is_pod => (
                "localservice",
                assignment
                    .roster
                    .iter()
                    .map(|peer| SocketAddr::new(peer.ip(), LOCAL_SERVICE_PORT).to_string())
                    .collect(),
            ),
            (Access::Local, _) => ("localservice", vec![format!("localhost:{LOCAL_SERVICE_PORT}")]),
            _ => return,
        };
        let worker = if is_pod { format!("c_{worker}") } else { worker.into() };
        // The other hosts of a pod learn it from the mesh service.
        if slot == 0 {
            let entries =
                endpoints.iter().enumerate().map(|(task, endpoint)| format!("{worker};{task};{endpoint}"));
            variables.offer(env, "XRT_TPU_CONFIG", entries.collect::<Vec<_>>().join("|"));
        }
        let kind = self.kind.clone().or_else(|| Kind::parse(&launch.tpu?.accelerator).ok());
        let devices = kind.map_or(8, |kind| kind.devices_per_host());
        if is_pod || devices != 8 {
            variables.offer(env, "TPU_NUM_DEVICES", devices);
        }
        if is_pod {
            variables
                .offer(env, "XRT_LOCAL_WORKER", format!("{worker}:{slot}"))
                .offer(env, "XRT_MESH_SERVICE_ADDRESS", SocketAddr::new(leader, MESH_SERVICE_PORT))
                .offer(env, "XRT_SHARD_WORLD_SIZE", assignment.machines)
                .offer(env, "XRT_SHARD_ORDINAL", slot)
                .offer(env, "XLA_EMIT_STEPLOG", 1);
        }
        if self.needs_xrt_server(launch) {
            variables
                .offer(env, "TPUVM_MODE", 1)
                .offer(env, "CLOUD_TPU_TASK_ID", slot)
                .offer(env, "TPU_CHIPS_PER_HOST_BOUNDS", "2,2,1")
                .offer(env, "TPU_HOST_BOUNDS", self.host_bounds(assignment.machines).unwrap_or_default())
                .offer(env, "TPU_MESH_CONTROLLER_ADDRESS", SocketAddr::new(leader, MESH_CONTROLLER_PORT))
                .offer(env, "TPU_MESH_CONTROLLER_PORT", MESH_CONTROLLER_PORT);
        }
    }

    /// One TPU VM runs its server inside the trainer. The hosts of a pod each run one beside it.
    pub(crate) fn needs_xrt_server(&self, launch: &Launch) -> bool {
        matches!(self.access, Access::Local) && launch.assignment.machines > 1
    }
}

//! JAX, so that `jax.distributed.initialize()` needs no arguments.

use super::procs::{self, Procs};
use super::{Entry, Framework, Launch, Needs, Plan, ProcessPlan, Role, Variables, Workload};
use crate::identity::Identity;
use crate::options::{PROCS, TPUS};
use crate::settings::Reader;
use crate::tpu::Tpu;

/// TrainJob's JAX runtime sets the first variable, and a JAXJob the others.
pub(super) const ENTRY: Entry = Entry {
    name: "jax",
    section: None,
    settings: &[TPUS],
    is_implied: |reader| {
        let has = |name| reader.env().get(name).is_some();
        has("JAX_PROCESS_ID") || (has("PROCESS_ID") && has("COORDINATOR_ADDRESS"))
    },
    read,
};

struct Jax {
    trainers: u32,
    tpu: Option<Tpu>,
}

fn read(reader: &mut Reader, workload: &Workload, identity: &Identity) -> (Needs, Box<dyn Framework>) {
    let needs = match reader.get(PROCS, Procs::parse) {
        None | Some(Procs::Exactly(1)) => procs::one_process(workload),
        Some(procs) => procs.needs(workload),
    };
    let tpu = Tpu::read(reader, identity.size.most);
    let trainers = needs.trainers;
    (Tpu::add_needs(tpu.as_ref(), needs), Box::new(Jax { trainers, tpu }))
}

impl Framework for Jax {
    fn plan(&self, workload: &Workload, launch: &Launch) -> Plan {
        let (assignment, gpus) = (launch.assignment, workload.host.gpus.visible);
        Plan::of((0..self.trainers).map(|local| {
            let (rank, mut variables) = (assignment.first_rank + local, Variables::default());
            variables
                .set("JAX_COORDINATOR_ADDRESS", assignment.store)
                .set("JAX_NUM_PROCESSES", assignment.world_size)
                .set("JAX_PROCESS_ID", rank);
            self.tpu.iter().for_each(|tpu| tpu.add_pjrt(&mut variables, &workload.env, launch));
            // JAX reads only the first of its three variables. The rest it takes from a slice's own, or
            // from a scheduler that it knows, and Slurm is the one that takes nothing but variables.
            if variables.get("TPU_WORKER_ID").is_none() {
                variables
                    .offer(&workload.env, "SLURM_JOB_ID", 0)
                    .offer(&workload.env, "SLURM_STEP_NODELIST", assignment.store.ip())
                    .set("SLURM_NTASKS", assignment.world_size)
                    .set("SLURM_PROCID", rank)
                    .set("SLURM_LOCALID", local);
            }
            // Under Slurm it would keep to one GPU.
            if self.trainers == 1 && gpus > 0 {
                variables.offer(
                    &workload.env,
                    "JAX_LOCAL_DEVICE_IDS",
                    (0..gpus).map(|id| id.to_string()).collect::<Vec<_>>().join(","),
                );
            }
            ProcessPlan::new(Role::Trainer, rank, workload.command.clone(), variables)
        }))
    }
}

//! torch.distributed, with the variables that torchrun gives its workers.

use super::procs::{self, Procs};
use super::{Entry, Framework, Launch, Needs, Plan, ProcessPlan, Role, Variables, Workload};
use crate::identity::Identity;
use crate::options::PROCS;
use crate::settings::{Reader, Sourced};

pub(super) const ENTRY: Entry =
    Entry { name: "torch", section: None, settings: &[], is_implied: |_| true, read };

struct Torch {
    procs: u32,
}

fn read(reader: &mut Reader, workload: &Workload, identity: &Identity) -> (Needs, Box<dyn Framework>) {
    let given = reader.sourced(PROCS, Procs::parse);
    let default = match &identity.procs {
        _ if !workload.is_direct_python() || given.is_some() => Procs::Exactly(1),
        Some(Sourced { value, origin }) => Procs::parse(value).unwrap_or_else(|why| {
            reader.mistake(format!("{origin} is \"{value}\": {why}"));
            Procs::Auto
        }),
        None => Procs::Auto,
    };
    let mut needs = given.as_ref().map_or(default, |given| given.value).needs(workload);
    needs.warnings.extend(procs::idle_gpus(workload).filter(|_| given.is_none()));
    if let Some(launcher) = workload.launcher().filter(|_| needs.trainers > 1) {
        reader.mistake(format!(
            "{launcher} starts ranks of its own, so --procs would multiply them; run the script directly, or leave the number to {launcher}"
        ));
    }
    let torch = Torch { procs: needs.trainers };
    (needs, Box::new(torch))
}

impl Framework for Torch {
    fn plan(&self, workload: &Workload, launch: &Launch) -> Plan {
        let procs = self.procs;
        // A wrapper probably starts a rank on each GPU, and they all inherit its thread count.
        let ranks = if procs == 1 && !workload.is_direct_python() {
            workload.host.gpus.visible.max(1)
        } else {
            procs
        };
        let mut processes = trainers(workload, launch, procs, workload.host.cpus / ranks);
        if let [only] = processes.as_mut_slice() {
            for_nested_launcher(&mut only.variables, launch);
        }
        Plan::of(processes)
    }
}

pub(crate) fn trainers(workload: &Workload, launch: &Launch, procs: u32, threads: u32) -> Vec<ProcessPlan> {
    let (assignment, env) = (launch.assignment, &workload.env);
    let trainer = |local_rank| {
        let rank = assignment.first_rank + local_rank;
        let (on_node, ranks_on_node) =
            workload.node_share.map_or((local_rank, procs), |it| (it.place, it.sharers));
        let (node, nodes) =
            workload.node_share.and_then(|it| it.node).unwrap_or((assignment.slot, assignment.machines));
        let mut variables = Variables::default();
        variables
            .set("RANK", rank)
            .set("WORLD_SIZE", assignment.world_size)
            .set("LOCAL_RANK", on_node)
            .set("LOCAL_WORLD_SIZE", ranks_on_node)
            .set("GROUP_RANK", node)
            .set("GROUP_WORLD_SIZE", nodes)
            .set("ROLE_NAME", "default")
            .set("ROLE_RANK", assignment.role_first_rank + local_rank)
            .set("ROLE_WORLD_SIZE", assignment.role_size)
            .set("MASTER_ADDR", assignment.store.ip())
            .set("MASTER_PORT", assignment.store.port())
            .set("TORCHELASTIC_RUN_ID", launch.job)
            .set("TORCHELASTIC_RESTART_COUNT", assignment.attempt)
            .set("TORCHELASTIC_MAX_RESTARTS", assignment.max_restarts)
            // Rank 0 hosts the store, so each attempt has an empty one.
            .set("TORCHELASTIC_USE_AGENT_STORE", "False")
            .set("TORCHELASTIC_ERROR_FILE", launch.folder.join(format!("error-{local_rank}.json")).display())
            .set("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
            .offer(env, "TORCH_NCCL_ASYNC_ERROR_HANDLING", 1)
            .offer(env, "OMP_NUM_THREADS", threads.max(1));
        // Left alone, gloo listens wherever the host name resolves, which is often loopback.
        if let Some(interface) = launch.interface {
            variables.offer(env, "GLOO_SOCKET_IFNAME", interface);
        }
        ProcessPlan::new(Role::Trainer, rank, workload.trainer_command(on_node), variables)
    };
    (0..procs).map(trainer).collect()
}

/// torchrun takes its defaults from these, so a wrapper script that calls it needs no flags.
fn for_nested_launcher(variables: &mut Variables, Launch { assignment, job, .. }: &Launch) {
    variables
        .set("NODE_RANK", assignment.slot)
        .set("PET_NNODES", assignment.machines)
        .set("PET_NODE_RANK", assignment.slot)
        .set("PET_MASTER_ADDR", assignment.store.ip())
        .set("PET_MASTER_PORT", assignment.store.port())
        .set("PET_RDZV_ID", job)
        .set("PET_RDZV_BACKEND", "static")
        // The job restarts as a whole, through us.
        .set("PET_MAX_RESTARTS", 0)
        .unset("PET_RDZV_ENDPOINT")
        .unset("PET_RDZV_CONF")
        .unset("PET_STANDALONE");
}

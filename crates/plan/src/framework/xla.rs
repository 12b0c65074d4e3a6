//! torch_xla: one process on each host, which spawns one for each core.

use super::{Entry, Framework, Launch, Needs, Plan, ProcessPlan, Role, Variables, Workload, procs};
use crate::identity::Identity;
use crate::options::TPUS;
use crate::settings::Reader;
use crate::tpu::{self, Tpu};

pub(super) const ENTRY: Entry =
    Entry { name: "xla", section: None, settings: &[TPUS], is_implied: Tpu::is_asked_for, read };

/// With these, as a PyTorchJob sets them, torch_xla and fairseq take the spawning to be done.
const SPAWNED_ALREADY: [&str; 5] =
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"];

struct Xla {
    tpu: Tpu,
}

fn read(reader: &mut Reader, _: &Workload, identity: &Identity) -> (Needs, Box<dyn Framework>) {
    procs::only_one(reader, ENTRY.name);
    let tpu = Tpu::read(reader, identity.size.most).unwrap_or_default();
    (Tpu::add_needs(Some(&tpu), Needs { trainers: 1, ..Needs::default() }), Box::new(Xla { tpu }))
}

impl Framework for Xla {
    fn plan(&self, workload: &Workload, launch: &Launch) -> Plan {
        let (slot, mut variables) = (launch.assignment.slot, Variables::default());
        SPAWNED_ALREADY.iter().for_each(|name| _ = variables.unset(name));
        self.tpu.add_pjrt(&mut variables, &workload.env, launch);
        self.tpu.add_xrt(&mut variables, &workload.env, launch);
        let server = self.tpu.needs_xrt_server(launch).then(|| {
            let arguments =
                ["-m", "torch_xla.core.xrt_run_server", "--port", &tpu::LOCAL_SERVICE_PORT.to_string()]
                    .map(Into::into);
            ProcessPlan::new(
                Role::Service("xrt"),
                slot,
                [workload.python()].into_iter().chain(arguments).collect(),
                variables.clone(),
            )
        });
        let overridden = variables
            .get("XRT_LOCAL_WORKER")
            .or(variables.get("XRT_TPU_CONFIG"))
            .and(workload.env.get("PJRT_DEVICE"));
        Plan {
            warnings: overridden
                .map(|device| {
                    format!("PJRT_DEVICE is {device}, so torch_xla will pass over the XRT variables")
                })
                .into_iter()
                .collect(),
            ..Plan::of(server.into_iter().chain([ProcessPlan::new(
                Role::Trainer,
                slot,
                workload.command.clone(),
                variables,
            )]))
        }
    }
}

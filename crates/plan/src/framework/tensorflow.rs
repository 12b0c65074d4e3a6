//! TensorFlow: one process on each machine, told its place by TF_CONFIG.

use paceline_model::limits;
use serde_json::json;

use super::{Entry, Framework, Launch, Needs, Plan, ProcessPlan, Role, Variables, Workload, procs};
use crate::identity::Identity;
use crate::options::{PS, TPUS};
use crate::parse;
use crate::platform::tfjob::TfConfig;
use crate::settings::Reader;
use crate::tpu::Tpu;

pub(super) const ENTRY: Entry =
    Entry { name: "tensorflow", section: None, settings: &[&[PS], TPUS], is_implied, read };

struct TensorFlow {
    task: Task,
    /// How many of each type, in the order of the machines. Empty when TF_CONFIG is given.
    generated: Vec<(&'static str, u32)>,
    corrected: Option<String>,
    tpu: Option<Tpu>,
}

#[derive(Clone, Copy)]
struct Task {
    kind: &'static str,
    index: u32,
    role: Role,
}

impl Task {
    fn new(kind: &'static str, index: u32, has: impl Fn(&str) -> bool) -> Self {
        // Under a chief with parameter servers, TensorFlow 2's workers serve for ever.
        let serves = matches!(kind, "ps" | "evaluator") || (kind == "worker" && has("chief") && has("ps"));
        Self { kind, index, role: if serves { Role::Service(kind) } else { Role::Trainer } }
    }
}

fn is_implied(reader: &Reader) -> bool {
    reader.has(PS)
        || TfConfig::read(reader.env())
            .ok()
            .flatten()
            .is_some_and(|config| config.has("ps") && config.types() > 1)
}

fn read(reader: &mut Reader, workload: &Workload, identity: &Identity) -> (Needs, Box<dyn Framework>) {
    procs::only_one(reader, ENTRY.name);
    let ps = reader.value(PS, parse::number(0..=limits::MACHINES));
    // Generating another in its place would silently change the machines' roles.
    let given = TfConfig::read(reader.env()).map_err(|mistake| reader.mistake(mistake)).ok().flatten();
    let (task, generated) = match &given {
        Some(config) => {
            if reader.has(PS) {
                reader.mistake(
                    "TF_CONFIG already says which machines are parameter servers, so leave out --ps",
                );
            } else if !["chief", "master", "worker"].iter().any(|kind| config.has(kind)) {
                reader
                    .mistake("TF_CONFIG has no chief and no worker, so under tensorflow nothing would train");
            }
            let task = Task::new(config.task_type, config.index as u32, |kind| config.has(kind));
            // An evaluator that the cluster does not list is a job of its own, with nobody to serve.
            (
                Task { role: if identity.size.most == 1 { Role::Trainer } else { task.role }, ..task },
                Vec::new(),
            )
        }
        None => {
            if ps >= identity.size.most {
                reader.mistake(format!(
                    "--ps {ps} leaves none of the {} machines to train",
                    identity.size.most
                ));
            }
            let others = identity.size.most.saturating_sub(ps);
            let chiefs = u32::from(ps > 0 && others > 1);
            let cluster: Vec<_> = [("chief", chiefs), ("worker", others - chiefs), ("ps", ps)]
                .into_iter()
                .filter(|(_, count)| *count > 0)
                .collect();
            let mut tasks =
                cluster.iter().flat_map(|&(kind, count)| (0..count).map(move |index| (kind, index)));
            let (kind, index) = tasks.nth(identity.machine.unwrap_or(0) as usize).unwrap_or(("worker", 0));
            (Task::new(kind, index, |kind| cluster.iter().any(|(other, _)| *other == kind)), cluster)
        }
    };
    let tpu = Tpu::read_for_tensorflow(reader, identity.size.most);
    let needs = Needs {
        trainers: u32::from(task.role == Role::Trainer),
        settings: vec![("--ps", ps.to_string())],
        roster: !generated.is_empty(),
        has_given_ports: generated.is_empty(),
        fixed_slots: match (generated.is_empty(), ps) {
            (true, _) => Some("TF_CONFIG gives each pod its task"),
            (_, 1..) => Some("with --ps each machine has a role of its own"),
            _ => None,
        },
        ..procs::one_process(workload)
    };
    let corrected = given.and_then(|config| config.corrected);
    (Tpu::add_needs(tpu.as_ref(), needs), Box::new(TensorFlow { task, generated, corrected, tpu }))
}

impl Framework for TensorFlow {
    fn plan(&self, workload: &Workload, launch: &Launch) -> Plan {
        let (Task { kind, index, role }, mut variables) = (self.task, Variables::default());
        // Where all are workers, both may change from attempt to attempt.
        let (generated, index) = match &*self.generated {
            [(kind, _)] => (vec![(*kind, launch.assignment.machines)], launch.assignment.slot),
            given => (given.to_vec(), index),
        };
        if !generated.is_empty() {
            let mut peers = launch.assignment.roster.iter().map(ToString::to_string);
            let hosts = |&(kind, count): &(&str, u32)| {
                (kind.to_owned(), peers.by_ref().take(count as usize).collect())
            };
            let cluster: serde_json::Map<_, _> = generated.iter().map(hosts).collect();
            variables.set("TF_CONFIG", json!({"cluster": cluster, "task": {"type": kind, "index": index}}));
        }
        if let Some(corrected) = &self.corrected {
            variables.set("TF_CONFIG", corrected);
        }
        if let Some(tpu) = &self.tpu {
            tpu.add_pjrt(&mut variables, &workload.env, launch);
            tpu.add_resolver_name(&mut variables, launch);
        }
        let rank = if role == Role::Trainer { launch.assignment.first_rank } else { index };
        Plan::of([ProcessPlan::new(role, rank, workload.command.clone(), variables)])
    }
}

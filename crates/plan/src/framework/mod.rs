//! A framework turns an assignment into a plan. It reads no file and starts no process.

pub(crate) mod dgl;
mod jax;
mod procs;
mod tensorflow;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod torch;
mod xla;

use crate::identity::Identity;
use crate::launch::{Launch, Needs};
use crate::options::FRAMEWORK;
use crate::parse;
use crate::process::{HEARTBEAT_VARIABLE, Plan, ProcessPlan, Role, Variables};
use crate::settings::{Reader, Setting};
use crate::workload::Workload;

/// A heading in `--help`, and the options under it.
type Section = (&'static str, &'static [Setting]);

type Read = fn(&mut Reader, &Workload, &Identity) -> (Needs, Box<dyn Framework>);

pub(crate) struct Entry {
    pub name: &'static str,
    /// The options that its own file declares.
    section: Option<Section>,
    /// Those that it reads of the options that not every framework does.
    settings: &'static [&'static [Setting]],
    /// Whether the settings call for this framework.
    is_implied: fn(&Reader) -> bool,
    pub read: Read,
}

/// The first that is implied is the default.
const FRAMEWORKS: &[Entry] = &[dgl::ENTRY, tensorflow::ENTRY, jax::ENTRY, xla::ENTRY, torch::ENTRY];

pub(crate) trait Framework {
    /// The framework's own files, processes and variables. [`plan`] adds what all share.
    fn plan(&self, workload: &Workload, launch: &Launch) -> Plan;
}

pub(crate) fn names() -> String {
    Vec::from_iter(FRAMEWORKS.iter().map(|entry| entry.name)).join(", ")
}

pub(crate) fn sections() -> impl Iterator<Item = Section> {
    FRAMEWORKS.iter().filter_map(|entry| entry.section)
}

pub(crate) fn plan(framework: &dyn Framework, workload: &Workload, launch: &Launch) -> Plan {
    let mut plan = framework.plan(workload, launch);
    let assignment = launch.assignment;
    let is_for_torch = plan.processes.iter().any(|process| process.variables.get("WORLD_SIZE").is_some());
    plan.world_size = is_for_torch.then_some(assignment.world_size);
    for ProcessPlan { role, rank, command, variables, .. } in &mut plan.processes {
        variables
            .set("MACHINE_ID", assignment.slot)
            .set("NUM_MACHINES", assignment.machines)
            .set("MASTER_ADDRESS", assignment.store.ip())
            .set("PACELINE_ATTEMPT", assignment.attempt)
            .set("PYTHONUNBUFFERED", 1);
        if *role == Role::Trainer {
            let file = format!("heartbeat-{}", rank.saturating_sub(assignment.first_rank));
            variables.set(HEARTBEAT_VARIABLE, launch.folder.join(file).display());
        }
        *command = command.iter().map(|argument| variables.expand(argument)).collect();
    }
    plan
}

impl Entry {
    pub(crate) fn choose(reader: &mut Reader) -> &'static Self {
        let names: Vec<_> = FRAMEWORKS.iter().map(|entry| (entry.name, entry)).collect();
        let chosen = reader.get(FRAMEWORK, |name| parse::choice(&names, name));
        let entry = chosen
            .or_else(|| FRAMEWORKS.iter().find(|entry| (entry.is_implied)(reader)))
            .unwrap_or(&torch::ENTRY);
        for setting in FRAMEWORKS.iter().flat_map(Self::own_settings) {
            if reader.has_flag(*setting) && entry.own_settings().all(|own| own.name != setting.name) {
                reader
                    .mistake(format!("--{} has no meaning under the framework {}", setting.name, entry.name));
            }
        }
        entry
    }

    fn own_settings(&self) -> impl Iterator<Item = &'static Setting> + use<> {
        self.settings.iter().copied().chain(self.section.map(|(_, own)| own)).flatten()
    }

    pub(crate) fn has_evaluator(&self) -> bool {
        self.name == tensorflow::ENTRY.name
    }
}

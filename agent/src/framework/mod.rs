//! A framework turns an assignment into a plan. It reads no file and starts no process.

mod dgl;
mod jax;
mod plan;
mod procs;
pub(crate) mod python;
mod tensorflow;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod torch;
mod workload;
mod xla;

use std::path::{Path, PathBuf};

use paceline_model::Assignment;
use paceline_support::parse;
use paceline_support::settings::{Reader, Setting};
pub(crate) use plan::{Destination, HEARTBEAT_FILE, Plan, ProcessPlan, Role, Variables};
pub(crate) use workload::{Workload, shell};

use crate::bucket::Location;
use crate::config::Identity;
use crate::config::options::FRAMEWORK;
use crate::tpu;

pub(crate) struct Entry {
    pub name: &'static str,
    /// The options that it reads, beside those of every framework.
    settings: &'static [&'static [Setting]],
    /// Whether the settings call for this framework.
    is_implied: fn(&Reader) -> bool,
    pub read: fn(&mut Reader, &Workload, &Identity) -> Box<dyn Framework>,
}

/// The first that is implied is the default.
const FRAMEWORKS: &[Entry] = &[dgl::ENTRY, tensorflow::ENTRY, jax::ENTRY, xla::ENTRY, torch::ENTRY];

pub(crate) trait Framework {
    fn needs(&self) -> Needs;

    /// The framework's own files, processes and variables. [`Plan::new`] adds what all share.
    fn plan(&self, workload: &Workload, launch: &Launch) -> Plan;
}

/// What a framework asks of the job and of this machine.
#[derive(Clone, Debug, Default)]
pub(crate) struct Needs {
    pub trainers: u32,
    /// Settings that every machine must agree on.
    pub terms: Vec<(&'static str, String)>,
    /// Why the size cannot change.
    pub fixed_size: Option<&'static str>,
    /// Why no machine can take another's slot.
    pub fixed_places: Option<&'static str>,
    /// Its peers dial only ports that the user has named, so others may well be closed.
    pub has_given_ports: bool,
    /// It needs every machine's address.
    pub roster: bool,
    /// The ports that this machine's services listen on. The first is in the roster, and with none
    /// a free one is.
    pub ports: Vec<u16>,
    /// The address must be the first IPv4 address of an interface.
    pub primary_ipv4: bool,
    pub partition: Option<Partition>,
    /// A TPU to ask the API about before each attempt.
    pub tpu: Option<tpu::Lookup>,
    /// What is wrong with this machine in particular. It fails the checks.
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

/// DGL's partition JSON.
#[derive(Clone, Debug)]
pub(crate) enum Partition {
    Local(PathBuf),
    Remote(Location),
}

/// Everything about one attempt on this machine.
pub(crate) struct Launch<'a> {
    pub assignment: &'a Assignment,
    pub job: &'a str,
    /// The network interface that has the assignment's address.
    pub interface: Option<&'a str>,
    /// For generated files.
    pub folder: &'a Path,
    pub stage_dir: &'a Path,
    /// The API's answer, if the framework asked for one.
    pub tpu: Option<&'a tpu::Node>,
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
        self.settings.iter().copied().flatten()
    }

    pub(crate) fn has_evaluator(&self) -> bool {
        self.name == tensorflow::ENTRY.name
    }
}

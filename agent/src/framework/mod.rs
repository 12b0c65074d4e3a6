//! A framework turns an assignment into a plan. It reads no file and starts no process.

mod dgl;
mod plan;
#[cfg(test)]
mod tests;
mod torch;
mod workload;

use std::path::{Path, PathBuf};

use paceline_proto::{Assignment, limits};
use paceline_support::parse;
use paceline_support::settings::Reader;

use crate::config::options::FRAMEWORK;
pub(crate) use plan::{Plan, ProcessPlan, Role, Variables};
pub(crate) use workload::{Workload, shell};

struct Entry {
    name: &'static str,
    /// Whether the settings call for this framework.
    is_implied: fn(&Reader) -> bool,
    read: fn(&mut Reader, &Workload) -> Box<dyn Framework>,
}

/// The first that is implied is the default.
const FRAMEWORKS: &[Entry] = &[dgl::ENTRY, torch::ENTRY];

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
    /// It needs every machine's address.
    pub roster: bool,
    /// The ports that this machine's services listen on. The first is in the roster.
    pub ports: Vec<u16>,
    /// The address must be the first IPv4 address of an interface.
    pub primary_ipv4: bool,
    pub partition: Option<PathBuf>,
}

/// Everything about one attempt on this machine.
pub(crate) struct Launch<'a> {
    pub assignment: &'a Assignment,
    pub job: &'a str,
    /// The network interface that has the assignment's address.
    pub interface: Option<&'a str>,
    /// For generated files. It is empty at the start of each attempt.
    pub folder: &'a Path,
}

pub(crate) fn read(reader: &mut Reader, workload: &Workload) -> (&'static str, Box<dyn Framework>) {
    let names: Vec<_> = FRAMEWORKS.iter().map(|entry| (entry.name, entry)).collect();
    let chosen = reader.get(FRAMEWORK, |name| parse::choice(&names, name));
    let entry = chosen
        .or_else(|| FRAMEWORKS.iter().find(|entry| (entry.is_implied)(reader)))
        .unwrap_or(&torch::ENTRY);
    (entry.name, (entry.read)(reader, workload))
}

/// A number of trainers, or `auto`.
fn procs(workload: &Workload) -> impl Fn(&str) -> Result<u32, String> + use<> {
    let auto = workload.host.gpus.max(1);
    move |value| match value.to_ascii_lowercase().as_str() {
        "auto" => Ok(auto),
        _ => parse::number(1..=limits::PROCESSES)(value).map_err(|why| format!("{why}, or auto")),
    }
}

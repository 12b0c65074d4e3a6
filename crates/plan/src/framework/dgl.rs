//! DistDGL: graph servers beside torch trainers.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

use paceline_model::limits;

use super::procs::Procs;
use super::{Entry, Framework, Launch, Needs, Plan, ProcessPlan, Role, Variables, Workload, torch};
use crate::identity::Identity;
use crate::launch::Partition;
use crate::location::Location;
use crate::options::PROCS;
use crate::settings::Reader;
use crate::workload::shell;
use crate::{parse, settings};

settings!(pub(crate) DGL {
    PART_CONFIG: "part-config" "FILE|URL", "The partition JSON; from a URL, each machine fetches its own part [default: DGL_CONF_PATH]";
    SERVERS: "servers" "N", "Graph servers on each machine [default: DGL_NUM_SERVER, else 1]";
    SAMPLERS: "samplers" "N", "Samplers for each trainer [default: DGL_NUM_SAMPLER, else 0]";
    SERVER_THREADS: "server-threads" "N" = "1", "OMP_NUM_THREADS for each server, whatever the trainers have";
    SERVER_COMMAND: "server-command" "COMMAND", "A shell command for the servers [default: the trainers' command]";
    DGL_PORT_BASE: "dgl-port-base" "PORT" = "30050", "The first server's port; the others follow it";
});

pub(super) const ENTRY: Entry =
    Entry { name: "dgl", section: Some(("DGL", DGL)), settings: &[], is_implied, read };

struct Dgl {
    /// Absent when we start no process, for a script that sets it later.
    partition: Option<Partition>,
    trainers: u32,
    servers: u32,
    samplers: u32,
    server_threads: u32,
    server_command: Option<String>,
    first_port: u16,
}

fn is_implied(reader: &Reader) -> bool {
    let variables = ["DGL_CONF_PATH", "DGL_NUM_SERVER", "DGL_NUM_SAMPLER", "DGL_NUM_TRAINER"];
    DGL.iter().any(|&setting| reader.has(setting))
        || variables.iter().any(|name| reader.env().get(name).is_some())
}

fn read(reader: &mut Reader, workload: &Workload, _: &Identity) -> (Needs, Box<dyn Framework>) {
    // Relative to where the processes will run.
    let path = |path: &str| match path.contains("://") {
        true => Location::parse(path).map(Partition::Remote),
        false => std::path::absolute(workload.workdir.clone().unwrap_or_default().join(path))
            .map(Partition::Local)
            .map_err(|error| error.to_string()),
    };
    let partition = reader.or_variable(PART_CONFIG, "DGL_CONF_PATH", path);
    if !reader.has(PART_CONFIG) && reader.env().get("DGL_CONF_PATH").is_none() && !workload.command.is_empty()
    {
        reader.mistake("DGL needs the partition JSON: set --part-config or DGL_CONF_PATH");
    }
    if let Some(launcher) = workload.launcher() {
        reader.mistake(format!("under DGL the agent starts the trainers, so leave out {launcher} and give the script's own command"));
    }
    let trainers = reader.or_variable(PROCS, "DGL_NUM_TRAINER", Procs::parse);
    let fit = trainers.map_or(Procs::Exactly(1), |trainers| trainers.value).needs(workload);
    let servers = reader.or_variable(SERVERS, "DGL_NUM_SERVER", parse::number(1..=limits::PROCESSES));
    let samplers = reader.or_variable(SAMPLERS, "DGL_NUM_SAMPLER", parse::number(0..=limits::PROCESSES));
    let dgl = Dgl {
        partition: partition.map(|partition| partition.value),
        trainers: fit.trainers,
        servers: servers.map_or(1, |servers| servers.value),
        samplers: samplers.map_or(0, |samplers| samplers.value),
        server_threads: reader.value(SERVER_THREADS, parse::number(1..=4096)),
        server_command: reader.get(SERVER_COMMAND, parse::text),
        first_port: reader.value(DGL_PORT_BASE, parse::port),
    };
    let needs = dgl.needs(fit);
    if needs.ports.len() < dgl.servers as usize {
        reader
            .mistake(format!("{} servers do not fit between port {} and 65535", dgl.servers, dgl.first_port));
    }
    (needs, Box::new(dgl))
}

impl Dgl {
    fn needs(&self, fit: Needs) -> Needs {
        let settings = [
            ("--procs (DGL_NUM_TRAINER)", self.trainers),
            ("--servers (DGL_NUM_SERVER)", self.servers),
            ("--samplers (DGL_NUM_SAMPLER)", self.samplers),
        ];
        Needs {
            settings: settings.map(|(name, value)| (name, value.to_string())).into(),
            fixed_size: Some("DGL has one machine for each part of the graph"),
            roster: true,
            ports: (self.first_port..=u16::MAX).take(self.servers as usize).collect(),
            primary_ipv4: true,
            own_shm: true,
            partition: self.partition.clone(),
            ..fit
        }
    }
}

impl Framework for Dgl {
    fn plan(&self, workload: &Workload, launch: &Launch) -> Plan {
        let (assignment, env) = (launch.assignment, &workload.env);
        let ip_config = launch.folder.join("ip_config.txt");
        let partition = self.partition.as_ref().map(|partition| partition.path(launch.stage_dir));
        let add_shared = |variables: &mut Variables| {
            variables
                .set("DGL_DIST_MODE", "distributed")
                .set("DGL_IP_CONFIG", ip_config.display())
                .set("DGL_NUM_SERVER", self.servers)
                .set("DGL_NUM_TRAINER", self.trainers)
                .set("DGL_NUM_SAMPLER", self.samplers)
                // Every sampler is a client too.
                .set("DGL_NUM_CLIENT", u64::from(assignment.world_size) * u64::from(1 + self.samplers))
                .offer(env, "DGL_GRAPH_FORMAT", "csc")
                // Without it DGL writes to the home folder, which may be read-only.
                .offer(env, "DGLBACKEND", "pytorch");
            if let Some(partition) = &partition {
                variables.set("DGL_CONF_PATH", partition.display());
            }
            if let Some(interface) = launch.interface {
                variables.offer(env, "GLOO_SOCKET_IFNAME", interface);
            }
        };
        let server = |index| {
            let rank = assignment.slot * self.servers + index;
            let mut variables = Variables::default();
            add_shared(
                variables
                    .set("DGL_ROLE", "server")
                    .set("DGL_SERVER_ID", rank)
                    .set("OMP_NUM_THREADS", self.server_threads)
                    // With PyArrow's thread, a server could not be forked to keep its partition.
                    .offer(env, "JE_ARROW_MALLOC_CONF", "background_thread:false"),
            );
            let command = self.server_command.as_deref().map_or_else(|| workload.command.clone(), shell);
            let port = u16::try_from(u32::from(self.first_port) + index).ok();
            ProcessPlan { port, ..ProcessPlan::new(Role::Service("server"), rank, command, variables) }
        };
        // As in DGL's launcher, the trainers share half of the CPUs.
        let mut trainers =
            torch::trainers(workload, launch, self.trainers, workload.host.cpus / 2 / self.trainers);
        for ProcessPlan { variables, .. } in &mut trainers {
            add_shared(variables.set("DGL_ROLE", "client").set("DGL_GROUP_ID", 0).unset("DGL_SERVER_ID"));
            variables.set("PACELINE_HOOK_SERVERS", self.first_port);
        }
        let lines = assignment.roster.iter().map(|peer| format!("{} {}\n", peer.ip(), peer.port())).collect();
        let finish = |mut process: ProcessPlan| {
            if let (Some(Partition::Remote(url)), Some(copy)) = (&self.partition, &partition) {
                process.command.iter_mut().for_each(|word| point_at_copy(word, url, copy));
            }
            ProcessPlan { hangs_at_exit: true, ..process }
        };
        Plan {
            processes: (0..self.servers).map(server).chain(trainers).map(finish).collect(),
            files: vec![(ip_config, lines)],
            shm_names: launch.graph.map(segment_names).into_iter().collect(),
            warnings: shared_network(launch).into_iter().collect(),
            ..Plan::default()
        }
    }
}

/// DGL names its shared memory after the graph.
fn segment_names(graph: &str) -> String {
    let graph = regex_lite::escape(graph);
    format!("-kvdata-|^{graph}($|_node_|_edge_|{graph})")
}

/// Kubernetes has put the URL for any `$(DGL_CONF_PATH)` in the arguments before the agent sees them.
fn point_at_copy(word: &mut OsString, url: &Location, copy: &Path) {
    let (url, copy) = (url.to_string(), copy.display().to_string());
    let Some((first, rest)) = word.to_str().and_then(|word| word.split_once(&url)) else { return };
    let is_whole = |after: &str| {
        after.chars().next().is_none_or(|next| next.is_whitespace() || "'\";)&|".contains(next))
    };
    let pieces = rest.split(&url).flat_map(|after| [if is_whole(after) { &copy } else { &url }, after]);
    *word = [first].into_iter().chain(pieces).collect::<String>().into();
}

/// A DGL client finds its machine by its address, and takes machine 0 when it cannot tell.
fn shared_network(Launch { assignment, .. }: &Launch) -> Option<String> {
    let addresses: HashSet<_> = assignment.roster.iter().map(|peer| peer.ip()).collect();
    let is_shared = addresses.len() < assignment.roster.len() || assignment.address.is_loopback();
    (assignment.machines > 1 && is_shared).then(|| {
        "these machines share one host's addresses, so DGL will take them all for machine 0; each needs its \
         own network and /dev/shm, which pods have and `paceline local` makes"
            .into()
    })
}

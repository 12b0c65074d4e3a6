//! What is checked before anything starts. It may block on a file system, so it has a thread.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use paceline_model::{Failure, FailureKind, exit_code, text};
use paceline_plan::config::Config;
use paceline_plan::launch::{Needs, Partition};
use paceline_plan::partition;
use paceline_plan::settings::Sourced;
use paceline_process::host::space::Space;
use paceline_process::host::{network, shm};

/// What the C library searches when there is no PATH.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

pub(crate) struct Checks {
    machine: Option<u32>,
    machines: u32,
    program: Option<OsString>,
    path: OsString,
    workdir: Option<PathBuf>,
    advertise: Option<Sourced<IpAddr>>,
    /// Each option that names something to write, and its path.
    outputs: Vec<(&'static str, PathBuf)>,
    /// The JSON, and the part to look at if that is known.
    partition: Option<(PathBuf, Option<u32>)>,
    needs: Needs,
}

#[derive(Default)]
pub(crate) struct Checked {
    pub failure: Option<Failure>,
    pub warnings: Vec<String>,
    /// The name of DGL's graph.
    pub graph: Option<String>,
}

impl Checks {
    /// With no stage folder, nothing has been fetched.
    pub(crate) fn new(config: &Config, stage_dir: Option<&Path>, slot: Option<u32>) -> Self {
        let (workload, needs) = (&config.workload, config.needs.clone());
        let partition = needs.partition.as_ref().and_then(|partition| match partition {
            Partition::Local(path) => Some(path.clone()),
            Partition::Remote(url) => Some(url.copy_in(stage_dir?)),
        });
        Self {
            machine: config.identity.machine,
            machines: config.identity.size.most,
            program: workload.command.first().cloned(),
            path: workload.env.raw("PATH").unwrap_or(DEFAULT_PATH.as_ref()).into(),
            workdir: workload.workdir.clone(),
            advertise: config.advertise.clone(),
            outputs: [("--log-dir", config.logs.folder.as_deref()), ("--report", config.report.as_deref())]
                .into_iter()
                .filter_map(|(option, path)| Some((option, path?.to_owned())))
                .collect(),
            partition: partition.map(|path| (path, slot)),
            needs,
        }
    }

    pub(crate) fn run(&self) -> Checked {
        let mut checked = Checked { warnings: self.needs.warnings.clone(), ..Checked::default() };
        let mut problems = Vec::from_iter(crate::init::failure());
        if let Some(workdir) = self.workdir.as_ref().filter(|workdir| !workdir.is_dir()) {
            problems.push(format!("--workdir {} is not a folder", workdir.display()));
        }
        let command = self
            .program
            .as_ref()
            .filter(|_| problems.is_empty())
            .and_then(|program| self.command(program).err());
        problems.extend(self.needs.problems.clone());
        problems.extend(self.outputs.iter().filter_map(|(option, path)| unwritable(option, path)));
        problems.extend(self.address().err().or_else(|| self.ports().err()));
        if let Some((path, slot)) = &self.partition {
            match check_partition(path, self.machines, *slot) {
                Ok(part) => {
                    checked.warnings.extend(shm::space().and_then(|space| small_shm(space, part.bytes)));
                    checked.graph = Some(part.graph);
                }
                Err(problem) => problems.push(problem),
            }
        }
        checked.failure = match command {
            Some((code, problem)) if problems.is_empty() => Some(Failure {
                exit_code: Some(code),
                ..Failure::new(FailureKind::CannotRun, self.machine, problem)
            }),
            command => {
                problems.extend(command.map(|(_, problem)| problem));
                (!problems.is_empty())
                    .then(|| Failure::new(FailureKind::Check, self.machine, problems.join("; ")))
            }
        };
        checked
    }

    fn command(&self, program: &OsStr) -> Result<(), (u8, String)> {
        let here = self.workdir.clone().unwrap_or_default();
        let is_path = program.as_bytes().contains(&b'/');
        let folders =
            if is_path { vec![PathBuf::new()] } else { std::env::split_paths(&self.path).collect() };
        let mut found: Vec<PathBuf> = folders.iter().map(|folder| here.join(folder).join(program)).collect();
        found.retain(|file| if is_path { file.exists() } else { file.is_file() });

        if found.iter().any(|file| is_executable(file)) {
            return Ok(());
        }
        let name = program.display();
        let problem = match found.first() {
            Some(file) => format!("{} is not an executable file", file.display()),
            None if is_path => format!("{name} was not found"),
            None => format!("{name} was not found in PATH ({}){}", self.path.display(), word_hint(program)),
        };
        let code = if found.is_empty() { exit_code::NOT_FOUND } else { exit_code::CANNOT_RUN };
        Err((code, format!("the command {problem}")))
    }

    fn address(&self) -> Result<(), String> {
        let Some(advertise) = &self.advertise else { return Ok(()) };
        let (address, addresses) = (advertise.value, network::addresses());
        let problem = match network::interface_of(address, &addresses) {
            _ if self.needs.primary_ipv4 && !address.is_ipv4() => {
                "is not IPv4, and DGL takes nothing else".into()
            }
            None => {
                let own: Vec<_> = addresses.iter().map(|(_, own)| own.to_string()).collect();
                format!("is not an address of this pod, which has {}", own.join(", "))
            }
            Some(interface) if self.needs.primary_ipv4 && !interface.primary && !address.is_loopback() => {
                format!(
                    "is not the first address of {}, so DGL would take this for machine 0",
                    interface.name
                )
            }
            Some(_) => return Ok(()),
        };
        Err(format!("the advertised address {advertise} {problem}"))
    }

    fn ports(&self) -> Result<(), String> {
        let address =
            self.advertise.as_ref().map_or(Ipv4Addr::UNSPECIFIED.into(), |advertise| advertise.value);
        self.needs.ports.iter().try_for_each(|&port| {
            let free = network::check_free((address, port).into());
            free.map_err(|error| {
                format!("port {port} is not free for a server: {error}; free it, or set --dgl-port-base")
            })
        })
    }
}

/// What is missing of the path is made when it is needed.
fn unwritable(option: &str, path: &Path) -> Option<String> {
    let nearest = path.ancestors().find(|above| above.exists())?;
    let why = match (nearest.is_dir(), nearest == path && option == "--report") {
        (true, true) => "it is a folder".into(),
        (false, false) => format!("{} is not a folder", nearest.display()),
        _ => access(nearest, AccessFlags::W_OK).err()?.desc().to_lowercase(),
    };
    Some(format!("{option} {} cannot be written: {why}", path.display()))
}

fn is_executable(file: &Path) -> bool {
    file.is_file() && access(file, AccessFlags::X_OK).is_ok()
}

fn word_hint(program: &OsStr) -> &'static str {
    if program.as_bytes().contains(&b' ') { "; give each word as an argument of its own" } else { "" }
}

fn small_shm(space: Space, partition_bytes: u64) -> Option<String> {
    (space.free < partition_bytes).then(|| {
        format!(
            "/dev/shm has {} free, and this machine's partition is {}, so its server will probably die of SIGBUS; \
             mount an emptyDir with `medium: Memory` there",
            text::bytes(space.free),
            text::bytes(partition_bytes),
        )
    })
}

#[derive(Debug, PartialEq, Eq)]
struct Part {
    graph: String,
    /// The size of this machine's files, most of which the server copies to /dev/shm.
    bytes: u64,
}

fn check_partition(path: &Path, machines: u32, part: Option<u32>) -> Result<Part, String> {
    let listing = partition::read(fs::read(path), &path.display(), machines, part.unwrap_or(0))?;
    let Some(part) = part else { return Ok(Part { graph: listing.graph, bytes: 0 }) };
    let size = |file: &String| {
        let file = path.with_file_name("").join(file);
        let opened = fs::File::open(&file).and_then(|opened| opened.metadata());
        opened
            .map(|file| file.len())
            .map_err(|error| format!("cannot read {} of part {part}: {error}", file.display()))
    };
    let structure = listing.structures.iter().map(size).reduce(Result::or).unwrap_or(Ok(0))?;
    let features: u64 = listing.features.iter().map(size).sum::<Result<_, _>>()?;
    Ok(Part { graph: listing.graph, bytes: structure + features })
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str = r#"{"graph_name": "toy", "num_parts": 2, "num_nodes": 9, "num_edges": 9,
        "node_map": {}, "edge_map": {},
        "part-1": {"part_graph": "g", "part_graph_graphbolt": "b", "node_feats": "n", "edge_feats": "e"}}"#;

    #[test]
    fn only_this_machines_files_and_one_form_of_the_graph_are_needed() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let check = || check_partition(&folder.path().join("toy.json"), 2, Some(1));
        write("toy.json", &JSON.replace('\n', "\r\n"));
        write("b", "1234");
        write("n", "12");
        assert!(check().unwrap_err().contains("/e of part 1: No such file"));
        write("e", "1");
        assert_eq!(check(), Ok(Part { graph: "toy".into(), bytes: 7 }));
    }
}

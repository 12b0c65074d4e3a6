//! `paceline local`: a job's machines, all on this one.

mod fleet;
mod relay;

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::{Arg, ArgMatches, value_parser};
use paceline_model::DEFAULT_PORT;
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_plan::{parse, settings};
use paceline_support::console;
use paceline_support::port::Reservation;

use crate::sandbox::{self, Network};

/// What a Linux bridge has ports for.
const MAX_MACHINES: u32 = 1000;
/// The agent's options that only we can set, or that are for a platform.
const OURS: [&str; 4] = ["machine-id", "leader", "advertise", "child-jobs"];

settings!(SETTINGS {
    MACHINES: "machines" "N|MIN:MAX" = "1", "How many machines train; MAX machines are started, plus the spares";
    ISOLATE: "isolate" "auto|always|never" = "auto", "Give each machine its own network and /dev/shm; auto does so for DGL";
    JOB: "job" "NAME" = "local", "The job's name";
    STATE_DIR: "state-dir" "DIR", "Keep each agent's state in DIR/machine-N";
    HTTP: "http" "ADDR", "Serve machine 0's /healthz, /readyz and /metrics at IP:PORT or :PORT";
});

fn passed_on() -> impl Iterator<Item = Arg> {
    let is_taken = |name: &str| OURS.contains(&name) || SETTINGS.iter().any(|setting| setting.name == name);
    paceline_agent::run_options()
        .filter(move |(setting, _)| !is_taken(setting.name))
        .map(|(_, option)| option)
}

pub(crate) fn command() -> clap::Command {
    let command = Arg::new("command").value_name("COMMAND").num_args(1..).last(true).required(true);
    clap::Command::new("local")
        .about("Simulate a job of several machines on this one")
        .args(SETTINGS.iter().map(Setting::arg))
        .args(passed_on())
        .arg(command.value_parser(value_parser!(OsString)).help("The training command and its arguments"))
}

/// How to start any of the job's machines.
struct Job {
    paceline: PathBuf,
    agent: PathBuf,
    /// The same for every agent, up to and including the training command.
    shared: Vec<OsString>,
    state_dir: Option<PathBuf>,
    http: Option<String>,
    network: Option<Network>,
    /// For the leader on loopback.
    port: Reservation,
    threads: Option<u32>,
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let mut reader = Reader::new(flags, env);
    let (least, most) = reader.value(MACHINES, parse::machines);
    let isolate = reader.value(ISOLATE, |word| {
        parse::choice(&[("auto", None), ("always", Some(true)), ("never", Some(false))], word)
    });
    let mut shared: Vec<OsString> = vec![
        format!("--job={}", reader.value(JOB, parse::text)).into(),
        format!("--machines={least}:{most}").into(),
        "--park=false".into(),
    ];
    for option in passed_on() {
        let values = flags.get_many::<String>(option.get_id().as_str()).into_iter().flatten();
        shared.extend(values.map(|value| format!("--{}={value}", option.get_id()).into()));
    }
    shared.push("--".into());
    shared.extend(flags.get_many::<OsString>("command").into_iter().flatten().cloned());
    let paceline =
        std::env::current_exe().map_err(|error| format!("cannot find this program's own path: {error}"))?;
    let agent = ["paceline-agent", "agent"]
        .map(|name| paceline.with_file_name(name))
        .into_iter()
        .find(|agent| agent.is_file());
    let mut job = Job {
        agent: agent
            .ok_or_else(|| format!("there is no paceline-agent or agent beside {}", paceline.display()))?,
        paceline,
        shared,
        state_dir: reader.get(STATE_DIR, parse::path),
        http: reader.get(HTTP, parse::text),
        network: None,
        port: Reservation::new().map_err(|error| format!("cannot reserve a port: {error}"))?,
        threads: None,
    };
    let preview =
        paceline_agent::Preview::here(&job.arguments(0), env).map_err(|mistakes| reader.mistake(mistakes));
    let machines = preview.as_ref().map_or(1, |preview| preview.size.pods());
    if machines > MAX_MACHINES {
        reader.mistake(format!("one host can run {MAX_MACHINES} machines at most, spares included"));
    }
    reader.finish()?;
    let preview = preview.map_err(|()| "the agent's settings are wrong")?;

    if isolate.unwrap_or(preview.needs_own_address && machines > 1) {
        job.network = Some(Network::create(&job.paceline).map_err(|refusal| not_allowed(&refusal))?);
    }
    // Each agent would take all of this host's CPUs for its own.
    let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
    job.threads = Some((cpus / most / preview.trainers.max(1)).max(1))
        .filter(|_| machines > 1 && env.get("OMP_NUM_THREADS").is_none());
    Ok(console::block_on(fleet::run(machines as u16, !preview.logs_json, |machine| job.command(machine))))
}

fn not_allowed(refusal: &str) -> String {
    format!(
        "this system does not allow the namespaces that give each machine its own network and /dev/shm, as DGL needs: \
         {refusal}\nRun as root or with --machines 1, or allow user namespaces (the sysctls user.max_user_namespaces, \
         kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns; in Docker, --privileged)."
    )
}

impl Job {
    fn address(&self, machine: u16) -> Ipv4Addr {
        if self.network.is_some() { Network::address(machine) } else { Ipv4Addr::LOCALHOST }
    }

    /// What follows `agent run`.
    fn arguments(&self, machine: u16) -> Vec<OsString> {
        let port = if self.network.is_some() { DEFAULT_PORT } else { self.port.port };
        let own = [
            Some(format!("--machine-id={machine}")),
            Some(format!("--leader={}:{port}", self.address(0))),
            Some(format!("--advertise={}", self.address(machine))),
            self.state_dir
                .as_ref()
                .map(|folder| format!("--state-dir={}/machine-{machine}", folder.display())),
            self.http.as_ref().filter(|_| machine == 0).map(|address| format!("--http={address}")),
        ];
        own.into_iter().flatten().map(OsString::from).chain(self.shared.iter().cloned()).collect()
    }

    fn command(&self, machine: u16) -> Command {
        let agent = &self.agent;
        let mut command = match &self.network {
            Some(network) => network.machine(self.address(machine), agent),
            None => sandbox::unisolated(&self.paceline, agent),
        };
        command.arg("run").args(self.arguments(machine)).env_remove(HTTP.variable());
        command.envs(self.threads.map(|threads| ("OMP_NUM_THREADS", threads.to_string())));
        command
    }
}

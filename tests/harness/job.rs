//! One job's agents, on loopback or on the machines of `paceline local`.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use paceline::sandbox::Network;
use paceline_support::port::Reservation;
use tempfile::TempDir;

use super::{Build, PACELINE, Process, python_env, repository, tool, words_after};

/// For shell scripts: `gate NAME` waits for [`Job::open`], and `hold` for a signal.
const SHELL_PRELUDE: &str =
    r#"gate() { until [ -e "$SCRATCH/$1" ]; do sleep 0.02; done; }; hold() { exec sleep 600; }"#;

thread_local! {
    /// Where it cannot have a /dev/shm of its own, a second DGL job is refused. So such tests take turns.
    static SHARED_MEMORY: MutexGuard<'static, ()> = {
        static TURN: Mutex<()> = Mutex::new(());
        TURN.lock().unwrap_or_else(PoisonError::into_inner)
    };
}

pub struct Job {
    scratch: TempDir,
    machines: u32,
    network: Option<Network>,
    port: Reservation,
    standalone: bool,
    options: Vec<String>,
    command: Vec<String>,
    env: Vec<(String, String)>,
    started: Cell<u32>,
    build: RefCell<Build>,
}

fn split(words: &str) -> Vec<String> {
    shlex::split(words).unwrap()
}

impl Job {
    /// On loopback.
    pub fn new(machines: u32) -> Self {
        Self {
            scratch: tempfile::tempdir().unwrap(),
            machines,
            network: None,
            port: Reservation::new().unwrap(),
            standalone: false,
            options: Vec::new(),
            command: vec!["true".into()],
            env: vec![("PATH".into(), std::env::var("PATH").unwrap())],
            started: Cell::new(0),
            build: Build::current().into(),
        }
    }

    /// Each machine with its own network and /dev/shm.
    pub fn isolated(machines: u32) -> Result<Self, String> {
        let mut job = Self::new(machines);
        job.network = Some(Network::create(Path::new(PACELINE))?);
        Ok(job)
    }

    /// The agents meet at [`Self::coordinator`].
    pub fn standalone(mut self) -> Self {
        self.standalone = true;
        self
    }

    /// The agents and coordinators that start from now on are of this build.
    pub fn switch_to(&self, build: &Build) -> &Self {
        self.build.replace(build.clone());
        self
    }

    pub fn options(mut self, options: &str) -> Self {
        self.options.extend(split(options));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// `REPOSITORY/` stands for this checkout.
    pub fn command(mut self, words: &str) -> Self {
        let root = repository("");
        self.command =
            split(words).iter().map(|word| word.replace("REPOSITORY/", root.to_str().unwrap())).collect();
        self
    }

    pub fn shell(mut self, script: &str) -> Self {
        self.command = vec!["bash".into(), "-c".into(), format!("{SHELL_PRELUDE}\n{script}")];
        self
    }

    /// Runs it as train.py.
    pub fn python(self, source: &str) -> Self {
        self.write("train.py", source);
        self.command("python3 train.py")
    }

    /// Puts a pinned Python environment first on PATH.
    pub fn with_python(self, name: &str) -> Result<Self, String> {
        let path = format!("{}:{}", python_env(name)?.display(), std::env::var("PATH").unwrap());
        Ok(self
            .env("PATH", &path)
            .env("OMP_NUM_THREADS", "1")
            .env("DGLBACKEND", "pytorch")
            .env("CUDA_VISIBLE_DEVICES", ""))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn open(&self, gate: &str) {
        self.write(gate, "");
    }

    /// Hosts are numbered as machines are, and those from 100 are for coordinators and replacements.
    pub fn address(&self, host: u16) -> Ipv4Addr {
        if self.network.is_some() { Network::address(host) } else { Ipv4Addr::LOCALHOST }
    }

    /// Where the agents meet.
    pub fn meeting(&self) -> String {
        format!("{}:{}", self.address(if self.standalone { 100 } else { 0 }), self.port.port)
    }

    /// A program on a new host, in the scratch folder, with nothing of this test's environment.
    pub fn on_host(&self, host: u16, program: impl AsRef<OsStr>) -> Command {
        let command = match &self.network {
            Some(network) => network.machine(self.address(host), program),
            None => paceline::sandbox::unisolated(Path::new(PACELINE), program),
        };
        self.in_the_scratch_folder(command)
    }

    /// Like [`Self::on_host`], but all such programs share one private loopback.
    pub fn in_the_network(&self, program: impl AsRef<OsStr>) -> Command {
        self.in_the_scratch_folder(self.network.as_ref().unwrap().beside_the_bridge(program))
    }

    fn in_the_scratch_folder(&self, mut command: Command) -> Command {
        command.current_dir(self.scratch.path()).env_clear().env("HOME", self.scratch.path());
        command.env("SCRATCH", self.scratch.path()).envs(self.env.iter().cloned());
        command
    }

    /// A folder for one process, which `command` is pointed at.
    pub fn folder_for(&self, command: &mut Command) -> PathBuf {
        let folder = self.path(&format!("process-{}", self.started.replace(self.started.get() + 1)));
        fs::create_dir(&folder).unwrap();
        command.env("TMPDIR", &folder).env("PACELINE_TERMINATION_LOG", folder.join("termination-log"));
        folder
    }

    pub fn start(&self, command: &mut Command) -> Process {
        let is_dgl = self.env.iter().any(|(name, _)| name == "DGL_CONF_PATH")
            || self.options.iter().any(|word| word == "--part-config");
        if is_dgl && self.network.is_none() {
            SHARED_MEMORY.with(|_| ());
        }
        let folder = self.folder_for(command);
        let mut process = Process::start(command, folder);
        process.agent = self.build.borrow().agent.clone();
        process
    }

    /// `agent run` on a host, with no identity but what `options` gives. `wrapper` is a shell
    /// command that ends by running "$@".
    pub fn bare_agent(&self, host: u16, wrapper: Option<&str>, options: &str) -> Command {
        let build = self.build.borrow();
        let agent = build.agent.to_str().unwrap();
        let mut command = self.on_host(host, if wrapper.is_some() { "bash" } else { agent });
        command.args(wrapper.into_iter().flat_map(|wrapper| ["-c", wrapper, "wrapper", agent]));
        command.arg("run").args(&self.options).args(split(options)).arg("--").args(&self.command);
        command
    }

    /// The options that make an agent this machine of the job.
    pub fn identity(&self, machine: u16) -> String {
        let host = if self.standalone { "coordinator" } else { "leader" };
        format!("--job test --machines {} --machine-id {machine} --{host} {}", self.machines, self.meeting())
    }

    pub fn agent(&self, machine: u16) -> Process {
        self.agent_with(machine, "")
    }

    pub fn agent_with(&self, machine: u16, options: &str) -> Process {
        self.start(&mut self.bare_agent(machine, None, &format!("{} {options}", self.identity(machine))))
    }

    pub fn wrapped_agent(&self, machine: u16, wrapper: &str) -> Process {
        self.start(&mut self.bare_agent(machine, Some(wrapper), &self.identity(machine)))
    }

    pub fn agents<const N: usize>(&self) -> [Process; N] {
        assert_eq!(N, self.machines as usize);
        std::array::from_fn(|machine| self.agent(machine as u16))
    }

    /// Starts a standalone coordinator, and gives it with its HTTP address.
    pub fn coordinator(&self, options: &str) -> (Process, String) {
        let mut command = self.on_host(100, &self.build.borrow().coordinator);
        let mut coordinator = self
            .start(command.args(["--listen", &self.meeting(), "--http", "127.0.0.1:0"]).args(split(options)));
        let http = words_after(&coordinator.wait_for("and HTTP on"), "HTTP on ")[0].to_owned();
        (coordinator, http)
    }

    /// Runs an nftables script on the bridge between the hosts.
    pub fn filter(&self, script: &str) -> Result<(), String> {
        let output =
            self.network.as_ref().unwrap().beside_the_bridge(tool("nft")?).arg(script).output().unwrap();
        output
            .status
            .success()
            .then_some(())
            .ok_or(format!("nft failed: {}", String::from_utf8_lossy(&output.stderr)))
    }
}

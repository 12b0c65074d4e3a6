//! From torchrun's options to ours. What we cannot honour is refused by name.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use paceline_model::{DEFAULT_PORT, limits, text};

use super::arguments::Arguments;
use super::workers::{Logs, Streams, Workers};
use crate::address::HostPort;
use crate::host::Host;
use crate::identity::Given;
use crate::options::*;
use crate::settings::{Env, Setting, Sourced};
use crate::{address, parse, platform};

const STATIC_PORT: u16 = 29500;
const C10D_PORT: u16 = 29400;
const GRACE: Duration = Duration::from_secs(30);
const NODE_RANK: &str = "--node-rank, or the endpoint's host";
const SIGNALS: [&str; 6] = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"];
const RUN_PATH: &str = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')";
/// Each option with the only value that we can honour, and why no other.
const FIXED: &[(&str, &str, &str)] = &[
    ("event-log-handler", "null", "there are no Python event handlers here"),
    ("logs-specs", "default", "there are no Python plug-ins here"),
    ("numa-binding", "", "run the script under numactl instead"),
    ("duplicate-stdout-filters", "", "use --tee, and filter the file"),
    ("duplicate-stderr-filters", "", "use --tee, and filter the file"),
    (
        "exit-barrier-timeout",
        "",
        "the agents wait for each other as long as any trains; see PACELINE_HANG_TIMEOUT",
    ),
    ("print-completion", "", "use the real torchrun for that"),
];
/// They concern torchrun's own store.
const IDLE_CONF: &[&str] = &["close_timeout", "heartbeat_timeout", "read_timeout", "cas_backoff_max_seconds"];

pub struct Translation {
    pub(crate) identity: Given,
    pub(crate) rules: Rules,
    pub(crate) command: Vec<OsString>,
    pub(crate) workers: Workers,
    /// Set when ids are given out, and whoever can listen there is machine 0.
    pub contested: Option<Contest>,
    /// A name to resolve for [`Self::advertise`].
    pub local_address: Option<String>,
}

/// What torchrun's options and defaults say. Our own variables give what is absent.
#[derive(Default)]
pub(crate) struct Rules {
    pub advertise: Option<Sourced<IpAddr>>,
    pub max_restarts: Option<u32>,
    pub refill_after: Option<Duration>,
    pub join_timeout: Option<Duration>,
    pub last_call: Option<Duration>,
    pub lost_after: Option<Duration>,
    pub restart_grace: Option<Duration>,
    pub shutdown_grace: Option<Duration>,
}

impl Translation {
    /// For the machine that has won the contest.
    pub fn lead(&mut self) {
        self.identity.machine = Some(Sourced::new(0, NODE_RANK));
    }

    pub fn advertise(&mut self, address: IpAddr) -> Result<(), String> {
        let address = address::advertised(&address.to_string())
            .map_err(|why| format!("--local-addr is {address}: {why}"))?;
        self.rules.advertise = Some(Sourced::new(address, "--local-addr"));
        Ok(())
    }
}

pub struct Contest {
    pub endpoint: HostPort,
    pub is_host: Option<bool>,
}

struct Translator<'a> {
    arguments: &'a Arguments,
    env: &'a Env,
    identity: Given,
    rules: Rules,
    mistakes: Vec<String>,
    warnings: Vec<String>,
}

/// `python` is the interpreter to use if PYTHON_EXEC names none, and `unique` is a random word.
pub fn translate(
    arguments: &Arguments,
    env: &Env,
    host: &Host,
    python: OsString,
    unique: &str,
) -> Result<Translation, String> {
    let mut it = Translator {
        arguments,
        env,
        identity: Given::default(),
        rules: Rules::default(),
        mistakes: Vec::new(),
        warnings: Vec::new(),
    };
    it.refuse_what_we_lack();
    let ours = if arguments.has("standalone") { None } else { it.variable(MACHINES, parse::machines) };
    let spares = it.variable(SPARES, parse::number(0..=limits::MACHINES)).unwrap_or(0);
    // An operator's count of pods includes the spares.
    let is_of_pods = arguments.get("nnodes").is_some_and(|nnodes| nnodes.origin.starts_with("PET_"));
    let given = it.get("nnodes", parse::machines).map(|(least, most)| {
        let most = if is_of_pods { most.saturating_sub(spares).max(1) } else { most };
        (least.min(most), most)
    });
    // Only ours can make a PyTorchJob without an elasticPolicy elastic.
    let is_ours = is_of_pods && ours.is_some_and(|(least, most)| least < most);
    let (least, most) = given.filter(|_| !is_ours).or(ours).unwrap_or((1, 1));
    let machines = most + spares;
    let is_static = it
        .get("rdzv-backend", |name| parse::choice(&[("static", true), ("c10d", false)], name))
        .unwrap_or(true);
    let is_alone = arguments.has("standalone")
        || (machines == 1 && is_static && !arguments.has("rdzv-endpoint") && !arguments.has("master-port"));
    let run_id = if is_alone {
        unique.into()
    } else {
        it.get("rdzv-id", parse::text).unwrap_or_else(|| "none".into())
    };

    it.identity.machines = Some(Sourced::new((least, most), "--nnodes"));
    let job = run_id.chars().map(|c| if text::check_job_name(&c.to_string()).is_ok() { c } else { '-' });
    it.identity.job =
        it.or_default(JOB, None, Sourced::new(job.take(limits::JOB_NAME_BYTES).collect(), "--rdzv-id"));
    let machine = it.variable(MACHINE_ID, platform::machine_id);
    let is_host = it.rendezvous_conf(if is_static { 900 } else { 600 });
    let is_host = is_host.or(machine.map(|id| id == 0));
    let contested = it.meeting(machines, machine, is_static).map(|endpoint| Contest { endpoint, is_host });

    let restarts = it.get("max-restarts", parse::number(0..=u32::MAX));
    it.rules.max_restarts = it.or_default(MAX_RESTARTS, restarts, 0);
    // torchrun's budget never refills.
    it.rules.refill_after = it.or_default(REFILL_AFTER, None, limits::DURATION);
    let grace = it.get("shutdown-timeout", seconds(0));
    let grace = grace.or_else(|| seconds(0)(env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")?).ok());
    it.rules.shutdown_grace = it.or_default(SHUTDOWN_GRACE, grace, GRACE);
    it.rules.restart_grace = it.or_default(RESTART_GRACE, grace, GRACE);

    let command = it.command(env.get("PYTHON_EXEC").map_or(python, Into::into));
    let workers = Workers {
        procs: it.get("nproc-per-node", |value| procs(value, host)).unwrap_or(1),
        role: it.get("role", parse::text).unwrap_or_else(|| "default".into()),
        signals: it.get("signals-to-handle", signals),
        virtual_local_rank: arguments.has("virtual-local-rank"),
        logs: it.logs(
            &format!("{}_{}", run_id.replace('/', "-"), unique.chars().take(8).collect::<String>()),
            unique,
        ),
        run_id,
        warnings: it.warnings,
        problems: Vec::new(),
    };
    if !it.mistakes.is_empty() {
        return Err(it.mistakes.join("\n"));
    }
    let local_address = arguments.get("local-addr").map(|address| address.value.clone());
    Ok(Translation { identity: it.identity, rules: it.rules, command, workers, contested, local_address })
}

impl Translator<'_> {
    fn get<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let Sourced { value, origin } = self.arguments.get(name)?;
        parse(value.trim()).map_err(|why| self.mistakes.push(format!("{origin} is \"{value}\": {why}"))).ok()
    }

    fn variable<T>(&mut self, setting: Setting, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let (name, env) = (setting.variable(), self.env);
        let value = env.get(&name)?;
        parse(value).map_err(|why| self.mistakes.push(format!("{name} is \"{value}\": {why}"))).ok()
    }

    /// torchrun's option beats our variable, which beats torchrun's default.
    fn or_default<T>(&self, setting: Setting, given: Option<T>, default: T) -> Option<T> {
        given.or(self.env.get(&setting.variable()).is_none().then_some(default))
    }

    fn refuse_what_we_lack(&mut self) {
        for (name, only, why) in FIXED {
            self.get(name, |value| {
                if value == *only { Ok(()) } else { Err(format!("this cannot be honoured; {why}")) }
            });
        }
        // We notice a worker's end at once, which is within any interval.
        self.get("monitor-interval", |value| value.parse::<f64>().map_err(|_| "expected seconds".into()));
        let forks = self.get("start-method", |name| {
            parse::choice(&[("spawn", false), ("fork", true), ("forkserver", true)], name)
        });
        if forks == Some(true) && self.arguments.has("run-path") {
            self.mistakes.push(
                "--start-method cannot be honoured with --run-path: there is no Python launcher to fork"
                    .into(),
            );
        }
    }

    /// Gives `is_host`.
    fn rendezvous_conf(&mut self, default_timeout: u64) -> Option<bool> {
        let pairs = |conf: &str| -> Result<BTreeMap<String, String>, String> {
            let pair = |pair: &str| {
                pair.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into()))
            };
            conf.split(',').map(|item| pair(item).ok_or_else(|| "expected KEY=VALUE,...".into())).collect()
        };
        let (mut is_host, mut timeout, mut keep_alive) = (None, None, (None, None));
        for (key, value) in self.get("rdzv-conf", pairs).unwrap_or_default() {
            let read = match &*key {
                "is_host" => parse::switch(&value).map(|value| is_host = Some(value)),
                "join_timeout" | "timeout" => seconds(1)(&value).map(|value| timeout = Some(value)),
                "keep_alive_interval" => seconds(1)(&value).map(|value| keep_alive.0 = Some(value)),
                "keep_alive_max_attempt" => {
                    parse::number(1..=u32::MAX)(&value).map(|value| keep_alive.1 = Some(value))
                }
                "last_call_timeout" => seconds(0)(&value).map(|value| self.rules.last_call = Some(value)),
                "store_type" if value == "tcp" => Ok(()),
                idle if IDLE_CONF.contains(&idle) => {
                    self.warnings.push(format!("--rdzv-conf {idle} has nothing to apply to here"));
                    Ok(())
                }
                _ => Err("this cannot be honoured".into()),
            };
            self.mistakes.extend(read.err().map(|why| format!("--rdzv-conf has {key}={value}: {why}")));
        }
        self.rules.join_timeout =
            self.or_default(JOIN_TIMEOUT, timeout, Duration::from_secs(default_timeout));
        if keep_alive != (None, None) {
            let silence =
                keep_alive.0.unwrap_or(Duration::from_secs(5)).saturating_mul(keep_alive.1.unwrap_or(3));
            self.rules.lost_after = Some(silence.min(limits::DURATION));
        }
        is_host
    }

    /// Gives the endpoint, if machine 0 is whoever can listen there.
    fn meeting(&mut self, machines: u32, machine: Option<u32>, is_static: bool) -> Option<HostPort> {
        let rank = self.get("node-rank", parse::number(0..=limits::MACHINES));
        if self.arguments.has("standalone") && machines > 1 {
            self.mistakes.push(format!("--standalone is for one machine, and --nnodes is {machines}"));
        }
        let port = self
            .get("master-port", |port| if (port, machines) == ("0", 1) { Ok(0) } else { parse::port(port) })
            .unwrap_or(STATIC_PORT);
        let given = self.get("rdzv-endpoint", |endpoint| {
            // Port 0 is any free one, which only a lone machine can use.
            let endpoint = endpoint.strip_suffix(":0").filter(|_| machines == 1).unwrap_or(endpoint);
            HostPort::parse(endpoint, if is_static { STATIC_PORT } else { C10D_PORT })
        });
        let master = self.get("master-addr", |host| HostPort::parse(host, port)).filter(|_| is_static);
        let endpoint = given
            .or(master)
            .or_else(|| self.variable(LEADER, |leader| HostPort::parse(leader, DEFAULT_PORT)))
            .unwrap_or(HostPort { host: "127.0.0.1".into(), port: if is_static { port } else { C10D_PORT } });
        if machines == 1 {
            let rank = rank.filter(|_| is_static && !self.arguments.has("standalone"));
            self.identity.machine = Some(Sourced::new(rank.unwrap_or(0), NODE_RANK));
            return None;
        }
        self.identity.leader = Some(Sourced::new(endpoint.clone(), "the endpoint"));
        if is_static {
            self.identity.machine = Some(Sourced::new(rank.or(machine).unwrap_or(0), NODE_RANK));
        } else if rank.is_some_and(|rank| rank > 0) {
            self.warnings.push(
                "under c10d the node rank is given out, as torchrun does, so --node-rank is not used".into(),
            );
        }
        (!is_static && self.env.get(&COORDINATOR.variable()).is_none()).then_some(endpoint)
    }

    fn command(&mut self, python: OsString) -> Vec<OsString> {
        let prefix: &[&str] = if self.arguments.has("run-path") {
            &["-u", "-c", RUN_PATH]
        } else if self.arguments.has("no-python") {
            self.mistakes.extend(
                self.arguments.has("module").then(|| "--no-python and --module exclude each other".into()),
            );
            return self.arguments.command.clone();
        } else if self.arguments.has("module") {
            &["-u", "-m"]
        } else {
            &["-u"]
        };
        [python]
            .into_iter()
            .chain(prefix.iter().map(Into::into))
            .chain(self.arguments.command.clone())
            .collect()
    }

    fn logs(&mut self, run_folder: &str, unique: &str) -> Logs {
        let (redirects, tee) = (
            self.get("redirects", Streams::parse).unwrap_or_default(),
            self.get("tee", Streams::parse).unwrap_or_default(),
        );
        let temporary = || {
            std::path::Path::new(self.env.get("TMPDIR").unwrap_or("/tmp"))
                .join(format!("torchelastic_{unique}"))
        };
        let temporary = (redirects != Streams::default() || tee != Streams::default()).then(temporary);
        let root = self.get("log-dir", parse::absolute_path).or(temporary);
        let ranks = |list: &str| {
            list.split(',').map(|rank| parse::number(0..=limits::PROCESSES)(rank.trim())).collect()
        };
        let prefix = self.arguments.get("log-line-prefix-template").map(|template| template.value.as_str());
        Logs {
            is_discarded: root.as_ref().is_some_and(|root| root.as_os_str() == "/dev/null"),
            folder: root.map(|root| root.join(run_folder)),
            redirects,
            tee,
            prefix: prefix
                .or(self.env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"))
                .unwrap_or("[${role_name}${local_rank}]:")
                .into(),
            shown: self.get("local-ranks-filter", ranks),
        }
    }
}

fn seconds(least: u32) -> impl Fn(&str) -> Result<Duration, String> {
    move |value| Ok(Duration::from_secs(parse::number(least..=u32::MAX)(value)?.into()).min(limits::DURATION))
}

fn procs(value: &str, host: &Host) -> Result<u32, String> {
    match (value, host.gpus.visible) {
        ("auto" | "gpu", gpus @ 1..) => Ok(gpus),
        ("auto" | "gpu", _) if host.gpus.uncounted => {
            Err("the GPUs here cannot be counted; give a number".into())
        }
        ("gpu", _) => Err("this container has no GPU".into()),
        ("auto" | "cpu", _) => Ok(host.cpus.clamp(1, limits::PROCESSES)),
        _ => parse::number(1..=limits::PROCESSES)(value).map_err(|why| format!("{why}, auto, gpu or cpu")),
    }
}

fn signals(list: &str) -> Result<String, String> {
    match list.split(',').map(str::trim).find(|signal| !SIGNALS.contains(signal)) {
        Some(other) => Err(format!("{other} cannot be honoured; the agent handles {}", SIGNALS.join(", "))),
        None => Ok(list.into()),
    }
}

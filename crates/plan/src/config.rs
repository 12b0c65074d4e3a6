//! Flags and environment in, a checked configuration out.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use paceline_model::saving::SaveEvery;
use paceline_model::{HangTimeout, Hello, Ledger, Policy, Shape, limits, text};
use regex_lite::Regex;

use crate::export::Export;
use crate::framework::{self, Framework};
use crate::host::Host;
use crate::identity::{DEFAULT_JOB, Identity, Meeting, Source};
use crate::launch::{Launch, Needs};
use crate::logs::LogSettings;
use crate::options::*;
use crate::process::{Plan, ProcessPlan};
use crate::settings::{Env, Reader, Sourced};
use crate::torchrun::{Rules, Translation};
use crate::warm::Warm;
use crate::workload::Workload;
use crate::{address, buckets, checkpoints, parse, usage};

const STAGED: &str = "staged";

/// The ways in.
pub enum Mode {
    /// With the training command.
    Run(Vec<OsString>),
    Torchrun(Box<Translation>),
    /// `agent env` and `agent sidecar`, which start no trainer.
    Export {
        stays: bool,
    },
}

pub struct Config {
    pub export: Option<Export>,
    pub dry_run: bool,
    /// `--park`.
    pub stays_after_verdict: bool,
    pub identity: Identity,
    pub advertise: Option<Sourced<IpAddr>>,
    pub framework_name: &'static str,
    framework: Box<dyn Framework>,
    pub needs: Needs,
    pub workload: Workload,
    pub setup: Option<String>,
    pub before_restart: Option<String>,
    pub check: Option<String>,
    pub check_timeout: Duration,
    pub reach_timeout: Option<Duration>,
    pub policy: Policy,
    pub lost_after: Duration,
    pub disconnected_timeout: Duration,
    pub restart_grace: Duration,
    pub shutdown_grace: Duration,
    pub stop_signal: Signal,
    pub max_errors: Option<u32>,
    pub fatal_exit_codes: BTreeSet<u8>,
    pub progress_pattern: Option<Regex>,
    pub fail_patterns: Vec<Regex>,
    pub python_hook: bool,
    pub is_independent: bool,
    pub warm: Option<Warm>,
    pub auto_resume: bool,
    /// `--save-every` is given or implied, be it `off`. Otherwise `paceline.Loop` times its own saves.
    pub times_saves: bool,
    pub resume_args: Vec<String>,
    pub logs: LogSettings,
    pub buckets: buckets::Settings,
    pub checkpoints: Option<checkpoints::Settings>,
    pub http: Option<SocketAddr>,
    pub report: Option<PathBuf>,
    pub keeps_history: bool,
    /// A secret.
    pub notify: Option<http::Uri>,
    pub state_dir: Option<PathBuf>,
}

impl Config {
    /// It is of use only if the reader then has no mistakes.
    pub fn read(reader: &mut Reader, host: Host, mode: Mode) -> Self {
        match mode {
            Mode::Run(command) => Self::read_common(reader, host, command, None).for_processes(reader),
            Mode::Torchrun(translation) => {
                let command = translation.command.clone();
                Self::read_common(reader, host, command, Some(*translation)).for_processes(reader)
            }
            Mode::Export { stays } => {
                Self::read_common(reader, host, Vec::new(), None).for_export(reader, stays)
            }
        }
    }

    fn read_common(
        reader: &mut Reader,
        host: Host,
        command: Vec<OsString>,
        torchrun: Option<Translation>,
    ) -> Self {
        let mut workload = Workload::read(reader, command, inherited(reader.env()), host);
        let (identity, framework_name, (needs, framework), given) = match torchrun {
            Some(Translation { identity, workers, rules, .. }) => (
                Identity::read(reader, &workload.host, Source::Torchrun(identity)),
                "torch",
                (workers.needs(), Box::new(workers) as Box<dyn Framework>),
                rules,
            ),
            None => {
                let entry = framework::Entry::choose(reader);
                let source = Source::Platform { counts_evaluator: entry.has_evaluator() };
                let identity = Identity::read(reader, &workload.host, source);
                if let Some(share) = identity.node_share {
                    let is_one_rank = entry.name == "torch"
                        && workload.launcher().is_none()
                        && reader.get(PROCS, parse::text).is_none_or(|procs| procs == "1");
                    workload.share_node(share, is_one_rank);
                }
                let framework = (entry.read)(reader, &workload, &identity);
                (identity, entry.name, framework, Rules::default())
            }
        };
        let is_rerun = identity.is_rerun && !workload.host.is_interactive;
        let positive = || parse::duration_from(Duration::from_millis(1));
        let hang_timeout = reader.value(HANG_TIMEOUT, hang_timeout);
        let lost_after = given
            .lost_after
            .unwrap_or_else(|| reader.value(LOST_AFTER, parse::duration_from(limits::MIN_LOST_AFTER)));
        // A machine that was only out of reach may yet come back.
        let return_timeout = (identity.is_one_step && !reader.has(JOIN_TIMEOUT)).then(|| 3 * lost_after);
        Self {
            export: None,
            dry_run: reader.value(DRY_RUN, parse::switch),
            stays_after_verdict: reader.get(PARK, parse::switch).unwrap_or(is_rerun),
            identity,
            advertise: given
                .advertise
                .or_else(|| reader.or_variable(ADVERTISE, "POD_IP", address::advertised)),
            framework_name,
            needs,
            framework,
            workload,
            setup: reader.get(SETUP, parse::text),
            before_restart: reader.get(BEFORE_RESTART, parse::text),
            check: reader.get(CHECK, parse::text),
            check_timeout: reader.value(CHECK_TIMEOUT, positive()),
            reach_timeout: reader.value(REACH_TIMEOUT, parse::or_off(positive())),
            policy: Policy {
                max_restarts: given
                    .max_restarts
                    .unwrap_or_else(|| reader.value(MAX_RESTARTS, parse::number(0..=u32::MAX))),
                refill_after: given.refill_after.unwrap_or_else(|| reader.value(REFILL_AFTER, positive())),
                join_timeout: given.join_timeout.unwrap_or_else(|| reader.value(JOIN_TIMEOUT, positive())),
                return_timeout,
                hang_timeout,
                replaces_stragglers: reader.value(REPLACE_STRAGGLERS, parse::switch),
                save_every: SaveEvery::Off,
                asks_for_copies: false,
                last_call: given.last_call.unwrap_or_else(|| reader.value(LAST_CALL, parse::duration)),
                set_aside_after: reader.value(SET_ASIDE_AFTER, parse::or_off(parse::number(1..=1000))),
                startup_timeout: match hang_timeout {
                    HangTimeout::Auto if !reader.has(STARTUP_TIMEOUT) => limits::BUSY_HANG_TIMEOUT,
                    _ => reader.value(STARTUP_TIMEOUT, positive()),
                },
            },
            lost_after,
            disconnected_timeout: reader.value(DISCONNECTED_TIMEOUT, parse::duration),
            restart_grace: given
                .restart_grace
                .unwrap_or_else(|| reader.value(RESTART_GRACE, parse::duration)),
            shutdown_grace: given
                .shutdown_grace
                .unwrap_or_else(|| reader.value(SHUTDOWN_GRACE, parse::duration)),
            stop_signal: reader.get(STOP_SIGNAL, stop_signal).unwrap_or(Signal::SIGTERM),
            max_errors: reader.get(MAX_ERRORS, parse::number(0..=u32::MAX)),
            fatal_exit_codes: reader.value(FATAL_EXIT_CODES, exit_codes),
            progress_pattern: reader.get(PROGRESS_PATTERN, pattern),
            fail_patterns: reader.each(FAIL_PATTERN, fail_pattern),
            python_hook: !reader.value(NO_PYTHON_HOOK, parse::switch),
            is_independent: reader.value(INDEPENDENT, parse::switch),
            warm: None,
            auto_resume: false,
            times_saves: false,
            resume_args: Vec::new(),
            logs: LogSettings::read(reader),
            buckets: buckets::Settings::read(reader),
            checkpoints: None,
            http: reader.get(HTTP, address::listen),
            notify: None,
            report: reader.get(REPORT, parse::absolute_path),
            keeps_history: !reader.value(NO_HISTORY, parse::switch),
            state_dir: reader.get(STATE_DIR, parse::path),
        }
    }

    fn for_processes(mut self, reader: &mut Reader) -> Self {
        let env = reader.env();
        if let Some(ranks) =
            env.get("LOCAL_WORLD_SIZE").filter(|ranks| *ranks != "1" && env.get("LOCAL_RANK").is_some())
        {
            reader.mistake(format!("this is one of {ranks} ranks that another launcher started here, so an agent would multiply them"));
        }
        self.check_flexibility(reader, self.needs.fixed_slots);
        if self.policy.replaces_stragglers && self.identity.size.spares == 0 {
            reader.mistake("--replace-stragglers hands a slot to a spare, so it needs --spares");
        }
        if self.policy.replaces_stragglers && !self.python_hook {
            reader.mistake("--replace-stragglers needs the hook that --no-python-hook leaves out");
        }
        self.read_resuming(reader);
        let warm = self.read_warm(reader);
        self.notify = notify_url(reader);
        self.needs.warnings.extend(self.setup.as_deref().and_then(lost_exports));
        let checkpoints = checkpoints::Settings::read(reader, self.workload.workdir.as_deref());
        if checkpoints.is_some() && self.is_independent {
            reader.mistake(
                "--checkpoint-dir gives all ranks one checkpoint, so it does not go with --independent",
            );
        }
        self.policy.asks_for_copies =
            reader.has(CHECKPOINT_COPIES) && checkpoints.as_ref().is_some_and(|it| it.copies > 0);
        Self { warm, checkpoints, ..self }
    }

    /// With no processes of ours there is nothing to fail or to hang, so a lost peer is only waited for.
    fn for_export(mut self, reader: &mut Reader, stays: bool) -> Self {
        self.check_flexibility(reader, Some("this command restarts no process"));
        let export = Export::read(reader, stays);
        // The state folder goes with the agent, and what `agent env` has fetched must not.
        self.buckets.stage_dir.get_or_insert(export.folder.join(STAGED));
        self.buckets.upload = None;
        self.needs.settings.push(("the command", if stays { "sidecar" } else { "env" }.into()));
        let join_timeout = if stays { limits::DURATION } else { self.policy.join_timeout };
        Self {
            export: Some(export),
            policy: Policy {
                max_restarts: u32::MAX,
                hang_timeout: HangTimeout::Off,
                join_timeout,
                return_timeout: None,
                ..self.policy
            },
            stays_after_verdict: false,
            before_restart: None,
            python_hook: false,
            report: None,
            keeps_history: false,
            ..self
        }
    }

    /// `fixed_slots` says why no machine can take another's slot.
    fn check_flexibility(&self, reader: &mut Reader, fixed_slots: Option<&str>) {
        let size = self.identity.size;
        if let Some(why) = fixed_slots.or(self.needs.fixed_size).filter(|_| size.is_elastic()) {
            reader.mistake(format!(
                "the size cannot be elastic ({}), because {why}; give one number",
                size.range()
            ));
        }
        if let Some(why) = fixed_slots.filter(|_| size.spares > 0) {
            reader.mistake(format!("there can be no --spares, because {why}"));
        }
    }

    pub fn stage_dir(&self, state_dir: &Path) -> PathBuf {
        self.buckets.stage_dir.clone().unwrap_or_else(|| state_dir.join(STAGED))
    }

    pub fn plan(&self, launch: &Launch) -> Plan {
        let mut plan = framework::plan(&*self.framework, &self.workload, launch);
        // A nested torchrun would kill its workers after 30 s. With a little more, the kill is ours to report.
        let grace = self.shutdown_grace.max(self.restart_grace).as_secs() + 2;
        let may_nest = |process: &&mut ProcessPlan| {
            self.export.is_none() && process.variables.get("PET_NNODES").is_some()
        };
        for process in plan.processes.iter_mut().filter(may_nest) {
            process.variables.offer(&self.workload.env, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", grace);
        }
        plan
    }

    /// The same for the agents that are surely of one job, and otherwise `unique`.
    pub fn job_key(&self, unique: u32) -> u32 {
        let (port, is_local) = match &self.identity.meeting {
            Meeting::Alone => return unique,
            Meeting::Host(address) => (address.port(), address.ip().is_loopback()),
            Meeting::Leader(target) | Meeting::Standalone(target) => (target.port, target.is_loopback()),
        };
        let key = (&self.workload.host.namespace, &self.identity.job, port);
        let is_named = is_local || self.identity.job != DEFAULT_JOB;
        if is_named { BuildHasherDefault::<DefaultHasher>::new().hash_one(key) as u32 } else { unique }
    }

    pub fn hello(&self, incarnation: u64) -> Hello {
        let needs = &self.needs;
        let settings =
            [("--framework", self.framework_name.to_owned())].into_iter().chain(needs.settings.clone());
        let settings = settings.chain(self.checkpoints.iter().flat_map(checkpoints::Settings::terms));
        Hello {
            job: self.identity.job.clone(),
            machine: self.identity.machine,
            node: text::node_name(self.workload.env.get(NODE_VARIABLE).unwrap_or(&self.workload.host.node)),
            incarnation,
            admission: 0,
            trainers: needs.trainers,
            role: needs.role,
            lost_after: self.lost_after,
            shape: Shape {
                size: self.identity.size,
                needs_roster: needs.roster,
                settings: settings.map(|(name, value)| (name.into(), value)).collect(),
            },
            policy: self.policy,
            ledger: Ledger::default(),
            host_memory: None,
            host_node: None,
            age: Duration::ZERO,
            silence: Duration::ZERO,
        }
    }
}

/// The environment that children start from: ours, less our own settings and secrets.
fn inherited(env: &Env) -> Env {
    let mut env = env.clone();
    usage::all_options().for_each(|setting| env.remove(&setting.variable()));
    for name in [
        TOKEN_VARIABLE,
        "PACELINE_HOOK",
        "PACELINE_HOOK_IMPORTS",
        "PACELINE_HOOK_OWNER",
        "PACELINE_HOOK_PARK",
        "PACELINE_HOOK_RESUME",
        "PACELINE_HOOK_SAVES",
        "PACELINE_HOOK_SLURM",
        "PACELINE_HOOK_SPANS",
        "PACELINE_HOOK_TERMINAL",
        "PACELINE_EXIT_CODES",
    ] {
        env.remove(name);
    }
    env
}

fn notify_url(reader: &mut Reader) -> Option<http::Uri> {
    let url = reader.get(NOTIFY, |url| Ok(url.parse::<http::Uri>().ok()))?;
    let url = url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    if url.as_ref().and_then(http::Uri::authority).is_none_or(|it| it.as_str().contains('@')) {
        // The value is not quoted, since it is a secret.
        reader.mistake(
            "--notify must be an http:// or https:// URL, with no user name or password before its host",
        );
    }
    url
}

/// The set-up has a shell of its own.
fn lost_exports(setup: &str) -> Option<String> {
    let sets_variables = |step: &&str| {
        let words = Vec::from_iter(step.split_whitespace());
        matches!(
            *words,
            ["export" | "source" | ".", _, ..] | [_, "activate", ..] | ["module" | "spack", "load", ..]
        )
    };
    let step = setup.split(['\n', ';', '&', '|']).find(sets_variables)?;
    // An exported value may be a secret.
    let step = step.split('=').next().unwrap_or_default().trim();
    Some(format!(
        "what `{step}` sets in --setup does not reach the trainers; if they need it, run them as \
         `bash -c '{step} ... && exec python3 train.py'` with --procs auto"
    ))
}

fn hang_timeout(value: &str) -> Result<HangTimeout, String> {
    if value.eq_ignore_ascii_case("auto") {
        return Ok(HangTimeout::Auto);
    }
    let timeout = parse::or_off(parse::duration_from(Duration::from_millis(1)))(value);
    Ok(timeout.map_err(|why| format!("{why}; or auto, or off"))?.map_or(HangTimeout::Off, HangTimeout::After))
}

fn pattern(value: &str) -> Result<Regex, String> {
    Regex::new(value).map_err(|error| error.to_string())
}

fn fail_pattern(value: &str) -> Result<Regex, String> {
    match pattern(value)? {
        every if every.is_match("") && every.is_match("a") => Err("it matches every line".into()),
        pattern => Ok(pattern),
    }
}

fn stop_signal(value: &str) -> Result<Signal, String> {
    let name = format!("SIG{}", value.to_ascii_uppercase().trim_start_matches("SIG"));
    let signal = value.parse::<i32>().map_or_else(|_| name.parse(), Signal::try_from);
    match signal {
        Ok(Signal::SIGKILL | Signal::SIGSTOP) => Err("no process can handle that signal".into()),
        Ok(signal) => Ok(signal),
        Err(_) => Err("expected a signal, such as SIGTERM, USR1 or 2".into()),
    }
}

pub(crate) fn exit_codes(value: &str) -> Result<BTreeSet<u8>, String> {
    let codes = |range: std::ops::RangeInclusive<u32>| {
        Some(
            u8::try_from(*range.start()).ok().filter(|first| *first > 0)?
                ..=u8::try_from(*range.end()).ok()?,
        )
    };
    let ranges: Option<Vec<_>> =
        parse::ranges(value).and_then(|ranges| ranges.into_iter().map(codes).collect());
    Ok(ranges.ok_or("expected codes from 1 to 255, such as 3,64-78")?.into_iter().flatten().collect())
}

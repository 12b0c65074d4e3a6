//! Flags and environment in, a checked configuration out.

mod identity;
pub(crate) mod options;
mod size;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ArgMatches;
use identity::Source;
pub(crate) use identity::{Identity, Meeting, listen_address};
use options::*;
use paceline_core::lifecycle::{Rules, Venue};
use paceline_model::{Hello, Ledger, Policy, Shape, Size, limits};
use paceline_support::credentials::{self, Credentials};
use paceline_support::settings::{Env, Reader, Sourced};
use paceline_support::{address, parse};
use regex_lite::Regex;

use crate::bucket;
use crate::export::Export;
use crate::framework::{self, Framework, Needs, Workload};
use crate::host::Host;
use crate::output::LogSettings;
use crate::sys::Signal;
use crate::torchrun::Workers;

/// The ways in.
pub(crate) enum Mode {
    Run,
    Torchrun(Box<Workers>),
    /// `agent env` and `agent sidecar`, which start no trainer.
    Export {
        stays: bool,
    },
}

pub(crate) struct Config {
    pub export: Option<Export>,
    pub dry_run: bool,
    pub parks: bool,
    pub identity: Identity,
    pub advertise: Option<Sourced<IpAddr>>,
    pub framework_name: &'static str,
    pub framework: Box<dyn Framework>,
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
    pub fatal_exit_codes: BTreeSet<u8>,
    pub progress_pattern: Option<Regex>,
    pub python_hook: bool,
    /// The modules that parked interpreters import. With none, none is parked.
    pub warm: Vec<String>,
    pub logs: LogSettings,
    pub buckets: bucket::Settings,
    pub http: Option<SocketAddr>,
    pub report: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub credentials: Credentials,
}

impl Config {
    pub(crate) fn read(
        flags: &ArgMatches,
        command: Vec<OsString>,
        env: &Env,
        host: Host,
        mode: Mode,
    ) -> Result<Self, String> {
        let mut reader = Reader::new(flags, env);
        let config = Self::read_with(&mut reader, command, host, mode);
        reader.finish().map(|()| config)
    }

    fn read_with(reader: &mut Reader, command: Vec<OsString>, host: Host, mode: Mode) -> Self {
        let export = if let Mode::Export { stays } = mode { Some(Export::read(reader, stays)) } else { None };
        if let Some(ranks) = reader
            .env()
            .get("LOCAL_WORLD_SIZE")
            .filter(|ranks| *ranks != "1" && export.is_none() && reader.env().get("LOCAL_RANK").is_some())
        {
            reader.mistake(format!("this is one of {ranks} ranks that another launcher started here, so an agent would multiply them"));
        }
        let mut workload = Workload::read(reader, command, inherited(reader.env()), host);
        let (identity, framework_name, framework): (_, _, Box<dyn Framework>) = match mode {
            Mode::Torchrun(workers) => {
                (Identity::read(reader, &workload.host, Source::Torchrun), "torch", workers)
            }
            Mode::Run | Mode::Export { .. } => {
                let entry = framework::Entry::choose(reader);
                let identity = Identity::read(
                    reader,
                    &workload.host,
                    Source::Platform { counts_evaluator: entry.has_evaluator() },
                );
                if let Some((place, sharers)) = identity.node_share {
                    workload.host.gpus.keep_share(&mut workload.env, place, sharers);
                }
                let framework = (entry.read)(reader, &workload, &identity);
                (identity, entry.name, framework)
            }
        };
        let parks =
            reader.get(PARK, parse::switch).unwrap_or(identity.is_rerun && !workload.host.is_interactive);
        let positive = || parse::duration_from(Duration::from_millis(1));
        check_flexibility(reader, identity.size, &framework.needs(), export.is_some());
        let python_hook = !reader.value(NO_PYTHON_HOOK, parse::switch);
        let warm = reader.get(WARM, |value| {
            let modules = modules(value)?;
            match (&export, python_hook) {
                (Some(_), _) => Ok(Vec::new()),
                (None, false) => Err("it needs the hook that --no-python-hook leaves out".into()),
                (None, true) => workload.check_warmable().map(|()| modules),
            }
        });
        let config = Self {
            dry_run: reader.value(DRY_RUN, parse::switch),
            parks: parks && export.is_none(),
            export,
            identity,
            advertise: reader.or_variable(ADVERTISE, "POD_IP", advertised),
            framework_name,
            framework,
            workload,
            setup: reader.get(SETUP, parse::text),
            before_restart: reader.get(BEFORE_RESTART, parse::text),
            check: reader.get(CHECK, parse::text),
            check_timeout: reader.value(CHECK_TIMEOUT, positive()),
            reach_timeout: reader.value(REACH_TIMEOUT, parse::or_off(positive())),
            policy: Policy {
                max_restarts: reader.value(MAX_RESTARTS, parse::number(0..=u32::MAX)),
                refill_after: reader.value(REFILL_AFTER, positive()),
                join_timeout: reader.value(JOIN_TIMEOUT, positive()),
                hang_timeout: reader.value(HANG_TIMEOUT, parse::or_off(positive())),
                last_call: reader.value(LAST_CALL, parse::duration),
                set_aside_after: reader.value(SET_ASIDE_AFTER, parse::or_off(parse::number(1..=1000))),
                startup_timeout: reader.value(STARTUP_TIMEOUT, positive()),
            },
            lost_after: reader.value(LOST_AFTER, parse::duration_from(limits::MIN_LOST_AFTER)),
            disconnected_timeout: reader.value(DISCONNECTED_TIMEOUT, parse::duration),
            restart_grace: reader.value(RESTART_GRACE, parse::duration),
            shutdown_grace: reader.value(SHUTDOWN_GRACE, parse::duration),
            stop_signal: reader.get(STOP_SIGNAL, stop_signal).unwrap_or(Signal::SIGTERM),
            fatal_exit_codes: reader.value(FATAL_EXIT_CODES, exit_codes),
            progress_pattern: reader
                .get(PROGRESS_PATTERN, |pattern| Regex::new(pattern).map_err(|error| error.to_string())),
            python_hook,
            warm: warm.unwrap_or_default(),
            logs: LogSettings::read(reader),
            buckets: bucket::Settings::read(reader),
            http: reader.get(HTTP, address::listen),
            report: reader.get(REPORT, parse::absolute_path),
            state_dir: reader.get(STATE_DIR, parse::path),
            credentials: Credentials::read(reader),
        };
        if config.export.is_some() { config.without_processes() } else { config }
    }

    /// With no processes of ours there is nothing to fail or to hang, so a lost peer is only waited for.
    fn without_processes(self) -> Self {
        let stays = self.export.as_ref().is_some_and(|export| export.stays);
        let join_timeout = if stays { limits::DURATION } else { self.policy.join_timeout };
        let policy = Policy { max_restarts: u32::MAX, hang_timeout: None, join_timeout, ..self.policy };
        Self { policy, before_restart: None, python_hook: false, report: None, ..self }
    }

    /// The state folder goes with the agent, and what `agent env` has fetched must not.
    pub(crate) fn stage_dir(&self, state_dir: &Path) -> PathBuf {
        let parent = self.export.as_ref().map_or(state_dir, |export| &export.folder);
        self.buckets.stage_dir.clone().unwrap_or_else(|| parent.join("staged"))
    }

    pub(crate) fn hello(&self, incarnation: u64) -> Hello {
        let needs = self.framework.needs();
        let command = self
            .export
            .as_ref()
            .map(|export| ("the command", if export.stays { "sidecar" } else { "env" }.to_owned()));
        let terms =
            [("--framework", self.framework_name.to_owned())].into_iter().chain(command).chain(needs.terms);
        Hello {
            job: self.identity.job.clone(),
            machine: self.identity.machine,
            incarnation,
            admission: 0,
            trainers: needs.trainers,
            lost_after: self.lost_after,
            shape: Shape {
                size: self.identity.size,
                needs_roster: needs.roster,
                settings: terms.map(|(name, value)| (name.into(), value)).collect(),
            },
            policy: self.policy,
            ledger: Ledger::default(),
            host_memory: None,
            age: Duration::ZERO,
            silence: Duration::ZERO,
        }
    }

    pub(crate) fn rules(&self) -> Rules {
        let (venue, coordinator) = match &self.identity.meeting {
            Meeting::Alone | Meeting::Host(_) => (Venue::Here, "this machine's coordinator".into()),
            Meeting::Leader(leader) => (Venue::Leader, format!("the leader at {leader}")),
            Meeting::Standalone(coordinator) => {
                (Venue::Standalone, format!("the coordinator at {coordinator}"))
            }
        };
        let needs = self.framework.needs();
        Rules {
            venue,
            coordinator,
            disconnected_timeout: self.disconnected_timeout,
            restart_grace: self.restart_grace,
            shutdown_grace: self.shutdown_grace,
            prepares_each_restart: self.before_restart.is_some()
                || self.check.is_some()
                || needs.tpu.is_some(),
            prepares_each_slot: self.identity.size.spares > 0 && needs.partition.is_some(),
        }
    }
}

fn check_flexibility(reader: &mut Reader, size: Size, needs: &Needs, is_export: bool) {
    let fixed_places = is_export.then_some("this command restarts no process").or(needs.fixed_places);
    if let Some(why) = fixed_places.or(needs.fixed_size).filter(|_| size.is_elastic()) {
        reader.mistake(format!(
            "the size cannot be elastic ({}), because {why}; give one number",
            size.range()
        ));
    }
    if let Some(why) = fixed_places.filter(|_| size.spares > 0) {
        reader.mistake(format!("there can be no --spares, because {why}"));
    }
}

/// The environment that children start from: ours, less our own settings and secrets.
fn inherited(env: &Env) -> Env {
    let mut env = env.clone();
    options::all().for_each(|setting| env.remove(&setting.variable()));
    for name in [
        credentials::TOKEN_VARIABLE,
        "PACELINE_HOOK",
        "PACELINE_HOOK_OWNER",
        "PACELINE_HOOK_PARK",
        "PACELINE_EXIT_CODES",
    ] {
        env.remove(name);
    }
    env
}

fn advertised(value: &str) -> Result<IpAddr, String> {
    match address::ip(value)? {
        address if address.is_unspecified() => {
            Err("peers cannot dial that; give this pod's own address".into())
        }
        address => Ok(address),
    }
}

fn modules(value: &str) -> Result<Vec<String>, String> {
    let is_name = |name: &str| {
        name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let module = |module: &str| module.split('.').all(is_name).then(|| module.into());
    let modules: Option<_> = value.split(',').map(str::trim).map(module).collect();
    modules.ok_or("expected Python modules, such as torch or torch,dgl.distributed".into())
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

fn exit_codes(value: &str) -> Result<BTreeSet<u8>, String> {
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

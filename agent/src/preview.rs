//! What the launcher asks about an agent that it has not started yet.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Arg;
use paceline_model::Size;
use paceline_plan::config::{Config, Mode};
use paceline_plan::host::{Gpus, Host};
use paceline_plan::launch::Partition;
use paceline_plan::options::{DRY_RUN, TLS_CA, TLS_CERT, TLS_CLIENT_CA, TLS_KEY, TOKEN_FILE};
use paceline_plan::settings::{Env, Setting};
use paceline_plan::torchrun::{Arguments, translate};
use paceline_plan::usage;
use paceline_process::host;
use paceline_support::credentials::Credentials;

use crate::settings;

pub struct Preview {
    pub framework: &'static str,
    pub size: Size,
    pub trainers: u32,
    /// Its machines cannot share one network and /dev/shm.
    pub needs_own_address: bool,
    /// Where its services listen.
    pub ports: Vec<u16>,
    /// It fetches a partition into the stage folder.
    pub fetches_partition: bool,
    /// The folders of `--stage`.
    pub staged: Vec<PathBuf>,
    /// `--checkpoint-dir`.
    pub checkpoints: Option<PathBuf>,
    pub logs_json: bool,
    pub max_restarts: u32,
    pub shutdown_grace: Duration,
    pub warnings: Vec<String>,
}

impl Preview {
    /// Checks the arguments that would follow `agent run` on this host. The error is for the user.
    pub fn here(arguments: &[OsString], env: &Env) -> Result<Self, String> {
        read_run(arguments, env, host::read(env)).map(Self::of)
    }

    /// Checks the words after `agent` for a pod. Files that `env` names are not here to be read.
    pub fn in_a_pod(words: &[OsString], mut env: Env, gpus: u32) -> Result<Self, String> {
        [TOKEN_FILE, TLS_CA, TLS_CERT, TLS_CLIENT_CA, TLS_KEY]
            .iter()
            .for_each(|setting| env.remove(&setting.variable()));
        env.remove("GOOGLE_APPLICATION_CREDENTIALS");
        let host = Host { cpus: 1, gpus: Gpus { visible: gpus, ..Gpus::default() }, ..Host::default() };
        match words {
            [name, rest @ ..] if name == "torchrun" => {
                let translation =
                    translate(&Arguments::parse(rest, &env)?, &env, &host, "python".into(), "unique")?;
                settings::read(&Default::default(), &env, host, Mode::Torchrun(translation.into()))
            }
            _ => read_run(words.get(1..).unwrap_or_default(), &env, host),
        }
        .map(Self::of)
    }

    fn of((config, _): (Config, Credentials)) -> Self {
        let needs = config.needs.clone();
        Self {
            framework: config.framework_name,
            size: config.identity.size,
            trainers: needs.trainers,
            needs_own_address: needs.primary_ipv4,
            ports: needs.ports,
            fetches_partition: matches!(needs.partition, Some(Partition::Remote(_))),
            staged: config.buckets.stages.iter().map(|(_, folder)| folder.clone()).collect(),
            checkpoints: config.checkpoints.clone().map(|it| it.folder),
            logs_json: config.logs.is_json,
            max_restarts: config.policy.max_restarts,
            shutdown_grace: config.shutdown_grace,
            warnings: needs.warnings,
        }
    }
}

fn read_run(arguments: &[OsString], env: &Env, host: Host) -> Result<(Config, Credentials), String> {
    let flags = usage::run_command().try_get_matches_from(arguments);
    let flags = flags.map_err(|error| error.to_string().trim_start_matches("error: ").to_owned())?;
    settings::read(&flags, env, host, Mode::Run(usage::training_command(&flags)))
}

/// The options of `agent run`, for commands that pass them on.
pub fn run_options() -> impl Iterator<Item = (Setting, Arg)> {
    let options =
        usage::run_options().map(|(heading, setting)| (*setting, setting.arg().help_heading(heading)));
    [(DRY_RUN, DRY_RUN.arg())].into_iter().chain(options)
}

//! What the launcher asks about an agent that it has not started yet.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Arg;
use paceline_model::Size;
use paceline_support::credentials::{TLS_CA, TLS_CERT, TLS_CLIENT_CA, TLS_KEY, TOKEN_FILE};
use paceline_support::settings::{Env, Setting};

use crate::config::options::{self, DRY_RUN};
use crate::config::{Config, Mode};
use crate::framework::Partition;
use crate::host::{Gpus, Host};
use crate::{cli, torchrun};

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
    pub logs_json: bool,
    pub max_restarts: u32,
    pub shutdown_grace: Duration,
}

impl Preview {
    /// Checks the arguments that would follow `agent run` on this host. The error is for the user.
    pub fn here(arguments: &[OsString], env: &Env) -> Result<Self, String> {
        read_run(arguments, env, Host::read(env)).map(Self::of)
    }

    /// Checks the words after `agent` for a pod. Files that `env` names are not here to be read.
    pub fn in_a_pod(words: &[OsString], mut env: Env, gpus: u32) -> Result<Self, String> {
        [TOKEN_FILE, TLS_CA, TLS_CERT, TLS_CLIENT_CA, TLS_KEY]
            .iter()
            .for_each(|setting| env.remove(&setting.variable()));
        env.remove("GOOGLE_APPLICATION_CREDENTIALS");
        let host = Host { cpus: 1, gpus: Gpus { visible: gpus, ..Gpus::default() }, ..Host::default() };
        match words {
            [name, rest @ ..] if name == "torchrun" => torchrun::preview(rest, &env, host),
            _ => read_run(words.get(1..).unwrap_or_default(), &env, host),
        }
        .map(Self::of)
    }

    fn of(config: Config) -> Self {
        let needs = config.framework.needs();
        Self {
            framework: config.framework_name,
            size: config.identity.size,
            trainers: needs.trainers,
            needs_own_address: needs.primary_ipv4,
            ports: needs.ports,
            fetches_partition: matches!(needs.partition, Some(Partition::Remote(_))),
            staged: config.buckets.stages.iter().map(|(_, folder)| folder.clone()).collect(),
            logs_json: config.logs.is_json,
            max_restarts: config.policy.max_restarts,
            shutdown_grace: config.shutdown_grace,
        }
    }
}

fn read_run(arguments: &[OsString], env: &Env, host: Host) -> Result<Config, String> {
    let flags = cli::run_command().try_get_matches_from(arguments);
    let flags = flags.map_err(|error| error.to_string().trim_start_matches("error: ").to_owned())?;
    Config::read(&flags, cli::training_command(&flags), env, host, Mode::Run)
}

/// The options of `agent run`, for commands that pass them on.
pub fn run_options() -> impl Iterator<Item = (Setting, Arg)> {
    let settings = options::ALL.iter().flat_map(|(_, settings)| *settings).copied();
    [(DRY_RUN, DRY_RUN.arg())].into_iter().chain(settings.zip(options::args()))
}

//! Reads the agent's settings, and makes each component's own of them.

use std::time::Duration;

use clap::ArgMatches;
use paceline_core::lifecycle::{Hosting, Rules};
use paceline_plan::config::{Config, Mode};
use paceline_plan::host::{self, Host};
use paceline_plan::identity::Meeting;
use paceline_plan::settings::{Env, Reader};
use paceline_plan::workload::Workload;
use paceline_process::monitor::GpuSettings;
use paceline_support::credentials::Credentials;

pub(crate) fn read(
    flags: &ArgMatches,
    env: &Env,
    host: Host,
    mode: Mode,
) -> Result<(Config, Credentials), String> {
    Reader::read(flags, env, |reader| (Config::read(reader, host, mode), Credentials::read(reader)))
}

pub(crate) fn rules(config: &Config) -> Rules {
    let (hosting, coordinator) = match &config.identity.meeting {
        Meeting::Alone | Meeting::Host(_) => (Hosting::Here, "this machine's coordinator".into()),
        Meeting::Leader(leader) => (Hosting::Leader, format!("the leader at {leader}")),
        Meeting::Standalone(coordinator) => {
            (Hosting::Standalone, format!("the coordinator at {coordinator}"))
        }
    };
    let needs = &config.needs;
    Rules {
        hosting,
        coordinator,
        disconnected_timeout: config.disconnected_timeout,
        restart_grace: config.restart_grace,
        shutdown_grace: config.shutdown_grace,
        max_errors: config.max_errors,
        fatal_exit_codes: config.fatal_exit_codes.clone(),
        stays_after_verdict: config.stays_after_verdict,
        has_checkpoint_dir: config.checkpoints.is_some(),
        auto_resume: config.auto_resume,
        is_task: config.identity.is_one_step,
        prepares_each_restart: config.before_restart.is_some()
            || config.check.is_some()
            || needs.tpu.is_some()
            || (config.workload.host.gpus.has_nvidia_smi && config.export.is_none()),
        prepares_each_slot: config.identity.size.spares > 0 && needs.partition.is_some(),
    }
}

pub(crate) fn gpus(config: &Config) -> GpuSettings {
    let Workload { host, env, .. } = &config.workload;
    GpuSettings {
        are_expected: host.gpus.visible > 0 && !host.gpus.are_amd,
        visible: env.raw(host::LIST).map(|list| list.to_string_lossy().into()),
    }
}

/// How long a folder that the agent cannot do without may take to answer: by default, a minute.
pub(crate) fn disk_patience(config: &Config) -> Duration {
    6 * config.lost_after
}

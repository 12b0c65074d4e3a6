//! Reads the agent's settings, and makes each component's own of them.

use clap::ArgMatches;
use paceline_core::lifecycle::{Rules, Venue};
use paceline_plan::config::{Config, Mode};
use paceline_plan::host::Host;
use paceline_plan::identity::Meeting;
use paceline_plan::settings::{Env, Reader};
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
    let (venue, coordinator) = match &config.identity.meeting {
        Meeting::Alone | Meeting::Host(_) => (Venue::Here, "this machine's coordinator".into()),
        Meeting::Leader(leader) => (Venue::Leader, format!("the leader at {leader}")),
        Meeting::Standalone(coordinator) => (Venue::Standalone, format!("the coordinator at {coordinator}")),
    };
    let needs = &config.needs;
    Rules {
        venue,
        coordinator,
        disconnected_timeout: config.disconnected_timeout,
        restart_grace: config.restart_grace,
        shutdown_grace: config.shutdown_grace,
        prepares_each_restart: config.before_restart.is_some()
            || config.check.is_some()
            || needs.tpu.is_some(),
        prepares_each_slot: config.identity.size.spares > 0 && needs.partition.is_some(),
    }
}

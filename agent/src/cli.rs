//! The `agent` command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use paceline_proto::exit_code;
use paceline_support::settings::{Env, Reader, Setting};
use paceline_support::{console, parse};

use crate::config::Config;
use crate::config::options::{self, STATE_DIR, TERMINATION_LOG};
use crate::host::Host;
use crate::{run, status};

const COMMAND: &str = "command";

pub(crate) fn run_command() -> Command {
    let command = Arg::new(COMMAND).value_name("COMMAND").num_args(1..).last(true).required(true);
    Command::new("run")
        .about("Join the job, and run COMMAND as this machine's part of it")
        .after_help(
            "Each option is also a variable: --max-restarts is PACELINE_MAX_RESTARTS.\n\
             In COMMAND, $(NAME) is replaced for the variables that the agent generates.",
        )
        .args(options::args())
        .arg(command.value_parser(value_parser!(OsString)).help("The training command and its arguments"))
}

fn command() -> Command {
    let switch = |name, help| Arg::new(name).long(name).help(help).action(ArgAction::SetTrue);
    let which_agent = STATE_DIR.arg().help("The agent's state folder, if several run here");
    let status =
        Command::new("status").about("Show the whole job, as seen from the agent in this pod").args([
            switch("json", "Print JSON"),
            switch("watch", "Show it again every second"),
            which_agent.clone(),
        ]);
    let stacks = Command::new("stacks")
        .about("Show where every rank's Python is, and disturb nothing")
        .arg(which_agent);
    Command::new("agent")
        .version(env!("CARGO_PKG_VERSION"))
        .about("The entrypoint of a distributed training pod")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([run_command(), status, stacks])
}

/// Runs the `agent` command with this process's arguments and environment.
pub fn main() -> ExitCode {
    let (flags, env) = (command().get_matches(), std::env::vars_os().collect());
    let outcome = match flags.subcommand() {
        Some(("run", flags)) => {
            Ok(run::run(read_config(flags, &env), &env, path(flags, &env, TERMINATION_LOG)))
        }
        Some(("status", flags)) => status::status(
            path(flags, &env, STATE_DIR),
            &env,
            flags.get_flag("json"),
            flags.get_flag("watch"),
        ),
        Some(("stacks", flags)) => status::stacks(path(flags, &env, STATE_DIR), &env),
        _ => Ok(ExitCode::from(exit_code::BAD_SETTINGS)),
    };
    outcome.unwrap_or_else(|error| console::fail(exit_code::FAILURE, &error))
}

pub(crate) fn training_command(flags: &ArgMatches) -> Vec<OsString> {
    flags.get_many::<OsString>(COMMAND).into_iter().flatten().cloned().collect()
}

fn read_config(flags: &ArgMatches, env: &Env) -> Result<Config, String> {
    Config::read(flags, training_command(flags), env, Host::read(env))
}

fn path(flags: &ArgMatches, env: &Env, setting: Setting) -> Option<PathBuf> {
    Reader::new(flags, env).get(setting, parse::path)
}

/// What the launcher needs to know of an `agent run` before it starts one.
#[doc(hidden)]
pub struct Preview {
    pub trainers: u32,
    /// Its machines cannot share one network and /dev/shm.
    pub needs_own_address: bool,
}

/// Checks the arguments that would follow `agent run`. The error is for the user.
#[doc(hidden)]
pub fn preview(arguments: &[OsString], env: &Env) -> Result<Preview, String> {
    let flags = run_command().no_binary_name(true).try_get_matches_from(arguments);
    let flags = flags.map_err(|error| error.to_string().trim_start_matches("error: ").to_owned())?;
    let needs = read_config(&flags, env)?.framework.needs();
    Ok(Preview { trainers: needs.trainers, needs_own_address: needs.primary_ipv4 })
}

/// The options of `agent run`, for commands that pass them on.
#[doc(hidden)]
pub fn run_options() -> impl Iterator<Item = Arg> {
    options::args()
}

//! The `agent` command.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Arg, ArgMatches, Command, value_parser};
use paceline_model::exit_code;
use paceline_support::settings::{Env, Reader, Setting};
use paceline_support::{completions, console, parse};

use crate::config::options::{self, DRY_RUN, TERMINATION_LOG};
use crate::config::{Config, Mode};
use crate::host::Host;
use crate::run::{self, Start, TerminationLog};
use crate::{install, status, sys, torchrun};

const COMMAND: &str = "command";
const FOLDER: &str = "folder";
const ALSO_VARIABLES: &str = "Each option is also a variable: --join-timeout is PACELINE_JOIN_TIMEOUT.";

/// The options of `agent run`, with no command.
pub(crate) fn options_command() -> Command {
    Command::new("run").no_binary_name(true).arg(DRY_RUN.arg()).args(options::args())
}

pub(crate) fn run_command() -> Command {
    let command = Arg::new(COMMAND).value_name("COMMAND").num_args(1..).last(true).required(true);
    options_command()
        .about("Join the job, and run COMMAND as this machine's part of it")
        .after_help(format!(
            "{ALSO_VARIABLES}\nIn COMMAND, $(NAME) is replaced for the variables that the agent generates."
        ))
        .arg(command.value_parser(value_parser!(OsString)).help("The training command and its arguments"))
}

fn command() -> Command {
    let exporting =
        |name, about| Command::new(name).about(about).after_help(ALSO_VARIABLES).args(options::export_args());
    let install = Command::new("install")
        .about("Copy this program into a folder, such as a volume that the training container shares")
        .arg(Arg::new(FOLDER).value_name("DIR").required(true).value_parser(value_parser!(PathBuf)));
    Command::new("agent")
        .version(env!("CARGO_PKG_VERSION"))
        .about("The entrypoint of a distributed training pod")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(run_command().no_binary_name(false))
        .subcommand(exporting(
            "env",
            "Meet the other machines, write ip_config, and print this machine's variables",
        ))
        .subcommand(exporting(
            "sidecar",
            "Write the same into a shared folder, and stay to report the job's health",
        ))
        .subcommand(Command::new("torchrun").about("Take torchrun's command line unchanged"))
        .subcommands(status::commands())
        .subcommands([install, completions::command()])
}

/// Runs the `agent` command with this process's arguments and environment.
pub fn main() -> ExitCode {
    sys::resolve_names_without_plugins();
    let (words, env): (Vec<OsString>, Env) = (std::env::args_os().collect(), std::env::vars_os().collect());
    match words.as_slice() {
        [program, rest @ ..] if Path::new(program).ends_with("torchrun") => {
            return torchrun::main(program.as_ref(), rest, &env);
        }
        [program, name, rest @ ..] if name == "torchrun" => {
            return torchrun::main(program.as_ref(), rest, &env);
        }
        _ => {}
    }
    let flags = command().try_get_matches_from(&words).unwrap_or_else(|error| {
        if error.use_stderr() && words.get(1).is_some_and(|name| name == "run" || name == "sidecar") {
            termination_log(None, &env).write(&error.to_string());
        }
        error.exit()
    });
    let start = |flags, mode| {
        let start = read_config(flags, &env, mode).map(|config| Start { config, listener: None });
        Ok(run::run(start, &env, termination_log(Some(flags), &env)))
    };
    let outcome = match flags.subcommand() {
        Some(("run", flags)) => start(flags, Mode::Run),
        Some(("env", flags)) => start(flags, Mode::Export { stays: false }),
        Some(("sidecar", flags)) => start(flags, Mode::Export { stays: true }),
        Some((name @ ("status" | "logs" | "stacks"), flags)) => status::run(name, flags, &env),
        Some(("install", flags)) => flags
            .get_one::<PathBuf>(FOLDER)
            .map_or(Ok(()), |folder| install::install(folder))
            .map(|()| ExitCode::SUCCESS),
        Some((completions::NAME, flags)) => Ok(completions::print(command(), flags)),
        _ => Ok(ExitCode::from(exit_code::BAD_SETTINGS)),
    };
    outcome.unwrap_or_else(|error| console::fail(exit_code::FAILURE, &error))
}

pub(crate) fn training_command(flags: &ArgMatches) -> Vec<OsString> {
    flags.try_get_many::<OsString>(COMMAND).into_iter().flatten().flatten().cloned().collect()
}

fn read_config(flags: &ArgMatches, env: &Env, mode: Mode) -> Result<Config, String> {
    Config::read(flags, training_command(flags), env, Host::read(env), mode)
}

/// Read apart from the other settings, since it is where their mistakes go.
pub(crate) fn termination_log(flags: Option<&ArgMatches>, env: &Env) -> TerminationLog {
    let by_variable = || env.get(&TERMINATION_LOG.variable()).map(PathBuf::from);
    TerminationLog(flags.map_or_else(by_variable, |flags| path(flags, env, TERMINATION_LOG)))
}

fn path(flags: &ArgMatches, env: &Env, setting: Setting) -> Option<PathBuf> {
    Reader::new(flags, env).get(setting, parse::path)
}

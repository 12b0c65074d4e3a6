//! The `agent` command.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Arg, Command, value_parser};
use paceline_model::exit_code;
use paceline_plan::config::Mode;
use paceline_plan::settings::Env;
use paceline_plan::usage;
use paceline_process::{host, sys};
use paceline_support::{completions, console};

use crate::run::{self, Start, TerminationLog};
use crate::{history, init, install, settings, status, torchrun};

const FOLDER: &str = "folder";

fn command() -> Command {
    let exporting = |name, about| usage::export_command(name).about(about);
    let install = Command::new("install")
        .about("Copy this program into a folder, such as a volume that the training container shares")
        .arg(Arg::new(FOLDER).value_name("DIR").required(true).value_parser(value_parser!(PathBuf)));
    Command::new("agent")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Start and supervise this machine's part of a distributed training job")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(usage::run_command().no_binary_name(false))
        .subcommand(exporting(
            "env",
            "Meet the other machines, write ip_config, and print this machine's variables",
        ))
        .subcommand(exporting(
            "sidecar",
            "Write the same into a shared folder, and stay to report the job's health",
        ))
        .subcommand(Command::new("torchrun").about("Run a torchrun command line unchanged"))
        .subcommands(status::commands())
        .subcommands([history::command(), install, init::command(), completions::command()])
}

/// Runs the `agent` command with this process's arguments and environment.
pub fn main() -> ExitCode {
    sys::resolve_names_without_plugins();
    let (words, env): (Vec<OsString>, Env) = (std::env::args_os().collect(), std::env::vars_os().collect());
    let env = paceline_plan::with_whole_tf_config(env);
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
            TerminationLog::read(None, &env).write(&error.to_string());
        }
        error.exit()
    });
    let start = |flags, mode| {
        let read = settings::read(flags, &env, host::read(&env), mode);
        let start = read.map(|(config, credentials)| Start { config, credentials, listener: None });
        Ok(run::run(start, &env, TerminationLog::read(Some(flags), &env)))
    };
    let outcome = match flags.subcommand() {
        Some(("run", flags)) => start(flags, Mode::Run(usage::training_command(flags))),
        Some(("env", flags)) => start(flags, Mode::Export { stays: false }),
        Some(("sidecar", flags)) => start(flags, Mode::Export { stays: true }),
        Some((name @ ("status" | "logs" | "stacks" | "checkpoint"), flags)) => status::run(name, flags, &env),
        Some(("history", flags)) => history::run(flags, &env),
        Some(("init", flags)) => init::run(flags),
        Some(("install", flags)) => flags
            .get_one::<PathBuf>(FOLDER)
            .map_or(Ok(()), |folder| install::install(folder))
            .map(|()| ExitCode::SUCCESS),
        Some((completions::NAME, flags)) => Ok(completions::print(command(), flags)),
        _ => Ok(ExitCode::from(exit_code::BAD_SETTINGS)),
    };
    outcome.unwrap_or_else(|error| console::fail(exit_code::FAILURE, &error))
}

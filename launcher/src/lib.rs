//! Runs Paceline jobs from a workstation.

mod local;
#[doc(hidden)]
pub mod sandbox;

use std::process::ExitCode;

use clap::Command;
use paceline_proto::exit_code;
use paceline_support::console;

fn command() -> Command {
    Command::new("paceline")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Run distributed training jobs under Paceline's agent")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(local::command())
        .subcommands(sandbox::helper::commands())
}

/// Runs the `paceline` command with this process's arguments and environment.
pub fn main() -> ExitCode {
    let (flags, env) = (command().get_matches(), std::env::vars_os().collect());
    let outcome = match flags.subcommand() {
        Some(("local", flags)) => local::run(flags, &env),
        Some((helper, flags)) => sandbox::helper::run(helper, flags),
        None => Err("a command is needed".into()),
    };
    outcome.unwrap_or_else(|mistake| console::fail(exit_code::BAD_SETTINGS, &mistake))
}

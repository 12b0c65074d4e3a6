//! Runs Paceline jobs from a workstation.

mod cluster;
mod history;
mod inject;
mod launch;
mod local;
mod manifest;
#[doc(hidden)]
pub mod sandbox;
mod webhook;

use std::process::ExitCode;

use clap::Command;
use paceline_model::exit_code;
use paceline_support::{completions, console};

fn command() -> Command {
    Command::new("paceline")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Run distributed training jobs under Paceline's agent")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(local::command())
        .subcommands([inject::cli::command(), inject::cli::uninject_command()])
        .subcommands(launch::cli::commands())
        .subcommands([cluster::list::command(), cluster::status::command(), cluster::read_logs::command()])
        .subcommands(history::commands())
        .subcommands([cluster::checkpoint::command(), webhook::command(), completions::command()])
        .subcommands([webhook::prepare::command(), history::events::command()])
        .subcommands(sandbox::helper::commands())
}

/// Runs the `paceline` command with this process's arguments and environment.
pub fn main() -> ExitCode {
    let words = launch::cli::with_action_first(std::env::args_os().collect());
    let (flags, env) = (command().get_matches_from(words), std::env::vars_os().collect());
    let outcome = match flags.subcommand() {
        Some(("local", flags)) => local::run(flags, &env),
        Some(("inject", flags)) => inject::cli::run(flags, &env),
        Some(("uninject", flags)) => inject::cli::uninject(flags, &env),
        Some((action @ ("up" | "down" | "reload" | "print"), flags)) => launch::run(action, flags, &env),
        Some(("status", flags)) => cluster::status::run(flags, &env),
        Some(("list", flags)) => cluster::list::run(flags, &env),
        Some(("logs", flags)) => cluster::read_logs::run(flags, &env),
        Some(("history", flags)) => history::history(flags, &env),
        Some(("nodes", flags)) => history::nodes(flags, &env),
        Some((history::events::NAME, flags)) => history::events::run(flags, &env),
        Some(("webhook", flags)) => webhook::run(flags, &env),
        Some((webhook::prepare::NAME, flags)) => webhook::prepare::run(flags, &env),
        Some(("checkpoint", flags)) => cluster::checkpoint::run(flags, &env),
        Some((completions::NAME, flags)) => Ok(completions::print(command(), flags)),
        Some((helper, flags)) => sandbox::helper::run(helper, flags),
        None => Err("a command is needed".into()),
    };
    outcome.unwrap_or_else(|mistake| console::fail(exit_code::BAD_SETTINGS, &mistake))
}

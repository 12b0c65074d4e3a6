//! The `completions` subcommand that each program has.

use std::path::Path;
use std::process::ExitCode;

use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;

use crate::console;

pub const NAME: &str = "completions";

pub fn command() -> Command {
    Command::new(NAME)
        .about("Print a completion script for a shell")
        .arg(Arg::new("shell").value_name("SHELL").required(true).value_parser(value_parser!(Shell)))
}

/// The script completes the name that the program was called by, since it is installed under two.
pub fn print(mut program: Command, flags: &ArgMatches) -> ExitCode {
    let called = std::env::args_os().next().unwrap_or_default();
    let name = Path::new(&called).file_name().and_then(|name| name.to_str()).unwrap_or(program.get_name());
    let (name, mut script) = (name.to_owned(), Vec::new());
    let shell = flags.get_one::<Shell>("shell").copied().unwrap_or(Shell::Bash);
    clap_complete::generate(shell, &mut program, name, &mut script);
    console::print(&String::from_utf8_lossy(&script))
}

//! `agent init`, for a controller that would recreate a pod without end while its init container fails.
//!
//! It leaves the failure beside the agent's program, and lets the pod go on so that the agent can report it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{fs, io};

use clap::{Arg, ArgMatches, value_parser};
use paceline_model::text;
use paceline_support::console;

const TRIES: u32 = 3;
const PAUSE: Duration = Duration::from_secs(2);

pub(crate) fn command() -> clap::Command {
    let words = Arg::new("command").value_name("COMMAND").num_args(1..).last(true).required(true);
    clap::Command::new("init")
        .about("Run an init container's command, and leave its failure for this pod's agent to report")
        .args([
            Arg::new("name").value_name("NAME").required(true),
            words.value_parser(value_parser!(OsString)),
        ])
}

fn record() -> io::Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("init-failure"))
}

pub(crate) fn failure() -> Option<String> {
    Some(text::line(&record().and_then(fs::read_to_string).ok()?, 500))
}

pub(crate) fn run(flags: &ArgMatches) -> Result<ExitCode, String> {
    let name = flags.get_one::<String>("name").map_or("", String::as_str);
    let words = Vec::from_iter(flags.get_many::<OsString>("command").into_iter().flatten());
    // Kubernetes would not have started this one after an earlier one's failure.
    let Some((program, arguments)) = words.split_first().filter(|_| failure().is_none()) else {
        return Ok(ExitCode::SUCCESS);
    };
    let mut why = String::new();
    for tried in 0..TRIES {
        std::thread::sleep(PAUSE * tried);
        why = match Command::new(program).args(arguments).status() {
            Ok(status) if status.success() => return Ok(ExitCode::SUCCESS),
            Ok(status) => status.to_string(),
            Err(error) => format!("cannot start {}: {error}", program.display()),
        };
        console::note(&format!("warning: init container {name} failed ({why})"));
    }
    let failure = format!("init container {name} failed {TRIES} times ({why}); see its log");
    record().and_then(|path| fs::write(path, &failure)).map_err(|error| format!("{failure}: {error}"))?;
    Ok(ExitCode::SUCCESS)
}

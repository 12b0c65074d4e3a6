//! `agent status` and `agent stacks`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use paceline_proto::{JobStatus, text};
use paceline_support::console;
use paceline_support::settings::Env;
use serde::de::DeserializeOwned;

use super::{Request, screen};
use crate::state_dir;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn status(
    state_dir: Option<PathBuf>,
    env: &Env,
    json: bool,
    watch: bool,
) -> Result<ExitCode, String> {
    let folder = locate(state_dir, env)?;
    let mut status: JobStatus = ask(&folder, &Request::Status)?;
    loop {
        let shown = match (json, watch) {
            (true, true) => serde_json::to_string(&status).map_err(|error| error.to_string())?,
            (true, false) => serde_json::to_string_pretty(&status).map_err(|error| error.to_string())?,
            (false, _) => screen::render(&status),
        };
        if !watch {
            return Ok(console::print(&shown));
        }
        let clear = if !json && io::IsTerminal::is_terminal(&io::stdout()) { "\x1b[H\x1b[2J" } else { "" };
        if writeln!(io::stdout(), "{clear}{shown}").is_err() {
            return Ok(ExitCode::SUCCESS);
        }
        std::thread::sleep(WATCH_INTERVAL);
        if state_dir::connect(&folder).is_err() {
            console::note("the agent has exited");
            return Ok(ExitCode::SUCCESS);
        }
        status = ask(&folder, &Request::Status)?;
    }
}

pub(crate) fn stacks(state_dir: Option<PathBuf>, env: &Env) -> Result<ExitCode, String> {
    let stacks: String = ask(&locate(state_dir, env)?, &Request::Stacks)?;
    Ok(console::print(&text::block(&stacks, usize::MAX)))
}

fn locate(given: Option<PathBuf>, env: &Env) -> Result<PathBuf, String> {
    let folders = given.map_or_else(|| state_dir::find(env), |given| vec![given]);
    let (first, others) = folders
        .split_first()
        .ok_or("no agent is running here as this user; if one is, give its --state-dir")?;
    if others.is_empty() {
        return Ok(first.clone());
    }
    // Several machines of one job, as under `paceline local`, all give the same answer.
    let job =
        |folder: &PathBuf| ask::<JobStatus>(folder, &Request::Status).map(|status| (status.job, status.run));
    let jobs: Vec<_> = folders.iter().map(job).collect();
    if jobs.iter().all(|job| job.is_ok() && Some(job) == jobs.first()) {
        return Ok(first.clone());
    }
    let line = |(folder, job): (&PathBuf, Result<(String, _), _>)| {
        format!(
            "\n  --state-dir {}  ({})",
            folder.display(),
            job.map_or("no answer".into(), |(name, _)| format!("job {name}"))
        )
    };
    Err(format!(
        "several agents are running here; choose one:{}",
        folders.iter().zip(jobs).map(line).collect::<String>()
    ))
}

fn ask<T: DeserializeOwned>(folder: &Path, request: &Request) -> Result<T, String> {
    let exchange = || -> io::Result<Result<T, String>> {
        let mut stream = state_dir::connect(folder)?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        writeln!(stream, "{}", serde_json::to_string(request)?)?;
        Ok(serde_json::from_reader(io::BufReader::new(stream))?)
    };
    exchange().map_err(|error| format!("no agent answers in {}: {error}", folder.display()))?
}

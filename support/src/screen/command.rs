//! What `agent status` and `coordinator status` have in common.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, value_parser};
use paceline_model::{Detail, JobStatus, text};
use paceline_plan::settings::Env;

use crate::console;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const NOT_TRAINING: u8 = 3;

pub fn switch(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help).action(ArgAction::SetTrue)
}

pub fn has_colour(env: &Env) -> bool {
    io::stdout().is_terminal() && env.get("NO_COLOR").is_none() && env.get("TERM") != Some("dumb")
}

pub fn args() -> [Arg; 4] {
    [
        switch("json", "Print JSON"),
        switch("watch", "Show it again every second"),
        Arg::new("machine")
            .long("machine")
            .value_name("N")
            .value_parser(value_parser!(u32))
            .help("Show this machine's processes and GPUs"),
        switch("require-training", "Exit 3 unless an attempt is running and is not hung")
            .conflicts_with("watch"),
    ]
}

#[derive(Clone)]
pub struct View {
    pub is_json: bool,
    watches: bool,
    requires_training: bool,
    pub has_colour: bool,
    pub machine: Option<u32>,
}

pub enum Shown {
    /// With the machine to show if the user named none.
    Job(Box<JobStatus>, Option<u32>),
    Jobs(Vec<JobStatus>),
    /// Ends a watch.
    Gone(&'static str),
}

impl View {
    pub fn read(flags: &ArgMatches, env: &Env) -> Self {
        Self {
            is_json: flags.get_flag("json"),
            watches: flags.get_flag("watch"),
            requires_training: flags.get_flag("require-training"),
            has_colour: has_colour(env),
            machine: flags.get_one("machine").copied(),
        }
    }

    pub fn detail(&self) -> Detail {
        if self.is_json && self.machine.is_none() { Detail::All } else { Detail::Only(self.machine) }
    }

    fn render(&self, shown: &Shown) -> Result<String, String> {
        let json = match shown {
            Shown::Job(status, _) if self.machine >= Some(status.size) => {
                return Err(format!(
                    "the job has {}, numbered from 0",
                    text::counted(status.size, "machine")
                ));
            }
            Shown::Job(status, _) if self.is_json => serde_json::to_value(status),
            Shown::Jobs(all) if self.is_json => serde_json::to_value(all),
            Shown::Job(status, own) => return Ok(super::job(status, self.machine.or(*own), self.has_colour)),
            Shown::Jobs(all) => return Ok(super::jobs(all, self.has_colour)),
            Shown::Gone(why) => return Err((*why).into()),
        };
        let json = json.map_err(|error| error.to_string())?;
        Ok(if self.watches { json.to_string() } else { format!("{json:#}") })
    }

    pub fn show(&self, mut fetch: impl FnMut() -> Result<Shown, String>) -> Result<ExitCode, String> {
        let shown = fetch()?;
        let mut text = self.render(&shown)?;
        if !self.watches {
            let is_training = match &shown {
                Shown::Job(status, _) => status.is_training(),
                Shown::Jobs(all) => all.iter().all(JobStatus::is_training),
                Shown::Gone(_) => false,
            };
            let code = console::print(&text);
            return Ok(if self.requires_training && !is_training { NOT_TRAINING.into() } else { code });
        }
        let clear = if !self.is_json && io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
        while writeln!(io::stdout(), "{clear}{text}").is_ok() {
            std::thread::sleep(WATCH_INTERVAL);
            match fetch() {
                Ok(Shown::Gone(why)) => {
                    console::note(why);
                    break;
                }
                // Whoever watches a restart wants to see what comes after it.
                shown => match shown.and_then(|shown| self.render(&shown)) {
                    Ok(next) => text = next,
                    Err(why) if self.is_json => text = serde_json::json!({"error": why}).to_string(),
                    Err(why) => text = format!("error: {why}"),
                },
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

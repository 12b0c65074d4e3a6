//! What `agent history` and `paceline history` have in common.

use std::process::ExitCode;
use std::time::SystemTime;

use clap::{Arg, ArgMatches, value_parser};
use paceline_model::{Record, RunState};
use paceline_plan::settings::Env;

use super::command::{has_colour, switch};
use crate::console;

pub fn args() -> [Arg; 3] {
    [
        Arg::new("name").value_name("JOB|RUN").help("Only this job's runs, or the run with this id"),
        Arg::new("limit")
            .long("limit")
            .value_name("N")
            .default_value("20")
            .value_parser(value_parser!(u32).range(1..=1000))
            .help("How many runs to list"),
        switch("json", "Print JSON, with every attempt's cause and traceback"),
    ]
}

pub struct HistoryView {
    pub name: Option<String>,
    pub limit: u32,
    pub is_json: bool,
    has_colour: bool,
}

impl HistoryView {
    pub fn read(flags: &ArgMatches, env: &Env) -> Self {
        Self {
            name: flags.get_one("name").cloned(),
            limit: flags.get_one("limit").copied().unwrap_or(1),
            is_json: flags.get_flag("json"),
            has_colour: has_colour(env),
        }
    }

    /// The run that is shown in full, beneath the list.
    pub fn chosen(&self, records: &[Record]) -> Option<usize> {
        let is_asked_for = self.name.is_some() || records.len() == 1;
        records
            .iter()
            .position(|it| is_asked_for || matches!(it.phase, RunState::Failed | RunState::Vanished))
    }

    /// The latest come first. `place` ends a sentence that says that there are none.
    pub fn show(&self, records: &[Record], place: &str) -> Result<ExitCode, String> {
        Ok(console::print(&match (&self.name, records.first()) {
            (Some(name), None) => return Err(format!("no job or run named {name} is recorded {place}")),
            _ if self.is_json => serde_json::to_string_pretty(records).map_err(|error| error.to_string())?,
            (None, None) => format!("no run is recorded {place}"),
            _ => {
                let chosen = self.chosen(records).and_then(|place| records.get(place));
                super::history::records(records, chosen, SystemTime::now(), self.has_colour)
            }
        }))
    }
}

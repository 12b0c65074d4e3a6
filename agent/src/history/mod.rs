//! This user's last runs on this machine, and `agent history`.

mod folder;
mod recorder;

use std::process::ExitCode;

use clap::{ArgMatches, Command};
use folder::Folder;
use paceline_plan::settings::Env;
use paceline_support::console;
use paceline_support::screen::history_command::{self, HistoryView};
pub(crate) use recorder::Recorder;

pub(crate) fn command() -> Command {
    Command::new("history")
        .about("List your last runs on this machine, with their verdicts, causes and tracebacks")
        .args(history_command::args())
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let view = HistoryView::read(flags, env);
    let folder = Folder::of(env)
        .ok_or("no history is kept, as neither HOME nor XDG_STATE_HOME is an absolute path")?;
    let read =
        folder.read().map_err(|error| format!("no history is kept in {}: {error}", folder.path.display()))?;
    let mut records = Vec::new();
    for record in read {
        match record {
            Ok(record) => records.push(record),
            Err(why) => console::note(&format!("warning: {why}")),
        }
    }
    records.retain(|it| view.name.as_ref().is_none_or(|name| [&it.job, &it.run].contains(&name)));
    records.sort_by_key(|it| std::cmp::Reverse(it.ended_at));
    records.truncate(view.limit as usize);
    view.show(&records, &format!("in {}", folder.path.display()))
}

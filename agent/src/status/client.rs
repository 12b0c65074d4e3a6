//! `agent status`, `agent logs`, `agent stacks` and `agent checkpoint`, which ask a running agent.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgMatches, Command};
use paceline_model::saving::Outcome;
use paceline_model::{Detail, JobStatus, text};
use paceline_plan::options::STATE_DIR;
use paceline_plan::parse;
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_support::console;
use paceline_support::screen::command::{self, Shown, View, switch};

use super::socket::{ask, has_exited};
use super::{Environment, Request, logs};
use crate::{slurm, state_dir};

const BETWEEN_LOOKS: Duration = Duration::from_millis(200);
const SLURM_JOB: Setting = Setting {
    name: "slurm-job",
    value_name: "ID",
    default: "",
    help: "Ask the agent of this Slurm job, on whichever node [default: SLURM_JOB_ID]",
};

pub(crate) fn commands() -> [Command; 4] {
    let status = Command::new("status")
        .about("Show the whole job, as seen from the agent in this pod")
        .args(command::args())
        .args([
            switch("local", "Do not ask the coordinator, as suits a probe").conflicts_with("machine"),
            switch("env", "Show the generated variables, and where each came from").conflicts_with_all([
                "watch",
                "machine",
                "require-training",
            ]),
        ]);
    let logs = Command::new("logs").about("Print the output of any rank or machine").args(logs::args());
    let stacks = Command::new("stacks").about("Show every rank's Python stack, without stopping it");
    let checkpoint = Command::new("checkpoint")
        .about("Ask all ranks to save at their next step, and wait for the checkpoint");
    [status, logs, stacks, checkpoint].map(|command| {
        command.args([STATE_DIR.arg().help("The agent's state folder, if several run here"), SLURM_JOB.arg()])
    })
}

pub(crate) fn run(name: &str, flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let mut reader = Reader::new(flags, env);
    let slurm_job = reader
        .or_variable(SLURM_JOB, "SLURM_JOB_ID", parse::text)
        .map(|job| slurm::login::job_number(job.value, env));
    let folder = locate(reader.get(STATE_DIR, parse::path), slurm_job.as_deref(), env)?;
    match name {
        "checkpoint" => checkpoint(&folder),
        "logs" => logs::logs(&folder, flags),
        "stacks" => Ok(console::print(&text::block(&ask::<String>(&folder, &Request::Stacks)?, usize::MAX))),
        _ if flags.get_flag("env") => {
            let environment: Environment = ask(&folder, &Request::Environment)?;
            Ok(console::print(&if flags.get_flag("json") {
                format!("{:#}", serde_json::json!(environment))
            } else {
                environment.render()
            }))
        }
        _ => status(&folder, &View::read(flags, env), flags.get_flag("local")),
    }
}

fn checkpoint(folder: &Path) -> Result<ExitCode, String> {
    let request = Request::Save(fastrand::u64(..));
    loop {
        match ask(folder, &request)? {
            Outcome::Waiting => std::thread::sleep(BETWEEN_LOOKS),
            Outcome::Saved { step } => {
                return Ok(console::print(&format!("all ranks have saved step {step}")));
            }
            Outcome::Refused(why) => return Err(format!("no checkpoint was saved: {why}")),
        }
    }
}

/// With the number of the machine that answered.
fn ask_status(folder: &Path, detail: Option<Detail>) -> Result<(Box<JobStatus>, Option<u32>), String> {
    ask(folder, &Request::Status(detail))
}

fn status(folder: &Path, view: &View, is_local: bool) -> Result<ExitCode, String> {
    let mut has_answered = false;
    view.show(|| match ask_status(folder, (!is_local).then(|| view.detail())) {
        Err(_) if has_answered && has_exited(folder) => Ok(Shown::Gone("the agent has exited")),
        answer => {
            has_answered = true;
            answer.map(|(status, own)| Shown::Job(status, own))
        }
    })
}

fn locate(given: Option<PathBuf>, slurm_job: Option<&str>, env: &Env) -> Result<PathBuf, String> {
    let folders = given.map_or_else(|| state_dir::find(env, slurm_job), |given| vec![given]);
    let (first, others) = folders.split_first().ok_or_else(|| match slurm_job {
        Some(job) => slurm::login::ask_in(job, env),
        None => "no agent is running here as this user; if one is, give its --state-dir, or under Slurm give --slurm-job\n`agent history` shows how your last runs ended".into(),
    })?;
    if others.is_empty() {
        return Ok(first.clone());
    }
    // Several machines of one job, as under `paceline local`, all give the same answer.
    let job = |folder: &PathBuf| ask_status(folder, None).map(|(status, _)| (status.job, status.run));
    let jobs: Vec<_> = folders.iter().map(job).collect();
    if jobs.iter().all(|job| job.is_ok() && Some(job) == jobs.first()) {
        return Ok(first.clone());
    }
    let mut message = String::from("several agents are running here; choose one:");
    for (folder, job) in folders.iter().zip(jobs) {
        let job = job.map_or("no answer".into(), |(name, _)| format!("job {name}"));
        message += &format!("\n  --state-dir {}  ({job})", folder.display());
    }
    Err(message)
}

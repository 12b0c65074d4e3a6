//! `paceline status NAME`: `agent status`, from the workstation.

use std::io::Write;
use std::process::ExitCode;
use std::time::SystemTime;

use clap::{ArgMatches, Command};
use paceline_model::exit_code;
use paceline_plan::settings::Env;
use paceline_support::{console, screen};
use serde_json::Value;

use super::progress;
use super::standing::Standing;
use super::{Cluster, Destination, job_command, named_job, replacement};
use crate::manifest::Object;

const SWITCHES: [&str; 3] = ["json", "watch", "require-training"];
/// A pod that was just killed may still be listed as running.
const PODS_TRIED: usize = 3;

pub(crate) fn command() -> Command {
    job_command("status")
        .about("Show a job on Kubernetes, as `agent status` does in its pods")
        .args(screen::command::args())
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let (destination, job) = named_job(flags, env)?;
    let switches = SWITCHES.iter().filter(|name| flags.get_flag(name)).map(|name| format!("--{name}"));
    let machine = flags.get_one::<u32>("machine").map(|machine| format!("--machine={machine}"));
    let arguments: Vec<_> = ["status".to_owned()].into_iter().chain(switches).chain(machine).collect();
    Ok(console::block_on(async {
        show(&destination, job, &arguments)
            .await
            .unwrap_or_else(|error| console::fail(exit_code::FAILURE, &error))
    }))
}

/// Notes whether anything was written.
struct Output(bool);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0 = true;
        std::io::stdout().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        std::io::stdout().flush()
    }
}

async fn show(destination: &Destination, job: &str, arguments: &[String]) -> Result<ExitCode, String> {
    let cluster = Cluster::connect(destination).await?;
    let (workload, pods) = cluster.job(job).await?;
    let (arguments, mut trouble) = (Vec::from_iter(arguments.iter().map(String::as_str)), None);
    let now = SystemTime::now();
    let advice =
        pods.iter().filter_map(|pod| Some((pod.name().into(), replacement::advice(pod, &pods, now)?)));
    let advice = progress::grouped(advice.collect());
    let answers = |pod: &&Value| progress::is_running(pod) && !replacement::is_stranded(pod, now);
    for pod in pods.iter().filter(answers).take(PODS_TRIED) {
        let mut output = Output(false);
        match cluster.run_agent(pod, &arguments, &mut output).await {
            Ok(ran) if output.0 => {
                ran.errors.lines().for_each(console::note);
                if !arguments.contains(&"--json") {
                    from_kubernetes(pods.iter().filter(|pod| !progress::has_started(pod)))
                        .iter()
                        .chain(&advice)
                        .for_each(|line| _ = console::print(line));
                }
                return Ok(ExitCode::from(ran.code));
            }
            Ok(ran) => trouble = Some(format!("pod {}: {}", pod.name(), ran.errors)),
            Err(why) => trouble = Some(why),
        }
    }
    let standing = Standing::of(&workload, &pods, &cluster.warnings().await);
    let (lines, is_json) =
        ([from_kubernetes(pods.iter()), advice].concat().join("\n"), arguments.contains(&"--json"));
    if is_json {
        console::print(&format!("{:#}", standing.json(job)));
    } else if standing.exit_code.is_some() {
        console::print(format!("{}\n\n{lines}", standing.message).trim_end());
    }
    let why = trouble.unwrap_or_else(|| match pods.is_empty() {
        true => format!("job {job} is {}: {}", standing.phase, standing.message),
        false => format!("no agent of {job} is running"),
    });
    standing
        .exit_code
        .map(|code| ExitCode::from(u8::from(code != 0)))
        .ok_or(format!("{why}\n{lines}").trim_end().into())
}

fn from_kubernetes<'a>(pods: impl Iterator<Item = &'a Value>) -> Vec<String> {
    progress::grouped(pods.map(|pod| (pod.name().into(), progress::describe(pod))).collect())
}

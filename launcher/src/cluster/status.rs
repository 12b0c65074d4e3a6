//! `paceline status NAME`: `agent status`, from the workstation.

use std::process::ExitCode;
use std::time::SystemTime;

use clap::{ArgMatches, Command};
use paceline_plan::settings::Env;
use paceline_support::{console, screen};
use serde_json::Value;

use super::progress;
use super::standing::Standing;
use super::{Cluster, job_command, on_job, replacement};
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
    let switches = SWITCHES.iter().filter(|name| flags.get_flag(name)).map(|name| format!("--{name}"));
    let machine = flags.get_one::<u32>("machine").map(|machine| format!("--machine={machine}"));
    let arguments: Vec<_> = ["status".to_owned()].into_iter().chain(switches).chain(machine).collect();
    on_job(flags, env, async |cluster, job| show(cluster, job, &arguments).await)
}

async fn show(cluster: Cluster, job: &str, arguments: &[String]) -> Result<ExitCode, String> {
    let (workload, pods) = cluster.job(job).await?;
    let (arguments, mut trouble) = (Vec::from_iter(arguments.iter().map(String::as_str)), None);
    let (now, is_json) = (SystemTime::now(), arguments.contains(&"--json"));
    let advice =
        pods.iter().filter_map(|pod| Some((pod.name().into(), replacement::advice(pod, &pods, now)?)));
    let advice = progress::grouped(advice.collect());
    let answers = |pod: &&Value| progress::is_running(pod) && !replacement::is_stranded(pod, now);
    for pod in pods.iter().filter(answers).take(PODS_TRIED) {
        match cluster.run_agent(pod, &arguments, &mut std::io::stdout()).await {
            Ok(ran) if ran.has_output => {
                ran.errors.lines().for_each(console::note);
                if !is_json {
                    let waiting = from_kubernetes(pods.iter().filter(|pod| !progress::has_started(pod)));
                    waiting.iter().chain(&advice).for_each(|line| _ = console::print(line));
                }
                return Ok(ExitCode::from(ran.code));
            }
            Ok(ran) => trouble = Some(format!("pod {}: {}", pod.name(), ran.errors)),
            Err(why) => trouble = Some(why),
        }
    }
    let standing = Standing::of(&workload, &pods, &cluster.warnings().await).unasked(trouble.as_deref());
    let lines = [from_kubernetes(pods.iter()), advice].concat().join("\n");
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

//! `paceline checkpoint NAME`: `agent checkpoint`, from the workstation.

use std::process::ExitCode;

use clap::{ArgMatches, Command};
use paceline_model::exit_code;
use paceline_plan::settings::Env;
use paceline_support::console;

use super::{Cluster, Destination, job_command, named_job, progress};
use crate::manifest::Object;

pub(crate) fn command() -> Command {
    job_command("checkpoint")
        .about("Ask a job on Kubernetes to save at its next step, and wait for the checkpoint")
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let (destination, job) = named_job(flags, env)?;
    let fail = |error: String| console::fail(exit_code::FAILURE, &error);
    Ok(console::block_on(async { ask(&destination, job).await.unwrap_or_else(fail) }))
}

async fn ask(destination: &Destination, job: &str) -> Result<ExitCode, String> {
    let cluster = Cluster::connect(destination).await?;
    let pods = cluster.pods_of(job).await.map_err(|refusal| refusal.text)?;
    let pod = pods.iter().find(|pod| progress::is_running(pod));
    let pod = pod.ok_or_else(|| format!("no job named {job} has a running pod in {cluster}"))?;
    let ran = cluster.run_agent(pod, &["checkpoint"], &mut std::io::stdout()).await?;
    match ran.code {
        0 => Ok(ExitCode::SUCCESS),
        _ => Err(format!("pod {}: {}", pod.name(), ran.errors.trim_start_matches("error: "))),
    }
}

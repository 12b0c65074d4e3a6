//! `paceline checkpoint NAME`: `agent checkpoint`, from the workstation.

use std::process::ExitCode;

use clap::{ArgMatches, Command};
use paceline_plan::settings::Env;

use super::{job_command, on_job, progress};
use crate::manifest::Object;

pub(crate) fn command() -> Command {
    job_command("checkpoint")
        .about("Ask a job on Kubernetes to save at its next step, and wait for the checkpoint")
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    on_job(flags, env, async |cluster, job| {
        let pods = cluster.pods_of(job).await.map_err(|refusal| refusal.text)?;
        let pod = pods.iter().find(|pod| progress::is_running(pod));
        let pod = pod.ok_or_else(|| format!("no job named {job} has a running pod in {cluster}"))?;
        let ran = cluster.run_agent(pod, &["checkpoint"], &mut std::io::stdout()).await?;
        match ran.code {
            0 => Ok(ExitCode::SUCCESS),
            _ => Err(format!("pod {}: {}", pod.name(), ran.errors.trim_start_matches("error: "))),
        }
    })
}

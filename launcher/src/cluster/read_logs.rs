//! `paceline logs NAME`.

use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgMatches, Command, value_parser};
use paceline_model::exit_code;
use paceline_plan::settings::Env;
use paceline_support::screen::command::switch;

use super::logs::Logs;
use super::standing::Standing;
use super::{Cluster, job_command, on_job, progress};

const POLL: Duration = Duration::from_secs(1);

pub(crate) fn command() -> Command {
    let rank = Arg::new("rank").long("rank").value_name("N").value_parser(value_parser!(u32));
    job_command("logs").about("Print the logs of a job on Kubernetes").args([
        rank.help("Only the trainer of this rank [default: everything that the pods print]"),
        switch("follow", "Keep printing new lines until the job ends").short('f'),
    ])
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let (rank, follows) = (flags.get_one::<u32>("rank").copied(), flags.get_flag("follow"));
    on_job(flags, env, async |cluster, job| show(cluster, job, rank, follows).await)
}

/// A running agent has each rank's file, whatever `--log-ranks` says. After that only the pods' own logs are left.
async fn show(cluster: Cluster, job: &str, rank: Option<u32>, follows: bool) -> Result<ExitCode, String> {
    let (mut logs, mut has_asked) = (Logs::new(rank, follows), false);
    loop {
        let (workload, pods) = cluster.job(job).await?;
        let standing = Standing::of(&workload, &pods, &[]);
        let is_last_look = !follows || standing.exit_code.is_some();
        let agent = pods.iter().find(|pod| progress::has_live_agent(pod));
        match rank.zip(agent.filter(|_| standing.exit_code.is_none())) {
            Some((rank, pod)) => {
                let rank = format!("--rank={rank}");
                let arguments =
                    Vec::from_iter(["logs", &rank].into_iter().chain(follows.then_some("--follow")));
                match cluster.run_agent(pod, &arguments, &mut std::io::stdout()).await {
                    Ok(ran) if ran.code == exit_code::FAILURE => {
                        return Err(ran.errors.trim_start_matches("error: ").into());
                    }
                    Err(why) if !follows || !has_asked => return Err(why),
                    _ => has_asked = true,
                }
            }
            None if is_last_look && !has_asked && !pods.iter().any(progress::has_started) => {
                return Err(format!("job {job} has no pod with a log: {}", standing.message));
            }
            None if rank.is_none() || (is_last_look && !has_asked) => logs.keep_up(&cluster, &pods),
            None => {}
        }
        if is_last_look {
            logs.finish().await;
            return Ok(ExitCode::SUCCESS);
        }
        tokio::time::sleep(POLL).await;
    }
}

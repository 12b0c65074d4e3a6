//! Asks a job's agent from a node that has none, by running the same command in the job.

use std::os::unix::process::CommandExt;
use std::process::Command;

use paceline_plan::first_node;
use paceline_plan::settings::Env;

const IS_IN_THE_JOB: &str = "PACELINE_ASKED_THROUGH_SRUN";
/// A step that takes nothing from those that train.
const BESIDE_THE_JOB: [&str; 7] =
    ["--overlap", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--gres=none", "--input=none", "--quiet"];

/// Once in the job, it goes by the number that the agents know.
pub(crate) fn job_number(given: String, env: &Env) -> String {
    env.get(IS_IN_THE_JOB).and(env.get("SLURM_JOB_ID")).map_or(given, Into::into)
}

/// Empty if it fails, and then srun will say what is wrong.
fn squeue(job: &str, options: &[&str]) -> String {
    let output = Command::new("squeue").args(["--noheader", &format!("--jobs={job}")]).args(options).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
}

/// Slurm names a step after its program.
fn agents_node(steps: &str) -> Option<String> {
    let mut steps = steps.lines().filter_map(|step| step.split_once(' '));
    first_node(steps.find(|(_, name)| name.contains("agent"))?.0).ok()
}

/// It returns only to say why that cannot be done.
pub(crate) fn ask_in(job: &str, env: &Env) -> String {
    if env.get(IS_IN_THE_JOB).is_some() {
        return format!("no agent is running in Slurm job {job}");
    }
    let error = std::env::current_exe().map_or_else(std::convert::identity, |agent| {
        // srun does not take an array's `13_1`, and the agents' step may not be on the first node.
        let number = squeue(job, &["--format=%A"]).split_whitespace().next().unwrap_or(job).to_owned();
        let node = agents_node(&squeue(job, &["--steps", "--format=%N %j"]));
        let mut srun = Command::new("srun");
        srun.arg(format!("--jobid={number}")).args(node.map(|node| format!("--nodelist={node}")));
        srun.args(BESIDE_THE_JOB).env(IS_IN_THE_JOB, "1");
        srun.arg(agent).args(std::env::args_os().skip(1)).exec()
    });
    format!("no agent of Slurm job {job} is running here, and srun cannot be run to reach one: {error}")
}

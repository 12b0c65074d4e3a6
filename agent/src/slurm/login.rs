//! Asks a job's agent from a node that has none, by running the same command in the job.

use std::os::unix::process::CommandExt;
use std::process::Command;

use paceline_plan::settings::Env;

const IS_IN_THE_JOB: &str = "PACELINE_ASKED_THROUGH_SRUN";
/// A step that takes nothing from those that train.
const BESIDE_THE_JOB: [&str; 7] =
    ["--overlap", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--gres=none", "--input=none", "--quiet"];

/// It returns only to say why that cannot be done.
pub(crate) fn ask_in(job: &str, env: &Env) -> String {
    if env.get(IS_IN_THE_JOB).is_some() {
        return format!("no agent is running on the first node of Slurm job {job}");
    }
    let error = std::env::current_exe().map_or_else(std::convert::identity, |agent| {
        let mut srun = Command::new("srun");
        srun.arg(format!("--jobid={job}")).args(BESIDE_THE_JOB).env(IS_IN_THE_JOB, "1");
        srun.arg(agent).args(std::env::args_os().skip(1)).exec()
    });
    format!("no agent of Slurm job {job} is running here, and srun cannot be run to reach one: {error}")
}

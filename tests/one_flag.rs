//! What else `--auto-resume` brings: one curve in a tracker, and the compiler's cache on a new machine.

use crate::auto_resume::{LOOP, await_batches, finish, job, names, start};
use crate::harness::*;

/// Two runs in each tracker. The first attempt fails in the second.
const TRACKED: &str = "
import os, time, mlflow, wandb
for stage in range(2):
    with mlflow.start_run() as own, wandb.init() as other:
        mlflow.log_params({'began': time.time()})
        print('runs', stage, own.info.run_id, other.id, flush=True)
        assert (stage, os.environ['PACELINE_ATTEMPT']) != (1, '0')
";

#[test]
#[ignore = "needs MLflow and Weights & Biases: run `make test`"]
fn each_run_of_a_tracker_goes_on_after_a_restart_unless_the_user_has_named_it() {
    let ids = |own: &str| {
        let job = Job::isolated(1)
            .unwrap()
            .with_python("extras")
            .unwrap()
            .python(TRACKED)
            .options("--auto-resume --warm off");
        let variables = "WANDB_MODE=offline WANDB_ERROR_REPORTING=false MLFLOW_DISABLE_TELEMETRY=true \
                         MLFLOW_TRACKING_URI=file:mlruns MLFLOW_ALLOW_FILE_STORE=true";
        let variables = variables.split_whitespace().chain([own]).filter_map(|it| it.split_once('='));
        let job = variables.fold(job, |job, (name, value)| job.env(name, value));
        let log = job.agent(0).ends(0, &[]);
        let lines = log.lines().filter_map(|line| line.split_once("] runs "));
        Vec::from_iter(lines.map(|(_, ids)| Vec::from_iter(ids.split(' ').map(String::from))))
    };
    or_skip!(python_env("extras").and(Job::isolated(1)));
    let runs = ids("");
    assert!(runs.len() == 4 && runs[..2] == runs[2..], "{runs:?}");
    assert!(runs[0][1] != runs[1][1] && runs[0][2] != runs[1][2], "{runs:?}");
    assert!(ids("WANDB_RUN_ID=mine").iter().all(|run| run[2] == "mine"));
}

#[test]
fn the_flag_implies_warm_restarts_unless_they_are_turned_off() {
    for (options, is_warm) in [("--auto-resume", true), ("--auto-resume --warm off --save-every off", false)]
    {
        let source =
            "import os, time\nprint('up', flush=True)\nwhile not os.path.exists('go-on'): time.sleep(0.01)";
        let job = Job::new(1).python(source).options(options);
        let mut agent = job.agent(0);
        agent.wait_for("] up");
        send(agent.pid_of("trainer", 0), SIGKILL);
        job.open("go-on");
        assert_eq!(agent.ends(0, &["attempt 1 starts"]).contains("warm start"), is_warm);
    }
}

#[test]
fn under_torchrun_an_option_of_ours_names_its_variable() {
    let job = Job::new(1);
    for (option, variable) in
        [("--auto-resume", "PACELINE_AUTO_RESUME=1"), ("--warm=auto", "PACELINE_WARM=auto")]
    {
        job.start(job.on_host(0, AGENT).args(["torchrun", option, "train.py"])).ends(2, &[variable]);
    }
}

#[test]
#[ignore = "needs PyTorch and a C++ compiler: run `make test-long`"]
fn long_a_new_machine_compiles_nothing_that_the_job_has_compiled() {
    let job = or_skip!(job(1, "recent", &format!("python3 {LOOP} --compile --epochs 1")));
    let (first, second) = (job.path("first"), job.path("second"));
    let job = job
        .env("TORCHINDUCTOR_CACHE_DIR", first.to_str().unwrap())
        .env("TORCH_LOGS", "+torch._inductor.codecache");
    let mut agent = job.agent(0);
    await_batches(&job, &mut agent, 10);
    agent.signal(SIGTERM);
    agent.ends(143, &["fx graph cache miss"]);
    let job = job.env("TORCHINDUCTOR_CACHE_DIR", second.to_str().unwrap());
    let (log, _) = finish(&job, &mut start(&job, 1));
    assert!(log.contains("fx graph cache hit") && !log.contains("fx graph cache miss"), "{log}");
    assert!(names(&job, "out").iter().all(|it| it.starts_with("loop-")), "{:?}", names(&job, "out"));
}

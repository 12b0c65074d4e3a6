//! The other examples, with real TensorFlow, JAX, Lightning, torchrun and Accelerate.

use crate::harness::*;
use crate::real_torch::{HELD, assert_learned};

/// As in a pod, the host's name leads to its own address.
pub const NAMED_HOST: &str =
    r#"exec unshare --uts bash -c 'hostname "$(hostname -I | cut -d" " -f1)" && exec "$@"' named "$@""#;

pub fn job(machines: u32) -> Result<Job, String> {
    Job::isolated(machines)?.with_python("recent")
}

pub fn start<const N: usize>(job: &Job) -> [Process; N] {
    std::array::from_fn(|machine| job.wrapped_agent(machine as u16, NAMED_HOST))
}

fn logs<const N: usize>(agents: [Process; N], saying: &[&str]) -> String {
    agents.map(|mut agent| agent.ends(0, saying)).concat()
}

#[test]
#[ignore = "needs TensorFlow: run `make test`"]
fn tensorflow_mirrors_one_model_on_two_workers() {
    let job = or_skip!(job(2))
        .options("--framework tensorflow --max-restarts 0")
        .command("python3 REPOSITORY/examples/tensorflow/train.py");
    assert_learned(&logs(start::<2>(&job), &[]), 2);
}

#[test]
#[ignore = "needs TensorFlow: run `make test`"]
fn a_parameter_server_job_ends_with_its_chief() {
    let job = or_skip!(job(3))
        .options("--ps 1 --max-restarts 0")
        .command("python3 REPOSITORY/examples/tensorflow/train.py");
    let log = logs(start::<3>(&job), &["the job succeeded"]);
    assert_has(&log, &["at 10.77.0.2: worker rank 0", "at 10.77.0.3: ps rank 0"]);
    assert_learned(&log, 1);
}

#[test]
#[ignore = "needs JAX: run `make test`"]
fn jax_initializes_with_no_arguments_and_learns_one_model() {
    let job = or_skip!(job(2))
        .options("--framework jax --max-restarts 0")
        .command("python3 REPOSITORY/examples/jax/train.py");
    assert_learned(&logs(start::<2>(&job), &[" of 2 accuracy"]), 2);
}

#[test]
#[ignore = "needs TensorFlow and JAX: run `make test`"]
fn so_do_the_oldest_tensorflow_and_jax() {
    for framework in ["tensorflow", "jax"] {
        let job = or_skip!(Job::isolated(2).and_then(|job| job.with_python("early")))
            .options(&format!("--framework {framework} --max-restarts 0"))
            .command(&format!("python3 REPOSITORY/examples/{framework}/train.py"));
        let log = logs(start::<2>(&job), &[]);
        assert!(!log.contains("hook cannot"), "{log}");
        assert_learned(&log, 2);
    }
}

#[test]
#[ignore = "needs Lightning: run `make test`"]
fn lightning_resumes_after_a_killed_rank() {
    let job = or_skip!(job(2))
        .command(&format!("{HELD} REPOSITORY/examples/lightning/train.py --folder checkpoints"));
    let mut agents = start::<2>(&job);
    let victim = agents[0].pid_of("trainer", 1);
    agents[1].wait_for("holding");
    send(victim, SIGKILL);
    job.open("go-on");
    let log = logs(agents, &["(restart 1 of 3): machine 1, trainer rank 1: was killed by SIGKILL"]);
    assert_ne!(words_after(&log, "starting at epoch ")[1], "0");
    assert_learned(&log, 2);
}

/// Kills one of the nested launcher's workers on machine 1.
fn restarts_as_a_whole(wrapper: &str) {
    // Only the second attempt comes to an end.
    let wrapper = repository(&format!("examples/wrappers/{wrapper}.sh"));
    let command = format!(
        "exec bash {wrapper:?} --checkpoint checkpoint.pt --steps $((PACELINE_ATTEMPT ? 200 : 999999))"
    );
    let job = or_skip!(job(2)).options("--restart-grace 3s").shell(&command);
    let mut agents = start::<2>(&job);
    let wrapper = agents[0].pid_of("trainer", 1);
    agents[0].wait_for("step 30 loss");
    // The stacks are those of the four ranks, and not of their two launchers.
    let stacks = agents[0].exec(&["stacks"]).unwrap();
    assert!(stacks.contains("pytorch/train.py:") && !stacks.contains("launcher/api.py"), "{stacks}");
    let is_rank_3 =
        |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/environ")).unwrap().contains("\0RANK=3\0");
    send(children_of(children_of(wrapper)[0]).into_iter().find(is_rank_3).unwrap(), SIGKILL);

    let log = logs(agents, &["attempt 0 failed (restart 1 of 3): machine 1, trainer rank 3: "]);
    assert_ne!(words_after(&log, "starting at step ")[1], "0");
    assert_learned(&log, 4);
}

fn children_of(parent: u32) -> Vec<u32> {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.contains(&format!("PPid:\t{parent}\n")))
    })
    .collect()
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_wrapper_around_the_real_torchrun_restarts_as_a_whole() {
    restarts_as_a_whole("torchrun");
}

#[test]
#[ignore = "needs Accelerate: run `make test-long`"]
fn a_wrapper_around_accelerate_restarts_as_a_whole() {
    restarts_as_a_whole("accelerate");
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_launcher_hidden_in_each_of_several_ranks_is_caught() {
    let job = or_skip!(job(1))
        .options("--procs 2 --restart-grace 1s")
        .shell("torchrun --standalone --nproc-per-node 2 train.py");
    job.write("train.py", "import time\ntime.sleep(600)\n");
    job.agent(0).ends(2, &["the ranks would be multiplied"]);
}

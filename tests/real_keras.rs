//! Keras's `fit`, whose steps are seen with no flag, and which `--auto-resume` saves.

use crate::any_writer::side_by_side;
use crate::harness::*;
use crate::real_torch::assert_learned;

const TRAIN: &str = "python3 -B REPOSITORY/examples/keras/train.py";

fn keras(backend: &str) -> Result<Job, String> {
    let job = Job::isolated(1)?.with_python("recent")?.options("--procs 1").env("JAX_PLATFORMS", "cpu");
    Ok(job.env("KERAS_BACKEND", backend).env("TF_CPP_MIN_LOG_LEVEL", "2"))
}

/// The weights of a run with no flag, and no fault.
fn calm(job: Job, command: &str) -> (Job, String) {
    let job = job.command(&format!("{command} --folder calm"));
    let log = job.agent(0).ends(0, &["reached step 256"]);
    assert_learned(&log, 1);
    let job = job.options("--auto-resume").command(&format!("{command} --folder out --pause 0.03"));
    (job, words_after(&log, " weights ")[0].into())
}

fn preempt_twice(job: Job, command: &str) {
    let (job, weights) = calm(job, command);
    let mut saved = String::new();
    for step in [70, 150] {
        let mut agent = job.agent(0);
        agent.status_when(|status| status["step"].as_u64() > Some(step) && status["total_steps"] == 256);
        agent.signal(SIGTERM);
        let log = agent.ends(143, &[&saved]);
        saved = format!(", at step {}", words_after(&log, "have saved step ")[0].trim_end_matches(','));
    }
    job.agent(0).ends(0, &[&saved, &weights]);
    assert_eq!(crate::checkpoints::files(&job, "out"), ["last.weights.h5"]);
}

#[test]
#[ignore = "needs Keras and FUSE: run `make test-long`"]
fn a_mirrored_fit_on_a_mounted_disk_goes_on_from_the_batch_of_its_preemption() {
    let job = or_skip!(keras("tensorflow"));
    let _mounts = or_skip!(Disk::Strict.mount(&[job.path("out")]));
    preempt_twice(job, &format!("{TRAIN} --mirrored"));
}

#[test]
#[ignore = "needs Keras: run `make test-long`"]
fn long_so_does_a_fit_on_each_back_end() {
    side_by_side(&["tensorflow", "jax", "torch"], |backend| preempt_twice(or_skip!(keras(backend)), TRAIN));
}

#[test]
#[ignore = "needs Keras: run `make test`"]
fn a_killed_fit_goes_on_from_its_last_save() {
    let (job, weights) = calm(or_skip!(keras("jax")), TRAIN);
    let mut agent = job.agent(0);
    agent.status_when(|status| status["step"].as_u64() > Some(100));
    agent.exec(&["checkpoint"]).unwrap();
    send(agent.pid_of("trainer", 0), SIGKILL);
    let log = agent.ends(0, &["the training resumes from ", "warm start: ", &weights]);
    assert!(!log.contains("starts cold"), "{log}");
}

/// The result of an undisturbed run, and the log of one after a run with `DATA=before` was preempted.
fn around_a_preemption(case: &str, before: &str) -> (String, String) {
    let script = format!("python3 -B REPOSITORY/tests/programs/resuming/with_keras.py {case}");
    let new = || keras("jax").unwrap().options("--auto-resume --warm off").command(&script);
    let run = |job: &Job, stop: &str, code| {
        job.write("stop", stop);
        job.agent(0).ends(code, &[])
    };
    let (calm, job) = (run(&new(), "0", 0), new().env("DATA", before));
    assert_has(&run(&job, "18", 143), &["have saved step "]);
    (format!("result: {}\n", words_after(&calm, "result: ")[0]), run(&job.env("DATA", "0"), "0", 0))
}

#[test]
#[ignore = "needs Keras: run `make test`"]
fn a_resume_keeps_the_callbacks_state_and_takes_no_other_fits_checkpoint() {
    or_skip!(keras("jax"));
    let cases = [
        ("callbacks", "0", "the training resumes from"),
        ("rounds", "0", "does not resume from"),
        ("plain", "1", "does not resume from"),
    ];
    side_by_side(&cases, |(case, before, words)| {
        let (result, log) = around_a_preemption(case, before);
        assert_has(&log, &[&result, words]);
    });
}

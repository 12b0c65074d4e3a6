//! A rank that outlives a fault saves the last step. The scripts inflict the faults on themselves, as pace.py says.

use std::collections::BTreeSet;

use crate::auto_resume::{
    LIGHTNING, LOOP, TRAINER, batches, finish, job, on_disk, start, undisturbed, with_own_disks,
};
use crate::harness::*;

/// Each phase of a step, on rank 0 and on the other.
const KILLS: &str = "1:4:start:kill 0:8:forward:kill 1:12:backward:kill 0:16:reduce:kill 1:20:update:kill \
                     0:28:update:kill 1:32:forward:raise 0:36:backward:raise";
/// The batches of one step.
const ACCUMULATION: usize = 2;

fn with_faults(job: Job, faults: &str) -> Job {
    job.open("go-on");
    job.options("--warm auto --max-restarts 20 --refill-after 1s").env("FAULTS", faults)
}

#[track_caller]
fn assert_only_steps_in_flight_are_repeated(job: &Job, expected: &[String; 2], faults: usize, log: &str) {
    for (had, expected) in batches(job).iter().zip(expected) {
        assert!(BTreeSet::from_iter(had.lines()) == BTreeSet::from_iter(expected.lines()), "{log}");
        assert!(had.lines().count() <= expected.lines().count() + faults * ACCUMULATION, "{log}");
    }
}

fn steps_redone(log: &str) -> usize {
    let before = log.split_once(" redone").and_then(|(before, _)| before.rsplit(' ').next());
    before.map_or(0, |count| count.parse().unwrap())
}

fn survives(machines: u16, options: &str, python: &str, command: &str, faults: &str) {
    survives_with_a_rank_ahead(0, machines, options, python, command, faults);
}

/// In `ahead` of the faults, a rank dies in a step's save or epoch's end while the other has begun the next step.
/// The first of those steps is made again, and the second was never complete.
fn survives_with_a_rank_ahead(
    ahead: usize,
    machines: u16,
    options: &str,
    python: &str,
    command: &str,
    faults: &str,
) {
    let job = with_faults(or_skip!(job(machines.into(), python, command)), faults).options(options);
    let (log, weights) = finish(&job, &mut start(&job, machines));
    let calm = with_faults(or_skip!(self::job(machines.into(), python, command)), "").options(options);
    let calm = calm.options("--warm off");
    let (_, expected) = finish(&calm, &mut start(&calm, machines));
    let count = faults.split_whitespace().count();
    assert_has(&log, &[&format!("attempt {count} starts")]);
    assert_only_steps_in_flight_are_repeated(&job, &batches(&calm), count + ahead, &log);
    assert!(steps_redone(&log) <= count, "{log}");
    assert_eq!(weights, expected, "{log}");
    assert_eq!(job.read("evaluations"), calm.read("evaluations"), "{log}");
    assert!(!job.path("out/_paceline").exists(), "{log}");
}

/// An epoch has 23 steps, and the patience ends at step 40. A fault's step is the one before that of its save.
fn survives_what_follows_a_step(python: &str, evaluation: &str) {
    let settings = format!(
        r#"'{{"{evaluation}": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 10, "logging_steps": 5,
        "load_best_model_at_end": true, "save_total_limit": 2, "lr_scheduler_type": "linear"}}'"#
    );
    let faults = "1:4:evaluation:kill 0:9:checkpoint:kill 1:19:checkpoint:kill 0:22:update:kill \
                  0:29:evaluation:raise 0:39:evaluation:kill";
    let command = format!("python3 {TRAINER} --patience 7 --settings {settings}");
    survives_with_a_rank_ahead(2, 2, "", python, &command, faults);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_plain_loop_loses_no_step_to_a_fault_in_any_phase() {
    survives(2, "", "dgl", &format!("python3 {LOOP}"), KILLS);
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn nor_does_trainer_with_lora_and_a_log_at_every_step() {
    let settings = r#"'{"max_steps": 50, "logging_steps": 1, "lr_scheduler_type": "linear"}'"#;
    survives(2, "", "extras", &format!("python3 {TRAINER} --lora --settings {settings}"), KILLS);
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn nor_in_trainers_evaluation_or_save_or_as_it_stops_early() {
    survives_what_follows_a_step("recent", "eval_strategy");
}

#[test]
#[ignore = "needs Lightning: run `make test`"]
fn nor_does_lightning() {
    let command = format!(
        r#"python3 {LIGHTNING} --restless --package pytorch_lightning --settings '{{"max_epochs": 2}}'"#
    );
    survives(2, "", "recent", &command, KILLS);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_frozen_rank_costs_no_step_either() {
    let command = format!("python3 {LOOP} --epochs 1 --by steps");
    survives(
        1,
        "--procs 2 --hang-timeout 4s --restart-grace 2s --progress-pattern never",
        "dgl",
        &command,
        "0:9:forward:hang",
    );
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn when_the_saver_dies_too_the_job_goes_back_to_the_save_before() {
    let command = format!("python3 {LOOP} --epochs 1");
    let job = with_faults(or_skip!(job(2, "dgl", &command)), "1:5:start:kill 1:15:start:kill 0:15:save:kill");
    let (log, weights) = finish(&job, &mut start(&job, 2));
    assert_eq!(log.matches("loop-5.pt, at step 5").count(), 4, "{log}");
    assert_eq!(weights, undisturbed(2, "dgl", &command).1, "{log}");
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn weights_that_change_before_the_update_are_a_doubt() {
    let job = or_skip!(job(2, "dgl", &format!("python3 {LOOP} --epochs 1 --decay")));
    job.open("go-on");
    assert_has(
        &finish(&job, &mut start(&job, 2)).0,
        &["as something other than the optimizer changes the weights"],
    );
}

#[test]
#[ignore = "needs Transformers and namespaces: run `make test`"]
fn rank_0s_machine_is_lost_with_its_disk_and_its_best_checkpoint_is_not() {
    let settings = r#"'{"max_steps": 40, "evaluation_strategy": "steps", "eval_steps": 5, "save_strategy": "steps",
        "save_steps": 5, "load_best_model_at_end": true, "greater_is_better": true, "save_total_limit": 2}'"#;
    let command = format!("python3 {TRAINER} --settings {settings}");
    let job = or_skip!(with_own_disks("older", &command)).env("FAULTS", "0:18:backward:lose");
    let mut agents = [on_disk(&job, 0, "a"), on_disk(&job, 1, "b")];
    agents[1].wait_for("rank 1 has saved step 18 alone");
    agents[0] = on_disk(&job, 0, "c");
    let (log, weights) = finish(&job, &mut agents);
    let expected = undisturbed(2, "older", &command);
    assert_only_steps_in_flight_are_repeated(&job, &expected.0, 1, &log);
    assert_eq!(weights, expected.1, "{log}");
}

mod long {
    use super::*;

    #[test]
    #[ignore = "needs Transformers and Lightning: run `make test-long`"]
    fn nor_do_the_oldest_versions() {
        survives(2, "", "older", &format!(r#"python3 {TRAINER} --settings '{{"max_steps": 50}}'"#), KILLS);
        survives_what_follows_a_step("older", "evaluation_strategy");
        let settings = r#"'{"max_epochs": 2}'"#;
        survives(
            2,
            "",
            "older",
            &format!("python3 {LIGHTNING} --restless --package pytorch_lightning --settings {settings}"),
            KILLS,
        );
    }

    #[test]
    #[ignore = "needs Transformers: run `make test-long`"]
    fn nor_does_an_evaluation_at_an_epochs_end() {
        let by_epoch = r#""max_steps": 92, "eval_strategy": "epoch", "logging_strategy": "epoch""#;
        let run = |more: &str, faults| {
            let command =
                format!("python3 {TRAINER} --meter --resume last --settings '{{{by_epoch}, {more}}}'");
            survives(2, "", "recent", &command, faults);
        };
        let best = r#""save_strategy": "epoch", "load_best_model_at_end": true, "save_total_limit": 1"#;
        run(best, "1:22:evaluation:kill 1:45:checkpoint:kill 0:69:start:kill 1:91:evaluation:kill");
        run(r#""save_strategy": "steps", "save_steps": 23"#, "1:45:evaluation:kill");
    }

    #[test]
    #[ignore = "needs Transformers: run `make test-long`"]
    fn another_run_is_refused_a_save_from_an_evaluation() {
        let command = |rate: f64| {
            let settings =
                format!(r#""evaluation_strategy": "steps", "eval_steps": 5, "learning_rate": {rate}"#);
            format!("python3 {TRAINER} --settings '{{{settings}}}'")
        };
        let job = or_skip!(job(1, "older", &command(0.1))).options("--procs 2 --max-restarts 0");
        let job = job.env("FAULTS", "1:4:evaluation:kill");
        job.agent(0).ends(1, &["has saved step 5 alone"]);
        job.command(&command(0.2)).agent(0).ends(2, &["is from another run", "or empty out;"]);
    }

    #[test]
    #[ignore = "needs Transformers and namespaces: run `make test-long`"]
    fn nor_does_a_machine_that_is_lost_with_its_disk_in_the_scripts_save() {
        let settings = r#"'{"max_steps": 40, "save_strategy": "steps", "save_steps": 10}'"#;
        let command = format!("python3 {TRAINER} --settings {settings}");
        let job = or_skip!(with_own_disks("recent", &command));
        let job = job.env("FAULTS", "0:19:checkpoint:lose 0:29:checkpoint:kill");
        job.open("go-on");
        let mut agents = [on_disk(&job, 0, "a"), on_disk(&job, 1, "b")];
        agents[1].wait_for("rank 1 has saved step 20 alone");
        agents[0] = on_disk(&job, 0, "c");
        let (log, weights) = finish(&job, &mut agents);
        let expected = undisturbed(2, "recent", &command);
        // Each time, rank 1 has begun the next step too.
        assert_only_steps_in_flight_are_repeated(&job, &expected.0, 4, &log);
        assert_eq!(steps_redone(&log), 2, "{log}");
        assert_eq!(weights, expected.1, "{log}");
    }

    #[test]
    #[ignore = "needs Accelerate: run `make test-long`"]
    fn nor_does_a_loop_under_accelerate_or_on_a_stream() {
        survives(2, "", "recent", &format!("python3 {LOOP} --under accelerate --workers 1"), KILLS);
        survives(2, "", "dgl", &format!("python3 {LOOP} --stream"), KILLS);
    }

    #[test]
    #[ignore = "needs PyTorch: run `make test-long`"]
    fn nor_do_four_ranks_of_which_two_can_save() {
        let faults = "3:4:update:kill 2:9:forward:kill 0:15:reduce:kill 1:20:start:raise";
        survives(2, "--procs 2", "dgl", &format!("python3 {LOOP} --epochs 2 --adapt"), faults);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_random_state_that_is_handed_over_is_never_stale() {
    for python in ["dgl", "recent"] {
        let job = or_skip!(Job::new(1).with_python(python));
        job.command("python3 -B REPOSITORY/tests/programs/resuming/random_states.py").agent(0).ends(0, &[]);
    }
}

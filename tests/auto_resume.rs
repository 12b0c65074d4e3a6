//! `--auto-resume` and `--save-every`, with real Trainer and Lightning in their oldest and newest versions.
//!
//! Each script notes the batch of every step, so a run that repeats or skips one differs from an undisturbed run.

use std::collections::BTreeSet;

use crate::harness::*;

pub const TRAINER: &str = "REPOSITORY/tests/programs/resuming/with_trainer.py";
pub const LIGHTNING: &str = "REPOSITORY/tests/programs/resuming/with_lightning.py";
pub const LOOP: &str = "REPOSITORY/tests/programs/resuming/with_loop.py";

pub fn job(machines: u32, python: &str, command: &str) -> Result<Job, String> {
    // Imports for a restart that never comes would double the time of most of these.
    Ok(Job::new(machines).with_python(python)?.options("--auto-resume --warm off").command(command))
}

pub fn start(job: &Job, machines: u16) -> Vec<Process> {
    (0..machines).map(|machine| job.agent(machine)).collect()
}

pub fn batches(job: &Job) -> [String; 2] {
    ["steps-0", "steps-1"].map(|file| job.read(file))
}

/// Until rank 0 has had so many batches in all.
#[track_caller]
pub fn await_batches(job: &Job, agent: &mut Process, count: usize) {
    eventually(|| {
        assert!(!agent.has_exited(), "{}", agent.log());
        (batches(job)[0].lines().count() >= count).then_some(()).ok_or_else(|| agent.log())
    });
}

/// Lets the job end, and gives its logs and its weights.
#[track_caller]
pub fn finish(job: &Job, agents: &mut [Process]) -> (String, String) {
    job.open("go-on");
    let log = String::from_iter(agents.iter_mut().map(|agent| agent.ends(0, &[])));
    assert!(!log.contains("hook cannot") && !log.contains("began again"), "{log}");
    // Ranks under another launcher share one pipe, so their lines may run together.
    let weights = Vec::from_iter(log.split("done: weights ").skip(1).map(|rest| rest.split_at(16).0));
    assert!(weights.iter().all(|it| *it == weights[0]), "{log}");
    (log.clone(), weights[0].into())
}

pub fn undisturbed(machines: u16, python: &str, command: &str) -> ([String; 2], String) {
    let job = Job::new(machines.into()).with_python(python).unwrap().command(command);
    job.open("go-on");
    let (_, weights) = finish(&job, &mut start(&job, machines));
    (batches(&job), weights)
}

pub fn preempt(job: &Job, agents: &mut [Process], machine: usize) -> String {
    agents[machine].signal(SIGTERM);
    let log = agents[machine].ends(143, &["the ranks have saved step "]);
    assert!(!log.contains("done:") && !log.contains("SIGKILL"), "{log}");
    agents[machine] = job.agent(machine as u16);
    log
}

/// Preempts a machine after each of those numbers of batches, the last machine first.
pub fn costs_no_step(machines: u16, python: &str, command: &str, stage: &str, moments: &[usize]) {
    let job = or_skip!(job(machines.into(), python, command)).env("HELD_STAGE", stage);
    let (expected, mut agents) = (undisturbed(machines, python, command), start(&job, machines));
    for (moment, machine) in moments.iter().zip((0..machines.into()).rev().cycle()) {
        await_batches(&job, &mut agents[0], *moment.max(&(batches(&job)[0].lines().count() + 6)));
        preempt(&job, &mut agents, machine);
    }
    let (log, weights) = finish(&job, &mut agents);
    assert_has(&log, &["the training resumes from "]);
    assert!(batches(&job) == expected.0, "{log}\n{}", batches(&job)[0]);
    assert_eq!(weights, expected.1, "{log}");
}

pub fn names(job: &Job, folder: &str) -> Vec<String> {
    let names =
        std::fs::read_dir(job.path(folder)).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names.filter(|name| name != ".paceline"));
    names.sort_by_key(|name| (name.len(), name.clone()));
    names
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn a_preemption_costs_trainer_no_step_in_the_second_of_two_trainings() {
    for python in ["recent", "older"] {
        costs_no_step(2, python, &format!("python3 {TRAINER} --folders first second"), "1", &[310, 350]);
    }
}

#[test]
#[ignore = "needs Transformers: run `make test-long`"]
fn nor_behind_torchrun_or_accelerate_with_one_folder_for_both_trainings() {
    let script = format!("{TRAINER} --folders out out");
    costs_no_step(2, "recent", &format!("torchrun --nproc-per-node 1 {script}"), "1", &[310]);
    let accelerate = "accelerate launch --multi_gpu --num_processes 2 --main_process_port $(MASTER_PORT)";
    costs_no_step(1, "older", &format!("{accelerate} {script}"), "1", &[310]);
}

#[test]
#[ignore = "needs Lightning: run `make test-long`"]
fn a_preemption_costs_lightning_no_batch_under_either_name_and_any_version_folder() {
    costs_no_step(
        2,
        "recent",
        &format!("python3 {LIGHTNING} --restless --fits 2 --workers 1"),
        "1",
        &[310, 360],
    );
    costs_no_step(
        2,
        "older",
        &format!("python3 {LIGHTNING} --restless --package pytorch_lightning"),
        "0",
        &[10, 60],
    );
}

#[test]
#[ignore = "needs Lightning: run `make test-long`"]
fn nor_does_a_crash_spoil_the_order_after_the_scripts_own_save_at_an_epochs_end() {
    for python in ["recent", "older"] {
        let command =
            format!(r#"python3 {LIGHTNING} --package pytorch_lightning --settings '{{"max_steps": 150}}'"#);
        let job = or_skip!(job(2, python, &command));
        let mut agents = start(&job, 2);
        await_batches(&job, &mut agents[0], 53);
        send(agents[0].pid_of("trainer", 1), SIGKILL);
        let (log, _) = finish(&job, &mut agents);
        // Not the weights: Lightning saves there before its scheduler has seen the epoch's loss.
        let used = |batches: [String; 2]| batches.map(|it| BTreeSet::from_iter(it.lines().map(String::from)));
        assert!(used(batches(&job)) == used(undisturbed(2, python, &command).0), "{log}");
    }
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn a_new_run_in_a_dated_folder_goes_on_with_its_patience_unless_the_last_had_finished() {
    let settings = r#"{"evaluation_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10, "load_best_model_at_end": true}"#;
    let command =
        format!("python3 {TRAINER} --folders run-%Y%m%d-%H%M%S --patience 9 --settings '{settings}'");
    let job = or_skip!(job(1, "older", &command));
    let mut agents = start(&job, 1);
    await_batches(&job, &mut agents[0], 66);
    preempt(&job, &mut agents, 0);
    finish(&job, &mut agents);
    assert_eq!(batches(&job)[0].lines().count(), 200);
    assert_has(&finish(&job, &mut start(&job, 1)).0, &["the training begins at step 0"]);
}

#[test]
#[ignore = "needs Lightning: run `make test-long`"]
fn nor_under_fsdp() {
    costs_no_step(2, "recent", &format!("python3 {LIGHTNING} --fsdp"), "0", &[10]);
}

#[test]
#[ignore = "needs Lightning and namespaces: run `make test-long`"]
fn nor_under_fsdp_does_a_lost_disk_cost_the_shards_that_were_written_in_the_background() {
    let command = format!(r#"python3 {LIGHTNING} --fsdp --keeper '{{"dirpath": "out"}}'"#);
    let job = or_skip!(with_own_disks("recent", &command)).options("--save-every 1s");
    let mut agents = [on_disk(&job, 0, "a"), on_disk(&job, 1, "b")];
    agents[1].status_when(|it| it["checkpoint"]["copies"] == 1);
    agents[0].signal(SIGKILL);
    agents[0] = on_disk(&job, 0, "c");
    let (log, weights) = finish(&job, &mut agents);
    assert_has(&log, &["the training resumes from "]);
    assert_eq!(weights, undisturbed(2, "recent", &command).1, "{log}");
    assert!(job.read("writers").lines().any(|it| it != "MainThread"));
}

#[test]
#[ignore = "needs Lightning: run `make test`"]
fn a_lone_rank_goes_on_in_its_shuffled_epoch_from_the_last_that_its_script_names() {
    let keeper = r#"'{"dirpath": "out", "save_last": true}'"#;
    let command = format!(
        r#"python3 {LIGHTNING} --package pytorch_lightning --restless --keeper {keeper} --resume last --settings '{{"max_epochs": 1}}'"#
    );
    costs_no_step(1, "recent", &command, "0", &[6]);
}

#[test]
#[ignore = "needs Lightning: run `make test`"]
fn an_order_that_cannot_be_had_again_is_named_in_the_log_and_the_summary() {
    let job = or_skip!(job(2, "older", &format!("python3 {LIGHTNING} --package pytorch_lightning --stream")));
    let mut agents = start(&job, 2);
    await_batches(&job, &mut agents[0], 6);
    preempt(&job, &mut agents, 1);
    let (log, _) = finish(&job, &mut agents);
    let (during, summary) = log.split_once("summary:").unwrap();
    assert_has(during, &["but its loader begins that again, as its dataset is a stream"]);
    assert_has(summary, &["some batches were used twice"]);
}

#[test]
#[ignore = "needs Transformers: run `make test-long`"]
fn our_saves_keep_out_of_the_scripts_rotation_and_a_crash_resumes_from_the_newest() {
    for python in ["recent", "older"] {
        let settings = r#"'{"save_strategy": "steps", "save_steps": 50, "save_total_limit": 2}'"#;
        let command = format!("python3 {TRAINER} --resume last --settings {settings}");
        let job = or_skip!(job(2, python, &command)).options("--save-every 1s");
        let mut agents = start(&job, 2);
        await_batches(&job, &mut agents[0], 8);
        let asked = agents[1].exec(&["checkpoint"]).unwrap();
        let asked = format!("checkpoint-{}", words_after(&asked, "all ranks have saved step ")[0]);
        await_batches(&job, &mut agents[0], 80);
        send(agents[0].pid_of("trainer", 1), SIGKILL);
        let log = agents[0].wait_for("the training resumes from ");
        assert!(words_after(&log, ", at step ")[0].parse::<u32>().unwrap() > 8, "{log}");
        // The kill may have cut off one of our saves, so there must be time for more.
        await_batches(&job, &mut agents[0], 140);
        assert_eq!(finish(&job, &mut agents).1, undisturbed(2, python, &command).1);

        let mut kept = names(&job, "out");
        kept.retain(|name| ![&*asked, "checkpoint-100", "checkpoint-150"].contains(&&**name));
        assert_eq!((kept.len(), names(&job, "out").len()), (2, 5), "{:?}", names(&job, "out"));
    }
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn a_rollback_stands_and_later_attempts_prefer_only_what_this_run_wrote() {
    let command = format!(r#"python3 {TRAINER} --settings '{{"save_strategy": "steps", "save_steps": 5}}'"#);
    let job = or_skip!(job(1, "older", &command));
    job.open("go-on");
    finish(&job, &mut start(&job, 1));
    assert_has(&finish(&job, &mut start(&job, 1)).0, &["resumes from out/checkpoint-150, at step 150"]);
    assert_eq!(batches(&job)[0].lines().count(), 300);

    std::fs::remove_file(job.path("go-on")).unwrap();
    let job = job.command(&format!("python3 {TRAINER} --resume out/checkpoint-20"));
    let mut agents = start(&job, 1);
    agents[0].wait_for("resumes from out/checkpoint-20, which the script names");
    await_batches(&job, &mut agents[0], 306);
    let asked = agents[0].exec(&["checkpoint"]).unwrap();
    let step: u32 = words_after(&asked, "saved step ")[0].parse().unwrap();
    assert!(!step.is_multiple_of(5), "it has overwritten the earlier run's");
    send(agents[0].pid_of("trainer", 0), SIGKILL);
    assert_has(&finish(&job, &mut agents).0, &[&format!("resumes from out/checkpoint-{step}, at step")]);
}

#[test]
#[ignore = "needs DeepSpeed and namespaces: run `make test-long`"]
fn a_sharded_save_outlives_a_preempted_machine_and_its_disk() {
    let settings = r#"'{"deepspeed": {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto", "zero_optimization": {"stage": 2}}}'"#;
    let command = format!("python3 {TRAINER} --settings {settings}");
    let job = or_skip!(with_own_disks("recent", &command));
    let mut agents = [on_disk(&job, 0, "a"), on_disk(&job, 1, "b")];
    await_batches(&job, &mut agents[0], 10);
    agents[0].signal(SIGTERM);
    agents[0].ends(143, &["the ranks have saved step "]);
    agents[0] = on_disk(&job, 0, "c");
    let (log, weights) = finish(&job, &mut agents);
    assert!((batches(&job), weights) == undisturbed(2, "recent", &command), "{log}");
    assert!(names(&job, "c").iter().any(|it| job.path(&format!("c/{it}/latest")).exists()));
}

/// Each disk is mounted at `out`, as in a pod.
pub fn on_disk(job: &Job, machine: u16, disk: &str) -> Process {
    job.wrapped_agent(machine, &format!("mkdir -p out {disk} && mount --bind {disk} out && exec \"$@\""))
}

pub fn with_own_disks(python: &str, command: &str) -> Result<Job, String> {
    let job = Job::isolated(2)?.with_python(python)?.command(command);
    Ok(job.options("--auto-resume --warm off --checkpoint-dir out").env("PACELINE_TOKEN", "secret"))
}

#[test]
#[ignore = "needs Transformers, Lightning and namespaces: run `make test`"]
fn the_best_checkpoint_follows_rank_0_to_a_new_disk() {
    // The worst loss counts as the best, so that is an early one.
    let settings = r#"{"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 5,
        "save_total_limit": 3, "load_best_model_at_end": true, "greater_is_better": true}"#;
    let keeper = r#"{"dirpath": "out", "monitor": "step", "save_top_k": 30, "every_n_train_steps": 5}"#;
    for (command, best) in [
        (format!("python3 {TRAINER} --settings '{settings}'"), "checkpoint-5/model.safetensors"),
        (format!("python3 {LIGHTNING} --keeper '{keeper}'"), "epoch=0-step=5.ckpt"),
    ] {
        let job = or_skip!(with_own_disks("recent", &command));
        let mut agents = [on_disk(&job, 0, "a"), on_disk(&job, 1, "b")];
        for (count, disk) in [(36, "c"), (70, "d")] {
            await_batches(&job, &mut agents[1], count);
            agents[0].signal(SIGTERM);
            agents[0].ends(143, &["the ranks have saved step "]);
            agents[0] = on_disk(&job, 0, disk);
        }
        job.open("go-on");
        agents.iter_mut().for_each(|agent| drop(agent.ends(0, &[])));
        let [first, last] = ["a", "d"].map(|disk| std::fs::read(job.path(disk).join(best)).expect(disk));
        assert!(first == last);
    }
}

#[test]
#[ignore = "needs Transformers and namespaces: run `make test`"]
fn restarts_leave_no_more_of_our_saves_on_each_machines_own_disk() {
    let job = or_skip!(with_own_disks("older", &format!("python3 {TRAINER}"))).options("--save-every 1s");
    let job = job.env("FAULTS", "1:*:saved:kill");
    let mut agents = [on_disk(&job, 0, "a"), on_disk(&job, 1, "b")];
    agents[0].wait_for("attempt 1 starts");
    await_batches(&job, &mut agents[0], 50);
    send(agents[0].pid_of("trainer", 1), SIGKILL);
    await_batches(&job, &mut agents[0], 120);
    let (log, _) = finish(&job, &mut agents);
    assert_eq!(["a", "b"].map(|disk| names(&job, disk).len()), [2, 2], "{:?}\n{log}", names(&job, "b"));
}

/// It has no optimizer, so it needs no torch.
pub const PLAIN_LOOP: &str = "
import os, sys, time
should_save = getattr(sys, 'paceline_should_save', lambda: '')
print('looping', flush=True)
while not os.path.exists('go-on'):
    asked = should_save()
    if asked:
        print('asked to', asked, flush=True)
    if asked == 'stop' and 'heeds' in sys.argv:
        break
    time.sleep(0.01)
";

#[test]
fn a_plain_loop_is_asked_to_save_and_its_exit_after_a_stop_is_no_success() {
    for argument in ["heeds", "goes-on"] {
        let job = Job::new(1).python(PLAIN_LOOP).command(&format!("python3 train.py {argument}"));
        let mut agent = job.agent(0);
        assert_has(&eventually(|| agent.exec(&["checkpoint"])), &["all ranks have saved"]);
        agent.signal(SIGTERM);
        let log = agent.ends(143, &["asked to save", "the ranks have saved step"]);
        assert_eq!((log.matches("asked to stop").count(), log.contains("grace")), (1, false), "{log}");
    }
}

#[test]
fn every_attempt_has_the_runs_id_in_its_arguments_too() {
    let job = Job::new(1)
        .shell("echo id '$(PACELINE_RUN_ID)' is $PACELINE_RUN_ID; exit $((PACELINE_ATTEMPT == 0))");
    let log = job.agent(0).ends(0, &[]);
    let id = words_after(&log, "] id ")[0];
    assert_eq!(log.matches(&format!("] id {id} is {id}\n")).count(), 2, "{log}");
}

#[test]
fn what_cannot_save_on_a_call_is_told_why() {
    let job = Job::new(1).shell("echo up; hold");
    let mut agent = job.agent(0);
    agent.wait_for("] up");
    assert_has(
        &agent.exec(&["checkpoint"]).unwrap_err(),
        &["no checkpoint was saved", "needs --auto-resume"],
    );
    for (options, reason) in [
        ("--save-every auto --no-python-hook", "--save-every needs the hook"),
        ("--auto-resume --save-every often", "or auto, or off"),
        ("--auto-resume --no-python-hook", "--auto-resume needs the hook"),
        ("--auto-resume --independent", "does not go with --independent"),
    ] {
        Job::new(1).options(options).agent(0).ends(2, &[reason]);
    }
}

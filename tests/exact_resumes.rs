//! A resume is exact, or it does not claim to be: another run's checkpoint, streams, and another number of ranks.

use crate::auto_resume::{
    LIGHTNING, LOOP, TRAINER, await_batches, batches, costs_no_step, finish, job, start,
};
use crate::harness::*;

/// Runs the command to its end, and then with each change, of which the last extends it.
fn refuses(python: &str, command: &str, changes: &[(&str, &str)], longer: &str) {
    let mut job = or_skip!(job(1, python, command));
    job.open("go-on");
    finish(&job, &mut start(&job, 1));
    let made = batches(&job)[0].lines().count();
    for (change, named) in changes {
        job = job.command(&format!("{command} {change}"));
        job.agent(0).ends(2, &["is from another run", named, "to start over, use another folder or empty"]);
    }
    let job = job.command(&format!("{command} {longer}"));
    assert_has(&finish(&job, &mut start(&job, 1)).0, &["the training resumes from"]);
    assert_eq!(batches(&job)[0].lines().count(), 2 * made);
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn trainer_refuses_another_runs_checkpoint_unless_it_is_only_longer() {
    let command = format!(r#"python3 {TRAINER} --settings '{{"max_steps": 10}}'"#);
    let changes = [
        (r#"--settings '{"max_steps": 10, "learning_rate": 0.1}'"#, "learning_rate was 5e-05 and is 0.1"),
        ("--target 3", "the content of the data differs"),
    ];
    refuses("older", &command, &changes, r#"--settings '{"max_steps": 20}'"#);
}

#[test]
#[ignore = "needs Lightning: run `make test-long`"]
fn so_does_lightning() {
    let keeper = r#"'{"dirpath": "out"}'"#;
    let command = format!(
        r#"python3 {LIGHTNING} --package pytorch_lightning --keeper {keeper} --settings '{{"max_epochs": 1}}'"#
    );
    let changes =
        [("--lr 0.1 --rows 100", "lr was 0.05 and is 0.1; the length of the data was 200 and is 100")];
    refuses("older", &command, &changes, r#"--settings '{"max_epochs": 2}'"#);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn so_does_a_plain_loop() {
    let changes = [("--lr 0.1", "lr was 0.01 and is 0.1"), ("--target 3", "the content of the data differs")];
    refuses("dgl", &format!("python3 {LOOP} --epochs 1"), &changes, "--epochs 2");
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn trainer_goes_on_in_a_streams_second_pass_and_reading_its_way_there_is_no_hang() {
    let command = format!(r#"python3 {TRAINER} --stream slow --settings '{{"max_steps": 100}}'"#);
    let job = or_skip!(job(1, "older", &command)).env("FAULTS", "0:85:forward:raise");
    let job = job.options("--hang-timeout 3s --progress-pattern never");
    job.open("go-on");
    let (log, weights) = finish(&job, &mut start(&job, 1));
    assert!(log.contains("at step 85") && !log.contains("attempt 2"), "{log}");
    assert_eq!(weights, crate::auto_resume::undisturbed(1, "older", &command).1, "{log}");
}

/// Of two machines one leaves for good. Gives the sum of each step's rows, with and without that.
fn shrunk(python: &str, command: &str) -> [Vec<i64>; 2] {
    [true, false].map(|shrinks| {
        let job = Job::new(2).with_python(python).unwrap().command(command).env("RESIZED", "1");
        let job = job.options("--auto-resume --warm off --last-call 1m");
        let mut agents = Vec::from([0, 1].map(|machine| job.agent_with(machine, "--machines 1:2")));
        if shrinks {
            await_batches(&job, &mut agents[0], 14);
            agents[1].signal(SIGTERM);
            agents.remove(1).ends(143, &["the ranks have saved step"]);
        }
        finish(&job, &mut agents);
        let mut sums = std::collections::BTreeMap::<u32, f64>::new();
        for line in batches(&job).concat().lines() {
            let words = Vec::from_iter(line.split(' '));
            *sums.entry(words[1].parse().unwrap()).or_default() += words[2].parse::<f64>().unwrap();
        }
        sums.into_values().map(|it| (it * 1e4).round() as i64).collect()
    })
}

fn keeps_its_batch(python: &str, command: &str) {
    or_skip!(python_env(python));
    let [shrunk, whole] = shrunk(python, command);
    // Each batch's sum was rounded as it was noted.
    let are_alike =
        shrunk.len() == whole.len() && shrunk.iter().zip(&whole).all(|(a, b)| a.abs_diff(*b) <= 4);
    assert!(are_alike, "{shrunk:?}\n{whole:?}");
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn a_shrink_leaves_each_of_trainers_steps_its_rows() {
    keeps_its_batch("older", &format!(r#"python3 {TRAINER} --settings '{{"max_steps": 50}}'"#));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_loop_that_cannot_keep_its_batch_waits_for_the_machine() {
    let job = or_skip!(job(2, "dgl", &format!("python3 {LOOP} --epochs 2"))).options("--last-call 1m");
    let mut agents = [0, 1].map(|machine| job.agent_with(machine, "--machines 1:2"));
    await_batches(&job, &mut agents[0], 10);
    agents[1].signal(SIGTERM);
    agents[1].ends(143, &[]);
    agents[0].wait_for("attempt 1 was ended");
    agents[1] = job.agent_with(1, "--machines 1:2");
    let (log, _) = finish(&job, &mut agents);
    assert_has(
        &log,
        &["a step had 16 rows on 2 ranks, and has 8 on 1", "attempt 2 starts on machine 0 of 2"],
    );
}

mod long {
    use super::*;

    #[test]
    #[ignore = "needs Transformers and Lightning: run `make test-long`"]
    fn a_shrink_leaves_each_step_its_rows() {
        keeps_its_batch("recent", &format!(r#"python3 {TRAINER} --settings '{{"max_steps": 50}}'"#));
        let lightning =
            r#"--package pytorch_lightning --rows 400 --settings '{"max_epochs": 2, "strategy": "ddp"}'"#;
        keeps_its_batch("recent", &format!("python3 {LIGHTNING} {lightning}"));
        keeps_its_batch("dgl", &format!("python3 {LOOP} --epochs 2 --adapt"));
    }

    #[test]
    #[ignore = "needs Datasets: run `make test-long`"]
    fn a_stream_that_knows_its_position_is_not_read_again() {
        let command = format!(r#"python3 {TRAINER} --stream datasets --settings '{{"max_steps": 70}}'"#);
        costs_no_step(2, "extras", &command, "0", &[66]);
        let job = or_skip!(job(1, "extras", &command)).env("FAULTS", "0:40:forward:raise");
        job.open("go-on");
        finish(&job, &mut start(&job, 1));
        assert!(
            (560..600).contains(&job.read("reads").lines().count()),
            "{}",
            job.read("reads").lines().count()
        );
    }
}

//! Real frameworks with injected troubles, each of which must be put down to the right rank.
//!
//! Each framework has a few of the troubles. With PACELINE_TEST_CORPUS=1 it has them all, on 2 ranks and on 4.

#![allow(clippy::print_stdout)]

use serde_json::Value;

use crate::harness::*;

/// With words that the cause must have, where those do not depend on the framework.
const TROUBLES: [(&str, &str); 8] = [
    ("stuck_loader", "in read_shard"),
    ("skipped", ""),
    ("extra", ""),
    ("shape", ""),
    ("frozen", "stopped by a signal"),
    ("gil", "in in_batch"),
    ("exit", "finished"),
    ("slow", ""),
];
const FRAMEWORKS: [&str; 7] = ["ddp", "fsdp", "dgl", "trainer", "lightning", "accelerate", "deepspeed"];

/// On two machines.
pub fn job(framework: &str, procs: u32) -> Result<Job, String> {
    let job = match framework {
        "dgl" => crate::real_dgl::job()?.env("DGL_NUM_TRAINER", &procs.to_string()),
        _ => Job::isolated(2)?
            .with_python("recent")?
            .env("DS_ACCELERATOR", "cpu")
            .options(&format!("--procs {procs}")),
    };
    let script = if framework == "fsdp" { "ddp.py fsdp".into() } else { format!("{framework}.py") };
    Ok(job.command(&format!("python3 -B REPOSITORY/tests/programs/corpus/with_{script}")))
}

/// Each trouble in an attempt of its own. Gives those that were named wrongly.
fn suffer(framework: &str, procs: u32, troubles: &[(&str, &str)]) -> Result<Vec<String>, String> {
    let job = job(framework, procs)?.options("--max-restarts 99 --restart-grace 1s --hang-timeout 6s");
    let job = job.options("--progress-pattern ^never");
    let victim = |attempt: usize| (attempt as u32 + 1) % (2 * procs);
    for (attempt, (trouble, _)) in troubles.iter().enumerate() {
        job.write(&format!("trouble-{attempt}"), &format!("{trouble} {}", victim(attempt)));
    }
    let (agents, mut wrong) = (job.agents::<2>(), Vec::new());
    for (attempt, &(trouble, words)) in troubles.iter().enumerate() {
        let is_over = |status: &Value| status["attempt"].as_u64() > Some(attempt as u64);
        let is_slow = |status: &Value| trouble == "slow" && status["stragglers"][0].is_object();
        let status = agents[0].status_when(|status| is_over(status) || is_slow(status));
        let cause = status["failures"].as_array().unwrap().iter().find(|cause| cause["attempt"] == attempt);
        let named = cause.unwrap_or(&status["stragglers"][0]);
        let text =
            format!("{framework}, {} ranks, {trouble} on rank {}: {named}", 2 * procs, victim(attempt));
        let is_right = named["rank"] == victim(attempt) && named["machine"] == victim(attempt) / procs;
        let is_told = named["summary"].as_str().map_or(trouble == "slow", |summary| summary.contains(words));
        println!("{framework} {procs} {trouble}: {}", named.get("summary").unwrap_or(named));
        wrong.extend((!is_right || !is_told).then_some(text));
    }
    Ok(wrong)
}

fn names_the_right_rank(framework: &str) {
    let place = FRAMEWORKS.iter().position(|other| *other == framework).unwrap();
    // A slow rank ends no attempt, so it comes last.
    let few = [TROUBLES[place], TROUBLES[if place.is_multiple_of(2) { 7 } else { (place + 3) % 7 }]];
    let runs = match setting("PACELINE_TEST_CORPUS", 0) {
        0 => vec![(if place < 2 { 2 } else { 1 }, &few[..])],
        _ => vec![(1, &TROUBLES[..]), (2, &TROUBLES[..])],
    };
    let wrong = or_skip!(
        runs.into_iter()
            .map(|(procs, troubles)| suffer(framework, procs, troubles))
            .collect::<Result<Vec<_>, _>>()
    );
    assert!(wrong.concat().is_empty(), "{}", wrong.concat().join("\n"));
}

#[test]
#[ignore = "needs DeepSpeed: run `make test`"]
fn the_oldest_deepspeed_counts_each_step_once() {
    counts_each_step_once(job("deepspeed", 1).and_then(|job| job.with_python("early")));
}

fn counts_each_step_once(job: Result<Job, String>) {
    let job = or_skip!(job).env("STEPS", "20").env("ACCUMULATION", "3");
    let job = job.options("--max-restarts 0 --hang-timeout auto");
    for mut agent in job.agents::<2>() {
        let log = agent.ends(0, &["; reached step 20\n"]);
        assert!(!log.contains("the Python hook cannot") && !log.contains("/paceline/_"), "{log}");
    }
}

macro_rules! frameworks {
    ($($name:ident),+) => {$(
        mod $name {
            #[test]
            #[ignore = "needs the frameworks: run `make test test-long`"]
            fn names_the_right_rank() {
                super::names_the_right_rank(stringify!($name));
            }

            #[test]
            #[ignore = "needs the frameworks: run `make test`"]
            fn counts_each_step_once() {
                super::counts_each_step_once(super::job(stringify!($name), 1));
            }
        }
    )+};
}

frameworks!(ddp, fsdp, dgl, trainer, lightning, accelerate, deepspeed);

//! A training that runs and is wrong is named with its line, and one that only looks so is not.

use serde_json::Value;

use crate::harness::*;
use crate::notify::Hook;

fn job(python: &str, script: &str) -> Result<Job, String> {
    let job = Job::new(2).with_python(python)?.options("--report report.json");
    Ok(job.command(&format!("python3 -B REPOSITORY/tests/programs/findings/{script}")))
}

/// The report's findings, which every machine has logged once, and once more in its summary.
fn findings(job: &Job) -> Vec<(String, String)> {
    let logs = job.agents::<2>().map(|mut agent| agent.ends(0, &[]));
    assert!(!logs.concat().contains("hook cannot"), "{}", logs.concat());
    let report: Value = serde_json::from_str(&job.read("report.json")).unwrap();
    let finding = |it: &Value| ["kind", "text"].map(|key| it[key].as_str().unwrap().to_owned()).into();
    let found =
        Vec::<(String, String)>::from_iter(report["findings"].as_array().unwrap().iter().map(finding));
    for ((_, text), log) in found.iter().flat_map(|it| logs.iter().map(move |log| (it, log))) {
        let (early, summary) = log.split_once("summary:").unwrap();
        assert_eq!([early, summary].map(|part| part.matches(text).count()), [1, 1], "{log}");
    }
    found
}

fn names(python: &str, cases: &[(&str, &str)]) {
    let names = Vec::from_iter(cases.iter().map(|(name, _)| *name)).join(" ");
    let found = findings(&or_skip!(job(python, &format!("wrong.py {names}"))));
    let source = std::fs::read_to_string(repository("tests/programs/findings/wrong.py")).unwrap();
    assert_eq!(found.len(), cases.len(), "{found:?}");
    for (name, kind) in cases {
        let line = 1 + source.lines().position(|line| line.ends_with(&format!("# {name}"))).unwrap();
        let (_, text) = found.iter().find(|it| it.0 == *kind).unwrap();
        assert_has(text, &[&format!("wrong.py:{line} in {name};")]);
    }
}

const USUAL: [(&str, &str); 4] = [
    ("bypass", "unsynchronized"),
    ("no_sampler", "same_data"),
    ("no_set_epoch", "same_order"),
    ("nan", "bad_loss"),
];

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn each_kind_is_told_once_with_its_line() {
    names("recent", &USUAL);
    names("dgl", &USUAL);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn so_are_their_rarer_forms() {
    names(
        "recent",
        &[
            ("late_bypass_of_one_model", "unsynchronized"),
            ("no_sampler_with_own_seeds", "same_data"),
            ("no_set_epoch_with_workers", "same_order"),
            ("nan_that_a_scaler_skips_for_ever", "bad_loss"),
        ],
    );
    names(
        "recent",
        &[
            ("no_sampler_under_fsdp2", "same_data"),
            ("dropped_wrapper_and_clipping", "unsynchronized"),
            ("no_set_epoch_for_two_loaders", "same_order"),
            ("nan_in_one_of_two", "bad_loss"),
        ],
    );
    names("dgl", &[("one_seed_and_no_loader", "same_data")]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn healthy_trainings_that_look_alike_have_none() {
    assert_eq!(findings(&or_skip!(job("recent", "healthy.py"))), []);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_status_has_the_findings_and_the_hooks_features_and_notify_has_the_former() {
    let hook = Hook::start(&[]);
    let job = or_skip!(job("dgl", "wrong.py no_sampler wait")).env("PACELINE_NOTIFY", &hook.url);
    let agents = job.agents::<2>();
    agents[1].status_when(|status| status["findings"][0]["kind"] == "same_data");
    let words = [
        "! ranks 0 and 1 are data-parallel and train on the same batches, at ",
        "The Python hook can count steps, check the training, guard saves\n",
        "The hook does not name collectives: this PyTorch keeps no records of gloo's",
        "The hook does not time the GPU: ",
    ];
    assert_has(&agents[1].exec(&["status"]).unwrap(), &words);
    until("the finding is posted", || hook.events() == ["finding"]);
}

#[test]
fn the_status_says_so_if_python_leaves_the_hook_out() {
    let job = Job::new(1).command("python3 -I -c 'import time; time.sleep(600)'");
    let status = job.agent(0).status_when(|status| status["hook"][0]["name"] == "run");
    assert_has(status["hook"][0]["why_off"].as_str().unwrap(), &["python -I"]);
}

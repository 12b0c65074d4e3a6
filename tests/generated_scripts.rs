//! Two properties of the checkpoint guard, for generated scripts. Their oracles are in those scripts.
//!
//! PACELINE_TEST_CASES sets how many, and PACELINE_TEST_SEED which.
#![allow(clippy::print_stdout)]

use crate::harness::*;

/// Each batch ends well within the tests' patience.
const BATCH: u64 = 250;

/// Has the job work on that disk, or on a local one.
fn on(disk: Option<Disk>, job: Job) -> Result<(Job, Option<Mounts>), String> {
    let mounts = disk.map(|it| it.mount(&[job.path("mounted")])).transpose()?;
    Ok((job.options(if disk.is_some() { "--workdir mounted" } else { "" }), mounts))
}

pub fn compare_healthy_scripts(disk: Option<Disk>, cases: u64) {
    let (first, cases) = (setting("PACELINE_TEST_SEED", 0), setting("PACELINE_TEST_CASES", cases));
    let batch = disk.map_or(BATCH, |it| if it == Disk::Bucket { BATCH / 50 } else { BATCH / 10 });
    for seed in (first..first + cases).step_by(batch as usize) {
        let count = batch.min(first + cases - seed);
        let [with, without] = ["", "--no-python-hook"].map(|options| {
            let job =
                Job::new(1).with_python("recent")?.options("--procs 2 --max-restarts 0").options(options);
            let job = job
                .command(&format!("python3 REPOSITORY/tests/programs/generated/healthy.py {seed} {count}"));
            let (job, _mounts) = on(disk, job)?;
            job.agent(0).ends(0, &[]);
            Ok::<_, String>(job.read("notes-0") + &job.read("notes-1"))
        });
        let (with, without) = (or_skip!(with), or_skip!(without));
        with.lines().zip(without.lines()).for_each(|(with, without)| assert_eq!(with, without));
        assert!(with.len() == without.len() && with.lines().count() as u64 > 10 * count);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_healthy_script_finds_the_same_files_with_the_hook_and_without() {
    compare_healthy_scripts(None, 200);
}

pub fn kill_at_each_operation(disk: Option<Disk>, has_flag: bool, cases: u64) {
    let (options, flag) = if has_flag { ("--checkpoint-dir out", "flag") } else { ("", "no-flag") };
    let (seed, cases) = (setting("PACELINE_TEST_SEED", 0), setting("PACELINE_TEST_CASES", cases) / 2);
    let job = or_skip!(Job::new(1).with_python("recent"));
    let (source, library) = (repository("tests/programs/generated/countdown.c"), job.path("countdown.so"));
    let mut compiler = std::process::Command::new(or_skip!(tool("cc")));
    assert!(
        compiler
            .args(["-shared", "-fPIC", "-w", "-o"])
            .args([&library, &source])
            .arg("-ldl")
            .status()
            .unwrap()
            .success()
    );
    let job = job
        .env("LD_PRELOAD", library.to_str().unwrap())
        .options("--warm auto --max-restarts 100000")
        .options(options);
    let job =
        job.command(&format!("python3 REPOSITORY/tests/programs/generated/killed.py {seed} {cases} {flag}"));
    let (job, _mounts) = or_skip!(on(disk, job));
    let (mut reasons, judged) = (0, || job.read("outcomes").lines().count());
    loop {
        let mut agent = job.agent(0);
        let is_parked = |it: &serde_json::Value| it["state"] == "parked";
        agent.status_when(|it| {
            it["machines"][0]["processes"].as_array().is_some_and(|all| all.iter().any(is_parked))
        });
        job.open("parked");
        while !agent.has_exited() {
            let before = judged();
            eventually(|| (judged() > before || agent.has_exited()).then_some(()).ok_or_else(|| agent.log()));
        }
        let (code, log) = (agent.exit_code(), agent.log());
        reasons += log.matches("no earlier checkpoint is left").count() + usize::from(code == 2);
        if code == 0 {
            break;
        }
        agent.ends(2, &["the script has loaded", "was cut short"]);
    }
    let outcomes = job.read("outcomes");
    let (wrong, failed) = (
        Vec::from_iter(outcomes.lines().filter(|it| it.contains("WRONG"))),
        outcomes.matches(": fails").count(),
    );
    assert!(wrong.is_empty() && judged() as u64 == cases, "{}", wrong.join("\n"));
    assert!(reasons >= failed, "{failed} failed, and {reasons} said why:\n{outcomes}");
    println!("{cases} kills, of which {failed} left no whole checkpoint and failed with the reason");
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_kill_at_any_file_operation_loses_no_file_and_no_whole_checkpoint() {
    kill_at_each_operation(None, false, 400);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn nor_does_one_in_a_checkpoint_dir() {
    kill_at_each_operation(None, true, 400);
}

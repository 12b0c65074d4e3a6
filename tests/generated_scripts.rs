//! Two properties of the checkpoint guard, for generated scripts. Their oracles are in those scripts.
//!
//! PACELINE_TEST_CASES sets how many, and PACELINE_TEST_SEED which. PACELINE_TEST_OPTIONS adds options, such as
//! `--auto-resume`, to the runs that have the hook.
#![allow(clippy::print_stdout)]

use crate::any_writer::{side_by_side, with_countdown, writing};
use crate::harness::*;

/// Each batch ends well within the tests' patience.
const BATCH: u64 = 250;

/// Has the job work on that disk, or on a local one.
fn on(disk: Option<Disk>, job: Job) -> Result<(Job, Option<Mounts>), String> {
    let mounts = disk.map(|it| it.mount(&[job.path("mounted")])).transpose()?;
    let job = if disk == Some(Disk::Bucket) { job.env("ON_SEAWEEDFS", "1") } else { job };
    Ok((job.options(if disk.is_some() { "--workdir mounted" } else { "" }), mounts))
}

fn more_options() -> String {
    std::env::var("PACELINE_TEST_OPTIONS").unwrap_or_default()
}

pub fn compare_healthy_scripts(disk: Option<Disk>, cases: u64) {
    let (first, cases) = (setting("PACELINE_TEST_SEED", 0), setting("PACELINE_TEST_CASES", cases));
    let batch = disk.map_or(BATCH, |it| if it == Disk::Bucket { BATCH / 50 } else { BATCH / 10 });
    for seed in (first..first + cases).step_by(batch as usize) {
        let count = batch.min(first + cases - seed);
        let [with, without] = [&*more_options(), "--no-python-hook"].map(|options| {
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
    let job = or_skip!(Job::new(1).with_python("recent").and_then(with_countdown));
    let job = job.options("--warm auto --max-restarts 100000").options(options).options(&more_options());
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

const UNSEEN: [&str; 4] = ["pickle", "savez", "safetensors", "json"];
const WITH_TORCH: [&str; 5] =
    ["beside stepped", "opened stepped", "savez stepped", "beside", "accelerate stepped"];
const FRAMEWORKS: [&str; 4] = ["keras", "tensorflow", "orbax", "keras double"];

/// A seed's script for `writers/train.py`.
fn script(writers: &[&str], seed: u64) -> (String, fastrand::Rng) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let layouts = ["", "", "numbered", "folders", "numbered rotates", "folders rotates"];
    let writer = writers[seed as usize % writers.len()];
    let layout = match (writer.split(' ').next().unwrap(), rng.choice(layouts).unwrap()) {
        ("keras", _) => "",
        // It has a file that each save replaces.
        ("tensorflow", "") => "",
        ("tensorflow", _) => "numbered rotates",
        ("accelerate", it) if it.starts_with("numbered") => "folders",
        (_, it) => it,
    };
    let others = ["extras", "nested", "large"]
        .into_iter()
        .filter(|it| rng.bool() && (*it, writer) != ("large", "json"));
    (Vec::from_iter([writer, layout].into_iter().chain(others)).join(" "), rng)
}

fn seeds(count: u64) -> Vec<u64> {
    let first = setting("PACELINE_TEST_SEED", 0);
    Vec::from_iter(first..first + setting("PACELINE_TEST_SCRIPTS", count))
}

fn compare_with_no_flag(disk: Option<Disk>, writers: &[&str], count: u64) {
    side_by_side(&seeds(count), |seed| {
        let (script, mut rng) = script(writers, *seed);
        let plan = format!("rest={} last={}", rng.choice([0.0, 0.03, 0.2]).unwrap(), 10 * rng.u8(1..7));
        let [with, without] = ["--checkpoint-dir out", ""].map(|flag| {
            let (job, _mounts) = on(disk, writing(Job::isolated(1)?, &script)?.options(flag))?;
            job.write("plan", &plan);
            let log = job.agent(0).ends(0, &[]);
            assert!(!log.contains("warning: "), "{log}");
            let mut notes =
                Vec::from_iter(log.lines().filter_map(|it| Some(it.split_once("after ")?.1.to_owned())));
            notes.retain(|it| it.contains(": ["));
            // Orbax names its data at random.
            let listing = "find out ! -path '*/d/*' -printf '%p %y %m %n\\n' | sort";
            let folder = job.path(if disk.is_some() { "mounted" } else { "" });
            let tree =
                job.on_host(0, "sh").args(["-c", &format!("cd {folder:?}; {listing}")]).output().unwrap();
            notes.sort();
            Ok::<_, String>((notes, String::from_utf8(tree.stdout).unwrap()))
        });
        let (with, without) = (or_skip!(with), or_skip!(without));
        assert!(!with.0.is_empty());
        assert_eq!(with, without, "{script} {plan}");
    });
}

fn kill_unseen_writers(disk: Option<Disk>, writers: &[&str], count: u64) {
    side_by_side(&seeds(count), |seed| {
        let (script, mut rng) = script(writers, *seed);
        let job = or_skip!(Job::isolated(1).and_then(|job| writing(job, &script)));
        let (job, _mounts) = or_skip!(on(disk, job.options("--checkpoint-dir out --max-restarts 500")));
        let early = if rng.u8(..3) == 0 { format!("early={}", rng.u8(2..5)) } else { String::new() };
        // Those have many operations, and are slow to start.
        let stride = if script.starts_with("orbax") { rng.u8(8..16) } else { 1 };
        job.write(
            "plan",
            &format!("each={stride} {early} {}", std::env::var("PACELINE_TEST_PLAN").unwrap_or_default()),
        );
        let mut agent = job.agent(0);
        let attempts = |log: &str| log.matches("rank 0 resumed at").count();
        let failures = |log: &str| log.matches("Its first save does not load").count();
        while !agent.has_exited() && failures(&agent.log()) < 3 {
            let before = attempts(&agent.log());
            eventually(|| {
                let log = agent.log();
                assert!(!log.contains("WRONG"), "{script} {early}:\n{log}");
                (attempts(&log) > before || failures(&log) > 2 || agent.has_exited())
                    .then_some(())
                    .ok_or(format!("{script}:\n{log}"))
            });
        }
        let log = agent.log();
        assert!(!log.contains("WRONG"), "{script} {early}:\n{log}");
        if failures(&log) > 2 {
            assert!(log.contains("no earlier checkpoint is left"), "{script} {early}:\n{log}");
        } else {
            agent.ends(0, &["it has outlived the countdown"]);
        }
        println!("{script} {early}: {} kills, {} failed loads", attempts(&log) - 1, failures(&log));
    });
}

#[test]
#[ignore = "needs NumPy and namespaces: run `make test`"]
fn a_healthy_writer_of_any_kind_leaves_the_same_files_with_a_checkpoint_dir_and_without() {
    compare_with_no_flag(None, &UNSEEN, 8);
}

#[test]
#[ignore = "needs NumPy and namespaces: run `make test`"]
fn nor_does_one_in_a_save_that_the_hook_does_not_see() {
    kill_unseen_writers(None, &UNSEEN, 4);
}

mod long {
    use super::*;

    macro_rules! both_properties {
        ($($name:ident: $disk:expr, $writers:expr, $count:expr;)*) => {$(
            mod $name {
                use super::*;

                #[test]
                #[ignore = "slow: run `make test-long`"]
                fn healthy() {
                    compare_with_no_flag($disk, &$writers, $count);
                }

                #[test]
                #[ignore = "slow: run `make test-long`"]
                fn killed() {
                    kill_unseen_writers($disk, &$writers, $count);
                }
            }
        )*};
    }

    both_properties! {
        local: None, UNSEEN, 24;
        strict: Some(Disk::Strict), UNSEEN, 8;
        bucket: Some(Disk::Bucket), UNSEEN, 4;
        torch: None, WITH_TORCH, 5;
        frameworks: None, FRAMEWORKS, 4;
        dgl: None, ["dgl"], 2;
    }
}

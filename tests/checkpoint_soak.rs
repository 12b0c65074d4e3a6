//! The examples of four frameworks through random faults that are aimed at saves, copies and restores.
//!
//! PACELINE_TEST_FAULTS sets how many for each framework and kind of disk, and PACELINE_TEST_SEED which.
#![allow(clippy::print_stdout)]

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::harness::*;
use crate::real_torch::assert_learned;

/// More than tests/programs/slow_saves.py lets an attempt make.
const STEPS_PER_FAULT: u64 = 32;
const OPTIONS: &str = "--checkpoint-dir out --max-restarts 1000 --restart-grace 2s --shutdown-grace 4s";

struct Run {
    job: Job,
    is_shared: bool,
    disks: [u32; 2],
    agents: Vec<Process>,
}

fn names(folder: &std::path::Path) -> impl Iterator<Item = std::path::PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Closely, as what it waits for lasts milliseconds. What never comes is left to the next wait to find.
fn watch(is_there: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_there() && began.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(2));
    }
}

impl Run {
    /// Each machine sees its disk at the same path.
    fn agent(&self, machine: usize) -> Process {
        let disk = if self.is_shared { 0 } else { self.disks[machine] };
        let mount = format!("mkdir -p out disk-{disk} && mount --bind disk-{disk} out && exec \"$@\"");
        self.job.wrapped_agent(machine as u16, &mount)
    }

    fn replace(&mut self, machine: usize, signal: Signal) {
        self.agents[machine].signal(signal);
        self.agents[machine].ends(128 + signal as i32, &[]);
        self.disks[machine] += 2;
        self.agents[machine] = self.agent(machine);
    }

    fn ours(&self, machine: usize, name: &str) -> std::path::PathBuf {
        self.job
            .path(&format!("disk-{}/.paceline/{name}", if self.is_shared { 0 } else { self.disks[machine] }))
    }

    /// How many of this attempt's saves some rank has come so far in.
    fn saves(&self, attempt: u64, kind: &str) -> usize {
        let is_its = |file: &std::path::PathBuf| {
            file.file_name().unwrap().to_str().unwrap().split('-').nth(1) == Some(&attempt.to_string())
        };
        let text = String::from_iter(
            names(&self.ours(0, "journal")).filter(is_its).flat_map(std::fs::read_to_string),
        );
        let entries = text.lines().flat_map(serde_json::from_str::<serde_json::Value>);
        BTreeSet::from_iter(entries.filter(|it| it["is"] == kind).map(|it| it["count"].as_u64())).len()
    }

    fn suffer(&mut self, rng: &mut fastrand::Rng, attempt: u64, (kind, moment): (&str, &str)) {
        let (machine, earlier_saves) = (rng.usize(..2), rng.usize(..2));
        let rank = self.agents[0].pid_of("trainer", machine as u32);
        watch(|| {
            let passed = self.saves(attempt, "passes");
            self.job.path(&format!("held-{attempt}")).exists()
                || match moment {
                    "save" => passed >= earlier_saves && self.saves(attempt, "begins") > passed,
                    _ => passed > earlier_saves,
                }
        });
        let longest = BTreeMap::from([("save", 40_000), ("copy", 5_000), ("step", 100_000)])[moment];
        std::thread::sleep(Duration::from_micros(rng.u64(..longest)));
        match kind {
            "rank" => send(rank, SIGKILL),
            "preemption" => self.replace(machine, SIGTERM),
            _ => self.replace(machine, SIGKILL),
        }
        if kind == "restore" && !self.is_shared {
            watch(|| self.ours(machine, "held").exists());
            self.replace(machine, SIGKILL);
        }
    }
}

fn soak(example: &str, length: impl Fn(u64) -> String) {
    let (faults, seed) = (setting("PACELINE_TEST_FAULTS", 2), setting("PACELINE_TEST_SEED", 1));
    // The example of FSDP2 leaves its saves to Loop.
    let script = match example {
        "fsdp2" => "tests/programs/writers/with_dcp.py".into(),
        _ => format!("examples/{example}/train.py"),
    };
    let train = format!("REPOSITORY/{script} --folder out {}", length((faults + 2) * STEPS_PER_FAULT));
    let undisturbed = or_skip!(Job::new(2).with_python("recent"))
        .options("--no-python-hook")
        .command(&format!("python3 {train}"));
    let expected = assert_learned(&undisturbed.agents::<2>().map(|mut agent| agent.ends(0, &[])).concat(), 2);

    let mut rng = fastrand::Rng::with_seed(seed + example.len() as u64);
    for is_shared in [true, false] {
        let job = or_skip!(Job::isolated(2).and_then(|job| job.with_python("recent"))).options(OPTIONS);
        let job = job
            .env("PACELINE_TOKEN", "secret")
            .command(&format!("python3 REPOSITORY/tests/programs/slow_saves.py {train}"));
        let mut run = Run { job, is_shared, disks: [0, 1], agents: Vec::new() };
        run.agents = vec![run.agent(0), run.agent(1)];
        // Until the first checkpoint has been copied, a lost disk costs it.
        run.agents[0].status_when(|it| it["checkpoint"]["copies"] == 1 || it["checkpoint"]["shared"] == true);
        let (mut attempt, mut logs) = (0, String::new());
        for _ in 0..faults {
            let kind = rng.choice(["rank", "pod", "preemption", "restore"]).unwrap();
            let moment = rng.choice(["save", "save", "copy", "step"]).unwrap();
            run.suffer(&mut rng, attempt, (kind, moment));
            let is_running = |it: &serde_json::Value| {
                it["machines"].as_array().unwrap().iter().all(|it| it["state"] == "running")
            };
            let status =
                run.agents[0].status_when(|it| it["attempt"].as_u64() > Some(attempt) && is_running(it));
            // Any further restart would be that of a script which could not load what it was given.
            let cause = &status["failures"].as_array().unwrap().last().unwrap()["kind"];
            assert!(
                ["killed", "lost", "preempted"].iter().any(|it| cause == it),
                "{cause}:\n{}",
                run.agents[0].log()
            );
            attempt = status["attempt"].as_u64().unwrap();
            logs += &run.agents[0].log();
        }
        run.job.open("go-on");
        let ends = String::from_iter(run.agents.iter_mut().map(|agent| agent.ends(0, &[])));
        assert_eq!(assert_learned(&ends, 2), expected, "{ends}");
        logs += &ends;
        assert!(
            !["began again", "corrupt", "hook cannot", ": exception"].iter().any(|it| logs.contains(it)),
            "{logs}"
        );
        let aside: usize = (0..2 * faults + 4)
            .map(|disk| names(&run.job.path(&format!("disk-{disk}/.paceline/set-aside"))).count())
            .sum();
        println!(
            "{example}, shared: {is_shared}: {faults} faults in {} attempts, {aside} saves set aside",
            attempt + 1
        );
    }
}

fn in_steps(steps: u64) -> String {
    format!("--steps {steps}")
}

#[test]
#[ignore = "needs Transformers and namespaces: run `make test`"]
fn trainer_ends_with_the_weights_of_an_undisturbed_run() {
    soak("trainer", in_steps);
}

#[test]
#[ignore = "needs Lightning and namespaces: run `make test-long`"]
fn lightning_ends_with_the_weights_of_an_undisturbed_run() {
    soak("lightning", |steps| format!("--epochs {}", steps / 8));
}

#[test]
#[ignore = "needs PyTorch and namespaces: run `make test-long`"]
fn fsdp2_ends_with_the_weights_of_an_undisturbed_run() {
    soak("fsdp2", in_steps);
}

#[test]
#[ignore = "needs DeepSpeed and namespaces: run `make test-long`"]
fn deepspeed_ends_with_the_weights_of_an_undisturbed_run() {
    soak("deepspeed", in_steps);
}

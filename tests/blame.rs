//! Real gloo through single faults, each of which must be put down to the right machine and rank.
//!
//! PACELINE_TEST_FAULTS sets how many, and PACELINE_TEST_SEED which.
#![allow(clippy::print_stdout)]

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::*;
use crate::partitions::{block, heal};

/// Each rank's machine.
const MACHINES: [usize; 4] = [0, 1, 1, 2];
const OPTIONS: &str =
    "--max-restarts 99999 --restart-grace 1s --lost-after 4s --hang-timeout 4s --progress-pattern ^step";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    /// The rank runs this.
    Rank(&'static str),
    /// The agent gets this.
    Pod(Signal),
    Partition,
}

/// With the kinds of cause that are right for each.
const FAULTS: [(Fault, &[&str]); 11] = [
    (Fault::Rank("os.kill(os.getpid(), 9)"), &["killed"]),
    (Fault::Rank("import ctypes; ctypes.string_at(0)"), &["killed"]),
    (Fault::Rank("raise KeyError"), &["exception"]),
    (Fault::Rank("sys.exit(3)"), &["exited"]),
    (Fault::Rank("sys.exit(0)"), &["finished_early"]),
    (Fault::Rank("os.kill(os.getpid(), 19)"), &["hang"]),
    (Fault::Rank("time.sleep(600)"), &["hang"]),
    (Fault::Pod(SIGKILL), &["lost"]),
    (Fault::Pod(SIGTERM), &["preempted"]),
    (Fault::Pod(SIGSTOP), &["lost", "cut_off"]),
    (Fault::Partition, &["lost", "cut_off"]),
];

struct Run {
    job: Job,
    agents: Vec<Process>,
}

impl Run {
    fn agent(job: &Job, machine: usize) -> Process {
        job.agent_with(
            machine as u16,
            &format!("--procs {}", MACHINES.iter().filter(|its| **its == machine).count()),
        )
    }

    fn start(wrapper: &str) -> Result<Self, String> {
        let script =
            wrapper.replace("TRAIN", &format!("python3 {:?}", repository("tests/programs/faulty.py")));
        let job = Job::isolated(3)?.with_python("dgl")?.options(OPTIONS).shell(&script);
        Ok(Self { agents: (0..3).map(|machine| Self::agent(&job, machine)).collect(), job })
    }

    fn await_steps(&self, after: Option<u64>) -> Value {
        let is_training =
            |status: &Value| status["phase"] == "running" && status["progress_age_seconds"].is_number();
        self.agents[0].status_when(|status| status["attempt"].as_u64() > after && is_training(status))
    }

    /// Gives the attempt's first cause.
    fn suffer(&mut self, fault: Fault, rank: usize) -> Result<Value, String> {
        let (attempt, machine) = (self.await_steps(None)["attempt"].as_u64(), MACHINES[rank]);
        let (witness, stops) = ((machine + 1) % 3, |log: String| log.matches("stopping").count());
        let stops_before = stops(self.agents[witness].log());
        let await_notice = |agents: &[Process]| {
            let logs = || String::from_iter(agents.iter().map(Process::log));
            eventually(|| match stops(agents[witness].log()) > stops_before {
                true => Ok(()),
                false => Err(format!("{fault:?} on machine {machine} is noticed:\n{}", logs())),
            })
        };
        match fault {
            Fault::Rank(code) => {
                self.job.write("fault", code);
                std::fs::rename(
                    self.job.path("fault"),
                    self.job.path(&format!("fault-{}-{rank}", attempt.unwrap())),
                )
                .unwrap();
            }
            Fault::Pod(SIGSTOP) => {
                self.agents[machine].signal(SIGSTOP);
                await_notice(&self.agents);
                self.agents[machine].signal(SIGCONT);
            }
            Fault::Pod(signal) => {
                self.agents[machine].signal(signal);
                self.agents[machine].ends(128 + signal as i32, &[]);
                self.agents[machine] = Self::agent(&self.job, machine);
            }
            Fault::Partition => {
                let machine = machine as u16;
                let others = (0..3).filter(|other| *other != machine);
                block(
                    &self.job,
                    &Vec::from_iter(others.flat_map(|other| [(machine, other), (other, machine)])),
                )?;
                await_notice(&self.agents);
                heal(&self.job);
            }
        }
        let status = self.await_steps(attempt);
        let mut causes = status["failures"].as_array().unwrap().iter();
        Ok(causes.find(|cause| cause["attempt"].as_u64() == attempt).cloned().unwrap_or_default())
    }
}

/// Each fault, and whether its cause was right.
fn soak(wrapper: &str, count: usize, seed: u64) -> Result<Vec<(Fault, bool)>, String> {
    let (mut run, mut rng, mut faults) = (Run::start(wrapper)?, fastrand::Rng::with_seed(seed), FAULTS);
    let mut results = Vec::new();
    while results.len() < count {
        rng.shuffle(&mut faults);
        for (fault, kinds) in faults.into_iter().take(count - results.len()) {
            let rank = rng.usize(..MACHINES.len());
            let cause = run.suffer(fault, rank)?;
            let expected = json!([MACHINES[rank], matches!(fault, Fault::Rank(_)).then_some(rank)]);
            let is_right = json!([cause["machine"], cause["rank"]]) == expected
                && kinds.iter().any(|kind| cause["kind"] == *kind);
            if !is_right {
                println!("{fault:?} at {expected} under `{wrapper}` was put down to {cause}");
            }
            results.push((fault, is_right));
        }
    }
    Ok(results)
}

#[test]
#[ignore = "needs PyTorch and nftables: run `make test`"]
fn single_faults_are_put_down_to_their_machine_and_rank() {
    let (count, seed) = (setting("PACELINE_TEST_FAULTS", 33) as usize, setting("PACELINE_TEST_SEED", 1));
    let runs = [("exec TRAIN", seed), ("TRAIN 2>&1 | cat", !seed), ("TRAIN; exit $?", seed << 32)]
        .map(|(wrapper, seed)| std::thread::spawn(move || soak(wrapper, count.div_ceil(3), seed)));
    let results =
        or_skip!(runs.into_iter().map(|run| run.join().unwrap()).collect::<Result<Vec<_>, _>>()).concat();
    let mut tally = BTreeMap::<_, (u32, u32)>::new();
    for (fault, is_right) in &results {
        let (right, all) = tally.entry(fault).or_default();
        (*right, *all) = (*right + u32::from(*is_right), *all + 1);
    }
    tally.iter().for_each(|(fault, (right, all))| println!("{right} of {all}: {fault:?}"));
    let wrong = results.iter().filter(|(_, is_right)| !is_right).count();
    assert!(wrong * 200 <= results.len(), "{wrong} of {} were wrong", results.len());
}

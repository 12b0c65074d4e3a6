//! Released and current programs in one job.

use serde_json::Value;

use crate::checkpoint_copies::on_disk;
use crate::checkpoints::{KILL, saving};
use crate::harness::*;

/// Rank 1 raises in attempt 0 and hangs in attempt 1. Later attempts train until the gate `end` opens.
const SCRIPT: &str = r#"import os, time
attempt, rank = int(os.environ["PACELINE_ATTEMPT"]), int(os.environ["RANK"])
def train_until(gate):
    while not os.path.exists(gate):
        print("step of attempt", attempt)
        time.sleep(0.1)
train_until(["raise", "hang", "end", "end"][attempt])
if (attempt, rank) == (0, 1):
    raise ValueError("boom")
if (attempt, rank) == (1, 1):
    time.sleep(600)
if attempt < 2:
    time.sleep(600)
"#;

fn await_attempt(agents: &mut [Process], attempt: u32) {
    agents.iter_mut().for_each(|agent| drop(agent.wait_for(&format!("step of attempt {attempt}"))));
}

/// Each agent answers from the coordinator, and so has read the other build's status.
fn await_causes(agents: &[Process], kinds: &[&str]) {
    for agent in agents {
        agent.status_when(|status| {
            let causes = status["failures"].as_array().unwrap().iter().map(|cause| &cause["kind"]);
            status["coordinator_error"].is_null()
                && causes.eq(&Vec::from_iter(kinds.iter().copied().map(Value::from)))
        });
    }
}

/// Takes three machines through an exception, a hang and a preemption. The standalone `coordinators` take turns
/// while the job trains; with none, machine 0 leads.
fn survive(machines: [&Build; 3], coordinators: &[&Build]) {
    let job = Job::new(3).options("--procs 1 --hang-timeout 5s --startup-timeout 5m").python(SCRIPT);
    let job = if coordinators.is_empty() { job } else { job.standalone() };
    let (mut turns, mut serving) = (coordinators.iter().cycle(), None::<Process>);
    let mut roll = || {
        if let Some(mut old) = serving.take() {
            old.signal(SIGTERM);
            old.ends(0, &[]);
        }
        serving = turns.next().map(|build| job.switch_to(build).coordinator("").0);
    };
    let start = |machine: u16| job.switch_to(machines[usize::from(machine)]).agent(machine);
    roll();
    let mut agents = [0, 1, 2].map(start);
    await_attempt(&mut agents, 0);

    job.open("raise");
    await_attempt(&mut agents, 1);
    roll();
    await_causes(&agents, &["exception"]);
    assert_has(&agents[0].exec(&["logs", "--rank", "1", "--attempt", "0"]).unwrap(), &["ValueError: boom"]);

    job.open("hang");
    await_attempt(&mut agents, 2);
    roll();
    await_causes(&agents, &["exception", "hang"]);

    agents[2].signal(SIGTERM);
    agents[2].ends(143, &[]);
    agents[2] = start(2);
    await_attempt(&mut agents, 3);
    roll();
    await_causes(&agents, &["exception", "hang", "preempted"]);

    job.open("end");
    agents[2].ends(0, &["summary: 4 attempts"]);
    for agent in &mut agents[..2] {
        let story = [
            "attempt 0 failed (restart 1 of 3): machine 1, trainer rank 1: ValueError: boom",
            "attempt 1 failed (restart 2 of 3): machine 1, trainer rank 1: no progress for",
            "train.py:11 in <module>",
            "attempt 2 was preempted, which does not count as a restart: machine 2",
            "machine 2: was told to stop by SIGTERM",
            "summary: 4 attempts",
        ];
        agent.ends(0, &story);
    }
}

#[test]
#[ignore = "needs the release: run `make test-release`"]
fn released_agents_work_under_a_current_coordinator() {
    let (old, new) = (&or_skip!(Build::released()), &Build::current());
    survive([old, old, old], &[new]);
    survive([new, old, old], &[]);
}

#[test]
#[ignore = "needs the release: run `make test-release`"]
fn current_agents_work_under_a_released_coordinator() {
    let (old, new) = (&or_skip!(Build::released()), &Build::current());
    survive([new, new, new], &[old]);
    survive([old, new, new], &[]);
}

#[test]
#[ignore = "needs the release: run `make test-release`"]
fn both_builds_share_a_job_while_its_coordinator_is_rolled_forward_and_back() {
    let (old, new) = (&or_skip!(Build::released()), &Build::current());
    survive([old, new, old], &[old, new]);
    survive([new, old, new], &[new, old]);
}

/// The release sends `bad_output` in a field of its own, and names it in a status only on request.
#[test]
#[ignore = "needs the release: run `make test-release`"]
fn each_build_reads_the_others_kinds_of_failure() {
    let (old, new) = (&or_skip!(Build::released()), &Build::current());
    for (agents, coordinator) in [(old, new), (new, old)] {
        let job = Job::new(2).standalone().options("--fail-pattern diverged");
        let job = job.shell("[ $PACELINE_ATTEMPT$RANK = 01 ] && echo diverged; gate end");
        let _coordinator = job.switch_to(coordinator).coordinator("");
        await_causes(&job.switch_to(agents).agents::<2>(), &["bad_output"]);
        for job_name in [Some("test"), None] {
            let mut status = job.on_host(0, &agents.coordinator);
            status.args(["status", "--json", "--coordinator", &job.meeting()]).args(job_name);
            job.start(&mut status).ends(0, &["bad_output"]);
        }
    }
}

#[test]
#[ignore = "needs the release and PyTorch: run `make test-release`"]
fn released_agents_recover_from_a_kill_during_a_save_under_a_current_coordinator() {
    let old = or_skip!(Build::released());
    for (style, options, disks) in
        [("file", "", [0, 0]), ("folders", "", [0, 0]), ("folders", "--checkpoint-dir out", [0, 1])]
    {
        let job = or_skip!(saving(Job::new(2), style)).standalone().options(options);
        let job = job.env("PACELINE_TOKEN", "secret");
        job.write("DURING-0", KILL);
        let _coordinator = job.coordinator("");
        job.switch_to(&old);
        for mut agent in [0, 1].map(|machine| on_disk(&job, machine, disks[usize::from(machine)])) {
            agent.ends(0, &["resumed at 10."]);
        }
    }
}

#[test]
#[ignore = "needs the release: run `make test-release`"]
fn with_no_token_old_agents_on_other_hosts_still_read_their_job() {
    crate::strangers::machines_read_all_from_their_own_hosts(&or_skip!(Build::released()));
}

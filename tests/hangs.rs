//! Jobs that make no progress.

use crate::harness::*;

/// Rank 2 is on line 5 and the others on line 7, until the gate `go` opens.
const ODD_ONE_OUT: &str = r#"import os, time
from os.path import exists
open(os.environ["RANK"], "w"); all(map(exists, "0123")) and print("all are here")
if os.environ["RANK"] == "2":
    while not exists("go"): time.sleep(0.02)
else:
    while not exists("go"): time.sleep(0.02)
"#;

/// A short `--lost-after` makes heartbeats, which carry the progress, frequent.
fn watched(machines: u32) -> Job {
    Job::new(machines).options("--hang-timeout 2s --lost-after 3s --max-restarts 0")
}

#[test]
fn a_hang_names_the_odd_rank_and_its_line_in_every_log_and_restarts() {
    let job = watched(2).options("--procs 2 --max-restarts 1").python(ODD_ONE_OUT);
    let job = job.shell("[ $PACELINE_ATTEMPT = 1 ] || python3 train.py");
    for mut agent in job.agents::<2>() {
        let log = agent.ends(
            0,
            &[
                "(restart 1 of 1): machine 1, trainer rank 2: no progress for",
                "| trainer ranks 0, 1 and 3 (machines 0 and 1):",
            ],
        );
        assert_has(
            &log,
            &[
                "trainer rank 2 (machine 1) is at ",
                "train.py:5 in <module>; the other trainers are at ",
                "train.py:7",
            ],
        );
    }
}

#[test]
fn agent_stacks_shows_the_same_and_disturbs_nothing() {
    let job = Job::new(2).options("--procs 2 --max-restarts 0").python(ODD_ONE_OUT);
    let mut agents = job.agents::<2>();
    until("the odd rank is named", || {
        let stacks = agents[0].exec(&["stacks"]).unwrap_or_default();
        stacks.starts_with("trainer rank 2 (machine 1) is at") && stacks.contains("trainer ranks 0, 1 and 3")
    });
    job.open("go");
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &[])));
}

#[test]
fn a_process_that_never_registered_is_not_signalled() {
    let job = Job::new(1).options("--max-restarts 0").shell(r#"exec python3 -c 'import os; os.execvp("bash", ["bash", "-c", "echo up; until [ -e go ]; do sleep 0.02; done"])'"#);
    let mut agent = job.agent(0);
    agent.wait_for("] up");
    assert_has(&agent.exec(&["stacks"]).unwrap(), &["with no Python stack"]);
    job.open("go");
    agent.ends(0, &[]);
}

#[test]
fn a_stopped_process_is_named() {
    let job = watched(1).options("--procs 2").shell("echo step; [ $RANK = 1 ] && kill -STOP $$; hold");
    job.agent(0).ends(1, &["trainer rank 1 (machine 0) is stopped by a signal (pid "]);
}

#[test]
fn an_uninterruptible_process_is_named() {
    // posix_spawn waits uninterruptibly for its child, which is stuck opening a FIFO.
    let source = "import os\nos.mkfifo('fifo')\nprint('step')\nos.posix_spawn('/bin/true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'fifo', os.O_RDONLY, 0)])\n";
    let job = watched(1).options("--procs 1 --restart-grace 100ms").python(source);
    job.agent(0).ends(1, &["trainer rank 0 (machine 0) is in uninterruptible sleep"]);
}

#[test]
fn only_lines_that_match_the_pattern_are_progress() {
    let job = watched(1)
        .options("--progress-pattern '^step \\d+'")
        .shell("echo step 1; while :; do echo retrying step 2; sleep 0.1; done");
    job.agent(0).ends(1, &["no progress for"]);
}

#[test]
fn any_one_trainers_lines_or_touches_keep_the_job_alive() {
    let jobs = ["echo step", "touch $PACELINE_HEARTBEAT_FILE"].map(|progress| {
        watched(2).shell(&format!("echo start; [ $RANK = 1 ] || {{ gate end; exit; }}; for i in $(seq 50); do {progress}; sleep 0.1; done; touch end"))
    });
    jobs.each_ref().map(Job::agents::<2>).iter_mut().flatten().for_each(|agent| drop(agent.ends(0, &[])));
}

#[test]
fn touches_count_after_their_trainer_has_exited() {
    let touches = "for i in $(seq 50); do touch $PACELINE_HEARTBEAT_FILE; sleep 0.1; done; touch end";
    let script = format!("echo start; [ $RANK = 1 ] || {{ gate end; exit; }}; {{ {touches}; }} &");
    watched(1).options("--procs 2").shell(&script).agent(0).ends(0, &[]);
}

#[test]
fn a_job_that_never_makes_progress_meets_the_startup_timeout() {
    let job = watched(1).options("--hang-timeout 1h --startup-timeout 500ms").shell("hold");
    job.agent(0).ends(1, &["no first progress within", "raise --startup-timeout"]);
}

//! Spares and elastic sizes, with stand-ins for the trainers.

use serde_json::{Value, json};

use crate::harness::*;

const SAYS_ITS_PLACE: &str = "trap 'echo saved in $PACELINE_ATTEMPT; exit' TERM
    echo \"attempt $PACELINE_ATTEMPT: rank $RANK of $WORLD_SIZE, MACHINE_ID $MACHINE_ID\"; gate end";

pub fn column(status: &Value, field: &str) -> Value {
    status["machines"].as_array().unwrap().iter().map(|machine| machine[field].clone()).collect()
}

#[test]
fn a_spare_takes_a_preempted_machines_ranks_and_the_pod_that_returns_stands_by() {
    let job = Job::new(3).options("--spares 1 --procs 2 --max-restarts 0").shell(SAYS_ITS_PLACE);
    let [mut leader, mut second, mut third] = job.agents();
    second.wait_for_times("attempt 0: rank", 2);
    let mut spare = job.agent(3);
    spare.wait_for("standing by while attempt 0 runs");
    leader.status_when(|status| column(status, "state") == json!(["running", "running", "running", "spare"]));

    second.signal(SIGTERM);
    second.ends(143, &["saved in 0"]);
    spare.wait_for("attempt 1: rank 3 of 6, MACHINE_ID 1");
    third.wait_for("attempt 1: rank 4 of 6, MACHINE_ID 2");
    let mut returned = job.agent(1);
    let status = leader.status_when(|status| status["machines"][1]["state"] == "spare");
    assert_eq!((column(&status, "slot"), &status["attempt"]), (json!([0, null, 2, 1]), &json!(1)));
    assert_has(&leader.exec(&["status"]).unwrap(), &["of 3 machines and 1 spare", "3 (slot 1)"]);
    assert_has(&leader.exec(&["logs", "--rank", "3"]).unwrap(), &["attempt 1: rank 3"]);

    job.open("end");
    spare.ends(0, &["attempt 1 starts on machine 3, in slot 1 of 3"]);
    assert!(!returned.ends(0, &["the job succeeded"]).contains("starts on"));
    leader.ends(0, &[]);
}

#[test]
fn a_failure_on_a_spare_names_the_pod_and_not_its_slot() {
    let job = Job::new(2).standalone().options("--spares 1 --max-restarts 1 --lost-after 2s");
    let job = job.shell("echo begun; [ $PACELINE_ATTEMPT$RANK = 10 ] && exit 7; hold");
    let _coordinator = job.coordinator("");
    let [mut first, mut second] = job.agents();
    let mut spare = job.agent(2);
    spare.wait_for("standing by");
    first.wait_for("] begun");
    first.signal(SIGKILL);
    second.ends(7, &["machine 0: was lost", "machine 2, trainer rank 0: exited with code 7"]);
    spare.ends(7, &[]);
}

#[test]
fn a_spare_is_warm_before_it_has_run_anything() {
    let job = Job::new(2).options("--spares 1 --warm heavy").python(
        "import os, sys, time\nprint('rank', os.environ['RANK'], 'is', 'warm' if 'heavy' in sys.modules else 'cold')\ntime.sleep(600)",
    );
    job.write("modules/heavy.py", "");
    let modules = job.path("modules").display().to_string();
    let job = job.env("PYTHONPATH", &modules);
    let [leader, mut second] = job.agents();
    let mut spare = job.agent(2);
    leader.status_when(|status| status["machines"][2]["processes"][0]["state"] == "parked");
    assert!(!spare.log().contains("] rank"));
    second.wait_for("rank 1 is cold");
    second.signal(SIGTERM);
    spare.wait_for("rank 1 is warm");
}

#[test]
fn an_elastic_job_starts_short_grows_and_shrinks_with_dense_ranks() {
    let job = Job::new(3).options("--max-restarts 0 --last-call 200ms").shell(SAYS_ITS_PLACE);
    let agent = |machine| job.agent_with(machine, "--machines 2:3");
    let (mut leader, mut last) = (agent(0), agent(2));
    last.wait_for("attempt 0: rank 1 of 2");
    let mut middle = agent(1);
    assert_has(
        &last.wait_for("attempt 1: rank 2 of 3"),
        &["saved in 0", "the job grows from 2 to 3 machines"],
    );
    middle.wait_for("attempt 1: rank 1 of 3");
    middle.signal(SIGTERM);
    last.wait_for("attempt 2: rank 1 of 2");
    let status = leader.status_when(|status| status["attempt"] == 2);
    assert_eq!(
        ["size", "min_size", "max_size", "restarts"].map(|field| &status[field]),
        [2, 2, 3, 0].map(Value::from).each_ref()
    );
    job.open("end");
    for agent in [&mut last, &mut leader] {
        agent.ends(0, &[]);
    }
}

#[test]
fn torchruns_nodes_come_and_go_without_ids() {
    let job = Job::new(2);
    job.write("work.sh", "echo \"$RANK of $WORLD_SIZE\"; until [ -e end ]; do sleep 0.02; done");
    let line = format!(
        "torchrun --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint {} --rdzv-conf last_call_timeout=0 --no-python sh work.sh",
        job.meeting()
    );
    let node = || job.start(job.on_host(0, AGENT).args(line.split(' ')));
    let mut first = node();
    first.wait_for("0 of 1");
    let mut second = node();
    second.wait_for("1 of 2");
    second.signal(SIGTERM);
    first.wait_for_times("0 of 1\n", 2);
    let mut third = node();
    third.wait_for("1 of 2");
    job.open("end");
    for node in [&mut third, &mut first] {
        node.ends(0, &[]);
    }
}

#[test]
fn two_groups_that_meet_stop_and_go_on_as_one() {
    let job = Job::new(2).standalone().options("--last-call 0s").shell(SAYS_ITS_PLACE);
    let (coordinator, _) = job.coordinator("");
    let mut first = job.agent_with(0, "--machines 1:2");
    first.wait_for("attempt 0: rank 0 of 1");
    first.signal(SIGSTOP);
    drop(coordinator);
    let _coordinator = job.coordinator("");
    let mut second = job.agent_with(1, "--machines 1:2");
    second.wait_for("attempt 0: rank 0 of 1");
    first.signal(SIGCONT);
    first.wait_for("attempt 1: rank 0 of 2");
    assert_has(
        &second.wait_for("attempt 1: rank 1 of 2"),
        &["two groups of this job were training separately"],
    );
    job.open("end");
    for agent in [&mut first, &mut second] {
        agent.ends(0, &["saved in 0"]);
    }
}

#[test]
fn paceline_local_runs_the_spares_too() {
    let job = Job::new(1);
    let line =
        "local --machines 2 --spares 1 --check 'test $MACHINE_ID != 1' -- sh -c 'echo slot $MACHINE_ID'";
    job.start(job.on_host(0, PACELINE).args(shlex::split(line).unwrap()))
        .ends(0, &["m0 [trainer 0] slot 0", "m2 [trainer 1] slot 1"]);
}

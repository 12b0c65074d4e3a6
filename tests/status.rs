//! `agent status`, the probes and the metrics.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::harness::*;

#[test]
fn any_pod_shows_the_whole_job_through_a_restart() {
    let job = Job::new(3).shell("[ $RANK$PACELINE_ATTEMPT = 20 ] && exit 7; hold");
    let worker = job.agent_with(1, "--state-dir elsewhere");
    let alone = worker.status_when(|status| status["coordinator_error"].is_string());
    assert_eq!((&alone["phase"], &alone["waiting_for"]), (&json!("waiting"), &json!([0])));

    let _leader = job.agent(0);
    let waiting = worker.status_when(|status| status["waiting_for"] == json!([2]));
    assert_eq!(waiting["machines"][2]["state"], "missing");
    assert_has(&worker.exec(&["status"]).unwrap(), &["Waiting ", " for machine 2\n"]);

    let _last = job.agent(2);
    let is_running = |machine: &serde_json::Value| machine["state"] == "running";
    let status = worker.status_when(|status| {
        status["attempt"] == 1 && status["machines"].as_array().unwrap().iter().all(is_running)
    });
    assert_eq!(
        (&status["job"], &status["restarts"], &status["waiting_for"]),
        (&json!("test"), &json!(1), &json!([]))
    );
    let (machine, failure) = (&status["machines"][2], &status["failures"][0]);
    assert_eq!(
        (&machine["id"], &machine["address"], &machine["processes"][0]["rank"]),
        (&json!(2), &json!("127.0.0.1"), &json!(2))
    );
    assert_eq!(
        (&failure["kind"], &failure["machine"], &failure["exit_code"]),
        (&json!("exited"), &json!(2), &json!(7))
    );
}

#[test]
fn with_no_agent_it_says_so() {
    let output = Command::new(AGENT).args(["status", "--state-dir", "/nonexistent"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_has(&String::from_utf8_lossy(&output.stderr), &["no agent answers in /nonexistent"]);
}

#[test]
fn two_agents_cannot_share_a_state_folder_however_long_its_path() {
    let job = Job::new(1).options(&format!("--state-dir {}", "long/".repeat(30))).shell("hold");
    let first = job.agent(0);
    first.pid_of("trainer", 0);
    job.agent(0).ends(2, &["another agent is using it"]);
    first.pid_of("trainer", 0);
}

fn http_address(agent: &mut Process) -> String {
    words_after(&agent.wait_for("serving HTTP on"), "serving HTTP on ")[0].to_owned()
}

#[test]
fn probes_pass_before_the_rendezvous_and_nothing_can_be_changed() {
    let job = Job::new(2).standalone().options("--http 127.0.0.1:0");
    let mut agent = job.agent(1);
    let agent_address = http_address(&mut agent);
    assert_eq!(http(&agent_address, "GET", "/readyz").0, 200);
    let (_coordinator, coordinator_address) = job.coordinator("");
    for address in [agent_address, coordinator_address] {
        for path in ["/healthz", "/readyz", "/metrics"] {
            assert_eq!((http(&address, "GET", path).0, http(&address, "POST", path).0), (200, 405));
        }
    }
}

/// The leader's metrics once the job has restarted.
fn metrics_after_a_restart() -> String {
    let job =
        Job::new(2).options("--http 127.0.0.1:0").shell("[ $RANK$PACELINE_ATTEMPT = 10 ] && exit 7; hold");
    let [mut leader, _worker] = job.agents();
    leader.status_when(|status| status["attempt"] == 1 && status["machines"][1]["state"] == "running");
    http(&http_address(&mut leader), "GET", "/metrics").1
}

#[test]
fn the_leader_has_the_jobs_metrics_beside_its_own() {
    let expected = [
        "paceline_job_restarts_total{job_name=\"test\"} 1",
        "paceline_job_phase{job_name=\"test\",phase=\"running\"} 1",
        "paceline_job_machines{job_name=\"test\",state=\"running\"} 2",
        "paceline_agent_processes{job_name=\"test\",machine=\"0\",role=\"trainer\"} 1",
    ];
    assert_has(&metrics_after_a_restart(), &expected);
}

#[test]
#[ignore = "needs promtool: run `make test`"]
fn promtool_accepts_the_metrics() {
    let mut promtool = Command::new(or_skip!(tool("promtool")))
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    promtool.stdin.take().unwrap().write_all(metrics_after_a_restart().as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success());
}

//! `agent status`, `coordinator status` and the probes.

use std::process::Command;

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

#[test]
fn probes_pass_before_the_rendezvous_and_nothing_can_be_changed() {
    let job = Job::new(2).standalone().options("--http 127.0.0.1:0");
    let mut agent = job.agent(1);
    let agent_address = agent.http_address();
    assert_eq!(http(&agent_address, "GET", "/readyz").0, 200);
    let (_coordinator, coordinator_address) = job.coordinator("");
    for address in [agent_address, coordinator_address] {
        for path in ["/healthz", "/readyz", "/metrics"] {
            assert_eq!((http(&address, "GET", path).0, http(&address, "POST", path).0), (200, 405));
        }
    }
}

#[test]
fn the_exit_code_serves_a_probe_and_a_terminal_gets_colour() {
    let job = Job::new(2).shell("hold");
    let worker = job.agent(1);
    worker.status_when(|_| true);
    let status = |wrapper: &str, options: &str| {
        let line = format!("{wrapper} {AGENT} status --state-dir {} {options}", worker.state_dir().display());
        job.start(job.on_host(1, "bash").args(["-c", &line]))
    };
    status("", "").ends(0, &["for the coordinator", "Only this machine is shown"]);
    status("", "--require-training").ends(3, &[]);
    let _leader = job.agent(0);
    worker.pid_of("trainer", 1);
    assert!(!status("", "--require-training --local").ends(0, &["Attempt 0 running"]).contains('\x1b'));
    status("", "--machine 2").ends(1, &["the job has 2 machines"]);

    let on_a_terminal = "python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])'";
    status(on_a_terminal, "").ends(0, &["\x1b[32mAttempt 0 running"]);
    assert!(!status(&format!("NO_COLOR=1 {on_a_terminal}"), "").ends(0, &["Attempt 0"]).contains('\x1b'));
    let mut watch = status("", "--watch");
    watch.wait_for_times("Attempt 0 running", 2);
    drop(worker);
    watch.ends(0, &["the agent has exited"]);
}

#[test]
fn the_generated_variables_come_with_their_origins_and_without_secrets() {
    let job = Job::new(1).options("--procs 2").env("PACELINE_TOKEN", "hush").env("OMP_NUM_THREADS", "5");
    let job = job.env("MASTER_ADDR", "tcp://user:hush@old").shell("hold");
    let agent = job.agent(0);
    agent.pid_of("trainer", 1);
    let shown = agent
        .exec(&["status", "--env"])
        .unwrap()
        .split(' ')
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    let expected = [
        "job test (--job)",
        "token (hidden)",
        "\nRANK=1 # trainer rank 1: generated\n",
        "\nOMP_NUM_THREADS=5 # all: as the pod has it\n",
        "\nMASTER_ADDR=127.0.0.1 # all: generated, in place of the pod's (hidden)\n",
    ];
    assert_has(&shown, &expected);
    assert!(!(shown + &agent.exec(&["status", "--env", "--json"]).unwrap()).contains("hush"));
}

#[test]
fn a_coordinator_lists_its_jobs_for_its_own_token_and_shows_one_for_that_jobs() {
    let job = Job::new(1).standalone().env("PACELINE_TOKEN", "key").shell("hold");
    let coordinator = job.coordinator("");
    let (running, waiting) = (job.agent(0), job.agent_with(0, "--job other --machines 3"));
    running.pid_of("trainer", 0);
    waiting.status_when(|status| status["waiting_for"] == json!([1, 2]));
    let status = |token: &str, options: &str| {
        let line =
            format!("PACELINE_TOKEN={token} {COORDINATOR} status --coordinator {} {options}", job.meeting());
        job.start(job.on_host(100, "bash").args(["-c", &line]))
    };
    status("key", "").ends(0, &["2 jobs, of which 1 training", "for machines 1 and 2\ntest "]);
    let for_test = format!("$({COORDINATOR} token test)");
    status(&for_test, "test --machine 0").ends(0, &["Attempt 0 running", "\ntrainer  0 "]);
    status(&for_test, "other").ends(1, &["the token is wrong for this job"]);
    status(&for_test, "--json").ends(1, &["only the coordinator's own token"]);
    status("key", "absent").ends(1, &["knows no job named absent"]);
    drop(coordinator);
    status("key", "").ends(1, &["cannot ask the coordinator at"]);
}

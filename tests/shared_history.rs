//! A standalone coordinator's history, as `paceline history`, `paceline nodes` and Prometheus read it.

use serde_json::{Value, json};

use crate::harness::*;
use crate::health::with_nvidia_smi;

const KEPT: &str = "--history history.db";
/// It fails on the nodes that `FAILS_ON` matches.
const SCRIPT: &str = "case $PACELINE_NODE in $FAILS_ON) echo last words $PACELINE_ATTEMPT; exit 7;; esac";

fn shared() -> Job {
    Job::new(1)
        .standalone()
        .env("PACELINE_TOKEN", "key")
        .options("--max-restarts 1 --lost-after 2s")
        .shell(SCRIPT)
}

/// With a machine on each of these nodes.
pub fn start(job: &Job, name: &str, nodes: &[&str], fails_on: &str) -> Vec<Process> {
    let agent = |(machine, node)| {
        let identity = format!(
            "--job {name} --machines {} --machine-id {machine} --coordinator {}",
            nodes.len(),
            job.meeting()
        );
        job.start(
            job.bare_agent(machine, None, &identity).env("PACELINE_NODE", node).env("FAILS_ON", fails_on),
        )
    };
    (0..).zip(nodes).map(agent).collect()
}

pub fn run(job: &Job, name: &str, nodes: &[&str], fails_on: &str) {
    let code = if nodes.iter().any(|node| [*node, "*"].contains(&fails_on)) { 7 } else { 0 };
    start(job, name, nodes, fails_on).iter_mut().for_each(|agent| _ = agent.ends(code, &[]));
}

fn ask(job: &Job, token: &str, words: &str) -> (i32, String) {
    let mut command = job.on_host(101, PACELINE);
    command.args(words.split(' ')).args(["--coordinator", &job.meeting()]).env("PACELINE_TOKEN", token);
    let mut asking = job.start(&mut command);
    (asking.exit_code(), asking.log())
}

fn listed(job: &Job, words: &str) -> Vec<Value> {
    let (code, output) = ask(job, "key", &format!("{words} --json"));
    assert_eq!(code, 0, "{output}");
    serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}"))
}

fn results(job: &Job) -> String {
    let result = |it: &Value| format!("{} {}", it["job"].as_str().unwrap(), it["phase"].as_str().unwrap());
    Vec::from_iter(listed(job, "history").iter().map(result)).join(", ")
}

#[test]
fn every_attempt_outlives_a_killed_coordinator_and_a_key_opens_only_its_namespace() {
    let script = "[ $RANK = 1 ] || hold; for i in $(seq 15); do echo step $i; sleep 0.1; done; gate go-$PACELINE_ATTEMPT
                  echo last words $PACELINE_ATTEMPT; exit 7";
    let job = shared().options(r"--max-restarts 2 --progress-pattern 'step (?<step>\d+)'").shell(script);
    let (mut coordinator, _) = job.coordinator(KEPT);
    let mut agents = start(&job, "red/bert", &["gpu-0", "gpu-1"], "");
    ["go-0", "go-1"].into_iter().for_each(|gate| job.open(gate));
    agents[0].status_when(|status| status["attempt"] == 2 && status["phase"] == "running");
    // An answer shows that all before it is written.
    assert_eq!(results(&job), "");
    coordinator.signal(SIGKILL);
    coordinator.exit_code();
    let (mut coordinator, _) = job.coordinator(KEPT);
    job.open("go-2");
    agents.iter_mut().for_each(|agent| _ = agent.ends(7, &[]));
    job.start(&mut job.bare_agent(
        0,
        None,
        &format!("--job blue/gpt --coordinator {} --setup false", job.meeting()),
    ))
    .ends(1, &[]);
    assert_eq!(results(&job), "blue/gpt failed, red/bert failed");
    coordinator.signal(SIGKILL);
    coordinator.exit_code();

    let _coordinator = job.coordinator(KEPT);
    let record = listed(&job, "history red/bert").remove(0);
    for attempt in 0..3 {
        let cause = &record["attempts"][attempt]["cause"];
        assert_eq!(cause["node"], "gpu-1");
        assert_has(cause["detail"].as_str().unwrap(), &[&format!("last words {attempt}")]);
    }
    assert_eq!(
        (&record["nodes"], &record["step_times"][0]["attempt"]),
        (&json!(["gpu-0", "gpu-1"]), &json!(0))
    );
    assert!(record["goodput"].as_f64() > Some(0.0));

    let key = job.start(job.on_host(101, COORDINATOR).args(["namespace-key", "red"])).ends(0, &[]);
    let (_, shown) = ask(&job, key.trim(), "history");
    assert_has(&shown, &["Failed with exit code 7", "(node gpu-1)", "| last words 0"]);
    assert!(!shown.contains("blue"), "{shown}");
    for (token, words) in
        [(key.trim(), "history blue/gpt"), (key.trim(), "nodes -n blue"), ("wrong", "history")]
    {
        assert!(
            matches!(ask(&job, token, words), (1, why) if why.contains("the token opens none")),
            "{words}"
        );
    }
}

#[test]
fn a_job_whose_agents_all_vanish_is_recorded_as_that_even_with_no_file() {
    let job = shared().shell("echo up; hold");
    let _coordinator = job.coordinator("");
    for (name, signal) in [("killed", SIGKILL), ("deleted", SIGTERM)] {
        let mut agents = start(&job, name, &["a", "b"], "");
        agents.iter_mut().for_each(|agent| _ = agent.wait_for("] up"));
        agents.iter().for_each(|agent| agent.signal(signal));
        until(name, || results(&job).starts_with(name));
    }
    assert_eq!(results(&job), "deleted stopped, killed vanished");
}

#[test]
#[ignore = "waits out the time that agents have to come back: run `make test-long`"]
fn long_so_is_one_that_vanishes_with_its_coordinator() {
    let job = shared().shell("echo up; hold");
    let (mut coordinator, _) = job.coordinator(KEPT);
    let mut agents = ["dies", "lives"].map(|name| start(&job, name, &["a"], "").remove(0));
    agents.iter_mut().for_each(|agent| _ = agent.wait_for("] up"));
    assert_eq!(results(&job), "");
    [&coordinator, &agents[0]].iter().for_each(|it| it.signal(SIGKILL));
    coordinator.exit_code();
    let _coordinator = job.coordinator(KEPT);
    until("it is given up on", || !results(&job).is_empty());
    assert_eq!(results(&job), "dies vanished");
}

#[test]
fn a_bad_node_is_told_from_a_job_that_fails_everywhere() {
    let job = with_nvidia_smi(
        shared(),
        "[ $PACELINE_NODE = burnt ] && errors=3; echo \"0, 90, 100, 200, ${errors:-0}\"",
    );
    let (_coordinator, http) = job.coordinator("");
    ["n1", "n2", "n3"].into_iter().for_each(|node| run(&job, "a/broken", &[node], "*"));
    [("a/x", "n1"), ("a/y", "n2"), ("b/z", "n3")]
        .into_iter()
        .for_each(|(name, node)| run(&job, name, &[node, "bad"], "bad"));
    run(&job, "b/fine", &["n1", "n2", "n3"], "");
    let job = job.shell("hold");
    let _on_a_bad_gpu = start(&job, "b/ecc", &["burnt"], "");
    until("the GPU is known", || listed(&job, "nodes").len() == 5);

    let nodes = listed(&job, "nodes");
    let figures = |it: &Value| {
        json!([it["suspect"], it["jobs"], it["faults"], it["bad_gpus"], it["jobs_failing_everywhere"]])
    };
    assert_eq!((&nodes[0]["node"], figures(&nodes[0])), (&json!("bad"), json!([true, 3, 6, 0, []])));
    assert_eq!((&nodes[1]["node"], figures(&nodes[1])), (&json!("burnt"), json!([true, 1, 0, 1, []])));
    assert!(nodes[2..].iter().all(|it| figures(it) == json!([false, 0, 0, 0, ["a/broken"]])), "{nodes:#?}");
    assert_has(
        &ask(&job, "key", "nodes").1,
        &["3 jobs had trouble here", "fail wherever they run: a/broken"],
    );

    let metrics = eventually(|| {
        let metrics = http_with(&http, "GET", "/metrics", "Authorization: Bearer key\r\n").1;
        if metrics.contains("node_suspect{node_name=\"burnt\"} 1") { Ok(metrics) } else { Err(metrics) }
    });
    assert_has(
        &metrics,
        &[
            "node_suspect{node_name=\"n1\"} 0",
            "{node_name=\"bad\",kind=\"fault\"} 6",
            "goodput_ratio{job_namespace=\"b\"} 0.",
        ],
    );
}

#[test]
fn a_history_that_is_lost_or_cannot_be_opened_harms_no_job() {
    let job = shared();
    let (mut coordinator, http) = job.coordinator("--history volume/history.db");
    let is_failing = || {
        http_with(&http, "GET", "/metrics", "Authorization: Bearer key\r\n")
            .1
            .contains("\npaceline_coordinator_history_failing 1")
    };
    coordinator.wait_for("cannot use the history");
    run(&job, "first", &["a"], "");
    assert!(is_failing() && matches!(ask(&job, "key", "history"), (1, why) if why.contains("No such file")));
    job.write("volume/file", "");
    until("it is written", || !is_failing());
    assert_eq!(results(&job), "first succeeded");

    std::fs::remove_dir_all(job.path("volume")).unwrap();
    run(&job, "second", &["a"], "a");
    until("the loss is seen", is_failing);
    job.write("volume/file", "");
    until("it is written", || !is_failing());
    assert_eq!(results(&job), "second failed");
}

#[test]
#[ignore = "needs namespaces and FUSE: run `make test`"]
fn nor_does_a_volume_that_is_full_or_hangs() {
    or_skip!(std::fs::File::open("/dev/fuse").map_err(|error| format!("cannot open /dev/fuse: {error}")));
    let job = or_skip!(Job::isolated(1))
        .standalone()
        .env("PACELINE_TOKEN", "key")
        .options("--max-restarts 1")
        .shell(SCRIPT);
    job.write("volume/file", "");
    let on = |mount: &str| {
        let script = format!("{mount} && exec \"$0\" --listen {} --history volume/history.db", job.meeting());
        job.start(job.on_host(100, "bash").args(["-c", &script, COORDINATOR]))
    };
    let filler = "{ until [ -e fill ]; do sleep 0.05; done; cat /dev/zero > volume/filler; touch full
                    until [ -e free ]; do sleep 0.05; done; rm volume/filler; } &";
    let mut coordinator = on(&format!("mount -t tmpfs -o size=2m none volume; {filler} true"));
    run(&job, "before", &["a"], "");
    assert_eq!(results(&job), "before succeeded");
    job.open("fill");
    until("it is full", || job.path("full").exists());
    run(&job, "during", &["a"], "a");
    coordinator.wait_for("disk is full");
    assert_has(&ask(&job, "key", "history").1, &["warning: the latest runs may be missing", "before"]);
    job.open("free");
    coordinator.wait_for("being written again");
    assert_eq!(results(&job), "during failed, before succeeded");
    drop(coordinator);

    let mut coordinator =
        on("exec 9<> /dev/fuse; mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 none volume");
    run(&job, "hung", &["a"], "a");
    assert_has(&ask(&job, "key", "history").1, &["the history's disk does not answer"]);
    coordinator.signal(SIGTERM);
    coordinator.ends(0, &[]);
}

#[test]
fn a_kill_at_any_moment_loses_no_run_that_could_be_read() {
    let (job, mut seen) = (shared(), Vec::new());
    for round in 0..setting("PACELINE_TEST_FAULTS", 8) {
        let (mut coordinator, _) = job.coordinator(KEPT);
        let stored = listed(&job, "history --limit 1000");
        assert!(seen.iter().all(|it| stored.contains(it)), "round {round} has lost a run");
        let mut agents =
            Vec::from_iter((0..4).flat_map(|it| start(&job, &format!("j{round}-{it}"), &["a"], "a")));
        agents[fastrand::usize(..4)]
            .wait_for(["] last words 0", "] last words 1", "summary"][round as usize % 3]);
        seen = if round % 2 == 0 { listed(&job, "history --limit 1000") } else { stored };
        seen.retain(|it| it["phase"] == "failed");
        coordinator.signal(SIGKILL);
        coordinator.exit_code();
        agents.iter_mut().for_each(|agent| _ = (!agent.has_exited()).then(|| agent.signal(SIGKILL)));
    }
    assert!(!seen.is_empty());
}

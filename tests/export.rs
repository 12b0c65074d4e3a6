//! `agent env`, `agent sidecar` and `--dry-run`.

use crate::harness::*;
use crate::real_torch::assert_learned;

fn start(job: &Job, machine: u16, words: &str) -> Process {
    job.start(job.on_host(machine, AGENT).args(words.split(' ')).args(job.identity(machine).split(' ')))
}

#[test]
fn env_meets_the_others_and_prints_only_variables() {
    let (job, port) = (Job::new(2), paceline_support::port::Reservation::new().unwrap());
    let job = job
        .env("DGL_NUM_TRAINER", "2")
        .env("DGL_NUM_SAMPLER", "2")
        .env("PACELINE_DGL_PORT_BASE", &port.port.to_string());
    let sourced = format!(
        "eval \"$({AGENT} env --out \"it's here\" {})\"; echo $MACHINE_ID $NUM_MACHINES $MASTER_ADDRESS $DGL_NUM_CLIENT ${{DGL_ROLE-none}}; cat \"$DGL_IP_CONFIG\"",
        job.identity(1)
    );
    let mut shell = job.start(job.on_host(1, "sh").args(["-ec", &sourced]));
    start(&job, 0, "env --format json --out json").ends(0, &[]);
    shell.ends(0, &["1 2 127.0.0.1 12 none\n", &format!("127.0.0.1 {0}\n127.0.0.1 {0}\n", port.port)]);
    let json: serde_json::Value = serde_json::from_str(&job.read("json/env.json")).unwrap();
    assert_eq!(
        (json["MACHINE_ID"].as_str(), json["DGL_IP_CONFIG"].as_str()),
        (Some("0"), job.path("json/ip_config.txt").to_str())
    );
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn env_is_all_that_a_hand_written_dgl_launch_script_needs() {
    let job = or_skip!(crate::real_dgl::job())
        .env("DGL_NUM_TRAINER", "1")
        .env("DGL_NUM_SERVER", "1")
        .env("DGL_NUM_SAMPLER", "0");
    let pod = |index| {
        let (hosts, task) = (
            format!("[\"{}:2222\", \"{}:2222\"]", job.address(0), job.address(1)),
            format!(r#"{{"type": "ps", "index": {index}}}"#),
        );
        let mut command = job.on_host(index, "bash");
        command
            .arg(repository("tests/programs/launch_dgl.sh"))
            .args([AGENT.into(), repository("examples/dgl/train.py")]);
        job.start(
            command
                .env_remove("DGL_CONF_PATH")
                .env("TF_CONFIG", format!(r#"{{"cluster": {{"ps": {hosts}}}, "task": {task}}}"#)),
        )
    };
    assert_learned(&[pod(0), pod(1)].map(|mut pod| pod.ends(0, &[])).concat(), 2);
}

#[test]
fn a_sidecar_writes_the_variables_and_stays_to_report_its_peers() {
    let job = Job::new(2).env("PACELINE_LOST_AFTER", "2s");
    job.write("a/.env", "stale");
    let mut first = start(&job, 0, "sidecar --format dotenv --out a");
    first.wait_for("waiting for machine 1");
    assert!(!job.path("a/.env").exists());
    let second = start(&job, 1, "sidecar --out b");
    first.status_when(|status| {
        status["machines"][1]["state"] == "running" && status["machines"][0]["state"] == "running"
    });
    assert_has(&job.read("a/.env"), &["\nRANK=0\n", "\nWORLD_SIZE=2\n"]);
    assert_has(&job.read("b/env.sh"), &["export PET_NODE_RANK=1\n"]);

    second.signal(SIGKILL);
    first.status_when(|status| status["machines"][1]["state"] == "lost");
    let mut second = start(&job, 1, "sidecar --out b");
    second.wait_for("as attempt 1");
    // The kubelet ends each sidecar when its own pod's container is done.
    first.signal(SIGTERM);
    first.ends(143, &[]);
    second.status_when(|status| status["coordinator_error"].is_string());
    second.signal(SIGTERM);
    second.ends(143, &[]);
}

#[test]
fn a_dry_run_prints_the_plan_and_starts_nothing() {
    let job = Job::new(4)
        .env("DGL_CONF_PATH", "absent.json")
        .options("--dry-run --setup 'touch ran' --servers 2")
        .command("touch ran '$(DGL_IP_CONFIG)'");
    let expected = [
        "machine 3 (--machine-id)",
        "a check would fail: cannot read the partition JSON",
        "  198.18.0.4 30050",
        "server rank 7: touch ran STATE/ip_config.txt",
        "  DGL_NUM_CLIENT=4",
    ];
    job.agent(3).ends(0, &expected);
    assert!(!job.path("ran").exists());
}

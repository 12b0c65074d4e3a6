//! The readings that agents report, and what must not hold them up.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::*;

/// So that readings come often.
const BRISK: &str = "--lost-after 2s";

/// Puts a script named nvidia-smi first on the job's PATH.
pub fn with_nvidia_smi(job: Job, script: &str) -> Job {
    job.write("bin/nvidia-smi", &format!("#!/bin/sh\n{script}\n"));
    std::fs::set_permissions(job.path("bin/nvidia-smi"), PermissionsExt::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", job.path("bin").display(), std::env::var("PATH").unwrap());
    job.env("PATH", &path)
}

fn concern(status: &Value, machine: usize, kind: &str) -> Option<String> {
    let mut concerns = status["machines"][machine]["concerns"].as_array()?.iter();
    Some(concerns.find(|concern| concern["kind"] == kind)?["text"].as_str()?.into())
}

#[track_caller]
fn await_concern(agent: &Process, machine: usize, kind: &str) -> String {
    concern(&agent.status_when(|status| concern(status, machine, kind).is_some()), machine, kind).unwrap()
}

#[test]
fn another_machines_processes_show_their_cpu_memory_and_last_output() {
    let script = "printf '\\033[1mstep 7\\033[0m\\n'; [ $RANK = 1 ] && nice -n 19 python3 -c 'held = b\"x\" * (80 << 20)\nwhile True: pass'; hold";
    let job = Job::new(2).options(BRISK).shell(script);
    let [leader, _worker] = job.agents();
    let is_busy = |process: &Value| {
        process["cpu_cores"].as_f64() > Some(0.0) && process["memory_bytes"].as_u64() > Some(80 << 20)
    };
    let status = leader.status_when(|status| is_busy(&status["machines"][1]["processes"][0]));
    assert_eq!(status["machines"][1]["processes"][0]["last_line"], "step 7");
    assert!(status["machines"][0]["processes"][0]["memory_bytes"].as_u64() < Some(80 << 20));

    send(leader.pid_of("trainer", 1), SIGSTOP);
    assert_eq!(await_concern(&leader, 1, "process"), "trainer rank 1 is stopped");
    assert_has(
        &leader.exec(&["status", "--machine", "1"]).unwrap(),
        &["\nMachine 1: running", "  stopped  ", "ago: step 7"],
    );
}

#[test]
fn gpus_are_reported_and_a_stuck_nvidia_smi_holds_up_no_heartbeat_and_no_restart() {
    let answer = "if [ -e $SCRATCH/stuck ]; then echo >> $SCRATCH/runs; sleep 600; fi; echo '0, 90, 100, 200, 0'; echo '1, 70, 100, 200, 4'";
    let script = "[ $PACELINE_ATTEMPT = 0 ] && gate fail && exit 1; gate done";
    let job = with_nvidia_smi(Job::new(2), answer).options(BRISK).shell(script);
    let mut agents = job.agents::<2>();
    assert_eq!(await_concern(&agents[0], 1, "gpu"), "GPU 1 has 4 uncorrected memory errors");
    let machine = agents[0].status_when(|_| true)["machines"][1].take();
    assert_eq!(
        (&machine["gpu_utilization_percent"], &machine["gpus"][0]["memory_total_bytes"]),
        (&json!(80), &json!(200 << 20))
    );

    job.open("stuck");
    until("both are stuck", || job.read("runs").len() >= 2);
    job.open("fail");
    agents[0].status_when(|status| {
        concern(status, 1, "gpu").is_some_and(|text| text.starts_with("nvidia-smi did not answer"))
    });
    job.open("done");
    for agent in &mut agents {
        let log = agent.ends(0, &["summary: 2 attempts"]);
        assert!(!log.contains("SIGKILL") && !log.contains("was lost:"), "{log}");
    }
}

#[test]
#[ignore = "needs namespaces and cgroups: run `make test`"]
fn throttling_and_a_full_dev_shm_are_named() {
    let quota = or_skip!(Cgroup::new("cpu", "cpu.cfs_quota_us", "10000"));
    let job = or_skip!(Job::isolated(1)).shell("head -c 950k /dev/zero > /dev/shm/data; while :; do :; done");
    let agent =
        job.wrapped_agent(0, &format!("mount -t tmpfs -o size=1m none /dev/shm && {}", quota.wrapper()));
    assert_has(&await_concern(&agent, 0, "throttled"), &["its CPU limit throttles it "]);
    assert_eq!(await_concern(&agent, 0, "shm"), "/dev/shm is nearly full: 952 KiB of 1 MiB");
}

#[test]
#[ignore = "needs namespaces and FUSE: run `make test`"]
fn a_hung_mount_stalls_no_heartbeat() {
    // Nothing ever answers for this mount, so whatever touches it waits.
    let hang = "mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 none $SCRATCH/mount";
    let script = format!("if [ $RANK$PACELINE_ATTEMPT = 10 ]; then {hang} && exit 1; fi; hold");
    or_skip!(std::fs::File::open("/dev/fuse").map_err(|error| format!("cannot open /dev/fuse: {error}")));
    let job = or_skip!(Job::isolated(2))
        .options(BRISK)
        .options("--workdir mount/work --log-dir mount/logs")
        .shell(&script);
    job.write("mount/work/file", "");
    let (leader, worker) = (job.agent(0), job.wrapped_agent(1, "exec \"$@\" 9<> /dev/fuse"));

    assert_eq!(await_concern(&leader, 1, "process"), "trainer rank 1 is stuck in the kernel");
    // By now a machine that had stalled would have been lost, twice over.
    let status =
        worker.status_when(|status| status["attempt"] == 1 && status["phase_seconds"].as_f64() > Some(4.0));
    assert_eq!((&status["restarts"], &status["machines"][1]["state"]), (&json!(1), &json!("running")));
}

#[test]
#[ignore = "needs namespaces and FUSE: run `make test`"]
fn a_hung_state_folder_is_named_and_its_agent_still_reports_and_obeys_a_signal() {
    let hang = "mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 none $SCRATCH/mount";
    let script = format!("if [ $RANK$PACELINE_ATTEMPT = 10 ]; then {hang} && exit 1; fi; hold");
    or_skip!(std::fs::File::open("/dev/fuse").map_err(|error| format!("cannot open /dev/fuse: {error}")));
    let job = or_skip!(Job::isolated(2)).options(BRISK).shell(&script);
    job.write("mount/file", "");
    let leader = job.agent(0);
    let mut worker = job.wrapped_agent(1, "PACELINE_STATE_DIR=mount/state exec \"$@\" 9<> /dev/fuse");

    // Only an agent that kept up its heartbeats for all that time can be the one to say so.
    let status = leader.status_when(|status| status["failures"][1].is_object());
    let failure = &status["failures"][1];
    assert_eq!((&failure["attempt"], &failure["machine"]), (&json!(1), &json!(1)));
    assert_has(failure["summary"].as_str().unwrap(), &["the state folder ", "has not answered for 12s"]);
    worker.signal(SIGTERM);
    worker.ends(143, &[]);
}

#[test]
fn an_attempt_whose_files_cannot_be_written_is_no_success() {
    let script =
        "[ $PACELINE_ATTEMPT = 0 ] && rm -r state/attempt && touch state/attempt && exit 1; echo ran again";
    let job = Job::new(1).options("--state-dir state").shell(script);
    let log = job.agent(0).ends(2, &["cannot write the attempt's files"]);
    assert!(!log.contains("ran again"));
}

#[test]
fn each_rank_has_its_own_progress_and_metrics() {
    let script = "[ $LOCAL_RANK = 1 ] && touch $PACELINE_HEARTBEAT_FILE; hold";
    let job = Job::new(1).options(BRISK).options("--procs 2 --http 127.0.0.1:0").shell(script);
    let mut agent = job.agent(0);
    let process = |status: &Value, rank: usize| status["machines"][0]["processes"][rank].clone();
    let status = agent.status_when(|status| {
        let process = process(status, 1);
        process["samples"]["progress_age_seconds"].is_number() && process["cpu_cores"].is_number()
    });
    assert_eq!(process(&status, 0)["samples"]["progress_age_seconds"], Value::Null);
    let metrics = http(&agent.http_address(), "GET", "/metrics").1;
    let count = |name: &str| metrics.lines().filter(|line| line.starts_with(name)).count();
    let counts =
        ["paceline_agent_rank_progress_age_seconds{", "paceline_agent_rank_memory_bytes{"].map(count);
    assert_eq!(counts, [1, 2], "{metrics}");
}

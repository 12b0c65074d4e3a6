//! `agent history`: what is left of a run on its host.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::harness::*;

const FOLDER: &str = "home/.local/state/paceline/history";

/// With a home that is not the folder in which it runs.
fn at_home(job: Job) -> Job {
    job.write("home/file", "");
    let home = job.path("home");
    job.env("HOME", home.to_str().unwrap())
}

fn history(job: &Job, words: &str, code: i32) -> String {
    job.start(job.on_host(0, AGENT).arg("history").args(words.split_whitespace())).ends(code, &[])
}

fn records(job: &Job) -> Vec<Value> {
    serde_json::from_str(&history(job, "--json --limit 1000", 0)).unwrap()
}

#[test]
fn the_morning_after_it_has_each_attempts_cause_traceback_and_node() {
    let source = "import os, time\ndef load(): raise KeyError('shard ' + os.environ['PACELINE_ATTEMPT'] + 'x' * 20000)\n\
                  load() if os.environ['RANK'] == '1' else time.sleep(600)";
    let job = at_home(Job::new(2)).options("--max-restarts 1").python(source);
    assert_has(&history(&job, "", 0), &["no run is recorded"]);
    let agents =
        [0, 1].map(|machine| job.wrapped_agent(machine, &format!("PACELINE_NODE=gpu-{machine} exec \"$@\"")));
    for mut agent in agents {
        agent.ends(1, &["(node gpu-1)"]);
        assert_has(&agent.termination_log(), &["line 3, in <module>", "line 2, in load", "xxx'"]);
    }
    job.start(&mut job.bare_agent(0, None, "--job later --setup 'echo pass > train.py'")).ends(0, &[]);

    let [later, failed] = &records(&job)[..] else { panic!("{}", history(&job, "", 0)) };
    assert_eq!(
        (&later["phase"], &failed["phase"], &failed["version"]),
        (&json!("succeeded"), &json!("failed"), &json!(1))
    );
    assert_eq!(failed["attempts"].as_array().unwrap().len(), 2);
    for attempt in [0, 1] {
        let cause = &failed["attempts"][attempt]["cause"];
        assert_eq!(cause["node"], "gpu-1");
        assert_has(
            cause["detail"].as_str().unwrap(),
            &["line 2, in load", &format!("KeyError: 'shard {attempt}x")],
        );
    }
    assert_has(
        &history(&job, "", 0),
        &["succeeded", "python3 train.py", "Failed with exit code 1", "line 2, in load"],
    );
    assert!(!history(&job, later["run"].as_str().unwrap(), 0).contains("KeyError"));
    assert_has(&history(&job, "tset", 1), &["no job or run named tset"]);

    let mode = |path: &str| job.path(path).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(
        [mode(FOLDER), mode(&format!("{FOLDER}/{}.json", failed["run"].as_str().unwrap()))],
        [0o700, 0o600]
    );
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_hosts_node_is_its_whole_name_whatever_it_has_inherited() {
    let job = or_skip!(Job::isolated(1)).env("HOSTNAME", "login").options("--max-restarts 0").shell("exit 7");
    for name in ["10.0.3.7", "n1.rack2.example"] {
        let named = format!(r#"exec unshare --uts bash -c 'hostname {name} && exec "$@"' named "$@""#);
        job.wrapped_agent(0, &named).ends(7, &[&format!("(node {name})")]);
    }
}

#[test]
fn a_run_is_running_and_then_stopped_cancelled_or_vanished() {
    let job = at_home(Job::new(1)).shell("hold");
    let latest_is =
        |phase: &str| until(phase, || records(&job).first().is_some_and(|it| it["phase"] == phase));
    for (signal, phase) in [(SIGTERM, "stopped"), (SIGINT, "cancelled"), (SIGKILL, "vanished")] {
        let mut agent = job.agent(0);
        latest_is("running");
        agent.signal(signal);
        agent.exit_code();
        assert_eq!(records(&job)[0]["phase"], phase);
    }
}

#[test]
fn a_run_that_never_starts_is_there_too_unless_the_user_wants_none() {
    let job = at_home(Job::new(1));
    job.agent_with(0, "--setup 'echo no data; exit 3' --no-history").ends(3, &[]);
    assert!(!job.path("home/.local").exists());
    job.agent_with(0, "--setup 'echo no data; exit 3'").ends(3, &[]);
    assert_has(&history(&job, "", 0), &["Outside any attempt", "| no data"]);
    job.agent_with(0, "--state-dir home/file").ends(2, &[]);
    assert_has(&history(&job, "", 0), &["Failed with exit code 2", "cannot use the state folder"]);
}

#[test]
fn it_keeps_a_hundred_runs_and_touches_no_other_file() {
    let job = at_home(Job::new(1));
    let released = std::fs::read_to_string(repository("tests/release/fixtures/history-1.json")).unwrap();
    (0..120).for_each(|run| job.write(&format!("{FOLDER}/{run:016x}.json"), &released));
    job.write(&format!("{FOLDER}/notes.json"), "mine");
    job.agent(0).ends(0, &[]);
    let (kept, released) = (records(&job), serde_json::from_str::<Value>(&released).unwrap());
    assert_eq!((kept.len(), &*job.read(&format!("{FOLDER}/notes.json"))), (100, "mine"));
    let oldest = kept.iter().find(|it| it["run"] == released["run"]).unwrap();
    assert!(released.as_object().unwrap().iter().all(|(name, value)| oldest[name] == *value), "{oldest:#}");

    job.write(&format!("{FOLDER}/{:016x}.json", 500), "{\"version\": 1, \"jo");
    job.write(&format!("{FOLDER}/{:016x}.json", 501), "{\"version\": 2}");
    assert_has(
        &history(&job, "", 0),
        &["01f4.json: EOF", "01f5.json: it is of a later release", "succeeded"],
    );
}

#[test]
fn a_spare_that_is_stopped_does_not_speak_for_the_job() {
    let job = at_home(Job::new(1)).options("--spares 1").shell("hold");
    let (_leader, mut spare) = (job.agent(0), job.agent(1));
    spare.wait_for("standing by");
    until("it is recorded", || !records(&job).is_empty());
    spare.signal(SIGTERM);
    spare.ends(143, &[]);
    assert_eq!(records(&job)[0]["phase"], "running");
}

#[test]
fn a_machine_that_has_left_does_not_speak_for_the_job_either() {
    let job = at_home(Job::new(2)).options("--lost-after 2s").shell("gate go");
    let [mut leader, mut other] = job.agents();
    leader.status_when(|status| status["phase"] == "running");
    other.wait_for("attempt 0 starts");
    other.signal(SIGTERM);
    other.ends(143, &[]);
    until("the leader says that the job goes on", || records(&job)[0]["phase"] == "running");
    let mut other = job.agent(1);
    job.open("go");
    [&mut leader, &mut other].into_iter().for_each(|agent| _ = agent.ends(0, &[]));
    assert_eq!(records(&job)[0]["phase"], "succeeded");
}

#[test]
fn nor_does_one_that_missed_the_verdict() {
    let job = at_home(Job::new(2)).options("--lost-after 2s --join-timeout 3s").shell("hold");
    let [mut leader, mut other] = job.agents();
    other.wait_for("attempt 0 starts");
    other.signal(SIGSTOP);
    leader.signal(SIGINT);
    leader.ends(130, &[]);
    other.signal(SIGCONT);
    other.exit_code();
    assert_eq!(Vec::from_iter(records(&job).iter().map(|it| it["phase"].clone())), ["cancelled"]);
}

#[test]
#[ignore = "needs PyTorch: run `make test-long`"]
fn long_after_a_job_is_killed_in_a_stall_it_has_that() {
    let source = "import os, signal, time, torch
signal.signal(signal.SIGTERM, signal.SIG_IGN)
def read_shard(name):
    while not os.path.exists(name): time.sleep(0.05)
optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
for step in range(1, 99):
    optimizer.step(); time.sleep(0.05)
    if step % 20 == 0: read_shard(f'shard-{step}')
";
    let job =
        at_home(or_skip!(Job::new(2).with_python("dgl"))).options("--shutdown-grace 10m").python(source);
    let cause_is = |words: &str| {
        until(words, || {
            let record = records(&job).into_iter().next().unwrap_or_default();
            record["attempts"][0]["cause"]["summary"].as_str().unwrap_or("none").contains(words)
        })
    };
    let mut agents = job.agents::<2>();
    cause_is("no progress for");
    assert_has(&history(&job, "test", 0), &["Running", "train.py:4 in read_shard"]);
    job.write("shard-20", "");
    cause_is("none");
    cause_is("no progress for");
    agents.iter().for_each(|agent| agent.signal(SIGTERM));
    cause_is("during a stall");
    agents.iter().for_each(|agent| agent.signal(SIGKILL));
    agents.iter_mut().for_each(|agent| _ = agent.exit_code());
    assert_has(&history(&job, "", 0), &["Vanished after", "during a stall", "train.py:4 in read_shard"]);
    let time = &records(&job)[0]["time"];
    assert!(time["recovering_seconds"].as_f64().unwrap() >= 15.0, "{time}");
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_hang_that_the_script_gives_up_on_is_no_goodput_though_its_traceback_is_output() {
    let source = "import os, time, torch
torch.optim.SGD([torch.zeros(1)], lr=1).step()
def read_shard():
    while not os.path.exists('timeout'): time.sleep(0.05)
read_shard()
raise TimeoutError('no batch')
";
    let job = at_home(or_skip!(Job::new(1).with_python("dgl"))).options("--max-restarts 0").python(source);
    let mut agent = job.agent(0);
    agent.wait_for("the job keeps running");
    job.write("timeout", "");
    agent.ends(1, &["TimeoutError: no batch, during a stall"]);
    assert_has(&history(&job, "", 0), &["train.py:4 in read_shard"]);
    assert!(records(&job)[0]["time"]["running_seconds"].as_f64().unwrap() < 1.0);
}

#[test]
fn trainers_that_succeed_with_no_coordinator_to_hear_of_it_are_remembered_for_that() {
    let options = "--lost-after 2s --disconnected-timeout 5s --join-timeout 2s";
    let job = at_home(Job::new(1)).standalone().options(options).shell("echo begun; gate go");
    let (coordinator, _) = job.coordinator("");
    let mut agent = job.agent(0);
    agent.wait_for("] begun");
    coordinator.signal(SIGKILL);
    job.open("go");
    agent.ends(124, &[]);
    assert_has(&history(&job, "", 0), &["trainers had all exited with code 0"]);
}

#[test]
fn a_cause_outlives_an_agent_that_is_killed_while_its_trainers_stop() {
    let script = "if [ $RANK = 0 ]; then trap '' TERM; touch deaf; hold; fi; gate deaf; echo no data; exit 7";
    let job = at_home(Job::new(1)).options("--procs 2 --restart-grace 10m").shell(script);
    let mut agent = job.agent(0);
    until("the cause is kept", || {
        records(&job).first().is_some_and(|it| it["attempts"][0]["cause"].is_object())
    });
    agent.signal(SIGKILL);
    agent.exit_code();
    assert_has(&history(&job, "", 0), &["Vanished after", "rank 1: exited with code 7", "| no data"]);
}

#[test]
fn new_runs_are_kept_after_the_clock_is_set_back_and_told_apart_by_their_scripts() {
    let job = at_home(Job::new(1));
    let released = std::fs::read_to_string(repository("tests/release/fixtures/history-1.json")).unwrap();
    let ahead = std::time::SystemTime::now() + std::time::Duration::from_secs(3600);
    for file in (0..100).map(|run| format!("{FOLDER}/{run:016x}.json")) {
        job.write(&file, &released);
        std::fs::File::open(job.path(&file)).unwrap().set_modified(ahead).unwrap();
    }
    let long = "/../".repeat(20);
    let job = ["first.py", "second.py"].iter().fold(job, |job, script| {
        let job = job.command(&format!("{long}bin/true {long}{script}"));
        job.agent(0).ends(0, &[]);
        job
    });
    assert_has(&history(&job, "--limit 100", 0), &["  true first.py  ", "  true second.py  "]);
}

#[test]
fn a_limit_on_the_size_of_files_ends_no_job() {
    let job =
        at_home(Job::new(1)).options("--no-python-hook").shell(&format!("sleep 0.3 # {}", "x".repeat(7000)));
    job.wrapped_agent(0, "ulimit -f 4; exec \"$@\"").ends(0, &[]);
    assert_eq!(records(&job).len(), 0);
}

#[test]
fn a_home_that_takes_no_file_is_nothing_to_the_job() {
    for home in ["file", "absent"] {
        let job = Job::new(1);
        job.write("file", "");
        let path = job.path(home);
        let job = job.env("HOME", path.to_str().unwrap());
        assert!(!job.agent(0).ends(0, &[]).contains("history") && !job.path("absent").exists());
        assert_has(&history(&job, "", 1), &["no history is kept in"]);
    }
}

#[test]
#[ignore = "needs namespaces and FUSE: run `make test`"]
fn nor_is_a_home_that_hangs() {
    or_skip!(std::fs::File::open("/dev/fuse").map_err(|error| format!("cannot open /dev/fuse: {error}")));
    let job = at_home(or_skip!(Job::isolated(1))).shell("[ $PACELINE_ATTEMPT = 1 ]");
    let hang = "exec 9<> /dev/fuse; mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 none $SCRATCH/mount";
    job.write("mount/file", "");
    let wrapper = format!("{hang} && HOME=$SCRATCH/mount exec \"$@\"");
    job.wrapped_agent(0, &wrapper).ends(0, &["2 attempts"]);
}

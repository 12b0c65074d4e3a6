//! The DGL example, with real DGL on two machines.

use crate::harness::*;
use crate::real_torch::{HELD, assert_learned};

pub const TRAIN: &str =
    "REPOSITORY/examples/dgl/train.py --ip_config '$(DGL_IP_CONFIG)' --checkpoint checkpoint.pt";

pub fn job() -> Result<Job, String> {
    job_with("")
}

/// With these options of make_graph.py.
pub fn job_with(options: &str) -> Result<Job, String> {
    let job = Job::isolated(2)?.with_python("dgl")?.env("DGL_CONF_PATH", "graph/communities.json");
    job.start(
        job.on_host(101, "python3")
            .arg(repository("examples/dgl/make_graph.py"))
            .args(["--parts", "2", "--out", "graph"])
            .args(options.split_whitespace()),
    )
    .ends(0, &[]);
    Ok(job)
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn two_machines_with_two_servers_and_samplers_learn_one_model() {
    let job =
        or_skip!(job()).env("DGL_NUM_SERVER", "2").env("DGL_NUM_SAMPLER", "1").env("DGL_NUM_TRAINER", "2");
    let job = job.options("--max-restarts 0").command(&format!("python3 {TRAIN} --epochs 4"));
    // Each machine can read only its own part.
    let hiding = |machine: u16| {
        job.wrapped_agent(machine, &format!("mount -t tmpfs none graph/part{} && exec \"$@\"", 1 - machine))
    };
    let [mut first, mut second] = [0, 1].map(hiding);
    let first =
        first.ends(0, &["on server 0 for part 0", "on server 1 for part 0", "rank 1 is beside partition 0"]);
    let second =
        second.ends(0, &["on server 2 for part 1", "on server 3 for part 1", "rank 3 is beside partition 1"]);
    assert_learned(&(first + &second), 4);
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn a_killed_server_is_named_and_the_job_resumes() {
    let job = or_skip!(job()).command(&format!("{HELD} {TRAIN} --epochs 6"));
    let mut agents = job.agents::<2>();
    let server = agents[0].pid_of("server", 1);
    agents[0].wait_for("holding");
    agents[0].status_when(|status| status["machines"][1]["processes"][0]["listening"] == true);
    assert_has(&agents[0].exec(&["logs", "--rank", "1", "--service"]).unwrap(), &["for part 1"]);
    send(server, SIGKILL);
    job.open("go-on");
    let logs = agents.map(|mut agent| {
        agent.ends(0, &["(restart 1 of 3): machine 1, server rank 1: was killed by SIGKILL"])
    });
    assert_has(&logs[1], &["files that attempt 0 left behind: /dev/shm/"]);
    assert_ne!(words_after(&logs[0], "starting at epoch ")[1], "0");
    assert_learned(&logs.concat(), 2);
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn a_trainer_that_raises_is_named_though_it_never_exits() {
    let job = or_skip!(job())
        .command(&format!("python3 REPOSITORY/tests/programs/raise_once.py {TRAIN} --epochs 4"));
    let cause = "(restart 1 of 3): machine 1, trainer rank 1: ValueError: a bad batch";
    assert_learned(&job.agents::<2>().map(|mut agent| agent.ends(0, &[cause, "in fail"])).concat(), 2);
}

#[test]
#[ignore = "needs DGL: run `make test-long`"]
fn a_strangers_probe_of_a_server_is_a_named_hang() {
    // The trainers of attempt 0 are held back, so that the probe takes one of their places.
    let script = format!(
        "if [ $DGL_ROLE$PACELINE_ATTEMPT = client0 ]; then gate probed; fi; exec python3 {}",
        TRAIN.replace("REPOSITORY/", repository("").to_str().unwrap()) + " --epochs 3"
    );
    let job = or_skip!(job()).options("--hang-timeout 40s --restart-grace 2s").shell(&script);
    let mut agents = job.agents::<2>();
    let probe = format!("until : < /dev/tcp/{}/30050; do sleep 0.1; done 2> /dev/null", job.address(1));
    job.start(job.on_host(101, "bash").args(["-c", &probe])).ends(0, &[]);
    job.open("probed");
    agents[0].wait_for("stopping: the job hangs");
    let logs =
        agents.map(|mut agent| agent.ends(0, &["(restart 1 of 3): ", "no progress for", "dgl/distributed/"]));
    assert_learned(&logs.concat(), 2);
}

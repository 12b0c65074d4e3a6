//! Real DGL with `--warm`, whose machines keep their partitions loaded.

use crate::harness::*;
use crate::real_dgl;

const KEPT: &str = "the partition is still loaded";

fn changing(job: Job) -> Job {
    job.options("--warm auto").command("python3 -B REPOSITORY/tests/programs/changes_graph.py")
}

/// Kills these in turn, once `before` has had the attempt's number. Every attempt must find what the first did.
fn through_kills(job: &Job, victims: &[(&str, u32)], before: impl Fn(usize)) -> [String; 2] {
    let list = r#""$@"; code=$?; echo "left: $(ls /dev/shm)."; exit $code"#;
    let mut agents = [0, 1].map(|machine| job.wrapped_agent(machine, list));
    for (attempt, (role, rank)) in victims.iter().enumerate() {
        agents.iter_mut().for_each(|it| drop(it.wait_for(&format!("holding {attempt}"))));
        before(attempt);
        send(agents[0].pid_of(role, *rank), SIGKILL);
    }
    agents[0].wait_for(&format!("holding {}", victims.len()));
    job.open("end");
    agents.map(|mut agent| {
        let log = agent.ends(0, &["left: ."]);
        let found = words_after(&log, "finds ");
        assert!(found.len() > victims.len() && found.iter().all(|it| *it == found[0]), "{log}");
        log
    })
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn each_attempt_finds_what_a_cold_start_would() {
    let job = changing(or_skip!(real_dgl::job())).options("--servers 2 --samplers 1");
    job.write("CHANGE-1", "graph.ndata['labels'][everyone] = everyone");
    job.write("CHANGE-2", "graph.ndata['features'].local_partition.zero_()");
    for log in through_kills(&job, &[("trainer", 1), ("server", 0), ("server", 3)], |_| {}) {
        let counts = [KEPT, "load communities", "have been loaded again"].map(|it| log.matches(it).count());
        assert_eq!(counts, [3, 1, 2], "{log}");
    }
}

#[test]
#[ignore = "needs DGL: run `make test-long`"]
fn so_does_graphbolts_format_and_a_changed_partition_is_loaded_again() {
    let job = changing(or_skip!(real_dgl::job_with("--graphbolt"))).env("BOLT", "1");
    let logs = through_kills(&job, &[("server", 1), ("trainer", 0)], |attempt| {
        if attempt == 1 {
            let file = job.path("graph/part1/node_feat.dgl");
            std::fs::write(&file, std::fs::read(&file).unwrap()).unwrap();
        }
    });
    assert_has(&logs[1], &[KEPT, "node_feat.dgl has changed since the partition was loaded"]);
    assert_eq!(logs.each_ref().map(|log| log.matches("] load communities").count()), [1, 2], "{}", logs[0]);
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn loop_resumes_the_embeddings_and_their_optimizer() {
    let job = or_skip!(real_dgl::job()).options("--auto-resume");
    let train = "python3 -B REPOSITORY/examples/dgl/with_loop.py --ip_config '$(DGL_IP_CONFIG)'";
    let job = job.command(&format!("{train} --folder calm"));
    let calm = job.agents::<2>().map(|mut agent| agent.ends(0, &[])).concat();

    let job = job.command(&format!("{train} --folder out --pause 0.1"));
    let mut agents = job.agents::<2>();
    agents[0].wait_for("epoch 0 step");
    let saved = agents[0].exec(&["checkpoint"]).unwrap();
    send(agents[0].pid_of("server", 1), SIGKILL);
    let log = agents.map(|mut agent| agent.ends(0, &[KEPT])).concat();
    let step = |word: &str| word.trim_end_matches([',', '.']).parse::<u32>().unwrap();
    let resumed = step(words_after(&log, "] starting at step ")[1]);
    assert!(resumed >= step(words_after(&saved, "saved step ")[0]), "{log}");
    // Two undisturbed runs differ too, in their rounding.
    let [norm, expected] = [&log, &calm].map(|it| words_after(it, "of norm ")[0].parse::<f64>().unwrap());
    assert!((norm / expected - 1.0).abs() < 0.002, "{expected} is not in {log}");
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn a_server_with_a_thread_loads_again_and_leaves_nothing() {
    let job = changing(or_skip!(real_dgl::job())).env("WITH_THREAD", "1");
    let logs = through_kills(&job, &[("trainer", 0)], |_| {});
    assert_has(&logs[0], &["a restart will load the partition again, as the server has other threads"]);
}

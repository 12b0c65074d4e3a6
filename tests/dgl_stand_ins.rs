//! What hangs a DistDGL job under bash glue, with small processes standing in for DGL's.

use std::net::TcpListener;

use paceline_support::port::Reservation;

use crate::harness::*;

/// Adds a partitioned graph named toy.
pub fn dgl(job: Job, parts: u32, server: &str, trainer: &str) -> Job {
    let files = |part| {
        format!(r#""part-{part}": {{"part_graph": "p{part}", "node_feats": "feats", "edge_feats": "feats"}}"#)
    };
    let files = (0..parts).map(files).collect::<Vec<_>>().join(", ");
    let head = r#""graph_name": "toy", "num_nodes": 1, "num_edges": 1, "node_map": {}, "edge_map": {}"#;
    job.write("toy.json", &format!(r#"{{{head}, "num_parts": {parts}, {files}}}"#));
    job.write("feats", &"x".repeat(100_000));
    (0..parts).for_each(|part| job.write(&format!("p{part}"), ""));
    job.env("DGL_CONF_PATH", "toy.json")
        .shell(&format!("if [ $DGL_ROLE = server ]; then {server}\nelse {trainer}\nfi"))
}

/// On loopback, with a port that nothing else has. The stand-ins do not listen.
pub fn on_loopback(machines: u32) -> (Job, Reservation) {
    let port = Reservation::new().unwrap();
    (Job::new(machines).options(&format!("--dgl-port-base {}", port.port)), port)
}

#[track_caller]
fn all_fail_the_check(agents: impl IntoIterator<Item = Process>, words: &str) {
    let messages = agents.into_iter().map(|mut agent| {
        assert!(!agent.ends(2, &["the job failed a check", words]).contains("attempt 0 starts"));
        agent.termination_log()
    });
    assert!(messages.collect::<Vec<_>>().windows(2).all(|pair| pair[0] == pair[1]));
}

#[test]
fn the_wrong_number_of_parts_is_named_on_every_machine() {
    let (job, _port) = on_loopback(2);
    all_fail_the_check(
        dgl(job, 4, "hold", "hold").agents::<2>(),
        "has num_parts 4, but the job has 2 machines",
    );
}

#[test]
fn too_few_parts_are_named_to_a_late_machine_too() {
    let (job, _port) = on_loopback(3);
    let job = dgl(job, 2, "hold", "hold");
    let (mut leader, second) = (job.agent(0), job.agent(1));
    leader.wait_for("the job failed a check");
    all_fail_the_check([job.agent(2), second, leader], "has num_parts 2, but the job has 3 machines");
}

#[test]
fn a_missing_file_of_one_machine_ends_the_job_on_all() {
    let (job, _port) = on_loopback(2);
    let job = dgl(job, 2, "hold", "hold");
    std::fs::remove_file(job.path("p1")).unwrap();
    all_fail_the_check(job.agents::<2>(), "/p1 of part 1: No such file");
}

#[test]
fn a_taken_port_is_found_without_connecting_to_it() {
    let (job, _port) = on_loopback(2);
    let job = dgl(job, 2, "hold", "hold");
    let owner = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = owner.local_addr().unwrap().port();
    all_fail_the_check(
        [job.agent(0), job.agent_with(1, &format!("--dgl-port-base {port}"))],
        &format!("machine 1: port {port} is not free"),
    );
    owner.set_nonblocking(true).unwrap();
    assert!(owner.accept().is_err());
}

#[test]
fn an_address_that_dgl_cannot_use_is_named() {
    for (address, words) in [("192.0.2.1", "is not an address of this pod"), ("::1", "is not IPv4")] {
        let (job, _port) = on_loopback(2);
        let job = dgl(job, 2, "hold", "hold");
        all_fail_the_check([job.agent(0), job.agent_with(1, &format!("--advertise {address}"))], words);
    }
}

#[test]
fn machines_must_agree_on_the_servers() {
    let (job, _port) = on_loopback(2);
    let job = dgl(job, 2, "hold", "hold");
    let _leader = job.agent(0);
    job.agent_with(1, "--servers 2")
        .ends(2, &["--servers (DGL_NUM_SERVER) is 2 on this machine and 1 in the job"]);
}

#[test]
fn servers_stay_for_the_last_trainer_and_may_exit_0_or_never() {
    let (job, _port) = on_loopback(2);
    let server = "[ $DGL_SERVER_ID = 1 ] && exit 0; trap '' TERM; echo $$ > server; hold";
    let job = dgl(job, 2, server, "gate server; [ $RANK = 0 ] || { gate go; kill -0 $(cat server); }")
        .options("--restart-grace 200ms");
    let [mut leader, mut worker] = job.agents();
    worker.wait_for("server rank 1 exited with code 0");
    leader.status_when(|status| status["machines"][0]["processes"][1]["exit_code"] == 0);
    job.open("go");
    assert!(!worker.ends(0, &[]).contains("attempt 1"));
    leader.ends(0, &["sending SIGKILL"]);
}

#[test]
fn a_killed_trainer_is_the_cause_and_not_the_connection_error_that_follows() {
    let (job, _port) = on_loopback(2);
    let trainer = "[ $PACELINE_ATTEMPT = 1 ] && exit 0; [ $RANK = 1 ] && hold
        gate go; echo 'RuntimeError: Connection reset by peer'; exit 1";
    let job = dgl(job, 2, "hold", trainer).options("--lost-after 10m");
    let mut agents = job.agents::<2>();
    // The kill is reported late, after the error that it brought about.
    let victim = agents[1].pid_of("trainer", 1);
    agents[1].signal(SIGSTOP);
    send(victim, SIGKILL);
    job.open("go");
    agents[0].wait_for("trainer rank 0 failed here");
    agents[1].signal(SIGCONT);
    for mut agent in agents {
        agent.ends(
            0,
            &["attempt 0 failed (restart 1 of 3): machine 1, trainer rank 1: was killed by SIGKILL"],
        );
    }
}

#[test]
fn every_way_that_a_trainer_asks_to_exit_gives_its_code_though_it_never_does() {
    for (ending, code) in
        [("sys.exit(42)", 42), ("exit(42)", 42), ("sys.excepthook = print; raise KeyError", 1)]
    {
        let (job, _port) = on_loopback(1);
        job.write(
            "train.py",
            &format!("import atexit, sys, time\natexit.register(time.sleep, 600)\n{ending}\n"),
        );
        let job = dgl(job, 1, "hold", "exec python3 train.py").options("--fatal-exit-codes 1,42");
        job.agent(0)
            .ends(code, &["never retried", if code == 1 { "0: KeyError" } else { "0: SystemExit: 42" }]);
    }
}

#[test]
fn a_store_port_that_gets_taken_is_named_and_the_next_attempt_has_another() {
    let (job, _port) = on_loopback(2);
    let listen = "import os, socket; socket.create_server(('127.0.0.1', int(os.environ['MASTER_PORT'])))";
    let job = dgl(
        job,
        2,
        "hold",
        &format!("[ $RANK = 0 ] || exit 0; echo port $MASTER_PORT; gate go; python3 -c \"{listen}\""),
    );
    let mut agents = job.agents::<2>();
    let _thief =
        TcpListener::bind(format!("127.0.0.1:{}", words_after(&agents[0].wait_for("] port"), "] port ")[0]))
            .unwrap();
    job.open("go");
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["machine 0, trainer rank 0: a port is in use"])));
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_small_dev_shm_is_warned_of_and_then_named_as_the_cause() {
    let overfill = "import mmap; file = open('/dev/shm/toy', 'w+b'); file.truncate(1 << 20); mmap.mmap(file.fileno(), 0).write(bytes(1 << 20))";
    let job = dgl(or_skip!(Job::isolated(1)), 1, &format!("exec python3 -c \"{overfill}\""), "hold")
        .options("--max-restarts 0");
    let mut agent = job.wrapped_agent(0, "mount -o remount,size=64k /dev/shm && exec \"$@\"");
    agent.ends(
        1,
        &[
            "warning: /dev/shm has 64 KiB free",
            "server rank 0: /dev/shm is full, at 64 KiB: was killed by SIGBUS",
            "try: mount a larger",
        ],
    );
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_loopback_address_among_remote_peers_is_named() {
    let job = or_skip!(Job::isolated(2));
    all_fail_the_check(
        [job.agent(0), job.agent_with(1, "--advertise 127.0.0.1")],
        "its address is 127.0.0.1, which machine 0 at 10.77.0.1 cannot reach",
    );
}

#[test]
fn a_server_that_is_not_listening_yet_is_pointed_out_without_being_probed() {
    let (job, port) = on_loopback(1);
    let listen = format!(
        "import socket; s = socket.create_server(('127.0.0.1', {})); s.accept(); print('probed')",
        port.port
    );
    let job =
        dgl(job, 1, &format!("gate loaded; python3 -c \"{listen}\""), "hold").options("--lost-after 2s");
    let agent = job.agent(0);
    let machine = |status: &serde_json::Value| status["machines"][0].clone();
    agent.status_when(|status| {
        machine(status)["concerns"].to_string().contains("not listening: server rank 0")
    });
    job.open("loaded");
    agent.status_when(|status| machine(status)["processes"][0]["listening"] == true);
    assert!(!agent.log().contains("probed"));
}

//! Partitions, slow links and load.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use crate::harness::*;
use crate::lost::{SECOND_SUCCEEDS, running};

/// Drops every packet from the first host of each pair to the second, all from the same moment.
pub fn block(job: &Job, pairs: &[(u16, u16)]) -> Result<(), String> {
    let rule = |(from, to): &(u16, u16)| {
        format!("ip saddr {} ip daddr {} drop", job.address(*from), job.address(*to))
    };
    let rules = Vec::from_iter(pairs.iter().map(rule)).join("; ");
    job.filter(&format!(
        "table bridge cut {{ chain forward {{ type filter hook forward priority 0; {rules}; }}; }}"
    ))
}

pub fn heal(job: &Job) {
    job.filter("delete table bridge cut").unwrap();
}

#[test]
#[ignore = "needs namespaces and nftables: run `make test`"]
fn a_partition_in_either_direction_stops_both_sides_and_heals_into_one_restart() {
    for (from, to) in [(0, 1), (1, 0)] {
        let job = or_skip!(Job::isolated(3)).options("--lost-after 3s").shell(SECOND_SUCCEEDS);
        let mut agents = running::<3>(&job);
        or_skip!(block(&job, &[(from, to)]));
        agents[1].wait_for(
            "stopping the trainers: machine 0: hosts the coordinator, and another machine heard nothing",
        );
        agents[2].wait_for("machine 1: was lost");
        heal(&job);
        agents.iter_mut().for_each(|agent| {
            drop(agent.ends(0, &["(restart 1 of 3): machine 1: was lost", "in attempt 1"]))
        });
    }
}

#[test]
#[ignore = "needs namespaces and nftables: run `make test`"]
fn a_leader_that_is_cut_off_is_the_one_that_is_named() {
    let job = or_skip!(Job::isolated(3)).options("--lost-after 3s").shell(SECOND_SUCCEEDS);
    let mut agents = running::<3>(&job);
    or_skip!(block(&job, &[(0, 1), (0, 2)]));
    agents[0].wait_for("attempt 0 failed");
    heal(&job);
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["(restart 1 of 3): machine 0: was cut off"])));
}

#[test]
#[ignore = "needs namespaces and nftables: run `make test`"]
fn a_partition_that_lasts_is_a_named_failure_on_both_sides() {
    let job = or_skip!(Job::isolated(2)).options("--lost-after 3s --join-timeout 5s").shell(SECOND_SUCCEEDS);
    let [mut leader, mut worker] = running(&job);
    or_skip!(block(&job, &[(1, 0)]));
    leader.ends(124, &["machine 1 did not join within 5s"]);
    worker.ends(
        124,
        &["could not join the leader at 10.77.0.1", "before that, machine 0: hosts the coordinator, and"],
    );
}

#[test]
#[ignore = "needs namespaces and nftables: run `make test`"]
fn a_coordinator_that_is_cut_off_from_all_disturbs_no_trainer() {
    let job = or_skip!(Job::isolated(2))
        .standalone()
        .options("--lost-after 3s")
        .shell("echo in attempt $PACELINE_ATTEMPT; gate go");
    let (mut coordinator, _) = job.coordinator("");
    let mut agents = running::<2>(&job);
    or_skip!(block(&job, &[(0, 100), (1, 100)]));
    coordinator.wait_for("lost contact with every machine");
    heal(&job);
    job.open("go");
    assert!(agents.iter_mut().all(|agent| !agent.ends(0, &[]).contains("attempt 1")));
}

#[test]
#[ignore = "needs namespaces and nftables: run `make test`"]
fn a_machine_cut_off_from_a_standalone_coordinator_runs_on_and_then_catches_up() {
    let job = or_skip!(Job::isolated(2)).standalone().options("--lost-after 3s").shell(SECOND_SUCCEEDS);
    let _coordinator = job.coordinator("");
    let mut agents = running::<2>(&job);
    let trainer = agents[1].pid_of("trainer", 1).to_string();
    or_skip!(block(&job, &[(1, 100)]));
    agents[0].wait_for("machine 1: was lost");
    assert!(is_running(&trainer));
    heal(&job);
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["in attempt 1"])));
}

#[test]
#[ignore = "needs namespaces and nftables: run `make test`"]
fn trainers_that_cannot_reach_each_other_are_a_named_hang() {
    let script =
        "echo in attempt $PACELINE_ATTEMPT; [ $PACELINE_ATTEMPT = 0 ] || exit 0; exec python3 train.py";
    let job = or_skip!(Job::isolated(2)).standalone().options("--hang-timeout 5s --lost-after 3s").python(
        "import os, socket, time\n\
         store = os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])\n\
         if os.environ['RANK'] == '0':\n    peer = socket.create_server(store).accept()[0]\n\
         else:\n    while (peer := socket.socket()).connect_ex(store): time.sleep(0.05)\n\
         while True:\n    peer.send(b'x')\n    print('got', peer.recv(1))\n    time.sleep(0.1)\n",
    );
    let job = job.shell(script);
    let _coordinator = job.coordinator("");
    let mut agents = running::<2>(&job);
    agents[1].wait_for("got");
    or_skip!(block(&job, &[(1, 0)]));
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["no progress for", "train.py:9"])));
}

/// Passes one connection after another on to `target`, each piece late.
fn slow_link(target: String, delay: Duration) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let relay = move |mut from: TcpStream, mut to: TcpStream| {
        let mut piece = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut piece) {
            std::thread::sleep(delay);
            let _ = to.write_all(&piece[..length]);
        }
        let _ = to.shutdown(Shutdown::Write);
    };
    std::thread::spawn(move || {
        for (near, far) in
            listener.incoming().flatten().filter_map(|near| Some((near, TcpStream::connect(&target).ok()?)))
        {
            let ends = [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)];
            ends.into_iter().for_each(|(from, to)| drop(std::thread::spawn(move || relay(from, to))));
        }
    });
    address
}

#[test]
#[ignore = "is slow: run `make test`"]
fn a_slow_link_carries_a_restart_and_a_slower_one_is_named() {
    let job = Job::new(2).shell("[ $RANK$PACELINE_ATTEMPT != 10 ]");
    let through = |delay| format!("--leader {}", slow_link(job.meeting(), Duration::from_millis(delay)));
    let mut leader = job.agent(0);
    job.agent_with(1, &through(500))
        .ends(0, &["(restart 1 of 3): machine 1, trainer rank 1: exited with code 1"]);
    leader.ends(0, &[]);

    let _leader = job.agent(0);
    job.agent_with(1, &format!("{} --lost-after 1s --join-timeout 4s", through(2000)))
        .ends(124, &["it does not answer"]);
}

#[test]
#[ignore = "is slow: run `make test`"]
fn a_machine_under_heavy_load_is_not_lost() {
    let job = Job::new(2)
        .options("--procs 12 --lost-after 3s --max-restarts 0")
        .shell("while ((SECONDS < 10)); do :; done");
    job.agents::<2>().iter_mut().for_each(|agent| drop(agent.ends(0, &[])));
}

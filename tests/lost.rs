//! Lost pods and a lost coordinator.

use crate::harness::*;

/// Attempt 0 runs until it is stopped, and any later one succeeds.
pub const SECOND_SUCCEEDS: &str =
    "echo rank $RANK in attempt $PACELINE_ATTEMPT; [ $PACELINE_ATTEMPT != 0 ] || hold";

pub fn running<const N: usize>(job: &Job) -> [Process; N] {
    let mut agents = job.agents();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("in attempt 0")));
    agents
}

#[test]
fn survivors_stop_and_wait_for_a_lost_machine_and_report_its_memory() {
    let job = Job::new(3).options("--lost-after 2s").shell(SECOND_SUCCEEDS);
    let [mut leader, mut survivor, victim] = running(&job);
    let trainer = survivor.pid_of("trainer", 1).to_string();
    let has_memory = survivor.status_when(|_| true)["machines"][2]["memory_used_bytes"].is_number();
    victim.signal(SIGKILL);
    let log = survivor.wait_for("(restart 1 of 3): machine 2: was lost: silent for 2s");
    assert!(!is_running(&trainer) && log.contains("its last known memory use was") == has_memory);
    job.agent(2).ends(0, &["rank 2 in attempt 1"]);
    survivor.ends(0, &["waiting for machine 2"]);
    leader.ends(0, &[]);
}

#[test]
fn a_new_leader_carries_on_the_attempt_number_and_the_budget() {
    let job = Job::new(2).options("--max-restarts 2").shell("echo in attempt $PACELINE_ATTEMPT; [ $PACELINE_ATTEMPT$RANK = 01 -o $PACELINE_ATTEMPT$RANK = 21 ] && exit 7; hold");
    let [mut leader, mut worker] = job.agents();
    worker.wait_for("in attempt 1");
    leader.signal(SIGKILL);
    leader.ends(137, &[]);
    let said = [
        "(restart 2 of 2): machine 0: was lost, and a new pod took its place",
        "attempt 2 starts",
        "no restart left",
    ];
    job.agent(0).ends(7, &said);
    worker.ends(7, &said);
}

#[test]
fn a_replacement_waits_for_the_old_pod_to_reap() {
    for (is_terminating, cause) in [(true, "was preempted"), (false, "a newer agent came for its place")] {
        let job = Job::new(2).shell(
            "[ $PACELINE_ATTEMPT = 1 ] && exec test -e reaped
             [ $RANK = 1 ] && trap 'echo stopping; gate go; touch reaped; exit' TERM
             echo in attempt 0; sleep 600 & wait",
        );
        let [mut leader, mut old] = running(&job);
        if is_terminating {
            old.signal(SIGTERM);
            old.wait_for("] stopping");
        }
        let mut new = job.agent(1);
        new.wait_for("waiting for this machine's previous agent");
        job.open("go");
        old.ends(143, &[]);
        assert!(!new.ends(0, &[cause]).contains("attempt 2"));
        leader.ends(0, &[]);
    }
}

#[test]
fn a_frozen_agent_wakes_to_find_its_attempt_over() {
    for frozen in [0, 1] {
        let job = Job::new(2).options("--lost-after 2s").shell(SECOND_SUCCEEDS);
        let mut agents = running::<2>(&job);
        agents[frozen].signal(SIGSTOP);
        agents[1 - frozen].wait_for(if frozen == 0 { "heard nothing for" } else { "was lost" });
        agents[frozen].signal(SIGCONT);
        let cause = format!("(restart 1 of 3): machine {frozen}: ");
        agents.iter_mut().for_each(|agent| drop(agent.ends(0, &[&cause, "in attempt 1"])));
    }
}

#[test]
fn a_frozen_agent_that_was_replaced_exits_143_and_disturbs_nothing() {
    let job = Job::new(2).options("--lost-after 2s").shell(&format!("{SECOND_SUCCEEDS}; gate go"));
    let [mut leader, mut old] = running(&job);
    old.signal(SIGSTOP);
    let mut new = job.agent(1);
    new.wait_for("in attempt 1");
    old.signal(SIGCONT);
    old.ends(143, &["has taken this machine's place"]);
    job.open("go");
    assert!(!(new.ends(0, &[]) + &leader.ends(0, &[])).contains("attempt 2"));
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_stale_address_never_wedges_the_join_of_a_new_leader() {
    let job = or_skip!(Job::isolated(2))
        .options("--machines 2 --leader leader.test")
        .shell(&format!("{SECOND_SUCCEEDS}; echo at $MASTER_ADDR"));
    let name_is = |host| job.write("hosts", &format!("{} leader.test\n", job.address(host)));
    let pod = |host, options| {
        job.start(&mut job.bare_agent(host, Some("mount --bind hosts /etc/hosts && exec \"$@\""), options))
    };
    name_is(0);
    let (leader, mut worker) = (pod(0, "--machine-id 0"), pod(1, "--machine-id 1"));
    worker.wait_for("in attempt 0");
    leader.signal(SIGKILL);
    let mut new_leader = pod(101, "--machine-id 0");

    // The name leads nowhere, then to another job's leader, then to an old leader that lives on.
    worker.wait_for("no answer from 10.77.0.1:");
    let _stranger = pod(102, "--machine-id 0 --job other");
    name_is(102);
    worker.wait_for("perhaps by another job at a stale address");
    let mut zombie = pod(103, "--machine-id 0 --setup 'exec sleep 600'");
    name_is(103);
    zombie.wait_for("was lost, and a new pod took its place");
    name_is(101);
    worker.ends(0, &["at 10.77.0.102"]);
    new_leader.ends(0, &["rank 0 in attempt 1"]);
}

#[test]
fn a_standalone_coordinator_comes_back_empty_and_no_trainer_notices() {
    let job = Job::new(2).standalone().shell("echo in attempt $PACELINE_ATTEMPT; gate go");
    let (first, _) = job.coordinator("");
    let mut agents = running::<2>(&job);
    first.signal(SIGKILL);
    agents[1].status_when(|status| status["coordinator_error"].is_string() && status["phase"] == "running");
    let (second, _) = job.coordinator("");
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("back in contact")));
    // A rolling update ends it gently.
    drop(second);
    let _third = job.coordinator("");
    job.open("go");
    assert!(agents.iter_mut().all(|agent| !agent.ends(0, &[]).contains("attempt 1")));
}

#[test]
fn a_failure_during_an_outage_is_handled_after_it() {
    let job = Job::new(2).standalone().shell(SECOND_SUCCEEDS);
    let (mut coordinator, _) = job.coordinator("");
    let mut agents = running::<2>(&job);
    let trainer = agents[1].pid_of("trainer", 1);
    coordinator.signal(SIGKILL);
    coordinator.ends(137, &[]);
    send(trainer, SIGKILL);
    agents[1].wait_for("trainer rank 1 failed here");
    let _coordinator = job.coordinator("");
    agents.iter_mut().for_each(|agent| {
        drop(agent.ends(0, &["(restart 1 of 3): machine 1, trainer rank 1: was killed by SIGKILL"]))
    });
}

#[test]
fn without_a_coordinator_trainers_run_only_until_the_disconnected_timeout() {
    let job = Job::new(1)
        .standalone()
        .options("--lost-after 2s --disconnected-timeout 2s --join-timeout 3s")
        .shell(SECOND_SUCCEEDS);
    let (coordinator, _) = job.coordinator("");
    let [mut agent] = running(&job);
    coordinator.signal(SIGKILL);
    agent.ends(124, &["stopping the trainers: heard nothing for", "could not join the coordinator at"]);
}

#[test]
fn a_rerun_under_the_same_name_starts_fresh() {
    let job = Job::new(2).standalone().options("--max-restarts 1").shell("[ -e fixed ]");
    let _coordinator = job.coordinator("");
    job.agents::<2>().iter_mut().for_each(|agent| drop(agent.ends(1, &["attempt 1 starts"])));
    job.open("fixed");
    job.agents::<2>().iter_mut().for_each(|agent| drop(agent.ends(0, &["attempt 0 starts"])));
}

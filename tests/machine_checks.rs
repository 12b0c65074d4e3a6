//! `--check`, machines that are set aside, and the probes between machines.

use serde_json::json;

use crate::harness::*;
use crate::spares::column;

const CHECK: &str =
    "--check 'echo checking; if [ -e broken-$MACHINE_ID ]; then echo GPU 3 is gone; exit 9; fi'";

#[test]
fn a_failed_check_ends_a_job_that_needs_the_machine() {
    let job = Job::new(2).options(CHECK);
    job.open("broken-1");
    for mut agent in job.agents::<2>() {
        assert!(
            !agent
                .ends(2, &["machine 1: --check: exited with code 9", "GPU 3 is gone"])
                .contains("starts on")
        );
    }
    Job::new(1)
        .agent_with(0, "--check 'sleep 600' --check-timeout 200ms")
        .ends(2, &["--check: did not end within 200ms"]);
}

#[test]
fn a_machine_that_breaks_is_checked_again_and_set_aside_with_its_reason() {
    let job = Job::new(2).options(CHECK).options("--spares 1 --http 127.0.0.1:0");
    let job = job.shell("echo in $PACELINE_ATTEMPT; if [ $PACELINE_ATTEMPT$RANK = 01 ]; then gate broken-1; exit 1; fi; gate end");
    let mut agents = [0, 1, 2].map(|machine| job.agent(machine));
    agents[2].wait_for("standing by");
    job.open("broken-1");
    agents[2].wait_for("attempt 1 starts on machine 2, in slot 1");
    let status = agents[0].status_when(|status| status["attempt"] == 1 && status["phase"] == "running");
    assert_eq!(
        column(&status, "set_aside")[1],
        json!({"reason": "check", "text": "--check: exited with code 9"})
    );
    assert_has(&agents[0].exec(&["status"]).unwrap(), &["set_aside", "--check: exited with code 9"]);
    agents[2].wait_for("] in 1");
    assert_has(&agents[1].exec(&["logs", "--rank", "1"]).unwrap(), &["in 1"]);
    let (_, metrics) = http(&agents[0].http_address(), "GET", "/metrics");
    assert_has(&metrics, &["paceline_job_machines_set_aside{job_name=\"test\",reason=\"check\"} 1"]);
    job.open("end");
    assert_eq!(agents.map(|mut agent| agent.ends(0, &[]).matches("[check] checking").count()), [1, 2, 1]);
}

#[test]
fn a_machine_that_keeps_failing_is_left_out_of_an_elastic_job() {
    let job = Job::new(2)
        .options("--set-aside-after 2 --last-call 1h")
        .shell("[ -z \"$FLAKY\" ] || kill -9 $$; gate end");
    let identity = |machine| format!("{} --machines 1:2", job.identity(machine));
    let mut sound = job.start(&mut job.bare_agent(0, None, &identity(0)));
    let mut flaky = job.start(job.bare_agent(1, None, &identity(1)).env("FLAKY", "1"));
    let status =
        sound.status_when(|status| status["size"] == 1 && status["machines"][1]["state"] == "set_aside");
    assert_eq!(
        column(&status, "set_aside")[1],
        json!({"reason": "failures", "text": "was the first cause 2 times in a row"})
    );
    job.open("end");
    for agent in [&mut flaky, &mut sound] {
        agent.ends(0, &["summary: 3 attempts"]);
    }
}

#[test]
#[ignore = "needs namespaces and nftables: run `make test`"]
fn a_policy_that_lets_only_the_coordinator_through_is_a_named_pair() {
    let job = or_skip!(Job::isolated(3));
    let (from, to) = (job.address(1), job.address(2));
    or_skip!(job.filter(&format!(
        "table bridge guard {{ chain f {{ type filter hook forward priority 0; ip saddr {from} ip daddr {to} drop; }}; }}"
    )));
    for mut agent in [0, 1, 2].map(|machine| job.agent_with(machine, "--reach-timeout 3s")) {
        let pair = format!("machine 1: cannot reach machine 2 at {to}:");
        assert!(!agent.ends(2, &[&pair, "NetworkPolicy"]).contains("starts on"));
    }
    for mut agent in [0, 1, 2].map(|machine| job.agent_with(machine, "--reach-timeout off")) {
        agent.ends(0, &[]);
    }
}

/// Two machines and a spare. Rank 0 fails once the gate `go` opens, and the job ends when a spare has rank 1.
fn with_a_spare(job: Job) -> Job {
    job.options("--spares 1 --restart-grace 100ms").shell(
        "echo up; [ $PACELINE_ATTEMPT$RANK = 00 ] && { gate go; exit 1; }
         [ $PACELINE_ATTEMPT = 0 ] && hold; gate end",
    )
}

#[test]
#[ignore = "needs a cgroup: run `make test`"]
fn a_spare_does_not_wait_for_a_process_that_outlives_sigkill() {
    let (job, freezer) =
        (with_a_spare(Job::new(2)), or_skip!(Cgroup::new("freezer", "freezer.state", "THAWED")));
    let mut agents = [0, 1, 2].map(|machine| job.agent(machine));
    agents[2].wait_for("standing by");
    agents[1].wait_for("] up");
    freezer.write("cgroup.procs", &agents[1].pid_of("trainer", 1).to_string());
    freezer.write("freezer.state", "FROZEN");
    until("it is frozen", || freezer.read("freezer.state").trim() == "FROZEN");
    job.open("go");
    agents[2].wait_for("attempt 1 starts on machine 2, in slot 1");
    let status = agents[0].status_when(|status| status["attempt"] == 1);
    assert_has(&column(&status, "set_aside")[1].to_string(), &["outlived SIGKILL"]);
    // The agent has not given up on it yet.
    freezer.write("freezer.state", "THAWED");
    agents[0].status_when(|status| column(status, "state")[1] == "spare");
    job.open("end");
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["(restart 1 of 3): machine 0, trainer rank 0"])));
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_disk_that_is_full_at_a_restart_sets_its_machine_aside() {
    // Without a token, a spare that starts late is not told the others' causes.
    let job = with_a_spare(or_skip!(Job::isolated(2))).env("PACELINE_TOKEN", "key");
    let fill = "mount -t tmpfs -o size=4m,nr_inodes=999 none $TMPDIR || exit
        (until [ -e fill ]; do sleep 0.02; done; rm -r $TMPDIR/*/attempt; touch $TMPDIR/{1..999} 2> /dev/null; touch go) & exec \"$@\"";
    let mut agents = [job.agent(0), job.wrapped_agent(1, fill), job.agent(2)];
    agents[2].wait_for("standing by");
    agents[1].wait_for("] up");
    job.open("fill");
    agents[2].wait_for("attempt 2 starts on machine 2, in slot 1");
    job.open("end");
    agents.iter_mut().for_each(|agent| {
        drop(agent.ends(0, &["setting aside machine 1: cannot write the attempt's files"]))
    });
}

#[test]
fn a_command_that_only_one_machine_lacks_is_that_machines_failure() {
    let job = Job::new(2).options("--spares 1").shell("gate go; $TOOL; code=$?; [ $code = 0 ] || exit $code");
    let mut agents = [job.agent(0), job.wrapped_agent(1, "TOOL=absent exec \"$@\""), job.agent(2)];
    agents[2].wait_for("standing by");
    job.open("go");
    agents.iter_mut().for_each(|agent| {
        drop(agent.ends(0, &["setting aside machine 1, trainer rank 1: exited with code 127"]))
    });
}

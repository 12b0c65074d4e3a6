//! From settings to running processes.

use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

#[test]
fn machines_start_in_any_order_and_get_their_ranks() {
    let job = Job::new(3).env("RANK", "9").env("PACELINE_MAX_RESTARTS", "1");
    let job = job.shell(
        "echo rank $RANK of $WORLD_SIZE on '$(MACHINE_ID)' at $MASTER_ADDR, ${PACELINE_MAX_RESTARTS:-clean}",
    );
    let mut last = job.agent_with(2, "--procs 1");
    last.wait_for("waiting for the leader at");
    let mut leader = job.agent_with(0, "--procs 2");
    last.wait_for("waiting for machine 1");
    let mut middle = job.agent_with(1, "--procs 3");
    leader.ends(0, &["[trainer 1] rank 1 of 6 on 0 at 127.0.0.1, clean", "the job succeeded"]);
    middle.ends(0, &["[trainer 2] rank 2 of 6 on 1", "[trainer 4] rank 4 of 6 on 1"]);
    last.ends(0, &["[trainer 5] rank 5 of 6 on 2"]);
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_tfjob_needs_no_flags_and_its_leader_may_be_late_in_dns() {
    let job = or_skip!(Job::isolated(2))
        .shell("echo $MACHINE_ID of $NUM_MACHINES meets $MASTER_ADDRESS by $GLOO_SOCKET_IFNAME");
    job.write("hosts", "");
    let pod = |index| {
        let cluster = r#"{"ps": ["j-ps-0.ns.svc:2222", "j-ps-1.ns.svc:2222"]}"#;
        let config = format!(r#"{{"cluster": {cluster}, "task": {{"type": "ps", "index": {index}}}}}"#);
        job.start(
            job.bare_agent(index, Some("mount --bind hosts /etc/hosts && exec \"$@\""), "")
                .env("TF_CONFIG", config),
        )
    };
    let mut pods = [pod(0), pod(1)];
    pods[1].wait_for("its name does not resolve");
    job.write("hosts", &format!("{} j-ps-0.ns.svc\n", job.address(0)));
    pods[0]
        .ends(0, &["platform TFJob: job j (TF_CONFIG)", "0 of 2 meets 10.77.0.1 by eth0", "no token is set"]);
    pods[1].ends(0, &["1 of 2 meets 10.77.0.1 by eth0"]);
}

#[test]
fn a_lone_machine_listens_on_no_port() {
    let job = Job::new(1).shell("echo up; hold");
    let mut agent = job.start(&mut job.bare_agent(0, None, ""));
    agent.wait_for("[trainer 0] up");
    let tables = ["tcp", "tcp6"]
        .map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default())
        .concat();
    let rows = tables.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let listening: Vec<_> =
        rows.filter(|row| row[3] == "0A").map(|row| format!("socket:[{}]", row[9])).collect();
    for file in std::fs::read_dir(format!("/proc/{}/fd", agent.pid())).unwrap().flatten() {
        assert!(
            std::fs::read_link(file.path())
                .ok()
                .is_none_or(|target| !listening.contains(&target.display().to_string()))
        );
    }
}

#[test]
fn a_machine_that_disagrees_is_refused_with_both_values() {
    let job = Job::new(2);
    let mut leader = job.agent(0);
    job.agent_with(1, "--machines 3").ends(2, &["--machines is 3 on this machine and 2 in the job"]);
    job.agent_with(1, "--job other").ends(2, &["--job is other on this machine and test on the leader"]);
    job.agent(1).ends(0, &[]);
    leader.ends(0, &["machine 1 was refused: --machines is 3"]);
}

#[test]
fn whoever_never_comes_is_named() {
    let job = Job::new(4).options("--join-timeout 2s");
    job.agent(0).ends(124, &["machines 1-3 did not join within"]);
    job.agent(1).ends(124, &["could not join the leader at 127.0.0.1", "connection refused"]);
}

#[test]
fn bad_settings_are_reported_together_and_nothing_starts() {
    let job = Job::new(1).options("--lost-after 5 --procs many --setup 'touch ran'");
    let mut agent = job.agent(0);
    agent.ends(2, &["2 settings are wrong", "--lost-after is \"5\"", "--procs is \"many\""]);
    assert!(agent.termination_log().contains("--procs") && !job.path("ran").exists());
    let mut mistyped = job.agent_with(0, "--max-restart 3");
    mistyped.ends(2, &[]);
    assert_has(&mistyped.termination_log(), &["--max-restarts"]);
}

#[test]
fn a_command_that_cannot_run_ends_the_job_everywhere_and_is_not_retried() {
    for (mode, code, words) in [(None, 127, "was not found"), (Some(0o644), 126, "is not an executable file")]
    {
        let job = Job::new(2).command("./train");
        for (folder, mode) in [("good", Some(0o755)), ("bad", mode)] {
            job.write(&format!("{folder}/other"), "");
            if let Some(mode) = mode {
                job.write(&format!("{folder}/train"), "#!/bin/sh\n");
                std::fs::set_permissions(
                    job.path(&format!("{folder}/train")),
                    PermissionsExt::from_mode(mode),
                )
                .unwrap();
            }
        }
        for mut agent in [job.agent_with(0, "--workdir good"), job.agent_with(1, "--workdir bad")] {
            assert!(!agent.ends(code, &["machine 1: the command", words]).contains("attempt 0 starts"));
        }
    }
}

#[test]
fn the_set_up_runs_once_before_the_checks_and_its_daemon_lasts_as_long_as_the_agent() {
    let setup = "mkdir work; echo once >> work/notes; sleep 600 & echo $! > work/daemon; echo ready";
    let job = Job::new(1).options(&format!("--workdir work --setup '{setup}'"));
    let job = job.shell("kill -0 $(cat daemon) && echo in $PWD && [ $PACELINE_ATTEMPT = 1 ]");
    let log = job.agent(0).ends(0, &["[setup] ready"]);
    assert_eq!(log.matches(&format!("[trainer 0] in {}", job.path("work").display())).count(), 2);
    assert!(job.read("work/notes") == "once\n" && !is_running(job.read("work/daemon").trim()));
}

#[test]
fn a_failed_set_up_ends_the_job_with_its_code_and_last_words() {
    let job = Job::new(2);
    for mut agent in [job.agent(0), job.agent_with(1, "--setup 'echo no such package; exit 9'")] {
        agent.ends(9, &["machine 1: --setup: exited with code 9", "| no such package"]);
    }
}

#[test]
fn a_standalone_coordinator_keeps_its_jobs_apart() {
    let job = Job::new(2)
        .standalone()
        .shell("gate go; [ $TORCHELASTIC_RUN_ID = good ] || exit 5")
        .options("--max-restarts 0");
    let (_coordinator, http_address) = job.coordinator("");
    let mut agents = [(0, "good"), (0, "bad"), (1, "bad"), (1, "good")]
        .map(|(id, name)| job.agent_with(id, &format!("--job {name}")));
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("attempt 0 starts")));
    assert_has(&http(&http_address, "GET", "/metrics").1, &["paceline_coordinator_jobs 2"]);
    job.open("go");
    agents.iter_mut().zip([0, 5, 5, 0]).for_each(|(agent, code)| drop(agent.ends(code, &[])));
}

#[test]
#[ignore = "needs a cgroup: run `make test`"]
fn the_thread_count_follows_a_real_cpu_quota() {
    let one_cpu = or_skip!(Cgroup::new("cpu", "cpu.cfs_quota_us", "100000"));
    let cpus = std::thread::available_parallelism().unwrap();
    let job = Job::new(1).env("CUDA_VISIBLE_DEVICES", "").shell("echo threads $OMP_NUM_THREADS.");
    job.agent(0).ends(0, &[&format!("threads {cpus}.")]);
    job.wrapped_agent(0, &one_cpu.wrapper()).ends(0, &["threads 1."]);
}

#[test]
fn the_agent_installs_itself_even_over_a_running_copy() {
    let job = Job::new(1);
    let install = |folder| job.start(job.on_host(0, AGENT).args(["install", folder]));
    install("shared/bin").ends(0, &[]);
    let copy = job.start(job.on_host(0, "shared/bin/agent").args(["run", "--", "sleep", "600"]));
    copy.pid_of("trainer", 0);
    install("shared/bin").ends(0, &[]);
    let files: Vec<_> = std::fs::read_dir(job.path("shared/bin")).unwrap().flatten().collect();
    assert!(files.len() == 1 && files[0].metadata().unwrap().permissions().mode() & 0o777 == 0o755);
    install("shared/bin/agent/below").ends(1, &["cannot install the agent in"]);
}

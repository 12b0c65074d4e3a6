//! `paceline local`.

use crate::harness::*;

fn local(job: &Job, wrapper: &str, options: &str, script: &str) -> Process {
    let mut command = job.on_host(0, "bash");
    command
        .args(["-c", &format!("{wrapper} \"$@\""), "wrapper", PACELINE, "local"])
        .args(options.split_whitespace());
    job.start(command.args(["--", "bash", "-c", script]))
}

#[test]
fn it_runs_the_machines_and_exits_with_the_verdict() {
    let job = Job::new(1);
    local(&job, "exec", "--machines 3 --procs 2", "echo $RANK/$WORLD_SIZE")
        .ends(0, &["m0 [trainer 0] 0/6", "m2 [trainer 5] 5/6"]);
    local(&job, "exec", "--machines 2 --max-restarts 0", "exit $((RANK * 9))")
        .ends(9, &["m0 [paceline]", "exited with code 9"]);
    let log = local(&job, "exec", "--machines 2 --lost-after 1 --isolate maybe", "true")
        .ends(2, &["--isolate is", "--lost-after is"]);
    assert!(!log.contains("m0"));
}

#[test]
fn it_replaces_a_lost_agent_and_passes_on_ctrl_c() {
    let job = Job::new(1);
    let mut run = local(
        &job,
        "exec",
        "--machines 2",
        "[ $RANK$PACELINE_ATTEMPT = 10 ] && kill -KILL $PPID; exec sleep 600",
    );
    run.wait_for_times("attempt 1 starts", 2);
    run.signal(SIGINT);
    run.ends(130, &["machine 1 ended with code 137, so a new one takes its place", "the job was cancelled"]);
}

const OWN_NETWORK_AND_SHM: &str = "touch /dev/shm/$RANK; echo $MASTER_ADDR sees $(ls /dev/shm) with $(($(wc -l < /proc/net/route) - 1)) route";

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn isolated_machines_need_no_privilege() {
    or_skip!(Job::isolated(1));
    let job = Job::new(1);
    // An ordinary user of a namespace has no capability, like any user on a workstation.
    let mut run = local(
        &job,
        "exec unshare --map-user=1000 --map-group=1000",
        "--machines 2 --isolate always",
        OWN_NETWORK_AND_SHM,
    );
    run.ends(0, &["10.77.0.1 sees 0 with 1 route", "10.77.0.1 sees 1 with 1 route"]);
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn where_namespaces_are_not_allowed_it_says_so() {
    or_skip!(Job::isolated(1));
    let job = Job::new(1);
    // The limit is that of a user namespace of this test's own.
    let forbid =
        r#"exec unshare -Ur bash -c 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"' forbid"#;
    let mut run = local(&job, forbid, "--machines 2 --part-config graph.json", "true");
    run.ends(2, &["this system does not allow the namespaces", "cannot create a user namespace"]);
}

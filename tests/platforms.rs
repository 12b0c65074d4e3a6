//! Jobs that are told nothing but what their controller tells them.

use crate::harness::*;

#[test]
fn a_slurm_step_meets_at_its_first_node() {
    let job = Job::new(2)
        .shell("echo rank $RANK of $WORLD_SIZE")
        .env("SLURM_JOB_ID", &std::process::id().to_string());
    let job = job
        .env("SLURM_STEP_NODELIST", "127.0.0.[1-2]")
        .env("SLURM_NTASKS", " 2 ")
        .env("SLURM_STEP_NUM_NODES", "2");
    let tasks =
        ["0", "1"].map(|task| (job.start(job.bare_agent(0, None, "").env("SLURM_PROCID", task)), task));
    for (mut agent, task) in tasks {
        agent.ends(0, &["platform Slurm: job slurm-", &format!("rank {task} of 2")]);
    }
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_stateful_set_finds_its_leader_by_its_own_name_and_parks_after_the_verdict() {
    let job = or_skip!(Job::isolated(2))
        .env("KUBERNETES_SERVICE_HOST", "unused")
        .env("PACELINE_MACHINES", "2")
        .shell("echo rank $RANK");
    job.write(
        "hosts",
        &[0, 1]
            .map(|pod| format!("{} set-{pod}.peers.ns.svc.cluster.local set-{pod}\n", job.address(pod)))
            .concat(),
    );
    let start = |pod| {
        job.start(
            job.bare_agent(pod, Some("mount --bind hosts /etc/hosts && exec \"$@\""), "")
                .env("HOSTNAME", format!("set-{pod}")),
        )
    };
    for mut agent in [start(0), start(1)] {
        agent.wait_for("staying until this pod is told to stop");
        agent.status_when(|status| status["phase"] == "succeeded");
        agent.signal(SIGTERM);
        agent.ends(0, &["platform StatefulSet: job set", "] rank "]);
    }
}

#[test]
fn bracketed_ipv6_works_for_torch() {
    let port = or_skip!(
        std::net::TcpListener::bind("[::1]:0").map_err(|error| format!("no IPv6 loopback: {error}"))
    )
    .local_addr()
    .unwrap()
    .port();
    let job = Job::new(2).shell("echo at $MASTER_ADDR by $GLOO_SOCKET_IFNAME");
    for mut agent in
        [0, 1].map(|machine| job.agent_with(machine, &format!("--leader [::1]:{port} --advertise [::1]")))
    {
        agent.ends(0, &["at ::1 by lo"]);
    }
}

#[test]
fn a_gpu_that_is_asked_for_and_absent_fails_before_the_start() {
    let job = Job::new(2).env("CUDA_VISIBLE_DEVICES", "");
    for mut agent in [job.agent(0), job.agent_with(1, "--procs gpu")] {
        assert!(
            !agent.ends(2, &["machine 1: a trainer for each GPU was asked for"]).contains("attempt 0 starts")
        );
    }
}

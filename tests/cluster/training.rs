//! The examples on two pods, with this machine's Python.

use super::space::Space;
use super::tfjob_operator::Operator;
use crate::harness::*;
use crate::real_torch::assert_learned;

/// With its scratch folder in /data. It also gives the options for the volumes, and the Python to run.
pub fn with_python_of(name: &str) -> Result<(Space, String, String), String> {
    let (space, python) = (Space::on_own_node()?, python_env(name)?);
    let (prefix, data) = (python.parent().unwrap().to_str().unwrap(), space.scratch.path(""));
    let mut volumes = String::new();
    for (name, folder, mount) in [
        ("python", prefix, prefix),
        ("lib", "/lib", "/lib"),
        ("loader", "/lib64", "/lib64"),
        ("data", data.to_str().unwrap(), "/data"),
    ] {
        space.claim(name, folder);
        volumes += &format!("--volume {name}:{mount}{} ", if name == "data" { "" } else { ":ro" });
    }
    let python = format!("{prefix}/bin/python3");
    Ok((space, volumes, python))
}

/// The same, with a partitioned graph there.
fn with_a_graph() -> Result<(Space, String, String), String> {
    let (space, volumes, python) = with_python_of("dgl")?;
    space.run(&format!(
        "cp $REPOSITORY/examples/dgl/*.py . && HOME=. DGLBACKEND=pytorch {python} make_graph.py --parts 2 --out graph"
    ));
    Ok((space, volumes, python))
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_job_saves_on_request_and_a_deleted_pod_costs_neither_a_step_nor_its_disk() {
    let (space, volumes, python) = or_skip!(with_python_of("dgl"));
    space.run("cp $REPOSITORY/examples/pytorch/train.py .");
    let mut up = space.start(&format!(
        "paceline up --follow --name ddp --image $BUSYBOX --machines 2 {volumes} --env USER=test --checkpoint-dir /out \
         -- sh -c 'exec {python} /data/train.py --checkpoint /out/last.pt --save-every 99999 --pause 0.05 \
         --steps $((PACELINE_ATTEMPT < 1 ? 99999 : `cat /data/last-step 2>/dev/null || echo 0` + 200))'"
    ));
    up.wait_for(" loss ");
    let saved = space.run("paceline checkpoint ddp");
    space.run(&format!("echo {} > last-step", words_after(&saved, "all ranks have saved step ")[0]));
    space.run(&format!("kubectl delete {}", space.pod(0)));
    let log = up.ends(0, &["Job ddp succeeded"]);
    assert_eq!(
        words_after(&log, "starting at step ")[1],
        words_after(&log, "saved at step ")[0].trim_end_matches(',')
    );
    space.start("paceline checkpoint ddp").ends(1, &["no job named ddp has a running pod"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn dgl_trains_through_the_loss_of_a_worker_and_then_of_the_leader() {
    let (space, volumes, python) = or_skip!(with_a_graph());
    // Only the third attempt comes to an end.
    let mut up = space.start(&format!(
        "paceline up --follow --name sage --image $BUSYBOX --machines 2 {volumes} --env USER=test --workdir /data \
         --part-config graph/communities.json --shutdown-grace 5s -- sh -c 'exec {python} train.py \
         --ip_config $DGL_IP_CONFIG --checkpoint sage.pt --pause 0.5 --epochs $((PACELINE_ATTEMPT < 2 ? 9999 : 6))'"
    ));
    up.wait_for("epoch 2 loss");
    let leader = space.pod(0);
    space.run(&format!("kubectl delete {}", space.pod(1)));
    up.wait_for_times("starting at epoch", 2);
    assert_eq!(space.pod(0), leader);
    let worker = space.pod(1);
    space.run(&format!("kubectl delete {leader}"));

    let log = up.ends(0, &["sage-1 [trainer 1] rank 1 is beside partition 1", "Job sage succeeded"]);
    assert_learned(&log, 2);
    assert_ne!(words_after(&log, "starting at epoch ")[2], "0");
    assert_has(&space.run(&format!("kubectl get job/sage {worker}")), &["Complete ", "Completed "]);
    assert_eq!(space.list("pods").len(), 2);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_spare_pod_fetches_the_part_of_a_deleted_one_and_the_logs_outlive_it() {
    let (space, volumes, python) = or_skip!(with_a_graph());
    let mut up = space.start(&format!(
        "paceline up --follow --name sage --image $BUSYBOX --machines 2 --spares 1 {volumes} --env USER=test --workdir /data \
         --part-config file:///data/graph/communities.json --upload file:///data/kept --check 'test -d /paceline-stage' \
         --shutdown-grace 5s -- sh -c 'exec {python} train.py --ip_config $DGL_IP_CONFIG --checkpoint sage.pt --pause 0.5 \
         --epochs $((PACELINE_ATTEMPT < 1 ? 9999 : 6))'"
    ));
    up.wait_for("epoch 2 loss");
    up.wait_for("standing by while attempt 0 runs");
    space.run(&format!("kubectl delete {}", space.pod(1)));

    let log = up.ends(0, &["sage-2 [trainer 1] rank 1 is beside partition 1", "Job sage succeeded"]);
    assert_learned(&log, 2);
    assert_has(&space.run("cat kept/sage/*/attempt-0/trainer-1.log"), &["rank 1 is beside partition 1"]);
    assert_has(&space.run("cat kept/sage/*/report.json"), &["the job succeeded", "\"preempted\": 1"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn dgl_trains_on_a_tfjob_through_the_loss_of_each_pod() {
    let (space, volumes, python) = or_skip!(with_a_graph());
    let operator = Operator::install(&space);
    let mut up = space.start(&format!(
        "paceline up --follow --kind tfjob --name sage --image $BUSYBOX --machines 2 {volumes} --env USER=test --workdir /data \
         --part-config graph/communities.json --shutdown-grace 5s -- sh -c 'exec {python} train.py \
         --ip_config $DGL_IP_CONFIG --checkpoint sage.pt --pause 0.5 --epochs $((PACELINE_ATTEMPT < 2 ? 9999 : 6))'"
    ));
    operator.run_until(|| up.log().contains("epoch 2 loss"));
    space.run("kubectl delete pod sage-worker-1");
    operator.run_until(|| up.log().matches("starting at epoch").count() == 2);
    space.run("kubectl delete pod sage-worker-0");
    operator.run_until(|| up.has_exited());
    assert_learned(&up.ends(0, &["platform TFJob", "TFJob sage succeeded"]), 2);
}

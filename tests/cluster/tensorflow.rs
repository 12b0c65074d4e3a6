//! Real TensorFlow and Keras, each through a deleted pod.

use serde_json::{Map, json};

use super::tfjob_operator::Operator;
use super::training::with_python_of;
use crate::harness::*;

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_mirrored_fit_in_a_job_goes_on_from_its_batch_on_a_mounted_disk() {
    let (space, volumes, python) = or_skip!(with_python_of("recent"));
    let _mounts = or_skip!(Disk::Strict.mount(&[space.scratch.path("bucket")]));
    space.run("cp $REPOSITORY/examples/keras/train.py .");
    let mut up = space.start(&format!(
        "paceline up --follow --name fit --image $BUSYBOX --machines 1 {volumes} --env USER=test --auto-resume \
         -- {python} /data/train.py --mirrored --folder /data/bucket/run --pause 0.05"
    ));
    up.wait_for("Epoch 2/4");
    space.run(&format!("kubectl delete {}", space.pod(0)));
    let log = up.ends(0, &["Job fit succeeded"]);
    let saved = words_after(&log, "have saved step ")[0].trim_end_matches(',');
    assert_has(&log, &[&format!(".ckpt, at step {saved}\n"), "reached step 256"]);
}

/// Deletes that Worker once a checkpoint is there.
fn outlives_a_worker(replicas: &[(&str, u32)], lost: u32) {
    let (space, volumes, python) = or_skip!(with_python_of("recent"));
    let operator = Operator::install(&space);
    space.run("cp $REPOSITORY/tests/programs/tensorflow_resumes.py train.py");
    let claims = volumes.split("--volume ").skip(1).map(|it| Vec::from_iter(it.trim().split(':')));
    let (mounts, claims): (Vec<_>, Vec<_>) = claims
        .map(|it| {
            let claim = json!({"name": it[0], "persistentVolumeClaim": {"claimName": it[0]}});
            (json!({"name": it[0], "mountPath": it[1], "readOnly": it.len() > 2}), claim)
        })
        .unzip();
    let container = json!({
        "name": "tensorflow", "image": space.busybox, "command": [python, "train.py", "1"],
        "workingDir": "/data", "volumeMounts": mounts,
    });
    let pod = json!({"spec": {"containers": [container], "volumes": claims}});
    let spec = |count| json!({"replicas": count, "template": pod});
    let specs = Map::from_iter(replicas.iter().map(|(kind, count)| (kind.to_string(), spec(count))));
    let job = json!({"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": "j"}, "spec": {"tfReplicaSpecs": specs}});
    space.scratch.write("job.json", &job.to_string());
    let mut up = space.start("paceline up --follow -f job.json --framework tensorflow --shutdown-grace 5s");
    operator.run_until(|| up.log().contains("saved step 20") || up.has_exited());
    up.wait_for("saved step 20");
    space.run(&format!("kubectl delete pod j-worker-{lost}"));
    operator.run_until(|| up.has_exited());
    let log = up.ends(0, &["] done", "TFJob j succeeded"]);
    assert!(words_after(&log, "] starting at step ").last().unwrap().parse::<u32>().unwrap() >= 20, "{log}");
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn mirrored_workers_in_a_tfjob_resume() {
    outlives_a_worker(&[("Worker", 2)], 1);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn so_does_a_chief_with_a_parameter_server() {
    outlives_a_worker(&[("Chief", 1), ("Worker", 1), ("PS", 1)], 0);
}

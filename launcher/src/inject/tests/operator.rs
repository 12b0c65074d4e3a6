//! What Kubeflow's training operator needs of a TFJob or a PyTorchJob.

use super::*;

#[test]
fn a_tfjob_of_only_ps_becomes_workers_and_keeps_its_glues_settings() {
    let glue = "bash, -c, 'export DGL_CONF_PATH=/d/g.json; DGL_ROLE=server x'";
    let text = kubeflow("TFJob", "runPolicy: {backoffLimit: 0}", "PS: {replicas: 4, POD}", glue);
    let job = first(&text, "-- python3 t.py");
    let worker = job.at("spec.tfReplicaSpecs.Worker");
    assert_eq!(
        (job.text("spec.successPolicy"), worker.text("restartPolicy"), &worker["replicas"]),
        ("AllWorkers", "ExitCode", &json!(4))
    );
    assert_eq!([job.at("spec.tfReplicaSpecs.PS"), job.at("spec.runPolicy.backoffLimit")], [&Value::Null; 2]);
    assert_eq!(
        variables::value(&worker.items("template.spec.containers")[0], "DGL_CONF_PATH"),
        Some("/d/g.json")
    );
    assert_says(&text, "-- python3 t.py", "note: never succeeds");
}

#[test]
fn a_tfjob_outlives_a_deleted_worker_and_its_agents_still_know_the_cluster() {
    let text = kubeflow("TFJob", "", "Worker: {replicas: 2, POD}, Chief: {POD}", "x");
    let job = first(&text, "");
    let trainer = &job.items("spec.tfReplicaSpecs.Chief.template.spec.containers")[0];
    let host = |pod| format!("$(PACELINE_POD_OWNER)-{pod}.$(PACELINE_POD_NAMESPACE).svc:2222");
    let cluster = json!({"chief": [host("chief-0")], "worker": [host("worker-0"), host("worker-1")]});
    assert_eq!(variable(trainer, "TF_CLUSTER"), cluster.to_string());
    assert_eq!((job.at("spec.enableDynamicWorker"), &first(&job.to_string(), "")), (&json!(true), &job));
    assert_says(&text, "", "warning: whose chief pod is deleted");
}

#[test]
fn under_kubeflow_only_torchrun_is_told_its_identity() {
    let worker = |command| {
        let job = first(
            &kubeflow("PyTorchJob", "", "Worker: {replicas: 1, POD}, Master: {POD}", command),
            "--machines 4",
        );
        job.items("spec.pytorchReplicaSpecs.Worker.template.spec.containers")[0].clone()
    };
    assert_eq!(identity(&worker("python, t.py")), [""; 4]);
    assert_eq!(
        identity(&worker("torchrun, t.py")),
        ["NAME", "4", "$(PACELINE_POD_INDEX)+1", "NAME-master-0"]
    );
}

#[test]
fn an_elastic_policy_is_kept_or_follows_the_given_size() {
    let text = |command| {
        kubeflow(
            "PyTorchJob",
            "elasticPolicy: {minReplicas: 1, maxReplicas: 4}",
            "Worker: {replicas: 2, POD}",
            command,
        )
    };
    let bounds = |command, line| first(&text(command), line).at("spec.elasticPolicy").to_string();
    for command in ["python3, t.py", "torchrun, t.py", "torchrun, --nnodes=1:4, t.py"] {
        assert_eq!(bounds(command, ""), r#"{"minReplicas":1,"maxReplicas":4}"#);
    }
    assert_eq!(bounds("t", "--machines-step 4"), bounds("t", ""));
    assert_says(&text("t"), "--spares 1", "warning: it has only 2 pods");
    assert_eq!(bounds("t", "--machines 2:6"), r#"{"minReplicas":2,"maxReplicas":6}"#);
    assert_eq!(bounds("t", "--machines 3 --spares 1"), r#"{"minReplicas":4,"maxReplicas":4}"#);
    assert_says(&text("t"), "--part-config g.json", "error: cannot be elastic (1:4), because DGL");
}

//! What the chart remembers of a team's jobs, for a user who may not exec.

use serde_json::{Value, json};

use super::chart::Chart;
use super::space::Space;
use crate::harness::*;

/// Makes `as_viewer COMMAND` run with the `view` role of this namespace, and nothing else.
const VIEWER: &str = r#"
kubectl create serviceaccount viewer; kubectl create rolebinding viewer --clusterrole view --serviceaccount $PACELINE_NAMESPACE:viewer
kubectl config view --minify --flatten > viewer.yaml
token=$(kubectl create token viewer)
export KUBECONFIG=viewer.yaml
kubectl config set-credentials viewer --token $token; command kubectl config set-context --current --user viewer"#;
const READ_THE_KEY: &str = "kubectl create role key --verb get --resource secret --resource-name paceline-key
                            kubectl create rolebinding key --role key --serviceaccount $PACELINE_NAMESPACE:viewer";

/// Starts a job named `stuck` in a namespace of its own.
fn stall_after_some_steps() -> Result<Space, String> {
    let (space, _, python) = super::training::with_python_of("dgl")?;
    let source = "import time, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
def read_shard(step): time.sleep(600 if step == 30 else 0.05)
for step in range(31):
    read_shard(step)
    optimizer.step()";
    let folders =
        [("python", python.trim_end_matches("/bin/python3")), ("lib", "/lib"), ("loader", "/lib64")];
    let container = json!({
        "name": "t", "image": space.busybox, "command": [&python, "-c", source], "env": [{"name": "USER", "value": "test"}],
        "volumeMounts": folders.map(|(name, path)| json!({"name": name, "mountPath": path, "readOnly": true})),
    });
    let volumes =
        folders.map(|(name, _)| json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    let pod = json!({"restartPolicy": "Never", "containers": [container], "volumes": volumes});
    let metadata = json!({"name": "stuck", "labels": {"paceline/inject": "enabled"}});
    space.create(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": {"spec": pod}}}));
    Ok(space)
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_jobs_cause_is_in_its_events_and_outlives_it_and_the_coordinator() {
    let chart = or_skip!(Chart::reserve());
    let (system, team) = (&chart.system, or_skip!(Space::new()));
    let refusal = system.try_run(&chart.upgrade("--set history.storageClass=absent")).unwrap_err();
    assert_has(&refusal, &["no StorageClass absent", "history.volume=false"]);
    chart.provide_a_volume();
    system.run(&chart.upgrade("--set webhook.replicas=1"));
    chart.await_webhook();
    let neighbours = or_skip!(stall_after_some_steps());

    let script = "echo step; case $RANK$PACELINE_ATTEMPT in 10) echo no data here; exit 7;;
                  11) until [ -e /dev/shm/go ]; do sleep 0.1; done; echo nor here; exit 7;; esac; sleep 600";
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "t", "image": team.busybox, "command": ["sh", "-c", script]}]});
    let metadata = json!({"name": "j", "labels": {"paceline/inject": "enabled"}, "annotations": {"config.paceline/max-restarts": "1"}});
    let spec = json!({"completions": 2, "parallelism": 2, "template": {"spec": pod}});
    team.create(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}));
    team.run(VIEWER);
    let viewer = |words: &str| format!("KUBECONFIG=viewer.yaml paceline {words}");
    team.run("sed 's/token: .*/token: '$(kubectl create token default)/ viewer.yaml > nobody.yaml");
    let node = team.run("kubectl get nodes -o jsonpath={.items[0].metadata.name}");
    let cause = format!("machine 1, trainer rank 1: exited with code 7 (node {node})");
    team.wait_for("kubectl describe job j", &format!("restarting after attempt 0: {cause}"));

    assert_has(
        &team.try_run(&viewer("history")).unwrap_err(),
        &["needs the namespace's key", "--token-file"],
    );
    team.run(READ_THE_KEY);
    assert_has(&team.wait_for(&viewer("status j"), "Attempt 1 running"), &[&cause, "| no data here"]);
    assert_has(&team.run(&viewer("list")), &[" running ", "exited with code 7"]);
    team.run(&format!("kubectl exec {} -- touch /dev/shm/go", team.pod(1)));
    team.wait_for("kubectl describe job j", &format!("no restart left (of 1): {cause}"));
    assert_has(
        &neighbours.wait_for("kubectl describe job stuck", "Stalled"),
        &["no progress for", "in read_shard"],
    );
    neighbours.run("kubectl delete job stuck --cascade=foreground");

    team.run("kubectl delete job j --cascade=foreground");
    system.run("kubectl delete pods -l app.kubernetes.io/name=paceline-coordinator");
    assert_has(
        &team.wait_for(&viewer("history"), "Failed with exit code 7"),
        &["| no data here", "| nor here"],
    );
    let status = team.run(&format!("{} 2>&1 || [ $? = 1 ]", viewer("status j --json")));
    let status: Value = serde_json::from_str(&status).expect(&status);
    assert_eq!((&status["phase"], &status["verdict"]["cause"]["node"]), (&json!("failed"), &json!(node)));
    assert_has(&team.run(&viewer("nodes")), &[&node, "only one job had trouble here"]);

    let coordinator = format!("--coordinator paceline-coordinator.{}", system.name);
    assert_has(
        &system.run(&format!("paceline history -A {coordinator}")),
        &[&format!("Job {}/j", team.name)],
    );
    let key = super::chart::secret(&team, "paceline-key");
    let anothers = format!("PACELINE_TOKEN={key} {}", viewer(&format!("history -n default {coordinator}")));
    assert_has(&team.try_run(&anothers).unwrap_err(), &["the token opens none of those jobs"]);
    // One who may not look for the workload cannot know that there is no new one.
    let blind =
        team.try_run(&format!("KUBECONFIG=nobody.yaml PACELINE_TOKEN={key} paceline status j {coordinator}"));
    assert_has(&blind.unwrap_err(), &["forbidden", "`paceline history j` lists its earlier runs"]);
    assert_eq!(team.list("events --field-selector reason=Restarting").len(), 1);

    system.run("kubectl delete pvc paceline-history --wait=false; kubectl delete pods -l app.kubernetes.io/name=paceline-coordinator");
    team.run(&super::chart::job(&team, "later", json!({"paceline/inject": "enabled"})));
    team.wait_for(&viewer("status later"), "Attempt 0 running");
    assert_has(
        &team.try_run(&viewer("history")).unwrap_err(),
        &["cannot use the history /history/history.db"],
    );
}

//! The Helm chart and its webhook, by the commands of docs/guides/cluster.md.

use serde_json::{Value, json};

use super::space::Space;
use crate::harness::*;

fn job(space: &Space, name: &str, labels: Value) -> String {
    let script = "echo rank $RANK of $WORLD_SIZE; until [ -e /dev/shm/go ]; do sleep 0.1; done";
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "t", "image": space.busybox, "command": ["sh", "-c", script]}]});
    let metadata =
        json!({"name": name, "labels": labels, "annotations": {"config.paceline/max-restarts": "8"}});
    let spec = json!({"completions": 2, "parallelism": 2, "template": {"spec": pod}});
    space.scratch.write(
        name,
        &json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}).to_string(),
    );
    format!("kubectl apply -f {name}")
}

/// Enough of the operator's definitions for the chart to install what it has for it.
fn define_monitoring_kinds(space: &Space) {
    for kind in ["PodMonitor", "PrometheusRule"] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
        let spec = json!({"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions});
        let name = json!({"name": format!("{plural}.monitoring.coreos.com")});
        space.create(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": name, "spec": spec}));
        eventually(|| space.try_run(&format!("kubectl get {plural}")));
    }
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn one_installation_serves_two_teams_through_an_upgrade_and_an_outage() {
    let (system, team, other) =
        (or_skip!(Space::on_own_node()), or_skip!(Space::new()), or_skip!(Space::new()));
    or_skip!(python_env("helm"));
    define_monitoring_kinds(&system);
    let as_here = |command: String| {
        let command = command.replace("paceline-system", &system.name).replace("team-a", &team.name);
        command.replace("registry.example/team", &system.registry).replace("charts/", "$REPOSITORY/charts/")
    };
    let install = as_here(guide_command("cluster", "helm upgrade"))
        + " --set trainerRuntime.enabled=false --set coordinator.resources.requests.cpu=10m";
    system.run(&install);
    let monitoring = system.run("kubectl get podmonitors,prometheusrules,configmaps -o json");
    assert_has(&monitoring, &["paceline-agents", "PacelineJobFailed", "paceline.json"]);

    team.run(&as_here(guide_command("cluster", "kubectl label namespace")));
    eventually(|| team.try_run(&job(&team, "j", json!({}))));
    other.run(&job(&other, "j", json!({"paceline/inject": "enabled"})));
    for space in [&team, &other] {
        assert_has(
            &space.wait_for("paceline status j --json", "\"phase\": \"running\""),
            &[&format!("\"{}/j\"", space.name), "\"restarts_left\": 8"],
        );
    }
    assert_has(&system.run(&guide_command("cluster", "paceline list")), &[&format!("{}/j ", team.name)]);
    system.run(&as_here(format!(
        "SLACK_URL=http://127.0.0.1:1\n{}",
        guide_command("cluster", "kubectl create secret")
    )));
    team.run(
        "paceline up --name up --image $BUSYBOX -- true; kubectl create job entrypoint --image $BUSYBOX",
    );
    assert_has(
        &team.run("kubectl get job up -o jsonpath={.spec}"),
        &["PACELINE_NOTIFY", "PACELINE_HANG_TIMEOUT"],
    );
    team.run("paceline reload --name up --image $BUSYBOX -- true");
    team.wait_for("kubectl get job up", "Complete ");
    assert_has(&system.run(&format!("paceline status {}/j", team.name)), &["Attempt 0 running"]);
    let spec = || team.run("kubectl get job j -o jsonpath={.spec}");
    let (before, pod) = (spec(), team.pod(0));

    let key = team.run("kubectl get secret paceline-key -o jsonpath={.data.token} | base64 -d");
    let ask = |job: &str| {
        system.try_run(&format!("echo {key} | kubectl exec -i deployment/paceline-coordinator -- /coordinator status {job} --token-file /dev/stdin"))
    };
    assert_has(&ask(&format!("{}/j", team.name)).unwrap(), &["Attempt 0 running"]);
    assert_has(&ask(&format!("{}/j", other.name)).unwrap_err(), &["the token is wrong"]);
    team.run("kubectl delete secret paceline-key");
    system.run(&as_here(guide_command("cluster", "kubectl exec")));
    assert_eq!(team.run("kubectl get secret paceline-key -o jsonpath={.data.token} | base64 -d").trim(), key);

    system.run(&format!(
        "{install} --set webhook.options.hang-timeout=auto --set coordinator.resources.requests.cpu=20m"
    ));
    team.run(&job(&team, "j", json!({})));
    team.run("kubectl get job j -o json | kubectl replace -f -");
    assert_eq!(spec(), before);
    team.scratch.write(
        "typo",
        &team.scratch.read("j").replace("max-restarts", "max-restart").replace("\"j\"", "\"typo\""),
    );
    assert_has(
        &team.try_run("kubectl apply -f typo").unwrap_err(),
        &["config.paceline/max-restart names no option"],
    );

    let mistyped = job(&other, "mistyped", json!({"paceline/inject": "true"}));
    assert_has(&other.try_run(&mistyped).unwrap_err(), &["must be `enabled` or `disabled`"]);

    system.run("kubectl scale deployment paceline-webhook --replicas 0; kubectl wait --for delete pod -l app.kubernetes.io/name=paceline-webhook");
    other.run(&job(&other, "plain", json!({})));
    team.run(&job(&team, "declines", json!({"paceline/inject": "disabled"})));
    team.run("kubectl label job j a=b; kubectl delete job declines --cascade=foreground");
    team.run("kubectl patch job j --dry-run=server -p '{\"spec\": {\"suspend\": true}}'");
    assert_has(&team.try_run(&job(&team, "late", json!({}))).unwrap_err(), &["failed calling webhook"]);
    assert!(!other.run("kubectl get job plain -o jsonpath={.spec}").contains("paceline"));

    [0, 1]
        .iter()
        .for_each(|index| _ = team.run(&format!("kubectl exec {} -- touch /dev/shm/go", team.pod(*index))));
    team.wait_for("kubectl get job j", "Complete ");
    assert_eq!(team.run(&format!("kubectl logs {pod}")).matches("] rank 0 of 2").count(), 1);
    system.run("helm uninstall paceline --namespace $PACELINE_NAMESPACE");
}

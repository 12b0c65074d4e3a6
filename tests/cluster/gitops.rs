//! The chart as Argo CD installs it, and the steps of docs/guides/gitops.md.

use serde_json::json;

use super::chart::{Chart, job, secret};
use super::space::Space;
use crate::harness::*;

const OWN_CERTIFICATE: &str = r#"
new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "$@"; }
[ -e ca.crt ] || new -subj /CN=ca -keyout ca.key -out ca.crt
new -subj /CN=own -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt -addext basicConstraints=CA:FALSE \
    -addext subjectAltName=DNS:paceline-webhook.$PACELINE_NAMESPACE.svc
kubectl create secret generic own --from-file ca.crt --from-file tls.crt --from-file tls.key --dry-run=client -o yaml |
    kubectl apply -f -"#;

/// Each pod has a disk of its own, with a checkpoint on it. An attempt first shows that it has both parts.
fn start_training(team: &Space) {
    team.run("tar --no-same-owner -xzf $REPOSITORY/tests/release/fixtures/copies-fixed.tar.gz");
    let script = "cmp /out/model-0.pt /saved/model-0.pt && cmp /out/model-1.pt /saved/model-1.pt && echo resumed || exit
                  until [ -e /dev/shm/go ]; do sleep 0.1; done";
    let index = json!({"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}});
    let mounts = json!([
        {"name": "node", "mountPath": "/out", "subPathExpr": "disk-$(DISK)/out"},
        {"name": "node", "mountPath": "/saved", "subPath": "saved/20/out"},
    ]);
    let container = json!({"name": "t", "image": team.busybox, "command": ["sh", "-c", script], "env": [{"name": "DISK", "valueFrom": index}], "volumeMounts": mounts});
    let volume = json!({"name": "node", "hostPath": {"path": team.scratch.path("")}});
    let pod = json!({"restartPolicy": "Never", "containers": [container], "volumes": [volume]});
    let metadata = json!({"name": "old", "labels": {"paceline/inject": "enabled"}, "annotations": {"config.paceline/checkpoint-dir": "/out"}});
    let spec =
        json!({"completions": 2, "parallelism": 2, "completionMode": "Indexed", "template": {"spec": pod}});
    team.scratch.write(
        "old",
        &json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}).to_string(),
    );
    eventually(|| team.try_run("kubectl create -f old"));
}

/// The coordinator lists a job's machines only if it accepts their keys.
#[track_caller]
fn await_both_machines(chart: &Chart, team: &Space, job: &str) {
    let status = format!(
        "kubectl exec deployment/paceline-coordinator -- /coordinator status {}/{job} --json",
        team.name
    );
    chart.system.wait_for(&format!("{status} | jq -c '[.machines[].state]'"), r#"["running","running"]"#);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn syncs_a_new_master_key_and_a_new_certificate_disturb_no_job() {
    let chart = or_skip!(Chart::reserve());
    let (system, team, later) = (&chart.system, or_skip!(Space::new()), or_skip!(Space::new()));
    let values = format!(
        "--set image.repository={}/paceline,webhook.enabled=true,coordinator.resources.requests.cpu=10m",
        system.registry
    );
    let sync = |side: &str, more: &str| {
        system.run(&format!(
            "$REPOSITORY/tests/cluster/sync.sh {side} $REPOSITORY/charts/paceline {values} {more}"
        ))
    };
    let render =
        |more: &str| system.try_run(&format!("helm template $REPOSITORY/charts/paceline {values} {more}"));
    assert_eq!(render("").unwrap(), render("").unwrap());
    for typo in ["webhok", "webhook.enable", "webhook.options.hang-timout", "coordinator.resources.limit"] {
        assert_has(
            &render(&format!("--set {typo}=1")).unwrap_err(),
            &["schema", typo.rsplit('.').next().unwrap()],
        );
    }

    system.run(&format!("$REPOSITORY/tests/cluster/sync.sh client {} {values}", chart.released()));
    start_training(&team);
    await_both_machines(&chart, &team, "old");
    let admissions = chart.keep_admitting(&later);
    let (first_key, first_pod) = (secret(&team, "paceline-key"), team.pod(0));
    let master_key = secret(system, "paceline-coordinator");

    chart.provide_a_volume();
    assert_has(&sync("client", ""), &["secret \"paceline-coordinator\" deleted"]);
    assert_eq!(secret(system, "paceline-master-key"), master_key);
    let state = "kubectl get pods -l app.kubernetes.io/name -o json | jq '.items[].metadata | select(.deletionTimestamp == null).uid'
                 kubectl get mutatingwebhookconfiguration paceline -o jsonpath={.webhooks}; kubectl get secrets -o yaml";
    let before = system.run(state);
    sync("server", "");
    assert_eq!(system.run(state), before);
    await_both_machines(&chart, &team, "old");

    system.run(OWN_CERTIFICATE);
    let own = "--set webhook.existingSecret=own";
    sync("server", &format!("{own} --set-json masterKeys=[2,1]"));
    let renew_keys = chart.as_here(&guide_command("gitops", "for namespace in"));
    let renew_keys = renew_keys.replace("--all-namespaces", &format!("--namespace {}", team.name));
    system.run(&renew_keys);
    assert!(secret(&team, "paceline-key").ends_with(&format!(",previous={first_key}")));
    later.run(&job(&later, "new", json!({"paceline/inject": "enabled"})));
    await_both_machines(&chart, &team, "old");
    team.run(&format!("mv disk-1 lost; kubectl delete {}", team.pod(1)));
    team.wait_for(&format!("kubectl logs {}", team.pod(1)), "] resumed");
    let finish = |space: &Space| {
        for index in [0, 1] {
            space.run(&format!("kubectl exec {} -- touch /dev/shm/go", space.pod(index)));
        }
        space.wait_for("kubectl get jobs", "Complete ");
    };
    finish(&team);
    assert_eq!(team.run(&format!("kubectl logs {first_pod}")).matches("] resumed").count(), 2);

    let is_served = || {
        let address = "$(kubectl get service paceline-webhook -o jsonpath={.spec.clusterIP}):443";
        let served = format!(
            "{{ openssl s_client -connect {address} </dev/null || :; }} | sed -n /BEGIN.CERT/,/END.CERT/p"
        );
        system.wait_for(&served, &system.scratch.read("tls.crt"));
    };
    is_served();
    system.run(OWN_CERTIFICATE);
    // A change to a pod has the kubelet bring its Secrets up to date at once.
    system.run("kubectl annotate pods -l app.kubernetes.io/name=paceline-webhook renewed=yes");
    is_served();

    await_both_machines(&chart, &later, "new");
    sync("server", &format!("{own} --set-json masterKeys=[2]"));
    assert_has(&chart.ask(&first_key, &format!("{}/old", team.name)).unwrap_err(), &["the token is wrong"]);
    await_both_machines(&chart, &later, "new");
    let pod = later.pod(0);
    finish(&later);
    assert_eq!(later.run(&format!("kubectl logs {pod}")).matches("] rank 0 of 2").count(), 1);
    admissions();
}

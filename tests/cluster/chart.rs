//! The Helm chart and its webhook, by the commands of docs/guides/cluster.md.

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};

use super::space::Space;
use crate::harness::*;

/// The last chart that rendered its own key and certificate.
const RELEASED: &str = "c7a364a";

/// The cluster's one installation. It is removed when this is dropped.
pub struct Chart {
    pub system: Space,
    _turn: MutexGuard<'static, ()>,
}

impl Chart {
    /// With the webhook, which answers by the time that this returns. `options` go to Helm.
    pub fn install(options: &str) -> Result<Self, String> {
        let chart = Self::reserve()?;
        chart.system.run(&chart.upgrade(options));
        chart.await_webhook();
        Ok(chart)
    }

    /// Waits until no other test has the chart, and installs nothing.
    pub fn reserve() -> Result<Self, String> {
        static TURN: Mutex<()> = Mutex::new(());
        python_env("helm")?;
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Self { system: Space::on_own_node()?, _turn })
    }

    /// The guide's command, which installs too.
    pub fn upgrade(&self, options: &str) -> String {
        let command = self.as_here(&guide_command("cluster", "helm upgrade"));
        format!(
            "{command} --set trainerRuntime.enabled=false,coordinator.resources.requests.cpu=10m {options}"
        )
    }

    pub fn as_here(&self, command: &str) -> String {
        let command = command.replace("paceline-system", &self.system.name);
        command
            .replace("registry.example/team", &self.system.registry)
            .replace("charts/", "$REPOSITORY/charts/")
    }

    /// The test cluster has no StorageClass, so this makes a volume for the chart's claim.
    pub fn provide_a_volume(&self) {
        let (name, folder) = (&self.system.name, self.system.scratch.path("history"));
        self.system.run("mkdir -m 777 history");
        let claim = json!({"name": "paceline-history", "namespace": name});
        let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "8Gi"}, "hostPath": {"path": folder}, "claimRef": claim});
        self.system.create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}));
    }

    /// Unpacks the released chart, and says where.
    pub fn released(&self) -> &'static str {
        self.system.run(&format!("git -C $REPOSITORY archive {RELEASED} charts images | tar -x"));
        "./charts/paceline"
    }

    /// The API server takes a moment to learn of a webhook, and of its Service.
    pub fn await_webhook(&self) {
        eventually(|| self.system.try_run(&admission(&self.system)));
    }

    /// Tries new Jobs all the time. Calling the result ends that, and checks that each got the agent.
    pub fn keep_admitting<'a>(&self, space: &'a Space) -> impl FnOnce() + 'a {
        self.await_webhook();
        let mut trials =
            space.start(&format!("until [ -e enough ]; do {}; sleep 0.5; done", admission(space)));
        move || {
            space.scratch.open("enough");
            trials.ends(0, &[]);
        }
    }

    /// The job's status, for the holder of `key`.
    pub fn ask(&self, key: &str, job: &str) -> Result<String, String> {
        self.system.try_run(&format!("echo {key} | kubectl exec -i deployment/paceline-coordinator -- /coordinator status {job} --token-file /dev/stdin"))
    }
}

impl Drop for Chart {
    fn drop(&mut self) {
        // What a sync or a failed test has left has no release, and would be in the next test's way.
        let _ = self.system.try_run(
            "helm uninstall paceline --namespace $PACELINE_NAMESPACE || :
             kubectl delete --ignore-not-found mutatingwebhookconfiguration/paceline \
                 clusterrole{,binding}/paceline-{webhook,prepare,events} validatingadmissionpolicy{,binding}/paceline-webhook",
        );
    }
}

pub fn secret(space: &Space, name: &str) -> String {
    space.run(&format!("kubectl get secret {name} -o jsonpath={{.data.token}} | base64 -d")).trim().into()
}

/// A command that fails unless a new Job would get the agent.
fn admission(space: &Space) -> String {
    let apply = job(space, "trial", json!({"paceline/inject": "enabled"})).replace("apply", "create");
    format!("{apply} --dry-run=server -o yaml | grep PACELINE_ >/dev/null")
}

pub fn job(space: &Space, name: &str, labels: Value) -> String {
    // The launcher is for a namespace's label to take it.
    let script = "echo rank $RANK of $WORLD_SIZE; until [ -e /dev/shm/go ]; do sleep 0.1; done; exit; torchrun --nnodes 2 t.py";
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

/// Does what the Prometheus operator would with the chart's PodMonitor.
fn only_prometheus_sees_the_names_of_jobs(system: &Space, team: &Space) {
    let monitor = system.list("podmonitors --field-selector metadata.name=paceline-coordinator").remove(0);
    assert!(monitor["spec"]["namespaceSelector"].is_null(), "another team's pod could ask for the token");
    let reference = &monitor["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"];
    assert_eq!(reference["key"], "token");
    let token = secret(system, reference["name"].as_str().unwrap());
    let address =
        system.run("kubectl get service paceline-coordinator -o jsonpath={.spec.clusterIP}") + ":29411";
    let scrape =
        |token: &str| http_with(&address, "GET", "/metrics", &format!("Authorization: Bearer {token}\r\n"));
    assert_has(&scrape(&token).1, &[&format!("job_name=\"{}/j\"", team.name)]);
    assert_eq!([scrape("").0, scrape(&secret(team, "paceline-key")).0], [401; 2]);
    let list = format!(
        "echo {token} | kubectl exec -i deployment/paceline-coordinator -- /coordinator status --token-file /dev/stdin"
    );
    assert_has(&system.try_run(&list).unwrap_err(), &["only the coordinator's own token"]);
}

fn the_webhooks_account_writes_only_its_own_two_objects(system: &Space) {
    let write = |kind: &str, name: &str, annotations: Value, (field, value): (&str, Value)| {
        let metadata = json!({"name": name, "annotations": annotations});
        system.scratch.write(
            "tried",
            &json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: value}).to_string(),
        );
        system.try_run("kubectl apply --server-side --dry-run=server -f tried --as system:serviceaccount:$PACELINE_NAMESPACE:paceline-webhook")
    };
    let (account, plain) =
        (json!({"kubernetes.io/service-account.name": "default"}), || ("type", json!("Opaque")));
    write("Secret", "paceline-key", json!({}), plain()).unwrap();
    for (refused, why) in [
        (
            write(
                "Secret",
                "paceline-key",
                account.clone(),
                ("type", json!("kubernetes.io/service-account-token")),
            ),
            "only an Opaque Secret",
        ),
        (write("Secret", "paceline-key", account, plain()), "may not set annotations"),
        (write("Secret", "another", json!({}), plain()), "cannot patch"),
        (
            write("Service", "paceline-peers", json!({}), ("spec", json!({"ports": [{"port": 1}]}))),
            "only a headless Service",
        ),
    ] {
        assert_has(&refused.unwrap_err(), &[why]);
    }
    assert_eq!(system.run("kubectl get serviceaccounts,clusterrolebindings --field-selector metadata.name=paceline-prepare -o name"), "");
    system.wait_for("kubectl get pdb paceline-webhook -o jsonpath={.status.disruptionsAllowed}", "1");
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn one_installation_serves_two_teams_through_an_upgrade_and_an_outage() {
    let chart = or_skip!(Chart::reserve());
    let (system, team, other) = (&chart.system, or_skip!(Space::new()), or_skip!(Space::new()));
    define_monitoring_kinds(system);
    let as_here = |command: String| chart.as_here(&command).replace("team-a", &team.name);
    system.run(&chart.upgrade("").replace("$REPOSITORY/charts/paceline", chart.released()));
    chart.await_webhook();
    other.run(&job(&other, "j", json!({"paceline/inject": "enabled"})));
    let (master_key, admissions) = (secret(system, "paceline-coordinator"), chart.keep_admitting(&other));
    assert_has(&system.run(&chart.upgrade("--reuse-values")), &["no default StorageClass"]);
    assert_eq!(secret(system, "paceline-master-key"), master_key);
    let monitoring = system.run("kubectl get podmonitors,prometheusrules,configmaps -o json");
    assert_has(&monitoring, &["paceline-agents", "PacelineJobFailed", "paceline.json"]);

    team.run(&as_here(guide_command("cluster", "kubectl label namespace")));
    eventually(|| team.try_run(&job(&team, "j", json!({}))));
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

    only_prometheus_sees_the_names_of_jobs(system, &team);

    let key = secret(&team, "paceline-key");
    assert_has(&chart.ask(&key, &format!("{}/j", team.name)).unwrap(), &["Attempt 0 running"]);
    assert_has(&chart.ask(&key, &format!("{}/j", other.name)).unwrap_err(), &["the token is wrong"]);
    team.run("kubectl delete secret paceline-key");
    system.run(&as_here(guide_command("cluster", "kubectl exec")));
    assert_eq!(secret(&team, "paceline-key"), key);

    assert_has(
        &system.try_run(&chart.upgrade("--set-json masterKeys=[2]")).unwrap_err(),
        &["the keys in use are [1]"],
    );
    the_webhooks_account_writes_only_its_own_two_objects(system);
    system.run(
        &chart.upgrade("--set webhook.options.hang-timeout=auto,coordinator.resources.requests.cpu=20m"),
    );
    admissions();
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
    team.run("kubectl create job migration --image $BUSYBOX -- true");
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

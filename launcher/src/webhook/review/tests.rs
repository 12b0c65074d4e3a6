use serde_json::json;

use super::*;
use crate::inject::tests::variable;

fn job(label: Option<&str>, annotations: Value) -> Value {
    let pod = json!({"spec": {"containers": [{"name": "t", "command": ["torchrun", "--nnodes=2", "t.py"]}]}});
    let metadata = json!({"name": "j", "labels": {LABEL: label}, "annotations": annotations});
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"parallelism": 2, "template": pod}})
}

fn reviewed(object: &Value, old: &Value, namespace: &Value, image: &str) -> Result<Value, String> {
    let defaults = Env::from_iter([("PACELINE_AGENT_IMAGE", image), ("PACELINE_COORDINATOR", "shared")]);
    Ok(review(object, old, &Value::Null, namespace, &defaults)?.map_or(object.clone(), |it| it.workload))
}

#[test]
fn only_what_asks_for_it_is_changed() {
    let (none, labelled) = (Value::Null, json!({"metadata": {"labels": {LABEL: "enabled"}}}));
    let is_changed =
        |object: &Value, old, namespace| reviewed(object, old, namespace, "a:1").unwrap() != *object;
    let [plain, asks, declines] =
        [None, Some("enabled"), Some("disabled")].map(|label| job(label, json!({})));
    assert!(is_changed(&asks, &none, &none) && is_changed(&plain, &none, &labelled));
    assert!(!is_changed(&plain, &none, &none) && !is_changed(&declines, &none, &labelled));

    let (mut child, mut database, mut running) = (asks.clone(), plain.clone(), plain.clone());
    child.set(
        "metadata.ownerReferences",
        json!([{"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "controller": true}]),
    );
    database.set("apiVersion", "apps/v1");
    database.set("kind", "StatefulSet");
    running.set("spec.suspend", true);
    assert!(!is_changed(&child, &none, &labelled) && !is_changed(&database, &none, &labelled));
    assert!(!is_changed(&asks, &running, &labelled));
    let mut migration = plain.clone();
    migration["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["migrate"]);
    assert!(review(&migration, &none, &none, &labelled, &Env::default()).unwrap().is_none());
}

#[test]
fn a_second_pass_changes_nothing_even_after_an_upgrade() {
    let namespace = json!({"metadata": {"annotations": {"config.paceline/max-restarts": "9", "config.paceline/hang-timeout": "auto"}}});
    let asks =
        job(Some("enabled"), json!({"config.paceline/max-restarts": "1", "config.paceline/env": "A=1\nB=2"}));
    let once = reviewed(&asks, &Value::Null, &namespace, "a:1").unwrap();
    let trainer = &once.items("spec.template.spec.containers")[0];
    assert_eq!(
        ["MAX_RESTARTS", "HANG_TIMEOUT", "COORDINATOR"].map(|name| variable(trainer, name)),
        ["1", "auto", "shared"]
    );
    assert!(trainer.named("env", "B").is_some() && token::has_namespace_key(trainer));
    assert_eq!(reviewed(&once, &Value::Null, &namespace, "a:2").unwrap(), once);
    assert_eq!(reviewed(&asks, &once, &namespace, "a:2").unwrap(), once);
}

#[test]
fn new_options_reach_a_workload_only_when_its_user_changes_its_pods() {
    let once = reviewed(&job(Some("enabled"), json!({})), &Value::Null, &Value::Null, "a:1").unwrap();
    let later = json!({"metadata": {"annotations": {"config.paceline/hang-timeout": "auto", "config.paceline/shutdown-grace": "9m"}}});
    let applied = |script: &str| {
        let mut object = once.clone();
        object["spec"]["template"]["spec"]["containers"][0]["command"] =
            json!(["torchrun", "--nnodes=2", script]);
        object.set("spec.suspend", true);
        reviewed(&object, &once, &later, "a:2").unwrap()
    };
    let mut suspended = once.clone();
    suspended.set("spec.suspend", true);
    assert_eq!(applied("t.py"), suspended);
    let changed = applied("other.py");
    assert_eq!(variable(&changed.items("spec.template.spec.containers")[0], "HANG_TIMEOUT"), "auto");
}

#[test]
fn what_cannot_have_the_agent_is_refused_only_if_it_asked_for_it() {
    let labelled = json!({"metadata": {"labels": {LABEL: "enabled"}}});
    let [plain, asks] = [None, Some("enabled")].map(|label| {
        let mut object = job(label, json!({}));
        object.set(
            "spec.template.spec.containers",
            json!([{"name": "t", "command": ["torchrun", "--nnodes=2"]}, {"name": "u"}]),
        );
        review(
            &object,
            &Value::Null,
            &Value::Null,
            &labelled,
            &Env::from_iter([("PACELINE_AGENT_IMAGE", "a:1")]),
        )
        .map(|change| (change.unwrap(), object))
    });
    let (change, object) = plain.unwrap();
    assert!(change.workload["spec"] == object["spec"] && change.warnings[0].contains("without the agent"));
    assert!(asks.err().unwrap().contains("paceline/inject=disabled"));
}

#[test]
fn what_has_the_agent_already_gets_only_the_namespaces_options_that_it_lacks() {
    let options = json!({"config.paceline/max-restarts": "9", "config.paceline/notify-secret": "slack"});
    let namespace = json!({"metadata": {"labels": {LABEL: "enabled"}, "annotations": options}});
    let own = read_options(&flags([("max-restarts", "1"), ("agent-image", "a:1")]).unwrap(), &Env::default())
        .unwrap();
    let made = injected(&job(None, json!({})), &own).unwrap().workload;
    let mut admitted = reviewed(&made, &Value::Null, &namespace, "a:2").unwrap();
    let env = admitted["spec"]["template"]["spec"]["containers"][0]["env"].as_array_mut().unwrap();
    let notify = env.remove(env.iter().position(|it| it["name"] == "PACELINE_NOTIFY").unwrap());
    assert_eq!((notify.text("valueFrom.secretKeyRef.name"), admitted), ("slack", made));
}

#[test]
fn a_mistyped_label_refuses_a_workload_and_only_warns_in_a_namespace() {
    let (none, defaults) = (Value::Null, Env::default());
    let refusal = review(&job(Some("true"), json!({})), &none, &none, &none, &defaults).err().unwrap();
    assert_eq!(refusal, "its label paceline/inject is `true`, but must be `enabled` or `disabled`");

    let (plain, namespace) = (job(None, json!({})), json!({"metadata": {"labels": {LABEL: "yes"}}}));
    let change = review(&plain, &none, &none, &namespace, &defaults).unwrap().unwrap();
    assert!(
        change.workload["spec"] == plain["spec"]
            && change.warnings[0].contains("namespace's label paceline/inject is `yes`")
    );
}

#[test]
fn a_cron_jobs_next_run_follows_its_label_and_todays_image() {
    let (none, spec) = (Value::Null, job(None, json!({}))["spec"].take());
    let cron = |label: &str| {
        let metadata = json!({"name": "c", "labels": {LABEL: label}});
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": metadata, "spec": {"jobTemplate": {"spec": spec}}})
    };
    let image_of_a_run = |cron: &Value| {
        let mut run =
            json!({"apiVersion": "batch/v1", "kind": "Job", "spec": cron.at("spec.jobTemplate.spec")});
        run.set("metadata", json!({"name": "c-1", "labels": cron.at(JOBS_LABELS)}));
        let labelled = json!({"metadata": {"labels": {LABEL: "enabled"}}});
        let change = review(&run, &none, cron, &labelled, &Env::from_iter([("PACELINE_AGENT_IMAGE", "a:2")]));
        inject::agent_image(&change.unwrap().map_or(run, |it| it.workload)).map(String::from)
    };
    let marked = reviewed(&cron("enabled"), &none, &none, "a:1").unwrap();
    // As the webhook of the release left a CronJob.
    let options = options(&none, &none, &none, &Env::from_iter([("PACELINE_AGENT_IMAGE", "a:1")])).unwrap();
    let mut injected = injected(&cron("enabled"), &options).unwrap().workload;
    injected.delete("metadata.annotations");
    for mut stored in [marked, injected] {
        assert_eq!(image_of_a_run(&stored).as_deref(), Some("a:2"));
        let old = stored.clone();
        stored.set("metadata.labels", json!({LABEL: "disabled"}));
        let opted_out = reviewed(&stored, &old, &none, "a:2").unwrap();
        assert!(!opted_out["spec"].to_string().to_lowercase().contains("paceline"));
        assert_eq!([image_of_a_run(&stored), image_of_a_run(&opted_out)], [None, None]);
    }
}

#[test]
fn a_job_that_has_begun_keeps_the_agent_and_a_stateful_set_can_drop_it() {
    let (none, labelled) = (Value::Null, json!({"metadata": {"labels": {LABEL: "enabled"}}}));
    let plain = job(None, json!({}));
    let running = reviewed(&plain, &none, &labelled, "a:1").unwrap();
    assert_eq!(reviewed(&plain, &running, &none, "a:2").unwrap()["spec"], running["spec"]);

    let mut set = job(Some("enabled"), json!({}));
    (set["apiVersion"], set["kind"], set["spec"]["replicas"]) =
        (json!("apps/v1"), json!("StatefulSet"), json!(2));
    let old = reviewed(&set, &none, &none, "a:1").unwrap();
    let mut new = old.clone();
    new.set("metadata.labels", json!({LABEL: "disabled"}));
    let opted_out = reviewed(&new, &old, &none, "a:1").unwrap();
    assert_eq!(opted_out["spec"]["template"], set["spec"]["template"]);
    assert_eq!(opted_out["spec"]["serviceName"], old["spec"]["serviceName"]);
    set.set("metadata.labels", json!({LABEL: "disabled"}));
    assert_eq!(reviewed(&set, &opted_out, &none, "a:1").unwrap()["spec"]["podManagementPolicy"], "Parallel");
    set.set("metadata.labels", json!({LABEL: "enabled"}));
    assert_eq!(reviewed(&set, &opted_out, &none, "a:1").unwrap()["spec"], old["spec"]);
    set.set("spec.replicas", 0);
    assert_eq!(reviewed(&set, &old, &none, "a:1").unwrap()["spec"]["template"], old["spec"]["template"]);

    // The release's webhook left no mark on one with a Service of its own.
    let mut released = old.clone();
    released.delete("metadata.annotations");
    released.delete("spec.template.metadata.labels");
    new = released.clone();
    new.set("metadata.labels", json!({LABEL: "disabled"}));
    set.set("spec.template.spec.restartPolicy", "Always");
    assert_eq!(reviewed(&new, &released, &none, "a:1").unwrap()["spec"]["template"], set["spec"]["template"]);
}

#[test]
fn a_tfjob_can_be_applied_again() {
    let (none, pod) =
        (Value::Null, json!({"spec": {"containers": [{"name": "tensorflow", "command": ["x"]}]}}));
    let mut plain = job(Some("enabled"), json!({}));
    (plain["apiVersion"], plain["kind"]) = (json!("kubeflow.org/v1"), json!("TFJob"));
    plain["spec"] = json!({"tfReplicaSpecs": {"Worker": {"replicas": 2, "template": pod}}});
    let old = reviewed(&plain, &none, &none, "a:1").unwrap();
    let (mut applied, path) = (old.clone(), "spec.tfReplicaSpecs.Worker.template.spec.containers");
    applied.set(path, plain.at(path).clone());
    assert_eq!(reviewed(&applied, &old, &none, "a:1").unwrap()["spec"], old["spec"]);
}

#[test]
fn a_wrong_annotation_is_refused_by_name() {
    for (name, value, words) in [
        ("max-restart", "1", "names no option"),
        ("max-restarts", "x", "--max-restarts is"),
        ("notify", "http://h", "a Secret"),
    ] {
        let asks = job(Some("enabled"), json!({format!("{OPTION}{name}"): value}));
        assert!(reviewed(&asks, &Value::Null, &Value::Null, "a:1").unwrap_err().contains(words), "{name}");
    }
}

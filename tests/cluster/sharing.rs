//! Jobs on a cluster that strangers and ordinary workloads use too.

use serde_json::{Value, json};

use super::chart::Chart;
use super::space::Space;
use crate::harness::*;

const WAITS: &str = "echo rank $RANK of $WORLD_SIZE; until [ -e /dev/shm/go ]; do sleep 0.1; done";

/// `spec` and `pod` have further fields.
fn job(space: &Space, name: &str, script: &str, mut spec: Value, mut pod: Value) -> Value {
    pod["containers"] = json!([{"name": "t", "image": space.busybox, "command": ["sh", "-c", script]}]);
    pod["restartPolicy"] = "Never".into();
    spec["template"] = json!({"spec": pod});
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})
}

fn write(space: &Space, object: &Value) {
    space.scratch.write(object["metadata"]["name"].as_str().unwrap(), &object.to_string());
}

fn two() -> Value {
    json!({"completions": 2, "parallelism": 2})
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn an_injected_job_is_closed_to_strangers_and_to_its_own_copy() {
    let (team, other) = (or_skip!(Space::new()), or_skip!(Space::new()));
    write(&team, &job(&team, "j", WAITS, two(), json!({})));
    team.run(
        "paceline inject -f j > injected; paceline inject -f j | cmp - injected; kubectl apply -f injected",
    );
    team.wait_for("paceline status j", "Attempt 0 running");

    let leader = format!("j-0.j-peers.{}.svc", team.name);
    for (name, command) in [
        ("reader", format!("/coordinator status j --coordinator {leader}")),
        (
            "intruder",
            format!("/agent run --job j --machines 2 --machine-id 1 --leader {leader} -- /agent --version"),
        ),
    ] {
        other.run(&format!(
            "kubectl run {name} --image $PACELINE_AGENT_IMAGE --restart Never --command -- {command}"
        ));
        other.wait_for(&format!("kubectl logs {name}"), "it needs a token");
    }
    team.run("jq '.items[0] | .metadata.name = \"j2\"' injected | kubectl create -f -");
    assert_has(&team.wait_for("paceline status j2", "Attempt 0 running"), &["j2"]);
    assert_has(&team.run("paceline status j --json"), &["\"job\": \"j\"", "\"restarts\": 0"]);
    assert_eq!(team.list("pods").len(), 4);

    let back = "kubectl get job j -o json | paceline uninject -f - | jq -c .spec.template.spec";
    assert!(!team.run(back).to_lowercase().contains("paceline"));
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn inject_keeps_a_jobs_own_limits_and_takes_no_port_of_the_node() {
    let space = or_skip!(Space::new());
    let rule = json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [42]}}]});
    let cases = [
        ("none", json!({"backoffLimit": 0}), 1),
        ("one", json!({"backoffLimit": 1}), 2),
        ("rule", json!({"podFailurePolicy": rule}), 1),
    ];
    for (name, spec, _) in cases.clone() {
        write(&space, &job(&space, name, "echo it runs >&2; exit 42", spec, json!({})));
    }
    write(&space, &job(&space, "none", "echo it runs >&2; exit 134", cases[0].1.clone(), json!({})));
    for name in ["host-a", "host-b"] {
        write(&space, &job(&space, name, WAITS, two(), json!({"hostNetwork": true})));
    }
    space.run(
        "for name in none one rule host-a host-b; do paceline inject -f $name | kubectl apply -f -; done",
    );
    for (name, _, runs) in cases {
        space.wait_for(&format!("kubectl get job {name}"), "Failed ");
        let log = space.run(&format!("kubectl logs -l job-name={name} --tail -1"));
        assert_eq!(log.matches("[trainer 0] it runs").count(), runs, "{log}");
    }
    for name in ["host-a", "host-b"] {
        space.wait_for(&format!("paceline status {name}"), "Attempt 0 running");
    }
}

/// None of these is training. One is a Helm hook, and one a CronJob's run.
fn run_ordinary_workloads(space: &Space) {
    let rule = json!({"rules": [{"action": "FailJob", "onExitCodes": {"operator": "In", "values": [3]}}]});
    let shards =
        json!({"completionMode": "Indexed", "completions": 3, "parallelism": 3, "backoffLimitPerIndex": 0});
    let mut waves = shards.clone();
    waves["parallelism"] = 2.into();
    for (name, script, spec, pod) in [
        ("migrate", "echo applying; exit 1", json!({"backoffLimit": 0}), json!({})),
        ("rule", "exit 3", json!({"podFailurePolicy": rule}), json!({})),
        ("json", "echo '{\"rows\": 3}'", json!({}), json!({})),
        ("queue", "echo done", json!({"completions": 3, "parallelism": 2}), json!({})),
        ("drain", "echo empty", json!({"parallelism": 2}), json!({})),
        ("shards", "echo $JOB_COMPLETION_INDEX; [ $JOB_COMPLETION_INDEX != 1 ]", shards, json!({})),
        ("waves", "echo $JOB_COMPLETION_INDEX", waves, json!({})),
        ("host", "echo up", two(), json!({"hostNetwork": true})),
        ("mention", "echo pip install deepspeed torchrun", json!({}), json!({})),
        ("held", "true", json!({"suspend": true}), json!({})),
    ] {
        write(space, &job(space, name, script, spec, pod));
        assert_eq!(
            space.run(&format!("kubectl create -f {name} 2>&1")),
            format!("job.batch/{name} created\n")
        );
    }
    let mut hook = job(space, "hook", "echo hooked; exit 1", json!({"backoffLimit": 0}), json!({}));
    hook["metadata"]["annotations"] = json!({"helm.sh/hook": "pre-install"});
    space.scratch.write("app/Chart.yaml", "{apiVersion: v2, name: app, version: 1.0.0}");
    space.scratch.write("app/templates/hook.yaml", &hook.to_string());
    space.try_run("helm install app ./app --namespace $PACELINE_NAMESPACE").unwrap_err();
    space.run(
        "kubectl create cronjob backup --image $BUSYBOX --schedule @yearly -- echo saved
         kubectl create job nightly --from cronjob/backup",
    );
}

/// What each Job was told to do, how it ended, and what its pods printed.
fn outcomes(space: &Space) -> Vec<Value> {
    let has_ended = |job: &Value| {
        let mut conditions = job["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|it| ["Complete", "Failed", "Suspended"].iter().any(|kind| it["type"] == *kind))
    };
    until("the Jobs end", || space.list("jobs").iter().all(has_ended));
    let outcome = |mut job: Value| {
        let name = job["metadata"]["name"].take();
        let log = space.run(&format!("kubectl logs -l job-name={name} --tail -1 | sort"));
        // Those two have the Job's own id.
        let _ = (job["spec"]["selector"].take(), job["spec"]["template"]["metadata"].take());
        json!([name, job["spec"], job["status"]["succeeded"], job["status"]["failed"], log])
    };
    space.list("jobs").into_iter().map(outcome).collect()
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_namespaces_label_takes_only_training_and_there_is_a_way_out() {
    let (labelled, plain) = (or_skip!(Space::new()), or_skip!(Space::new()));
    let chart = or_skip!(Chart::install(""));
    labelled.run("kubectl label namespace $PACELINE_NAMESPACE paceline/inject=enabled");
    let mut training = job(&labelled, "training", "torchrun --nnodes 2 t.py", two(), json!({}));
    (training["spec"]["suspend"], training["spec"]["backoffLimit"]) = (true.into(), 0.into());
    write(&labelled, &training);
    labelled.wait_for("kubectl create -f training --dry-run=server -o json", "/paceline/agent");

    [&labelled, &plain].into_iter().for_each(run_ordinary_workloads);
    let (with, without) = (outcomes(&labelled), outcomes(&plain));
    assert_eq!((with.len(), &with), (12, &without));
    assert_eq!(
        labelled.run("kubectl get services,secrets -o name"),
        plain.run("kubectl get services,secrets -o name")
    );

    let mut cron = json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "cron"}});
    cron["spec"] = json!({"schedule": "@yearly", "jobTemplate": {"spec": training["spec"]}});
    write(&labelled, &cron);
    let next_run =
        |space: &Space| space.run("kubectl create job next --from cronjob/cron --dry-run=server -o json");
    let has_agent = |space: &Space| next_run(space).to_lowercase().contains("paceline_");
    labelled.run("kubectl apply -f cron; kubectl apply -f training");
    assert!(has_agent(&labelled));
    labelled.run("kubectl label cronjob cron paceline/inject=disabled");
    assert!(!has_agent(&labelled) && !next_run(&labelled).contains("Probe"));
    write(&plain, &cron);
    plain.run("kubectl apply -f cron; kubectl label cronjob cron paceline/inject=enabled");
    assert!(has_agent(&plain));
    plain.run(&format!(
        "kubectl set env deployment/paceline-webhook -n {} PACELINE_AGENT_IMAGE=upgraded",
        chart.system.name
    ));
    eventually(|| {
        plain.try_run("kubectl create job next --from cronjob/cron --dry-run=server -o json | grep upgraded")
    });
    plain.wait_for("kubectl label cronjob cron paceline/inject-", "cron");
    assert!(!next_run(&plain).contains("paceline/"));

    // The webhook of the release put the agent into the CronJob itself.
    plain.run(
        "kubectl delete cronjob cron
         jq '.spec.jobTemplate.spec.template.spec.subdomain = \"paceline-peers\"' cron | paceline inject -f - |
         jq '.items[0] | del(.metadata.annotations)' | kubectl create -f -",
    );
    assert!(has_agent(&plain));
    plain.wait_for("kubectl label cronjob cron paceline/inject=disabled --overwrite", "cron");
    assert!(!has_agent(&plain) && !next_run(&plain).contains("Probe"));

    // A copy in a namespace that has had no job needs the key too, and a quota may leave no room for that.
    let third = or_skip!(Space::new());
    write(&third, &training);
    third.run("kubectl label namespace $PACELINE_NAMESPACE paceline/inject=enabled; kubectl create quota q --hard secrets=0");
    third.wait_for("kubectl get quota q -o jsonpath={.status.used}", "secrets");
    third.wait_for(
        "kubectl create -f training 2>&1; kubectl delete job training",
        "it runs without the agent",
    );
    third.run(&format!(
        "kubectl delete quota q; command kubectl get job training -n {} -o json |
         jq 'del(.spec.selector, .spec.template.metadata.labels[\"controller-uid\", \"batch.kubernetes.io/controller-uid\"],
                 .metadata[\"namespace\", \"uid\", \"resourceVersion\", \"labels\"], .status)' > copy",
        labelled.name
    ));
    eventually(|| {
        third.try_run("kubectl create -f copy; kubectl get secret/paceline-key service/paceline-peers")
    });

    let spec = || labelled.run("kubectl get job training -o jsonpath={.spec}");
    let before = spec();
    labelled.run("kubectl label namespace $PACELINE_NAMESPACE paceline/inject-");
    labelled.wait_for("kubectl apply -f training", "training");
    assert!(before.contains("PACELINE_MAX_ERRORS") && spec() == before);
}

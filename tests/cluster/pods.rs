//! The agent in real pods, with shell commands for trainers.

use serde_json::{Value, json};

use super::space::Space;
use super::tfjob_operator::Operator;
use crate::harness::*;

/// It ends when the test makes this file in its pod.
const UNTIL_TOLD: &str = "echo rank $RANK of $WORLD_SIZE; until [ -e /dev/shm/go ]; do sleep 0.1; done";

fn job_of(space: &Space, machines: u32, pod: Value) {
    let spec = json!({"completions": machines, "parallelism": machines, "template": {"spec": pod}});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": spec});
    space.scratch.write("job.json", &job.to_string());
}

fn ending(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]["state"]["terminated"]
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn an_injected_pod_runs_as_anyone_on_a_read_only_root_with_an_old_glibc() {
    let space = or_skip!(Space::on_own_node());
    space.run(&format!(
        "kubectl label namespace {} pod-security.kubernetes.io/enforce=restricted",
        space.name
    ));
    let limits = json!({"readOnlyRootFilesystem": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let container = json!({"name": "t", "image": "localhost/old-glibc:test", "command": ["sh", "-c", UNTIL_TOLD], "securityContext": limits});
    let user = json!({"runAsUser": 4242, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
    job_of(&space, 2, json!({"securityContext": user, "containers": [container]}));
    assert_has(&space.run("paceline inject -f job.json | kubectl apply -f -"), &["job.batch/j created"]);

    space.wait_for(&format!("kubectl exec {} -- agent status", space.pod(1)), "Attempt 0 running");
    let status: Value = serde_json::from_str(&space.run("paceline status j --json")).unwrap();
    assert_eq!((&status["job"], &status["size"]), (&json!("j"), &json!(2)));
    assert_has(
        &space.run(&format!("kubectl exec {} -- wget -qO- localhost:29411/metrics", space.pod(0))),
        &["paceline_job_phase"],
    );
    assert_has(
        &space.run("paceline inject -f job.json | paceline inject -f - | kubectl diff -f - && echo same"),
        &["same"],
    );
    // `up` did not make it.
    space.start("paceline down --name j").ends(0, &["there is nothing that `up` made"]);
    for index in [1, 0] {
        space.run(&format!("kubectl exec {} -- touch /dev/shm/go", space.pod(index)));
    }
    space.wait_for("kubectl get job j", "Complete ");
    assert_has(&space.run("paceline status j"), &["succeeded", "exited 0"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_final_failure_is_in_the_pods_status_and_is_not_retried() {
    let space = or_skip!(Space::new());
    let script = "if [ $RANK = 1 ]; then echo no data here >&2; exit 7; fi; sleep 600";
    let log = space
        .start(&format!(
            "paceline up --follow --name j --image $BUSYBOX --machines 2 --max-restarts 1 -- sh -c '{script}'"
        ))
        .ends(
            7,
            &[
                "j-1 [trainer 1] no data here",
                "error: Job j failed",
                "machine 1, trainer rank 1: exited with code 7",
            ],
        );
    assert!(!log.contains("attempt 2 starts"), "{log}");
    assert_has(&space.run("kubectl get job j -o json"), &["\"reason\": \"PodFailurePolicy\""]);
    assert_eq!(space.list("events --field-selector reason=SuccessfulCreate").len(), 2);
    let pods = space.list("pods");
    let failed = pods.iter().map(ending).find(|ending| ending["exitCode"] == 7).unwrap();
    assert_has(failed["message"].as_str().unwrap(), &["trainer rank 1: exited with code 7", "no data here"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn an_out_of_memory_kill_is_named() {
    // Under cgroup v2 the kubelet has the whole container killed, the agent too.
    let space = or_skip!(Space::on_own_node());
    space
        .start("paceline up --follow --name j --image $BUSYBOX --memory 64Mi --max-restarts 0 -- awk 'BEGIN { s = \"x\"; while (1) s = s s }'")
        .ends(1, &["error: Job j failed", "the pod is out of memory"]);
    assert_has(ending(&space.list("pods")[0])["message"].as_str().unwrap(), &["the pod is out of memory"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_sidecar_gives_another_container_its_variables() {
    let space = or_skip!(Space::new());
    let shared = json!([{"name": "shared", "mountPath": "/shared"}]);
    let sidecar = json!({
        "name": "agent", "image": space.agent_image(), "restartPolicy": "Always", "volumeMounts": shared,
        "args": ["sidecar", "--out", "/shared", "--machines", "2", "--servers", "1"],
    });
    let script = format!(
        "until [ -e /shared/env.sh ]; do sleep 0.1; done; . /shared/env.sh; cat $DGL_IP_CONFIG; echo machine $MACHINE_ID; {UNTIL_TOLD}"
    );
    let trainer =
        json!({"name": "t", "image": space.busybox, "command": ["sh", "-c", script], "volumeMounts": shared});
    let pod = json!({
        "restartPolicy": "Never", "subdomain": "peers", "initContainers": [sidecar], "containers": [trainer],
        "volumes": [{"name": "shared", "emptyDir": {}}],
    });
    let service =
        json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"job-name": "j"}});
    space.create(
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "peers"}, "spec": service}),
    );
    let spec =
        json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": {"spec": pod}});
    space.create(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": spec}));

    let pods = [0, 1].map(|index| space.pod(index));
    let ip_config = pods
        .clone()
        .map(|pod| space.run(&format!("kubectl get {pod} -o jsonpath='{{.status.podIP}} 30050'")))
        .join("\n");
    for (index, pod) in pods.iter().enumerate() {
        assert_has(
            &space.wait_for(&format!("kubectl logs {pod} -c t"), &format!("machine {index}")),
            &[&ip_config],
        );
    }
    assert_has(
        &space.run(&format!("kubectl exec {} -c agent -- /agent status --json", pods[1])),
        &["\"phase\": \"running\""],
    );
    pods.iter().for_each(|pod| _ = space.run(&format!("kubectl exec {pod} -c t -- touch /dev/shm/go")));
    space.wait_for("kubectl get job j", "Complete ");
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn rolling_the_standalone_coordinator_disturbs_no_trainer() {
    let space = or_skip!(Space::new());
    space.run(
        "echo key > key; kubectl create secret generic paceline-coordinator --from-file token=key
         sed \"s|registry.example/paceline:.*|$PACELINE_AGENT_IMAGE|\" $REPOSITORY/images/coordinator.yaml | kubectl apply -f -",
    );
    let mut up = space.start(&format!(
        "PACELINE_TOKEN=$(coordinator token $PACELINE_NAMESPACE/j --token-file key) \
         paceline up --follow --name j --image $BUSYBOX --machines 2 --coordinator paceline-coordinator -- sh -c '{UNTIL_TOLD}'"
    ));
    up.wait_for_times(" of 2\n", 2);
    let coordinators =
        || space.run("kubectl get pods -l app.kubernetes.io/name=paceline-coordinator -o name");
    let old = coordinators();
    space.run("kubectl rollout restart deployment/paceline-coordinator; kubectl rollout status deployment/paceline-coordinator");
    assert_ne!(coordinators(), old);
    space.wait_for("paceline status j --json | grep -c '\"address\": \"[0-9]'", "2");
    for index in [0, 1] {
        space.run(&format!("kubectl exec {} -- touch /dev/shm/go", space.pod(index)));
    }
    let log = up.ends(0, &[&format!("job {}/j", space.name), "Job j succeeded"]);
    assert_eq!(log.matches("] rank ").count(), 2, "{log}");
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_stateful_set_of_scratch_images_parks_after_its_verdict() {
    let space = or_skip!(Space::new());
    let container = json!({"name": "t", "image": space.agent_image(), "command": ["agent", "--version"]});
    let template = json!({"metadata": {"labels": {"app": "s"}}, "spec": {"containers": [container]}});
    let spec = json!({"replicas": 2, "ordinals": {"start": 3}, "selector": {"matchLabels": {"app": "s"}}, "template": template});
    space.scratch.write(
        "set.json",
        &json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "s"}, "spec": spec})
            .to_string(),
    );
    space
        .start("paceline up --follow -f set.json")
        .ends(0, &["s-4 [trainer 1] agent ", "StatefulSet s succeeded"]);
    assert_eq!(space.list("pods --field-selector status.phase=Running").len(), 2);
    space.run("paceline down -f set.json");
    assert_eq!(space.run("kubectl get statefulsets,pods,services,secrets -o name"), "");
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn following_shows_the_log_of_a_pod_that_is_still_starting_at_the_verdict() {
    let space = or_skip!(Space::new());
    // The kubelet calls a container running only once this has ended.
    let late = json!({"postStart": {"exec": {"command": ["sh", "-c", "[ $HOSTNAME = s-0 ] || sleep 5"]}}});
    let container =
        json!({"name": "t", "image": space.busybox, "command": ["echo", "done"], "lifecycle": late});
    let template = json!({"metadata": {"labels": {"app": "s"}}, "spec": {"containers": [container]}});
    let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": "s"}}, "template": template});
    let set =
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "s"}, "spec": spec});
    space.scratch.write("set.json", &set.to_string());
    space.start("paceline up --follow -f set.json").ends(0, &["s-1 [trainer 1] done"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_tfjob_of_only_ps_succeeds_through_a_lost_pod() {
    let space = or_skip!(Space::on_own_node());
    let operator = Operator::install(&space);
    let script =
        "echo rank $RANK of $WORLD_SIZE in $PACELINE_ATTEMPT; [ $PACELINE_ATTEMPT = 1 ] || sleep 600";
    let template = json!({"spec": {"containers": [{"name": "tensorflow", "image": space.busybox, "command": ["sh", "-c", script]}]}});
    let spec = json!({"tfReplicaSpecs": {"PS": {"replicas": 2, "template": template}}});
    space.scratch.write(
        "job.json",
        &json!({"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": "j"}, "spec": spec})
            .to_string(),
    );
    let mut up = space.start("paceline up --follow -f job.json");
    operator.run_until(|| up.log().contains("rank 1 of 2 in 0"));
    // The pod fails with 143, and only the ExitCode policy has it replaced.
    let _ = space.try_run("kubectl exec j-worker-1 -- kill 1");
    operator.run_until(|| up.has_exited());
    up.ends(0, &["platform TFJob", "j-worker-1 [trainer 1] rank 1 of 2 in 1", "TFJob j succeeded"]);
    assert_eq!(space.list("events --field-selector reason=Scheduled").len(), 3);
    space.run("paceline down --name j");
    assert_eq!(space.run("kubectl get tfjobs,pods,secrets -o name"), "");
}

//! `up`, `down` and `reload`.

use serde_json::json;

use super::space::Space;
use crate::harness::*;

const EVERYTHING: &str = "kubectl get all,secrets,configmaps,endpointslices,networkpolicies,persistentvolumeclaims -o name | grep -v kube-root-ca || :";

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn each_target_comes_and_goes_alone_and_down_leaves_nothing() {
    let (space, other) = (or_skip!(Space::on_own_node()), or_skip!(Space::new()));
    // Two contexts with a namespace each stand for two clusters.
    space.run(&format!(
        "cp $KUBECONFIG config; export KUBECONFIG=config; command kubectl config set-context test --namespace {}
         command kubectl config set-context far-gpus --cluster test --user admin --namespace {}
         mkdir -p code base; printf '#!/bin/sh\\necho \"$@\"; exec httpd -f -p 6006\\n' > base/tensorboard; chmod +x base/tensorboard
         cp /bin/busybox base; for name in sh httpd sleep cat; do ln -s busybox base/$name; done
         printf 'FROM scratch\\nCOPY . /bin/\\n' > base/Dockerfile; $BUILDER build -t {2}/base:1 base; $BUILDER push {2}/base:1",
        space.name, other.name, space.registry
    ));
    let launch = |action: &str| {
        space.start(&format!(
            "unset PACELINE_NAMESPACE; paceline --kubeconfig config --name=j --image={0}/code --build=code --base_image={0}/base:1 \
             --extra_envs=WORD=built --decoder_cell=gpus --decoder-command 'sleep 600' --logdir=/logs --tensorboard-image {0}/base:1 \
             {action} -- sh -c 'echo $WORD $(cat version); trap \"sleep 2; exit\" TERM; sleep 600 & wait'",
            space.registry
        ))
    };
    launch("--base_image=localhost:1/absent:1 up")
        .ends(1, &["build` failed", "the cluster was left as it was"]);
    assert_eq!(space.run(EVERYTHING), "");

    space.scratch.write("code/version", "first");
    launch("up").ends(
        0,
        &["made Secret j-agent-token", "kubectl port-forward service/j-tensorboard", "all pods have started"],
    );
    space.wait_for("kubectl logs job/j", "built first");
    space.wait_for("kubectl logs deployment/j-tensorboard", "--logdir=/logs");
    assert_eq!(other.run("kubectl get jobs -o name"), "job.batch/j-decoder\n");
    launch("up trainer").ends(1, &["already up", "`paceline reload`"]);

    let old = space.pod(0);
    launch("--label 'not a label=x' reload trainer").ends(2, &["--label is"]);
    launch("--label a=/ reload trainer").ends(1, &["Invalid value"]);
    assert_eq!(space.pod(0), old);
    space.scratch.write("code/version", "second");
    launch("reload trainer --wait 0s").ends(0, &["deleting Job j", "made Job j"]);
    assert!(!space.run(EVERYTHING).contains(&old));
    space.wait_for("kubectl logs job/j", "built second");

    launch("down trainer decoder").ends(0, &["deleting Job j-decoder"]);
    let left = space.run(EVERYTHING);
    assert!(
        left.contains("pod/j-tensorboard") && left.lines().all(|line| line.contains("tensorboard")),
        "{left}"
    );
    launch("down").ends(0, &["deleting Deployment j-tensorboard"]);
    assert_eq!(space.run(EVERYTHING) + &other.run(EVERYTHING), "");
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn down_spares_data_and_what_was_there_before() {
    let space = or_skip!(Space::new());
    space.run("kubectl create configmap theirs --from-literal a=old; kubectl create job taken --image $BUSYBOX -- true");
    let object = |api, kind, name, spec| json!({"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec});
    let pod = json!({"spec": {"containers": [{"name": "t", "image": space.busybox, "command": ["true"]}]}});
    let items = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "theirs"}, "data": {"a": "b"}},
        object("networking.k8s.io/v1", "NetworkPolicy", "ours", json!({"podSelector": {}})),
        object("v1", "PersistentVolumeClaim", "data", json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1Mi"}}})),
        object("batch/v1", "Job", "j", json!({"template": pod})),
    ]);
    let list = json!({"kind": "List", "items": items}).to_string();
    space.scratch.write("all.json", &list);
    space.scratch.write("typo.json", &list.replace("\"template\"", "\"activeDeadline\":1,\"template\""));
    space.start("paceline up -f typo.json").ends(1, &["unknown field \"spec.activeDeadline\""]);
    space.start("paceline up --name taken --image i -- x").ends(1, &["`up` did not make it"]);
    assert_eq!(space.run("kubectl get secrets,networkpolicies -o name"), "");

    space
        .start("paceline up --follow -f all.json")
        .ends(0, &["using ConfigMap theirs", "made NetworkPolicy ours"]);
    assert_eq!(space.run("kubectl get configmap theirs -o jsonpath={.data.a}"), "b");
    space.start("paceline up -f all.json --name other").ends(2, &["the manifest has Job j"]);
    space.run("paceline down --name j; paceline down --name taken");
    let left = space.run(&format!("({EVERYTHING}) | grep -v pod/taken"));
    assert_eq!(left, "job.batch/taken\nconfigmap/theirs\npersistentvolumeclaim/data\n");

    // Once a second job uses what the first made, neither deletes it.
    space.scratch.write("many.json", &list.replace("\"name\":\"j\"", "\"generateName\":\"j-\""));
    space.run(
        "paceline up -f many.json --name one; paceline up -f many.json --name two; paceline down --name one",
    );
    assert_eq!(space.run("kubectl get networkpolicies,jobs -o name | cut -d/ -f2"), "ours\ntaken\ntwo\n");
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn up_says_why_a_pod_does_not_start() {
    let space = or_skip!(Space::new());
    let cases = [
        ("--image $BUSYBOX --cpu 9000", "Insufficient cpu"),
        ("--image $BUSYBOX --volume absent:/data", "persistentvolumeclaim \"absent\" not found"),
        ("--image $BUSYBOX --service-account nobody", "serviceaccount \"nobody\" not found"),
        ("--image $BUSYBOX --token-secret absent", "secret \"absent\" not found"),
        ("--image ${PACELINE_AGENT_IMAGE}-absent", "pending: container trainer: "),
    ];
    let started = (0..).zip(cases).map(|(index, (options, why))| {
        (space.start(&format!("exec paceline up --name j{index} {options} -- true")), why)
    });
    started.collect::<Vec<_>>().into_iter().for_each(|(mut up, why)| _ = up.wait_for(why));
    space.start("paceline status j0").ends(1, &["no agent of j0 is running", "Insufficient cpu"]);
    space
        .start("paceline up --name late --image $BUSYBOX --cpu 9000 --wait 1s -- true")
        .ends(124, &["0 of the 1 pods of Job late"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn the_pipeline_step_launches_from_a_pod_with_only_its_role() {
    let space = or_skip!(Space::new());
    space.run("kubectl create serviceaccount pipeline-runner; kubectl apply -f $REPOSITORY/examples/kubernetes/pipeline/role.yaml");
    let component = space.run(
        "(echo 'kind: Component'; echo 'apiVersion: v1'; cat $REPOSITORY/examples/kubernetes/pipeline/component.yaml) |
         sed \"s|registry.example/paceline:[0-9.]*|$PACELINE_AGENT_IMAGE|\" | kubectl label --local -f - a=b -o json",
    );
    let mut step =
        serde_json::from_str::<serde_json::Value>(&component).unwrap()["implementation"]["container"].take();
    let inputs = json!({"name": "j", "image": space.busybox, "machines": "2", "gpus": "0", "procs": "auto", "script": "echo rank $RANK"});
    // No optional input is given.
    step["args"].as_array_mut().unwrap().retain(|word| word["if"].is_null());
    for word in step["args"].as_array_mut().unwrap().iter_mut().filter(|word| word.is_object()) {
        *word = inputs[word["inputValue"].as_str().unwrap()].clone();
    }
    step["name"] = "main".into();
    // The second is the step's retry.
    for (name, says) in [("first", "nothing that `up` made"), ("second", "deleting Job j")] {
        let spec =
            json!({"serviceAccountName": "pipeline-runner", "restartPolicy": "Never", "containers": [step]});
        space.create(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}));
        assert_has(
            &space.wait_for(&format!("kubectl logs {name}"), "Job j succeeded"),
            &["j-1 [trainer 1] rank 1", says],
        );
    }
}

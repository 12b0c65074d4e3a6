//! `status`, `list` and `logs`, and what is left of a job.

use serde_json::{Value, json};

use super::space::Space;
use crate::harness::*;

fn json_of(space: &Space, command: &str) -> Value {
    serde_json::from_str(&space.run(&format!("paceline {command} --json || :"))).unwrap()
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_jobs_result_and_logs_can_be_read_while_it_runs_and_after_it() {
    let space = or_skip!(Space::new());
    let script = "echo step 4$PACELINE_ATTEMPT of rank $RANK; [ $RANK = 0 ] && sleep 600; \
                  until [ $PACELINE_ATTEMPT = 0 -o -e /dev/shm/go ]; do sleep 0.1; done; exit 7";
    let mut up = space.start(&format!(
        r"paceline up --follow --name j --image $BUSYBOX --machines 2 --max-restarts 1 --progress-pattern 'step (?<step>\d+)' -- sh -c '{script}'"
    ));
    up.wait_for("step 41 of rank 1");
    assert_has(
        &space.wait_for("paceline list", " 41 "),
        &["JOB ", "j    Job   running  41    1", "exited with code 7"],
    );
    assert_eq!(space.run("paceline logs j --rank 1"), "step 41 of rank 1\n");
    assert_has(&space.run("paceline logs j"), &["j-0 [trainer 0] step 41", "j-1 [trainer 1] step 40"]);
    space.start("paceline logs j --rank 9").ends(1, &["rank 9"]);
    let mut follower = space.start("paceline logs j --rank 1 -f");
    follower.wait_for("step 41");

    space.run(&format!("kubectl exec {} -- touch /dev/shm/go", space.pod(1)));
    up.ends(7, &[]);
    assert_eq!(follower.ends(0, &[]), "step 41 of rank 1\n");
    space.wait_for("kubectl get job j", "Failed ");
    assert_eq!(space.run("paceline logs j --rank 1"), "step 40 of rank 1\nstep 41 of rank 1\n");
    for change in ["true", "kubectl delete pods --all"] {
        space.run(change);
        let status = json_of(&space, "status j");
        let found = json!([
            status["phase"],
            status["verdict"]["exit_code"],
            status["verdict"]["cause"]["rank"],
            status["step"],
            status["restarts"]
        ]);
        assert_eq!(found, json!(["failed", 7, 1, 41, 1]));
        assert_has(
            json_of(&space, "list")[0]["last_cause"].as_str().unwrap(),
            &["rank 1: exited with code 7"],
        );
    }
    space.start("paceline status j").ends(1, &["the job failed"]);
    assert_has(&space.run("paceline list -A"), &[&format!("{}/j ", space.name)]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_job_that_is_suspended_forbidden_or_hidden_is_told_from_none() {
    let space = or_skip!(Space::on_own_node());
    space.run(
        "kubectl create job asleep --image $BUSYBOX --dry-run=client -o json -- true | jq .spec.suspend=true | paceline inject -f - | kubectl create -f -
         kubectl create quota none --hard pods=0; paceline up --name over --image $BUSYBOX --wait 0s -- true
         kubectl create serviceaccount stranger; cp $KUBECONFIG config
         command kubectl --kubeconfig config config set-credentials stranger --token $(kubectl create token stranger)
         command kubectl --kubeconfig config config set-context test --user stranger",
    );
    assert_eq!(json_of(&space, "status asleep")["phase"], "suspended");
    assert_has(&space.wait_for("paceline status over 2>&1 || :", "is forbidden: "), &["quota"]);
    space.start("paceline status over --kubeconfig config").ends(1, &["cannot look for over", "forbidden"]);
    assert_has(&space.try_run("paceline status absent --json").unwrap_err(), &["no job named absent"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_viewer_is_told_that_a_job_is_active_and_which_right_would_show_more() {
    let space = or_skip!(Space::on_own_node());
    space.run(
        "paceline up --name j --image $BUSYBOX -- sleep 600
         kubectl create serviceaccount viewer; cp $KUBECONFIG config
         kubectl create rolebinding viewer --clusterrole view --serviceaccount $PACELINE_NAMESPACE:viewer
         command kubectl --kubeconfig config config set-credentials viewer --token $(kubectl create token viewer)
         command kubectl --kubeconfig config config set-context test --user viewer",
    );
    let right = "needs the rights to get and create pods/exec";
    assert_has(&space.wait_for("paceline list --kubeconfig config || :", " active "), &[right]);
    space.start("paceline status j --kubeconfig config").ends(1, &[right]);
    space.run(
        "kubectl create role exec --verb get,create --resource pods/exec
         kubectl create rolebinding exec --role exec --serviceaccount $PACELINE_NAMESPACE:viewer",
    );
    space.wait_for("paceline list --kubeconfig config", " running ");
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_restricted_job_with_every_scheduling_option_runs_and_its_ttl_leaves_nothing() {
    let space = or_skip!(Space::on_own_node());
    space.run(
        "kubectl label namespace $PACELINE_NAMESPACE pod-security.kubernetes.io/enforce=restricted
         kubectl create priorityclass $PACELINE_NAMESPACE --value 1; kubectl create secret generic mine --from-literal WORD=hello",
    );
    space
        .start(
            "paceline up --follow --name j --image $BUSYBOX --node-selector kubernetes.io/os=linux --toleration a=b:NoSchedule \
             --priority-class $PACELINE_NAMESPACE --pull-secret pull --env-from-secret mine --ephemeral-storage 10Mi --ttl 10s \
             --notify http://127.0.0.1:1/secret-path --shutdown-grace 1s -- sh -c 'echo $WORD from $(id -u)'",
        )
        .ends(0, &["--restricted is on", "] hello from 65532", "made Secret j-notify", "--notify could not post"]);
    let everything = "kubectl get jobs,pods,services,secrets -o name";
    eventually(|| Some(space.run(everything)).filter(|left| left != "secret/mine\n").map_or(Ok(()), Err));
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn reload_with_a_mistyped_image_leaves_the_job_running() {
    let space = or_skip!(Space::new());
    space.run("paceline up --name j --image $BUSYBOX -- sleep 600");
    let pod = space.pod(0);
    for mistake in ["--image ${PACELINE_AGENT_IMAGE}-absent", "--image $BUSYBOX --agent-image 'Not an image'"]
    {
        space
            .start(&format!("paceline reload --name j {mistake} -- sleep 600"))
            .ends(1, &["so the running job is left as it is"]);
    }
    assert_eq!(space.run("kubectl get pods -o name").trim(), pod);
    assert_has(&space.run("paceline status j"), &["Attempt 0 running"]);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn a_dev_shm_that_fills_up_is_named() {
    let space = or_skip!(Space::on_own_node());
    space
        .start("paceline up --follow --name j --image $BUSYBOX --memory 128Mi --max-restarts 0 -- dd if=/dev/zero of=/dev/shm/x")
        .ends(1, &["/dev/shm is full, at 96 MiB"]);
}

//! What a workload needs on a cluster that others use too.

use super::*;

fn undone(object: Value) -> Value {
    original::restored(&object).unwrap()
}

#[test]
fn a_job_of_several_pods_has_a_token_that_is_in_no_manifest() {
    let types = "Worker: {replicas: 1, POD}";
    for text in [job("parallelism: 2", POD), kubeflow("PyTorchJob", "", types, "t")] {
        let (objects, _) = injected(&text, "").unwrap();
        let [.., account, secret] = &*objects else { panic!() };
        assert_eq!((account.kind(), account.name()), ("ServiceAccount", "j-paceline"));
        assert_eq!(
            secret.lookup("metadata.annotations", "kubernetes.io/service-account.name"),
            Some("j-paceline")
        );
        assert!(secret.at("data").is_null() && secret.at("stringData").is_null());
        let token = pod_specs(objects[0].at("spec"))[0].items("containers")[0].named("env", "PACELINE_TOKEN");
        assert_eq!(token.unwrap().text("valueFrom.secretKeyRef.name"), secret.name());
        for line in ["--token-secret mine", "--coordinator c"] {
            assert!(injected(&text, line).unwrap().0.iter().all(|it| it.kind() != "Secret"));
        }
    }
}

#[test]
fn a_manifests_own_limit_and_rules_hold_for_the_commands_errors() {
    let rule = |action: &str, operator: &str, codes: &str| {
        format!("{{action: {action}, onExitCodes: {{operator: {operator}, values: [{codes}]}}}}")
    };
    let rules = |rules: &[String]| format!("podFailurePolicy: {{rules: [{}]}}", rules.join(", "));
    for (spec, line, expected) in [
        ("".into(), "", ["", "", ""]),
        ("backoffLimit: 0".into(), "", ["0", "", ""]),
        ("backoffLimit: 9, backoffLimitPerIndex: 2".into(), "", ["2", "", ""]),
        ("backoffLimit: 10".into(), "", ["", "10", ""]),
        ("backoffLimit: 0".into(), "--max-restarts 5", ["", "5", ""]),
        (rules(&[rule("FailJob", "In", "42, 43, 7")]), "", ["", "", "7,42-43"]),
        (rules(&[rule("Count", "In", "1"), rule("FailIndex", "NotIn", "0, 3")]), "", ["", "", "2,4-255"]),
        (rules(&[rule("Ignore", "In", "75")]) + ", backoffLimit: 1", "", ["1", "", ""]),
        (rules(&[rule("Ignore", "In", "75")]) + ", backoffLimit: 0", "", ["", "", "1-74,76-255"]),
    ] {
        let trainer = container(&job(&spec, POD), line);
        let found = ["MAX_ERRORS", "MAX_RESTARTS", "FATAL_EXIT_CODES"].map(|name| variable(&trainer, name));
        assert_eq!(found, expected, "{spec}");
    }
    let once = Manifest::of(injected(&job("backoffLimit: 0", POD), "").unwrap().0).render();
    assert_eq!(variable(&container(&once, "--max-restarts 5"), "MAX_ERRORS"), "");
    let edited = once.replace("  backoffLimit: 6", "  backoffLimit: 2");
    assert_eq!(variable(&container(&edited, ""), "MAX_ERRORS"), "2");
    for command in ["sh, -c, torchrun --max-restarts=0 t.py", "torchrun, t.py, --max-restarts=1"] {
        assert_eq!(
            variable(&container(&job("backoffLimit: 0", &POD.replace("python3", command)), ""), "MAX_ERRORS"),
            "0"
        );
    }
    let with_init = first(
        &job("backoffLimit: 0", &POD.replace("{containers", "{initContainers: [{name: i}], containers")),
        "",
    );
    assert!(
        with_init
            .items("spec.podFailurePolicy.rules")
            .last()
            .unwrap()
            .at("onExitCodes.containerName")
            .is_null()
    );
    let torchrun = POD.replace("python3", "torchrun, --max-restarts=2");
    assert_eq!(variable(&container(&job("backoffLimit: 0", &torchrun), ""), "MAX_ERRORS"), "");
    for (spec, policy, name, value) in [
        ("runPolicy: {backoffLimit: 1}", "OnFailure", "MAX_ERRORS", "1"),
        ("", "Never", "MAX_ERRORS", "0"),
        ("", "ExitCode", "FATAL_EXIT_CODES", "1-127"),
    ] {
        let job =
            first(&kubeflow("TFJob", spec, &format!("Worker: {{restartPolicy: {policy}, POD}}"), "t"), "");
        assert_eq!(variable(&pod_specs(job.at("spec"))[0].items("containers")[0], name), value);
    }
}

#[test]
fn pods_on_the_nodes_network_ask_for_no_port_that_another_job_has() {
    let text = job("parallelism: 2", &POD.replace("{containers", "{hostNetwork: true, containers"));
    let [one, other] = [&text, &text.replace("name: j}", "name: k}")].map(|it| container(it, ""));
    assert!(
        one.at("ports").is_null() && one.at("livenessProbe").is_null() && variable(&one, "HTTP").is_empty()
    );
    assert_ne!(
        variable(&one, "LEADER").rsplit_once(':').unwrap().1,
        variable(&other, "LEADER").rsplit_once(':').unwrap().1
    );
    assert_eq!(container(&text, "--http :9000").items("ports")[0]["containerPort"], 9000);
}

#[test]
fn what_was_changed_after_inject_outlives_uninject() {
    let text = job("backoffLimit: 0", &POD.replace("python3", "python3, -m, torch.distributed.run"));
    let mut object = first(&text, "");
    object.set("spec.backoffLimit", 2);
    for trainer in object.each(CONTAINER) {
        trainer.set("image", "newer");
        trainer.edit_list("command", |words| words.push("--lr=1".into()));
    }
    let object = undone(object);
    let trainer = &object.items(CONTAINER)[0];
    assert_eq!((object.at("spec.backoffLimit"), trainer.text("image")), (&json!(2), "newer"));
    assert_eq!(trainer["command"], json!(["torchrun", "train.py", "--lr=1"]));
}

#[test]
fn uninject_keeps_the_users_own_variables_and_secrets() {
    let text =
        running("command: [x], env: [{name: LR, value: '1'}, {name: PACELINE_HANG_TIMEOUT, value: auto}]")
            + "---\n{apiVersion: v1, kind: Secret, metadata: {name: j-notify}, stringData: {url: u}}";
    let mut object = first(&text, "--notify-secret j-notify");
    object.each(CONTAINER).for_each(|it| it.put("env", variables::literal("LR", 2)));
    let names =
        Vec::from_iter(undone(object).items(CONTAINER)[0].items("env").iter().map(|it| it["name"].clone()));
    assert_eq!(names, ["LR", "PACELINE_HANG_TIMEOUT"]);
}

#[test]
fn with_no_record_the_agent_still_goes_and_a_later_record_is_refused() {
    let mut object = first(&job("parallelism: 2", POD), "--checkpoint-dir /out");
    object.set("metadata.annotations", json!({"paceline/original": "{\"version\":2}"}));
    assert!(original::restored(&object).unwrap_err().contains("later release"));
    object.delete("metadata.annotations");
    assert_eq!(undone(object.clone())["spec"]["backoffLimit"], 3);
    let applied = json!({"spec": {"backoffLimit": 0}}).to_string();
    object.set("metadata.annotations", json!({"kubectl.kubernetes.io/last-applied-configuration": applied}));
    assert_eq!(undone(object.clone())["spec"]["backoffLimit"], 0);
    let text = undone(object).to_string().to_lowercase();
    assert!(
        !text.contains("paceline") && !text.contains("probe") && !text.contains("failurepolicy"),
        "{text}"
    );
}

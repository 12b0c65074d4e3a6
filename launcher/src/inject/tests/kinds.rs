//! The restart rules and the identity that each controller gets.

use super::*;

pub(super) const RUNTIME: &str = include_str!("../../../../images/trainer-runtime.yaml");

fn object(api: &str, kind: &str, spec: &str) -> String {
    format!(
        "apiVersion: {api}\nkind: {kind}\nmetadata: {{name: j}}\nspec: {{{}}}\n",
        spec.replace("POD", POD)
    )
}

pub(super) fn volcano(tasks: &str) -> String {
    object(
        "batch.volcano.sh/v1alpha1",
        "Job",
        &format!("policies: [{{event: PodEvicted, action: RestartJob}}], tasks: [{tasks}]"),
    )
}

pub(super) fn leader_worker_set() -> String {
    let spec = "startupPolicy: LeaderReady, leaderWorkerTemplate: {size: 3, leaderTemplate: POD, workerTemplate: POD}";
    object("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec)
}

pub(super) fn train_job(runtime: &str, command: &str) -> String {
    let spec = format!("runtimeRef: {{name: {runtime}}}, trainer: {{numNodes: 2, command: {command}}}");
    object("trainer.kubeflow.org/v1alpha1", "TrainJob", &spec)
}

fn trainer(holder: &Value) -> &Value {
    &holder.items("template.spec.containers")[0]
}

#[test]
fn a_cron_jobs_pods_find_the_leader_of_their_own_run() {
    let text = object("batch/v1", "CronJob", "jobTemplate: {spec: {parallelism: 2, template: POD}}");
    let (objects, _) = injected(&text, "").unwrap();
    let identity = identity(trainer(objects[0].at("spec.jobTemplate.spec")));
    assert_eq!(identity, ["NAME", "2", "$(PACELINE_POD_INDEX)", "NAME-0.j-peers"]);
    assert_eq!(objects[1].name(), "j-peers");
    assert_says(
        &text.replace("name: j", &format!("name: {}", "j".repeat(53))),
        "",
        "error: at most 52 characters",
    );
}

#[test]
fn a_leader_worker_set_keeps_its_group_through_a_lost_pod() {
    let set = first(&leader_worker_set(), "");
    let group = set.at("spec.leaderWorkerTemplate");
    assert_eq!([group.text("restartPolicy"), set.text("spec.startupPolicy")], ["None", "LeaderCreated"]);
    for template in ["leaderTemplate", "workerTemplate"] {
        let trainer = &group.at(template).items("spec.containers")[0];
        assert_eq!([variable(trainer, "MACHINES"), variable(trainer, "PARK")], ["3", "true"]);
    }
}

#[test]
fn volcano_replaces_single_pods_and_its_parameter_servers_come_last() {
    let worker =
        "{name: worker, replicas: 2, policies: [{event: TaskCompleted, action: CompleteJob}], template: POD}";
    let board =
        "{name: board, replicas: 1, template: {spec: {containers: [{name: t, command: [tensorboard]}]}}}";
    let text = volcano(&format!("{{name: ps, replicas: 1, template: POD}}, {worker}, {board}"));
    let job = first(&text, "");
    let [ps, worker, board] = job.items("spec.tasks") else { panic!("{job}") };
    assert_eq!(identity(trainer(ps)), ["NAME", "3", "$(PACELINE_POD_INDEX)+2", "NAME-worker-0.NAME"]);
    assert_eq!(
        [variable(trainer(worker), "FRAMEWORK"), variable(trainer(worker), "PS")],
        ["tensorflow", "1"]
    );
    assert_eq!(trainer(board)["command"], json!(["tensorboard"]));
    assert_eq!(
        (job.at("spec.policies"), &worker["policies"][0]["action"]),
        (&Value::Null, &json!("CompleteJob"))
    );
    assert!(worker.items("policies").contains(&json!({"exitCode": 143, "action": "RestartPod"})));
    assert_says(&text, "", "warning: its task board passes through");
}

#[test]
fn an_mpi_jobs_verdict_is_final_and_its_workers_are_named() {
    let text = object(
        "kubeflow.org/v2beta1",
        "MPIJob",
        "mpiReplicaSpecs: {Launcher: {template: POD}, Worker: {template: POD}}",
    );
    let job = first(&text, "");
    assert_eq!(trainer(job.at("spec.mpiReplicaSpecs.Launcher"))["command"][0], AGENT);
    assert_eq!(job["spec"]["runPolicy"]["backoffLimit"], 0);
    assert_says(&text, "", "warning: the Workers pass through");
    assert_says(&text, "--machines 2", "error: leave out --machines");
}

#[test]
fn a_train_job_gets_a_runtime_that_has_the_agent_or_is_refused() {
    let job = first(&train_job("torch-distributed", "[torchrun, t.py]"), "--auto-resume");
    assert_eq!(job.text("spec.runtimeRef.name"), "paceline-torch");
    assert_eq!(job["spec"]["trainer"]["command"], json!([AGENT, "torchrun", "t.py"]));
    assert_eq!(variable(job.at("spec.trainer"), "AUTO_RESUME"), "true");
    let own = train_job("mine", "[python3, t.py]");
    assert_says(&own, "", "error: the runtime \"mine\", which has to have the agent");
    let with_runtime = format!("{own}---\n{}", RUNTIME.replace("name: paceline-torch", "name: mine"));
    assert_eq!(first(&with_runtime, "").text("spec.runtimeRef.name"), "mine");
}

#[test]
fn the_runtime_that_we_ship_is_what_inject_writes() {
    let mut manifest = Manifest::parse(RUNTIME.as_bytes()).unwrap();
    let agent_image = format!("registry.example/paceline:{}", env!("CARGO_PKG_VERSION"));
    assert_eq!(inject(&mut manifest, &Options { agent_image, ..Options::default() }), Ok(Vec::new()));
    assert_eq!(manifest.render(), RUNTIME);
    assert!(!RUNTIME.contains("Probe"), "it would kill a script that is slow to reach its torchrun");
}

#[test]
fn an_elastic_pytorchjob_meets_at_its_first_pod_whatever_its_policy_says() {
    let policy = |policy: &str, types| {
        let text = kubeflow("PyTorchJob", &format!("elasticPolicy: {{{policy}}}"), types, "torchrun, t.py");
        first(&text, "")["spec"]["elasticPolicy"].take()
    };
    let (workers, both) = ("Worker: {replicas: 2, POD}", "Master: {POD}, Worker: {replicas: 2, POD}");
    assert_eq!(policy("", both), json!({"minReplicas": 3, "maxReplicas": 3, "rdzvHost": "j-master-0"}));
    assert_eq!(
        policy("rdzvBackend: etcd, rdzvHost: etcd, rdzvPort: 2379, minReplicas: 1", workers),
        json!({"rdzvBackend": "c10d", "minReplicas": 1, "maxReplicas": 2})
    );
    let text = kubeflow("PyTorchJob", "elasticPolicy: {}", workers, "sh, run.sh");
    let job = first(&text.replace("restartPolicy: Never", "hostNetwork: true"), "");
    let identity = identity(trainer(job.at("spec.pytorchReplicaSpecs.Worker")));
    assert_eq!(identity, ["NAME", "", "$(PACELINE_POD_INDEX)+0", "NAME-worker-0:27317"]);
    let conf = "elasticPolicy: {rdzvConf: [{key: store_type, value: file}]}";
    assert_says(&kubeflow("PyTorchJob", conf, workers, "torchrun, t.py"), "", "error: store_type=file");
}

#[test]
fn under_kubeflow_neither_a_cancel_nor_an_init_container_starts_a_loop() {
    let inits = "initContainers: [{name: get, command: [wget], args: [u]}, {name: bare}]";
    let text = kubeflow("TFJob", "", "Worker: {POD}", "t").replace("restartPolicy: Never", inits);
    let job = first(&text, "");
    let worker = job.at("spec.tfReplicaSpecs.Worker");
    let inits = worker.items("template.spec.initContainers");
    assert_eq!(
        (inits[0].text("name"), &inits[1]["command"]),
        ("paceline", &json!([AGENT, "init", "get", "--", "wget"]))
    );
    assert_eq!(variable(trainer(worker), "EXIT_CODES"), "kubeflow");
    assert_says(&text, "", "warning: a failure of init container bare would not end the job");
}

#[test]
fn a_jobset_leaves_out_a_helper_that_it_does_not_wait_for_and_places_its_pods_by_affinity() {
    let set = |lead: &str| {
        let lead = format!("{{spec: {{containers: [{{name: t, command: {lead}}}]}}}}");
        let jobs = format!(
            "{{name: lead, template: {{spec: {{template: {lead}}}}}}}, {{name: w, template: {{spec: {{template: POD}}}}}}"
        );
        object(
            "jobset.x-k8s.io/v1alpha2",
            "JobSet",
            &format!("successPolicy: {{targetReplicatedJobs: [w]}}, replicatedJobs: [{jobs}]"),
        )
    };
    let size = |text: &str| {
        variable(trainer(first(text, "").items("spec.replicatedJobs")[1].at("template.spec")), "MACHINES")
            .to_owned()
    };
    assert_eq!([size(&set("[sleep, inf]")), size(&set("[python3, train.py, --lead]"))], ["1", "2"]);
    assert_says(&set("[sleep, inf]"), "", "warning: its Job lead passes through");

    let exclusive = "{name: j, annotations: {alpha.jobset.sigs.k8s.io/exclusive-topology: pool}}";
    let set = first(&set("[x]").replace("{name: j}", exclusive), "");
    let affinity = set.items("spec.replicatedJobs")[1].at("template.spec.template.spec.affinity.podAffinity");
    assert_eq!(affinity["requiredDuringSchedulingIgnoredDuringExecution"][0]["topologyKey"], "pool");
    assert_eq!(
        Vec::from_iter(set["metadata"]["annotations"].as_object().unwrap().keys()),
        ["paceline/original"]
    );
}

use paceline_plan::settings::{Env, Reader};
use serde_json::json;

use super::*;

mod kinds;
mod operator;
mod sharing;

const POD: &str = "{spec: {containers: [{name: t, image: i, command: [python3, train.py]}]}}";
const CONTAINER: &str = "spec.template.spec.containers";

fn job(spec: &str, pod: &str) -> String {
    format!("apiVersion: batch/v1\nkind: Job\nmetadata: {{name: j}}\nspec: {{template: {pod}, {spec}}}\n")
}

fn running(container: &str) -> String {
    job("", &format!("{{spec: {{containers: [{{name: t, {container}}}]}}}}"))
}

fn kubeflow(kind: &str, spec: &str, types: &str, command: &str) -> String {
    let (specs, name) =
        if kind == "TFJob" { ("tfReplicaSpecs", "tensorflow") } else { ("pytorchReplicaSpecs", "pytorch") };
    let pod = format!(
        "template: {{spec: {{restartPolicy: Never, containers: [{{name: {name}, command: [{command}]}}]}}}}"
    );
    let types = types.replace("POD", &pod);
    format!(
        "apiVersion: kubeflow.org/v1\nkind: {kind}\nmetadata: {{name: j}}\nspec: {{{specs}: {{{types}}}, {spec}}}\n"
    )
}

/// The objects and the remarks. It checks that a second run, with the options or without, changes nothing,
/// and that `uninject` undoes it.
fn injected(text: &str, line: &str) -> Result<(Vec<Value>, String), String> {
    let once = |text: &str, line: &str| {
        let words = shlex::split(&format!("inject --agent-image a:1 {line}")).unwrap();
        let (flags, env) = (cli::command().get_matches_from(words), Env::default());
        let mut manifest = Manifest::parse(text.as_bytes())?;
        let options = cli::read_options(&mut Reader::new(&flags, &env), &flags);
        let remarks = inject(&mut manifest, &options)?;
        Ok::<_, String>((manifest, remarks.join("\n")))
    };
    let (mut manifest, remarks) = once(text, line)?;
    for line in [line, ""] {
        assert_eq!(once(&manifest.render(), line).unwrap().0.render(), manifest.render());
    }
    let [mut undone, mut plain] =
        [&manifest.render(), text].map(|it| Manifest::parse(it.as_bytes()).unwrap());
    original::uninject(&mut undone).unwrap();
    if plain.objects().iter().any(|it| is_supervised(it)) {
        original::uninject(&mut plain).unwrap();
    }
    assert_eq!(undone.objects(), plain.objects());
    Ok((manifest.objects().into_iter().map(Value::take).collect(), remarks))
}

fn first(text: &str, line: &str) -> Value {
    injected(text, line).unwrap().0.remove(0)
}

fn container(text: &str, line: &str) -> Value {
    first(text, line).items(CONTAINER)[0].clone()
}

#[track_caller]
fn assert_says(text: &str, line: &str, words: &str) {
    let said = injected(text, line).map_or_else(|why| format!("error: {why}"), |(_, remarks)| remarks);
    let (level, words) = words.split_once(": ").unwrap();
    assert!(said.lines().any(|line| line.starts_with(level) && line.contains(words)), "{said}");
}

pub(crate) fn variable<'a>(container: &'a Value, name: &str) -> &'a str {
    variables::value(container, &format!("PACELINE_{name}")).unwrap_or_default()
}

/// `NAME` stands for the workload's name, which Kubernetes fills in.
fn identity(container: &Value) -> [String; 4] {
    ["JOB", "MACHINES", "MACHINE_ID", "LEADER"]
        .map(|name| variable(container, name).replace("$(PACELINE_POD_OWNER)", "NAME"))
}

#[test]
fn a_job_is_indexed_finds_its_leader_and_keeps_what_we_do_not_know() {
    let text = job("parallelism: 3, backoffLimit: 0, futureField: {mode: 0644}", POD)
        .replace("{name: j}", "{name: j, namespace: ns}");
    let (objects, _) = injected(&text, "--max-restarts 4").unwrap();
    let (spec, trainer) = (objects[0].at("spec"), &objects[0].items(CONTAINER)[0]);
    assert_eq!(identity(trainer), ["NAME", "3", "$(PACELINE_POD_INDEX)", "NAME-0.j-peers"]);
    assert_eq!(trainer["command"], json!([AGENT, "run", "--", "python3", "train.py"]));
    assert_eq!(
        [
            "completionMode",
            "completions",
            "backoffLimit",
            "podReplacementPolicy",
            "template.spec.restartPolicy",
            "futureField.mode"
        ]
        .map(|path| spec.at(path)),
        [&json!("Indexed"), &json!(3), &json!(15), &json!("Failed"), &json!("Never"), &json!(420)]
    );
    assert_eq!([&spec["backoffLimitPerIndex"], &spec["maxFailedIndexes"]], [15, 0]);
    assert_eq!(objects[1]["metadata"], json!({"name": "j-peers", "namespace": "ns"}));
    assert_eq!(
        objects[1].lookup("spec.selector", JOB_LABEL),
        spec.lookup("template.metadata.labels", JOB_LABEL)
    );
}

#[test]
fn a_generated_name_and_a_shared_coordinator_are_filled_in_by_kubernetes() {
    let trainer = container(&job("", POD).replace("name: j}", "generateName: j-}"), "--coordinator c");
    assert_eq!(variable(&trainer, "JOB"), "$(PACELINE_POD_NAMESPACE)/$(PACELINE_POD_OWNER)");
    assert_eq!(variable(&trainer, "LEADER"), "$(PACELINE_POD_OWNER)-0.j-peers");
    let is_source = |entry: &Value| !entry.at("valueFrom").is_null();
    assert_eq!(trainer.items("env").iter().take_while(|entry| is_source(entry)).count(), 3);
}

#[test]
fn a_chosen_name_and_leader_stay_and_a_derived_one_follows_the_manifest() {
    let trainer = container(&job("", POD), "--job mine --leader first");
    assert_eq!(["JOB", "LEADER"].map(|name| variable(&trainer, name)), ["mine", "first"]);
    let by_hand = job("manualSelector: true", POD);
    let renamed = Manifest::of(vec![first(&by_hand, "")]).render().replacen("name: j\n", "name: k\n", 1);
    assert_eq!(variable(&container(&renamed, ""), "JOB"), "k");
}

#[test]
fn the_users_own_rules_and_sidecars_do_not_silently_keep_a_lost_pod_from_being_replaced() {
    let own = "podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: NotIn, values: [0]}}]}";
    let job_with_rule = first(&job(own, POD), "");
    let rules = job_with_rule.items("spec.podFailurePolicy.rules");
    assert_eq!(rules.iter().position(|rule| rule.at("onExitCodes.values") == &json!([0])), Some(3));
    assert_eq!(
        rules[2],
        json!({"action": "Count", "onExitCodes": {"containerName": "t", "operator": "In", "values": [137, 255]}})
    );
    assert_says(
        &job("", &POD.replace("]}]", "]}, {name: proxy}]")),
        "--container t",
        "warning: while container proxy runs",
    );
}

#[test]
fn torchrun_is_replaced_and_a_script_is_wrapped_whole() {
    let words =
        |fields: &str, line: &str| command::words(&container(&running(fields), line)).unwrap()[1..].join(" ");
    assert_eq!(
        words("command: [torchrun], args: [--nproc-per-node=2, t.py]", ""),
        "torchrun --nproc-per-node=2 t.py"
    );
    assert_eq!(words("command: [python], args: [-m, torch.distributed.run, t.py]", ""), "torchrun t.py");
    assert_eq!(words("command: [bash, -c], args: [torchrun t.py]", ""), "run -- bash -c torchrun t.py");
    assert_eq!(words("args: [old]", "-- sh -c 'echo $$ $(RANK)'"), "run -- sh -c echo $$$$ $(RANK)");
    assert_eq!(words("command: [agent, run, --procs=2, --, old]", "-- new"), "run --procs=2 -- new");
    let trainer = container(&running("command: [/opt/conda/bin/torchrun, t.py]"), "");
    assert_eq!(
        ["EXIT_CODES", "MAX_RESTARTS", "JOIN_TIMEOUT"].map(|name| variable(&trainer, name)),
        ["paceline", "3", "1h"]
    );
    assert_eq!(variables::value(&trainer, "PYTHON_EXEC"), Some("/opt/conda/bin/python"));
}

#[test]
fn what_cannot_work_is_refused_with_its_cause() {
    let two = job("", "{spec: {containers: [{name: a, command: [x]}, {name: b, command: [x]}]}}");
    let not_headless = job("", POD) + "---\nkind: Service\nmetadata: {name: j-peers}\n";
    for (text, line, words) in [
        (running("args: [t.py]"), "", "`-- COMMAND`, followed by the args"),
        (running("command: [sh, -c, 'DGL_ROLE=server x & y']"), "", "launches DGL's servers"),
        (running("command: [sleep, 5]"), "", "has 5, which needs quotes"),
        (running("command: [torchrun, --nnodes=two, t.py]"), "", "--nnodes is \"two\""),
        (
            running("command: [torchrun, --standalone, --node-rank=$(R), t.py]"),
            "--machines 2",
            "is for 1 machine, but there are 2 pods",
        ),
        (running("command: [torchrun, --nnodes, '3', --master-addr, $(M), t.py]"), "", "is for 3 machines"),
        (job("", POD), "--hang-timeout 5", "--hang-timeout is \"5\""),
        (job("", POD), "--http 127.0.0.1:80", "could not probe"),
        (job("completions: 9, parallelism: 2", POD), "", "give --machines"),
        (job("parallelism: many", POD), "", "spec.parallelism is \"many\""),
        (job("", POD).replace("name: j}", "name: a.b}"), "", "a.b-0 cannot be a host name"),
        (job("", "{}"), "", "no container"),
        (two.clone(), "", "(a, b); say which one trains"),
        (two, "--container c", "a container named c"),
        (not_headless, "", "needs `clusterIP: None`"),
        (kubeflow("TFJob", "enableDynamicWorker: true", "Worker: {POD}", "x"), "", "enableDynamicWorker"),
        (kubeflow("TFJob", "", "Boss: {POD}", "x"), "", "replica type Boss"),
    ] {
        assert_says(&text, line, &format!("error: {words}"));
    }
}

#[test]
fn the_grace_follows_the_pods_period_and_never_shortens_it() {
    let with_period = |seconds: u32| {
        job(
            "",
            &POD.replace("{containers", &format!("{{terminationGracePeriodSeconds: {seconds}, containers")),
        )
    };
    let fitted = |text: &str, line| {
        let job = first(text, line);
        format!(
            "{} {}",
            job.at("spec.template.spec.terminationGracePeriodSeconds"),
            variable(&job.items(CONTAINER)[0], "SHUTDOWN_GRACE")
        )
    };
    assert_eq!(fitted(&with_period(600), ""), "600 595s");
    assert_eq!(fitted(&with_period(4), ""), "4 2s");
    assert_eq!(fitted(&with_period(0), ""), "0 0s");
    assert_eq!(fitted(&with_period(600), "--shutdown-grace 10s"), "600 10s");
    assert_eq!(fitted(&with_period(30), "--shutdown-grace 2m"), "125 2m");
    let raised =
        Manifest::of(vec![first(&with_period(40), "")]).render().replace("Seconds: 40", "Seconds: 90");
    assert_eq!(fitted(&raised, ""), "90 85s");
    let on_spot =
        POD.replace("{containers", "{nodeSelector: {cloud.google.com/gke-spot: 'true'}, containers");
    assert_says(&job("", &on_spot), "", "warning: Spot machines on GKE give a pod 15 s");
}

#[test]
fn a_probe_of_a_dgl_server_is_warned_of() {
    let probing = |port| {
        running(&format!(
            "command: [x], ports: [{{name: g, containerPort: {port}}}], readinessProbe: {{tcpSocket: {{port: g}}}}"
        ))
    };
    assert_says(&probing(30051), "--servers 2", "warning: connects to port 30051");
    assert_says(&probing(30051), "--servers 2", "warning: give --part-config");
    assert_eq!(injected(&probing(30052), "--servers 2 --part-config p").unwrap().1, "");
}

#[test]
fn the_init_container_keeps_the_pods_class_and_asks_for_no_gpu() {
    let pod = "{spec: {hostNetwork: true, containers: [{name: proxy}, {name: t, command: [x], \
        resources: {limits: {cpu: 8, memory: 1Gi, nvidia.com/gpu: 1}}, volumeMounts: [{name: v, mountPath: /usr/local}]}]}}";
    let job = first(&job("", pod), "");
    let spec = job.at("spec.template.spec");
    assert_eq!(spec["initContainers"][0]["resources"], json!({"limits": {"cpu": 8, "memory": "1Gi"}}));
    assert_eq!((training_container(spec), spec.text("dnsPolicy")), (Some("t"), "ClusterFirstWithHostNet"));
    let folders: Vec<_> =
        spec["containers"][1].items("volumeMounts").iter().map(|mount| mount.text("mountPath")).collect();
    assert_eq!(folders, ["/usr/local", "/paceline", "/usr/bin/agent", "/dev/shm"]);
}

#[test]
fn the_jobs_of_a_jobset_are_numbered_on_from_each_other() {
    let group = |name, jobs, pods| {
        format!(
            "{{name: {name}, replicas: {jobs}, template: {{spec: {{parallelism: {pods}, template: {POD}}}}}}}"
        )
    };
    let text = format!(
        "apiVersion: jobset.x-k8s.io/v1alpha2\nkind: JobSet\nmetadata: {{name: s}}\nspec: {{failurePolicy: {{maxRestarts: 5}}, replicatedJobs: [{}, {}]}}",
        group("lead", 1, 1),
        group("rest", 2, 4)
    );
    let set = first(&text, "");
    assert_eq!(
        identity(&set.items("spec.replicatedJobs")[1].at("template").items(CONTAINER)[0]),
        ["NAME", "9", "$(PACELINE_POD_INDEX)+4*$(PACELINE_POD_JOB_INDEX)+1", "NAME-lead-0-0.NAME"]
    );
    assert_eq!(set.items("spec.failurePolicy.rules")[0]["action"], "FailJobSet");
}

#[test]
fn a_stateful_set_starts_at_once_and_uses_its_own_service() {
    let text = format!(
        "apiVersion: apps/v1\nkind: StatefulSet\nmetadata: {{name: s}}\nspec: {{replicas: 2, ordinals: {{start: 5}}, serviceName: mine, template: {POD}}}\n\
         ---\nkind: Service\nmetadata: {{name: mine}}\nspec: {{clusterIP: None}}\n"
    );
    let (objects, _) = injected(&text, "").unwrap();
    assert_eq!(identity(&objects[0].items(CONTAINER)[0]), ["s", "2", "$(PACELINE_POD_INDEX)-5", "s-5.mine"]);
    assert_eq!((objects.len(), objects[0].text("spec.podManagementPolicy")), (4, "Parallel"));
    assert_eq!(objects[1]["spec"]["publishNotReadyAddresses"], true);
}

#[test]
fn a_workload_that_passes_through_is_named_and_alone_it_is_an_error() {
    let other = job("", POD).replace("batch/v1", "other.example/v1").replace("name: j", "name: k");
    assert_says(&other, "", "error: nothing would run under the agent: the manifest has Job k,");
    let both = format!("{other}---\n{}", job("", POD));
    assert_eq!(first(&both, ""), *Manifest::parse(other.as_bytes()).unwrap().objects()[0]);
    assert_says(&both, "", "warning: Job k: it passes through");
}

#[test]
fn no_value_in_any_field_causes_a_panic() {
    fn damage(value: &mut Value, rng: &mut fastrand::Rng) {
        match value {
            _ if rng.u8(..25) == 0 => {
                *value = rng
                    .choice([
                        json!(null),
                        json!(0),
                        json!(-1),
                        json!(32768),
                        json!(u64::MAX),
                        json!(""),
                        json!([7]),
                        json!({}),
                    ])
                    .unwrap()
            }
            Value::Array(items) => items.iter_mut().for_each(|item| damage(item, rng)),
            Value::Object(map) => map.values_mut().for_each(|item| damage(item, rng)),
            _ => {}
        }
    }
    let jobset = format!(
        "apiVersion: jobset.x-k8s.io/v1\nkind: JobSet\nmetadata: {{name: s}}\nspec: {{replicatedJobs: [{{replicas: 2, template: {{spec: {{template: {POD}}}}}}}]}}"
    );
    let sound = [
        job("", POD),
        jobset,
        job("replicas: 1", POD).replace("batch/v1\nkind: Job", "apps/v1\nkind: StatefulSet"),
        kubeflow("TFJob", "", "PS: {replicas: 1, POD}", "x"),
        kubeflow("PyTorchJob", "elasticPolicy: {rdzvBackend: etcd}", "Master: {POD}", "x"),
        kinds::volcano("{name: w, replicas: 2, template: POD}"),
        kinds::leader_worker_set(),
        kinds::train_job("torch-distributed", "[python3, t.py]"),
        kinds::RUNTIME.into(),
    ];
    let (sound, mut rng, mut accepted) = (sound.map(|text| first(&text, "")), fastrand::Rng::with_seed(6), 0);
    for mut object in sound.iter().cycle().take(600).cloned() {
        damage(&mut object["spec"], &mut rng);
        accepted += u32::from(inject(&mut Manifest::of(vec![object]), &Options::default()).is_ok());
    }
    assert!((50..550).contains(&accepted), "{accepted}");
}

#[test]
fn what_is_fetched_gets_a_volume_unless_it_has_one_or_would_hide_the_image() {
    let mounts = |text: &str, line: &str| {
        let container = container(text, line);
        let ours =
            container.items("volumeMounts").iter().filter(|mount| mount.text("name").contains("stage"));
        ours.map(|mount| mount.text("mountPath").to_owned()).collect::<Vec<_>>()
    };
    let plain = job("", POD);
    assert!(mounts(&plain, "").is_empty() && mounts(&plain, "--part-config /g.json").is_empty());
    assert_eq!(mounts(&plain, "--part-config gs://b/g.json"), ["/paceline-stage"]);
    assert_eq!(mounts(&plain, "--part-config gs://b/g.json --stage-dir /s"), ["/s"]);
    let own = running("command: [t], volumeMounts: [{name: ssd, mountPath: /ssd}]");
    assert!(mounts(&own, "--part-config gs://b/g.json --stage-dir /ssd/s").is_empty());

    let two = "--stage gs://b/c=/code --stage s3://b/d=/paceline-stage/d";
    assert_eq!(variable(&container(&plain, two), "STAGE"), "gs://b/c=/code,s3://b/d=/paceline-stage/d");
    assert_says(&plain, two, "note: /code is on no volume");
    let storage = |line| container(&plain, line).at("resources.requests.ephemeral-storage").clone();
    assert_eq!(
        ["", two, "--ephemeral-storage 80Gi"].map(storage),
        [Value::Null, "10Gi".into(), "80Gi".into()]
    );
    let sealed = running("command: [t], securityContext: {readOnlyRootFilesystem: true}");
    assert_eq!(mounts(&sealed, two), ["/paceline-stage", "/code"]);
    assert_says(&sealed, "--stage gs://b/c=code", "warning: give --stage a whole path");
    let read_only = running("command: [t], volumeMounts: [{name: map, mountPath: /app, readOnly: true}]");
    assert_eq!(mounts(&read_only, "--stage gs://b/c=/app/data"), ["/paceline-stage", "/app/data"]);
    assert_says(&plain, "--stage gs://b/c", "error: expected URL=DIR");
}

#[test]
fn every_fail_pattern_is_passed_on() {
    let injected = container(&job("", POD), "--fail-pattern '(?i)nan' --fail-pattern OOM");
    assert_eq!(variable(&injected, "FAIL_PATTERN"), "(?:(?i)nan)|(?:OOM)");
}

#[test]
fn spares_add_pods_to_a_given_size_and_are_among_those_of_a_manifest() {
    let sized = |spec, line| {
        let job = first(&job(spec, POD), line);
        let size = variable(&job.items(CONTAINER)[0], "MACHINES").to_owned();
        (job.at("spec.completions").as_u64().unwrap(), size, !job.at("spec.successPolicy").is_null())
    };
    assert_eq!(sized("", "--machines 3"), (3, "3".into(), false));
    assert_eq!(sized("", "--machines 3 --spares 1"), (4, "3".into(), true));
    assert_eq!(sized("parallelism: 4", "--spares 1"), (4, "3".into(), true));
    assert_eq!(sized("", "--machines 2:4"), (4, "2:4".into(), true));
    assert_says(&job("parallelism: 4", POD), "--spares 1", "note: which leaves 3 to train");
    assert_says(
        &running("command: [t], resources: {limits: {google.com/tpu: 4}}"),
        "--machines 1:2",
        "error: a TPU has",
    );
    let tensorflow = kubeflow("TFJob", "", "Worker: {replicas: 2, POD}, PS: {POD}", "t");
    assert_says(&tensorflow, "--spares 1", "error: TF_CONFIG gives each pod its task");
    let rule = |line| first(&job("", POD), line).items("spec.successPolicy.rules")[0].clone();
    assert_eq!(rule("--machines 1:2"), json!({"succeededIndexes": "0"}));
    assert_eq!(rule("--machines 1:2 --coordinator c"), json!({"succeededCount": 1}));
    let needed = |line| least_pods(&first(&job("parallelism: 4", POD), line), 4);
    assert_eq!(["", "--spares 1", "--machines 2:4"].map(needed), [4, 3, 2]);
    assert_says(&job("", POD), "--spares 1", "error: leaves none to train");
    assert_says(&job("", POD), "--machines 2:4 --part-config g.json", "error: cannot be elastic");

    let tfjob = first(
        &kubeflow("TFJob", "successPolicy: AllWorkers", "Worker: {POD}", "t"),
        "--machines 2:3 --spares 1",
    );
    let workers = tfjob.at("spec.tfReplicaSpecs.Worker");
    assert_eq!((workers.at("replicas"), tfjob.at("spec.successPolicy")), (&json!(4), &Value::Null));
    assert_eq!(variable(&workers.items("template.spec.containers")[0], "MACHINES"), "2:3");
}

#[test]
fn a_checkpoint_folder_gets_a_volume_unless_it_is_shared() {
    let (objects, _) = injected(&job("", POD), "--machines 2 --checkpoint-dir /out").unwrap();
    let own = &objects[0].items(CONTAINER)[0];
    assert_eq!(own.named("volumeMounts", "paceline-checkpoints").unwrap().text("mountPath"), "/out");
    let shared = "{spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: c}}], \
                  containers: [{name: t, command: [python3, t.py], volumeMounts: [{name: v, mountPath: /data}]}]}}";
    assert!(
        container(&job("", shared), "--checkpoint-dir /data/out")
            .named("volumeMounts", "paceline-checkpoints")
            .is_none()
    );
    assert_says(
        &running("command: [python3, /app/t.py]"),
        "--checkpoint-dir /app",
        "note: /app is on no volume",
    );
    assert_says(&job("", POD), "--checkpoint-url gs://b/c", "error: needs --checkpoint-dir");
}

#[test]
fn what_a_replaced_script_did_is_named_and_so_are_idle_gpus() {
    let script =
        running("command: [bash, -c, 'set -e; export PYTHONPATH=/code HOME=/h; cd /code && python3 t.py']");
    let line = "--env HOME=/h -- python3 t.py";
    assert_says(&script, line, "warning: its launch script exported PYTHONPATH;");
    assert_says(&script, line, "warning: its launch script ran `cd /code`, `python3 t.py`;");
    assert_eq!(variables::value(&container(&script, line), "HOME"), Some("/h"));
    assert_says(&script, "--setup '. venv/bin/activate'", "warning: does not reach the trainers");
    let on_gpus = running("command: [sh, -c, python3 t.py], resources: {limits: {amd.com/gpu: 8}}");
    assert_says(&on_gpus, "", "warning: has 8 GPUs and runs the command once");
    assert_eq!(injected(&on_gpus, "--procs auto").unwrap().1, "");
    for first in ["N=$((1 + 1));", "cd $(dirname $0);", "$(PREFIX)"] {
        let script = |rest| on_gpus.replace("python3 t.py", &format!("'{first} {rest}'"));
        assert_eq!(injected(&script("torchrun t.py"), "").unwrap().1, "");
        assert_says(&script("python3 t.py"), "", "warning: has 8 GPUs and runs the command once");
    }
}

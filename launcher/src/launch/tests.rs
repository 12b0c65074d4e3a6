use std::time::{Duration, SystemTime};

use paceline_plan::settings::{Env, Reader};
use serde_json::{Value, json};

use super::plan::{self, Inputs, Plan};
use super::*;
use crate::inject::tests::variable;
use crate::manifest::Object;

const LINGVO: &str = "--model=lm.One --logdir=gs://b/l";

fn planned(line: &str) -> Result<Plan, String> {
    let words = shlex::split(&format!("up --agent-image a:1 --image r:5000/i {line}")).unwrap();
    let (flags, env) = (cli::commands().next().unwrap().get_matches_from(words), Env::default());
    let mut reader = Reader::new(&flags, &env);
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    let plan =
        plan::read(&mut reader, &flags, Inputs { name: "j", file: None, token: Some("secret".into()), now });
    reader.finish().map(|()| plan)
}

fn objects(line: &str) -> Vec<Value> {
    planned(line).unwrap().parts.into_iter().flat_map(|(_, objects)| objects).collect()
}

fn titles(line: &str) -> String {
    objects(line).iter().map(Object::title).collect::<Vec<_>>().join(", ")
}

/// The first Job, its pod template and its container.
fn job(line: &str) -> [Value; 3] {
    let job = objects(line).into_iter().find(|object| object.kind() == "Job").unwrap();
    let template = job.at("spec.template").clone();
    [job, template.clone(), template.items("spec.containers")[0].clone()]
}

fn command(container: &Value) -> String {
    container.items("command")[3..].iter().map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_targets_are_those_named_or_else_those_described() {
    let (trainer, decoder) =
        ("Secret j-agent-token, Job j, Service j-peers", "Job j-decoder, Service j-decoder-peers");
    assert_eq!(titles("-- x"), trainer);
    assert_eq!(titles("decoder -- x"), decoder);
    assert_eq!(titles(&format!("{LINGVO} trainer decoder")), format!("{trainer}, {decoder}"));
    assert_eq!(
        titles(LINGVO),
        format!("Deployment j-tensorboard, Service j-tensorboard, {trainer}, {decoder}")
    );
    assert_eq!(titles("--kind tfjob --token-secret mine -- x"), "TFJob j");
    assert_eq!(titles("--kind pytorchjob --coordinator shared -- x"), "PyTorchJob j");
    assert_eq!(objects(LINGVO)[1].text("spec.type"), "ClusterIP");
}

#[test]
fn no_option_is_dropped_without_a_word() {
    let line = "decoder --gpus 4 --gpu-type l4 --machines 4 --hang-timeout 5m --base-image b -- x";
    assert_eq!(job(line)[2].at("resources.limits"), &json!({"nvidia.com/gpu": 4}));
    assert_eq!(
        planned(line).unwrap().notes,
        [
            "note: without the trainer, nothing uses --machines, --hang-timeout",
            "note: without --build, nothing uses --base-image"
        ]
    );
}

#[test]
fn a_model_gives_lingvos_commands() {
    let shared =
        "/usr/bin/python3 -m lingvo.trainer --mode=sync --alsologtostderr --model=lm.One --logdir=gs://b/l";
    let [_, pod, trainer] = job(&format!("{LINGVO} --tpu_type=preemptible-v3-32 --extra_envs= trainer"));
    assert_eq!(command(&trainer), format!("{shared} --tpu=$(KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS)"));
    assert_eq!(trainer.at("resources.limits"), &json!({"cloud-tpus.google.com/preemptible-v3": 32}));
    assert_eq!(pod.lookup("metadata.annotations", "tf-version.cloud-tpus.google.com"), Some("nightly"));

    let [_, pod, decoder] = job(&format!("{LINGVO} --decoder=test --decoder_gpus=2 --gpu_type=p100 decoder"));
    let own =
        "--job=decoder_test --decoder_gpus=2 --decoder_replicas=1 --cluster_spec=decoder_test=localhost:0";
    assert_eq!(command(&decoder), format!("{shared} {own}"));
    assert_eq!(decoder.at("resources.limits"), &json!({"memory": "24G", "nvidia.com/gpu": 2}));
    assert_eq!(
        pod.at("spec.nodeSelector"),
        &json!({"cloud.google.com/gke-accelerator": "nvidia-tesla-p100"})
    );
}

#[test]
fn gke_launchs_order_of_words_is_taken() {
    let reordered =
        |line: &str| cli::with_action_first(line.split(' ').map(Into::into).collect()).join(" ".as_ref());
    assert_eq!(
        reordered("p --name up --model=m --spot down trainer"),
        "p down --name up --model=m --spot trainer"
    );
    for line in ["p up --name down", "p --help", "p local -- up"] {
        assert_eq!(reordered(line), line);
    }
}

#[test]
fn a_slices_selectors_chips_and_hosts_follow_from_its_type() {
    for (options, accelerator, topology, chips, hosts) in [
        ("v4-32", "tpu-v4-podslice", "2x2x4", 4, 4),
        ("v5p --tpu-topology 4x4x8", "tpu-v5p-slice", "4x4x8", 4, 32),
        ("v5litepod-16", "tpu-v5-lite-podslice", "4x4", 4, 4),
        ("v5e-1", "tpu-v5-lite-podslice", "1x1", 1, 1),
        ("v6e-8", "tpu-v6e-slice", "2x4", 8, 1),
        ("tpu-v6e-slice --tpu-topology 2x4 --machines 2", "tpu-v6e-slice", "2x4", 4, 2),
        ("tpu7x-8", "tpu7x", "2x2x1", 4, 1),
    ] {
        let [job, pod, trainer] = job(&format!("--tpu-type {options} -- x"));
        let selector = json!({"cloud.google.com/gke-tpu-accelerator": accelerator, "cloud.google.com/gke-tpu-topology": topology});
        assert_eq!(pod.at("spec.nodeSelector"), &selector);
        assert_eq!(
            (trainer.at("resources.limits"), job.at("spec.completions")),
            (&json!({"google.com/tpu": chips}), &json!(hosts))
        );
    }
    let set = objects("--tpu-type v5e-16 --slices 3 -- x").remove(1);
    let group = &set.items("spec.replicatedJobs")[0];
    assert_eq!([group.at("replicas"), group.at("template.spec.parallelism")], [3, 4]);
}

#[test]
fn a_gpu_pod_on_spot_with_a_bucket_keeps_to_autopilots_rules() {
    let line = "--gpus 2 --gpu-type l4 --cpu 8 --memory 32Gi --spot --bucket gs://b/sub --service-account sa \
                --volume c:/in:ro --volume c:/again --env A=1,2 --label team=x --logdir /data -- x";
    let [job, pod, trainer] = job(line);
    assert_eq!(
        trainer["resources"],
        json!({"requests": {"cpu": "8", "memory": "32Gi"}, "limits": {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": 2}})
    );
    assert_eq!(
        pod.at("spec.nodeSelector"),
        &json!({"cloud.google.com/gke-spot": "true", "cloud.google.com/gke-accelerator": "nvidia-l4"})
    );
    assert_eq!(
        pod.named("spec.volumes", "bucket-0").unwrap().at("csi.volumeAttributes"),
        &json!({"bucketName": "b", "mountOptions": "implicit-dirs,metadata-cache:ttl-secs:0,metadata-cache:negative-ttl-secs:0,only-dir=sub"})
    );
    assert_eq!(pod.lookup("metadata.annotations", "gke-gcsfuse/volumes"), Some("true"));
    assert_eq!(pod.to_string().matches("claimName").count(), 1);
    assert_eq!([&job, &pod].map(|object| object.text("metadata.labels.team")), ["x"; 2]);
    assert_eq!(
        (variable(&trainer, "SHUTDOWN_GRACE"), trainer.named("env", "A").unwrap().text("value")),
        ("10s", "1,2")
    );
    let tensorboard = objects(line)[0].to_string();
    assert!(tensorboard.contains("bucketName") && !tensorboard.contains("nvidia"));
}

#[test]
fn a_read_only_bucket_keeps_its_cache() {
    let job = job("--bucket b:/data:ro -- x")[0].to_string();
    assert!(job.contains(r#""mountOptions":"implicit-dirs""#), "{job}");
}

#[test]
fn a_built_image_is_dated_unless_it_has_a_tag() {
    let build = planned(&format!("{LINGVO} --build . --extra_envs 'A=a b,B=\"'")).unwrap().build.unwrap();
    assert_eq!(build.image, "r:5000/i:2023-11-14_22-13-20");
    assert_eq!(
        build.dockerfile(),
        "FROM tensorflow:lingvo_lib\nENV A=\"a b\"\nENV B=\"\\\"\"\nWORKDIR /tmp/lingvo\nCOPY . .\n"
    );
    let [_, _, trainer] = job("--build . --base-image b --image r:5000/i:mine -- x");
    assert_eq!((trainer.text("image"), trainer.text("imagePullPolicy")), ("r:5000/i:mine", "Always"));
}

#[test]
fn mistakes_name_their_cause() {
    for (line, words) in [
        ("", "nothing to train"),
        ("decoder", "the decoder has no command"),
        ("tensorboard", "needs --logdir"),
        ("--model m", "--model needs --logdir"),
        ("--memory 32 -- x", "a size with a unit"),
        ("--gpu-type l4 -- x", "needs --gpus"),
        ("--gpus 1 --gpu-type z9 -- x", "GKE's full name"),
        ("--gpus 1 --tpu-type v4-8 -- x", "not both"),
        ("--tpu-type v4-32 --machines 2 -- x", "takes 4 machine(s)"),
        ("--tpu-type v4-32 --tpu-topology 2x2x2 -- x", "does not have the 8 chips"),
        ("--tpu-type v5e --tpu-topology 3x3 -- x", "has no topology 3x3"),
        ("--tpu-type v3-32 -- x", "only --framework tensorflow"),
        ("--tpu-type v5e-16 --slices 2 --kind job -- x", "need --kind jobset"),
        ("--bucket s3://b -- x", "a Cloud Storage bucket"),
        ("--bucket a --bucket b -- x", "mounted at /data"),
        ("--build . -- x", "needs --base-image"),
    ] {
        let said = planned(line).err().unwrap_or_else(|| panic!("{line} was taken"));
        assert!(said.contains(words), "{line}: {said}");
    }
}

#[test]
fn the_manual_has_every_option() {
    let manual = include_str!("../../../docs/launcher.md");
    let groups = [
        cli::JOB,
        cli::POD,
        cli::SCHEDULING,
        cli::ACCELERATORS,
        cli::COMPANIONS,
        cli::LINGVO,
        cli::BUILDING,
        crate::cluster::SETTINGS,
        crate::inject::cli::SETTINGS,
    ];
    for setting in groups.concat() {
        assert!(
            [' ', '`'].iter().any(|end| manual.contains(&format!("--{}{end}", setting.name))),
            "{}",
            setting.name
        );
    }
}

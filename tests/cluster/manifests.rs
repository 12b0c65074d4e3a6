//! What the real API server and the real kubectl make of our manifests.

use serde_json::Value;

use super::space::Space;
use super::tfjob_operator::install_definitions;
use crate::harness::*;

const VALIDATE: &str = "kubectl create --dry-run=server --validate=strict -o name -f -";

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn the_server_takes_every_job_that_we_write() {
    let space = or_skip!(Space::new());
    for example in ["gpu-bucket-autopilot", "fairseq-tpu-node", "tpu-slice"] {
        assert_has(
            &space.run(&format!(
                "paceline print -f $REPOSITORY/examples/kubernetes/{example}.yaml | {VALIDATE}"
            )),
            &["job.batch/"],
        );
    }
    for options in [
        "--model m --logdir gs://b --decoder_gpus 1 --gpu_type v100",
        "--gpus 2 --gpu-type l4 --spot --bucket b --service-account s --cpu 1 --memory 1Gi -- x",
        "--tpu-type v5litepod-16 -- x",
    ] {
        assert_has(
            &space.run(&format!("paceline print --name j --image i {options} | {VALIDATE}")),
            &["job.batch/j"],
        );
    }
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn kubeflows_and_jobsets_own_schemas_take_what_we_write() {
    let space = or_skip!(Space::on_own_node());
    let Some(samples) = outside_files("samples").filter(|_| install_definitions(&space)) else { return };
    for kind in ["tfjob", "pytorchjob", "jobset"] {
        assert_has(
            &space.run(&format!(
                "paceline print --name j --image i --machines 4 --kind {kind} -- torchrun t.py | {VALIDATE}"
            )),
            &[kind],
        );
    }
    space.run(&format!("paceline print --name j --image i --tpu-type v4-32 --slices 2 -- x | {VALIDATE}"));
    // Affinities are checked only in a pod, which has the label that JobSet gives it.
    let pod = r#"{apiVersion: "v1", kind: "Pod", metadata: {name: "p", labels: {"jobset.sigs.k8s.io/job-key": "k"}},
                  spec: .spec.replicatedJobs[0].template.spec.template.spec}"#;
    space.run(&format!(
        "paceline print --name j --image i --tpu-type v4-32 --slices 2 -- x | kubectl label --local -f - a=b -o json |
         jq 'select(.kind == \"JobSet\") | {pod}' | {VALIDATE}"
    ));
    space.run(&format!("paceline print -f $REPOSITORY/examples/kubernetes/dgl-tfjob.yaml | {VALIDATE}"));
    for sample in std::fs::read_dir(samples).unwrap().map(|entry| entry.unwrap().path()) {
        let filled_in = format!("sed 's/$K8S_SA_NAME/account/; /namespace: kubeflow/d' {}", sample.display());
        space.run(&format!("{filled_in} | paceline inject -f - -- python3 t.py | {VALIDATE}"));
    }
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn unknown_fields_mean_to_kubectl_what_they_meant_before() {
    let space = or_skip!(Space::new());
    let mut rng = fastrand::Rng::with_seed(7);
    let pieces = [
        "0",
        "1",
        "7",
        "9",
        "_",
        ".",
        "e",
        "x",
        "o",
        "b",
        "+",
        "-",
        ":",
        "n",
        "y",
        "on",
        "No",
        "2001-02-03",
        "~",
        "f",
        "=",
    ];
    let word = |_| (0..rng.usize(1..5)).filter_map(|_| rng.choice(pieces)).collect::<String>();
    let words = (0..4000).map(word).filter(|word| !word.ends_with(':') && word != "-");
    let mut text = String::from(
        "apiVersion: batch/v1\nkind: Job\nmetadata: {name: j}\nspec: {template: {spec: {containers: [{name: t, command: [x]}]}}}\n\
         extra:\n- &a {p: 1, q: 1, on: 2}\n- {q: 0, <<: [*a, {p: 5, r: 5}], r: 6}\n- {k: 1, k: 2}\n- !!str 010\n- !!float 1\n- 1e30\n\
         - >\n  folded\n  text\n- |+\n  kept \n  \ttab\n\n- \"a\\tb\\u0085\\n c\"\n",
    );
    text.extend(words.map(|word| format!("- {word}\n- '{word}'\n")));
    space.scratch.write("job.yaml", &text.replace('\n', "\r\n"));
    let [before, after] = ["cat job.yaml", "paceline inject -f job.yaml"].map(|source| {
        let json = space.run(&format!("{source} | kubectl label --local -f - a=b -o json"));
        serde_json::Deserializer::from_str(&json).into_iter::<Value>().next().unwrap().unwrap()["extra"]
            .as_array()
            .unwrap()
            .clone()
    });
    assert_eq!((before.len(), before.len() > 5000), (after.len(), true));
    assert_eq!(before.iter().zip(&after).find(|(before, after)| before != after), None);
}

#[test]
#[ignore = "needs Kubernetes: run `make test-cluster`"]
fn the_server_takes_other_projects_own_examples_once_they_are_injected() {
    let space = or_skip!(Space::on_own_node());
    let Some(folder) = outside_files("manifests").filter(|_| install_definitions(&space)) else { return };
    let folder = folder.display();
    space.run(&format!(
        "for file in {folder}/crds/*.gz; do gunzip -c $file | kubectl get -f - || gunzip -c $file | kubectl apply --server-side -f -; done
         kubectl wait --for condition=Established crd --all"
    ));
    for name in ["aws-imagenet", "jobset-tpu-multislice", "kf-elastic-imagenet", "kf-jaxjob", "volcano-job"] {
        space
            .run(&format!("sed '/^  namespace:/d' {folder}/{name}.yaml | paceline inject -f - | {VALIDATE}"));
    }
    space.run(&format!(
        "kubectl create cronjob j --image i --schedule @daily --dry-run=client -o yaml -- python3 t.py | paceline inject -f - | {VALIDATE}"
    ));
}

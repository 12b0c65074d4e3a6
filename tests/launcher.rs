//! `paceline inject` and `print`, and whatever else needs no cluster.

use crate::harness::*;

fn paceline(job: &Job, script: &str) -> Process {
    let mut command = job.on_host(0, "bash");
    command.env("PACELINE_AGENT_IMAGE", "registry.example/paceline:1").env("PROGRAM", PACELINE);
    job.start(command.args([
        "-o",
        "pipefail",
        "-c",
        &format!("paceline() {{ \"$PROGRAM\" \"$@\"; }}; {script}"),
    ]))
}

#[test]
fn other_peoples_manifests_are_injected_once() {
    let Some(samples) = outside_files("samples") else { return };
    let job = Job::new(1);
    for sample in std::fs::read_dir(samples).unwrap().map(|entry| entry.unwrap().path()) {
        let inject = format!("paceline inject -f {}", sample.display());
        let needs_command = sample.to_str().unwrap().contains("tfjob");
        if needs_command {
            paceline(&job, &inject).ends(2, &["`-- COMMAND`"]);
        }
        let command = if needs_command { "-- python3 train.py" } else { "" };
        paceline(
            &job,
            &format!("{inject} {command} > once && paceline inject -f - < once | cmp - once && cat once"),
        )
        .ends(0, &["/paceline/agent"]);
    }
}

#[test]
fn a_cell_picks_one_context_or_lists_the_candidates() {
    let job = Job::new(1).env("KUBECONFIG", "absent:config");
    let contexts = ["gke_p_tpu-east", "gke_p_gpu-east"]
        .map(|name| format!("{{name: {name}, context: {{cluster: c, user: u}}}}"));
    job.write(
        "config",
        &format!(
            "contexts: [{}]\nclusters: [{{name: c, cluster: {{server: 'http://{}'}}}}]",
            contexts.join(", "),
            job.meeting()
        ),
    );
    let launch =
        |rest: &str| paceline(&job, &format!("paceline --name=j --model=m --image=i --logdir=gs://b {rest}"));
    launch("--trainer_cell=tpu --decoder_cell=gpu print").ends(
        0,
        &["# The trainer, for the context gke_p_tpu-east", "# The decoder, for the context gke_p_gpu-east"],
    );
    launch("--trainer_cell=east down trainer")
        .ends(2, &["matches several contexts:\n  gke_p_tpu-east\n  gke_p_gpu-east"]);
    launch("--trainer_cell=west up trainer")
        .ends(2, &["west matches no context; there are:\n  gke_p_tpu-east"]);
    launch("up trainer").ends(2, &["no current context"]);
    launch("--trainer_cell=tpu up trainer").ends(1, &["cannot reach context gke_p_tpu-east"]);
}

#[test]
fn what_is_printed_is_already_injected_and_has_no_secret() {
    let script = "paceline print --name j --image i -n ns --machines 2 -- x > out && paceline inject -f out | cmp - out && cat out";
    let log =
        paceline(&Job::new(1).env("PACELINE_TOKEN", "hush"), script).ends(0, &["kind: Job", "namespace: ns"]);
    assert!(!log.contains("hush") && !log.contains("stringData") && !log.contains("\ndata:"));
    assert_has(&log, &["PACELINE_TOKEN", "kubernetes.io/service-account-token"]);
}

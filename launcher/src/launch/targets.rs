//! Each target's plain manifest, as a user would write it. `inject` does the rest.

use paceline_plan::parse;
use serde_json::{Value, json};

use crate::inject::JOB_LABEL;
use crate::manifest::Object;

const TENSORBOARD_PORT: u16 = 6006;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Job,
    TfJob,
    PyTorchJob,
    JobSet,
}

impl Kind {
    pub(super) fn parse(word: &str) -> Result<Self, String> {
        let kinds = [
            ("job", Self::Job),
            ("tfjob", Self::TfJob),
            ("pytorchjob", Self::PyTorchJob),
            ("jobset", Self::JobSet),
        ];
        parse::choice(&kinds, word)
    }

    pub(super) fn container_name(self) -> &'static str {
        match self {
            Self::TfJob => "tensorflow",
            Self::PyTorchJob => "pytorch",
            Self::Job | Self::JobSet => "trainer",
        }
    }

    /// Only a JobSet can have more than one slice.
    pub(super) fn workload(self, name: &str, machines: u32, slices: u32, template: Value) -> Value {
        let replicas = |count: u32| json!({"replicas": count, "template": template});
        let job = |pods: u32| json!({"completions": pods, "parallelism": pods, "template": template});
        let (api, kind, mut spec) = match self {
            Self::Job => ("batch/v1", "Job", job(machines)),
            Self::TfJob => (
                "kubeflow.org/v1",
                "TFJob",
                json!({"successPolicy": "AllWorkers", "tfReplicaSpecs": {"Worker": replicas(machines)}}),
            ),
            Self::PyTorchJob => {
                ("kubeflow.org/v1", "PyTorchJob", json!({"pytorchReplicaSpecs": {"Master": replicas(1)}}))
            }
            Self::JobSet => {
                let workers = json!({"name": "workers", "replicas": slices, "template": {"spec": job(machines / slices)}});
                ("jobset.x-k8s.io/v1alpha2", "JobSet", json!({"replicatedJobs": [workers]}))
            }
        };
        if self == Self::PyTorchJob && machines > 1 {
            spec.set("pytorchReplicaSpecs.Worker", replicas(machines - 1));
        }
        let mut workload = json!({"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec});
        if slices > 1 {
            // Each child Job gets a slice to itself.
            *workload.slot("metadata.annotations").entry("alpha.jobset.sigs.k8s.io/exclusive-topology") =
                "cloud.google.com/gke-nodepool".into();
        }
        workload
    }
}

/// It has no login, so its Service stays inside the cluster.
pub(super) fn tensorboard(name: &str, logdir: &str, mut template: Value, mut container: Value) -> Vec<Value> {
    container.set(
        "command",
        json!([
            "tensorboard",
            format!("--logdir={logdir}"),
            "--host=0.0.0.0",
            format!("--port={TENSORBOARD_PORT}")
        ]),
    );
    container.set("ports", json!([{"name": "http", "containerPort": TENSORBOARD_PORT}]));
    container.set("readinessProbe", json!({"tcpSocket": {"port": "http"}}));
    template.put("spec.containers", container);
    // It has nothing to save.
    template.set("spec.terminationGracePeriodSeconds", 1);
    *template.slot("metadata.labels").entry(JOB_LABEL) = name.into();
    let service = json!({"type": "ClusterIP", "selector": {JOB_LABEL: name}, "ports": [{"name": "http", "port": TENSORBOARD_PORT}]});
    let deployment =
        json!({"replicas": 1, "selector": {"matchLabels": {JOB_LABEL: name}}, "template": template});
    vec![
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": deployment}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service}),
    ]
}

pub(super) fn tensorboard_hint(name: &str) -> String {
    format!(
        "to see TensorBoard, run `kubectl port-forward service/{name} {TENSORBOARD_PORT}` in its namespace"
    )
}

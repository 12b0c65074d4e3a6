//! Tries a new job's images before `reload` takes the old job down.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kube::api::DeleteParams;
use paceline_support::console;
use serde_json::{Value, json};

use super::{Cluster, progress};
use crate::inject;
use crate::manifest::{Object, security};

const POLL: Duration = Duration::from_millis(250);
const PULL_ERRORS: [&str; 5] =
    ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable"];

fn images(spec: &Value) -> impl Iterator<Item = &str> {
    let containers = spec.items("initContainers").iter().chain(spec.items("containers"));
    containers.filter_map(|container| container.at("image").as_str())
}

/// A pod that runs no program, on a node that the job has, where no taint or scheduler can hold it up.
fn trial(spec: &Value, image: &str, node: &str, wait: Duration) -> Value {
    let amounts = json!({"cpu": "100m", "memory": "64Mi"});
    let mut container = json!({"name": "image", "image": image, "command": ["/paceline-starts-nothing"], "resources": {"limits": amounts}});
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "paceline-pull-"}, "spec": {
        "nodeName": node, "restartPolicy": "Never", "activeDeadlineSeconds": wait.as_secs(),
        "serviceAccountName": spec.at("serviceAccountName"), "imagePullSecrets": spec.at("imagePullSecrets"),
        "automountServiceAccountToken": false,
    }});
    security::restrict(pod.slot("spec"), &mut container, security::NOBODY);
    pod.put("spec.containers", container);
    pod
}

/// `None` while the image is being pulled.
fn outcome(pod: &Value) -> Option<Result<(), String>> {
    let state =
        pod.items("status.containerStatuses").first().map_or(&Value::Null, |status| status.at("state"));
    match state.text("waiting.reason") {
        reason if PULL_ERRORS.contains(&reason) => Some(Err(progress::explanation(state.at("waiting")))),
        "" | "ContainerCreating" if !progress::has_started(pod) && pod.text("status.phase") != "Failed" => {
            None
        }
        _ => Some(Ok(())),
    }
}

impl Cluster {
    pub(crate) async fn try_new_images(&self, objects: &[Value], wait: Duration) -> Result<(), String> {
        for workload in objects.iter().filter(|object| inject::is_workload(object)) {
            let mut pods = self.pods_of(workload.stem()).await.map_err(|refusal| refusal.text)?;
            pods.retain(progress::is_running);
            let Some(node) = pods.first().map(|pod| pod.text("spec.nodeName")) else { continue };
            let mut known = BTreeSet::from_iter(pods.iter().flat_map(|pod| images(pod.at("spec"))));
            let train_job = json!({"containers": [workload.at("spec.trainer")]});
            for spec in inject::pod_specs(workload).into_iter().chain([&train_job]) {
                for image in images(spec).filter(|image| known.insert(image)) {
                    console::note(&format!("pulling {image} before the running job is stopped"));
                    self.pull(&trial(spec, image, node, wait), wait).await.map_err(|why| {
                        format!("cannot pull {image}, so the running job is left as it is: {why}")
                    })?;
                }
            }
        }
        Ok(())
    }

    async fn pull(&self, trial: &Value, wait: Duration) -> Result<(), String> {
        let (pods, deadline) = (self.core("pods"), Instant::now() + wait);
        let pod = match self.create(&pods, trial, false).await {
            Ok(pod) => pod,
            Err(refusal) if refusal.code == 403 => {
                console::note(&format!("warning: the image is not tried first: {refusal}"));
                return Ok(());
            }
            Err(refusal) => return Err(refusal.text),
        };
        let pulled = loop {
            match self.existing(&pods, &pod).await.map(|now| outcome(&now?)) {
                Ok(Some(pulled)) => break pulled,
                _ if Instant::now() > deadline => break Err("it has not arrived within --wait".into()),
                _ => tokio::time::sleep(POLL).await,
            }
        };
        let _ = self.send(pods.delete(pod.name(), &DeleteParams::default().grace_period(0))).await;
        pulled
    }
}

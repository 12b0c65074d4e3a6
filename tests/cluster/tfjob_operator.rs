//! Stands in for Kubeflow's operator, for one TFJob: its pods, Services, TF_CONFIG and verdict.

use serde_json::{Map, Value, json};

use super::space::Space;
use crate::harness::*;

pub struct Operator<'a> {
    space: &'a Space,
    /// Kubeflow's own runs here, so there is nothing to do.
    is_real: bool,
}

/// Installs the real definitions if they are at hand, and says whether they were.
pub fn install_definitions(space: &Space) -> bool {
    let Some(folder) = outside_files("crds") else { return false };
    space.run(&format!(
        "for file in {}/*.gz; do gunzip -c $file | kubectl get -f - || gunzip -c $file | kubectl apply --server-side -f -; done",
        folder.display()
    ));
    eventually(|| space.try_run("kubectl get tfjobs,pytorchjobs,jobsets"));
    true
}

impl<'a> Operator<'a> {
    pub fn install(space: &'a Space) -> Self {
        let is_real = space.has_controller("tfjobs");
        if !is_real && !install_definitions(space) {
            let schema =
                json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
            let spec = json!({"group": "kubeflow.org", "scope": "Namespaced", "names": {"kind": "TFJob", "plural": "tfjobs"}, "versions": [version]});
            let name = json!({"name": "tfjobs.kubeflow.org"});
            space.create(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": name, "spec": spec}));
            eventually(|| space.try_run("kubectl get tfjobs"));
        }
        Self { space, is_real }
    }

    #[track_caller]
    pub fn run_until(&self, mut is_done: impl FnMut() -> bool) {
        until("the TFJob gets that far", || {
            self.space.list("tfjobs").iter().filter(|_| !self.is_real).for_each(|job| self.reconcile(job));
            is_done()
        });
    }

    fn reconcile(&self, job: &Value) {
        let (name, pods) = (job["metadata"]["name"].as_str().unwrap(), self.space.list("pods"));
        let types = job["spec"]["tfReplicaSpecs"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(kind, spec)| (kind.to_lowercase(), spec));
        let indexes = |spec: &Value| 0..spec["replicas"].as_u64().unwrap_or(1);
        let host = |kind: &str, index| format!("{name}-{kind}-{index}.{}.svc:2222", self.space.name);
        let cluster: Map<_, _> = types
            .clone()
            .map(|(kind, spec)| (kind.clone(), indexes(spec).map(|index| host(&kind, index)).collect()))
            .collect();
        let mut workers = Vec::new();
        for (kind, spec, index) in
            types.flat_map(|(kind, spec)| indexes(spec).map(move |index| (kind.clone(), spec, index)))
        {
            let pod_name = format!("{name}-{kind}-{index}");
            let pod = pods.iter().find(|pod| pod["metadata"]["name"] == *pod_name);
            let code = pod.and_then(|pod| {
                pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"].as_u64()
            });
            workers.extend((kind == "worker").then_some(code == Some(0)));
            if kind == "chief" && code == Some(0) {
                return self.conclude(name, "Succeeded");
            }
            let is_dynamic = job["spec"]["enableDynamicWorker"] == true;
            let is_terminating = pod.is_some_and(|pod| pod["metadata"]["deletionTimestamp"].is_string());
            match code {
                None if is_terminating && !(is_dynamic && kind == "worker") => {
                    return self.conclude(name, "Failed");
                }
                _ if pod.is_none() => {
                    let sparse =
                        json!({"worker": {index.to_string(): host(&kind, index)}, "ps": cluster.get("ps")});
                    let cluster = if is_dynamic { sparse } else { cluster.clone().into() };
                    let config = json!({"cluster": cluster, "task": {"type": kind, "index": index}, "environment": "cloud"});
                    self.make_pod(job, &pod_name, spec["template"].clone(), &config);
                }
                Some(128..) if spec["restartPolicy"] == "ExitCode" => {
                    _ = self.space.run(&format!("kubectl delete pod {pod_name} --ignore-not-found"))
                }
                Some(1..) => return self.conclude(name, "Failed"),
                _ => {}
            }
        }
        let needed = if job["spec"]["successPolicy"] == "AllWorkers" { workers.len() } else { 1 };
        if !cluster.contains_key("chief")
            && !workers.is_empty()
            && workers.iter().take(needed).all(|has_succeeded| *has_succeeded)
        {
            self.conclude(name, "Succeeded");
        }
    }

    /// The Service does not publish addresses that are not ready.
    fn make_pod(&self, job: &Value, name: &str, mut pod: Value, config: &Value) {
        let owner = json!([{
            "apiVersion": "kubeflow.org/v1", "kind": "TFJob", "name": job["metadata"]["name"], "uid": job["metadata"]["uid"],
            "controller": true, "blockOwnerDeletion": true,
        }]);
        let labels = json!({
            "training.kubeflow.org/job-name": job["metadata"]["name"],
            "training.kubeflow.org/replica-type": config["task"]["type"],
            "training.kubeflow.org/replica-index": config["task"]["index"].to_string(),
        });
        if self.space.try_run(&format!("kubectl get service {name}")).is_err() {
            let spec = json!({"clusterIP": "None", "selector": labels, "ports": [{"name": "tfjob-port", "port": 2222}]});
            self.space.create(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "ownerReferences": owner}, "spec": spec}));
        }
        (pod["apiVersion"], pod["kind"], pod["spec"]["restartPolicy"]) =
            ("v1".into(), "Pod".into(), "Never".into());
        (pod["metadata"]["name"], pod["metadata"]["ownerReferences"]) = (name.into(), owner);
        pod["metadata"]["labels"].as_object_mut().unwrap().extend(labels.as_object().unwrap().clone());
        pod["spec"]["containers"][0]["env"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "TF_CONFIG", "value": config.to_string()}));
        self.space.create(&pod);
    }

    fn conclude(&self, name: &str, verdict: &str) {
        let status = json!({"status": {"conditions": [{"type": verdict, "status": "True"}]}});
        self.space
            .run(&format!("kubectl patch tfjob {name} --subresource status --type merge -p '{status}'"));
    }
}

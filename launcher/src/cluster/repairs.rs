//! What `up --follow` does for a job that its controller would leave stuck.

use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::core::Request;
use serde_json::{Value, json};

use super::{Cluster, Refusal, in_time};
use crate::manifest::Object;

impl Cluster {
    /// As Kubernetes does with the pods of a node that is marked as out of service.
    pub(super) async fn give_up_on(&self, pod: &Value) -> Result<(), Refusal> {
        let condition = json!({"type": "DisruptionTarget", "status": "True", "reason": "NodeLost"});
        let uid = pod.text("metadata.uid");
        let failed = Patch::Strategic(
            json!({"metadata": {"uid": uid}, "status": {"phase": "Failed", "conditions": [condition]}}),
        );
        in_time(self.pod_api().patch_status(pod.name(), &PatchParams::default(), &failed)).await?;
        let only_this = Preconditions { uid: Some(uid.into()), resource_version: None };
        let at_once = DeleteParams::default().grace_period(0).preconditions(only_this);
        in_time(self.pod_api().delete(pod.name(), &at_once)).await.map(drop)
    }

    pub(super) async fn exits_told_of(&self, workload: &Value) -> Vec<Value> {
        let which = format!("reason=ExitedWithCode,involvedObject.uid={}", workload.text("metadata.uid"));
        self.events(&which).await
    }

    /// Kubeflow has no other way to fail a job from outside.
    pub(super) async fn expire(&self, collection: &Request, workload: &Value) -> Result<(), Refusal> {
        let at_once =
            json!({"spec": {"runPolicy": {"activeDeadlineSeconds": 1, "cleanPodPolicy": "Running"}}});
        self.patch(collection, workload, &at_once).await
    }
}

//! Has what `up` made go with a workload that a TTL deletes.
//!
//! No other workload is made an owner: deleting one in the foreground would take the Service from pods that still save.

use std::time::Duration;

use paceline_support::console;
use serde_json::{Value, json};

use super::objects::Placed;
use super::{Cluster, Maker};
use crate::inject;
use crate::manifest::Object;

fn has_ttl(workload: &Value) -> bool {
    ["spec", "spec.runPolicy"].iter().any(|spec| !workload.at(spec).at("ttlSecondsAfterFinished").is_null())
}

impl Cluster {
    /// `made` are the target's objects. TensorBoard goes with the trainer.
    pub(crate) async fn tie_to_workloads(&self, maker: &Maker<'_>, made: &[Placed]) {
        let workloads = Vec::from_iter(made.iter().map(|(_, it)| it).filter(|it| inject::is_workload(it)));
        if workloads.is_empty() || !workloads.iter().all(|workload| has_ttl(workload)) {
            return;
        }
        let reference = |it: &&Value| json!({"apiVersion": it.at("apiVersion"), "kind": it.kind(), "name": it.name(), "uid": it.at("metadata.uid")});
        if let Err(why) = self.set_owners(maker, workloads.iter().map(reference).collect()).await {
            console::note(&format!(
                "warning: the TTL will leave some objects for `paceline down` to delete: {why}"
            ));
        }
    }

    /// Deletes what `up` made for a target, and says how many objects there were.
    pub(crate) async fn remove(&self, maker: &Maker<'_>, wait: Duration) -> Result<usize, String> {
        let objects = self.find(maker).await?;
        if objects.iter().any(|(_, object)| has_ttl(object)) {
            self.set_owners(maker, Value::Null).await?;
        }
        self.delete_all(objects, wait).await
    }

    async fn set_owners(&self, maker: &Maker<'_>, owners: Value) -> Result<(), String> {
        let mut objects = self.find(maker).await?;
        if maker.target == "trainer" {
            objects.extend(self.find(&Maker { job: maker.job, target: "tensorboard" }).await?);
        }
        let changes = json!({"metadata": {"ownerReferences": owners}});
        let is_to_change =
            |object: &Value| !inject::is_workload(object) && *object.at("metadata.ownerReferences") != owners;
        for (collection, object) in objects.iter().filter(|(_, object)| is_to_change(object)) {
            self.patch(collection, object, &changes).await.map_err(|refusal| refusal.text)?;
        }
        Ok(())
    }
}

//! Finds the workloads that run under the agent, whatever their kind and whoever made them.

use futures_util::future::join_all;
use kube::api::ListParams;
use kube::core::Request;
use serde_json::Value;

use super::{Cluster, Refusal};
use crate::inject;
use crate::manifest::Object;

pub(super) const KINDS: [&str; 10] = [
    "batch/v1 Job",
    "apps/v1 StatefulSet",
    "kubeflow.org/v1 TFJob",
    "kubeflow.org/v1 PyTorchJob",
    "kubeflow.org/v1 JAXJob",
    "kubeflow.org/v2beta1 MPIJob",
    "jobset.x-k8s.io/v1alpha2 JobSet",
    "trainer.kubeflow.org/v1alpha1 TrainJob",
    "leaderworkerset.x-k8s.io/v1 LeaderWorkerSet",
    "batch.volcano.sh/v1alpha1 Job",
];

impl Cluster {
    /// A list leaves the kind out of its items, so this puts it back.
    pub(super) async fn list_kind(
        &self,
        full_kind: &str,
        selection: &ListParams,
    ) -> Result<(Request, Vec<Value>), Refusal> {
        let (api, kind) = full_kind.split_once(' ').unwrap_or_default();
        let collection = self.collection(api, kind).await?;
        let mut objects = self.list(&collection, selection).await?;
        for object in &mut objects {
            object.set("apiVersion", api);
            object.set("kind", kind);
        }
        Ok((collection, objects))
    }

    /// With what the server said of each kind that we may not list.
    pub(super) async fn workloads(
        &self,
        selection: &ListParams,
    ) -> Result<(Vec<Value>, Vec<String>), String> {
        let (mut all, mut forbidden) = (Vec::new(), Vec::new());
        for listed in join_all(KINDS.map(|kind| self.list_kind(kind, selection))).await {
            match listed {
                Ok((_, objects)) => all.extend(objects),
                Err(refusal) if refusal.is_absence() => {}
                Err(refusal) if refusal.code == 403 => forbidden.push(refusal.text),
                Err(refusal) => return Err(format!("cannot list the jobs in {self}: {refusal}")),
            }
        }
        // A TrainJob has the agent by its runtime, and so in its JobSet.
        let (supervised, plain): (Vec<_>, Vec<_>) = all.into_iter().partition(inject::is_supervised);
        let owners =
            Vec::from_iter(supervised.iter().filter_map(inject::owning_workload).map(|it| it.at("uid")));
        let owns_one = |it: &Value| it.kind() == "TrainJob" && owners.contains(&it.at("metadata.uid"));
        let by_their_children = Vec::from_iter(plain.into_iter().filter(owns_one));
        // Each Job of a CronJob is a job of its own.
        let stands_alone = |it: &Value| {
            // A LeaderWorkerSet's workers belong to its leader's pod.
            let is_of_workers = it.kind() == "StatefulSet"
                && it.items("metadata.ownerReferences").iter().any(|owner| owner.kind() == "Pod");
            !is_of_workers && inject::owning_workload(it).is_none_or(|owner| owner.kind() == "CronJob")
        };
        Ok((supervised.into_iter().filter(stands_alone).chain(by_their_children).collect(), forbidden))
    }

    /// The job's workload, or null if only its pods are there, and those pods.
    pub(super) async fn job(&self, name: &str) -> Result<(Value, Vec<Value>), String> {
        self.job_if_any(name).await.map_err(|missing| missing.why)
    }

    pub(super) async fn job_if_any(&self, name: &str) -> Result<(Value, Vec<Value>), Missing> {
        let (mut found, forbidden) =
            self.workloads(&ListParams::default().fields(&format!("metadata.name={name}"))).await?;
        let workload = found.pop().unwrap_or_default();
        let pods = self.pods_of(if workload.is_null() { name } else { job_label(&workload) }).await;
        let mut pods = pods.map_err(|refusal| format!("cannot look for {name} in {self}: {refusal}"))?;
        pods.retain(|pod| workload.is_null() || is_pod_of(pod, &workload));
        if !workload.is_null() || !pods.is_empty() {
            return Ok((workload, pods));
        }
        let rest = forbidden.first().map_or("no workload with the agent has that name".into(), |why| {
            format!("you may not look for its workload: {why}")
        });
        let why = format!("no job named {name} has pods in {self}, and {rest}");
        Err(Missing {
            why,
            ruled_out: if forbidden.is_empty() { RuledOut::Workload } else { RuledOut::Pods },
        })
    }
}

/// Why a job was not found.
pub(super) struct Missing {
    pub why: String,
    pub ruled_out: RuledOut,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RuledOut {
    Nothing,
    Pods,
    /// And its pods.
    Workload,
}

impl From<String> for Missing {
    fn from(why: String) -> Self {
        Self { why, ruled_out: RuledOut::Nothing }
    }
}

/// A setting that its pods are given.
fn variable<'a>(workload: &'a Value, name: &str) -> Option<&'a str> {
    let specs = inject::pod_specs(workload.at("spec")).into_iter();
    let mut containers = specs.flat_map(|it| it.items("containers")).chain([workload.at("spec.trainer")]);
    containers.find_map(|it| inject::variables::value(it, name))
}

pub(super) fn coordinator_of(workload: &Value) -> Option<&str> {
    variable(workload, "PACELINE_COORDINATOR")
}

/// As a standalone coordinator knows it. Of a LeaderWorkerSet's groups, this is the first.
pub(super) fn job_name(workload: &Value) -> String {
    let (namespace, name) = (workload.text("metadata.namespace"), workload.name());
    let given =
        variable(workload, "PACELINE_JOB").unwrap_or("$(PACELINE_POD_NAMESPACE)/$(PACELINE_POD_OWNER)");
    let sources = [("NAMESPACE", namespace), ("OWNER", name), ("GROUP", "0")];
    let known = sources
        .iter()
        .fold(given.to_owned(), |job, (source, it)| job.replace(&format!("$(PACELINE_POD_{source})"), it));
    if known.contains("$(") { format!("{namespace}/{name}") } else { known }
}

fn job_label(workload: &Value) -> &str {
    let of_a_job = workload.lookup("spec.template.metadata.labels", inject::JOB_LABEL);
    of_a_job.unwrap_or(workload.stem())
}

/// Workloads that were made from one `generateName`, or by one CronJob, give their pods one label.
pub(super) fn is_pod_of(pod: &Value, workload: &Value) -> bool {
    let label = |name| pod.lookup("metadata.labels", name);
    let is_labelled =
        [inject::JOB_LABEL, "jobset.sigs.k8s.io/jobset-name"].map(label).contains(&Some(job_label(workload)));
    // A copy under a longer name has the same label too.
    let is_anothers = workload.kind() == "Job" && label("job-name").is_some_and(|it| it != workload.name());
    is_labelled
        && !is_anothers
        && pod.at("metadata.namespace") == workload.at("metadata.namespace")
        && pod.name().starts_with(workload.name())
}

//! A job's announcements, as Events on its workload.

use kube::api::{ListParams, PostParams};
use paceline_model::{JobEvent, Topic, split_job_name, text};
use paceline_support::screen::history::timestamp;
use serde_json::{Value, json};

use super::{Cluster, destination};
use crate::inject::{self, variables};
use crate::manifest::Object;

const MESSAGE_BYTES: usize = 1024;

impl Cluster {
    /// An error is worth another try, which posts nothing twice. A job with no workload has nowhere to put them.
    pub(crate) async fn post_events(&self, job: &str, events: &[JobEvent]) -> Result<(), String> {
        // A namespace's key admits only names that begin with it, so no job can reach another team's workloads.
        let (namespace, name) = split_job_name(job);
        let Ok(namespace) = destination::namespace(namespace) else { return Ok(()) };
        let cluster = self.in_namespace(&namespace);
        let Some(workload) = cluster.workload_of(job, name).await? else { return Ok(()) };
        // An earlier one was about a workload that this one has replaced.
        for event in
            events.iter().filter(|it| *timestamp(it.at) >= *workload.text("metadata.creationTimestamp"))
        {
            let body = as_object(event, &workload).to_string().into();
            match cluster.send(cluster.core("events").create(&PostParams::default(), body)).await {
                Err(refusal) if matches!(refusal.code, 0 | 429 | 500..) => {
                    return Err(format!("cannot post an Event for {job}: {refusal}"));
                }
                Err(refusal) if refusal.code != 409 => {
                    tracing::warn!("an Event for {job} was refused: {refusal}")
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn workload_of(&self, job: &str, name: &str) -> Result<Option<Value>, String> {
        if destination::namespace(name).is_ok() {
            let (named, _) =
                self.workloads(&ListParams::default().fields(&format!("metadata.name={name}"))).await?;
            if let Some(workload) = named.into_iter().next() {
                return Ok(Some(workload));
            }
        }
        Ok(self.workloads(&ListParams::default()).await?.0.into_iter().find(|it| runs_as(it, job, name)))
    }
}

/// For a job that is not named as its workload is: by `--job`, or as one group of a LeaderWorkerSet.
fn runs_as(workload: &Value, job: &str, name: &str) -> bool {
    let containers = inject::pod_specs(workload.at("spec")).into_iter().flat_map(|it| it.items("containers"));
    let mut given = containers.filter_map(|it| variables::value(it, "PACELINE_JOB"));
    let is_group = name
        .rsplit_once('-')
        .is_some_and(|(set, group)| set == workload.name() && group.parse::<u32>().is_ok());
    given.any(|it| it == job) || (workload.kind() == "LeaderWorkerSet" && is_group)
}

fn as_object(event: &JobEvent, workload: &Value) -> Value {
    let (kind, reason) = match event.topic {
        Topic::Restart => ("Warning", "Restarting"),
        Topic::Stall => ("Warning", "Stalled"),
        Topic::Straggler => ("Warning", "Straggler"),
        Topic::SetAside => ("Warning", "MachineSetAside"),
        Topic::Finding => ("Warning", "TrainingLooksWrong"),
        Topic::Succeeded => ("Normal", "TrainingSucceeded"),
        Topic::Failed => ("Warning", "TrainingFailed"),
        Topic::Cancelled => ("Normal", "TrainingCancelled"),
    };
    let (metadata, at) = (workload.at("metadata"), timestamp(event.at));
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": format!("paceline.{:016x}", event.id)},
        "involvedObject": {
            "apiVersion": workload.at("apiVersion"),
            "kind": workload.kind(),
            "namespace": metadata.at("namespace"),
            "name": workload.name(),
            "uid": metadata.at("uid"),
        },
        "type": kind,
        "reason": reason,
        "message": text::line(&event.text, MESSAGE_BYTES),
        "source": {"component": "paceline"},
        "reportingComponent": "paceline",
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_under_another_name_finds_its_workload() {
        let set = json!({"kind": "LeaderWorkerSet", "metadata": {"name": "s"}});
        assert_eq!(
            ["s-0", "s-x", "t-0"].map(|name| runs_as(&set, &format!("a/{name}"), name)),
            [true, false, false]
        );
        let pod = json!({"containers": [{"env": [variables::literal("PACELINE_JOB", "a/bert")]}]});
        let job = json!({"kind": "Job", "metadata": {"name": "j"}, "spec": {"template": {"spec": pod}}});
        assert_eq!(["bert", "j-0"].map(|name| runs_as(&job, &format!("a/{name}"), name)), [true, false]);
    }
}

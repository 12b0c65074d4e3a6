//! A job's announcements, as Events on its workload.

use kube::api::{ListParams, PostParams};
use paceline_model::{JobEvent, Topic, split_job_name, text};
use paceline_support::screen::history::timestamp;
use serde_json::{Value, json};

use super::{Cluster, destination, workloads};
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

    /// Most jobs are named as their workload is, which spares a list of them all.
    async fn workload_of(&self, job: &str, name: &str) -> Result<Option<Value>, String> {
        let named = destination::namespace(name)
            .map(|name| ListParams::default().fields(&format!("metadata.name={name}")));
        for selection in named.into_iter().chain([ListParams::default()]) {
            let (found, forbidden) = self.workloads(&selection).await?;
            forbidden
                .first()
                .iter()
                .for_each(|why| tracing::warn!("the workload of {job} may be missed: {why}"));
            if let Some(workload) = found.into_iter().find(|it| runs_as(it, job)) {
                return Ok(Some(workload));
            }
        }
        Ok(None)
    }
}

fn runs_as(workload: &Value, job: &str) -> bool {
    let own = workloads::job_name(workload);
    let set_of = |job: &str| {
        job.rsplit_once('-').filter(|(_, group)| group.parse::<u32>().is_ok()).map(|it| it.0.to_owned())
    };
    own == job
        || (workload.kind() == "LeaderWorkerSet" && set_of(job).is_some() && set_of(job) == set_of(&own))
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
        let workload = |kind, job| {
            let pod =
                json!({"containers": [{"env": [crate::inject::variables::literal("PACELINE_JOB", job)]}]});
            json!({"kind": kind, "metadata": {"namespace": "a", "name": "s"}, "spec": {"template": {"spec": pod}}})
        };
        let own = "$(PACELINE_POD_NAMESPACE)/$(PACELINE_POD_OWNER)";
        for (kind, given, expected) in [
            ("Job", own.into(), "a/s"),
            ("Job", "a/bert".into(), "a/bert"),
            ("LeaderWorkerSet", format!("{own}-$(PACELINE_POD_GROUP)"), "a/s-3"),
        ] {
            let (workload, jobs) =
                (workload(kind, given), ["a/s", "a/bert", "a/s-3", "a/s-x", "a/t-3", "b/s"]);
            assert_eq!(Vec::from_iter(jobs.into_iter().filter(|job| runs_as(&workload, job))), [expected]);
        }
    }
}

//! Starts the chart's coordinator without its history's volume, if Kubernetes cannot give it that. Jobs need only the coordinator.

use std::time::{Duration, SystemTime};

use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::Cluster;
use crate::manifest::Object;

const COORDINATOR: &str = "paceline-coordinator";
const VOLUME: &str = "history";
/// What the scheduler says of a claim that will not come by itself.
const GONE: [&str; 3] = ["not found", "is being deleted", "non-existent"];
const GONE_FOR: Duration = Duration::from_secs(10);
/// Kubernetes takes six minutes to detach a volume from a dead node. The pod is five minutes late by then, and trainers stop after fifteen.
const STUCK_FOR: Duration = Duration::from_secs(7 * 60);

impl Cluster {
    /// The next upgrade or sync of the chart puts the volume back.
    pub(crate) async fn do_without_a_lost_volume(&self) -> Result<(), String> {
        let pods = self.pods(&format!("app.kubernetes.io/name={COORDINATOR}")).await.map_err(|it| it.text)?;
        let Some(pod) = pods.iter().find(|pod| pod.text("status.phase") == "Pending") else { return Ok(()) };
        let events = self.events(&format!("involvedObject.uid={}", pod.text("metadata.uid"))).await;
        let Some(why) = obstacle(pod, &events, SystemTime::now()) else { return Ok(()) };
        let gone = |key: &str, value| json!([{key: value, "$patch": "delete"}]);
        let container = json!({"name": "coordinator", "volumeMounts": gone("mountPath", "/history")});
        let changes = json!({"spec": {"template": {"spec": {"volumes": gone("name", VOLUME), "containers": [container]}}}});
        let deployments = self.collection("apps/v1", "Deployment").await.map_err(|it| it.text)?;
        let request = deployments.patch(COORDINATOR, &PatchParams::default(), &Patch::Strategic(changes));
        self.send(request).await.map_err(|it| it.text)?;
        tracing::warn!(
            "the coordinator starts without its history, until the chart is upgraded again: {why}"
        );
        Ok(())
    }
}

/// What Kubernetes says of the volume, once a pending pod has waited for it long enough.
fn obstacle<'a>(pod: &'a Value, events: &'a [Value], now: SystemTime) -> Option<&'a str> {
    let claim = pod.named("spec.volumes", VOLUME)?.at("persistentVolumeClaim.claimName").as_str()?;
    let waited =
        now.duration_since(humantime::parse_rfc3339(pod.text("metadata.creationTimestamp")).ok()?).ok()?;
    let unscheduled = pod.items("status.conditions").iter().find(|it| it.text("reason") == "Unschedulable");
    if let Some(why) = unscheduled.map(|it| it.text("message")) {
        let is_gone = why.contains(claim) && GONE.iter().any(|it| why.contains(it));
        return (why.to_lowercase().contains("volume")
            && waited >= if is_gone { GONE_FOR } else { STUCK_FOR })
        .then_some(why);
    }
    // The sandbox is made only once all volumes are mounted. The pod's other volume is its key.
    let has_sandbox = !pod.text("status.podIP").is_empty();
    let is_about_it = |it: &&Value| {
        matches!(it.text("reason"), "FailedAttachVolume" | "FailedMount")
            && !it.text("message").contains("volume \"key\"")
    };
    events
        .iter()
        .rfind(is_about_it)
        .filter(|_| !has_sandbox && waited >= STUCK_FOR)
        .map(|it| it.text("message"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_wait_for_that_volume_gives_it_up() {
        let made = "2027-01-01T00:00:00Z";
        let volumes = json!([{"name": VOLUME, "persistentVolumeClaim": {"claimName": "past"}}]);
        for (unscheduled, event, after) in [
            ("persistentvolumeclaim \"past\" not found", ["", ""], Some(10)),
            ("pod has unbound immediate PersistentVolumeClaims", ["", ""], Some(420)),
            ("3 node(s) had volume node affinity conflict", ["", ""], Some(420)),
            ("3 Insufficient cpu", ["", ""], None),
            ("", ["FailedAttachVolume", "Multi-Attach error for volume \"pvc-1\""], Some(420)),
            ("", ["FailedMount", "MountVolume.SetUp failed for volume \"key\""], None),
            ("", ["Failed", "ErrImagePull"], None),
        ] {
            let conditions = json!([{"reason": if unscheduled.is_empty() { "" } else { "Unschedulable" }, "message": unscheduled}]);
            let pod = json!({"metadata": {"creationTimestamp": made}, "spec": {"volumes": volumes}, "status": {"conditions": conditions}});
            let events = [json!({"reason": event[0], "message": event[1]})];
            let at = |seconds| humantime::parse_rfc3339(made).unwrap() + Duration::from_secs(seconds);
            assert_eq!(
                (0..1000).find(|it| obstacle(&pod, &events, at(*it)).is_some()),
                after,
                "{unscheduled} {event:?}"
            );
        }
    }
}

//! Why a lost pod is not replaced, or is replaced in vain. All of it is pure.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use paceline_model::text;
use serde_json::Value;

use super::progress::{self, Exit};
use crate::manifest::Object;

const FIRST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
/// Beyond a pod's grace period. A kubelet that is alive has long ended it by then.
const OVERDUE_AFTER: Duration = Duration::from_secs(30);

/// Whether it is to be deleted, and no kubelet has done so.
pub(super) fn is_stranded(pod: &Value, now: SystemTime) -> bool {
    let deadline = humantime::parse_rfc3339(pod.text("metadata.deletionTimestamp"));
    deadline.is_ok_and(|deadline| now > deadline + OVERDUE_AFTER)
        && matches!(pod.text("status.phase"), "Running" | "Pending")
}

/// What the user would want to know of a pod whose replacement is not among `all`.
pub(super) fn advice(pod: &Value, all: &[Value], now: SystemTime) -> Option<String> {
    if is_stranded(pod, now) {
        let node = pod.text("spec.nodeName");
        return Some(format!(
            "its node does not answer, so Kubernetes will not replace it; if the node is down, run \
             `kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`"
        ));
    }
    let wait = backoff(pod, all)?;
    Some(format!("the Job controller is backing off, and replaces it {} after its end", text::duration(wait)))
}

fn backoff(pod: &Value, all: &[Value]) -> Option<Duration> {
    let losses = |pod: &Value| {
        let count = |name| pod.lookup("metadata.annotations", name)?.parse::<u32>().ok();
        let ignored = count("batch.kubernetes.io/job-index-ignored-failure-count").unwrap_or(0);
        Some(count("batch.kubernetes.io/job-index-failure-count")?.saturating_add(ignored))
    };
    let own = losses(pod)?;
    // The controller holds on to a failed pod until it has made the next.
    let is_held = pod.items("metadata.finalizers").iter().any(|it| it == "batch.kubernetes.io/job-tracking");
    let is_successor =
        |other: &Value| progress::host_name(other) == progress::host_name(pod) && losses(other) > Some(own);
    let waits = is_held
        && pod.text("status.phase") == "Failed"
        && !Exit::of(pod).is_some_and(|exit| exit.is_verdict())
        && !all.iter().any(is_successor);
    waits.then(|| FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(own)).min(LONGEST_BACKOFF))
}

/// Whether Kubeflow's operator has made every pod anew more often than the job may restart, and each has been killed.
/// No agent then lives to count the restarts. `made` is the number of pods that have had each name.
pub(super) fn are_all_killed_again_and_again(
    made: &HashMap<String, u64>,
    events: &[Value],
    restarts: u64,
) -> bool {
    let was_killed = |name: &str| {
        events.iter().any(|it| it.text("message").ends_with(&format!(".{name} exited with code 137")))
    };
    !made.is_empty()
        && made.iter().all(|(name, count)| *count > restarts.saturating_add(1) && was_killed(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_failed_pod_waits_for_as_long_as_its_own_index_has_earned() {
        let pod = |phase, evictions: u32| {
            let annotations = json!({
                "batch.kubernetes.io/job-index-failure-count": "1",
                "batch.kubernetes.io/job-index-ignored-failure-count": evictions.to_string(),
            });
            let metadata =
                json!({"annotations": annotations, "finalizers": ["batch.kubernetes.io/job-tracking"]});
            json!({"metadata": metadata, "spec": {"hostname": "j-1"}, "status": {"phase": phase}})
        };
        assert_eq!(
            [0, 2, 99].map(|lost| backoff(&pod("Failed", lost), &[]).unwrap().as_secs()),
            [20, 80, 600]
        );
        assert_eq!(backoff(&pod("Failed", 0), &[pod("Pending", 1)]), None);
        assert_eq!(backoff(&pod("Running", 0), &[]), None);
    }

    #[test]
    fn a_pod_is_stranded_only_well_after_its_grace() {
        let deadline = "2030-01-01T00:00:00Z";
        let pod = json!({"metadata": {"deletionTimestamp": deadline}, "spec": {"nodeName": "n7"}, "status": {"phase": "Running"}});
        let after = |seconds| {
            advice(&pod, &[], humantime::parse_rfc3339(deadline).unwrap() + Duration::from_secs(seconds))
        };
        assert!(after(5).is_none() && after(31).unwrap().contains("kubectl taint node n7 "));
    }

    #[test]
    fn pods_that_are_only_preempted_or_killed_one_by_one_are_no_loop() {
        let killed =
            ["a", "b"].map(|name| json!({"message": format!("Pod: ns.{name} exited with code 137")}));
        let made = |a, b| HashMap::from([("a".into(), a), ("b".into(), b)]);
        assert!(are_all_killed_again_and_again(&made(5, 5), &killed, 3));
        assert!(!are_all_killed_again_and_again(&made(9, 4), &killed, 3));
        assert!(!are_all_killed_again_and_again(&made(9, 9), &killed[..1], 3));
    }
}

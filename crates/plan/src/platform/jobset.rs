//! JobSet. Its pods are named SET-GROUP-JOB-INDEX, and the index starts again in each child Job.

use super::{Facts, HOST_NAME, Pod, size_advice, split_index};
use crate::settings::Sourced;

const CHILD_JOBS: &str = "this pod is in a later Job of a JobSet, and its place depends on how many there are; add this to \
    the container, or set it to 1 if each Job trains apart:\n    env:\n    - name: PACELINE_CHILD_JOBS\n      valueFrom:\n        \
    fieldRef:\n          fieldPath: metadata.labels['jobset.sigs.k8s.io/replicatedjob-replicas']";

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let Some(index) = pod.index("JOB_COMPLETION_INDEX")? else { return Ok(None) };
    let Some((own_job, (group, child))) =
        split_index(&pod.host.name).and_then(|(job, _)| Some((job, split_index(job)?)))
    else {
        return Ok(None);
    };
    // The subdomain is the set's name unless the user chose another, and then they must tell us.
    let set = pod.host.domain.as_deref().and_then(|domain| domain.split('.').next());
    if pod.child_jobs.is_none() && !set.is_some_and(|set| group.starts_with(&format!("{set}-"))) {
        return Ok(None);
    }
    let (job, first_job, before) = match (pod.child_jobs.or(pod.slices), pod.machines) {
        (Some(1), _) => (own_job, own_job.into(), 0),
        (None, Some(_)) if child > 0 => return Err(CHILD_JOBS.into()),
        (Some(jobs), Some(machines)) if machines % jobs != 0 => {
            return Err(format!("{machines} machines cannot be spread evenly over {jobs} child Jobs"));
        }
        (jobs, machines) => {
            (group, format!("{group}-0"), child * (machines.unwrap_or(0) / jobs.unwrap_or(1)))
        }
    };
    Ok(Some(Facts {
        platform: Some("JobSet"),
        job: Some(Sourced::new(job.into(), HOST_NAME)),
        machine: Some(Sourced::new(before + index.value, index.origin)),
        leader: pod.sibling(format!("{first_job}-0")),
        size_advice: size_advice("replicas times completions"),
        ..Facts::default()
    }))
}

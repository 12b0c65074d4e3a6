//! LeaderWorkerSet. Each of its groups is one job.

use super::{Facts, Pod, job_of, size_advice};

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let Some(leader) = pod.leader("LWS_LEADER_ADDRESS")? else { return Ok(None) };
    Ok(Some(Facts {
        platform: Some("LeaderWorkerSet"),
        job: job_of(Some(&leader), &[]),
        machines: pod.size("LWS_GROUP_SIZE")?,
        machine: pod.index("LWS_WORKER_INDEX")?,
        leader: Some(leader),
        reruns: true,
        size_advice: size_advice("spec.leaderWorkerTemplate.size"),
        ..Facts::default()
    }))
}

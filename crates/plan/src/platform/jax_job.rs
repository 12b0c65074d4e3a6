//! Kubeflow's JAXJob.

use super::{Facts, Pod, job_of};

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    if !["COORDINATOR_ADDRESS", "COORDINATOR_PORT", "NUM_PROCESSES", "PROCESS_ID"]
        .iter()
        .all(|it| pod.has(it))
    {
        return Ok(None);
    }
    let leader = pod.leader("COORDINATOR_ADDRESS")?;
    Ok(Some(Facts {
        platform: Some("JAXJob"),
        job: job_of(leader.as_ref(), &["-worker-0"]),
        machines: pod.size("NUM_PROCESSES")?,
        machine: pod.index("PROCESS_ID")?,
        leader,
        ..Facts::default()
    }))
}

//! Kubeflow's TrainJob, with its torch or its JAX runtime.

use super::{Facts, Pod, job_of};

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    // A PyTorchJob has the same PET_ variables, and RANK and MASTER_ADDR as well.
    let is_pytorch_job = pod.has("RANK") && pod.has("MASTER_ADDR");
    let [index, size, leader] = if pod.has("PET_NODE_RANK") && pod.has("PET_MASTER_ADDR") && !is_pytorch_job {
        ["PET_NODE_RANK", "PET_NNODES", "PET_MASTER_ADDR"]
    } else if pod.has("JAX_PROCESS_ID") && pod.has("JAX_COORDINATOR_ADDRESS") {
        ["JAX_PROCESS_ID", "JAX_NUM_PROCESSES", "JAX_COORDINATOR_ADDRESS"]
    } else {
        return Ok(None);
    };
    let leader = pod.leader(leader)?;
    Ok(Some(Facts {
        platform: Some("TrainJob"),
        job: job_of(leader.as_ref(), &["-node-0-0"]),
        machines: pod.size(size)?,
        least_machines: pod.least_size(size),
        machine: pod.index(index)?,
        leader,
        procs: pod.read("PET_NPROC_PER_NODE", crate::parse::text)?,
        ..Facts::default()
    }))
}

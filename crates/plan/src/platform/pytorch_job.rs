//! Kubeflow's PyTorchJob. Its RANK counts pods, and its WORLD_SIZE may count processes.

use paceline_model::DEFAULT_PORT;

use super::{Facts, HOST_NAME, Pod, job_of, split_index};
use crate::address::HostPort;
use crate::parse;
use crate::settings::Sourced;

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let has_master =
        pod.has("MASTER_ADDR") && pod.has("RANK") && (pod.has("PET_NNODES") || pod.has("WORLD_SIZE"));
    let worker =
        split_index(&pod.host.name).and_then(|(stem, index)| Some((stem.strip_suffix("-worker")?, index)));
    let (machine, leader) = match worker {
        // Under another launcher, RANK is a process's.
        _ if pod.has("TORCHELASTIC_RUN_ID") => return Ok(None),
        _ if has_master => (pod.index("RANK")?, pod.leader("MASTER_ADDR")?),
        // With only workers the pods get no rank, but each has a Service of its own name.
        Some((job, index)) if pod.has("PET_NNODES") => {
            let first = HostPort { host: format!("{job}-worker-0"), port: DEFAULT_PORT };
            (Some(Sourced::new(index, HOST_NAME)), Some(Sourced::new(first, HOST_NAME)))
        }
        // With hostNetwork not even the name tells, and flags have to.
        _ if pod.env.get("PET_NNODES").is_some_and(|size| !matches!(size, "1" | "1:1")) => {
            (None, pod.leader("PET_RDZV_ENDPOINT")?)
        }
        _ => return Ok(None),
    };
    // Operators from before PET_NNODES had one process in a pod.
    let size = if pod.has("PET_NNODES") { "PET_NNODES" } else { "WORLD_SIZE" };
    Ok(Some(Facts {
        platform: Some("PyTorchJob"),
        job: job_of(leader.as_ref(), &["-master-0", "-worker-0"]),
        machines: if pod.machines.is_some() { None } else { pod.size(size)? },
        least_machines: pod.least_size(size),
        machine,
        leader,
        procs: pod.read("PET_NPROC_PER_NODE", parse::text)?,
        ..Facts::default()
    }))
}

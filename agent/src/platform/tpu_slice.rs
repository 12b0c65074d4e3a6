//! The hosts of TPU slices, as GKE lists them under any controller.

use paceline_proto::DEFAULT_PORT;
use paceline_support::address::HostPort;
use paceline_support::settings::Sourced;

use super::{Facts, Pod, job_of, machines};

const HOSTS: &str = "TPU_WORKER_HOSTNAMES";

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let (Some(hosts), Some(worker)) = (pod.env.get(HOSTS), pod.index("TPU_WORKER_ID")?) else {
        return Ok(None);
    };
    let per_slice = machines(&hosts.split(',').count().to_string())?;
    let slices = pod.size("MEGASCALE_NUM_SLICES")?.map_or(1, |slices| slices.value);
    if per_slice == 1 && slices == 1 {
        return Ok(None);
    }
    let slice = pod.index("MEGASCALE_SLICE_ID")?.map_or(0, |slice| slice.value);
    let leader = match slices {
        1 => pod.read(HOSTS, |hosts| {
            HostPort::parse(hosts.split(',').next().unwrap_or(hosts).trim(), DEFAULT_PORT)
        })?,
        _ => pod.leader("MEGASCALE_COORDINATOR_ADDRESS")?,
    };
    Ok(Some(Facts {
        platform: Some("TPU slice"),
        job: job_of(leader.as_ref(), &["-0-0", "-0"]),
        machines: Some(Sourced::new(machines(&(per_slice * slices).to_string())?, HOSTS)),
        machine: Some(Sourced::new(slice * per_slice + worker.value, worker.origin)),
        leader,
        ..Facts::default()
    }))
}

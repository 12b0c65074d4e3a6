//! The hosts of TPU slices, as GKE lists them under any controller.

use paceline_model::DEFAULT_PORT;

use super::{Facts, Pod, job_of, listed, machines, size_advice};
use crate::address::HostPort;
use crate::settings::Sourced;

const HOSTS: &str = "TPU_WORKER_HOSTNAMES";

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let (Some(hosts), Some(worker)) = (pod.env.get(HOSTS), pod.index("TPU_WORKER_ID")?) else {
        return Ok(None);
    };
    let per_slice = machines(&listed(hosts).count().to_string())?;
    let slices = pod.size("MEGASCALE_NUM_SLICES")?.map_or(1, |slices| slices.value);
    // Of slices that GKE does not know to belong together, only the controller can tell the order.
    if slices == 1 && (per_slice == 1 || pod.slices > Some(1)) {
        return Ok(None);
    }
    let slice = pod.index("MEGASCALE_SLICE_ID")?.map_or(0, |slice| slice.value);
    let leader = match slices {
        1 => pod.read(HOSTS, |hosts| HostPort::parse(listed(hosts).next().unwrap_or(hosts), DEFAULT_PORT))?,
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

/// A later host of a slice whose hosts nothing lists.
pub(super) fn detect_unlisted(pod: &Pod) -> Result<Option<Facts>, String> {
    let machine = pod.index("TPU_WORKER_ID")?.filter(|worker| worker.value > 0 && pod.slices.is_none());
    let facts = Facts {
        platform: Some("TPU slice"),
        size_advice: size_advice("the slice's hosts"),
        ..Facts::default()
    };
    Ok(machine.is_some().then_some(Facts { machine, ..facts }))
}

//! A Job with `completionMode: Indexed`. It gives each pod its index, and not their number.

use super::{Facts, HOST_NAME, Pod, service_advice, size_advice, split_index};
use crate::settings::Sourced;

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let Some(index) = pod.index("JOB_COMPLETION_INDEX")? else { return Ok(None) };
    // With hostNetwork the name is the node's.
    let job = split_index(&pod.host.name).filter(|(_, own)| *own == index.value).map(|(job, _)| job);
    Ok(Some(Facts {
        platform: Some("Indexed Job"),
        job: job.map(|job| Sourced::new(job.into(), HOST_NAME)),
        machine: Some(index),
        leader: job.and_then(|job| pod.sibling(format!("{job}-0"))),
        size_advice: size_advice("spec.completions"),
        leader_advice: service_advice(
            &format!("job-name: {}", job.unwrap_or("NAME")),
            "spec.template.spec.subdomain",
        ),
        ..Facts::default()
    }))
}

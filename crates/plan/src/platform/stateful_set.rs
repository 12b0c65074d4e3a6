//! A StatefulSet, which shows only in its pods' names: SET-INDEX, under its Service.

use super::{Facts, HOST_NAME, Pod, service_advice, size_advice, split_index};
use crate::settings::Sourced;

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let Some((set, index)) = split_index(&pod.host.name).filter(|_| pod.has("KUBERNETES_SERVICE_HOST"))
    else {
        return Ok(None);
    };
    // With no Service, a lone TFJob's pod or a notebook looks the same. Other pods' names end in
    // five random characters, which may all be digits.
    let is_plainly_one_of_many =
        (1..10_000).contains(&index) || pod.machines.is_some_and(|machines| machines > 1);
    if pod.host.domain.is_none() && !is_plainly_one_of_many {
        return Ok(None);
    }
    Ok(Some(Facts {
        platform: Some("StatefulSet"),
        job: Some(Sourced::new(set.into(), HOST_NAME)),
        machine: Some(Sourced::new(index, HOST_NAME)),
        leader: pod.sibling(format!("{set}-0")),
        reruns: true,
        size_advice: size_advice("spec.replicas; and set podManagementPolicy: Parallel"),
        leader_advice: service_advice("the pods' labels", "spec.serviceName"),
        ..Facts::default()
    }))
}

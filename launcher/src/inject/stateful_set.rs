//! A StatefulSet. It reruns any container that exits, so its agents stay after the verdict.

use serde_json::Value;

use super::peers::Peers;
use super::template::Place;
use super::{Injection, count, pod, variables};
use crate::manifest::Object;

pub(super) fn rewrite(injection: &mut Injection, set: &mut Value) -> Result<(), String> {
    if !injection.covers(set.at("spec.template")) {
        return Ok(());
    }
    let pods = injection.pods().or(count(set, "spec.replicas")?).unwrap_or(1);
    if pods == 0 {
        return Err("it has no replicas; give --machines".into());
    }
    if set.name().is_empty() {
        return Err("it has no metadata.name".into());
    }
    let first = count(set, "spec.ordinals.start")?.unwrap_or(0);
    let mut place = Place::under(set, "", &[format!("-{}", first + pods - 1)])?;
    place.sources.push(variables::from_label("PACELINE_POD_INDEX", "apps.kubernetes.io/pod-index"));
    place.defaults.push(("PACELINE_PARK", "true".into()));
    let peers = Peers::named_in(set, "spec.serviceName", &place.label, injection.options.is_webhook);
    let leader = format!("{}-{first}.{}", place.job, peers.name);
    let offset = if first == 0 { String::new() } else { format!("-{first}") };
    let place = Place { pods, machine: format!("$(PACELINE_POD_INDEX){offset}"), leader, ..place };
    injection.peers = Some(peers);
    set.set("spec.replicas", pods);
    set.set("spec.podManagementPolicy", "Parallel");
    set.set("spec.template.spec.restartPolicy", "Always");
    pod::rewrite(injection, set.slot("spec.template"), &place).map(drop)
}

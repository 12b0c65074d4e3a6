//! A StatefulSet. It reruns any container that exits, so its agents stay after the verdict.

use serde_json::Value;

use super::peers::{Owner, Peers};
use super::template::{Identity, Place};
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
    let owner = Owner::of(set, "", &format!("-{}", first + pods - 1))?;
    let peers = Peers::named_in(set, "spec.serviceName", &owner, injection.options.shares_service);
    let identity = Identity {
        leader: format!("{}-{first}.{}", owner.name, peers.name),
        job: owner.name,
        pods,
        machine: if first == 0 {
            "$(PACELINE_POD_INDEX)".into()
        } else {
            format!("$(PACELINE_POD_INDEX)-{first}")
        },
        sources: vec![variables::from_label("PACELINE_POD_INDEX", "apps.kubernetes.io/pod-index")],
    };
    injection.peers = Some(peers);
    set.set("spec.replicas", pods);
    set.set("spec.podManagementPolicy", "Parallel");
    set.set("spec.template.spec.restartPolicy", "Always");
    let place =
        Place { defaults: vec![("PACELINE_PARK", "true".into())], ..Place::new(owner.label, identity) };
    pod::rewrite(injection, set.slot("spec.template"), &place).map(drop)
}

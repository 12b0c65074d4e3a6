//! A LeaderWorkerSet. Each of its groups is one job, whose agents stay after the verdict.

use serde_json::Value;

use super::template::Place;
use super::{Injection, count, pod, variables};
use crate::manifest::Object;

const GROUP: &str = "spec.leaderWorkerTemplate";

pub(super) fn rewrite(injection: &mut Injection, set: &mut Value) -> Result<(), String> {
    let mut templates = vec!["leaderTemplate", "workerTemplate"];
    templates.retain(|name| *name == "workerTemplate" || !set.at(GROUP).at(name).is_null());
    if !templates.iter().any(|name| injection.covers(set.at(GROUP).at(name))) {
        return Ok(());
    }
    let pods = injection.pods().or(count(set.at(GROUP), "size")?).unwrap_or(1);
    if pods == 0 {
        return Err("its groups have no pods; give --machines".into());
    }
    let groups = count(set, "spec.replicas")?.unwrap_or(1);
    let mut place = Place::under(set, "leaderworkerset.sigs.k8s.io/name", &[format!("-{groups}-{pods}")])?;
    place
        .sources
        .push(variables::from_label("PACELINE_POD_GROUP", "leaderworkerset.sigs.k8s.io/group-index"));
    place.job += "-$(PACELINE_POD_GROUP)";
    place.defaults.push(("PACELINE_PARK", "true".into()));
    // Its webhook puts these two variables before all others.
    let (machine, leader) = ("$(LWS_WORKER_INDEX)".into(), "$(LWS_LEADER_ADDRESS)".into());
    let place = Place { pods, machine, leader, ..place };
    for name in templates {
        let template = set.slot(GROUP).slot(name);
        template.set("spec.restartPolicy", "Always");
        pod::rewrite(injection, template, &place).map_err(|why| format!("{name}: {why}"))?;
    }
    set.slot(GROUP).set("size", pods);
    // Otherwise one lost pod has its whole group made anew.
    set.slot(GROUP).set("restartPolicy", "None");
    set.set("spec.startupPolicy", "LeaderCreated");
    Ok(())
}

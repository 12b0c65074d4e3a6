//! Fits the agent's shutdown grace into the pod's grace period, which is never shortened.

use std::time::Duration;

use serde_json::Value;

use super::Injection;
use crate::manifest::Object;

const PERIOD: &str = "spec.terminationGracePeriodSeconds";
const DEFAULT_PERIOD: u64 = 30;
/// For the agent to kill what is left, and to say why.
const MARGIN: u64 = 5;
const SPOT_PERIOD: u64 = 15;

fn period(template: &Value) -> u64 {
    template.at(PERIOD).as_u64().unwrap_or(DEFAULT_PERIOD)
}

fn within(period: u64) -> u64 {
    period - MARGIN.min(period / 2)
}

/// Takes the grace from the period, unless the user has chosen one.
pub(super) fn derive(injection: &Injection, template: &mut Value, container: &mut Value) {
    let grace = format!("{}s", within(period(template)));
    injection.derive(template, container, "shutdown-grace", &grace);
}

pub(super) fn make_room(injection: &mut Injection, template: &mut Value, grace: Duration) {
    let grace = grace.as_secs_f64().ceil() as u64;
    if grace > within(period(template)) {
        template.set(PERIOD, grace + MARGIN);
        injection.note(format!("its grace period is now {} s, to fit the shutdown grace", grace + MARGIN));
    }
    let placement =
        ["spec.nodeSelector", "spec.affinity", "spec.tolerations"].map(|path| template.at(path).to_string());
    let is_on_spot = ["gke-spot", "gke-preemptible"].iter().any(|label| placement.concat().contains(label));
    let spot = format!(
        "Spot machines on GKE give a pod {SPOT_PERIOD} s whatever its grace period, so a save of up to {grace} s may be cut short"
    );
    if is_on_spot && grace > within(SPOT_PERIOD) {
        injection.warn(format!("{spot}; --shutdown-grace {}s fits", within(SPOT_PERIOD)));
    } else if grace > within(DEFAULT_PERIOD) {
        injection.note(format!("{spot} there"));
    }
}

//! Which of a workload's groups of pods train.

use serde_json::Value;

use super::{command, pod, script};
use crate::manifest::Object;

fn words(template: &Value) -> Vec<String> {
    template.items("spec.containers").iter().flat_map(|it| command::words(it).unwrap_or_default()).collect()
}

/// For a group whose end the controller does not wait for. A helper that never exits would keep the job from succeeding.
pub(super) fn trains_with(template: &Value, awaited: &[&Value]) -> bool {
    let own = words(template);
    let shares_a_script =
        |other: &[String]| script::named_in(&own).any(|name| other.iter().any(|word| word.contains(name)));
    pod::training_container(template.at("spec")).is_some()
        || own.iter().any(|word| word.contains("torchrun"))
        || awaited.iter().map(|other| words(other)).any(|other| other == own || shares_a_script(&other))
}

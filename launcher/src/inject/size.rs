//! From a number of pods to the agent's size, which leaves out the spares and may be elastic.

use paceline_model::{Size, limits};
use paceline_plan::parse;
use serde_json::Value;

use super::{Injection, Options, variables};
use crate::manifest::Object;

const VARIABLE: &str = "PACELINE_MACHINES";

/// A mistake in it is found with the agent's other settings.
pub(super) fn spares(options: &Options, object: &Value) -> u32 {
    let given = options.setting("spares").or_else(|| find(object, "PACELINE_SPARES"));
    given.and_then(|spares| parse::number(0..=limits::MACHINES)(spares.trim()).ok()).unwrap_or(0)
}

/// A variable of any container in the object.
fn find<'a>(value: &'a Value, name: &str) -> Option<&'a str> {
    match value {
        Value::Object(fields) => {
            variables::value(value, name).or_else(|| fields.values().find_map(|field| find(field, name)))
        }
        Value::Array(items) => items.iter().find_map(|item| find(item, name)),
        _ => None,
    }
}

pub(crate) fn max_restarts(workload: &Value) -> u64 {
    find(workload, "PACELINE_MAX_RESTARTS").and_then(|restarts| restarts.parse().ok()).unwrap_or(3)
}

/// How many of an injected workload's pods are enough for it to train.
pub(crate) fn least_pods(workload: &Value, pods: u64) -> u64 {
    let given = find(workload, VARIABLE)
        .and_then(|size| parse::machines(size).ok())
        .map(|(least, _)| u64::from(least));
    let without_spares = pods.saturating_sub(spares(&Options::default(), workload).into());
    let least = [given, workload.at("spec.elasticPolicy.minReplicas").as_u64()];
    least.into_iter().flatten().fold(without_spares, u64::min)
}

/// For `--machines`. A least size from an earlier run stands, unless the options give another.
pub(super) fn of(injection: &Injection, container: &Value, pods: u32) -> Result<String, String> {
    let spares = injection.spares;
    let most = pods.checked_sub(spares).filter(|most| *most > 0);
    let most =
        most.ok_or(format!("of its {pods} pod(s), --spares {spares} leaves none to train; give --machines"))?;
    let earlier = variables::value(container, VARIABLE).and_then(|size| parse::machines(size).ok());
    let least = injection
        .options
        .machines
        .or(earlier)
        .filter(|(least, most)| least < most)
        .map_or(most, |(least, _)| least);
    Ok(Size { least: least.min(most), ..Size::fixed(most) }.range())
}

/// Where the controller tells the size, the variable is only for what it cannot say.
pub(super) fn supplement(injection: &Injection, container: &mut Value, pods: u32) -> Result<(), String> {
    let size = of(injection, container, pods)?;
    if size.contains(':') || (injection.options.machines.is_some() && variables::has(container, VARIABLE)) {
        container.put("env", variables::literal(VARIABLE, size));
    }
    Ok(())
}

/// What the agent can tell only in the pod, and what the user might not expect.
pub(super) fn check(
    injection: &mut Injection,
    container: &Value,
    size: Size,
    pods: u32,
) -> Result<(), String> {
    let mut limits = container.at("resources.limits").as_object().into_iter().flatten();
    if size.is_flexible() && limits.any(|(resource, _)| resource.contains("tpu")) {
        return Err(
            "a TPU has one machine for each of its hosts, so there can be no spares and no elastic size"
                .into(),
        );
    }
    if injection.options.setting("spares").is_some()
        && injection.options.machines.is_none()
        && size.spares > 0
    {
        let training = pods.saturating_sub(size.spares);
        injection.note(format!("the spares are among its {pods} pods, which leaves {training} to train; --machines {pods} would add them"));
    }
    Ok(())
}

//! Has the agent's own code read a container's settings, so that a mistake shows now and not on every pod.

use std::ffi::OsString;

use paceline_agent::Preview;
use paceline_plan::settings::{Env, Setting};
use serde_json::Value;

use super::template::Place;
use super::{Injection, command, size, variables};
use crate::manifest::Object;

pub(super) fn of(injection: &mut Injection, container: &Value, place: &Place) -> Result<Preview, String> {
    let entries = container
        .items("env")
        .iter()
        .filter_map(|entry| Some((entry.text("name"), entry.at("value").as_str()?)));
    let mut env: Env = entries.filter(|(_, value)| is_known(value)).collect();
    place.given.iter().for_each(|(name, value)| env.set(name, value));
    injection.options.setting("notify").into_iter().for_each(|url| env.set("PACELINE_NOTIFY", url));
    let mut machines = size::of(injection, container, place.pods)?;
    if let Some((least, most)) = injection.elastic_policy {
        env.set("PET_NNODES", format!("{least}:{most}"));
        let most = most.saturating_sub(injection.spares);
        machines = format!("{}:{most}", least.min(most));
    }
    for (name, value) in [("MACHINES", &*machines), ("MACHINE_ID", "0"), ("LEADER", "leader"), ("JOB", "job")]
    {
        let name = format!("PACELINE_{name}");
        if env.get(&name).is_none() {
            env.set(&name, value);
        }
    }
    let words = known_words(command::words(container)?);
    let gpus =
        ["nvidia.com/gpu", "amd.com/gpu"].iter().find_map(|name| container.at("resources.limits").get(name));
    let gpus = gpus.and_then(|gpus| gpus.to_string().trim_matches('"').parse().ok()).unwrap_or(0);
    let agent = Preview::in_a_pod(&words, env.clone(), gpus).or_else(|mistakes| {
        // The image or a ConfigMap may yet give DGL its partition.
        env.set("DGL_CONF_PATH", "gs://unknown/unknown");
        let agent = Preview::in_a_pod(&words, env, gpus).ok().filter(|_| mistakes.contains("DGL_CONF_PATH"));
        if !["DGL_CONF_PATH", "PACELINE_PART_CONFIG"].iter().any(|name| variables::has(container, name)) {
            injection.warn(
                "DGL needs the partition JSON: give --part-config, unless the image sets DGL_CONF_PATH",
            );
        }
        let as_typed = |text: String, (setting, _): &(Setting, _)| {
            text.replace(&format!("{} is", setting.variable()), &format!("--{} is", setting.name))
        };
        agent.ok_or_else(|| injection.options.settings.iter().fold(mistakes, as_typed))
    })?;
    agent.warnings.iter().for_each(|warning| injection.warn(warning));
    Ok(agent)
}

/// Kubernetes fills in `$(NAME)` only in the pod.
fn is_known(text: &str) -> bool {
    !text.contains("$(")
}

/// What follows the agent's name, less the options whose values are not known yet.
fn known_words(words: Vec<String>) -> Vec<OsString> {
    let (mut known, mut words) = (Vec::new(), words.into_iter().skip(1).peekable());
    while let Some(word) = words.next() {
        if word == "--" {
            // The rest is the user's command, whose options are not the agent's.
            known.extend([word].into_iter().chain(words).map(OsString::from));
            break;
        }
        let is_option = word.starts_with('-');
        let takes_next = is_option && !word.contains('=');
        let lacks_value =
            takes_next && words.next_if(|next| !next.starts_with('-') && !is_known(next)).is_some();
        known.extend((!is_option || (is_known(&word) && !lacks_value)).then(|| word.into()));
    }
    // In case the script's own name went for a value.
    known.into_iter().chain(["script".into()]).collect()
}

//! Takes the agent out of a manifest again.
//!
//! What `inject` adds has names of ours, and is removed by them. An annotation has what it overwrote.

use std::collections::{BTreeMap, BTreeSet};

use paceline_model::checkpoint::fingerprint;
use serde_json::{Map, Value, json};

use super::template::PORT_NAME;
use super::volumes::OURS;
use super::{AGENT, job, notify, peers, pod, token, train_job};
use crate::manifest::{Manifest, Object};

const RECORD: &str = "paceline/original";
const VERSION: u64 = 1;
const VARIABLES: &str = "PACELINE_";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The names of those of our variables that the manifest had itself.
type Own = BTreeSet<String>;

/// By JSON pointer: a fingerprint of the value that `inject` left there, and then the original if there was one.
type Changes = BTreeMap<String, Vec<Value>>;

pub(crate) fn has_record(object: &Value) -> bool {
    object.lookup("metadata.annotations", RECORD).is_some()
}

/// Notes in `object` how to get back to `original`.
pub(super) fn record(object: &mut Value, original: &Value) {
    let mut changes = Changes::new();
    // The object must be stripped as it will be with the record in it.
    object.slot("metadata.annotations").entry(RECORD);
    let containers = super::pod_specs(original).into_iter().flat_map(|it| it.items("containers"));
    let variables = containers.chain([original.at("spec.trainer")]).flat_map(|it| it.items("env"));
    let own = BTreeSet::from_iter(
        variables.map(|it| it.text("name")).filter(|it| it.starts_with(VARIABLES)).map(String::from),
    );
    compare(String::new(), Some(&stripped(object, &own)), Some(original), &mut changes);
    let mut record = json!({"version": VERSION, "changes": changes});
    if !own.is_empty() {
        record.set("own", Value::from_iter(own));
    }
    *object.slot("metadata.annotations").entry(RECORD) = record.to_string().into();
}

fn compare(path: String, now: Option<&Value>, was: Option<&Value>, changes: &mut Changes) {
    match (now, was) {
        _ if now == was => {}
        (Some(Value::Object(now)), Some(Value::Object(was))) => {
            for key in now.keys().chain(was.keys()).collect::<BTreeSet<_>>() {
                let step = key.replace('~', "~0").replace('/', "~1");
                compare(format!("{path}/{step}"), now.get(key), was.get(key), changes);
            }
        }
        (Some(Value::Array(now)), Some(Value::Array(was))) if now.len() == was.len() => {
            for (index, (now, was)) in now.iter().zip(was).enumerate() {
                compare(format!("{path}/{index}"), Some(now), Some(was), changes);
            }
        }
        _ => _ = changes.insert(path, [fingerprint_of(now)].into_iter().chain(was.cloned()).collect()),
    }
}

fn fingerprint_of(value: Option<&Value>) -> Value {
    let mut value = value.cloned().unwrap_or_default();
    // The API server gives the keys in another order.
    value.sort_all_objects();
    format!("{:08x}", fingerprint(value.to_string()) >> 32).into()
}

/// The object without the agent. A value that somebody has changed since `inject` stays as it is.
pub(crate) fn restored(object: &Value) -> Result<Value, String> {
    let Some(record) = object.lookup("metadata.annotations", RECORD) else {
        return Ok(if super::is_supervised(object) { guessed(object) } else { object.clone() });
    };
    let record = serde_json::from_str::<Value>(record).ok().filter(|it| it.at("version") == VERSION);
    let own = Own::from_iter(
        record.iter().flat_map(|it| it.items("own")).filter_map(|it| Some(it.as_str()?.into())),
    );
    let changes = record.and_then(|it| serde_json::from_value::<Changes>(it.at("changes").clone()).ok());
    let changes =
        changes.ok_or(format!("its annotation {RECORD} is damaged, or of a later release; remove it"))?;
    let mut object = stripped(object, &own);
    for (path, values) in changes {
        let is_unchanged = values.first() == Some(&fingerprint_of(object.pointer(&path)));
        let Some((parent, key)) = path.rsplit_once('/').filter(|_| is_unchanged) else { continue };
        let key = key.replace("~1", "/").replace("~0", "~");
        match (object.pointer_mut(parent), values.get(1).cloned()) {
            (Some(Value::Object(fields)), Some(was)) => _ = fields.insert(key, was),
            (Some(Value::Object(fields)), None) => _ = fields.shift_remove(&key),
            (_, was) => object.pointer_mut(&path).into_iter().zip(was).for_each(|(item, was)| *item = was),
        }
    }
    Ok(object)
}

/// With no record. A Job must not be left with the retries that were meant for its lost pods.
fn guessed(object: &Value) -> Value {
    let (mut plain, path) = (
        stripped(object, &Own::new()),
        if object.kind() == "CronJob" { "spec.jobTemplate.spec" } else { "spec" },
    );
    let (job, applied) =
        (object.at(path), object.lookup("metadata.annotations", LAST_APPLIED).unwrap_or_default());
    let applied = serde_json::from_str::<Value>(applied).ok().filter(|it| !super::is_supervised(it));
    if job.at("backoffLimit").is_u64() && job.at("backoffLimit") == job.at("backoffLimitPerIndex") {
        let limit =
            applied.map_or(super::max_restarts(object).into(), |it| it.at(path).at("backoffLimit").clone());
        match limit {
            Value::Null => _ = plain.slot(path).delete("backoffLimit"),
            limit => plain.slot(path).set("backoffLimit", limit),
        }
    }
    plain
}

fn stripped(object: &Value, own: &Own) -> Value {
    let mut object = object.clone();
    retain(&mut object, "metadata.annotations", |key, _| key != RECORD);
    strip(&mut object, own);
    if object.kind() == "TrainJob" {
        object.pointer_mut("/spec/trainer").into_iter().for_each(|it| strip_container(it, own));
        if object.text("spec.runtimeRef.name") == train_job::OUR_RUNTIME {
            object.set("spec.runtimeRef.name", train_job::STOCK_RUNTIME);
        }
    }
    object
}

fn strip(value: &mut Value, own: &Own) {
    if pod::training_container(value.at("template.spec")).is_some() && !value.at("maxFailedIndexes").is_null()
    {
        strip_job(value);
    }
    if let Some(trainer) = pod::training_container(value.at("spec")).map(String::from) {
        return strip_template(value, &trainer, own);
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|it| strip(it, own)),
        Value::Array(items) => items.iter_mut().for_each(|it| strip(it, own)),
        _ => {}
    }
}

fn strip_job(spec: &mut Value) {
    let (first, last) = job::rules(pod::training_container(spec.at("template.spec")).unwrap_or_default());
    retain(spec, "podFailurePolicy.rules", |_, rule| !first.contains(rule) && *rule != last);
    let ours = ["podReplacementPolicy", "backoffLimitPerIndex", "maxFailedIndexes"];
    ours.iter().for_each(|name| _ = spec.delete(name));
}

fn strip_template(template: &mut Value, trainer: &str, own: &Own) {
    retain(template, "spec.initContainers", |_, it| it.text("name") != OURS);
    retain(template, "spec.volumes", |_, it| !is_our_volume(it));
    template.each("spec.initContainers").filter(|it| is_wrapped(it)).for_each(|it| strip_container(it, own));
    template
        .each("spec.containers")
        .filter(|it| it.text("name") == trainer)
        .for_each(|it| strip_container(it, own));
    if template.text("spec.subdomain").ends_with("-peers") {
        template.delete("spec.subdomain");
    }
    let is_alone = template.items("spec.containers").len() == 1;
    let is_the_users =
        |key: &str, _: &Value| !(key.starts_with("paceline/") || (is_alone && key == pod::DEFAULT_CONTAINER));
    ["metadata.labels", "metadata.annotations"].iter().for_each(|path| retain(template, path, is_the_users));
}

fn is_our_volume(it: &Value) -> bool {
    let name = it.text("name").trim_end_matches(|it: char| it.is_ascii_digit());
    matches!(name, OURS | "paceline-shm" | "paceline-checkpoints" | "paceline-stage-")
}

fn is_wrapped(container: &Value) -> bool {
    container.items("command").first().is_some_and(|it| it == AGENT)
}

fn strip_container(container: &mut Value, own: &Own) {
    if is_wrapped(container) {
        container.edit_list("command", |words| {
            let flags = words
                .iter()
                .position(|it| it == "--")
                .filter(|_| words.get(1).is_some_and(|it| it != "torchrun"));
            words.drain(..=flags.unwrap_or(0));
        });
    }
    retain(container, "env", |_, it| {
        !it.text("name").starts_with(VARIABLES) || own.contains(it.text("name"))
    });
    retain(container, "volumeMounts", |_, it| !is_our_volume(it));
    retain(container, "ports", |_, it| it.text("name") != PORT_NAME);
    if container.text("livenessProbe.httpGet.port") == PORT_NAME {
        container.delete("livenessProbe");
    }
}

/// For a map or a list. If that empties it, it goes too, and so does its parent.
pub(crate) fn retain(object: &mut Value, path: &str, keeps: impl Fn(&str, &Value) -> bool) {
    let is_empty =
        |it: &Value| it.as_array().is_some_and(Vec::is_empty) || it.as_object().is_some_and(Map::is_empty);
    if object.at(path).is_null() || is_empty(object.at(path)) {
        return;
    }
    match object.slot(path) {
        Value::Object(fields) => fields.retain(|key, it| keeps(key, it)),
        Value::Array(items) => items.retain(|it| keeps("", it)),
        _ => {}
    }
    for path in [path, path.rsplit_once('.').map_or(path, |(parent, _)| parent)] {
        if is_empty(object.at(path)) {
            object.delete(path);
        }
    }
}

/// Gives the lines to show the user.
pub(crate) fn uninject(manifest: &mut Manifest) -> Result<Vec<String>, String> {
    let (mut lines, mut added, mut has_changed) = (Vec::new(), BTreeSet::new(), false);
    if manifest.objects().is_empty() {
        return Err("the manifest has no objects".into());
    }
    for object in manifest.objects() {
        let (title, original) = (object.title(), restored(object));
        let original = original.map_err(|why| format!("{title}: {why}"))?;
        if original == *object {
            continue;
        }
        if !has_record(object) {
            lines.push(format!(
                "warning: {title}: it has no annotation {RECORD}, so check its limits and policies"
            ));
        }
        if object.kind() == "StatefulSet"
            && ["serviceName", "podManagementPolicy"]
                .iter()
                .any(|it| object.at("spec").at(it) != original.at("spec").at(it))
        {
            lines.push(format!("warning: {title}: its serviceName and podManagementPolicy cannot change, so delete it before you apply this"));
        }
        added.insert(token::account_name(object.stem()));
        (*object, has_changed) = (original, true);
    }
    manifest.retain(|it| match it.kind() {
        "Secret" if !it.at("stringData").is_null() || !it.at("data").is_null() => {
            it.lookup("metadata.annotations", notify::ADDED).is_none()
        }
        "Secret" | "ServiceAccount" => !added.contains(it.name()),
        "Service" => !(has_changed && (peers::is_generated(it) || it.name() == peers::SHARED)),
        _ => true,
    });
    lines.extend((!has_changed).then(|| "note: nothing in the manifest has the agent".into()));
    Ok(lines)
}

//! `paceline inject`: rewrites manifests to run under the agent. All but `cli` is pure.

mod advice;
pub(crate) mod cli;
mod command;
mod grace;
mod groups;
mod init;
mod job;
mod jobset;
mod kubeflow;
mod leader_worker_set;
mod mpi_job;
mod notify;
pub(crate) mod original;
mod peers;
mod pod;
mod preview;
mod retries;
mod script;
mod size;
mod stateful_set;
mod template;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod token;
mod train_job;
pub(crate) mod variables;
mod volcano;
mod volumes;

use std::collections::HashMap;

pub(crate) use command::{AGENT, words};
use paceline_model::limits;
use paceline_plan::settings::Setting;
use peers::Peers;
pub(crate) use peers::{SHARED as SHARED_SERVICE, SHARED_LABEL, is_generated as is_generated_service};
pub(crate) use pod::{JOB_LABEL, training_container};
use retries::Retries;
use serde_json::Value;
pub(crate) use size::{least_pods, max_restarts};

use crate::manifest::{Manifest, Object};

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub agent_image: String,
    pub container: Option<String>,
    /// The least and the most, without the spares.
    pub machines: Option<(u32, u32)>,
    pub token_secret: Option<String>,
    pub notify_secret: Option<String>,
    /// The workload has the API server's defaults, and its namespace has one Service and one key for all.
    pub is_webhook: bool,
    /// `--max-restarts` was given for this very workload, so its manifest's limit on retries does not count.
    pub overrides_limit: bool,
    /// For the training container.
    pub env: Vec<(String, String)>,
    pub ephemeral_storage: Option<String>,
    /// Of `agent run`.
    pub settings: Vec<(Setting, String)>,
    /// In place of the container's own, unless it is empty.
    pub command: Vec<String>,
}

impl Options {
    pub(crate) fn setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().find(|(setting, _)| setting.name == name).map(|(_, value)| value.as_str())
    }

    /// Sets one that the user has not.
    pub(crate) fn offer(&mut self, name: &str, value: &str) {
        let setting = paceline_agent::run_options().find(|(setting, _)| setting.name == name);
        let setting = setting.filter(|_| self.setting(name).is_none());
        self.settings.extend(setting.map(|(setting, _)| (setting, value.into())));
    }
}

/// The work on one object.
struct Injection<'a> {
    options: &'a Options,
    title: &'a str,
    /// As given now, or to an earlier run.
    spares: u32,
    /// The least and the most pods, as a PyTorchJob tells them.
    elastic_policy: Option<(u32, u32)>,
    /// Lines for the user.
    remarks: Vec<String>,
    /// The names of the manifest's training runtimes.
    runtimes: &'a [String],
    peers: Option<Peers>,
    /// Objects for the workload's namespace.
    added: Vec<Value>,
    /// Absent if an earlier run has put its own limits there, and has left no record of the manifest's.
    retries: Option<Retries>,
    pods_rewritten: usize,
}

type Rewrite = fn(&mut Injection, &mut Value) -> Result<(), String>;

/// Each kind, its API group and its rewrite. Volcano, too, has a kind named Job.
const KINDS: &[(&str, &str, Rewrite)] = &[
    ("Job", "batch", job::rewrite),
    ("CronJob", "batch", job::rewrite_cron_job),
    ("TFJob", "kubeflow.org", kubeflow::rewrite_tfjob),
    ("PyTorchJob", "kubeflow.org", kubeflow::rewrite_pytorchjob),
    ("JAXJob", "kubeflow.org", kubeflow::rewrite_jaxjob),
    ("MPIJob", "kubeflow.org", mpi_job::rewrite),
    ("TrainJob", train_job::GROUP, train_job::rewrite),
    ("TrainingRuntime", train_job::GROUP, train_job::rewrite_runtime),
    ("ClusterTrainingRuntime", train_job::GROUP, train_job::rewrite_runtime),
    ("LeaderWorkerSet", "leaderworkerset.x-k8s.io", leader_worker_set::rewrite),
    ("Job", "batch.volcano.sh", volcano::rewrite),
    ("JobSet", "jobset.x-k8s.io", jobset::rewrite),
    ("StatefulSet", "apps", stateful_set::rewrite),
];

fn rewrite_for(object: &Value) -> Option<Rewrite> {
    let group = object.text("apiVersion").split('/').next();
    KINDS.iter().find(|known| (known.0, Some(known.1)) == (object.kind(), group)).map(|known| known.2)
}

/// Whether we can supervise it, and it makes its pods at once.
pub(crate) fn is_workload(object: &Value) -> bool {
    rewrite_for(object).is_some() && object.kind() != "CronJob" && !train_job::is_runtime(object)
}

/// The specs of all the pod templates in it.
pub(crate) fn pod_specs(value: &Value) -> Vec<&Value> {
    match value {
        Value::Object(_) if value.at("containers").is_array() => vec![value],
        Value::Object(fields) => fields.values().flat_map(pod_specs).collect(),
        Value::Array(items) => items.iter().flat_map(pod_specs).collect(),
        _ => Vec::new(),
    }
}

pub(crate) fn is_supervised(object: &Value) -> bool {
    pod_specs(object.at("spec")).into_iter().any(|spec| training_container(spec).is_some())
        || object.text("spec.runtimeRef.name") == train_job::OUR_RUNTIME
}

/// The image that an earlier run gave it.
pub(crate) fn agent_image(object: &Value) -> Option<&str> {
    let specs = pod_specs(object.at("spec")).into_iter().filter(|spec| training_container(spec).is_some());
    specs.filter_map(|spec| spec.named("initContainers", volumes::OURS)?.at("image").as_str()).next()
}

/// The reference to the workload that made it, as a JobSet makes Jobs.
pub(crate) fn owning_workload(object: &Value) -> Option<&Value> {
    object
        .items("metadata.ownerReferences")
        .iter()
        .find(|owner| owner.at("controller") == true && can_supervise(owner))
}

pub(crate) fn can_supervise(object: &Value) -> bool {
    rewrite_for(object).is_some()
}

/// Gives the lines to show the user.
pub(crate) fn inject(manifest: &mut Manifest, options: &Options) -> Result<Vec<String>, String> {
    let (mut lines, mut mistakes, mut wanted, mut pods_rewritten) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let objects = manifest.objects();
    if objects.is_empty() {
        return Err("the manifest has no objects".into());
    }
    let workloads = Vec::from_iter(objects.iter().filter(|it| is_workload(it)).map(|it| it.title()));
    if workloads.len() > 1
        && options.container.is_none()
        && (!options.command.is_empty() || options.machines.is_some())
    {
        lines.push(format!(
            "warning: the command and size that you gave go to each of {}; --container picks some",
            workloads.join(", ")
        ));
    }
    let runtimes = objects.iter().filter(|object| train_job::is_runtime(object));
    let (runtimes, mut passed) = (Vec::from_iter(runtimes.map(|it| it.name().to_owned())), Vec::new());
    for object in objects {
        let Some(rewrite) = rewrite_for(object) else {
            passed.extend(pod_specs(object.at("spec")).first().map(|_| object.title()));
            continue;
        };
        let (title, mut rewritten, original) = (object.title(), object.clone(), original::restored(object));
        let is_known = original::has_record(object) || !is_supervised(object);
        let mut injection = Injection {
            options,
            title: &title,
            spares: size::spares(options, object),
            elastic_policy: None,
            remarks: Vec::new(),
            runtimes: &runtimes,
            peers: None,
            added: Vec::new(),
            retries: original
                .as_ref()
                .ok()
                .filter(|_| is_known)
                .map(|it| Retries::of(it, options.is_webhook)),
            pods_rewritten: 0,
        };
        match rewrite(&mut injection, &mut rewritten).and(original) {
            Err(why) => mistakes.push(format!("{title}: {why}")),
            Ok(_) if injection.pods_rewritten == 0 => {
                lines
                    .push(format!("note: {title}: it has no container of that name, so it is left as it is"));
            }
            Ok(original) => {
                let service = injection.peers.map(|it| (it.service(), Some(it)));
                for (mut new, peers) in
                    service.into_iter().chain(injection.added.into_iter().map(|it| (it, None)))
                {
                    object
                        .at("metadata.namespace")
                        .as_str()
                        .into_iter()
                        .for_each(|it| new.set("metadata.namespace", it));
                    wanted.push((new, peers));
                }
                original::record(&mut rewritten, &original);
                *object = rewritten;
                pods_rewritten += injection.pods_rewritten;
                lines.extend(injection.remarks);
            }
        }
    }
    mistakes.extend(provide(manifest, wanted, &mut lines));
    match (&options.container, pods_rewritten) {
        _ if !mistakes.is_empty() => return Err(mistakes.join("\n")),
        (Some(name), 0) => return Err(format!("no pod of the manifest has a container named {name}")),
        (None, 0) => {
            let kinds = KINDS.iter().map(|(kind, group, _)| format!("{kind}.{group}"));
            let found = if passed.is_empty() { "no workload".into() } else { passed.join(", ") };
            return Err(format!(
                "nothing would run under the agent: the manifest has {found}, and the kinds that can are {}",
                Vec::from_iter(kinds).join(", ")
            ));
        }
        _ => {}
    }
    lines.extend(
        passed.iter().map(|title| format!("warning: {title}: it passes through, and runs without the agent")),
    );
    Ok(lines)
}

/// Adds the objects that the workloads need, or brings the manifest's own up to date. Gives the mistakes.
fn provide(
    manifest: &mut Manifest,
    wanted: Vec<(Value, Option<Peers>)>,
    lines: &mut Vec<String>,
) -> Vec<String> {
    const ANY: &str = "*";
    let key = |it: &Value, namespace: &str| [it.kind(), it.name(), namespace].map(String::from);
    let keys = |it: &Value| [key(it, it.text("metadata.namespace")), key(it, ANY)];
    let objects = manifest.objects();
    let mut count = objects.len();
    let mut places = HashMap::new();
    objects.iter().enumerate().for_each(|(place, it)| places.extend(keys(it).map(|key| (key, place))));
    let mut known = Vec::new();
    for (object, peers) in wanted {
        // An object with no namespace may end up in any.
        let namespace = object.at("metadata.namespace").as_str().unwrap_or(ANY);
        match places.get(&key(&object, namespace)).or(places.get(&key(&object, ""))) {
            Some(place) => known.push((*place, object, peers)),
            None => {
                places.extend(keys(&object).map(|key| (key, count)));
                lines.extend(peers.and_then(|it| it.note()));
                manifest.push(object);
                count += 1;
            }
        }
    }
    let mut objects = manifest.objects();
    let update = |(place, new, peers): (usize, Value, Option<Peers>)| {
        let Some(old) = objects.get_mut(place) else { return Ok(()) };
        let Some(peers) = peers else {
            **old = new;
            return Ok(());
        };
        let before = old.clone();
        peers.fit(old)?;
        if **old != before {
            original::record(old, &original::restored(&before)?);
        }
        Ok(())
    };
    known.into_iter().map(update).filter_map(Result::err).collect()
}

impl Injection<'_> {
    /// Tells of a change that the user might not expect.
    fn note(&mut self, text: impl AsRef<str>) {
        self.remark(format!("note: {}: {}", self.title, text.as_ref()));
    }

    /// Tells of something left as it was that may well go wrong.
    fn warn(&mut self, text: impl AsRef<str>) {
        self.remark(format!("warning: {}: {}", self.title, text.as_ref()));
    }

    /// An object's pod templates are mostly alike.
    fn remark(&mut self, line: String) {
        if !self.remarks.contains(&line) {
            self.remarks.push(line);
        }
    }

    /// Gives one of the agent's settings a value that we worked out, unless the user has chosen one.
    /// An annotation has ours, so that a later run can tell the two apart.
    fn derive(&self, template: &mut Value, container: &mut Value, setting: &str, value: &str) {
        let (name, record) = names_of(setting);
        let is_ours = variables::value(container, &name)
            .is_some_and(|own| Some(own) == template.lookup("metadata.annotations", &record));
        if self.options.setting(setting).is_none() && (is_ours || !variables::has(container, &name)) {
            container.put("env", variables::literal(&name, value));
            *template.slot("metadata.annotations").entry(&record) = value.into();
        } else {
            template.slot("metadata.annotations").delete(&record);
        }
    }

    /// Takes back a value that an earlier run has derived.
    fn withdraw(&self, template: &mut Value, container: &mut Value, setting: &str) {
        let (name, record) = names_of(setting);
        let ours = template.lookup("metadata.annotations", &record);
        if ours.is_some() && ours == variables::value(container, &name) {
            original::retain(container, "env", |_, it| it.text("name") != name);
            original::retain(template, "metadata.annotations", |key, _| key != record);
        }
    }

    /// How many pods the options call for.
    fn pods(&self) -> Option<u32> {
        self.options.machines.map(|(_, most)| most + self.spares)
    }

    /// For a controller that gives each pod its part.
    fn require_fixed_size(&self, why: &str) -> Result<(), String> {
        match self.spares > 0 || self.options.machines.is_some_and(|(least, most)| least < most) {
            true => Err(format!("{why}, so there can be no spares and no elastic size")),
            false => Ok(()),
        }
    }

    /// Whether `--container` lets us rewrite this pod.
    fn covers(&self, template: &Value) -> bool {
        self.options.container.as_ref().is_none_or(|name| template.named("spec.containers", name).is_some())
    }
}

/// A setting's variable, and the annotation that has our value for it.
fn names_of(setting: &str) -> (String, String) {
    (format!("PACELINE_{}", setting.to_uppercase().replace('-', "_")), format!("paceline/{setting}"))
}

/// A number of pods or Jobs, if the field is there.
fn count(object: &Value, path: &str) -> Result<Option<u32>, String> {
    let value = object.at(path);
    let number = value.as_u64().filter(|number| *number <= limits::MACHINES.into());
    match number {
        None if !value.is_null() => {
            Err(format!("{path} is {value}: expected a whole number up to {}", limits::MACHINES))
        }
        number => Ok(number.map(|number| number as u32)),
    }
}

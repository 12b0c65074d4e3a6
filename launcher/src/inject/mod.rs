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
mod peers;
mod pod;
mod preview;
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

pub(crate) use command::AGENT;
use paceline_model::limits;
use paceline_plan::settings::Setting;
use peers::Peers;
pub(crate) use peers::{SHARED as SHARED_SERVICE, is_generated as is_generated_service};
pub(crate) use pod::{JOB_LABEL, training_container};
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
    /// For a Secret to be added, if a job needs a token and has none.
    pub new_token: Option<String>,
    pub notify_secret: Option<String>,
    /// The pods get their names from one Service for the whole namespace.
    pub shares_service: bool,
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
    /// The name, key and value of each Secret to add.
    new_secrets: Vec<(String, &'static str, String)>,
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
    let (mut lines, mut mistakes, mut services, mut pods_rewritten) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let mut secrets = Vec::new();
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
        let (title, mut rewritten) = (object.title(), object.clone());
        let mut injection = Injection {
            options,
            title: &title,
            spares: size::spares(options, object),
            elastic_policy: None,
            remarks: Vec::new(),
            runtimes: &runtimes,
            peers: None,
            new_secrets: Vec::new(),
            pods_rewritten: 0,
        };
        match rewrite(&mut injection, &mut rewritten) {
            Err(why) => mistakes.push(format!("{title}: {why}")),
            Ok(()) if injection.pods_rewritten == 0 => {
                lines
                    .push(format!("note: {title}: it has no container of that name, so it is left as it is"));
            }
            Ok(()) => {
                let namespace = object.at("metadata.namespace");
                for (name, key, value) in &injection.new_secrets {
                    secrets.push(token::secret(name, namespace, key, value));
                }
                *object = rewritten;
                pods_rewritten += injection.pods_rewritten;
                services.extend(injection.peers);
                lines.extend(injection.remarks);
            }
        }
    }
    for secret in secrets {
        let is_old =
            |old: &&mut Value| (old.kind(), old.at("metadata")) == (secret.kind(), secret.at("metadata"));
        match manifest.objects().into_iter().find(is_old) {
            Some(old) => *old = secret,
            None => manifest.push(secret),
        }
    }
    for peers in services {
        match peers.provide(manifest) {
            Ok(note) => lines.extend(note.map(|note| format!("note: {note}"))),
            Err(why) => mistakes.push(why),
        }
    }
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
        let (name, record) =
            (format!("PACELINE_{}", setting.to_uppercase().replace('-', "_")), format!("paceline/{setting}"));
        let is_ours = variables::value(container, &name)
            .is_some_and(|own| Some(own) == template.lookup("metadata.annotations", &record));
        if self.options.setting(setting).is_none() && (is_ours || !variables::has(container, &name)) {
            container.put("env", variables::literal(&name, value));
            *template.slot("metadata.annotations").entry(&record) = value.into();
        } else {
            template.slot("metadata.annotations").delete(&record);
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

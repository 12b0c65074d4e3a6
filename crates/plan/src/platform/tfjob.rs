//! Kubeflow's TFJob, and anything else that sets TF_CONFIG.

use paceline_model::{DEFAULT_PORT, limits};
use serde_json::Value;

use super::{Facts, Pod};
use crate::address::HostPort;
use crate::settings::{Env, Sourced};

const VARIABLE: &str = "TF_CONFIG";
/// What `paceline inject` knows of the cluster, and the operator leaves out under `enableDynamicWorker`.
pub const TF_CLUSTER: &str = "PACELINE_TF_CLUSTER";
/// Machines are numbered in this order, which is TensorFlow's own as far as it has one.
const GROUP: [&str; 4] = ["chief", "master", "worker", "ps"];
const EVALUATOR: &str = "evaluator";

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    Ok(TfConfig::read(pod.env)?.map(|config| config.facts(pod.counts_evaluator)))
}

/// Puts [`TF_CLUSTER`] into TF_CONFIG, for the agent and its processes alike.
pub fn with_whole_tf_config(mut env: Env) -> Env {
    let whole = env.get(VARIABLE).zip(env.get(TF_CLUSTER)).and_then(|(config, cluster)| {
        let task = serde_json::from_str::<Value>(config).ok()?.get("task")?.clone();
        // Not parsed here, so that a mistake in it is reported as any in TF_CONFIG is.
        Some(format!(r#"{{"cluster":{cluster},"task":{task},"environment":"cloud"}}"#))
    });
    whole.into_iter().for_each(|whole| env.set(VARIABLE, whole));
    env.remove(TF_CLUSTER);
    env
}

pub(crate) struct TfConfig {
    /// The hosts of each type, in the order of the machines.
    cluster: Vec<(&'static str, Vec<HostPort>)>,
    pub task_type: &'static str,
    pub index: usize,
    /// The same as TensorFlow can read it, if it cannot read what was given.
    pub corrected: Option<String>,
}

/// JSON that people type has keys in any letter case.
fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let (_, value) = object.as_object()?.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
    Some(value).filter(|value| !value.is_null())
}

/// With its keys in lower case, down to `depth`.
fn with_plain_keys(json: &Value, depth: u8) -> Value {
    match json {
        Value::Object(fields) if depth > 0 => fields
            .iter()
            .map(|(key, value)| (key.trim().to_lowercase(), with_plain_keys(value, depth - 1)))
            .collect(),
        other => other.clone(),
    }
}

fn known_type(name: &str) -> Result<&'static str, String> {
    let known = GROUP.into_iter().chain([EVALUATOR]).find(|known| known.eq_ignore_ascii_case(name.trim()));
    known.ok_or_else(|| format!("has the type {name:?}; the types are {}, and {EVALUATOR}", GROUP.join(", ")))
}

impl TfConfig {
    pub(crate) fn read(env: &Env) -> Result<Option<Self>, String> {
        let has_mark = env.raw(VARIABLE).is_some_and(|raw| raw.to_string_lossy().contains('\u{feff}'));
        env.get(VARIABLE)
            .map_or(Ok(None), |text| Self::parse(text, has_mark))
            .map_err(|why| format!("{VARIABLE} {why}"))
    }

    pub(crate) fn has(&self, kind: &str) -> bool {
        self.cluster.iter().any(|(name, _)| *name == kind)
    }

    pub(crate) fn types(&self) -> usize {
        self.cluster.len()
    }

    /// `None` for a configuration that names no cluster, which TensorFlow runs alone.
    fn parse(text: &str, has_mark: bool) -> Result<Option<Self>, String> {
        const SPARSE: &str = "is in the sparse form of enableDynamicWorker, which does not give the job's size; \
                              turn that off, or set --machines, --machine-id and --leader";
        let json: Value = serde_json::from_str(text).map_err(|error| format!("is not JSON: {error}"))?;
        if !json.is_object() {
            return Err("is not a JSON object".into());
        }
        if field(&json, "sparseCluster").is_some() {
            return Err(SPARSE.into());
        }
        let Some(types) = field(&json, "cluster") else { return Ok(None) };
        let mut cluster = Vec::new();
        for (name, hosts) in types.as_object().ok_or("has a \"cluster\" that is not an object")? {
            let host = |host: &Value| {
                let text = host.as_str().ok_or_else(|| format!("has {host} where a host should be"))?;
                HostPort::parse(text.trim(), DEFAULT_PORT)
                    .map_err(|why| format!("has the host {text:?}: {why}"))
            };
            match hosts {
                Value::Null => {}
                Value::Object(_) => return Err(SPARSE.into()),
                Value::Array(hosts) => {
                    cluster.push((known_type(name)?, hosts.iter().map(host).collect::<Result<Vec<_>, _>>()?))
                }
                _ => return Err(format!("has a cluster.{name} that is not a list of hosts")),
            }
        }
        cluster.retain(|(_, hosts)| !hosts.is_empty());
        cluster.sort_by_key(|(name, _)| GROUP.iter().position(|known| known == name).unwrap_or(GROUP.len()));
        if cluster.is_empty() {
            return Ok(None);
        }
        if cluster.iter().map(|(_, hosts)| hosts.len()).sum::<usize>() > limits::MACHINES as usize {
            return Err(format!("has more than {} hosts, which is the limit", limits::MACHINES));
        }

        let task = field(&json, "task").ok_or("has no \"task\", so it does not say which pod this is")?;
        let task_type = known_type(field(task, "type").and_then(Value::as_str).ok_or("has no task.type")?)?;
        let index = field(task, "index").ok_or("has no task.index")?;
        let number =
            index.as_u64().map(|index| index as usize).or_else(|| index.as_str()?.trim().parse().ok());
        let index =
            number.ok_or_else(|| format!("has the task.index {index}, which is not a whole number"))?;
        let count = cluster.iter().find(|(name, _)| *name == task_type).map_or(0, |(_, hosts)| hosts.len());
        if index >= count && (task_type != EVALUATOR || count > 0) {
            return Err(format!(
                "says that this is {task_type} {index}, but its cluster lists {count} of that type"
            ));
        }
        let mut plain = with_plain_keys(&json, 2);
        if let Some(task) = plain.get_mut("task").and_then(Value::as_object_mut) {
            task.extend([("type".into(), task_type.into()), ("index".into(), index.into())]);
        }
        let corrected = (has_mark || plain != json).then(|| plain.to_string());
        Ok(Some(Self { cluster, task_type, index, corrected }))
    }

    fn facts(&self, counts_evaluator: bool) -> Facts {
        let counts_evaluator = counts_evaluator && self.has(EVALUATOR);
        let group = self.cluster.iter().filter(|(name, _)| counts_evaluator || *name != EVALUATOR);
        let count = |(_, hosts): &(_, Vec<HostPort>)| hosts.len();
        let first = group.clone().find_map(|(name, hosts)| Some((*name, hosts.first()?)));

        // The operator's hosts are JOB-TYPE-INDEX.NAMESPACE.svc.
        let mut labels = first.into_iter().flat_map(|(_, leader)| leader.host.split('.'));
        let job =
            labels.next().zip(first).and_then(|(pod, (name, _))| pod.strip_suffix(&format!("-{name}-0")));
        let namespace = labels.next().filter(|_| labels.next() == Some("svc")).map(String::from);
        let facts = Facts { platform: Some("TFJob"), namespace, ..Facts::default() };
        if self.task_type == EVALUATOR && !counts_evaluator {
            // It is outside the group, so it is a job of its own.
            return Facts {
                job: job.map(|job| Sourced::new(format!("{job}-{EVALUATOR}-{}", self.index), VARIABLE)),
                ..facts
            };
        }
        let before: usize = group.clone().take_while(|(name, _)| *name != self.task_type).map(count).sum();
        Facts {
            job: job.map(|job| Sourced::new(job.into(), VARIABLE)),
            machines: Some(Sourced::new(group.map(count).sum::<usize>() as u32, VARIABLE)),
            machine: Some(Sourced::new((before + self.index) as u32, VARIABLE)),
            // The port in TF_CONFIG is TensorFlow's.
            leader: first
                .map(|(_, leader)| Sourced::new(HostPort { port: DEFAULT_PORT, ..leader.clone() }, VARIABLE)),
            ..facts
        }
    }
}

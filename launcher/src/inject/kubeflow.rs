//! Kubeflow's TFJob, PyTorchJob and JAXJob. Their operator gives each pod a Service and its identity.

use paceline_plan::TF_CLUSTER;
use serde_json::Value;

use super::template::{Informed, Place, Rewritten};
use super::{Injection, count, init, pod, variables};
use crate::manifest::Object;

struct Kind {
    specs: &'static str,
    container: &'static str,
    /// In the order of the machines.
    types: &'static [&'static str],
}

const TFJOB: Kind = Kind {
    specs: "spec.tfReplicaSpecs",
    container: "tensorflow",
    types: &["chief", "master", "worker", "ps", EVALUATOR],
};
const PYTORCHJOB: Kind =
    Kind { specs: "spec.pytorchReplicaSpecs", container: "pytorch", types: &["master", "worker"] };
const JAXJOB: Kind = Kind { specs: "spec.jaxReplicaSpecs", container: "jax", types: &["worker"] };
const JOB_NAME: &str = "training.kubeflow.org/job-name";
const ELASTIC: &str = "spec.elasticPolicy";
const DYNAMIC: &str = "spec.enableDynamicWorker";
const EVALUATOR: &str = "evaluator";

/// The pods of one type.
struct Replicas {
    /// In lower case, as in the pods' names.
    kind: &'static str,
    path: String,
    pods: u32,
}

pub(super) fn rewrite_tfjob(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    let is_ours = |spec: &&Value| spec.items("containers").iter().any(|it| variables::has(it, TF_CLUSTER));
    if job.at(DYNAMIC) == true && !super::pod_specs(job.at("spec")).iter().any(is_ours) {
        return Err("with enableDynamicWorker its pods are not told the job's size; turn that off".into());
    }
    if let [only @ Replicas { kind: "ps", .. }] = &*TFJOB.replicas(job)? {
        let spec = job.delete(&only.path);
        job.set(&format!("{}.Worker", TFJOB.specs), spec);
        job.set("spec.successPolicy", "AllWorkers");
        injection.note("a TFJob with only PS replicas never succeeds, so they are now Workers, with successPolicy AllWorkers");
    }
    let has_ps = TFJOB.replicas(job)?.iter().any(|replicas| replicas.kind == "ps" && replicas.pods > 0);
    let pods = TFJOB.rewrite(injection, job, Place::default())?;
    let is_flexible = pods.iter().any(|pod| pod.agent.size.is_flexible());
    let is_tensorflow =
        |pod: &Rewritten| pod.agent.framework == "tensorflow" || (has_ps && pod.has_default_framework);
    if is_flexible && pods.iter().any(is_tensorflow) {
        return Err("TF_CONFIG gives each pod its task, so under tensorflow there can be no spares and no elastic size".into());
    }
    if is_flexible && job.text("spec.successPolicy") == "AllWorkers" {
        job.delete("spec.successPolicy");
        injection.note(
            "its successPolicy is removed, so that it does not wait for a pod that it could do without",
        );
    }
    if !has_ps && pods.iter().any(|pod| pod.has_default_framework) {
        injection.note("the agent will take it for torch, with a process on each GPU; if it runs TensorFlow, give --framework tensorflow");
    }
    if pods.is_empty() { Ok(()) } else { outlive_deleted_workers(injection, job) }
}

/// The operator fails a TFJob while any of its pods is Terminating, except a Worker under `enableDynamicWorker`.
/// That also takes the other Workers out of TF_CONFIG, so the agent is told the cluster.
fn outlive_deleted_workers(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    let (all, Place { job: name, sources, .. }) = (TFJOB.replicas(job)?, Place::under(job, JOB_NAME, &[])?);
    let is_trainer = |container: &Value| container.text("name") == TFJOB.container;
    let hosts = |replicas: &Replicas| {
        let containers = job.at(&replicas.path).items("template.spec.containers");
        let port = containers.iter().find(|it| is_trainer(it)).and_then(|it| it.named("ports", "tfjob-port"));
        let port = port.and_then(|port| port.at("containerPort").as_u64()).unwrap_or(2222);
        let host = |index| format!("{name}-{}-{index}.$(PACELINE_POD_NAMESPACE).svc:{port}", replicas.kind);
        (replicas.kind, Value::from_iter((0..replicas.pods).map(host)))
    };
    let cluster = variables::literal(TF_CLUSTER, Value::from_iter(all.iter().map(hosts)));
    let namespace = variables::namespace();
    for replicas in &all {
        for trainer in job.slot(&replicas.path).each("template.spec.containers").filter(|it| is_trainer(it)) {
            sources.iter().chain([&namespace]).for_each(|it| variables::put_source(trainer, it.clone()));
            trainer.put("env", cluster.clone());
        }
    }
    job.set(DYNAMIC, true);
    for replicas in all.iter().filter(|it| it.kind != "worker" && it.pods > 0) {
        injection.warn(format!(
            "Kubeflow fails a TFJob whose {} pod is deleted or evicted; only Workers are replaced then",
            replicas.kind
        ));
    }
    Ok(())
}

pub(super) fn rewrite_pytorchjob(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    let mut given =
        Vec::from_iter(job.at("spec.nprocPerNode").as_str().map(|it| ("PET_NPROC_PER_NODE", it.into())));
    if !job.at(ELASTIC).is_null() {
        injection.elastic_policy = Some(fit_elastic_policy(injection, job)?);
        fit_rendezvous(injection, job)?;
        let pair = |it: &Value| format!("{}={}", it.text("key"), it.text("value"));
        let conf = Vec::from_iter(job.at(ELASTIC).items("rdzvConf").iter().map(pair)).join(",");
        given.push(("PET_RDZV_BACKEND", "c10d".into()));
        given.extend((!conf.is_empty()).then_some(("PET_RDZV_CONF", conf)));
        given.extend((job.at(ELASTIC).at("standalone") == true).then(|| ("PET_STANDALONE", "1".into())));
    }
    PYTORCHJOB.rewrite(injection, job, Place { given, ..Place::default() }).map(drop)
}

pub(super) fn rewrite_jaxjob(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    injection.require_fixed_size("the operator gives each pod its PROCESS_ID")?;
    let defaults = vec![("PACELINE_FRAMEWORK", "jax".into())];
    JAXJOB.rewrite(injection, job, Place { defaults, ..Place::default() }).map(drop)
}

/// The agents meet at machine 0, whatever was to host torchrun's rendezvous.
fn fit_rendezvous(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    let has_master = PYTORCHJOB.replicas(job)?.iter().any(|it| it.kind == "master" && it.pods > 0);
    let name = job.name().to_owned();
    let policy = job.slot(ELASTIC);
    if policy.text("rdzvBackend").starts_with("etcd") {
        policy.set("rdzvBackend", "c10d");
        policy.delete("rdzvPort");
        policy.delete("rdzvConf");
        injection.note("its rdzvBackend is now c10d, as the agents meet at their first pod and need no etcd");
    }
    // The operator's default is worker 0, even beside a Master.
    match (has_master, &*name) {
        (false, _) => _ = policy.delete("rdzvHost"),
        (true, "") => {
            return Err("with a Master and an elasticPolicy it needs a name, and not generateName".into());
        }
        (true, name) => policy.set("rdzvHost", format!("{name}-master-0")),
    }
    Ok(())
}

/// The operator gives its bounds to the agent, which would refuse a pod beyond them.
fn fit_elastic_policy(injection: &mut Injection, job: &mut Value) -> Result<(u32, u32), String> {
    let replicas = PYTORCHJOB.replicas(job)?.iter().map(|replicas| replicas.pods).sum();
    let pods = injection.pods().unwrap_or(replicas);
    let [least, most] = ["minReplicas", "maxReplicas"].map(|bound| format!("spec.elasticPolicy.{bound}"));
    if let Some((given_least, given_most)) = injection.options.machines {
        job.set(&least, if given_least < given_most { given_least } else { pods });
        job.set(&most, pods);
    }
    match count(job, &most)? {
        Some(bound) if bound < pods => {
            job.set(&most, pods);
            injection.note(format!("its maxReplicas is now {pods}, since it has that many pods"));
        }
        Some(bound) if bound > pods && injection.spares > 0 => {
            injection.warn(format!(
                "the spares are the last of its {bound} maxReplicas, and it has only {pods} pods"
            ));
        }
        _ => {}
    }
    // The operator would take one bound for both, and with none would count only the Workers.
    let (lower, upper) = (count(job, &least)?, count(job, &most)?);
    let bounds = (lower.or(upper).unwrap_or(pods), upper.or(lower).unwrap_or(pods).max(pods));
    job.set(&least, bounds.0);
    job.set(&most, bounds.1);
    Ok(bounds)
}

impl Kind {
    fn replicas(&self, job: &Value) -> Result<Vec<Replicas>, String> {
        let specs = job.at(self.specs).as_object().filter(|specs| !specs.is_empty());
        let mut all = Vec::new();
        for key in specs.ok_or(format!("it has no {}", self.specs))?.keys() {
            let kind = self.types.iter().find(|kind| kind.eq_ignore_ascii_case(key));
            let kind = kind
                .ok_or(format!("it has the replica type {key}; the types are {}", self.types.join(", ")))?;
            let path = format!("{}.{key}", self.specs);
            all.push(Replicas { kind, pods: count(job, &format!("{path}.replicas"))?.unwrap_or(1), path });
        }
        all.sort_by_key(|replicas| self.types.iter().position(|kind| *kind == replicas.kind));
        Ok(all)
    }

    /// `--machines` changes the number of workers.
    fn resize(&self, job: &mut Value, machines: u32) -> Result<(), String> {
        let (workers, others): (Vec<_>, Vec<_>) =
            self.replicas(job)?.into_iter().partition(|replicas| replicas.kind == "worker");
        let others: u32 =
            others.iter().filter(|replicas| replicas.kind != EVALUATOR).map(|replicas| replicas.pods).sum();
        match (workers.first(), machines.checked_sub(others)) {
            (Some(workers), Some(rest)) => job.set(&format!("{}.replicas", workers.path), rest),
            (None, Some(0)) => {}
            _ => {
                return Err(format!(
                    "--machines sets the number of Workers, and beside its {others} other replicas none makes {machines}"
                ));
            }
        }
        Ok(())
    }

    /// `common` has what all its templates share.
    fn rewrite(
        &self,
        injection: &mut Injection,
        job: &mut Value,
        common: Place,
    ) -> Result<Vec<Rewritten>, String> {
        if !self.replicas(job)?.iter().any(|replicas| injection.covers(job.at(&replicas.path).at("template")))
        {
            return Ok(Vec::new());
        }
        injection.pods().map(|pods| self.resize(job, pods)).transpose()?;
        let all = self.replicas(job)?;
        let group = || all.iter().filter(|replicas| replicas.kind != EVALUATOR && replicas.pods > 0);
        let first = group().next().ok_or("it has no replica that trains")?;
        let suffixes =
            all.iter().map(|replicas| format!("-{}-{}", replicas.kind, replicas.pods.saturating_sub(1)));
        let Place { label, job: name, mut sources, .. } =
            Place::under(job, JOB_NAME, &Vec::from_iter(suffixes))?;
        sources.push(variables::from_label("PACELINE_POD_INDEX", "training.kubeflow.org/replica-index"));
        let (mut before, mut rewritten) = (0, Vec::new());
        for replicas in &all {
            let is_apart = replicas.kind == EVALUATOR;
            let place = Place {
                label: label.clone(),
                job: if is_apart { format!("{name}-{EVALUATOR}") } else { name.clone() },
                pods: if is_apart { 1 } else { group().map(|replicas| replicas.pods).sum() },
                machine: if is_apart { "0".into() } else { format!("$(PACELINE_POD_INDEX)+{before}") },
                leader: format!("{name}-{}-0", first.kind),
                sources: sources.clone(),
                informed: Informed::AgentRun,
                needs_readiness: true,
                container: Some(self.container),
                ..common.clone()
            };
            let spec = job.slot(&replicas.path);
            let pod = pod::rewrite(injection, spec.slot("template"), &place);
            let pod = pod.map_err(|why| format!("{}: {why}", replicas.kind))?;
            let codes = variables::literal("PACELINE_EXIT_CODES", "kubeflow");
            pod::edit_trainer(spec.slot("template"), &pod, |trainer| trainer.put("env", codes.clone()));
            init::report_failures(injection, spec.slot("template"));
            rewritten.push(pod);
            // The operator replaces a pod that exits with 128 or more, and fails the job for any other code.
            spec.set("restartPolicy", "ExitCode");
            spec.delete("template.spec.restartPolicy");
            before += replicas.pods;
        }
        if job.delete("spec.runPolicy.backoffLimit").is_some() {
            let on_limit = rewritten.first().map_or("", Rewritten::on_limit);
            injection
                .note(format!("its backoffLimit is removed, so that a lost pod is replaced; {on_limit}"));
        }
        Ok(rewritten)
    }
}

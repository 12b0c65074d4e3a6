//! Kubeflow Trainer. A runtime has the pods, and a TrainJob gives them its command and its size.

use serde_json::{Value, json};

use super::template::{Informed, PORT_NAME, Place};
use super::{Injection, command, count, job, jobset, pod, preview, script, variables, volumes};
use crate::manifest::Object;

pub(super) const GROUP: &str = "trainer.kubeflow.org";
pub(super) const STOCK_RUNTIME: &str = "torch-distributed";
/// The one in images/trainer-runtime.yaml.
pub(super) const OUR_RUNTIME: &str = "paceline-torch";
const STEP: &str = "trainer.kubeflow.org/trainjob-ancestor-step";
/// A TrainJob's command replaces the runtime's, so the agent stands in for torchrun where images have it on their PATH.
const TORCHRUNS: [&str; 4] = [
    "/opt/conda/bin/torchrun",
    "/opt/venv/bin/torchrun",
    "/usr/local/sbin/torchrun",
    "/usr/local/bin/torchrun",
];

pub(super) fn is_runtime(object: &Value) -> bool {
    object.kind().ends_with("TrainingRuntime")
}

fn place(label: &str, pods: u32) -> Place {
    Place {
        label: label.into(),
        pods,
        is_for_any_namespace: true,
        informed: Informed::All,
        container: Some("node"),
        ..Place::default()
    }
}

pub(super) fn rewrite_runtime(injection: &mut Injection, runtime: &mut Value) -> Result<(), String> {
    let is_torch = !runtime.at("spec.mlPolicy.torch").is_null();
    if !is_torch && runtime.at("spec.mlPolicy.jax").is_null() {
        return Err("only an mlPolicy of torch or jax tells each pod its place in the job".into());
    }
    injection.pods().into_iter().for_each(|pods| runtime.set("spec.mlPolicy.numNodes", pods));
    let mut place = place(runtime.name(), count(runtime, "spec.mlPolicy.numNodes")?.unwrap_or(1));
    place.defaults.extend(command::FOR_TORCHRUN.map(|(name, value)| (name, value.into())));
    let trains = |it: &&mut Value| it.lookup("template.metadata.labels", STEP) == Some("trainer");
    let listed = runtime.each("spec.template.spec.replicatedJobs").find(trains);
    let listed = listed.ok_or(format!("none of its Jobs has the label {STEP}: trainer"))?;
    let (name, job) = (listed.text("name").to_owned(), listed.slot("template"));
    if !injection.covers(job.at("spec.template")) {
        return Ok(());
    }
    // Most leave the command to the TrainJob.
    let mut has_command = !injection.options.command.is_empty();
    for node in job.each("spec.template.spec.containers").filter(|it| it.text("name") == "node") {
        has_command |= !node.items("command").is_empty();
        if !has_command {
            node.set("command", json!(["python3"]));
        }
    }
    let limit = job.at("spec.backoffLimit").clone();
    let pod = job::rewrite_pods(injection, job, &place)?;
    // Each TrainJob has a size of its own, so only the limit for each index can be set here.
    if limit.is_null() {
        job.delete("spec.backoffLimit");
    }
    job.set("spec.completionMode", "Indexed");
    let source = variables::from_label("PACELINE_POD_OWNER", "jobset.sigs.k8s.io/jobset-name");
    pod::edit_trainer(job.slot("spec.template"), &pod, |node| {
        if !has_command {
            node.delete("command");
        }
        // A TrainJob's script may do anything before and after its torchrun, when no agent is there to answer.
        if node.text("livenessProbe.httpGet.port") == PORT_NAME {
            node.delete("livenessProbe");
        }
        variables::put_source(node, source.clone());
        variables::put_source(node, variables::namespace());
        let namespace = if pod.has_coordinator { "$(PACELINE_POD_NAMESPACE)/" } else { "" };
        variables::offer(node, "PACELINE_JOB", format!("{namespace}$(PACELINE_POD_OWNER)"));
        TORCHRUNS.iter().filter(|_| is_torch).for_each(|path| _ = volumes::mount_agent_as(node, path));
    });
    jobset::fit(runtime.slot("spec.template"), &[&name]);
    Ok(())
}

pub(super) fn rewrite(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    if injection.options.container.as_deref().is_some_and(|name| name != "node") {
        return Ok(());
    }
    match job.text("spec.runtimeRef.name") {
        name if injection.runtimes.iter().any(|it| it == name) => {}
        OUR_RUNTIME => {}
        STOCK_RUNTIME if job.text("spec.runtimeRef.kind") != "TrainingRuntime" => {
            job.set("spec.runtimeRef.name", OUR_RUNTIME);
            injection.note(format!(
                "its runtime is now {OUR_RUNTIME}, which images/trainer-runtime.yaml installs"
            ));
        }
        other => {
            return Err(format!(
                "its pods come from the runtime {other:?}, which has to have the agent; put that in the same \
                 manifest, or name {OUR_RUNTIME}"
            ));
        }
    }
    injection.pods().into_iter().for_each(|pods| job.set("spec.trainer.numNodes", pods));
    let place = place(job.stem(), count(job, "spec.trainer.numNodes")?.unwrap_or(1));
    let trainer = job.slot("spec.trainer");
    // Without it the controller gives the pods no variables.
    if trainer.is_null() {
        *trainer = json!({});
    }
    pod::pass_options_on(injection, trainer, &place.label);
    if variables::has(trainer, "PACELINE_COORDINATOR") {
        variables::offer(trainer, "PACELINE_JOB", "$(PACELINE_POD_NAMESPACE)/$(PACELINE_POD_OWNER)");
    }
    super::size::supplement(injection, trainer, place.pods)?;
    if let Some(storage) = &injection.options.ephemeral_storage {
        trainer.set("resourcesPerNode.requests.ephemeral-storage", &**storage);
    }
    let words = command::words(trainer)?;
    // There the runtime's agent stands in for torchrun, and a second one around it would only be in its way.
    let is_script_with_torchrun = words.first().is_some_and(|it| script::is_shell(it))
        && words.iter().any(|word| word.contains("torchrun"));
    if !injection.options.command.is_empty()
        || !(trainer.items("command").is_empty() || is_script_with_torchrun)
    {
        command::wrap(injection, trainer)?;
        let mut container = trainer.clone();
        container.set("resources", trainer.at("resourcesPerNode").clone());
        preview::of(injection, &container, &place)?;
    }
    injection.pods_rewritten += 1;
    Ok(())
}

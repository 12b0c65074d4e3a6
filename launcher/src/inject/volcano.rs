//! Volcano's Job. The pods of all its tasks make one job.

use serde_json::{Value, json};

use super::template::Place;
use super::{Injection, count, groups, init, job, pod, variables};
use crate::manifest::Object;

const TASKS: &str = "spec.tasks";
const PUBLISH: &str = "--publish-not-ready-addresses";

struct Task {
    name: String,
    pods: u32,
}

pub(super) fn rewrite(injection: &mut Injection, job: &mut Value) -> Result<(), String> {
    if !job.at("spec.plugins.mpi").is_null() || !job.at("spec.plugins.ssh").is_null() {
        return Err(
            "its pods are started over ssh; give each task the training command, and remove that plugin"
                .into(),
        );
    }
    let tasks = choose_tasks(injection, job)?;
    let Some(first) = tasks.first() else { return Ok(()) };
    let pods = tasks.iter().fold(0u32, |sum, task| sum.saturating_add(task.pods));
    let suffixes = tasks.iter().map(|task| format!("-{}-{}", task.name, task.pods));
    let mut place = Place { pods, ..Place::under(job, "volcano.sh/job-name", &Vec::from_iter(suffixes))? };
    place.leader = format!("{0}-{1}-0.{0}", place.job, first.name);
    // A parameter server never exits, so the agent has to know it for one.
    if let Some(ps) = tasks.iter().find(|task| task.name == "ps") {
        place.defaults.push(("PACELINE_FRAMEWORK", "tensorflow".into()));
        place.defaults.extend(
            job.at("spec.plugins.tensorflow").is_null().then(|| ("PACELINE_PS", ps.pods.to_string())),
        );
    }
    let index = variables::from_field("PACELINE_POD_INDEX", "metadata.annotations['volcano.sh/task-index']");
    place.sources.push(index);
    let (mut before, mut deaths) = (0u32, 0);
    for task in &tasks {
        place.machine = format!("$(PACELINE_POD_INDEX)+{before}");
        for listed in job.each(TASKS).filter(|listed| listed.text("name") == task.name) {
            let pod = pod::rewrite(injection, listed.slot("template"), &place);
            deaths = job::deaths_allowed(pods, &pod.map_err(|why| format!("{}: {why}", task.name))?);
            init::report_failures(injection, listed.slot("template"));
            listed.set("template.spec.restartPolicy", "Never");
            listed.delete("dependsOn");
            fit_policies(injection, listed, true);
        }
        before = before.saturating_add(task.pods);
    }
    fit_policies(injection, job.slot("spec"), false);
    job.set("spec.maxRetry", deaths.max(job.at("spec.maxRetry").as_u64().unwrap_or(0)));
    job.include("spec.plugins.svc", PUBLISH.into());
    Ok(())
}

/// In the order of the machines.
fn choose_tasks(injection: &mut Injection, job: &mut Value) -> Result<Vec<Task>, String> {
    let ends_the_job =
        |task: &&Value| task.items("policies").iter().any(|it| it.text("action") == "CompleteJob");
    let awaited =
        Vec::from_iter(job.items(TASKS).iter().filter(ends_the_job).map(|task| task.at("template")));
    let (mut tasks, mut others) = (Vec::new(), Vec::new());
    for listed in job.items(TASKS) {
        let (name, template) = (listed.text("name"), listed.at("template"));
        let task = Task { name: name.into(), pods: count(listed, "replicas")?.unwrap_or(0) };
        match injection.covers(template) && (awaited.is_empty() || groups::trains_with(template, &awaited)) {
            _ if name.is_empty() => return Err("one of its tasks has no name".into()),
            true if task.pods > 0 => tasks.push(task),
            _ => others.push(format!("its task {name} passes through, and runs without the agent")),
        }
    }
    others.into_iter().for_each(|warning| injection.warn(warning));
    match (injection.pods(), &mut *tasks) {
        _ if job.items(TASKS).is_empty() => return Err(format!("it has no {TASKS}")),
        (Some(pods), [only]) if only.pods != pods => {
            only.pods = pods;
            for listed in job.each(TASKS).filter(|listed| listed.text("name") == only.name) {
                listed.set("replicas", pods);
                listed.delete("minAvailable");
            }
            job.delete("spec.minAvailable");
        }
        (Some(_), [_, _, ..]) => {
            return Err("--machines cannot size several tasks; set their sizes in the manifest".into());
        }
        _ => {}
    }
    tasks.sort_by_key(|task| (!matches!(&*task.name, "master" | "chief"), task.name == "ps"));
    Ok(tasks)
}

/// A pod that was stopped or killed is replaced alone. After a verdict all pods end, which ends the job.
fn fit_policies(injection: &mut Injection, holder: &mut Value, is_task: bool) {
    let ours = Vec::from_iter(
        job::replaceable_codes().iter().map(|code| json!({"exitCode": code, "action": "RestartPod"})),
    );
    let is_of_pods = |policy: &Value| {
        let mut events = policy.items("events").iter().chain([policy.at("event")]).filter_map(Value::as_str);
        !policy.at("exitCode").is_null()
            || events.any(|event| matches!(event, "*" | "PodFailed" | "PodEvicted" | "TaskFailed"))
    };
    if holder.items("policies").iter().any(|policy| is_of_pods(policy) && !ours.contains(policy)) {
        injection.note("its policies for failed and evicted pods are replaced, since the agent restarts the job in place");
    }
    let kept = holder.items("policies").iter().filter(|policy| !is_of_pods(policy));
    match Vec::from_iter(kept.chain(ours.iter().filter(|_| is_task)).cloned()) {
        policies if policies.is_empty() => _ = holder.delete("policies"),
        policies => holder.set("policies", policies),
    }
}

//! What a job's objects say of how it is going. All of it is pure.

use paceline_model::{Figures, exit_code, text};
use serde_json::Value;

use crate::inject;
use crate::manifest::Object;

const MAX_LINE_BYTES: usize = 1024;
const STARTING: &str = "starting";

pub(super) fn main_container(pod: &Value) -> &str {
    let first = || Some(pod.items("spec.containers").first()?.text("name"));
    inject::training_container(pod.at("spec")).or_else(first).unwrap_or_default()
}

fn main_state(pod: &Value) -> &Value {
    pod.named("status.containerStatuses", main_container(pod))
        .map_or(&Value::Null, |status| status.at("state"))
}

pub(super) fn is_running(pod: &Value) -> bool {
    !main_state(pod).at("running").is_null()
}

pub(super) fn has_live_agent(pod: &Value) -> bool {
    is_running(pod) && pod.at("metadata.deletionTimestamp").is_null()
}

pub(super) fn has_started(pod: &Value) -> bool {
    is_running(pod) || !main_state(pod).at("terminated").is_null()
}

/// Shorter than its name, and the same for its replacement.
pub(super) fn host_name(pod: &Value) -> &str {
    pod.at("spec.hostname").as_str().unwrap_or(pod.name())
}

pub(super) fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    let is_it = |condition: &&Value| (condition.text("type"), condition.text("status")) == (kind, status);
    object.items("status.conditions").iter().find(is_it)
}

/// The reason and the first line of the message, of a condition, a state or an event.
pub(super) fn explanation(of: &Value) -> String {
    let parts = [of.text("reason"), of.text("message").lines().next().unwrap_or_default()];
    let parts: Vec<_> =
        parts.into_iter().filter(|part| !matches!(*part, "" | "Error" | "Completed")).collect();
    text::line(&parts.join(": "), MAX_LINE_BYTES)
}

/// A few words that change only when something has happened to the pod.
pub(super) fn describe(pod: &Value) -> String {
    let ended = main_state(pod).at("terminated");
    let containers =
        || pod.items("status.initContainerStatuses").iter().chain(pod.items("status.containerStatuses"));
    let trouble = containers().find_map(|container| {
        let (waiting, ended) = (container.at("state.waiting"), container.at("state.terminated"));
        let is_stuck = !matches!(waiting.text("reason"), "" | "PodInitializing" | "ContainerCreating");
        let code = ended.at("exitCode").as_i64().filter(|code| *code != 0);
        let why = code
            .map(|code| with_cause(format!("exited {code}"), ended))
            .or(is_stuck.then(|| explanation(waiting)));
        Some(format!("container {}: {}", container.text("name"), why?))
    });
    if !ended.is_null() {
        with_cause(format!("exited {}", ended.at("exitCode")), ended)
    } else if !pod.at("metadata.deletionTimestamp").is_null() {
        with_cause("being deleted".into(), condition(pod, "DisruptionTarget", "True").unwrap_or(&Value::Null))
    } else if is_running(pod) {
        format!("running on {}", pod.text("spec.nodeName"))
    } else if pod.text("status.phase") == "Failed" {
        format!("failed: {}", trouble.unwrap_or_else(|| explanation(pod.at("status"))))
    } else if let Some(why) = trouble.or(condition(pod, "PodScheduled", "False").map(explanation)) {
        format!("pending: {why}")
    } else {
        STARTING.into()
    }
}

/// Nothing is known to hold it up, so it may be running already.
pub(super) fn is_starting(pod: &Value) -> bool {
    describe(pod) == STARTING
}

fn with_cause(what: String, state: &Value) -> String {
    match explanation(state) {
        cause if cause.is_empty() => what,
        cause => format!("{what}: {cause}"),
    }
}

/// Those that its agent left, if that knew the job's verdict.
pub(super) fn figures(pod: &Value) -> Option<Figures> {
    Figures::split(main_state(pod).text("terminated.message")).1.filter(|figures| figures.verdict.is_some())
}

/// How a pod's main container ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Exit {
    pub code: u8,
    /// The agent's termination log, else Kubernetes' reason.
    pub message: String,
}

impl Exit {
    pub(super) fn of(pod: &Value) -> Option<Self> {
        let ended = main_state(pod).at("terminated");
        let message = match Figures::split(ended.text("message")).0 {
            "" => format!("pod {} {}", pod.name(), describe(pod)),
            message => text::block(message.trim_end(), 4096),
        };
        let code = ended.at("exitCode").as_u64()?.try_into().ok()?;
        Some(Self {
            code: if code == exit_code::CANCELLED_FOR_KUBEFLOW { exit_code::CANCELLED } else { code },
            message,
        })
    }

    /// Higher codes mean only that this pod was stopped.
    pub(super) fn is_verdict(&self) -> bool {
        self.code < 128 || self.code == exit_code::CANCELLED
    }
}

/// The job's result, once its controller has one. `exits` are those seen so far, the latest last.
pub(super) fn outcome(workload: &Value, exits: &[Exit]) -> Option<Exit> {
    // Volcano has phases in place of conditions.
    let state = workload.at("status.state");
    let has_succeeded =
        |kind: &&str| condition(workload, kind, "True").is_some() || state.text("phase") == *kind;
    if ["Complete", "Completed", "Succeeded"].iter().any(has_succeeded) {
        return Some(Exit { code: 0, message: String::new() });
    }
    let has_ended = matches!(state.text("phase"), "Failed" | "Aborted" | "Terminated");
    // A Job is `Failed` only once its last pod has gone, and a leader may be waiting to be scraped.
    let doom = condition(workload, "FailureTarget", "True").filter(|_| exits.iter().any(Exit::is_verdict));
    let failure = explanation(condition(workload, "Failed", "True").or(doom).or(has_ended.then_some(state))?);
    let failed = || exits.iter().filter(|exit| exit.code != 0);
    let verdict = failed().find(|exit| exit.is_verdict()).cloned();
    let last = failed().next_back().map(|exit| format!("; {}", exit.message)).unwrap_or_default();
    Some(verdict.unwrap_or(Exit { code: exit_code::FAILURE, message: failure + &last }))
}

/// A controller has no result while another container keeps the pods running, but the agents do.
pub(super) fn verdict_behind_sidecars(workload: &Value, pods: &[Value]) -> Option<Exit> {
    let has_sidecar =
        |pod: &&Value| pod.items("spec.containers").len() > 1 && pod.text("status.phase") == "Running";
    let verdicts: Vec<_> =
        pods.iter().filter(has_sidecar).filter_map(Exit::of).filter(Exit::is_verdict).collect();
    verdicts.iter().max_by_key(|exit| exit.code).filter(|_| verdicts.len() as u64 >= size(workload)).cloned()
}

/// How many pods it should have.
pub(super) fn size(workload: &Value) -> u64 {
    let number = |object: &Value, path| object.at(path).as_u64().unwrap_or(1);
    let replicas = |path| {
        workload.at(path).as_object().into_iter().flatten().map(|(_, spec)| number(spec, "replicas")).sum()
    };
    let training = |groups, spec| {
        workload.items(groups).iter().filter(move |it| inject::training_container(it.at(spec)).is_some())
    };
    match workload.kind() {
        "Job" if workload.at("spec.tasks").is_array() => {
            training("spec.tasks", "template.spec").map(|task| number(task, "replicas")).sum()
        }
        "JAXJob" => replicas("spec.jaxReplicaSpecs"),
        "TrainJob" => number(workload, "spec.trainer.numNodes"),
        "LeaderWorkerSet" => {
            number(workload, "spec.replicas") * number(workload, "spec.leaderWorkerTemplate.size")
        }
        "Job" => number(workload, "spec.parallelism"),
        "TFJob" => replicas("spec.tfReplicaSpecs"),
        "PyTorchJob" => replicas("spec.pytorchReplicaSpecs"),
        "JobSet" => training("spec.replicatedJobs", "template.spec.template.spec")
            .map(|group| number(group, "replicas") * number(group, "template.spec.parallelism"))
            .sum(),
        _ => number(workload, "spec.replicas"),
    }
}

/// One line for each thing that is said, with the pods that it is said of.
pub(super) fn grouped(news: Vec<(String, String)>) -> Vec<String> {
    let mut groups: Vec<(String, Vec<String>)> = Vec::new();
    for (name, said) in news {
        match groups.iter_mut().find(|(other, _)| *other == said) {
            Some((_, names)) => names.push(name),
            None => groups.push((said, vec![name])),
        }
    }
    let line = |(said, names): (String, Vec<String>)| match names.as_slice() {
        [first, second, rest @ ..] if rest.len() > 1 => {
            format!("{first}, {second} and {} more: {said}", rest.len())
        }
        few => format!("{}: {said}", few.join(", ")),
    };
    groups.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(state: Value) -> Value {
        json!({
            "metadata": {"name": "j-0-abc"},
            "spec": {"containers": [{"name": "proxy"}, {"name": "t", "command": [inject::AGENT]}]},
            "status": {"containerStatuses": [{"name": "t", "state": state}]},
        })
    }

    #[test]
    fn a_failed_job_gives_its_verdict_and_not_the_code_of_a_pod_that_was_stopped() {
        let failed = json!({"status": {"conditions": [{"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}]}});
        let killed = Exit::of(&pod(json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}))).unwrap();
        let verdict = Exit::of(&pod(json!({"terminated": {"exitCode": 7, "message": "no data\n"}}))).unwrap();
        assert_eq!(outcome(&json!({}), std::slice::from_ref(&verdict)), None);
        assert_eq!(
            outcome(&failed, &[killed.clone(), verdict, killed.clone()]),
            Some(Exit { code: 7, message: "no data".into() })
        );
        let message = "BackoffLimitExceeded; pod j-0-abc exited 137: OOMKilled".into();
        assert_eq!(outcome(&failed, &[killed]), Some(Exit { code: 1, message }));
    }

    #[test]
    fn a_sidecar_does_not_hide_the_verdict() {
        let job = json!({"kind": "Job", "spec": {"parallelism": 2}});
        let mut ended = pod(json!({"terminated": {"exitCode": 7, "message": "no data"}}));
        ended.set("status.phase", "Running");
        assert_eq!(verdict_behind_sidecars(&job, &[ended.clone(), pod(json!({"running": {}}))]), None);
        assert_eq!(verdict_behind_sidecars(&job, &[ended.clone(), ended]).map(|exit| exit.code), Some(7));
    }

    #[test]
    fn a_pods_text_cannot_steer_the_terminal() {
        let said =
            describe(&pod(json!({"waiting": {"reason": "ErrImagePull", "message": "a\u{1b}[2Jb\nc"}})));
        assert!(
            said.starts_with("pending: container t: ErrImagePull: a") && !said.contains(['\u{1b}', '\n']),
            "{said}"
        );
    }

    #[test]
    fn many_pods_with_one_story_take_one_line() {
        let news = (0..64)
            .map(|index| (format!("j-{index}"), if index == 5 { "starting" } else { "pending" }.into()));
        assert_eq!(grouped(news.collect()), ["j-0, j-1 and 61 more: pending", "j-5: starting"]);
    }
}

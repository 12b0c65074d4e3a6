//! Where a job stands when no agent can be asked. All of it is pure.

use paceline_model::{Figures, exit_code};
use serde_json::{Value, json};

use super::progress::{self, Exit};
use crate::manifest::Object;

/// The annotation that keeps a job's result after its pods are gone.
const RECORD: &str = "paceline/outcome";
const RECORD_VERSION: u32 = 1;
const QUEUE: &str = "kueue.x-k8s.io/queue-name";
pub(super) const NEEDS_EXEC: &str = "asking its agents needs the rights to get and create pods/exec";

#[derive(Debug, PartialEq)]
pub(super) struct Standing {
    pub phase: &'static str,
    pub message: String,
    /// Only for a job that has ended.
    pub exit_code: Option<u8>,
    pub figures: Option<Figures>,
}

impl Standing {
    /// `events` are the namespace's warnings.
    pub(super) fn of(workload: &Value, pods: &[Value], events: &[Value]) -> Self {
        let exits = Vec::from_iter(pods.iter().filter_map(Exit::of));
        let verdict = exits.iter().find(|exit| exit.is_verdict()).cloned();
        if let Some((exit, figures)) = recorded(workload) {
            return Self::ended(exit, figures);
        }
        if let Some(exit) = progress::outcome(workload, &exits).or(verdict) {
            return Self::ended(exit, pods.iter().find_map(progress::figures));
        }
        let is_suspended =
            workload.at("spec.suspend") == true || workload.at("spec.runPolicy.suspend") == true;
        let is_refusal =
            |event: &&Value| event.text("message").contains("forbidden") && is_about(event, workload);
        let (phase, message) =
            match (workload.lookup("metadata.labels", QUEUE), events.iter().rfind(is_refusal)) {
                (Some(queue), _) if is_suspended => ("queued", format!("it waits in the queue {queue}")),
                _ if is_suspended => ("suspended", "it has no pods until it is resumed".into()),
                _ if pods.iter().any(progress::is_running) => ("unknown", "no agent answers".into()),
                (_, Some(event)) if pods.is_empty() => ("forbidden", progress::explanation(event)),
                _ => ("pending", pods.first().map_or("it has no pods yet".into(), progress::describe)),
            };
        Self { phase, message, exit_code: None, figures: None }
    }

    /// With why no agent was asked. A right that we lack says nothing against the job.
    pub(super) fn unasked(self, trouble: Option<&str>) -> Self {
        match self.phase == "unknown" && trouble.is_some_and(|why| why.ends_with(NEEDS_EXEC)) {
            true => Self { phase: "active", message: format!("its pods run; {NEEDS_EXEC}"), ..self },
            false => self,
        }
    }

    fn ended(Exit { code, message }: Exit, figures: Option<Figures>) -> Self {
        let phase = match code {
            exit_code::SUCCESS => "succeeded",
            exit_code::CANCELLED => "cancelled",
            _ => "failed",
        };
        let message = if message.is_empty() { format!("the job {phase}") } else { message };
        Self { phase, message, exit_code: Some(code), figures }
    }

    /// The fields that it shares with `agent status --json` mean the same.
    pub(super) fn json(&self, job: &str) -> Value {
        let figures = json!(self.figures);
        let own = self
            .figures
            .as_ref()
            .and_then(|it| it.verdict.as_ref())
            .filter(|it| Some(it.exit_code) == self.exit_code);
        let plain = self
            .exit_code
            .map(|code| json!({"exit_code": code, "reason": self.message.lines().next(), "cause": null}));
        let mut status = json!({"job": job, "phase": self.phase, "message": self.message});
        status.set("verdict", own.map(|verdict| json!(verdict)).or(plain));
        ["attempt", "restarts", "step", "goodput"]
            .iter()
            .for_each(|name| status.set(name, figures.at(name).clone()));
        status
    }
}

/// A JobSet's pods are made by its Jobs, and a Deployment's by its ReplicaSet.
pub(super) fn is_about(event: &Value, workload: &Value) -> bool {
    let subject = event.at("involvedObject");
    let is_child = subject.kind() != "Pod"
        && subject.text("name").starts_with(&format!("{}-", workload.stem()))
        && event.text("lastTimestamp") >= workload.text("metadata.creationTimestamp");
    is_child || subject.at("uid") == workload.at("metadata.uid")
}

/// The patch that records a result. It has the uid, since a copy of the workload would have its annotations.
pub(super) fn record(workload: &Value, exit: &Exit, figures: Option<&Figures>) -> Value {
    let uid = workload.at("metadata.uid");
    let record = json!({"version": RECORD_VERSION, "uid": uid, "exit_code": exit.code, "message": exit.message, "figures": figures});
    json!({"metadata": {"uid": uid, "annotations": {RECORD: record.to_string()}}})
}

fn recorded(workload: &Value) -> Option<(Exit, Option<Figures>)> {
    let mut record: Value = serde_json::from_str(workload.lookup("metadata.annotations", RECORD)?).ok()?;
    let code = record.at("exit_code").as_u64().filter(|_| record.at("uid") == workload.at("metadata.uid"))?;
    let exit = Exit {
        code: code.try_into().ok()?,
        message: paceline_model::text::block(record.text("message"), 4096),
    };
    Some((exit, serde_json::from_value(record.slot("figures").take()).ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_1_outlives_the_pods_and_says_nothing_of_a_copy() {
        let text = r#"{"version":1,"uid":"a","exit_code":7,"message":"no data","figures":null}"#;
        let mut job =
            record(&json!({"metadata": {"uid": "a"}}), &Exit { code: 7, message: "no data".into() }, None);
        assert_eq!(job.lookup("metadata.annotations", RECORD), Some(text));
        let status = Standing::of(&job, &[], &[]).json("j");
        assert_eq!((status.text("phase"), status.at("verdict.exit_code")), ("failed", &json!(7)));
        job.set("metadata.uid", "b");
        assert_eq!(Standing::of(&job, &[], &[]).phase, "pending");
    }

    #[test]
    fn only_a_missing_right_makes_an_unknown_job_active() {
        let phase = |phase, trouble| {
            Standing { phase, message: String::new(), exit_code: None, figures: None }.unasked(trouble).phase
        };
        assert_eq!(phase("unknown", Some(NEEDS_EXEC)), "active");
        assert_eq!([phase("unknown", Some("it broke off")), phase("unknown", None)], ["unknown"; 2]);
        assert_eq!(phase("failed", Some(NEEDS_EXEC)), "failed");
    }

    #[test]
    fn a_job_with_no_pods_says_why() {
        let phase = |job: Value, events: &[Value]| Standing::of(&job, &[], events).phase;
        assert_eq!(phase(json!({"spec": {"runPolicy": {"suspend": true}}}), &[]), "suspended");
        assert_eq!(
            phase(json!({"metadata": {"labels": {QUEUE: "q"}}, "spec": {"suspend": true}}), &[]),
            "queued"
        );
        let refusal =
            [json!({"involvedObject": {"uid": "a"}, "message": "pods \"j-0\" is forbidden: exceeded quota"})];
        assert_eq!(
            ["a", "b"].map(|uid| phase(json!({"metadata": {"uid": uid}}), &refusal)),
            ["forbidden", "pending"]
        );
    }
}

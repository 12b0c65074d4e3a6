//! Where and when the pods may run.

use std::time::Duration;

use paceline_plan::parse;
use paceline_plan::settings::Reader;
use serde_json::{Value, json};

use super::cli::{NODE_SELECTOR, PRIORITY_CLASS, QUEUE, TOLERATION, TTL};
use crate::inject::cli::pair;
use crate::manifest::Object;

pub(super) struct Scheduling {
    node_labels: Vec<(String, String)>,
    tolerations: Vec<Value>,
    priority_class: Option<String>,
    queue: Option<String>,
    ttl: Option<Duration>,
}

/// As `kubectl taint` writes one.
fn toleration(text: &str) -> Result<Value, String> {
    let (taint, effect) = text.split_once(':').map_or((text, None), |(taint, effect)| (taint, Some(effect)));
    let mut toleration = match taint.split_once('=') {
        // With no key, it would allow every taint.
        _ if taint.is_empty() || taint.starts_with('=') => return Err("expected KEY[=VALUE][:EFFECT]".into()),
        Some((key, value)) => json!({"key": key, "operator": "Equal", "value": value}),
        None => json!({"key": taint, "operator": "Exists"}),
    };
    if let Some(effect) = effect {
        toleration.set(
            "effect",
            parse::choice(&["NoSchedule", "PreferNoSchedule", "NoExecute"].map(|it| (it, it)), effect)?,
        );
    }
    Ok(toleration)
}

impl Scheduling {
    pub(super) fn read(reader: &mut Reader) -> Self {
        Self {
            node_labels: reader.each(NODE_SELECTOR, pair),
            tolerations: reader.each(TOLERATION, toleration),
            priority_class: reader.get(PRIORITY_CLASS, parse::text),
            queue: reader.get(QUEUE, parse::text),
            // With less, `up --follow` could miss the result.
            ttl: reader.get(TTL, parse::duration_from(Duration::from_secs(5))),
        }
    }

    pub(super) fn apply_to_pods(&self, template: &mut Value) {
        for (key, value) in &self.node_labels {
            *template.slot("spec.nodeSelector").entry(key) = value.clone().into();
        }
        self.tolerations.iter().for_each(|it| template.include("spec.tolerations", it.clone()));
        self.priority_class.iter().for_each(|class| template.set("spec.priorityClassName", &**class));
    }

    /// Kueue's webhook suspends a workload that has the label.
    pub(super) fn apply_to_workload(&self, workload: &mut Value) {
        if let Some(queue) = &self.queue {
            *workload.slot("metadata.labels").entry("kueue.x-k8s.io/queue-name") = queue.clone().into();
        }
        let spec =
            if workload.text("apiVersion").starts_with("kubeflow.org") { "spec.runPolicy" } else { "spec" };
        self.ttl.iter().for_each(|ttl| workload.slot(spec).set("ttlSecondsAfterFinished", ttl.as_secs()));
    }
}

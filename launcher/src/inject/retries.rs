//! A workload's own limit on retries and its failure rules, which the agent keeps for the command's own errors.

use serde_json::Value;

use super::{Injection, variables};
use crate::manifest::Object;

const LIMITS: [&str; 3] = ["backoffLimit", "backoffLimitPerIndex", "maxRetry"];
/// A manifest with one of these has chosen how often its launcher restarts in place.
const OWN_BUDGETS: [&str; 4] = ["max-restarts", "max_restarts", "MAX_RESTARTS", "maxRestarts\":"];
/// The API server writes this into a Job before the webhook sees it.
const DEFAULT_BACKOFF_LIMIT: u64 = 6;
const DEFAULT_MAX_RESTARTS: u64 = 3;
const MAX_ERRORS: &str = "max-errors";

#[derive(Default)]
pub(super) struct Retries {
    limit: Option<u64>,
    /// Those of the Jobs in it, in their order.
    rules: Vec<Value>,
    /// Under Kubeflow's `restartPolicy: ExitCode`, only a signal is retried.
    retries_only_signals: bool,
}

impl Retries {
    /// For a workload that does not have the agent yet.
    pub(super) fn of(workload: &Value, has_defaults: bool) -> Self {
        let mut spec = workload.at("spec").clone();
        // A JobSet starts all its Jobs anew so many times.
        let rounds = spec.delete("failurePolicy.maxRestarts").and_then(|it| it.as_u64()).unwrap_or(0);
        let (mut retries, text) = (Self::default(), spec.to_string());
        retries.collect(&spec);
        let is_unwritten = |limit: &u64| {
            (has_defaults && *limit == DEFAULT_BACKOFF_LIMIT)
                || OWN_BUDGETS.iter().any(|it| text.contains(it))
        };
        let in_all = |limit: u64| limit.saturating_add(1).saturating_mul(rounds.saturating_add(1)) - 1;
        Self { limit: retries.limit.filter(|it| !is_unwritten(it)).map(in_all), ..retries }
    }

    fn collect(&mut self, value: &Value) {
        // Beside a template, and not in it, that is the policy of Kubeflow's replicas.
        let policy = if value.at("template").is_object() { value.text("restartPolicy") } else { "" };
        let limits = LIMITS.iter().filter_map(|name| value.at(name).as_u64());
        self.limit = limits.chain((policy == "Never").then_some(0)).chain(self.limit).min();
        self.retries_only_signals |= policy == "ExitCode";
        self.rules.extend_from_slice(value.items("podFailurePolicy.rules"));
        let fields = value.as_object().into_iter().flat_map(|it| it.values());
        fields.chain(value.as_array().into_iter().flatten()).for_each(|it| self.collect(it));
    }

    /// That of the first rule that has this exit code.
    fn action(&self, container: &str, code: u8) -> &str {
        let has_it = |rule: &&Value| {
            let codes = rule.at("onExitCodes");
            codes.at("containerName").as_str().is_none_or(|name| name == container)
                && codes.text("operator")
                    == if codes.items("values").contains(&code.into()) { "In" } else { "NotIn" }
        };
        let otherwise = if self.retries_only_signals && code < 128 { "FailJob" } else { "Count" };
        self.rules.iter().find(has_it).map_or(otherwise, |rule| rule.text("action"))
    }
}

/// `--max-restarts` overrides the manifest's limit, also that which an earlier run has taken from it.
pub(super) fn pass_on(injection: &Injection, template: &mut Value, container: &mut Value) {
    let (retries, name) = (&injection.retries, container.text("name").to_owned());
    let limit = retries.limit.filter(|_| !injection.options.overrides_limit);
    let has_free_codes = (1..=u8::MAX).any(|code| retries.action(&name, code) == "Ignore");
    let is_fatal = |code: &u8| match retries.action(&name, *code) {
        "Ignore" => false,
        "Count" => has_free_codes && limit == Some(0),
        _ => true,
    };
    let fatal = Vec::from_iter((1..=u8::MAX).filter(is_fatal));
    let ranges = fatal.chunk_by(|code, next| next - code == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u8::to_string).collect(),
    });
    if !fatal.is_empty() {
        injection.derive(template, container, "fatal-exit-codes", &Vec::from_iter(ranges).join(","));
    }
    match limit.map(|it| it.min(i32::MAX as u64)) {
        Some(limit)
            if limit > DEFAULT_MAX_RESTARTS && injection.options.setting("max-restarts").is_none() =>
        {
            variables::offer(container, "PACELINE_MAX_RESTARTS", limit)
        }
        Some(limit) if !has_free_codes => {
            injection.derive(template, container, MAX_ERRORS, &limit.to_string())
        }
        None if injection.options.overrides_limit => injection.withdraw(template, container, MAX_ERRORS),
        _ => {}
    }
}

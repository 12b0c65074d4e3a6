//! A workload's own limit on retries and its failure rules, which the agent keeps for the command's own errors.

use serde_json::Value;

use super::{Injection, command, variables};
use crate::manifest::Object;

const LIMITS: [&str; 3] = ["backoffLimit", "backoffLimitPerIndex", "maxRetry"];
/// The API server writes this into a Job before the webhook sees it.
const DEFAULT_BACKOFF_LIMIT: u64 = 6;
const DEFAULT_MAX_RESTARTS: u64 = 3;
const MAX_ERRORS: &str = "max-errors";
const MAX_RESTARTS: &str = "max-restarts";

#[derive(Default)]
pub(super) struct Retries {
    limit: Option<u64>,
    /// Those of the Jobs in it, in their order.
    rules: Vec<Value>,
    /// Under Kubeflow's `restartPolicy: ExitCode`, only a signal is retried.
    retries_only_signals: bool,
}

impl Retries {
    /// For a workload as it is without the agent.
    pub(super) fn of(workload: &Value, has_defaults: bool) -> Self {
        let mut spec = workload.at("spec").clone();
        // A JobSet starts all its Jobs anew so many times.
        let rounds = spec.delete("failurePolicy.maxRestarts").and_then(|it| it.as_u64()).unwrap_or(0);
        let mut retries = Self::default();
        retries.collect(&spec);
        let is_unwritten = |limit: &u64| {
            (has_defaults && *limit == DEFAULT_BACKOFF_LIMIT)
                || !spec.at("elasticPolicy.maxRestarts").is_null()
        };
        let in_all = |limit: u64| limit.saturating_add(1).saturating_mul(rounds.saturating_add(1)) - 1;
        let limit = retries.limit.filter(|it| !is_unwritten(it)).map(in_all);
        Self { limit: limit.or(Some(rounds).filter(|it| *it > DEFAULT_MAX_RESTARTS)), ..retries }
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

/// Whether the container tells the agent itself how often to restart, and not by a value of an earlier run's.
fn has_own_budget(template: &Value, container: &Value) -> bool {
    let is_derived =
        |setting: &str| template.lookup("metadata.annotations", &format!("paceline/{setting}")).is_some();
    let is_default = |it: &str| command::is_torchrun(container) && it == DEFAULT_MAX_RESTARTS.to_string();
    let is_flag = |word: &String| matches!(word.split('=').next(), Some("--max-restarts" | "--max_restarts"));
    command::launchers_options(container).iter().any(is_flag)
        || variables::has(container, "PET_MAX_RESTARTS")
        || (variables::value(container, "PACELINE_MAX_RESTARTS").is_some_and(|it| !is_default(it))
            && ![MAX_ERRORS, MAX_RESTARTS].into_iter().any(is_derived))
}

/// Gives the limit that holds. `--max-restarts` overrides the manifest's.
pub(super) fn pass_on(injection: &Injection, template: &mut Value, container: &mut Value) -> Option<u64> {
    let (retries, name) = (injection.retries.as_ref()?, container.text("name").to_owned());
    let limit =
        retries.limit.filter(|_| !injection.options.overrides_limit && !has_own_budget(template, container));
    // With no retry for the others, these codes can be told apart.
    let has_free_codes =
        limit == Some(0) && (1..=u8::MAX).any(|code| retries.action(&name, code) == "Ignore");
    let is_fatal = |code: &u8| match retries.action(&name, *code) {
        "Ignore" => false,
        "Count" => has_free_codes,
        _ => true,
    };
    let fatal = Vec::from_iter((1..=u8::MAX).filter(is_fatal));
    let ranges = fatal.chunk_by(|code, next| next - code == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u8::to_string).collect(),
    });
    let is_high = |limit: &u64| *limit > DEFAULT_MAX_RESTARTS;
    for (setting, value) in [
        ("fatal-exit-codes", Some(Vec::from_iter(ranges).join(",")).filter(|it| !it.is_empty())),
        (MAX_RESTARTS, limit.filter(is_high).map(|it| it.min(i32::MAX as u64).to_string())),
        (MAX_ERRORS, limit.filter(|it| !is_high(it) && !has_free_codes).map(|it| it.to_string())),
    ] {
        match value {
            Some(value) => injection.derive(template, container, setting, &value),
            None => injection.withdraw(template, container, setting),
        }
    }
    limit
}

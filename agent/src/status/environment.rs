//! `agent status --env`: the variables that this machine's processes were given, and where each came from.

use std::collections::BTreeSet;

use paceline_model::text;
use paceline_plan::config::Config;
use paceline_plan::process::{Plan, ProcessPlan};
use serde::{Deserialize, Serialize};

const SECRET_WORDS: [&str; 5] = ["TOKEN", "SECRET", "PASSWORD", "CREDENTIAL", "KEY"];
const HIDDEN: &str = "(hidden)";

#[derive(Serialize, Deserialize)]
pub(crate) struct Environment {
    /// The platform, and where the job's name, size and leader came from.
    identity: String,
    framework: String,
    has_token: bool,
    variables: Vec<Variable>,
}

#[derive(Serialize, Deserialize)]
struct Variable {
    name: String,
    /// Absent for one that is taken out.
    value: Option<String>,
    /// Such as "all" or "trainer ranks 0-7".
    processes: String,
    origin: String,
}

/// A value that the user gave may have a password in a URL.
fn shown(name: &str, value: &str) -> String {
    let has_password = value.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
    let is_secret = has_password || name.split('_').any(|word| SECRET_WORDS.contains(&word));
    if is_secret { HIDDEN.into() } else { text::line(value, usize::MAX) }
}

pub(crate) fn environment(config: &Config, plan: &Plan) -> Environment {
    let names: BTreeSet<_> = plan.processes.iter().flat_map(|process| process.variables.0.keys()).collect();
    let mut variables = Vec::new();
    for &name in names {
        let inherited = config.workload.env.get(name);
        let value = |process: &ProcessPlan| process.variables.0.get(name).cloned();
        let is_shared =
            plan.processes.windows(2).all(|pair| pair.first().map(value) == pair.last().map(value));
        for group in plan.processes.chunk_by(|a, b| value(a) == value(b) && (is_shared || a.role == b.role)) {
            let Some((first, value)) = group.first().and_then(|first| Some((first, value(first)?))) else {
                continue;
            };
            let origin = match (value.as_deref(), inherited) {
                (None, None) => continue,
                (None, Some(own)) => format!("removed; the pod has {}", shown(name, own)),
                (Some(_), None) => "generated".into(),
                (Some(value), Some(own)) if value == own => "as the pod has it".into(),
                (Some(_), Some(own)) => format!("generated, in place of the pod's {}", shown(name, own)),
            };
            let ranks: Vec<_> = group.iter().map(|process| process.rank).collect();
            let some = format!("{} {}", first.role.name(), text::numbered("rank", &ranks, ranks.len()));
            let (processes, value) =
                (if is_shared { "all".into() } else { some }, value.map(|value| shown(name, &value)));
            variables.push(Variable { name: name.into(), value, processes, origin });
        }
    }
    Environment {
        identity: config.identity.provenance.clone(),
        framework: config.framework_name.into(),
        has_token: false,
        variables,
    }
}

impl Environment {
    pub(super) fn with_token(self, has_token: bool) -> Self {
        Self { has_token, ..self }
    }

    pub(super) fn render(&self) -> String {
        let token = if self.has_token { HIDDEN } else { "none" };
        let mut out = format!("{}\nframework {}; token {token}\n\n", self.identity, self.framework);
        if self.variables.is_empty() {
            return out + "No attempt has started here, so nothing has been generated yet.";
        }
        let assignment = |Variable { name, value, .. }: &Variable| {
            value.as_ref().map_or(name.clone(), |value| format!("{name}={value}"))
        };
        let widths = self.variables.iter().map(|variable| assignment(variable).len());
        // A long list of hosts should not push every other line across.
        let width = widths.filter(|width| *width <= 44).max().unwrap_or(0);
        for variable @ Variable { processes, origin, .. } in &self.variables {
            out += &format!("{:width$}  # {processes}: {origin}\n", assignment(variable));
        }
        out
    }
}

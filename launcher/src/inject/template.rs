//! What is known of a pod template before it is rewritten, and after.

use paceline_agent::Preview;
use serde_json::Value;

use super::{command, variables};
use crate::manifest::Object;

pub(super) const PORT_NAME: &str = "agent-metrics";
pub(super) const MAX_LABEL_BYTES: usize = 63;
const NAME_VARIABLE: &str = "PACELINE_POD_OWNER";

/// Which of the agent's commands learn their identity from the controller's own variables.
/// Those follow a later change of size.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Informed {
    #[default]
    None,
    AgentRun,
    All,
}

/// A template's place in its job. `job`, `machine` and `leader` may have `$(NAME)` for any of the `sources`.
#[derive(Clone, Default)]
pub(super) struct Place {
    /// For [`JOB_LABEL`]: the job's name, as far as it is known here.
    pub label: String,
    pub job: String,
    /// The spares are among them.
    pub pods: u32,
    pub machine: String,
    pub leader: String,
    pub sources: Vec<Value>,
    pub informed: Informed,
    /// It is a runtime's, and so can refer to no Secret.
    pub is_for_any_namespace: bool,
    /// Its pods are in DNS only while they are ready.
    pub needs_readiness: bool,
    /// Variables that suit this controller. The user's own stand.
    pub defaults: Vec<(&'static str, String)>,
    /// Variables that the controller will add.
    pub given: Vec<(&'static str, String)>,
    /// The container that the controller takes for the main one.
    pub container: Option<&'static str>,
}

impl Place {
    /// With the name of the object that the pods belong to.
    /// `pod_label` is where the controller puts the name, if it does. A copy under another name is then another job.
    /// `suffixes` are what it adds to make host names.
    pub(super) fn under(object: &Value, pod_label: &str, suffixes: &[String]) -> Result<Self, String> {
        let label = object.stem();
        let (job, sources) = match object.name() {
            _ if label.is_empty() => return Err("it has no metadata.name".into()),
            name if !name.is_empty()
                && (pod_label.is_empty() || object.at("spec.manualSelector") == true) =>
            {
                (name.into(), Vec::new())
            }
            _ => (format!("$({NAME_VARIABLE})"), vec![variables::from_label(NAME_VARIABLE, pod_label)]),
        };
        let longest_suffix = suffixes.iter().max_by_key(|suffix| suffix.len()).map_or("", String::as_str);
        if label.contains('.') || label.len() + longest_suffix.len() > MAX_LABEL_BYTES {
            return Err(format!(
                "its pods could not find each other, as {label}{longest_suffix} cannot be a host name; give it a \
                 name without dots, of at most {} characters",
                MAX_LABEL_BYTES.saturating_sub(longest_suffix.len())
            ));
        }
        Ok(Self { label: label.into(), job, sources, ..Self::default() })
    }

    pub(super) fn is_ours_to_tell(&self, container: &Value) -> bool {
        self.informed == Informed::None
            || (self.informed == Informed::AgentRun && command::is_torchrun(container))
    }
}

pub(super) struct Rewritten {
    pub container: String,
    pub agent: Preview,
    /// The manifest's own limit on retries, if the agent keeps that.
    pub limit: Option<u64>,
    /// A standalone one.
    pub has_coordinator: bool,
    /// Nothing says which framework it is, so the agent will take it for torch.
    pub has_default_framework: bool,
}

impl Rewritten {
    /// It ends a note on a limit that has been raised.
    pub(super) fn on_limit(&self) -> &'static str {
        match self.limit {
            Some(_) => {
                "the agent keeps the old limit for the command's own errors, unless you give --max-restarts"
            }
            None => "--max-restarts limits the retries",
        }
    }
}

//! What is known of a pod template before it is rewritten, and after.

use paceline_agent::Preview;
use serde_json::Value;

use super::command;

pub(super) const PORT_NAME: &str = "agent-metrics";

/// Which of the agent's commands learn their identity from the controller's own variables.
/// Those follow a later change of size.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Informed {
    #[default]
    None,
    AgentRun,
    All,
}

/// A template's place in its job.
#[derive(Clone, Default)]
pub(super) struct Place {
    /// For [`JOB_LABEL`].
    pub label: String,
    pub identity: Identity,
    pub informed: Informed,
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
    pub(super) fn new(label: String, identity: Identity) -> Self {
        Self { label, identity, ..Self::default() }
    }

    pub(super) fn is_ours_to_tell(&self, container: &Value) -> bool {
        self.informed == Informed::None
            || (self.informed == Informed::AgentRun && command::is_torchrun(container))
    }
}

/// Its texts may have `$(NAME)` for any of the `sources`.
#[derive(Clone, Default)]
pub(super) struct Identity {
    pub job: String,
    /// The spares are among them.
    pub pods: u32,
    pub machine: String,
    pub leader: String,
    pub sources: Vec<Value>,
}

pub(super) struct Rewritten {
    pub container: String,
    pub agent: Preview,
    /// A standalone one.
    pub has_coordinator: bool,
    /// Nothing says which framework it is, so the agent will take it for torch.
    pub has_default_framework: bool,
}

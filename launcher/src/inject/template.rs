//! What is known of a pod template before it is rewritten, and after.

use paceline_agent::Preview;
use serde_json::Value;

pub(super) const PORT_NAME: &str = "agent-metrics";

/// A template's place in its job.
pub(super) struct Place {
    /// For [`JOB_LABEL`].
    pub label: String,
    pub identity: Identity,
    /// The controller's own variables tell `agent run` the identity, and follow a later change of size.
    pub is_known_to_platform: bool,
    /// The container that the controller takes for the main one.
    pub container: Option<&'static str>,
}

/// Its texts may have `$(NAME)` for any of the `sources`.
#[derive(Clone)]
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

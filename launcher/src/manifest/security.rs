//! What Pod Security's `restricted` level asks of a pod.

use serde_json::{Value, json};

use super::Object;

/// A user for images that name none but root.
pub(crate) const NOBODY: u32 = 65532;

pub(crate) fn restrict(spec: &mut Value, container: &mut Value, user: u32) {
    let context =
        json!({"runAsNonRoot": true, "runAsUser": user, "seccompProfile": {"type": "RuntimeDefault"}});
    spec.set("securityContext", context);
    container.set(
        "securityContext",
        json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}),
    );
}

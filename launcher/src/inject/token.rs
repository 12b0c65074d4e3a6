//! The job's shared secret.

use paceline_plan::options::TOKEN_VARIABLE;
use paceline_support::credentials::Token;
use serde_json::{Value, json};

use super::template::Place;
use super::{Injection, variables};
use crate::manifest::Object;

/// The Secret that has it.
pub(crate) const NAMESPACE_KEY: &str = "paceline-key";
/// The entry in which the webhook notes whose key it is, for `paceline history`.
pub(crate) const COORDINATOR_ENTRY: &str = "coordinator";

pub(crate) fn random() -> Result<String, String> {
    Ok(Token::random()?.expose().into())
}

pub(crate) fn secret(name: &str, namespace: &Value, key: &str, value: &str) -> Value {
    let mut secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "immutable": key == "token", "stringData": {key: value}});
    if !namespace.is_null() {
        secret.set("metadata.namespace", namespace.clone());
    }
    secret
}

pub(super) fn refer_to(container: &mut Value, secret: &str) {
    container.put("env", variables::from_secret(TOKEN_VARIABLE, secret, "token"));
}

/// A standalone coordinator knows the namespace's key, if the namespace has been given one.
pub(super) fn offer_namespace_key(container: &mut Value) {
    if variables::has(container, "PACELINE_COORDINATOR")
        && !has_one(container)
        && container.items("envFrom").is_empty()
    {
        let mut variable = variables::from_secret(TOKEN_VARIABLE, NAMESPACE_KEY, "token");
        variable.set("valueFrom.secretKeyRef.optional", true);
        container.put("env", variable);
    }
}

pub(crate) fn has_namespace_key(container: &Value) -> bool {
    container
        .named("env", TOKEN_VARIABLE)
        .is_some_and(|it| it.text("valueFrom.secretKeyRef.name") == NAMESPACE_KEY)
}

pub(crate) fn has_one(container: &Value) -> bool {
    [TOKEN_VARIABLE, "PACELINE_TOKEN_FILE"].iter().any(|name| variables::has(container, name))
}

/// Of the ServiceAccount and the Secret that `inject` adds for a job.
pub(super) fn account_name(job: &str) -> String {
    format!("{job}-paceline")
}

/// Closes a job to other namespaces, with no secret in its manifest.
pub(super) fn provide(injection: &mut Injection, container: &mut Value, place: &Place) {
    // A coordinator that others share would not know a token that we made up.
    if has_one(container) || variables::has(container, "PACELINE_COORDINATOR") || injection.options.is_webhook
    {
        return;
    }
    if place.is_for_any_namespace {
        // Its pods are those of one Job, whose random id only its own namespace can read.
        return container
            .put("env", variables::from_label(TOKEN_VARIABLE, "batch.kubernetes.io/controller-uid"));
    }
    // Kubernetes itself makes up a value for such a Secret. The account has no rights, and no pod runs as it.
    let name = account_name(&place.label);
    refer_to(container, &name);
    let metadata = json!({"name": name, "annotations": {"kubernetes.io/service-account.name": name}});
    injection.added.extend([
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}, "automountServiceAccountToken": false}),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "kubernetes.io/service-account-token"}),
    ]);
}

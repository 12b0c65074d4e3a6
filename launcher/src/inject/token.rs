//! The job's shared secret.

use paceline_plan::options::TOKEN_VARIABLE;
use paceline_support::credentials::Token;
use serde_json::{Value, json};

use super::{Injection, variables};
use crate::manifest::Object;

/// The Secret that has it.
pub(crate) const NAMESPACE_KEY: &str = "paceline-key";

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

/// For a job that cannot do without one. `secret` is the name to give it.
pub(super) fn provide(injection: &mut Injection, container: &mut Value, secret: String) {
    if has_one(container) {
        return;
    }
    // A coordinator that others share would not know a token that we made up, and `envFrom` may bring one.
    if variables::has(container, "PACELINE_COORDINATOR")
        || !container.items("envFrom").is_empty()
        || injection.options.new_token.is_none()
    {
        return injection.warn(
            "copies of checkpoints between pods need the job's token: give --token-secret, unless it has one",
        );
    }
    refer_to(container, &secret);
    injection.warn(format!(
        "copies of checkpoints between pods need a token, so the Secret {secret} is added; keep it out of version \
         control, or give --token-secret"
    ));
    injection.new_secrets.extend(injection.options.new_token.clone().map(|token| (secret, "token", token)));
}

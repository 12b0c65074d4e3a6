//! The job's shared secret.

use paceline_plan::options::TOKEN_VARIABLE;
use paceline_support::credentials::Token;
use serde_json::{Value, json};

use super::{Injection, variables};
use crate::manifest::Object;

pub(crate) fn random() -> Result<String, String> {
    Ok(Token::random()?.expose().into())
}

pub(crate) fn secret(name: &str, namespace: &Value, token: &str) -> Value {
    let mut secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "immutable": true, "stringData": {"token": token}});
    if !namespace.is_null() {
        secret.set("metadata.namespace", namespace.clone());
    }
    secret
}

pub(super) fn refer_to(container: &mut Value, secret: &str) {
    let source = json!({"secretKeyRef": {"name": secret, "key": "token"}});
    container.put("env", json!({"name": TOKEN_VARIABLE, "valueFrom": source}));
}

/// For a job that cannot do without one. `secret` is the name to give it.
pub(super) fn provide(injection: &mut Injection, container: &mut Value, secret: String) {
    let may_have_one =
        [TOKEN_VARIABLE, "PACELINE_TOKEN_FILE"].iter().any(|name| variables::has(container, name));
    if may_have_one {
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
    injection.new_secret = Some(secret);
}

//! Entries of a container's `env`.

use serde_json::{Value, json};

use crate::manifest::Object;

/// Kubernetes turns `$$` into `$`, even in a shell script, so what the user typed has it doubled.
pub(crate) fn escape(typed: &str) -> String {
    typed.replace("$$", "$$$$")
}

pub(crate) fn literal(name: &str, value: impl ToString) -> Value {
    json!({"name": name, "value": value.to_string()})
}

pub(super) fn from_field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

pub(super) fn from_secret(name: &str, secret: &str, key: &str) -> Value {
    json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
}

pub(super) fn from_label(name: &str, label: &str) -> Value {
    from_field(name, &format!("metadata.labels['{label}']"))
}

pub(super) fn namespace() -> Value {
    from_field("PACELINE_POD_NAMESPACE", "metadata.namespace")
}

pub(crate) fn value<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    container.named("env", name)?.at("value").as_str().filter(|value| !value.trim().is_empty())
}

pub(super) fn has(container: &Value, name: &str) -> bool {
    container.named("env", name).is_some()
}

/// Sets one that the manifest has not.
pub(crate) fn offer(container: &mut Value, name: &str, value: impl ToString) {
    if !has(container, name) {
        container.put("env", literal(name, value));
    }
}

/// `$(NAME)` sees only earlier entries, so those that others refer to go first.
pub(super) fn put_source(container: &mut Value, source: Value) {
    if has(container, source.text("name")) {
        container.put("env", source);
    } else {
        container.edit_list("env", |entries| entries.insert(0, source));
    }
}

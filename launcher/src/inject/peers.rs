//! The headless Service that gives a job's pods their names in DNS.

use serde_json::{Value, json};

use super::pod::JOB_LABEL;
use super::variables;
use crate::manifest::{Manifest, Object};

const MAX_LABEL_BYTES: usize = 63;
/// The Service that jobs share, and the label of their pods.
pub(crate) const SHARED: &str = "paceline-peers";
const SHARED_LABEL: &str = "paceline/peers";
const NAME_VARIABLE: &str = "PACELINE_POD_OWNER";

/// The name of the object that a pod belongs to.
pub(super) struct Owner {
    /// As far as it is known here.
    pub label: String,
    /// For use in a variable, after the `sources`.
    pub name: String,
    pub sources: Vec<Value>,
}

impl Owner {
    /// `pod_label` is where the controller puts the name, which under `generateName` is not known yet.
    /// `longest_suffix` is what it adds to make a host name.
    pub(super) fn of(object: &Value, pod_label: &str, longest_suffix: &str) -> Result<Self, String> {
        let label = object.stem();
        let (name, sources) = match object.name() {
            _ if label.is_empty() => return Err("it has no metadata.name".into()),
            "" => (format!("$({NAME_VARIABLE})"), vec![variables::from_label(NAME_VARIABLE, pod_label)]),
            name => (name.into(), Vec::new()),
        };
        if label.contains('.') || label.len() + longest_suffix.len() > MAX_LABEL_BYTES {
            return Err(format!(
                "its pods could not find each other, as {label}{longest_suffix} cannot be a host name; give it a \
                 name without dots, of at most {} characters",
                MAX_LABEL_BYTES.saturating_sub(longest_suffix.len())
            ));
        }
        Ok(Self { label: label.into(), name, sources })
    }
}

pub(super) struct Peers {
    pub name: String,
    namespace: Value,
    job: String,
    /// The manifest named it, so the user may have it in another file.
    was_named: bool,
}

impl Peers {
    /// Sets the field of `object` that names the Service, unless it is set.
    pub(super) fn named_in(object: &mut Value, field: &str, owner: &Owner, is_shared: bool) -> Self {
        let was_named = !object.text(field).is_empty();
        if !was_named {
            // A Service's name must begin with a letter.
            let lead = if owner.label.starts_with(|c: char| c.is_ascii_digit()) { "j" } else { "" };
            let stem: String =
                format!("{lead}{}", owner.label).chars().take(MAX_LABEL_BYTES - "-peers".len()).collect();
            object.set(field, if is_shared { SHARED.into() } else { format!("{stem}-peers") });
        }
        if object.text(field) == SHARED {
            *object.slot("spec.template.metadata.labels").entry(SHARED_LABEL) = "true".into();
        }
        let namespace = object.at("metadata.namespace").clone();
        Self { name: object.text(field).into(), namespace, job: owner.label.clone(), was_named }
    }

    /// Adds the Service, or mends the manifest's own. It may give a note for the user.
    pub(super) fn provide(self, manifest: &mut Manifest) -> Result<Option<String>, String> {
        let Self { name, namespace, job, was_named } = self;
        let is_it = |object: &&mut Value| {
            let other = object.at("metadata.namespace");
            object.kind() == "Service"
                && object.name() == name
                && (*other == namespace || other.is_null() || namespace.is_null())
        };
        if let Some(service) = manifest.objects().into_iter().find(is_it) {
            if service.text("spec.clusterIP") != "None" {
                return Err(format!(
                    "Service {name} has to give the pods of {job} their names, so it needs `clusterIP: None`"
                ));
            }
            service.set("spec.publishNotReadyAddresses", true);
            // Another job of this manifest shares it.
            if service.lookup("spec.selector", JOB_LABEL).is_some_and(|other| other != job) {
                return Err(format!(
                    "Service {name} selects another job's pods, so give {job} a Service of its own"
                ));
            }
            return Ok(None);
        }
        let selector = if name == SHARED { json!({SHARED_LABEL: "true"}) } else { json!({JOB_LABEL: job}) };
        let mut service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name},
            "spec": {"clusterIP": "None", "publishNotReadyAddresses": true, "selector": selector},
        });
        if !namespace.is_null() {
            service.set("metadata.namespace", namespace);
        }
        manifest.push(service);
        Ok((was_named && name != SHARED).then(|| {
            format!("Service {name} is added; if you have it elsewhere, keep only yours, headless and with publishNotReadyAddresses")
        }))
    }
}

/// Whether it is a Service as `provide` writes them.
pub(crate) fn is_generated(object: &Value) -> bool {
    object.kind() == "Service"
        && object.text("spec.clusterIP") == "None"
        && object.lookup("spec.selector", JOB_LABEL).is_some()
}

//! The headless Service that gives a job's pods their names in DNS.

use serde_json::{Value, json};

use super::pod::JOB_LABEL;
use super::template::MAX_LABEL_BYTES;
use crate::manifest::{Manifest, Object};

/// The Service that jobs share, and the label of their pods.
pub(crate) const SHARED: &str = "paceline-peers";
const SHARED_LABEL: &str = "paceline/peers";

pub(super) struct Peers {
    pub name: String,
    namespace: Value,
    job: String,
    /// The manifest named it, so the user may have it in another file.
    was_named: bool,
}

impl Peers {
    /// Sets the field of `object` that names the Service, unless it is set.
    pub(super) fn named_in(object: &mut Value, field: &str, job: &str, is_shared: bool) -> Self {
        let was_named = !object.text(field).is_empty();
        if !was_named {
            // A Service's name must begin with a letter.
            let lead = if job.starts_with(|c: char| c.is_ascii_digit()) { "j" } else { "" };
            let stem: String =
                format!("{lead}{job}").chars().take(MAX_LABEL_BYTES - "-peers".len()).collect();
            object.set(field, if is_shared { SHARED.into() } else { format!("{stem}-peers") });
        }
        if object.text(field) == SHARED {
            *object.slot("spec.template.metadata.labels").entry(SHARED_LABEL) = "true".into();
        }
        let namespace = object.at("metadata.namespace").clone();
        Self { name: object.text(field).into(), namespace, job: job.into(), was_named }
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

//! The headless Service that gives a job's pods their names in DNS.

use serde_json::{Value, json};

use super::pod::JOB_LABEL;
use super::template::MAX_LABEL_BYTES;
use crate::manifest::Object;

/// The Service that jobs share, and the label of their pods.
pub(crate) const SHARED: &str = "paceline-peers";
pub(crate) const SHARED_LABEL: &str = "paceline/peers";

pub(super) struct Peers {
    pub name: String,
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
        Self { name: object.text(field).into(), job: job.into(), was_named }
    }

    /// For a manifest that does not have it.
    pub(super) fn service(&self) -> Value {
        let selector =
            if self.name == SHARED { json!({SHARED_LABEL: "true"}) } else { json!({JOB_LABEL: self.job}) };
        let spec = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": selector});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": self.name}, "spec": spec})
    }

    /// For the user, if the Service has been added.
    pub(super) fn note(&self) -> Option<String> {
        (self.was_named && self.name != SHARED).then(|| {
            format!("note: Service {} is added; if you have it elsewhere, keep only yours, headless and with publishNotReadyAddresses", self.name)
        })
    }

    /// Mends the manifest's own.
    pub(super) fn fit(&self, service: &mut Value) -> Result<(), String> {
        let Self { name, job, .. } = self;
        if service.text("spec.clusterIP") != "None" {
            return Err(format!(
                "Service {name} has to give the pods of {job} their names, so it needs `clusterIP: None`"
            ));
        }
        // Another job of this manifest shares it.
        if service.lookup("spec.selector", JOB_LABEL).is_some_and(|other| other != job) {
            return Err(format!(
                "Service {name} selects another job's pods, so give {job} a Service of its own"
            ));
        }
        service.set("spec.publishNotReadyAddresses", true);
        Ok(())
    }
}

/// Whether it is a Service as `service` writes them.
pub(crate) fn is_generated(object: &Value) -> bool {
    object.kind() == "Service"
        && object.text("spec.clusterIP") == "None"
        && object.lookup("spec.selector", JOB_LABEL).is_some()
}

//! One admission: what is asked of the cluster for it, and the answer.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::Webhook;
use super::review::{self, Change};
use crate::inject;
use crate::manifest::Object;

impl Webhook {
    pub(super) async fn admit(&self, request: &Value) -> Value {
        let mut response = match self.change(request).await {
            Ok(None) => json!({"allowed": true}),
            Ok(Some(Change { workload, warnings, .. })) => {
                tracing::info!("admitted {} in {}", request.at("object").title(), request.text("namespace"));
                let patch =
                    Value::from_iter(["spec", "metadata"].map(
                        |it| json!({"op": "replace", "path": format!("/{it}"), "value": workload.at(it)}),
                    ))
                    .to_string();
                let warnings = Vec::from_iter(
                    warnings.iter().map(|line| format!("paceline: {}", line.trim_start_matches("warning: "))),
                );
                json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch), "warnings": warnings})
            }
            Err(why) => json!({"allowed": false, "status": {"code": 400, "message": why}}),
        };
        response.set("uid", request.at("uid").clone());
        response
    }

    /// The key goes only into the namespace's own Secret, so whoever else calls this learns nothing.
    async fn change(&self, request: &Value) -> Result<Option<Change>, String> {
        let cluster = self.cluster.in_namespace(request.text("namespace"));
        let namespace = cluster.own_namespace().await?;
        let (object, old) = (request.at("object"), request.at("oldObject"));
        let cron_job = match inject::owning_workload(object).filter(|it| it.kind() == "CronJob") {
            Some(owner) => cluster.cron_job(owner.text("name")).await?,
            None => Value::Null,
        };
        let change = review::review(object, old, &cron_job, &namespace, &self.defaults)?;
        let Some(made) = change.as_ref().filter(|_| request.at("dryRun") != true) else { return Ok(change) };
        let provide = async {
            if made.needs_key {
                self.give_key(&cluster, namespace.name()).await?;
            }
            match &made.service {
                Some(service) => cluster.apply("services", service).await,
                None => Ok(()),
            }
        };
        match provide.await {
            // A quota may leave no room for them.
            Err(why) if made.is_optional => Ok(Some(Change::without_agent(object, &why))),
            provided => provided.map(|()| change),
        }
    }
}

//! Reads a standalone coordinator through the API server, which needs no right to any pod.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kube::api::GetParams;
use paceline_plan::address::HostPort;
use paceline_proto::TOKENS_HEADER;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::workloads::coordinator_of;
use super::{Cluster, Refusal, destination, in_time};
use crate::inject::token;
use crate::manifest::Object;

const NAME: &str = "paceline-coordinator";
const CHARTS_NAMESPACE: &str = "paceline-system";
/// The chart's Role names the Service with this port.
const PORT: &str = "metrics";
/// With the chart, and without.
const MASTER_KEYS: [&str; 2] = ["paceline-master-key", NAME];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Service {
    name: String,
    namespace: String,
}

impl Service {
    /// If `host` is evidently a Service's, as a pod in `namespace` would dial it.
    pub(crate) fn named(host: &str, namespace: &str) -> Option<Self> {
        let (name, namespace) = match Vec::from_iter(host.split('.'))[..] {
            [name, namespace, "svc", ..] | [name @ NAME, namespace] => (name, namespace),
            [name @ NAME] if namespace.is_empty() => (name, CHARTS_NAMESPACE),
            [name @ NAME] => (name, namespace),
            _ => return None,
        };
        Some(Self {
            name: destination::namespace(name).ok()?,
            namespace: destination::namespace(namespace).ok()?,
        })
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.svc", self.name, self.namespace)
    }
}

pub(crate) struct Proxy {
    cluster: Cluster,
    pub service: Service,
    token: String,
}

fn entry(secret: &Value, key: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(secret.lookup("data", key)?).ok()?;
    Some(String::from_utf8(bytes).ok()?.trim().into())
}

impl Cluster {
    async fn secret(&self, name: &str) -> Result<Value, Refusal> {
        self.send(self.core("secrets").get(name, &GetParams::default())).await
    }

    /// For this namespace's jobs, or all. Whatever is not given comes from the cluster.
    pub(crate) async fn proxy(
        &self,
        given: Option<Service>,
        token: Option<String>,
        workload: &Value,
    ) -> Result<Proxy, String> {
        let charts = || Service { name: NAME.into(), namespace: CHARTS_NAMESPACE.into() };
        let proxy = |service, token| Ok(Proxy { cluster: self.clone(), service, token });
        // The user's own token may be the master key, so it goes to no address that a team could have written.
        if let Some(token) = token {
            return proxy(given.unwrap_or_else(charts), token);
        }
        let own =
            if self.namespace.is_empty() { None } else { Some(self.secret(token::NAMESPACE_KEY).await) };
        let secret = own.as_ref().and_then(|it| it.as_ref().ok()).unwrap_or(&Value::Null);
        let noted = coordinator_of(workload).map(String::from).or(entry(secret, token::COORDINATOR_ENTRY));
        let noted = noted.and_then(|it| Service::named(&HostPort::parse(&it, 0).ok()?.host, &self.namespace));
        let service = given.or(noted).unwrap_or_else(charts);
        if let Some(key) = entry(secret, "token") {
            return proxy(service, key);
        }
        let mut refusal = own.and_then(Result::err);
        for name in MASTER_KEYS {
            match self.in_namespace(&service.namespace).secret(name).await.map(|it| entry(&it, "token")) {
                Ok(Some(key)) => return proxy(service, key),
                other => refusal = refusal.or(other.err()),
            }
        }
        let wanted = if self.namespace.is_empty() { "the master key" } else { "the namespace's key" };
        let why = refusal.map(|it| format!(" ({it})")).unwrap_or_default();
        Err(format!(
            "the coordinator {service} needs {wanted}, and none was found{why}; give --token-file or PACELINE_TOKEN, or name another --coordinator"
        ))
    }
}

impl Proxy {
    /// The null fields of `query` are left out.
    pub(crate) async fn get(&self, path: &str, query: &Value) -> Result<String, String> {
        let encoded = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let fields = query.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let fields =
            fields.map(|(name, it)| format!("{name}={}", it.as_str().map_or(it.to_string(), encoded)));
        let Service { name, namespace } = &self.service;
        let url = format!(
            "/api/v1/namespaces/{namespace}/services/{name}:{PORT}/proxy/{path}?{}",
            Vec::from_iter(fields).join("&")
        );
        let request = http::Request::get(url).header(TOKENS_HEADER, encoded(&self.token)).body(Vec::new());
        let answer =
            in_time(self.cluster.client.request_text(request.map_err(|error| error.to_string())?)).await;
        answer.map_err(|refusal| match refusal.code {
            403 => format!(
                "{refusal}; the chart grants that to its history.readers, if that is where it is installed"
            ),
            404 if refusal.text.is_empty() => "it is of a release that keeps no history".into(),
            _ => refusal.text,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_services_name_goes_through_the_api_server() {
        for (host, expected) in [
            ("paceline-coordinator", Some("paceline-coordinator.team.svc")),
            ("paceline-coordinator.ml", Some("paceline-coordinator.ml.svc")),
            ("own.ml.svc.cluster.local", Some("own.ml.svc")),
            ("paceline-coordinator.example.org", None),
            ("login.lab", None),
            ("127.0.0.1", None),
            ("a..svc", None),
        ] {
            assert_eq!(Service::named(host, "team").map(|it| it.to_string()).as_deref(), expected, "{host}");
        }
    }
}

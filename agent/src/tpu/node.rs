//! What an answer of the Cloud TPU API means.

use paceline_model::text;
use paceline_support::address::HostPort;
use serde_json::Value;

use super::NODE_PORT;

/// A TPU that is ready.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node {
    pub endpoints: Vec<HostPort>,
    pub accelerator: String,
    /// Its endpoints are hosts to run on, and not workers to dial.
    pub is_vm: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Setback {
    /// The TPU is not usable now, and may be later.
    NotReady(String),
    /// The TPU will never be usable again.
    Gone(String),
    /// We learned nothing, and may on another try.
    NoAnswer(String),
    /// The token was not taken. Another may be.
    Unauthenticated(String),
    /// The settings are wrong: the cause, and what to try.
    Refused(String, &'static str),
}

pub(super) fn interpret(status: u16, body: &[u8]) -> Result<Node, Setback> {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let string =
        |pointer: &str| json.pointer(pointer).and_then(Value::as_str).map(|value| text::line(value, 300));
    let said = format!(
        "the API answers {status}{}",
        string("/error/message").map_or(String::new(), |message| format!(": {message}"))
    );
    match status {
        200 => {}
        401 => return Err(Setback::Unauthenticated(said)),
        403 => {
            return Err(Setback::Refused(
                said,
                "give this pod's service account roles/tpu.viewer, and enable the Cloud TPU API",
            ));
        }
        404 => return Err(Setback::Gone(format!("does not exist ({said})"))),
        408 | 429 | 500.. => return Err(Setback::NoAnswer(said)),
        _ => return Err(Setback::Refused(said, "check --tpu, --tpu-project, --tpu-zone and --tpu-api-url")),
    }
    let state = string("/state").ok_or_else(|| Setback::NoAnswer("the API's answer has no state".into()))?;
    match (&*state, string("/health")) {
        ("PREEMPTED" | "TERMINATED" | "DELETING", _) => return Err(Setback::Gone(format!("is {state}"))),
        ("READY", Some(health)) if health.contains("UNHEALTHY") || health == "TIMEOUT" => {
            return Err(Setback::NotReady(format!("has the health {health}")));
        }
        ("READY", _) => {}
        _ => return Err(Setback::NotReady(format!("is {state}"))),
    }
    let endpoint = |endpoint: &Value| {
        // Version 1 has a port as a string too.
        let port =
            endpoint.get("port").and_then(|port| port.as_u64().or_else(|| port.as_str()?.parse().ok()));
        HostPort::parse(
            endpoint.get("ipAddress")?.as_str()?,
            port.and_then(|port| port.try_into().ok()).unwrap_or(NODE_PORT),
        )
        .ok()
    };
    let listed = json.get("networkEndpoints").and_then(Value::as_array).filter(|listed| !listed.is_empty());
    let endpoints =
        listed.map_or(std::slice::from_ref(&json), Vec::as_slice).iter().map(endpoint).collect::<Option<_>>();
    Ok(Node {
        endpoints: endpoints.ok_or_else(|| Setback::NotReady("is READY, but has no address yet".into()))?,
        accelerator: string("/acceleratorType").unwrap_or_default(),
        is_vm: string("/apiVersion").is_some_and(|version| version.starts_with("V2")),
    })
}

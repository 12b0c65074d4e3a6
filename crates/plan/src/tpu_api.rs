//! What to ask the Cloud TPU API about a named TPU, and what its answers mean.

use std::time::Duration;

use paceline_model::text;
use serde_json::Value;

use crate::address::HostPort;
use crate::options::{TPU_API_URL, TPU_PROJECT, TPU_TIMEOUT, TPU_ZONE};
use crate::settings::Reader;
use crate::{google, parse};

pub(crate) const NODE_PORT: u16 = 8470;

#[derive(Clone, Debug)]
pub struct Lookup {
    pub name: String,
    pub project: Option<String>,
    pub zone: Option<String>,
    pub api: String,
    pub timeout: Duration,
    machines: u32,
    pub google: google::Settings,
}

impl Lookup {
    pub(crate) fn read(reader: &mut Reader, name: &str, machines: u32) -> Result<Self, String> {
        let (project, zone) = (reader.get(TPU_PROJECT, segment), reader.get(TPU_ZONE, segment));
        let (project, zone, name) = match name.split('/').collect::<Vec<_>>().as_slice() {
            ["projects", project, "locations", zone, "nodes", name] => {
                (Some(segment(project)?), Some(segment(zone)?), segment(name)?)
            }
            [name] => (project, zone, segment(name)?),
            _ => return Err("expected NAME or projects/PROJECT/locations/ZONE/nodes/NAME".into()),
        };
        Ok(Self {
            name,
            project,
            zone,
            api: reader.value(TPU_API_URL, parse::url),
            timeout: reader.value(TPU_TIMEOUT, parse::duration_from(Duration::from_millis(100))),
            machines,
            google: google::Settings::read(reader),
        })
    }

    pub fn check_fit(&self, node: &Node) -> Result<(), String> {
        check_fit("has", &[node.endpoints.len() as u32], 1, self.machines)
    }
}

/// A part of a resource's name, which goes into a URL.
fn segment(value: &str) -> Result<String, String> {
    let is_plain = value.starts_with(|c: char| c.is_ascii_alphanumeric())
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
    if is_plain { Ok(value.into()) } else { Err("expected letters, digits and hyphens".into()) }
}

/// `hosts` has each number of hosts that one slice can have.
pub(crate) fn check_fit(what: &str, hosts: &[u32], slices: u32, machines: u32) -> Result<(), String> {
    if hosts.iter().any(|hosts| hosts.checked_mul(slices) == Some(machines)) {
        return Ok(());
    }
    let hosts = hosts.iter().map(u32::to_string).collect::<Vec<_>>().join(" or ");
    let each = if slices > 1 { format!(" in each of {slices} slices") } else { String::new() };
    Err(format!(
        "{what} {hosts} TPU host(s){each}, but the job has {machines} machine(s); it needs one for each host"
    ))
}

/// A TPU that is ready.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub endpoints: Vec<HostPort>,
    pub accelerator: String,
    /// Its endpoints are hosts to run on, and not workers to dial.
    pub is_vm: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum LookupError {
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

pub fn interpret(status: u16, body: &[u8]) -> Result<Node, LookupError> {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let string =
        |pointer: &str| json.pointer(pointer).and_then(Value::as_str).map(|value| text::line(value, 300));
    let said = format!(
        "the API answers {status}{}",
        string("/error/message").map_or(String::new(), |message| format!(": {message}"))
    );
    match status {
        200 => {}
        401 => return Err(LookupError::Unauthenticated(said)),
        403 => {
            return Err(LookupError::Refused(
                said,
                "give this pod's service account roles/tpu.viewer, and enable the Cloud TPU API",
            ));
        }
        404 => return Err(LookupError::Gone(format!("does not exist ({said})"))),
        408 | 429 | 500.. => return Err(LookupError::NoAnswer(said)),
        _ => {
            return Err(LookupError::Refused(
                said,
                "check --tpu, --tpu-project, --tpu-zone and --tpu-api-url",
            ));
        }
    }
    let state =
        string("/state").ok_or_else(|| LookupError::NoAnswer("the API's answer has no state".into()))?;
    match (&*state, string("/health")) {
        ("PREEMPTED" | "TERMINATED" | "DELETING", _) => return Err(LookupError::Gone(format!("is {state}"))),
        ("READY", Some(health)) if health.contains("UNHEALTHY") || health == "TIMEOUT" => {
            return Err(LookupError::NotReady(format!("has the health {health}")));
        }
        ("READY", _) => {}
        _ => return Err(LookupError::NotReady(format!("is {state}"))),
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
        endpoints: endpoints
            .ok_or_else(|| LookupError::NotReady("is READY, but has no address yet".into()))?,
        accelerator: string("/acceleratorType").unwrap_or_default(),
        is_vm: string("/apiVersion").is_some_and(|version| version.starts_with("V2")),
    })
}

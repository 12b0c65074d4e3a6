//! Warnings about the user's own probes and containers, which are left as they are.

use serde_json::Value;

use super::Injection;
use super::template::{PORT_NAME, Place, Rewritten};
use crate::manifest::Object;

const PROBES: [&str; 3] = ["startupProbe", "livenessProbe", "readinessProbe"];
/// DGL's default, for a job that only its image shows to be DGL.
const FIRST_DGL_PORT: u16 = 30050;

pub(super) fn on_sidecars(injection: &mut Injection, template: &Value, pod: &Rewritten) {
    let names = template.items("spec.containers").iter().map(|container| container.text("name"));
    for name in names.filter(|name| *name != pod.container && *name != "gke-gcsfuse-sidecar") {
        injection.warn(format!(
            "while container {name} runs, its pod neither ends nor is replaced, whatever becomes of the trainer; \
             if it never exits, move it to initContainers with `restartPolicy: Always`"
        ));
    }
}

pub(super) fn on_probes(injection: &mut Injection, template: &Value, pod: &Rewritten, place: &Place) {
    let dgl_ports = if pod.agent.framework == "dgl" { &*pod.agent.ports } else { &[FIRST_DGL_PORT] };
    for container in template.items("spec.containers").iter().chain(template.items("spec.initContainers")) {
        let name = container.text("name");
        for (kind, probe) in PROBES.map(|kind| (kind, container.at(kind))) {
            let port = ["tcpSocket.port", "httpGet.port", "grpc.port"]
                .into_iter()
                .map(|path| probe.at(path))
                .find(|port| !port.is_null());
            let is_trainers =
                name == pod.container && !probe.is_null() && port.is_none_or(|port| port != PORT_NAME);
            match port.and_then(|port| number(container, port)) {
                Some(port) if dgl_ports.contains(&port) => injection.warn(format!(
                    "the {kind} of container {name} connects to port {port}, where a DGL server takes any \
                     connection for a trainer and then hangs; remove it"
                )),
                _ if is_trainers && kind != "readinessProbe" => injection.warn(format!(
                    "the {kind} of container {name} is kept; the trainers are down while the job waits or \
                     restarts, and if it fails then, the pod is killed"
                )),
                _ if is_trainers && place.needs_readiness => injection.warn(format!(
                    "its pods are in DNS only while they are ready, so the job cannot start if the {kind} of \
                     container {name} waits for the trainers"
                )),
                _ => {}
            }
        }
    }
}

fn number(container: &Value, port: &Value) -> Option<u16> {
    let port =
        port.as_str().map_or(Some(port), |name| Some(container.named("ports", name)?.at("containerPort")))?;
    port.as_u64()?.try_into().ok()
}

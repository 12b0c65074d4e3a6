//! What a pod says to get GPUs.

use paceline_plan::parse;
use serde_json::{Value, json};

use crate::manifest::Object;

const RESOURCE: &str = "nvidia.com/gpu";
const SHORT_NAMES: &[(&str, &str)] = &[
    ("p4", "nvidia-tesla-p4"),
    ("p100", "nvidia-tesla-p100"),
    ("v100", "nvidia-tesla-v100"),
    ("t4", "nvidia-tesla-t4"),
    ("l4", "nvidia-l4"),
    ("a100", "nvidia-tesla-a100"),
    ("a100-80gb", "nvidia-a100-80gb"),
    ("h100", "nvidia-h100-80gb"),
    ("h200", "nvidia-h200-141gb"),
    ("b200", "nvidia-b200"),
];

/// GKE's name for a type. Any full name is taken, so that a new GPU needs no new release.
pub(super) fn parse_type(name: &str) -> Result<String, String> {
    match parse::choice(SHORT_NAMES, name) {
        _ if name.starts_with("nvidia-") => Ok(name.into()),
        short => short
            .map(String::from)
            .map_err(|why| format!("{why}, or GKE's full name, which begins with nvidia-")),
    }
}

/// Autopilot refuses the toleration on a pod without GPUs.
pub(super) fn request(template: &mut Value, container: &mut Value, count: u32, kind: Option<&str>) {
    if count == 0 {
        return;
    }
    *container.slot("resources.limits").entry(RESOURCE) = count.into();
    template
        .include("spec.tolerations", json!({"key": RESOURCE, "operator": "Exists", "effect": "NoSchedule"}));
    if let Some(kind) = kind {
        *template.slot("spec.nodeSelector").entry("cloud.google.com/gke-accelerator") = kind.into();
    }
}

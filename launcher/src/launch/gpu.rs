//! What a pod says to get GPUs.

use paceline_plan::parse;
use serde_json::{Value, json};

use crate::inject::cli::pair;
use crate::manifest::Object;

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

/// The node label for a type. Any full name is taken, so that a new GPU needs no new release.
pub(super) fn parse_type(name: &str) -> Result<(String, String), String> {
    let of_gke = |name: &str| ("cloud.google.com/gke-accelerator".into(), name.into());
    match parse::choice(SHORT_NAMES, name) {
        _ if name.contains('=') => pair(name),
        _ if name.starts_with("nvidia-") => Ok(of_gke(name)),
        // As NVIDIA's GPU Operator labels the nodes.
        _ if name.starts_with("NVIDIA-") || name.starts_with("Tesla-") => Ok(("nvidia.com/gpu.product".into(), name.into())),
        short => short.map(of_gke).map_err(|why| {
            format!("{why}, or GKE's full name, which begins with nvidia-; or a product such as NVIDIA-L4, or a node label as KEY=VALUE")
        }),
    }
}

/// Autopilot refuses the toleration on a pod without GPUs.
pub(super) fn request(
    template: &mut Value,
    container: &mut Value,
    count: u32,
    label: Option<(String, String)>,
) {
    if count == 0 {
        return;
    }
    let is_amd = label.as_ref().is_some_and(|(key, _)| key.contains("amd.com/"));
    let resource = if is_amd { "amd.com/gpu" } else { "nvidia.com/gpu" };
    *container.slot("resources.limits").entry(resource) = count.into();
    template
        .include("spec.tolerations", json!({"key": resource, "operator": "Exists", "effect": "NoSchedule"}));
    if let Some((key, value)) = label {
        *template.slot("spec.nodeSelector").entry(&key) = value.into();
    }
}

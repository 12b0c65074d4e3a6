//! Volcano. Its `svc` plugin lists every task's hosts.

use paceline_model::DEFAULT_PORT;

use super::{Facts, Pod, listed};
use crate::address::HostPort;
use crate::settings::Sourced;

const ORIGIN: &str = "VC_*_HOSTS";
/// These tasks come first, then the others by name, and the parameter servers last.
const LEADING: [&str; 2] = ["MASTER", "CHIEF"];

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let names = pod.env.iter().filter_map(|(name, _)| name.to_str());
    let mut tasks: Vec<_> = names
        .filter_map(|name| Some((name.strip_prefix("VC_")?.strip_suffix("_HOSTS")?, pod.env.get(name)?)))
        .collect();
    tasks.sort_by_key(|(task, _)| (!LEADING.contains(task), *task == "PS"));
    let hosts: Vec<&str> = tasks.iter().flat_map(|(_, hosts)| listed(hosts)).collect();
    let facts = Facts { platform: Some("Volcano"), ..Facts::default() };
    let Some(first) = hosts.first() else {
        // Its pytorch plugin says enough by itself.
        let is_bare = (pod.has("VC_TASK_INDEX") || pod.has("VK_TASK_INDEX")) && !pod.has("WORLD_SIZE");
        let advice = "turn on the plugin that lists the pods:\n    spec:\n      plugins:\n        svc: [\"--publish-not-ready-addresses\"]";
        return Ok(is_bare.then(|| Facts { size_advice: Some(advice.into()), ..facts }));
    };
    let position = hosts.iter().position(|host| host.split('.').next() == Some(&pod.host.name));
    // With hostNetwork the name is the node's.
    let by_index = pod.index("VC_TASK_INDEX")?.filter(|_| tasks.len() == 1);
    Ok(Some(Facts {
        // A host is POD.JOB.
        job: first.split('.').nth(1).map(|job| Sourced::new(job.into(), ORIGIN)),
        machines: Some(Sourced::new(super::machines(&hosts.len().to_string())?, ORIGIN)),
        machine: position.map(|position| Sourced::new(position as u32, ORIGIN)).or(by_index),
        leader: Some(Sourced::new(
            HostPort::parse(first, DEFAULT_PORT).map_err(|why| format!("{ORIGIN}: {why}"))?,
            ORIGIN,
        )),
        ..facts
    }))
}

//! Slurm. Each task of an `srun` step is a machine.

use super::{Facts, Pod};
use crate::address::HostPort;
use crate::settings::Sourced;

/// Jobs share nodes, so each step's coordinator has a port of its own, below the ephemeral ones.
const PORTS: std::ops::Range<u64> = 21_000..29_000;

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let Some(job) = pod.env.get("SLURM_JOB_ID") else { return Ok(None) };
    let step = pod.env.get("SLURM_STEP_ID").unwrap_or("0");
    let facts = Facts {
        platform: Some("Slurm"),
        job: Some(Sourced::new(format!("slurm-{job}.{step}"), "SLURM_JOB_ID")),
        ..Facts::default()
    };

    let number = |text: &str| u64::from(text.parse::<u32>().unwrap_or(0));
    let port = (PORTS.start + (number(job) * 7 + number(step)) % (PORTS.end - PORTS.start)) as u16;
    let Some(leader) = pod.read("SLURM_STEP_NODELIST", |list| HostPort::parse(&first_node(list)?, port))?
    else {
        let has_many_nodes = pod.size("SLURM_JOB_NUM_NODES")?.is_some_and(|nodes| nodes.value > 1);
        let advice = "a batch script runs on one node only, so start the agents with:\n    srun --ntasks-per-node=1 agent run -- COMMAND";
        return Ok(Some(Facts { size_advice: has_many_nodes.then(|| advice.into()), ..facts }));
    };
    let machines = pod.size("SLURM_STEP_NUM_TASKS")?.or(pod.size("SLURM_NTASKS")?);
    let nodes = pod.size("SLURM_STEP_NUM_NODES")?;
    let on_each_node = machines
        .as_ref()
        .zip(nodes)
        .map(|(tasks, nodes)| tasks.value.div_ceil(nodes.value))
        .filter(|&tasks| tasks > 1);
    Ok(Some(Facts {
        machines,
        machine: pod.index("SLURM_PROCID")?,
        leader: Some(leader),
        // Slurm has started a task for each rank already.
        procs: on_each_node.map(|_| Sourced::new("1".into(), "several tasks on a node")),
        node_share: pod.index("SLURM_LOCALID")?.map(|local| local.value).zip(on_each_node),
        ..facts
    }))
}

/// The first name in a packed list such as `rack[1-2]node[007-015,020],other`.
pub(super) fn first_node(list: &str) -> Result<String, String> {
    let (mut name, mut rest) = (String::new(), list);
    loop {
        let (plain, _) = rest.split_once([',', '[']).unwrap_or((rest, ""));
        name.push_str(plain);
        let Some(ranges) = rest.strip_prefix(plain).and_then(|rest| rest.strip_prefix('[')) else {
            return Ok(name);
        };
        let (ranges, after) = ranges.split_once(']').ok_or("a [ is not closed")?;
        name.extend(ranges.split([',', '-']).next());
        rest = after;
    }
}

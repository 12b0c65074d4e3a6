//! Slurm. Each task of an `srun` step is a machine.

use super::{Facts, NodeShare, Pod, step_port};
use crate::address::HostPort;
use crate::settings::Sourced;

pub(super) fn detect(pod: &Pod) -> Result<Option<Facts>, String> {
    let Some(job) = pod.env.get("SLURM_JOB_ID") else { return Ok(None) };
    let step = pod.env.get("SLURM_STEP_ID").unwrap_or("0");
    let facts = Facts {
        platform: Some("Slurm"),
        job: Some(Sourced::new(format!("slurm-{job}.{step}"), "SLURM_JOB_ID")),
        ..Facts::default()
    };

    let number = |text: &str| u64::from(text.parse::<u32>().unwrap_or(0));
    let port = step_port(number(job) * 7 + number(step));
    let Some(leader) = pod.read("SLURM_STEP_NODELIST", |list| HostPort::parse(&first_node(list)?, port))?
    else {
        let has_many_nodes = pod.size("SLURM_JOB_NUM_NODES")?.is_some_and(|nodes| nodes.value > 1);
        let advice = "a batch script runs on one node only, so start the agents with:\n    srun --ntasks-per-node=1 agent run -- COMMAND";
        return Ok(Some(Facts { size_advice: has_many_nodes.then(|| advice.into()), ..facts }));
    };
    let machines = pod.size("SLURM_STEP_NUM_TASKS")?.or(pod.size("SLURM_NTASKS")?);
    let nodes = pod.size("SLURM_STEP_NUM_NODES")?.map(|nodes| nodes.value);
    let node = pod.index("SLURM_NODEID")?.map(|node| node.value);
    let evenly = machines.as_ref().zip(nodes).map(|(tasks, nodes)| tasks.value.div_ceil(nodes));
    let here =
        pod.env.get("SLURM_STEP_TASKS_PER_NODE").zip(node).and_then(|(list, node)| tasks_on(node, list));
    let binding = ["SLURM_GPU_BIND", "SLURM_TRES_BIND"].iter().find_map(|name| pod.env.get(name));
    let share = NodeShare {
        place: pod.index("SLURM_LOCALID")?.map_or(0, |local| local.value),
        sharers: here.or(evenly).unwrap_or(1),
        node: node.zip(nodes),
        has_own_gpus: binding.map_or(pod.has("SLURM_GPUS_PER_TASK"), |binding| !binding.ends_with("none")),
    };
    let facts = Facts { machines, machine: pod.index("SLURM_PROCID")?, leader: Some(leader), ..facts };
    Ok(Some(facts.sharing(Some(share))))
}

/// From a packed list such as `4(x2),3`.
fn tasks_on(node: u32, list: &str) -> Option<u32> {
    let unpacked = list.split(',').map_while(|item| {
        let (tasks, nodes) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        Some(std::iter::repeat_n(tasks.parse().ok()?, nodes.parse().ok()?))
    });
    unpacked.flatten().nth(node as usize)
}

/// The first name in a packed list such as `rack[1-2]node[007-015,020],other`.
pub fn first_node(list: &str) -> Result<String, String> {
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

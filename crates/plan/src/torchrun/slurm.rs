//! The usual slips in a Slurm script, after which the agents would only wait for each other.

use super::Translation;
use crate::address::HostPort;
use crate::settings::{Env, Sourced};

const FIRST_NODE: &str = "$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)";

impl Translation {
    /// `is_here` says whether a name or an address is this host's.
    pub fn check_under_slurm(
        &mut self,
        env: &Env,
        is_here: impl Fn(&HostPort) -> bool,
    ) -> Result<(), String> {
        let number = |name| env.get(name).and_then(|value| value.parse::<u32>().ok());
        let Some(endpoint) = self.identity.leader.as_ref().map(|leader| &leader.value) else { return Ok(()) };
        let most = self.identity.machines.as_ref().map_or(1, |machines| machines.value.1);
        let Some(nodes) = number("SLURM_STEP_NUM_NODES") else {
            // The script may yet start the other nodes' agents by itself.
            let is_batch_script =
                number("SLURM_JOB_NUM_NODES") > Some(1) && env.get("SLURM_JOB_ID").is_some();
            self.workers.warnings.extend(is_batch_script.then(|| {
                "a batch script runs on its first node only, so the other machines will not come by themselves; put \
                 `srun --ntasks-per-node=1` before this command"
                    .into()
            }));
            return Ok(());
        };
        let has_a_node_each = nodes > 1 && number("SLURM_STEP_NUM_TASKS") == Some(nodes) && nodes <= most;
        if !has_a_node_each || env.get("PACELINE_COORDINATOR").is_some() {
            return Ok(());
        }
        if endpoint.is_loopback() {
            return Err(format!(
                "the endpoint is {endpoint}, which is another host on each of the step's {nodes} nodes; give \
                 --master-addr or --rdzv-endpoint as {FIRST_NODE}"
            ));
        }
        let has_rank_0 = self.identity.machine.as_ref().is_some_and(|machine| machine.value == 0);
        if let Some(node) =
            number("SLURM_NODEID").filter(|node| *node > 0 && has_rank_0 && !is_here(endpoint))
        {
            // It joins under its true number, so that its failed check ends the wait on every node.
            self.identity.machine = Some(Sourced::new(node, "SLURM_NODEID"));
            self.workers.problems.push(format!(
                "the node rank is 0 on node {node} too; pass --node-rank '$SLURM_NODEID' through `srun bash -c`, so \
                 that each node expands it, or use --rdzv-backend c10d"
            ));
        }
        Ok(())
    }
}

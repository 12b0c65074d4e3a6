//! This machine's metrics.

use std::collections::BTreeMap;

use paceline_proto::{JobStatus, MachineState};
use paceline_support::metrics::{Labels, Scrape};

pub(super) fn measure(scrape: &mut Scrape, knowledge: &JobStatus) {
    let Some(machine) = knowledge.machines.first() else { return };
    let labels = |more: Option<(&'static str, &str)>| -> Labels {
        let own = [("job_name", knowledge.job.clone()), ("machine", machine.id.to_string())];
        own.into_iter().chain(more.map(|(name, value)| (name, value.into()))).collect()
    };
    let one = |value: f64| [(labels(None), value)];
    scrape.gauge("agent_attempt", "The attempt under way or awaited, from 0", one(knowledge.attempt.into()));
    let connected = knowledge.coordinator_error.is_none();
    scrape.gauge(
        "agent_connected",
        "1 while the coordinator has a place for this machine",
        one(connected.into()),
    );

    let states =
        MachineState::ALL.iter().filter(|state| !matches!(state, MachineState::Lost | MachineState::Missing));
    let states =
        states.map(|&state| (labels(Some(("state", state.name()))), f64::from(machine.state == state)));
    scrape.gauge("agent_state", "1 for the state that this machine is in", states);

    let mut running = BTreeMap::from([("trainer", 0.0)]);
    for process in &machine.processes {
        *running.entry(&process.role).or_default() += f64::from(process.state == "running");
    }
    let running = running.into_iter().map(|(role, count)| (labels(Some(("role", role))), count));
    scrape.gauge("agent_processes", "Running processes in each role", running);
}

//! This machine's metrics.

use std::collections::BTreeMap;

use paceline_model::samples::Gauge;
use paceline_model::{Gpu, JobStatus, MachineState, Process, ProcessStatus, Readings, Throttling};
use paceline_support::metrics::{Labels, Scrape};

/// `gauges` are those of the monitors' samples.
pub(crate) fn measure(
    status: &JobStatus,
    readings: &Readings,
    gauges: impl Iterator<Item = Gauge>,
) -> Scrape {
    let mut scrape = Scrape::default();
    let Some(machine) = status.machines.first() else { return scrape };
    let own = [("job_name", status.job.clone()), ("machine", machine.id.to_string())];
    let labels = |more: &[(&'static str, &dyn ToString)]| -> Labels {
        own.iter().cloned().chain(more.iter().map(|(name, value)| (*name, value.to_string()))).collect()
    };
    for (name, help, value) in [
        ("attempt", "The attempt under way or awaited, from 0", Some(status.attempt.into())),
        (
            "connected",
            "1 while the coordinator has a place for this machine",
            Some(status.coordinator_error.is_none().into()),
        ),
        (
            "progress_age_seconds",
            "Since this machine's last progress",
            machine.progress_age.map(|age| age.as_secs_f64()),
        ),
        ("step", "The latest step, as this machine knows it", status.step.map(|step| step as f64)),
        ("step_seconds", "The median time of this machine's last steps", status.step_seconds),
    ] {
        scrape.gauge(&format!("agent_{name}"), help, value.map(|value| (labels(&[]), value)));
    }

    for gauge @ Gauge { name, help } in gauges {
        if let Some(value) = readings.health.samples.get(gauge) {
            scrape.gauge(&format!("agent_{name}"), help, [(labels(&[]), value)]);
        }
        let of_rank = |process: &Process| {
            let labels = labels(&[("role", &process.role), ("rank", &process.rank)]);
            Some((labels, process.usage.samples.get(gauge).filter(|_| process.is_running())?))
        };
        scrape.gauge(&format!("agent_rank_{name}"), help, readings.processes.iter().filter_map(of_rank));
    }

    let states = MachineState::ALL.iter().filter(|state| !state.is_absent());
    let states =
        states.map(|&state| (labels(&[("state", &state.name())]), f64::from(machine.state == state)));
    scrape.gauge("agent_state", "1 for the state that this machine is in", states);

    let by_role = |count: fn(&ProcessStatus) -> Option<bool>| {
        let mut counts = BTreeMap::new();
        for (process, counts_it) in
            machine.processes.iter().filter_map(|process| Some((process, count(process)?)))
        {
            *counts.entry(&*process.role).or_insert(0.0) += f64::from(counts_it);
        }
        counts
    };
    let mut running = by_role(|process| Some(process.state == "running"));
    running.entry("trainer").or_default();
    let labelled = |(role, count): (&str, f64)| (labels(&[("role", &role)]), count);
    scrape.gauge("agent_processes", "Running processes in each role", running.into_iter().map(labelled));
    let listening = by_role(|process| process.listening).into_iter().map(labelled);
    scrape.gauge("agent_processes_listening", "Servers whose port is open", listening);

    let mut each_gpu = |name: &str, help, value: fn(&Gpu) -> Option<f64>| {
        let values =
            machine.gpus.iter().filter_map(|gpu| Some((labels(&[("gpu", &gpu.index)]), value(gpu)?)));
        scrape.gauge(&format!("agent_gpu_{name}"), help, values);
    };
    each_gpu("utilization_ratio", "The share of the time that a kernel ran", |gpu| {
        Some(f64::from(gpu.utilization_percent?) / 100.0)
    });
    each_gpu("memory_used_bytes", "The GPU's memory in use", |gpu| Some(gpu.memory_used_bytes? as f64));
    each_gpu("memory_size_bytes", "The GPU's memory", |gpu| Some(gpu.memory_total_bytes? as f64));
    each_gpu("uncorrected_errors", "Uncorrected memory errors since the driver was loaded", |gpu| {
        Some(gpu.uncorrected_errors? as f64)
    });
    let throttled = machine.gpus.iter().flat_map(|gpu| {
        Throttling::ALL.iter().map(move |reason| {
            let labels = labels(&[("gpu", &gpu.index), ("reason", &reason.name())]);
            (labels, f64::from(gpu.throttling == Some(*reason)))
        })
    });
    scrape.gauge("agent_gpu_throttled", "1 for the reason why the GPU's clocks are held down", throttled);
    scrape
}

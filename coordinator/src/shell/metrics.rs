//! The jobs' metrics.

use paceline_proto::{JobStatus, MachineState, Phase};
use paceline_support::metrics::{Labels, Scrape};

/// Prometheus keeps `job` for its own name of the target.
fn labels(job: &JobStatus, more: Option<(&'static str, &str)>) -> Labels {
    [("job_name", &*job.job)].into_iter().chain(more).map(|(name, value)| (name, value.into())).collect()
}

pub(super) fn measure(scrape: &mut Scrape, jobs: &[JobStatus]) {
    let each =
        |value: fn(&JobStatus) -> u32| jobs.iter().map(move |job| (labels(job, None), value(job).into()));
    scrape.gauge(
        "coordinator_jobs",
        "Jobs that this coordinator knows",
        [(Labels::new(), jobs.len() as f64)],
    );
    scrape.gauge("job_attempt", "The attempt under way or awaited, from 0", each(|job| job.attempt));
    scrape.counter("job_restarts", "Restarts after a failure", each(|job| job.restarts));
    scrape.gauge("job_restarts_left", "What is left of the restart budget", each(|job| job.restarts_left));

    let phases = jobs.iter().flat_map(|job| {
        Phase::ALL
            .iter()
            .map(|&phase| (labels(job, Some(("phase", phase.name()))), f64::from(job.phase == phase)))
    });
    scrape.gauge("job_phase", "1 for the phase that the job is in", phases);

    let machines = jobs.iter().flat_map(|job| {
        MachineState::ALL.iter().map(|&state| {
            let count = job.machines.iter().filter(|machine| machine.state == state).count();
            (labels(job, Some(("state", state.name()))), count as f64)
        })
    });
    scrape.gauge("job_machines", "Machines in each state", machines);
}

//! The jobs' metrics. No label has a machine's number or a peer's text, so no job has more series than a fixed number.

use std::collections::BTreeMap;

use paceline_core::coordinator::Timings;
use paceline_model::checkpoint::CheckpointStatus;
use paceline_model::{FailureKind, JobStatus, MachineState, Phase, SetAsideReason};
use paceline_support::metrics::{Labels, Scrape};

/// Prometheus keeps `job` for its own name of the target.
fn labels(job: &JobStatus, more: Option<(&'static str, &str)>) -> Labels {
    [("job_name", &*job.job)].into_iter().chain(more).map(|(name, value)| (name, value.into())).collect()
}

pub(super) fn measure(scrape: &mut Scrape, jobs: &[(JobStatus, Timings)]) {
    let each =
        |value: fn(&JobStatus) -> f64| jobs.iter().map(move |(job, _)| (labels(job, None), value(job)));
    let by = |label: &'static str, values: fn(&JobStatus) -> Vec<(&'static str, f64)>| {
        jobs.iter().flat_map(move |(job, _)| {
            values(job).into_iter().map(move |(name, value)| (labels(job, Some((label, name))), value))
        })
    };
    scrape.gauge(
        "coordinator_jobs",
        "Jobs that this coordinator knows",
        [(Labels::new(), jobs.len() as f64)],
    );
    scrape.gauge("job_phase", "1 for the phase that the job is in", by("phase", phases));
    scrape.gauge("job_attempt", "The attempt under way or awaited, from 0", each(|job| job.attempt.into()));

    scrape.gauge("job_size", "Machines that the attempt should have", each(|job| job.size.into()));
    scrape.gauge(
        "job_min_size",
        "The fewest machines that an attempt may have",
        each(|job| job.min_size.into()),
    );
    scrape.gauge(
        "job_max_size",
        "The most machines that an attempt may have",
        each(|job| job.max_size.into()),
    );
    scrape.gauge(
        "job_machines_set_aside",
        "Machines that are not used, for each reason",
        by("reason", set_aside),
    );
    scrape.gauge("job_machines", "Machines in each state", by("state", states));
    let joined =
        |job: &JobStatus| job.machines.iter().filter(|machine| !machine.state.is_absent()).count() as f64;
    scrape.gauge("job_machines_joined", "Machines that are neither missing nor lost", each(joined));
    let unhealthy =
        |job: &JobStatus| job.machines.iter().filter(|machine| !machine.concerns.is_empty()).count() as f64;
    scrape.gauge("job_machines_unhealthy", "Machines of which the status has a concern", each(unhealthy));

    scrape.counter("job_restarts", "Restarts after a failure", each(|job| job.restarts.into()));
    scrape.gauge(
        "job_restarts_left",
        "What is left of the restart budget",
        each(|job| job.restarts_left.into()),
    );
    scrape.counter("job_failures", "First causes of each kind, preemptions too", by("kind", failures));

    let running = jobs.iter().filter(|(job, _)| job.phase == Phase::Running);
    let silences =
        running.map(|(job, _)| (labels(job, None), job.progress_age.unwrap_or(job.phase_for).as_secs_f64()));
    scrape.gauge(
        "job_progress_age_seconds",
        "Since the running attempt's last progress, or else its start",
        silences,
    );
    scrape.gauge("job_stalled", "1 while the status names a stall", each(|job| job.stall.is_some().into()));
    let times = |job: &JobStatus| job.time.named().map(|(name, time)| (name, time.as_secs_f64())).into();
    scrape.gauge("job_time_seconds", "The job's age, split by what it was doing", by("activity", times));
    scrape.gauge(
        "job_goodput_ratio",
        "The share of the job's age that it was running",
        each(|job| job.goodput),
    );

    measure_steps(scrape, jobs);
    measure_checkpoints(scrape, jobs);
    let rendezvous = jobs.iter().map(|(job, timings)| (labels(job, None), timings.rendezvous));
    scrape.histogram(
        "job_rendezvous_seconds",
        "The wait for every machine to be ready for an attempt",
        rendezvous,
    );
    let recovery = jobs.iter().map(|(job, timings)| (labels(job, None), timings.recovery));
    scrape.histogram("job_recovery_seconds", "From a failure to the start of the next attempt", recovery);
}

/// A job has these only where its steps are seen.
fn measure_steps(scrape: &mut Scrape, jobs: &[(JobStatus, Timings)]) {
    let known = |value: fn(&JobStatus) -> Option<f64>| {
        jobs.iter()
            .filter(|(job, _)| job.step.is_some())
            .filter_map(move |(job, _)| Some((labels(job, None), value(job)?)))
    };
    scrape.gauge("job_step", "The latest step", known(|job| Some(job.step? as f64)));
    scrape.gauge(
        "job_total_steps",
        "The steps that the framework means to make",
        known(|job| Some(job.total_steps? as f64)),
    );
    scrape.gauge("job_step_seconds", "The median time of the last steps", known(|job| job.step_seconds));
    scrape.gauge(
        "job_time_left_seconds",
        "For the remaining steps, at that pace",
        known(|job| Some(job.time_left?.as_secs_f64())),
    );
    scrape.counter(
        "job_steps_redone",
        "Steps that an earlier attempt had made",
        known(|job| Some(job.steps_redone as f64)),
    );
    scrape.gauge(
        "job_stragglers",
        "Ranks that are lastingly slower than their peers",
        known(|job| Some(job.stragglers.len() as f64)),
    );
    let slowdown = |job: &JobStatus| Some(job.stragglers.first().map_or(1.0, |slowest| slowest.slowdown));
    scrape.gauge(
        "job_straggler_slowdown_ratio",
        "The slowest rank's time over a typical rank's, or 1",
        known(slowdown),
    );
}

/// A job has these only once it has a complete checkpoint.
fn measure_checkpoints(scrape: &mut Scrape, jobs: &[(JobStatus, Timings)]) {
    let known = |value: fn(&CheckpointStatus) -> Option<f64>| {
        jobs.iter().filter_map(move |(job, _)| Some((labels(job, None), value(job.checkpoint.as_ref()?)?)))
    };
    scrape.gauge(
        "job_checkpoint_step",
        "The step of the last complete checkpoint",
        known(|it| Some(it.step as f64)),
    );
    scrape.gauge("job_checkpoint_age_seconds", "Since it was saved", known(|it| Some(it.age?.as_secs_f64())));
    scrape.gauge(
        "job_checkpoint_copies",
        "How many further disks have each of its files",
        known(|it| Some(it.copies.into())),
    );
    scrape.gauge(
        "job_checkpoint_uploaded",
        "1 once all of it is in the bucket",
        known(|it| Some(it.in_bucket.into())),
    );
    scrape.gauge(
        "job_steps_at_risk",
        "The steps that a fault would cost now",
        known(|it| Some(it.steps_at_risk as f64)),
    );
    scrape.gauge(
        "job_time_at_risk_seconds",
        "The time that those steps took",
        known(|it| Some(it.time_at_risk?.as_secs_f64())),
    );
}

fn phases(job: &JobStatus) -> Vec<(&'static str, f64)> {
    Phase::ALL.iter().map(|phase| (phase.name(), f64::from(job.phase == *phase))).collect()
}

fn states(job: &JobStatus) -> Vec<(&'static str, f64)> {
    let mut counts: BTreeMap<_, _> = MachineState::ALL.iter().map(|state| (state.name(), 0.0)).collect();
    job.machines.iter().for_each(|machine| *counts.entry(machine.state.name()).or_default() += 1.0);
    counts.into_iter().collect()
}

fn set_aside(job: &JobStatus) -> Vec<(&'static str, f64)> {
    let reasons = || job.machines.iter().filter_map(|machine| Some(machine.set_aside.as_ref()?.reason));
    let count = |reason: &SetAsideReason| reasons().filter(|other| other == reason).count() as f64;
    SetAsideReason::ALL.iter().map(|reason| (reason.name(), count(reason))).collect()
}

/// Zeroes too, or `increase` would miss the first of each kind.
fn failures(job: &JobStatus) -> Vec<(&'static str, f64)> {
    FailureKind::ALL
        .iter()
        .map(|kind| (kind.name(), job.failure_counts.get(kind).copied().unwrap_or(0).into()))
        .collect()
}

//! The metrics of jobs and of the history. No label has a machine's number, so no job has more series than a fixed number.

use Metric::{Counter, CounterBy, Gauge, GaugeBy};
use paceline_core::coordinator::Timings;
use paceline_model::checkpoint::CheckpointStatus;
use paceline_model::{
    FailureKind, JobStatus, MachineState, MachineStatus, NodeReport, Phase, SetAsideReason,
};
use paceline_support::metrics::{Labels, Scrape};

use crate::history::{History, Usage};

/// The most suspect, and the busiest.
const NODES_MEASURED: usize = 256;
const NAMESPACES_MEASURED: usize = 1024;

/// A name, its help, and how to read it from a job's status or from a part of that.
enum Metric<T> {
    Gauge(&'static str, &'static str, fn(&T) -> Option<f64>),
    Counter(&'static str, &'static str, fn(&T) -> Option<f64>),
    /// With a label, and a series for each of its values.
    GaugeBy(&'static str, &'static str, &'static str, fn(&T) -> Series),
    CounterBy(&'static str, &'static str, &'static str, fn(&T) -> Series),
}

type Series = Vec<(&'static str, f64)>;

const OF_JOBS: &[Metric<JobStatus>] = &[
    GaugeBy("job_phase", "1 for the phase that the job is in", "phase", phases),
    Gauge("job_attempt", "The attempt under way or awaited, from 0", |job| Some(job.attempt.into())),
    Gauge("job_size", "Machines that the attempt should have", |job| Some(job.size.into())),
    Gauge("job_min_size", "The fewest machines that an attempt may have", |job| Some(job.min_size.into())),
    Gauge("job_max_size", "The most machines that an attempt may have", |job| Some(job.max_size.into())),
    GaugeBy("job_machines_set_aside", "Machines that are not used, for each reason", "reason", set_aside),
    GaugeBy("job_machines", "Machines in each state", "state", states),
    Gauge("job_machines_joined", "Machines that are neither missing nor lost", |job| {
        Some(count(job, |machine| !machine.state.is_absent()))
    }),
    Gauge("job_machines_unhealthy", "Machines of which the status has a concern", |job| {
        Some(count(job, |machine| !machine.concerns.is_empty()))
    }),
    Counter("job_restarts", "Restarts after a failure", |job| Some(job.restarts.into())),
    Gauge("job_restarts_left", "What is left of the restart budget", |job| Some(job.restarts_left.into())),
    CounterBy("job_failures", "First causes of each kind, preemptions too", "kind", failures),
    Gauge(
        "job_progress_age_seconds",
        "Since the running attempt's last progress, or else its start",
        |job| (job.phase == Phase::Running).then(|| job.progress_age.unwrap_or(job.phase_for).as_secs_f64()),
    ),
    Gauge("job_stalled", "1 while the status names a stall", |job| Some(job.stall.is_some().into())),
    GaugeBy("job_time_seconds", "The job's age, split by what it was doing", "activity", |job| {
        job.time.named().map(|(name, time)| (name, time.as_secs_f64())).into()
    }),
    Gauge("job_goodput_ratio", "The share of the job's age that it was running", |job| Some(job.goodput)),
];

/// A job has these only where its steps are seen.
const OF_STEPS: &[Metric<JobStatus>] = &[
    Gauge("job_step", "The latest step", |job| Some(job.step? as f64)),
    Gauge("job_total_steps", "The steps that the framework means to make", |job| {
        Some(job.total_steps? as f64)
    }),
    Gauge("job_step_seconds", "The median time of the last steps", |job| job.step_seconds),
    Gauge("job_time_left_seconds", "For the remaining steps, at that pace", |job| {
        Some(job.time_left?.as_secs_f64())
    }),
    Counter("job_steps_redone", "Steps that an earlier attempt had made", |job| {
        Some(job.steps_redone as f64)
    }),
    Gauge("job_stragglers", "Ranks that are lastingly slower than their peers", |job| {
        Some(job.stragglers.len() as f64)
    }),
    Gauge("job_straggler_slowdown_ratio", "The slowest rank's time over a typical rank's, or 1", |job| {
        Some(job.stragglers.first().map_or(1.0, |slowest| slowest.slowdown))
    }),
];

/// A job has these only once it has a complete checkpoint.
const OF_CHECKPOINTS: &[Metric<CheckpointStatus>] = &[
    Gauge("job_checkpoint_step", "The step of the last complete checkpoint", |it| Some(it.step as f64)),
    Gauge("job_checkpoint_age_seconds", "Since it was saved", |it| Some(it.age?.as_secs_f64())),
    Gauge("job_checkpoint_copies", "How many further disks have each of its files", |it| {
        Some(it.copies.into())
    }),
    Gauge("job_checkpoint_uploaded", "1 once all of it is in the bucket", |it| Some(it.in_bucket.into())),
    Gauge("job_steps_at_risk", "The steps that a fault would cost now", |it| Some(it.steps_at_risk as f64)),
    Gauge("job_time_at_risk_seconds", "The time that those steps took", |it| {
        Some(it.time_at_risk?.as_secs_f64())
    }),
];

/// Prometheus keeps `job` for its own name of the target.
fn labels(job: &JobStatus, more: Option<(&'static str, &str)>) -> Labels {
    [("job_name", &*job.job)].into_iter().chain(more).map(|(name, value)| (name, value.into())).collect()
}

pub(super) fn measure(scrape: &mut Scrape, jobs: &[(JobStatus, Timings)]) {
    let known = [(Labels::new(), jobs.len() as f64)];
    scrape.gauge("coordinator_jobs", "Jobs that this coordinator knows", known);
    write(scrape, jobs, OF_JOBS, |job| Some(job));
    write(scrape, jobs, OF_STEPS, |job| job.step.and(Some(job)));
    write(scrape, jobs, OF_CHECKPOINTS, |job| job.checkpoint.as_ref());
    let rendezvous = jobs.iter().map(|(job, timings)| (labels(job, None), timings.rendezvous));
    scrape.histogram(
        "job_rendezvous_seconds",
        "The wait for every machine to be ready for an attempt",
        rendezvous,
    );
    let recovery = jobs.iter().map(|(job, timings)| (labels(job, None), timings.recovery));
    scrape.histogram("job_recovery_seconds", "From a failure to the start of the next attempt", recovery);
}

/// Prometheus may give the target its own `node` and `namespace`.
pub(super) fn measure_history(scrape: &mut Scrape, history: &History) {
    let (figures, is_written) = history.figures();
    let failing = [(Labels::new(), f64::from(!is_written))];
    scrape.gauge("coordinator_history_failing", "1 while the history cannot be written", failing);

    let nodes =
        || figures.nodes.iter().take(NODES_MEASURED).map(|it| (vec![("node_name", it.node.clone())], it));
    let each = |value: fn(&NodeReport) -> f64| nodes().map(move |(labels, it)| (labels, value(it)));
    scrape.gauge(
        "node_suspect",
        "1 for a node that has a bad GPU or troubles many jobs",
        each(|it| it.suspect.into()),
    );
    scrape.gauge(
        "node_troubled_jobs",
        "Jobs that had trouble there in the last week",
        each(|it| it.jobs.into()),
    );
    let ages = each(|it| it.last_at.elapsed().unwrap_or_default().as_secs_f64().round());
    scrape.gauge("node_incident_age_seconds", "Since its last incident", ages);
    let incidents = nodes().flat_map(|(labels, it)| {
        let counts = [("fault", it.faults), ("straggler", it.stragglers), ("gpu", it.bad_gpus)];
        counts.map(|(kind, count)| ([&*labels, &[("kind", kind.into())]].concat(), count.into()))
    });
    scrape.gauge("node_incidents", "Its incidents of each kind in the last week", incidents);

    let usage = || figures.usage.iter().filter(|it| it.total > 0.0).take(NAMESPACES_MEASURED);
    let each = |value: fn(&Usage) -> f64| {
        usage().map(move |it| (vec![("job_namespace", it.namespace.clone())], value(it)))
    };
    let help = "The share of its machines' time that went to training, over the runs of the last week";
    scrape.gauge("namespace_goodput_ratio", help, each(|it| it.running / it.total));
    scrape.gauge("namespace_machine_seconds", "Those runs' ages times their machines", each(|it| it.total));
}

/// For the jobs that have the `part` which the metrics are read from.
fn write<T>(
    scrape: &mut Scrape,
    jobs: &[(JobStatus, Timings)],
    metrics: &[Metric<T>],
    part: fn(&JobStatus) -> Option<&T>,
) {
    let parts = || jobs.iter().filter_map(|(job, _)| Some((job, part(job)?)));
    let each =
        |value: fn(&T) -> _| parts().filter_map(move |(job, it)| Some(labels(job, None)).zip(value(it)));
    let by = |label, series: fn(&T) -> Series| {
        parts().flat_map(move |(job, it)| {
            series(it).into_iter().map(move |(name, value)| (labels(job, Some((label, name))), value))
        })
    };
    for metric in metrics {
        match *metric {
            Gauge(name, help, value) => scrape.gauge(name, help, each(value)),
            Counter(name, help, value) => scrape.counter(name, help, each(value)),
            GaugeBy(name, help, label, series) => scrape.gauge(name, help, by(label, series)),
            CounterBy(name, help, label, series) => scrape.counter(name, help, by(label, series)),
        }
    }
}

fn count(job: &JobStatus, is_counted: impl Fn(&MachineStatus) -> bool) -> f64 {
    job.machines.iter().filter(|machine| is_counted(machine)).count() as f64
}

fn phases(job: &JobStatus) -> Series {
    Phase::ALL.iter().map(|phase| (phase.name(), f64::from(job.phase == *phase))).collect()
}

fn states(job: &JobStatus) -> Series {
    MachineState::ALL.iter().map(|state| (state.name(), count(job, |it| it.state == *state))).collect()
}

fn set_aside(job: &JobStatus) -> Series {
    let with = |reason| count(job, |it| it.set_aside.as_ref().is_some_and(|it| it.reason == reason));
    SetAsideReason::ALL.iter().map(|reason| (reason.name(), with(*reason))).collect()
}

/// Zeroes too, or `increase` would miss the first of each kind.
fn failures(job: &JobStatus) -> Series {
    FailureKind::ALL
        .iter()
        .map(|kind| (kind.name(), job.failure_counts.get(kind).copied().unwrap_or(0).into()))
        .collect()
}

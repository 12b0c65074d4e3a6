//! What the history keeps of one run. It is a stored format: add fields only, each with a default.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::serial::{named, timestamp};
use crate::{
    Attempts, Failure, FailureKind, Finding, Incident, JobStatus, StepTime, Times, Verdict, exit_code,
};

/// Raised only for a change that a reader of the earlier records would misread.
pub const RECORD_VERSION: u32 = 1;

named!(RunState {
    Running = "running",
    Succeeded = "succeeded",
    Failed = "failed",
    Cancelled = "cancelled",
    /// Its agents were told to stop before there was a verdict.
    Stopped = "stopped",
    /// Its agents fell silent before there was a verdict.
    Vanished = "vanished",
});

impl RunState {
    /// For the job's verdict, or for an agent's own reason to exit.
    pub fn of(verdict: &Verdict) -> Self {
        match verdict.exit_code {
            exit_code::SUCCESS => Self::Succeeded,
            exit_code::CANCELLED => Self::Cancelled,
            129.. => Self::Stopped,
            _ => Self::Failed,
        }
    }

    pub fn is_verdict(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub job: String,
    /// A job that ended before its first attempt had none, so one is made up.
    pub run: String,
    pub phase: RunState,
    #[serde(with = "timestamp")]
    pub started_at: SystemTime,
    /// With no verdict, when it was last heard of.
    #[serde(with = "timestamp")]
    pub ended_at: SystemTime,
    pub size: u32,
    pub verdict: Option<Verdict>,
    pub attempt_count: u32,
    pub restarts: u32,
    pub time: Times,
    pub goodput: f64,
    pub step: Option<u64>,
    pub steps_redone: u64,
    pub failure_counts: BTreeMap<FailureKind, u32>,
    pub findings: Vec<Finding>,
    pub remarks: Vec<String>,
    pub attempts: Attempts,
    /// Only a coordinator knows the next three.
    pub step_times: Vec<StepTime>,
    pub nodes: BTreeSet<String>,
    /// Besides the attempts' causes.
    pub incidents: Vec<Incident>,
    /// Only an agent knows these two.
    pub command: Option<String>,
    pub folder: Option<String>,
}

impl Record {
    /// It has no dates until [`Self::dated`] gives it some.
    pub fn new(run: String, status: &JobStatus, ended: &Attempts) -> Self {
        let mut attempts = ended.clone();
        attempts.append(status.attempts.iter(), &status.failures);
        Self {
            version: RECORD_VERSION,
            job: status.job.clone(),
            run,
            phase: status.verdict.as_ref().map_or(RunState::Running, RunState::of),
            started_at: SystemTime::UNIX_EPOCH,
            ended_at: SystemTime::UNIX_EPOCH,
            size: status.size,
            verdict: status.verdict.clone(),
            attempt_count: attempts.last().map_or(0, |it| it.span.attempt.saturating_add(1)),
            restarts: status.restarts,
            time: status.time,
            goodput: status.goodput,
            step: status.step,
            steps_redone: status.steps_redone,
            failure_counts: status.failure_counts.clone(),
            findings: status.findings.clone(),
            remarks: Vec::new(),
            attempts,
            step_times: Vec::new(),
            nodes: BTreeSet::new(),
            incidents: Vec::new(),
            command: None,
            folder: None,
        }
    }

    pub fn dated(self, now: SystemTime) -> Self {
        Self { started_at: now.checked_sub(self.time.total()).unwrap_or(now), ended_at: now, ..self }
    }

    /// One record of the run, from this and an `earlier` one. A machine that was cut off cannot undo a verdict.
    pub fn after(self, earlier: Self) -> Self {
        let standing = |it: &Self| (it.phase.is_verdict(), it.attempt_count);
        let is_settled = earlier.phase.is_verdict() && earlier.phase == self.phase;
        let is_behind =
            standing(&self) < standing(&earlier) || (is_settled && standing(&self) == standing(&earlier));
        let (mut kept, other) = if is_behind { (earlier, self) } else { (self, earlier) };
        kept.attempts.fill_from(other.attempts);
        kept.nodes.extend(other.nodes);
        other.incidents.into_iter().for_each(|incident| incident.add_to(&mut kept.incidents));
        kept.step_times = StepTime::joined(other.step_times, kept.step_times);
        kept
    }

    /// What ended the job, or else its last attempt.
    pub fn cause(&self) -> Option<&Failure> {
        let last = self.attempts.last().and_then(|it| it.cause.as_ref());
        self.verdict.as_ref().and_then(|verdict| verdict.cause.as_ref()).or(last)
    }

    /// Every first cause, oldest first. The last may belong to no attempt.
    pub fn causes(&self) -> impl DoubleEndedIterator<Item = &Failure> {
        let last = self.verdict.as_ref().and_then(|verdict| verdict.cause.as_ref());
        let is_listed = |cause: &&Failure| {
            let own = self.attempts.last().and_then(|it| it.cause.as_ref());
            own.is_some_and(|own| (own.attempt, own.kind) == (cause.attempt, cause.kind))
        };
        self.attempts.iter().filter_map(|it| it.cause.as_ref()).chain(last.filter(|it| !is_listed(it)))
    }

    /// How long the attempt that had this cause was of use.
    pub fn lasted(&self, cause: &Failure) -> Option<Duration> {
        let span = self.attempts.iter().rfind(|it| Some(it.span.attempt) == cause.attempt)?.span;
        Some(span.ended.map_or(cause.after, |ended| ended.saturating_sub(span.started)))
    }

    /// All that counts against some node.
    pub fn all_incidents(&self) -> impl Iterator<Item = Incident> {
        let age = |cause: &Failure| {
            let attempt = self.attempts.iter().rfind(|it| Some(it.span.attempt) == cause.attempt);
            attempt.map_or(self.time.total(), |it| it.span.started.saturating_add(cause.after))
        };
        self.causes().filter_map(move |cause| Incident::of(cause, age(cause))).chain(self.incidents.clone())
    }

    /// Enough for a row of a list.
    pub fn brief(&self) -> Self {
        let mut brief =
            Self { step_times: Vec::new(), nodes: BTreeSet::new(), incidents: Vec::new(), ..self.clone() };
        brief.attempts.keep_latest(1, 0);
        brief.verdict.iter_mut().flat_map(|it| &mut it.cause).for_each(|cause| cause.detail.clear());
        brief
    }

    /// For a stranger: states and numbers, and nothing that the job wrote.
    pub fn without_text(mut self) -> Self {
        let last = self.verdict.iter_mut().flat_map(|it| &mut it.cause);
        self.attempts.causes_mut().chain(last).for_each(|cause| *cause = cause.without_text());
        self.findings.iter_mut().for_each(|finding| finding.text = finding.kind.in_general().into());
        // An agent that knows the run's id counts as one of its machines.
        let run = if self.phase.is_verdict() { self.run } else { String::new() };
        Self { run, remarks: Vec::new(), nodes: BTreeSet::new(), incidents: Vec::new(), ..self }
    }
}

/// Which records a reader wants, the latest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HistoryQuery {
    pub namespace: Option<String>,
    /// A job's name within its namespace, or a run's id.
    pub name: Option<String>,
    /// 0 for as many as a reply may have.
    pub limit: u32,
    /// 0 for any time.
    pub within_seconds: u64,
    /// Only what a row of a list needs.
    pub brief: bool,
    /// Also the runs that go on, or whose agents may yet come back.
    pub unfinished: bool,
}

impl HistoryQuery {
    /// For a job's latest run, finished or not.
    pub fn latest_of(job: &str) -> Self {
        let (namespace, name) = split_job_name(job);
        let (namespace, name) = (Some(namespace.into()), Some(name.into()));
        Self { namespace, name, limit: 1, unfinished: true, ..Self::default() }
    }
}

/// The namespace, which may be empty, and the name within it.
pub fn split_job_name(job: &str) -> (&str, &str) {
    job.split_once('/').filter(|(namespace, _)| !namespace.is_empty()).unwrap_or(("", job))
}

/// A coordinator's answer from its history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing<T> {
    pub items: Vec<T>,
    /// Why the latest may be missing.
    pub warning: Option<String>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Span;

    /// Its last attempt is open, and only the latest failure has its traceback.
    fn witness(attempts: std::ops::Range<u32>, verdict: Option<Verdict>) -> Record {
        let span = |attempt| Span { attempt, ..Span::default() };
        let cause = |attempt| {
            let cause = Failure::new(FailureKind::Exception, Some(0), "E").during(attempt, Duration::ZERO);
            cause.with_detail(if attempt + 2 == attempts.end { "frames" } else { "" })
        };
        let status = JobStatus {
            attempts: attempts.clone().map(span).collect(),
            failures: (attempts.start..attempts.end - 1).map(cause).collect(),
            verdict,
            ..JobStatus::default()
        };
        Record::new("run".into(), &status, &Attempts::default())
    }

    #[test]
    fn each_witness_adds_the_traceback_that_it_had() {
        let whole = witness(2..4, None).after(witness(0..3, None).after(witness(0..2, None)));
        assert_eq!(Vec::from_iter(whole.causes().map(|it| &*it.detail)), ["frames"; 3]);
        assert_eq!((whole.attempt_count, whole.attempts.len()), (4, 4));
    }

    #[test]
    fn a_run_may_come_back_from_silence_but_not_from_its_verdict() {
        let vanished = || Record { phase: RunState::Vanished, ..witness(0..2, None) };
        let succeeded = || witness(0..2, Some(Verdict::success()));
        assert_eq!(witness(0..2, None).after(vanished()).phase, RunState::Running);
        assert_eq!(succeeded().after(vanished()).phase, RunState::Succeeded);
        assert_eq!(vanished().after(succeeded()).phase, RunState::Succeeded);
        assert_eq!(witness(0..3, None).after(succeeded()).phase, RunState::Succeeded);
    }
}

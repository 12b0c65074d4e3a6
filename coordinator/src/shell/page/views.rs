//! A job as the page draws it. All of it is pure.

use std::time::Duration;

use paceline_model::{Failure, JobStatus, Phase, Record, RunState, Span};
use paceline_support::screen::{self, Tone};
use serde::Serialize;
use serde_json::{Value, json};

const UNHEALTHY_LISTED: usize = 12;
/// A job that runs is sent again every second.
const LIVE_FAILURES_LISTED: usize = 50;

#[derive(Serialize)]
pub(crate) struct Row {
    name: String,
    /// Only once it has ended, so that a link does not lead to a rerun.
    run: Option<String>,
    ended_at: Option<Value>,
    phase: &'static str,
    tone: &'static str,
    is_over: bool,
    sentence: String,
    trouble: Option<String>,
    last_cause: Option<String>,
    size: u32,
    restarts: u32,
    restarts_left: Option<u32>,
    goodput: f64,
}

impl Row {
    pub(crate) fn live(status: &JobStatus) -> Self {
        let is_calm = matches!(status.phase, Phase::Waiting | Phase::Cancelled) && status.trouble.is_none();
        let has_failed = status.verdict.is_none() && !status.failures.is_empty();
        Self {
            name: status.job.clone(),
            run: status.run.clone().filter(|_| status.verdict.is_some()),
            ended_at: None,
            phase: if status.stall.is_some() { "stalled" } else { status.phase.name() },
            tone: if is_calm && !has_failed { Tone::Plain } else { screen::tone(status) }.name(),
            is_over: status.verdict.is_some(),
            sentence: screen::sentence(status),
            trouble: status.trouble.as_ref().map(|it| it.text.clone()),
            last_cause: status.failures.last().filter(|_| has_failed).map(Failure::headline),
            size: status.size,
            restarts: status.restarts,
            restarts_left: Some(status.restarts_left),
            goodput: status.goodput,
        }
    }

    pub(crate) fn ended(record: &Record) -> Self {
        Self {
            name: record.job.clone(),
            run: Some(record.run.clone()).filter(|run| !run.is_empty()),
            ended_at: Some(screen::history::timestamp(record.ended_at).into()),
            phase: record.phase.name(),
            tone: screen::history::tone(record).name(),
            is_over: record.phase != RunState::Running,
            sentence: screen::history::sentence(record),
            trouble: record.findings.first().map(|it| it.kind.in_general().into()),
            last_cause: None,
            size: record.size,
            restarts: record.restarts,
            restarts_left: None,
            goodput: record.goodput,
        }
    }

    /// Trouble comes first, and of that what can still be mended.
    pub(crate) fn urgency(&self) -> (bool, bool, bool) {
        let is_bad = self.tone == Tone::Bad.name();
        (!is_bad && self.tone != Tone::Wary.name(), self.is_over, !is_bad)
    }
}

/// With no `status`, the job is known only from the history.
pub(crate) fn job(record: &Record, status: Option<&JobStatus>, focus: Option<u32>) -> Value {
    let failure = |cause: &Failure| {
        let lasted = record.lasted(cause).map(|it| it.as_secs_f64());
        json!({"attempt": cause.attempt, "kind": cause.kind, "lasted": lasted, "headline": cause.headline(), "hint": cause.hint, "detail": cause.detail})
    };
    let listed = if status.is_some() { LIVE_FAILURES_LISTED } else { usize::MAX };
    let spans = Vec::from_iter(record.attempts.iter().map(|it| it.span));
    let mut job = json!({
        "summary": status.map_or_else(|| Row::ended(record), Row::live),
        "size": status.map_or(paceline_model::text::counted(record.size, "machine"), JobStatus::size_in_words),
        "steps": status.map_or_else(|| screen::history::steps(record), JobStatus::steps_in_words),
        "checkpoint": status.and_then(|it| it.checkpoint.as_ref()).map(ToString::to_string),
        "notes": Vec::from_iter(record.findings.iter().map(|it| &it.text).chain(&record.remarks)),
        "incidents": Vec::from_iter(record.incidents.iter().map(screen::history::incident)),
        "time": record.time,
        "step_times": record.step_times,
        "unlisted_failures": record.causes().count().saturating_sub(listed),
        "attempts": spans,
        "timeline": timeline(record, &spans),
        "failures": Vec::from_iter(record.causes().rev().take(listed).map(failure)),
        "stall": status.and_then(|it| it.stall.as_ref()).map(|it| &it.detail),
    });
    status.map(|it| machines(it, focus)).into_iter().for_each(|machines| extend(&mut job, machines));
    job
}

/// Both are objects.
pub(super) fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(fields), Value::Object(more)) = (object, more) {
        fields.extend(more);
    }
}

fn machines(status: &JobStatus, focus: Option<u32>) -> Value {
    let unhealthy = status.unhealthy();
    let listed = unhealthy.iter().take(UNHEALTHY_LISTED).map(|machine| {
        let concerns: Vec<_> = machine.concerns.iter().map(|concern| &*concern.text).collect();
        json!({"id": machine.id, "node": machine.node, "state": machine.state, "why": concerns.join("; ")})
    });
    let flagged = status.machines.iter().filter(|machine| !machine.concerns.is_empty());
    json!({
        "states": Vec::from_iter(status.machines.iter().map(|machine| machine.state)),
        "flagged": Vec::from_iter(flagged.map(|machine| machine.id)),
        "unhealthy": Vec::from_iter(listed),
        "unhealthy_count": unhealthy.len(),
        "machine": focus.and_then(|id| status.machines.get(id as usize)).map(screen::machine),
    })
}

/// Each stretch's activity, beginning, end and attempt. They split the time as the goodput does.
fn timeline(record: &Record, spans: &[Span]) -> Vec<(&'static str, f64, f64, Option<u32>)> {
    let (age, first) = (record.time.total(), spans.first().map_or(Duration::ZERO, |it| it.started));
    let mut stretches = vec![
        ("waiting", Duration::ZERO, record.time.waiting, None),
        ("earlier", record.time.waiting, first, None),
    ];
    for (index, span) in spans.iter().enumerate() {
        let ((starting, running), attempt) = (span.split(age), Some(span.attempt));
        let (began, end) = (span.started.saturating_add(starting), span.ended.unwrap_or(age).min(age));
        let caught_up = end.saturating_sub(running).max(began);
        stretches.extend([
            ("starting", span.started, began, attempt),
            ("redoing", began, caught_up, attempt),
            ("running", caught_up, end, attempt),
            ("recovering", end, spans.get(index + 1).map_or(age, |next| next.started), None),
        ]);
    }
    // The times are stored to the millisecond, and so may differ by a few.
    stretches.retain(|(_, from, to, _)| to.saturating_sub(*from) > Duration::from_millis(5));
    stretches
        .into_iter()
        .map(|(name, from, to, attempt)| (name, from.as_secs_f64(), to.as_secs_f64(), attempt))
        .collect()
}

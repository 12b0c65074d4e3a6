//! Past runs and troubled nodes, for people.

use std::time::SystemTime;

use paceline_model::text::{self, percent};
use paceline_model::{Incident, NodeReport, Record, RunState};

use super::table::{Lines, Tone};
use super::{ago, goodput};

const CELL_BYTES: usize = 160;
const COMMAND_BYTES: usize = 40;

pub fn tone(record: &Record) -> Tone {
    match record.phase {
        RunState::Failed | RunState::Vanished => Tone::Bad,
        _ if !record.findings.is_empty() => Tone::Wary,
        RunState::Succeeded => Tone::Good,
        RunState::Running | RunState::Cancelled | RunState::Stopped => Tone::Plain,
    }
}

/// Why it ended, unless it succeeded.
fn why(record: &Record) -> Option<String> {
    let own = record.verdict.as_ref().map(|verdict| verdict.reason.clone());
    let cause = record.cause().map(|cause| cause.headline());
    match record.phase {
        RunState::Succeeded | RunState::Running => None,
        RunState::Vanished => cause.or(Some("no agent was left to give a verdict".into())),
        RunState::Failed | RunState::Cancelled | RunState::Stopped => cause.or(own),
    }
}

pub fn sentence(record: &Record) -> String {
    let (age, code) =
        (text::duration(record.time.total()), record.verdict.as_ref().map_or(1, |it| it.exit_code));
    let what = match record.phase {
        RunState::Running => "Running".into(),
        RunState::Succeeded => format!("Succeeded after {age}"),
        RunState::Failed => format!("Failed with exit code {code} after {age}"),
        RunState::Cancelled => format!("Cancelled after {age}"),
        RunState::Stopped => format!("Stopped after {age}"),
        RunState::Vanished => format!("Vanished after {age}"),
    };
    why(record).map_or(what.clone(), |why| format!("{what}: {why}"))
}

pub fn steps(record: &Record) -> Option<String> {
    let redone = (record.steps_redone > 0).then(|| format!(", {} redone", record.steps_redone));
    Some(format!("step {}{}", record.step?, redone.unwrap_or_default()))
}

pub fn incident(incident: &Incident) -> String {
    format!(
        "After {}: {}{}",
        text::duration(incident.age),
        incident.text,
        text::on_node(Some(&incident.node))
    )
}

/// In RFC 3339, which has no year before 1970.
pub fn timestamp(moment: SystemTime) -> String {
    humantime::format_rfc3339_seconds(moment.max(SystemTime::UNIX_EPOCH)).to_string()
}

fn since(moment: SystemTime, now: SystemTime) -> String {
    ago(now.duration_since(moment).unwrap_or_default())
}

/// Without its paths' folders, as an environment's would fill the cell.
fn short_command(command: &str) -> String {
    let words = command.split(' ').map(|word| match word.rsplit_once('/') {
        Some((_, name)) if word.starts_with('/') && !name.is_empty() => name,
        _ => word,
    });
    text::line(&Vec::from_iter(words).join(" "), COMMAND_BYTES)
}

/// A row for each, and then the whole of the `chosen` one.
pub fn records(records: &[Record], chosen: Option<&Record>, now: SystemTime, has_colour: bool) -> String {
    let mut lines = Lines::new(has_colour);
    let row = |record: &Record| {
        let cause = record.cause().filter(|_| record.phase != RunState::Succeeded);
        let unrecorded = (record.phase == RunState::Running)
            .then(|| now.duration_since(record.ended_at).unwrap_or_default());
        let cells = [
            unrecorded.map_or(since(record.ended_at, now), |_| "-".into()),
            record.run.clone(),
            record.job.clone(),
            short_command(record.command.as_deref().unwrap_or_default()),
            record.phase.name().into(),
            text::duration(record.time.total().saturating_add(unrecorded.unwrap_or_default())),
            record.restarts.to_string(),
            unrecorded.map_or(percent(record.goodput), |_| "-".into()),
            cause.and_then(|cause| cause.node.clone()).unwrap_or_default(),
            text::line(
                &cause.map(|it| it.without_node().headline()).or(why(record)).unwrap_or_default(),
                CELL_BYTES,
            ),
        ];
        (tone(record), cells)
    };
    if records.len() > 1 || chosen.is_none() {
        let headings =
            ["ENDED", "RUN", "JOB", "COMMAND", "RESULT", "RAN FOR", "RESTARTS", "GOODPUT", "NODE", "CAUSE"];
        lines.table(headings, &Vec::from_iter(records.iter().map(row)));
        lines.gap();
    }
    chosen.into_iter().for_each(|record| whole(&mut lines, record, now));
    lines.text
}

fn whole(lines: &mut Lines, record: &Record, now: SystemTime) {
    let Record { job, run, restarts, .. } = record;
    lines.add(tone(record), &sentence(record));
    let (size, goodput) = (text::counted(record.size, "machine"), goodput(&record.time));
    lines.add(Tone::Plain, &format!("Job {job} of {size}; restarts: {restarts} used; {goodput}"));
    let ended = if record.phase.is_verdict() { "ended" } else { "was last heard of" };
    let (began, end) = (timestamp(record.started_at), timestamp(record.ended_at));
    lines.add(
        Tone::Plain,
        &format!("Run {run} began at {began}, and {ended} at {end}, {}", since(record.ended_at, now)),
    );
    if let Some((command, folder)) = record.command.as_ref().zip(record.folder.as_ref()) {
        lines.add(Tone::Plain, &format!("In {folder}: {command}"));
    }
    steps(record).into_iter().for_each(|steps| lines.add(Tone::Plain, &format!("Reached {steps}")));
    let notes = record.findings.iter().map(|it| it.text.clone()).chain(record.remarks.clone());
    notes
        .chain(record.incidents.iter().map(incident))
        .for_each(|it| lines.add(Tone::Wary, &format!("! {it}")));
    let mut last_detail = "";
    for cause in record.causes() {
        let lasted = record.lasted(cause).map(|it| format!(" ran for {}", text::duration(it)));
        let when = cause.attempt.map_or("Outside any attempt".into(), |attempt| format!("Attempt {attempt}"));
        lines.gap();
        lines.add(Tone::Plain, &format!("{when}{}: {}", lasted.unwrap_or_default(), cause.headline()));
        if std::mem::replace(&mut last_detail, &cause.detail) == cause.detail && !cause.detail.is_empty() {
            lines.add(Tone::Faint, "  | the same as above");
        } else {
            cause.detail.lines().for_each(|line| lines.add(Tone::Plain, &format!("  | {line}")));
        }
        if !cause.hint.is_empty() {
            lines.add(Tone::Plain, &format!("  try: {}", cause.hint));
        }
    }
}

pub fn nodes(nodes: &[NodeReport], now: SystemTime, has_colour: bool) -> String {
    let mut lines = Lines::new(has_colour);
    let row = |it: &NodeReport| {
        let cells = [
            it.node.clone(),
            if it.suspect { "yes" } else { "no" }.into(),
            it.runs.to_string(),
            it.jobs.to_string(),
            it.faults.to_string(),
            it.stragglers.to_string(),
            it.bad_gpus.to_string(),
            it.reason.clone(),
            text::line(&format!("{}, {}: {}", since(it.last_at, now), it.last_job, it.last_text), CELL_BYTES),
        ];
        (if it.suspect { Tone::Bad } else { Tone::Plain }, cells)
    };
    let headings = ["NODE", "SUSPECT", "RUNS", "JOBS HIT", "FAULTS", "STRAGGLERS", "BAD GPUS", "WHY", "LAST"];
    lines.table(headings, &Vec::from_iter(nodes.iter().map(row)));
    let jobs = std::collections::BTreeSet::from_iter(nodes.iter().flat_map(|it| &it.jobs_failing_everywhere));
    if !jobs.is_empty() {
        let names = Vec::from_iter(jobs.into_iter().map(String::as_str)).join(", ");
        lines.gap();
        lines.add(
            Tone::Plain,
            &text::line(&format!("Not counted, as they fail wherever they run: {names}"), 1024),
        );
    }
    lines.text
}

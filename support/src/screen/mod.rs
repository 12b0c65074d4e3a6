//! A job's status, for people.

pub mod command;
pub mod history;
pub mod history_command;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nix::sys::signal::Signal;
use paceline_model::text::percent;
use paceline_model::{
    Failure, Feature, Gpu, JobStatus, MachineState, MachineStatus, Memory, Phase, ProcessStatus, Times, text,
};
use table::Lines;
pub use table::Tone;

const MACHINES_LISTED: usize = 8;
const PROCESSES_LISTED: usize = 16;
const DETAIL_LINES: usize = 12;

/// Whether it is training, and if not, what for.
pub fn sentence(status: &JobStatus) -> String {
    let (attempt, time) = (status.attempt, text::duration(status.phase_for));
    let awaited = text::numbered("machine", &status.waiting_for, status.waiting_for.len());
    let with_cause = |what: String, cause: Option<&Failure>| match cause {
        Some(cause) => format!("{what}: {}", cause.headline()),
        None => what,
    };
    let (age, cause) = (
        text::duration(status.time.total()),
        status.verdict.as_ref().and_then(|verdict| verdict.cause.as_ref()),
    );
    match status.phase {
        Phase::Succeeded => format!("Succeeded after {age}"),
        Phase::Cancelled => with_cause(format!("Cancelled after {age}"), cause),
        Phase::Failed => {
            let code = status.verdict.as_ref().map_or(1, |verdict| verdict.exit_code);
            with_cause(format!("Failed with exit code {code} after {age}"), cause)
        }
        Phase::Waiting if status.coordinator_error.is_some() => format!("Waiting {time} for the coordinator"),
        Phase::Waiting if status.waiting_for.is_empty() => format!("Pausing before attempt {attempt}"),
        Phase::Waiting => format!("Waiting {time} for {awaited}"),
        Phase::Stopping if status.waiting_for.is_empty() => format!("Attempt {attempt} stopping for {time}"),
        Phase::Stopping => format!("Attempt {attempt} stopping for {time}; waiting for {awaited}"),
        Phase::Running => match (&status.stall, status.progress_age) {
            (Some(stall), _) => format!("Attempt {attempt} seems hung after {time}; {}", stall.summary),
            (None, Some(age)) => format!("Attempt {attempt} running for {time}; last progress {}", ago(age)),
            (None, None) => format!("Attempt {attempt} running for {time}; no progress yet"),
        },
    }
}

/// "goodput 93% (waiting 5s, starting 1m, running 2h, recovering 3s)".
pub fn goodput(time: &Times) -> String {
    let parts = time.named().into_iter().filter(|(_, part)| !part.is_zero());
    let parts: Vec<_> = parts.map(|(name, part)| format!("{name} {}", text::duration(part))).collect();
    format!("goodput {} ({})", percent(time.goodput()), parts.join(", "))
}

fn ago(age: Duration) -> String {
    format!("{} ago", text::duration(Duration::from_secs(age.as_secs())))
}

fn space(used: Option<u64>, limit: Option<u64>) -> Option<String> {
    Some(Memory { used: used?, limit }.to_string())
}

pub fn tone(status: &JobStatus) -> Tone {
    match status.phase {
        _ if status.stall.is_some() || status.trouble.as_ref().is_some_and(|it| it.grave) => Tone::Bad,
        Phase::Running | Phase::Succeeded if status.trouble.is_some() => Tone::Wary,
        Phase::Running | Phase::Succeeded => Tone::Good,
        Phase::Waiting | Phase::Stopping | Phase::Cancelled => Tone::Wary,
        Phase::Failed => Tone::Bad,
    }
}

/// `focus` is the machine whose processes to show.
pub fn job(status: &JobStatus, focus: Option<u32>, has_colour: bool) -> String {
    let mut lines = Lines::new(has_colour);
    lines.add(tone(status), &sentence(status));
    let (job, size, used, left) =
        (&status.job, status.size_in_words(), status.restarts, status.restarts_left);
    lines.add(
        Tone::Plain,
        &format!("Job {job} of {size}; restarts: {used} used, {left} left; {}", goodput(&status.time)),
    );
    status.steps_in_words().into_iter().for_each(|steps| lines.add(Tone::Plain, &format!("At {steps}")));
    status.checkpoint.iter().for_each(|it| lines.add(Tone::Plain, &format!("Last checkpoint: {it}")));
    status.findings.iter().for_each(|it| lines.add(Tone::Wary, &format!("! {}", it.text)));
    if let Some(error) = &status.coordinator_error {
        lines.add(
            Tone::Wary,
            &format!("Only this machine is shown, as the coordinator cannot be asked: {error}"),
        );
    }
    lines.gap();
    machines(&mut lines, status);
    if let Some(machine) = status.machines.iter().find(|machine| Some(machine.id) == focus) {
        one_machine(&mut lines, machine);
    }
    hook(&mut lines, &status.hook);
    attempts(&mut lines, status);
    lines.text
}

pub fn jobs(all: &[JobStatus], has_colour: bool) -> String {
    let mut lines = Lines::new(has_colour);
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|status| match tone(status) {
        Tone::Bad => 0,
        Tone::Wary => 1,
        _ => 2,
    });
    let row = |status: &&JobStatus| {
        let (size, restarts) = (status.size.to_string(), status.restarts.to_string());
        let trouble = status.trouble.as_ref().map(|it| format!("; {}", it.text)).unwrap_or_default();
        (
            tone(status),
            [status.job.clone(), size, restarts, percent(status.goodput), sentence(status) + &trouble],
        )
    };
    let training = all.iter().filter(|status| status.is_training()).count();
    lines.add(
        Tone::Plain,
        &format!("{}, of which {training} training", text::counted(all.len() as u64, "job")),
    );
    lines.gap();
    lines.table(["JOB", "MACHINES", "RESTARTS", "GOODPUT", "STATUS"], &Vec::from_iter(all.iter().map(row)));
    lines.text
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut lines = Lines::new(false);
    lines.table(headings, &Vec::from_iter(rows.map(|row| (Tone::Plain, row))));
    lines.text
}

/// Unhealthy machines come first, and what does not fit is folded by what it has in common.
fn machines(lines: &mut Lines, status: &JobStatus) {
    let healthy = status.machines.iter().filter(|machine| !status.needs_attention(machine));
    let is_small = status.machines.len() <= MACHINES_LISTED;
    let (mut rows, mut folded) = (Vec::new(), Vec::<(String, Tone, Vec<u32>)>::new());
    for machine in status.unhealthy().into_iter().chain(healthy) {
        let tone = match machine.state {
            MachineState::Lost => Tone::Bad,
            _ if status.needs_attention(machine) => Tone::Wary,
            _ => Tone::Plain,
        };
        // There is nothing to say of a missing one but its number.
        if is_small
            || (tone != Tone::Plain && machine.state != MachineState::Missing && rows.len() < MACHINES_LISTED)
        {
            rows.push((tone, machine_row(machine)));
            continue;
        }
        let gravest = machine.concerns.first().map(|concern| format!(", {}", concern.kind.in_general()));
        let label = format!("{}{}", machine.state.name(), gravest.unwrap_or_default());
        match folded.iter_mut().find(|(other, ..)| *other == label) {
            Some((.., ids)) => ids.push(machine.id),
            None => folded.push((label, tone, vec![machine.id])),
        }
    }
    lines.table(["MACHINE", "STATE", "NODE", "ADDRESS", "MEMORY", "GPUS", "PROGRESS", "LOOK AT"], &rows);
    for (label, tone, mut ids) in folded {
        ids.sort_unstable();
        lines.add(tone, &format!("{} {label}: {}", ids.len(), text::numbered("machine", &ids, ids.len())));
    }
}

fn machine_row(machine: &MachineStatus) -> [String; 8] {
    let concerns: Vec<_> = machine.concerns.iter().map(|concern| &*concern.text).collect();
    [
        machine
            .slot
            .filter(|slot| *slot != machine.id)
            .map_or(machine.id.to_string(), |slot| format!("{} (slot {slot})", machine.id)),
        machine.state.name().into(),
        machine.node.clone().unwrap_or_default(),
        machine.address.map(|address| address.to_string()).unwrap_or_default(),
        space(machine.memory_used_bytes, machine.memory_limit_bytes).unwrap_or_default(),
        machine.gpu_utilization_percent.map(|busy| format!("{busy}% busy")).unwrap_or_default(),
        machine
            .fetched
            .map(|fetched| fetched.to_string())
            .or(machine.progress_age.map(ago))
            .unwrap_or_default(),
        concerns.join("; "),
    ]
}

/// A machine's readings and processes.
pub fn machine(machine: &MachineStatus) -> String {
    let mut lines = Lines::new(false);
    one_machine(&mut lines, machine);
    lines.text.trim().into()
}

fn one_machine(lines: &mut Lines, machine: &MachineStatus) {
    let facts = [
        Some(machine.state.name().into()),
        machine.fetched.map(|fetched| fetched.to_string()),
        machine.address.map(|address| address.to_string()),
        machine.node.as_ref().map(|node| format!("node {node}")),
        space(machine.memory_used_bytes, machine.memory_limit_bytes).map(|memory| format!("memory {memory}")),
        space(machine.shm_used_bytes, machine.shm_size_bytes).map(|shm| format!("/dev/shm {shm}")),
        machine.cpu_throttled.map(|share| format!("CPU throttled {}", percent(share))),
    ];
    let samples = machine.samples.in_words().map(|(label, value)| format!("{label} {value}"));
    let facts = Vec::from_iter(facts.into_iter().flatten().chain(samples));
    lines.gap();
    lines.add(Tone::Plain, &format!("Machine {}: {}", machine.id, facts.join("; ")));
    machine.concerns.iter().for_each(|concern| lines.add(Tone::Wary, &format!("! {}", concern.text)));
    let samples = machine.processes.iter().flat_map(|process| process.samples.in_words());
    let labels = BTreeSet::from_iter(samples.map(|(label, _)| label));
    let mut rows = Vec::from_iter(machine.processes.iter().map(|process| process_row(process, &labels)));
    rows.sort_by_key(|(tone, _)| *tone == Tone::Plain);
    let more = rows.split_off(rows.len().min(PROCESSES_LISTED)).len();
    let headings = ["role", "rank", "pid", "state", "cpu", "memory"]
        .into_iter()
        .chain(labels.iter().map(String::as_str));
    lines.table(headings.chain(["last output"]).map(str::to_uppercase), &rows);
    if more > 0 {
        lines.add(Tone::Plain, &format!("and {more} more, which --json lists"));
    }
    if !machine.gpus.is_empty() && !rows.is_empty() {
        lines.gap();
    }
    lines.table(
        ["GPU", "BUSY", "MEMORY", "UNCORRECTED ERRORS", "THROTTLING"],
        &Vec::from_iter(machine.gpus.iter().map(gpu_row)),
    );
}

/// With a cell for each of the `labels` of samples.
fn process_row(process: &ProcessStatus, labels: &BTreeSet<String>) -> (Tone, Vec<String>) {
    let signal = process.signal.map(|number| {
        Signal::try_from(i32::from(number)).map_or(format!("signal {number}"), |signal| signal.to_string())
    });
    let (tone, state) = match (process.exit_code, signal, &process.condition, process.listening) {
        (Some(code), ..) => (if code == 0 { Tone::Plain } else { Tone::Bad }, format!("exit {code}")),
        (_, Some(signal), ..) => (Tone::Bad, signal),
        (.., Some(condition), _) => (Tone::Wary, condition.clone()),
        (.., Some(false)) => (Tone::Wary, "not listening".into()),
        (.., Some(true)) => (Tone::Plain, "listening".into()),
        _ => (Tone::Plain, process.state.clone()),
    };
    let row = [
        process.role.clone(),
        process.rank.to_string(),
        process.pid.to_string(),
        state,
        process.cpu_cores.map_or("-".into(), percent),
        process.memory_bytes.map_or("-".into(), text::bytes),
    ];
    let mut samples = BTreeMap::from_iter(process.samples.in_words());
    let samples = labels.iter().map(|label| samples.remove(label).unwrap_or("-".into()));
    let output =
        process.output_age.map_or("none".into(), |age| format!("{}: {}", ago(age), process.last_line));
    (tone, row.into_iter().chain(samples).chain([output]).collect())
}

fn gpu_row(gpu: &Gpu) -> (Tone, [String; 5]) {
    let row = [
        gpu.index.to_string(),
        gpu.utilization_percent.map(|busy| format!("{busy}%")).unwrap_or_default(),
        space(gpu.memory_used_bytes, gpu.memory_total_bytes).unwrap_or_default(),
        gpu.uncorrected_errors.map(|errors| errors.to_string()).unwrap_or_default(),
        gpu.throttling.map(|reason| reason.name().replace('_', " ")).unwrap_or_default(),
    ];
    (if gpu.uncorrected_errors > Some(0) { Tone::Bad } else { Tone::Plain }, row)
}

fn hook(lines: &mut Lines, features: &[Feature]) {
    let on = Vec::from_iter(features.iter().filter(|it| it.why_off.is_none()).map(|it| &*it.name));
    if !features.is_empty() {
        lines.gap();
    }
    if !on.is_empty() {
        lines.add(Tone::Plain, &format!("The Python hook can {}", on.join(", ")));
    }
    for Feature { name, why_off } in features {
        why_off.iter().for_each(|why| lines.add(Tone::Faint, &format!("The hook does not {name}: {why}")));
    }
}

fn attempts(lines: &mut Lines, status: &JobStatus) {
    let lasted: BTreeMap<_, _> = status
        .attempts
        .iter()
        .filter_map(|span| Some((span.attempt, span.ended?.saturating_sub(span.started))))
        .collect();
    let row = |failure: &Failure| {
        let lasted =
            failure.attempt.map(|attempt| text::duration(*lasted.get(&attempt).unwrap_or(&failure.after)));
        let attempt = failure.attempt.map_or("-".into(), |attempt| attempt.to_string());
        (Tone::Plain, [attempt, lasted.unwrap_or_default(), failure.headline()])
    };
    if !status.failures.is_empty() {
        lines.gap();
        lines.table(["ATTEMPT", "RAN FOR", "ENDED BY"], &Vec::from_iter(status.failures.iter().map(row)));
    }
    let Some(latest) = status.stall.as_ref().or(status.failures.last()) else { return };
    if status.stall.is_some() {
        lines.gap();
        lines.add(Tone::Faint, "STACKS");
    }
    // The most suspect stack comes first, and the point of a traceback last.
    let detail: Vec<_> = latest.detail.lines().collect();
    let left_out = detail.len().saturating_sub(DETAIL_LINES);
    let skipped = if latest.kind == paceline_model::FailureKind::Hang { 0 } else { left_out };
    detail
        .iter()
        .skip(skipped)
        .take(DETAIL_LINES)
        .for_each(|line| lines.add(Tone::Plain, &format!("  | {line}")));
    if left_out > 0 {
        lines.add(Tone::Faint, &format!("  {left_out} more lines are in --json"));
    }
    if !latest.hint.is_empty() {
        lines.add(Tone::Plain, &format!("  try: {}", latest.hint));
    }
}

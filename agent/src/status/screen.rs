//! The status, for people.

use std::fmt::Write;

use paceline_proto::{JobStatus, MachineStatus, Phase, ProcessStatus, text};

const MACHINES_SHOWN: usize = 16;

pub(super) fn render(status: &JobStatus) -> String {
    let mut screen = format!("{}\n", sentence(status));
    let _ = writeln!(
        screen,
        "Job {}; restarts: {} used, {} left",
        status.job, status.restarts, status.restarts_left
    );
    if let Some(error) = &status.coordinator_error {
        let _ = writeln!(screen, "Only this machine is shown, as the coordinator cannot be asked: {error}");
    }

    let mut machines: Vec<&MachineStatus> = status.machines.iter().collect();
    machines.sort_by_key(|machine| (machine.state, machine.id));
    let _ = writeln!(screen, "\n{:<8} {:<10} {:<16} PROCESSES", "MACHINE", "STATE", "ADDRESS");
    for machine in machines.iter().take(MACHINES_SHOWN) {
        let address = machine.address.map_or("-".into(), |address| address.to_string());
        let processes = machine.processes.iter().map(process).collect::<Vec<_>>().join(", ");
        let row = format!("{:<8} {:<10} {address:<16} {processes}", machine.id, machine.state.name());
        let _ = writeln!(screen, "{}", row.trim_end());
    }
    for rest in machines.get(MACHINES_SHOWN..).unwrap_or_default().chunk_by(|a, b| a.state == b.state) {
        let ids: Vec<u32> = rest.iter().map(|machine| machine.id).collect();
        let state = rest.first().map_or("", |machine| machine.state.name());
        let _ = writeln!(screen, "{state}: {}", text::numbered("machine", &ids, ids.len()));
    }

    for failure in &status.failures {
        let when = failure.attempt.map_or("Before the start".into(), |attempt| format!("Attempt {attempt}"));
        let _ = write!(screen, "\n{when}: {failure}");
    }
    // Parts of this came from another machine.
    text::block(&screen, usize::MAX)
}

fn sentence(status: &JobStatus) -> String {
    let (attempt, time) = (status.attempt, text::duration(status.phase_for));
    let awaited = text::numbered("machine", &status.waiting_for, status.waiting_for.len());
    match (status.phase, &status.verdict) {
        (_, Some(verdict)) => format!("Finished with exit code {}: {}", verdict.exit_code, verdict.reason),
        (Phase::Waiting, _) if status.coordinator_error.is_some() => {
            format!("Waiting {time} for the coordinator")
        }
        (Phase::Waiting, _) if status.waiting_for.is_empty() => format!("Pausing before attempt {attempt}"),
        (Phase::Waiting, _) => format!("Waiting {time} for {awaited}"),
        (Phase::Stopping, _) if !status.waiting_for.is_empty() => {
            format!("Attempt {attempt} stopping for {time}; waiting for {awaited}")
        }
        (phase, _) => format!("Attempt {attempt} {} for {time}", phase.name()),
    }
}

fn process(process: &ProcessStatus) -> String {
    let state = match (process.exit_code, process.signal) {
        (Some(code), _) => format!("exit {code}"),
        (None, Some(signal)) => crate::sys::signal_name(signal),
        (None, None) => format!("pid {}", process.pid),
    };
    format!("{} {} ({state})", process.role, process.rank)
}

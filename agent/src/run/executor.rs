//! What an attempt is on this machine: processes of ours, or variables for somebody else's.

use std::path::Path;
use std::time::Instant;

use futures_util::future::LocalBoxFuture;
use paceline_core::lifecycle::Event;
use paceline_model::{Assignment, Readings, RunId, text};
use paceline_plan::process::{Plan, Role};
use paceline_process::supervisor::Supervisor;

/// Something under way that the lifecycle waits for.
pub(super) type Pending = LocalBoxFuture<'static, Event>;

pub(super) struct Attempt<'a> {
    pub plan: &'a Plan,
    pub assignment: &'a Assignment,
    pub machine: u32,
    pub run: RunId,
    /// What the hook needs to name its records of saves.
    pub saves: String,
}

/// Every executor has a supervisor at hand, since each runs the user's set-up.
pub(super) trait Executor {
    /// For the generated files.
    fn folder<'a>(&'a self, supervisor: &'a Supervisor) -> &'a Path;

    fn start(&mut self, supervisor: &mut Supervisor, attempt: Attempt) -> Option<Pending>;

    fn stop(
        &mut self,
        supervisor: &mut Supervisor,
        deadline: Instant,
        keep_services: bool,
    ) -> Option<Pending>;

    /// The processes and their progress.
    fn readings(&self, supervisor: &Supervisor) -> Readings;

    /// Whether the next attempt may have another port for its store.
    fn renews_port(&self) -> bool;

    /// Whether there are processes of ours, whose logs are kept and whose time is summed up at the end.
    fn has_processes(&self) -> bool;

    /// What to print on success, in place of the verdict.
    fn take_result(&mut self) -> Option<String>;
}

pub(super) struct Processes;

impl Executor for Processes {
    fn folder<'a>(&'a self, supervisor: &'a Supervisor) -> &'a Path {
        supervisor.folder()
    }

    fn start(
        &mut self,
        supervisor: &mut Supervisor,
        Attempt { plan, assignment, machine, run, saves }: Attempt,
    ) -> Option<Pending> {
        let Assignment { attempt, slot, machines, address, .. } = assignment;
        let moved = if machine == *slot { String::new() } else { format!(", in slot {slot}") };
        tracing::info!(
            "attempt {attempt} starts on machine {machine}{moved} of {machines}, at {address}: {}",
            roles(plan)
        );
        supervisor.start(plan, *attempt, machine, run, &saves);
        None
    }

    fn stop(
        &mut self,
        supervisor: &mut Supervisor,
        deadline: Instant,
        keep_services: bool,
    ) -> Option<Pending> {
        supervisor.stop(deadline, keep_services);
        None
    }

    fn readings(&self, supervisor: &Supervisor) -> Readings {
        supervisor.readings()
    }

    fn renews_port(&self) -> bool {
        true
    }

    fn has_processes(&self) -> bool {
        true
    }

    fn take_result(&mut self) -> Option<String> {
        None
    }
}

/// "server ranks 2 and 3; trainer rank 1".
fn roles(plan: &Plan) -> String {
    let roles = plan.processes.chunk_by(|a, b| a.role == b.role).map(|group| {
        let ranks: Vec<u32> = group.iter().map(|process| process.rank).collect();
        let role = group.first().map_or(Role::Trainer, |process| process.role).name();
        format!("{role} {}", text::numbered("rank", &ranks, ranks.len()))
    });
    roles.collect::<Vec<_>>().join("; ")
}

//! Starting an attempt's processes, or one command.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Instant, SystemTime};

use paceline_proto::{Failure, FailureKind, exit_code};
use paceline_support::settings::Env;

use super::child::{Child, Python};
use super::{Attempt, Supervisor, Task};
use crate::framework::{self, Launch, Plan, ProcessPlan, Role, Variables};
use crate::host::cgroup::Cgroup;
use crate::host::shm;
use crate::lifecycle::Event;
use crate::output::Tap;

impl Supervisor {
    /// Runs a user's shell command, which ends in [`Event::Prepared`].
    pub(crate) fn run_command(&mut self, option: &'static str, command: &str, variables: Variables) {
        self.begin(Task::Command(option));
        let command = framework::shell(command).iter().map(|argument| variables.expand(argument)).collect();
        let process = ProcessPlan { role: Role::Service(option), rank: 0, command, variables };
        if let Err(cause) = self.spawn(&process, &format!("[{option}] ")) {
            self.task = None;
            self.events.push(Event::Prepared(Some(*cause)));
        }
    }

    pub(crate) fn start(&mut self, plan: &Plan, launch: &Launch, graph: Option<String>) {
        let number = launch.assignment.attempt;
        self.machine = Some(launch.assignment.slot);
        self.progress.last.set(None);
        self.begin(Task::Attempt(Attempt {
            number,
            leftovers: shm::Leftovers::begin(graph),
            heartbeat_file: launch.heartbeat_file(),
            heartbeat_touched: SystemTime::UNIX_EPOCH,
            trainers_gone: false,
        }));
        let written = write_files(plan, launch).map_err(|error| {
            let summary = format!("cannot write to {}: {error}", launch.folder.display());
            Failure::new(FailureKind::Check, self.machine, summary)
                .with_hint("set --state-dir to a folder with free space")
                .into()
        });
        let started = written.and_then(|()| {
            plan.processes.iter().try_for_each(|process| {
                let spawned = self.spawn(process, &format!("[{} {}] ", process.role.name(), process.rank));
                spawned.map_err(|cause| {
                    Box::new(Failure {
                        role: Some(process.role.name().into()),
                        rank: Some(process.rank),
                        ..*cause
                    })
                })
            })
        });
        match started {
            Ok(()) if self.trainers().next().is_none() => self.trainers_gone(true),
            Ok(()) => {}
            Err(cause) => self.events.push(Event::Failed(cause.during(number, self.started.elapsed()))),
        }
    }

    fn begin(&mut self, task: Task) {
        // Whatever is running now was left by a user's command, on purpose.
        let survivors = self.census();
        self.kept.extend(survivors.iter().map(|member| member.process.identity()));
        let taps = self.children.drain(..).map(|child| child.tap);
        self.kept_taps.extend(taps.filter(|_| !survivors.is_empty()));
        (self.task, self.started) = (Some(task), Instant::now());
        self.oom_kills_before = self.cgroup.as_ref().and_then(Cgroup::oom_kills);
    }

    fn spawn(&mut self, process: &ProcessPlan, line_tag: &str) -> Result<(), Box<Failure>> {
        self.spawned += 1;
        let is_attempt = matches!(self.task, Some(Task::Attempt(_)));
        let mut env = process.variables.over(&self.config.workload.env);
        if let Some(hook) = self.hook.as_ref().filter(|_| is_attempt) {
            hook.add_to(&mut env, self.spawned);
        }
        // The set-up may be what makes the folder.
        let workdir =
            self.config.workload.workdir.as_deref().filter(|workdir| is_attempt || workdir.is_dir());
        let progress = Some(&self.progress).filter(|_| process.role == Role::Trainer);
        let spawned = self.spawner.spawn(&mut command(&process.command, env, workdir));
        let tapped = spawned.and_then(|mut child| {
            Ok((child.id(), Tap::attach(&mut child, line_tag, &self.console, progress)?))
        });
        let (pid, tap) = tapped.map_err(|error| cannot_start(self.machine, &process.command, &error))?;
        self.children.push(Child {
            role: process.role,
            rank: process.rank,
            pid,
            tag: self.spawned,
            exit: None,
            tap,
            error_file: process.variables.get("TORCHELASTIC_ERROR_FILE").map(PathBuf::from),
            python: Python::default(),
        });
        Ok(())
    }
}

fn command(arguments: &[OsString], mut env: Env, workdir: Option<&Path>) -> Command {
    let mut command = Command::new(arguments.first().cloned().unwrap_or_default());
    if let Some(workdir) = workdir {
        command.current_dir(workdir);
        env.set("PWD", workdir);
    }
    command
        .args(arguments.iter().skip(1))
        .env_clear()
        .envs(env.iter())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn write_files(plan: &Plan, launch: &Launch) -> io::Result<()> {
    let _ = fs::remove_dir_all(launch.folder);
    fs::create_dir_all(launch.folder)?;
    // Dated long ago, so that a touch within the clock's first tick still shows.
    fs::File::create(launch.heartbeat_file())?.set_modified(SystemTime::UNIX_EPOCH)?;
    plan.files.iter().try_for_each(|(path, text)| fs::write(path, text))
}

fn cannot_start(machine: Option<u32>, command: &[OsString], error: &io::Error) -> Box<Failure> {
    let summary = format!("cannot start {}: {error}", command.first().cloned().unwrap_or_default().display());
    let cause = |kind, code| Failure { exit_code: code, ..Failure::new(kind, machine, &summary) };
    Box::new(match error.kind() {
        io::ErrorKind::NotFound => cause(FailureKind::CannotRun, Some(exit_code::NOT_FOUND))
            .with_hint("if the file is there, check the interpreter in its #! line, and that its lines do not end in CRLF"),
        // The machine is short of memory or processes, which may pass.
        io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock => cause(FailureKind::Exited, None),
        _ => cause(FailureKind::CannotRun, Some(exit_code::CANNOT_RUN)),
    })
}

//! Starting an attempt's processes, or one command.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Instant, SystemTime};

use paceline_proto::{Assignment, Failure, FailureKind, exit_code};
use paceline_support::settings::Env;

use super::child::{Child, Python, SHORTEST_LINGER};
use super::hook::Hook;
use super::{Attempt, Supervisor, Task};
use crate::framework::{self, Destination, HEARTBEAT_FILE, Plan, ProcessPlan, Role, Variables};
use crate::host::cgroup::Cgroup;
use crate::host::shm;
use crate::lifecycle::Event;
use crate::output::Tap;

impl Supervisor {
    /// Runs a user's shell command, which ends in [`Event::Prepared`].
    pub(crate) fn run_command(&mut self, option: &'static str, command: &str, variables: Variables) {
        self.begin(Task::Command(option));
        let command = framework::shell(command).iter().map(|argument| variables.expand(argument)).collect();
        let process = ProcessPlan::new(Role::Service(option), 0, command, variables);
        let process = ProcessPlan { output: Destination::tagged(format!("[{option}] ")), ..process };
        if let Err(cause) = self.spawn(&process) {
            self.task = None;
            self.events.push(Event::Prepared(Some(*cause)));
        }
    }

    pub(crate) fn start(&mut self, plan: &Plan, assignment: &Assignment, graph: Option<String>) {
        let number = assignment.attempt;
        self.machine = Some(assignment.slot);
        self.progress.last.set(None);
        self.begin(Task::Attempt(Attempt {
            number,
            leftovers: shm::Leftovers::begin(graph),
            heartbeat_touched: SystemTime::UNIX_EPOCH,
            trainers_done_at: None,
            trainers_gone: false,
        }));
        let written = self.write_files(plan).map_err(|error| {
            let summary = format!("cannot write the attempt's files: {error}");
            Failure::new(FailureKind::Check, self.machine, summary)
                .with_hint("check the free space of the state folder, and of any log folder")
                .into()
        });
        let started = written.and_then(|()| {
            plan.processes.iter().try_for_each(|process| {
                let spawned = self.spawn(process);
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

    fn write_files(&mut self, plan: &Plan) -> io::Result<()> {
        let _ = fs::remove_dir_all(&self.folder);
        for folder in [&self.folder].into_iter().chain(&plan.folders) {
            fs::create_dir_all(folder)
                .map_err(|error| io::Error::other(format!("{}: {error}", folder.display())))?;
        }
        self.hook.as_mut().map(Hook::repair).transpose()?;
        // Dated long ago, so that a touch within the clock's first tick still shows.
        fs::File::create(self.folder.join(HEARTBEAT_FILE))?.set_modified(SystemTime::UNIX_EPOCH)?;
        plan.files.iter().try_for_each(|(path, text)| fs::write(path, text))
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

    fn spawn(&mut self, process: &ProcessPlan) -> Result<(), Box<Failure>> {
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
            Ok((child.id(), Tap::attach(&mut child, &process.output, &self.console, progress)?))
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
            linger: if process.hangs_at_exit {
                SHORTEST_LINGER
            } else {
                self.config.restart_grace.max(SHORTEST_LINGER)
            },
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

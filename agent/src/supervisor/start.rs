//! Starting an attempt's processes, or one command.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use paceline_core::lifecycle::Event;
use paceline_model::{Failure, FailureKind, RunId, exit_code};
use paceline_plan::process::{Destination, Plan, ProcessPlan, Role, Variables};
use paceline_plan::settings::Env;

use super::child::{Child, FILE_PATIENCE, Python, SHORTEST_LINGER};
use super::hook::Hook;
use super::sampler::Subjects;
use super::{Attempt, Supervisor, Task};
use crate::host::cgroup::Cgroup;
use crate::host::{patience, shm};
use crate::output::{RankLog, Source, Tap, Wiring};
use crate::sys::Spawned;

impl Supervisor {
    /// Runs a user's shell command, which ends in [`Event::Prepared`].
    pub(crate) fn run_command(
        &mut self,
        option: &'static str,
        command: &str,
        variables: Variables,
        timeout: Option<Duration>,
    ) {
        self.begin(Task::Command { option, timeout });
        let command = paceline_plan::workload::shell(command)
            .iter()
            .map(|argument| variables.expand(argument))
            .collect();
        let process = ProcessPlan::new(Role::Service(option), 0, command, variables);
        let process = ProcessPlan { output: Destination::tagged(format!("[{option}] ")), ..process };
        if let Err(cause) = self.spawn(&process, None) {
            self.task = None;
            self.events.push(Event::Prepared(Some(*cause)));
        }
    }

    pub(crate) fn start(&mut self, plan: &Plan, number: u32, machine: u32, run: RunId) {
        self.machine = Some(machine);
        self.progress.span.set(None);
        self.begin(Task::Attempt(Attempt {
            number,
            logs: self.logs.join(format!("{run}/attempt-{number}")),
            leftovers: Arc::new(shm::Leftovers::begin(&plan.shm_names)),
            heartbeat_touched: SystemTime::UNIX_EPOCH,
            heartbeat_files: plan.processes.iter().filter_map(ProcessPlan::heartbeat_file).collect(),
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
            plan.processes.iter().enumerate().try_for_each(|(place, process)| {
                let warm = self.pool.hand_over(place, process);
                let spawned = self.spawn(process, warm);
                spawned.map_err(|cause| {
                    Box::new(Failure {
                        role: Some(process.role.name().into()),
                        rank: Some(process.rank),
                        ..*cause
                    })
                })
            })
        });
        if !self.config.warm.is_empty() {
            self.pool.refill_for(plan, Instant::now());
        }
        self.tell_sampler();
        match started {
            Ok(()) if self.trainers().next().is_none() => self.trainers_gone(true),
            Ok(()) => {}
            Err(cause) => self.events.push(Event::Failed(cause.during(number, self.started.elapsed()))),
        }
    }

    pub(super) fn tell_sampler(&self) {
        if let Some(Task::Attempt(attempt)) = &self.task {
            let children = self.children.iter().map(|child| (child.pid, child.port));
            let children = children.chain(self.pool.sessions().map(|pid| (pid, None))).collect();
            self.sampler.watch(Some(Subjects { children, leftovers: attempt.leftovers.clone() }));
        }
    }

    fn write_files(&mut self, plan: &Plan) -> io::Result<()> {
        let _ = fs::remove_dir_all(&self.folder);
        make_folder(&self.folder)?;
        if !plan.folders.is_empty() {
            let folders = plan.folders.clone();
            patience::within(FILE_PATIENCE, move || folders.iter().try_for_each(make_folder)).transpose()?;
        }
        self.hook.as_mut().map(Hook::repair).transpose()?;
        // Dated long ago, so that a touch within the clock's first tick still shows.
        for file in plan.processes.iter().filter_map(ProcessPlan::heartbeat_file) {
            fs::File::create(file)?.set_modified(SystemTime::UNIX_EPOCH)?;
        }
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

    /// With the tag that names the process to the hook.
    pub(super) fn environment(
        &mut self,
        process: &ProcessPlan,
        is_hooked: bool,
        workdir: Option<&Path>,
    ) -> (Env, u64) {
        self.spawned += 1;
        let mut env = process.variables.over(&self.config.workload.env);
        if let Some(hook) = self.hook.as_ref().filter(|_| is_hooked) {
            hook.add_to(&mut env, self.spawned);
        }
        workdir.into_iter().for_each(|workdir| env.set("PWD", workdir));
        (env, self.spawned)
    }

    fn start_cold(&mut self, process: &ProcessPlan) -> io::Result<(Spawned, u64)> {
        let (config, is_attempt) = (self.config.clone(), matches!(self.task, Some(Task::Attempt(_))));
        // The set-up may be what makes the folder.
        let is_there =
            |folder: PathBuf| patience::within(FILE_PATIENCE, move || folder.is_dir()) != Some(false);
        let workdir =
            config.workload.workdir.as_deref().filter(|workdir| is_attempt || is_there(workdir.into()));
        let (env, tag) = self.environment(process, is_attempt, workdir);
        Ok((self.spawner.spawn(&process.command, &env, workdir, None)?, tag))
    }

    fn spawn(&mut self, process: &ProcessPlan, warm: Option<(Spawned, u64)>) -> Result<(), Box<Failure>> {
        let program = process.command.first().cloned().unwrap_or_default();
        let spawned = warm.map_or_else(|| self.start_cold(process), Ok).and_then(
            |(Spawned { pid, output, start }, tag)| {
                Ok((pid, start, tag, Tap::attach(output, &self.console, self.wiring(process))?))
            },
        );
        let (pid, start, tag, tap) = spawned.map_err(|error| cannot_start(self.machine, &program, &error))?;
        self.children.push(Child {
            role: process.role,
            rank: process.rank,
            pid,
            program,
            start,
            start_error: None,
            port: process.port,
            tag,
            exit: None,
            tap,
            error_file: process.error_file(),
            python: Python::default(),
            linger: if process.hangs_at_exit {
                SHORTEST_LINGER
            } else {
                self.config.restart_grace.max(SHORTEST_LINGER)
            },
        });
        Ok(())
    }

    fn wiring<'a>(&'a self, process: &'a ProcessPlan) -> Wiring<'a> {
        let attempt = if let Some(Task::Attempt(attempt)) = &self.task { Some(attempt) } else { None };
        let (settings, role, rank) = (&self.config.logs, process.role.name(), process.rank);
        let rank_log = attempt.zip(settings.size).map(|(Attempt { number, logs, .. }, size)| {
            let log = RankLog { attempt: *number, role, rank, size, is_temporary: settings.folder.is_none() };
            (logs.join(format!("{role}-{rank}.log")), log)
        });
        let place = attempt.map(|attempt| (attempt.number, rank));
        Wiring {
            source: Source {
                job: &self.config.identity.job,
                machine: self.machine,
                role,
                attempt_and_rank: place,
            },
            destinations: &process.output,
            settings,
            rank_log,
            progress: Some(&self.progress).filter(|_| process.role == Role::Trainer),
        }
    }
}

fn make_folder(folder: &PathBuf) -> io::Result<()> {
    fs::create_dir_all(folder).map_err(|error| io::Error::other(format!("{}: {error}", folder.display())))
}

pub(super) fn cannot_start(machine: Option<u32>, program: &OsStr, error: &io::Error) -> Box<Failure> {
    let summary = format!("cannot start {}: {error}", program.display());
    let cause = |kind, code| Failure { exit_code: code, ..Failure::new(kind, machine, &summary) };
    Box::new(match error.kind() {
        io::ErrorKind::NotFound => cause(FailureKind::CannotRun, Some(exit_code::NOT_FOUND))
            .with_hint("if the file is there, check the interpreter in its #! line, and that its lines do not end in CRLF"),
        // The machine is short of memory or processes, which may pass.
        io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock => cause(FailureKind::Exited, None),
        _ => cause(FailureKind::CannotRun, Some(exit_code::CANNOT_RUN)),
    })
}

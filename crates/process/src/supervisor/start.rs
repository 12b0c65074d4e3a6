//! Starting an attempt's processes, or one command.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use paceline_model::saving::SaveEvery;
use paceline_model::{Failure, FailureKind, RunId, exit_code};
use paceline_plan::logs::Source;
use paceline_plan::process::{Destination, Plan, ProcessPlan, Role, Variables};
use paceline_plan::workload;

use super::child::{Child, SHORTEST_LINGER};
use super::files::Written;
use super::pythons::Pythons;
use super::world::World;
use super::{Attempt, Event, Supervisor, Task, Waiting, hook};
use crate::host::cgroup::Cgroup;
use crate::host::shm;
use crate::output::{FailPattern, RankLog, Tap, Wiring};
use crate::sys::{Spawned, Tether, Workdir};
use crate::training::Progress;

impl Supervisor {
    /// Runs a user's shell command, which ends in [`Event::CommandEnded`].
    pub fn run_command(
        &mut self,
        option: &'static str,
        command: &str,
        variables: Variables,
        timeout: Option<Duration>,
    ) {
        self.begin(Task::Command { timeout });
        let command = workload::shell(command).iter().map(|argument| variables.expand(argument)).collect();
        let process = ProcessPlan::new(Role::Service(option), 0, command, variables);
        let process = ProcessPlan { output: Destination::tagged(format!("[{option}] ")), ..process };
        if let Err(cause) = self.add_child(&process, None) {
            self.task = None;
            self.tell(Event::CommandEnded(Some(*cause)));
        }
    }

    pub fn start(&mut self, plan: &Plan, number: u32, machine: u32, run: RunId, saves: &str) {
        let logs = self.config.logs.folder.clone().unwrap_or_else(|| self.files.state_dir.join("logs"));
        let here = plan.processes.iter().filter(|process| process.role == Role::Trainer).count() as u32;
        let world = plan.world_size.filter(|_| !self.config.is_independent);
        self.begin(Task::Attempt(Box::new(Attempt {
            number,
            logs: logs.join(format!("{run}/attempt-{number}")),
            leftovers: Arc::new(shm::Leftovers::begin(&plan.shm_names)),
            world: world.map(|size| World { here, elsewhere: size.saturating_sub(here) }),
            ..Attempt::default()
        })));
        (self.machine, self.progress) = (Some(machine), (self.started, Vec::new()));
        let mut plan = plan.clone();
        let mut own = Variables::default();
        own.set("PACELINE_RUN_ID", run);
        for process in &mut plan.processes {
            process.command.iter_mut().for_each(|word| *word = own.expand(word));
            process.variables.set("PACELINE_RUN_ID", run);
            if self.config.python_hook {
                process.variables.set("PACELINE_HOOK_SAVES", saves);
            }
        }
        self.write_files_for(Waiting::Attempt(plan));
    }

    pub(super) fn write_files_for(&mut self, waiting: Waiting) {
        let plan = if let Waiting::Attempt(plan) = &waiting { Some(plan) } else { None };
        let writing = self.files.write(self.hook.as_ref(), plan).boxed_local();
        self.writing = Some((waiting, writing));
    }

    pub(super) fn files_written(&mut self, written: Written) {
        let Some((waiting, _)) = self.writing.take() else { return };
        let written = written.map(|hook| self.hook = hook.or(self.hook.take()));
        match (waiting, written) {
            (Waiting::Attempt(plan), written) => self.launch(&plan, written),
            (Waiting::HookTest, Ok(())) => self.test_hook(),
            (Waiting::Interpreter, Ok(())) => self.park_next(),
            (_, Err(cause)) => {
                tracing::warn!("cannot park an interpreter: {}", cause.summary);
                self.pool.deadline = None;
            }
        }
    }

    fn launch(&mut self, plan: &Plan, written: Result<(), Box<Failure>>) {
        if let Some(news) = self.pool.news_of_start(plan).filter(|_| written.is_ok()) {
            tracing::info!("{news}");
        }
        let start = |(index, process): (usize, &ProcessPlan)| {
            let warm = self.pool.hand_over(index, process);
            let (role, rank) = (Some(process.role.name().into()), Some(process.rank));
            self.add_child(process, warm).map_err(|cause| Box::new(Failure { role, rank, ..*cause }))
        };
        let is_written = written.is_ok();
        let started = written.and_then(|()| plan.processes.iter().enumerate().try_for_each(start));
        if self.config.warm.is_some() {
            self.pool.follow(plan, Instant::now());
        }
        let (machine, after) = (self.machine, self.started.elapsed());
        let Some(attempt) = self.attempt_mut() else { return };
        attempt.can_succeed = started.is_ok();
        match started.map_err(|cause| Failure { machine, ..cause.during(attempt.number, after) }) {
            Ok(()) if self.trainers().next().is_none() => self.trainers_gone(true),
            Ok(()) => self.tell(Event::Started),
            Err(cause) if is_written => self.fail(Event::of(cause)),
            Err(cause) => self.fail(Event::Unfit(cause)),
        }
    }

    fn begin(&mut self, task: Task) {
        // Whatever is running now was left by a user's command, on purpose.
        let survivors = self.descendants();
        self.kept.extend(survivors.iter().map(|one| one.process.identity()));
        let taps = self.children.drain(..).map(|child| child.tap);
        self.kept_taps.extend(taps.filter(|_| !survivors.is_empty()));
        (self.task, self.started) = (Some(task), Instant::now());
        self.oom_kills_before = self.cgroup.as_ref().and_then(Cgroup::oom_kills);
    }

    /// With the tag that names the process to the hook. A parked interpreter gets a pipe for its `orders`.
    pub(super) fn spawn(
        &mut self,
        process: &ProcessPlan,
        is_command: bool,
        orders: Option<OwnedFd>,
    ) -> io::Result<(Spawned, u64)> {
        self.spawned += 1;
        let mut env = process.variables.over(&self.config.workload.env);
        if self.config.python_hook && !is_command {
            hook::add_to(&mut env, &self.files.state_dir, self.spawned);
        }
        if self.is_under_slurm() && !is_command {
            env.set("PACELINE_HOOK_SLURM", "1");
        }
        if self.attempt().and_then(|it| it.world).is_some_and(|world| world.here == 1 && world.elsewhere > 0)
        {
            env.set("PACELINE_HOOK_SPANS", "1");
        }
        if self.config.auto_resume && !is_command {
            env.set("PACELINE_HOOK_RESUME", "on");
        }
        if self.config.times_saves && !is_command {
            let saves_routinely = self.config.policy.save_every != SaveEvery::Off;
            env.set("PACELINE_HOOK_SAVE_EVERY", if saves_routinely { "on" } else { "off" });
        }
        if let Some(warm) = self.config.warm.as_ref().filter(|_| self.attempt().is_some() || orders.is_some())
        {
            // It is known by what stays the same from one attempt to the next.
            let local_rank = process.variables.get("LOCAL_RANK").unwrap_or("0");
            env.set("PACELINE_HOOK_IMPORTS", format!("imports-{}-{local_rank}", process.role.name()));
            if let Some(orders) = &orders {
                env.set("PACELINE_HOOK_PARK", format!("{} {}", orders.as_raw_fd(), warm.list()));
            }
        }
        // The set-up may be what makes the folder. Its shell corrects a PWD that is wrong.
        let workdir =
            self.config.workload.workdir.as_deref().map(|path| Workdir { path, is_needed: !is_command });
        workdir.into_iter().for_each(|workdir| env.set("PWD", workdir.path));
        Ok((self.spawner.spawn(&process.command, &env, workdir, orders)?, self.spawned))
    }

    fn add_child(&mut self, process: &ProcessPlan, warm: Option<(Spawned, u64)>) -> Result<(), Box<Failure>> {
        let (program, machine) = (process.command.first().cloned().unwrap_or_default(), self.machine);
        let refused = |error| cannot_start(machine, &program, &error);
        let spawned = warm.map_or_else(|| self.spawn(process, self.attempt().is_none(), None), Ok);
        let (Spawned { pid, output, start }, tag) = spawned.map_err(refused)?;
        let pattern = &self.config.progress_pattern;
        let progress = process.heartbeat_file().map(|file| Arc::new(Progress::new(pattern.clone(), file)));
        let patterns = &self.config.fail_patterns;
        let fail_pattern = (process.role == Role::Trainer && !patterns.is_empty())
            .then(|| Rc::new(FailPattern::new(patterns.clone(), self.bad_output.clone())));
        let wiring = Wiring {
            source: Source {
                job: &self.config.identity.job,
                machine,
                role: process.role.name(),
                attempt_and_rank: self.attempt().map(|attempt| (attempt.number, process.rank)),
            },
            destinations: &process.output,
            settings: &self.config.logs,
            rank_log: self.rank_log(process),
            progress: progress.as_ref(),
            fail_pattern: fail_pattern.clone(),
        };
        let tap = Tap::attach(output, &self.console, wiring).map_err(refused)?;
        self.progress.1.extend(progress.clone());
        let linger = if process.hangs_at_exit { Duration::ZERO } else { self.config.restart_grace };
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
            exited_at: None,
            has_failed: false,
            tap,
            error_file: process.error_file(),
            progress,
            fail_pattern,
            pythons: Pythons::new(pid, process.rank),
            watched: Default::default(),
            // What a user's command leaves running is meant to stay.
            tethers: Vec::from_iter(self.attempt().and_then(|_| Tether::new(pid))),
            linger: linger.max(SHORTEST_LINGER),
        });
        Ok(())
    }

    fn rank_log(&self, process: &ProcessPlan) -> Option<(PathBuf, RankLog)> {
        let (attempt, size) = self.attempt().zip(self.config.logs.size)?;
        let (role, rank, is_temporary) =
            (process.role.name(), process.rank, self.config.logs.folder.is_none());
        let log = RankLog { attempt: attempt.number, role, rank, size, is_temporary };
        Some((attempt.logs.join(format!("{role}-{rank}.log")), log))
    }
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

//! Starts processes, judges their ends, and stops them with all their descendants.
//!
//! It knows trainers and services, and no framework by name.

mod census;
mod child;
mod diagnosis;
mod gpu_watch;
mod hook;
mod nested;
mod sampler;
mod stacks;
mod start;
mod stop;
mod teardown;
mod warm;

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use census::{Identity, Member};
use child::Child;
use diagnosis::Evidence;
use gpu_watch::GpuWatch;
use hook::{Hook, Message, News};
use paceline_core::lifecycle::Event;
use paceline_model::{
    Concern, ConcernKind, Failure, FailureKind, Health, Readings, Samples, Stack, limits, samples, text,
};
use paceline_plan::config::Config;
use paceline_plan::options::CHECK;
use paceline_plan::process::Role;
use sampler::Sampler;
use stop::Stop;
use warm::Pool;

use crate::host::cgroup::Cgroup;
use crate::host::{patience, processes, shm};
use crate::output::{Console, Progress, Tap};
use crate::sys::{self, Exit, Spawner};

/// For what a trainer that succeeded has left to finish its output, such as a `tee`.
const LAST_OUTPUT: Duration = Duration::from_secs(3);

/// What the children are there for.
enum Task {
    /// One command, under the name of its option.
    Command {
        option: &'static str,
        timeout: Option<Duration>,
    },
    Attempt(Attempt),
}

struct Attempt {
    number: u32,
    /// For its processes' log files.
    logs: PathBuf,
    leftovers: Arc<shm::Leftovers>,
    heartbeat_touched: SystemTime,
    heartbeat_files: Vec<PathBuf>,
    /// When the last trainer exited 0.
    trainers_done_at: Option<Instant>,
    trainers_gone: bool,
}

pub(crate) struct Supervisor {
    config: Rc<Config>,
    console: Console,
    spawner: Spawner,
    /// Emptied for each attempt.
    folder: PathBuf,
    hook: Option<Hook>,
    logs: PathBuf,
    cgroup: Option<Cgroup>,
    sampler: Sampler,
    gpu_watch: GpuWatch,
    progress: Rc<Progress>,
    machine: Option<u32>,
    task: Option<Task>,
    started: Instant,
    oom_kills_before: Option<u64>,
    children: Vec<Child>,
    pool: Pool,
    spawned: u64,
    /// What the set-up left running, such as a mount's daemon. It lives as long as the agent.
    kept: HashSet<Identity>,
    /// Its output, which must still be read.
    kept_taps: Vec<Tap>,
    stop: Option<Stop>,
    events: Vec<Event>,
}

impl Supervisor {
    pub(crate) fn new(config: Rc<Config>, console: Console, state_dir: &Path) -> io::Result<Self> {
        let (cgroup, heartbeat) = (Cgroup::find(), limits::heartbeat_interval(config.lost_after));
        Ok(Self {
            logs: config.logs.folder.clone().unwrap_or_else(|| state_dir.join("logs")),
            sampler: Sampler::start(heartbeat, cgroup.clone())?,
            gpu_watch: GpuWatch::new(Instant::now(), heartbeat, config.workload.host.gpus.visible > 0),
            hook: config.python_hook.then(|| Hook::install(state_dir)).transpose()?,
            progress: Progress { pattern: config.progress_pattern.clone(), ..Progress::default() }.into(),
            machine: config.identity.machine,
            config,
            console,
            spawner: Spawner::new(),
            folder: state_dir.join("attempt"),
            cgroup,
            task: None,
            started: Instant::now(),
            oom_kills_before: None,
            children: Vec::new(),
            pool: Pool::default(),
            spawned: 0,
            kept: HashSet::new(),
            kept_taps: Vec::new(),
            stop: None,
            events: Vec::new(),
        })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// Resolves when a Python process has something to say. Then call [`Self::poll`].
    pub(crate) async fn hook_spoke(&self) {
        match &self.hook {
            Some(hook) => hook.readable().await,
            None => std::future::pending().await,
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let own = match &self.stop {
            Some(stop) => Some(stop.next_deadline()),
            None => self
                .children
                .iter()
                .filter_map(Child::linger_deadline)
                .chain(self.last_output_deadline())
                .chain(self.command_deadline())
                .min(),
        };
        own.into_iter().chain(self.gpu_watch.deadline).chain(self.pool.deadline).min()
    }

    fn command_deadline(&self) -> Option<Instant> {
        let Some(Task::Command { timeout, .. }) = &self.task else { return None };
        Some(self.started + (*timeout)?)
    }

    /// It is not waited for: on a broken machine it may be beyond SIGKILL.
    fn give_up_on_command(&mut self) {
        let Some(Task::Command { option, timeout }) = self.task.take() else { return };
        self.census().iter().for_each(|member| sys::signal_process(member.process.pid, sys::Signal::SIGKILL));
        let summary =
            format!("--{option}: did not end within {}", text::duration(timeout.unwrap_or_default()));
        self.events.push(Event::Prepared(Some(Failure::new(FailureKind::Check, self.machine, summary))));
    }

    fn last_output_deadline(&self) -> Option<Instant> {
        let Some(Task::Attempt(attempt)) = &self.task else { return None };
        attempt.trainers_done_at.filter(|_| !attempt.trainers_gone).map(|at| at + LAST_OUTPUT)
    }

    /// Takes stock, after SIGCHLD, a message from the hook or a deadline.
    pub(crate) fn poll(&mut self) {
        let now = Instant::now();
        self.collect_exits(now);
        self.gpu_watch.poll(now, &self.spawner, &self.config.workload.env);
        if self.stop.is_none() {
            self.report_lingering(|deadline| now >= deadline);
            if self.command_deadline().is_some_and(|deadline| now >= deadline) {
                self.give_up_on_command();
            }
            if self.last_output_deadline().is_some_and(|deadline| {
                now >= deadline || self.trainers().all(|trainer| trainer.tap.is_closed())
            }) {
                self.trainers_gone(true);
            }
        }
        self.advance_stop(now);
        self.tend_pool(now);
    }

    fn collect_exits(&mut self, now: Instant) {
        let exits: Vec<_> = std::iter::from_fn(sys::reap).collect();
        // After the reaping, so that an exception is never missed for its process's exit.
        for message in self.hook.as_mut().map(Hook::messages).unwrap_or_default() {
            self.hear(message, now);
        }
        for (pid, exit) in exits {
            self.gpu_watch.reaped(now, pid, exit);
            self.pool.reaped(pid);
            if let Some(index) = self.children.iter().position(|child| child.pid == pid && child.is_running())
            {
                self.exited(index, exit);
            }
        }
        let all_succeeded = self.trainers().all(|trainer| trainer.exit == Some(Exit::Code(0)));
        if let Some(Task::Attempt(attempt)) =
            self.task.as_mut().filter(|_| self.stop.is_none() && all_succeeded)
        {
            attempt.trainers_done_at.get_or_insert(now);
        }
    }

    fn hear(&mut self, Message { tag, pid, news }: Message, now: Instant) {
        self.pool.hear(tag, &news);
        let has_siblings = self.trainers().count() > 1;
        let Some(child) = self.children.iter_mut().find(|child| child.tag == tag) else { return };
        if has_siblings && self.stop.is_none() && matches!(news, News::Nested(Some(_))) {
            let summary = "the command starts a launcher of its own, so the ranks would be multiplied";
            let cause = Failure::new(FailureKind::Check, self.machine, summary);
            self.events.push(Event::Failed(
                cause.with_hint("leave out --procs, and let that launcher start the ranks"),
            ));
        }
        self.pool.has_hook |= news == News::Outermost && pid == child.pid;
        child.hear(pid, news, now, now - self.started);
    }

    fn exited(&mut self, index: usize, exit: Exit) {
        let Some(child) = self.children.get_mut(index) else { return };
        (child.exit, child.start_error) = (Some(exit), child.start.error());
        child.tap.drain();
        let (role, rank) = (child.role.name(), child.rank);
        match (&self.task, &self.stop) {
            (Some(Task::Command { option, .. }), None) => self.command_ended(option, index, exit),
            (Some(Task::Attempt(_)), None) if exit != Exit::Code(0) => self.report_failure(index),
            (Some(Task::Attempt(_)), None) if child.role != Role::Trainer => {
                tracing::info!("{role} rank {rank} exited with code 0")
            }
            // What we stop is no cause. But a peer can notice a death, and have us told, before we reap it.
            (Some(Task::Attempt(_)), Some(stop))
                if exit != Exit::Code(0) && (stop.found_dying(child.pid) || child.start_error.is_some()) =>
            {
                self.report_failure(index)
            }
            _ => {}
        }
    }

    fn command_ended(&mut self, option: &str, index: usize, exit: Exit) {
        let failure = self.diagnose(index).filter(|_| exit != Exit::Code(0)).map(|cause| {
            let kind = match cause.kind {
                _ if option == CHECK.name => FailureKind::Check,
                FailureKind::CannotRun => cause.kind,
                _ => FailureKind::Setup,
            };
            Failure { summary: format!("--{option}: {}", cause.summary), ..cause.of_kind(kind) }
        });
        self.task = None;
        self.events.push(Event::Prepared(failure));
    }

    fn report_lingering(&mut self, is_due: impl Fn(Instant) -> bool) {
        for index in 0..self.children.len() {
            if self
                .children
                .get_mut(index)
                .is_some_and(|child| child.linger_deadline().is_some_and(&is_due) && child.lingers())
            {
                self.report_failure(index);
            }
        }
    }

    fn report_failure(&mut self, index: usize) {
        let (Some(Task::Attempt(attempt)), Some(child), Some(cause)) =
            (&self.task, self.children.get(index), self.diagnose(index))
        else {
            return;
        };
        self.events.push(Event::Failed(Failure {
            attempt: Some(attempt.number),
            role: Some(child.role.name().into()),
            rank: Some(child.failed_worker().map_or(child.rank, |worker| worker.rank)),
            ..if cause.exit_code.is_some_and(|code| self.config.fatal_exit_codes.contains(&code)) {
                cause.permanent()
            } else {
                cause
            }
        }));
    }

    fn diagnose(&self, index: usize) -> Option<Failure> {
        let child = self.children.get(index)?;
        if let Some(error) = &child.start_error {
            return Some(Failure {
                after: self.started.elapsed(),
                ..*start::cannot_start(self.machine, &child.program, error)
            });
        }
        let oom_killed = self.cgroup.as_ref().and_then(Cgroup::oom_kills) > self.oom_kills_before;
        let evidence = Evidence { oom_killed, shm: shm::space(), ..child.evidence(self.started.elapsed()) };
        let after = evidence.exception.as_ref().map_or(self.started.elapsed(), |exception| exception.after);
        Some(Failure { machine: self.machine, after, ..diagnosis::diagnose(&evidence) })
    }

    fn trainers(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| child.role == Role::Trainer)
    }

    fn trainers_gone(&mut self, succeeded: bool) {
        if let Some(Task::Attempt(attempt)) = &mut self.task
            && !std::mem::replace(&mut attempt.trainers_gone, true)
        {
            let serving = self.children.iter().any(|child| child.role != Role::Trainer && child.is_running());
            self.events.push(Event::TrainersGone { succeeded, serving });
        }
    }

    /// The sessions of our children that belong to no task.
    fn bystanders(&self) -> impl Iterator<Item = u32> {
        self.pool.sessions().chain(self.gpu_watch.session())
    }

    fn census(&self) -> Vec<Member> {
        if !sys::has_children() {
            return Vec::new();
        }
        let pids: Vec<u32> = self.children.iter().map(|child| child.pid).collect();
        let mut descendants = processes::descendants();
        descendants.retain(|process| self.bystanders().all(|session| session != process.session));
        census::attribute(descendants, &pids, &self.kept)
    }

    fn observe_shared_memory(&self, census: &[Member]) {
        if let Some(Task::Attempt(Attempt { leftovers, .. })) = &self.task
            && leftovers.has_unknown_files()
        {
            let (leftovers, pids) =
                (leftovers.clone(), census.iter().map(|member| member.process.pid).collect());
            patience::within(shm::MAPS_WITHIN, move || leftovers.observe(pids));
        }
    }

    /// When the attempt under way first made progress, and how long it has run.
    pub(crate) fn attempt_times(&self) -> Option<(Option<Duration>, Duration)> {
        let first_progress =
            self.progress.span.get().map(|(first, _)| first.saturating_duration_since(self.started));
        matches!(self.task, Some(Task::Attempt(_))).then(|| (first_progress, self.started.elapsed()))
    }

    /// The readings for a report.
    pub(crate) fn readings(&mut self) -> Readings {
        let mut sampled = self.sampler.readings();
        let gpu_error = self.gpu_watch.error.clone().map(|text| Concern { kind: ConcernKind::Gpu, text });
        let health = Health {
            samples: Samples::default()
                .with_space(samples::MEMORY, sampled.memory)
                .with_space(samples::SHM, sampled.shm)
                .with(samples::CPU_THROTTLED, sampled.throttled.map(|share| f64::from(share) / 1000.0)),
            gpus: self.gpu_watch.gpus.clone(),
            findings: gpu_error
                .into_iter()
                .chain(self.console.is_blocked().then(Concern::output_blocked))
                .collect(),
        };
        let mut readings = Readings { health, ..Readings::default() };
        if let Some(Task::Attempt(attempt)) = &mut self.task {
            let touched =
                attempt.heartbeat_files.iter().filter_map(|file| file.metadata().ok()?.modified().ok()).max();
            if touched
                .is_some_and(|touched| std::mem::replace(&mut attempt.heartbeat_touched, touched) != touched)
            {
                self.progress.note();
            }
            readings.processes =
                self.children.iter().map(|child| child.status(sampled.usage.remove(&child.pid))).collect();
            readings.quiet_for = self.progress.span.get().map(|(_, last)| last.elapsed());
        }
        readings.processes.extend(self.pool.statuses(|pid| sampled.usage.remove(&pid)));
        if let Some((first_progress, lasted)) = self.attempt_times() {
            (readings.first_progress_after, readings.running_for) =
                (first_progress, lasted.max(Duration::from_micros(1)));
        }
        readings
    }

    pub(crate) fn stacks(&self) -> impl Future<Output = Vec<Stack>> + use<> {
        let census = self.census();
        let mut subjects = Vec::new();
        let is_attempt = matches!(self.task, Some(Task::Attempt(_)));
        for (index, child) in
            self.children.iter().enumerate().filter(|(_, child)| is_attempt && child.is_running())
        {
            let family: Vec<_> = census
                .iter()
                .filter(|member| member.owner == Some(index))
                .map(|member| member.process.clone())
                .collect();
            let find = |pid: u32| family.iter().find(|process| process.pid == pid).cloned();
            let role = child.role.name();
            // Under a nested launcher, its workers are the ranks.
            let workers = child.python.workers.started.iter().filter_map(|&(pid, rank)| {
                let family = family
                    .iter()
                    .filter(|process| pid == process.pid || pid == process.parent)
                    .cloned()
                    .collect();
                Some(stacks::Subject { role, rank, python: Some(find(pid)?), family })
            });
            let mut found: Vec<_> = workers.collect();
            if found.is_empty() {
                let subject =
                    |python| stacks::Subject { role, rank: child.rank, python, family: family.clone() };
                found.extend(
                    child.python.outermost.iter().filter_map(|&pid| find(pid)).map(Some).map(subject),
                );
                found.extend(found.is_empty().then(|| subject(None)));
            }
            subjects.extend(found);
        }
        stacks::take(subjects, self.folder.clone(), self.console.is_blocked())
    }
}

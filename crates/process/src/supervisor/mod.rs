//! Starts processes, judges their ends, and stops them with all their descendants.
//!
//! It knows trainers and services, and no framework by name.

mod child;
mod diagnosis;
mod files;
mod hook;
mod nested;
mod start;
mod stop;
mod teardown;
mod warm;

use std::collections::HashSet;
use std::future::ready;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use child::Child;
use diagnosis::{Evidence, Exception};
use files::{Files, Written};
use futures_util::future::{LocalBoxFuture, OptionFuture};
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use hook::{Hook, Message, News};
use paceline_model::{Failure, FailureKind, Readings, text};
use paceline_plan::logs::LogSettings;
use paceline_plan::process::{Plan, Role};
use paceline_plan::settings::Env;
use regex_lite::Regex;
use stop::Stop;
use warm::Pool;

use crate::disk::Disk;
use crate::host::cgroup::Cgroup;
use crate::host::family::{self, Descendant, Identity};
use crate::host::{processes, shm};
use crate::monitor::Scene;
use crate::output::{Console, Tap};
use crate::progress::Progress;
use crate::sys::{self, Exit, Helpers, Signal, Spawner};

/// For what a trainer that succeeded has left to finish its output, such as a `tee`.
const LAST_OUTPUT: Duration = Duration::from_secs(3);

pub struct Settings {
    pub job: String,
    pub machine: Option<u32>,
    /// What the processes inherit.
    pub env: Arc<Env>,
    pub workdir: Option<PathBuf>,
    pub logs: LogSettings,
    pub stop_signal: Signal,
    pub restart_grace: Duration,
    pub progress_pattern: Option<Regex>,
    pub python_hook: bool,
    /// The modules that parked interpreters import. With none, none is parked.
    pub warm: Vec<String>,
    /// How long the state folder may take to answer.
    pub disk_patience: Duration,
}

#[derive(Debug)]
pub enum Event {
    /// With the failure if there was one.
    CommandEnded(Option<Failure>),
    /// Every process of the attempt exists.
    Started,
    /// A process failed by itself.
    Failed(Failure),
    TrainersGone {
        succeeded: bool,
        serving: bool,
    },
    /// Ends a stop: no descendant is left.
    Reaped,
}

/// What the children are there for.
enum Task {
    Command { timeout: Option<Duration> },
    Attempt(Attempt),
}

struct Attempt {
    number: u32,
    /// For its processes' log files.
    logs: PathBuf,
    leftovers: Arc<shm::Leftovers>,
    /// Every process has started, and none has failed. Without this, no trainers at all would be a success.
    can_succeed: bool,
    /// When the last trainer exited 0.
    trainers_done_at: Option<Instant>,
    trainers_gone: bool,
}

/// What is to start once its files are written.
enum Waiting {
    Attempt(Plan),
    HookTest,
    Interpreter,
}

pub struct Supervisor {
    settings: Rc<Settings>,
    console: Console,
    spawner: Spawner,
    helpers: Helpers,
    files: Files,
    hook: Option<Hook>,
    cgroup: Option<Cgroup>,
    /// For the memory maps of other processes, which one that is stuck can hold locked.
    maps: Disk,
    machine: Option<u32>,
    task: Option<Task>,
    started: Instant,
    writing: Option<(Waiting, LocalBoxFuture<'static, Written>)>,
    /// When the latest attempt started, and the progress of each of its trainers.
    progress: (Instant, Vec<Arc<Progress>>),
    oom_kills_before: Option<u64>,
    children: Vec<Child>,
    pool: Pool,
    spawned: u64,
    /// What the set-up left running, such as a mount's daemon. It lives as long as the agent.
    kept: HashSet<Identity>,
    /// Its output, which must still be read.
    kept_taps: Vec<Tap>,
    stop: Option<Stop>,
    /// The stop is over, and `Reaped` is among the events.
    is_clearing_up: bool,
    /// Some have yet to read a file, and those behind them wait.
    events: FuturesOrdered<LocalBoxFuture<'static, Event>>,
}

impl Supervisor {
    pub fn new(settings: Settings, console: Console, state_dir: &Path) -> Self {
        let (spawner, now) = (Spawner::new(), Instant::now());
        Self {
            helpers: Helpers::new(spawner, settings.env.clone()),
            files: Files::new(state_dir, settings.python_hook, settings.disk_patience),
            machine: settings.machine,
            settings: settings.into(),
            console,
            spawner,
            hook: None,
            cgroup: Cgroup::find(),
            maps: Disk::default(),
            task: None,
            started: now,
            writing: None,
            progress: (now, Vec::new()),
            oom_kills_before: None,
            children: Vec::new(),
            pool: Pool::default(),
            spawned: 0,
            kept: HashSet::new(),
            kept_taps: Vec::new(),
            stop: None,
            is_clearing_up: false,
            events: FuturesOrdered::new(),
        }
    }

    /// For an attempt's generated files.
    pub fn folder(&self) -> &Path {
        &self.files.attempt_folder
    }

    /// Does the supervisor's work until it has something to tell. It may be cancelled at any point.
    pub async fn next_event(&mut self) -> Event {
        loop {
            let deadline = self.next_deadline().map(|deadline| tokio::time::sleep_until(deadline.into()));
            tokio::select! {
                biased;
                Some(event) = self.events.next() => {
                    self.is_clearing_up &= !matches!(event, Event::Reaped);
                    return event;
                }
                Some(written) = OptionFuture::from(self.writing.as_mut().map(|(_, writing)| writing)) => self.files_written(written),
                Some(()) = OptionFuture::from(deadline) => self.poll(),
                Some(()) = OptionFuture::from(self.hook.as_ref().map(Hook::readable)) => self.poll(),
                else => std::future::pending().await,
            }
        }
    }

    fn tell(&mut self, event: Event) {
        self.events.push_back(ready(event).boxed_local());
    }

    fn attempt(&self) -> Option<&Attempt> {
        if let Some(Task::Attempt(attempt)) = &self.task { Some(attempt) } else { None }
    }

    fn attempt_mut(&mut self) -> Option<&mut Attempt> {
        if let Some(Task::Attempt(attempt)) = &mut self.task { Some(attempt) } else { None }
    }

    fn next_deadline(&self) -> Option<Instant> {
        let lingering = self.children.iter().filter_map(Child::linger_deadline);
        let running = || lingering.chain(self.last_output_deadline()).chain(self.command_deadline()).min();
        self.stop
            .as_ref()
            .map(Stop::next_deadline)
            .or_else(running)
            .into_iter()
            .chain(self.pool.deadline)
            .min()
    }

    fn command_deadline(&self) -> Option<Instant> {
        let Some(Task::Command { timeout }) = &self.task else { return None };
        Some(self.started + (*timeout)?)
    }

    /// It is not waited for: on a broken machine it may be beyond SIGKILL.
    fn give_up_on_command(&mut self) {
        let Some(Task::Command { timeout }) = self.task.take() else { return };
        self.descendants().iter().for_each(|one| sys::signal_process(one.process.pid, Signal::SIGKILL));
        let summary = format!("did not end within {}", text::duration(timeout.unwrap_or_default()));
        self.tell(Event::CommandEnded(Some(Failure::new(FailureKind::Check, self.machine, summary))));
    }

    fn last_output_deadline(&self) -> Option<Instant> {
        Some(self.attempt().filter(|attempt| !attempt.trainers_gone)?.trainers_done_at? + LAST_OUTPUT)
    }

    /// Takes stock. Call it after SIGCHLD.
    pub fn poll(&mut self) {
        let now = Instant::now();
        self.collect_exits(now);
        if self.stop.is_none() {
            self.report_lingering(|deadline| now >= deadline);
            if self.command_deadline().is_some_and(|deadline| now >= deadline) {
                self.give_up_on_command();
            }
            let is_all_out = || self.trainers().all(|trainer| trainer.tap.is_closed());
            if self.last_output_deadline().is_some_and(|deadline| now >= deadline || is_all_out()) {
                self.trainers_gone(true);
            }
        }
        self.advance_stop(now);
        self.tend_pool(now);
    }

    fn collect_exits(&mut self, now: Instant) {
        let can_succeed = self.stop.is_none() && self.attempt().is_some_and(|attempt| attempt.can_succeed);
        let exits: Vec<_> = std::iter::from_fn(sys::reap).collect();
        // After the reaping, so that an exception is never missed for its process's exit.
        for message in self.hook.as_mut().map(Hook::messages).unwrap_or_default() {
            self.hear(message, now);
        }
        for (pid, exit) in exits {
            self.helpers.reaped(pid, exit);
            self.pool.reaped(pid);
            if let Some(index) = self.children.iter().position(|child| child.pid == pid && child.is_running())
            {
                self.exited(index, exit);
            }
        }
        if can_succeed && self.trainers().all(|trainer| trainer.exit == Some(Exit::Code(0))) {
            self.attempt_mut().map(|attempt| attempt.trainers_done_at.get_or_insert(now));
        }
    }

    fn hear(&mut self, Message { tag, pid, news }: Message, now: Instant) {
        self.pool.hear(tag, &news);
        let is_multiplied =
            self.trainers().count() > 1 && self.stop.is_none() && matches!(news, News::Nested(Some(_)));
        let Some(child) = self.children.iter_mut().find(|child| child.tag == tag) else { return };
        self.pool.has_hook |= news == News::Outermost && pid == child.pid;
        child.hear(pid, news, now, now - self.started);
        if is_multiplied {
            let summary = "the command starts a launcher of its own, so the ranks would be multiplied";
            let cause = Failure::new(FailureKind::Check, self.machine, summary);
            self.fail(ready(cause.with_hint("leave out --procs, and let that launcher start the ranks")));
        }
    }

    fn exited(&mut self, index: usize, exit: Exit) {
        let Some(child) = self.children.get_mut(index) else { return };
        (child.exit, child.start_error) = (Some(exit), child.start.error());
        child.tap.drain();
        let (role, rank, has_failed) = (child.role.name(), child.rank, exit != Exit::Code(0));
        match (&self.task, &self.stop) {
            (Some(Task::Command { .. }), None) => {
                let cause = OptionFuture::from(self.diagnose(index).filter(|_| has_failed));
                self.task = None;
                self.events.push_back(cause.map(Event::CommandEnded).boxed_local());
            }
            (Some(Task::Attempt(_)), None) if has_failed => self.report_failure(index),
            (Some(Task::Attempt(_)), None) if child.role != Role::Trainer => {
                tracing::info!("{role} rank {rank} exited with code 0")
            }
            // What we stop is no cause. But a peer can notice a death, and have us told, before we reap it.
            (Some(Task::Attempt(_)), Some(stop))
                if has_failed && (stop.found_dying(child.pid) || child.start_error.is_some()) =>
            {
                self.report_failure(index)
            }
            _ => {}
        }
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
        let (Some(child), Some(cause)) = (self.children.get(index), self.diagnose(index)) else { return };
        let (attempt, role) = (self.attempt().map(|attempt| attempt.number), Some(child.role.name().into()));
        let rank = Some(child.failed_worker().map_or(child.rank, |worker| worker.rank));
        self.fail(cause.map(move |cause| Failure { attempt, role, rank, ..cause }));
    }

    fn fail(&mut self, cause: impl Future<Output = Failure> + 'static) {
        self.attempt_mut().into_iter().for_each(|attempt| attempt.can_succeed = false);
        self.events.push_back(cause.map(Event::Failed).boxed_local());
    }

    fn diagnose(&self, index: usize) -> Option<LocalBoxFuture<'static, Failure>> {
        let (child, machine, after) = (self.children.get(index)?, self.machine, self.started.elapsed());
        if let Some(error) = &child.start_error {
            return Some(
                ready(Failure { after, ..*start::cannot_start(machine, &child.program, error) })
                    .boxed_local(),
            );
        }
        let oom_killed = self.cgroup.as_ref().and_then(Cgroup::oom_kills) > self.oom_kills_before;
        let mut evidence = Evidence { oom_killed, shm: shm::space(), ..child.evidence() };
        let file = child
            .error_file
            .clone()
            .filter(|_| evidence.exception.is_none() && child.failed_worker().is_none());
        let recorded = OptionFuture::from(file.map(|file| self.files.recorded_exception(file)));
        let diagnose = async move {
            if let Some((summary, traceback)) = recorded.await.flatten() {
                evidence.exception = Some(Exception { summary, traceback, after });
            }
            let after = evidence.exception.as_ref().map_or(after, |exception| exception.after);
            Failure { machine, after, ..diagnosis::diagnose(&evidence) }
        };
        Some(diagnose.boxed_local())
    }

    fn trainers(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| child.role == Role::Trainer)
    }

    fn trainers_gone(&mut self, succeeded: bool) {
        if self.attempt_mut().is_some_and(|attempt| !std::mem::replace(&mut attempt.trainers_gone, true)) {
            let serving = self.children.iter().any(|child| child.role != Role::Trainer && child.is_running());
            self.tell(Event::TrainersGone { succeeded, serving });
        }
    }

    /// Our children that belong to no task.
    fn bystanders(&self) -> HashSet<u32> {
        self.pool.sessions().chain(self.helpers.pids()).collect()
    }

    /// Those of the task.
    fn descendants(&self) -> Vec<Descendant> {
        let mut all = if sys::has_children() { processes::descendants() } else { Vec::new() };
        let bystanders = self.bystanders();
        all.retain(|process| !bystanders.contains(&process.session) && !bystanders.contains(&process.pid));
        family::attribute(all, &Vec::from_iter(self.children.iter().map(|child| child.pid)), &self.kept)
    }

    fn first_progress(&self) -> Option<Instant> {
        self.progress.1.iter().filter_map(|progress| progress.first()).min()
    }

    /// The processes and their progress, without what the monitors know.
    pub fn readings(&self) -> Readings {
        let (since, progress) = &self.progress;
        let children = self.children.iter().filter(|_| self.attempt().is_some());
        let last_progress = self.attempt().and(progress.iter().filter_map(|progress| progress.last()).max());
        Readings {
            processes: children.map(Child::status).chain(self.pool.statuses()).collect(),
            quiet_for: last_progress.map(|at| at.elapsed()),
            first_progress_after: self.first_progress().map(|first| first.saturating_duration_since(*since)),
            ..Readings::default()
        }
    }

    pub fn scene(&self) -> Scene {
        let running = self.children.iter().filter(|child| self.attempt().is_some() && child.is_running());
        Scene {
            ranks: running.map(Child::for_monitors).collect(),
            progress: self.attempt().map(|_| self.progress.1.clone()).unwrap_or_default(),
            parked: self.pool.sessions().collect(),
            kept: self.kept.clone(),
            leftovers: self.attempt().map(|attempt| attempt.leftovers.clone()),
            folder: self.folder().into(),
            is_output_blocked: self.console.is_blocked(),
            helpers: self.helpers.clone(),
            families: Default::default(),
        }
    }
}

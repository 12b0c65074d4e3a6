//! Starts processes, judges their ends, and stops them with all their descendants.
//!
//! It knows trainers and services, and no framework by name.

mod checkpoints;
mod child;
mod diagnosis;
mod features;
mod files;
mod hook;
mod judge;
mod pythons;
mod save_requests;
mod servers;
mod slurm;
mod start;
mod stop;
mod survivors;
mod teardown;
mod warm;
mod world;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::future::ready;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use child::Child;
use files::{Files, Written};
use futures_util::future::{LocalBoxFuture, OptionFuture};
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use hook::Hook;
use paceline_model::checkpoint::{Resume, Review, Unreadable};
use paceline_model::saving::Answer;
use paceline_model::{Failure, FailureKind, Readings, Scope, Training, text};
use paceline_plan::config::Config;
use paceline_plan::process::{Plan, Role};
use save_requests::SaveRequests;
use stop::Stop;
use tokio::sync::Notify;
use warm::Pool;
use world::World;

use crate::host::cgroup::Cgroup;
use crate::host::family::{self, Descendant, Identity};
use crate::host::{processes, shm};
use crate::monitor::Scene;
use crate::output::{Console, Tap};
use crate::sys::{self, Helpers, Signal, Spawner};
use crate::training::{self, Progress};

/// For what a trainer that succeeded has left to finish its output, such as a `tee`.
const LAST_OUTPUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub enum Event {
    /// With the failure if there was one.
    CommandEnded(Option<Failure>),
    /// Every process of the attempt exists.
    Started,
    /// A process failed by itself.
    Failed(Failure),
    /// No attempt can run on this machine.
    Unfit(Failure),
    /// A rank had finished when the stop began, which would explain a peer's error.
    Finished(Failure),
    /// Processes have outlived SIGKILL by some seconds, and may yet go.
    Stuck(Failure),
    /// Trainers that were asked to save outlasted their grace.
    SaveKilled,
    /// The hook's journal of saves and loads has grown.
    Journal,
    /// Answer it with [`Supervisor::reviewed`].
    Review(Review),
    Resumed(Resume),
    RepeatsBatches,
    /// Every server listens.
    Serves,
    Fact(paceline_model::facts::Fact),
    /// Whether every trainer is in a loop that saves on a call.
    Listens(bool),
    Answered(Answer),
    TrainersGone {
        succeeded: bool,
        serving: bool,
    },
    /// Ends a stop: no descendant is left.
    Reaped,
}

impl Event {
    /// For a process that failed, or could not start.
    fn of(failure: Failure) -> Self {
        if failure.scope(true) == Scope::Machine { Self::Unfit(failure) } else { Self::Failed(failure) }
    }
}

/// What the children are there for.
enum Task {
    Command { timeout: Option<Duration> },
    Attempt(Box<Attempt>),
}

#[derive(Default)]
struct Attempt {
    number: u32,
    /// For its processes' log files.
    logs: PathBuf,
    leftovers: Arc<shm::Leftovers>,
    /// Locks and shared memory that the hook saw made, and not removed.
    made: BTreeSet<PathBuf>,
    /// By process, the file that it failed to load.
    unreadable: BTreeMap<u32, Unreadable>,
    /// The ranks that have said where they resume. A later Python of theirs may be at other work.
    resumed: BTreeSet<u32>,
    save_requests: SaveRequests,
    /// If its ranks are to form one.
    world: Option<World>,
    /// Every process has started, and none has failed. Without this, no trainers at all would be a success.
    can_succeed: bool,
    /// When the last trainer exited 0.
    trainers_done_at: Option<Instant>,
    trainers_gone: bool,
    /// The tags of the servers that listen.
    serving: HashSet<u64>,
    /// What it is being stopped for.
    failure: Option<paceline_model::FailureKind>,
}

/// What is to start once its files are written.
enum Waiting {
    Attempt(Plan),
    HookTest,
    Interpreter,
}

pub struct Supervisor {
    config: Rc<Config>,
    console: Console,
    spawner: Spawner,
    helpers: Helpers,
    files: Files,
    hook: Option<Hook>,
    /// What has been warned of once, of the ranks' groups.
    doubts: HashSet<String>,
    features: features::Features,
    bad_output: Rc<Notify>,
    cgroup: Option<Cgroup>,
    machine: Option<u32>,
    task: Option<Task>,
    started: Instant,
    writing: Option<(Waiting, LocalBoxFuture<'static, Written>)>,
    /// When the latest attempt started, and the progress of each of its trainers.
    progress: (Instant, Vec<Arc<Progress>>),
    oom_kills_before: Option<u64>,
    children: Vec<Child>,
    /// Of the Python processes that are not our children.
    ends: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    /// Beyond SIGKILL, and given up on.
    unkillable: HashSet<Identity>,
    pool: Pool,
    spawned: u64,
    /// What the set-up left running, such as a mount's daemon. It lives as long as the agent.
    kept: HashSet<Identity>,
    /// Its output, which must still be read.
    kept_taps: Vec<Tap>,
    stop: Option<Stop>,
    has_slurm_signalled: bool,
    /// The stop is over, and `Reaped` is among the events.
    is_clearing_up: bool,
    /// Some have yet to read a file, and those behind them wait.
    events: FuturesOrdered<LocalBoxFuture<'static, Event>>,
}

impl Supervisor {
    /// `disk_patience` is how long the state folder may take to answer.
    pub fn new(config: Rc<Config>, console: Console, state_dir: &Path, disk_patience: Duration) -> Self {
        let (spawner, now) = (Spawner::new(), Instant::now());
        Self {
            helpers: Helpers::new(spawner, config.workload.env.clone().into()),
            files: Files::new(state_dir, config.python_hook, disk_patience),
            machine: config.identity.machine,
            config,
            console,
            spawner,
            hook: None,
            doubts: HashSet::new(),
            features: Default::default(),
            bad_output: Rc::default(),
            cgroup: Cgroup::find(),
            task: None,
            started: now,
            writing: None,
            progress: (now, Vec::new()),
            oom_kills_before: None,
            children: Vec::new(),
            ends: FuturesUnordered::new(),
            unkillable: HashSet::new(),
            pool: Pool::default(),
            spawned: 0,
            kept: HashSet::new(),
            kept_taps: Vec::new(),
            stop: None,
            has_slurm_signalled: false,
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
        let bad_output = self.bad_output.clone();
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
                Some(()) = self.ends.next() => self.poll(),
                () = bad_output.notified() => self.poll(),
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
        let lingering =
            self.children.iter().filter_map(|child| Some(self.started + child.linger_deadline()?));
        let running = || lingering.chain(self.last_output_deadline()).chain(self.command_deadline()).min();
        let of_task = self.stop.as_ref().map(Stop::next_deadline).or_else(running);
        of_task.into_iter().chain(self.pool.deadline).min()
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
        let attempt = self.attempt().filter(|attempt| attempt.can_succeed && !attempt.trainers_gone)?;
        Some(attempt.trainers_done_at? + LAST_OUTPUT)
    }

    /// Takes stock. Call it after SIGCHLD.
    pub fn poll(&mut self) {
        let now = Instant::now();
        self.collect_exits(now);
        if self.stop.is_none() {
            self.report_lingering(now - self.started);
            if self.command_deadline().is_some_and(|deadline| now >= deadline) {
                self.give_up_on_command();
            }
            let is_all_out = || self.trainers().all(|trainer| trainer.tap.is_closed());
            if self.last_output_deadline().is_some_and(|deadline| now >= deadline || is_all_out()) {
                self.trainers_done();
            }
        }
        self.look_at_requests();
        self.advance_stop(now);
        self.tend_pool(now);
    }

    fn trainers(&self) -> impl Iterator<Item = &Child> {
        self.children.iter().filter(|child| child.role == Role::Trainer)
    }

    /// Call it when all have exited 0. Their very last line may yet fail the attempt.
    fn trainers_done(&mut self) {
        self.trainers().filter(|child| child.fail_pattern.is_some()).for_each(|child| child.tap.flush());
        self.report_bad_output();
        if self.attempt().is_some_and(|attempt| attempt.can_succeed) {
            self.trainers_gone(true);
        }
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
        all.retain(|process| !self.unkillable.contains(&process.identity()));
        family::attribute(all, &Vec::from_iter(self.children.iter().map(|child| child.pid)), &self.kept)
    }

    fn first_progress(&self) -> Option<Instant> {
        self.progress.1.iter().filter_map(|progress| progress.first()).min()
    }

    pub fn training(&self) -> Training {
        let features = self.features.all(self.trainers().any(|child| child.rank == 0));
        Training { features, ..training::summary(&self.progress.1, self.progress.0) }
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
            training: self.training(),
            ..Readings::default()
        }
    }

    pub fn scene(&self) -> Scene {
        let running = self.children.iter().filter(|child| self.attempt().is_some() && child.has_processes());
        Scene {
            ranks: running.map(Child::for_monitors).collect(),
            progress: self.progress.1.clone(),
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

//! The agent's decisions, with no socket, no process and no clock.
//!
//! Call [`Lifecycle::handle`] or [`Lifecycle::tick`], carry out [`Lifecycle::take_actions`], and
//! call `tick` again by [`Lifecycle::next_deadline`].

mod announcing;
mod causes;
mod checkpoints;
mod interface;
mod leaving;
mod narrator;
mod orders;
mod readiness;
mod remarks;
mod saving;
mod stall;
mod status;
mod stopping;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use interface::{Action, Command, Event, Hosting, Rules, Severity, Step};
use leaving::Leaving;
use narrator::Narrator;
use paceline_model::checkpoint::{DiskTask, extremes};
use paceline_model::{Assignment, Attempts, Hello, Peer, Stage, State, Verdict, Waiting, exit_code};
use readiness::Preparing;
use remarks::Remarks;
use saving::SaveRequests;
use stall::Stall;
use stopping::Halt;
use timers::Timer;

/// What the supervisor is doing for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    None,
    Preparing(Preparing),
    Attempt,
}

/// The latest attempt that this agent started.
#[derive(Clone, Copy, Debug)]
struct Started {
    attempt: u32,
    since: Instant,
    /// How long after the coordinator this machine started it.
    late: Duration,
    /// Its processes exist.
    is_up: bool,
    /// Until its stop began.
    lasted: Option<Duration>,
    /// Until this machine's trainers had all exited 0.
    succeeded_after: Option<Duration>,
    /// And not merely because of another machine.
    has_failed_here: bool,
}

#[derive(Debug)]
struct Stream {
    heard: Instant,
    /// The coordinator has admitted us on this stream.
    admitted: bool,
    reported: Option<(Instant, State)>,
}

pub struct Lifecycle {
    rules: Rules,
    /// Kept up to date, as what we would tell the next coordinator.
    hello: Hello,
    /// When `hello.age` was the job's age.
    aged_at: Instant,
    born: Instant,
    state: State,
    work: Work,
    /// What is left of the preparation, the step under way first.
    steps: VecDeque<Step>,
    idle_since: Instant,
    /// From the last suspension of its task.
    woke_at: Option<Instant>,
    halt: Option<Halt>,
    told_to_stop: Option<u32>,
    stream: Option<Stream>,
    /// The last word from a coordinator that had admitted us.
    heard: Instant,
    link_error: Option<String>,
    waiting: Waiting,
    writes_report: bool,
    /// Settled when the verdict comes, since `writes_report` moves on as agents exit.
    announces_verdict: Option<bool>,
    /// As of the last order.
    slot: Option<u32>,
    /// To be started once its slot's data is here.
    deferred: Option<Assignment>,
    probing: Option<Peer>,
    /// The attempt that an inventory was last asked for.
    inventory_for: Option<u32>,
    disk_task: Option<Arc<DiskTask>>,
    save_requests: SaveRequests,
    remarks: Remarks,
    has_stood_by: bool,
    /// It is unfit only until its processes are gone.
    is_stuck: bool,
    started: Option<Started>,
    stack_request: Option<u64>,
    stall: Stall,
    history: Attempts,
    logs_read_at: Option<Instant>,
    /// When a signal began the pod's grace period.
    signalled_at: Option<Instant>,
    leaving: Leaving,
    narrator: Narrator,
    actions: Vec<Action>,
}

impl Lifecycle {
    pub fn new(now: Instant, hello: Hello, rules: Rules) -> Self {
        let mut lifecycle = Self {
            state: State {
                ready_for: rules.prepares_each_restart.then_some(0),
                needs_slot: rules.prepares_each_slot,
                inventory: rules.has_checkpoint_dir.then(Arc::default),
                can_deliver: rules.has_checkpoint_dir,
                ..State::default()
            },
            rules,
            hello,
            aged_at: now,
            born: now,
            work: Work::None,
            steps: VecDeque::new(),
            idle_since: now,
            woke_at: None,
            halt: None,
            told_to_stop: None,
            stream: None,
            heard: now,
            link_error: None,
            waiting: Waiting::default(),
            writes_report: false,
            announces_verdict: None,
            slot: None,
            deferred: None,
            probing: None,
            inventory_for: None,
            disk_task: None,
            save_requests: SaveRequests::default(),
            remarks: Remarks::default(),
            has_stood_by: false,
            is_stuck: false,
            started: None,
            stack_request: None,
            stall: Stall::default(),
            history: Attempts::default(),
            logs_read_at: None,
            signalled_at: None,
            leaving: Leaving::default(),
            narrator: Narrator::default(),
            actions: Vec::new(),
        };
        lifecycle.prepare(Preparing::Pod);
        lifecycle
    }

    pub fn hello(&self) -> &Hello {
        &self.hello
    }

    fn age(&self, now: Instant) -> Duration {
        self.hello.age + now.saturating_duration_since(self.aged_at)
    }

    /// The latest start, if it was of this attempt.
    fn started_as(&self, attempt: Option<u32>) -> Option<Started> {
        self.started.filter(|started| Some(started.attempt) == attempt)
    }

    /// For trainers that have succeeded, where no coordinator is there to say what that means for the job.
    fn succeeded_unheard_after(&self) -> Option<Duration> {
        let ledger = &self.hello.ledger;
        let is_unheard = ledger.open && self.link_error().is_some();
        self.started_as(ledger.attempt())?.succeeded_after.filter(|_| is_unheard)
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Why there is no coordinator to ask, if there is none.
    fn link_error(&self) -> Option<&str> {
        let is_admitted = self.stream.as_ref().is_some_and(|stream| stream.admitted);
        (!is_admitted).then(|| self.link_error.as_deref().unwrap_or("it has not admitted this machine yet"))
    }

    pub fn history(&self) -> &Attempts {
        &self.history
    }

    /// As of the last order.
    pub fn writes_report(&self) -> bool {
        self.writes_report
    }

    pub fn signalled_at(&self) -> Option<Instant> {
        self.signalled_at
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        // Deadlines come first, so that an agent that was frozen does not trust what piled up.
        self.expire(now);
        match event {
            Event::Connected => self.stream = Some(Stream { heard: now, admitted: false, reported: None }),
            Event::Disconnected(reason) => self.disconnected(now, reason),
            Event::Refused(reason) => self.refused(now, reason),
            Event::Directive(directive) => self.obey(now, directive),
            Event::Prepared(failure) => self.prepared(now, failure),
            Event::Probed(probed) => self.probed(probed),
            Event::Started => self.started.iter_mut().for_each(|started| started.is_up = true),
            Event::Failed(failure) => self.failed(now, failure),
            Event::Unfit(failure) => self.unfit(now, failure),
            Event::Finished(failure) => self.finished(failure),
            Event::Stuck(failure) => self.stuck(failure),
            Event::SaveKilled => self.save_killed(),
            Event::Collected(cause) => self.collected(now, cause),
            Event::Inventory(inventory) => self.state.inventory = Some(inventory.into()),
            Event::CannotKeepCheckpoints(failure) => self.cannot_keep_checkpoints(failure),
            Event::Resumed(resume) => self.state.resumes = extremes(&self.state.resumes, [resume]),
            Event::Serves => self.state.serves = true,
            Event::RepeatsBatches => self.state.repeats_batches = true,
            Event::Listens(listens) => self.listens(listens),
            Event::Answered(answer) => self.answered(answer),
            Event::Fact(fact) => self.learn_fact(now, fact),
            Event::Paced(training) => {
                self.observe_save_times(&training);
                self.stall.observe(now, &training);
                self.warn_of_idle_options(now, &training);
            }
            Event::LogsRead => self.logs_read_at = Some(now),
            Event::TrainersGone { succeeded, serving } => self.trainers_gone(now, succeeded, serving),
            Event::Reaped => self.rest(now),
            Event::Terminate { signal, name } => self.terminate(now, signal, name),
            Event::Cancel => self.cancel(now),
        }
        self.follow_through(now);
    }

    pub fn tick(&mut self, now: Instant) {
        self.expire(now);
        self.follow_through(now);
    }

    fn disconnected(&mut self, now: Instant, reason: String) {
        self.stream = None;
        self.probe(None);
        self.end_restore();
        (self.save_requests.ordered, self.save_requests.is_stop_ordered) = (None, false);
        if !self.leaving.has_concluded() && !self.state.leaving {
            let text = format!("waiting for {}: {reason}", self.rules.coordinator);
            self.actions.extend(self.narrator.waiting(now, text));
        }
        self.link_error = Some(reason);
    }

    fn refused(&mut self, now: Instant, reason: String) {
        if self.hello.admission > 0 {
            // A coordinator that came back misconfigured is an outage, and disturbs no trainer.
            return self.disconnected(now, format!("it refuses this machine: {reason}"));
        }
        self.stream = None;
        let reason = format!("{} refused this machine: {reason}", self.rules.coordinator);
        self.depart(now, Verdict { exit_code: exit_code::BAD_SETTINGS, reason, cause: None });
    }

    fn trainers_gone(&mut self, now: Instant, succeeded: bool, serving: bool) {
        if let Some(started) = self.started.as_mut().filter(|_| succeeded) {
            started.succeeded_after.get_or_insert(now.saturating_duration_since(started.since));
        }
        self.state.succeeded |= succeeded;
        if self.state.stage == Stage::Training {
            self.state.stage = if serving { Stage::Serving } else { Stage::Done };
        }
    }

    fn rest(&mut self, now: Instant) {
        if let Some(Started { attempt, .. }) = self.started.filter(|_| self.work == Work::Attempt) {
            self.actions.push(Action::UploadLogs { attempt });
        }
        if std::mem::take(&mut self.is_stuck) {
            self.state.unfit = None;
            self.log(Severity::Info, "those processes have gone, so this machine can be used again".into());
        }
        (self.work, self.halt, self.idle_since) = (Work::None, None, now);
        if self.state.stage != Stage::Finished {
            self.state.stage = Stage::Ready;
        }
    }

    /// Does whatever the state now calls for.
    fn follow_through(&mut self, now: Instant) {
        if self.leaving.has_exited() {
            return;
        }
        let unheard = self.stream.is_none() && self.state.stage == Stage::Serving;
        if self.halt.is_some() && (self.state.stage == Stage::Done || unheard) {
            // The trainers have saved, and no word will come that the services may go.
            self.stop(now);
        }
        self.confirm_stop();
        self.follow_request();
        if self.work == Work::None {
            self.get_ready(now);
            self.conclude(now);
        }
        self.take_inventory();
        self.report(now);
        self.exit_if_due(now);
    }

    fn report(&mut self, now: Instant) {
        let (heartbeat, age) = (self.is_due(Timer::Heartbeat, now), self.age(now));
        // The report of a start is to list its processes.
        let is_starting = self.state.stage == Stage::Training
            && self.halt.is_none()
            && self.started.is_some_and(|started| !started.is_up);
        let Some(stream) = &mut self.stream else { return };
        let changed =
            stream.reported.as_ref().is_none_or(|(_, reported)| *reported != self.state && !is_starting);
        if changed || heartbeat {
            if stream.reported.as_ref().is_none_or(|(_, reported)| reported.attempt != self.state.attempt) {
                self.actions.push(Action::RenewPort);
            }
            let silence = now.saturating_duration_since(self.heard);
            let hello =
                stream.reported.is_none().then(|| Hello { age, silence, ..self.hello.clone() }.into());
            stream.reported = Some((now, self.state.clone()));
            self.actions.push(Action::Report { hello, state: self.state.clone() });
        }
    }

    fn log(&mut self, severity: Severity, text: String) {
        self.actions.push(Action::Log(severity, text));
    }
}

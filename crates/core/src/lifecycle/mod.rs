//! The agent's decisions, with no socket, no process and no clock.
//!
//! Call [`Lifecycle::handle`] or [`Lifecycle::tick`], carry out [`Lifecycle::take_actions`], and
//! call `tick` again by [`Lifecycle::next_deadline`].

mod narrator;
mod orders;
mod readiness;
mod timers;

use std::time::{Duration, Instant};

use narrator::Narrator;
use paceline_model::{
    Assignment, Directive, Failure, FailureKind, Hello, Peer, Probed, Stage, State, Verdict, Waiting,
    exit_code,
};
pub use readiness::Preparing;

/// Where the coordinator runs, which decides what its silence means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Venue {
    Here,
    /// On machine 0, which is lost with it.
    Leader,
    Standalone,
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub venue: Venue,
    /// For messages: "the coordinator at HOST:PORT".
    pub coordinator: String,
    pub disconnected_timeout: Duration,
    pub restart_grace: Duration,
    pub shutdown_grace: Duration,
    pub prepares_each_restart: bool,
    pub prepares_each_slot: bool,
}

#[derive(Debug)]
pub enum Event {
    Connected,
    Disconnected(String),
    /// The coordinator will not have us, and trying again would not change that.
    Refused(String),
    Directive(Directive),
    /// Ends [`Action::Prepare`], with the failure if there was one.
    Prepared(Option<Failure>),
    Probed(Probed),
    /// A process failed by itself.
    Failed(Failure),
    TrainersGone {
        succeeded: bool,
        serving: bool,
    },
    /// Ends [`Action::Stop`]: no descendant is left.
    Reaped,
    /// This pod must go, and the job may go on.
    Terminate {
        signal: u8,
        name: &'static str,
    },
    /// The whole job must end.
    Cancel,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Report {
        hello: Option<Box<Hello>>,
        state: State,
    },
    /// Offer another port for the next store. The last may be in an assignment that we never saw,
    /// and a straggler of that attempt must not find a later one there.
    RenewPort,
    /// Drop the stream and dial again.
    Redial,
    Prepare(Preparing),
    /// Dial this peer, in place of any other.
    Probe(Option<Peer>),
    /// This machine has no part for now, and should be quick to take one.
    StandBy,
    Start(Assignment),
    /// Ask the trainers to save and exit, and leave the services up until the deadline.
    Save {
        deadline: Instant,
    },
    Stop {
        deadline: Instant,
    },
    TakeStacks {
        survey: u64,
    },
    Log(Severity, String),
    /// Say how it ended. This comes before the coordinator learns that we know.
    Conclude(Verdict),
    Exit(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Info,
    Warning,
}

/// What the supervisor is doing for us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    None,
    Preparing(Preparing),
    Attempt { since: Instant },
}

#[derive(Clone, Copy, Debug)]
struct Halt {
    deadline: Instant,
    /// The services are included.
    complete: bool,
}

#[derive(Debug)]
struct Stream {
    heard: Instant,
    /// The coordinator has given us a machine's place on this stream.
    seated: bool,
    reported: Option<(Instant, State)>,
}

/// Our own reason to exit, as opposed to the job's.
#[derive(Debug)]
struct Departure {
    since: Instant,
    verdict: Verdict,
}

pub struct Lifecycle {
    rules: Rules,
    /// Kept up to date, as what we would tell the next coordinator.
    hello: Hello,
    /// When `hello.age` was the job's age.
    aged_at: Instant,
    state: State,
    work: Work,
    idle_since: Instant,
    halt: Option<Halt>,
    told_to_stop: Option<u32>,
    stream: Option<Stream>,
    /// The last word from a coordinator that had a place for us.
    heard: Instant,
    link_error: Option<String>,
    waiting: Waiting,
    writes_report: bool,
    /// As of the last order.
    slot: Option<u32>,
    /// To be started once its slot's data is here.
    deferred: Option<Assignment>,
    probing: Option<Peer>,
    has_stood_by: bool,
    last_started: Option<u32>,
    /// In that attempt, and not merely because of another machine.
    has_failed_here: bool,
    survey: Option<u64>,
    departure: Option<Departure>,
    /// Nobody needs to hear from us before we exit.
    free_to_go: bool,
    /// The job's verdict is for our successor.
    superseded: bool,
    concluded: Option<u8>,
    exited: bool,
    narrator: Narrator,
    actions: Vec<Action>,
}

impl Lifecycle {
    pub fn new(now: Instant, hello: Hello, rules: Rules) -> Self {
        Self {
            state: State {
                ready_for: rules.prepares_each_restart.then_some(0),
                needs_slot: rules.prepares_each_slot,
                ..State::default()
            },
            rules,
            hello,
            aged_at: now,
            work: Work::Preparing(Preparing::Pod),
            idle_since: now,
            halt: None,
            told_to_stop: None,
            stream: None,
            heard: now,
            link_error: None,
            waiting: Waiting::default(),
            writes_report: false,
            slot: None,
            deferred: None,
            probing: None,
            has_stood_by: false,
            last_started: None,
            has_failed_here: false,
            survey: None,
            departure: None,
            free_to_go: false,
            superseded: false,
            concluded: None,
            exited: false,
            narrator: Narrator::default(),
            actions: vec![Action::Prepare(Preparing::Pod)],
        }
    }

    pub fn hello(&self) -> &Hello {
        &self.hello
    }

    pub fn age(&self, now: Instant) -> Duration {
        self.hello.age + now.saturating_duration_since(self.aged_at)
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn slot(&self) -> Option<u32> {
        self.slot
            .or(self.hello.machine.filter(|&id| self.hello.admission == 0 && id < self.hello.shape.size.most))
    }

    /// Whether this is the machine that speaks for the job, as of the last order.
    pub fn writes_report(&self) -> bool {
        self.writes_report
    }

    /// The first few machines that the job waits for, as far as we know.
    pub fn waiting_for(&self) -> Vec<u32> {
        match self.link_error() {
            None => self.waiting.first.clone(),
            Some(_) if self.rules.venue == Venue::Leader => vec![0],
            Some(_) => Vec::new(),
        }
    }

    /// Why there is no coordinator to ask, if there is none.
    pub fn link_error(&self) -> Option<&str> {
        let is_seated = self.stream.as_ref().is_some_and(|stream| stream.seated);
        (!is_seated).then(|| self.link_error.as_deref().unwrap_or("it has no place for this machine yet"))
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        // Deadlines come first, so that an agent that was frozen does not trust what piled up.
        self.expire(now);
        match event {
            Event::Connected => self.stream = Some(Stream { heard: now, seated: false, reported: None }),
            Event::Disconnected(reason) => self.disconnected(now, reason),
            Event::Refused(reason) => self.refused(now, reason),
            Event::Directive(directive) => self.obey(now, directive),
            Event::Prepared(failure) => self.prepared(now, failure),
            Event::Probed(probed) => self.probed(probed),
            Event::Failed(failure) => self.failed(now, failure),
            Event::TrainersGone { succeeded, serving } => self.trainers_gone(succeeded, serving),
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
        if self.concluded.is_none() && !self.state.leaving {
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
        self.depart(
            now,
            exit_code::BAD_SETTINGS,
            format!("{} refused this machine: {reason}", self.rules.coordinator),
        );
    }

    fn failed(&mut self, now: Instant, failure: Failure) {
        if self.halt.is_none() {
            self.actions.push(narrator::failed_here(&failure));
        }
        self.note_own_failure(&failure);
        self.consider(failure);
        self.stop(now);
    }

    fn trainers_gone(&mut self, succeeded: bool, serving: bool) {
        self.state.succeeded = succeeded;
        if self.state.stage == Stage::Training {
            self.state.stage = if serving { Stage::Serving } else { Stage::Done };
        }
    }

    fn rest(&mut self, now: Instant) {
        (self.work, self.halt, self.idle_since) = (Work::None, None, now);
        if self.state.stage != Stage::Finished {
            self.state.stage = Stage::Ready;
        }
    }

    fn terminate(&mut self, now: Instant, signal: u8, name: &str) {
        // The others can finish without a machine that is done, unless it is their coordinator.
        let needed = self.state.stage != Stage::Done || self.rules.venue == Venue::Here;
        if needed && self.halt.is_none() {
            let cause = self.own_failure(now, FailureKind::Preempted, format!("was told to stop by {name}"));
            self.consider_all(cause);
        }
        self.leave(now, 128u8.saturating_add(signal), format!("this pod was told to stop by {name}"));
    }

    fn cancel(&mut self, now: Instant) {
        if self.state.leaving {
            // A second Ctrl-C.
            self.free_to_go = true;
            return self.halt(now, Duration::ZERO, true);
        }
        self.consider(Failure::new(FailureKind::Cancelled, self.hello.machine, "was interrupted by SIGINT"));
        self.leave(now, exit_code::CANCELLED, "the job was cancelled by SIGINT".into());
    }

    /// Goes on a signal, after the trainers have had their chance to save.
    fn leave(&mut self, now: Instant, exit_code: u8, reason: String) {
        self.free_to_go |= self.hello.ledger.verdict.is_some();
        self.state.leaving = true;
        self.departure
            .get_or_insert(Departure { since: now, verdict: Verdict { exit_code, reason, cause: None } });
        self.halt(now, self.rules.shutdown_grace, false);
    }

    /// Goes for a reason that the coordinator knows already, or cannot be told.
    fn depart(&mut self, now: Instant, exit_code: u8, reason: String) {
        self.depart_with(now, Verdict { exit_code, reason, cause: None });
    }

    fn depart_with(&mut self, now: Instant, verdict: Verdict) {
        (self.state.leaving, self.free_to_go) = (true, true);
        self.departure.get_or_insert(Departure { since: now, verdict });
        self.stop(now);
    }

    /// A failure of this machine in its running attempt, if it has one.
    fn own_failure(&self, now: Instant, kind: FailureKind, summary: String) -> Option<Failure> {
        let Work::Attempt { since } = self.work else { return None };
        Some(
            Failure::new(kind, self.hello.machine, summary)
                .during(self.state.attempt?, now.saturating_duration_since(since)),
        )
    }

    fn consider(&mut self, cause: Failure) {
        if self.state.cause.as_ref().is_none_or(|best| cause.outranks(best)) {
            self.state.cause = Some(cause);
        }
    }

    fn consider_all(&mut self, causes: impl IntoIterator<Item = Failure>) {
        causes.into_iter().for_each(|cause| self.consider(cause));
    }

    fn stop(&mut self, now: Instant) {
        // Trainers that are saving keep the time that they were given.
        let saving = self.halt.is_some() && self.state.stage == Stage::Training;
        self.halt(now, if saving { self.rules.shutdown_grace } else { self.rules.restart_grace }, true);
    }

    /// Begins a stop, widens it to the services, or brings its deadline forward.
    fn halt(&mut self, now: Instant, grace: Duration, complete: bool) {
        let is_attempt = match self.work {
            Work::None => return,
            Work::Preparing(_) => false,
            Work::Attempt { .. } => true,
        };
        let before = self.halt;
        if before.is_some_and(|before| before.complete && complete && !grace.is_zero()) {
            return;
        }
        let complete = complete || !is_attempt || before.is_some_and(|before| before.complete);
        let deadline = before.map_or(now + grace, |before| before.deadline.min(now + grace));
        if before.is_some_and(|before| (before.complete, before.deadline) == (complete, deadline)) {
            return;
        }
        self.halt = Some(Halt { deadline, complete });
        self.actions.push(if complete { Action::Stop { deadline } } else { Action::Save { deadline } });
        if complete && is_attempt {
            self.state.stage = Stage::Stopping;
        }
    }

    /// Does whatever the state now calls for.
    fn follow_through(&mut self, now: Instant) {
        if self.exited {
            return;
        }
        let unheard = self.stream.is_none() && self.state.stage == Stage::Serving;
        if self.halt.is_some() && (self.state.stage == Stage::Done || unheard) {
            // The trainers have saved, and no word will come that the services may go.
            self.stop(now);
        }
        self.confirm_stop();
        if self.work == Work::None {
            self.get_ready(now);
            self.conclude(now);
        }
        self.report(now);
        if let Some(code) =
            self.concluded.filter(|_| self.exit_deadline().is_some_and(|deadline| now >= deadline))
        {
            self.exited = true;
            self.actions.push(Action::Exit(code));
        }
    }

    fn conclude(&mut self, now: Instant) {
        if self.concluded.is_some() {
            return;
        }
        let verdict = match (&self.hello.ledger.verdict, &self.departure) {
            (Some(verdict), _) => {
                (self.state.stage, self.idle_since) = (Stage::Finished, now);
                verdict
            }
            // Until we may go, the job's own verdict could still come.
            (None, Some(departure)) if self.exit_deadline().is_some_and(|deadline| now >= deadline) => {
                &departure.verdict
            }
            _ => return,
        };
        self.concluded = Some(verdict.exit_code);
        self.actions.push(Action::Conclude(verdict.clone()));
    }

    fn report(&mut self, now: Instant) {
        let (heartbeat, age) = (self.heartbeat_deadline(), self.age(now));
        let Some(stream) = &mut self.stream else { return };
        let changed = stream.reported.as_ref().is_none_or(|(_, reported)| *reported != self.state);
        if changed || heartbeat.is_some_and(|due| now >= due) {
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

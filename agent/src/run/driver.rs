//! The main loop: feeds the lifecycle what happens, and does what it decides.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use paceline_core::lifecycle::{Action, Event, Lifecycle, Severity};
use paceline_model::{Directive, Failure, Probed, Readings, Report, Stacks, Stage, Want};
use paceline_plan::config::Config;
use paceline_plan::identity::Meeting;
use paceline_plan::launch::Needs;
use paceline_plan::process::Plan;
use paceline_support::clock;
use paceline_support::port::Reservation;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::TerminationLog;
use super::evidence::Evidence;
use super::preparation::Preparation;
use super::summary::Journal;
use crate::link::probe::{self, Beacon};
use crate::link::{News, Uplink};
use crate::output::Console;
use crate::status::{FOLLOW_INTERVAL, Query};
use crate::supervisor::Supervisor;
use crate::sys::{Signal, Signals};

/// For what the set-up left running, when the agent exits.
const DAEMON_GRACE: Duration = Duration::from_secs(2);
const REPORT_WITHIN: Duration = Duration::from_secs(10);
const PORTS_HELD: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Stopped {
    pub attempt: u32,
    at: Instant,
    pub first_progress: Option<Duration>,
    pub lasted: Duration,
}

pub(super) struct Driver<'a> {
    pub(super) config: Rc<Config>,
    needs: Needs,
    pub(super) lifecycle: Lifecycle,
    pub(super) supervisor: Supervisor,
    pub(super) preparation: Preparation,
    pub(super) console: Console,
    pub(super) termination_log: TerminationLog,
    pub(super) mend_socket: &'a dyn Fn(),
    uplink: Option<Uplink>,
    /// As given, or as last seen on the route to the coordinator.
    pub(super) address: Option<IpAddr>,
    /// Until the job's first attempt.
    beacon: Option<Beacon>,
    probing: JoinSet<Probed>,
    next_store: Reservation,
    /// Offered before, and perhaps in an assignment by now.
    earlier_stores: VecDeque<Reservation>,
    /// Stacks and logs that the coordinator has asked for, each in a report that has nothing else yet.
    errands: JoinSet<Report>,
    /// The TPU is being asked about a failure, and the end of the stop waits for its answer.
    inquiry: JoinSet<Option<Failure>>,
    /// What `agent env` prints once every machine has its own.
    pub(super) exported: Option<String>,
    /// Of the latest attempt.
    pub(super) plan: Plan,
    /// The last attempt to be stopped here.
    pub(super) stopped: Option<Stopped>,
    pub(super) logs_read_at: Option<Instant>,
    pub(super) journal: Journal,
    pub(super) evidence: Option<Evidence>,
    pub(super) reporting: JoinSet<()>,
    pub(super) has_started: bool,
    /// By a signal that came after the lifecycle had ended.
    was_told_to_go: bool,
    pub(super) idle_since: Instant,
    pub(super) events: VecDeque<Event>,
}

impl<'a> Driver<'a> {
    pub(super) fn new(
        config: Rc<Config>,
        incarnation: u64,
        supervisor: Supervisor,
        state_dir: &Path,
        console: Console,
        termination_log: TerminationLog,
        mend_socket: &'a dyn Fn(),
    ) -> Result<Self, String> {
        Ok(Self {
            needs: config.needs.clone(),
            lifecycle: Lifecycle::new(
                Instant::now(),
                config.hello(incarnation),
                crate::settings::rules(&config),
            ),
            preparation: Preparation::new(config.clone(), state_dir),
            beacon: open_beacon(&config),
            probing: JoinSet::new(),
            evidence: Evidence::new(&config),
            address: config.advertise.as_ref().map(|advertise| advertise.value),
            config,
            supervisor,
            console,
            termination_log,
            mend_socket,
            uplink: None,
            next_store: Reservation::new().map_err(|error| format!("cannot reserve a port: {error}"))?,
            earlier_stores: VecDeque::new(),
            errands: JoinSet::new(),
            plan: Plan::default(),
            stopped: None,
            logs_read_at: None,
            journal: Journal::default(),
            reporting: JoinSet::new(),
            inquiry: JoinSet::new(),
            exported: None,
            has_started: false,
            was_told_to_go: false,
            idle_since: Instant::now(),
            events: VecDeque::new(),
        })
    }

    /// Runs until the agent's part in the job is over, and gives its exit code.
    pub(super) async fn drive(
        &mut self,
        signals: &mut Signals,
        mut link: mpsc::Receiver<News>,
        queries: &mut mpsc::Receiver<Query>,
    ) -> u8 {
        let code = loop {
            if let Some(code) = self.settle() {
                break code;
            }
            tokio::select! {
                biased;
                signal = signals.next() => self.signalled(signal),
                () = clock::sleep_until(self.lifecycle.next_deadline()) => self.lifecycle.tick(Instant::now()),
                () = clock::sleep_until(self.supervisor.next_deadline()) => self.supervisor.poll(),
                Some(news) = link.recv() => {
                    let is_verdict = matches!(&news, News::Event(Event::Directive(Directive { order: Some(order), .. })) if order.want == Want::Finish);
                    self.hear(news);
                    if is_verdict {
                        self.let_followers_finish(&mut link, queries).await;
                    }
                }
                Some(event) = self.preparation.step_ended() => self.events.push_back(event),
                Some(blame) = self.inquiry.join_next() => self.end_inquiry(blame.ok().flatten()),
                Some(Ok(errand)) = self.errands.join_next() => self.report_errand(errand),
                Some(Ok(probed)) = self.probing.join_next() => self.events.push_back(Event::Probed(probed)),
                Some(query) = queries.recv() => self.answer(query),
                () = self.supervisor.hook_spoke() => self.supervisor.poll(),
            }
        };
        if self.lifecycle.hello().ledger.verdict.is_none() {
            self.let_followers_finish(&mut link, queries).await;
        }
        self.supervisor.stop_everything(Instant::now() + DAEMON_GRACE);
        while self.supervisor.is_stopping() {
            tokio::select! {
                _ = signals.next() => {}
                () = clock::sleep_until(self.supervisor.next_deadline()) => {}
            }
            self.supervisor.poll();
        }
        if tokio::time::timeout(REPORT_WITHIN, self.reporting.join_next()).await.is_err() {
            tracing::warn!("the disk that --report is on does not answer");
        }
        // The leader is last because it waits for this connection, which closes with the process.
        std::mem::forget(self.uplink.take().filter(|_| !self.config.stays_after_verdict));
        code
    }

    /// The log files go with us, and their last lines are the ones that `agent logs -f` waits for.
    async fn let_followers_finish(
        &mut self,
        link: &mut mpsc::Receiver<News>,
        queries: &mut mpsc::Receiver<Query>,
    ) {
        let patience = 3 * FOLLOW_INTERVAL;
        let is_followed = self.logs_read_at.is_some_and(|at| at.elapsed() < patience);
        let end = Instant::now() + patience;
        while is_followed && Instant::now() < end {
            tokio::select! {
                () = clock::sleep_until(Some(end)) => {}
                Some(news) = link.recv() => self.hear(news),
                Some(Ok(errand)) = self.errands.join_next() => self.report_errand(errand),
                Some(query) = queries.recv() => self.answer(query),
            }
        }
    }

    /// Whether the job itself has ended, and no signal has asked this pod to go.
    pub(super) fn has_verdict(&self) -> bool {
        self.lifecycle.hello().ledger.verdict.is_some()
            && !self.lifecycle.state().leaving
            && !self.was_told_to_go
    }

    pub(super) async fn await_interrupt(&mut self, signals: &mut Signals) {
        loop {
            let signal = signals.next().await;
            self.was_told_to_go |= !matches!(signal, Signal::SIGCHLD | Signal::SIGUSR1 | Signal::SIGUSR2);
            if signal == Signal::SIGINT {
                return;
            }
        }
    }

    /// Answers for the finished job until a signal comes.
    pub(super) async fn park(&mut self, signals: &mut Signals, queries: &mut mpsc::Receiver<Query>) {
        loop {
            tokio::select! {
                signal = signals.next() => match signal {
                    Signal::SIGCHLD => self.supervisor.poll(),
                    Signal::SIGUSR1 | Signal::SIGUSR2 => {}
                    _ => return,
                },
                Some(query) = queries.recv() => self.answer(query),
            }
        }
    }

    /// Passes events and actions back and forth until neither side has any.
    fn settle(&mut self) -> Option<u8> {
        loop {
            for action in self.lifecycle.take_actions() {
                if let Action::Exit(code) = action {
                    return Some(code);
                }
                self.perform(action);
            }
            self.events.extend(self.supervisor.take_events());
            let event = self.events.pop_front()?;
            if let (Event::Reaped, Some(evidence)) = (&event, &mut self.evidence) {
                evidence.keep_attempt(self.lifecycle.hello(), &self.console);
            }
            match event {
                Event::Prepared(None) if self.preparation.advance(&mut self.supervisor) => {}
                Event::Reaped if self.begin_inquiry() => {}
                // A sidecar's attempt lasts until the job's membership changes.
                Event::TrainersGone { succeeded: true, .. } if self.is_sidecar() => {}
                event @ Event::Directive(Directive { order: Some(_), .. }) => {
                    self.lifecycle.handle(Instant::now(), event);
                    self.note_ledger();
                    self.beacon.take_if(|_| self.lifecycle.hello().ledger.attempts > 0);
                }
                event => self.lifecycle.handle(Instant::now(), event),
            }
        }
    }

    fn is_sidecar(&self) -> bool {
        self.config.export.as_ref().is_some_and(|export| export.stays)
    }

    fn begin_inquiry(&mut self) -> bool {
        let state = self.lifecycle.state();
        let has_failed = state.stage == Stage::Stopping
            && state.cause.as_ref().is_some_and(|cause| !cause.lets_trainers_save());
        if let Some(lookup) = self.needs.tpu.clone().filter(|_| has_failed && self.inquiry.is_empty()) {
            self.inquiry.spawn(async move { paceline_store::tpu::blame(&lookup).await });
        }
        !self.inquiry.is_empty()
    }

    fn end_inquiry(&mut self, blame: Option<Failure>) {
        let blame =
            blame.map(|cause| Event::Failed(Failure { attempt: self.lifecycle.state().attempt, ..cause }));
        for event in blame.into_iter().chain([Event::Reaped]) {
            self.lifecycle.handle(Instant::now(), event);
        }
    }

    fn signalled(&mut self, signal: Signal) {
        match signal {
            Signal::SIGCHLD => self.supervisor.poll(),
            Signal::SIGUSR1 | Signal::SIGUSR2 => self.supervisor.forward(signal),
            Signal::SIGINT => self.events.push_back(Event::Cancel),
            _ => {
                tracing::info!("received {signal}");
                self.evidence.iter_mut().for_each(Evidence::signalled);
                self.events.push_back(Event::Terminate { signal: signal as u8, name: signal.as_str() });
            }
        }
    }

    fn hear(&mut self, news: News) {
        let event = match news {
            News::Connected(uplink) => {
                if self.config.advertise.is_none() {
                    self.address = uplink.address;
                }
                self.uplink = Some(uplink);
                Event::Connected
            }
            News::Event(Event::Directive(Directive { log_query: Some(asked), .. })) => {
                let (id, excerpt) = (asked.0, self.excerpt(asked.1));
                self.errands.spawn(async move {
                    Report { excerpt: Some((id, excerpt.await).into()), ..Report::default() }
                });
                return;
            }
            News::Event(event) => event,
        };
        self.events.push_back(event);
    }

    /// The attempt's time may be booked only after its processes have gone.
    fn note_stop(&mut self) {
        let attempt = self.lifecycle.state().attempt;
        if let Some((attempt, (first_progress, lasted))) = attempt.zip(self.supervisor.attempt_times())
            && self.stopped.is_none_or(|stopped| stopped.attempt != attempt)
        {
            self.stopped = Some(Stopped { attempt, at: Instant::now(), first_progress, lasted });
        }
    }

    fn perform(&mut self, action: Action) {
        if matches!(action, Action::Save { .. } | Action::Stop { .. }) {
            self.note_stop();
        }
        match action {
            Action::Report { hello, state } => self.report(Report { hello, state, ..Report::default() }),
            // A container that a sidecar serves may have read the port long ago.
            Action::RenewPort if self.is_sidecar() => {}
            Action::RenewPort => self.renew_port(),
            Action::Redial => self.uplink = None,
            Action::Prepare(what) => {
                self.preparation.plan(self.lifecycle.hello(), what);
                self.events.push_back(Event::Prepared(None));
            }
            Action::Probe(peer) => {
                self.probing = JoinSet::new();
                if let Some((peer, timeout)) = peer.zip(self.config.reach_timeout) {
                    self.probing.spawn(probe::probe(peer, timeout));
                }
            }
            Action::StandBy => self.stand_by(),
            Action::Start(assignment) => self.start(&assignment),
            Action::Save { .. } if self.is_sidecar() => {
                self.events.push_back(Event::TrainersGone { succeeded: false, serving: false })
            }
            Action::Save { deadline } => self.supervisor.stop(deadline, true),
            Action::Stop { deadline } => {
                self.idle_since = Instant::now();
                self.preparation.abandon();
                self.supervisor.stop(deadline, false);
            }
            Action::TakeStacks { survey } => {
                let (stacks, witness) =
                    (self.supervisor.stacks(), self.evidence.as_ref().map(Evidence::witness));
                self.errands.spawn(async move {
                    let stacks = stacks.await;
                    witness.inspect(|witness| witness(&stacks));
                    Report { stacks: Some(Stacks { stack_request: survey, stacks }), ..Report::default() }
                });
            }
            Action::Log(Severity::Info, text) => tracing::info!("{text}"),
            Action::Log(Severity::Warning, text) => tracing::warn!("{text}"),
            Action::Conclude(verdict) => self.conclude(&verdict),
            Action::Exit(_) => {}
        }
    }

    fn renew_port(&mut self) {
        match Reservation::new() {
            Ok(next) => self.earlier_stores.push_front(std::mem::replace(&mut self.next_store, next)),
            Err(error) => {
                tracing::warn!("cannot reserve another port, so the next attempt reuses the last: {error}")
            }
        }
        self.earlier_stores.truncate(PORTS_HELD);
    }

    pub(super) fn readings(&mut self) -> Readings {
        let service_port = self.needs.ports.first().copied().unwrap_or(self.next_store.port);
        let mut readings = Readings {
            address: self.address,
            store_port: self.next_store.port,
            service_port,
            probe_port: self.beacon.as_ref().map_or(0, |beacon| beacon.port),
            fetched: self.preparation.fetched(),
            ..self.supervisor.readings()
        };
        let stopped = self.stopped.filter(|stopped| Some(stopped.attempt) == self.lifecycle.state().attempt);
        if let Some(Stopped { at, first_progress, lasted, .. }) =
            stopped.filter(|_| readings.running_for.is_zero())
        {
            (readings.running_for, readings.first_progress_after) = (lasted + at.elapsed(), first_progress);
        }
        // A sidecar sees no output, which is not the trainers' silence.
        Readings { quiet_for: readings.quiet_for.or(self.is_sidecar().then_some(Duration::ZERO)), ..readings }
    }

    fn report_errand(&mut self, errand: Report) {
        self.report(Report { state: self.lifecycle.state().clone(), ..errand });
    }

    fn report(&mut self, report: Report) {
        let report = Report { readings: self.readings(), ..report };
        if let Some(uplink) = &self.uplink {
            uplink.send(report);
        }
    }
}

/// On the addresses that the peers can reach this machine at, and no others.
fn open_beacon(config: &Config) -> Option<Beacon> {
    let address = match &config.identity.meeting {
        _ if config.needs.clone().has_given_ports => return None,
        Meeting::Alone => return None,
        Meeting::Host(address) => Some(address.ip()),
        Meeting::Leader(target) | Meeting::Standalone(target) => target
            .is_loopback()
            .then(|| target.ip().filter(IpAddr::is_ipv6).unwrap_or(Ipv4Addr::LOCALHOST.into())),
    };
    // An advertised address that is not ours fails the checks.
    config
        .reach_timeout
        .and_then(|_| Beacon::open(config.advertise.as_ref().map(|own| own.value).or(address)).ok())
}

//! The main loop: feeds the lifecycle what happens, and does what it decides.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use paceline_proto::{
    Assignment, Hello, JobStatus, MachineStatus, Phase, Report, Stacks, Stage, State, Verdict, Vitals,
    exit_code, text,
};
use paceline_support::clock;
use paceline_support::port::Reservation;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::TerminationLog;
use crate::checks::{Checked, Checks};
use crate::config::Config;
use crate::framework::{Launch, Plan, Role, Variables};
use crate::host::network;
use crate::lifecycle::{Action, Event, Lifecycle, Severity};
use crate::link::{News, Uplink};
use crate::status::Query;
use crate::supervisor::Supervisor;
use crate::sys::{Signal, Signals};

/// For what the set-up left running, when the agent exits.
const DAEMON_GRACE: Duration = Duration::from_secs(2);
const PORTS_HELD: usize = 4;

pub(super) struct Driver {
    config: Rc<Config>,
    lifecycle: Lifecycle,
    supervisor: Supervisor,
    termination_log: TerminationLog,
    uplink: Option<Uplink>,
    /// As given, or as last seen on the route to the coordinator.
    address: Option<IpAddr>,
    next_store: Reservation,
    /// Offered before, and perhaps in an assignment by now.
    earlier_stores: VecDeque<Reservation>,
    /// The set-up is running, and the checks follow it.
    checks_pending: bool,
    checks: JoinSet<Checked>,
    surveys: JoinSet<Stacks>,
    graph: Option<String>,
    has_started: bool,
    idle_since: Instant,
    events: VecDeque<Event>,
}

impl Driver {
    pub(super) fn new(
        config: Rc<Config>,
        incarnation: u64,
        supervisor: Supervisor,
        termination_log: TerminationLog,
    ) -> Result<Self, String> {
        Ok(Self {
            lifecycle: Lifecycle::new(Instant::now(), config.hello(incarnation), config.rules()),
            address: config.advertise.as_ref().map(|advertise| advertise.value),
            config,
            supervisor,
            termination_log,
            uplink: None,
            next_store: Reservation::new().map_err(|error| format!("cannot reserve a port: {error}"))?,
            earlier_stores: VecDeque::new(),
            checks_pending: false,
            checks: JoinSet::new(),
            surveys: JoinSet::new(),
            graph: None,
            has_started: false,
            idle_since: Instant::now(),
            events: VecDeque::new(),
        })
    }

    /// Runs until the agent is to exit, and says with which code.
    pub(super) async fn drive(
        mut self,
        signals: &mut Signals,
        mut link: mpsc::Receiver<News>,
        mut queries: mpsc::Receiver<Query>,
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
                Some(news) = link.recv() => self.hear(news),
                Some(Ok(checked)) = self.checks.join_next() => self.checked(checked),
                Some(Ok(stacks)) = self.surveys.join_next() => self.report(None, self.lifecycle.state().clone(), Some(stacks)),
                Some(query) = queries.recv() => self.answer(query),
                () = self.supervisor.hook_spoke() => self.supervisor.poll(),
            }
        };
        self.supervisor.stop_everything(Instant::now() + DAEMON_GRACE);
        while self.supervisor.is_stopping() {
            tokio::select! {
                _ = signals.next() => {}
                () = clock::sleep_until(self.supervisor.next_deadline()) => {}
            }
            self.supervisor.poll();
        }
        // The connection closes with the process, which is how the leader knows that it is last.
        std::mem::forget(self.uplink);
        code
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
            match self.events.pop_front()? {
                Event::Prepared(None) if std::mem::take(&mut self.checks_pending) => self.check(),
                event => self.lifecycle.handle(Instant::now(), event),
            }
        }
    }

    fn signalled(&mut self, signal: Signal) {
        match signal {
            Signal::SIGCHLD => self.supervisor.poll(),
            Signal::SIGUSR1 | Signal::SIGUSR2 => self.supervisor.forward(signal),
            Signal::SIGINT => self.events.push_back(Event::Cancel),
            _ => {
                tracing::info!("received {signal}");
                self.events.push_back(Event::Terminate { signal: signal as u8 });
            }
        }
    }

    fn hear(&mut self, news: News) {
        self.events.push_back(match news {
            News::Connected(uplink) => {
                if self.config.advertise.is_none() {
                    self.address = uplink.address;
                }
                self.uplink = Some(uplink);
                Event::Connected
            }
            News::Event(event) => event,
        });
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Report { hello, state } => self.report(hello, state, None),
            Action::RenewPort => self.renew_port(),
            Action::Redial => self.uplink = None,
            Action::Prepare => self.prepare(),
            Action::PrepareRestart { attempt } => {
                let command = self.config.before_restart.as_deref().unwrap_or_default();
                self.supervisor.run_command("before-restart", command, self.command_variables(attempt));
            }
            Action::Start(assignment) => self.start(&assignment),
            Action::Save { deadline } => self.supervisor.stop(deadline, true),
            Action::Stop { deadline } => {
                (self.checks_pending, self.idle_since) = (false, Instant::now());
                self.checks.detach_all();
                self.supervisor.stop(deadline, false);
            }
            Action::TakeStacks { survey } => {
                let stacks = self.supervisor.stacks();
                self.surveys.spawn(async move { Stacks { survey, stacks: stacks.await } });
            }
            Action::Log(Severity::Info, text) => tracing::info!("{text}"),
            Action::Log(Severity::Warning, text) => tracing::warn!("{text}"),
            Action::Conclude(verdict) => self.conclude(&verdict),
            Action::Exit(_) => {}
        }
    }

    fn prepare(&mut self) {
        match &self.config.setup {
            Some(setup) => {
                self.checks_pending = true;
                self.supervisor.run_command("setup", setup, self.command_variables(0));
            }
            None => self.check(),
        }
    }

    /// What is known before a rendezvous.
    fn command_variables(&self, attempt: u32) -> Variables {
        let hello = self.lifecycle.hello();
        let mut variables = Variables::default();
        variables
            .set("NUM_MACHINES", hello.shape.machines)
            .set("PACELINE_ATTEMPT", attempt)
            .set("PYTHONUNBUFFERED", 1);
        if let Some(machine) = hello.machine {
            variables.set("MACHINE_ID", machine);
        }
        variables
    }

    fn check(&mut self) {
        let checks = Checks::new(&self.config);
        self.checks.spawn_blocking(move || checks.run());
    }

    fn checked(&mut self, Checked { failure, warnings, graph }: Checked) {
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.graph = graph;
        self.events.push_back(Event::Prepared(failure));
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

    fn start(&mut self, assignment: &Assignment) {
        let interface =
            network::interface_of(assignment.address, &network::addresses()).map(|interface| interface.name);
        let folder = self.supervisor.folder().to_owned();
        let launch = Launch {
            assignment,
            job: &self.config.identity.job,
            interface: interface.as_deref(),
            folder: &folder,
        };
        let plan = Plan::new(&*self.config.framework, &self.config.workload, &launch);
        if !std::mem::replace(&mut self.has_started, true) {
            plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        let roles = plan.processes.chunk_by(|a, b| a.role == b.role).map(|group| {
            let ranks: Vec<u32> = group.iter().map(|process| process.rank).collect();
            let role = group.first().map_or(Role::Trainer, |process| process.role).name();
            format!("{role} {}", text::numbered("rank", &ranks, ranks.len()))
        });
        let (Assignment { attempt, slot, machines, address, .. }, roles) =
            (assignment, roles.collect::<Vec<_>>().join("; "));
        tracing::info!("attempt {attempt} starts on machine {slot} of {machines}, at {address}: {roles}");
        self.supervisor.start(&plan, &launch, self.graph.clone());
    }

    fn vitals(&mut self) -> Vitals {
        let service_port =
            self.config.framework.needs().ports.first().copied().unwrap_or(self.next_store.port);
        Vitals {
            address: self.address,
            store_port: self.next_store.port,
            service_port,
            ..self.supervisor.vitals()
        }
    }

    fn report(&mut self, hello: Option<Box<Hello>>, state: State, stacks: Option<Stacks>) {
        let report = Report { hello, state, vitals: self.vitals(), stacks };
        if let Some(uplink) = &self.uplink {
            uplink.send(report);
        }
    }

    fn conclude(&self, verdict: &Verdict) {
        if (exit_code::FAILURE..=exit_code::NOT_FOUND).contains(&verdict.exit_code) {
            tracing::error!("{verdict}")
        } else {
            tracing::info!("{verdict}")
        }
        self.termination_log.write(&verdict.to_string());
    }

    fn answer(&mut self, query: Query) {
        match query {
            Query::Knowledge(asker) => drop(asker.send(self.knowledge())),
            Query::Stacks(asker) => {
                let stacks = self.supervisor.stacks();
                tokio::spawn(async move { asker.send(stacks.await) });
            }
        }
    }

    fn knowledge(&mut self) -> JobStatus {
        let vitals = self.vitals();
        let (hello, state) = (self.lifecycle.hello(), self.lifecycle.state());
        let mut status =
            JobStatus::new(&hello.job, hello.shape.machines, hello.policy.max_restarts, &hello.ledger);
        if status.phase == Phase::Running && state.cause.is_some() {
            status.phase = if state.stage == Stage::Ready { Phase::Waiting } else { Phase::Stopping };
        }
        status.phase_for =
            if status.phase == Phase::Running { vitals.running_for } else { self.idle_since.elapsed() };
        status.failures.extend(state.cause.clone().filter(|_| status.verdict.is_none()));
        status.machines = vec![MachineStatus::new(hello.machine.unwrap_or(0), state, &vitals)];
        status.coordinator_error = self.lifecycle.link_error().map(String::from);
        status.waiting_for = self.lifecycle.waiting_for();
        status
    }
}

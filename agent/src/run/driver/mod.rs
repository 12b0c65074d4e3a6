//! The main loop: tells the lifecycle what happens, and does what it decides.

mod leaving;

use std::io::Write;
use std::rc::Rc;
use std::time::Instant;

use futures_util::future::{LocalBoxFuture, OptionFuture, Shared};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use paceline_core::lifecycle::{Action, Event, Lifecycle, Severity};
use paceline_core::stacks;
use paceline_model::checkpoint::SaveId;
use paceline_model::{
    Assignment, Directive, Excerpt, Figures, JobStatus, LogQuery, Occasion, Readings, Report, RunId, Stack,
    Stacks, Verdict, exit_code, limits, text,
};
use paceline_plan::config::Config;
use paceline_plan::process::Plan;
use paceline_process::monitor::{Evidence, Monitors};
use paceline_process::output::Console;
use paceline_process::supervisor::{self, Supervisor};
use paceline_process::sys::{Signal, Signals};
use paceline_store::checkpoint::{self, CheckpointManager};
use paceline_support::clock;
use tokio::sync::{mpsc, watch};
use tokio::time::MissedTickBehavior;

use super::executor::{Attempt, Executor, Pending};
use super::outcome::Outcome;
use super::ports::Ports;
use super::preparation::Preparation;
use crate::link::{News, Uplink, probe};
use crate::status::{self, Query};

pub(super) struct Driver<'a> {
    pub config: Rc<Config>,
    pub lifecycle: Lifecycle,
    pub supervisor: Supervisor,
    pub monitors: Monitors,
    pub executor: Box<dyn Executor>,
    pub preparation: Preparation,
    pub ports: Ports,
    pub manager: CheckpointManager,
    pub outcome: Outcome,
    pub console: Console,
    pub scrapes: watch::Receiver<Option<Instant>>,
    pub born: Instant,
    /// Called at each start.
    pub mend_socket: Box<dyn Fn()>,
    pub signals: &'a mut Signals,
    pub queries: mpsc::Receiver<Query>,
    pub uplink: Option<Uplink>,
    pub ongoing: Ongoing,
    /// Of the latest attempt.
    pub plan: Option<Plan>,
}

/// What the driver has begun, and waits for.
#[derive(Default)]
pub(super) struct Ongoing {
    /// A step of the preparation, a collection or an export. The lifecycle waits for one thing at a time.
    pending: Option<Pending>,
    probing: Option<Pending>,
    /// Stacks and logs that the coordinator has asked for, each in a report that has nothing else yet.
    replies: FuturesUnordered<LocalBoxFuture<'static, Option<Report>>>,
    /// Of processes that are about to be killed.
    last_stacks: Option<LocalBoxFuture<'static, Vec<Stack>>>,
    /// Taken before a stop for a mismatch. The coordinator's request may come when the ranks have gone.
    last_look: Option<Shared<LocalBoxFuture<'static, Evidence>>>,
}

/// `None` at once if nothing is pending.
async fn finished<T>(slot: &mut Option<LocalBoxFuture<'static, T>>) -> Option<T> {
    let event = OptionFuture::from(slot.as_mut()).await;
    *slot = None;
    event
}

impl Driver<'_> {
    /// Runs until the agent's part in the job is over, and gives its exit code.
    pub(super) async fn drive(&mut self, mut link: mpsc::Receiver<News>) -> u8 {
        let mut heartbeats = tokio::time::interval(limits::heartbeat_interval(self.config.lost_after));
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.monitors.sample(self.supervisor.scene());
        heartbeats.reset();
        loop {
            if let Some(code) =
                self.lifecycle.take_actions().into_iter().find_map(|action| self.perform(action))
            {
                return code;
            }
            if self.outcome.recorder.is_due(&self.lifecycle) {
                self.record(None);
            }
            tokio::select! {
                biased;
                signal = self.signals.next() => self.signalled(signal),
                () = clock::sleep_until(self.lifecycle.next_deadline()) => self.lifecycle.tick(Instant::now()),
                Some(stacks) = finished(&mut self.ongoing.last_stacks) => self.log_last(stacks),
                event = self.supervisor.next_event() => self.supervised(event),
                news = self.manager.next() => self.hear_of_checkpoints(news),
                Some(event) = finished(&mut self.ongoing.pending) => self.handle(event),
                Some(news) = link.recv() => self.hear(news),
                Some(event) = finished(&mut self.ongoing.probing) => self.handle(event),
                Some(reply) = self.ongoing.replies.next() => reply.into_iter().for_each(|reply| self.reply(reply)),
                _ = heartbeats.tick() => self.take_readings(),
                Some(query) = self.queries.recv() => self.answer(query),
            }
        }
    }

    fn hear_of_checkpoints(&mut self, news: checkpoint::News) {
        match news {
            checkpoint::News::Inventory(inventory) => self.handle(Event::Inventory(inventory)),
            checkpoint::News::Failed(failure) => self.handle(Event::CannotKeepCheckpoints(*failure)),
            checkpoint::News::Reviewed { pid, verdict, resume } => {
                resume.into_iter().for_each(|resume| self.handle(Event::Resumed(resume)));
                self.supervisor.reviewed(pid, verdict);
            }
        }
    }

    fn vouch(&self) {
        if let Some(until) = self.lifecycle.in_contact_until() {
            self.supervisor.vouch_until(until);
        }
    }

    fn take_readings(&mut self) {
        self.vouch();
        self.monitors.sample(self.supervisor.scene());
        self.handle(Event::Paced(self.supervisor.training().into()));
    }

    fn handle(&mut self, event: Event) {
        self.lifecycle.handle(Instant::now(), event);
    }

    fn supervised(&mut self, event: supervisor::Event) {
        let event = match event {
            supervisor::Event::CommandEnded(failure) => Event::Prepared(failure),
            supervisor::Event::Started => {
                self.manager.watch(self.supervisor.observer());
                Event::Started
            }
            supervisor::Event::Failed(failure) => Event::Failed(failure),
            supervisor::Event::Unfit(failure) => Event::Unfit(failure),
            supervisor::Event::Finished(failure) => Event::Finished(failure),
            supervisor::Event::Stuck(failure) => Event::Stuck(failure),
            supervisor::Event::SaveKilled => Event::SaveKilled,
            supervisor::Event::Resumed(resume) => Event::Resumed(resume),
            supervisor::Event::Serves => Event::Serves,
            supervisor::Event::RepeatsBatches => Event::RepeatsBatches,
            supervisor::Event::Fact(fact) => Event::Fact(fact),
            supervisor::Event::Listens(listens) => Event::Listens(listens),
            supervisor::Event::Answered(answer) => Event::Answered(answer),
            supervisor::Event::Review(process) => return self.manager.review(process),
            supervisor::Event::Journal => {
                self.manager.journal_grew();
                self.vouch();
                // From here on a restart waits for an inventory, though the checkpoint manager has yet to make its first.
                if self.lifecycle.state().inventory.is_some() {
                    return;
                }
                Event::Inventory(Box::default())
            }
            supervisor::Event::TrainersGone { succeeded, serving } => {
                Event::TrainersGone { succeeded, serving }
            }
            supervisor::Event::Reaped => Event::Reaped,
        };
        self.handle(event);
    }

    fn signalled(&mut self, signal: Signal) {
        match signal {
            Signal::SIGCHLD => self.supervisor.poll(),
            Signal::SIGUSR1 | Signal::SIGUSR2 => self.supervisor.forward(signal),
            Signal::SIGINT => self.handle(Event::Cancel),
            _ => {
                tracing::info!("received {signal}");
                (signal == Signal::SIGTERM).then(|| self.supervisor.terminated());
                self.handle(Event::Terminate { signal: signal as u8, name: signal.as_str() });
            }
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Connected(uplink) => {
                self.ports.connected_from(uplink.address);
                self.uplink = Some(uplink);
                self.handle(Event::Connected);
            }
            News::Event(Event::Directive(Directive { log_query: Some(asked), .. })) => {
                let (id, query) = *asked;
                let reply =
                    move |excerpt| Some(Report { excerpt: Some((id, excerpt).into()), ..Report::default() });
                let excerpt = self.excerpt(query);
                self.ongoing.replies.push(excerpt.map(reply).boxed_local());
            }
            News::Event(event) => self.handle(event),
        }
    }

    /// Gives the exit code, if that is the action.
    fn perform(&mut self, action: Action) -> Option<u8> {
        let Self { config, lifecycle, supervisor, monitors, executor, ports, manager, outcome, .. } = self;
        match action {
            Action::Report { hello, state } => self.report(Report { hello, state, ..Report::default() }),
            Action::RenewPort => _ = executor.renews_port().then(|| ports.renew_store()),
            Action::Redial => self.uplink = None,
            Action::Prepare(step) => {
                self.ongoing.pending =
                    self.preparation.begin(step, lifecycle.hello().machine, supervisor, monitors)
            }
            Action::Abort { deadline } => {
                self.ongoing.pending = None;
                supervisor.stop(deadline, false);
            }
            Action::Probe(peer) => {
                let probe = |(peer, timeout)| probe::probe(peer, timeout).map(Event::Probed).boxed_local();
                self.ongoing.probing = peer.zip(config.reach_timeout).map(probe);
            }
            Action::TakeInventory { attempt } => {
                let ledger = &lifecycle.hello().ledger;
                let cause = ledger.failures.last().filter(|it| it.attempt == attempt.checked_sub(1));
                let asks_bucket = lifecycle.writes_report() && ledger.verdict.is_none() && !ledger.open;
                manager.take_inventory(attempt, asks_bucket, cause);
            }
            Action::OfferDisk => manager.offer_disk(),
            Action::DiskTask(disk_task) => manager.take_up(disk_task.as_deref()),
            Action::CloseProbePort => ports.probe = None,
            Action::StandBy if config.warm.is_some() => match &self.plan {
                None => supervisor.warm_up(&self.preparation.guess_plan(ports.address, supervisor.folder())),
                // Its attempt may have ended before Python was up.
                Some(plan) if !supervisor.has_seen_the_hook() => supervisor.warm_up(plan),
                Some(_) => {}
            },
            Action::StandBy => {}
            Action::Start(assignment) => {
                self.ongoing.last_look = None;
                self.start(&assignment);
            }
            Action::Collect(occasion) => {
                let evidence = self.collect(occasion).boxed_local().shared();
                self.ongoing.last_look = (occasion == Occasion::Mismatch).then(|| evidence.clone());
                self.ongoing.pending =
                    Some(evidence.map(|evidence| Event::Collected(evidence.cause)).boxed_local());
            }
            Action::ReleaseClients => supervisor.release_clients(),
            Action::SaveRequest(call) => supervisor.call(call),
            Action::Save { deadline } => self.ongoing.pending = executor.stop(supervisor, deadline, true),
            Action::Stop { deadline } => {
                supervisor.note_failure(self.lifecycle.failure());
                self.ongoing.pending = executor.stop(supervisor, deadline, false);
            }
            Action::TakeStacks { request } => {
                let look = || self.collect(Occasion::Request).boxed_local().shared();
                let evidence = self.ongoing.last_look.clone().unwrap_or_else(look);
                // With only some stacks, it is truer that this machine did not answer.
                let reply = evidence.map(move |found| {
                    let stacks = Some(Stacks { stack_request: request, stacks: found.stacks });
                    (!found.is_partial).then(|| Report { stacks, ..Report::default() })
                });
                self.ongoing.replies.push(reply.boxed_local());
            }
            Action::LogLastStacks => {
                self.ongoing.last_stacks =
                    Some(self.collect(Occasion::Kill).map(|found| found.stacks).boxed_local())
            }
            Action::Log(Severity::Info, text) => tracing::info!("{text}"),
            Action::Log(Severity::Warning, text) => tracing::warn!("{text}"),
            Action::Announce(event) => {
                outcome.notifier.iter().for_each(|it| it.post(event.body(&config.identity.job)))
            }
            Action::UploadLogs { attempt } => {
                if let Some(uploader) = &mut outcome.uploader {
                    uploader.keep_attempt(lifecycle.hello(), attempt, &self.console);
                }
            }
            Action::UploadReport if outcome.uploader.is_some() => {
                let status = self.status();
                self.outcome.report(&self.lifecycle, &status, None, true);
            }
            Action::Conclude(verdict) => {
                match executor.take_result().filter(|_| verdict.exit_code == exit_code::SUCCESS) {
                    Some(result) => _ = self.console.out.write_all(result.as_bytes()),
                    None => {
                        let status = self.status();
                        self.outcome.conclude(&verdict, Figures::of(&status));
                        self.record(Some(&verdict));
                    }
                }
            }
            Action::Summarize { verdict, uploads } if executor.has_processes() => {
                let status = self.status();
                self.outcome.report(&self.lifecycle, &status, Some(&verdict), uploads);
            }
            Action::UploadReport | Action::Summarize { .. } => {}
            Action::Exit(code) => return Some(code),
        }
        None
    }

    fn collect(&self, occasion: Occasion) -> impl Future<Output = Evidence> + use<> {
        self.monitors.collect(occasion, self.supervisor.scene())
    }

    fn start(&mut self, assignment: &Assignment) {
        let Self {
            config, lifecycle, supervisor, executor, preparation, manager, outcome, mend_socket, ..
        } = self;
        mend_socket();
        let (mut plan, hello) =
            (preparation.plan(assignment, executor.folder(supervisor)), lifecycle.hello());
        if let Some(path) = assignment.resume_path.as_ref().and_then(|it| config.resume(&mut plan, it)) {
            tracing::info!("the command gets --resume-args, for {path}");
        }
        let saves = manager.begin(SaveId::first_of(&hello.ledger, assignment.store));
        plan.warnings.iter().filter(|_| self.plan.is_none()).for_each(|warning| tracing::warn!("{warning}"));
        let (machine, run) = (hello.machine.unwrap_or(assignment.slot), hello.ledger.run.unwrap_or(RunId(0)));
        self.ongoing.pending =
            executor.start(supervisor, Attempt { plan: &plan, assignment, machine, run, saves });
        self.plan = Some(plan);
        outcome.uploader.iter_mut().for_each(|uploader| uploader.note_stacks(Vec::new()));
    }

    fn readings(&self) -> Readings {
        let fetched = self.preparation.fetched().or(self.manager.fetched());
        let mut readings = Readings { fetched, ..self.executor.readings(&self.supervisor) };
        self.monitors.fill(&mut readings);
        self.ports.fill(&mut readings);
        self.lifecycle.timed(Instant::now(), readings)
    }

    fn status(&self) -> JobStatus {
        self.lifecycle.status(Instant::now(), &self.readings())
    }

    fn record(&mut self, verdict: Option<&Verdict>) {
        let status = self.lifecycle.status_to_keep(Instant::now(), &self.readings());
        self.outcome.recorder.note(&self.lifecycle, &status, verdict);
    }

    fn report(&self, report: Report) {
        if let Some(uplink) = &self.uplink {
            uplink.send(Report { readings: self.readings(), ..report });
        }
    }

    fn reply(&mut self, reply: Report) {
        if let Some((uploader, stacks)) = self.outcome.uploader.as_mut().zip(reply.stacks.as_ref()) {
            uploader.note_stacks(stacks.stacks.clone());
        }
        self.report(Report { state: self.lifecycle.state().clone(), ..reply });
    }

    fn log_last(&mut self, mut stacks: Vec<Stack>) {
        // The others have obeyed.
        stacks.retain(|stack| !stack.frames.is_empty() || !stack.condition.is_empty());
        if !stacks.is_empty() {
            let listing = stacks::list(self.lifecycle.hello().machine.unwrap_or(0), stacks.clone());
            tracing::warn!(
                "the grace period is ending, and these have not exited:{}",
                text::quoted(&listing)
            );
            if let Some(uploader) = &mut self.outcome.uploader {
                uploader.note_last_stacks(stacks);
            }
        }
    }

    fn answer(&mut self, query: Query) {
        match query {
            Query::Status(asker) => drop(asker.send(self.status())),
            Query::Metrics(asker) => {
                drop(asker.send(status::measure(&self.status(), &self.readings(), self.monitors.gauges())))
            }
            Query::Environment(asker) => drop(
                asker.send(status::environment(&self.config, self.plan.as_ref().unwrap_or(&Plan::default()))),
            ),
            Query::Stacks(asker) => {
                drop(tokio::spawn(self.collect(Occasion::Request).map(|found| asker.send(found.stacks))))
            }
            Query::Logs(query, asker) => {
                drop(tokio::spawn(self.excerpt(query).map(|excerpt| asker.send(excerpt))))
            }
        }
    }

    fn excerpt(&mut self, query: LogQuery) -> impl Future<Output = Excerpt> + use<> {
        self.handle(Event::LogsRead);
        let error = match self.config.logs.size {
            _ if !self.executor.has_processes() => Some("that agent starts no process, so it has no logs"),
            None => Some("that machine keeps no logs, as its --log-size is off"),
            Some(_) => None,
        };
        let excerpt = self.console.archive.read(query);
        excerpt.map(move |excerpt| Excerpt { error: error.map(String::from).or(excerpt.error), ..excerpt })
    }
}

//! One job's course: gather, run, stop, and again, until a verdict.

mod accounts;
mod admission;
mod ending;
mod gathering;
mod liveness;
mod probes;
mod progress;
mod resizing;
mod seating;
mod status;
mod suspects;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use accounts::Books;
pub use accounts::Timings;
pub(super) use admission::Offer;
use paceline_model::{
    Directive, Failure, FailureKind, Hello, Ledger, Memory, Order, Policy, Readings, Shape, Stacks, State,
    Verdict, Waiting, Want, limits,
};

use super::holder::Holder;
use super::launch::Launch;
use super::seats::{Group, Mark, Seats};
use super::watch::Watch;
use super::{Effect, StreamId, Turn, budget};

enum Phase {
    Gathering {
        not_before: Instant,
    },
    /// With no launch, an earlier coordinator started the attempt.
    Running {
        launch: Option<Launch>,
    },
    /// While `saving`, services stay up for the trainers' checkpoint.
    Stopping {
        cause: Failure,
        saving: bool,
    },
    Finished {
        lingering: bool,
    },
    /// To be forgotten. That is always safe: any agent that is left brings the ledger back.
    Abandoned,
}

pub(super) struct Job {
    name: String,
    /// Machine 0's agent hosts this coordinator.
    hosted: bool,
    shape: Shape,
    policy: Policy,
    ledger: Arc<Ledger>,
    phase: Phase,
    phase_since: Instant,
    attempt_since: Instant,
    /// When the run was first learned from an agent. Absent for a run that began here.
    recovered_at: Option<Instant>,
    seats: Seats,
    /// Agents with processes and no place, and when each counts as silent. No attempt starts before.
    unseated_busy: BTreeMap<StreamId, Instant>,
    /// Waiting agents that carry another run.
    rivals: BTreeSet<StreamId>,
    /// Agents that came after the end, and until when each waits for a rerun.
    latecomers: BTreeMap<StreamId, Instant>,
    /// The highest admission number given or seen.
    admissions: u64,
    host_address: Option<IpAddr>,
    /// As last reported for the host of the coordinator before this one.
    former_host_memory: Option<Memory>,
    former_host_heard: Option<Instant>,
    last_refusal: Option<String>,
    /// Until when some machine is taken to be fetching its data.
    fetching_until: Option<Instant>,
    /// Since when there have been enough machines for a first attempt.
    quorum_since: Option<Instant>,
    /// The next attempt's machines are settled, and are dialing each other.
    is_probing: bool,
    /// When the last call ends for a larger attempt.
    grow_at: Option<Instant>,
    /// When to look for silent machines.
    sweep_at: Option<Instant>,
    watch: Watch,
    books: Books,
}

impl Job {
    pub(super) fn new(now: Instant, hello: &Hello, hosted: bool) -> Self {
        Self {
            name: hello.job.clone(),
            hosted,
            shape: hello.shape.clone(),
            policy: hello.policy,
            ledger: Arc::default(),
            phase: Phase::Gathering { not_before: now },
            phase_since: now,
            attempt_since: now,
            recovered_at: None,
            seats: Seats::new(hello.shape.size),
            unseated_busy: BTreeMap::new(),
            rivals: BTreeSet::new(),
            latecomers: BTreeMap::new(),
            admissions: 0,
            host_address: None,
            former_host_memory: None,
            former_host_heard: None,
            last_refusal: None,
            fetching_until: None,
            quorum_since: None,
            is_probing: false,
            grow_at: None,
            sweep_at: None,
            watch: Watch::new(now),
            books: Books::new(now),
        }
    }

    pub(super) fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    pub(super) fn stream_of(&self, machine: u32) -> Option<StreamId> {
        self.seats.get(machine)?.stream
    }

    pub(super) fn report(
        &mut self,
        turn: &mut Turn,
        machine: u32,
        state: State,
        readings: Readings,
        stacks: Option<Stacks>,
    ) {
        let first_effect = turn.effects.len();
        self.seats.update(machine, |holder| {
            (holder.heard, holder.state, holder.readings) = (turn.now, state, readings)
        });
        if let Some(stacks) = stacks {
            self.watch.answer(machine, stacks);
        }
        self.examine(turn, machine);
        self.announce_unfitness(turn, machine);
        self.advance(turn);
        self.release(turn, machine);
        if let Some(stream) = self.stream_of(machine)
            && !self.has_just_had_orders(turn.now, machine)
            && !turn
                .effects
                .iter()
                .skip(first_effect)
                .any(|sent| matches!(sent, Effect::Send(to, _) if *to == stream))
        {
            turn.effects.push(Effect::Send(stream, self.pulse(turn.now)));
        }
    }

    /// Its reports then need no answer, which spares a restart a third of its messages.
    fn has_just_had_orders(&self, now: Instant, machine: u32) -> bool {
        let is_recent =
            |holder: &Holder| now < self.phase_since + limits::heartbeat_interval(holder.lost_after) / 2;
        matches!(self.phase, Phase::Running { .. } | Phase::Stopping { .. })
            && self.seats.get(machine).is_some_and(is_recent)
    }

    pub(super) fn tick(&mut self, turn: &mut Turn) {
        self.sweep(turn);
        self.advance(turn);
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let awaiting = self.seats.count(Mark::Awaited) > 0;
        let phase = match self.phase {
            Phase::Gathering { not_before } => Some(self.gathering_deadline(not_before)),
            Phase::Running { .. } if awaiting => self.recovery_deadline(),
            Phase::Running { .. } => self.alarm().into_iter().chain(self.grow_at).min(),
            Phase::Stopping { .. } if self.seats.count(Mark::Unreaped) == 0 => self.reconnects_end(),
            Phase::Stopping { .. } => None,
            Phase::Finished { .. } => self.ending_deadline(),
            Phase::Abandoned => return None,
        };
        [phase, self.sweep_at, self.watch.survey_deadline()].into_iter().flatten().min()
    }

    /// Draws the consequences of what one machine last said.
    fn examine(&mut self, turn: &mut Turn, machine: u32) {
        let Some(holder) = self.seats.get(machine) else { return };
        if holder.run.is_some_and(|run| !self.ledger.covers(run)) {
            // A terminating agent, whose run has not been confirmed by any other.
            return;
        }
        if holder.readings.fetched.is_some() {
            let next_report = holder.heard + 2 * limits::heartbeat_interval(holder.lost_after);
            self.fetching_until = self.fetching_until.max(Some(next_report));
        }
        let attempt = self.ledger.attempt();
        let is_in_attempt = self.ledger.open && self.seats.slot(machine).is_some();
        if is_in_attempt && holder.state.attempt == attempt && !holder.readings.running_for.is_zero() {
            self.watch.observe(turn.now, &holder.readings);
            self.books.observe(&holder.readings);
            let started = turn.now.checked_sub(holder.readings.running_for);
            self.attempt_since =
                started.map_or(self.attempt_since, |started| started.min(self.attempt_since));
        }
        let current =
            |cause: &&Failure| cause.attempt.is_none() || (self.ledger.open && cause.attempt == attempt);
        let cause = holder.state.cause.as_ref().filter(current).cloned();
        let cause = cause.or_else(|| self.absence_from_attempt(turn.now, machine, holder));
        if let Some(cause) = cause.or_else(|| self.failed_probe(machine)) {
            self.fail(turn, cause);
        }
    }

    /// Why a machine that names no failure is nevertheless not taking part in the running attempt.
    fn absence_from_attempt(&self, now: Instant, machine: u32, holder: &Holder) -> Option<Failure> {
        let attempt = self.ledger.attempt();
        let is_member = self.seats.slot(machine).is_some();
        // The attempt ends with its coordinator's host, even if that has no part in it.
        let is_needed = if is_member { !holder.is_dispensable(attempt) } else { self.hosted && machine == 0 };
        if !matches!(self.phase, Phase::Running { .. }) || !is_needed {
            return None;
        }
        let (kind, summary) = if holder.giving_way {
            (FailureKind::Lost, "a newer agent came for its place")
        } else if holder.state.leaving {
            (FailureKind::Preempted, "was told to stop")
        } else if is_member && holder.state.attempt != attempt && !holder.launched {
            (FailureKind::CutOff, "missed the start of the attempt, because the coordinator went away")
        } else if is_member && holder.state.unfit.is_some() {
            (FailureKind::Lost, "failed a check as the attempt began")
        } else {
            return None;
        };
        Some(self.dated(now, Failure::new(kind, Some(machine), summary)))
    }

    fn dated(&self, now: Instant, failure: Failure) -> Failure {
        failure.during(self.ledger.attempt().unwrap_or(0), now.saturating_duration_since(self.attempt_since))
    }

    fn fail(&mut self, turn: &mut Turn, cause: Failure) {
        self.book_failure(&cause);
        match &mut self.phase {
            Phase::Gathering { .. } if cause.is_fatal() => self.give_up(turn, cause),
            Phase::Running { .. } => {
                self.log(turn, format!("stopping: {}", cause.headline()));
                self.enter(turn, Phase::Stopping { saving: cause.lets_trainers_save(), cause });
            }
            // The choice goes on while the machines stop. They learn the final one from the ledger.
            Phase::Stopping { cause: best, .. } if cause.outranks(best) => *best = cause,
            _ => {}
        }
    }

    /// Takes every step that the seats and the time allow.
    fn advance(&mut self, turn: &mut Turn) {
        let (now, everyone) = (turn.now, self.seats.members());
        if self.ledger.open && self.seats.count(Mark::Succeeded) == everyone {
            let ledger = Ledger { verdict: Some(Verdict::success()), ..self.closed_ledger(now, true) };
            self.conclude(turn, ledger);
        }
        if matches!(self.phase, Phase::Running { .. }) {
            self.watch_progress(turn);
        }
        match self.phase {
            Phase::Running { .. } if self.recovery_deadline().is_some_and(|end| now >= end) => {
                self.end_recovery(turn)
            }
            Phase::Running { .. } => self.consider_growing(turn),
            _ => {}
        }
        if let Phase::Stopping { cause, saving } = &mut self.phase {
            let (cause, was_saving) = (cause.clone(), *saving);
            *saving &= self.seats.count(Mark::Training) > 0;
            let saved = was_saving && !*saving;
            if self.seats.count(Mark::Unreaped) == 0 && self.reconnects_end().is_none_or(|end| now >= end) {
                self.settle(turn, cause);
            } else if saved {
                self.broadcast(turn);
            }
        }
        self.advance_gathering(turn);
        self.wind_up(turn);
    }

    /// Until when machines that this coordinator never heard from may still be finding it.
    fn reconnects_end(&self) -> Option<Instant> {
        let recovered_at = self.recovered_at.filter(|_| self.seats.count(Mark::Awaited) > 0)?;
        Some(recovered_at + limits::RECONNECT_WINDOW)
    }

    fn run(&mut self, turn: &mut Turn, launch: Option<Launch>) {
        self.end_survey(turn);
        self.books.begin_attempt();
        self.grow_at = None;
        (self.attempt_since, self.watch) = (turn.now, Watch::new(turn.now));
        self.enter(turn, Phase::Running { launch });
    }

    fn settle(&mut self, turn: &mut Turn, cause: Failure) {
        self.log(turn, format!("attempt {} ended: {cause}", self.ledger.attempt().unwrap_or(0)));
        let mut ledger = self.closed_ledger(turn.now, false);
        self.blame(&mut ledger, &cause);
        let ledger = budget::settle(&ledger, &self.policy, cause);
        if ledger.verdict.is_some() {
            return self.conclude(turn, ledger);
        }
        self.ledger = ledger.into();
        self.mark_suspects();
        self.gather(turn);
    }

    fn enter(&mut self, turn: &mut Turn, phase: Phase) {
        self.end_survey(turn);
        (self.phase, self.phase_since) = (phase, turn.now);
        self.broadcast(turn);
    }

    fn broadcast(&self, turn: &mut Turn) {
        self.seats.iter().for_each(|(machine, _)| self.instruct(turn, machine));
    }

    /// Tells one machine what is wanted of it now.
    fn instruct(&self, turn: &mut Turn, machine: u32) {
        let Some(holder) = self.seats.get(machine) else { return };
        let slot = self.seats.slot(machine);
        let want = match &self.phase {
            _ if holder.giving_way => Want::GiveWay,
            Phase::Gathering { .. } => Want::Wait,
            Phase::Running { .. } | Phase::Stopping { .. } if slot.is_none() => Want::Wait,
            Phase::Running { launch } => {
                let assignment =
                    launch.as_ref().filter(|_| holder.launched).and_then(|l| l.assignment(slot?));
                assignment.map_or(Want::CarryOn, Want::Start)
            }
            Phase::Stopping { cause, saving: true } => Want::Save(cause.clone()),
            Phase::Stopping { cause, saving: false } => Want::Stop(cause.clone()),
            Phase::Finished { .. } => Want::Finish,
            Phase::Abandoned => return,
        };
        self.order(turn, machine, want);
    }

    fn order(&self, turn: &mut Turn, machine: u32, want: Want) {
        if let Some(&Holder { stream: Some(stream), admission, probe, .. }) = self.seats.get(machine) {
            let writes_report = self.seats.first(Group::Connected) == Some(machine);
            let slot = self.seats.slot(machine);
            let order =
                Order { admission, machine, ledger: self.ledger.clone(), want, writes_report, slot, probe };
            turn.effects
                .push(Effect::Send(stream, Directive { order: Some(order.into()), ..self.pulse(turn.now) }));
        }
    }

    fn pulse(&self, now: Instant) -> Directive {
        let gathering = matches!(self.phase, Phase::Gathering { .. });
        Directive {
            order: None,
            waiting: if gathering { self.seats.waiting() } else { Waiting::default() },
            stack_request: self.watch.survey_id(),
            notice: None,
            age: self.books.age(now),
            log_query: None,
            host_memory: self.seats.get(0).filter(|_| self.hosted).and_then(|host| host.readings.memory()),
        }
    }

    fn send_to_all(&self, turn: &mut Turn, directive: &Directive) {
        let streams = self.seats.iter().filter_map(|(_, holder)| holder.stream);
        turn.effects.extend(streams.map(|stream| Effect::Send(stream, directive.clone())));
    }

    /// Puts a line in every agent's log.
    fn notify(&self, turn: &mut Turn, text: &str) {
        self.send_to_all(turn, &Directive { notice: Some(text.into()), ..self.pulse(turn.now) });
        self.log(turn, text.into());
    }

    fn log(&self, turn: &mut Turn, text: String) {
        turn.effects.push(Effect::Log { job: self.name.clone(), text });
    }
}

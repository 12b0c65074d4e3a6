//! One job's course: gather, run, stop, and again, until a verdict.
//!
//! The parts decide, each about its own subject. Every change of phase or of the ledger is made in this module.

mod agents;
mod phases;
mod resuming;
mod saving;
mod watching;

use std::sync::Arc;
use std::time::Instant;

use paceline_model::{
    Detail, Hello, JobStatus, Ledger, LogQuery, Pauses, Readings, Stacks, Stage, State, StepTime, Want,
};

use super::admission::{self, Admission, Decision};
use super::agreement::Agreement;
use super::attempt::Attempt;
use super::causes::Causes;
use super::checkpoints::Checkpoints;
use super::clock::{Clock, Timings};
use super::machines::{Group, Machines, Mark};
use super::orders::Orders;
use super::pace::StepTimes;
use super::recovery;
use super::rendezvous::Rendezvous;
use super::stack_request::StackRequest;
use super::state::{JobState, Phase};
use super::status::{self, Status};
use super::turn::{Candidate, Effect, StreamId, Turn};
use super::watch::Watch;

pub(super) enum Offer {
    Admitted(u32),
    /// Somebody has to go first.
    Later,
    /// This agent belongs to another run, which is to take the job's name.
    Begin,
    TurnedAway,
}

pub(super) struct Job {
    state: JobState,
    machines: Machines,
    admission: Admission,
    rendezvous: Rendezvous,
    attempt: Attempt,
    watch: Watch,
    stack_request: Option<StackRequest>,
    step_times: StepTimes,
    checkpoints: Checkpoints,
    agreement: Agreement,
    clock: Clock,
}

impl Job {
    pub(super) fn new(now: Instant, hello: &Hello, is_hosted: bool) -> Self {
        Self {
            state: JobState::new(now, hello, is_hosted),
            machines: Machines::new(hello.shape.size),
            admission: Admission::default(),
            rendezvous: Rendezvous::default(),
            attempt: Attempt::new(now, &Ledger::default(), None),
            watch: Watch::new(now, Pauses::default()),
            stack_request: None,
            step_times: StepTimes::default(),
            checkpoints: Checkpoints::default(),
            agreement: Agreement::default(),
            clock: Clock::new(now),
        }
    }

    pub(super) fn ledger(&self) -> &Arc<Ledger> {
        &self.state.ledger
    }

    pub(super) fn timings(&self) -> &Timings {
        self.clock.timings()
    }

    pub(super) fn step_times(&self) -> &[StepTime] {
        &self.step_times.points
    }

    pub(super) fn stream_of(&self, machine: u32) -> Option<StreamId> {
        self.machines.stream_of(machine)
    }

    pub(super) fn stream_with_logs(&self, query: &LogQuery) -> Result<StreamId, String> {
        status::stream_with_logs(&self.machines, query)
    }

    pub(super) fn includes(&self, hello: &Hello) -> bool {
        admission::includes(&self.state, &self.machines, hello)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.state.phase == Phase::Abandoned
    }

    /// Finished, and kept only to be looked at.
    pub(super) fn is_history(&self) -> bool {
        self.state.is_finished() && self.machines.number_in(Group::Connected) == 0
    }

    pub(super) fn status(&self, now: Instant, detail: Option<Detail>) -> JobStatus {
        let Self { state: job, machines, rendezvous, attempt, watch, clock, .. } = self;
        let status = Status { job, machines, rendezvous, attempt, watch, clock }.at(now, detail);
        JobStatus { checkpoint: self.checkpoints.status(now, &status), ..status }
    }

    fn orders(&self) -> Orders<'_> {
        let Self { state: job, machines, attempt, clock, stack_request, .. } = self;
        let (stack_request, call) =
            (stack_request.as_ref().map(|stack_request| stack_request.id), self.agreement.call);
        Orders { job, machines, attempt, clock, stack_request, call }
    }

    fn causes(&self) -> Causes<'_> {
        Causes { job: &self.state, machines: &self.machines, attempt: &self.attempt }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let (job, machines) = (&self.state, &self.machines);
        let phase = match job.phase {
            Phase::Gathering { not_before } => {
                Some(self.rendezvous.next_deadline(job, machines, self.earliest_start(not_before)))
            }
            Phase::Running if machines.count(Mark::Awaited) > 0 => recovery::deadline(job, machines),
            Phase::Running => self.alarm().into_iter().chain(self.attempt.grow_at()).min(),
            Phase::Stopping { .. } => {
                recovery::reconnects_end(job, machines).filter(|_| machines.count(Mark::Unreaped) == 0)
            }
            Phase::Finished { .. } => Some(self.end_deadline()),
            Phase::Abandoned => return None,
        };
        [
            phase,
            machines.sweep_at(),
            self.checkpoints.review_at(),
            self.routine_save_at(),
            self.stack_request.as_ref().map(|stack_request| stack_request.deadline),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub(super) fn offer(&mut self, turn: &mut Turn, candidate: &Candidate) -> Offer {
        let Candidate { hello, stream, .. } = candidate;
        let send_away = |turn: &mut Turn| {
            if admission::send_away(turn, candidate) { Offer::Later } else { Offer::TurnedAway }
        };
        let mut decision = self.admission.decide(turn, &self.state, &self.machines, candidate);
        if admission::brings_news(&self.state, hello, &decision) {
            self.clock.catch_up(turn.now, hello.age);
            self.adopt(turn, hello.ledger.clone());
            decision = self.admission.decide(turn, &self.state, &self.machines, candidate);
        }
        let offer = match decision {
            Decision::Admit(machine) => self.admit(turn, machine, candidate),
            Decision::Merge(machine) => {
                self.merge(turn, hello);
                self.admit(turn, machine, candidate)
            }
            Decision::Wait | Decision::Challenge => Offer::Later,
            Decision::Displace(machine) => {
                self.displace(turn, machine);
                Offer::Later
            }
            Decision::SendAway => send_away(turn),
            Decision::Outrank(machine) => {
                // So that the next coordinator decides the same way.
                let number = self.admission.next_number(hello.admission);
                self.machines.update(machine, |agent| agent.admission = number);
                self.orders().instruct(turn, machine);
                send_away(turn)
            }
            Decision::Refuse(reason) => {
                turn.turn_away(*stream, Arc::default(), Want::Refuse(reason));
                Offer::TurnedAway
            }
            Decision::BeginRun => Offer::Begin,
        };
        if !matches!(offer, Offer::Later) {
            self.parted(turn, *stream);
        } else if candidate.state.stage.is_idle() && self.admission.note_idle(*stream) {
            self.advance(turn);
        }
        offer
    }

    /// An agent has ceased to be a candidate.
    pub(super) fn parted(&mut self, turn: &mut Turn, stream: StreamId) {
        if self.admission.forget(stream) {
            self.advance(turn);
        }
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
        self.observe_host(turn.now, Some(machine));
        let is_news = |old: &State| old.inventory != state.inventory || old.leaving != state.leaving;
        let has_news = self.machines.get(machine).is_some_and(|agent| is_news(&agent.state));
        self.machines.update(machine, |agent| agent.hear(turn.now, state, readings));
        if has_news {
            self.note_checkpoints(turn);
        }
        self.stack_request
            .iter_mut()
            .zip(stacks)
            .for_each(|(stack_request, stacks)| stack_request.answer(machine, stacks));
        self.examine(turn, machine);
        self.follow_up(turn, machine);
        self.orders().acknowledge(turn, machine, first_effect);
    }

    pub(super) fn closed(&mut self, turn: &mut Turn, machine: u32) {
        // Any other agent will redial, and is lost only if it stays silent.
        self.machines.update(machine, |agent| {
            (agent.stream, agent.closed_at) = (None, Some(turn.now));
            agent.lost |= agent.state.leaving || agent.state.stage == Stage::Finished;
        });
        if self.machines.get(machine).is_some_and(|agent| agent.lost) {
            self.excuse_from_save(turn, machine);
        }
        self.note_checkpoints(turn);
        self.advance(turn);
    }

    pub(super) fn tick(&mut self, turn: &mut Turn) {
        self.observe_host(turn.now, None);
        match self.machines.sweep(turn.now) {
            Some((silent, false)) if !silent.is_empty() && !self.state.is_finished() => {
                // More likely it is we who were cut off or frozen, and that must disturb no trainer.
                self.state
                    .log(turn, "lost contact with every machine; the job resumes if they reconnect".into());
                self.abandon(turn);
            }
            Some((silent, _)) => silent.into_iter().for_each(|machine| self.lose(turn, machine)),
            None => {}
        }
        self.advance(turn);
    }

    pub(super) fn abandon(&mut self, turn: &mut Turn) {
        self.enter(turn, Phase::Abandoned);
        turn.effects.extend(self.machines.iter().filter_map(|(_, agent)| agent.stream).map(Effect::HangUp));
    }
}

//! One job's course: gather, run, stop, and again, until a verdict.
//!
//! The parts decide, each about its own subject. Every change of phase or of the ledger is made in this module.

mod agents;
mod causes;
mod delivering;
mod orders;
mod phases;
mod recording;
mod resuming;
mod saving;
mod status;
mod watching;

use std::sync::Arc;
use std::time::Instant;

use paceline_model::{
    Attempts, Failure, Hello, Incident, Ledger, Pauses, Readings, Stacks, Stage, State, StepTimes, Want,
};
pub(super) use recording::record_of;

use super::admission::{self, Admission, Decision};
use super::agreement::Agreement;
use super::attempt::Attempt;
use super::checkpoints::Checkpoints;
use super::clock::Clock;
use super::context::{Candidate, Context, Effect, Stranger, StreamId};
use super::machines::{Group, Machines, Mark};
use super::recovery;
use super::rendezvous::Rendezvous;
use super::stack_request::StackRequest;
use super::state::{JobState, Phase};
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
    /// These five are only for the job's record.
    step_times: StepTimes,
    past: Attempts,
    incidents: Vec<Incident>,
    /// Of an attempt that was stopping when the job was abandoned.
    last_cause: Option<Failure>,
    /// The incarnation of its first agent, which stands for the run's id until there is one.
    founder: u64,
    checkpoints: Checkpoints,
    agreement: Agreement,
    pub clock: Clock,
    /// Of the run that this one has displaced, whose trainers may still be at work.
    pub former: Option<Arc<Ledger>>,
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
            past: Attempts::default(),
            incidents: Vec::new(),
            last_cause: None,
            founder: hello.incarnation,
            checkpoints: Checkpoints::default(),
            agreement: Agreement::default(),
            clock: Clock::new(now),
            former: None,
        }
    }

    pub(super) fn ledger(&self) -> &Arc<Ledger> {
        &self.state.ledger
    }

    pub(super) fn stream_of(&self, machine: u32) -> Option<StreamId> {
        self.machines.stream_of(machine)
    }

    pub(super) fn includes(&self, hello: &Hello) -> bool {
        admission::includes(&self.state, &self.machines, hello)
    }

    pub(super) fn is_member(&self, stranger: Stranger) -> bool {
        // A lost machine's address may be anyone's by now.
        self.machines.iter().any(|(_, agent)| {
            agent.stranger == Some(stranger) && !agent.is_guest && (!agent.lost || agent.is_dismissed)
        })
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.state.phase == Phase::Abandoned
    }

    /// Finished, and kept only to be looked at.
    pub(super) fn is_history(&self) -> bool {
        self.state.is_finished() && self.machines.number_in(Group::Connected) == 0
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let (job, machines) = (&self.state, &self.machines);
        let phase = match job.phase {
            Phase::Gathering { not_before } => {
                Some(self.rendezvous.next_deadline(job, machines, self.earliest_start(not_before)))
            }
            Phase::Running if machines.count(Mark::Awaited) > 0 => recovery::deadline(job, machines),
            Phase::Running => self.alarm().into_iter().chain(self.attempt.grow_at).min(),
            Phase::Delivering => Some(self.delivery_deadline()),
            Phase::Stopping { .. } => {
                recovery::reconnects_end(job, machines).filter(|_| machines.count(Mark::Unreaped) == 0)
            }
            Phase::Finished { .. } => Some(self.end_deadline()),
            Phase::Abandoned => return None,
        };
        let stacks = self.stack_request.as_ref().map(|request| request.deadline);
        let others = [machines.sweep_at(), self.checkpoints.review_at(), self.routine_save_at(), stacks];
        others.into_iter().flatten().chain(phase).min()
    }

    pub(super) fn offer(&mut self, ctx: &mut Context, candidate: &Candidate) -> Offer {
        let Candidate { hello, stream, .. } = candidate;
        let send_away = |ctx: &mut Context| {
            if admission::send_away(ctx, candidate) { Offer::Later } else { Offer::TurnedAway }
        };
        let mut decision = self.admission.decide(ctx, &self.state, &self.machines, candidate);
        if admission::brings_news(&self.state, hello, &decision) {
            self.clock.catch_up(ctx.now, hello.age);
            self.adopt(ctx, hello.ledger.clone());
            decision = self.admission.decide(ctx, &self.state, &self.machines, candidate);
        }
        let offer = match decision {
            Decision::Admit(machine) => self.admit(ctx, machine, candidate),
            Decision::Merge(machine) => {
                self.merge(ctx, hello);
                self.admit(ctx, machine, candidate)
            }
            Decision::Wait | Decision::Challenge => Offer::Later,
            Decision::Displace(machine) => {
                self.displace(ctx, machine);
                Offer::Later
            }
            Decision::SendAway => send_away(ctx),
            Decision::Outrank(machine) => {
                // So that the next coordinator decides the same way.
                let number = self.admission.next_number(hello.admission);
                self.machines.update(machine, |agent| agent.admission = number);
                self.instruct(ctx, machine);
                send_away(ctx)
            }
            Decision::Refuse(reason) => {
                ctx.turn_away(*stream, Arc::default(), Want::Refuse(reason));
                Offer::TurnedAway
            }
            Decision::BeginRun => Offer::Begin,
        };
        if !matches!(offer, Offer::Later) {
            self.parted(ctx, *stream);
        } else if candidate.state.stage.is_idle() && self.admission.note_idle(*stream) {
            self.advance(ctx);
        }
        offer
    }

    /// An agent has ceased to be a candidate.
    pub(super) fn parted(&mut self, ctx: &mut Context, stream: StreamId) {
        if self.admission.forget(stream) {
            self.advance(ctx);
        }
    }

    pub(super) fn report(
        &mut self,
        ctx: &mut Context,
        machine: u32,
        state: State,
        readings: Readings,
        stacks: Option<Stacks>,
    ) {
        let first_effect = ctx.effects.len();
        self.observe_host(ctx.now, Some(machine));
        let is_news = |old: &State| old.inventory != state.inventory || old.leaving != state.leaving;
        let has_news = self.machines.get(machine).is_some_and(|agent| is_news(&agent.state));
        self.machines.update(machine, |agent| agent.hear(ctx.now, state, readings));
        if has_news {
            self.note_checkpoints(ctx);
        }
        if let Some((request, stacks)) = self.stack_request.as_mut().zip(stacks) {
            request.answer(machine, stacks);
        }
        self.examine(ctx, machine);
        self.follow_up(ctx, machine);
        self.acknowledge(ctx, machine, first_effect);
    }

    pub(super) fn closed(&mut self, ctx: &mut Context, machine: u32) {
        // Any other agent will redial, and is lost only if it stays silent.
        self.machines.update(machine, |agent| {
            (agent.stream, agent.closed_at) = (None, Some(ctx.now));
            agent.lost |= agent.state.leaving || agent.state.stage == Stage::Finished;
        });
        if self.machines.get(machine).is_some_and(|agent| agent.lost) {
            self.excuse_from_save(ctx, machine);
        }
        self.note_checkpoints(ctx);
        self.advance(ctx);
    }

    pub(super) fn tick(&mut self, ctx: &mut Context) {
        self.observe_host(ctx.now, None);
        match self.machines.sweep(ctx.now) {
            Some((silent, false)) if !silent.is_empty() && !self.state.is_finished() => {
                // More likely it is we who were cut off or frozen, and that must disturb no trainer.
                self.state
                    .log(ctx, "lost contact with every machine; the job resumes if they reconnect".into());
                self.abandon(ctx);
            }
            Some((silent, _)) => silent.into_iter().for_each(|machine| self.lose(ctx, machine)),
            None => {}
        }
        self.advance(ctx);
    }

    pub(super) fn abandon(&mut self, ctx: &mut Context) {
        match &self.state.phase {
            Phase::Stopping { cause, .. } => {
                self.last_cause = Some(self.attempt.with_last_stall(cause.clone()))
            }
            Phase::Running => self.note_last_stall(ctx.now),
            _ => {}
        }
        self.enter(ctx, Phase::Abandoned);
        ctx.effects.extend(self.machines.iter().filter_map(|(_, agent)| agent.stream).map(Effect::HangUp));
    }
}

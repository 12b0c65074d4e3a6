//! When the job calls on its ranks to save, and what it does with their answers.

use std::time::Instant;

use paceline_model::saving::{Answer, Outcome, Purpose, between_losses};
use paceline_model::text;

use super::Job;
use crate::coordinator::agreement::End;
use crate::coordinator::context::Context;
use crate::coordinator::machines::Mark;
use crate::coordinator::state::Phase;

impl Job {
    fn do_all_listen(&self) -> bool {
        self.machines.count(Mark::Listening) == self.machines.member_count()
    }

    fn call(&mut self, ctx: &mut Context, purpose: Purpose) {
        self.agreement.begin(ctx.rng.u32(1..), purpose, self.machines.members());
    }

    pub(in crate::coordinator) fn request_save(&mut self, ctx: &mut Context, ticket: u64) -> Outcome {
        if let Some(outcome) = self.agreement.ticket(ticket) {
            return outcome;
        }
        if self.state.phase != Phase::Running {
            return Outcome::Refused("no attempt is running".into());
        }
        if !self.do_all_listen() {
            let why = "the ranks have not reached a training loop that saves on request; such a loop needs \
                       --auto-resume with Hugging Face's Trainer or Lightning, paceline.Loop, or calls to sys.paceline_should_save";
            return Outcome::Refused(why.into());
        }
        self.agreement.add_ticket(ticket);
        self.request_if_due(ctx);
        Outcome::Waiting
    }

    pub(super) fn routine_save_at(&self) -> Option<Instant> {
        self.agreement.routine_at().filter(|_| self.state.phase == Phase::Running && self.do_all_listen())
    }

    pub(super) fn request_if_due(&mut self, ctx: &mut Context) {
        let wanted = self.agreement.wanted(ctx.now).filter(|_| self.state.phase == Phase::Running);
        // Somebody who has asked gets an answer, even if the ranks have left their loop since.
        if let Some(purpose) = wanted.filter(|purpose| *purpose == Purpose::Asked || self.do_all_listen()) {
            self.call(ctx, purpose);
            self.broadcast(ctx);
        }
    }

    /// As a stop begins that lets the trainers save. With no call in their orders, the agents only signal.
    pub(super) fn request_for_stop(&mut self, ctx: &mut Context) {
        if !self.agreement.stop_with_this_one() && self.do_all_listen() {
            self.call(ctx, Purpose::Stop);
        }
    }

    pub(super) fn observe_saves(&mut self, ctx: &mut Context, machine: u32) {
        let Some(agent) = self.machines.get(machine) else { return };
        if self.machines.slot(machine) == Some(0) {
            let times = agent.readings.training.saves;
            if let Some(times) = times {
                let age = self.clock.age(ctx.now);
                self.agreement.between_losses = between_losses(&self.spans(), age, times.covered_permille);
            }
            self.agreement.observe_times(ctx.now, self.state.policy.save_every, times);
        }
        self.hear_answer(ctx, machine, agent.state.answer);
    }

    /// Nobody is to wait for it.
    pub(super) fn excuse_from_save(&mut self, ctx: &mut Context, machine: u32) {
        self.hear_answer(ctx, machine, self.machines.slot(machine).and(self.agreement.answer_of_the_lost()));
    }

    fn hear_answer(&mut self, ctx: &mut Context, machine: u32, answer: Option<Answer>) {
        let before = self.agreement.call;
        if let Some((purpose, end)) = answer.and_then(|answer| self.agreement.hear(machine, answer)) {
            self.agreement.rest(ctx.now, self.state.policy.save_every, end);
            self.follow_request(ctx, purpose, end);
        }
        if self.agreement.call != before {
            self.broadcast(ctx);
        }
    }

    fn follow_request(&mut self, ctx: &mut Context, purpose: Purpose, end: End) {
        let is_stopping = self.state.phase != Phase::Running;
        match (end, end.outcome()) {
            (End::Saved { step, took }, _) if is_stopping || purpose == Purpose::Asked => {
                self.state.log(ctx, format!("all ranks have saved step {step}, in {}", text::duration(took)))
            }
            (End::Saved { step, .. }, _) => self.checkpoints.copies.note_extra(step),
            // A stop does not mind the room, so it gets a call of its own.
            _ if is_stopping && purpose != Purpose::Stop => self.request_for_stop(ctx),
            (_, Outcome::Refused(why)) if is_stopping => {
                self.pulse_all(ctx, Some(&format!("stopping the ranks without a save: {why}")))
            }
            (End::NoRoom { .. }, Outcome::Refused(why)) if !self.agreement.has_warned_of_room => {
                self.agreement.has_warned_of_room = true;
                self.pulse_all(ctx, Some(&format!("--save-every skips its saves for now: {why}")));
            }
            _ => {}
        }
    }
}

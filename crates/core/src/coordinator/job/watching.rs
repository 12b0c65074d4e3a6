//! What the job does about a running attempt's silences, stragglers and faulty GPUs.

use std::sync::Arc;
use std::time::Instant;

use paceline_model::libraries::{MISMATCH, SAME_COLLECTIVES};
use paceline_model::{Failure, FailureKind, IncidentKind, Topic, text};

use super::Job;
use crate::coordinator::context::{Context, Effect};
use crate::coordinator::replacements;
use crate::coordinator::stack_request::StackRequest;
use crate::coordinator::state::Phase;
use crate::coordinator::watch::{Facts, Finding};
use crate::stacks::Analysis;

/// Of those that one review finds. The status lists the rest.
const STRAGGLERS_ANNOUNCED: usize = 4;

impl Job {
    /// Takes in what a machine of the open attempt says of its training.
    pub(super) fn observe_training(&mut self, ctx: &mut Context, machine: u32) {
        let Some(agent) = self.machines.get(machine) else { return };
        let known_bad_loss = self.attempt.pace.bad_loss_step;
        self.watch.observe(ctx.now, &agent.readings, &self.attempt.pace);
        self.attempt.observe(ctx.now, machine, agent);
        let findings = self.attempt.clues.observe(&agent.readings.training, &self.state.ledger.findings);
        let attempt = self.state.ledger.attempt().unwrap_or(0);
        self.step_times.record(self.clock.age(ctx.now), attempt, self.attempt.pace.steps_of(machine));
        if self.attempt.pace.bad_loss_step != known_bad_loss {
            self.note_checkpoints(ctx);
        }
        if !findings.is_empty() {
            findings.iter().for_each(|finding| self.announce(ctx, Topic::Finding, &finding.text));
            Arc::make_mut(&mut self.state.ledger).learn_findings(&findings);
            // The agents carry them, so that the next coordinator does not tell them again.
            self.broadcast(ctx);
        }
    }

    pub(super) fn alarm(&self) -> Option<Instant> {
        let facts = Facts { job: &self.state, machines: &self.machines, pace: &self.attempt.pace };
        let is_watching = self.state.phase == Phase::Running && self.stack_request.is_none();
        self.watch.alarm(&facts).filter(|_| is_watching)
    }

    pub(in crate::coordinator) fn request_stacks(&mut self, ctx: &mut Context) {
        if self.state.phase != Phase::Running {
            ctx.effects
                .push(Effect::Stacks { job: self.state.name.clone(), text: "no attempt is running".into() });
        } else if self.stack_request.is_none() {
            self.stack_request = Some(StackRequest::begin(ctx.now, ctx.rng.u64(1..), &self.machines));
            self.pulse_all(ctx, None);
        }
    }

    pub(super) fn end_stack_request(&mut self, ctx: &mut Context) -> Option<Analysis> {
        let stacks = self.stack_request.take()?.analyse();
        ctx.effects.push(Effect::Stacks { job: self.state.name.clone(), text: stacks.text() });
        Some(stacks)
    }

    pub(super) fn watch_progress(&mut self, ctx: &mut Context) {
        if self.alarm().is_some_and(|alarm| ctx.now >= alarm) {
            self.request_stacks(ctx);
        }
        if !self.stack_request.as_ref().is_some_and(|stack_request| stack_request.is_over(ctx.now)) {
            return;
        }
        self.refine_mismatch();
        // The answers brought fresh readings, so this is not a heartbeat that was merely late.
        let stacks = self.end_stack_request(ctx);
        let Some(stacks) = stacks.filter(|_| self.alarm().is_some_and(|at| ctx.now >= at)) else { return };
        let facts = Facts { job: &self.state, machines: &self.machines, pace: &self.attempt.pace };
        match self.watch.judge(ctx.now, &facts, &stacks) {
            Some(Finding::Hang(hang)) => self.fail(ctx, Some(self.attempt.dated(ctx.now, hang))),
            Some(Finding::Stall(notice)) => {
                let suspect =
                    self.watch.stall(ctx.now).and_then(|stall| self.machines.node_of(stall.machine?));
                let (headline, stacks) = notice.split_at(notice.find('\n').unwrap_or(notice.len()));
                self.announce(ctx, Topic::Stall, &[headline, &text::on_node(suspect), stacks].concat());
            }
            None => {}
        }
    }

    pub(super) fn note_last_stall(&mut self, now: Instant) {
        let stall = self.watch.stall(now).filter(|_| self.watch.is_stalled());
        self.attempt.last_stall = stall.map(|stall| self.machines.locate(stall));
    }

    /// Whether the cause calls for a look. The request goes out with the next orders.
    pub(super) fn request_stacks_on_mismatch(&mut self, ctx: &mut Context) -> bool {
        let is_due = matches!(&self.state.phase, Phase::Stopping { cause, .. } if cause.is_mismatch());
        if is_due {
            self.stack_request = Some(StackRequest::begin(ctx.now, ctx.rng.u64(1..), &self.machines));
        }
        is_due
    }

    fn refine_mismatch(&mut self) {
        let Phase::Stopping { cause, .. } = &mut self.state.phase else { return };
        let request = self.stack_request.as_ref().filter(|_| cause.is_mismatch());
        let Some(found) = request.and_then(|it| it.look.mismatch()) else { return };
        let aborted = cause.process().unwrap_or_default();
        let summary = format!("{MISMATCH}: {}; that made {aborted} abort", found.summary);
        let refined =
            Failure::new(FailureKind::Killed, Some(found.machine), summary).with_hint(SAME_COLLECTIVES);
        // It is dated at the start, since the agents go on reporting the abort.
        *cause =
            Failure { attempt: cause.attempt, role: cause.role.take(), rank: Some(found.rank), ..refined }
                .with_detail(&cause.detail);
    }

    /// Names stragglers and faulty GPUs, and ends the attempt if a better machine is at hand.
    pub(super) fn review_machines(&mut self, ctx: &mut Context) {
        let is_copying = self.checkpoints.is_copying_or_uploading();
        let Some(new) = self.attempt.stragglers.review(ctx.now, &self.machines, is_copying) else { return };
        for straggler in new.iter().take(STRAGGLERS_ANNOUNCED) {
            let node = text::on_node(straggler.node.as_deref());
            let notice =
                format!("straggler on machine {}: {}{node}", straggler.machine, straggler.in_words());
            self.announce(ctx, Topic::Straggler, &notice);
        }
        new.iter()
            .for_each(|it| self.note_incident(ctx.now, IncidentKind::Straggler, it.machine, it.in_words()));
        let outcome = replacements::review(ctx.now, &self.state, &self.machines, &mut self.attempt);
        outcome.notice.into_iter().for_each(|notice| self.pulse_all(ctx, Some(&notice)));
        self.fail(ctx, outcome.cause);
    }
}

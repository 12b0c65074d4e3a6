//! From the trainers' last exit to the verdict, which waits for the last upload.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Ledger, Verdict};

use super::Job;
use crate::coordinator::budget;
use crate::coordinator::checkpoints::Delivery;
use crate::coordinator::context::Context;
use crate::coordinator::machines::Mark;
use crate::coordinator::state::Phase;

/// Agents report a store that has stopped answering long before. This is for a disk that hangs.
const LONGEST_DELIVERY: Duration = Duration::from_secs(24 * 3600);

impl Job {
    pub(super) fn notice_success(&mut self, ctx: &mut Context) {
        let machines = &self.machines;
        let is_in_vain = self.attempt.is_void || self.attempt.is_undelivered;
        let is_news = self.state.ledger.open && self.state.phase != Phase::Delivering && !is_in_vain;
        if !is_news || machines.count(Mark::Succeeded) < machines.member_count() {
            return;
        }
        // An agent of an earlier release takes its last inventory only after the verdict.
        if machines.members().iter().all(|id| machines.get(*id).is_some_and(|it| it.state.can_deliver)) {
            self.checkpoints.begin_delivery();
            self.enter(ctx, Phase::Delivering);
        } else {
            self.succeed(ctx, Vec::new());
        }
    }

    fn succeed(&mut self, ctx: &mut Context, remarks: Vec<String>) {
        let ledger =
            Ledger { verdict: Some(Verdict::success()), remarks, ..self.closed_ledger(ctx.now, true) };
        self.conclude(ctx, ledger);
    }

    pub(super) fn delivery_deadline(&self) -> Instant {
        self.state.phase_since + LONGEST_DELIVERY
    }

    pub(super) fn advance_delivering(&mut self, ctx: &mut Context) {
        let is_overdue = ctx.now >= self.delivery_deadline();
        if self.state.phase != Phase::Delivering || !(is_overdue || self.checkpoints.is_review_due(ctx.now)) {
            return;
        }
        let spans = self.spans();
        match self.checkpoints.delivery(&self.state, &self.machines, &spans, is_overdue) {
            None => {}
            Some(Delivery::Done(remarks)) => self.succeed(ctx, remarks),
            Some(Delivery::Failed(mut verdict)) => {
                let mut ledger = self.closed_ledger(ctx.now, true);
                if let Some(cause) = &mut verdict.cause {
                    *cause = self.attempt.dated(ctx.now, cause.clone());
                    budget::record(&mut ledger, cause.clone());
                }
                self.conclude(ctx, Ledger { verdict: Some(*verdict), ..ledger });
            }
            // Its work can be done again, as after the loss of any machine.
            Some(Delivery::LostWith(machine)) => {
                let was_told = self.machines.get(machine).is_some_and(|agent| agent.state.leaving);
                let kind = if was_told { FailureKind::Preempted } else { FailureKind::Lost };
                let summary = "went away before its part of the last checkpoint was in the bucket";
                let cause = self.attempt.dated(ctx.now, Failure::new(kind, Some(machine), summary));
                self.attempt.is_undelivered = true;
                self.enter(ctx, Phase::Stopping { cause, saving: false });
            }
        }
    }
}

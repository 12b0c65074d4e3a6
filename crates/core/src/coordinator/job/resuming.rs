//! What the job does about its checkpoints, and about how its ranks resume from them.

use std::sync::Arc;

use paceline_model::checkpoint::{self, Basis, DiskTask, Lineage, Resume};
use paceline_model::{Failure, FailureKind, Span};

use super::Job;
use crate::coordinator::checkpoints::{Plan, partial};
use crate::coordinator::context::Context;

/// With no checkpoint seen, fewer steps than this may simply have ended before the first save.
const REAL_PROGRESS: u64 = 20;
const SAME_CHECKPOINT: &str = "every machine needs the same checkpoint: copy it to each, and from then on save to a shared volume or in --checkpoint-dir";

impl Job {
    /// Has the members get ready to resume alike. Gives what the ledger is to remember, once they are.
    pub(super) fn restore_checkpoint(&mut self, ctx: &mut Context) -> Option<Lineage> {
        if !self.checkpoints.has_round() {
            self.rendezvous.settle();
            // A job with no checkpoints draws no number, as it sends no order.
            let round = if self.machines.has_inventories() { ctx.rng.u64(..) } else { 0 };
            match self.checkpoints.begin_round(round, &self.state, &self.machines) {
                Plan::GiveUp(cause) => self.give_up(ctx, *cause),
                Plan::Wait(notice) => self.announce_once(ctx, Some(notice)),
                Plan::Restore { disk_tasks, notice } => {
                    self.announce_once(ctx, notice);
                    disk_tasks
                        .into_iter()
                        .for_each(|(machine, disk_task)| self.assign(ctx, machine, Some(disk_task)));
                }
            }
        }
        self.checkpoints.outcome(&self.machines)
    }

    fn announce_once(&mut self, ctx: &mut Context, notice: Option<String>) {
        if let Some(notice) = notice.filter(|notice| self.attempt.restore_notice.as_ref() != Some(notice)) {
            self.pulse_all(ctx, Some(&notice));
            self.attempt.restore_notice = Some(notice);
        }
    }

    /// The next attempt's members may change again. The agents stop their part with their next order.
    pub(super) fn unsettle(&mut self, ctx: &Context) {
        self.rendezvous.unsettle(&self.state, &mut self.machines);
        if self.checkpoints.end_round() && self.machines.has_inventories() {
            self.machines.update_all(&self.state.ledger, |_, agent| {
                agent.disk_task.take_if(|disk_task| matches!(**disk_task, DiskTask::Restore(_)));
            });
            self.checkpoints.note_change(ctx.now, &self.machines);
        }
    }

    fn assign(&mut self, ctx: &mut Context, machine: u32, disk_task: Option<DiskTask>) {
        if self.machines.get(machine).is_some_and(|agent| agent.disk_task.as_deref() != disk_task.as_ref()) {
            self.machines.update(machine, |agent| agent.disk_task = disk_task.map(Arc::new));
            self.instruct(ctx, machine);
        }
    }

    /// For any change that may bear on where the checkpoints are.
    pub(super) fn note_checkpoints(&mut self, ctx: &Context) {
        if self.machines.has_inventories() {
            self.checkpoints.note_change(ctx.now, &self.machines);
        }
    }

    /// With the open attempt as it stands.
    pub(super) fn spans(&self) -> Vec<Span> {
        self.attempt.account(&self.state, &self.watch).spans
    }

    pub(super) fn review_checkpoints(&mut self, ctx: &mut Context) {
        if !self.checkpoints.is_review_due(ctx.now) {
            return;
        }
        let spans = self.spans();
        let mut disk_tasks = self.checkpoints.review(ctx.now, &self.state, &self.machines, &spans);
        for machine in 0..self.machines.len() {
            if self.machines.get(machine).is_some_and(|agent| agent.restore_round().is_none()) {
                self.assign(ctx, machine, disk_tasks.remove(&machine));
            }
        }
        (1..self.machines.len()).chain([0]).for_each(|machine| self.dismiss_if_done(ctx, machine));
    }

    /// Takes in where a machine's ranks have resumed.
    pub(super) fn observe_resumes(&mut self, ctx: &mut Context, machine: u32) {
        let more = self.machines.get(machine).into_iter().flat_map(|agent| agent.state.resumes.concat());
        let now = checkpoint::extremes(&self.attempt.resumes, more);
        let before = std::mem::replace(&mut self.attempt.resumes, now.clone());
        if self.judge_trial(ctx, machine) {
            return;
        }
        let differs = |[lowest, highest]: &[Resume; 2]| lowest.step != highest.step;
        for pair @ [lowest, highest] in now.iter().copied().filter(|it| differs(it) && !before.contains(it)) {
            let steps = format!(
                "rank {} from step {}, and rank {} from step {}",
                highest.rank, highest.step, lowest.rank, lowest.step
            );
            if is_proven(pair) {
                let cause = Failure::new(
                    FailureKind::Check,
                    None,
                    format!("the ranks resume from different steps: {steps}"),
                );
                return self.fail(ctx, Some(self.attempt.dated(ctx.now, cause.with_hint(SAME_CHECKPOINT))));
            } else if !before.iter().any(differs) {
                let notice = format!(
                    "the ranks seem to resume {steps}; unless the script means that, {SAME_CHECKPOINT}"
                );
                self.pulse_all(ctx, Some(&notice));
            }
        }
        if !now.iter().any(differs) {
            self.warn_of_starting_over(ctx);
        }
    }

    /// Ends an attempt for which a partial restore was not enough. Says whether this is such a one.
    fn judge_trial(&mut self, ctx: &mut Context, machine: u32) -> bool {
        let reads = self.machines.get(machine).map(|agent| agent.state.reads).unwrap_or_default();
        let objection = partial::objection(self.state.ledger.checkpoints, &self.attempt, reads);
        self.attempt.is_void |= objection.is_some();
        self.attempt.has_resumed |= self.attempt.pace.have_all_stepped();
        self.fail(ctx, objection.map(|cause| self.attempt.dated(ctx.now, cause)));
        self.attempt.is_void
    }

    fn warn_of_starting_over(&mut self, ctx: &mut Context) {
        let reached = self.state.ledger.account.highest_step;
        let is_at_the_start =
            self.attempt.pace.steps.is_some_and(|steps| steps.first == 1 && !steps.is_relative);
        let advice = match self.checkpoints.given_step {
            _ if !is_at_the_start || reached == 0 || self.attempt.has_started_over => return,
            Some(step @ 1..) => format!("the script does not resume from its checkpoint of step {step}"),
            _ if reached >= REAL_PROGRESS => "the script does not resume, or had saved no checkpoint".into(),
            _ => return,
        };
        self.attempt.has_started_over = true;
        let notice =
            format!("the training began again at step 0, after it had reached step {reached}: {advice}");
        self.pulse_all(ctx, Some(&notice));
    }
}

/// Steps that were only inferred may differ under `Join`, or where one rank loads for all.
fn is_proven([lowest, highest]: [Resume; 2]) -> bool {
    let have_diverged = lowest.replica != highest.replica && lowest.replica.min(highest.replica) > 0;
    lowest.basis != Basis::Inferred || have_diverged
}

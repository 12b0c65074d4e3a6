//! The phases, in their order.

use std::sync::Arc;
use std::time::Instant;

use paceline_model::{Failure, FailureKind, Ledger, RunId, Topic, Verdict, text};

use super::Job;
use crate::coordinator::attempt::Attempt;
use crate::coordinator::checkpoints::partial;
use crate::coordinator::context::Context;
use crate::coordinator::launch::Launch;
use crate::coordinator::machines::{Group, Mark};
use crate::coordinator::state::Phase;
use crate::coordinator::watch::Watch;
use crate::coordinator::{budget, ending, probes, recovery, rendezvous, slots, streaks};

impl Job {
    /// Takes every step that the machines and the time allow.
    pub(super) fn advance(&mut self, ctx: &mut Context) {
        self.notice_success(ctx);
        self.advance_delivering(ctx);
        self.watch_progress(ctx);
        self.advance_running(ctx);
        self.request_if_due(ctx);
        self.advance_stopping(ctx);
        self.advance_gathering(ctx);
        self.review_checkpoints(ctx);
        self.wind_up(ctx);
    }

    pub(super) fn enter(&mut self, ctx: &mut Context, phase: Phase) {
        self.end_stack_request(ctx);
        (self.state.phase, self.state.phase_since) = (phase, ctx.now);
        match self.state.phase {
            Phase::Stopping { saving: true, .. } => self.request_for_stop(ctx),
            _ => self.agreement.reset(),
        }
        self.request_stacks_on_mismatch(ctx);
        self.note_checkpoints(ctx);
        self.broadcast(ctx);
    }

    fn gather(&mut self, ctx: &mut Context) {
        self.agreement.reset();
        let pause = budget::pause(&self.state.ledger);
        (self.state.phase, self.state.phase_since) =
            (Phase::Gathering { not_before: ctx.now + pause }, ctx.now);
        self.fill_slots(ctx);
        let is_ready = rendezvous::next_size(&self.state, &self.machines).is_some()
            && self.admission.busy_until().is_none();
        if pause.is_zero() && is_ready {
            // The start follows at once and carries the same ledger, which saves a round of orders.
            return;
        }
        self.broadcast(ctx);
        if !pause.is_zero() {
            let notice =
                format!("attempts keep failing early, so the next one waits {}", text::duration(pause));
            self.pulse_all(ctx, Some(&notice));
        }
        self.release(ctx, 0);
    }

    pub(super) fn earliest_start(&self, not_before: Instant) -> Instant {
        self.admission.busy_until().map_or(not_before, |until| until.max(not_before))
    }

    fn advance_gathering(&mut self, ctx: &mut Context) {
        let Phase::Gathering { not_before } = self.state.phase else { return };
        if let Some(cause) = rendezvous::fatal_unfitness(&self.state, &self.machines) {
            return self.give_up(ctx, cause);
        }
        let has_lost_one = self.rendezvous.is_settled && self.machines.number_in(Group::Unready) > 0;
        if has_lost_one || self.checkpoints.is_round_outdated(ctx.now, &self.machines) {
            // Whoever dials a machine that has gone must not take that for a blocked path.
            self.unsettle(ctx);
            self.broadcast(ctx);
        }
        self.reassign_slots(ctx);
        if let Some(size) = rendezvous::next_size(&self.state, &self.machines) {
            if ctx.now < self.earliest_start(not_before) {
                return;
            }
            if !self.rendezvous.is_settled {
                slots::settle_members(ctx, &self.state, &mut self.machines, size);
                self.rendezvous.begin_probes(&self.state, &mut self.machines);
                if self.rendezvous.is_settled {
                    self.broadcast(ctx);
                }
            }
            if self.machines.count(Mark::Probing) == 0 {
                self.start_unless_blocked(ctx);
            }
        }
        if self.state.is_gathering() && ctx.now >= self.rendezvous.join_deadline(&self.state, &self.machines)
        {
            let mut unready = self.machines.group(Group::Unready).iter();
            let unfit =
                unready.find_map(|&id| self.machines.get(id)?.unfit(id)).or(self.checkpoints.obstacle());
            let absent = || self.never_came(ctx.now, &self.rendezvous.awaited(&self.machines));
            self.give_up(ctx, unfit.unwrap_or_else(absent));
        }
    }

    fn never_came(&self, now: Instant, absent: &[u32]) -> Failure {
        rendezvous::never_came(now, &self.state, &self.machines, absent)
            .with_detail(&self.admission.last_refusal)
    }

    pub(super) fn reassign_slots(&mut self, ctx: &mut Context) {
        if self.state.is_gathering() && !self.rendezvous.is_settled {
            self.rendezvous.update_quorum(ctx.now, &self.state, &mut self.machines);
            self.fill_slots(ctx).into_iter().for_each(|machine| self.instruct(ctx, machine));
        }
    }

    /// Gives the machines whose slot has changed.
    fn fill_slots(&mut self, ctx: &mut Context) -> Vec<u32> {
        if streaks::are_excluded_needed(&self.state, &self.machines) {
            self.state
                .log(ctx, "too few machines are left, so those that were set aside are used again".into());
            let ledger = Arc::make_mut(&mut self.state.ledger);
            ledger.streaks.clear();
            ledger.replacements.iter_mut().for_each(|earlier| earlier.was_in_vain = true);
            self.machines.update_all(ledger, |_, agent| (agent.is_suspect, agent.is_needed) = (false, true));
        }
        slots::fill(ctx, &self.state, &mut self.machines)
    }

    fn start_unless_blocked(&mut self, ctx: &mut Context) {
        let outcome = if self.checkpoints.has_round() { None } else { probes::outcome(&self.machines) };
        let Some((cause, culprit)) = outcome else { return self.start(ctx) };
        let others = self.machines.count(Mark::Usable).saturating_sub(1);
        let Some(machine) = culprit.filter(|_| self.state.bounds().fit(others).is_some()) else {
            return self.give_up(ctx, cause);
        };
        let cause = self.machines.locate(cause);
        let notice = format!("setting aside machine {machine}: {}", cause.headline());
        self.machines.update(machine, |agent| {
            agent.unreachable = Some(cause.into());
            (agent.state.unfit, agent.is_known_unfit) = (agent.unreachable.clone(), true);
        });
        self.unsettle(ctx);
        self.announce(ctx, Topic::SetAside, &notice);
        self.broadcast(ctx);
        self.advance_gathering(ctx);
    }

    fn start(&mut self, ctx: &mut Context) {
        let Some(lineage) = self.restore_checkpoint(ctx) else { return };
        let launch = match Launch::new(&self.state, &self.machines) {
            Ok(launch) => launch,
            Err(cause) => return self.give_up(ctx, *cause),
        };
        self.unsettle(ctx);
        let ledger = Arc::make_mut(&mut self.state.ledger);
        self.clock.record_start(ctx.now, self.state.phase_since, ledger);
        let former = self.former.take();
        ledger.run.get_or_insert_with(|| {
            crate::checkpoint::signing_after(former.as_deref(), RunId(ctx.rng.u64(..)))
        });
        ledger.checkpoints = lineage;
        let attempt = ledger.attempts;
        (ledger.attempts, ledger.open) = (attempt + 1, true);
        ledger.members = self.machines.members().iter().copied().collect();
        let number = self.admission.begin_attempt(ledger);
        self.machines.update_all(ledger, |machine, agent| {
            // One that is out of touch or giving way is not raised above its successor.
            if agent.stream.is_some() && !agent.giving_way {
                (agent.admission, agent.fresh) = (number, false);
            }
            agent.is_needed = false;
            (agent.launched, agent.inherited_success, agent.is_promoted) =
                (ledger.members.has(machine), false, false);
            agent.is_guest &= !agent.launched;
            agent.told_to_start = agent.launched.then_some(attempt);
        });
        self.state.recovered_attempt = None;
        self.state.log(ctx, format!("attempt {attempt} starts"));
        self.run(ctx, Some(launch));
    }

    pub(super) fn run(&mut self, ctx: &mut Context, launch: Option<Launch>) {
        self.end_stack_request(ctx);
        self.attempt = Attempt::new(ctx.now, &self.state.ledger, launch);
        self.watch = Watch::new(ctx.now, self.state.ledger.pauses);
        self.enter(ctx, Phase::Running);
    }

    fn advance_running(&mut self, ctx: &mut Context) {
        let (job, machines) = (&self.state, &self.machines);
        if job.phase != Phase::Running {
            return;
        }
        if recovery::deadline(job, machines).is_none_or(|end| ctx.now < end) {
            let growth = self.attempt.growth(ctx.now, job, machines);
            self.fail(ctx, growth);
            if self.state.phase == Phase::Running {
                self.review_machines(ctx);
            }
        } else if recovery::takes_absent_for_lost(job, machines) {
            self.fail(ctx, self.no_return(ctx.now));
        } else {
            self.give_up(ctx, self.never_came(ctx.now, &machines.awaited_members()));
        }
    }

    pub(super) fn fail(&mut self, ctx: &mut Context, cause: Option<Failure>) {
        // No trainer is left to fail in a delivery, which finds out by itself whether a machine is missed.
        let counts =
            |cause: &Failure| self.state.phase != Phase::Delivering || cause.kind == FailureKind::Cancelled;
        let Some(cause) = cause.filter(counts).map(|cause| self.machines.locate(cause)) else { return };
        if self.state.phase == Phase::Running {
            self.watch.note_failure(ctx.now, &cause);
        }
        self.attempt.record_failure(&cause, &self.watch);
        match &mut self.state.phase {
            Phase::Gathering { .. } if cause.is_fatal() => self.give_up(ctx, cause),
            Phase::Delivering => self.give_up(ctx, cause),
            Phase::Running => {
                self.state.log(ctx, format!("stopping: {}", cause.headline()));
                self.note_last_stall(ctx.now);
                self.attempt.hang_behind_error = self.watch.hang_behind(ctx.now, &cause);
                self.enter(ctx, Phase::Stopping { saving: cause.lets_trainers_save(), cause });
            }
            // The choice goes on while the machines stop. They learn the final one from the ledger.
            Phase::Stopping { cause: best, .. } if cause.outranks(best) => {
                // A peer's error often comes before the abort that led to it.
                let was_asked_for_stacks = std::mem::replace(best, cause).is_mismatch();
                if !was_asked_for_stacks && self.request_stacks_on_mismatch(ctx) {
                    self.pulse_all(ctx, None);
                }
            }
            _ => {}
        }
    }

    fn advance_stopping(&mut self, ctx: &mut Context) {
        let have_all_come =
            recovery::reconnects_end(&self.state, &self.machines).is_none_or(|end| ctx.now >= end);
        let Phase::Stopping { cause, saving } = &mut self.state.phase else { return };
        if self.machines.count(Mark::Unreaped) == 0 && have_all_come && self.stack_request.is_none() {
            let cause = cause.clone();
            let is_unexplained = cause.kind == FailureKind::PeerError;
            let absence = is_unexplained.then(|| self.no_return(ctx.now)).flatten();
            let hang = self.attempt.hang_behind_error.take().filter(|_| is_unexplained && !cause.is_fatal());
            self.settle(ctx, self.attempt.with_last_stall(absence.or(hang).unwrap_or(cause)));
        } else if *saving && self.machines.count(Mark::Training) == 0 {
            *saving = false;
            self.broadcast(ctx);
        }
    }

    fn settle(&mut self, ctx: &mut Context, cause: Failure) {
        let excuse = partial::excuse(self.state.ledger.checkpoints, &self.attempt, &cause);
        if excuse.is_some() {
            let ledger = Arc::make_mut(&mut self.state.ledger);
            ledger.checkpoints.failed_trial = ledger.attempt();
        }
        let cause = self.machines.locate(excuse.unwrap_or(cause));
        self.state.log(ctx, format!("attempt {} ended: {cause}", self.state.ledger.attempt().unwrap_or(0)));
        let mut ledger = self.closed_ledger(ctx.now, false);
        streaks::count(&self.state, &self.machines, &mut ledger, &cause);
        let restart =
            format!("restarting after attempt {}: {}", ledger.attempt().unwrap_or(0), cause.headline());
        let ledger = budget::settle(&ledger, &self.state.policy, &self.attempt.pace, cause);
        if ledger.verdict.is_some() {
            return self.conclude(ctx, ledger);
        }
        self.publish(ctx, Topic::Restart, restart);
        self.state.ledger = ledger.into();
        streaks::mark_suspects(&self.state, &mut self.machines);
        self.gather(ctx);
    }

    /// The ledger with the times of the open attempt, as that ends.
    pub(super) fn closed_ledger(&self, now: Instant, has_succeeded: bool) -> Ledger {
        let mut ledger = Ledger::clone(&self.state.ledger);
        if ledger.open {
            (ledger.pauses, ledger.replacements) = (self.watch.pauses, self.attempt.replacements.clone());
        }
        let lasted = self.clock.since_start(now, &self.state.ledger);
        self.attempt.close(&mut ledger.account, lasted, has_succeeded);
        ledger
    }

    /// Ends the job on a cause that is outside any attempt's accounts.
    pub(super) fn give_up(&mut self, ctx: &mut Context, cause: Failure) {
        let cause = self.machines.locate(cause);
        let mut ledger =
            Ledger { verdict: Some(Verdict::fatal(cause.clone())), ..self.closed_ledger(ctx.now, false) };
        budget::record(&mut ledger, cause);
        self.conclude(ctx, ledger);
    }

    pub(super) fn conclude(&mut self, ctx: &mut Context, mut ledger: Ledger) {
        let (age, is_our_verdict) = (self.clock.age(ctx.now), ledger.account.finished.is_none());
        self.state.ended_at =
            ctx.now.checked_sub(age.saturating_sub(*ledger.account.finished.get_or_insert(age)));
        // Otherwise an earlier coordinator has concluded the job, and made its remarks.
        if is_our_verdict {
            ledger.remarks.extend(self.checkpoints.remarks(
                &self.state,
                &self.machines,
                &ledger.account.spans,
            ));
            ledger
                .verdict
                .iter()
                .map(Verdict::announced)
                .for_each(|(topic, text)| self.publish(ctx, topic, text));
        }
        ledger.verdict.iter().for_each(|verdict| self.state.log(ctx, verdict.to_string()));
        self.state.ledger = Ledger { open: false, ..ledger }.into();
        self.unsettle(ctx);
        self.enter(ctx, Phase::Finished { lingering: true });
    }

    pub(super) fn end_deadline(&self) -> Instant {
        ending::deadline(&self.state, &self.machines, self.admission.latecomers_wait_until())
    }

    /// Lets the leader go when nobody is left to tell, and forgets a job that nobody is left in.
    pub(super) fn wind_up(&mut self, ctx: &mut Context) {
        let (job, machines) = (&self.state, &self.machines);
        let expired = ctx.now >= self.end_deadline();
        match job.phase {
            Phase::Finished { lingering: true } if expired || ending::is_over(job, machines) => {
                self.state.phase = Phase::Finished { lingering: false };
                (0..self.machines.len()).rev().for_each(|machine| self.dismiss_if_done(ctx, machine));
            }
            Phase::Finished { lingering: false } if expired => self.abandon(ctx),
            Phase::Finished { .. } | Phase::Abandoned => {}
            _ if machines.count(Mark::Present) == 0 && machines.count(Mark::Heard) > 0 => {
                job.log(ctx, "every machine has left".into());
                self.abandon(ctx);
            }
            _ => {}
        }
    }
}

//! Agents that come and go, and what follows from what each says.

use std::sync::Arc;
use std::time::Instant;

use paceline_model::{Failure, Hello, IncidentKind, Ledger, Topic, Want, text};

use super::{Job, Offer, causes};
use crate::coordinator::agent::Agent;
use crate::coordinator::context::{Candidate, Context, Effect};
use crate::coordinator::machines::Group;
use crate::coordinator::state::Phase;
use crate::coordinator::{admission, ending, recovery, rendezvous, streaks};

/// A mistake that more machines share needs no word for each.
const UNFIT_ANNOUNCED: u32 = 8;

impl Job {
    pub(super) fn admit(&mut self, ctx: &mut Context, machine: u32, candidate: &Candidate) -> Offer {
        self.observe_host(ctx.now, Some(machine));
        let (Candidate { hello, stream, .. }, job) = (candidate, &self.state);
        let former = self.machines.replace(machine, None);
        ctx.effects.extend(former.as_ref().and_then(|former| former.stream).map(Effect::HangUp));
        let is_first = former.is_none();
        let replaced = former.as_ref().filter(|former| former.incarnation != hello.incarnation);
        let loss = replaced.and_then(|former| self.loss(ctx.now, machine, former, causes::REPLACED));
        let number = self.admission.number_for(hello, is_first || replaced.is_some());
        let age = self.clock.age(ctx.now);
        let is_late = job.ledger.run.is_some()
            && ctx.now.saturating_duration_since(candidate.born) + job.ledger.account.times(age).waiting
                < age;
        let mut agent = match former {
            Some(same) if same.incarnation == hello.incarnation => *same,
            former => Agent {
                is_guest: is_late && candidate.is_unproven(&job.ledger),
                ..Agent::new(ctx.now, hello, number, former.as_deref(), job.ledger.attempt())
            },
        };
        agent.stranger = candidate.stranger;
        (agent.admission, agent.stream) = (agent.admission.max(number), Some(*stream));
        (agent.born, agent.lost) = (agent.born.min(candidate.born), false);
        agent.hear(ctx.now, candidate.state.clone(), candidate.readings.clone());
        agent.told_to_start.take_if(|_| !agent.launched || job.phase != Phase::Running);
        agent.is_suspect = streaks::against(job, machine, hello.incarnation).is_some();
        self.machines.replace(machine, Some(agent));
        self.machines.expect_heartbeat(ctx.now + hello.lost_after);
        self.note_checkpoints(ctx);

        if self.learn_from(ctx.now, machine, candidate) {
            self.adopt(ctx, hello.ledger.clone());
        } else {
            self.fail(ctx, loss.or_else(|| self.replacement(ctx.now, machine).filter(|_| is_first)));
            self.examine(ctx, machine);
            // First, or it would begin to fetch for a slot that a spare is about to have.
            self.reassign_slots(ctx);
            self.instruct(ctx, machine);
        }
        self.follow_up(ctx, machine);
        Offer::Admitted(machine)
    }

    /// Takes up what a new stream's hello tells of the job, and says whether its ledger is ahead of ours.
    fn learn_from(&mut self, now: Instant, machine: u32, candidate: &Candidate) -> bool {
        let (job, hello) = (&mut self.state, &candidate.hello);
        if machine == 0 {
            job.policy = hello.policy;
        }
        job.host.iter_mut().for_each(|host| host.learn(now, candidate));
        if job.ledger.is_same_job_as(&hello.ledger)
            && hello.ledger.run.is_some_and(|run| !job.ledger.covers(run))
        {
            Arc::make_mut(&mut job.ledger).learn_runs(&hello.ledger);
        }
        let may_seed = job.ledger.run.is_some() || !candidate.state.leaving;
        let is_guest = self.machines.get(machine).is_some_and(|agent| agent.is_guest);
        let is_ahead =
            may_seed && !is_guest && job.ledger.verdict.is_none() && hello.ledger.is_ahead_of(&job.ledger);
        if is_ahead || (may_seed && job.ledger.run.is_none()) {
            self.clock.catch_up(now, hello.age);
        }
        is_ahead
    }

    /// Takes up the run at the point that an agent remembers.
    pub(super) fn adopt(&mut self, ctx: &mut Context, mut ledger: Ledger) {
        ledger.learn_runs(&self.state.ledger);
        if ledger.verdict.is_some() {
            return self.conclude(ctx, ledger);
        }
        self.state
            .log(ctx, format!("recovered from its agents at attempt {}", ledger.attempt().unwrap_or(0)));
        self.state.recovered_at.get_or_insert(ctx.now);
        let since_start = self.clock.since_start(ctx.now, &ledger).filter(|_| ledger.open);
        self.state.recovered_attempt = since_start.and_then(|since| ctx.now.checked_sub(since));
        self.go_by(ctx, ledger);

        // Whoever now looks out of place comes again, and is judged like any newcomer.
        let job = &self.state;
        let doubtful = self.machines.iter().filter(|&(machine, agent)| {
            let number = if agent.fresh { 0 } else { agent.admission };
            agent.is_of_another_run(&job.ledger)
                || (agent.fresh && agent.was_given_id && job.ledger.open && job.ledger.members.has(machine))
                || admission::predates_attempt(job, machine, number, agent.born)
        });
        for machine in Vec::from_iter(doubtful.map(|(machine, _)| machine)) {
            let former = self.machines.replace(machine, None);
            ctx.effects.extend(former.and_then(|agent| agent.stream).map(Effect::HangUp));
        }
        // Fresh agents were numbered before we knew how far the numbers had got.
        let number = self.admission.next_number(0);
        self.machines.update_all(&job.ledger, |_, agent| {
            agent.admission = if agent.fresh { number } else { agent.admission }
        });

        match job.ledger.open {
            true => self.run(ctx, None),
            false => self.enter(ctx, Phase::Gathering { not_before: ctx.now }),
        }
        // What the agents saw goes first, since it dates the attempt and may allow a checkpoint.
        let mut machines = Vec::from_iter(self.machines.iter().map(|(id, agent)| (agent.fresh, id)));
        machines.sort_unstable();
        for (_, machine) in machines {
            self.fail(ctx, self.replacement(ctx.now, machine));
            self.examine(ctx, machine);
        }
    }

    pub(super) fn merge(&mut self, ctx: &mut Context, hello: &Hello) {
        self.clock.catch_up(ctx.now, hello.age);
        let ledger =
            recovery::merged(&self.closed_ledger(ctx.now, false), &hello.ledger, self.clock.age(ctx.now));
        self.pulse_all(ctx, Some(recovery::MERGED));
        self.state.recovered_at = Some(ctx.now);
        self.go_by(ctx, ledger);
        self.enter(ctx, Phase::Gathering { not_before: ctx.now });
    }

    /// Goes by a ledger that was written elsewhere, and forgets what was planned under ours.
    fn go_by(&mut self, ctx: &Context, ledger: Ledger) {
        let size = self.state.shape.size;
        match size.is_flexible() && ledger.members.size() > 0 {
            true => self.machines.set_members(ledger.members.machines()),
            false => self.machines.set_members(0..size.most),
        }
        self.machines.set_skips_absent(false);
        self.machines.update_all(&ledger, |_, agent| {
            (agent.launched, agent.inherited_success) = (false, false);
            (agent.is_promoted, agent.is_suspect) = (false, false);
        });
        self.state.ledger = ledger.into();
        self.unsettle(ctx);
        streaks::mark_suspects(&self.state, &mut self.machines);
    }

    /// An agent that is already on its way out is left to finish its checkpoint.
    pub(super) fn displace(&mut self, ctx: &mut Context, machine: u32) {
        if self.machines.get(machine).is_some_and(|agent| !agent.is_leaving()) {
            self.machines.update(machine, |agent| agent.giving_way = true);
            self.instruct(ctx, machine);
            self.examine(ctx, machine);
            self.advance(ctx);
        }
    }

    pub(super) fn lose(&mut self, ctx: &mut Context, machine: u32) {
        let Some(agent) = self.machines.get(machine) else { return };
        let summary = format!("was lost: silent for {}", text::duration(agent.lost_after));
        let loss = self.loss(ctx.now, machine, agent, &summary);
        let loss = loss.map(|loss| self.blame_for_silence(ctx.now, agent, loss));
        self.hang_up(ctx, machine);
        self.state.log(ctx, format!("machine {machine} {summary}"));
        self.fail(ctx, loss);
        self.excuse_from_save(ctx, machine);
    }

    pub(super) fn observe_host(&mut self, now: Instant, speaker: Option<u32>) {
        self.state.host.iter_mut().for_each(|host| host.observe(now, &self.machines, speaker));
    }

    fn hang_up(&mut self, ctx: &mut Context, machine: u32) {
        ctx.effects.extend(self.stream_of(machine).map(Effect::HangUp));
        self.machines.update(machine, |agent| (agent.stream, agent.lost) = (None, true));
        self.note_checkpoints(ctx);
    }

    pub(super) fn dismiss_if_done(&mut self, ctx: &mut Context, machine: u32) {
        if self.stream_of(machine).is_some()
            && ending::may_go(&self.state, &self.machines, machine)
            && !self.checkpoints.needs_leavers(&self.state, &self.machines)
        {
            self.send(ctx, machine, Want::Dismiss);
            self.machines.update(machine, |agent| agent.is_dismissed = true);
            self.hang_up(ctx, machine);
        }
    }

    /// Dismisses a machine's agent if it may go, and whoever waited for it.
    pub(super) fn release(&mut self, ctx: &mut Context, machine: u32) {
        if machine == 0 && ending::leader_frees_others(&self.machines) {
            (1..self.machines.len()).for_each(|machine| self.dismiss_if_done(ctx, machine));
        }
        self.dismiss_if_done(ctx, machine);
        self.wind_up(ctx);
    }

    /// Draws the consequences of what one machine last said.
    pub(super) fn examine(&mut self, ctx: &mut Context, machine: u32) {
        let ledger = &self.state.ledger;
        // One of another run is terminating, and no other agent has confirmed that run.
        let Some(agent) = self.machines.get(machine).filter(|agent| !agent.is_of_another_run(ledger)) else {
            return;
        };
        self.rendezvous.observe(agent);
        let sizes = agent.state.sizes.filter(|_| agent.state.attempt == ledger.attempt());
        self.state.sizes = sizes.unwrap_or(self.state.sizes);
        let has_started = agent.state.attempt == ledger.attempt() && !agent.readings.running_for.is_zero();
        let is_training = has_started && self.is_in_attempt(machine);
        let is_current =
            |cause: &&Failure| cause.attempt.is_none() || (ledger.open && cause.attempt == ledger.attempt());
        let cause = agent.state.cause.as_ref().filter(is_current);
        let cause = cause.map(|cause| self.as_seen_here(ctx.now, machine, agent, cause));
        let gpu_trouble = agent.readings.gpu_trouble();
        gpu_trouble
            .into_iter()
            .for_each(|text| self.note_incident(ctx.now, IncidentKind::Gpu, machine, text));
        if is_training {
            self.observe_training(ctx, machine);
            self.observe_servers(ctx, machine);
            self.observe_resumes(ctx, machine);
            self.observe_saves(ctx, machine);
        }
        self.fail(ctx, cause.or_else(|| self.absence(ctx.now, machine)));
    }

    /// What comes after each word from a machine.
    pub(super) fn follow_up(&mut self, ctx: &mut Context, machine: u32) {
        let agent = self.machines.get(machine).filter(|agent| !agent.is_known_unfit);
        if let Some(cause) = agent.and_then(|agent| agent.unfit(machine))
            && self.state.ledger.verdict.is_none()
            && self.machines.number_in(Group::Unfit) <= UNFIT_ANNOUNCED
            && rendezvous::fatal_unfitness(&self.state, &self.machines).is_none()
        {
            // The unfit machine's own log is not where people look.
            self.announce(ctx, Topic::SetAside, &format!("setting aside {}", cause.headline()));
            self.note_incident(ctx.now, IncidentKind::Error, machine, cause.summary);
            self.machines.update(machine, |agent| agent.is_known_unfit = true);
        }
        self.advance(ctx);
        self.release(ctx, machine);
    }
}

//! One job's course: gather, run, stop, and again, until a verdict.
//!
//! The parts decide, each about its own subject. Every change of phase or of the ledger is made here.

use std::sync::Arc;
use std::time::Instant;

use paceline_model::{
    Detail, Failure, FailureKind, Hello, JobStatus, Ledger, LogQuery, Readings, RunId, Stacks, Stage, State,
    Verdict, Want, text,
};

use super::admission::{self, Admission, Decision};
use super::agent::Agent;
use super::attempt::Attempt;
use super::causes::{self, Causes};
use super::clock::{Clock, Timings};
use super::launch::Launch;
use super::machines::{Group, Machines, Mark};
use super::orders::Orders;
use super::rendezvous::{self, Rendezvous};
use super::state::{JobState, Phase};
use super::status::{self, Status};
use super::turn::{Candidate, Effect, StreamId, Turn};
use super::watch::Watch;
use super::{budget, ending, probes, recovery, slots, streaks};
use crate::stacks::Analysis;

/// A mistake that more machines share needs no word for each.
const UNFIT_ANNOUNCED: u32 = 8;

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
            watch: Watch::new(now),
            clock: Clock::new(now),
        }
    }

    pub(super) fn ledger(&self) -> &Arc<Ledger> {
        &self.state.ledger
    }

    pub(super) fn timings(&self) -> &Timings {
        self.clock.timings()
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
        Status { job, machines, rendezvous, attempt, watch, clock }.at(now, detail)
    }

    fn orders(&self) -> Orders<'_> {
        let Self { state: job, machines, attempt, clock, watch, .. } = self;
        Orders { job, machines, attempt, clock, stack_request: watch.request_id() }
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
        [phase, machines.sweep_at(), self.watch.request_deadline()].into_iter().flatten().min()
    }

    // What happens to the job.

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
            Decision::Wait => Offer::Later,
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
        self.machines.update(machine, |agent| agent.hear(turn.now, state, readings));
        stacks.into_iter().for_each(|stacks| self.watch.answer(machine, stacks));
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
        self.advance(turn);
    }

    pub(super) fn tick(&mut self, turn: &mut Turn) {
        self.observe_host(turn.now, None);
        match self.machines.sweep(turn.now) {
            Some((silent, false)) if !silent.is_empty() && !self.state.is_finished() => {
                // More likely it is we who were cut off or frozen, and that must disturb no trainer.
                self.state
                    .log(turn, "every machine fell silent; the job is rebuilt if they come back".into());
                self.abandon(turn);
            }
            Some((silent, _)) => silent.into_iter().for_each(|machine| self.lose(turn, machine)),
            None => {}
        }
        self.advance(turn);
    }

    pub(super) fn request_stacks(&mut self, turn: &mut Turn) {
        if self.state.phase != Phase::Running {
            turn.effects
                .push(Effect::Stacks { job: self.state.name.clone(), text: "no attempt is running".into() });
        } else if self.watch.request_id().is_none() {
            self.watch.begin_request(turn.now, turn.rng.u64(1..), &self.machines);
            self.orders().pulse_all(turn, None);
        }
    }

    pub(super) fn abandon(&mut self, turn: &mut Turn) {
        self.enter(turn, Phase::Abandoned);
        turn.effects.extend(self.machines.iter().filter_map(|(_, agent)| agent.stream).map(Effect::HangUp));
    }

    // Agents that come and go.

    fn admit(&mut self, turn: &mut Turn, machine: u32, candidate: &Candidate) -> Offer {
        self.observe_host(turn.now, Some(machine));
        let (Candidate { hello, stream, .. }, job) = (candidate, &self.state);
        let former = self.machines.replace(machine, None);
        turn.effects.extend(former.as_ref().and_then(|former| former.stream).map(Effect::HangUp));
        let is_first = former.is_none();
        let replaced = former.as_ref().filter(|former| former.incarnation != hello.incarnation);
        let loss =
            replaced.and_then(|former| self.causes().loss(turn.now, machine, former, causes::REPLACED));
        let number = self.admission.number_for(hello, is_first || replaced.is_some());
        let mut agent = match former {
            Some(same) if same.incarnation == hello.incarnation => *same,
            former => Agent::new(turn.now, hello, number, former.as_deref(), job.ledger.attempt()),
        };
        (agent.admission, agent.stream) = (agent.admission.max(number), Some(*stream));
        (agent.born, agent.lost) = (agent.born.or(candidate.born), false);
        agent.hear(turn.now, candidate.state.clone(), candidate.readings.clone());
        agent.told_to_start.take_if(|_| !agent.launched || job.phase != Phase::Running);
        agent.is_suspect = streaks::against(job, machine, hello.incarnation).is_some();
        self.machines.replace(machine, Some(agent));
        self.machines.expect_heartbeat(turn.now + hello.lost_after);

        if self.learn_from(turn.now, machine, candidate) {
            self.adopt(turn, hello.ledger.clone());
        } else {
            self.fail(
                turn,
                loss.or_else(|| self.causes().replacement(turn.now, machine).filter(|_| is_first)),
            );
            self.examine(turn, machine);
            // First, or it would begin to fetch for a slot that a spare is about to have.
            self.reassign_slots(turn);
            self.orders().instruct(turn, machine);
        }
        self.follow_up(turn, machine);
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
        let is_ahead = may_seed && job.ledger.verdict.is_none() && hello.ledger.is_ahead_of(&job.ledger);
        if is_ahead || (may_seed && job.ledger.run.is_none()) {
            self.clock.catch_up(now, hello.age);
        }
        is_ahead
    }

    /// Takes up the run at the point that an agent remembers.
    fn adopt(&mut self, turn: &mut Turn, mut ledger: Ledger) {
        ledger.learn_runs(&self.state.ledger);
        if ledger.verdict.is_some() {
            return self.conclude(turn, ledger);
        }
        self.state
            .log(turn, format!("recovered from its agents at attempt {}", ledger.attempt().unwrap_or(0)));
        self.state.recovered_at.get_or_insert(turn.now);
        let since_start = self.clock.since_start(turn.now, &ledger).filter(|_| ledger.open);
        self.state.recovered_attempt = since_start.and_then(|since| turn.now.checked_sub(since));
        self.restore(ledger);

        // Whoever now looks out of place comes again, and is judged like any newcomer.
        let job = &self.state;
        let doubtful = self.machines.iter().filter(|&(machine, agent)| {
            agent.is_of_another_run(&job.ledger)
                || (agent.fresh && agent.was_given_id && job.ledger.open && job.ledger.members.has(machine))
                || admission::predates_attempt(
                    job,
                    machine,
                    if agent.fresh { 0 } else { agent.admission },
                    agent.born,
                )
        });
        for machine in Vec::from_iter(doubtful.map(|(machine, _)| machine)) {
            turn.effects.extend(
                self.machines.replace(machine, None).and_then(|agent| agent.stream).map(Effect::HangUp),
            );
        }
        // Fresh agents were numbered before we knew how far the numbers had got.
        let number = self.admission.next_number(0);
        self.machines.update_all(&job.ledger, |_, agent| {
            agent.admission = if agent.fresh { number } else { agent.admission }
        });

        match job.ledger.open {
            true => self.run(turn, None),
            false => self.enter(turn, Phase::Gathering { not_before: turn.now }),
        }
        // What the agents saw goes first, since it dates the attempt and may allow a checkpoint.
        let mut machines = Vec::from_iter(self.machines.iter().map(|(id, agent)| (agent.fresh, id)));
        machines.sort_unstable();
        for (_, machine) in machines {
            self.fail(turn, self.causes().replacement(turn.now, machine));
            self.examine(turn, machine);
        }
    }

    fn merge(&mut self, turn: &mut Turn, hello: &Hello) {
        self.clock.catch_up(turn.now, hello.age);
        let ledger =
            recovery::merged(&self.closed_ledger(turn.now, false), &hello.ledger, self.clock.age(turn.now));
        self.orders().pulse_all(turn, Some(recovery::MERGED));
        self.state.recovered_at = Some(turn.now);
        self.restore(ledger);
        self.enter(turn, Phase::Gathering { not_before: turn.now });
    }

    /// Goes by a ledger that was written elsewhere, and forgets what was planned under ours.
    fn restore(&mut self, ledger: Ledger) {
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
        self.rendezvous.end_probes(&self.state, &mut self.machines);
        streaks::mark_suspects(&self.state, &mut self.machines);
    }

    /// An agent that is already on its way out is left to finish its checkpoint.
    fn displace(&mut self, turn: &mut Turn, machine: u32) {
        if self.machines.get(machine).is_some_and(|agent| !agent.is_leaving()) {
            self.machines.update(machine, |agent| agent.giving_way = true);
            self.orders().instruct(turn, machine);
            self.examine(turn, machine);
            self.advance(turn);
        }
    }

    fn lose(&mut self, turn: &mut Turn, machine: u32) {
        let Some(agent) = self.machines.get(machine) else { return };
        let summary = format!("was lost: silent for {}", text::duration(agent.lost_after));
        let loss = self.causes().silence(turn.now, machine, agent, &summary);
        self.hang_up(turn, machine);
        self.state.log(turn, format!("machine {machine} {summary}"));
        self.fail(turn, loss);
    }

    fn observe_host(&mut self, now: Instant, speaker: Option<u32>) {
        self.state.host.iter_mut().for_each(|host| host.observe(now, &self.machines, speaker));
    }

    fn hang_up(&mut self, turn: &mut Turn, machine: u32) {
        turn.effects.extend(self.stream_of(machine).map(Effect::HangUp));
        self.machines.update(machine, |agent| (agent.stream, agent.lost) = (None, true));
    }

    fn dismiss_if_done(&mut self, turn: &mut Turn, machine: u32) {
        if self.stream_of(machine).is_some() && ending::may_go(&self.state, &self.machines, machine) {
            self.orders().send(turn, machine, Want::Dismiss);
            self.machines.update(machine, |agent| agent.is_dismissed = true);
            self.hang_up(turn, machine);
        }
    }

    /// Dismisses a machine's agent if it may go, and whoever waited for it.
    fn release(&mut self, turn: &mut Turn, machine: u32) {
        if machine == 0 && ending::leader_frees_others(&self.machines) {
            (1..self.machines.len()).for_each(|machine| self.dismiss_if_done(turn, machine));
        }
        self.dismiss_if_done(turn, machine);
        self.wind_up(turn);
    }

    /// Draws the consequences of what one machine last said.
    fn examine(&mut self, turn: &mut Turn, machine: u32) {
        let ledger = &self.state.ledger;
        // One of another run is terminating, and no other agent has confirmed that run.
        let Some(agent) = self.machines.get(machine).filter(|agent| !agent.is_of_another_run(ledger)) else {
            return;
        };
        self.rendezvous.observe(agent);
        let has_started = agent.state.attempt == ledger.attempt() && !agent.readings.running_for.is_zero();
        if has_started && self.causes().is_in_attempt(machine) {
            self.watch.observe(turn.now, &agent.readings);
            self.attempt.observe(turn.now, machine, agent);
        }
        let is_current =
            |cause: &&Failure| cause.attempt.is_none() || (ledger.open && cause.attempt == ledger.attempt());
        let cause = agent.state.cause.as_ref().filter(is_current);
        let cause = cause.map(|cause| self.causes().as_seen_here(turn.now, machine, agent, cause));
        let cause = cause.or_else(|| self.causes().absence(turn.now, machine));
        self.fail(turn, cause.or_else(|| probes::failure(&self.machines, machine)));
    }

    /// What comes after each word from a machine.
    fn follow_up(&mut self, turn: &mut Turn, machine: u32) {
        let agent = self.machines.get(machine).filter(|agent| !agent.is_known_unfit);
        if let Some(cause) = agent.and_then(|agent| agent.unfit(machine))
            && self.state.ledger.verdict.is_none()
            && self.machines.number_in(Group::Unfit) <= UNFIT_ANNOUNCED
            && rendezvous::fatal_unfitness(&self.state, &self.machines).is_none()
        {
            // The unfit machine's own log is not where people look.
            self.orders().pulse_all(turn, Some(&format!("setting aside {}", cause.headline())));
            self.machines.update(machine, |agent| agent.is_known_unfit = true);
        }
        self.advance(turn);
        self.release(turn, machine);
    }

    // The phases, in their order.

    /// Takes every step that the machines and the time allow.
    fn advance(&mut self, turn: &mut Turn) {
        if self.state.ledger.open && self.machines.count(Mark::Succeeded) == self.machines.member_count() {
            let ledger = Ledger { verdict: Some(Verdict::success()), ..self.closed_ledger(turn.now, true) };
            self.conclude(turn, ledger);
        }
        self.watch_progress(turn);
        self.advance_running(turn);
        self.advance_stopping(turn);
        self.advance_gathering(turn);
        self.wind_up(turn);
    }

    fn enter(&mut self, turn: &mut Turn, phase: Phase) {
        self.end_stack_request(turn);
        (self.state.phase, self.state.phase_since) = (phase, turn.now);
        self.orders().broadcast(turn);
    }

    fn gather(&mut self, turn: &mut Turn) {
        let pause = budget::pause(&self.state.ledger);
        (self.state.phase, self.state.phase_since) =
            (Phase::Gathering { not_before: turn.now + pause }, turn.now);
        self.fill_slots(turn);
        let is_ready = rendezvous::next_size(&self.state, &self.machines).is_some()
            && self.admission.busy_until().is_none();
        if pause.is_zero() && is_ready {
            // The start follows at once and carries the same ledger, which saves a round of orders.
            return;
        }
        self.orders().broadcast(turn);
        if !pause.is_zero() {
            let notice = format!("attempts keep failing early, so the next waits {}", text::duration(pause));
            self.orders().pulse_all(turn, Some(&notice));
        }
        self.release(turn, 0);
    }

    fn earliest_start(&self, not_before: Instant) -> Instant {
        self.admission.busy_until().map_or(not_before, |until| until.max(not_before))
    }

    fn advance_gathering(&mut self, turn: &mut Turn) {
        let Phase::Gathering { not_before } = self.state.phase else { return };
        if let Some(cause) = rendezvous::fatal_unfitness(&self.state, &self.machines) {
            return self.give_up(turn, cause);
        }
        if self.rendezvous.is_probing() && self.machines.number_in(Group::Unready) > 0 {
            // A machine has gone, and whoever dials it must not take that for a blocked path.
            self.rendezvous.end_probes(&self.state, &mut self.machines);
            self.orders().broadcast(turn);
        }
        self.reassign_slots(turn);
        if let Some(size) = rendezvous::next_size(&self.state, &self.machines) {
            if turn.now < self.earliest_start(not_before) {
                return;
            }
            if !self.rendezvous.is_probing() {
                slots::settle_members(turn, &self.state, &mut self.machines, size);
                self.rendezvous.begin_probes(&self.state, &mut self.machines);
                if self.rendezvous.is_probing() {
                    self.orders().broadcast(turn);
                }
            }
            if self.machines.count(Mark::Probing) == 0 {
                return self.start(turn);
            }
        }
        if turn.now >= self.rendezvous.join_deadline(&self.state) {
            let mut unready = self.machines.group(Group::Unready).iter();
            let unfit = unready.find_map(|&id| self.machines.get(id)?.unfit(id));
            self.give_up(
                turn,
                unfit.unwrap_or_else(|| self.never_came(turn.now, &self.rendezvous.awaited(&self.machines))),
            );
        }
    }

    fn never_came(&self, now: Instant, absent: &[u32]) -> Failure {
        rendezvous::never_came(now, &self.state, &self.machines, absent)
            .with_detail(self.admission.last_refusal())
    }

    fn reassign_slots(&mut self, turn: &mut Turn) {
        if self.state.is_gathering() && !self.rendezvous.is_probing() {
            self.rendezvous.update_quorum(turn.now, &self.state, &mut self.machines);
            self.fill_slots(turn).into_iter().for_each(|machine| self.orders().instruct(turn, machine));
        }
    }

    /// Gives the machines whose slot has changed.
    fn fill_slots(&mut self, turn: &mut Turn) -> Vec<u32> {
        if streaks::are_excluded_needed(&self.state, &self.machines) {
            self.state.log(
                turn,
                "too few machines are left, so those that failed repeatedly are used again".into(),
            );
            Arc::make_mut(&mut self.state.ledger).streaks.clear();
            self.machines.update_all(&self.state.ledger, |_, agent| agent.is_suspect = false);
        }
        slots::fill(turn, &self.state, &mut self.machines)
    }

    fn start(&mut self, turn: &mut Turn) {
        let launch = match Launch::new(&self.state, &self.machines) {
            Ok(launch) => launch,
            Err(cause) => return self.give_up(turn, *cause),
        };
        self.rendezvous.end_probes(&self.state, &mut self.machines);
        let ledger = Arc::make_mut(&mut self.state.ledger);
        self.clock.record_start(turn.now, self.state.phase_since, ledger);
        ledger.run.get_or_insert_with(|| RunId(turn.rng.u64(..)));
        let attempt = ledger.attempts;
        (ledger.attempts, ledger.open) = (attempt + 1, true);
        ledger.members = self.machines.members().iter().copied().collect();
        let number = self.admission.begin_attempt(ledger);
        self.machines.update_all(ledger, |machine, agent| {
            // One that is out of touch is not raised above a successor that it may have by now.
            if agent.stream.is_some() {
                (agent.admission, agent.fresh) = (number, false);
            }
            (agent.launched, agent.inherited_success, agent.is_promoted) =
                (ledger.members.has(machine), false, false);
            agent.told_to_start = agent.launched.then_some(attempt);
        });
        self.state.recovered_attempt = None;
        self.state.log(turn, format!("attempt {attempt} starts"));
        self.run(turn, Some(launch));
    }

    fn run(&mut self, turn: &mut Turn, launch: Option<Launch>) {
        self.end_stack_request(turn);
        (self.attempt, self.watch) =
            (Attempt::new(turn.now, &self.state.ledger, launch), Watch::new(turn.now));
        self.enter(turn, Phase::Running);
    }

    fn advance_running(&mut self, turn: &mut Turn) {
        let (job, machines) = (&self.state, &self.machines);
        if job.phase != Phase::Running {
            return;
        }
        if recovery::deadline(job, machines).is_none_or(|end| turn.now < end) {
            let growth = self.attempt.growth(turn.now, job, machines);
            self.fail(turn, growth);
        } else if recovery::takes_absent_for_lost(job, machines) {
            let absent = machines.awaited_members().first().copied();
            let loss =
                Failure::new(FailureKind::Lost, absent, "was lost: it did not find the new coordinator");
            self.fail(turn, Some(self.attempt.dated(turn.now, loss)));
        } else {
            self.give_up(turn, self.never_came(turn.now, &machines.awaited_members()));
        }
    }

    fn alarm(&self) -> Option<Instant> {
        self.watch.alarm(&self.state.policy, &self.machines).filter(|_| self.state.phase == Phase::Running)
    }

    fn watch_progress(&mut self, turn: &mut Turn) {
        if self.alarm().is_some_and(|alarm| turn.now >= alarm) {
            self.request_stacks(turn);
        }
        let stacks = self.watch.is_request_over(turn.now).then(|| self.end_stack_request(turn)).flatten();
        // The answers brought fresh readings, so this is not a heartbeat that was merely late.
        let Some(stacks) = stacks.filter(|_| self.alarm().is_some_and(|alarm| turn.now >= alarm)) else {
            return;
        };
        let hang = self.attempt.dated(turn.now, self.watch.hang(turn.now, &self.state.policy, &stacks));
        if self.state.policy.hang_timeout.is_some() {
            return self.fail(turn, Some(hang));
        }
        self.watch.note_stall(hang);
        let (silence, advice) =
            (self.watch.silence(turn.now), "nothing is stopped, as there is no --hang-timeout");
        self.orders()
            .pulse_all(turn, Some(&format!("no progress for {silence} ({advice}): {}", stacks.text())));
    }

    fn end_stack_request(&mut self, turn: &mut Turn) -> Option<Analysis> {
        let stacks = self.watch.end_request()?;
        turn.effects.push(Effect::Stacks { job: self.state.name.clone(), text: stacks.text() });
        Some(stacks)
    }

    fn fail(&mut self, turn: &mut Turn, cause: Option<Failure>) {
        let Some(cause) = cause else { return };
        self.attempt.record_failure(&cause, &self.watch);
        match &mut self.state.phase {
            Phase::Gathering { .. } if cause.is_fatal() => self.give_up(turn, cause),
            Phase::Running => {
                self.state.log(turn, format!("stopping: {}", cause.headline()));
                self.enter(turn, Phase::Stopping { saving: cause.lets_trainers_save(), cause });
            }
            // The choice goes on while the machines stop. They learn the final one from the ledger.
            Phase::Stopping { cause: best, .. } if cause.outranks(best) => *best = cause,
            _ => {}
        }
    }

    fn advance_stopping(&mut self, turn: &mut Turn) {
        let have_all_come =
            recovery::reconnects_end(&self.state, &self.machines).is_none_or(|end| turn.now >= end);
        let Phase::Stopping { cause, saving } = &mut self.state.phase else { return };
        if self.machines.count(Mark::Unreaped) == 0 && have_all_come {
            let cause = cause.clone();
            self.settle(turn, cause);
        } else if *saving && self.machines.count(Mark::Training) == 0 {
            *saving = false;
            self.orders().broadcast(turn);
        }
    }

    fn settle(&mut self, turn: &mut Turn, cause: Failure) {
        self.state.log(turn, format!("attempt {} ended: {cause}", self.state.ledger.attempt().unwrap_or(0)));
        let mut ledger = self.closed_ledger(turn.now, false);
        streaks::count(&self.state, &self.machines, &mut ledger, &cause);
        let ledger = budget::settle(&ledger, &self.state.policy, cause);
        if ledger.verdict.is_some() {
            return self.conclude(turn, ledger);
        }
        self.state.ledger = ledger.into();
        streaks::mark_suspects(&self.state, &mut self.machines);
        self.gather(turn);
    }

    /// The ledger with the times of the open attempt, as that ends.
    fn closed_ledger(&self, now: Instant, has_succeeded: bool) -> Ledger {
        let mut ledger = Ledger::clone(&self.state.ledger);
        self.attempt.close(
            &mut ledger.account,
            self.clock.since_start(now, &self.state.ledger),
            has_succeeded,
        );
        ledger
    }

    /// Ends the job on a cause that is outside any attempt's accounts.
    fn give_up(&mut self, turn: &mut Turn, cause: Failure) {
        let mut ledger =
            Ledger { verdict: Some(Verdict::fatal(cause.clone())), ..self.closed_ledger(turn.now, false) };
        budget::record(&mut ledger, cause);
        self.conclude(turn, ledger);
    }

    fn conclude(&mut self, turn: &mut Turn, mut ledger: Ledger) {
        let age = self.clock.age(turn.now);
        self.state.ended_at =
            turn.now.checked_sub(age.saturating_sub(*ledger.account.finished.get_or_insert(age)));
        ledger.verdict.iter().for_each(|verdict| self.state.log(turn, verdict.to_string()));
        self.state.ledger = Ledger { open: false, ..ledger }.into();
        self.rendezvous.end_probes(&self.state, &mut self.machines);
        self.enter(turn, Phase::Finished { lingering: true });
    }

    fn end_deadline(&self) -> Instant {
        ending::deadline(&self.state, &self.machines, self.admission.latecomers_wait_until())
    }

    /// Lets the leader go when nobody is left to tell, and forgets a job that nobody is left in.
    fn wind_up(&mut self, turn: &mut Turn) {
        let (job, machines) = (&self.state, &self.machines);
        let expired = turn.now >= self.end_deadline();
        match job.phase {
            Phase::Finished { lingering: true } if expired || ending::is_over(job, machines) => {
                self.state.phase = Phase::Finished { lingering: false };
                (0..self.machines.len()).rev().for_each(|machine| self.dismiss_if_done(turn, machine));
            }
            Phase::Finished { lingering: false } if expired => self.abandon(turn),
            Phase::Finished { .. } | Phase::Abandoned => {}
            _ if machines.count(Mark::Present) == 0 && machines.count(Mark::Heard) > 0 => {
                job.log(turn, "every machine has left".into());
                self.abandon(turn);
            }
            _ => {}
        }
    }
}

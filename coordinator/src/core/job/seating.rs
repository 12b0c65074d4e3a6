//! Giving an agent its place, and rebuilding the job from what it carries.

use std::sync::Arc;

use paceline_model::{Failure, FailureKind, Ledger};

use super::{Job, Phase};
use crate::core::holder::Holder;
use crate::core::{Candidate, Effect, Turn};

const PREDECESSORS_KEPT: usize = 8;

impl Job {
    pub(super) fn seat(&mut self, turn: &mut Turn, machine: u32, candidate: &Candidate) {
        let Candidate { hello, stream, reached_at, .. } = candidate;
        let former = self.seats.replace(machine, None);
        turn.effects.extend(former.as_ref().and_then(|former| former.stream).map(Effect::HangUp));
        let loss = former.as_ref().filter(|former| former.incarnation != hello.incarnation);
        let loss = loss.and_then(|former| {
            self.loss(turn.now, machine, former, "was lost, and a new pod took its place")
        });
        let is_new = former.is_none();

        self.admissions = self.admissions.max(hello.admission);
        let mut holder = match former {
            Some(same) if same.incarnation == hello.incarnation => *same,
            former => self.new_holder(turn, candidate, former),
        };
        holder.admission = holder.admission.max(hello.admission);
        (holder.stream, holder.heard, holder.lost) = (Some(*stream), turn.now, false);
        holder.told_to_start.take_if(|_| !holder.launched || !matches!(self.phase, Phase::Running { .. }));
        (holder.state, holder.readings) = (candidate.state.clone(), candidate.readings.clone());
        holder.is_suspect = self.strikes_against(machine, hello.incarnation).is_some();
        self.seats.replace(machine, Some(holder));
        self.expect_heartbeat(turn.now + hello.lost_after);

        if machine == 0 {
            self.policy = hello.policy;
        }
        if self.hosted && self.host_address.is_none_or(|address| address.is_loopback()) {
            self.host_address = reached_at.or(self.host_address);
        }
        self.former_host_memory = self.former_host_memory.or(hello.host_memory);
        let heard = turn.now.checked_sub(hello.silence).filter(|_| self.hosted && hello.admission > 0);
        self.former_host_heard = self.former_host_heard.or(heard);

        if self.ledger.is_same_job_as(&hello.ledger)
            && hello.ledger.run.is_some_and(|run| !self.ledger.covers(run))
        {
            Arc::make_mut(&mut self.ledger).learn_runs(&hello.ledger);
        }
        let may_seed = self.ledger.run.is_some() || !candidate.state.leaving;
        let is_ahead = may_seed && self.ledger.verdict.is_none() && hello.ledger.is_ahead_of(&self.ledger);
        if is_ahead || (may_seed && self.ledger.run.is_none()) {
            self.books.catch_up(turn.now, hello.age);
        }
        if is_ahead {
            self.adopt(turn, hello.ledger.clone());
        } else {
            if let Some(loss) = loss {
                self.fail(turn, loss);
            } else if is_new {
                self.note_replacement(turn, machine);
            }
            self.examine(turn, machine);
            // First, or it would begin to fetch for a slot that a spare is about to have.
            self.reassign_slots(turn);
            self.instruct(turn, machine);
        }
        self.announce_unfitness(turn, machine);
        self.advance(turn);
        self.release(turn, machine);
    }

    fn new_holder(&mut self, turn: &Turn, candidate: &Candidate, former: Option<Box<Holder>>) -> Holder {
        let hello = &candidate.hello;
        let fresh = hello.admission == 0;
        self.admissions = self.admissions.saturating_add(fresh.into());
        let inherited_success =
            former.as_ref().is_some_and(|former| former.is_dispensable(self.ledger.attempt()));
        let predecessors = former.map(|former| [former.incarnation].into_iter().chain(former.predecessors));
        Holder {
            incarnation: hello.incarnation,
            admission: if fresh { self.admissions } else { hello.admission },
            run: hello.ledger.run,
            trainers: hello.trainers,
            lost_after: hello.lost_after,
            stream: None,
            heard: turn.now,
            state: Default::default(),
            readings: Default::default(),
            fresh,
            launched: false,
            inherited_success,
            told_to_start: None,
            is_called_up: false,
            is_suspect: false,
            is_known_unfit: false,
            probe: None,
            giving_way: false,
            lost: false,
            predecessors: predecessors.into_iter().flatten().take(PREDECESSORS_KEPT).collect(),
        }
    }

    /// A new agent in a recovered attempt means that the one who ran it is gone.
    fn note_replacement(&mut self, turn: &mut Turn, machine: u32) {
        let is_member = self.ledger.open && self.seats.slot(machine).is_some();
        if is_member && self.seats.get(machine).is_some_and(|holder| holder.fresh) {
            let loss =
                Failure::new(FailureKind::Lost, Some(machine), "was lost, and a new pod took its place");
            let memory = self.former_host_memory.filter(|_| machine == 0);
            let at = self.former_host_heard.filter(|_| machine == 0).unwrap_or(turn.now);
            self.fail(turn, self.dated(at, loss.with_last_memory(memory)));
        }
    }

    /// Takes up the run at the point that an agent remembers.
    fn adopt(&mut self, turn: &mut Turn, mut ledger: Ledger) {
        ledger.learn_runs(&self.ledger);
        if ledger.verdict.is_some() {
            return self.conclude(turn, ledger);
        }
        self.log(turn, format!("recovered from its agents at attempt {}", ledger.attempt().unwrap_or(0)));
        self.ledger = ledger.into();
        self.recovered_at.get_or_insert(turn.now);
        self.take_lineup_from_ledger();

        // Whoever now looks out of place comes again, and is judged like any newcomer.
        let is_doubtful = |&(machine, holder): &(u32, &Holder)| {
            let other_run = holder.run.is_some_and(|run| !self.ledger.covers(run));
            other_run || (!holder.fresh && self.predates_attempt(machine, holder.admission))
        };
        for machine in self.seats.iter().filter(is_doubtful).map(|(machine, _)| machine).collect::<Vec<_>>() {
            turn.effects.extend(
                self.seats.replace(machine, None).and_then(|holder| holder.stream).map(Effect::HangUp),
            );
        }
        // Fresh holders were numbered before we knew how far the numbers had got.
        self.admissions = self.admissions.saturating_add(1);
        self.seats.update_all(&self.ledger, |_, holder| {
            (holder.launched, holder.inherited_success) = (false, false);
            holder.admission = if holder.fresh { self.admissions } else { holder.admission };
        });

        if self.ledger.open {
            self.run(turn, None);
        } else {
            self.enter(turn, Phase::Gathering { not_before: turn.now });
        }
        // What the agents saw goes first, since it dates the attempt and may allow a checkpoint.
        let mut machines: Vec<_> = self.seats.iter().map(|(id, holder)| (holder.fresh, id)).collect();
        machines.sort_unstable();
        for (_, machine) in machines {
            self.note_replacement(turn, machine);
            self.examine(turn, machine);
        }
    }
}

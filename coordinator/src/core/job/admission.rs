//! Who gets a machine's place.

use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Hello, Ledger, Order, Shape, Stage, Want, limits, text};

use super::Job;
use crate::core::holder::Holder;
use crate::core::seats::{Group, Mark};
use crate::core::{Candidate, Effect, StreamId, Turn};

/// Longer than stale DNS lasts, and shorter than the wait for a machine after a recovery.
const RIVAL_WINDOW: Duration = Duration::from_secs(38);
/// How long a pod that a finished job did without waits for signs of a rerun.
const RERUN_WINDOW: Duration = Duration::from_secs(60);

/// What every machine of an attempt is given: above all that any coordinator gave out before.
pub(super) fn admission_for(ledger: &Ledger) -> u64 {
    u64::from(ledger.attempts) << 32
}

pub(in crate::core) enum Offer {
    Seated(u32),
    /// Somebody has to go first.
    Later,
    /// This agent belongs to another run, which is to take the job's name.
    Begin,
    TurnedAway,
}

impl Job {
    /// Whether this agent is known to be part of this job's run.
    pub(in crate::core) fn includes(&self, hello: &Hello) -> bool {
        self.seat_of(hello).is_some() || self.ledger.is_same_job_as(&hello.ledger)
    }

    fn seat_of(&self, hello: &Hello) -> Option<u32> {
        let is_same = |holder: &Holder| holder.incarnation == hello.incarnation;
        match hello.machine {
            Some(machine) => self.seats.get(machine).is_some_and(is_same).then_some(machine),
            // Only an agent that missed the order with its id comes back without one.
            None => self
                .seats
                .group(Group::Unconnected)
                .iter()
                .copied()
                .find(|&id| self.seats.get(id).is_some_and(is_same)),
        }
    }

    pub(in crate::core) fn offer(&mut self, turn: &mut Turn, candidate: &Candidate) -> Offer {
        let Candidate { hello, state, stream, .. } = candidate;
        if !state.stage.is_idle() {
            self.unseated_busy.insert(*stream, turn.now + hello.lost_after);
        }
        let offer = self.decide(turn, candidate);
        match offer {
            Offer::Later if state.stage.is_idle() => self.unblock(turn, *stream),
            Offer::Later => {}
            _ => self.parted(turn, *stream),
        }
        offer
    }

    fn decide(&mut self, turn: &mut Turn, candidate: &Candidate) -> Offer {
        let hello = &candidate.hello;
        if self.ledger.verdict.is_some()
            && self.includes(hello)
            && hello.ledger.attempts > self.ledger.attempts
        {
            // The run went on under another coordinator, so our verdict is not the job's.
            return if self.hosted { Offer::Later } else { Offer::Begin };
        }
        if self.host_was_replaced(hello) {
            self.tell_to_give_way(turn, 0);
            return Offer::Later;
        }
        if let Some(machine) = self.place_for_another_group(hello).filter(|_| !candidate.state.leaving) {
            self.books.catch_up(turn.now, hello.age);
            self.merge(turn, &hello.ledger);
            self.seat(turn, machine, candidate);
            return Offer::Seated(machine);
        }
        let known = self.seat_of(hello).filter(|_| !self.is_of_another_run(hello));
        let machine = match known.map_or_else(|| self.claim(turn, candidate), Ok) {
            Ok(machine) => machine,
            Err(offer) => return offer,
        };
        self.seat(turn, machine, candidate);
        Offer::Seated(machine)
    }

    fn is_of_another_run(&self, hello: &Hello) -> bool {
        self.ledger.run.and(hello.ledger.run).is_some() && !self.ledger.is_same_job_as(&hello.ledger)
    }

    /// The machine that a newcomer may have now.
    fn claim(&mut self, turn: &mut Turn, candidate: &Candidate) -> Result<u32, Offer> {
        let Candidate { hello, state, stream, .. } = candidate;
        let finished = self.ledger.verdict.is_some();
        let successor = if self.hosted || self.seats.number_in(Group::Connected) > 0 {
            Offer::Later
        } else {
            Offer::Begin
        };
        let turn_away = |turn: &mut Turn, want| {
            turn.turn_away(*stream, Arc::default(), want);
            Offer::TurnedAway
        };

        let deserted = self.seats.count(Mark::Carrier) == 0 && self.seats.count(Mark::Heard) > 0;
        if deserted && hello.ledger.run.is_none() {
            let since_the_end = turn.now.saturating_duration_since(self.phase_since);
            if !self.ended_without(hello) {
                return Err(successor);
            }
            // One that is older than the end is no rerun's, and gets the verdict.
            if hello.age <= since_the_end {
                if turn.now < *self.latecomers.entry(*stream).or_insert(turn.now + RERUN_WINDOW) {
                    return Err(Offer::Later);
                }
                let ago = text::duration(since_the_end);
                let reason = format!(
                    "the job ended {ago} ago without this machine, and none that took part has come to run it again"
                );
                return Err(turn_away(turn, Want::Refuse(reason)));
            }
        }
        if self.is_of_another_run(hello)
            || (finished && hello.ledger.run.is_some() && self.ledger.run.is_none())
        {
            // Of two runs, the live one has all its machines, or in the end has more of them.
            self.rivals.insert(*stream);
            return Err(match self.reconnects_end() {
                _ if finished => successor,
                Some(end) if turn.now < end => Offer::Later,
                // A host has taken up this run for good.
                Some(_)
                    if !self.hosted
                        && self.rivals.len() > self.seats.number_in(Group::Connected) as usize =>
                {
                    Offer::Begin
                }
                _ => self.send_away(turn, candidate),
            });
        }
        if let Some(difference) = difference(&self.shape, &hello.shape) {
            if finished || deserted {
                return Err(successor);
            }
            let who = hello.machine.map_or("a machine".into(), |machine| format!("machine {machine}"));
            let refusal = format!("{who} was refused: {difference}");
            turn.effects.push(Effect::Warn { job: self.name.clone(), text: refusal.clone() });
            self.last_refusal = Some(refusal);
            return Err(turn_away(turn, Want::Refuse(difference)));
        }
        // Where attempts do without some machines, one that was left out has not thereby been replaced.
        let was_left_out =
            self.shape.size.is_flexible() && hello.machine.is_some_and(|id| !self.ledger.members.has(id));
        if self.is_left_behind(state.attempt, state.stage) && !was_left_out {
            return Err(self.send_away(turn, candidate));
        }

        let machine = hello.machine.or_else(|| self.free_machine(turn.now)).ok_or(Offer::Later)?;
        let Some(holder) = self.seats.get(machine) else {
            let rival_may_come = self.recovered_at.is_some_and(|at| turn.now < at + RIVAL_WINDOW);
            let is_only_for_the_verdict = finished && was_left_out;
            let must_wait =
                rival_may_come && !is_only_for_the_verdict && self.predates_attempt(machine, hello.admission);
            if must_wait && matches!(state.stage, Stage::Training | Stage::Serving | Stage::Done) {
                // With its own ledger, so that the hello which waits here stays true.
                let cause = Failure::new(FailureKind::Lost, Some(machine), "the job went on without it");
                let stop = Want::Stop(Failure { attempt: state.attempt, ..cause });
                turn.effects
                    .push(Effect::Send(*stream, Order::to_unadmitted(0, hello.ledger.clone().into(), stop)));
            }
            return if must_wait { Err(Offer::Later) } else { Ok(machine) };
        };
        let newer =
            hello.admission == 0 || ((holder.lost || !holder.fresh) && hello.admission > holder.admission);
        if !newer || holder.predecessors.contains(&hello.incarnation) || (state.leaving && !holder.lost) {
            if hello.admission >= holder.admission {
                // So that the next coordinator decides the same way.
                self.admissions = self.admissions.max(hello.admission).saturating_add(1);
                self.seats.update(machine, |holder| holder.admission = self.admissions);
                self.instruct(turn, machine);
            }
            return Err(self.send_away(turn, candidate));
        }
        if self.hosted && machine == 0 {
            return Err(turn_away(
                turn,
                Want::Refuse("machine 0 hosts this coordinator, so that id is taken".into()),
            ));
        }
        if finished && (holder.stream.is_some() || holder.state.stage == Stage::Finished) {
            // This machine has had the verdict, so its next agent is a rerun's.
            return Err(successor);
        }
        if holder.stream.is_none() {
            return Ok(machine);
        }
        self.tell_to_give_way(turn, machine);
        Err(Offer::Later)
    }

    /// Such a pod often gets its node only when the others have ended, and must not do their work again.
    fn ended_without(&self, hello: &Hello) -> bool {
        let was_told =
            |machine| self.seats.get(machine).is_some_and(|holder| holder.state.stage == Stage::Finished);
        self.shape.size.is_flexible()
            && self.shape == hello.shape
            && self.ledger.verdict.is_some()
            && hello.machine.is_some_and(|machine| !was_told(machine) && !self.ledger.members.has(machine))
    }

    /// A holder that is already on its way out is left to finish its checkpoint.
    fn tell_to_give_way(&mut self, turn: &mut Turn, machine: u32) {
        if self.seats.get(machine).is_some_and(|holder| !holder.is_leaving()) {
            self.seats.update(machine, |holder| holder.giving_way = true);
            self.instruct(turn, machine);
            self.examine(turn, machine);
            self.advance(turn);
        }
    }

    /// Whether the run has had a later attempt than our host's, which only another leader can start.
    fn host_was_replaced(&self, hello: &Hello) -> bool {
        let host_trained =
            self.seats.get(0).is_some_and(|host| host.admission == admission_for(&self.ledger));
        self.hosted && host_trained && self.includes(hello) && hello.ledger.attempts > self.ledger.attempts
    }

    /// For an agent that has lost its place. It is kept on the line until its processes are gone.
    fn send_away(&self, turn: &mut Turn, Candidate { hello, state, stream, .. }: &Candidate) -> Offer {
        if state.stage.is_idle() {
            turn.turn_away(*stream, Arc::default(), Want::GiveWay);
            return Offer::TurnedAway;
        }
        turn.effects.push(Effect::Send(
            *stream,
            Order::to_unadmitted(hello.admission, Arc::default(), Want::GiveWay),
        ));
        Offer::Later
    }

    /// An agent has ceased to be one of those that wait for a place.
    pub(in crate::core) fn parted(&mut self, turn: &mut Turn, stream: StreamId) {
        self.rivals.remove(&stream);
        self.latecomers.remove(&stream);
        self.unblock(turn, stream);
    }

    fn unblock(&mut self, turn: &mut Turn, stream: StreamId) {
        if self.unseated_busy.remove(&stream).is_some() {
            self.advance(turn);
        }
    }

    /// An id for an agent that has none. A holder that may only be redialing keeps its own.
    fn free_machine(&self, now: Instant) -> Option<u32> {
        // After a recovery, an id that we never heard of probably has an owner who is on the way.
        let is_free = |&machine: &u32| {
            self.seats
                .get(machine)
                .map_or(self.recovered_at.is_none_or(|at| now >= at + limits::RECONNECT_WINDOW), |h| h.lost)
        };
        let mut unconnected = self.seats.group(Group::Unconnected).iter().copied();
        unconnected
            .clone()
            .find(is_free)
            .or_else(|| unconnected.next().filter(|_| self.seats.number_in(Group::Unconnected) == 1))
    }

    /// An attempt starts only when all holders are idle. So an agent with processes of an earlier
    /// one had lost its place by then.
    fn is_left_behind(&self, attempt: Option<u32>, stage: Stage) -> bool {
        !stage.is_idle() && attempt < self.ledger.attempt()
    }

    /// Whether an agent has held its place since before the latest attempt, and was not in it.
    /// Either it missed the start, or it was replaced and its successor has yet to find us.
    pub(super) fn predates_attempt(&self, machine: u32, admission: u64) -> bool {
        let is_host = self.hosted && machine == 0;
        !is_host && (1..admission_for(&self.ledger)).contains(&admission)
    }
}

/// How a machine's shape differs from the job's, with both values.
fn difference(job: &Shape, machine: &Shape) -> Option<String> {
    let differs = |name: &str, ours: Option<&String>, theirs: Option<&String>| {
        let show = |value: Option<&String>| value.map_or("unset".into(), String::clone);
        (ours != theirs)
            .then(|| format!("{name} is {} on this machine and {} in the job", show(theirs), show(ours)))
    };
    let [ours, theirs] =
        [job.size, machine.size].map(|size| [size.range(), size.step.to_string(), size.spares.to_string()]);
    let sizes = ["--machines", "--machines-step", "--spares"].into_iter().zip(ours.iter().zip(&theirs));
    let size = sizes.filter_map(|(name, (ours, theirs))| differs(name, Some(ours), Some(theirs)));
    let names =
        job.settings.keys().chain(machine.settings.keys().filter(|name| !job.settings.contains_key(*name)));
    let terms = names.filter_map(|name| differs(name, job.settings.get(name), machine.settings.get(name)));
    Some(size.chain(terms).collect::<Vec<_>>().join("; ")).filter(|all| !all.is_empty())
}

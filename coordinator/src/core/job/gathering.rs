//! Between attempts: who is to take part in the next, and when it may start.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, RunId, limits, text};

use super::{Job, Phase, admission};
use crate::core::launch::{Launch, Terms};
use crate::core::seats::{Group, Mark};
use crate::core::{Turn, budget};

/// At the first start, pods come minutes apart for no worse reason than their images.
const LEAST_WAIT_BEFORE_A_SPARE: Duration = Duration::from_secs(60);

impl Job {
    pub(super) fn gather(&mut self, turn: &mut Turn) {
        let pause = budget::pause(&self.ledger);
        (self.phase, self.phase_since) = (Phase::Gathering { not_before: turn.now + pause }, turn.now);
        self.fill_slots(turn);
        if pause.is_zero() && self.next_size().is_some() && self.unseated_busy.is_empty() {
            // The start follows at once and carries the same ledger, which saves a round of orders.
            return;
        }
        self.broadcast(turn);
        if pause > Duration::ZERO {
            self.notify(
                turn,
                &format!("attempts keep failing early, so the next waits {}", text::duration(pause)),
            );
        }
        self.release(turn, 0);
    }

    pub(super) fn advance_gathering(&mut self, turn: &mut Turn) {
        let Phase::Gathering { not_before } = self.phase else { return };
        if let Some(cause) = self.fatal_unfitness() {
            return self.give_up(turn, cause);
        }
        if self.is_probing && self.seats.number_in(Group::Unready) > 0 {
            // A machine has gone, and whoever dials it must not take that for a blocked path.
            self.forget_probes();
            self.broadcast(turn);
        }
        self.reassign_slots(turn);
        match self.next_size() {
            Some(_) if turn.now < self.earliest_start(not_before) => {}
            Some(size) => {
                if !self.is_probing {
                    self.settle_lineup(turn, size);
                    self.begin_probes(turn);
                }
                match self.seats.count(Mark::Probing) {
                    0 => self.start(turn),
                    _ if turn.now >= self.join_deadline() => self.give_up_waiting(turn),
                    _ => {}
                }
            }
            None if turn.now >= self.join_deadline() => self.give_up_waiting(turn),
            None => {}
        }
    }

    pub(super) fn reassign_slots(&mut self, turn: &mut Turn) {
        if matches!(self.phase, Phase::Gathering { .. }) && !self.is_probing {
            self.mind_the_last_call(turn.now);
            self.fill_slots(turn).into_iter().for_each(|machine| self.instruct(turn, machine));
        }
    }

    pub(super) fn gathering_deadline(&self, not_before: Instant) -> Instant {
        match self.next_size() {
            Some(_) if !self.is_probing => self.earliest_start(not_before),
            _ => self
                .patience_ends()
                .filter(|_| !self.is_probing)
                .into_iter()
                .fold(self.join_deadline(), Instant::min),
        }
    }

    fn earliest_start(&self, not_before: Instant) -> Instant {
        self.unseated_busy.values().copied().fold(not_before, Instant::max)
    }

    /// A fetch has a deadline of its own, so the wait for the machines counts from its end.
    fn join_deadline(&self) -> Instant {
        self.fetching_until.map_or(self.phase_since, |until| until.max(self.phase_since))
            + self.policy.join_timeout
    }

    fn ready_members(&self) -> u32 {
        self.seats.members() - self.seats.number_in(Group::Unready)
    }

    /// The size of the attempt that could start now.
    fn next_size(&self) -> Option<u32> {
        // An attempt would end with the coordinator's host, even if that has no part in it.
        let host_stays =
            !self.hosted || self.seats.get(0).is_some_and(|host| host.stream.is_some() && !host.is_leaving());
        let is_quiet = self.seats.count(Mark::Pending) == 0 && self.seats.count(Mark::Busy) == 0;
        self.shape.size.fit(self.ready_members()).filter(|_| host_stays && is_quiet)
    }

    /// Notes when there were first enough machines, and in time stops waiting for the rest.
    fn mind_the_last_call(&mut self, now: Instant) {
        let at_hand = self.ready_members() + self.seats.number_in(Group::Standby);
        // Spares alone may be left over from a job that has ended.
        let is_enough = self.shape.size.fit(at_hand).filter(|_| self.ready_members() > 0);
        self.quorum_since = is_enough.map(|_| self.quorum_since.unwrap_or(now));
        if self.patience_ends().is_some_and(|end| now >= end) {
            self.seats.set_impatient(true);
        }
    }

    fn patience_ends(&self) -> Option<Instant> {
        let (size, policy) = (self.shape.size, self.policy);
        let end = match self.recovered_at {
            Some(at) => at + limits::RECONNECT_WINDOW,
            None if self.ledger.attempts > 0 => return None,
            None if size.is_elastic() => self.quorum_since? + policy.last_call,
            None => self.quorum_since? + policy.last_call.max(LEAST_WAIT_BEFORE_A_SPARE),
        };
        (!self.seats.is_impatient() && self.may_go_on_without_some()).then(|| end.min(self.join_deadline()))
    }

    /// The failed check that leaves the job too few machines.
    pub(super) fn fatal_unfitness(&self) -> Option<Failure> {
        let fit = self.seats.len() - self.seats.number_in(Group::Unfit);
        let unfit = Some(self.seats.group(Group::Unfit)).filter(|_| self.shape.size.fit(fit).is_none())?;
        // The job had got over those that have no slot.
        let last_straw =
            unfit.iter().find(|&&machine| self.seats.slot(machine).is_some()).or(unfit.first())?;
        self.seats.get(*last_straw)?.state.unfit.as_deref().cloned()
    }

    /// Calls up the machines that stand by, and gives all whose slot has changed.
    fn fill_slots(&mut self, turn: &mut Turn) -> Vec<u32> {
        self.pardon_if_needed(turn);
        let mut changed = Vec::new();
        while let Some(standby) = self.seats.first(Group::Standby) {
            // A slot that nobody can fill comes before one whose holder could do.
            let (vacant, unready) = (self.seats.group(Group::Vacant), self.seats.group(Group::Unready));
            let has_room = self.seats.members() < self.shape.size.most;
            let member = vacant
                .iter()
                .find(|member| unready.contains(member))
                .or(vacant.first().filter(|_| !has_room));
            let member = self.stand_in_for(standby).or(member.copied()).filter(|_| member.is_some());
            if member.is_none() && !has_room {
                break;
            }
            self.seats.call_up(standby, member);
            if let Some(member) = member.filter(|_| self.shape.size.spares > 0) {
                self.log(turn, format!("machine {standby} takes the place of machine {member}"));
            }
            changed.extend(member.into_iter().chain([standby]));
        }
        changed
    }

    /// Who was given the slot that this agent had in the last attempt. It is better that the newcomer moves.
    fn stand_in_for(&self, machine: u32) -> Option<u32> {
        let before = Some(&self.ledger.members).filter(|before| before.has(machine))?;
        self.seats.get(machine).filter(|holder| !holder.fresh)?;
        let slot = before.machines().position(|member| member == machine)?;
        self.seats.lineup().get(slot).copied()
    }

    /// Of the members that are ready, keeps as many as the attempt takes.
    fn settle_lineup(&mut self, turn: &mut Turn, size: u32) {
        let bounds = self.shape.size;
        if !bounds.is_elastic() {
            return;
        }
        let unready = self.seats.group(Group::Unready);
        let mut kept = Vec::from_iter(self.seats.lineup().iter().copied().filter(|id| !unready.contains(id)));
        let is_suspect = |machine: &u32| self.seats.get(*machine).is_some_and(|holder| holder.is_suspect);
        let size =
            bounds.fit(kept.iter().filter(|machine| !is_suspect(machine)).count() as u32).unwrap_or(size);
        kept.sort_by_key(|machine| (is_suspect(machine), !self.ledger.members.has(*machine), *machine));
        kept.truncate(size as usize);
        kept.sort_unstable();
        if bounds.spares > 0 && size == self.ledger.members.size() {
            // Those who stay keep their slots.
            let mut newcomers = kept.iter().copied().filter(|&machine| !self.ledger.members.has(machine));
            let successor =
                |machine| if kept.binary_search(&machine).is_ok() { Some(machine) } else { newcomers.next() };
            kept = self.ledger.members.machines().filter_map(successor).collect();
        }
        if self.ledger.attempts > 0 && size != self.ledger.members.size() {
            self.log(turn, format!("the size goes from {} to {size}", self.ledger.members.size()));
        }
        self.seats.line_up(kept);
    }

    fn give_up_waiting(&mut self, turn: &mut Turn) {
        let unfit = self
            .seats
            .group(Group::Unready)
            .iter()
            .find_map(|&id| self.seats.get(id)?.state.unfit.as_deref().cloned());
        let cause = unfit.unwrap_or_else(|| self.never_came(turn.now, &self.awaited_for_the_start()));
        self.give_up(turn, cause);
    }

    pub(super) fn awaited_for_the_start(&self) -> Vec<u32> {
        let wanted = self.seats.wanted();
        let is_awaited = |&id: &u32| match self.seats.get(id) {
            Some(holder) if self.is_probing => holder.probe.is_some() && holder.probed().is_none(),
            Some(holder) if !holder.lost && !holder.state.stage.is_idle() => true,
            _ => wanted.contains(&id),
        };
        (0..self.seats.len()).filter(is_awaited).collect()
    }

    pub(super) fn never_came(&self, now: Instant, machines: &[u32]) -> Failure {
        let who = text::numbered("machine", machines, machines.len());
        let waited = text::duration(now.saturating_duration_since(self.phase_since));
        let preparing = machines.iter().all(|&machine| self.stream_of(machine).is_some());
        let (what, hint) = if preparing {
            ("was connected but not ready after", "see its log; a long --setup needs a longer --join-timeout")
        } else {
            ("did not join within", "check that every pod is running and can reach the coordinator")
        };
        let cause = Failure::new(FailureKind::Absent, None, format!("{who} {what} {waited}")).with_hint(hint);
        cause.with_detail(self.last_refusal.as_deref().unwrap_or_default())
    }

    fn start(&mut self, turn: &mut Turn) {
        let terms = Terms {
            attempt: self.ledger.attempts,
            max_restarts: self.policy.max_restarts,
            needs_roster: self.shape.needs_roster,
            host_address: self.host_address,
        };
        let launch = match Launch::new(&self.seats, &terms) {
            Ok(launch) => launch,
            Err(cause) => return self.give_up(turn, *cause),
        };
        let mut ledger = (*self.ledger).clone();
        self.book_start(turn.now, &mut ledger);
        ledger.run.get_or_insert_with(|| RunId(turn.rng.u64(..)));
        ledger.attempts += 1;
        ledger.open = true;
        ledger.members = self.seats.lineup().iter().copied().collect();
        let admission = self.admissions.saturating_add(1).max(admission::admission_for(&ledger));
        self.admissions = admission;
        self.ledger = ledger.into();
        let lineup = &self.ledger.members;
        self.seats.update_all(&self.ledger, |machine, holder| {
            // One that is out of touch is not raised above a successor that it may have by now.
            if holder.stream.is_some() {
                (holder.admission, holder.fresh) = (admission, false);
            }
            (holder.launched, holder.inherited_success) = (lineup.has(machine), false);
            (holder.is_called_up, holder.probe) = (false, None);
            holder.told_to_start = holder.launched.then_some(terms.attempt);
        });
        (self.last_refusal, self.is_probing) = (None, false);
        self.unseated_busy.clear();
        self.log(turn, format!("attempt {} starts", terms.attempt));
        self.run(turn, Some(launch));
    }
}

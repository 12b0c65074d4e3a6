//! The verdict, and the order in which agents are let go.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Ledger, Stage, Verdict, Want, limits};

use super::{Job, Phase};
use crate::core::seats::{Group, Mark};
use crate::core::{Effect, Turn, budget};

/// How long a finished job stays in the status and the metrics, for the last scrapes.
const RETENTION: Duration = Duration::from_secs(300);
/// For machines that the job did without. They may never come, as for want of a node.
const EXTRAS_LINGER: Duration = Duration::from_secs(5);

impl Job {
    pub(in crate::core) fn is_abandoned(&self) -> bool {
        matches!(self.phase, Phase::Abandoned)
    }

    /// Finished, and kept only to be looked at.
    pub(in crate::core) fn is_history(&self) -> bool {
        matches!(self.phase, Phase::Finished { .. }) && self.seats.number_in(Group::Connected) == 0
    }

    pub(in crate::core) fn abandon(&mut self, turn: &mut Turn) {
        self.enter(turn, Phase::Abandoned);
        turn.effects.extend(self.seats.iter().filter_map(|(_, holder)| holder.stream).map(Effect::HangUp));
    }

    /// Ends the job on a cause that is outside any attempt's accounts.
    pub(super) fn give_up(&mut self, turn: &mut Turn, cause: Failure) {
        let mut ledger =
            Ledger { verdict: Some(Verdict::fatal(cause.clone())), ..self.closed_ledger(turn.now, false) };
        budget::record(&mut ledger, cause);
        self.conclude(turn, ledger);
    }

    pub(super) fn conclude(&mut self, turn: &mut Turn, mut ledger: Ledger) {
        ledger.account.finished.get_or_insert(self.books.age(turn.now));
        if let Some(verdict) = &ledger.verdict {
            self.log(turn, verdict.to_string());
        }
        self.ledger = Ledger { open: false, ..ledger }.into();
        self.forget_probes();
        self.enter(turn, Phase::Finished { lingering: true });
    }

    pub(super) fn ending_deadline(&self) -> Option<Instant> {
        let only_extras_left = self.seats.count(Mark::InformedMember) == self.seats.members()
            && self.seats.count(Mark::Uninformed) == 0;
        let wait = match self.phase {
            Phase::Finished { lingering: true } if only_extras_left => EXTRAS_LINGER,
            Phase::Finished { lingering: true } => limits::LINGER.min(self.policy.join_timeout),
            _ => RETENTION,
        };
        Some(self.phase_since + wait)
    }

    /// Whether pods that are yet to come should hear the verdict too. After a success they would
    /// wait for a job that is gone, and after a failure before the start they are simply late.
    fn expects_latecomers(&self) -> bool {
        match self.ledger.verdict.as_ref().and_then(|verdict| verdict.cause.as_ref()) {
            None => true,
            Some(cause) => {
                self.ledger.attempts == 0
                    && !matches!(cause.kind, FailureKind::Absent | FailureKind::Cancelled)
            }
        }
    }

    /// Lets the leader go when nobody is left to tell, and forgets a job that nobody is left in.
    pub(super) fn wind_up(&mut self, turn: &mut Turn) {
        let expired = self.ending_deadline().is_some_and(|deadline| turn.now >= deadline);
        match self.phase {
            Phase::Finished { lingering: true } => {
                let all_told = match self.expects_latecomers() {
                    true => self.seats.count(Mark::Informed) == self.seats.len(),
                    false => self.seats.count(Mark::Uninformed) == 0,
                };
                if all_told || expired {
                    self.phase = Phase::Finished { lingering: false };
                    (0..self.seats.len()).rev().for_each(|machine| self.release_one(turn, machine));
                }
            }
            Phase::Finished { lingering: false } if expired => self.abandon(turn),
            Phase::Finished { .. } | Phase::Abandoned => {}
            _ if self.seats.count(Mark::Present) == 0 && self.seats.count(Mark::Heard) > 0 => {
                self.log(turn, "every machine has left".into());
                self.abandon(turn);
            }
            _ => {}
        }
    }

    /// Dismisses a machine's agent if it may go, and whoever waited for it.
    pub(super) fn release(&mut self, turn: &mut Turn, machine: u32) {
        // Only those that waited for the leader are both informed and present, besides the leader.
        let informed_and_present = self.seats.count(Mark::Present) - self.seats.count(Mark::Uninformed);
        if machine == 0 && self.leader_has_verdict() && informed_and_present > 1 {
            (1..self.seats.len()).for_each(|machine| self.release_one(turn, machine));
        }
        self.release_one(turn, machine);
        self.wind_up(turn);
    }

    fn leader_has_verdict(&self) -> bool {
        self.seats.get(0).is_some_and(|leader| leader.state.stage == Stage::Finished)
    }

    fn release_one(&mut self, turn: &mut Turn, machine: u32) {
        let Some(holder) = self.seats.get(machine).filter(|holder| holder.state.stage.is_idle()) else {
            return;
        };
        let Some(stream) = holder.stream else { return };
        let may_go = match self.phase {
            // The leader outlives the others, and carries the verdict for any next coordinator.
            Phase::Finished { lingering } if holder.state.stage == Stage::Finished => {
                !lingering || (machine != 0 && self.leader_has_verdict())
            }
            Phase::Finished { .. } => false,
            // A host stays until the others have the settled ledger to carry.
            Phase::Stopping { .. } if self.hosted && machine == 0 => false,
            _ => holder.state.leaving,
        };
        if may_go {
            self.order(turn, machine, Want::Dismiss);
            turn.effects.push(Effect::HangUp(stream));
            self.seats.update(machine, |holder| (holder.stream, holder.lost) = (None, true));
        }
    }
}

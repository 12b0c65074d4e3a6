//! What only a job with spares or an elastic size does to a running attempt.

use std::time::Instant;

use paceline_model::{Failure, FailureKind, Hello, Ledger, text};

use super::{Job, Phase};
use crate::core::Turn;
use crate::core::holder::Holder;
use crate::core::seats::{Group, Mark};

impl Job {
    /// Ends the attempt when more machines could take part, after a last call for yet more.
    pub(super) fn consider_growing(&mut self, turn: &mut Turn) {
        let (bounds, members) = (self.shape.size, self.seats.members());
        // An attempt in which a machine has finished is too near its end.
        let is_settled = self.seats.count(Mark::Succeeded) == 0 && self.seats.count(Mark::Awaited) == 0;
        let at_hand = members - self.seats.number_in(Group::Vacant) + self.seats.number_in(Group::Standby);
        let size = bounds.fit(at_hand).filter(|size| *size > members && is_settled);
        self.grow_at = size.map(|_| self.grow_at.unwrap_or(turn.now + self.policy.last_call));
        if let Some(size) =
            size.filter(|size| Some(*size) == bounds.fit(bounds.most) || self.grow_at <= Some(turn.now))
        {
            let summary = format!("the job grows from {members} to {}", text::counted(size, "machine"));
            self.fail(turn, self.dated(turn.now, Failure::new(FailureKind::Resized, None, summary)));
        }
    }

    /// After a recovery, when the attempt's machines that have not come back are given up.
    pub(super) fn recovery_deadline(&self) -> Option<Instant> {
        let end = self.reconnects_end()?;
        Some(if self.may_go_on_without_some() {
            end
        } else {
            end.max(self.phase_since + self.policy.join_timeout)
        })
    }

    /// With none of the last attempt's machines in sight, they may well have finished the job.
    pub(super) fn may_go_on_without_some(&self) -> bool {
        let is_in_sight = |machine| self.seats.get(machine).is_some();
        self.shape.size.is_flexible()
            && (self.ledger.attempts == 0 || self.ledger.members.machines().any(is_in_sight))
    }

    pub(super) fn end_recovery(&mut self, turn: &mut Turn) {
        let absent = self.awaited_members();
        if self.may_go_on_without_some() {
            let summary = "was lost: it did not find the new coordinator";
            self.fail(
                turn,
                self.dated(turn.now, Failure::new(FailureKind::Lost, absent.first().copied(), summary)),
            );
        } else {
            self.give_up(turn, self.never_came(turn.now, &absent));
        }
    }

    pub(super) fn awaited_members(&self) -> Vec<u32> {
        let unconnected = self.seats.group(Group::Unconnected).iter().copied();
        unconnected.filter(|&id| self.seats.get(id).is_none() && self.seats.slot(id).is_some()).collect()
    }

    /// One whose id is taken is a rival, and not the rest of the job.
    pub(super) fn place_for_another_group(&self, hello: &Hello) -> Option<u32> {
        let is_free = |holder: &Holder| {
            holder.incarnation == hello.incarnation
                || (holder.lost && !holder.predecessors.contains(&hello.incarnation))
        };
        hello
            .machine
            .filter(|&machine| self.seats.get(machine).is_none_or(is_free) && self.is_of_another_group(hello))
    }

    /// Whether this agent is of a group that has been training apart from ours, each unaware of the other.
    fn is_of_another_group(&self, hello: &Hello) -> bool {
        let (ours, theirs) = (&*self.ledger, &hello.ledger);
        let has_forked = ours.attempts == theirs.attempts && ours.members != theirs.members;
        self.shape.size.is_flexible()
            && self.shape == hello.shape
            && [ours, theirs].iter().all(|ledger| ledger.run.is_some() && ledger.verdict.is_none())
            && (!ours.is_same_job_as(theirs) || (has_forked && ours.merges == theirs.merges))
    }

    /// Both groups stop, since neither's attempt is open in a ledger that is ahead of both.
    pub(super) fn merge(&mut self, turn: &mut Turn, theirs: &Ledger) {
        let ours = self.closed_ledger(turn.now, false);
        let (higher, lower) = if theirs.attempts > ours.attempts { (theirs, &ours) } else { (&ours, theirs) };
        let mut ledger = Ledger {
            open: false,
            spent: higher.spent.max(lower.spent),
            restarts: higher.restarts.max(lower.restarts),
            merges: higher.merges.max(lower.merges).saturating_add(1),
            ..higher.clone()
        };
        ledger.learn_runs(lower);
        let lasted =
            ledger.account.spans.last().map(|span| self.books.age(turn.now).saturating_sub(span.started));
        ledger.account.update(None, lasted);
        let summary = "two groups of this job were training apart, so both stop and go on as one";
        if higher.open {
            let cause = Failure::new(FailureKind::Resized, None, summary);
            crate::core::budget::record(
                &mut ledger,
                cause.during(higher.attempt().unwrap_or(0), lasted.unwrap_or_default()),
            );
        }
        self.notify(turn, summary);
        self.ledger = ledger.into();
        self.recovered_at = Some(turn.now);
        self.take_lineup_from_ledger();
        self.seats.update_all(&self.ledger, |_, holder| {
            (holder.launched, holder.inherited_success) = (false, false)
        });
        self.enter(turn, Phase::Gathering { not_before: turn.now });
    }

    pub(super) fn take_lineup_from_ledger(&mut self) {
        let is_given = self.shape.size.is_flexible() && self.ledger.members.size() > 0;
        let lineup: Vec<u32> = if is_given {
            self.ledger.members.machines().collect()
        } else {
            (0..self.shape.size.most).collect()
        };
        self.seats.line_up(lineup);
        self.seats.set_impatient(false);
        self.seats.update_all(&self.ledger, |_, holder| {
            (holder.is_called_up, holder.probe, holder.is_suspect) = (false, None, false)
        });
        self.is_probing = false;
        self.mark_suspects();
    }
}

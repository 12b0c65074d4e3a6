//! What an agent does between attempts to be ready for the next.

use std::time::Instant;

use paceline_model::{Failure, FailureKind, Peer, Probed, Stage};

use super::{Action, Lifecycle, Severity, Work};

/// What is to be prepared. Each ends in [`super::Event::Prepared`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Preparing {
    /// The data, the set-up and the checks.
    Pod,
    /// `is_blamed`: the last attempt failed on this machine.
    Restart { attempt: u32, is_blamed: bool },
    /// What depends on the slot, in a job where that is not the machine's id.
    Slot(u32),
}

impl Lifecycle {
    pub(super) fn prepared(&mut self, now: Instant, failure: Option<Failure>) {
        let Work::Preparing(what) = self.work else { return };
        if self.halt.is_some() {
            // It was stopped, and `Reaped` is on its way.
            return;
        }
        if let Preparing::Restart { attempt, .. } = what {
            self.state.ready_for = Some(attempt);
        }
        if let Some(failure) = failure {
            // The verdict may be a while, if the other machines are late.
            let size = self.hello.shape.size;
            let outlook = if size.is_flexible() {
                "is set aside, if the job can do without it"
            } else {
                "tells the job so"
            };
            if size.pods() > 1 {
                self.log(Severity::Warning, format!("cannot start, and {outlook}: {failure}"));
            }
            self.state.unfit = Some(
                Failure { attempt: None, machine: failure.machine.or(self.hello.machine), ..failure }.into(),
            );
        }
        self.rest(now);
    }

    /// Begins whatever an idle machine has yet to do.
    pub(super) fn get_ready(&mut self, now: Instant) {
        let open = self.hello.ledger.attempt().filter(|_| self.hello.ledger.open);
        if let Some(assignment) = self.deferred.take().filter(|assignment| Some(assignment.attempt) == open) {
            self.start(now, assignment);
            if self.work != Work::None {
                return;
            }
        }
        let (ledger, state) = (&self.hello.ledger, &self.state);
        if ledger.verdict.is_some() || state.cause.is_some() || state.unfit.is_some() || state.leaving {
            return;
        }
        let is_standing_by = self.link_error().is_none() && self.slot.is_none();
        let blames_us = |cause: &Failure| cause.machine == self.hello.machine && !cause.lets_trainers_save();
        let took_part = ledger.attempt().is_some() && self.last_started == ledger.attempt();
        let is_blamed = took_part && (self.has_failed_here || ledger.failures.last().is_some_and(blames_us));
        // Only a settled ledger shows that every machine has stopped writing.
        let what = match self.slot.filter(|slot| state.needs_slot && state.slot != Some(*slot)) {
            slot if self.deferred.is_some() => slot.map(Preparing::Slot),
            _ if ledger.open => None,
            _ if state.ready_for.is_some_and(|attempt| attempt != ledger.attempts) => {
                Some(Preparing::Restart { attempt: ledger.attempts, is_blamed })
            }
            slot => slot.map(Preparing::Slot),
        };
        if let Some(what) = what {
            if let Preparing::Slot(slot) = what {
                self.state.slot = Some(slot);
            }
            (self.work, self.state.stage) = (Work::Preparing(what), Stage::Preparing);
            self.actions.push(Action::Prepare(what));
        } else if is_standing_by && !std::mem::replace(&mut self.has_stood_by, true) {
            self.actions.push(Action::StandBy);
        }
    }

    pub(super) fn note_own_failure(&mut self, failure: &Failure) {
        self.has_failed_here |= failure.kind != FailureKind::PeerError;
    }

    pub(super) fn probe(&mut self, peer: Option<Peer>) {
        if std::mem::replace(&mut self.probing, peer) != peer {
            self.state.probed = None;
            self.actions.push(Action::Probe(peer));
        }
    }

    pub(super) fn probed(&mut self, probed: Probed) {
        if self.probing == Some(probed.peer) {
            self.state.probed = Some(probed);
        }
    }
}

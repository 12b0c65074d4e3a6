//! Machines that are the first cause again and again.

use paceline_model::{Failure, FailureKind, Ledger, Streak, limits};

use super::Job;
use crate::core::Turn;
use crate::core::seats::{Group, Mark};

const UNFIT_ANNOUNCED: u32 = 8;

impl Job {
    /// Counts an attempt's first cause against the agent on whose machine it was.
    pub(super) fn blame(&self, ledger: &mut Ledger, cause: &Failure) {
        if cause.lets_trainers_save() {
            return;
        }
        // A lost pod's successor may be on a sound node, and a peer's error is no fault of its machine.
        let is_its_own = matches!(
            cause.kind,
            FailureKind::Killed | FailureKind::Exception | FailureKind::Exited | FailureKind::Hang
        );
        let blamed = cause
            .machine
            .filter(|_| is_its_own)
            .and_then(|machine| Some((machine, self.seats.get(machine)?.incarnation)));
        let is_blamed = |strikes: &Streak| blamed == Some((strikes.machine, strikes.incarnation));
        let count =
            ledger.streaks.iter().find(|strikes| is_blamed(strikes)).map_or(0, |strikes| strikes.count);
        let is_current = |strikes: &Streak| {
            self.seats.get(strikes.machine).is_none_or(|holder| holder.incarnation == strikes.incarnation)
        };
        ledger
            .streaks
            .retain(|strikes| !is_blamed(strikes) && self.is_enough(strikes) && is_current(strikes));
        ledger.streaks.extend(blamed.map(|(machine, incarnation)| Streak {
            machine,
            incarnation,
            count: count.saturating_add(1),
        }));
        ledger.streaks.drain(..ledger.streaks.len().saturating_sub(limits::SUSPECTS));
    }

    fn is_enough(&self, strikes: &Streak) -> bool {
        self.shape.size.is_flexible()
            && self.policy.set_aside_after.is_some_and(|enough| strikes.count >= enough)
    }

    /// How often in a row this agent's machine was the first cause, if that is too often.
    pub(super) fn strikes_against(&self, machine: u32, incarnation: u64) -> Option<u32> {
        let is_its = |strikes: &&Streak| (strikes.machine, strikes.incarnation) == (machine, incarnation);
        self.ledger
            .streaks
            .iter()
            .find(is_its)
            .filter(|strikes| self.is_enough(strikes))
            .map(|strikes| strikes.count)
    }

    /// Call it when the ledger's strikes have changed.
    pub(super) fn mark_suspects(&mut self) {
        for machine in Vec::from_iter(self.ledger.streaks.iter().map(|strikes| strikes.machine)) {
            let strikes =
                self.seats.get(machine).and_then(|holder| self.strikes_against(machine, holder.incarnation));
            self.seats.update(machine, |holder| holder.is_suspect = strikes.is_some());
        }
    }

    /// Tells every machine once, since the unfit one's log is not where people look.
    pub(super) fn announce_unfitness(&mut self, turn: &mut Turn, machine: u32) {
        let unfit = self
            .seats
            .get(machine)
            .filter(|holder| !holder.is_known_unfit)
            .and_then(|holder| holder.state.unfit.as_ref());
        // A mistake that all machines share ends the job, and needs no word for each.
        let is_spared =
            || self.seats.number_in(Group::Unfit) <= UNFIT_ANNOUNCED && self.fatal_unfitness().is_none();
        if let Some(cause) = unfit.filter(|_| self.ledger.verdict.is_none() && is_spared()) {
            self.notify(turn, &format!("setting aside {}", cause.headline()));
            self.seats.update(machine, |holder| holder.is_known_unfit = true);
        }
    }

    /// Better a doubtful machine than a wait for a new pod.
    pub(super) fn pardon_if_needed(&mut self, turn: &mut Turn) {
        let awaited = if self.seats.is_impatient() { 0 } else { self.seats.count(Mark::Awaited) };
        let (size, others) = (self.shape.size, self.seats.count(Mark::Sound) + awaited);
        if size.fit(others).is_none() && size.fit(others + self.seats.count(Mark::Benched)).is_some() {
            self.log(
                turn,
                "too few machines are left, so those that failed repeatedly are used again".into(),
            );
            self.ledger = Ledger { streaks: Vec::new(), ..(*self.ledger).clone() }.into();
            self.seats.update_all(&self.ledger, |_, holder| holder.is_suspect = false);
        }
    }
}

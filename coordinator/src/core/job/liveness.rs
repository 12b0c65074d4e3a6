//! Machines that fall silent.

use std::time::Instant;

use paceline_model::{Failure, FailureKind, Stage, text};

use super::{Job, Phase};
use crate::core::holder::Holder;
use crate::core::{Effect, Turn};

/// A sweep visits every seat, so there are at most this many in one `lost_after`.
const SWEEPS: u32 = 50;

impl Job {
    pub(in crate::core) fn closed(&mut self, turn: &mut Turn, machine: u32) {
        // Any other agent will redial, and is lost only if it stays silent.
        self.seats.update(machine, |holder| {
            holder.stream = None;
            holder.lost |= holder.state.leaving || holder.state.stage == Stage::Finished;
        });
        self.advance(turn);
    }

    pub(super) fn expect_heartbeat(&mut self, by: Instant) {
        self.sweep_at = Some(self.sweep_at.map_or(by, |sweep_at| sweep_at.min(by)));
    }

    pub(super) fn sweep(&mut self, turn: &mut Turn) {
        let now = turn.now;
        if self.sweep_at.take_if(|sweep_at| *sweep_at <= now).is_none() {
            return;
        }
        let (mut silent, mut anyone_heard, mut next) = (Vec::new(), false, None::<Instant>);
        for (machine, holder) in self.seats.iter().filter(|(_, holder)| !holder.lost) {
            let expiry = holder.heard + holder.lost_after;
            anyone_heard |= now < holder.heard + holder.lost_after / 2;
            if now >= expiry {
                silent.push(machine);
            } else {
                let due = expiry.max(now + holder.lost_after / SWEEPS);
                next = Some(next.map_or(due, |next| next.min(due)));
            }
        }
        self.sweep_at = next;

        if !silent.is_empty() && !anyone_heard && !matches!(self.phase, Phase::Finished { .. }) {
            // More likely it is we who were cut off or frozen, and that must disturb no trainer.
            self.log(turn, "every machine fell silent; the job is rebuilt if they come back".into());
            return self.abandon(turn);
        }
        for machine in silent {
            let Some(holder) = self.seats.get(machine) else { continue };
            let summary = format!("was lost: silent for {}", text::duration(holder.lost_after));
            let loss = self.loss(now, machine, holder, &summary);
            turn.effects.extend(holder.stream.map(Effect::HangUp));
            self.seats.update(machine, |holder| (holder.stream, holder.lost) = (None, true));
            self.log(turn, format!("machine {machine} {summary}"));
            if let Some(loss) = loss {
                self.fail(turn, loss);
            }
        }
    }

    /// The failure that a holder's disappearance is, if the open attempt still needed it.
    pub(super) fn loss(&self, now: Instant, machine: u32, holder: &Holder, summary: &str) -> Option<Failure> {
        let attempt = self.ledger.attempt();
        if !self.ledger.open
            || self.seats.slot(machine).is_none()
            || holder.is_dispensable(attempt)
            || holder.has_reaped(attempt)
        {
            return None;
        }
        let loss = Failure::new(FailureKind::Lost, Some(machine), summary)
            .with_last_memory(holder.readings.memory());
        Some(self.dated(holder.heard.min(now), loss))
    }
}

//! Hangs, and stacks on request.

use std::time::Instant;

use paceline_model::{Failure, FailureKind, limits, text};

use super::{Job, Phase};
use crate::core::seats::Mark;
use crate::core::stacks::Findings;
use crate::core::{Effect, Turn};

impl Job {
    pub(in crate::core) fn survey(&mut self, turn: &mut Turn) {
        if !matches!(self.phase, Phase::Running { .. }) {
            turn.effects
                .push(Effect::Stacks { job: self.name.clone(), text: "no attempt is running".into() });
        } else if self.watch.survey_id().is_none() {
            let machines = self
                .seats
                .lineup()
                .iter()
                .copied()
                .filter(|&id| self.seats.get(id).is_none_or(|holder| !holder.lost));
            self.watch.begin_survey(turn.now, turn.rng.u64(1..), machines.collect());
            self.send_to_all(turn, &self.pulse(turn.now));
        }
    }

    /// When to ask for stacks. Progress arrives with heartbeats, so one more is allowed for.
    pub(super) fn alarm(&self) -> Option<Instant> {
        // A machine that we have yet to hear from may be the one that makes progress.
        if self.watch.survey_id().is_some() || self.seats.count(Mark::Awaited) > 0 {
            return None;
        }
        Some(
            self.watch.alarm(&self.policy)?
                + limits::heartbeat_interval(self.seats.get(*self.seats.lineup().first()?)?.lost_after),
        )
    }

    pub(super) fn watch_progress(&mut self, turn: &mut Turn) {
        if self.alarm().is_some_and(|alarm| turn.now >= alarm) {
            self.survey(turn);
        }
        if !self.watch.is_survey_over(turn.now) {
            return;
        }
        let Some(findings) = self.end_survey(turn) else { return };
        // The answers brought fresh readings, so this is not a heartbeat that was merely late.
        if self.alarm().is_none_or(|alarm| turn.now < alarm) {
            return;
        }
        let silence = text::duration(self.watch.silence(turn.now));
        let (what, hint) = match (self.policy.hang_timeout, self.watch.last_progress()) {
            (None, _) => (String::new(), "with --hang-timeout, such an attempt is restarted"),
            (_, Some(_)) => {
                (format!("no progress for {silence}: "), "if the job is only slow, raise --hang-timeout")
            }
            (_, None) => (
                format!("no first progress within {silence}: "),
                "if the job is only slow to start, raise --startup-timeout",
            ),
        };
        let mut hang = Failure::new(FailureKind::Hang, None, what + &findings.summary);
        if let Some((machine, role, rank)) = findings.suspect.clone() {
            (hang.machine, hang.role, hang.rank) = (Some(machine), Some(role), Some(rank));
        }
        let hang = self.dated(turn.now, hang.with_detail(&findings.detail).with_hint(hint));
        if self.policy.hang_timeout.is_some() {
            return self.fail(turn, hang);
        }
        self.watch.notice(hang);
        let advice = "nothing is stopped, as there is no --hang-timeout";
        self.notify(turn, &format!("no progress for {silence} ({advice}): {}", findings.text()));
    }

    /// A silence that has been logged, and goes on. Its summary says only who is where.
    pub(super) fn stall(&self) -> Option<&Failure> {
        self.watch.noticed()
    }

    pub(super) fn end_survey(&mut self, turn: &mut Turn) -> Option<Findings> {
        let findings = self.watch.end_survey()?;
        turn.effects.push(Effect::Stacks { job: self.name.clone(), text: findings.text() });
        Some(findings)
    }
}

//! A silence that is told of: when it begins and ends, and whether it is lost time.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, limits, text};

use super::{
    END_THREADS, FIRST_LOOK, Facts, Finding, NOTEWORTHY_SILENCE, STALL_FACTOR, Watch, failure, is_later,
};
use crate::stacks::Analysis;

/// Output that a failure follows within this time is taken for its traceback, and for no progress.
const LAST_WORDS: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Stall {
    /// Its summary says only who is where.
    failure: Failure,
    since: Instant,
    /// Ranks wait for each other, so that what some still print does not end it.
    ignores_output: bool,
    is_deadlock: bool,
    /// Every look has found an evaluation, a save or the like, which has not outlasted what `auto` allows it. It is no lost time.
    is_excused: bool,
}

impl Watch {
    pub(super) fn note_stall(
        &mut self,
        now: Instant,
        facts: &Facts,
        stacks: &Analysis,
        is_deadlock: bool,
    ) -> Option<Finding> {
        let (has_stepped, is_excused) = (facts.pace.steps.is_some(), stacks.is_excused());
        let ignores_output =
            is_deadlock || (((has_stepped && stacks.has_waiters) || stacks.is_held_at_exit) && !is_excused);
        let since = self.stall.as_ref().map_or(self.silent_since(ignores_output), |stall| stall.since);
        let is_telling = match has_stepped {
            _ if stacks.is_held_at_exit => true,
            true => stacks.has_waiters || !facts.pace.is_complete(),
            false => stacks.has_waiters && !is_excused,
        };
        let pause =
            self.pauses.longest.max(if is_excused { self.pauses.longest_busy } else { Duration::ZERO });
        let allowed = match self.active_since.filter(|_| is_telling) {
            Some(_) => pause.saturating_mul(STALL_FACTOR).clamp(FIRST_LOOK, NOTEWORTHY_SILENCE),
            None => NOTEWORTHY_SILENCE,
        };
        if now < since + allowed && !is_deadlock && self.stall.is_none() {
            return None;
        }
        let left = |timeout: Instant| text::duration(timeout.saturating_duration_since(now));
        let idle_left = self.idle_timeout(facts).filter(|at| !is_excused && *at > now).map(left);
        let (hint, outlook) = match (self.timeout(facts).map(left), idle_left) {
            _ if stacks.is_held_at_exit => {
                (END_THREADS, "the script has ended, but its Python has not exited".into())
            }
            (None, _) => (
                "with --hang-timeout, such an attempt is restarted",
                "the job keeps running, as there is no --hang-timeout".into(),
            ),
            (Some(left), None) => ("", format!("--hang-timeout runs out in {left}")),
            (Some(left), Some(idle)) => {
                ("", format!("--hang-timeout runs out in {idle} if the ranks are idle, else in {left}"))
            }
        };
        let failure = failure(stacks, if is_deadlock { "deadlock: " } else { "" }, hint);
        let mut stall =
            Stall { failure, since, ignores_output, is_deadlock, is_excused: is_excused && !is_deadlock };
        match &self.stall {
            // The machines of a job that is being killed give no stacks, and must not replace those that they gave.
            Some(earlier) if stacks.is_partial => stall = earlier.clone(),
            Some(earlier) => stall.is_excused &= earlier.is_excused,
            None => {}
        }
        // With no activity, there may be no further look to end the excuse.
        stall.is_excused &= self.active_since.is_some() && now < since + limits::BUSY_HANG_TIMEOUT;
        let told = |it: &Stall| (it.failure.machine, it.failure.rank, it.is_deadlock, it.is_excused);
        let is_news = self.stall.as_ref().map(told) != Some(told(&stall));
        let Failure { summary, detail, .. } = &self.stall.insert(stall).failure;
        let silence = text::duration(now.saturating_duration_since(since));
        let notice = format!("no progress for {silence} ({outlook}): {summary}\n{detail}");
        is_news.then(|| Finding::Stall(text::block(notice.trim_end(), limits::DETAIL_BYTES)))
    }

    /// If there has been progress since it began.
    pub(super) fn end_stall(&mut self, now: Instant) {
        let (since, since_output) = (self.silent_since(true), self.silent_since(false));
        let is_over = |stall: &mut Stall| {
            is_later(if stall.ignores_output { since } else { since_output }, stall.since)
        };
        self.interrupted = self.stall.take_if(is_over).map(|stall| (stall, now)).or(self.interrupted.take());
        self.interrupted.take_if(|(stall, _)| self.active_since.is_some_and(|at| is_later(at, stall.since)));
    }

    /// For the first failure of the attempt, which may show what the silence before it was.
    pub(in crate::coordinator) fn note_failure(&mut self, now: Instant, cause: &Failure) {
        let interrupted = self.interrupted.take().filter(|(_, at)| now < *at + LAST_WORDS);
        self.stall = self.stall.take().or(interrupted.map(|(stall, _)| stall));
        if let Some(stall) = &mut self.stall {
            stall.is_excused &= cause.kind != FailureKind::PeerError;
        }
    }

    /// The last moment of the attempt that was of use, if it hangs.
    pub(in crate::coordinator) fn useful_until(&self) -> Option<Instant> {
        self.last_progress().map(|last| self.stall.as_ref().map_or(last, |stall| stall.since.min(last)))
    }

    /// In a stall that is lost time.
    pub(in crate::coordinator) fn is_stalled(&self) -> bool {
        self.stall.as_ref().is_some_and(|stall| !stall.is_excused)
    }

    /// A silence that has been logged, and goes on. It has no date.
    pub(in crate::coordinator) fn stall(&self, now: Instant) -> Option<Failure> {
        let Stall { failure, since, .. } = self.stall.as_ref()?;
        let silence = text::duration(now.saturating_duration_since(*since));
        Some(failure.clone().with_summary(&format!("no progress for {silence}: {}", failure.summary)))
    }
}

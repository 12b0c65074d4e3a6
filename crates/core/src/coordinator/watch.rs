//! Notices an attempt that makes no progress, and gathers its stacks.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Policy, Readings, Stacks, text};

use super::machines::{Machines, Mark};
use crate::stacks::{Analysis, StackGroups};

/// With no `--hang-timeout`, this much silence logs the stacks and stops nothing.
const NOTEWORTHY_SILENCE: Duration = Duration::from_secs(600);
const STACKS_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct Watch {
    /// The latest progress anywhere, or the start of the attempt.
    quiet_since: Instant,
    progressed: bool,
    stall: Option<Failure>,
    request: Option<StackRequest>,
}

struct StackRequest {
    id: u64,
    deadline: Instant,
    unanswered: BTreeSet<u32>,
    groups: StackGroups,
}

impl Watch {
    pub(super) fn new(now: Instant) -> Self {
        Self { quiet_since: now, progressed: false, stall: None, request: None }
    }

    pub(super) fn observe(&mut self, now: Instant, readings: &Readings) {
        let Some(quiet_for) = readings.quiet_for else { return };
        let at = now.checked_sub(quiet_for).unwrap_or(self.quiet_since);
        self.quiet_since = if self.progressed { self.quiet_since.max(at) } else { at };
        self.progressed = true;
        self.stall.take_if(|_| quiet_for <= NOTEWORTHY_SILENCE / 2);
    }

    /// In words.
    pub(super) fn silence(&self, now: Instant) -> String {
        text::duration(now.saturating_duration_since(self.quiet_since))
    }

    pub(super) fn last_progress(&self) -> Option<Instant> {
        self.progressed.then_some(self.quiet_since)
    }

    /// When to ask for stacks. Progress arrives with heartbeats, so one more is allowed for.
    pub(super) fn alarm(&self, policy: &Policy, machines: &Machines) -> Option<Instant> {
        let allowed = match policy.hang_timeout {
            // A machine that we have yet to hear from may be the one that makes progress.
            _ if self.request.is_some() || machines.count(Mark::Awaited) > 0 => return None,
            Some(timeout) if self.progressed => timeout,
            Some(_) => policy.startup_timeout,
            None if self.stall.is_some() => return None,
            None => NOTEWORTHY_SILENCE,
        };
        Some(self.quiet_since + allowed + machines.get(*machines.members().first()?)?.heartbeat())
    }

    /// The failure that the present silence is, with no date.
    pub(super) fn hang(&self, now: Instant, policy: &Policy, stacks: &Analysis) -> Failure {
        let silence = self.silence(now);
        let (what, hint) = match policy.hang_timeout {
            None => (String::new(), "with --hang-timeout, such an attempt is restarted"),
            _ if self.progressed => {
                (format!("no progress for {silence}: "), "if the job is only slow, raise --hang-timeout")
            }
            _ => (
                format!("no first progress within {silence}: "),
                "if the job is only slow to start, raise --startup-timeout",
            ),
        };
        let (role, rank) = stacks.process.clone().unzip();
        let hang =
            Failure { role, rank, ..Failure::new(FailureKind::Hang, stacks.machine, what + &stacks.summary) };
        hang.with_detail(&stacks.detail).with_hint(hint)
    }

    pub(super) fn note_stall(&mut self, stall: Failure) {
        self.stall = Some(stall);
    }

    /// A silence that has been logged, and goes on. Its summary says only who is where.
    pub(super) fn stall(&self) -> Option<&Failure> {
        self.stall.as_ref()
    }

    pub(super) fn request_id(&self) -> Option<u64> {
        self.request.as_ref().map(|request| request.id)
    }

    pub(super) fn request_deadline(&self) -> Option<Instant> {
        self.request.as_ref().map(|request| request.deadline)
    }

    pub(super) fn begin_request(&mut self, now: Instant, id: u64, machines: &Machines) {
        let asked =
            machines.members().iter().copied().filter(|&id| machines.get(id).is_none_or(|agent| !agent.lost));
        let (deadline, unanswered) = (now + STACKS_WITHIN, asked.collect());
        self.request = Some(StackRequest { id, deadline, unanswered, groups: StackGroups::default() });
    }

    pub(super) fn answer(&mut self, machine: u32, stacks: Stacks) {
        if let Some(request) = self.request.as_mut().filter(|request| request.id == stacks.stack_request)
            && request.unanswered.remove(&machine)
        {
            stacks.stacks.into_iter().for_each(|stack| request.groups.add(machine, stack));
        }
    }

    pub(super) fn is_request_over(&self, now: Instant) -> bool {
        self.request.as_ref().is_some_and(|request| request.unanswered.is_empty() || now >= request.deadline)
    }

    pub(super) fn end_request(&mut self) -> Option<Analysis> {
        let request = self.request.take()?;
        Some(request.groups.analyse(&Vec::from_iter(request.unanswered)))
    }
}

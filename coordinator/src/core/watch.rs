//! Notices an attempt that makes no progress, and gathers its stacks.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use paceline_model::{Failure, Policy, Readings, Stacks};

use super::stacks::{Census, Findings};

/// With no `--hang-timeout`, this much silence logs the stacks and stops nothing.
const NOTEWORTHY_SILENCE: Duration = Duration::from_secs(600);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Watch {
    /// The latest progress anywhere, or the start of the attempt.
    quiet_since: Instant,
    progressed: bool,
    /// What was found when this silence was logged.
    noticed: Option<Failure>,
    survey: Option<Survey>,
}

struct Survey {
    id: u64,
    deadline: Instant,
    unanswered: BTreeSet<u32>,
    census: Census,
}

impl Watch {
    pub(super) fn new(now: Instant) -> Self {
        Self { quiet_since: now, progressed: false, noticed: None, survey: None }
    }

    pub(super) fn observe(&mut self, now: Instant, readings: &Readings) {
        let Some(quiet_for) = readings.quiet_for else { return };
        let at = now.checked_sub(quiet_for).unwrap_or(self.quiet_since);
        self.quiet_since = if self.progressed { self.quiet_since.max(at) } else { at };
        self.progressed = true;
        self.noticed.take_if(|_| quiet_for <= NOTEWORTHY_SILENCE / 2);
    }

    pub(super) fn silence(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.quiet_since)
    }

    pub(super) fn last_progress(&self) -> Option<Instant> {
        self.progressed.then_some(self.quiet_since)
    }

    /// When the present silence becomes too long.
    pub(super) fn alarm(&self, policy: &Policy) -> Option<Instant> {
        let allowed = match policy.hang_timeout {
            Some(timeout) if self.progressed => timeout,
            Some(_) => policy.startup_timeout,
            None if self.noticed.is_some() => return None,
            None => NOTEWORTHY_SILENCE,
        };
        Some(self.quiet_since + allowed)
    }

    pub(super) fn notice(&mut self, stall: Failure) {
        self.noticed = Some(stall);
    }

    pub(super) fn noticed(&self) -> Option<&Failure> {
        self.noticed.as_ref()
    }

    pub(super) fn survey_id(&self) -> Option<u64> {
        self.survey.as_ref().map(|survey| survey.id)
    }

    pub(super) fn survey_deadline(&self) -> Option<Instant> {
        self.survey.as_ref().map(|survey| survey.deadline)
    }

    pub(super) fn begin_survey(&mut self, now: Instant, id: u64, machines: BTreeSet<u32>) {
        let deadline = now + SURVEY_TIMEOUT;
        self.survey = Some(Survey { id, deadline, unanswered: machines, census: Census::default() });
    }

    pub(super) fn answer(&mut self, machine: u32, stacks: Stacks) {
        if let Some(survey) = self.survey.as_mut().filter(|survey| survey.id == stacks.stack_request)
            && survey.unanswered.remove(&machine)
        {
            stacks.stacks.into_iter().for_each(|stack| survey.census.add(machine, stack));
        }
    }

    pub(super) fn is_survey_over(&self, now: Instant) -> bool {
        self.survey.as_ref().is_some_and(|survey| survey.unanswered.is_empty() || now >= survey.deadline)
    }

    pub(super) fn end_survey(&mut self) -> Option<Findings> {
        let survey = self.survey.take()?;
        Some(survey.census.findings(&Vec::from_iter(survey.unanswered)))
    }
}

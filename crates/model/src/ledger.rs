//! The job's history, which agents carry because the coordinator stores nothing.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Lineage;
use crate::{Account, Failure, Finding, Members, Pauses, exit_code, limits};

/// Tells a rerun under the same name from a recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RunId(pub u64);

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    /// Made at the first attempt.
    pub run: Option<RunId>,
    /// How many attempts have started.
    pub attempts: u32,
    /// The last attempt's end is not accounted for yet.
    pub open: bool,
    /// Restarts charged since the budget was last refilled.
    pub spent: u32,
    /// Restarts charged in all.
    pub restarts: u32,
    /// Attempts in a row that failed by themselves soon after their start.
    pub quick_failures: u32,
    /// The first causes of the latest attempts, oldest first.
    pub failures: Vec<Failure>,
    pub verdict: Option<Verdict>,
    pub account: Account,
    /// Of the latest attempt.
    pub members: Members,
    /// The present streak, and those that were long enough to set a machine aside.
    pub streaks: Vec<Streak>,
    /// How often two groups of the job have been made one, and the runs that ended so.
    pub merges: u32,
    pub merged_runs: Vec<RunId>,
    pub pauses: Pauses,
    pub replacements: Vec<Replacement>,
    pub checkpoints: Lineage,
    /// For every machine's summary. They come with the verdict.
    pub remarks: Vec<String>,
    /// One of each kind at most. They are added while an attempt runs.
    pub findings: Vec<Finding>,
}

/// A straggler's slot, which has been handed to a spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replacement {
    /// Absent once it has proved quick on its new machine.
    pub slot: Option<u32>,
    /// The agent that had it. It is set aside, unless the slot has been slow since.
    pub incarnation: u64,
    pub was_in_vain: bool,
}

/// How many attempts in a row had their first cause under one agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streak {
    pub machine: u32,
    pub incarnation: u64,
    pub count: u32,
}

impl Ledger {
    /// The latest attempt to have started.
    pub fn attempt(&self) -> Option<u32> {
        self.attempts.checked_sub(1)
    }

    /// The attempt that has begun and has no outcome yet.
    pub fn open_attempt(&self) -> Option<u32> {
        self.attempt().filter(|_| self.open)
    }

    pub fn has_succeeded(&self) -> bool {
        self.verdict.as_ref().is_some_and(|verdict| verdict.exit_code == exit_code::SUCCESS)
    }

    /// Whether this is the ledger of `run`, or has taken that up.
    pub fn covers(&self, run: RunId) -> bool {
        self.run == Some(run) || self.merged_runs.contains(&run)
    }

    pub fn is_same_job_as(&self, other: &Self) -> bool {
        self.run.is_some_and(|run| other.covers(run)) || other.run.is_some_and(|run| self.covers(run))
    }

    /// Takes note that `other` is of the same job, under whichever runs it knows.
    pub fn learn_runs(&mut self, other: &Self) {
        for &run in other.run.iter().chain(&other.merged_runs) {
            if !self.covers(run) && self.merged_runs.len() < limits::MERGED_RUNS {
                self.merged_runs.push(run);
            }
        }
    }

    pub fn learn_findings(&mut self, findings: &[Finding]) {
        for finding in findings {
            if self.findings.iter().all(|known| known.kind != finding.kind) {
                self.findings.push(finding.clone());
            }
        }
    }

    fn position(&self) -> (u32, bool, bool, u32) {
        (self.attempts, !self.open, self.verdict.is_some(), self.merges)
    }

    /// Whether this ledger was written later in the run than `other`.
    pub fn is_later_than(&self, other: &Self) -> bool {
        self.position() > other.position()
    }

    /// Two coordinators may each have settled one attempt, and then the dearer account stands.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        (self.position(), self.restarts) > (other.position(), other.restarts)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub exit_code: u8,
    /// Why the job ends here, such as a spent budget.
    pub reason: String,
    pub cause: Option<Failure>,
}

impl Verdict {
    pub fn success() -> Self {
        Self { exit_code: exit_code::SUCCESS, reason: "the job succeeded".into(), cause: None }
    }

    /// The end of a job on a cause that no restart can mend.
    pub fn fatal(cause: Failure) -> Self {
        Self::failure(cause.kind.treatment().reason.into(), cause)
    }

    pub fn failure(reason: String, cause: Failure) -> Self {
        let exit_code = match (cause.kind.treatment().exit_code, cause.exit_code) {
            (Some(exit_code::CANNOT_RUN), Some(exit_code::NOT_FOUND)) => exit_code::NOT_FOUND,
            (Some(code), _) | (_, Some(code @ 1..=123)) => code,
            // Never 128 + signal: Kubeflow retries those without limit.
            _ => exit_code::FAILURE,
        };
        Self { exit_code, reason, cause: Some(cause) }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => write!(f, "{}: {cause}", self.reason),
            None => write!(f, "{}", self.reason),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FailureKind;

    #[test]
    fn a_failure_keeps_its_own_code_only_where_that_cannot_mislead() {
        for (kind, own, expected) in [
            (FailureKind::Exited, Some(7), 7),
            (FailureKind::Exited, Some(123), 123),
            (FailureKind::Exited, Some(124), 1),
            (FailureKind::Killed, Some(137), 1),
            (FailureKind::Killed, None, 1),
            (FailureKind::CannotRun, Some(127), 127),
            (FailureKind::CannotRun, Some(126), 126),
            (FailureKind::Check, None, 2),
            (FailureKind::Absent, None, 124),
        ] {
            let cause = Failure { exit_code: own, ..Failure::new(kind, None, "") };
            assert_eq!(Verdict::fatal(cause).exit_code, expected, "{kind:?} {own:?}");
        }
    }
}

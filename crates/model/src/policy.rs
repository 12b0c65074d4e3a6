//! The failure policy: all that follows from the kind of a failure.

use serde::{Deserialize, Serialize};

use crate::exit_code;
use crate::serial::named;

named!(FailureKind {
    /// SIGINT.
    Cancelled = "cancelled",
    /// A check before the start.
    Check = "check",
    /// `--setup` or `--before-restart`.
    Setup = "setup",
    CannotRun = "cannot_run",
    /// A process outlived SIGKILL.
    Unkillable = "unkillable",
    /// A machine or the coordinator never came.
    Absent = "absent",
    Preempted = "preempted",
    /// The attempt was ended so that the next can have more machines.
    Resized = "resized",
    /// The attempt was ended so that a spare can take a slow or faulty machine's slot.
    Replaced = "replaced",
    Lost = "lost",
    Killed = "killed",
    Exception = "exception",
    Exited = "exited",
    /// A line matched `--fail-pattern`.
    BadOutput = "bad_output",
    Hang = "hang",
    /// A machine gave up its attempt for want of a coordinator.
    CutOff = "cut_off",
    /// A rank finished while others still needed it.
    FinishedEarly = "finished_early",
    /// An error that only says that some other rank went away.
    PeerError = "peer_error",
    /// A kind of a later release.
    #[serde(other)]
    Other = "other",
});

/// What a failure puts an end to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Attempt,
    /// The job goes on if it can do without the machine.
    Machine,
    Job,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// Somebody meant it, so the trainers may save first.
    Free,
    Restart,
    /// A restart, and a growing pause if attempts keep ending so within seconds.
    RestartAndPause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// It counts towards setting its machine aside.
    Machine,
    /// Not its machine, but a rank on another.
    Peer,
    /// A lost pod's successor, for one, may be on a sound node.
    Nobody,
}

#[derive(Clone, Copy, Debug)]
pub struct Treatment {
    /// Of several failures in one attempt, the one of the lowest rank is its first cause.
    pub rank: u8,
    pub scope: Scope,
    pub cost: Cost,
    pub blames: Blame,
    /// The job's, if it ends on this and the failure's own code will not do.
    pub exit_code: Option<u8>,
    /// What the verdict says, if the failure is never retried.
    pub reason: &'static str,
}

impl FailureKind {
    pub fn treatment(self) -> Treatment {
        use Cost::*;
        use Scope::*;
        let reason = "the job failed, and this cause is never retried";
        let of = |rank, scope, cost, blames| Treatment { rank, scope, cost, blames, exit_code: None, reason };
        let ending = |code, reason, treatment| Treatment { exit_code: Some(code), reason, ..treatment };
        match self {
            Self::Cancelled => {
                ending(exit_code::CANCELLED, "the job was cancelled", of(0, Job, Free, Blame::Nobody))
            }
            Self::Check => ending(
                exit_code::BAD_SETTINGS,
                "the job failed a check",
                of(1, Machine, Restart, Blame::Nobody),
            ),
            Self::Setup => of(2, Machine, Restart, Blame::Nobody),
            Self::CannotRun => ending(exit_code::CANNOT_RUN, reason, of(3, Machine, Restart, Blame::Nobody)),
            Self::Unkillable => of(4, Job, Restart, Blame::Nobody),
            Self::Absent => ending(
                exit_code::NEVER_CAME,
                "the job gave up waiting",
                of(5, Machine, Restart, Blame::Nobody),
            ),
            Self::Preempted => of(6, Attempt, Free, Blame::Nobody),
            Self::Resized | Self::Replaced => of(7, Attempt, Free, Blame::Nobody),
            Self::Lost => of(8, Attempt, Restart, Blame::Nobody),
            Self::Killed => of(9, Attempt, Restart, Blame::Machine),
            Self::Exception | Self::Exited | Self::BadOutput | Self::Other => {
                of(10, Attempt, RestartAndPause, Blame::Machine)
            }
            Self::Hang => of(11, Attempt, Restart, Blame::Machine),
            Self::CutOff => of(12, Attempt, Restart, Blame::Nobody),
            // That follows the rank's share of the data, whichever machine has it.
            Self::FinishedEarly => of(13, Attempt, RestartAndPause, Blame::Nobody),
            Self::PeerError => of(14, Attempt, RestartAndPause, Blame::Peer),
        }
    }
}

/// Whether a failure is never retried. The field is private so that nothing else decides that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fatality(bool);

impl Fatality {
    /// `is_permanent` is evidence that no retry can help: an exit code that the user has named, or a deleted TPU.
    pub(crate) fn of(kind: FailureKind, is_permanent: bool) -> Self {
        Self(is_permanent || kind.treatment().scope != Scope::Attempt)
    }

    /// A peer's word stands, since its release may know more kinds than ours.
    pub fn as_reported(is_fatal: bool) -> Self {
        Self(is_fatal)
    }

    pub(crate) fn scope(self, kind: FailureKind, is_preparing: bool) -> Scope {
        match kind.treatment().scope {
            _ if !self.0 => Scope::Attempt,
            // Once an attempt has begun, it is too late to do without the machine.
            Scope::Machine if is_preparing => Scope::Machine,
            _ => Scope::Job,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FailureKind::*;
    use super::*;
    use crate::Failure;

    fn failure(kind: FailureKind) -> Failure {
        Failure::new(kind, None, "")
    }

    /// Agents and coordinators each choose among causes, so the releases must agree.
    #[test]
    fn the_released_kinds_keep_their_ranks_and_scopes() {
        let fatal = [Cancelled, Check, Setup, CannotRun, Unkillable, Absent];
        let retried = [Preempted, Resized, Lost, Killed, Exception, Hang, CutOff, PeerError];
        let all = [&fatal[..], &retried].concat().into_iter().map(failure).collect::<Vec<_>>();
        assert!(all.is_sorted_by(Failure::outranks));
        assert!(all.iter().all(|failure| failure.is_fatal() == fatal.contains(&failure.kind)));
        assert_eq!(Exited.treatment().rank, Exception.treatment().rank);
    }

    #[test]
    fn a_failed_check_ends_only_its_machine_until_an_attempt_has_begun() {
        assert_eq!(
            [true, false].map(|is_preparing| failure(Check).scope(is_preparing)),
            [Scope::Machine, Scope::Job]
        );
        assert_eq!(failure(Exited).permanent().scope(false), Scope::Job);
    }

    #[test]
    fn a_later_releases_kind_is_read_from_json() {
        assert_eq!(serde_json::from_str::<FailureKind>("\"melted\"").unwrap(), Other);
    }
}

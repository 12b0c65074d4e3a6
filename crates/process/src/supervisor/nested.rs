//! The workers of a launcher that the command started.
//!
//! Such a launcher fails alike on every machine, whoever began it. So the cause is sought among its workers.

use paceline_plan::reports;

use super::diagnosis::Exception;
use crate::sys::Exit;

#[derive(Default)]
pub(super) struct Workers {
    /// Each one's pid and rank.
    pub started: Vec<(u32, u32)>,
    first_failed: Option<Failed>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Failed {
    pub rank: u32,
    pub exception: Option<Exception>,
    pub exit: Option<Exit>,
}

impl Workers {
    fn first_gone(&self, is_there: impl Fn(u32) -> bool) -> Option<Failed> {
        let &(_, rank) = self.started.iter().find(|(pid, _)| !is_there(*pid))?;
        Some(Failed { rank, exception: None, exit: None })
    }

    /// A worker that was gone by then went first. Those that go later are the launcher's doing.
    pub(super) fn raised(&mut self, pid: u32, exception: Exception, is_there: impl Fn(u32) -> bool) {
        let own = self.started.iter().find(|(other, _)| *other == pid).map(|&(_, rank)| Failed {
            rank,
            exception: Some(exception),
            exit: None,
        });
        self.first_failed = self
            .first_failed
            .take()
            .or_else(|| self.first_gone(|other| other == pid || is_there(other)))
            .or(own);
    }

    /// `report` is what the launcher raised, if it has got that far.
    pub(super) fn first_failed(
        &self,
        report: Option<&str>,
        is_there: impl Fn(u32) -> bool,
    ) -> Option<Failed> {
        match (self.first_failed.clone(), report.and_then(root_cause)) {
            (Some(seen @ Failed { exception: Some(_), .. }), reported) => Some(Failed {
                exit: reported
                    .filter(|reported| reported.rank == seen.rank)
                    .and_then(|reported| reported.exit),
                ..seen
            }),
            (seen, reported) => reported.or(seen).or_else(|| self.first_gone(is_there)),
        }
    }
}

fn root_cause(report: &str) -> Option<Failed> {
    let (rank, code) = reports::first_failed_worker(report)?;
    let exit = |code: i32| {
        u8::try_from(code.unsigned_abs()).ok().map(if code < 0 { Exit::Signal } else { Exit::Code })
    };
    Some(Failed { rank, exception: None, exit: code.and_then(exit) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPORT: &str = "rank : 2\n exitcode : 1\nRoot Cause (first observed failure):\n  rank      : 3 (local_rank: 1)\n  exitcode  : -9 (pid: 31)";

    fn after_rank_2_raises(is_there: fn(u32) -> bool) -> Workers {
        let mut workers = Workers { started: vec![(20, 2), (31, 3)], first_failed: None };
        workers.raised(
            20,
            Exception { summary: "E".into(), traceback: String::new(), after: Default::default() },
            is_there,
        );
        workers
    }

    #[test]
    fn a_worker_that_vanished_before_another_raised_is_the_cause() {
        let workers = after_rank_2_raises(|pid| pid != 31);
        assert_eq!(
            workers.first_failed(None, |_| false),
            Some(Failed { rank: 3, exception: None, exit: None })
        );
        assert_eq!(workers.first_failed(Some(REPORT), |_| false).unwrap().exit, Some(Exit::Signal(9)));
    }

    #[test]
    fn one_that_the_launcher_stopped_afterwards_is_not() {
        let failed = after_rank_2_raises(|_| true).first_failed(None, |_| false).unwrap();
        assert!(failed.rank == 2 && failed.exception.is_some());
    }
}

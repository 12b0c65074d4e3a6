//! One process that we started.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use paceline_proto::Process;

use super::diagnosis::{self, Evidence, Exception};
use super::hook::News;
use crate::framework::Role;
use crate::host::processes::Entry;
use crate::output::Tap;
use crate::sys::Exit;

/// A Python process that raised has this long to exit. Under DGL it never does.
const LINGER: Duration = Duration::from_secs(3);

pub(super) struct Child {
    pub role: Role,
    pub rank: u32,
    pub pid: u32,
    /// Names it in the hook's messages.
    pub tag: u64,
    pub exit: Option<Exit>,
    pub tap: Tap,
    pub error_file: Option<PathBuf>,
    pub python: Python,
}

/// What the hook has said.
#[derive(Default)]
pub(super) struct Python {
    pub outermost: Option<u32>,
    /// The workers of a nested launcher: pid and rank.
    pub nested: Vec<(u32, Option<u32>)>,
    raised: Option<Raised>,
}

struct Raised {
    pid: u32,
    at: Instant,
    exception: Exception,
    /// Whether it has been seen to linger.
    judged: bool,
}

impl Child {
    pub(super) fn is_running(&self) -> bool {
        self.exit.is_none()
    }

    pub(super) fn hear(&mut self, pid: u32, news: News, now: Instant, after: Duration) {
        match news {
            // A wrapper that starts another Python has got over the last one's exception.
            News::Outermost => self.python = Python { outermost: Some(pid), ..Python::default() },
            News::Nested(rank) => {
                self.python.nested.retain(|(other, _)| *other != pid && Entry::read(*other).is_some());
                self.python.nested.push((pid, rank));
            }
            News::Raised { summary, traceback } => {
                let exception = Exception { summary, traceback, after };
                self.python.raised = Some(Raised { pid, at: now, exception, judged: false });
            }
        }
    }

    /// When to look whether the process that raised is still there.
    pub(super) fn linger_deadline(&self) -> Option<Instant> {
        self.python
            .raised
            .as_ref()
            .filter(|raised| !raised.judged && self.is_running())
            .map(|raised| raised.at + LINGER)
    }

    /// Whether a process that raised has not exited. If it has, and its wrapper goes on, the
    /// exception was no failure.
    pub(super) fn lingers(&mut self) -> bool {
        let is_there = |pid| pid == self.pid || Entry::read(pid).is_some_and(|process| process.state != 'Z');
        self.python.raised.take_if(|raised| !is_there(raised.pid));
        self.python.raised.as_mut().map(|raised| raised.judged = true).is_some()
    }

    /// What the process itself left behind.
    pub(super) fn evidence(&self, after: Duration) -> Evidence {
        let recorded = || diagnosis::parse_error_file(&std::fs::read(self.error_file.as_ref()?).ok()?, after);
        let exception = self.python.raised.as_ref().map(|raised| raised.exception.clone()).or_else(recorded);
        Evidence { exit: self.exit, exception, last_output: self.tap.tail(), ..Evidence::default() }
    }

    pub(super) fn status(&self) -> Process {
        let (exit_code, signal) = match self.exit {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(signal)) => (None, Some(signal)),
            None => (None, None),
        };
        Process { role: self.role.name().into(), rank: self.rank, pid: self.pid, exit_code, signal }
    }
}

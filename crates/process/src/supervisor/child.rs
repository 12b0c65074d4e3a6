//! One process that we started.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::{Process, Samples, Usage};
use paceline_plan::process::Role;

use super::diagnosis::{Evidence, Exception};
use super::hook::News;
use super::nested::{Failed, Workers};
use crate::host::processes::Entry;
use crate::monitor::Rank;
use crate::output::Tap;
use crate::progress::{PROGRESS_AGE, Progress};
use crate::sys::{Exit, Start};

pub(super) const SHORTEST_LINGER: Duration = Duration::from_secs(3);

pub(super) struct Child {
    pub role: Role,
    pub rank: u32,
    pub pid: u32,
    pub program: OsString,
    pub start: Start,
    /// Known once it has been reaped.
    pub start_error: Option<std::io::Error>,
    pub port: Option<u16>,
    /// Names it in the hook's messages.
    pub tag: u64,
    pub exit: Option<Exit>,
    pub tap: Tap,
    pub error_file: Option<PathBuf>,
    /// For a trainer.
    pub progress: Option<Arc<Progress>>,
    pub python: Python,
    /// How long a Python process that raised has for its exit handlers.
    pub linger: Duration,
}

/// What the hook has said.
#[derive(Default)]
pub(super) struct Python {
    /// A wrapper may run several at once.
    pub outermost: Vec<u32>,
    pub workers: Workers,
    /// Oldest first.
    raised: Vec<Raised>,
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

    fn is_there(&self, pid: u32) -> bool {
        pid == self.pid || Entry::read(pid).is_some_and(|process| process.state != 'Z')
    }

    pub(super) fn hear(&mut self, pid: u32, news: News, now: Instant, after: Duration) {
        let mut python = std::mem::take(&mut self.python);
        match news {
            News::Outermost => {
                // A wrapper that starts another Python has got over those that raised and exited.
                python.raised.retain(|raised| raised.pid != pid && self.is_there(raised.pid));
                python.outermost.retain(|&other| other != pid && self.is_there(other));
                if python.outermost.is_empty() {
                    python.workers = Workers::default();
                }
                python.outermost.push(pid);
            }
            News::Nested(rank) => python.workers.started.push((pid, rank.unwrap_or(self.rank))),
            News::Parked => {}
            News::Cold(why) => tracing::warn!("{} rank {} starts cold: {why}", self.role.name(), self.rank),
            News::Raised { summary, traceback } => {
                let exception = Exception { summary, traceback, after };
                if python.workers.started.iter().any(|(worker, _)| *worker == pid) {
                    python.workers.raised(pid, exception, |pid| self.is_there(pid));
                } else {
                    python.raised.push(Raised { pid, at: now, exception, judged: false });
                }
            }
        }
        self.python = python;
    }

    fn unjudged(&self) -> Option<usize> {
        self.python.raised.iter().position(|raised| !raised.judged).filter(|_| self.is_running())
    }

    /// When to look whether a process that raised is still there.
    pub(super) fn linger_deadline(&self) -> Option<Instant> {
        Some(self.python.raised.get(self.unjudged()?)?.at + self.linger)
    }

    /// Whether that process has not exited. If it has, and its wrapper goes on, it was no failure.
    pub(super) fn lingers(&mut self) -> bool {
        let Some(raised) = self.unjudged().map(|index| self.python.raised.remove(index)) else {
            return false;
        };
        let lingers = self.is_there(raised.pid);
        if lingers {
            self.python.raised.insert(0, Raised { judged: true, ..raised });
        }
        lingers
    }

    /// The first of a nested launcher's workers to fail, unless that launcher has come to a good end.
    pub(super) fn failed_worker(&self) -> Option<Failed> {
        let report = self.python.raised.first().map(|raised| &*raised.exception.traceback);
        let is_at_work = self.is_running() && self.python.outermost.iter().any(|&pid| self.is_there(pid));
        (is_at_work || report.is_some())
            .then(|| self.python.workers.first_failed(report, |pid| self.is_there(pid)))?
    }

    /// What the process itself left behind.
    pub(super) fn evidence(&self) -> Evidence {
        if let Some(Failed { exception, exit, .. }) = self.failed_worker() {
            // A worker that raised exits with 1 in a moment, if it has not yet.
            let exit = exit.or(exception.as_ref().map(|exception| Exit::Code(exception.exit_code())));
            return Evidence { exit, exception, last_output: self.tap.tail(), ..Evidence::default() };
        }
        // A wrapper that fails in some other way than its Python did has a reason of its own.
        let explains = |raised: &&Raised| {
            raised.judged
                || raised.pid == self.pid
                || self.exit == Some(Exit::Code(raised.exception.exit_code()))
        };
        let exception = self.python.raised.iter().find(explains).map(|raised| raised.exception.clone());
        Evidence { exit: self.exit, exception, last_output: self.tap.tail(), ..Evidence::default() }
    }

    pub(super) fn for_monitors(&self) -> Rank {
        Rank {
            role: self.role.name(),
            rank: self.rank,
            pid: self.pid,
            port: self.port,
            pythons: self.python.outermost.clone(),
            workers: self.python.workers.started.clone(),
        }
    }

    pub(super) fn status(&self) -> Process {
        let (exit_code, signal) = match self.exit {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(signal)) => (None, Some(signal)),
            None => (None, None),
        };
        let progressed_at =
            self.progress.as_ref().and_then(|progress| progress.last()).filter(|_| self.is_running());
        let samples =
            Samples::default().with(PROGRESS_AGE, progressed_at.map(|at| at.elapsed().as_secs_f64()));
        let (wrote_at, last_line) = self.tap.last_output().unzip();
        Process {
            role: self.role.name().into(),
            rank: self.rank,
            pid: self.pid,
            exit_code,
            signal,
            usage: Usage { samples, ..Usage::default() },
            quiet_for: wrote_at.map(|at| at.elapsed()),
            last_line: last_line.unwrap_or_default(),
            warmth: None,
        }
    }
}

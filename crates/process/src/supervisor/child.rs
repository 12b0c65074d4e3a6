//! One process that we started.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use paceline_model::{Process, Samples, Usage};
use paceline_plan::process::Role;

use super::diagnosis::Evidence;
use super::hook::Kind;
use super::pythons::{Python, Pythons};
use crate::monitor::Rank;
use crate::output::{FailPattern, Tap};
use crate::sys::{Exit, Start, Tether, Watched};
use crate::training::{PROGRESS_AGE, Progress};

pub(super) const SHORTEST_LINGER: Duration = Duration::from_secs(3);

/// Its times count from the attempt's start.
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
    pub exited_at: Option<Duration>,
    /// Its failure has been told.
    pub has_failed: bool,
    pub tap: Tap,
    pub error_file: Option<PathBuf>,
    /// For a trainer.
    pub progress: Option<Arc<Progress>>,
    pub fail_pattern: Option<Rc<FailPattern>>,
    pub pythons: Pythons,
    /// Those of them that we are not the parent of, by pid, until we know how they ended.
    pub watched: HashMap<u32, Watched>,
    /// For its process group, and for any other that one of its Pythons is in.
    pub tethers: Vec<Tether>,
    /// How long a Python process that raised has for its exit handlers.
    pub linger: Duration,
}

impl Child {
    pub(super) fn is_running(&self) -> bool {
        self.exit.is_none()
    }

    /// A wrapper may have gone before its Python.
    pub(super) fn has_processes(&self) -> bool {
        self.is_running() || self.pythons.iter().any(|python| !python.is_gone)
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.exit == Some(Exit::Code(0)) && !self.has_failed && !self.pythons.trains_in_the_background()
    }

    /// Notes which of its Pythons have ended.
    pub(super) fn look(&mut self, now: Duration) {
        self.watched.retain(|&pid, process| {
            let Some(exit) = process.end() else { return true };
            self.pythons.gone(pid, exit, now);
            // The kernel may yet tell, once the parent has reaped it.
            exit.is_none() && self.pythons.get(pid).is_some_and(|python| python.exit.is_none())
        });
    }

    /// Call it once the wrapper has exited.
    pub(super) fn note_optimizers(&mut self) {
        let pages = self.progress.iter().flat_map(|progress| progress.pages());
        pages
            .filter(|page| page.read().expects_steps())
            .for_each(|page| self.pythons.had_optimizer(page.pid));
    }

    /// Has the group die with the agent, as a nested launcher's workers otherwise would not.
    pub(super) fn tether(&mut self, group: u32) {
        self.tethers.retain(Tether::has_members);
        if !self.tethers.iter().any(|tether| tether.holds(group)) {
            self.tethers.extend(Tether::new(group));
        }
    }

    /// When a process that raised has had its time to exit.
    pub(super) fn linger_deadline(&self) -> Option<Duration> {
        Some(self.pythons.raised_at().filter(|_| self.is_running() && !self.has_failed)? + self.linger)
    }

    pub(super) fn culprit(&self) -> Option<Python> {
        self.pythons.culprit(self.exit)
    }

    /// What the processes themselves left behind.
    pub(super) fn evidence(&self, culprit: Option<&Python>) -> Evidence {
        let last_output = self.tap.tail();
        let Some(python) = culprit else {
            return Evidence { exit: self.exit, last_output, ..Evidence::default() };
        };
        // A wrapper's code is its author's word, which --fatal-exit-codes may go by. A launcher's says nothing.
        let wrappers = self.exit.filter(|exit| python.kind != Kind::Worker && *exit != Exit::Code(0));
        Evidence {
            exit: wrappers.or(python.exit),
            exception: python.exception.clone(),
            last_output,
            ..Evidence::default()
        }
    }

    /// The pids and ranks of those that a launcher has started, as far as they are running.
    pub(super) fn workers(&self) -> Vec<(u32, u32)> {
        self.pythons.inner_ranks().filter(|it| !it.is_gone).map(|it| (it.pid, it.rank)).collect()
    }

    pub(super) fn for_monitors(&self) -> Rank {
        let outermost =
            self.pythons.iter().filter(|python| python.kind == Kind::Outermost && !python.is_gone);
        Rank {
            role: self.role.name(),
            rank: self.rank,
            pid: self.pid,
            port: self.port,
            pythons: outermost.map(|python| python.pid).collect(),
            workers: self.workers(),
            progress: self.progress.clone(),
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

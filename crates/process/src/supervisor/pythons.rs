//! The Python processes of one of our children, and which of them explains its end.
//!
//! A wrapper's exit code may hide a trainer's, and a nested launcher fails alike whichever worker began it.

use std::collections::BTreeSet;
use std::time::Duration;

use paceline_plan::reports;

use super::diagnosis::Exception;
use super::hook::{Kind, News};
use crate::sys::{Exit, Signal};

/// Of those that are gone, for a wrapper that runs one after another for days.
const KEPT: usize = 1024;
/// More than the hook sends.
const TRACEBACK_BYTES: usize = 1 << 18;
/// A parent that kills its subprocess and exits at once may be seen to end this much sooner.
const DYING: Duration = Duration::from_secs(2);

/// Its times count from the attempt's start.
#[derive(Clone, Debug)]
pub(super) struct Python {
    pub pid: u32,
    pub rank: u32,
    pub kind: Kind,
    owner: u32,
    started: Duration,
    /// It has joined a group or made a step, or a worker of its own pool has.
    trains: bool,
    has_stepped: bool,
    /// Empty for `python -c`, and for a filter at the end of a pipeline.
    script: String,
    /// Its parent is blind to how it ends, as a shell is in `python train.py | tee log`.
    is_unheard: bool,
    pub has_joined: bool,
    left: Option<Duration>,
    /// The parts that have come of the exception's.
    traceback: String,
    pub exception: Option<Exception>,
    /// As it or the kernel has said.
    pub exit: Option<Exit>,
    /// The first sign of its end.
    pub ended: Option<Duration>,
    pub is_gone: bool,
    /// It raised, and was still there when its time was up.
    lingers: bool,
}

impl Python {
    fn has_failed(&self) -> bool {
        self.exception.is_some() || self.exit.map_or(self.is_gone, |exit| exit != Exit::Code(0))
    }

    /// Whether somebody asked it to stop, or closed the pipe that it wrote to.
    fn was_stopped(&self) -> bool {
        let asking = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGPIPE].map(|signal| signal as u8);
        match (&self.exception, self.exit) {
            (Some(raised), _) => {
                raised.summary.starts_with("KeyboardInterrupt")
                    || (!self.trains && raised.summary.starts_with("BrokenPipeError"))
            }
            (None, Some(Exit::Signal(signal))) => asking.contains(&signal),
            (None, Some(Exit::Code(code))) => asking.contains(&code.saturating_sub(128)),
            (None, None) => false,
        }
    }

    /// Whether a wrapper that ends so has only passed this one's end on.
    fn is_behind(&self, wrapper: Exit) -> bool {
        match (self.exit, &self.exception) {
            (Some(Exit::Signal(signal)), _) => wrapper == Exit::Code(signal.saturating_add(128)),
            (_, Some(exception)) => wrapper == Exit::Code(exception.code),
            (Some(own), None) => wrapper == own,
            (None, None) => matches!(wrapper, Exit::Code(129..)),
        }
    }
}

pub(super) struct Pythons {
    /// Our child's, which may itself be a Python.
    pid: u32,
    rank: u32,
    /// Oldest first.
    all: Vec<Python>,
    /// The size of each group that was joined, with the rank in it.
    pub groups: BTreeSet<(u32, u32)>,
}

impl Pythons {
    pub(super) fn new(pid: u32, rank: u32) -> Self {
        Self { pid, rank, all: Vec::new(), groups: BTreeSet::new() }
    }

    pub(super) fn get(&self, pid: u32) -> Option<&Python> {
        self.all.iter().rfind(|python| python.pid == pid)
    }

    fn get_mut(&mut self, pid: u32) -> Option<&mut Python> {
        self.all.iter_mut().rfind(|python| python.pid == pid)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Python> {
        self.all.iter()
    }

    pub(super) fn hear(&mut self, pid: u32, news: News, now: Duration) {
        if let News::Started { kind, owner, rank } = news {
            return self.add(pid, kind, owner, rank.filter(|_| kind != Kind::Outermost), now);
        }
        if let News::Joined(Some((rank, size))) = news {
            self.groups.insert((size, rank));
        }
        let Some(python) = self.get_mut(pid) else { return };
        match news {
            // A script that starts the ranks may have given them all one RANK.
            News::Joined(Some((rank, _))) if python.kind == Kind::Descendant => {
                (python.trains, python.has_joined, python.left, python.rank) = (true, true, None, rank)
            }
            News::Joined(_) => (python.trains, python.has_joined, python.left) = (true, true, None),
            News::Stepped => (python.trains, python.has_stepped) = (true, true),
            News::Runs { script, is_unheard } => {
                (python.script, python.is_unheard) = (script, is_unheard || python.is_unheard)
            }
            News::Left => python.left = Some(now),
            News::Traceback(part) if python.traceback.len() < TRACEBACK_BYTES => python.traceback += &part,
            News::Raised { code, summary, traceback } => {
                let traceback = std::mem::take(&mut python.traceback) + &traceback;
                python.exception = Some(Exception::new(code, summary, traceback, now));
                python.ended.get_or_insert(now);
            }
            News::Exits(code) => {
                // What the kernel has told stands.
                python.exit = python
                    .exit
                    .filter(|exit| python.is_gone && *exit != Exit::Code(0))
                    .or(Some(Exit::Code(code)));
                python.ended.get_or_insert(now);
            }
            // What the other program does is its parent's to judge.
            News::Execs => (python.trains, python.has_joined) = (false, false),
            _ => {}
        }
    }

    fn add(&mut self, pid: u32, kind: Kind, owner: u32, rank: Option<u32>, started: Duration) {
        self.all.retain(|other| other.pid != pid || other.is_gone);
        if self.all.len() >= KEPT {
            let idle = self.all.iter().position(|other| other.is_gone && !other.trains);
            idle.or(self.all.iter().position(|other| other.is_gone)).map(|oldest| self.all.remove(oldest));
        }
        self.all.push(Python {
            pid,
            rank: rank.unwrap_or(self.rank),
            kind,
            owner,
            started,
            trains: false,
            has_stepped: false,
            script: String::new(),
            is_unheard: false,
            has_joined: false,
            left: None,
            traceback: String::new(),
            exception: None,
            exit: None,
            ended: None,
            is_gone: false,
            lingers: false,
        });
    }

    /// A script that made an optimizer and then failed was training, though it made no step.
    pub(super) fn had_optimizer(&mut self, pid: u32) {
        self.get_mut(pid).into_iter().for_each(|python| python.trains |= python.has_failed());
    }

    /// With its exit, if the kernel has told.
    pub(super) fn gone(&mut self, pid: u32, exit: Option<Exit>, now: Duration) {
        if let Some(python) = self.get_mut(pid) {
            (python.is_gone, python.exit) = (true, exit.or(python.exit));
            python.ended.get_or_insert(now);
        }
    }

    /// A trainer's own subprocess is that trainer's to judge, whatever it does.
    fn is_trainer(&self, python: &Python) -> bool {
        let is_helper = python.kind == Kind::Descendant && self.get(python.owner).is_some_and(|it| it.trains);
        python.trains && !is_helper
    }

    /// Whether the wrapper has gone on to another in its place.
    fn is_superseded(&self, python: &Python) -> bool {
        let mut later = self.all.iter().skip_while(|other| !std::ptr::eq(*other, python)).skip(1);
        later.any(|next| {
            let is_next_try =
                next.kind == Kind::Outermost || (next.kind, next.rank) == (python.kind, python.rank);
            python.ended.is_some_and(|ended| next.started >= ended)
                && (self.is_trainer(next) || (!python.trains && is_next_try))
        })
    }

    /// Those that a launcher or a script has started to be the ranks.
    pub(super) fn inner_ranks(&self) -> impl Iterator<Item = &Python> {
        let is_inner = |python: &&Python| match python.kind {
            Kind::Outermost => false,
            Kind::Worker => true,
            Kind::Descendant => self.is_trainer(python),
        };
        self.all.iter().filter(is_inner)
    }

    fn trainers(&self) -> impl Iterator<Item = &Python> {
        self.all.iter().filter(|python| self.is_trainer(python))
    }

    /// If so, it is a failure though the wrapper exits 0.
    pub(super) fn has_hidden_failure(&self) -> bool {
        self.all.iter().any(|python| self.is_hidden_failure(python))
    }

    fn is_hidden_failure(&self, python: &Python) -> bool {
        if !python.has_failed() {
            return false;
        }
        let is_before = |other: &Python| other.ended.is_some_and(|ended| ended <= python.started);
        let mut successes = self.all.iter().filter(|other| other.ended.is_some() && !other.has_failed());
        if !self.is_trainer(python) {
            // It may be the training that never began, unless another Python has done the work.
            let did_the_work = |other: &Python| {
                let is_later = Some(other.started) >= python.ended && !other.script.is_empty();
                self.is_trainer(other) || is_later || other.script == python.script
            };
            let is_script = python.kind == Kind::Outermost && !python.script.is_empty();
            let is_known = python.exit.is_some() || python.exception.is_some();
            return is_script
                && python.is_unheard
                && is_known
                && !python.was_stopped()
                && !successes.any(did_the_work);
        }
        // It was one trial of a sweep, or an evaluation after the training. Ranks of one group are neither.
        let shows_tolerance = |other: &Python| match other.script == python.script {
            true => self.is_trainer(other) && (is_before(other) || !python.has_joined),
            false => is_before(other) && other.has_stepped && !python.has_stepped && !python.is_unheard,
        };
        !self.is_superseded(python) && !self.is_handled(python) && !successes.any(shows_tolerance)
    }

    /// Whether its parent stopped it, or is a Python that could see it fail and still exited 0.
    fn is_handled(&self, python: &Python) -> bool {
        let slack = if python.exception.is_none() { DYING } else { Duration::ZERO };
        let owners = std::iter::successors(self.get(python.owner), |owner| self.get(owner.owner));
        let has_handled = |owner: &Python| {
            owner.exit == Some(Exit::Code(0)) && owner.ended.map(|ended| ended + slack) >= python.ended
        };
        // A rank that its parent stops makes the others raise.
        let is_own_unheard = python.is_unheard && !python.exception.as_ref().is_some_and(Exception::is_peers);
        (python.was_stopped() && !python.is_unheard)
            || (!is_own_unheard && owners.take(self.all.len()).any(has_handled))
    }

    /// Whether the training itself is still going on, once the wrapper has exited.
    pub(super) fn trains_in_the_background(&self) -> bool {
        self.trainers().any(|python| python.ended.is_none())
            && !self.trainers().any(|python| python.exit == Some(Exit::Code(0)))
    }

    fn raised_and_there(&self) -> impl Iterator<Item = &Python> {
        let counts = |python: &&Python| python.kind != Kind::Descendant || self.is_trainer(python);
        self.all
            .iter()
            .filter(|python| python.exception.is_some() && !python.is_gone && !python.lingers)
            .filter(counts)
    }

    /// When the first of those raised that have yet to exit.
    pub(super) fn raised_at(&self) -> Option<Duration> {
        self.raised_and_there().filter_map(|python| python.ended).min()
    }

    /// Takes those to be stuck.
    pub(super) fn give_up_on_raised(&mut self) {
        for pid in Vec::from_iter(self.raised_and_there().map(|python| python.pid)) {
            self.get_mut(pid).into_iter().for_each(|python| python.lingers = true);
        }
    }

    /// The one whose failure is our child's. `wrapper` is that child's exit, if it has exited.
    pub(super) fn culprit(&self, wrapper: Option<Exit>) -> Option<Python> {
        let failed = || self.all.iter().filter(|python| python.has_failed());
        let counts = |python: &&Python| {
            let is_of_failing_launcher = python.kind == Kind::Worker
                && self.get(python.owner).is_none_or(|launcher| launcher.exit != Some(Exit::Code(0)));
            python.lingers
                || python.pid == self.pid
                || (wrapper == Some(Exit::Code(0)) && self.is_hidden_failure(python))
                || ((self.is_trainer(python) || is_of_failing_launcher) && !self.is_superseded(python))
        };
        // Those that end later are the launcher's doing. Of those noticed together, a peer's error is the last.
        let order = |python: &&Python| {
            let is_launcher = self.inner_ranks().any(|worker| worker.owner == python.pid);
            (python.ended, is_launcher, python.exception.as_ref().map_or(1, |it| 2 * u8::from(it.is_peers())))
        };
        let passed_on = || {
            failed()
                .rfind(|python| wrapper.is_some_and(|it| python.is_behind(it)) && !self.is_superseded(python))
        };
        failed()
            .filter(counts)
            .min_by_key(order)
            .or_else(passed_on)
            .map(|first| self.as_its_launcher_says(first))
    }

    /// For a worker that went without a word.
    fn as_its_launcher_says(&self, worker: &Python) -> Python {
        let launcher =
            self.get(worker.owner).filter(|_| worker.kind == Kind::Worker && worker.exception.is_none());
        let report = launcher.and_then(|it| reports::first_failed_worker(&it.exception.as_ref()?.traceback));
        let (worker, code) = match (report, launcher.and_then(|launcher| launcher.exit)) {
            (Some((rank, code)), _) => {
                (self.inner_ranks().filter(|it| it.rank == rank).last().unwrap_or(worker), code)
            }
            // deepspeed exits with the negative code that it got.
            (None, Some(Exit::Code(code @ 225..))) => (worker, Some(i32::from(code) - 256)),
            (None, _) => (worker, None),
        };
        let exit = |code: i32| {
            u8::try_from(code.unsigned_abs()).ok().map(if code < 0 { Exit::Signal } else { Exit::Code })
        };
        Python { exit: worker.exit.or(code.and_then(exit)), ..worker.clone() }
    }

    /// The first rank to have finished or to have left its group, and when.
    pub(super) fn first_finished(&self) -> Option<(&Python, Duration)> {
        let ranks =
            self.all.iter().filter(|it| it.pid == self.pid || it.kind == Kind::Worker || self.is_trainer(it));
        let finished = ranks.filter(|python| !python.has_failed() && !self.is_superseded(python));
        finished.filter_map(|python| Some((python, python.left.or(python.ended)?))).min_by_key(|(_, at)| *at)
    }

    /// The last failure that failed nothing, in words.
    pub(super) fn last_failure(&self) -> Option<String> {
        let describe = |python: &Python| match &python.exception {
            Some(exception) => Some(format!("raised {}", exception.headline())),
            None => {
                (python.trains && python.has_failed()).then(|| "failed or was stopped in its training".into())
            }
        };
        self.all.iter().rev().find_map(describe)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRAPPER: u32 = 1;
    const KILL: Exit = Exit::Signal(9);

    /// Each line is what happens at one moment, to the Pythons with those pids. 2 to 9 are outermost, 20 to 29
    /// are workers of 2, and 30 to 39 are its other descendants.
    fn story(lines: &[&str]) -> Pythons {
        let mut pythons = Pythons::new(WRAPPER, 0);
        for (now, line) in (0..).map(Duration::from_secs).zip(lines) {
            for (pid, what) in line.split(", ").filter_map(|event| event.split_once(' ')) {
                let pid: u32 = pid.parse().unwrap();
                let kind =
                    [Kind::Outermost, Kind::Outermost, Kind::Worker, Kind::Descendant][pid as usize / 10];
                let raised =
                    |text: &str| News::Raised { code: 1, summary: text.into(), traceback: text.into() };
                match what {
                    "starts" => pythons.hear(
                        pid,
                        News::Started { kind, owner: 2 * u32::from(pid > 9), rank: Some(pid % 10) },
                        now,
                    ),
                    "joins" => pythons.hear(pid, News::Joined(None), now),
                    "steps" => pythons.hear(pid, News::Stepped, now),
                    runs if runs.ends_with(".py") || runs.ends_with('|') => {
                        let (script, is_unheard) = (runs.trim_end_matches('|').into(), runs.ends_with('|'));
                        pythons.hear(pid, News::Runs { script, is_unheard }, now)
                    }
                    "dies" => pythons.gone(pid, None, now),
                    code if code.parse::<u8>().is_ok() => {
                        pythons.gone(pid, code.parse().ok().map(Exit::Code), now)
                    }
                    text => pythons.hear(pid, raised(text), now),
                }
            }
        }
        pythons
    }

    #[test]
    fn only_a_failure_that_nothing_handled_overrules_a_wrapper() {
        for (lines, is_failure) in [
            (&["2 starts, 2 joins", "2 KeyError, 2 1"][..], true),
            (&["2 starts, 2 joins", "2 dies"], true),
            (&["2 starts, 2 joins", "2 3", "3 starts", "3 0"], true),
            (&["2 starts, 2 joins", "2 dies", "3 starts", "3 joins", "3 0"], false),
            (&["2 starts, 3 starts", "2 joins, 2 dies, 3 joins", "3 0"], true),
            (&["2 starts", "2 KeyError, 2 1", "3 starts, 3 joins", "3 0"], false),
            (&["2 starts, 2 joins", "2 0", "3 starts", "3 KeyError, 3 1"], false),
            (&["2 starts", "30 starts, 30 joins", "30 dies", "2 0"], false),
            (&["2 starts", "30 starts, 30 joins", "30 KeyError", "2 1"], true),
            (&["2 starts", "30 starts, 30 joins", "30 a.py|, 30 KeyError", "2 0"], true),
            (&["2 starts", "30 starts, 30 joins", "2 0", "30 dies"], false),
            (&["2 starts", "30 starts, 30 joins", "2 0", "30 KeyError"], true),
            (&["2 starts, 2 joins", "30 starts, 30 joins", "30 dies", "2 0"], false),
            (&["2 starts", "20 starts, 21 starts", "20 joins, 21 joins", "21 dies", "2 0"], false),
            (&["2 starts, 2 steps", "2 143"], false),
            (&["2 starts, 2 a.py|, 2 steps", "2 143"], true),
            (&["2 starts, 2 a.py, 2 steps", "2 0", "3 starts, 3 a.py, 3 steps", "3 1"], false),
            (&["2 starts, 2 a.py, 2 steps", "2 1", "3 starts, 3 a.py, 3 steps", "3 1"], true),
            (&["2 starts, 2 a.py, 2 steps", "2 0", "3 starts, 3 b.py, 3 steps", "3 1"], true),
            (&["2 starts, 2 a.py, 2 steps", "2 0", "3 starts, 3 b.py, 3 joins", "3 1"], false),
            (&["2 starts, 2 a.py, 2 joins", "2 0", "3 starts, 3 b.py, 3 joins", "3 1"], true),
            (&["2 starts, 2 a.py", "2 2"], false),
            (&["2 starts, 2 a.py|", "2 2"], true),
            (&["2 starts, 2 |", "2 KeyError"], false),
            (&["2 starts, 2 a.py|", "2 BrokenPipeError"], false),
            (&["2 starts, 2 a.py", "2 0", "3 starts, 3 b.py|", "3 2"], true),
            (&["2 starts, 2 a.py|", "2 2", "3 starts, 3 b.py", "3 0"], false),
            (&["2 starts, 2 a.py|", "2 2", "3 starts, 3 b.py", "3 1"], true),
            (&["2 starts, 2 a.py, 2 joins", "2 0", "3 starts, 3 b.py|", "3 1"], false),
        ] {
            assert_eq!(story(lines).has_hidden_failure(), is_failure, "{lines:?}");
        }
    }

    #[test]
    fn the_first_worker_to_fail_is_the_culprit_and_not_those_that_follow() {
        let report = "2 Root Cause\n  rank : 1 (local_rank: 1)\n  exitcode  : -9 (pid: 21)";
        for (lines, rank, exit) in [
            (&["21 dies", "20 KeyError"][..], 1, None),
            (&["20 KeyError", "21 dies"], 0, None),
            (&["20 KeyError, 21 dies"], 0, None),
            (&["20 Connection closed by peer, 21 dies"], 1, None),
            (&["20 Connection closed by peer", "21 dies"], 0, None),
            (&["20 0", "21 KeyError"], 1, None),
            (&["20 dies, 21 dies", report], 1, Some(KILL)),
            (&["21 dies", "20 dies", "2 247"], 1, Some(KILL)),
        ] {
            let culprit =
                story(&[&["2 starts", "20 starts, 21 starts"], lines].concat()).culprit(None).unwrap();
            assert_eq!((culprit.rank, culprit.exit), (rank, exit), "{lines:?}");
        }
    }

    #[test]
    fn another_pythons_exception_explains_only_a_wrapper_that_passes_its_code_on() {
        let pythons = story(&["2 starts", "2 KeyError, 2 1"]);
        assert_eq!([1, 6].map(|code| pythons.culprit(Some(Exit::Code(code))).is_some()), [true, false]);
        assert!(story(&["2 starts", "2 KeyError, 2 1", "3 starts"]).culprit(Some(Exit::Code(1))).is_none());
    }
}

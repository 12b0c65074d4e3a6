//! Learns of exits and of the hook's news, and tells which are failures.

use std::future::ready;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, OptionFuture};
use paceline_model::trainers::End;
use paceline_model::{Failure, FailureKind, limits, text};
use paceline_plan::process::Role;

use super::child::Child;
use super::diagnosis::{self, Evidence, Exception};
use super::hook::{Hook, Kind, Message, News};
use super::{Event, Supervisor, Task, start};
use crate::host::cgroup::Cgroup;
use crate::host::{family, shm};
use crate::sys::{self, Exit, Watched};
use crate::training::Page;

/// A rank that was in no group that we saw explains a peer's error only if it finished just before.
const JUST_BEFORE: Duration = Duration::from_secs(15);

const LINE_QUOTED_BYTES: usize = 300;
const HIDDEN: &str = "the command exited 0, but nothing shows that it handled this failure; if this Python may fail, set --no-python-hook";

impl Supervisor {
    pub(super) fn collect_exits(&mut self, now: Instant) {
        let (exits, after) = (Vec::from_iter(std::iter::from_fn(sys::reap)), now - self.started);
        // Each end is learned of before the messages, so that no process's last words are missed.
        self.hear_all(after);
        self.children.iter_mut().for_each(|child| child.look(after));
        self.hear_all(after);
        for (pid, exit) in exits {
            self.helpers.reaped(pid, exit);
            self.pool.reaped(pid);
            self.children.iter_mut().for_each(|child| child.pythons.gone(pid, Some(exit), after));
            if let Some(index) = self.children.iter().position(|child| child.pid == pid && child.is_running())
            {
                self.exited(index, exit, after);
            }
        }
        if self.stop.is_none() && self.attempt().is_some() {
            self.report_bad_output();
            self.report_failures(|child| !child.is_running() && child.pythons.has_hidden_failure());
            self.note_success(now);
        }
    }

    /// Fails the trainers that have printed a line which `--fail-pattern` matches.
    pub(super) fn report_bad_output(&mut self) {
        let (machine, started, Some(attempt)) =
            (self.machine, self.started, self.attempt().map(|it| it.number))
        else {
            return;
        };
        let cause = |child: &mut Child| {
            let (line, at) = child.fail_pattern.as_ref()?.found().filter(|_| !child.has_failed)?;
            child.has_failed = true;
            let summary =
                format!("a line matched --fail-pattern: {}", text::line(line.trim(), LINE_QUOTED_BYTES));
            let cause = Failure::new(FailureKind::BadOutput, machine, summary).during(attempt, *at - started);
            // The workers of a nested launcher share its output.
            let rank = Some(child.rank).filter(|_| child.pythons.inner_ranks().next().is_none());
            Some(Failure { role: Some(child.role.name().into()), rank, ..cause })
        };
        for cause in Vec::from_iter(self.children.iter_mut().filter_map(cause)) {
            self.fail(Event::Failed(cause));
        }
    }

    fn note_success(&mut self, now: Instant) {
        let are_done = self.trainers().all(Child::has_succeeded);
        if are_done {
            self.check_world(|_| true, None);
        }
        let Some(attempt) = self.attempt_mut().filter(|attempt| !attempt.trainers_gone) else { return };
        attempt.trainers_done_at =
            (are_done && attempt.can_succeed).then(|| attempt.trainers_done_at.unwrap_or(now));
    }

    pub(super) fn hear_all(&mut self, after: Duration) {
        for message in self.hook.as_ref().map(Hook::messages).unwrap_or_default() {
            self.hear(message, after);
        }
    }

    fn hear(&mut self, Message { tag, pid, news }: Message, after: Duration) {
        self.hear_of_parking(tag, pid, &news);
        self.hear_of_requests(&news);
        self.hear_of_servers(tag, &news);
        self.hear_of_checkpoints(pid, &news);
        match (&news, self.attempt_mut()) {
            (News::Made(file), Some(attempt)) => _ = attempt.made.insert(file.clone()),
            (News::Removes(file), Some(attempt)) => _ = attempt.made.remove(file),
            _ => {}
        }
        self.features.hear(&news);
        let child = self.children.iter_mut().find(|child| child.tag == tag);
        let lack = match &news {
            News::Cannot { what, why } => Some((what.clone(), why.clone())),
            News::Page { pid, name } => {
                let progress = child.as_ref().and_then(|child| child.progress.as_ref());
                let added = Page::open(name, *pid).map(|page| progress.map(|progress| progress.add(page)));
                added
                    .err()
                    .map(|error| ("see steps and collectives".into(), format!("/dev/shm/{name}: {error}")))
            }
            _ => None,
        };
        if let Some((what, why)) = lack.filter(|(what, why)| self.features.break_down(what, why)) {
            let lack = text::line(&format!("the Python hook cannot {what}: {why}"), limits::LINE_BYTES);
            tracing::warn!("{lack}; the script runs as it would without that");
        }
        let Some(child) = child else { return };
        match &news {
            News::Started { .. } if pid == child.pid => {}
            News::Started { .. } => {
                let process = Watched::new(pid);
                self.ends.push(process.ended().boxed_local());
                child.watched.insert(pid, process);
                family::group_of(pid, &self.kept).into_iter().for_each(|group| child.tether(group));
            }
            News::Clue(clue) => child.progress.iter().for_each(|progress| progress.add_clue(clue.clone())),
            News::Cold(why) => tracing::warn!("{} rank {} starts cold: {why}", child.role.name(), child.rank),
            _ => {}
        }
        let is_worker = news.starts(Kind::Worker);
        let stepper =
            child.pythons.get(pid).filter(|it| news == News::Stepped && it.has_joined).map(|it| it.kind);
        child.pythons.hear(pid, news, after);
        if is_worker && self.trainers().count() > 1 && self.stop.is_none() {
            let summary = "the command starts a launcher of its own, so the ranks would be multiplied";
            let cause = Failure::new(FailureKind::Check, self.machine, summary);
            self.fail(Event::Failed(
                cause.with_hint("leave out --procs, and let that launcher start the ranks"),
            ));
        } else if stepper.is_some() {
            self.check_world(|child| child.tag == tag, stepper);
        }
    }

    /// Call it once these trainers have made a step, or are done. Until then a small group may be only a test of the machine.
    fn check_world(&mut self, is_chosen: impl Fn(&Child) -> bool, stepper: Option<Kind>) {
        let Some(world) =
            self.attempt().filter(|it| it.can_succeed && self.stop.is_none()).and_then(|it| it.world)
        else {
            return;
        };
        let all = || self.trainers().map(|child| &child.pythons.groups);
        let cause = self
            .trainers()
            .filter(|child| is_chosen(child))
            .find_map(|child| world.check(&child.pythons.groups, all(), stepper));
        match cause {
            Some((cause, true)) => self.fail(Event::Failed(Failure { machine: self.machine, ..cause })),
            Some((doubt, false)) if self.doubts.insert(doubt.hint.clone()) => tracing::warn!("{doubt}"),
            _ => {}
        }
    }

    fn exited(&mut self, index: usize, exit: Exit, after: Duration) {
        let is_slurms_doing = self.died_of_slurms_signal(exit);
        let Some(child) = self.children.get_mut(index) else { return };
        (child.exit, child.exited_at, child.start_error) = (Some(exit), Some(after), child.start.error());
        child.tap.drain();
        child.note_optimizers();
        let end = match exit {
            Exit::Code(0) if self.stop.is_none() => End::Succeeded,
            // A shell passes on its child's signal as such a code.
            Exit::Signal(2 | 15) | Exit::Code(130 | 143) => End::Stopped,
            Exit::Signal(_) | Exit::Code(129..=159) => End::Killed,
            Exit::Code(_) => End::Exited,
        };
        child.progress.iter().for_each(|progress| progress.note_end(end));
        let (role, rank, has_failed) = (child.role.name(), child.rank, exit != Exit::Code(0));
        match (&self.task, &self.stop) {
            (Some(Task::Command { .. }), None) => {
                let cause = self.children.get(index).filter(|_| has_failed).map(|child| self.diagnose(child));
                self.task = None;
                self.events.push_back(OptionFuture::from(cause).map(Event::CommandEnded).boxed_local());
            }
            (Some(Task::Attempt(_)), _) if is_slurms_doing => {}
            (Some(Task::Attempt(_)), None) if has_failed => self.report_failure(index),
            (Some(Task::Attempt(_)), None) if child.role != Role::Trainer => {
                tracing::info!("{role} rank {rank} exited with code 0")
            }
            (Some(Task::Attempt(_)), None) if child.pythons.trains_in_the_background() => {
                tracing::info!(
                    "{role} rank {rank} exited with code 0; waiting for the training that it left running"
                )
            }
            (Some(Task::Attempt(_)), None) if !child.pythons.has_hidden_failure() => {
                if let Some(error) = child.pythons.last_failure() {
                    tracing::warn!(
                        "{role} rank {rank} exited with code 0 after a Python process of it {error}; \
                         if that should fail the job, pass its exit code on, as `set -e -o pipefail` does"
                    );
                }
            }
            // What we stop is no cause. But a peer can notice a death, and have us told, before we reap it.
            (Some(Task::Attempt(_)), Some(stop))
                if has_failed && (stop.found_dying(child.pid) || child.start_error.is_some()) =>
            {
                self.report_failure(index)
            }
            _ => {}
        }
    }

    /// Fails those whose Python raised and has had its time to exit.
    pub(super) fn report_lingering(&mut self, after: Duration) {
        let is_due = |child: &Child| child.linger_deadline().is_some_and(|deadline| after >= deadline);
        for index in Vec::from_iter(
            (0..self.children.len()).filter(|&index| self.children.get(index).is_some_and(is_due)),
        ) {
            self.children.get_mut(index).into_iter().for_each(|child| child.pythons.give_up_on_raised());
            self.report_failure(index);
        }
    }

    /// As a stop begins: whatever has failed or finished by now did so by itself.
    pub(super) fn report_before_stop(&mut self, now: Instant) {
        self.collect_exits(now);
        if self.attempt().is_none() {
            return;
        }
        self.trainers().filter(|child| child.fail_pattern.is_some()).for_each(|child| child.tap.drain());
        self.report_bad_output();
        self.report_lingering(Duration::MAX);
        self.report_failures(|child| child.is_running() && child.culprit().is_some());
        let finished = self.trainers().filter(|child| !child.has_failed).filter_map(|child| {
            let python = child.pythons.first_finished().map(|(it, at)| (at, it.rank, it.has_joined));
            python.or(child.exited_at.map(|at| (at, child.rank, false)))
        });
        let first =
            finished.filter(|&(at, _, has_joined)| has_joined || now < self.started + at + JUST_BEFORE).min();
        if let Some(((after, rank, _), attempt)) = first.zip(self.attempt()) {
            let cause = Failure::new(
                FailureKind::FinishedEarly,
                self.machine,
                "finished while other ranks still needed it",
            )
            .with_hint("give every rank the same number of batches, and end with a barrier")
            .during(attempt.number, after);
            self.tell(Event::Finished(Failure {
                role: Some(Role::Trainer.name().into()),
                rank: Some(rank),
                ..cause
            }));
        }
    }

    fn report_failures(&mut self, has_failed: impl Fn(&Child) -> bool) {
        for index in 0..self.children.len() {
            if self.children.get(index).is_some_and(&has_failed) {
                self.report_failure(index);
            }
        }
    }

    fn report_failure(&mut self, index: usize) {
        let is_news =
            self.children.get_mut(index).is_some_and(|child| !std::mem::replace(&mut child.has_failed, true));
        let Some(child) = self.children.get(index).filter(|_| is_news) else { return };
        let (attempt, role) = (self.attempt().map(|attempt| attempt.number), Some(child.role.name().into()));
        let is_hidden = child.exit == Some(Exit::Code(0));
        let event = self.diagnose(child).map(move |cause| {
            let cause = if is_hidden && cause.hint.is_empty() { cause.with_hint(HIDDEN) } else { cause };
            Event::of(Failure { attempt, role, ..cause })
        });
        self.attempt_mut().into_iter().for_each(|attempt| attempt.can_succeed = false);
        self.events.push_back(event.boxed_local());
    }

    pub(super) fn fail(&mut self, event: Event) {
        self.attempt_mut().into_iter().for_each(|attempt| attempt.can_succeed = false);
        self.tell(event);
    }

    fn diagnose(&self, child: &Child) -> LocalBoxFuture<'static, Failure> {
        let (machine, culprit) = (self.machine, child.culprit());
        let rank = self.attempt().map(|_| culprit.as_ref().map_or(child.rank, |python| python.rank));
        let after = culprit.as_ref().and_then(|python| python.ended).unwrap_or(self.started.elapsed());
        if let Some(error) = &child.start_error {
            let cause = start::cannot_start(machine, &child.program, error);
            return ready(Failure { after, rank, ..*cause }).boxed_local();
        }
        let oom_killed = self.cgroup.as_ref().and_then(Cgroup::oom_kills) > self.oom_kills_before;
        let memory = self.cgroup.as_ref().and_then(Cgroup::memory);
        let mut evidence =
            Evidence { oom_killed, memory, shm: shm::space(), ..child.evidence(culprit.as_ref()) };
        let is_worker = culprit.as_ref().is_some_and(|python| python.kind == Kind::Worker);
        let error_file = child.error_file.clone().filter(|_| evidence.exception.is_none() && !is_worker);
        let unreadable =
            self.attempt().zip(culprit.as_ref()).and_then(|(it, python)| it.unreadable.get(&python.pid));
        let (files, unreadable) = (self.files.clone(), unreadable.copied().map(Box::new));
        let diagnose = async move {
            if let Some(file) = error_file
                && let Some((summary, traceback)) = files.recorded_exception(file).await
            {
                evidence.exception = Some(Exception::new(1, summary, traceback, after));
            }
            if let Some(python) = culprit.filter(|_| evidence.may_have_crashed()) {
                evidence.crash = files.crash(python.pid).await;
            }
            if evidence.has_failed_to_write() {
                evidence.full_disks = files.full_disks().await;
            }
            Failure { machine, after, rank, unreadable, ..diagnosis::diagnose(&evidence) }
        };
        diagnose.boxed_local()
    }
}

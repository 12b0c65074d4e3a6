//! Sends the signals that a [`Teardown`] calls for.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use paceline_model::{Failure, FailureKind, text};
use paceline_plan::process::Role;

use super::child::Child;
use super::survivors::Rescue;
use super::teardown::{Remaining, Step, Teardown};
use super::{Attempt, Event, Supervisor, Task, Waiting};
use crate::host::family::{Descendant, Identity};
use crate::host::processes::Entry;
use crate::host::shm;
use crate::python::Slot;
use crate::sys::{self, Signal};
use crate::training::save_requests;

const BETWEEN_LOOKS_AT_A_SAVE: Duration = Duration::from_millis(10);

pub(super) struct Stop {
    teardown: Teardown,
    /// On the trainers' side: there when the stop began, and not signalled yet. A process that
    /// starts later is part of some handler's work, and is waited for.
    unsignalled: HashSet<Identity>,
    /// Already on their way out when the stop began.
    dying: HashSet<u32>,
    /// The saves that were under way then.
    saves: BTreeMap<u32, u64>,
    rescue: Rescue,
    /// What it is for, if that is a failure.
    failure: Option<FailureKind>,
    /// The ranks that take SIGTERM for a notice have had it, and have nothing to save for.
    kills_the_deaf: bool,
    /// The pages are read then, as the end of a save is no event.
    looks_at: Option<Instant>,
    /// No step is taken before this, unless Slurm's own signal comes.
    awaits_slurm_until: Option<Instant>,
}

impl Stop {
    pub(super) fn found_dying(&self, pid: u32) -> bool {
        self.dying.contains(&pid)
    }

    pub(super) fn next_deadline(&self) -> Instant {
        self.awaits_slurm_until
            .unwrap_or(self.looks_at.into_iter().fold(self.teardown.next_deadline(), Instant::min))
    }
}

impl Supervisor {
    /// Ends in [`Event::Reaped`], unless `keep_services` holds it back until the next call.
    pub fn stop(&mut self, deadline: Instant, keep_services: bool) {
        let now = Instant::now();
        if let Some(stop) = &mut self.stop {
            stop.teardown.revise(deadline, keep_services);
            stop.awaits_slurm_until.take_if(|until| deadline < *until);
            return self.advance_stop(now);
        }
        if self.is_clearing_up {
            return;
        }
        self.writing.take_if(|(waiting, _)| matches!(waiting, Waiting::Attempt(_)));
        self.report_before_stop(now);
        if self.last_output_deadline().is_some() {
            self.trainers_done();
        }
        let descendants = self.descendants();
        let dying =
            descendants.iter().filter(|one| one.process.is_exiting).map(|one| one.process.pid).collect();
        let unsignalled =
            descendants.iter().filter(|one| self.is_trainer_side(one)).map(|one| one.process.identity());
        self.stop = Some(Stop {
            teardown: Teardown::new(now, deadline, keep_services),
            unsignalled: unsignalled.collect(),
            dying,
            failure: self.attempt().and_then(|attempt| attempt.failure),
            kills_the_deaf: false,
            looks_at: None,
            awaits_slurm_until: self
                .slurms_signal_deadline(now)
                .filter(|until| keep_services && *until < deadline),
            saves: self.saves_under_way(),
            rescue: Rescue::ask(now, self.pages()),
        });
        if self.stop.as_ref().is_some_and(|stop| self.is_saving(stop, &descendants)) {
            tracing::info!("a save is under way, so the stop waits for it");
        }
        self.take_steps(now, &descendants);
        save_requests::release(&self.progress.1);
    }

    /// Call it before the stop that a failure causes.
    pub fn note_failure(&mut self, kind: Option<FailureKind>) {
        self.attempt_mut().into_iter().for_each(|attempt| attempt.failure = kind);
    }

    /// For the agent's exit: what the set-up left running goes too.
    pub fn stop_everything(&mut self, deadline: Instant) {
        self.kept.clear();
        self.pool.close();
        self.helpers.close();
        self.writing = None;
        self.stop(deadline, false);
    }

    /// Passes a signal from outside on to the trainers, unless they have had it too.
    pub fn forward(&self, signal: Signal) {
        if !self.is_from_slurm(signal) {
            self.signal_ranks(&self.descendants(), signal);
        }
    }

    pub(super) fn advance_stop(&mut self, now: Instant) {
        if self.stop.is_some() {
            self.take_steps(now, &self.descendants());
        }
    }

    fn is_saving(&self, stop: &Stop, descendants: &[Descendant]) -> bool {
        let now = if stop.saves.is_empty() { BTreeMap::new() } else { self.saves_under_way() };
        let is_under_way = |pid| stop.saves.get(&pid).is_some_and(|save| now.get(&pid) == Some(save));
        descendants.iter().any(|one| !one.process.is_exiting && is_under_way(one.process.pid))
    }

    fn owner(&self, one: &Descendant) -> Option<&Child> {
        self.children.get(one.owner?)
    }

    fn is_trainer_side(&self, one: &Descendant) -> bool {
        self.owner(one).is_none_or(|child| child.role == Role::Trainer)
    }

    fn take_steps(&mut self, now: Instant, descendants: &[Descendant]) {
        let Some(mut stop) = self.stop.take() else { return };
        let is_left = if self.has_slurm_signalled { Child::has_processes } else { Child::is_running };
        let trainers = self.trainers().any(is_left);
        stop.awaits_slurm_until.take_if(|until| now >= *until || self.has_slurm_signalled || !trainers);
        if stop.awaits_slurm_until.is_some() {
            self.stop = Some(stop);
            return;
        }
        let remaining = Remaining {
            save: self.is_saving(&stop, descendants) || stop.rescue.is_under_way(now),
            trainers,
            trainer_side: trainers || descendants.iter().any(|one| self.is_trainer_side(one)),
            anything: !descendants.is_empty()
                || self.children.iter().any(Child::is_running)
                || (self.kept.is_empty()
                    && self.unkillable.is_empty()
                    && sys::has_children()
                    && self.bystanders().is_empty()),
        };
        stop.looks_at = remaining.save.then(|| now + BETWEEN_LOOKS_AT_A_SAVE);
        let had_killed = stop.teardown.has_killed();
        for step in stop.teardown.steps(now, remaining) {
            match step {
                Step::AskToSave if self.have_trainers_had_stop_signal() => self.release_sigterm_of_ranks(),
                Step::AskToSave => {
                    let signalled = self.signal_ranks(descendants, self.config.stop_signal);
                    stop.unsignalled.retain(|process| !signalled.contains(process));
                    self.release_sigterm_of_ranks();
                    // A stopped process acts on no signal until it is continued.
                    self.signal_all(descendants, Signal::SIGCONT, |_| true, |_| true);
                }
                Step::TerminateTrainers => {
                    let is_unsignalled =
                        |one: &Descendant| stop.unsignalled.contains(&one.process.identity());
                    for signal in [Signal::SIGTERM, Signal::SIGCONT] {
                        self.signal_all(descendants, signal, |role| role == Role::Trainer, is_unsignalled);
                    }
                    self.release_sigterm_of_all(descendants);
                    stop.kills_the_deaf = stop.failure.is_some() && !stop.teardown.is_saving();
                }
                Step::TrainersGone => self.trainers_gone(false),
                Step::TerminateServices => {
                    for signal in [Signal::SIGTERM, Signal::SIGCONT] {
                        self.signal_all(descendants, signal, |_| true, |_| true);
                    }
                }
                Step::SaveKilled => self.tell(Event::SaveKilled),
                Step::Stuck => self.tell(Event::Stuck(self.outlived(descendants))),
                Step::Kill => {
                    if !had_killed {
                        tracing::warn!(
                            "sending SIGKILL to the processes that outlasted the grace period: {}",
                            list(descendants)
                        );
                    }
                    self.signal_all(descendants, Signal::SIGKILL, |_| true, |_| true);
                }
                Step::GiveUp => {
                    self.unkillable.extend(descendants.iter().map(|one| one.process.identity()));
                    self.tell(Event::Unfit(self.outlived(descendants)));
                    return self.finish();
                }
                Step::Done => return self.finish(),
            }
        }
        if stop.kills_the_deaf && self.kill_the_deaf(stop.failure) {
            stop.looks_at = Some(now + BETWEEN_LOOKS_AT_A_SAVE);
        }
        self.stop = Some(stop);
    }

    /// Spares those whose save can still finish, and says whether there are any.
    fn kill_the_deaf(&self, failure: Option<FailureKind>) -> bool {
        use FailureKind::{BadOutput, Cancelled, Exception, Hang};
        // A rank that has raised goes on writing until its save is complete.
        let can_finish = matches!(failure, Some(Hang | BadOutput | Exception | Cancelled));
        let state_dir = self.folder().parent().unwrap_or(self.folder());
        let deaf = self.pages().filter(|it| it.read().is_set(Slot::IgnoresSigterm) && it.process().is_some());
        let (saving, idle): (Vec<_>, Vec<_>) =
            deaf.partition(|it| match it.read().is_set(Slot::JointSaves) {
                true => can_finish,
                false => it.process().is_some_and(|process| process.is_writing_a_file(state_dir)),
            });
        idle.iter().for_each(|page| sys::signal_process(page.pid, Signal::SIGKILL));
        !saving.is_empty()
    }

    fn outlived(&self, descendants: &[Descendant]) -> Failure {
        Failure::new(FailureKind::Unkillable, self.machine, format!("{} outlived SIGKILL", list(descendants)))
            .with_hint("a driver or a mount on this node is stuck; drain the node")
    }

    /// Signals the group of each running child in `roles`, which also reaches what it forks as we
    /// look, and then the `chosen` descendants that are in no such group.
    fn signal_all(
        &self,
        descendants: &[Descendant],
        signal: Signal,
        roles: impl Fn(Role) -> bool,
        chosen: impl Fn(&Descendant) -> bool,
    ) {
        let children = self.children.iter().filter(|child| child.is_running() && roles(child.role));
        let groups: HashSet<u32> = children.map(|child| child.pid).collect();
        groups.iter().for_each(|&group| sys::signal_group(group, signal));
        let others = descendants.iter().filter(|one| !groups.contains(&one.process.group) && chosen(one));
        others.for_each(|one| sys::signal_process(one.process.pid, signal));
    }

    /// Signals each rank's outermost Python process alone, or its group if it has none, and says
    /// whom. The group would kill DataLoader's workers, and a wrapping shell would not pass it on.
    fn signal_ranks(&self, descendants: &[Descendant], signal: Signal) -> HashSet<Identity> {
        let mut signalled = HashSet::new();
        let children = self.children.iter().enumerate();
        for (index, child) in children.filter(|(_, child)| child.role == Role::Trainer && child.is_running())
        {
            let family = || descendants.iter().filter(|one| one.owner == Some(index)).map(|one| &one.process);
            let pythons: Vec<_> = family().filter(|process| process.is_python()).collect();
            // One that filters another's output must outlast it.
            let has_source = pythons.iter().any(|process| !process.reads_a_pipeline());
            let outermost: Vec<_> = pythons
                .iter()
                .filter(|process| !has_ancestor_in(process.parent, &pythons, descendants))
                .filter(|process| !(has_source && process.reads_a_pipeline()))
                .collect();
            if outermost.is_empty() {
                sys::signal_group(child.pid, signal);
                signalled.extend(family().filter(|process| process.group == child.pid).map(Entry::identity));
            }
            // A launcher with no handler would die of it, and leave its workers to be killed.
            let workers = child.workers();
            let is_worker = |process: &&Entry| workers.iter().any(|(pid, _)| *pid == process.pid);
            let recipients = outermost.into_iter().flat_map(|python| {
                let is_below = |worker: &&Entry| has_ancestor_in(worker.parent, &[python], descendants);
                let below = Vec::from_iter(family().filter(is_worker).filter(is_below));
                if below.is_empty() || python.catches(signal as i32) { vec![*python] } else { below }
            });
            for process in recipients {
                sys::signal_process(process.pid, signal);
                signalled.insert(process.identity());
            }
        }
        signalled
    }

    /// The files in which ranks may have left their records of collectives, and where each is to be kept.
    fn records_to_keep(&self) -> Vec<(PathBuf, PathBuf)> {
        let Some(attempt) = self.attempt().filter(|_| self.config.logs.size.is_some()) else {
            return Vec::new();
        };
        let pages = self.progress.1.iter().flat_map(|progress| progress.pages());
        let ranks = pages.filter_map(|page| Some((page.pid, page.read().rank()?)));
        let files = |(pid, rank)| {
            ["gloo", "nccl"].map(|backend| {
                let kept = attempt.logs.join(format!("{backend}-records-{rank}.json"));
                (self.folder().join(format!("{backend}-{pid}")), kept)
            })
        };
        ranks.flat_map(files).collect()
    }

    fn finish(&mut self) {
        // A lock may have been taken or released up to the last moment.
        self.hear_all(self.started.elapsed());
        let records = self.records_to_keep();
        self.children.clear();
        self.ends.clear();
        self.is_clearing_up = true;
        let (task, files, archive) = (self.task.take(), self.files.clone(), self.console.archive.clone());
        let clear_up = async move {
            let Some(Task::Attempt(attempt)) = task else { return };
            let Attempt { number, leftovers, mut made, trainers_done_at, .. } = *attempt;
            for (path, bytes) in files.read_records(records).await {
                archive.attach(number, path, bytes);
            }
            // What trainers that succeeded leave in shared memory of their own naming may be their result.
            made.retain(|file| trainers_done_at.is_none() || !file.starts_with(shm::FOLDER));
            made.extend(leftovers.files());
            let removed = if made.is_empty() { Vec::new() } else { files.remove(made).await };
            if !removed.is_empty() {
                let names = Vec::from_iter(removed.iter().map(|file| file.display().to_string())).join(", ");
                let (count, names) = (text::counted(removed.len() as u64, "file"), text::line(&names, 300));
                tracing::info!("removed {count} that attempt {number} left behind: {names}");
            }
        };
        self.events.push_back(clear_up.map(|()| Event::Reaped).boxed_local());
    }
}

fn has_ancestor_in(parent: u32, candidates: &[&Entry], descendants: &[Descendant]) -> bool {
    let parent_of =
        |pid: &u32| descendants.iter().find(|one| one.process.pid == *pid).map(|one| one.process.parent);
    std::iter::successors(Some(parent), parent_of)
        .any(|pid| candidates.iter().any(|candidate| candidate.pid == pid))
}

fn list(descendants: &[Descendant]) -> String {
    const NAMED: usize = 8;
    let named =
        descendants.iter().take(NAMED).map(|one| format!("{} (pid {})", one.process.name, one.process.pid));
    let more = descendants.len().checked_sub(NAMED + 1).map(|more| format!("{} more", more + 1));
    text::line(&named.chain(more).collect::<Vec<_>>().join(", "), 500)
}

//! Sends the signals that a [`Teardown`] calls for.

use std::collections::HashSet;
use std::time::Instant;

use paceline_core::lifecycle::Event;
use paceline_model::{Failure, FailureKind};
use paceline_plan::process::Role;

use super::census::{Identity, Member};
use super::child::Child;
use super::teardown::{Remaining, Step, Teardown};
use super::{Supervisor, Task};
use crate::host::processes::Entry;
use crate::sys::{self, Signal};

pub(super) struct Stop {
    teardown: Teardown,
    /// On the trainers' side: there when the stop began, and not signalled yet. A process that
    /// starts later is part of some handler's work, and is waited for.
    unsignalled: HashSet<Identity>,
    /// Already on their way out when the stop began.
    dying: HashSet<u32>,
}

impl Stop {
    pub(super) fn found_dying(&self, pid: u32) -> bool {
        self.dying.contains(&pid)
    }

    pub(super) fn next_deadline(&self) -> Instant {
        self.teardown.next_deadline()
    }
}

impl Supervisor {
    /// Ends in [`Event::Reaped`], unless `keep_services` holds it back until the next call.
    pub(crate) fn stop(&mut self, deadline: Instant, keep_services: bool) {
        let now = Instant::now();
        if let Some(stop) = &mut self.stop {
            stop.teardown.revise(deadline, keep_services);
            return self.advance_stop(now);
        }
        // Whatever has failed by now did so by itself.
        self.collect_exits(now);
        self.report_lingering(|_| true);
        for index in 0..self.children.len() {
            if self
                .children
                .get(index)
                .is_some_and(|child| child.is_running() && child.failed_worker().is_some())
            {
                self.report_failure(index);
            }
        }
        if self.last_output_deadline().is_some() {
            self.trainers_gone(true);
        }
        let census = self.census();
        self.observe_shared_memory(&census);
        let dying = census
            .iter()
            .filter(|member| member.process.is_exiting)
            .map(|member| member.process.pid)
            .collect();
        let unsignalled = census
            .iter()
            .filter(|member| self.is_trainer_side(member))
            .map(|member| member.process.identity());
        self.stop = Some(Stop {
            teardown: Teardown::new(deadline, keep_services),
            unsignalled: unsignalled.collect(),
            dying,
        });
        self.take_steps(now, &census);
    }

    /// For the agent's exit: what the set-up left running goes too.
    pub(crate) fn stop_everything(&mut self, deadline: Instant) {
        self.kept.clear();
        self.pool.empty();
        self.gpu_watch.deadline = None;
        self.gpu_watch.session().into_iter().for_each(|session| sys::signal_group(session, Signal::SIGKILL));
        self.stop(deadline, false);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.is_some()
    }

    /// Passes a signal from outside on to the trainers.
    pub(crate) fn forward(&self, signal: Signal) {
        self.signal_ranks(&self.census(), signal);
    }

    pub(super) fn advance_stop(&mut self, now: Instant) {
        if self.stop.is_some() {
            self.take_steps(now, &self.census());
        }
    }

    fn owner(&self, member: &Member) -> Option<&Child> {
        self.children.get(member.owner?)
    }

    fn is_trainer_side(&self, member: &Member) -> bool {
        self.owner(member).is_none_or(|child| child.role == Role::Trainer)
    }

    fn take_steps(&mut self, now: Instant, census: &[Member]) {
        let Some(mut stop) = self.stop.take() else { return };
        let trainers = self.trainers().any(Child::is_running);
        let remaining = Remaining {
            trainers,
            trainer_side: trainers || census.iter().any(|member| self.is_trainer_side(member)),
            anything: !census.is_empty()
                || self.children.iter().any(Child::is_running)
                || (self.kept.is_empty() && self.bystanders().next().is_none() && sys::has_children()),
        };
        let had_killed = stop.teardown.has_killed();
        for step in stop.teardown.steps(now, remaining) {
            match step {
                Step::AskToSave => {
                    let signalled = self.signal_ranks(census, self.config.stop_signal);
                    stop.unsignalled.retain(|process| !signalled.contains(process));
                    // A stopped process acts on no signal until it is continued.
                    self.signal_all(census, Signal::SIGCONT, |_| true, |_| true);
                }
                Step::TerminateTrainers => {
                    for signal in [Signal::SIGTERM, Signal::SIGCONT] {
                        self.signal_all(
                            census,
                            signal,
                            |role| role == Role::Trainer,
                            |member| stop.unsignalled.contains(&member.process.identity()),
                        );
                    }
                }
                Step::TrainersGone => self.trainers_gone(false),
                Step::TerminateServices => {
                    for signal in [Signal::SIGTERM, Signal::SIGCONT] {
                        self.signal_all(census, signal, |_| true, |_| true);
                    }
                }
                Step::Kill => {
                    if !had_killed {
                        tracing::warn!(
                            "sending SIGKILL to what outlasted the grace period: {}",
                            list(census)
                        );
                    }
                    self.signal_all(census, Signal::SIGKILL, |_| true, |_| true);
                }
                Step::GiveUp => {
                    let cause = Failure::new(
                        FailureKind::Unkillable,
                        self.machine,
                        format!("{} outlived SIGKILL", list(census)),
                    );
                    self.events.push(Event::Failed(
                        cause.with_hint("a driver or a mount on this node is stuck; drain the node"),
                    ));
                    return self.finish();
                }
                Step::Done => return self.finish(),
            }
        }
        self.stop = Some(stop);
    }

    /// Signals the group of each running child in `roles`, which also reaches what it forks as we
    /// look, and then the chosen `members` that are in no such group.
    fn signal_all(
        &self,
        census: &[Member],
        signal: Signal,
        roles: impl Fn(Role) -> bool,
        members: impl Fn(&Member) -> bool,
    ) {
        let groups: HashSet<u32> = self
            .children
            .iter()
            .filter(|child| child.is_running() && roles(child.role))
            .map(|child| child.pid)
            .collect();
        groups.iter().for_each(|&group| sys::signal_group(group, signal));
        let others =
            census.iter().filter(|member| !groups.contains(&member.process.group) && members(member));
        others.for_each(|member| sys::signal_process(member.process.pid, signal));
    }

    /// Signals each rank's outermost Python process alone, or its group if it has none, and says
    /// whom. The group would kill DataLoader's workers, and a wrapping shell would not pass it on.
    fn signal_ranks(&self, census: &[Member], signal: Signal) -> HashSet<Identity> {
        let mut signalled = HashSet::new();
        for (index, child) in self
            .children
            .iter()
            .enumerate()
            .filter(|(_, child)| child.role == Role::Trainer && child.is_running())
        {
            let family =
                || census.iter().filter(|member| member.owner == Some(index)).map(|member| &member.process);
            let pythons: Vec<_> = family().filter(|process| process.is_python()).collect();
            // One that filters another's output must outlast it.
            let has_source = pythons.iter().any(|process| !process.reads_a_pipeline());
            let outermost: Vec<_> = pythons
                .iter()
                .filter(|process| !has_ancestor_in(process.parent, &pythons, census))
                .filter(|process| !(has_source && process.reads_a_pipeline()))
                .collect();
            if outermost.is_empty() {
                sys::signal_group(child.pid, signal);
                signalled.extend(
                    family().filter(|process| process.group == child.pid).map(|process| process.identity()),
                );
            }
            for process in outermost {
                sys::signal_process(process.pid, signal);
                signalled.insert(process.identity());
            }
        }
        signalled
    }

    fn finish(&mut self) {
        self.children.clear();
        self.sampler.watch(None);
        if let Some(Task::Attempt(attempt)) = self.task.take() {
            let removed = attempt.leftovers.remove(attempt.trainers_done_at.is_some());
            if !removed.is_empty() {
                let names = paceline_model::text::line(&removed.join(", "), 300);
                tracing::info!(
                    "removed {} files that attempt {} left in /dev/shm: {names}",
                    removed.len(),
                    attempt.number
                );
            }
        }
        self.events.push(Event::Reaped);
    }
}

fn has_ancestor_in(parent: u32, candidates: &[&Entry], census: &[Member]) -> bool {
    let parent_of = |pid: &u32| {
        census.iter().find(|member| member.process.pid == *pid).map(|member| member.process.parent)
    };
    std::iter::successors(Some(parent), parent_of)
        .any(|pid| candidates.iter().any(|candidate| candidate.pid == pid))
}

fn list(census: &[Member]) -> String {
    const NAMED: usize = 8;
    let named = census
        .iter()
        .take(NAMED)
        .map(|member| format!("{} (pid {})", member.process.name, member.process.pid));
    let more = census.len().checked_sub(NAMED + 1).map(|more| format!("{} more", more + 1));
    paceline_model::text::line(&named.chain(more).collect::<Vec<_>>().join(", "), 500)
}

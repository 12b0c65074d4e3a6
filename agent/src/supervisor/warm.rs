//! `--warm`: an interpreter parked for each Python process, to take its place at the next start.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use paceline_model::{Process, Usage, Warmth};
use paceline_plan::process::{Plan, ProcessPlan};
use paceline_plan::{handover, python};

use super::hook::News;
use super::{Supervisor, Task};
use crate::sys::{self, Signal, Spawned};

/// Between one look at whether to park another and the next.
const TICK: Duration = Duration::from_millis(500);
/// An attempt is under way this long after its first progress, or failing that after the second.
const AFTER_PROGRESS: Duration = Duration::from_secs(1);
const WITHOUT_PROGRESS: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Pool {
    /// Each process of the latest attempt that has no interpreter yet, with its place in the plan.
    wishes: VecDeque<(usize, ProcessPlan)>,
    parked: Vec<Parked>,
    /// Killed, and not reaped yet.
    discarded: Vec<u32>,
    /// The command has been seen to load the hook. Without it, a parked process would run the script at once.
    pub has_hook: bool,
    /// On a machine that has run nothing yet, an empty script finds that out. With its tag.
    scout: Option<(Spawned, u64)>,
    pub deadline: Option<Instant>,
}

struct Parked {
    place: usize,
    plan: ProcessPlan,
    tag: u64,
    spawned: Spawned,
    orders: OwnedFd,
    warmth: Warmth,
}

fn name(process: &ProcessPlan) -> String {
    format!("{} rank {}", process.role.name(), process.rank)
}

impl Pool {
    /// They belong to no attempt, so no stop waits for them.
    pub(super) fn sessions(&self) -> impl Iterator<Item = u32> {
        self.parked
            .iter()
            .map(|parked| parked.spawned.pid)
            .chain(self.discarded.iter().copied())
            .chain(self.scout.iter().map(|(scout, _)| scout.pid))
    }

    pub(super) fn statuses(
        &self,
        mut usage: impl FnMut(u32) -> Option<Usage>,
    ) -> impl Iterator<Item = Process> {
        self.parked.iter().map(move |Parked { plan, spawned, warmth, .. }| Process {
            role: plan.role.name().into(),
            rank: plan.rank,
            pid: spawned.pid,
            warmth: Some(*warmth),
            usage: usage(spawned.pid).unwrap_or_default(),
            ..Process::default()
        })
    }

    fn take(&mut self, is_it: impl Fn(&Parked) -> bool) -> Option<Parked> {
        self.parked.iter().position(is_it).map(|index| self.parked.remove(index))
    }

    fn discard(&mut self, parked: Parked) {
        sys::signal_group(parked.spawned.pid, Signal::SIGKILL);
        self.discarded.push(parked.spawned.pid);
    }

    pub(super) fn empty(&mut self) {
        (self.wishes, self.deadline) = (VecDeque::new(), None);
        if let Some((scout, _)) = self.scout.take() {
            sys::signal_group(scout.pid, Signal::SIGKILL);
            self.discarded.push(scout.pid);
        }
        std::mem::take(&mut self.parked).into_iter().for_each(|parked| self.discard(parked));
    }

    /// The process that now runs `wanted`, and its tag. `None` calls for a cold start.
    pub(super) fn hand_over(&mut self, place: usize, wanted: &ProcessPlan) -> Option<(Spawned, u64)> {
        let parked = self.take(|parked| parked.place == place)?;
        let sent = handover::orders(&parked.plan, wanted).and_then(|orders| {
            let is_whole = nix::unistd::write(&parked.orders, &orders) == Ok(orders.len());
            is_whole.then_some(()).ok_or_else(|| "its parked interpreter does not take its orders".into())
        });
        if let Err(why) = sent {
            tracing::warn!("{} starts cold: {why}", name(wanted));
            self.discard(parked);
            return None;
        }
        Some((parked.spawned, parked.tag))
    }

    /// Call it once the plan's processes have started.
    pub(super) fn refill_for(&mut self, plan: &Plan, now: Instant) {
        self.empty();
        let processes = plan.processes.iter().cloned().enumerate();
        self.wishes =
            processes.filter(|(_, process)| python::check_warmable(&process.command).is_ok()).collect();
        self.deadline = Some(now + TICK);
    }

    pub(super) fn hear(&mut self, tag: u64, news: &News) {
        match news {
            News::Outermost => self.has_hook |= self.scout.as_ref().is_some_and(|(_, own)| *own == tag),
            News::Parked => self
                .parked
                .iter_mut()
                .filter(|parked| parked.tag == tag)
                .for_each(|parked| parked.warmth = Warmth::Parked),
            News::Cold(why) => {
                let Some(parked) = self.take(|parked| parked.tag == tag) else { return };
                tracing::warn!("{} will start cold, whatever --warm says: {why}", name(&parked.plan));
                // The others of its role would only fail in the same way.
                self.wishes.retain(|(_, wish)| wish.role != parked.plan.role);
                self.discard(parked);
            }
            _ => {}
        }
    }

    pub(super) fn reaped(&mut self, pid: u32) {
        self.scout.take_if(|(scout, _)| scout.pid == pid);
        self.discarded.retain(|discarded| *discarded != pid);
        if let Some(parked) = self.take(|parked| parked.spawned.pid == pid) {
            tracing::warn!(
                "the interpreter that was parked for {} has died, so that will start cold",
                name(&parked.plan)
            );
        }
    }
}

impl Supervisor {
    /// For a machine that stands by.
    pub(crate) fn warm_up(&mut self, plan: &Plan) {
        self.pool.refill_for(plan, Instant::now());
        let Some((_, wish)) = self.pool.wishes.front().cloned() else { return };
        let Some(command) = python::doing_nothing(&wish.command) else {
            self.pool.empty();
            return tracing::warn!(
                "--warm parks nothing before a first attempt here; give the command as `python3 SCRIPT`"
            );
        };
        // The hook reports only once it has made its file for stacks there.
        let _ = std::fs::create_dir_all(&self.folder);
        let config = self.config.clone();
        let (env, tag) = self.environment(&wish, true, config.workload.workdir.as_deref());
        let scout = self.spawner.spawn(&command, &env, config.workload.workdir.as_deref(), None);
        self.pool.scout = scout.ok().map(|scout| (scout, tag));
    }

    /// Parks one at a time, and none while an attempt is starting or stopping.
    pub(super) fn tend_pool(&mut self, now: Instant) {
        if self.pool.deadline.take_if(|deadline| now >= *deadline).is_none() {
            return;
        }
        let first_progress = self.progress.span.get().map(|(first, _)| first + AFTER_PROGRESS);
        let is_starting = matches!(self.task, Some(Task::Attempt(_)))
            && now < first_progress.unwrap_or(self.started + WITHOUT_PROGRESS);
        let is_warming = self.pool.scout.is_some()
            || self.pool.parked.iter().any(|parked| parked.warmth == Warmth::Warming);
        if !is_starting && !is_warming && self.stop.is_none() {
            if !self.pool.has_hook {
                tracing::warn!(
                    "--warm parks nothing, as the command's Python did not load the hook from PYTHONPATH"
                );
                return;
            }
            let Some((place, wish)) = self.pool.wishes.pop_front() else { return };
            if let Err(error) = self.park(place, wish) {
                tracing::warn!("cannot park an interpreter: {error}");
            }
        }
        self.pool.deadline = Some(now + TICK);
    }

    fn park(&mut self, place: usize, plan: ProcessPlan) -> std::io::Result<()> {
        self.hook.as_mut().map(super::Hook::repair).transpose()?;
        let (theirs, orders) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&orders, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let config = self.config.clone();
        let workdir = config.workload.workdir.as_deref();
        let (mut env, tag) = self.environment(&plan, true, workdir);
        env.set("PACELINE_HOOK_PARK", format!("{} {}", theirs.as_raw_fd(), config.warm.join(",")));
        let spawned = self.spawner.spawn(&plan.command, &env, workdir, Some(theirs))?;
        self.pool.parked.push(Parked { place, plan, tag, spawned, orders, warmth: Warmth::Warming });
        self.tell_sampler();
        Ok(())
    }
}

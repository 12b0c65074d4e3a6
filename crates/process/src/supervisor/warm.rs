//! `--warm`: an interpreter parked for each Python process, to take its place at the next start.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use paceline_model::{Process, Warmth, text};
use paceline_plan::process::{Plan, ProcessPlan};
use paceline_plan::warm::{self, Warm};
use paceline_plan::{handover, python};

use super::hook::News;
use super::{Supervisor, Waiting};
use crate::host;
use crate::host::cgroup::Cgroup;
use crate::host::processes::Entry;
use crate::python::news;
use crate::sys::{self, Signal, Spawned};

/// Between one look at whether to park another and the next.
const TICK: Duration = Duration::from_millis(500);
/// An attempt is under way this long after its first progress, or failing that after the second.
const AFTER_PROGRESS: Duration = Duration::from_secs(1);
const WITHOUT_PROGRESS: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Pool {
    /// Each process of the latest attempt that has no interpreter yet, with its index in the plan.
    wanted: VecDeque<(usize, ProcessPlan)>,
    parked: Vec<Parked>,
    /// Those that this attempt runs in, by their tags. Each may leave a successor.
    used: Vec<(u64, usize, ProcessPlan)>,
    /// The processes of the latest attempt.
    running: Vec<ProcessPlan>,
    /// Some server may have kept its shared memory for the next attempt.
    has_kept_memory: bool,
    /// Killed, and not reaped yet.
    discarded: Vec<u32>,
    /// The command has been seen to load the hook. Without it, a parked process would run the script at once.
    has_hook: bool,
    /// On a machine that has run nothing yet, an empty script finds that out. With its tag.
    hook_test: Option<(Spawned, u64)>,
    pub deadline: Option<Instant>,
}

struct Parked {
    index: usize,
    plan: ProcessPlan,
    tag: u64,
    /// That of the interpreter of which it is a copy.
    origin: Option<u64>,
    spawned: Spawned,
    orders: OwnedFd,
    warmth: Warmth,
    /// It is a copy of a running server, and shares all its memory with that.
    is_loaded: bool,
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
            .chain(self.hook_test.iter().map(|(test, _)| test.pid))
    }

    pub(super) fn statuses(&self) -> impl Iterator<Item = Process> {
        self.parked.iter().map(|Parked { plan, spawned, warmth, .. }| Process {
            role: plan.role.name().into(),
            rank: plan.rank,
            pid: spawned.pid,
            warmth: Some(*warmth),
            ..Process::default()
        })
    }

    fn take(&mut self, is_it: impl Fn(&Parked) -> bool) -> Option<Parked> {
        self.parked.iter().position(is_it).map(|index| self.parked.remove(index))
    }

    fn discard(&mut self, spawned: Spawned) {
        sys::signal_group(spawned.pid, Signal::SIGKILL);
        self.discarded.push(spawned.pid);
    }

    pub(super) fn empty(&mut self) {
        (self.wanted, self.deadline) = (VecDeque::new(), None);
        self.hook_test.take().into_iter().for_each(|(test, _)| self.discard(test));
        std::mem::take(&mut self.parked).into_iter().for_each(|parked| self.discard(parked.spawned));
    }

    /// For the agent's exit.
    pub(super) fn close(&mut self) {
        self.empty();
        if std::mem::take(&mut self.has_kept_memory) {
            host::shm::remove_kept();
        }
    }

    /// Ends those that take memory of their own.
    fn make_room(&mut self) {
        let loaded = Vec::from_iter(self.parked.extract_if(.., |parked| parked.is_loaded));
        self.empty();
        self.parked = loaded;
    }

    /// Nothing for a first attempt, or with no `--warm`.
    pub(super) fn news_of_start(&self, plan: &Plan) -> Option<String> {
        let warming = self.parked.iter().filter(|parked| parked.warmth == Warmth::Warming).count();
        let (ready, all) = (self.parked.len() - warming, text::counted(plan.processes.len() as u64, "rank"));
        let rest = if warming > 0 {
            format!(", and {warming} must first finish the imports")
        } else {
            String::new()
        };
        let kept =
            if self.parked.iter().any(|it| it.is_loaded) { "; the partition is still loaded" } else { "" };
        (!self.parked.is_empty() || !self.wanted.is_empty()).then(|| {
            format!("warm start: {ready} of this machine's {all} had an interpreter ready{rest}{kept}")
        })
    }

    /// The process that now runs `wanted`, and its tag. `None` calls for a cold start.
    pub(super) fn hand_over(&mut self, index: usize, wanted: &ProcessPlan) -> Option<(Spawned, u64)> {
        let parked = self.take(|parked| parked.index == index)?;
        let sent = handover::orders(&parked.plan, wanted).and_then(|orders| {
            let is_whole = nix::unistd::write(&parked.orders, &orders) == Ok(orders.len());
            is_whole.then_some(()).ok_or_else(|| "its parked interpreter does not respond".into())
        });
        if let Err(why) = sent {
            tracing::warn!("{} starts cold: {why}", name(wanted));
            self.discard(parked.spawned);
            return None;
        }
        self.used.retain(|(_, its, _)| *its != index);
        self.used.push((parked.tag, index, parked.plan));
        Some((parked.spawned, parked.tag))
    }

    /// The index and the plan that the copy of a parked interpreter is for, if one is still wanted.
    fn place_of_copy(&mut self, origin: u64) -> Option<(usize, ProcessPlan)> {
        let (_, index, plan) = self.used.extract_if(.., |(tag, ..)| *tag == origin).next()?;
        self.wanted.iter().any(|(wanted, _)| *wanted == index).then_some((index, plan))
    }

    /// Call it once the plan's processes have started.
    pub(super) fn follow(&mut self, plan: &Plan, now: Instant) {
        self.running = plan.processes.clone();
        self.has_kept_memory |= plan.processes.iter().any(|process| process.port.is_some());
        self.refill_for(plan, now);
    }

    fn refill_for(&mut self, plan: &Plan, now: Instant) {
        self.empty();
        let processes = plan.processes.iter().cloned().enumerate();
        self.wanted =
            processes.filter(|(_, process)| python::check_warmable(&process.command).is_ok()).collect();
        self.deadline = Some(now + TICK);
    }

    fn hear(&mut self, tag: u64, news: &News) {
        match news {
            News::Started { .. } => {
                self.has_hook |= self.hook_test.as_ref().is_some_and(|(_, own)| *own == tag)
            }
            News::Parked => self
                .parked
                .iter_mut()
                .filter(|parked| parked.tag == tag)
                .for_each(|parked| parked.warmth = Warmth::Parked),
            News::Cold(why) => {
                // The script has done something new, so a copy would not do either.
                if let Some(copy) = self.take(|parked| parked.origin == Some(tag)) {
                    self.wanted.push_back((copy.index, copy.plan));
                    self.discard(copy.spawned);
                }
                self.used.retain(|(its, ..)| *its != tag);
                let Some(parked) = self.take(|parked| parked.tag == tag) else { return };
                tracing::warn!("{} will start cold, whatever --warm says: {why}", name(&parked.plan));
                // The others of its role would only fail in the same way.
                self.wanted.retain(|(_, process)| process.role != parked.plan.role);
                self.discard(parked.spawned);
            }
            _ => {}
        }
    }

    pub(super) fn reaped(&mut self, pid: u32) {
        self.hook_test.take_if(|(test, _)| test.pid == pid);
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
    pub(super) fn hear_of_parking(&mut self, tag: u64, pid: u32, news: &News) {
        self.pool.hear(tag, news);
        let child = self.children.iter().find(|child| child.tag == tag);
        let is_the_command =
            child.is_some_and(|child| child.pid == pid || Path::new(&child.program).ends_with("uv"));
        self.pool.has_hook |= is_the_command && matches!(news, News::Started { .. });
        if let &News::Succeeds { orders, is_loaded } = news {
            let place = if is_loaded { self.place_of_server(tag) } else { self.pool.place_of_copy(tag) };
            // One that gets no answer exits.
            let _ = place.and_then(|place| self.adopt(tag, pid, orders, place, is_loaded));
        }
    }

    /// Its index, and its plan.
    fn place_of_server(&self, tag: u64) -> Option<(usize, ProcessPlan)> {
        let index = self.attempt().and(self.children.iter().position(|child| child.tag == tag))?;
        let plan = self.pool.running.get(index)?;
        let is_warmable = python::check_warmable(&plan.command)
            .inspect_err(|why| tracing::warn!("a restart will load the partition again, as {why}"));
        is_warmable.ok().map(|()| (index, plan.clone()))
    }

    fn adopt(
        &mut self,
        origin: u64,
        pid: u32,
        orders: u32,
        (index, plan): (usize, ProcessPlan),
        is_loaded: bool,
    ) -> Option<()> {
        Entry::read(pid).filter(|it| it.parent == std::process::id() && it.session == pid)?;
        let (spawned, orders) = Spawned::adopt(pid, orders).ok()?;
        self.spawned += 1;
        nix::unistd::write(&orders, &self.spawned.to_be_bytes()).ok()?;
        self.pool.wanted.retain(|(wanted, _)| *wanted != index);
        self.pool
            .take(|parked| parked.index == index)
            .into_iter()
            .for_each(|it| self.pool.discard(it.spawned));
        let (tag, origin, warmth) = (self.spawned, Some(origin), Warmth::Warming);
        self.pool.parked.push(Parked { index, plan, tag, origin, spawned, orders, warmth, is_loaded });
        Some(())
    }

    /// The pod's if it has a limit, and else the host's.
    pub(super) fn memory(&self) -> Option<paceline_model::Memory> {
        self.cgroup.as_ref().and_then(Cgroup::memory).filter(|it| it.limit.is_some()).or_else(host::memory)
    }

    /// Why `--warm auto` is to keep no interpreter, if it is not.
    fn lack_of_room(&self, wants_more: bool) -> Option<String> {
        let memory = self.memory()?;
        let trainers = if wants_more { self.descendants() } else { Vec::new() };
        let largest = trainers.iter().map(|one| one.process.resident_bytes).max().unwrap_or(0);
        let (used, limit) = (text::bytes(memory.used), text::bytes(memory.limit?));
        (!warm::has_room(memory, largest)).then(|| format!("{used} of {limit} of memory are in use"))
    }

    pub fn has_seen_the_hook(&self) -> bool {
        self.pool.has_hook
    }

    /// For a machine that stands by.
    pub fn warm_up(&mut self, plan: &Plan) {
        self.pool.refill_for(plan, Instant::now());
        self.write_files_for(Waiting::HookTest);
    }

    pub(super) fn test_hook(&mut self) {
        let Some((_, process)) = self.pool.wanted.front().cloned() else { return };
        let Some(command) = python::doing_nothing(&process.command) else {
            self.pool.empty();
            return tracing::warn!(
                "--warm imports nothing before a first attempt here; give the command as `python3 SCRIPT`"
            );
        };
        self.pool.hook_test = self.spawn(&ProcessPlan { command, ..process }, false, None).ok();
    }

    /// Parks one at a time, and none while an attempt is starting or stopping.
    pub(super) fn tend_pool(&mut self, now: Instant) {
        if self.pool.deadline.take_if(|deadline| now >= *deadline).is_none() {
            return;
        }
        let is_auto = self.config.warm == Some(Warm::Auto);
        let under_way =
            self.first_progress().map_or(self.started + WITHOUT_PROGRESS, |first| first + AFTER_PROGRESS);
        let is_starting = self.writing.is_some() || (self.attempt().is_some() && now < under_way);
        let is_warming = self.pool.hook_test.is_some()
            || self.pool.parked.iter().any(|parked| parked.warmth == Warmth::Warming);
        let is_idle = !is_starting && !is_warming && self.stop.is_none();
        if is_idle {
            if !self.pool.has_hook {
                return tracing::warn!(
                    "--warm imports nothing, as the command's Python did not load the hook from PYTHONPATH"
                );
            }
            if self.pool.wanted.is_empty() && !is_auto {
                return;
            }
        }
        let wants_more = is_idle && !self.pool.wanted.is_empty();
        let holds_memory = wants_more || self.pool.parked.iter().any(|parked| !parked.is_loaded);
        if let Some(why) = (is_auto && holds_memory).then(|| self.lack_of_room(wants_more)).flatten() {
            self.pool.make_room();
            self.features.set(news::RESTART_WARM, Some(&why));
            return tracing::warn!(
                "--warm auto imports nothing in this attempt, so a restart will be cold: {why}"
            );
        }
        if wants_more {
            self.write_files_for(Waiting::Interpreter);
        }
        self.pool.deadline = Some(now + TICK);
    }

    pub(super) fn park_next(&mut self) {
        let Some((index, plan)) = self.pool.wanted.pop_front() else { return };
        let mut park = || {
            let (theirs, orders) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
            fcntl(&orders, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            self.spawn(&plan, false, Some(theirs)).map(|spawned| (spawned, orders))
        };
        let ((spawned, tag), orders) = match park() {
            Ok(parked) => parked,
            Err(error) => return tracing::warn!("cannot park an interpreter: {error}"),
        };
        let warmth = Warmth::Warming;
        self.pool.parked.push(Parked {
            index,
            plan,
            tag,
            origin: None,
            spawned,
            orders,
            warmth,
            is_loaded: false,
        });
    }
}

//! Takes this machine's readings on a thread of its own. A report has the latest, and waits for none.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use paceline_model::{Memory, Samples, Usage, samples};

use super::census::{self, Member};
use crate::host::cgroup::{Cgroup, Periods};
use crate::host::{network, processes, shm};

#[derive(Clone, Default)]
pub(super) struct Sampled {
    pub memory: Option<Memory>,
    pub shm: Option<Memory>,
    pub throttled: Option<u32>,
    /// By the pid of each of our children.
    pub usage: HashMap<u32, Usage>,
}

/// An attempt's processes.
#[derive(Clone)]
pub(super) struct Subjects {
    /// Each child's pid, and the port that it should listen on.
    pub children: Vec<(u32, Option<u16>)>,
    pub leftovers: Arc<shm::Leftovers>,
}

#[derive(Default)]
struct Shared {
    subjects: Option<Subjects>,
    readings: Sampled,
}

pub(super) struct Sampler(Arc<Mutex<Shared>>);

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sampler {
    pub(super) fn start(interval: Duration, cgroup: Option<Cgroup>) -> std::io::Result<Self> {
        let mut meter = Meter {
            cgroup,
            periods: None,
            ticks: HashMap::new(),
            blocked: HashSet::new(),
            at: Instant::now(),
        };
        let shared = Arc::new(Mutex::new(Shared { subjects: None, readings: meter.read(None) }));
        let theirs = Arc::downgrade(&shared);
        std::thread::Builder::new()
            .name("health".into())
            .spawn(move || meter.keep_reading(&theirs, interval))?;
        Ok(Self(shared))
    }

    pub(super) fn watch(&self, subjects: Option<Subjects>) {
        lock(&self.0).subjects = subjects;
    }

    pub(super) fn readings(&self) -> Sampled {
        lock(&self.0).readings.clone()
    }
}

/// Keeps the last counts, since rates are differences.
struct Meter {
    cgroup: Option<Cgroup>,
    periods: Option<Periods>,
    /// By child.
    ticks: HashMap<u32, u64>,
    /// Each process that was in uninterruptible sleep, with its CPU time.
    blocked: HashSet<(u32, u64)>,
    at: Instant,
}

impl Meter {
    fn keep_reading(&mut self, shared: &Weak<Mutex<Shared>>, interval: Duration) {
        while let Some(shared) = shared.upgrade() {
            std::thread::sleep(interval);
            let subjects = lock(&shared).subjects.clone();
            let readings = self.read(subjects.as_ref());
            lock(&shared).readings = readings;
            // Last, as it reads memory maps, which a process that is stuck can hold locked.
            if let Some(Subjects { children, leftovers }) =
                subjects.filter(|subjects| subjects.leftovers.has_unknown_files())
            {
                leftovers.observe(members(&children).iter().map(|member| member.process.pid).collect());
            }
        }
    }

    fn read(&mut self, subjects: Option<&Subjects>) -> Sampled {
        let periods = self.cgroup.as_ref().and_then(Cgroup::periods);
        let before = std::mem::replace(&mut self.periods, periods);
        Sampled {
            memory: self.cgroup.as_ref().and_then(Cgroup::memory),
            shm: shm::space()
                .map(|space| Memory { used: space.size.saturating_sub(space.free), limit: Some(space.size) }),
            throttled: periods.zip(before).and_then(|(now, before)| now.throttled_since(before)),
            usage: self.usage(subjects.map_or(&[], |subjects| &subjects.children)),
        }
    }

    fn usage(&mut self, children: &[(u32, Option<u16>)]) -> HashMap<u32, Usage> {
        let elapsed = std::mem::replace(&mut self.at, Instant::now()).elapsed();
        let (members, earlier_ticks) = (members(children), std::mem::take(&mut self.ticks));
        let sleeping = members.iter().map(|member| &member.process).filter(|process| process.state == 'D');
        let was_blocked = std::mem::replace(
            &mut self.blocked,
            sleeping.map(|process| (process.pid, process.ticks)).collect(),
        );
        let listening =
            children.iter().any(|(_, port)| port.is_some()).then(network::listening_ports).flatten();
        let usage = |(index, &(pid, port)): (usize, &(u32, Option<u16>))| {
            let family = || {
                members.iter().filter(move |member| member.owner == Some(index)).map(|member| &member.process)
            };
            let ticks = family().map(|process| process.ticks).sum();
            self.ticks.insert(pid, ticks);
            // Any read of a disk is uninterruptible for a moment.
            let condition = family().find_map(|process| match process.state {
                'T' | 't' => Some("stopped"),
                'D' if was_blocked.contains(&(process.pid, process.ticks)) => Some("stuck in the kernel"),
                _ => None,
            });
            let usage = Usage {
                samples: Samples::default()
                    .with(
                        samples::CPU,
                        earlier_ticks.get(&pid).map(|earlier| {
                            f64::from(processes::millicores(ticks.saturating_sub(*earlier), elapsed)) / 1000.0
                        }),
                    )
                    .with(
                        samples::RESIDENT,
                        family()
                            .map(processes::Entry::resident_bytes)
                            .reduce(u64::saturating_add)
                            .map(|bytes| bytes as f64),
                    ),
                listening: port.zip(listening.as_ref()).map(|(port, listening)| listening.contains(&port)),
                condition: condition.map(String::from),
            };
            (pid, usage)
        };
        children.iter().enumerate().map(usage).collect()
    }
}

/// The processes that came from these children.
fn members(children: &[(u32, Option<u16>)]) -> Vec<Member> {
    let pids: Vec<_> = children.iter().map(|(pid, _)| *pid).collect();
    let descendants = if pids.is_empty() { Vec::new() } else { processes::descendants() };
    census::attribute(descendants, &pids, &HashSet::new())
        .into_iter()
        .filter(|member| member.owner.is_some())
        .collect()
}

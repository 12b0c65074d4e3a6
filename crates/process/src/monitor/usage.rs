//! Each rank's CPU and memory, whether it listens, and why it cannot run.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use paceline_model::samples::{CPU, RESIDENT};
use paceline_model::{Samples, Usage};

use super::{Found, Monitor, Scene};
use crate::host::network;

/// The counts of one reading, since rates are differences.
#[derive(Default)]
struct Counts {
    /// By child: its family's CPU time, and when that was read.
    ticks: HashMap<u32, (u64, Instant)>,
    /// Each process that was in uninterruptible sleep, with its CPU time.
    blocked: HashSet<(u32, u64)>,
}

pub(super) fn monitor() -> Monitor {
    let mut counts = Counts::default();
    Monitor::new(&[CPU, RESIDENT], move |_, scene| Found { ranks: counts.read(scene), ..Found::default() })
}

impl Counts {
    fn read(&mut self, scene: &Scene) -> HashMap<u32, Usage> {
        let (earlier, now) = (std::mem::take(self), Instant::now());
        let ports =
            HashMap::<_, _>::from_iter(scene.ranks.iter().filter_map(|rank| Some((rank.pid, rank.port?))));
        let listening = ports.keys().next().and_then(|_| network::listening_ports());
        let usage = |child| {
            let family = scene.family(child);
            let ticks: u64 = family.iter().map(|process| process.ticks).sum();
            self.ticks.insert(child, (ticks, now));
            self.blocked.extend(family.iter().filter(|one| one.state == 'D').map(|one| (one.pid, one.ticks)));
            let cores = earlier.ticks.get(&child).map(|&(before, at)| {
                let seconds = ticks.saturating_sub(before) as f64 / procfs::ticks_per_second() as f64;
                (1000.0 * seconds / (now - at).as_secs_f64()).floor() / 1000.0
            });
            let resident =
                family.iter().map(|process| process.resident_bytes as f64).reduce(|sum, more| sum + more);
            // Any read of a disk is uninterruptible for a moment.
            let condition = family.iter().find_map(|process| match process.state {
                'T' | 't' => Some("stopped"),
                'D' if earlier.blocked.contains(&(process.pid, process.ticks)) => Some("stuck in the kernel"),
                _ => None,
            });
            let usage = Usage {
                samples: Samples::default().with(CPU, cores).with(RESIDENT, resident),
                listening: ports.get(&child).zip(listening.as_ref()).map(|(port, all)| all.contains(port)),
                condition: condition.map(String::from),
            };
            (child, usage)
        };
        scene.children().map(usage).collect()
    }
}

//! Whether a rank has done any work between two looks. In doubt, it has.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use procfs::FromRead;
use procfs::net::InterfaceDeviceStatus;
use procfs::process::Io;

use super::subjects::Subject;
use crate::host::processes::Entry;

const SHORTEST_MEASURED: Duration = Duration::from_secs(5);
/// A waiting process's other threads, and the agents' own talk, stay below these.
const BUSY_CORES: f64 = 0.05;
const BUSY_BYTES_A_SECOND: f64 = 4096.0;
const BUSY_NETWORK_BYTES_A_SECOND: f64 = 65_536.0;

/// As of the end of the last look, so that the work of answering is left out.
#[derive(Default)]
pub(super) struct Idleness {
    at: Option<Instant>,
    network_bytes: Option<u64>,
    /// By pid: CPU time, bytes read and written, and bytes written alone.
    counts: HashMap<u32, (u64, u64, u64)>,
}

fn counts(pid: u32) -> Option<(u64, u64, u64)> {
    let io = Io::from_file(format!("/proc/{pid}/io")).ok()?;
    Some((Entry::read(pid)?.ticks, io.rchar + io.wchar + io.read_bytes, io.wchar))
}

/// What a socket receives is not counted for its process.
fn network_bytes() -> Option<u64> {
    let interfaces = InterfaceDeviceStatus::from_file("/proc/net/dev").ok()?.0.into_values();
    Some(interfaces.filter(|it| it.name != "lo").map(|it| it.recv_bytes + it.sent_bytes).sum())
}

pub(super) struct Work {
    /// It has made no progress, and has used no disk or network.
    pub is_quiet: bool,
    pub uses_cpu: bool,
    pub has_written: bool,
}

impl Idleness {
    pub(super) fn since_last_look(&self, subjects: &[Subject]) -> Vec<Work> {
        let measured = self.at.filter(|at| at.elapsed() >= SHORTEST_MEASURED);
        let rate = |count: u64| count as f64 / measured.map_or(0.0, |at| at.elapsed().as_secs_f64());
        let traffic = network_bytes().zip(self.network_bytes).map(|(now, before)| now.saturating_sub(before));
        let is_quiet =
            measured.is_some() && traffic.is_some_and(|bytes| rate(bytes) < BUSY_NETWORK_BYTES_A_SECOND);
        let work = |process: &&Entry| {
            let (now, before) = (counts(process.pid)?, self.counts.get(&process.pid)?);
            (process.state != 'D').then(|| (now.0.saturating_sub(before.0), now.1.saturating_sub(before.1)))
        };
        let has_written = |process: &&Entry| {
            counts(process.pid)
                .zip(self.counts.get(&process.pid))
                .is_some_and(|(now, before)| now.2 > before.2)
        };
        let of_subject = |subject: &Subject| {
            let all = Vec::from_iter(subject.family.iter().filter(|process| !process.is_exiting).map(work));
            let (ticks, bytes) =
                all.iter().flatten().fold((0, 0), |sum, more| (sum.0 + more.0, sum.1 + more.1));
            Work {
                is_quiet: is_quiet
                    && all.iter().all(Option::is_some)
                    && rate(bytes) < BUSY_BYTES_A_SECOND
                    && subject.progress.and_then(|progress| progress.last()) < measured,
                uses_cpu: rate(ticks) >= BUSY_CORES * procfs::ticks_per_second() as f64,
                has_written: subject.family.iter().any(has_written),
            }
        };
        subjects.iter().map(of_subject).collect()
    }

    pub(super) fn note_end_of_look(&mut self, subjects: &[Subject]) {
        let pids = subjects.iter().flat_map(|subject| &subject.family).map(|process| process.pid);
        let counts = pids.filter_map(|pid| Some((pid, counts(pid)?))).collect();
        *self = Self { at: Some(Instant::now()), network_bytes: network_bytes(), counts };
    }
}

//! The numbers that one Python process keeps in shared memory. The hook's protocol.py has the layout.
//!
//! The script can write anything there, so every number is checked.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use paceline_model::{Group, Steps, Timing, limits};
use parking_lot::Mutex;
use procfs::FromRead;
use procfs::process::{Io, Schedstat, Stat};

use super::Stepped;
use crate::host::processes::Entry;
use crate::host::shm;
pub(super) use crate::python::Slot;

const BYTES: usize = 8192;
const GROUPS: usize = Slot::Groups as usize;
const PARTS: usize = 4;
const TIMINGS_KEPT: usize = (GROUPS - Slot::Timings as usize) / PARTS;
/// Fewer steps than this have no quartiles to speak of.
const LEAST_TIMINGS: usize = 8;

pub(crate) struct Page {
    file: File,
    pub pid: u32,
    started: Option<u64>,
    counted: Mutex<Counted>,
}

/// What the kernel counts of the main thread: its waits for a CPU, its page faults, and its writes.
type Delays = (Duration, u64, u64);

/// The steps made and the delays, as of one reading, and the delays in each step before it.
#[derive(Default)]
struct Counted {
    made: u64,
    total: Delays,
    each: Delays,
}

pub(crate) struct Reading {
    numbers: Vec<f64>,
    /// One moment, on our clock and in the page's seconds.
    now: (Instant, f64),
}

impl Page {
    /// Removes its name, so that nothing is left when both ends have gone.
    pub(crate) fn open(name: &str, pid: u32) -> io::Result<Self> {
        let is_ours =
            name.strip_prefix("paceline-page-").is_some_and(|id| id.bytes().all(|it| it.is_ascii_hexdigit()));
        let path = is_ours.then(|| Path::new(shm::FOLDER).join(name)).ok_or(io::ErrorKind::InvalidInput)?;
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(&path)?;
        fs::remove_file(path)?;
        Ok(Self {
            file,
            pid,
            started: Entry::read(pid).map(|process| process.started),
            counted: Mutex::default(),
        })
    }

    /// While it lives.
    pub(crate) fn process(&self) -> Option<Entry> {
        Entry::read(self.pid).filter(|process| Some(process.started) == self.started && !process.is_exiting)
    }

    /// Has the hook's thread write an answer with this number.
    pub(crate) fn ask(&self, request: u32) {
        self.set(Slot::Request, request.into());
    }

    pub(crate) fn set(&self, slot: Slot, number: f64) {
        let _ = self.file.write_at(&number.to_ne_bytes(), 8 * slot as u64);
    }

    pub(crate) fn set_moment(&self, slot: Slot, at: Instant) {
        let now = Instant::now();
        self.set(slot, clock() + (at - now).as_secs_f64() - (now - at).as_secs_f64());
    }

    pub(crate) fn read(&self) -> Reading {
        let mut bytes = [0; BYTES];
        let _ = self.file.read_at(&mut bytes, 0);
        let numbers = bytes.as_chunks().0.iter().map(|number| f64::from_ne_bytes(*number)).collect();
        Reading { numbers, now: (Instant::now(), clock()) }
    }

    /// Only for a rank that is in a group, since others need not keep pace with anybody.
    pub(super) fn timing(&self, reading: &Reading) -> Option<Timing> {
        let (own, made) = (reading.times(1), reading.count(Slot::StepsMade));
        let is_in_step =
            own.len() >= LEAST_TIMINGS && reading.is_set(Slot::GroupCount) && !reading.is_final();
        let (rank, total) = (reading.rank().filter(|_| is_in_step)?, self.delays()?);
        let mut counted = self.counted.lock();
        let steps = made.abs_diff(counted.made);
        if steps >= LEAST_TIMINGS as u64 {
            let wait = total.0.saturating_sub(counted.total.0).div_f64(steps as f64);
            let (faults, writes) =
                (total.1.saturating_sub(counted.total.1), total.2.saturating_sub(counted.total.2));
            *counted = Counted {
                made,
                total,
                each: (wait, faults / steps, writes.saturating_add(steps / 2) / steps),
            };
        }
        let on_gpu = Some(reading.gpu_times()).filter(|times| times.len() >= LEAST_TIMINGS);
        let (is_timed_on_gpu, own) = (on_gpu.is_some(), on_gpu.unwrap_or(own));
        Some(Timing {
            rank,
            lower_quartile: quartile(&own, 1)?,
            median: quartile(&own, 2)?,
            upper_quartile: quartile(&own, 3)?,
            data: quartile(&reading.times(2), 2)?,
            cpu_wait: counted.each.0,
            page_faults: counted.each.1.try_into().unwrap_or(u32::MAX),
            writes: counted.each.2 > 0,
            between_steps: quartile(&reading.times(3), 2)?,
            is_on_gpu: reading.is_set(Slot::IsOnGpu),
            is_timed_on_gpu,
        })
    }

    /// Not every kernel counts the waits.
    fn delays(&self) -> Option<Delays> {
        let thread = format!("/proc/{0}/task/{0}", self.process()?.pid);
        let wait = Schedstat::from_file(format!("{thread}/schedstat")).map_or(0, |stat| stat.run_delay);
        Some((
            Duration::from_nanos(wait),
            Stat::from_file(format!("{thread}/stat")).map_or(0, |stat| stat.minflt),
            Io::from_file(format!("{thread}/io")).map_or(0, |io| io.syscw),
        ))
    }
}

/// As Python's `time.monotonic`.
fn clock() -> f64 {
    ClockId::CLOCK_MONOTONIC.now().map_or(0.0, |now| Duration::from(now).as_secs_f64())
}

fn sorted<'a>(seconds: impl Iterator<Item = &'a f64>) -> Vec<Duration> {
    let mut times = Vec::from_iter(seconds.map(|seconds| duration(*seconds)));
    times.sort_unstable();
    times
}

fn quartile(sorted: &[Duration], which: usize) -> Option<Duration> {
    sorted.get(sorted.len().checked_sub(1)? * which / 4).copied()
}

pub(super) fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default().min(limits::DURATION)
}

impl Reading {
    pub(super) fn number(&self, slot: Slot) -> f64 {
        self.numbers.get(slot as usize).copied().unwrap_or_default()
    }

    pub(super) fn count(&self, slot: Slot) -> u64 {
        self.number(slot) as u64
    }

    pub(crate) fn is_set(&self, slot: Slot) -> bool {
        self.number(slot) > 0.0
    }

    pub(super) fn moment(&self, slot: Slot) -> Option<Instant> {
        self.now.0.checked_sub(duration(self.now.1 - self.number(slot))).filter(|_| self.is_set(slot))
    }

    /// Sorted: the last steps' whole times, the rank's own parts of them, its waits for data, or the time before their work.
    fn times(&self, part: usize) -> Vec<Duration> {
        let filled = self.count(Slot::StepsMade).saturating_sub(1).min(TIMINGS_KEPT as u64) as usize;
        let numbers = self.numbers.iter().skip(Slot::Timings as usize + part).step_by(PARTS).take(filled);
        sorted(numbers)
    }

    /// Sorted: the GPU's own work in some of the last steps.
    fn gpu_times(&self) -> Vec<Duration> {
        let numbers = self.numbers.get(Slot::GpuTimings as usize..Slot::Timings as usize).unwrap_or_default();
        sorted(numbers.iter().filter(|seconds| **seconds > 0.0))
    }

    /// Which save it is in the midst of.
    pub(crate) fn save_under_way(&self) -> Option<u64> {
        (self.number(Slot::SavingUntil) > self.now.1).then(|| self.count(Slot::Save))
    }

    /// In the world that it has joined.
    pub(crate) fn rank(&self) -> Option<u32> {
        (self.number(Slot::Rank) >= 0.0).then(|| self.number(Slot::Rank) as u32)
    }

    /// It has left its groups, so its counters will not move.
    pub(crate) fn is_final(&self) -> bool {
        self.is_set(Slot::IsFinal)
    }

    /// With only their counters.
    pub(crate) fn groups(&self) -> Vec<Group> {
        let (triples, _) = self.numbers.get(GROUPS..).unwrap_or_default().as_chunks();
        let group = |&[id, size, entered]: &[f64; 3]| Group {
            id: id as u64,
            size: size as u32,
            entered: entered as u64,
            ..Group::default()
        };
        triples.iter().take(limits::GROUPS.min(self.count(Slot::GroupCount) as usize)).map(group).collect()
    }

    pub(crate) fn expects_steps(&self) -> bool {
        self.is_set(Slot::ExpectsSteps)
    }

    pub(super) fn bad_loss_step(&self) -> Option<u64> {
        self.is_set(Slot::BadLossStep).then(|| self.count(Slot::BadLossStep))
    }

    /// Its last step, or batch of an evaluation.
    pub(super) fn progressed_at(&self) -> Option<Instant> {
        self.moment(Slot::StepAt).max(self.moment(Slot::EvaluatedAt))
    }

    /// The same, or any batch or collective.
    pub(super) fn active_at(&self) -> Option<Instant> {
        self.progressed_at().max(self.moment(Slot::ActiveAt))
    }

    pub(super) fn stepped(&self) -> Option<Stepped> {
        let steps = self.is_set(Slot::StepsMade).then(|| Steps {
            first: self.count(Slot::FirstStep),
            latest: self.count(Slot::Step),
            total: self.is_set(Slot::TotalSteps).then(|| self.count(Slot::TotalSteps)),
            is_relative: self.is_set(Slot::IsRelative),
            time: quartile(&self.times(0), 2),
            ..Steps::default()
        })?;
        Some(Stepped {
            steps,
            first_at: self.moment(Slot::FirstStepAt)?,
            latest_at: self.moment(Slot::StepAt)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_content_can_cause_a_panic_or_a_moment_in_the_future() {
        let mut rng = fastrand::Rng::with_seed(3);
        let odd = [f64::NAN, f64::INFINITY, f64::MIN, f64::MAX, -1.0, 0.0, 1.0, 70.0, 1e18];
        let page = Page {
            file: tempfile::tempfile().unwrap(),
            pid: 1,
            started: Entry::read(1).map(|it| it.started),
            counted: Mutex::default(),
        };
        for _ in 0..500 {
            let bytes = (0..BYTES / 8).flat_map(|_| rng.choice(odd).unwrap().to_ne_bytes());
            page.file.write_at(&Vec::from_iter(bytes), 0).unwrap();
            let reading = page.read();
            let _ = (page.timing(&reading), reading.stepped(), super::super::save_requests::times(&reading));
            assert!(reading.active_at() <= Some(Instant::now()) && reading.groups().len() <= BYTES / 24);
        }
    }

    #[test]
    fn no_other_file_is_opened_or_removed() {
        for name in ["../etc/passwd", "torch_1_2", "paceline-page-/../x"] {
            assert_eq!(Page::open(name, 1).err().unwrap().kind(), io::ErrorKind::InvalidInput);
        }
    }
}

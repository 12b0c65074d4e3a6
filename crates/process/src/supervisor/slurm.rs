//! Slurm sends its signals to every process of a step, and not only to the agent.
//!
//! So the trainers get no second one from us. The hook keeps it from a loader's workers, and from ranks that will save
//! on a call, until [`MEANT`] says that it is to take effect. That end is in deferred_sigterm.py.

use std::time::{Duration, Instant};

use super::Supervisor;
use crate::host::family::Descendant;
use crate::host::processes::Entry;
use crate::sys::{self, Exit, Signal};

/// Any process that has no use for it ignores it.
const MEANT: Signal = Signal::SIGURG;
/// Another machine may tell of Slurm's signal before it comes here.
const REACHES_ALL_WITHIN: Duration = Duration::from_secs(1);

impl Supervisor {
    pub(super) fn is_under_slurm(&self) -> bool {
        self.config.workload.env.get("SLURM_PROCID").is_some()
    }

    /// Call it when the agent gets SIGTERM.
    pub fn terminated(&mut self) {
        self.has_slurm_signalled |= self.is_from_slurm(Signal::SIGTERM);
        self.advance_stop(Instant::now());
    }

    pub(super) fn is_from_slurm(&self, signal: Signal) -> bool {
        self.config.workload.env.get("SLURM_STEP_NUM_TASKS").is_some()
            && Entry::read(sys::sender_of(signal)).is_some_and(|sender| sender.name == "slurmstepd")
    }

    /// Until when a stop that lets the trainers save waits for Slurm's signal.
    pub(super) fn slurms_signal_deadline(&self, began: Instant) -> Option<Instant> {
        (self.is_under_slurm() && !self.has_slurm_signalled).then(|| began + REACHES_ALL_WITHIN)
    }

    pub(super) fn have_trainers_had_stop_signal(&self) -> bool {
        self.has_slurm_signalled && self.config.stop_signal == Signal::SIGTERM
    }

    /// As a wrapping shell does, whose Python may yet save.
    pub(super) fn died_of_slurms_signal(&self, exit: Exit) -> bool {
        self.has_slurm_signalled && exit == Exit::Signal(Signal::SIGTERM as u8)
    }

    pub(super) fn release_sigterm_of_ranks(&self) {
        let pages = self.progress.1.iter().flat_map(|progress| progress.pages());
        self.release_sigterm(pages.filter(|page| page.process().is_some()).map(|page| page.pid));
    }

    pub(super) fn release_sigterm_of_all(&self, descendants: &[Descendant]) {
        self.release_sigterm(descendants.iter().map(|one| one.process.pid));
    }

    fn release_sigterm(&self, pids: impl Iterator<Item = u32>) {
        if self.is_under_slurm() {
            pids.for_each(|pid| sys::signal_process(pid, MEANT));
        }
    }
}

//! One story each, on simulated time.

mod bad_loss;
mod being_told_to_stop;
mod checkpoints;
mod checks;
mod collecting;
mod delivering;
mod elastic_size;
mod ending;
mod failing;
mod gpus;
mod hanging;
mod idle_options;
mod losing_a_pod;
mod losing_the_coordinator;
mod partial_restores;
mod remembering;
mod saving_on_request;
mod spares;
mod stalling;
mod starting;
mod stragglers;

use std::time::Duration;

use paceline_model::FailureKind::{self, *};
use paceline_model::{Failure, HangTimeout, MachineState, Policy, SetAsideReason, Verdict};

use super::state::FATAL_CODE;
use super::{Setup, World, seconds};
use crate::lifecycle::Event;

/// A job whose first attempt has run for 20 s of its 100. Pod N is machine N.
fn running(setup: Setup) -> World {
    let mut job = World::new(setup, 1);
    // The test harness shows the story only if the test fails.
    job.trace = true;
    job.start_all();
    job.run_for(seconds(20));
    job
}

fn standalone() -> Setup {
    Setup { standalone: true, ..Setup::default() }
}

fn with_policy(change: impl FnOnce(&mut Policy)) -> Setup {
    let mut setup = Setup::default();
    change(&mut setup.policy);
    setup
}

fn with_a_spare() -> Setup {
    Setup { machines: 3, spares: 1, ..Setup::default() }
}

/// With ten steps a second, which the hook sees.
fn stepping(setup: Setup) -> Setup {
    Setup { step_time: Some(Duration::from_millis(100)), work: seconds(20_000), ..setup }
}

fn elastic(least: u32, most: u32) -> Setup {
    Setup { machines: most, least: Some(least), ..Setup::default() }
}

fn waiting(setup: Setup, machines: &[u32]) -> World {
    let mut job = World::new(setup, 1);
    job.trace = true;
    machines.iter().for_each(|&machine| _ = job.start_pod(machine));
    job
}

impl World {
    fn start_all(&mut self) {
        (0..self.setup.size().pods()).for_each(|machine| _ = self.start_pod(machine));
    }

    /// Runs to the end, and gives every pod's exit code.
    fn finish(&mut self) -> Vec<u8> {
        assert!(self.run(seconds(20_000), World::is_over));
        self.pods.iter().map(|pod| pod.exit.unwrap().1).collect()
    }

    fn attempts_of(&self, pod: usize) -> Vec<u32> {
        self.pods[pod].starts.iter().map(|(_, assignment)| assignment.attempt).collect()
    }

    /// The first cause of each attempt and its machine, as this pod knows them.
    fn causes(&self, pod: usize) -> Vec<(FailureKind, Option<u32>)> {
        self.pods[pod].ledger().failures.iter().map(|cause| (cause.kind, cause.machine)).collect()
    }

    fn said(&self, pod: usize, words: &str) -> usize {
        self.pods[pod].log.iter().filter(|line| line.contains(words)).count()
    }

    fn verdict(&self, pod: usize) -> String {
        self.pods[pod].verdict.as_ref().map(Verdict::to_string).unwrap()
    }

    /// Whole seconds until this pod next starts an attempt.
    fn seconds_to_restart(&mut self, pod: usize) -> u64 {
        let (since, starts) = (self.now, self.pods[pod].starts.len());
        assert!(self.run(seconds(600), |job| job.pods[pod].starts.len() > starts));
        (self.now - since).as_secs()
    }

    /// The machines of the latest attempt by slot, as the newest coordinator has them.
    fn members(&self) -> Vec<u32> {
        let mut members: Vec<_> =
            self.status().unwrap().machines.iter().filter_map(|one| Some((one.slot?, one.id))).collect();
        members.sort_unstable();
        members.into_iter().map(|(_, id)| id).collect()
    }

    fn state_of(&self, machine: usize) -> MachineState {
        self.status().unwrap().machines[machine].state
    }

    /// The size of each attempt that this pod took part in.
    fn sizes_of(&self, pod: usize) -> Vec<u32> {
        self.pods[pod].starts.iter().map(|(_, assignment)| assignment.machines).collect()
    }

    fn crash(&mut self, pod: usize) {
        self.fail_trainer(pod, Killed, None);
        self.run_for(seconds(15));
    }
}

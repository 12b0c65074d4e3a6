//! One request for every machine's stacks.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use paceline_model::Stacks;

use super::machines::Machines;
use crate::stacks::{Analysis, Look};

const STACKS_WITHIN: Duration = Duration::from_secs(5);

pub(super) struct StackRequest {
    pub id: u64,
    pub deadline: Instant,
    pub look: Look,
    unanswered: BTreeSet<u32>,
}

impl StackRequest {
    pub(super) fn begin(now: Instant, id: u64, machines: &Machines) -> Self {
        let asked =
            machines.members().iter().copied().filter(|&id| machines.get(id).is_none_or(|agent| !agent.lost));
        Self { id, deadline: now + STACKS_WITHIN, look: Look::default(), unanswered: asked.collect() }
    }

    pub(super) fn answer(&mut self, machine: u32, stacks: Stacks) {
        if stacks.stack_request == self.id && self.unanswered.remove(&machine) {
            stacks.stacks.into_iter().for_each(|stack| self.look.add(machine, stack));
        }
    }

    pub(super) fn is_over(&self, now: Instant) -> bool {
        self.unanswered.is_empty() || now >= self.deadline
    }

    pub(super) fn analyse(&self) -> Analysis {
        self.look.analyse(&Vec::from_iter(self.unanswered.iter().copied()))
    }
}

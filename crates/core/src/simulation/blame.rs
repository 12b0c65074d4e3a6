//! Every first cause, and every failed job, must be put down to a fault that was injected.

use std::time::Instant;

use paceline_model::FailureKind::{self, *};
use paceline_model::{Failure, limits};

use super::World;
use super::state::{FATAL_CODE, LOST_AFTER, Pod};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// A process of the pod fails in this way.
    Process(FailureKind),
    /// The pod dies, is frozen or cut off, or has a rival.
    Gone,
    Terminated,
    /// Of a standalone coordinator.
    Outage,
}

#[derive(Debug)]
pub(super) struct Injected {
    fault: Fault,
    pod: Option<usize>,
    /// `None` while it lasts.
    ended: Option<Instant>,
}

impl World {
    pub(super) fn inject(&mut self, fault: Fault, pod: Option<usize>) {
        self.injected.push(Injected { fault, pod, ended: None });
    }

    /// Freezes, partitions and outages end here. The rest last as long as their pod's processes, or as their pod.
    pub(super) fn end_faults(&mut self, is_over: impl Fn(&Self, Fault, Option<usize>) -> bool) {
        for index in 0..self.injected.len() {
            let Injected { fault, pod, ended } = self.injected[index];
            self.injected[index].ended = ended.or(is_over(self, fault, pod).then_some(self.now));
        }
    }

    /// As a pod learns of an attempt's first cause.
    pub(super) fn check_cause(&self, id: usize, cause: &Failure) {
        let began = cause.attempt.and_then(|attempt| self.oracle.began(self.pods[id].ledger(), attempt));
        self.check_node(cause);
        // A coordinator may start an attempt before it can know that a pod or its name has gone.
        let is_current = |it: &&Injected| {
            let unnoticed = if matches!(it.fault, Fault::Process(_)) {
                LOST_AFTER
            } else {
                limits::RECONNECT_WINDOW + LOST_AFTER
            };
            it.ended.zip(began).is_none_or(|(ended, began)| ended + unnoticed >= began)
        };
        let faults = Vec::from_iter(self.injected.iter().filter(is_current));
        let on = |machine: Option<u32>| {
            let is_on = move |it: &&&Injected| {
                it.pod.is_some_and(|pod| self.pods[pod].id().is_none_or(|id| Some(id) == machine))
            };
            faults.iter().filter(is_on).map(|it| it.fault)
        };
        let has_gone = |machine| on(machine).any(|fault| matches!(fault, Fault::Gone | Fault::Terminated));
        let had_outage = faults.iter().any(|it| it.fault == Fault::Outage)
            || (!self.setup.standalone && has_gone(Some(0)));
        // A host cannot tell its own partition from that of all the others.
        let others = || (1..self.setup.size().pods()).map(Some);
        let is_two_sided = !self.setup.standalone
            && match cause.machine {
                Some(0) => others().filter(|other| has_gone(*other)).count() > 1,
                _ => {
                    has_gone(Some(0))
                        && others()
                            .filter(|other| *other != cause.machine)
                            .all(|other| self.was_away(other, began))
                }
            };
        // Whoever has gone over to a leader's replacement is silent for the old one.
        let is_replaced_leader = |it: &&Injected| {
            let leaders = |old: usize| self.pods[old..].iter().filter(|pod| pod.machine == 0);
            let outlives =
                |old: usize, new: &Pod| self.pods[old].exit.is_none_or(|(at, _)| at > new.born + LOST_AFTER);
            it.pod.is_some_and(|old| {
                self.pods[old].machine == 0 && leaders(old).nth(1).is_some_and(|new| outlives(old, new))
            })
        };
        let has_two_leaders = !self.setup.standalone && faults.iter().any(is_replaced_leader);
        let is_explained = match cause.kind {
            Resized => self.setup.size().is_flexible(),
            Preempted => on(cause.machine).any(|fault| fault == Fault::Terminated),
            // Of two faults, the second may leave only a machine's absence to be seen.
            Lost | CutOff => {
                has_gone(cause.machine)
                    || is_two_sided
                    || has_two_leaders
                    || (had_outage && (faults.len() > 1 || cause.kind == CutOff))
            }
            Hang if faults.len() > 1 => faults.iter().any(|it| it.fault == Fault::Process(Hang)),
            // The pod that knew better took that with it.
            PeerError => faults.len() > 1 && faults.iter().any(|it| !matches!(it.fault, Fault::Process(_))),
            Check if cause.machine.is_none() && self.is_checkpoint_lost(&self.pods[id], self.now) => true,
            Check => {
                on(cause.machine).any(|fault| fault == Fault::Process(Check))
                    || self.pods.iter().any(|pod| {
                        pod.has_failed_check && pod.id().is_none_or(|id| Some(id) == cause.machine)
                    })
            }
            // A pod that comes after the end finds nobody.
            Absent => {
                has_two_leaders || self.pods.iter().any(|pod| pod.exit.is_some_and(|(_, code)| code < 128))
            }
            kind => on(cause.machine).any(|fault| fault == Fault::Process(kind)),
        };
        assert!(
            is_explained,
            "the first cause is {:?} on {:?}, and the faults were {faults:?}",
            cause.kind, cause.machine
        );
    }

    /// Whether each complete checkpoint has a part whose every disk had met a fault by then, or gone with its pod.
    /// One that another group began after `witness` had looked does not count.
    fn is_checkpoint_lost(&self, witness: &Pod, by: Instant) -> bool {
        let is_touched = |pod| {
            self.injected
                .iter()
                .any(|it| it.pod == Some(pod) && matches!(it.fault, Fault::Gone | Fault::Terminated))
        };
        let is_replaced = |pod: usize| {
            let is_successor = |new: &Pod| new.machine == self.pods[pod].machine && new.born <= by;
            self.pods[pod + 1..].iter().any(is_successor)
        };
        let is_sound = |pod: usize| {
            !is_touched(pod)
                && !is_replaced(pod)
                && self.pods[pod].exit.is_none_or(|(at, _)| at + LOST_AFTER >= by)
        };
        self.setup.layout.is_some_and(|layout| !layout.is_shared)
            && self.storage.newest_whole(witness.manager.took_inventory_at.unwrap_or(by), is_sound).is_none()
    }

    /// Whether this machine had no pod in touch for some of the time since then.
    fn was_away(&self, machine: Option<u32>, since: Option<Instant>) -> bool {
        let mut pods = self.pods.iter().enumerate().filter(|(_, pod)| pod.id() == machine);
        !pods.any(|(id, pod)| {
            pod.is_alive()
                && Some(pod.born + LOST_AFTER) < since
                && (0..self.sites.len()).all(|site| self.oracle.knowledge.had_met(since, site, id))
                && self.injected.iter().all(|it| it.pod != Some(id))
        })
    }

    /// At the end of a run.
    pub(super) fn check_outcome(&self) {
        let size = self.setup.size();
        let unfit = self.pods.iter().filter(|pod| pod.agent.state().unfit.is_some()).count() as u32;
        let is_short = !size.is_flexible() || size.fit(size.pods().saturating_sub(unfit)).is_none();
        let is_final = |pod: &Pod| {
            pod.ledger()
                .verdict
                .as_ref()
                .or(pod.verdict.as_ref())
                .and_then(|verdict| verdict.cause.as_ref())
                .is_some_and(|cause| {
                    let is_spent =
                        pod.ledger().spent == self.setup.policy.max_restarts && cause.attempt.is_some();
                    is_spent
                        || cause.exit_code == Some(FATAL_CODE)
                        || (cause.kind == Check
                            && pod.concluded_at.is_some_and(|at| self.is_checkpoint_lost(pod, at)))
                        || (matches!(cause.kind, Check | Unkillable) && is_short)
                })
        };
        assert!(
            self.pods.iter().any(|pod| pod.ledger().has_succeeded() || is_final(pod)),
            "invariant 7: the job fails with budget to spare"
        );
    }
}

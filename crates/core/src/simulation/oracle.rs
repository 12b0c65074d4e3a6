//! The invariants, judged from what is true in the world and not from what either side believes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use paceline_model::{Assignment, Ledger, Members, Order, RunId, Want};

use super::World;
use super::network::{Link, address_of};
use super::pod::TRAINERS;

#[derive(Default)]
pub(super) struct Oracle {
    /// By their stores, which is how trainers find each other.
    attempts: BTreeMap<SocketAddr, Attempt>,
    /// Each pod's last ledger: attempts, budget spent and restarts.
    ledgers: BTreeMap<usize, (u32, u32, u32)>,
    /// Pods in the order in which they came to a coordinator as never admitted, and so as the newest.
    newcomers: Vec<usize>,
    /// A replaced leader and its successor have both been at work, each with some of the agents.
    had_two_leaders: bool,
    /// Some pod has been silent, and may have lost its slot and come back as a spare between two attempts.
    pub has_lost_touch: bool,
}

struct Attempt {
    run: Option<RunId>,
    site: usize,
    members: Members,
    first: Assignment,
    pods: BTreeMap<u32, usize>,
    succeeded: BTreeSet<u32>,
    broken: bool,
}

impl Oracle {
    /// Whether every machine has started this attempt, and none has let it down.
    pub(super) fn is_whole(&self, store: SocketAddr) -> bool {
        let attempt = &self.attempts[&store];
        !attempt.broken && attempt.pods.len() == attempt.first.machines as usize
    }

    /// Whether an attempt has formed of agents that all knew nothing of the one before. With no
    /// storage and no clocks, nothing then says which of the two groups is the newer.
    fn has_forked(&self) -> bool {
        let runs: BTreeSet<_> = self.attempts.values().map(|attempt| attempt.run).collect();
        let numbers: BTreeSet<_> = self.attempts.values().map(|attempt| attempt.first.attempt).collect();
        runs.len() > 1 || numbers.len() < self.attempts.len()
    }

    pub(super) fn newcomer(&mut self, pod: usize) {
        self.newcomers.push(pod);
    }

    pub(super) fn broken(&mut self, store: SocketAddr) {
        self.attempts.get_mut(&store).unwrap().broken = true;
    }

    pub(super) fn succeeded(&mut self, store: SocketAddr, slot: u32) {
        self.attempts.get_mut(&store).unwrap().succeeded.insert(slot);
    }
}

impl World {
    /// As a coordinator gives an order.
    pub(super) fn check_order(&mut self, site: usize, stream: u64, order: &Order) {
        let is_leading = |link: &&Link| {
            let host =
                self.sites[link.site].host.filter(|&host| host != link.pod).map(|host| &self.pods[host]);
            link.is_attended
                && host
                    .is_some_and(|host| host.is_alive() && !(host.frozen || host.cut_off || host.signalled))
        };
        let is_elsewhere =
            self.links.values().filter(is_leading).any(|link| link.site != site && link.is_sound);
        let is_replaced = self.sites[site].host.is_some() && site + 1 < self.sites.len();
        let goes_on = is_replaced && matches!(order.want, Want::Start(_)) && self.setup.size().is_flexible();
        self.oracle.had_two_leaders |= is_elsewhere || goes_on;
        match &order.want {
            Want::Start(assignment) if !self.oracle.attempts.contains_key(&assignment.store) => {
                for link in
                    self.links.values().filter(|link| link.site == site && link.is_attended && link.is_sound)
                {
                    assert!(
                        self.pods[link.pod].processes.is_none(),
                        "invariant 2: an attempt starts while pod {} has processes",
                        link.pod
                    );
                }
                self.check_members(site, &order.ledger, assignment);
                let (pods, succeeded) = Default::default();
                let attempt = Attempt {
                    run: order.ledger.run,
                    site,
                    members: order.ledger.members.clone(),
                    first: assignment.clone(),
                    pods,
                    succeeded,
                    broken: false,
                };
                self.oracle.attempts.insert(assignment.store, attempt);
            }
            // A replaced leader that stale DNS still leads to knows nothing of what came after it.
            Want::GiveWay if site + 1 == self.sites.len() => {
                self.links.get(&stream).into_iter().for_each(|link| self.check_giving_way(link.pod))
            }
            _ => {}
        }
    }

    fn check_members(&self, site: usize, ledger: &Ledger, assignment: &Assignment) {
        let (bounds, members) = (self.setup.size(), Vec::from_iter(ledger.members.machines()));
        let size = assignment.machines;
        assert!(
            (bounds.least..=bounds.most).contains(&size)
                && size.is_multiple_of(bounds.step)
                && members.len() == size as usize,
            "invariant 1: {members:?} does not fit the size"
        );
        assert_eq!(assignment.world_size, size * TRAINERS, "invariant 1: the ranks are not dense");
        let is_the_last = |other: &&Attempt| {
            (other.site, other.run, other.first.attempt + 1) == (site, ledger.run, assignment.attempt)
        };
        let before = self.oracle.attempts.values().find(is_the_last).filter(|_| !self.oracle.has_forked());
        match before.map(|before| Vec::from_iter(before.members.machines())) {
            Some(before) if bounds.spares > 0 && before.len() == members.len() => {
                // A pod that was replaced is a spare like any other.
                let has_stayed =
                    |machine: u32| self.pods.iter().filter(|pod| pod.machine == machine).count() == 1;
                let moved = members
                    .iter()
                    .zip(&before)
                    .find(|(now, then)| now != then && before.contains(now) && has_stayed(**now));
                assert!(
                    moved.is_none() || self.oracle.has_lost_touch,
                    "invariant 1: from {before:?} to {members:?}, a rank moved"
                );
            }
            None if bounds.spares > 0 => {}
            _ => assert!(members.is_sorted(), "invariant 1: {members:?} is not in machine order"),
        }
    }

    /// A pod that has trained gives way only to one that came after it.
    fn check_giving_way(&self, id: usize) {
        let pod = &self.pods[id];
        if !pod.is_alive()
            || pod.starts.is_empty()
            || pod.agent.state().leaving
            || self.oracle.has_forked()
            || self.oracle.had_two_leaders
        {
            return;
        }
        let seniority = |id: usize| self.oracle.newcomers.iter().rposition(|&other| other == id);
        let has_successor = self.pods.iter().enumerate().any(|(other, rival)| {
            other != id
                && rival.machine == pod.machine
                && (other > id || seniority(other) > seniority(id) || rival.agent.hello().admission == 0)
        });
        assert!(has_successor, "invariant 6: pod {id} must give way, and no pod is newer");
    }

    /// As an agent starts processes.
    pub(super) fn check_start(&mut self, id: usize, assignment: &Assignment) {
        let pod = &self.pods[id];
        assert!(pod.processes.is_none(), "invariant 2: pod {id} starts an attempt over its own processes");
        let earlier = pod.starts.last().map(|(_, earlier)| earlier.attempt);
        assert!(
            earlier < Some(assignment.attempt),
            "invariant 3: pod {id} goes back to attempt {}",
            assignment.attempt
        );

        let attempt = self.oracle.attempts.get_mut(&assignment.store).unwrap();
        let view =
            |assignment: &Assignment| (assignment.attempt, assignment.world_size, assignment.roster.clone());
        assert_eq!(
            (attempt.run, view(&attempt.first)),
            (pod.ledger().run, view(assignment)),
            "invariant 1: two views of one store"
        );
        assert_eq!(attempt.pods.insert(assignment.slot, id), None, "invariant 1: a slot has two pods");
        assert_eq!(
            (attempt.members.machines().nth(assignment.slot as usize), assignment.first_rank),
            (Some(pod.machine), assignment.slot * TRAINERS),
            "invariant 1: rank must follow slot"
        );
        assert!(!pod.has_failed_check, "pod {id} starts though it failed its check");
        let has_data = self.setup.slot_data.is_none() || pod.fetched.last() == Some(&assignment.slot);
        assert!(has_data, "invariant 1: pod {id} starts without its slot's data");
        if assignment.machines > 1 {
            assert_eq!(
                assignment.roster[assignment.slot as usize].ip(),
                address_of(id),
                "invariant 1: the roster is wrong"
            );
        }
    }

    /// After each of an agent's steps.
    pub(super) fn check_ledger(&mut self, id: usize) {
        let pod = &self.pods[id];
        let ledger = pod.ledger();
        let before = self.oracle.ledgers.insert(id, (ledger.attempts, ledger.spent, ledger.restarts));
        let (attempts, spent, restarts) = before.unwrap_or_default();
        let may_refill = self.now - self.began >= self.setup.policy.refill_after;
        let settled = ledger.attempts - u32::from(ledger.open);
        assert!(
            ledger.attempts >= attempts && ledger.restarts >= restarts,
            "invariant 3: pod {id}'s ledger went back"
        );
        assert!(ledger.spent >= spent || may_refill, "invariant 3: pod {id}'s budget came back");
        assert!(ledger.restarts <= settled, "invariant 3: one attempt cost pod {id} several restarts");
        assert!(ledger.spent <= self.setup.policy.max_restarts, "invariant 3: the budget is overspent");
    }

    /// As an agent exits by its own choice.
    pub(super) fn check_exit(&self, id: usize, code: u8) {
        let pod = &self.pods[id];
        assert!(pod.processes.is_none(), "invariant 2: pod {id} exits before its processes");
        let Some(verdict) = &pod.ledger().verdict else {
            return assert!(code != 0, "invariant 4: pod {id} succeeds without a verdict");
        };
        assert_eq!(code, verdict.exit_code, "invariant 4: pod {id} exits against the verdict");
        let is_success = |attempt: &Attempt| {
            attempt.run.is_some_and(|run| pod.ledger().covers(run))
                && attempt.succeeded.len() == attempt.first.machines as usize
        };
        assert!(
            code != 0 || self.oracle.attempts.values().any(is_success),
            "invariant 4: success, though no attempt succeeded"
        );

        let own = self.links.values().rfind(|link| link.pod == id).filter(|link| link.is_sound);
        if let Some((own, (started, _))) =
            own.zip(pod.starts.last()).filter(|_| pod.machine == 0 && self.pod_of(0) == id && !pod.signalled)
        {
            for link in
                self.links.values().filter(|link| link.site == own.site && link.is_attended && link.is_sound)
            {
                let other = &self.pods[link.pod];
                let is_member =
                    link.opened < *started && other.ledger().run == pod.ledger().run && link.pod != id;
                // Of two pods with one id, it is the admitted one that counts.
                let is_told =
                    self.pods.iter().any(|twin| twin.machine == other.machine && twin.verdict.is_some());
                assert!(!is_member || is_told, "invariant 4: the leader exits before pod {}", link.pod);
            }
        }
    }
}

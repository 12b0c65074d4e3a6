//! The invariants, judged from what is true in the world and not from what either side believes.
//!
//! Each exception rests on what a coordinator had been told, as [`Knowledge`] has it, and never on what it did.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use paceline_model::{Assignment, Ledger, Members, Order, RunId, Want, limits};

use super::World;
use super::knowledge::Knowledge;
use super::network::address_of;
use super::state::TRAINERS;

#[derive(Default)]
pub(super) struct Oracle {
    /// By their stores, which is how trainers find each other.
    attempts: BTreeMap<SocketAddr, Attempt>,
    /// Each pod's last ledger: attempts, budget spent and restarts.
    ledgers: BTreeMap<usize, (u32, u32, u32)>,
    pub knowledge: Knowledge,
}

struct Attempt {
    run: Option<RunId>,
    site: usize,
    began: Instant,
    /// The pods that its coordinator was in touch with then.
    seen: BTreeSet<usize>,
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

    /// When the attempt of this ledger began.
    pub(super) fn began(&self, ledger: &Ledger, attempt: u32) -> Option<Instant> {
        let is_it =
            |it: &&Attempt| it.first.attempt == attempt && it.run.is_some_and(|run| ledger.covers(run));
        self.attempts.values().filter(is_it).map(|it| it.began).min()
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
        let pod = self.links.get(&stream).map(|link| link.pod);
        self.oracle.knowledge.ordered(self.now, site, pod, order);
        // One that has no id of its own may be given another's until it has trained.
        let is_new = |pod: &usize| {
            self.pods[*pod].agent.hello().admission == 0
                || (self.setup.gives_ids && self.pods[*pod].starts.is_empty())
        };
        if let Some(pod) = pod.filter(is_new).filter(|_| order.admission > 0) {
            let unseen = Vec::from_iter((0..self.pods.len()).filter(|&other| !self.is_in_touch(site, other)));
            self.oracle.knowledge.placed(pod, unseen.into_iter());
        }
        match (&order.want, pod) {
            (Want::Start(assignment), _) if !self.oracle.attempts.contains_key(&assignment.store) => {
                self.check_quiet(site, &order.ledger, assignment);
                self.check_not_done(site);
                self.check_members(site, &order.ledger, assignment);
                let attempt = Attempt {
                    run: order.ledger.run,
                    site,
                    began: self.now,
                    seen: (0..self.pods.len()).filter(|&pod| self.is_in_touch(site, pod)).collect(),
                    members: order.ledger.members.clone(),
                    first: assignment.clone(),
                    pods: BTreeMap::new(),
                    succeeded: BTreeSet::new(),
                    broken: false,
                };
                self.oracle.attempts.insert(assignment.store, attempt);
            }
            (Want::GiveWay, Some(pod)) => self.check_giving_way(site, pod),
            _ => {}
        }
    }

    fn is_in_touch(&self, site: usize, pod: usize) -> bool {
        let is_connected =
            self.links.values().any(|link| (link.site, link.pod) == (site, pod) && link.is_attended);
        is_connected && !self.oracle.knowledge.is_silent(self.now, site, pod)
    }

    /// As an attempt starts: no pod in touch with its coordinator has processes, or knew of that attempt already.
    fn check_quiet(&self, site: usize, ledger: &Ledger, assignment: &Assignment) {
        for link in
            self.links.values().filter(|link| link.site == site && link.is_attended && link.is_sound())
        {
            let (id, pod) = (link.pod, &self.pods[link.pod]);
            assert!(
                pod.processes.as_ref().is_none_or(|processes| processes.is_killed),
                "invariant 2: an attempt starts while pod {id} has processes"
            );
            let is_ahead = link.ledger.is_same_job_as(ledger) && link.ledger.attempts > assignment.attempt;
            assert!(
                !is_ahead || pod.agent.state().leaving,
                "invariant 3: a fork, though pod {id} told of attempt {}",
                assignment.attempt
            );
        }
    }

    /// A job that has succeeded runs again only on a sign of a rerun: a new pod for a machine that was let go.
    fn check_not_done(&self, site: usize) {
        let knowledge = &self.oracle.knowledge;
        // Nothing tells whom a pod with no id replaces.
        let Some(since) = knowledge.success_known(site).filter(|_| !self.setup.gives_ids) else { return };
        let is_back = |old: usize| {
            let is_its_next = |new: usize| new != old && self.pods[new].machine == self.pods[old].machine;
            (0..self.pods.len()).any(|new| knowledge.has_met(site, new) && is_its_next(new))
        };
        // A job of a fixed size cannot run without the machines that it knows nothing of, which may have been let go.
        let is_unknown = |old: usize| {
            !self.setup.size().is_flexible() && !knowledge.has_met(site, old) && !self.pods[old].is_alive()
        };
        assert!(
            (0..self.pods.len()).any(is_unknown)
                || knowledge.let_go(site).any(is_back)
                || self.now >= since + self.setup.policy.join_timeout,
            "invariant 4: coordinator {site} runs the job again, though it knows of its success"
        );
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
        let before = self.oracle.attempts.values().filter(is_the_last).max_by_key(|before| before.began);
        match before.map(|before| (before.began, Vec::from_iter(before.members.machines()))) {
            Some((began, before)) if bounds.spares > 0 && before.len() == members.len() => {
                // One that was replaced, lost or stuck may have come back as a spare like any other.
                let has_stayed = |machine: u32| {
                    let mut pods = self.pods.iter().enumerate().filter(|(_, pod)| pod.id() == Some(machine));
                    // A new pod may have been given the id, and not know that yet.
                    let address =
                        members.iter().zip(&*assignment.roster).find(|(member, _)| **member == machine);
                    pods.all(|(id, pod)| {
                        address.is_none_or(|(_, at)| at.ip() == super::network::address_of(id))
                            && pod.starts.iter().any(|(at, _)| *at >= began)
                            && pod.is_alive()
                            && pod.stuck_at < Some(began)
                            && !self.oracle.knowledge.was_silent_since(began, self.now, site, id)
                    })
                };
                let moved = members
                    .iter()
                    .zip(&before)
                    .find(|(now, then)| now != then && before.contains(now) && has_stayed(**now));
                assert!(moved.is_none(), "invariant 1: from {before:?} to {members:?}, a rank moved");
            }
            None if bounds.spares > 0 => {}
            _ => assert!(members.is_sorted(), "invariant 1: {members:?} is not in machine order"),
        }
    }

    /// A pod that has trained gives way only to one that was born after it, or that took over while it was out of touch.
    fn check_giving_way(&self, site: usize, id: usize) {
        let (pod, knowledge) = (&self.pods[id], &self.oracle.knowledge);
        // After the verdict there is nothing left to harm.
        if !pod.is_alive()
            || pod.verdict.is_some()
            || pod.starts.is_empty()
            || pod.agent.state().leaving
            || knowledge.success_known(site).is_some()
        {
            return;
        }
        let is_rival =
            |other: &usize| *other != id && self.pods[*other].id().is_none_or(|its| Some(its) == pod.id());
        let rivals = Vec::from_iter((0..self.pods.len()).filter(is_rival));
        // Ages travel in reports, so a coordinator's idea of a birth is late by the quickest of those.
        let seems_newer = |&rival: &usize| self.pods[rival].born + knowledge.delay(site, rival) >= pod.born;
        let came_unopposed = |&rival: &usize| knowledge.was_placed_without(rival, id);
        // Its own attempt began unknown to a rival of another, and either may prevail.
        let began_apart = |attempt: &Attempt| {
            let is_apart = |&rival: &usize| {
                let earlier = self.pods[rival].starts.iter().filter(|(at, _)| *at < attempt.began);
                let mut earlier = earlier.map(|(_, its)| &self.oracle.attempts[&its.store]);
                !attempt.seen.contains(&rival)
                    && earlier.any(|it| it.run != attempt.run || it.first.attempt >= attempt.first.attempt)
            };
            attempt.seen.contains(&id) && rivals.iter().any(is_apart)
        };
        let went_on_without = |attempt: &Attempt| {
            let is_another_run = attempt.run.is_some_and(|run| !pod.ledger().covers(run));
            // With more pods than ids, one has to go.
            let is_surplus = self.setup.gives_ids
                && self.pods.iter().filter(|pod| pod.is_alive()).count() > self.setup.size().pods() as usize;
            attempt.began > pod.born
                && !attempt.seen.contains(&id)
                && (is_another_run || is_surplus || attempt.seen.iter().any(|other| rivals.contains(other)))
        };
        assert!(
            rivals.iter().any(|rival| seems_newer(rival) || came_unopposed(rival))
                || self
                    .oracle
                    .attempts
                    .values()
                    .any(|attempt| went_on_without(attempt) || began_apart(attempt)),
            "invariant 6: coordinator {site} tells pod {id} to give way, and no pod is newer"
        );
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
            (pod.id(), assignment.slot * TRAINERS),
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

        let was_let_go = pod.agent.state().leaving
            || (0..self.sites.len()).any(|site| self.oracle.knowledge.let_go(site).any(|it| it == id));
        assert!(
            code != 0 || was_let_go || pod.concluded_at.is_some_and(|at| self.now >= at + limits::LINGER),
            "invariant 4: pod {id} takes the news of a success with it"
        );

        let own = self.links.values().rfind(|link| link.pod == id).filter(|link| link.is_sound());
        if let Some((own, (started, _))) = own
            .zip(pod.starts.last())
            .filter(|_| pod.id() == Some(0) && self.pod_of(pod.machine) == id && !pod.agent.state().leaving)
        {
            for link in self
                .links
                .values()
                .filter(|link| link.site == own.site && link.is_attended && link.is_sound())
            {
                let other = &self.pods[link.pod];
                let is_member =
                    link.opened < *started && other.ledger().run == pod.ledger().run && link.pod != id;
                // Of two pods with one id, it is the admitted one that counts.
                let is_told = self.pods.iter().any(|twin| twin.id() == other.id() && twin.verdict.is_some());
                assert!(!is_member || is_told, "invariant 4: the leader exits before pod {}", link.pod);
            }
        }
    }
}

//! What each coordinator could know, from the reports that reached it and the orders that it gave.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use paceline_model::{Ledger, Order, Report, Want};

use super::state::LOST_AFTER;

/// Of one coordinator with one pod.
#[derive(Clone, Copy)]
struct Contact {
    met: Instant,
    heard: Instant,
    /// When its last long silence ended.
    returned: Option<Instant>,
    /// The least time that a report has taken since then.
    delay: Duration,
}

#[derive(Default)]
pub(super) struct Knowledge {
    /// By site and pod, as are the next.
    contacts: BTreeMap<(usize, usize), Contact>,
    let_go: BTreeSet<(usize, usize)>,
    /// Each pod with those that its coordinator was out of touch with as it got its place.
    unopposed: BTreeSet<(usize, usize)>,
    /// Sites that have a run.
    running: BTreeSet<usize>,
    /// Since when each site has known that the job succeeded.
    successes: BTreeMap<usize, (Instant, Ledger)>,
}

impl Knowledge {
    pub(super) fn heard(&mut self, now: Instant, site: usize, pod: usize, report: &Report, delay: Duration) {
        let returned = self.is_silent(now, site, pod).then_some(now);
        let contact =
            self.contacts.entry((site, pod)).or_insert(Contact { met: now, heard: now, returned, delay });
        let delay = if returned.is_some() { delay } else { delay.min(contact.delay) };
        *contact = Contact { heard: now, returned: returned.or(contact.returned), delay, ..*contact };
        if let Some(theirs) = report.hello.as_ref().map(|hello| &hello.ledger) {
            // A machine that was lost may finish an attempt that the job has put behind it.
            self.successes.retain(|at, (_, ended)| {
                *at != site || !ended.is_same_job_as(theirs) || ended.attempts >= theirs.attempts
            });
        }
        if report.state.leaving && self.successes.contains_key(&site) {
            self.let_go.insert((site, pod));
        }
    }

    /// For a hello that it has not hung up on.
    pub(super) fn greeted(
        &mut self,
        now: Instant,
        site: usize,
        pod: usize,
        ledger: &Ledger,
        is_leaving: bool,
    ) {
        // Once it has a run of its own, another run's success may be that of an earlier job of this name.
        if ledger.has_succeeded() && !is_leaving && !self.running.contains(&site) {
            self.successes.entry(site).or_insert((now, ledger.clone()));
            // If this pod has a successor already, that looks like a rerun.
            self.let_go.insert((site, pod));
        }
    }

    pub(super) fn ordered(&mut self, now: Instant, site: usize, pod: Option<usize>, order: &Order) {
        let is_admitted = order.admission > 0;
        self.running.extend((is_admitted && order.ledger.run.is_some()).then_some(site));
        if is_admitted && order.ledger.has_succeeded() {
            self.successes.entry(site).or_insert((now, Ledger::clone(&order.ledger)));
        }
        let Some(pod) = pod else { return };
        self.let_go.extend((order.want == Want::Dismiss).then_some((site, pod)));
    }

    pub(super) fn placed(&mut self, pod: usize, unseen: impl Iterator<Item = usize>) {
        self.unopposed.extend(unseen.map(|other| (pod, other)));
    }

    pub(super) fn has_met(&self, site: usize, pod: usize) -> bool {
        self.contacts.contains_key(&(site, pod))
    }

    pub(super) fn had_met(&self, by: Option<Instant>, site: usize, pod: usize) -> bool {
        self.contacts.get(&(site, pod)).is_some_and(|contact| Some(contact.met) < by)
    }

    pub(super) fn is_silent(&self, now: Instant, site: usize, pod: usize) -> bool {
        self.contacts.get(&(site, pod)).is_none_or(|contact| now >= contact.heard + LOST_AFTER)
    }

    pub(super) fn was_silent_since(&self, since: Instant, now: Instant, site: usize, pod: usize) -> bool {
        self.is_silent(now, site, pod) || self.contacts[&(site, pod)].returned > Some(since)
    }

    pub(super) fn delay(&self, site: usize, pod: usize) -> Duration {
        self.contacts.get(&(site, pod)).map_or(Duration::ZERO, |contact| contact.delay)
    }

    pub(super) fn was_placed_without(&self, pod: usize, other: usize) -> bool {
        self.unopposed.contains(&(pod, other))
    }

    pub(super) fn success_known(&self, site: usize) -> Option<Instant> {
        self.successes.get(&site).map(|(since, _)| *since)
    }

    /// The pods that it expects to have exited with a success.
    pub(super) fn let_go(&self, site: usize) -> impl Iterator<Item = usize> {
        self.let_go.range((site, 0)..(site + 1, 0)).map(|(_, pod)| *pod)
    }
}

//! Has a rank that outlived a fault save the last step, before any signal. The other end is the hook's survivor.py.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::python::Slot;
use crate::training::Page;

/// A rank that is frozen, or that holds the GIL, never begins.
const BEGINS_WITHIN: Duration = Duration::from_secs(1);

pub(super) struct Rescue {
    savers: Vec<Arc<Page>>,
    asked_at: Instant,
}

impl Rescue {
    pub(super) fn ask(now: Instant, pages: impl Iterator<Item = Arc<Page>>) -> Self {
        let savers = Vec::from_iter(pages.filter(|page| page.read().is_set(Slot::CanRescue)));
        savers.iter().for_each(|page| page.set(Slot::RescueRequest, 1.0));
        Self { savers, asked_at: now }
    }

    pub(super) fn is_under_way(&self, now: Instant) -> bool {
        self.savers.iter().any(|page| {
            let reading = page.read();
            let may_begin = reading.is_set(Slot::CanRescue) && now < self.asked_at + BEGINS_WITHIN;
            (may_begin || reading.is_set(Slot::IsRescuing)) && page.process().is_some()
        })
    }
}

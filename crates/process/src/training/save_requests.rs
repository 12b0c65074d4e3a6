//! Passes a call to save on to the ranks, through their pages. The hook's end is in save_requests.py.

use std::sync::Arc;

use paceline_model::saving::{Answer, Decision, Purpose, Reply, SaveRequest, SaveTimes};

use super::Progress;
use super::page::{self, Page, Reading, Slot};

/// This machine's ranks, as they were when a call came.
pub(crate) struct Listeners {
    pub call: u32,
    pages: Vec<Arc<Page>>,
}

fn listening(trainer: &Arc<Progress>) -> Vec<Arc<Page>> {
    let mut pages = trainer.pages();
    pages.retain(|page| page.read().is_set(Slot::ListensAmong) && page.process().is_some());
    pages
}

pub(crate) fn do_all_listen(trainers: &[Arc<Progress>]) -> bool {
    !trainers.is_empty() && trainers.iter().all(|trainer| !listening(trainer).is_empty())
}

/// Lets ranks go that have saved for a stop, or that wait for a decision.
pub(crate) fn release(trainers: &[Arc<Progress>]) {
    trainers.iter().flat_map(|trainer| trainer.pages()).for_each(|page| page.set(Slot::IsReleased, 1.0));
}

pub(super) fn times(reading: &Reading) -> Option<SaveTimes> {
    Some(SaveTimes {
        unsaved_for: reading.moment(Slot::SavedAt).filter(|_| reading.is_set(Slot::ListensAmong))?.elapsed(),
        took: page::duration(reading.number(Slot::SaveSeconds)),
        is_measured: reading.is_set(Slot::IsSaveMeasured),
        covered_permille: (1000.0 * reading.number(Slot::Covered)).ceil() as u32,
    })
}

impl Listeners {
    /// With the first answer. Unless that is `Ready`, no rank has been held up.
    pub(crate) fn call(trainers: &[Arc<Progress>], call: SaveRequest, free: Option<u64>) -> (Self, Reply) {
        let listeners = Self { call: call.id, pages: trainers.iter().flat_map(listening).collect() };
        if call.purpose == Purpose::Routine
            && listeners.pages.iter().any(|it| it.read().is_set(Slot::LacksRoom))
        {
            return (listeners, Reply::NoRoom);
        }
        let share = free.map_or(0, |free| (free / listeners.pages.len().max(1) as u64).max(1));
        listeners.pages.iter().for_each(|page| page.set(Slot::SpareMemory, share as f64));
        listeners.update(call);
        listeners.pages.iter().for_each(|page| page.set(Slot::SaveRequest, call.id.into()));
        // A rank writes its boundary and then looks for a call, so it will see this one at any later boundary.
        let readings = Vec::from_iter(listeners.pages.iter().map(|page| page.read()));
        let most = |slot| readings.iter().map(|reading| reading.count(slot)).max().unwrap_or(0);
        if !do_all_listen(trainers) || !readings.iter().all(|reading| reading.is_set(Slot::ListensAmong)) {
            listeners.update(SaveRequest { decision: Decision::Over, ..call });
            return (listeners, Reply::Declined);
        }
        let (next, world) = (most(Slot::Boundary).saturating_add(1), most(Slot::ListensAmong) as u32);
        (listeners, Reply::Ready { next, ranks: readings.len() as u32, world })
    }

    pub(crate) fn update(&self, call: SaveRequest) {
        let purpose = match call.purpose {
            Purpose::Routine => 1.0,
            Purpose::Asked => 2.0,
            Purpose::Stop => 3.0,
        };
        let decision = match call.decision {
            Decision::Pending => 0.0,
            Decision::At(boundary) => boundary as f64,
            Decision::Over => -1.0,
        };
        for page in &self.pages {
            page.set(Slot::Purpose, purpose);
            page.set(Slot::Decision, decision);
        }
    }

    /// Once every rank is through with the call, or has gone.
    pub(crate) fn last_answer(&self) -> Option<Answer> {
        let saved = |page: &Arc<Page>| {
            let (is_gone, reading) = (page.process().is_none(), page.read());
            let is_through = reading.count(Slot::Settled) == u64::from(self.call);
            let took = page::duration(reading.number(Slot::SaveSeconds));
            let step = (is_through && reading.number(Slot::SettledStep) >= 0.0)
                .then(|| reading.count(Slot::SettledStep));
            (is_through || is_gone).then_some(step.map(|step| (took, step)))
        };
        let all: Vec<_> = self.pages.iter().map(saved).collect::<Option<_>>()?;
        let slowest = all.into_iter().collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max());
        let reply = slowest.map_or(Reply::Declined, |(took, step)| Reply::Saved { step, took });
        Some(Answer { call: self.call, reply })
    }
}

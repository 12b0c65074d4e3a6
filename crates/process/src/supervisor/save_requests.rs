//! The attempt's calls to save, and what its ranks say of resuming.

use std::collections::BTreeSet;

use paceline_model::saving::{Answer, Purpose, Reply, SaveRequest};
use paceline_model::{limits, text};

use super::hook::News;
use super::{Event, Supervisor};
use crate::training::save_requests::{self, Listeners};

/// A script may train thousands of times.
const REMARKS_KEPT: usize = 64;

#[derive(Default)]
pub(super) struct SaveRequests {
    /// Until a rank has listened, there is nothing to look at.
    is_used: bool,
    listens: bool,
    /// Of the latest call, and whether they have yet to give their last answer.
    listeners: Option<(Listeners, bool)>,
    /// Every rank makes them.
    remarks: BTreeSet<String>,
}

impl Supervisor {
    /// A new call ends in [`Event::Answered`], and once more if that says `Ready`.
    pub fn call(&mut self, call: SaveRequest) {
        let trainers = self.progress.1.clone();
        let free = self.memory().and_then(|it| Some(it.limit?.saturating_sub(it.used)));
        let Some(attempt) = self.attempt_mut() else { return };
        // A script that is told to stop leaves its loop, and exits 0.
        attempt.can_succeed &= call.purpose != Purpose::Stop;
        match &attempt.save_requests.listeners {
            Some((listeners, true)) if listeners.call == call.id => listeners.update(call),
            Some((listeners, false)) if listeners.call == call.id => {}
            _ => {
                let (listeners, reply) = Listeners::call(&trainers, call, free);
                attempt.save_requests.listeners = Some((listeners, matches!(reply, Reply::Ready { .. })));
                self.tell(Event::Answered(Answer { call: call.id, reply }));
            }
        }
    }

    pub(super) fn hear_of_requests(&mut self, news: &News) {
        let Some(calls) = self.attempt_mut().map(|attempt| &mut attempt.save_requests) else { return };
        match news {
            News::Listens => calls.is_used = true,
            News::RepeatsBatches => self.tell(Event::RepeatsBatches),
            News::Fact(fact) => self.tell(Event::Fact(fact.clone())),
            News::Remark { text, is_warning } if calls.remarks.insert(text.clone()) => {
                if calls.remarks.len() > REMARKS_KEPT {
                    calls.remarks = BTreeSet::from([text.clone()]);
                }
                match text::line(text, limits::DETAIL_BYTES) {
                    text if *is_warning => tracing::warn!("{text}"),
                    text => tracing::info!("{text}"),
                }
            }
            _ => {}
        }
    }

    pub(super) fn look_at_requests(&mut self) {
        let is_used = self.attempt().is_some_and(|attempt| attempt.save_requests.is_used);
        let listens = is_used && save_requests::do_all_listen(&self.progress.1);
        let Some(calls) = self.attempt_mut().map(|attempt| &mut attempt.save_requests) else { return };
        let answer = calls
            .listeners
            .as_mut()
            .filter(|(_, is_open)| *is_open)
            .and_then(|(listeners, is_open)| listeners.last_answer().inspect(|_| *is_open = false));
        let change =
            (std::mem::replace(&mut calls.listens, listens) != listens).then_some(Event::Listens(listens));
        answer.map(Event::Answered).into_iter().chain(change).for_each(|event| self.tell(event));
    }
}

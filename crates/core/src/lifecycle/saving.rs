//! The agent's part when all ranks are to save at one step. A stop's signal waits for that.

use std::time::Duration;

use paceline_model::saving::{self, Answer, Decision, Purpose, Reply, SaveRequest};
use paceline_model::{Stage, Training};

use super::{Action, Lifecycle, Severity, Work};

#[derive(Default)]
pub(super) struct SaveRequests {
    /// As of the last order on this stream.
    pub ordered: Option<SaveRequest>,
    /// That order was to save and stop.
    pub is_stop_ordered: bool,
    /// As the ranks have it.
    given: Option<SaveRequest>,
    has_warned: bool,
    /// What a survivor's save adds to the grace after a failure.
    pub rescue_time: Duration,
}

impl Lifecycle {
    pub(super) fn listens(&mut self, listens: bool) {
        self.remarks.has_listened |= listens;
        self.state.listens = listens && self.takes_requests();
    }

    fn takes_requests(&self) -> bool {
        self.work == Work::Attempt
            && self.state.stage == Stage::Training
            && self.halt.is_none_or(|it| it.awaits_save)
    }

    pub(super) fn answered(&mut self, answer: Answer) {
        if self.save_requests.given.is_some_and(|given| given.id == answer.call) {
            self.state.answer = Some(answer);
        }
    }

    /// The call that some rank may yet save on.
    fn open_request(&self) -> Option<SaveRequest> {
        let is_open = self.state.answer.is_none_or(|it| matches!(it.reply, Reply::Ready { .. }));
        self.save_requests.given.filter(|_| is_open)
    }

    pub(super) fn follow_request(&mut self) {
        let (ordered, open) = (self.save_requests.ordered, self.open_request());
        if !self.takes_requests() {
            let is_settled =
                |call: &SaveRequest| open.is_none() && self.state.answer.is_some_and(|it| it.call == call.id);
            let unsettled = ordered.filter(|call| call.decision != Decision::Over && !is_settled(call));
            let declined = unsettled.map(|call| Answer { call: call.id, reply: Reply::Declined });
            (self.state.listens, self.state.answer) = (false, declined.or(self.state.answer));
            self.save_requests.given = None;
            return;
        }
        let next = match (self.save_requests.given, ordered) {
            (Some(given), Some(call)) if given.id == call.id => Some(call),
            // Nobody will decide on it for us. The ranks find out among themselves whether any was told to save.
            _ if open.is_some() => open
                .filter(|open| open.decision == Decision::Pending)
                .map(|open| SaveRequest { decision: Decision::Over, ..open }),
            _ => ordered.filter(|call| call.decision == Decision::Pending),
        };
        if let Some(next) = next.filter(|next| Some(*next) != self.save_requests.given) {
            self.state.answer.take_if(|answer| answer.call != next.id);
            self.save_requests.given = Some(next);
            self.actions.push(Action::SaveRequest(next));
        }
        if self.is_save_over() {
            self.stop_awaiting_save();
        }
    }

    fn is_save_over(&mut self) -> bool {
        let Some(_) = self.halt else { return false };
        let is_over = match self.save_requests.ordered {
            _ if self.link_error().is_some() => self.open_request().is_none(),
            _ if !self.save_requests.is_stop_ordered => false,
            Some(call) => call.purpose == Purpose::Stop && call.decision == Decision::Over,
            None => true,
        };
        if let Some(Answer { reply: Reply::Saved { step, took }, .. }) = self.state.answer
            && is_over
            && self.save_requests.given.is_some_and(|call| call.purpose == Purpose::Stop)
        {
            let took = paceline_model::text::duration(took);
            self.log(Severity::Info, format!("the ranks have saved step {step}, in {took}"));
        }
        is_over
    }

    /// Says beforehand, and once, that a stop would find the ranks unable to save.
    pub(super) fn observe_save_times(&mut self, Training { steps, saves, .. }: &Training) {
        // A survivor saves on a thread, while its training may still be running.
        self.save_requests.rescue_time =
            saves.filter(|it| it.covered_permille > 0).map_or(Duration::ZERO, |it| 3 * it.took);
        let step = steps.and_then(|steps| steps.time).filter(|_| !self.save_requests.has_warned);
        let Some((step, saves)) = step.zip(*saves) else { return };
        let warning =
            saving::grace_warning(step, saves.is_measured.then_some(saves.took), self.rules.shutdown_grace);
        self.save_requests.has_warned = warning.is_some();
        warning.into_iter().for_each(|warning| self.log(Severity::Warning, warning));
    }
}

use paceline_model::saving::{
    Answer, Decision, Outcome, Purpose, Reply, SHORTEST_INTERVAL, SaveEvery, SaveRequest, SaveTimes,
};

use super::{duration, line, micros};
use crate::v1::{self, answer, save_outcome};

pub(super) fn save_every_to_wire(every: SaveEvery) -> Option<u64> {
    match every {
        SaveEvery::Off => None,
        SaveEvery::Auto => Some(0),
        SaveEvery::Interval(interval) => Some(micros(interval)),
    }
}

pub(super) fn save_every(wire: Option<u64>) -> SaveEvery {
    match wire {
        None => SaveEvery::Off,
        Some(0) => SaveEvery::Auto,
        Some(interval) => SaveEvery::Interval(duration(interval).max(SHORTEST_INTERVAL)),
    }
}

impl From<SaveRequest> for v1::Call {
    fn from(SaveRequest { id, purpose, decision }: SaveRequest) -> Self {
        Self {
            id,
            is_asked_for: purpose == Purpose::Asked,
            stops: purpose == Purpose::Stop,
            boundary: if let Decision::At(boundary) = decision { Some(boundary) } else { None },
            is_over: decision == Decision::Over,
        }
    }
}

impl From<v1::Call> for SaveRequest {
    fn from(it: v1::Call) -> Self {
        let purpose = match (it.stops, it.is_asked_for) {
            (true, _) => Purpose::Stop,
            (_, true) => Purpose::Asked,
            _ => Purpose::Routine,
        };
        let decision =
            if it.is_over { Decision::Over } else { it.boundary.map_or(Decision::Pending, Decision::At) };
        Self { id: it.id, purpose, decision }
    }
}

impl From<Answer> for v1::Answer {
    fn from(Answer { call, reply }: Answer) -> Self {
        let reply = match reply {
            Reply::Ready { next, ranks, world } => {
                Some(answer::Reply::Ready(answer::Ready { next, ranks, world }))
            }
            Reply::Saved { step, took } => {
                Some(answer::Reply::Saved(answer::Saved { step, took: micros(took) }))
            }
            Reply::NoRoom => Some(answer::Reply::NoRoom(answer::NoRoom {})),
            Reply::Declined => None,
        };
        Self { call, reply }
    }
}

impl From<v1::Answer> for Answer {
    fn from(v1::Answer { call, reply }: v1::Answer) -> Self {
        let reply = match reply {
            Some(answer::Reply::Ready(answer::Ready { next, ranks, world })) => {
                Reply::Ready { next, ranks, world }
            }
            Some(answer::Reply::Saved(it)) => Reply::Saved { step: it.step, took: duration(it.took) },
            Some(answer::Reply::NoRoom(_)) => Reply::NoRoom,
            None => Reply::Declined,
        };
        Self { call, reply }
    }
}

impl From<SaveTimes> for v1::SaveTimes {
    fn from(it: SaveTimes) -> Self {
        Self {
            took: micros(it.took),
            is_measured: it.is_measured,
            unsaved_for: micros(it.unsaved_for),
            covered_permille: it.covered_permille,
        }
    }
}

impl From<v1::SaveTimes> for SaveTimes {
    fn from(it: v1::SaveTimes) -> Self {
        Self {
            took: duration(it.took),
            is_measured: it.is_measured,
            unsaved_for: duration(it.unsaved_for),
            covered_permille: it.covered_permille,
        }
    }
}

impl From<Outcome> for v1::SaveOutcome {
    fn from(outcome: Outcome) -> Self {
        let outcome = match outcome {
            Outcome::Waiting => None,
            Outcome::Saved { step } => Some(save_outcome::Outcome::SavedStep(step)),
            Outcome::Refused(why) => Some(save_outcome::Outcome::Refusal(why)),
        };
        Self { outcome }
    }
}

impl From<v1::SaveOutcome> for Outcome {
    fn from(it: v1::SaveOutcome) -> Self {
        match it.outcome {
            None => Self::Waiting,
            Some(save_outcome::Outcome::SavedStep(step)) => Self::Saved { step },
            Some(save_outcome::Outcome::Refusal(why)) => Self::Refused(line(&why)),
        }
    }
}

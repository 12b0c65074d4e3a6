//! Brings all ranks to save at one boundary: before a stop, on request, or as `--save-every` says.
//!
//! Every machine names the next boundary that its ranks have yet to pass, and the highest is chosen. A rank that waits
//! too long gives up by itself, so nothing here has a timeout.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use paceline_model::saving::{Answer, Decision, Outcome, Purpose, Reply, SaveEvery, SaveRequest, SaveTimes};

const TICKETS_KEPT: usize = 64;
/// One slow save should not leave a long stretch unsaved, so the pause goes by the mean of so many.
const TIMES_KEPT: usize = 6;
/// After a routine save that was not made.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Saved {
        step: u64,
        took: Duration,
    },
    NoRoom {
        machine: u32,
    },
    Declined {
        machine: u32,
    },
    /// The ranks that listen are not those of one group.
    Apart,
    /// The attempt has ended without it.
    Abandoned,
}

impl End {
    pub(super) fn outcome(self) -> Outcome {
        Outcome::Refused(match self {
            Self::Saved { step, .. } => return Outcome::Saved { step },
            Self::NoRoom { machine } => {
                format!("the disk of machine {machine} would have no room left for the script's next save")
            }
            Self::Declined { machine } => {
                format!("the ranks of machine {machine} did not reach the step that was agreed for the save")
            }
            Self::Apart => "not every rank of the job is in its training loop".into(),
            Self::Abandoned => "the attempt ended first".into(),
        })
    }
}

/// A call that is under way.
struct Round {
    /// As it began. It may have become a stop since.
    purpose: Purpose,
    members: Vec<u32>,
    unanswered: BTreeSet<u32>,
    highest: u64,
    ranks: u32,
    world: u32,
    /// As things stand, once a boundary is chosen.
    end: Option<End>,
    tickets: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Agreement {
    /// For the orders.
    pub call: Option<SaveRequest>,
    round: Option<Round>,
    tickets: VecDeque<(u64, Outcome)>,
    /// The slowest machine's times for the last saves that we called, in any attempt. The newest is first.
    times: VecDeque<Duration>,
    /// The first save finds nothing ready, so it says little about the others.
    has_only_the_first_time: bool,
    /// For the next routine save: by the last of any kind, and by our last call.
    due_at: Option<Instant>,
    not_before: Option<Instant>,
    /// As last estimated.
    pub between_losses: Duration,
    pub has_warned_of_room: bool,
}

impl Agreement {
    /// As an attempt ends or starts.
    pub(super) fn reset(&mut self) {
        self.waiting_tickets().for_each(|(_, outcome)| *outcome = End::Abandoned.outcome());
        (self.call, self.round, self.due_at, self.not_before) = (None, None, None, None);
        self.has_warned_of_room = false;
    }

    fn waiting_tickets(&mut self) -> impl Iterator<Item = &mut (u64, Outcome)> {
        self.tickets.iter_mut().filter(|(_, outcome)| *outcome == Outcome::Waiting)
    }

    pub(super) fn ticket(&self, ticket: u64) -> Option<Outcome> {
        self.tickets.iter().find(|(own, _)| *own == ticket).map(|(_, outcome)| outcome.clone())
    }

    pub(super) fn add_ticket(&mut self, ticket: u64) {
        self.tickets.push_front((ticket, Outcome::Waiting));
        self.tickets.truncate(TICKETS_KEPT);
    }

    /// Takes in the times of the machine that has rank 0.
    pub(super) fn observe_times(&mut self, now: Instant, every: SaveEvery, times: Option<SaveTimes>) {
        self.due_at = times.and_then(|times| {
            // If it is slower than our last, then it was the script's own.
            let is_slower = times.is_measured && self.times.front().is_some_and(|ours| times.took > *ours);
            let took = self.usual_time().max(is_slower.then_some(times.took)).unwrap_or(times.took);
            Some(now + every.interval(took, self.between_losses)?.saturating_sub(times.unsaved_for))
        });
    }

    fn usual_time(&self) -> Option<Duration> {
        self.times.iter().sum::<Duration>().checked_div(self.times.len() as u32)
    }

    pub(super) fn routine_at(&self) -> Option<Instant> {
        self.due_at.filter(|_| self.round.is_none()).map(|due| due.max(self.not_before.unwrap_or(due)))
    }

    /// What a new call would be for, in an attempt that goes on.
    pub(super) fn wanted(&self, now: Instant) -> Option<Purpose> {
        let is_asked = self.round.is_none() && self.tickets.iter().any(|(_, it)| *it == Outcome::Waiting);
        let routine = self.routine_at().filter(|at| now >= *at).map(|_| Purpose::Routine);
        if is_asked { Some(Purpose::Asked) } else { routine }
    }

    pub(super) fn begin(&mut self, id: u32, purpose: Purpose, members: &[u32]) {
        self.call = Some(SaveRequest { id, purpose, decision: Decision::Pending });
        self.round = Some(Round {
            purpose,
            members: members.into(),
            unanswered: members.iter().copied().collect(),
            highest: 0,
            ranks: 0,
            world: 0,
            end: None,
            tickets: self.waiting_tickets().map(|(ticket, _)| *ticket).collect(),
        });
    }

    /// Makes a stop of the call that is under way, and says whether there is one.
    pub(super) fn stop_with_this_one(&mut self) -> bool {
        let under_way = self.call.filter(|_| self.round.is_some());
        self.call = under_way.map(|call| SaveRequest { purpose: Purpose::Stop, ..call });
        self.call.is_some()
    }

    /// As for a machine that declines.
    pub(super) fn answer_of_the_lost(&self) -> Option<Answer> {
        self.call.map(|call| Answer { call: call.id, reply: Reply::Declined })
    }

    /// If that ends the call: what it began as, and how it ended.
    pub(super) fn hear(&mut self, machine: u32, answer: Answer) -> Option<(Purpose, End)> {
        let (call, round) =
            self.call.as_mut().filter(|call| call.id == answer.call).zip(self.round.as_mut())?;
        let end = match (call.decision, answer.reply) {
            (Decision::Pending, Reply::Ready { next, ranks, world }) => {
                round.unanswered.take(&machine)?;
                (round.highest, round.world) = (round.highest.max(next), round.world.max(world));
                round.ranks = round.ranks.saturating_add(ranks);
                if round.unanswered.is_empty() && round.ranks == round.world {
                    call.decision = Decision::At(round.highest);
                    round.unanswered = round.members.iter().copied().collect();
                }
                round.unanswered.is_empty().then_some(End::Apart)?
            }
            (Decision::Pending, Reply::NoRoom) => End::NoRoom { machine },
            (Decision::Pending, _) => End::Declined { machine },
            (_, Reply::Ready { .. }) => return None,
            // Whatever one machine says, the others may be writing.
            (_, reply) => {
                round.unanswered.take(&machine)?;
                let end = match (round.end, reply) {
                    (None, Reply::Saved { step, took }) => End::Saved { step, took },
                    (Some(End::Saved { step, took }), Reply::Saved { took: its, .. }) => {
                        End::Saved { step, took: took.max(its) }
                    }
                    (Some(end), Reply::Saved { .. }) => end,
                    _ => End::Declined { machine },
                };
                round.end = Some(end);
                round.unanswered.is_empty().then_some(end)?
            }
        };
        call.decision = Decision::Over;
        let round = self.round.take()?;
        let its_tickets = self.waiting_tickets().filter(|(ticket, _)| round.tickets.contains(ticket));
        its_tickets.for_each(|(_, outcome)| *outcome = end.outcome());
        Some((round.purpose, end))
    }

    /// Puts the next routine save off, after a call.
    pub(super) fn rest(&mut self, now: Instant, every: SaveEvery, end: End) {
        let mut pause = Some(RETRY_AFTER);
        if let End::Saved { took, .. } = end {
            let is_first = self.times.is_empty();
            let kept = if self.has_only_the_first_time { 0 } else { TIMES_KEPT - 1 };
            self.times.truncate(kept);
            self.times.push_front(took);
            self.has_only_the_first_time = is_first;
            pause = self.usual_time().and_then(|usual| every.interval(usual, self.between_losses));
        }
        self.not_before = pause.map(|pause| now + pause);
    }
}

//! What goes into one call to the coordinator, and what comes out.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use paceline_model::{Announcement, Directive, Hello, Ledger, Order, Readings, Record, State, Want};

/// Names one agent's stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(pub u64);

/// A peer that nothing vouches for, as far as it can be told from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stranger {
    /// The secret that an agent sends with every call.
    Pass(u64),
    /// For a peer that has none: its address, and its user if it is on this host.
    At(IpAddr, Option<u32>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Send(StreamId, Directive),
    /// Close the stream, after what was sent on it. The coordinator has already forgotten it.
    HangUp(StreamId),
    Log {
        job: String,
        text: String,
    },
    /// Worth a line even where an agent logs the job's course.
    Warn {
        job: String,
        text: String,
    },
    /// For the history. It has no dates yet.
    Record(Box<Record>),
    /// What people should hear of.
    Announce {
        job: String,
        announcement: Announcement,
    },
    /// The answer to a request for stacks.
    Stacks {
        job: String,
        text: String,
    },
}

/// An agent that asks to be admitted as one of the machines.
pub(super) struct Candidate {
    pub stream: StreamId,
    /// Our own address, as that agent dialed it.
    pub reached_at: Option<IpAddr>,
    pub stranger: Option<Stranger>,
    pub hello: Box<Hello>,
    pub state: State,
    pub readings: Readings,
    /// When its hello came.
    pub since: Instant,
    /// Both as for an admitted agent.
    pub heard: Instant,
    pub born: Instant,
}

impl Candidate {
    /// Whether nothing shows that it belongs to the job. Only agents are told the id of their run.
    pub(super) fn is_unproven(&self, ledger: &Ledger) -> bool {
        self.stranger.is_some() && !ledger.is_same_job_as(&self.hello.ledger)
    }
}

/// The time, and the place for effects, during one call.
pub(super) struct Context<'a> {
    pub now: Instant,
    pub effects: &'a mut Vec<Effect>,
    pub rng: &'a mut fastrand::Rng,
}

impl Context<'_> {
    /// The last word to an agent that is not admitted.
    pub(super) fn turn_away(&mut self, stream: StreamId, ledger: Arc<Ledger>, want: Want) {
        let directive = Order::to_unadmitted(0, ledger, want);
        self.effects.extend([Effect::Send(stream, directive), Effect::HangUp(stream)]);
    }
}

//! The machine that hosts this coordinator, which cannot report its own loss.

use std::net::IpAddr;
use std::time::Instant;

use paceline_model::Footprint;

use super::context::Candidate;
use super::machines::{Machines, Mark};

/// What the other agents tell of the host, and of the one before it.
#[derive(Default)]
pub(super) struct Host {
    pub address: Option<IpAddr>,
    /// When the host before this one was last heard from, its memory then, and its node.
    pub former_heard: Option<Instant>,
    pub former_memory: Option<Footprint>,
    pub former_node: Option<String>,
    /// The last word from any other machine.
    others_heard: Option<Instant>,
    /// Until when a silence between it and another machine is put down to the host.
    doubted_until: Option<Instant>,
}

impl Host {
    /// Call it before each event, with the machine that has spoken if one has.
    pub(super) fn observe(&mut self, now: Instant, machines: &Machines, speaker: Option<u32>) {
        if let Some(own) = machines.get(0) {
            let is_long_ago = |heard: Instant| now >= heard + own.lost_after / 2;
            // With only one other machine, nothing tells which of the two is cut off.
            let is_cut_off = machines.count(Mark::Present) > 2
                && machines.count(Mark::Calling) > 1
                && self.others_heard.is_some_and(is_long_ago);
            if is_cut_off || is_long_ago(own.heard) {
                self.doubted_until = Some(now + own.lost_after / 2);
            }
        }
        self.others_heard = if speaker > Some(0) { Some(now) } else { self.others_heard };
    }

    /// Whether it has just been frozen, or out of touch with all the others at once.
    pub(super) fn is_doubted(&self, now: Instant) -> bool {
        self.doubted_until.is_some_and(|until| now < until)
    }

    pub(super) fn learn(&mut self, now: Instant, Candidate { hello, reached_at, .. }: &Candidate) {
        if self.address.is_none_or(|address| address.is_loopback()) {
            self.address = reached_at.or(self.address);
        }
        self.former_memory = self.former_memory.or(hello.host_memory);
        self.former_node = self.former_node.take().or(hello.host_node.clone());
        self.former_heard =
            self.former_heard.or(now.checked_sub(hello.silence).filter(|_| hello.admission > 0));
    }
}

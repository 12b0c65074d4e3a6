//! The decisions of the agent and of the coordinator, with no socket, no process and no clock.
//!
//! Both are state machines: events and the time go in, and actions and the next deadline come out.

pub mod checkpoint;
pub mod coordinator;
pub mod lifecycle;
pub mod nodes;
#[cfg(test)]
mod simulation;
pub mod stacks;

/// The agent says so too, or the next coordinator would take its leaving for a preemption.
const DISPLACED: &str = "a newer agent came for its place";

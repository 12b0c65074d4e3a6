//! The decisions of the agent and of the coordinator, with no socket, no process and no clock.
//!
//! Both are state machines: events and the time go in, and actions and the next deadline come out.

pub mod coordinator;
pub mod lifecycle;
#[cfg(test)]
mod simulation;
pub mod stacks;

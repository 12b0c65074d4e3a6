//! Where the agents of a Paceline job meet.
//!
//! The leader's agent embeds this library, and the `coordinator` binary runs it for many jobs.
//! The hidden modules serve Paceline's own crates, and have no stable interface.

mod cli;
mod history;
#[doc(hidden)]
mod options;
mod reader;
pub mod shell;
mod status;
#[cfg(test)]
mod tests;

pub use cli::main;

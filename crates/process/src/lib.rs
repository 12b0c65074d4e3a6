//! Processes: starting, watching and stopping them, and reading their output and their machine.
//!
//! The agent's heartbeat shares a thread with most of this. That thread reads only pipes and the kernel's own
//! files, such as /proc. Any other file goes through [`disk`], or belongs to a monitor.

pub mod disk;
pub mod host;
pub mod monitor;
pub mod output;
pub mod supervisor;
pub mod sys;
mod training;

pub use training::PROGRESS_AGE;

/// The hook's files, and what its protocol.py defines.
mod python {
    include!(concat!(env!("OUT_DIR"), "/python.rs"));
}

//! The entrypoint of a distributed training pod. docs/architecture.md has the map:
//!
//! ```text
//! flags + environment -> platform -> Identity -> coordinator -> Assignment -> framework -> Plan -> supervisor
//! ```

mod checks;
mod cli;
mod dry_run;
mod export;
mod host;
mod install;
mod link;
mod output;
mod preview;
mod run;
mod settings;
mod state_dir;
mod status;
mod supervisor;
mod swarm;
mod sys;
mod torchrun;

pub use cli::main;
#[doc(hidden)]
pub use preview::{Preview, run_options};
#[doc(hidden)]
pub use swarm::Swarm;

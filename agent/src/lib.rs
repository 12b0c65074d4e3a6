//! The entrypoint of a distributed training pod. It wires the other crates together, and docs/architecture.md has the map.

mod checks;
mod cli;
mod dry_run;
mod history;
mod init;
mod install;
mod link;
mod preview;
mod run;
mod settings;
mod slurm;
mod state_dir;
mod status;
mod swarm;
mod torchrun;

pub use cli::main;
#[doc(hidden)]
pub use preview::{Preview, run_options};
#[doc(hidden)]
pub use swarm::Swarm;

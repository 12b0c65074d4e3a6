//! From flags and environment to a [`config::Config`], and from an assignment to the processes to start.
//!
//! Nothing here opens a file or a socket, or starts a process. What it needs of the host comes as a value.

pub mod address;
pub mod buckets;
pub mod checkpoints;
pub mod config;
pub mod export;
pub mod framework;
pub mod google;
pub mod handover;
pub mod host;
pub mod identity;
pub mod launch;
pub mod location;
pub mod logs;
pub mod options;
pub mod parse;
pub mod partition;
mod platform;
pub mod process;
pub mod proxy;
pub mod python;
pub mod reports;
mod resuming;
pub mod settings;
mod size;
#[cfg(test)]
mod tests;
pub mod torchrun;
mod tpu;
pub mod tpu_api;
pub mod usage;
pub mod warm;
pub mod workload;

pub use platform::slurm::first_node;
pub use platform::tfjob::{TF_CLUSTER, with_whole_tf_config};

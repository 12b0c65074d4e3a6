//! Black-box tests of the real binaries.
//!
//! Plain `cargo test` runs those that need only loopback, a shell and Python. The ignored ones need
//! namespaces, tools or a framework, and `make test` runs them. `make test-cluster` runs those in `cluster`,
//! and `make test-release` those in `release`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing, unreachable_pub)]

#[macro_use]
mod harness;

mod any_writer;
mod auto_resume;
mod bad_loss;
mod blame;
mod causes;
mod checkpoint_copies;
mod checkpoint_soak;
mod checkpoints;
mod cluster;
mod corpus;
mod dgl_stand_ins;
mod disks;
mod exact_resumes;
mod export;
mod false_success;
mod findings;
mod generated_scripts;
mod gpus;
mod guides;
mod hangs;
mod health;
mod history;
mod idle_options;
mod kept_partitions;
mod last_upload;
mod launcher;
mod local;
mod logs;
mod loops;
mod lost;
mod machine_checks;
mod monitoring;
mod notify;
mod one_flag;
mod page;
mod partial_restores;
mod partitions;
mod plain_loops;
mod platforms;
mod preemption;
mod proxy;
mod python_hook;
mod real_dgl;
mod real_frameworks;
mod real_jax;
mod real_keras;
mod real_launchers;
mod real_s3;
mod real_slurm;
mod real_torch;
mod release;
mod resume_args;
mod security;
mod shared_history;
mod shared_memory;
mod soak;
mod spares;
mod staging;
mod stalls;
mod starting;
mod status;
mod steps;
mod strangers;
mod supervision;
mod survivors;
mod terminal;
mod torchrun;
mod tpu;
mod uploads;
mod versions;
mod warm;

//! What the agent does only under Slurm, where other users share its node and its network.

pub(crate) mod login;
pub(crate) mod token;

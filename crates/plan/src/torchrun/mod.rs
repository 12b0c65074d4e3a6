//! torchrun's command lines, as settings of ours.

mod arguments;
mod slurm;
#[cfg(test)]
mod tests;
mod translation;
mod workers;

pub use arguments::Arguments;
pub(crate) use translation::Rules;
pub use translation::{Contest, Translation, translate};

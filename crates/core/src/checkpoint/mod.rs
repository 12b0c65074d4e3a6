//! Every decision about a user's files: what the hook has seen goes in, and file operations come out.
//!
//! Anything may be observed, but only a [`Proof`] moves a file or ends a job. An inference, such as from the digits in
//! a name, may narrow what a proof applies to, or lead to a copy or a warning.

mod evidence;
mod journal;
mod layouts;
mod leaving;
mod progress_files;
mod repair;
mod resume_path;
mod review;
mod signatures;
#[cfg(test)]
pub(crate) mod tests;
pub mod watch;

pub use evidence::{Disk, OURS, Operation, Proof};
pub use journal::{Declared, Entry, Journal, Outcome, Save, Write};
pub use layouts::{Search, is_named_like_a_checkpoint};
pub use leaving::LEAVING;
pub use repair::Occasion;
pub use resume_path::resume_path_among;
pub use review::{Findings, Start, Verdict};
pub(crate) use signatures::signing_after;

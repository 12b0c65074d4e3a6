//! The children's output, in whole tagged lines. A blocked stdout holds up the children, and
//! never the agent.

mod archive;
mod fail_pattern;
mod lines;
mod sink;
mod tail;
mod tap;
pub mod terminal;

pub(crate) use archive::RankLog;
pub(crate) use fail_pattern::FailPattern;
pub(crate) use lines::without_colours;
pub use sink::Console;
pub(crate) use tap::{Tap, Wiring};

//! The children's output, in whole tagged lines. A blocked stdout holds up the children, and
//! never the agent.

mod lines;
mod sink;
mod tap;

pub(crate) use sink::Console;
pub(crate) use tap::{Progress, Tap};

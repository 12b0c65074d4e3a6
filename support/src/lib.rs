//! What Paceline's binaries share. It is internal to them, and has no stable interface.
#![doc(hidden)]

pub mod clock;
pub mod completions;
pub mod console;
pub mod credentials;
pub mod http;
pub mod listener;
pub mod log;
pub mod metrics;
pub mod port;
pub mod screen;

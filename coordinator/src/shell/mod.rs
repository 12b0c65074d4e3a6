//! Sockets and the clock around [`paceline_core::coordinator`].

mod access;
mod grpc;
mod hub;
mod metrics;
pub mod page;

pub use grpc::{Server, listen};
pub use hub::{AgentStream, Hub};

//! Sockets and the clock around [`crate::core`].

mod grpc;
mod hub;
mod metrics;
pub mod page;

pub use grpc::{Server, listen};
pub use hub::{Attendance, Hub};

//! Sockets and the clock around [`paceline_core::coordinator`].

mod access;
mod grpc;
mod hub;
mod metrics;
pub(crate) mod page;
mod site;
mod web;

pub use grpc::{Server, listen};
pub use hub::{AgentStream, Hub};
pub use web::routes;

//! Paceline's gRPC protocol, and its conversions to and from the checked types of `paceline-model`.
//!
//! The generated messages in [`v1`] are converted at the edge. A checked value is within the model's
//! limits, and its text is safe to print. Other programs should build on the `.proto` file:
//! the Rust items serve Paceline's own crates.

mod wire;

pub use paceline_model::DEFAULT_PORT;
#[doc(hidden)]
pub use wire::Malformed;

/// The generated messages, client and server.
#[allow(unreachable_pub, clippy::all, clippy::unwrap_used)]
pub mod v1 {
    tonic::include_proto!("paceline.v1");
}

/// The metadata key that names the job of a call.
pub const JOB_HEADER: &str = "paceline-job";
/// The metadata key that holds the token.
pub const TOKEN_HEADER: &str = "authorization-bin";
/// The HTTP header with a reader's tokens, percent-encoded and parted by spaces.
/// Kubernetes' API server would not pass `Authorization` on.
pub const TOKENS_HEADER: &str = "paceline-tokens";
/// The metadata key of a secret number that an agent sends with its stream and with its other calls.
pub const PASS_HEADER: &str = "paceline-pass";

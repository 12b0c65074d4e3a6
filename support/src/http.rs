//! The HTTP port, which only ever reads.

use std::net::SocketAddr;

use axum::Router;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use axum::routing::get;

use crate::listener::{self, Listener};

const MAX_CONNECTIONS: usize = 128;

/// Serves `routes`, `/healthz` and `/readyz` in the background, and says where.
///
/// Both probes pass as soon as the process answers. A TFJob's pods resolve only once they are
/// ready, so readiness that waited for the peers would wait for ever.
pub fn serve(address: SocketAddr, routes: Router) -> Result<SocketAddr, String> {
    let listener =
        listener::bind(address).and_then(|socket| Listener::new(socket, MAX_CONNECTIONS, MAX_CONNECTIONS));
    let listener = listener.map_err(|error| error.to_string())?;
    let bound = listener.address().unwrap_or(address);
    let ok = || get(async || "ok\n");
    let routes =
        routes.route("/healthz", ok()).route("/readyz", ok()).layer(axum::middleware::map_response(close));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(bound)
}

/// The listener ends a connection after a few seconds, so clients must not keep one.
async fn close(mut response: Response) -> Response {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

//! The HTTP port, which only ever reads.

use std::collections::VecDeque;
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::task::JoinHandle;

use crate::listener::{self, Listener};

const MAX_CONNECTIONS: usize = 128;

/// Serves `routes`, `/healthz` and `/readyz` in the background, and says where.
///
/// Both probes pass as soon as the process answers. A TFJob's pods resolve only once they are
/// ready, so readiness that waited for the peers would wait for ever.
pub fn serve(address: SocketAddr, routes: Router) -> Result<SocketAddr, String> {
    let with_the_newest = MAX_CONNECTIONS + 1;
    let listener =
        listener::bind(address).and_then(|socket| Listener::new(socket, with_the_newest, with_the_newest));
    let listener = listener.map_err(|error| error.to_string())?;
    let bound = listener.address().unwrap_or(address);
    let ok = || get(async || "ok\n");
    tokio::spawn(accept(listener, routes.route("/healthz", ok()).route("/readyz", ok())));
    Ok(bound)
}

/// A new connection takes the place of the oldest, so that idle ones cannot keep a probe out.
async fn accept(listener: Listener, routes: Router) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let connection = TokioIo::new(listener.next().await);
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        // The listener ends a connection after a few seconds, so clients must not keep one.
        let service = TowerToHyperService::new(routes.clone());
        open.push_back(tokio::spawn(
            http1::Builder::new().keep_alive(false).serve_connection(connection, service),
        ));
    }
}

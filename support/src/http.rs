//! An HTTP port that idle connections cannot block.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use axum::routing::get;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;
use tonic::transport::server::Connected;
use tower::Layer;

use crate::listener::{self, Connection, Listener};

const MAX_CONNECTIONS: usize = 128;

/// Serves `routes`, `/healthz` and `/readyz` in the background, and says where. A request has its connection's `Lease`.
///
/// Both probes pass as soon as the process answers. A TFJob's pods resolve only once they are
/// ready, so readiness that waited for the peers would wait for ever.
pub fn serve(address: SocketAddr, routes: Router) -> Result<SocketAddr, String> {
    serve_through(address, routes, |connection| std::future::ready(Ok(connection)))
}

/// As [`serve`], with each connection wrapped by `open`, as in TLS.
pub fn serve_through<S, F>(
    address: SocketAddr,
    routes: Router,
    open: impl Fn(Connection) -> F + Send + 'static,
) -> Result<SocketAddr, String>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    F: Future<Output = io::Result<S>> + Send + 'static,
{
    let with_the_newest = MAX_CONNECTIONS + 1;
    let listener =
        listener::bind(address).and_then(|socket| Listener::new(socket, with_the_newest, with_the_newest));
    let listener = listener.map_err(|error| error.to_string())?;
    let bound = listener.address().unwrap_or(address);
    let ok = || get(async || "ok\n");
    let routes = routes.route("/healthz", ok()).route("/readyz", ok());
    tokio::spawn(accept(listener, move |connection| {
        let service = TowerToHyperService::new(Extension(connection.connect_info()).layer(routes.clone()));
        let opened = open(connection);
        tokio::spawn(async {
            let Ok(stream) = opened.await else { return };
            // The listener ends a connection after a few seconds, so clients must not keep one.
            let _ =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service).await;
        })
    }));
    Ok(bound)
}

/// A new connection takes the place of the oldest, so that idle ones cannot keep a probe out.
async fn accept(listener: Listener, answer: impl Fn(Connection) -> JoinHandle<()>) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let connection = listener.next().await;
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        open.push_back(answer(connection));
    }
}

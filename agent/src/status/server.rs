//! Answers on the Unix socket and the HTTP port.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use paceline_proto::JobStatus;
use paceline_support::http;
use paceline_support::metrics::Scrape;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

use super::{Query, Request, metrics};
use crate::link::Route;

const REQUEST_BYTES: u64 = 4096;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Desk {
    pub route: Route,
    pub queries: mpsc::Sender<Query>,
}

impl Desk {
    pub(crate) fn serve_socket(&self, listener: UnixListener) {
        let desk = self.clone();
        tokio::task::spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::task::spawn_local(tokio::time::timeout(
                        EXCHANGE_TIMEOUT,
                        desk.clone().answer(stream),
                    ))),
                    // Out of file descriptors, most likely. Trying again at once would spin.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        });
    }

    pub(crate) fn serve_http(&self, address: SocketAddr) -> Result<SocketAddr, String> {
        let desk = self.clone();
        http::serve(address, Router::new().route("/metrics", get(move || desk.clone().measure())))
    }

    async fn measure(self) -> Scrape {
        let knowledge = self.ask(Query::Knowledge).await;
        let mut scrape = Scrape::default();
        knowledge.iter().for_each(|knowledge| metrics::measure(&mut scrape, knowledge));
        if let Route::Embedded { hub, .. } = &self.route {
            hub.measure(&mut scrape);
        }
        scrape
    }

    async fn answer(self, mut stream: UnixStream) -> std::io::Result<()> {
        let mut line = String::new();
        BufReader::new((&mut stream).take(REQUEST_BYTES)).read_line(&mut line).await?;
        let answer = match serde_json::from_str(&line)? {
            Request::Status => serde_json::to_vec(&self.status().await)?,
            Request::Stacks => serde_json::to_vec(&self.stacks().await)?,
        };
        stream.write_all(&answer).await
    }

    async fn ask<T>(&self, query: fn(oneshot::Sender<T>) -> Query) -> Result<T, String> {
        let (sender, answer) = oneshot::channel();
        let _ = self.queries.send(query(sender)).await;
        answer.await.map_err(|_| "the agent is exiting".into())
    }

    async fn status(&self) -> Result<JobStatus, String> {
        let knowledge = self.ask(Query::Knowledge).await?;
        if knowledge.coordinator_error.is_some() {
            return Ok(knowledge);
        }
        Ok(self
            .route
            .status()
            .await
            .unwrap_or_else(|error| JobStatus { coordinator_error: Some(error), ..knowledge }))
    }

    async fn stacks(&self) -> Result<String, String> {
        let error = match self.route.stacks().await {
            Ok(text) => return Ok(text),
            Err(error) => error,
        };
        let machine = self.ask(Query::Knowledge).await?.machines.first().map_or(0, |machine| machine.id);
        let own = paceline_coordinator::core::describe_stacks(machine, self.ask(Query::Stacks).await?);
        Ok(format!("only this machine is shown, as the coordinator cannot be asked: {error}\n{own}"))
    }
}

//! Answers on the Unix socket and the HTTP port.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use paceline_coordinator::shell;
use paceline_model::{Detail, Excerpt, JobStatus, LogQuery};
use paceline_process::disk::Disk;
use paceline_support::credentials::Credentials;
use paceline_support::http;
use paceline_support::metrics::Scrape;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};

use super::{Query, Request};
use crate::link::Route;
use crate::state_dir;

const REQUEST_BYTES: u64 = 64 * 1024;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct StatusServer {
    pub route: Route,
    pub has_token: bool,
    /// When the metrics were last read.
    pub scraped: watch::Sender<Option<Instant>>,
    pub queries: mpsc::Sender<Query>,
}

impl StatusServer {
    pub(crate) fn serve_socket(&self, listener: std::os::unix::net::UnixListener) -> std::io::Result<()> {
        let (server, listener) = (self.clone(), UnixListener::from_std(listener)?);
        tokio::task::spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::task::spawn_local(tokio::time::timeout(
                        EXCHANGE_TIMEOUT,
                        server.clone().answer(stream),
                    ))),
                    // Out of file descriptors, most likely. Trying again at once would spin.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        });
        Ok(())
    }

    /// Each call sees, in the background, that the socket is still in `folder`.
    pub(crate) fn mender(self, folder: PathBuf, patience: Duration) -> impl Fn() {
        let disk = Disk::default();
        move || {
            let (server, folder) = (self.clone(), folder.clone());
            let socket = disk.run(patience, move || state_dir::repair(&folder));
            tokio::task::spawn_local(async move {
                socket.await.flatten().map(|socket| server.serve_socket(socket))
            });
        }
    }

    pub(crate) fn serve_http(
        &self,
        address: SocketAddr,
        credentials: &Credentials,
    ) -> Result<SocketAddr, String> {
        let page = match &self.route {
            Route::Embedded { hub, .. } => shell::routes(hub, credentials),
            Route::Remote(_) => Router::new()
                .route("/", get(async || (StatusCode::NOT_FOUND, "the page is on the job's coordinator\n"))),
        };
        let server = self.clone();
        http::serve(address, page.route("/metrics", get(move || server.clone().measure())))
    }

    async fn measure(self) -> Scrape {
        let mut scrape = self.ask(Query::Metrics).await.unwrap_or_default();
        if let Route::Embedded { hub, .. } = &self.route {
            hub.measure(&mut scrape);
        }
        self.scraped.send_replace(Some(Instant::now()));
        scrape
    }

    async fn answer(self, mut stream: UnixStream) -> std::io::Result<()> {
        let mut line = String::new();
        BufReader::new((&mut stream).take(REQUEST_BYTES)).read_line(&mut line).await?;
        let answer = match serde_json::from_str(&line)? {
            Request::Status(detail) => serde_json::to_vec(&self.status(detail).await)?,
            Request::Environment => serde_json::to_vec(
                &self.ask(Query::Environment).await.map(|shown| shown.with_token(self.has_token)),
            )?,
            Request::Logs(query) => serde_json::to_vec(&self.logs(query).await)?,
            Request::Save(ticket) => serde_json::to_vec(&self.route.request_save(ticket).await)?,
            Request::Stacks => serde_json::to_vec(&self.stacks().await)?,
        };
        stream.write_all(&answer).await
    }

    async fn ask<T>(&self, query: impl FnOnce(oneshot::Sender<T>) -> Query) -> Result<T, String> {
        let (sender, answer) = oneshot::channel();
        let _ = self.queries.send(query(sender)).await;
        answer.await.map_err(|_| "the agent is exiting".into())
    }

    async fn status(&self, detail: Option<Detail>) -> Result<(JobStatus, Option<u32>), String> {
        let mut known = self.ask(Query::Status).await?;
        let own = known.machines.first().map(|machine| machine.id);
        let Some(detail) = detail.filter(|_| known.coordinator_error.is_none()) else {
            return Ok((known, own));
        };
        let mut status = match self.route.status(detail).await {
            Ok(status) => status,
            Err(error) => return Ok((JobStatus { coordinator_error: Some(error), ..known }, own)),
        };
        // Of our own processes we know more than our last heartbeat said.
        let listed = status.machines.iter_mut().find(|machine| Some(machine.id) == own);
        if let Some((listed, fresh)) =
            listed.zip(known.machines.pop()).filter(|(listed, fresh)| listed.state == fresh.state)
        {
            (listed.processes, listed.gpus, listed.progress_age) =
                (fresh.processes, fresh.gpus, fresh.progress_age);
            status.progress_age = status.progress_age.into_iter().chain(known.progress_age).min();
        }
        Ok((status, own))
    }

    /// Our own logs need no coordinator.
    async fn logs(&self, query: LogQuery) -> Result<Excerpt, String> {
        let known = self.ask(Query::Status).await?;
        let own = known.machines.first().map(|machine| machine.id);
        // Asked even for another machine's, so that this agent knows that it is being followed.
        let here = self.ask(|asker| Query::Logs(query.clone(), asker)).await?;
        // A rank that was here may be another machine's by now.
        let is_past = query.attempt.is_none() && known.machines.iter().any(|machine| machine.slot.is_none());
        let is_ours =
            query.machine.map_or(query.rank.is_none() || !(here.pieces.is_empty() || is_past), |machine| {
                Some(machine) == own
            });
        if is_ours {
            return Ok(here);
        }
        let is_cut_off = known.coordinator_error.is_some();
        self.route.logs(query).await.map_err(|error| match is_cut_off {
            true => {
                format!("those logs are not on this machine, and the coordinator cannot be asked: {error}")
            }
            false => error,
        })
    }

    async fn stacks(&self) -> Result<String, String> {
        let error = match self.route.stacks().await {
            Ok(text) => return Ok(text),
            Err(error) => error,
        };
        let machine = self.ask(Query::Status).await?.machines.first().map_or(0, |machine| machine.id);
        let own = paceline_core::stacks::describe(machine, self.ask(Query::Stacks).await?);
        Ok(format!("only this machine is shown, as the coordinator cannot be asked: {error}\n{own}"))
    }
}

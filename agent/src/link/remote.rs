//! The gRPC client.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use paceline_core::lifecycle::Event;
use paceline_model::saving::Outcome;
use paceline_model::{Detail, Directive, Excerpt, JobStatus, LogQuery, Report, Want, limits, text};
use paceline_plan::address::HostPort;
use paceline_plan::config::Config;
use paceline_plan::identity::Meeting;
use paceline_proto::{PASS_HEADER, v1};
use paceline_support::credentials::Credentials;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Request, Status};

use super::{News, Refusals, Uplink, dial};

type Client = v1::coordinator_client::CoordinatorClient<tonic::transport::Channel>;

const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// For an answer that the coordinator has to get from other machines.
const RELAY_TIMEOUT: Duration = Duration::from_secs(9);
const HEAD_START_OF_DNS: Duration = Duration::from_millis(200);
/// While the job waits, how often we ask whether the name still leads to this coordinator.
const RECHECK_NAME: Duration = Duration::from_secs(5);

pub(crate) struct Remote {
    target: HostPort,
    job: String,
    credentials: Credentials,
    /// Shows a coordinator with no token that a call is this agent's.
    pass: u64,
    ipv4_only: bool,
    /// The target is a pod, whose old address may by now be another job's.
    is_pod: bool,
    /// Who last answered, and when. For a while it is tried too, as DNS may be stale or down.
    last_good: Mutex<Option<(SocketAddr, Instant)>>,
    /// The last order on this stream was not to wait.
    is_busy: AtomicBool,
    has_answered: AtomicBool,
}

/// Why a stream could not be had, or ended.
enum LinkError {
    Passing(String),
    /// Whoever answered will not have us.
    Refusal(String),
}

impl LinkError {
    fn of_transport(error: &(dyn std::error::Error + 'static)) -> Self {
        let text = text::line(&text::explain(error), limits::LINE_BYTES);
        if ["invalid peer certificate", "received corrupt message"].iter().any(|mark| text.contains(mark)) {
            return Self::Refusal(format!("TLS failed: {text}"));
        }
        Self::Passing(text)
    }
}

impl From<Status> for LinkError {
    fn from(status: Status) -> Self {
        let message = text::line(status.message(), limits::LINE_BYTES);
        match (status.code(), std::error::Error::source(&status)) {
            (_, Some(source)) => match Self::of_transport(source) {
                Self::Passing(_) => Self::Passing("the connection was lost".into()),
                refusal => refusal,
            },
            (
                Code::Unauthenticated
                | Code::PermissionDenied
                | Code::FailedPrecondition
                | Code::InvalidArgument
                | Code::OutOfRange,
                _,
            ) => Self::Refusal(message),
            (Code::Unimplemented, _) => {
                Self::Refusal("it is not a Paceline coordinator of a release that this agent can use".into())
            }
            _ => Self::Passing(message),
        }
    }
}

impl Remote {
    pub(crate) fn new(config: &Config, credentials: &Credentials, target: &HostPort) -> Self {
        Self {
            target: target.clone(),
            job: config.identity.job.clone(),
            credentials: credentials.clone(),
            // The hasher's key is from the kernel, whereas fastrand's numbers can be foreseen.
            pass: RandomState::new().hash_one(()),
            ipv4_only: config.needs.primary_ipv4 && config.advertise.is_none(),
            is_pod: matches!(config.identity.meeting, Meeting::Leader(_)),
            last_good: Mutex::default(),
            is_busy: AtomicBool::default(),
            has_answered: AtomicBool::default(),
        }
    }

    /// Runs one stream to its end. `None` if it was we who ended it.
    pub(super) async fn attend(&self, news: &mpsc::Sender<News>, refusals: &mut Refusals) -> Option<Event> {
        let socket = match self.dial().await {
            Ok(socket) => socket,
            Err(reason) => return Some(Event::Disconnected(reason)),
        };
        let peer = socket.peer_addr().ok();
        let (uplink, reports, dropped) =
            Uplink::new(socket.local_addr().ok().map(|local| local.ip().to_canonical()));
        news.send(News::Connected(uplink)).await.ok()?;
        let error = tokio::select! {
            _ = dropped => return None,
            () = self.name_moves_away(peer) => LinkError::Passing("its name now resolves to another address".into()),
            Err(error) = self.exchange(socket, reports, news, refusals) => error,
        };
        let may_be_stale =
            self.is_pod && self.target.ip().is_none() && peer.is_some_and(|peer| !peer.ip().is_loopback());
        Some(match error {
            LinkError::Refusal(reason) if may_be_stale && !refusals.is_believed(Instant::now()) => {
                Event::Disconnected(format!("refused, perhaps by another job at a stale address: {reason}"))
            }
            LinkError::Refusal(reason) => Event::Refused(reason),
            LinkError::Passing(reason) if self.has_answered.load(Ordering::Relaxed) => {
                Event::Disconnected(reason)
            }
            // A TLS peer that dislikes us may just close, which cannot be told from a crash.
            LinkError::Passing(reason) => {
                Event::Disconnected(match self.credentials.client_tls(&self.target.host) {
                    Some(_) => format!(
                        "{reason}; perhaps it has no TLS, or needs a certificate that it trusts (--tls-cert)"
                    ),
                    None => format!("{reason}; if it uses TLS, set --tls-ca"),
                })
            }
        })
    }

    async fn exchange(
        &self,
        socket: TcpStream,
        reports: mpsc::UnboundedReceiver<Report>,
        news: &mpsc::Sender<News>,
        refusals: &mut Refusals,
    ) -> Result<std::convert::Infallible, LinkError> {
        let peer = socket.peer_addr().ok();
        self.is_busy.store(false, Ordering::Relaxed);
        let mut client = self.client(socket).await?;
        let reports = UnboundedReceiverStream::new(reports).map(v1::Report::from);
        let mut directives = client.attend(self.request(reports)).await?.into_inner();
        while let Some(directive) = directives.message().await? {
            let directive =
                Directive::try_from(directive).map_err(|error| LinkError::Refusal(error.to_string()))?;
            let want = directive.order.as_ref().map(|order| &order.want);
            let is_dismissal = want == Some(&Want::Dismiss);
            if let Some(want) = want {
                self.is_busy.store(*want != Want::Wait, Ordering::Relaxed);
            }
            self.remember(peer);
            refusals.end();
            self.has_answered.store(true, Ordering::Relaxed);
            let _ = news.send(News::Event(Event::Directive(directive))).await;
            if is_dismissal {
                // The leader outlives us by waiting for this connection to close.
                return std::future::pending().await;
            }
        }
        Err(LinkError::Passing("it closed the connection".into()))
    }

    /// A replaced leader that is still alive would otherwise keep those who reached it first.
    async fn name_moves_away(&self, peer: Option<SocketAddr>) {
        let Some(peer) = peer.filter(|_| self.target.ip().is_none()) else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(RECHECK_NAME.mul_f64(1.0 + fastrand::f64())).await;
            if !self.is_busy.load(Ordering::Relaxed)
                && let Ok(addresses) = dial::resolve(&self.target, self.ipv4_only).await
                && !addresses.contains(&peer)
                // A stale answer may lead to a leader that is gone.
                && dial::connect(addresses).await.is_ok()
                && !self.is_busy.load(Ordering::Relaxed)
            {
                self.remember(None);
                return;
            }
        }
    }

    pub(super) async fn status(&self, detail: Detail) -> Result<JobStatus, String> {
        let reply = self.call(STATUS_TIMEOUT, Client::get_status, detail.into()).await?;
        serde_json::from_str(&reply.json).map_err(|error| format!("its answer cannot be read: {error}"))
    }

    pub(super) async fn stacks(&self) -> Result<String, String> {
        Ok(self.call(RELAY_TIMEOUT, Client::get_stacks, v1::GetStacksRequest {}).await?.text)
    }

    pub(super) async fn request_save(&self, ticket: u64) -> Result<Outcome, String> {
        Ok(self.call(RELAY_TIMEOUT, Client::request_save, v1::SaveRequest { ticket }).await?.into())
    }

    pub(super) async fn logs(&self, query: LogQuery) -> Result<Excerpt, String> {
        Ok(self.call(RELAY_TIMEOUT, Client::get_logs, query.into()).await?.into())
    }

    async fn call<M, T>(
        &self,
        timeout: Duration,
        method: impl AsyncFnOnce(&mut Client, Request<M>) -> Result<tonic::Response<T>, Status>,
        message: M,
    ) -> Result<T, String> {
        let reply = async {
            let mut client = self.client(self.dial().await.map_err(LinkError::Passing)?).await?;
            Ok(method(&mut client, self.request(message)).await?.into_inner())
        };
        let reply = tokio::time::timeout(timeout, reply).await.map_err(|_| "it does not answer")?;
        reply.map_err(|(LinkError::Passing(text) | LinkError::Refusal(text))| text)
    }

    async fn dial(&self) -> Result<TcpStream, String> {
        let by_name = async {
            let socket = dial::connect(dial::resolve(&self.target, self.ipv4_only).await?).await?;
            self.remember(socket.peer_addr().ok());
            Ok(socket)
        };
        let recent =
            self.last_good.lock().filter(|(_, heard)| heard.elapsed() < 2 * limits::RECONNECT_WINDOW);
        let Some((last_good, _)) = recent else { return by_name.await };
        let by_memory = async {
            tokio::time::sleep(HEAD_START_OF_DNS).await;
            match dial::connect(vec![last_good]).await {
                Ok(socket) => socket,
                Err(_) => std::future::pending().await,
            }
        };
        tokio::pin!(by_name, by_memory);
        tokio::select! {
            socket = &mut by_memory => Ok(socket),
            dialed = &mut by_name => match dialed {
                Err(error) if self.target.ip().is_none() => {
                    tokio::time::timeout(2 * HEAD_START_OF_DNS, by_memory).await.map_err(|_| error)
                }
                dialed => dialed,
            },
        }
    }

    fn remember(&self, peer: Option<SocketAddr>) {
        *self.last_good.lock() = peer.map(|peer| (peer, Instant::now()));
    }

    /// A channel over this one socket. Left to itself, tonic would redial behind our back.
    async fn client(&self, socket: TcpStream) -> Result<Client, LinkError> {
        let endpoint = self.credentials.endpoint(&self.target).map_err(LinkError::Refusal)?;
        let socket = Cell::new(Some(TokioIo::new(socket)));
        let connector = tower::service_fn(move |_| {
            std::future::ready(socket.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
        });
        let channel = endpoint
            .connect_with_connector(connector)
            .await
            .map_err(|error| LinkError::of_transport(&error))?;
        Ok(Client::new(channel).max_decoding_message_size(limits::REPLY_BYTES))
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = self.credentials.request(&self.job, message);
        request.metadata_mut().insert(PASS_HEADER, self.pass.into());
        request
    }
}

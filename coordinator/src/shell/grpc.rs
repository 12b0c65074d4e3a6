//! The gRPC service: who may call, and what is malformed.

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use paceline_core::coordinator::Stranger;
use paceline_model::{Directive, Listing, Report, limits, text};
use paceline_proto::v1::coordinator_server::{Coordinator, CoordinatorServer};
use paceline_proto::{JOB_HEADER, PASS_HEADER, TOKEN_HEADER, v1};
use paceline_support::credentials::Credentials;
use paceline_support::listener::{Lease, Listener, PATIENCE};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::Stream;
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::MetadataMap;
use tonic::transport::server::TlsConnectInfo;
use tonic::{Request, Response, Status, Streaming};

use super::{AgentStream, Hub, access};
use crate::history::Refusal;
use crate::reader::{FOR_INSIDERS, Reader};

const NEEDS_TOKEN: &str = "it needs a token: set --token-file or PACELINE_TOKEN";
const MAX_CONNECTIONS: u64 = 65_536;
const MAX_STRANGERS: u64 = 4096;
const STREAMS_PER_CONNECTION: u32 = 8;
/// For peers to read their last order and go.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Server {
    address: SocketAddr,
    hub: Hub,
    accepting: JoinHandle<()>,
    drained: Pin<Box<dyn Future<Output = ()>>>,
}

/// Serves `hub` in the background, for any job or for `only_job`.
pub fn listen(
    socket: std::net::TcpListener,
    hub: &Hub,
    credentials: &Credentials,
    only_job: Option<&str>,
) -> Result<Server, String> {
    let mut builder = credentials.server()?.max_concurrent_streams(STREAMS_PER_CONNECTION);
    let connections = connection_limit();
    let listener = Listener::new(socket, connections as usize, MAX_STRANGERS.min(connections / 2) as usize);
    let (address, listener) = listener
        .and_then(|listener| Ok((listener.address()?, listener)))
        .map_err(|error| format!("cannot listen: {error}"))?;
    if credentials.is_open() && !address.ip().is_loopback() {
        tracing::warn!(
            "no token is set, so anyone who can reach port {} can take a free place in a job",
            address.port()
        );
    }

    let service =
        Service { hub: hub.clone(), credentials: credentials.clone(), only_job: only_job.map(Into::into) };
    let (_, health) = tonic_health::server::health_reporter();
    let router = builder
        .add_service(health)
        .add_service(CoordinatorServer::new(service).max_decoding_message_size(limits::REPORT_BYTES));
    let (sender, accepted) = mpsc::channel::<std::io::Result<_>>(1);
    tokio::spawn(router.serve_with_incoming(ReceiverStream::new(accepted)));
    let drained = Box::pin(listener.drained());
    let accepting =
        tokio::spawn(async move { while sender.send(Ok(listener.next().await)).await.is_ok() {} });
    Ok(Server { address, hub: hub.clone(), accepting, drained })
}

/// Raises the limit on open files, and keeps some back for pipes, probes and the status socket.
fn connection_limit() -> u64 {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return MAX_CONNECTIONS };
    let wanted = hard.min(2 * MAX_CONNECTIONS).max(soft);
    let files = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted);
    (files - (files / 4).min(2048)).min(MAX_CONNECTIONS)
}

impl Server {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn shut_down(self) {
        self.accepting.abort();
        self.hub.close();
        let _ = tokio::time::timeout(FAREWELL, self.drained).await;
    }
}

struct Service {
    hub: Hub,
    credentials: Credentials,
    only_job: Option<String>,
}

impl Service {
    /// With no `job`, only the coordinator's own token will do.
    fn check_token<T>(&self, request: &Request<T>, job: Option<&str>) -> Result<(), Status> {
        let Some(token) = &self.credentials.token else { return Ok(()) };
        let (opens, why_not) = match (presented(request), job) {
            (None, _) => (false, NEEDS_TOKEN),
            (Some(it), Some(job)) => (token.opens(job, &it), "the token is wrong for this job"),
            (Some(it), None) => {
                (token.matches(&it), "only the coordinator's own token lists its jobs; name a job")
            }
        };
        if opens { Ok(()) } else { Err(Status::unauthenticated(why_not)) }
    }

    /// The job that this call is about, if the caller may act on it.
    fn authorize<T>(&self, request: &Request<T>) -> Result<String, Status> {
        let job = request.metadata().get(JOB_HEADER).and_then(|job| job.to_str().ok()).unwrap_or_default();
        self.check_token(request, Some(job))?;
        text::check_job_name(job).map_err(Status::invalid_argument)?;
        match &self.only_job {
            Some(only) if only != job => Err(Status::permission_denied(format!(
                "--job is {job} on this machine and {only} on the leader"
            ))),
            _ => Ok(job.into()),
        }
    }

    /// `None` if a token, a certificate or its user vouches for the caller.
    async fn stranger(&self, lease: &Lease, metadata: &MetadataMap) -> Option<Stranger> {
        self.credentials.is_open().then_some(())?;
        let user = access::local_user(lease).await;
        let pass = metadata.get(PASS_HEADER).and_then(|pass| pass.to_str().ok()?.parse().ok());
        let at = Stranger::At(lease.peer.ip().to_canonical(), user);
        match user {
            Some(user) if access::is_owner(user) => None,
            // Another user may be a proxy, as in a service mesh, so that alone keeps nobody out.
            _ => Some(pass.map_or(at, Stranger::Pass)),
        }
    }

    /// The job that this call is about, and whether the caller may read what it wrote and make it save.
    async fn authorize_reader<T: Sync>(&self, request: &Request<T>) -> Result<(String, bool), Status> {
        let job = self.authorize(request)?;
        let stranger = self.stranger(lease(request)?, request.metadata()).await;
        let is_insider = stranger.is_none_or(|stranger| self.hub.is_member(&job, stranger));
        Ok((job, is_insider))
    }

    /// For a call about whichever jobs the caller may read.
    async fn reader<T: Sync>(&self, request: &Request<T>) -> Result<Reader, Status> {
        let Some(own) = self.credentials.token.clone() else {
            let stranger = self.stranger(lease(request)?, request.metadata()).await;
            return Ok(stranger.map_or(Reader::Trusted, |_| Reader::Stranger));
        };
        let presented = presented(request).ok_or_else(|| Status::unauthenticated(NEEDS_TOKEN))?;
        Ok(Reader::Holder { own, presented: vec![presented] })
    }

    async fn authorize_insider<T: Sync>(&self, request: &Request<T>) -> Result<String, Status> {
        let (job, is_insider) = self.authorize_reader(request).await?;
        is_insider.then_some(job).ok_or_else(|| Status::permission_denied(FOR_INSIDERS))
    }
}

fn presented<T>(request: &Request<T>) -> Option<Vec<u8>> {
    Some(request.metadata().get_bin(TOKEN_HEADER)?.to_bytes().ok()?.into())
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Denied(why) => Self::permission_denied(why),
            Refusal::Unavailable(why) => Self::failed_precondition(why),
        }
    }
}

fn lease<T>(request: &Request<T>) -> Result<&Lease, Status> {
    let under_tls = || request.extensions().get::<TlsConnectInfo<Lease>>().map(TlsConnectInfo::get_ref);
    let lease = request.extensions().get::<Lease>().or_else(under_tls);
    lease.ok_or_else(|| Status::internal("the connection has no lease"))
}

fn json(value: &impl serde::Serialize) -> Result<String, Status> {
    serde_json::to_string(value).map_err(|error| Status::internal(error.to_string()))
}

fn no_such_job(job: &str) -> Status {
    Status::not_found(format!("the coordinator knows no job named {job}"))
}

#[tonic::async_trait]
impl Coordinator for Service {
    type AttendStream = Session;

    async fn attend(&self, request: Request<Streaming<v1::Report>>) -> Result<Response<Session>, Status> {
        let job = self.authorize(&request)?;
        let lease = lease(&request)?.clone();
        let (metadata, _, reports) = request.into_parts();
        let stranger = self.stranger(&lease, &metadata).await;
        let (agent, directives) = self.hub.attend(lease.local.map(|local| local.ip().to_canonical()));
        stranger.into_iter().for_each(|stranger| agent.distrust(stranger));
        Ok(Response::new(Session { job, lease, lease_term: PATIENCE, reports, agent, directives }))
    }

    async fn get_status(
        &self,
        request: Request<v1::GetStatusRequest>,
    ) -> Result<Response<v1::GetStatusResponse>, Status> {
        let (job, is_insider) = self.authorize_reader(&request).await?;
        let status = self.hub.status(&job, request.into_inner().into()).ok_or_else(|| no_such_job(&job))?;
        let status = if is_insider { status } else { access::without_text(status, FOR_INSIDERS) };
        Ok(Response::new(v1::GetStatusResponse { json: json(&status)? }))
    }

    async fn list_jobs(
        &self,
        request: Request<v1::ListJobsRequest>,
    ) -> Result<Response<v1::ListJobsResponse>, Status> {
        self.check_token(&request, None)?;
        let is_stranger = self.stranger(lease(&request)?, request.metadata()).await.is_some();
        let visible = |status| if is_stranger { access::without_text(status, FOR_INSIDERS) } else { status };
        let jobs = Vec::from_iter(self.hub.summaries().into_iter().map(visible));
        Ok(Response::new(v1::ListJobsResponse { json: json(&jobs)? }))
    }

    async fn list_history(
        &self,
        request: Request<v1::HistoryQuery>,
    ) -> Result<Response<v1::Listing>, Status> {
        let reader = self.reader(&request).await?;
        let records = self.hub.history()?.records(request.into_inner().into(), &reader).await?;
        Ok(Response::new(v1::Listing { json: json(&records)? }))
    }

    async fn list_nodes(&self, request: Request<v1::HistoryQuery>) -> Result<Response<v1::Listing>, Status> {
        let reader = self.reader(&request).await?;
        let nodes = self.hub.history()?.nodes(request.into_inner().into(), &reader).await?;
        Ok(Response::new(v1::Listing { json: json(&nodes)? }))
    }

    async fn list_events(
        &self,
        request: Request<v1::ListEventsRequest>,
    ) -> Result<Response<v1::Listing>, Status> {
        self.check_token(&request, None)?;
        if self.reader(&request).await?.is_stranger() {
            return Err(Status::permission_denied(FOR_INSIDERS));
        }
        let events = Listing { items: self.hub.events_after(request.get_ref().after), warning: None };
        Ok(Response::new(v1::Listing { json: json(&events)? }))
    }

    async fn get_logs(&self, request: Request<v1::LogQuery>) -> Result<Response<v1::Excerpt>, Status> {
        let job = self.authorize_insider(&request).await?;
        let excerpt = self.hub.logs(&job, request.into_inner().into()).await.map_err(Status::not_found)?;
        Ok(Response::new(excerpt.into()))
    }

    async fn request_save(
        &self,
        request: Request<v1::SaveRequest>,
    ) -> Result<Response<v1::SaveOutcome>, Status> {
        let job = self.authorize_insider(&request).await?;
        let outcome =
            self.hub.request_save(&job, request.get_ref().ticket).ok_or_else(|| no_such_job(&job))?;
        Ok(Response::new(outcome.into()))
    }

    async fn get_stacks(
        &self,
        request: Request<v1::GetStacksRequest>,
    ) -> Result<Response<v1::GetStacksResponse>, Status> {
        let job = self.authorize_insider(&request).await?;
        let text = self.hub.stacks(&job).await.ok_or_else(|| no_such_job(&job))?;
        Ok(Response::new(v1::GetStacksResponse { text }))
    }
}

/// Both directions of one agent's stream, so that the end of either ends both.
struct Session {
    job: String,
    lease: Lease,
    lease_term: Duration,
    reports: Streaming<v1::Report>,
    agent: AgentStream,
    directives: mpsc::Receiver<Directive>,
}

impl Session {
    fn receive(&mut self, report: v1::Report) -> Result<(), Status> {
        let report =
            Report::try_from(report).map_err(|error| Status::failed_precondition(error.to_string()))?;
        if let Some(hello) = &report.hello {
            if hello.job != self.job {
                return Err(Status::permission_denied("the report is about another job than the call"));
            }
            self.lease_term = PATIENCE + hello.lost_after;
        }
        self.lease.renew(self.lease_term);
        self.agent.report(report);
        Ok(())
    }
}

impl Stream for Session {
    type Item = Result<v1::Directive, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Poll::Ready(directive) = self.directives.poll_recv(context) {
                return Poll::Ready(directive.map(|directive| Ok(directive.into())));
            }
            let Some(report) = std::task::ready!(Pin::new(&mut self.reports).poll_next(context)) else {
                return Poll::Ready(None);
            };
            if let Err(status) = report.and_then(|report| self.receive(report)) {
                return Poll::Ready(Some(Err(status)));
            }
        }
    }
}

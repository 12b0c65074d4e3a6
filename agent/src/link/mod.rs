//! Keeps one stream to the coordinator, in this process or across the network.

mod dial;
pub(crate) mod probe;
mod refusals;
mod remote;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use paceline_coordinator::shell::Hub;
use paceline_core::lifecycle::Event;
use paceline_model::saving::Outcome;
use paceline_model::{Detail, Excerpt, JobStatus, LogQuery, Report};
use refusals::Refusals;
pub(crate) use remote::Remote;
use tokio::sync::{mpsc, oneshot};

/// With jitter of as much again, so that a restarted coordinator is not met by every agent at once.
const REDIALS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(1))
    .with_max_delay(Duration::from_millis(500))
    .with_jitter()
    .without_max_times();
/// A stream that lasts this long starts the pauses afresh.
const SETTLED_AFTER: Duration = Duration::from_secs(1);
/// A coordinator that outruns us is held back by the stream's flow control.
const UNREAD_NEWS: usize = 64;
const REBUILDING: &str = "the job is being rebuilt";

#[derive(Clone)]
pub(crate) enum Route {
    Embedded { hub: Hub, job: String },
    Remote(std::sync::Arc<Remote>),
}

pub(crate) enum News {
    Connected(Uplink),
    Event(Event),
}

/// The sending half of one stream. Dropping it ends the stream, and another is dialed.
pub(crate) struct Uplink {
    /// Our address on the route to the coordinator.
    pub address: Option<IpAddr>,
    reports: mpsc::UnboundedSender<Report>,
    _held: oneshot::Sender<()>,
}

impl Uplink {
    /// Also gives the reports, and a future that ends when the uplink is dropped.
    fn new(address: Option<IpAddr>) -> (Self, mpsc::UnboundedReceiver<Report>, oneshot::Receiver<()>) {
        let ((reports, sent), (_held, dropped)) = (mpsc::unbounded_channel(), oneshot::channel());
        (Self { address, reports, _held }, sent, dropped)
    }

    pub(crate) fn send(&self, report: Report) {
        // If the stream has ended, the news of that is on its way.
        let _ = self.reports.send(report);
    }
}

impl Route {
    pub(crate) fn keep_connected(self) -> mpsc::Receiver<News> {
        let (news, receiver) = mpsc::channel(UNREAD_NEWS);
        tokio::spawn(async move {
            let (mut pauses, mut refusals) = (REDIALS.build(), Refusals::default());
            while !news.is_closed() {
                let began = Instant::now();
                let ending = match &self {
                    Self::Embedded { hub, .. } => attend_here(hub, &news).await,
                    Self::Remote(remote) => remote.attend(&news, &mut refusals).await,
                };
                if let Some(event) = ending {
                    let _ = news.send(News::Event(event)).await;
                }
                pauses = if began.elapsed() > SETTLED_AFTER { REDIALS.build() } else { pauses };
                tokio::time::sleep(pauses.next().unwrap_or_default()).await;
            }
        });
        receiver
    }

    pub(crate) async fn status(&self, detail: Detail) -> Result<JobStatus, String> {
        match self {
            Self::Embedded { hub, job } => hub.status(job, detail).ok_or(REBUILDING.into()),
            Self::Remote(remote) => remote.status(detail).await,
        }
    }

    pub(crate) async fn logs(&self, query: LogQuery) -> Result<Excerpt, String> {
        match self {
            Self::Embedded { hub, job } => hub.logs(job, query).await,
            Self::Remote(remote) => remote.logs(query).await,
        }
    }

    pub(crate) async fn request_save(&self, ticket: u64) -> Result<Outcome, String> {
        match self {
            Self::Embedded { hub, job } => hub.request_save(job, ticket).ok_or(REBUILDING.into()),
            Self::Remote(remote) => remote.request_save(ticket).await,
        }
    }

    pub(crate) async fn stacks(&self) -> Result<String, String> {
        match self {
            Self::Embedded { hub, job } => hub.stacks(job).await.ok_or(REBUILDING.into()),
            Self::Remote(remote) => remote.stacks().await,
        }
    }
}

async fn attend_here(hub: &Hub, news: &mpsc::Sender<News>) -> Option<Event> {
    let (stream, mut directives) = hub.attend(None);
    let (uplink, mut reports, _) = Uplink::new(None);
    news.send(News::Connected(uplink)).await.ok()?;
    loop {
        tokio::select! {
            report = reports.recv() => stream.report(report?),
            directive = directives.recv() => match directive {
                Some(directive) => news.send(News::Event(Event::Directive(directive))).await.ok()?,
                None => return Some(Event::Disconnected("it is rebuilding the job".into())),
            },
        }
    }
}

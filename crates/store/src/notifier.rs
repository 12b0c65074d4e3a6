//! Posts events to the URL of `--notify`, in order and in the background. No message shows that URL.

use std::time::Duration;

use http::{Request, StatusCode, Uri, header};
use paceline_plan::buckets::Settings;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout, timeout_at};

use crate::backoff::Backoff;
use crate::client::Client;

const QUEUED: usize = 64;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// Counted from the event, so that an outage cannot hold the verdict behind old news.
const RETRIED_FOR: Duration = Duration::from_secs(60);

pub struct Notifier {
    queue: mpsc::Sender<(Instant, Value)>,
    posting: JoinHandle<()>,
}

impl Notifier {
    pub fn start(url: Uri, settings: &Settings) -> Result<Self, String> {
        let client = Client::new(settings.env.get("SSL_CERT_FILE"), settings.google.proxy.as_ref())?;
        let (queue, mut events) = mpsc::channel(QUEUED);
        let posting = tokio::spawn(async move {
            while let Some((deadline, body)) = events.recv().await {
                if let Err(why) = deliver(&client, &url, &body, deadline).await {
                    tracing::warn!("--notify could not post an event: {why}");
                }
            }
        });
        Ok(Self { queue, posting })
    }

    pub fn post(&self, body: Value) {
        if self.queue.try_send((Instant::now() + RETRIED_FOR, body)).is_err() {
            tracing::warn!("--notify dropped an event, as {QUEUED} are waiting already");
        }
    }

    pub async fn finish(self, deadline: std::time::Instant) {
        drop(self.queue);
        if timeout_at(deadline.into(), self.posting).await.is_err() {
            tracing::warn!("--notify could not post the last events before this agent had to exit");
        }
    }
}

async fn deliver(client: &Client, url: &Uri, body: &Value, deadline: Instant) -> Result<(), String> {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
    loop {
        let request = Request::post(url).header(header::CONTENT_TYPE, "application/json");
        let request = request.body(body.to_string().into()).map_err(|_| "the URL is not usable")?;
        let answer = timeout(ANSWER_WITHIN, client.send(request)).await;
        let why =
            match answer.unwrap_or(Err("the server did not answer".into())).map(|answer| answer.status()) {
                Ok(status) if status.is_success() => return Ok(()),
                Ok(status) if !may_pass(status) => return Err(format!("the server answered {status}")),
                Ok(status) => format!("the server answered {status}"),
                Err(why) => why.replace(url.host().unwrap_or_default(), "its host"),
            };
        if timeout_at(deadline, backoff.pause()).await.is_err() {
            return Err(why);
        }
    }
}

fn may_pass(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT)
}

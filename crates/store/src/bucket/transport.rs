//! object_store's HTTP, on our client: with Google's token, and answers that the caller can read.
//!
//! Its own client needs the system's roots, and hides statuses and checksums.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody,
    HttpService,
};
use paceline_model::text;
use paceline_plan::google::Settings;
use tokio::sync::Mutex;

use crate::client::Client;
use crate::google::{Google, GoogleError};

/// Google hands out no token with less than a few minutes left.
const TOKEN_KEPT: Duration = Duration::from_secs(60);
const ERROR_BYTES: usize = 64 << 10;

/// A reply that is no success.
#[derive(Debug, thiserror::Error)]
#[error("{host} answers {status}{reason}")]
pub(super) struct Answer {
    host: String,
    pub status: u16,
    pub reason: String,
    /// Where S3 says that the bucket is.
    pub region: Option<String>,
}

/// A request that got no whole reply.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub(super) struct Unsent {
    pub text: String,
    pub is_lasting: bool,
}

fn unsent(text: String, is_lasting: bool) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, Unsent { text, is_lasting })
}

#[derive(Clone)]
pub(super) struct Transport {
    client: Client,
    bearer: Option<Arc<Bearer>>,
}

struct Bearer {
    settings: Settings,
    token: Mutex<Option<(HeaderValue, Instant)>>,
}

impl Transport {
    pub(super) fn new(client: Client, google: Option<&Settings>) -> Self {
        Self {
            client,
            bearer: google.map(|settings| Bearer { settings: settings.clone(), token: None.into() }.into()),
        }
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let host = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let unsendable =
            |cause: String| unsent(format!("{host}: {cause}"), cause.contains("invalid peer certificate"));
        let response = self.client.send(request).await.map_err(unsendable)?;
        let cut = move |error| unsent(format!("{host} broke off: {}", text::explain(&error)), false);
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(cut))))
    }

    async fn send_as(&self, bearer: &Bearer, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let token = bearer.token(None).await?;
        request.headers_mut().insert(header::AUTHORIZATION, token.clone());
        // Else Cloud Storage unpacks what is stored compressed, and gives no length.
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        let response = self.send(request.clone()).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        request.headers_mut().insert(header::AUTHORIZATION, bearer.token(Some(&token)).await?);
        self.send(request).await
    }
}

impl Bearer {
    /// Of many requests that are refused together, only the first gets a new one.
    async fn token(&self, refused: Option<&HeaderValue>) -> Result<HeaderValue, HttpError> {
        let mut kept = self.token.lock().await;
        kept.take_if(|(token, at)| Some(&*token) == refused || at.elapsed() > TOKEN_KEPT);
        if let Some((token, _)) = &*kept {
            return Ok(token.clone());
        }
        let token =
            async { Google::new(&self.settings)?.token().await }.await.map_err(|error| match error {
                GoogleError::Passing(text) => unsent(format!("no token from Google: {text}"), false),
                GoogleError::Lasting(text) => unsent(text, true),
            })?;
        let mut token = HeaderValue::try_from(format!("Bearer {token}"))
            .map_err(|_| unsent("Google's token is not fit for a header".into(), false))?;
        token.set_sensitive(true);
        Ok(kept.insert((token, Instant::now())).0.clone())
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let host = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let response = match &self.bearer {
            Some(bearer) => self.send_as(bearer, request).await,
            None => self.send(request).await,
        };
        let (mut head, body) = response?.into_parts();
        if head.status.is_success() {
            // object_store fails on metadata that is not ASCII, and we have no use for it.
            let foreign = head.headers.iter().filter(|(_, value)| value.to_str().is_err());
            for name in Vec::from_iter(foreign.map(|(name, _)| name.clone())) {
                head.headers.remove(name);
            }
            // object_store hands these on, and the checksums are among the headers.
            head.extensions.insert(head.headers.clone());
            return Ok(Response::from_parts(head, body));
        }
        let body = Limited::new(body, ERROR_BYTES).collect().await.unwrap_or_default().to_bytes();
        let region = head.headers.get("x-amz-bucket-region").and_then(|region| region.to_str().ok());
        let answer = Answer {
            host,
            status: head.status.as_u16(),
            reason: reason(&String::from_utf8_lossy(&body)),
            region: region.map(|region| text::line(region, 40)),
        };
        Err(HttpError::new(HttpErrorKind::Unknown, answer))
    }
}

/// The gist of the XML that both stores explain themselves in.
fn reason(body: &str) -> String {
    let element = |name| Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let said = [element("Code"), element("Details").or_else(|| element("Message"))];
    said.into_iter().flatten().map(|words| format!(": {}", text::line(words, 300))).collect()
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transport")
    }
}

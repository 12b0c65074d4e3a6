//! The HTTP client. Its roots are built in, because a scratch image has none.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use http::{Response, Uri};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::{Bytes, Incoming};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo};
use object_store::client::{HttpError, HttpRequest};
use paceline_model::text;
use paceline_plan::proxy::Proxy;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

const CONNECT_WITHIN: Duration = Duration::from_secs(5);
/// A larger buffer would be mapped anew by the allocator for each piece.
const READ_BYTES: usize = 120 << 10;

type Dialer = BoxCloneSyncService<Uri, TokioIo<TcpStream>, Box<dyn Error + Send + Sync>>;

tokio::task_local! {
    /// Hears of each piece of a request that goes out, which tells a slow link from a dead one.
    pub(crate) static SENDING: Arc<Notify>;
}

#[derive(Clone)]
pub(crate) struct Client(legacy::Client<HttpsConnector<Dialer>, BoxBody<Bytes, HttpError>>);

impl Client {
    /// `authorities` is a PEM file to trust beside the public roots.
    pub(crate) fn new(authorities: Option<&str>, proxy: Option<&Proxy>) -> Result<Self, String> {
        let mut roots = rustls::RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.into() };
        if let Some(path) = authorities {
            let certificates = CertificateDer::pem_file_iter(path)
                .map_err(|error| format!("cannot read the certificates in {path}: {error}"))?;
            roots.add_parsable_certificates(certificates.flatten());
        }
        let tls =
            rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
        let tls = tls.with_root_certificates(roots).with_no_client_auth();
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        let connector = connector.wrap_connector(dialer(proxy));
        Ok(Self(
            legacy::Client::builder(TokioExecutor::new()).http1_max_buf_size(READ_BYTES).build(connector),
        ))
    }

    /// The error is the cause alone, without the address.
    pub(crate) async fn send(&self, request: HttpRequest) -> Result<Response<Incoming>, String> {
        let listener = SENDING.try_with(Arc::clone).unwrap_or_default();
        let request = request.map(|body| body.inspect_frame(move |_| listener.notify_one()).boxed());
        self.0.request(request).await.map_err(|error| error.source().map_or(error.to_string(), text::explain))
    }
}

/// Only HTTPS goes through the proxy, which then sees no credential.
fn dialer(proxy: Option<&Proxy>) -> Dialer {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_WITHIN));
    let rules =
        proxy.map(|proxy| Arc::new(Matcher::builder().https(&proxy.url).no(&proxy.exceptions).build()));
    Dialer::new(tower::service_fn(move |target: Uri| {
        let (tcp, proxy) = (tcp.clone(), rules.as_ref().and_then(|rules| rules.intercept(&target)));
        async move {
            let Some(proxy) = proxy else { return Ok(tcp.oneshot(target).await?) };
            let tunnel = proxy
                .basic_auth()
                .cloned()
                .into_iter()
                .fold(Tunnel::new(proxy.uri().clone(), tcp), Tunnel::with_auth);
            let refused = |error| format!("through the proxy {}: {}", proxy.uri(), text::explain(&error));
            Ok(tunnel.oneshot(target).await.map_err(refused)?)
        }
    }))
}

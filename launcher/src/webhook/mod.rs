//! `paceline webhook`: `inject` as an admission webhook, which the Helm chart runs.

mod admission;
mod history_volume;
pub(crate) mod prepare;
mod review;
mod training;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::CONTENT_TYPE;
use axum::routing::post;
use clap::{ArgMatches, Command};
use paceline_model::text;
use paceline_plan::options::{TLS_CERT, TLS_KEY, TOKEN_FILE};
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_plan::{address, parse, settings};
use paceline_support::credentials::Token;
use paceline_support::{http, log};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ServerConfig};

use crate::cluster::{self, Cluster, Destination};
use crate::inject::{self, token};
use crate::manifest::Object;

/// The object and its old version, at the API server's limit for each.
const REQUEST_BYTES: usize = 7 << 20;

settings!(SETTINGS {
    LISTEN: "listen" "ADDR" = ":8443", "Where the API server connects";
});
const OWN_SETTINGS: [Setting; 4] = [LISTEN, TOKEN_FILE, TLS_CERT, TLS_KEY];

struct Webhook {
    cluster: Cluster,
    master_key: Token,
    defaults: Env,
}

pub(crate) fn command() -> Command {
    Command::new("webhook")
        .about("Do what `inject` does as an admission webhook; the Helm chart runs this")
        .after_help("The variables of `paceline inject`, such as PACELINE_AGENT_IMAGE, are the defaults for every workload.")
        .args(SETTINGS.iter().chain(&[TOKEN_FILE, TLS_CERT, TLS_KEY]).chain(cluster::SETTINGS).map(Setting::arg))
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let mut reader = Reader::new(flags, env);
    inject::cli::require_agent_image(&mut reader);
    let (destination, address) = (Destination::read(&mut reader), reader.get(LISTEN, address::listen));
    let (key, files) =
        (Token::read(&mut reader), reader.get(TLS_CERT, parse::text).zip(reader.get(TLS_KEY, parse::text)));
    reader.finish()?;
    let ((address, key), (cert, private_key)) =
        address.zip(key).zip(files).ok_or("it needs --token-file, --tls-cert and --tls-key")?;
    let first = tls(&cert, &private_key)
        .map_err(|error| format!("cannot serve TLS with these files: {}", text::explain(&*error)))?;
    // An issuer such as cert-manager renews the files in place.
    let tls = move || tls(&cert, &private_key).unwrap_or_else(|_| first.clone());
    let mut defaults = env.clone();
    OWN_SETTINGS.iter().for_each(|setting| defaults.remove(&setting.variable()));
    log::start(std::io::stderr, None);
    Ok(cluster::on_cluster(&destination, async |cluster| {
        serve(address, tls, Webhook { cluster, master_key: key, defaults }).await
    }))
}

fn tls(cert: &str, key: &str) -> Result<TlsAcceptor, Box<dyn std::error::Error>> {
    let chain = CertificateDer::pem_file_iter(cert)?.collect::<Result<_, _>>()?;
    let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
    Ok(Arc::new(config.with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?).into())
}

async fn serve(
    address: SocketAddr,
    tls: impl Fn() -> TlsAcceptor + Send + 'static,
    webhook: Webhook,
) -> Result<ExitCode, String> {
    let mut terminate =
        signal(SignalKind::terminate()).map_err(|error| format!("cannot watch for signals: {error}"))?;
    let answer = async |State(webhook): State<Arc<Webhook>>, body: Bytes| {
        let review: Value = serde_json::from_slice(&body).unwrap_or_default();
        let response = webhook.admit(review.at("request")).await;
        let answer =
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
        ([(CONTENT_TYPE, "application/json")], answer.to_string())
    };
    let routes = Router::new().route("/inject", post(answer)).layer(DefaultBodyLimit::max(REQUEST_BYTES));
    let address =
        http::serve_through(address, routes.with_state(webhook.into()), move |stream| tls().accept(stream))?;
    tracing::info!("serving the admission webhook on {address}");
    terminate.recv().await;
    Ok(ExitCode::SUCCESS)
}

impl Webhook {
    /// `cluster` is that namespace's.
    async fn give_key(&self, cluster: &Cluster, namespace: &str) -> Result<(), String> {
        let key = self.master_key.for_namespace(namespace);
        let mut secret = token::secret(token::NAMESPACE_KEY, &Value::Null, "token", key.expose());
        if let Some(coordinator) = self.defaults.get("PACELINE_COORDINATOR") {
            *secret.slot("stringData").entry(token::COORDINATOR_ENTRY) = coordinator.into();
        }
        // It changes with the master key.
        secret.delete("immutable");
        cluster.apply("secrets", &secret).await.map(drop)
    }
}

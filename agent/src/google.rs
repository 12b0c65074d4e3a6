//! Authenticated requests to Google's APIs, with a key file or the metadata server.
//!
//! gcp_auth's own search for credentials is not used: its metadata address cannot be set.

use std::path::PathBuf;

use axum::body::Bytes;
use axum::http::{Request, header};
use gcp_auth::{CustomServiceAccount, TokenProvider};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use paceline_model::text;
use paceline_plan::google::{KEY_VARIABLE, Settings};
use paceline_plan::settings::is_padding;
use serde_json::Value;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const REPLY_BYTES: usize = 4 << 20;

#[allow(deprecated, reason = "ring is the one provider of rustls here, and tonic's too")]
pub(crate) fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub(crate) enum Trouble {
    Passing(String),
    Lasting(String),
}

pub(crate) struct Google {
    client: Client<HttpsConnector<HttpConnector>, Empty<Bytes>>,
    key: Option<CustomServiceAccount>,
    key_email: Option<String>,
    metadata_url: String,
}

impl Google {
    pub(crate) fn new(settings: &Settings) -> Result<Self, Trouble> {
        let load = |path: &PathBuf| -> Result<_, Box<dyn std::error::Error>> {
            let mut key: serde_json::Map<String, Value> =
                serde_json::from_str(std::fs::read_to_string(path)?.trim_matches(is_padding))?;
            key.extend(settings.token_url.clone().map(|url| ("token_uri".into(), url.into())));
            let email = key.get("client_email").and_then(Value::as_str).unwrap_or_default().to_owned();
            Ok((CustomServiceAccount::from_json(&serde_json::to_string(&key)?)?, email))
        };
        let unusable = |error: Box<dyn std::error::Error>| {
            Trouble::Lasting(format!(
                "{KEY_VARIABLE} is not a service account's key: {}",
                text::explain(&*error)
            ))
        };
        // The roots are built in, because a scratch image has none.
        let connector = HttpsConnectorBuilder::new().with_provider_and_webpki_roots(tls_provider());
        let connector = connector
            .map_err(|error| Trouble::Lasting(error.to_string()))?
            .https_or_http()
            .enable_http1()
            .build();
        let (key, key_email) = settings.key_file.as_ref().map(load).transpose().map_err(unusable)?.unzip();
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).build(connector),
            key,
            key_email,
            metadata_url: settings.metadata_url.clone(),
        })
    }

    pub(crate) fn project_of_key(&self) -> Option<String> {
        self.key.as_ref()?.project_id().map(String::from)
    }

    /// The status and the body.
    pub(crate) async fn get(&self, url: &str) -> Result<(u16, Bytes), Trouble> {
        self.request(url, header::AUTHORIZATION.as_str(), &format!("Bearer {}", self.token().await?)).await
    }

    pub(crate) async fn metadata(&self, path: &str) -> Result<String, Trouble> {
        match self
            .request(&format!("{}/computeMetadata/v1/{path}", self.metadata_url), "metadata-flavor", "Google")
            .await?
        {
            (200, body) => Ok(String::from_utf8_lossy(&body).trim().into()),
            (404, _) => Err(Trouble::Lasting(format!("the metadata server has no {path}"))),
            // GKE's may refuse a pod for its first seconds.
            (status, _) => Err(Trouble::Passing(format!("the metadata server answers {status} for {path}"))),
        }
    }

    /// The service account's address, or under Workload Identity the pool's.
    pub(crate) async fn identity(&self) -> Option<String> {
        let email = match &self.key_email {
            Some(email) => email.clone(),
            None => self.metadata("instance/service-accounts/default/email").await.ok()?,
        };
        let is_pool = email.ends_with(".svc.id.goog");
        Some(text::line(&if is_pool { format!("this pod's service account in {email}") } else { email }, 200))
    }

    pub(crate) async fn token(&self) -> Result<String, Trouble> {
        if let Some(key) = &self.key {
            let token = key.token(&[SCOPE]).await.map(|token| token.as_str().to_owned());
            return token.map_err(|error| {
                Trouble::Passing(format!(
                    "the key gets no token, as when it is revoked: {}",
                    text::line(&text::explain(&error), 300)
                ))
            });
        }
        let reply: Value =
            serde_json::from_str(&self.metadata("instance/service-accounts/default/token").await?)
                .unwrap_or_default();
        let token = reply.get("access_token").and_then(Value::as_str);
        token
            .map(String::from)
            .ok_or_else(|| Trouble::Passing("the metadata server's answer has no token".into()))
    }

    async fn request(&self, url: &str, name: &str, value: &str) -> Result<(u16, Bytes), Trouble> {
        let passing = |error: &(dyn std::error::Error + 'static)| {
            Trouble::Passing(format!("{url}: {}", text::explain(error)))
        };
        let request =
            Request::get(url).header(name, value).body(Empty::new()).map_err(|error| passing(&error))?;
        let response = self.client.request(request).await.map_err(|error| passing(&error))?;
        let status = response.status().as_u16();
        let body = Limited::new(response.into_body(), REPLY_BYTES)
            .collect()
            .await
            .map_err(|error| passing(&*error))?;
        Ok((status, body.to_bytes()))
    }
}

//! Authenticated requests to Google's APIs, with a key file or the metadata server.

use std::error::Error;
use std::path::Path;

use http::{Request, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use paceline_model::text;
use paceline_plan::google::{KEY_VARIABLE, Settings};
use paceline_plan::settings::is_padding;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::Client;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const GRANT: &str = "urn%3Aietf%3Aparams%3Aoauth%3Agrant-type%3Ajwt-bearer";
/// The longest that Google allows.
const ASSERTION_SECONDS: u64 = 3600;
const REPLY_BYTES: usize = 4 << 20;

pub(crate) enum GoogleError {
    Passing(String),
    Lasting(String),
}

pub(crate) struct Google {
    client: Client,
    key: Option<Key>,
    metadata_url: String,
}

#[derive(Deserialize)]
struct KeyFile {
    client_email: String,
    private_key: String,
    project_id: Option<String>,
    token_uri: Option<String>,
}

struct Key {
    file: KeyFile,
    token_url: String,
    /// Signed, and to be exchanged for a token.
    assertion: String,
}

impl Key {
    fn load(path: &Path, token_url: Option<String>) -> Result<Self, Box<dyn Error>> {
        let file: Value = serde_json::from_str(std::fs::read_to_string(path)?.trim_matches(is_padding))?;
        if let Some(kind) = file.get("type").and_then(Value::as_str).filter(|kind| *kind != "service_account")
        {
            let kind = text::line(kind, 60);
            return Err(format!(
                "its type is {kind}, which is not supported; use a key, or GKE's Workload Identity"
            )
            .into());
        }
        let file: KeyFile = serde_json::from_value(file)?;
        let token_url = token_url.or(file.token_uri.clone()).ok_or("it has no token_uri")?;
        let now = jsonwebtoken::get_current_timestamp();
        let claims = json!({"iss": file.client_email, "aud": token_url, "scope": SCOPE, "iat": now, "exp": now + ASSERTION_SECONDS});
        let secret = EncodingKey::from_rsa_pem(file.private_key.as_bytes())?;
        let assertion = jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &secret)?;
        Ok(Self { file, token_url, assertion })
    }
}

impl Google {
    /// It serves for a few requests, and keeps no token.
    pub(crate) fn new(settings: &Settings) -> Result<Self, GoogleError> {
        let key =
            settings.key_file.as_ref().map(|path| Key::load(path, settings.token_url.clone())).transpose();
        let key = key.map_err(|error| {
            format!("{KEY_VARIABLE} is not a service account's key: {}", text::explain(&*error))
        });
        let client = Client::new(settings.proxy_authorities.as_deref(), settings.proxy.as_ref());
        Ok(Self {
            key: key.map_err(GoogleError::Lasting)?,
            client: client.map_err(GoogleError::Lasting)?,
            metadata_url: settings.metadata_url.clone(),
        })
    }

    pub(crate) fn project_of_key(&self) -> Option<String> {
        self.key.as_ref()?.file.project_id.clone()
    }

    /// The status and the body.
    pub(crate) async fn get(&self, url: &str) -> Result<(u16, Bytes), GoogleError> {
        self.request(url, (header::AUTHORIZATION.as_str(), &format!("Bearer {}", self.token().await?)), None)
            .await
    }

    pub(crate) async fn metadata(&self, path: &str) -> Result<String, GoogleError> {
        let url = format!("{}/computeMetadata/v1/{path}", self.metadata_url);
        match self.request(&url, ("metadata-flavor", "Google"), None).await? {
            (200, body) => Ok(String::from_utf8_lossy(&body).trim().into()),
            (404, _) => Err(GoogleError::Lasting(format!("the metadata server has no {path}"))),
            // GKE's may refuse a pod for its first seconds.
            (status, body) => {
                // That of a 403 names the IAM binding that is missing.
                let said = text::line(&String::from_utf8_lossy(&body).replace('\n', " "), 600);
                Err(GoogleError::Passing(format!("the metadata server answers {status} for {path}: {said}")))
            }
        }
    }

    /// The service account's address, or under Workload Identity the pool's.
    pub(crate) async fn identity(&self) -> Option<String> {
        let email = match &self.key {
            Some(key) => key.file.client_email.clone(),
            None => self.metadata("instance/service-accounts/default/email").await.ok()?,
        };
        let is_pool = email.ends_with(".svc.id.goog");
        Some(text::line(&if is_pool { format!("this pod's service account in {email}") } else { email }, 200))
    }

    pub(crate) async fn token(&self) -> Result<String, GoogleError> {
        let token_in = |reply: &[u8]| {
            Some(serde_json::from_slice::<Value>(reply).ok()?.get("access_token")?.as_str()?.to_owned())
        };
        let Some(Key { token_url, assertion, .. }) = &self.key else {
            let reply = self.metadata("instance/service-accounts/default/token").await?;
            return token_in(reply.as_bytes())
                .ok_or(GoogleError::Passing("the metadata server's answer has no token".into()));
        };
        let kind = (header::CONTENT_TYPE.as_str(), "application/x-www-form-urlencoded");
        let (status, reply) =
            self.request(token_url, kind, Some(format!("grant_type={GRANT}&assertion={assertion}"))).await?;
        token_in(&reply).ok_or_else(|| {
            let said = text::line(&String::from_utf8_lossy(&reply), 300);
            GoogleError::Passing(format!(
                "the key gets no token, as when it is revoked: {token_url} answers {status}: {said}"
            ))
        })
    }

    /// With a form, it is a POST.
    async fn request(
        &self,
        url: &str,
        (name, value): (&str, &str),
        form: Option<String>,
    ) -> Result<(u16, Bytes), GoogleError> {
        let exchange = async {
            let request = if form.is_some() { Request::post(url) } else { Request::get(url) };
            let response =
                self.client.send(request.header(name, value).body(form.unwrap_or_default().into())?).await?;
            let (head, body) = response.into_parts();
            Ok((head.status.as_u16(), Limited::new(body, REPLY_BYTES).collect().await?.to_bytes()))
        };
        let passing = |error: Box<dyn Error + Send + Sync>| {
            GoogleError::Passing(format!("{url}: {}", text::explain(&*error)))
        };
        exchange.await.map_err(passing)
    }
}

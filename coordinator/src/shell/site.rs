//! What the HTTP handlers share: who is asking, and the headers of a reply.

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use paceline_proto::TOKENS_HEADER;
use paceline_support::credentials::Credentials;
use paceline_support::listener::Lease;
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::{Hub, access};
use crate::history::Refusal;
use crate::reader::Reader;

/// Even markup that slipped through could run nothing and load nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
/// Each costs a few digests for every job.
const MOST_TOKENS: usize = 8;

#[derive(Clone)]
pub(super) struct Site {
    pub hub: Hub,
    pub credentials: Credentials,
}

pub(super) fn reply(kind: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, body).into_response()
}

pub(super) fn json(value: &impl Serialize) -> Response {
    reply("application/json", serde_json::to_string(value).unwrap_or_default())
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self {
            Self::Denied(why) => (StatusCode::UNAUTHORIZED, why).into_response(),
            Self::Unavailable(why) => (StatusCode::INSUFFICIENT_STORAGE, why).into_response(),
        }
    }
}

impl FromRequestParts<Site> for Reader {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(request: &mut Parts, site: &Site) -> Result<Self, Self::Rejection> {
        let Some(own) = site.credentials.token.clone() else {
            let user = match request.extensions.get::<Lease>().filter(|_| site.credentials.is_open()) {
                Some(lease) => access::local_user(lease).await,
                None => None,
            };
            return Ok(if user.is_some_and(access::is_owner) { Self::Trusted } else { Self::Stranger });
        };
        let bearer =
            request.headers.get(header::AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
        let listed = request.headers.get(TOKENS_HEADER).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let listed = listed.split_whitespace().map(|it| percent_decode_str(it).collect());
        Ok(Self::Holder { own, presented: listed.chain(bearer.map(Vec::from)).take(MOST_TOKENS).collect() })
    }
}

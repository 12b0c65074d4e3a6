//! The read-only HTTP interface: the page's files, and the JSON that `paceline` reads through Kubernetes' API server.

use axum::Router;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use paceline_model::{Detail, HistoryQuery};
use paceline_proto::TOKENS_HEADER;
use paceline_support::credentials::Credentials;
use paceline_support::listener::Lease;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::{Hub, access, page};
use crate::history::{Form, Refusal};
use crate::reader::{FOR_INSIDERS, Reader};

/// Even markup that slipped through could run nothing and load nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 7] = [
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("../../page/page.css")),
    ("/page.js", SCRIPT, include_str!("../../page/page.js")),
    ("/dom.js", SCRIPT, include_str!("../../page/dom.js")),
    ("/job.js", SCRIPT, include_str!("../../page/job.js")),
    ("/lists.js", SCRIPT, include_str!("../../page/lists.js")),
    ("/words.js", SCRIPT, include_str!("../../page/words.js")),
];
/// Each costs a few digests for every job.
const MOST_TOKENS: usize = 8;

#[derive(Clone)]
pub(super) struct Site {
    pub hub: Hub,
    pub credentials: Credentials,
}

pub fn routes(hub: &Hub, credentials: &Credentials) -> Router {
    let files = FILES.into_iter().fold(Router::new(), |routes, (path, kind, body)| {
        routes.route(path, get(async move || reply(kind, body)))
    });
    files
        .route("/page.json", get(page::data))
        .route("/status.json", get(status))
        .route("/history.json", get(history))
        .route("/nodes.json", get(nodes))
        .with_state(Site { hub: hub.clone(), credentials: credentials.clone() })
}

fn reply(kind: &'static str, body: impl IntoResponse) -> Response {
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

#[derive(Deserialize)]
struct StatusQuery {
    job: String,
    #[serde(default)]
    brief: bool,
    machine: Option<u32>,
}

/// Null for a job that is not there.
async fn status(State(site): State<Site>, reader: Reader, Query(query): Query<StatusQuery>) -> Response {
    let detail = if query.brief { Detail::Only(query.machine) } else { Detail::All };
    let status = || site.hub.status(&query.job, detail);
    match reader {
        Reader::Stranger => json(&status().map(|status| access::without_text(status, FOR_INSIDERS))),
        _ if reader.opens(&query.job) => json(&status()),
        _ => Refusal::Denied("the token is wrong for this job").into_response(),
    }
}

async fn history(
    State(site): State<Site>,
    reader: Reader,
    Query(query): Query<HistoryQuery>,
) -> Result<Response, Refusal> {
    Ok(json(&site.hub.history()?.records(query, &reader, Form::Whole).await?))
}

async fn nodes(
    State(site): State<Site>,
    reader: Reader,
    Query(query): Query<HistoryQuery>,
) -> Result<Response, Refusal> {
    Ok(json(&site.hub.history()?.nodes(query, &reader).await?))
}

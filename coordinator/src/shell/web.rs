//! The read-only HTTP interface: the page's files, and the JSON that `paceline` reads through Kubernetes' API server.

use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use paceline_model::{Detail, HistoryQuery};
use paceline_support::credentials::Credentials;
use serde::Deserialize;

use super::site::{Site, json, reply};
use super::{Hub, access, page};
use crate::history::Refusal;
use crate::reader::{FOR_INSIDERS, Reader};

const HTML: &str = "text/html; charset=utf-8";
const NO_SUCH_PAGE: &str =
    "<!doctype html><title>Paceline</title><h1>There is no such page</h1><a href=/>See the jobs</a>";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 7] = [
    ("/", HTML, include_str!("../../page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("../../page/page.css")),
    ("/page.js", SCRIPT, include_str!("../../page/page.js")),
    ("/dom.js", SCRIPT, include_str!("../../page/dom.js")),
    ("/job.js", SCRIPT, include_str!("../../page/job.js")),
    ("/lists.js", SCRIPT, include_str!("../../page/lists.js")),
    ("/words.js", SCRIPT, include_str!("../../page/words.js")),
];

pub fn routes(hub: &Hub, credentials: &Credentials) -> Router {
    let files = FILES.into_iter().fold(Router::new(), |routes, (path, kind, body)| {
        routes.route(path, get(async move || reply(kind, body)))
    });
    files
        .route("/page.json", get(page::data))
        .route("/status.json", get(status))
        .route("/history.json", get(history))
        .route("/nodes.json", get(nodes))
        .fallback(async || (StatusCode::NOT_FOUND, reply(HTML, NO_SUCH_PAGE)))
        .with_state(Site { hub: hub.clone(), credentials: credentials.clone() })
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
    Ok(json(&site.hub.history()?.records(query, &reader).await?))
}

async fn nodes(
    State(site): State<Site>,
    reader: Reader,
    Query(query): Query<HistoryQuery>,
) -> Result<Response, Refusal> {
    Ok(json(&site.hub.history()?.nodes(query, &reader).await?))
}

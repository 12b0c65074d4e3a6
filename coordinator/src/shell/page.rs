//! The read-only page, and the JSON that it polls.

use axum::extract::{Query, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use paceline_model::{Detail, Failure, JobStatus, StepTime};
use paceline_support::credentials::Credentials;
use paceline_support::listener::Lease;
use paceline_support::screen;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Hub, access};

/// Even markup that slipped through could run nothing and load nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("../../page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("../../page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("../../page/page.js")),
];
const UNHEALTHY_LISTED: usize = 12;

#[derive(Clone)]
struct Page {
    hub: Hub,
    credentials: Credentials,
}

#[derive(Deserialize)]
struct Wanted {
    job: Option<String>,
    machine: Option<u32>,
}

pub fn routes(hub: &Hub, credentials: &Credentials) -> Router {
    let files = FILES.into_iter().fold(Router::new(), |routes, (path, kind, body)| {
        routes.route(path, get(async move || reply(kind, body)))
    });
    files
        .route("/page.json", get(data))
        .with_state(Page { hub: hub.clone(), credentials: credentials.clone() })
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

async fn data(
    State(page): State<Page>,
    Extension(lease): Extension<Lease>,
    Query(wanted): Query<Wanted>,
    headers: HeaderMap,
) -> Response {
    let (token, is_open) = (page.credentials.token.as_ref(), page.credentials.is_open());
    let presented =
        headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    let is_owner = is_open && access::local_user(&lease).await.is_some_and(access::is_owner);
    let may_read =
        |job: &str| is_owner || token.zip(presented).is_some_and(|(token, it)| token.opens(job, it));
    let hides_jobs = token.is_some() && page.hub.is_shared();
    let visible = |status: JobStatus| match may_read(&status.job) {
        true => Some(status),
        false => (!hides_jobs).then(|| access::without_text(status, "")),
    };
    let jobs: Vec<_> = page.hub.summaries().into_iter().filter_map(visible).collect();
    let name = wanted.job.or(jobs.first().filter(|_| jobs.len() == 1).map(|only| only.job.clone()));
    let chosen = name.and_then(|name| page.hub.status(&name, Detail::Only(wanted.machine))).and_then(visible);
    let chosen = chosen.map(|status| {
        job(&status, &page.hub.step_times(&status.job), wanted.machine, !may_read(&status.job))
    });
    let body = json!({
        "jobs": Vec::from_iter(jobs.iter().map(summary)),
        "job": chosen,
        "has_token": token.is_some(),
        "hides_jobs": hides_jobs,
    });
    reply("application/json", body.to_string())
}

fn summary(status: &JobStatus) -> Value {
    json!({
        "name": status.job,
        "phase": if status.stall.is_some() { "hung" } else { status.phase.name() },
        "sentence": screen::sentence(status),
        "size": status.size,
        "restarts": status.restarts,
        "restarts_left": status.restarts_left,
        "goodput": status.goodput,
    })
}

fn job(status: &JobStatus, step_times: &[StepTime], focus: Option<u32>, is_locked: bool) -> Value {
    let unhealthy = status.unhealthy();
    let listed = unhealthy.iter().take(UNHEALTHY_LISTED).map(|machine| {
        let concerns: Vec<_> = machine.concerns.iter().map(|concern| &*concern.text).collect();
        json!({"id": machine.id, "state": machine.state, "why": concerns.join("; ")})
    });
    let failure = |failure: &Failure| json!({"attempt": failure.attempt, "kind": failure.kind, "headline": failure.headline(), "hint": failure.hint, "detail": failure.detail});
    let flagged = status.machines.iter().filter(|machine| !machine.concerns.is_empty());
    json!({
        "summary": summary(status),
        "locked": is_locked,
        "size": status.size_in_words(),
        "steps": status.steps_in_words(),
        "step_times": step_times,
        "checkpoint": status.checkpoint.as_ref().map(ToString::to_string),
        "time": status.time,
        "attempts": status.attempts,
        "failures": Vec::from_iter(status.failures.iter().map(failure)),
        "stall": status.stall.as_ref().map(failure),
        "states": Vec::from_iter(status.machines.iter().map(|machine| machine.state)),
        "flagged": Vec::from_iter(flagged.map(|machine| machine.id)),
        "unhealthy": Vec::from_iter(listed),
        "unhealthy_count": unhealthy.len(),
        "machine": focus.and_then(|id| status.machines.get(id as usize)).map(screen::machine),
    })
}

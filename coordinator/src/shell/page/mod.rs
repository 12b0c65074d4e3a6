//! The JSON that the page polls: which jobs the reader sees, and in which order.

pub(crate) mod views;

use std::collections::BTreeSet;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::response::Response;
use paceline_model::{Detail, HistoryQuery, JobStatus, Listing, Record, RunState, split_job_name};
use serde::Deserialize;
use serde_json::{Value, json};

use super::site::{self, Site};
use super::{Hub, access};
use crate::history::{Refusal, WINDOW};
use crate::reader::Reader;

/// The listener ends a connection after ten seconds.
const LONGEST_HOLD: Duration = Duration::from_secs(4);
/// The jobs that run are shown whether or not the history answers.
const HISTORY_PATIENCE: Duration = Duration::from_millis(500);
const RECENTLY: Duration = Duration::from_secs(24 * 3600);
const RECORDS_LISTED: u32 = 50;
const COMING_BACK: &str =
    "The coordinator has lately started, and the agents of a running job may yet come back to it.";
const NODES_LISTED: usize = 200;

/// All is text, since it comes from a link that somebody may have mistyped.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Wanted {
    view: String,
    job: Option<String>,
    run: Option<String>,
    machine: Option<String>,
    limit: String,
    /// Milliseconds to wait first. A leader answers sooner if its job ends, which is its last chance.
    hold: String,
}

pub(super) async fn data(State(site): State<Site>, reader: Reader, Query(wanted): Query<Wanted>) -> Response {
    if let Ok(millis) = wanted.hold.parse() {
        site.hub.hold(Duration::from_millis(millis).min(LONGEST_HOLD)).await;
    }
    let has_token = site.credentials.token.is_some();
    let page = Page { hub: &site.hub, hides_jobs: has_token && site.hub.is_shared(), reader };
    let is_shared = site.hub.is_shared();
    let mut body = match (&*wanted.view, &wanted.job) {
        ("history", _) if is_shared => page.history(&wanted).await,
        ("nodes", _) if is_shared => page.nodes().await,
        (_, Some(job)) => page.job(job, &wanted).await,
        (view, None) => {
            let mut list = page.jobs().await;
            // A leader has only one job, and a machine can be meant only of an only job.
            let only = list.pointer("/jobs/0/name").filter(|_| list.pointer("/jobs/1").is_none());
            if let Some(Value::String(job)) =
                only.filter(|_| !is_shared || (view.is_empty() && wanted.machine.is_some()))
            {
                let job = page.job(job, &wanted).await;
                views::extend(&mut list, job);
            }
            list
        }
    };
    views::extend(
        &mut body,
        json!({"has_token": has_token, "is_shared": is_shared, "stranger": page.reader.is_stranger()}),
    );
    site::json(&body)
}

struct Page<'a> {
    hub: &'a Hub,
    reader: Reader,
    hides_jobs: bool,
}

/// A token that opens nothing sees an empty history.
fn or_empty<T>(listing: Result<Listing<T>, Refusal>) -> Listing<T> {
    listing.unwrap_or_else(|refusal| match refusal {
        Refusal::Denied(_) => Listing { items: Vec::new(), warning: None },
        Refusal::Unavailable(why) => Listing { items: Vec::new(), warning: Some(why) },
    })
}

impl Page<'_> {
    fn status(&self, job: &str, machine: Option<u32>) -> Option<JobStatus> {
        let status = || self.hub.status(job, Detail::Only(machine));
        match self.reader.opens(job) {
            true => status(),
            false if self.hides_jobs => None,
            false => status().map(|status| access::without_text(status, "")),
        }
    }

    async fn records(&self, query: HistoryQuery, is_needed: bool) -> Listing<Record> {
        let Ok(history) = self.hub.history() else {
            let visible = |it: Record| if self.reader.opens(&it.job) { it } else { it.without_text() };
            return Listing { items: Vec::from_iter(self.hub.last_record().map(visible)), warning: None };
        };
        let read = history.records(query, &self.reader);
        let slow = |_| Err(Refusal::Unavailable("the history is slow to answer".into()));
        or_empty(if is_needed {
            read.await
        } else {
            tokio::time::timeout(HISTORY_PATIENCE, read).await.unwrap_or_else(slow)
        })
    }

    /// Those that the coordinator has, and the last run of each that has lately gone.
    async fn jobs(&self) -> Value {
        let query = HistoryQuery {
            within_seconds: RECENTLY.as_secs(),
            brief: true,
            unfinished: true,
            ..HistoryQuery::default()
        };
        let ended = self.records(query, false).await;
        let names = self.hub.names();
        let mut rows =
            Vec::from_iter(names.iter().filter_map(|job| Some(views::Row::live(&self.status(job, None)?))));
        let mut listed = BTreeSet::from_iter(names);
        let last_runs = ended.items.iter().filter(|it| listed.insert(it.job.clone()));
        let (awaited, last_runs): (Vec<_>, Vec<_>) = last_runs.partition(|it| it.phase == RunState::Running);
        let warning = ended.warning.clone().or(awaited.first().map(|_| COMING_BACK.into()));
        let mut last_runs = Vec::from_iter(last_runs.into_iter().map(views::Row::ended));
        last_runs.sort_by_key(views::Row::urgency);
        let has_more = last_runs.len() > RECORDS_LISTED as usize;
        rows.extend(last_runs.into_iter().take(RECORDS_LISTED as usize));
        rows.sort_by_key(views::Row::urgency);
        json!({"view": "jobs", "jobs": rows, "has_more": has_more, "warning": warning})
    }

    async fn history(&self, wanted: &Wanted) -> Value {
        let limit = wanted.limit.parse().unwrap_or(0).max(RECORDS_LISTED);
        let (namespace, name) = split_job_name(wanted.job.as_deref().unwrap_or_default());
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let query = HistoryQuery {
            namespace: given(namespace),
            name: given(name),
            limit,
            brief: true,
            // A link to a job's runs must lead to the one that goes on too.
            unfinished: !name.is_empty(),
            ..HistoryQuery::default()
        };
        let Listing { items, warning } = self.records(query, true).await;
        let rows = Vec::from_iter(items.iter().map(views::Row::ended));
        json!({"view": "history", "jobs": rows, "has_more": items.len() == limit as usize, "warning": warning})
    }

    async fn nodes(&self) -> Value {
        let query = HistoryQuery { within_seconds: WINDOW.as_secs(), ..HistoryQuery::default() };
        let Listing { mut items, warning } =
            or_empty(async { self.hub.history()?.nodes(query, &self.reader).await }.await);
        items.truncate(NODES_LISTED);
        json!({"view": "nodes", "nodes": items, "warning": warning})
    }

    async fn job(&self, job: &str, wanted: &Wanted) -> Value {
        let (focus, is_open) =
            (wanted.machine.as_ref().and_then(|it| it.parse().ok()), self.reader.opens(job));
        let own = self.hub.record(job).filter(|own| wanted.run.as_ref().is_none_or(|run| *run == own.run));
        let live = own.and_then(|own| Some((self.status(job, focus)?, own)));
        // The history has what earlier coordinators saw of the run.
        let run = live.as_ref().map(|(_, own)| own.run.clone()).or(wanted.run.clone());
        let query = HistoryQuery::latest_of(job);
        let query = HistoryQuery { name: run.or(query.name), ..query };
        let Listing { mut items, warning } = self.records(query, live.is_none()).await;
        let stored = items.pop().filter(|it| it.job == job);
        let may_come_back = stored.as_ref().map_or(self.hub.is_new(), |it| it.phase == RunState::Running);
        let warning = warning.or_else(|| (live.is_none() && may_come_back).then(|| COMING_BACK.into()));
        let mut shown = match live {
            Some((status, own)) => {
                let record =
                    if is_open { stored.into_iter().fold(own, Record::after) } else { own.without_text() };
                Some(views::job(&record, Some(&status), focus))
            }
            None => stored.map(|record| views::job(&record, None, None)),
        };
        shown.iter_mut().for_each(|shown| views::extend(shown, json!({"locked": !is_open})));
        json!({"view": "job", "job": shown, "warning": warning})
    }
}

//! `paceline list`.

use std::process::ExitCode;

use clap::{ArgMatches, Command};
use futures_util::{StreamExt, stream};
use kube::api::ListParams;
use paceline_model::{Detail, text};
use paceline_plan::settings::{Env, Reader};
use paceline_support::screen::command::switch;
use paceline_support::{console, screen};
use serde_json::{Value, json};

use super::standing::Standing;
use super::{Cluster, cluster_command, destination, on_cluster, workloads};
use crate::history::Whereabouts;
use crate::inject::JOB_LABEL;
use crate::manifest::Object;

const ASKED_AT_ONCE: usize = 16;
const CAUSE_BYTES: usize = 120;

pub(crate) fn command() -> Command {
    cluster_command("list")
        .about("List the jobs on Kubernetes that run under the agent")
        .args([
            switch("all-namespaces", "List those of every namespace").short('A'),
            switch("json", "Print JSON"),
        ])
        .args(Whereabouts::args())
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let (destination, is_everywhere) = (destination(flags, env)?, flags.get_flag("all-namespaces"));
    let whereabouts = Reader::read(flags, env, Whereabouts::read).ok();
    Ok(on_cluster(&destination, async |cluster| {
        Ok(console::print(&match rows(
            if is_everywhere { cluster.in_namespace("") } else { cluster },
            whereabouts.as_ref(),
        )
        .await?
        {
            rows if flags.get_flag("json") => format!("{:#}", json!(rows)),
            rows if rows.is_empty() => "no job runs under the agent there".into(),
            rows => table(&rows, is_everywhere),
        }))
    }))
}

async fn rows(cluster: Cluster, whereabouts: Option<&Whereabouts>) -> Result<Vec<Value>, String> {
    let pods = cluster.pods(JOB_LABEL).await.map_err(|refusal| refusal.text)?;
    let (mut found, forbidden) = cluster.workloads(&ListParams::default()).await?;
    let events = cluster.warnings().await;
    for why in forbidden {
        console::note(&format!("warning: some jobs may be missing: {why}"));
    }
    found.sort_by_cached_key(|it| (it.text("metadata.namespace").to_owned(), it.name().to_owned()));
    let row = async |workload: &Value| {
        let pods = Vec::from_iter(pods.iter().filter(|pod| workloads::is_pod_of(pod, workload)).cloned());
        let live = cluster.in_namespace(workload.text("metadata.namespace")).ask_for_status(&pods).await;
        let standing =
            Standing::of(workload, &pods, &events).unasked(live.as_ref().err().map(String::as_str));
        let live = match live {
            Err(_) if standing.exit_code.is_none() => {
                coordinators_status(&cluster, whereabouts, workload).await
            }
            live => live.ok(),
        };
        let live = live.unwrap_or_default();
        summary(workload, &if live.is_null() { standing.json(workload.name()) } else { live })
    };
    Ok(stream::iter(&found).map(row).buffered(ASKED_AT_ONCE).collect().await)
}

/// For a reader who may not exec. A verdict there may be that of an earlier job of this name.
async fn coordinators_status(
    cluster: &Cluster,
    whereabouts: Option<&Whereabouts>,
    workload: &Value,
) -> Option<Value> {
    workloads::coordinator_of(workload)?;
    let namespace = workload.text("metadata.namespace");
    let source = whereabouts?.on(&cluster.in_namespace(namespace), workload).await.ok()?;
    let status = source.status(&workloads::job_name(workload), Detail::Only(None)).await.ok()??;
    status.verdict.is_none().then(|| json!(status))
}

fn summary(workload: &Value, status: &Value) -> Value {
    let last =
        [status.at("verdict.cause"), status.at("stall")].into_iter().chain(status.items("failures").last());
    let cause =
        last.filter_map(|it| serde_json::from_value::<paceline_model::Failure>(it.clone()).ok()).next();
    let message = status.at("message").as_str().filter(|_| status.text("phase") != "succeeded");
    let cause =
        cause.map(|cause| cause.headline()).or(message.and_then(|it| it.lines().next()).map(String::from));
    let mut row = json!({"namespace": workload.at("metadata.namespace"), "job": workload.name(), "kind": workload.kind()});
    ["phase", "step", "restarts", "goodput"].iter().for_each(|name| row.set(name, status.at(name).clone()));
    row.set("last_cause", cause);
    row
}

fn table(rows: &[Value], has_namespaces: bool) -> String {
    let cells = |row: &Value| {
        let namespace = if has_namespaces { format!("{}/", row.text("namespace")) } else { String::new() };
        let number = |name| row.at(name).as_u64().map(|it| it.to_string()).unwrap_or_default();
        [
            namespace + row.text("job"),
            row.text("kind").into(),
            text::line(row.text("phase"), CAUSE_BYTES),
            number("step"),
            number("restarts"),
            row.at("goodput").as_f64().map(text::percent).unwrap_or_default(),
            text::line(row.text("last_cause"), CAUSE_BYTES),
        ]
    };
    screen::table(
        ["JOB", "KIND", "PHASE", "STEP", "RESTARTS", "GOODPUT", "LAST CAUSE"],
        rows.iter().map(cells),
    )
}

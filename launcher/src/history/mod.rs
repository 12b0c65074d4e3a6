//! `paceline history` and `paceline nodes`, which read a standalone coordinator.

pub(crate) mod events;
mod source;

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::{Arg, ArgMatches, Command};
use paceline_model::{HistoryQuery, Listing, exit_code, split_job_name, text};
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_plan::{parse, settings};
use paceline_support::screen::command::{has_colour, switch};
use paceline_support::screen::history_command::{self, HistoryView};
use paceline_support::{console, screen};
pub(crate) use source::{Source, Whereabouts};

use crate::cluster;

settings!(SETTINGS {
    SINCE: "since" "DURATION" = "7d", "Count only what has happened within this time";
});

fn every_namespace() -> Arg {
    switch("all-namespaces", "Read those of every namespace, which needs the master key").short('A')
}

pub(crate) fn commands() -> [Command; 2] {
    let history = cluster::cluster_command("history")
        .about("List the finished jobs that a standalone coordinator remembers, with their causes")
        .args(history_command::args());
    let nodes = cluster::cluster_command("nodes")
        .about("Rank the nodes by the faults, stragglers and bad GPUs that they have had across jobs")
        .args(SETTINGS.iter().map(Setting::arg))
        .arg(switch("json", "Print JSON"));
    [history, nodes].map(|command| command.arg(every_namespace()).args(Whereabouts::args()))
}

fn items<T>(Listing { items, warning }: Listing<T>) -> Vec<T> {
    warning.iter().for_each(|why| console::note(&format!("warning: {}", text::line(why, 1024))));
    items
}

pub(crate) fn history(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let (view, whereabouts) = (HistoryView::read(flags, env), Reader::read(flags, env, Whereabouts::read)?);
    let (namespace, name) = split_job_name(view.name.as_deref().unwrap_or_default());
    let name = view.name.as_ref().map(|_| name.into());
    Ok(console::try_block_on(exit_code::FAILURE, async {
        let namespace = Some(namespace).filter(|it| !it.is_empty());
        let (source, namespace) = whereabouts.find(namespace, flags.get_flag("all-namespaces")).await?;
        let place =
            namespace.as_ref().map_or(format!("at {source}"), |it| format!("for namespace {it} at {source}"));
        let query = HistoryQuery {
            namespace,
            name,
            limit: view.limit,
            brief: !view.is_json,
            ..HistoryQuery::default()
        };
        let mut records = items(source.records(query).await?);
        if let Some(chosen) =
            view.chosen(&records).filter(|_| !view.is_json).and_then(|it| records.get_mut(it))
        {
            let whole =
                HistoryQuery { name: Some(chosen.run.clone()), ..HistoryQuery::latest_of(&chosen.job) };
            let found = source.records(whole).await?.items.into_iter().find(|it| it.job == chosen.job);
            found.into_iter().for_each(|whole| *chosen = whole);
        }
        view.show(&records, &place)
    }))
}

pub(crate) fn nodes(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let (whereabouts, since) = Reader::read(flags, env, |reader| {
        (Whereabouts::read(reader), reader.value(SINCE, parse::duration_from(Duration::from_secs(1))))
    })?;
    Ok(console::try_block_on(exit_code::FAILURE, async {
        let ask = async |is_everywhere| {
            let (source, namespace) = whereabouts.find(None, is_everywhere).await?;
            let query =
                HistoryQuery { namespace, within_seconds: since.as_secs(), ..HistoryQuery::default() };
            Ok::<_, String>((source.nodes(query.clone()).await?, query.namespace))
        };
        // Nodes belong to no namespace, so it reads all that it may.
        let insists = flags.get_flag("all-namespaces");
        let (listing, namespace) = match ask(insists || !whereabouts.names_a_namespace()).await {
            Err(_) if !insists && !whereabouts.names_a_namespace() => ask(false).await?,
            answer => answer?,
        };
        namespace
            .iter()
            .for_each(|it| console::note(&format!("note: only the jobs of namespace {it} are counted")));
        Ok(console::print(&match items(listing) {
            nodes if flags.get_flag("json") => format!("{:#}", serde_json::json!(nodes)),
            nodes if nodes.is_empty() => {
                format!("no node has had trouble in the last {}", text::duration(since))
            }
            nodes => screen::history::nodes(&nodes, SystemTime::now(), has_colour(env)),
        }))
    }))
}

//! `paceline post-events`: puts the coordinator's announcements on their workloads, so that it needs no rights itself.
//! As the chart's one pod that may, it also sees that a lost volume does not keep the coordinator from starting.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgMatches, Command};
use futures_util::{StreamExt, stream};
use paceline_model::JobEvent;
use paceline_plan::settings::{Env, Reader};
use paceline_support::log;
use paceline_support::screen::command::switch;
use tokio::signal::unix::{SignalKind, signal};

use super::{Source, Whereabouts};
use crate::cluster::{self, Cluster, Destination};

pub(crate) const NAME: &str = "post-events";

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
const GUARD: &str = "guard-volume";
const JOBS_AT_ONCE: usize = 8;
/// Kubernetes drops an Event after an hour, and it must not come back when this program is started again.
const TOO_OLD: Duration = Duration::from_secs(1800);

pub(crate) fn command() -> Command {
    cluster::cluster_command(NAME)
        .about("Post each restart, stall and verdict as an Event on its workload; the Helm chart runs this")
        .hide(true)
        .args(Whereabouts::args())
        .arg(switch(GUARD, "Start the coordinator without its history's volume, if it cannot have that"))
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let (source, destination) =
        Reader::read(flags, env, |it| (Whereabouts::read(it).direct(), Destination::read(it)))?;
    log::start(std::io::stderr, None);
    Ok(cluster::on_cluster(&destination, async |cluster| {
        let mut terminate =
            signal(SignalKind::terminate()).map_err(|error| format!("cannot watch for signals: {error}"))?;
        tracing::info!("posting the events of {source}");
        tokio::select! {
            _ = terminate.recv() => {}
            () = follow(&source, &cluster) => {}
            () = guard_volume(&cluster), if flags.get_flag(GUARD) => {}
        }
        Ok(ExitCode::SUCCESS)
    }))
}

async fn guard_volume(cluster: &Cluster) {
    let mut last = Ok(());
    loop {
        let outcome = cluster.do_without_a_lost_volume().await;
        if let Some(why) = outcome.as_ref().err().filter(|_| outcome != last) {
            tracing::warn!("cannot look after the coordinator's volume: {why}");
        }
        last = outcome;
        tokio::time::sleep(5 * BETWEEN_LOOKS).await;
    }
}

async fn follow(source: &Source, cluster: &Cluster) {
    let (mut after, mut unposted, mut last_error) = (0, Vec::<JobEvent>::new(), None);
    loop {
        let mut error = match source.events(after).await {
            Ok(listing) => {
                after = listing.items.last().map_or(after, |event| event.id);
                unposted.extend(listing.items);
                None
            }
            Err(why) => Some(why),
        };
        let mut by_job = BTreeMap::<String, Vec<JobEvent>>::new();
        for event in unposted.drain(..).filter(|it| it.at.elapsed().unwrap_or_default() < TOO_OLD) {
            by_job.entry(event.job.clone()).or_default().push(event);
        }
        let post =
            async |(job, events): (String, Vec<JobEvent>)| (cluster.post_events(&job, &events).await, events);
        let mut posted = stream::iter(by_job).map(post).buffer_unordered(JOBS_AT_ONCE);
        while let Some((outcome, events)) = posted.next().await {
            if let Err(why) = outcome {
                error = Some(why);
                unposted.extend(events);
            }
        }
        error.iter().filter(|_| error != last_error).for_each(|why| tracing::warn!("{why}"));
        last_error = error;
        tokio::time::sleep(BETWEEN_LOOKS).await;
    }
}

//! `paceline status NAME`: `agent status`, from the workstation. Where no agent can be asked, the coordinator is.

use std::process::ExitCode;
use std::time::SystemTime;

use clap::{ArgMatches, Command};
use paceline_model::{HistoryQuery, Listing, Record, RunState};
use paceline_plan::settings::{Env, Reader};
use paceline_support::screen::command::{Shown, View};
use paceline_support::screen::history::{records, sentence, timestamp};
use paceline_support::{console, screen};
use serde_json::{Value, json};

use super::standing::Standing;
use super::workloads::{Missing, RuledOut};
use super::{Cluster, job_command, on_job, progress, replacement, workloads};
use crate::history::{Source, Whereabouts};
use crate::manifest::Object;

const SWITCHES: [&str; 3] = ["json", "watch", "require-training"];
/// A pod that was just killed may still be listed as running.
const PODS_TRIED: usize = 3;

pub(crate) fn command() -> Command {
    job_command("status")
        .about("Show a job on Kubernetes, as `agent status` does in its pods")
        .args(screen::command::args())
        .args(Whereabouts::args())
}

struct Question {
    /// For the agent.
    arguments: Vec<String>,
    view: View,
    /// Its variables may be meant for the pods, so a mistake in them counts only if it is needed.
    whereabouts: Result<Whereabouts, String>,
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let switches = SWITCHES.iter().filter(|name| flags.get_flag(name)).map(|name| format!("--{name}"));
    let machine = flags.get_one::<u32>("machine").map(|machine| format!("--machine={machine}"));
    let question = Question {
        arguments: ["status".to_owned()].into_iter().chain(switches).chain(machine).collect(),
        view: View::read(flags, env),
        whereabouts: Reader::read(flags, env, Whereabouts::read),
    };
    on_job(flags, env, async |cluster, job| show(cluster, job, question).await)
}

async fn show(
    cluster: Cluster,
    job: &str,
    Question { arguments, view, whereabouts }: Question,
) -> Result<ExitCode, String> {
    let (workload, pods) = match cluster.job_if_any(job).await {
        Ok(found) => found,
        Err(Missing { why, ruled_out }) => {
            let full_name = format!("{}/{job}", cluster.namespace);
            let ask = async {
                let source = whereabouts?.on(&cluster, &Value::Null).await?;
                let last = || last_run(&source, &full_name, &Value::Null);
                let last = match ruled_out {
                    RuledOut::Nothing => Ok(None),
                    // A new workload of a kind that the user may not list must not pass for an earlier success.
                    RuledOut::Pods => {
                        last().await.map(|last| last.filter(|it| it.phase != RunState::Succeeded))
                    }
                    RuledOut::Workload => last().await,
                };
                match show_live(source, &full_name, &view).await? {
                    None => last.map(|last| last.map(|it| show_record(it, &view))),
                    live => Ok(live),
                }
            };
            return match ask.await {
                Ok(Some(code)) => Ok(code),
                Ok(None) if ruled_out == RuledOut::Workload => {
                    Err(format!("{why}; nor is it in the coordinator's history"))
                }
                Ok(None) => Err(format!(
                    "{why}\nno such job runs at the coordinator; `paceline history {job}` lists its earlier runs"
                )),
                Err(more) => Err(format!("{why}\nnor can a coordinator tell: {more}")),
            };
        }
    };
    let full_name = workloads::job_name(&workload);
    let (arguments, mut trouble) = (Vec::from_iter(arguments.iter().map(String::as_str)), None);
    let now = SystemTime::now();
    let advice =
        pods.iter().filter_map(|pod| Some((pod.name().into(), replacement::advice(pod, &pods, now)?)));
    let advice = progress::grouped(advice.collect());
    let add_what_kubernetes_knows = || {
        let waiting = from_kubernetes(pods.iter().filter(|pod| !progress::has_started(pod)));
        waiting.iter().chain(&advice).filter(|_| !view.is_json).for_each(|line| _ = console::print(line));
    };
    let answers = |pod: &&Value| progress::is_running(pod) && !replacement::is_stranded(pod, now);
    for pod in pods.iter().filter(answers).take(PODS_TRIED) {
        match cluster.run_agent(pod, &arguments, &mut std::io::stdout()).await {
            Ok(ran) if ran.has_output => {
                ran.errors.lines().for_each(console::note);
                add_what_kubernetes_knows();
                return Ok(ExitCode::from(ran.code));
            }
            Ok(ran) => trouble = Some(format!("pod {}: {}", pod.name(), ran.errors)),
            Err(why) => trouble = Some(why),
        }
    }
    let standing = Standing::of(&workload, &pods, &cluster.warnings().await).unasked(trouble.as_deref());
    // The pods of a job that has ended say how, for as long as they are there.
    let is_known = standing.figures.is_some() || (standing.exit_code.is_none() && trouble.is_none());
    if !is_known && workloads::coordinator_of(&workload).is_some() {
        let ask = async {
            let source = whereabouts?.on(&cluster, &workload).await?;
            if standing.exit_code.is_none() {
                return show_live(source, &full_name, &view)
                    .await
                    .inspect(|it| it.iter().for_each(|_| add_what_kubernetes_knows()));
            }
            let agrees = |it: &Record| (it.phase == RunState::Succeeded) == (standing.exit_code == Some(0));
            Ok(last_run(&source, &full_name, &workload)
                .await?
                .filter(agrees)
                .map(|it| show_record(it, &view)))
        };
        match ask.await {
            Ok(Some(code)) => return Ok(code),
            Ok(None) => {}
            Err(why) => console::note(&format!("warning: {why}")),
        }
    }
    let lines = [from_kubernetes(pods.iter()), advice].concat().join("\n");
    if view.is_json {
        console::print(&format!("{:#}", standing.json(job)));
    } else if standing.exit_code.is_some() {
        console::print(format!("{}\n\n{lines}", standing.message).trim_end());
    }
    let why = trouble.unwrap_or_else(|| match pods.is_empty() {
        true => format!("job {job} is {}: {}", standing.phase, standing.message),
        false => format!("no agent of {job} is running"),
    });
    standing
        .exit_code
        .map(|code| ExitCode::from(u8::from(code != 0)))
        .ok_or(format!("{why}\n{lines}").trim_end().into())
}

/// `None` if the coordinator does not have the job, or has only an earlier one of that name.
async fn show_live(source: Source, job: &str, view: &View) -> Result<Option<ExitCode>, String> {
    let first = source.status(job, view.detail()).await?;
    let Some(first) = first.filter(|it| it.verdict.is_none()) else { return Ok(None) };
    // The view blocks between two looks, so it gets a thread of its own.
    let (job, view, runtime, mut first) =
        (job.to_owned(), view.clone(), tokio::runtime::Handle::current(), Some(first));
    let shown = tokio::task::spawn_blocking(move || {
        view.show(|| {
            let status = first
                .take()
                .map_or_else(|| runtime.block_on(source.status(&job, view.detail())), |it| Ok(Some(it)))?;
            Ok(status.map_or(Shown::Gone("the coordinator no longer has the job"), |it| Shown::Job(it, None)))
        })
    });
    shown.await.map_err(|error| error.to_string())?.map(Some)
}

/// One that ended before the workload was made was another workload's.
async fn last_run(source: &Source, job: &str, workload: &Value) -> Result<Option<Record>, String> {
    let found = outcome(source.records(HistoryQuery::latest_of(job)).await?)?;
    Ok(found.filter(|it| *timestamp(it.ended_at) >= *workload.text("metadata.creationTimestamp")))
}

/// A success stands for the job only if no later run can be missing.
fn outcome(Listing { mut items, warning }: Listing<Record>) -> Result<Option<Record>, String> {
    let latest = items.pop();
    match (latest.as_ref().map(|it| it.phase), warning) {
        (Some(RunState::Running), _) => {
            Err("its latest run has no result yet, and the coordinator waits to hear from its agents".into())
        }
        (None | Some(RunState::Succeeded), Some(warning)) => Err(warning),
        (_, warning) => {
            warning.iter().for_each(|warning| console::note(&format!("warning: {warning}")));
            Ok(latest)
        }
    }
}

fn show_record(record: Record, view: &View) -> ExitCode {
    let mut json = json!(record);
    json.set("attempt", record.attempt_count.saturating_sub(1));
    json.set("message", sentence(&record));
    let text = || records(&[], Some(&record), SystemTime::now(), view.has_colour);
    console::print(&if view.is_json { format!("{json:#}") } else { text() });
    ExitCode::from(u8::from(record.phase != RunState::Succeeded))
}

fn from_kubernetes<'a>(pods: impl Iterator<Item = &'a Value>) -> Vec<String> {
    progress::grouped(pods.map(|pod| (pod.name().into(), progress::describe(pod))).collect())
}

#[cfg(test)]
mod tests {
    use RunState::*;

    use super::*;

    #[test]
    fn an_earlier_success_does_not_stand_for_a_run_that_is_unfinished_or_unrecorded() {
        let shown = |phase, warning: Option<&str>| {
            let record =
                Record { phase, ..Record::new("run".into(), &Default::default(), &Default::default()) };
            let listing = Listing { items: vec![record], warning: warning.map(Into::into) };
            outcome(listing).map(|it| it.map(|it| it.phase))
        };
        assert_eq!(shown(Succeeded, None), Ok(Some(Succeeded)));
        assert_eq!(shown(Succeeded, Some("disk full")), Err("disk full".into()));
        assert_eq!(shown(Failed, Some("disk full")), Ok(Some(Failed)));
        assert!(shown(Running, None).is_err());
    }
}

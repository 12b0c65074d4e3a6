//! Opens what the agent needs, drives it to its exit, and cleans up.

mod answers;
mod driver;
mod evidence;
mod outcome;
mod preparation;
mod starting;
mod summary;
mod termination;

use std::net::TcpListener;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use driver::Driver;
use paceline_coordinator::shell::{self, Hub, Server};
use paceline_model::exit_code;
use paceline_plan::config::Config;
use paceline_plan::identity::Meeting;
use paceline_plan::settings::Env;
use paceline_support::credentials::Credentials;
use paceline_support::{console, listener, log};
pub(crate) use termination::TerminationLog;
use tokio::sync::mpsc;

use crate::link::{Remote, Route};
use crate::output::{Console, Source};
use crate::state_dir::StateDir;
use crate::status::Desk;
use crate::supervisor::Supervisor;
use crate::sys::Signals;

/// How long a reader of our output may take nothing, before we exit without it.
const FLUSH_PATIENCE: Duration = Duration::from_secs(20);
/// The same, when the pod's own grace period is running out.
const HURRIED_FLUSH_PATIENCE: Duration = Duration::from_secs(1);
const QUERIES: usize = 16;

pub(crate) struct Start {
    pub config: Config,
    pub credentials: Credentials,
    /// For the coordinator, if being able to listen is what made this machine the leader.
    pub listener: Option<TcpListener>,
}

pub(crate) fn run(start: Result<Start, String>, env: &Env, termination_log: TerminationLog) -> ExitCode {
    let refuse = |mistake: String| {
        termination_log.write(&mistake);
        console::fail(exit_code::BAD_SETTINGS, &mistake)
    };
    let start = match start {
        Ok(start) if start.config.dry_run => return console::print(&crate::dry_run::describe(&start.config)),
        Ok(start) => start,
        Err(mistake) => return refuse(mistake),
    };
    console::block_on(async {
        let opened = Signals::watch().and_then(|signals| Ok((signals, Console::open()?)));
        let (mut signals, output) = match opened {
            Ok(opened) => opened,
            Err(error) => return refuse(format!("cannot start: {error}")),
        };
        let (identity, errors) = (&start.config.identity, output.err.clone());
        let source =
            Source { job: &identity.job, machine: identity.machine, role: "agent", attempt_and_rank: None };
        log::start(move || errors.clone(), start.config.logs.is_json.then(|| source.labels(None)));
        let outcome = supervise(start, env, &output, &mut signals, &termination_log).await;
        let patience = if matches!(outcome, Ok(128..)) { HURRIED_FLUSH_PATIENCE } else { FLUSH_PATIENCE };
        tokio::select! {
            () = output.flush(patience) => {}
            () = signals.told_to_stop() => {}
        }
        outcome.map_or_else(refuse, ExitCode::from)
    })
}

async fn supervise(
    start: Start,
    env: &Env,
    output: &Console,
    signals: &mut Signals,
    termination_log: &TerminationLog,
) -> Result<u8, String> {
    let config = Rc::new(start.config);
    tracing::info!("{}; framework {}", config.identity.provenance, config.framework_name);
    if let Some(export) = &config.export {
        crate::export::begin(export).map_err(|error| {
            format!("cannot use {} for the generated files: {error}", export.folder.display())
        })?;
    }
    let state_dir = StateDir::create(config.state_dir.as_deref(), env)?;
    let unusable = |error| format!("cannot use the state folder {}: {error}", state_dir.path.display());
    let supervisor = Supervisor::new(config.clone(), output.clone(), &state_dir.path).map_err(unusable)?;

    let incarnation = fastrand::u64(..);
    let (route, server) = meet(&config, &start.credentials, start.listener, incarnation)?;
    let (queries, mut asked) = mpsc::channel(QUERIES);
    let desk = Desk { route: route.clone(), queries, has_token: start.credentials.token.is_some() };
    desk.serve_socket(state_dir.listen().map_err(unusable)?);
    if let Some(address) = config.http {
        tracing::info!(
            "serving HTTP on {}",
            desk.serve_http(address, &start.credentials).map_err(|error| format!("--http: {error}"))?
        );
    }

    let mend_socket = || state_dir.repair().into_iter().for_each(|listener| desk.serve_socket(listener));
    let mut driver = Driver::new(
        config.clone(),
        incarnation,
        supervisor,
        &state_dir.path,
        output.clone(),
        termination_log.clone(),
        &mend_socket,
    )?;
    let code = driver.drive(signals, route.keep_connected(), &mut asked).await;
    if let Some(server) = server {
        server.shut_down().await;
    }
    if let Some(evidence) = driver.evidence.take() {
        // SIGTERM does not cut this short: a controller sends it to every pod once the first has ended.
        tokio::select! {
            () = evidence.finish() => {}
            () = driver.await_interrupt(signals) => {}
        }
    }
    // After 124 a rerun has a use: it waits again.
    if config.stays_after_verdict && driver.has_verdict() && code != exit_code::NEVER_CAME {
        tracing::info!("staying until this pod is told to stop, as its controller would run the job again");
        driver.park(signals, &mut asked).await;
    }
    Ok(code)
}

/// The way to the coordinator, and its server if this machine hosts one for others.
fn meet(
    config: &Config,
    credentials: &Credentials,
    bound: Option<TcpListener>,
    incarnation: u64,
) -> Result<(Route, Option<Server>), String> {
    let job = config.identity.job.clone();
    match &config.identity.meeting {
        Meeting::Leader(target) | Meeting::Standalone(target) => {
            Ok((Route::Remote(Remote::new(config, credentials, target).into()), None))
        }
        Meeting::Alone => Ok((Route::Embedded { hub: Hub::embedded(incarnation), job }, None)),
        Meeting::Host(address) => {
            let socket = bound.map_or_else(|| listener::bind(*address), Ok);
            let socket = socket.map_err(|error| {
                format!("machine 0 hosts the coordinator at the leader's port, but {error}")
            })?;
            let hub = Hub::embedded(incarnation);
            let server = shell::listen(socket, &hub, credentials, Some(&job))?;
            Ok((Route::Embedded { hub, job }, Some(server)))
        }
    }
}

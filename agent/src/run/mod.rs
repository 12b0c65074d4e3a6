//! `agent run`: opens what the agent needs, drives it to its exit, and cleans up.

mod driver;
mod termination;

use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use paceline_coordinator::shell::{self, Hub, Server};
use paceline_proto::exit_code;
use paceline_support::console;
use paceline_support::settings::Env;
use tokio::sync::mpsc;

use crate::config::{Config, Meeting};
use crate::link::{Remote, Route};
use crate::output::Console;
use crate::state_dir::StateDir;
use crate::status::Desk;
use crate::supervisor::Supervisor;
use crate::sys::{Signal, Signals};
use driver::Driver;
pub(crate) use termination::TerminationLog;

/// How long a reader of our output may take nothing, before we exit without it.
const FLUSH_PATIENCE: Duration = Duration::from_secs(20);
const QUERIES: usize = 16;

pub(crate) fn run(config: Result<Config, String>, env: &Env, termination_log: Option<PathBuf>) -> ExitCode {
    let termination_log = TerminationLog(termination_log);
    let refuse = |mistake: String| {
        termination_log.write(&mistake);
        console::fail(exit_code::BAD_SETTINGS, &mistake)
    };
    let config = match config {
        Ok(config) => Rc::new(config),
        Err(mistake) => return refuse(mistake),
    };
    console::block_on(async {
        let opened = Signals::watch().and_then(|signals| Ok((signals, Console::open()?)));
        let (mut signals, output) = match opened {
            Ok(opened) => opened,
            Err(error) => return refuse(format!("cannot start: {error}")),
        };
        let log = output.err.clone();
        console::start_log(move || log.clone());
        let outcome = supervise(config, env, &output, &mut signals, &termination_log).await;
        tokio::select! {
            () = output.flush(FLUSH_PATIENCE) => {}
            () = async { while !matches!(signals.next().await, Signal::SIGTERM | Signal::SIGINT) {} } => {}
        }
        outcome.map_or_else(refuse, ExitCode::from)
    })
}

async fn supervise(
    config: Rc<Config>,
    env: &Env,
    output: &Console,
    signals: &mut Signals,
    termination_log: &TerminationLog,
) -> Result<u8, String> {
    tracing::info!("{}; framework {}", config.identity.provenance, config.framework_name);
    let state_dir = StateDir::create(config.state_dir.as_deref(), env)?;
    let unusable = |error| format!("cannot use the state folder {}: {error}", state_dir.path.display());
    let supervisor = Supervisor::new(config.clone(), output.clone(), &state_dir.path).map_err(unusable)?;

    let incarnation = fastrand::u64(..);
    let (route, server) = meet(&config, incarnation)?;
    let (queries, asked) = mpsc::channel(QUERIES);
    let desk = Desk { route: route.clone(), queries };
    desk.serve_socket(state_dir.listen().map_err(unusable)?);
    if let Some(address) = config.http {
        tracing::info!(
            "serving HTTP on {}",
            desk.serve_http(address).map_err(|error| format!("--http: {error}"))?
        );
    }

    let driver = Driver::new(config, incarnation, supervisor, termination_log.clone())?;
    let code = driver.drive(signals, route.keep_connected(), asked).await;
    if let Some(server) = server {
        server.shut_down().await;
    }
    Ok(code)
}

/// The way to the coordinator, and its server if this machine hosts one for others.
fn meet(config: &Config, incarnation: u64) -> Result<(Route, Option<Server>), String> {
    let job = config.identity.job.clone();
    match &config.identity.meeting {
        Meeting::Leader(target) | Meeting::Standalone(target) => {
            Ok((Route::Remote(Remote::new(config, target).into()), None))
        }
        Meeting::Alone => Ok((Route::Embedded { hub: Hub::embedded(incarnation), job }, None)),
        Meeting::Host(address) => {
            let hub = Hub::embedded(incarnation);
            let server = shell::listen(*address, &hub, &config.credentials, Some(&job));
            let server = server.map_err(|error| {
                format!("machine 0 hosts the coordinator (at the port in --leader), but {error}")
            })?;
            Ok((Route::Embedded { hub, job }, Some(server)))
        }
    }
}

//! Opens what the agent needs, drives it to its exit, and cleans up.

mod driver;
mod executor;
mod export;
mod outcome;
mod ports;
mod preparation;
mod summary;
mod termination;
mod uploads;

use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::{Duration, Instant};

use driver::Driver;
use executor::{Executor, Processes};
use export::Exporter;
use outcome::Outcome;
use paceline_coordinator::shell::{self, Hub, Server};
use paceline_core::lifecycle::Lifecycle;
use paceline_model::saving::SaveEvery;
use paceline_model::{Occasion, exit_code, limits, text};
use paceline_plan::config::Config;
use paceline_plan::identity::Meeting;
use paceline_plan::logs::Source;
use paceline_plan::settings::Env;
use paceline_plan::tpu_api::Lookup;
use paceline_process::disk::Disk;
use paceline_process::host::own_shm::{self, Claim};
use paceline_process::monitor::{Found, Monitor, Monitors};
use paceline_process::output::Console;
use paceline_process::supervisor::Supervisor;
use paceline_process::sys::Signals;
use paceline_store::checkpoint::{self, CheckpointManager};
use paceline_store::tpu;
use paceline_support::credentials::Credentials;
use paceline_support::{console, listener, log};
use ports::Ports;
use preparation::Preparation;
pub(crate) use termination::TerminationLog;
use tokio::sync::{mpsc, watch};

use crate::history::Recorder;
use crate::link::{Remote, Route};
use crate::state_dir::StateDir;
use crate::status::StatusServer;
use crate::{settings, slurm};

/// How long a reader of our output may take nothing, before we exit without it.
const FLUSH_PATIENCE: Duration = Duration::from_secs(20);
/// The same, when the pod's own grace period is running out.
const HURRIED_FLUSH_PATIENCE: Duration = Duration::from_secs(1);
const REMOVED_WITHIN: Duration = Duration::from_secs(5);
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
    let mut start = match start {
        Ok(start) if start.config.dry_run => return console::print(&crate::dry_run::describe(&start.config)),
        Ok(start) => start,
        Err(mistake) => return refuse(mistake),
    };
    let shm = claim_shm(&mut start.config);
    let _sign = slurm::token::provide(&start.config, &mut start.credentials, env);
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
        if let Some(folder) = shm.as_ref().and_then(|claim| claim.folder.as_ref()) {
            tracing::warn!(
                "another DGL job uses this node's /dev/shm, so this one sees {} in its place",
                folder.display()
            );
        }
        let mut refusals = Recorder::new(&start.config);
        let outcome = supervise(start, env, &output, &mut signals, &termination_log).await;
        if let Err(mistake) = &outcome {
            refusals.note_refusal(mistake).await;
        }
        let patience = if matches!(outcome, Ok(128..)) { HURRIED_FLUSH_PATIENCE } else { FLUSH_PATIENCE };
        tokio::select! {
            () = output.flush(patience) => {}
            _ = signals.told_to_stop() => {}
        }
        outcome.map_or_else(refuse, |code| ExitCode::from(for_controller(code, env)))
    })
}

/// Kubeflow's `ExitCode` policy would take a cancel for a lost pod, and start the job again.
fn for_controller(code: u8, env: &Env) -> u8 {
    let is_for_kubeflow =
        env.get("PACELINE_EXIT_CODES").is_some_and(|style| style.eq_ignore_ascii_case("kubeflow"));
    if code == exit_code::CANCELLED && is_for_kubeflow { exit_code::CANCELLED_FOR_KUBEFLOW } else { code }
}

/// It comes before any thread starts, as only then can a process enter a user namespace.
fn claim_shm(config: &mut Config) -> Option<Claim> {
    if !config.needs.own_shm || config.export.is_some() {
        return None;
    }
    let key = config.job_key(fastrand::u32(..));
    let refuse = |error| {
        config.needs.problems.push(format!(
            "another DGL job uses this /dev/shm, and each would read the other's features; a private one cannot be \
             mounted ({error}), so run this job on another node, or in a container with its own /dev/shm"
        ))
    };
    own_shm::claim(key).map_err(refuse).ok()
}

/// Opens the agent's folders, runs it in them, and removes what was temporary. Any of that may meet a hung mount.
async fn supervise(
    start: Start,
    env: &Env,
    output: &Console,
    signals: &mut Signals,
    termination_log: &TerminationLog,
) -> Result<u8, String> {
    let (config, disk) = (&start.config, Disk::default());
    tracing::info!("{}; framework {}", config.identity.provenance, config.framework_name);
    let (export, given, env, patience) =
        (config.export.clone(), config.state_dir.clone(), env.clone(), settings::disk_patience(config));
    let open = disk.run(patience, move || {
        let exporter = export.map(|export| Exporter::open(export, patience)).transpose()?;
        Ok::<_, String>((exporter, StateDir::create(given.as_deref(), &env)?))
    });
    let silent =
        || format!("the state folder, or that of --out, has not answered for {}", text::duration(patience));
    let (exporter, (state_dir, socket)) = tokio::select! {
        opened = open => opened.ok_or_else(silent)??,
        signal = signals.told_to_stop() => return Ok(128 + signal as u8),
    };
    let executor = exporter.map_or(Box::new(Processes) as Box<dyn Executor>, |exporter| Box::new(exporter));
    let code = attend(start, executor, &state_dir.path, socket, output, signals, termination_log).await;
    disk.run(REMOVED_WITHIN, move || drop(state_dir)).await;
    code
}

async fn attend(
    Start { config, credentials, listener }: Start,
    executor: Box<dyn Executor>,
    state_dir: &Path,
    socket: UnixListener,
    console: &Console,
    signals: &mut Signals,
    termination_log: &TerminationLog,
) -> Result<u8, String> {
    let (config, incarnation) = (Rc::new(config), fastrand::u64(..));
    let disk_patience = settings::disk_patience(&config);
    // Before a coordinator raises the limit on open files, which children should not inherit.
    let supervisor = Supervisor::new(config.clone(), console.clone(), state_dir, disk_patience);
    let (route, coordinator) = meet(&config, &credentials, listener, incarnation)?;
    let hub = if let Route::Embedded { hub, .. } = &route { Some(hub.clone()) } else { None };
    let (queries, asked) = mpsc::channel(QUERIES);
    let (scraped, scrapes) = watch::channel(None);
    let server =
        StatusServer { route: route.clone(), queries, scraped, has_token: credentials.token.is_some() };
    server
        .serve_socket(socket)
        .map_err(|error| format!("cannot listen in {}: {error}", state_dir.display()))?;
    if let Some(address) = config.http {
        let address = server.serve_http(address, &credentials).map_err(|error| format!("--http: {error}"))?;
        tracing::info!("serving HTTP on {address}");
    }
    let heartbeat = limits::heartbeat_interval(config.lost_after);
    let mut driver = Driver {
        lifecycle: Lifecycle::new(Instant::now(), config.hello(incarnation), settings::rules(&config)),
        supervisor,
        monitors: Monitors::new(
            heartbeat,
            settings::gpus(&config),
            config.needs.tpu.clone().map(tpu_monitor),
        ),
        executor,
        preparation: Preparation::new(config.clone(), state_dir),
        ports: Ports::open(&config)?,
        manager: open_manager(&config, &credentials, state_dir, incarnation)?,
        outcome: Outcome::new(&config, termination_log.clone())?,
        scrapes,
        born: Instant::now(),
        console: console.clone(),
        mend_socket: Box::new(server.mender(state_dir.into(), disk_patience)),
        config,
        signals,
        queries: asked,
        uplink: None,
        ongoing: Default::default(),
        plan: None,
    };
    let code = driver.drive(route.keep_connected()).await;
    driver.clear_up().await;
    if let Some(coordinator) = coordinator {
        coordinator.shut_down().await;
    }
    driver.finish_uploads().await;
    if let Some(hub) = hub {
        hub.let_pages_see_the_end().await;
        driver.await_last_scrape().await;
    }
    driver.stay().await;
    Ok(code)
}

fn open_manager(
    config: &Config,
    credentials: &Credentials,
    state_dir: &Path,
    unique: u64,
) -> Result<CheckpointManager, String> {
    let cannot = |error| format!("cannot serve copies of the checkpoints: {error}");
    let token =
        credentials.token.as_ref().filter(|_| config.checkpoints.is_some()).zip(ports::for_peers(config));
    let token = token.map(|(token, address)| Ok((token.expose().to_owned(), listener::bind(address)?)));
    CheckpointManager::new(checkpoint::Settings {
        given: config.checkpoints.clone(),
        buckets: config.buckets.clone(),
        job: config.identity.job.clone(),
        state_dir: state_dir.into(),
        workdir: std::env::current_dir()
            .unwrap_or_default()
            .join(config.workload.workdir.clone().unwrap_or_default()),
        token: token.transpose().map_err(cannot)?,
        least_ranks: config.identity.size.least as usize * config.needs.trainers as usize,
        most_ranks: u64::from(config.identity.size.most) * u64::from(config.needs.trainers),
        has_peers: config.identity.size.most > 1,
        saves_routinely: config.policy.save_every != SaveEvery::Off,
        has_resume_args: !config.resume_args.is_empty(),
        unique,
    })
    .map_err(cannot)
}

/// After a failure, it asks whether the TPU was the cause. The trainers only see lost connections.
fn tpu_monitor(lookup: Lookup) -> Monitor {
    let runtime = tokio::runtime::Handle::current();
    let read = move |_, _: &_| Found { cause: runtime.block_on(tpu::blame(&lookup)), ..Found::default() };
    Monitor::new(&[], read).when(tpu::LONGEST_REQUEST, |occasion, _| occasion == Occasion::Failure)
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

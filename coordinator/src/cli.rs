//! The `coordinator` command.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use clap::{Arg, ArgMatches, Command};
use paceline_model::{exit_code, text};
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_plan::{address, logs, options, parse};
use paceline_support::credentials::{Credentials, Token};
use paceline_support::metrics::Scrape;
use paceline_support::{completions, console, http, listener, log};
use tokio::signal::unix::{SignalKind, signal};

use crate::history::{self, History};
use crate::options::{HISTORY, HISTORY_RETENTION, HISTORY_SIZE, HTTP, LISTEN, METRICS_TOKEN_FILE, SETTINGS};
use crate::shell::{self, Hub};
use crate::status;

const METRICS_ARE_CLOSED: &str = "The metrics name every job, so they need a bearer token: that of the coordinator's \
                                  --metrics-token-file or PACELINE_METRICS_TOKEN, or its master key.\n";

const HISTORY_IN_MEMORY: u64 = 32 << 20;

fn command() -> Command {
    let token = Command::new("token")
        .about("Print the token that opens one job, derived from the coordinator's own")
        .arg(Arg::new("name").value_name("JOB").required(true))
        .arg(options::TOKEN_FILE.arg());
    let namespace_key = Command::new("namespace-key")
        .about("Print the key that opens every job of one Kubernetes namespace, and no other")
        .arg(Arg::new("name").value_name("NAMESPACE").required(true))
        .arg(options::TOKEN_FILE.arg());
    Command::new("coordinator")
        .version(env!("CARGO_PKG_VERSION"))
        .about("A coordinator that many Paceline jobs can share. It may be restarted at any time")
        .after_help("Each option is also a variable: --token-file is PACELINE_TOKEN_FILE.")
        .args(SETTINGS.iter().chain(options::FORMATS).chain(options::SERVING).map(Setting::arg))
        .args_conflicts_with_subcommands(true)
        .subcommands([status::command(), token, namespace_key, completions::command()])
}

/// Runs the `coordinator` command with this process's arguments and environment.
pub fn main() -> ExitCode {
    let (flags, env) = (command().get_matches(), std::env::vars_os().collect());
    let outcome = match flags.subcommand() {
        Some((completions::NAME, flags)) => Ok(completions::print(command(), flags)),
        Some(("status", flags)) => status::run(flags, &env),
        Some(("token", flags)) => derive(flags, &env, Token::for_job),
        Some((_, flags)) => derive(flags, &env, Token::for_namespace),
        None => run(&flags, &env),
    };
    outcome.unwrap_or_else(|mistake| console::fail(exit_code::BAD_SETTINGS, &mistake))
}

fn derive(flags: &ArgMatches, env: &Env, from: fn(&Token, &str) -> Token) -> Result<ExitCode, String> {
    let key = Reader::read(flags, env, Token::read)?;
    let key = key.ok_or("give the coordinator's token, with --token-file or PACELINE_TOKEN")?;
    let name = flags.get_one::<String>("name").map_or("", String::as_str);
    text::check_job_name(name)?;
    Ok(console::print(from(&key, name).expose()))
}

fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let mut reader = Reader::new(flags, env);
    let addresses = reader.get(LISTEN, address::listen).zip(reader.get(HTTP, address::listen));
    let (credentials, is_json) = (Credentials::read(&mut reader), logs::is_json(&mut reader));
    let metrics_token = Token::read_from(&mut reader, METRICS_TOKEN_FILE, "PACELINE_METRICS_TOKEN");
    let (file, most_bytes) =
        (reader.get(HISTORY, parse::absolute_path), reader.value(HISTORY_SIZE, parse::size));
    let history = history::Settings {
        most_bytes: if file.is_some() { most_bytes } else { most_bytes.min(HISTORY_IN_MEMORY) },
        retention: reader.value(HISTORY_RETENTION, parse::duration_from(Duration::from_secs(1))),
        file,
    };
    reader.finish()?;
    let (listen, http) = addresses.ok_or("there is no address to listen on")?;
    log::start(std::io::stderr, is_json.then(|| logs::JsonLabels::new([("role", "coordinator".into())])));
    Ok(console::try_block_on(
        exit_code::BAD_SETTINGS,
        serve(listen, http, credentials, metrics_token, history),
    ))
}

fn may_scrape(tokens: &[Token], headers: &HeaderMap) -> bool {
    let presented = headers.get(header::AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    tokens.is_empty() || presented.is_some_and(|it| tokens.iter().any(|token| token.matches(it)))
}

async fn serve(
    listen: SocketAddr,
    http: SocketAddr,
    credentials: Credentials,
    metrics_token: Option<Token>,
    history: history::Settings,
) -> Result<ExitCode, String> {
    let watch = |kind| signal(kind).map_err(|error| format!("cannot watch for signals: {error}"));
    let (mut terminate, mut interrupt) = (watch(SignalKind::terminate())?, watch(SignalKind::interrupt())?);
    let history = History::start(history)?;
    let hub = Hub::standalone(history.clone());
    let server =
        shell::listen(listener::bind(listen).map_err(|error| error.to_string())?, &hub, &credentials, None)?;
    let page = shell::routes(&hub, &credentials);
    let measured = hub.clone();
    let tokens = Vec::from_iter(metrics_token.into_iter().chain(credentials.token));
    let metrics = async move |headers: HeaderMap| {
        if !may_scrape(&tokens, &headers) {
            let how = [(header::WWW_AUTHENTICATE, "Bearer")];
            return (StatusCode::UNAUTHORIZED, how, METRICS_ARE_CLOSED).into_response();
        }
        let mut scrape = Scrape::default();
        measured.measure(&mut scrape);
        scrape.into_response()
    };
    let http = http::serve(http, page.route("/metrics", get(metrics)))?;
    tracing::info!("serving gRPC on {} and HTTP on {http}", server.address());
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; running jobs carry on, and come back to the next coordinator");
    hub.record_running_jobs();
    tokio::join!(server.shut_down(), history.close());
    Ok(ExitCode::SUCCESS)
}

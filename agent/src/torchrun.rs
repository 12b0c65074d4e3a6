//! `agent torchrun`: torchrun's command lines, unchanged.

use std::ffi::OsString;
use std::net::{IpAddr, TcpListener, ToSocketAddrs};
use std::path::Path;
use std::process::ExitCode;

use paceline_model::exit_code;
use paceline_plan::address::HostPort;
use paceline_plan::config::Mode;
use paceline_plan::host::Host;
use paceline_plan::settings::Env;
use paceline_plan::torchrun::{Arguments, Contest, translate};
use paceline_plan::{identity, parse};
use paceline_process::host::{self, network};
use paceline_support::{console, listener};

use crate::{run, settings};

const HELP: &str = "Usage: agent torchrun [TORCHRUN OPTIONS] SCRIPT [ARGUMENTS...]

Takes torchrun's options, PET_* variables, defaults and exit codes. A link to the agent that is named
torchrun does the same. An option that cannot be honoured is refused by name.

The options of `agent run` apply as variables, such as PACELINE_HANG_TIMEOUT=10m.
PACELINE_EXIT_CODES=paceline gives Paceline's exit codes in place of torchrun's 0 and 1.";

/// `program` is how this binary was called.
pub(crate) fn main(program: &Path, words: &[OsString], env: &Env) -> ExitCode {
    let style = env
        .get("PACELINE_EXIT_CODES")
        .map(|style| parse::choice(&[("torchrun", false), ("paceline", true), ("kubeflow", true)], style));
    let style = style.transpose().map_err(|why| format!("PACELINE_EXIT_CODES: {why}"));
    let (arguments, keeps_codes) =
        match Arguments::parse(words, env).and_then(|arguments| Ok((arguments, style?.unwrap_or(false)))) {
            Ok((arguments, _)) if arguments.has("help") => return console::print(HELP),
            Ok(read) => read,
            Err(mistake) => return console::fail(exit_code::BAD_SETTINGS, &mistake),
        };
    let code = run::run(configure(program, &arguments, env), env, run::TerminationLog::read(None, env));
    if keeps_codes || code == ExitCode::SUCCESS { code } else { ExitCode::FAILURE }
}

fn configure(program: &Path, arguments: &Arguments, env: &Env) -> Result<run::Start, String> {
    let (host, unique) = (host::read(env), format!("{:032x}", fastrand::u128(..)));
    let mut translation = translate(arguments, env, &host, python(program, env), &unique)?;
    translation.check_under_slurm(env, |endpoint| is_here(endpoint, &host))?;
    let listener =
        translation.contested.as_ref().map(|contest| try_to_host(contest, &host)).transpose()?.flatten();
    if listener.is_some() {
        translation.lead();
    }
    if let Some(name) = translation.local_address.take() {
        let address = resolve(&name).into_iter().min_by_key(IpAddr::is_ipv6);
        translation.advertise(address.ok_or_else(|| format!("--local-addr {name} does not resolve"))?)?;
    }
    let (config, credentials) =
        settings::read(&Default::default(), env, host, Mode::Torchrun(translation.into()))?;
    Ok(run::Start { config, credentials, listener })
}

/// torchrun uses its own interpreter, which is the one beside it.
fn python(program: &Path, env: &Env) -> OsString {
    let beside = program.parent().filter(|_| program.ends_with("torchrun")).map(Path::to_owned);
    let folders = beside
        .filter(|folder| !folder.as_os_str().is_empty())
        .into_iter()
        .chain(env.raw("PATH").into_iter().flat_map(std::env::split_paths));
    let mut candidates = folders.flat_map(|folder| ["python3", "python"].map(|name| folder.join(name)));
    candidates.find(|file| file.is_file()).map_or("python3".into(), Into::into)
}

fn resolve(name: &str) -> Vec<IpAddr> {
    (name.trim_matches(['[', ']']), 0)
        .to_socket_addrs()
        .into_iter()
        .flatten()
        .map(|address| address.ip())
        .collect()
}

fn is_here(endpoint: &HostPort, host: &Host) -> bool {
    let own = network::addresses();
    endpoint.host.split('.').next() == Some(&host.name)
        || resolve(&endpoint.host).into_iter().any(|address| network::interface_of(address, &own).is_some())
}

/// As under c10d: of the agents on the endpoint's host, the first to listen there leads.
fn try_to_host(Contest { endpoint, is_host }: &Contest, host: &Host) -> Result<Option<TcpListener>, String> {
    if !is_host.unwrap_or_else(|| is_here(endpoint, host)) {
        return Ok(None);
    }
    match listener::bind(identity::listen_address(Some(endpoint))) {
        Ok(listener) => Ok(Some(listener)),
        Err(error) if is_host.is_none() && error.kind() == std::io::ErrorKind::AddrInUse => Ok(None),
        Err(error) => Err(format!("cannot listen on the endpoint {endpoint}: {error}")),
    }
}

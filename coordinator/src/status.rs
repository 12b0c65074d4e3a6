//! `coordinator status [JOB]`.

use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgMatches, Command};
use paceline_model::{DEFAULT_PORT, Detail, exit_code, limits, text};
use paceline_plan::address::{self, HostPort};
use paceline_plan::settings::{Env, Reader, Setting};
use paceline_plan::{options, settings};
use paceline_proto::v1;
use paceline_proto::v1::coordinator_client::CoordinatorClient;
use paceline_support::console;
use paceline_support::credentials::Credentials;
use paceline_support::screen::command::{self, Shown, View};

use crate::options::LISTEN;

const PATIENCE: Duration = Duration::from_secs(10);

settings!(SETTINGS {
    COORDINATOR: "coordinator" "HOST[:PORT]", "The coordinator to ask [default: the one on this host]";
});

pub(crate) fn command() -> Command {
    let files = [options::TOKEN_FILE, options::TLS_CERT, options::TLS_KEY];
    Command::new("status")
        .about("Show a running coordinator's jobs, or one of them")
        .arg(Arg::new("job").value_name("JOB"))
        .args(command::args())
        .mut_arg("machine", |machine| machine.requires("job"))
        .args(SETTINGS.iter().chain(&files).chain(options::DIALING).map(Setting::arg))
}

pub(crate) fn run(flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let mut reader = Reader::new(flags, env);
    let port = reader.get(LISTEN, address::listen).map_or(DEFAULT_PORT, |address| address.port());
    let target = reader.get(COORDINATOR, |text| HostPort::parse(text, DEFAULT_PORT));
    let (target, credentials) =
        (target.unwrap_or(HostPort { host: "localhost".into(), port }), Credentials::read(&mut reader));
    reader.finish()?;
    let (job, view) = (flags.get_one::<String>("job").map(String::as_str), View::read(flags, env));
    job.map(text::check_job_name).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| error.to_string())?;
    let shown = view.show(|| {
        let answer = runtime.block_on(async {
            tokio::time::timeout(PATIENCE, ask(&target, &credentials, job, view.detail())).await
        });
        answer
            .unwrap_or_else(|_| Err("it does not answer".into()))
            .map_err(|why| format!("cannot ask the coordinator at {target}: {why}"))
    });
    Ok(shown.unwrap_or_else(|why| console::fail(exit_code::FAILURE, &why)))
}

async fn ask(
    target: &HostPort,
    credentials: &Credentials,
    job: Option<&str>,
    detail: Detail,
) -> Result<Shown, String> {
    let channel = credentials.endpoint(target)?.connect().await.map_err(|error| text::explain(&error))?;
    let mut client = CoordinatorClient::new(channel).max_decoding_message_size(limits::REPLY_BYTES);
    let refused = |status: tonic::Status| text::line(status.message(), limits::LINE_BYTES);
    let shown = match job {
        Some(job) => {
            let reply = client.get_status(credentials.request(job, detail.into())).await.map_err(refused)?;
            serde_json::from_str(&reply.into_inner().json).map(|status| Shown::Job(status, None))
        }
        None => {
            let reply = client
                .list_jobs(credentials.request("", v1::ListJobsRequest { any_kind: true }))
                .await
                .map_err(refused)?;
            serde_json::from_str(&reply.into_inner().json).map(Shown::Jobs)
        }
    };
    shown.map_err(|error| format!("its answer cannot be read: {error}"))
}

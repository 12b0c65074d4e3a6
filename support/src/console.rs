//! The log's format, and output that does not panic on a closed pipe.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::SystemTime;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Sends Paceline's own log, and no library's, to `writer`.
pub fn start_log(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let lines =
        tracing_subscriber::fmt::layer().event_format(Plain).with_writer(writer).log_internal_errors(false);
    let subscriber =
        tracing_subscriber::registry().with(lines).with(Targets::new().with_target("paceline", Level::INFO));
    // It fails only when a log is already set up, which then serves.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        let now = SystemTime::now().max(SystemTime::UNIX_EPOCH);
        write!(out, "[paceline] {} {level}", humantime::format_rfc3339_millis(now))?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}

/// Prints a command's result.
pub fn print(text: &str) -> ExitCode {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            fail(1, &format!("cannot write the output: {error}"))
        }
        _ => ExitCode::SUCCESS,
    }
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn fail(code: u8, text: &str) -> ExitCode {
    note(&format!("error: {text}"));
    ExitCode::from(code)
}

/// Runs a future on this thread. One thread is enough, and costs the trainers least.
pub fn block_on(work: impl Future<Output = ExitCode>) -> ExitCode {
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let code = tokio::task::LocalSet::new().block_on(&runtime, work);
            // A stuck name lookup or file system must not hold up the exit.
            runtime.shutdown_background();
            code
        }
        Err(error) => fail(1, &format!("cannot start: {error}")),
    }
}

/// An error and its causes, without the repeats that wrappers add.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string) {
        if cause != "transport error" && !parts.iter().any(|part| part.contains(&cause)) {
            parts.push(cause);
        }
    }
    parts.join(": ")
}

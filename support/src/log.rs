//! The format of Paceline's own log.

use std::fmt;
use std::time::SystemTime;

use paceline_plan::logs::{JsonLabels, timestamp};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Sends Paceline's own log, and no library's, to `writer`: as JSON if there are labels.
pub fn start(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static, json: Option<JsonLabels>) {
    let lines = tracing_subscriber::fmt::layer()
        .event_format(Format(json))
        .with_writer(writer)
        .log_internal_errors(false);
    let subscriber =
        tracing_subscriber::registry().with(lines).with(Targets::new().with_target("paceline", Level::INFO));
    // It fails only when a log is already set up, which then serves.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

struct Format(Option<JsonLabels>);

impl<S, N> FormatEvent<S, N> for Format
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
        let (prefix, severity) = match *event.metadata().level() {
            Level::ERROR => ("error: ", "ERROR"),
            Level::WARN => ("warning: ", "WARNING"),
            _ => ("", "INFO"),
        };
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        match &self.0 {
            Some(labels) => out.write_str(&labels.line(&timestamp(SystemTime::now()), severity, &message)),
            None => writeln!(out, "[paceline] {} {prefix}{message}", timestamp(SystemTime::now())),
        }
    }
}

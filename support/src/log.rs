//! The format of Paceline's own log, and of a line of JSON for Cloud Logging.

use std::fmt;
use std::time::SystemTime;

use serde_json::Value;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::settings::Reader;
use crate::{parse, settings};

settings!(pub SETTINGS {
    LOG_FORMAT: "log-format" "text|json" = "text", "With json, each line is an object with Cloud Logging's fields";
});

pub fn is_json(reader: &mut Reader) -> bool {
    reader.value(LOG_FORMAT, |word| parse::choice(&[("text", false), ("json", true)], word))
}

/// The labels of one source of lines, written out once.
#[derive(Clone, Debug)]
pub struct JsonLabels(String);

impl JsonLabels {
    /// Cloud Logging takes only text for a label.
    pub fn new<'a>(labels: impl IntoIterator<Item = (&'a str, String)>) -> Self {
        Self(Value::from_iter(labels).to_string())
    }

    /// With its line break.
    pub fn line(&self, time: &str, severity: &str, message: &str) -> String {
        let (message, labels) = (Value::from(message), &self.0);
        format!(
            "{{\"time\":\"{time}\",\"severity\":\"{severity}\",\"message\":{message},\"logging.googleapis.com/labels\":{labels}}}\n"
        )
    }
}

pub fn timestamp() -> String {
    humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string()
}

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
            Some(labels) => out.write_str(&labels.line(&timestamp(), severity, &message)),
            None => writeln!(out, "[paceline] {} {prefix}{message}", timestamp()),
        }
    }
}

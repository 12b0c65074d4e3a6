//! How the user wants the processes' output.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::Value;

use crate::options::{LOG_DIR, LOG_FORMAT, LOG_RANKS, LOG_SIZE, NO_LOG_TAGS};
use crate::parse;
use crate::settings::Reader;

/// Each of a log's two files must have room for the longest line.
const SMALLEST_LOG: u64 = 256 << 10;

#[derive(Clone)]
pub struct LogSettings {
    pub is_json: bool,
    has_tags: bool,
    /// Those on the console, if not all.
    ranks: Option<Vec<RangeInclusive<u32>>>,
    pub folder: Option<PathBuf>,
    /// For each rank in each attempt. Absent if no files are kept.
    pub size: Option<u64>,
}

/// Whose output it is.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub job: &'a str,
    pub machine: Option<u32>,
    pub role: &'static str,
    /// The attempt and the rank. A user's command, such as the set-up, has neither.
    pub attempt_and_rank: Option<(u32, u32)>,
}

/// What becomes of a stream on the console.
pub enum Marking {
    /// The bytes pass as they come, as under torchrun.
    Raw,
    Tag(String),
    Json(JsonLabels),
}

impl LogSettings {
    pub(crate) fn read(reader: &mut Reader) -> Self {
        let ranks = |list: &str| match list {
            "all" => Ok(None),
            "none" => Ok(Some(Vec::new())),
            _ => parse::ranges(list)
                .filter(|ranks| !ranks.is_empty())
                .map(Some)
                .ok_or_else(|| "expected all, none, or ranks such as 0,8-15".into()),
        };
        let size = |size: &str| match size {
            "off" | "0" => Ok(None),
            _ => Some(parse::size(size)?)
                .filter(|size| *size >= SMALLEST_LOG)
                .map(Some)
                .ok_or_else(|| "it must be off, or at least 256Ki".into()),
        };
        let settings = Self {
            is_json: is_json(reader),
            has_tags: !reader.value(NO_LOG_TAGS, parse::switch),
            ranks: reader.value(LOG_RANKS, ranks),
            folder: reader.get(LOG_DIR, parse::absolute_path),
            size: reader.value(LOG_SIZE, size),
        };
        if settings.folder.is_some() && settings.size.is_none() {
            reader.mistake("with --log-size off, nothing would be written to --log-dir");
        }
        settings
    }

    /// `tag` is what the framework would put before each line. `None` keeps the stream off the console.
    pub fn marking(&self, source: Source, stream: &str, tag: Option<&str>) -> Option<Marking> {
        let is_hidden = self
            .ranks
            .as_ref()
            .zip(source.attempt_and_rank)
            .is_some_and(|(shown, (_, rank))| !shown.iter().any(|range| range.contains(&rank)));
        Some(match tag.filter(|_| !is_hidden)? {
            _ if self.is_json => Marking::Json(source.labels(Some(stream))),
            "" => Marking::Raw,
            tag => Marking::Tag(if self.has_tags { tag.into() } else { String::new() }),
        })
    }
}

impl Source<'_> {
    pub fn labels(&self, stream: Option<&str>) -> JsonLabels {
        let labels = [
            ("job", Some(self.job.into())),
            ("machine", self.machine.map(|machine| machine.to_string())),
            ("attempt", self.attempt_and_rank.map(|(attempt, _)| attempt.to_string())),
            ("role", Some(self.role.into())),
            ("rank", self.attempt_and_rank.map(|(_, rank)| rank.to_string())),
            ("stream", stream.map(Into::into)),
        ];
        JsonLabels::new(labels.into_iter().filter_map(|(name, value)| Some((name, value?))))
    }
}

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

pub fn timestamp(now: SystemTime) -> String {
    humantime::format_rfc3339_millis(now.max(SystemTime::UNIX_EPOCH)).to_string()
}

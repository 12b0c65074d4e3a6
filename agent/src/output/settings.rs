//! How the user wants the processes' output.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use paceline_support::log::{self, JsonLabels};
use paceline_support::parse;
use paceline_support::settings::Reader;

use crate::config::options::{LOG_DIR, LOG_RANKS, LOG_SIZE, NO_LOG_TAGS};

/// Each of a log's two files must have room for the longest line.
const SMALLEST_LOG: u64 = 256 << 10;

pub(crate) struct LogSettings {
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
pub(crate) struct Source<'a> {
    pub job: &'a str,
    pub machine: Option<u32>,
    pub role: &'static str,
    /// The attempt and the rank. A user's command, such as the set-up, has neither.
    pub place: Option<(u32, u32)>,
}

/// What becomes of a stream on the console.
pub(super) enum Marking {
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
            is_json: log::is_json(reader),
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
    pub(super) fn marking(&self, source: Source, stream: &str, tag: Option<&str>) -> Option<Marking> {
        let is_hidden = self
            .ranks
            .as_ref()
            .zip(source.place)
            .is_some_and(|(shown, (_, rank))| !shown.iter().any(|range| range.contains(&rank)));
        Some(match tag.filter(|_| !is_hidden)? {
            _ if self.is_json => Marking::Json(source.labels(Some(stream))),
            "" => Marking::Raw,
            tag => Marking::Tag(if self.has_tags { tag.into() } else { String::new() }),
        })
    }
}

impl Source<'_> {
    pub(crate) fn labels(&self, stream: Option<&str>) -> JsonLabels {
        let labels = [
            ("job", Some(self.job.into())),
            ("machine", self.machine.map(|machine| machine.to_string())),
            ("attempt", self.place.map(|(attempt, _)| attempt.to_string())),
            ("role", Some(self.role.into())),
            ("rank", self.place.map(|(_, rank)| rank.to_string())),
            ("stream", stream.map(Into::into)),
        ];
        JsonLabels::new(labels.into_iter().filter_map(|(name, value)| Some((name, value?))))
    }
}

//! When one trainer first and last showed that it gets on.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use paceline_model::samples::Gauge;
use regex_lite::Regex;

pub const PROGRESS_AGE: Gauge =
    Gauge { name: "progress_age_seconds", help: "Since a trainer's last progress" };

pub(crate) struct Progress {
    /// The lines that count, if not all do.
    pattern: Option<Regex>,
    heartbeat_file: PathBuf,
    /// The file's date at the last look. It begins dated 1970.
    touched: Mutex<SystemTime>,
    span: Mutex<Option<(Instant, Instant)>>,
}

impl Progress {
    pub(crate) fn new(pattern: Option<Regex>, heartbeat_file: PathBuf) -> Self {
        Self { pattern, heartbeat_file, touched: SystemTime::UNIX_EPOCH.into(), span: Mutex::default() }
    }

    fn span(&self) -> MutexGuard<'_, Option<(Instant, Instant)>> {
        self.span.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn first(&self) -> Option<Instant> {
        self.span().map(|(first, _)| first)
    }

    pub(crate) fn last(&self) -> Option<Instant> {
        self.span().map(|(_, last)| last)
    }

    pub(crate) fn note(&self) {
        let now = Instant::now();
        self.span().get_or_insert((now, now)).1 = now;
    }

    /// It may block.
    pub(crate) fn note_any_touch(&self) {
        let Ok(date) = self.heartbeat_file.metadata().and_then(|file| file.modified()) else { return };
        if std::mem::replace(&mut *self.touched.lock().unwrap_or_else(PoisonError::into_inner), date) != date
        {
            self.note();
        }
    }

    pub(crate) fn is_shown_by(&self, line: &[u8]) -> bool {
        self.pattern.as_ref().is_none_or(|pattern| pattern.is_match(&String::from_utf8_lossy(line)))
    }
}

//! Looks through one trainer's lines for `--fail-pattern`.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Instant;

use regex_lite::Regex;
use tokio::sync::Notify;

use super::without_colours;

pub(crate) struct FailPattern {
    patterns: Vec<Regex>,
    /// The first line that matched.
    found: OnceCell<(String, Instant)>,
    wake: Rc<Notify>,
}

impl FailPattern {
    pub(crate) fn new(patterns: Vec<Regex>, wake: Rc<Notify>) -> Self {
        Self { patterns, found: OnceCell::new(), wake }
    }

    pub(super) fn search<'a>(&self, lines: impl Iterator<Item = &'a [u8]>) {
        let mut lines = lines
            .take_while(|_| self.found.get().is_none())
            .map(String::from_utf8_lossy)
            .map(without_colours);
        if let Some(line) = lines.find(|line| self.patterns.iter().any(|pattern| pattern.is_match(line))) {
            self.found.get_or_init(|| (line.into(), Instant::now()));
            self.wake.notify_one();
        }
    }

    pub(crate) fn found(&self) -> Option<&(String, Instant)> {
        self.found.get()
    }
}

//! How one trainer gets on, from its output, its heartbeat file and the pages of its Python processes.

mod page;
mod printed;
pub(crate) mod save_requests;

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use paceline_model::samples::Gauge;
use paceline_model::trainers::{End, Trainers};
use paceline_model::{Clue, Steps, Timing, Training, limits};
pub(crate) use page::Page;
use parking_lot::Mutex;
use printed::Printed;
use regex_lite::Regex;

use crate::output::without_colours;

pub const PROGRESS_AGE: Gauge =
    Gauge { name: "progress_age_seconds", help: "Since a trainer's last progress" };

/// Beyond this many pages, those of processes that have gone are closed.
const PAGES_KEPT: usize = 16;

pub(crate) struct Progress {
    /// The lines that count, if not all do.
    pattern: Option<Regex>,
    heartbeat_file: PathBuf,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// The file's date at the last look. It begins dated 1970.
    touched: Option<SystemTime>,
    /// The first and the last line or touch.
    span: Option<(Instant, Instant)>,
    /// The last that the user has named as progress, which any line of output is not.
    named: Option<Instant>,
    printed: Option<Printed>,
    pages: Vec<Arc<Page>>,
    clues: Vec<Clue>,
    end: Option<End>,
}

/// Steps as they were seen here, on this machine's clock.
#[derive(Clone, Copy)]
struct Stepped {
    steps: Steps,
    first_at: Instant,
    latest_at: Instant,
}

impl Progress {
    pub(crate) fn new(pattern: Option<Regex>, heartbeat_file: PathBuf) -> Self {
        let seen = Seen { touched: Some(SystemTime::UNIX_EPOCH), ..Seen::default() };
        Self { pattern, heartbeat_file, seen: seen.into() }
    }

    pub(crate) fn add(&self, page: Page) {
        let pages = &mut self.seen.lock().pages;
        if pages.len() >= PAGES_KEPT {
            pages.retain(|page| page.process().is_some());
        }
        if pages.len() < limits::PROCESSES as usize {
            pages.push(page.into());
        }
    }

    pub(crate) fn add_clue(&self, clue: Clue) {
        let clues = &mut self.seen.lock().clues;
        // Of a script that trains again and again, the latest are those to compare.
        clues.drain(..clues.len().saturating_sub(limits::CLUES - 1));
        clues.push(clue);
    }

    pub(crate) fn pages(&self) -> Vec<Arc<Page>> {
        self.seen.lock().pages.clone()
    }

    pub(crate) fn first(&self) -> Option<Instant> {
        let Seen { span, pages, .. } = &*self.seen.lock();
        pages
            .iter()
            .filter_map(|page| Some(page.read().stepped()?.first_at))
            .chain(span.map(|(first, _)| first))
            .min()
    }

    pub(crate) fn last(&self) -> Option<Instant> {
        let Seen { span, pages, .. } = &*self.seen.lock();
        pages.iter().filter_map(|page| page.read().progressed_at()).chain(span.map(|(_, last)| last)).max()
    }

    pub(crate) fn note_end(&self, end: End) {
        self.seen.lock().end = Some(end);
    }

    /// It may block.
    pub(crate) fn note_any_touch(&self) {
        let Ok(date) = self.heartbeat_file.metadata().and_then(|file| file.modified()) else { return };
        let mut seen = self.seen.lock();
        if seen.touched.replace(date) != Some(date) {
            seen.note(Instant::now(), true);
        }
    }

    pub(crate) fn note_lines<'a>(&self, lines: impl Iterator<Item = &'a [u8]>) {
        let (mut lines, mut seen, now) =
            (lines.map(String::from_utf8_lossy), self.seen.lock(), Instant::now());
        match &self.pattern {
            Some(pattern) if pattern.captures_len() > 1 => {
                for line in lines {
                    let plain = without_colours(line.clone());
                    // A pattern may also have been written for the line with its colours.
                    let Some(captures) = pattern.captures(&plain).or_else(|| pattern.captures(&line)) else {
                        continue;
                    };
                    seen.note(now, true);
                    seen.printed = Printed::after(seen.printed, now, &captures);
                }
            }
            Some(pattern) => {
                let counts =
                    |line: Cow<str>| pattern.is_match(&line) || pattern.is_match(&without_colours(line));
                if lines.any(counts) {
                    seen.note(now, true);
                }
            }
            None if lines.next().is_some() => seen.note(now, false),
            None => {}
        }
    }
}

impl Seen {
    fn note(&mut self, now: Instant, is_named: bool) {
        self.span.get_or_insert((now, now)).1 = now;
        self.named = self.named.max(is_named.then_some(now));
    }
}

/// What a machine's trainers show together, in the attempt that began `since`.
pub(crate) fn summary(trainers: &[Arc<Progress>], since: Instant) -> Training {
    let pages = Vec::from_iter(trainers.iter().flat_map(|trainer| trainer.pages()));
    let readings = Vec::from_iter(pages.iter().map(|page| page.read()));
    // A trainer's helper may have an optimizer too, and no rank.
    let hooked = Vec::from_iter(readings.iter().filter_map(|it| Some((it.rank().is_some(), it.stepped()?))));
    let began = hooked.iter().map(|(_, stepped)| stepped.first_at).min();
    let hooked =
        hooked.iter().max_by_key(|(has_rank, stepped)| (*has_rank, stepped.latest_at)).map(|(_, it)| *it);
    let printed = trainers
        .iter()
        .filter_map(|trainer| trainer.seen.lock().printed)
        .max_by_key(|it| it.stepped.latest_at);
    let stepped = printed.map(|it| it.stepped).filter(|it| it.steps.is_named || hooked.is_none()).or(hooked);
    let active_at = readings.iter().filter_map(|reading| reading.active_at()).max();
    let named = trainers.iter().filter_map(|trainer| trainer.seen.lock().named).max();
    let mut clues = Vec::from_iter(trainers.iter().flat_map(|trainer| trainer.seen.lock().clues.clone()));
    clues.sort_by_key(|clue| clue.rank);
    clues.truncate(limits::CLUES);
    Training {
        clues,
        features: Vec::new(),
        expects_steps: readings.iter().any(|reading| reading.expects_steps()),
        steps: stepped.map(|Stepped { steps, first_at, latest_at }| Steps {
            first_after: began.unwrap_or(first_at).saturating_duration_since(since),
            latest_ago: latest_at.elapsed(),
            ..steps
        }),
        idle_for: active_at.map(|at| named.map_or(at, |named| named.max(at)).elapsed()),
        bad_loss_step: readings.iter().filter_map(|reading| reading.bad_loss_step()).min(),
        saves: readings
            .iter()
            .filter_map(save_requests::times)
            .max_by_key(|times| (times.is_measured, times.took)),
        timings: a_few(
            pages.iter().zip(&readings).filter_map(|(page, reading)| page.timing(reading)).collect(),
        ),
    }
}

/// The steps are those of the rank that is furthest behind, of those that have not finished.
pub(crate) fn slowest(trainers: &[Arc<Progress>]) -> Trainers {
    let ends = Vec::from_iter(trainers.iter().map(|trainer| trainer.seen.lock().end));
    let end = ends.iter().copied().max().flatten().filter(|it| *it > End::Succeeded || !ends.contains(&None));
    let steps_of = |trainer: &Arc<Progress>| {
        let Seen { printed, pages, .. } = &*trainer.seen.lock();
        let hooked = Vec::from_iter(
            pages.iter().map(|it| it.read()).filter_map(|it| Some((it.rank(), it.stepped()?))),
        );
        // A rank may have several processes, one after another, and a nested launcher has several ranks.
        let last_of =
            |rank| hooked.iter().filter(|it| it.0 == rank).map(|it| it.1).max_by_key(|it| it.latest_at);
        let slowest = hooked.iter().filter_map(|(rank, _)| last_of(*rank)).min_by_key(|it| it.latest_at);
        printed.map(|it| it.stepped).filter(|it| it.steps.is_named || slowest.is_none()).or(slowest)
    };
    let at_work =
        trainers.iter().zip(&ends).filter(|(_, its)| **its != Some(End::Succeeded) || end.is_some());
    let stepped = at_work.filter_map(|(trainer, _)| steps_of(trainer)).min_by_key(|it| it.latest_at);
    Trainers { steps: stepped.map(|it| Steps { latest_ago: it.latest_at.elapsed(), ..it.steps }), end }
}

/// Evenly spread from the slowest to the fastest.
fn a_few(mut timings: Vec<Timing>) -> Vec<Timing> {
    timings.sort_by_key(|timing| std::cmp::Reverse(timing.median));
    let stride = timings.len().div_ceil(limits::TIMINGS).max(1);
    timings.into_iter().step_by(stride).collect()
}

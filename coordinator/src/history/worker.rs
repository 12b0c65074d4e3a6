//! The thread that has the history's file.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::{SigSet, Signal};
use paceline_model::{HistoryQuery, Listing, limits};

use super::database::{Database, Outcome};
use super::queries::Scope;
use super::{Asker, Figures, History, Question, REFRESH, Refusal, Reply, Settings, WINDOW};

/// After a failed write, and the least between two rounds of upkeep.
const PAUSE: Duration = Duration::from_secs(1);
/// Upkeep takes at most one part in this many of the thread's time.
const UPKEEP_SHARE: u32 = 50;
const OPENS_NOTHING: &str = "the token opens none of those jobs, or none of its own is recorded";

struct Worker {
    history: History,
    settings: Settings,
    database: Option<Database>,
    started: (Instant, SystemTime),
    upkeep_at: Instant,
    /// However much is written meanwhile.
    no_upkeep_before: Instant,
    no_write_before: Instant,
}

pub(super) fn work(history: History, settings: Settings) {
    // A file that outgrows `ulimit -f` is then an error like a full disk's.
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
    let now = Instant::now();
    let mut worker = Worker {
        history,
        settings,
        database: None,
        started: (now, SystemTime::now()),
        upkeep_at: now,
        no_upkeep_before: now,
        no_write_before: now,
    };
    while worker.turn() {}
}

impl Worker {
    /// Writes come before each read, so that readers can neither starve them nor miss them.
    fn turn(&mut self) -> bool {
        let history = self.history.clone();
        let (shared, changed) = &*history.0;
        let mut held = shared.lock();
        held.busy_since = None;
        loop {
            let write_at = held.unwritten.first_key_value().map(|_| self.no_write_before);
            let due = write_at.unwrap_or(self.upkeep_at).min(self.upkeep_at);
            if held.closing.is_some() || !held.unanswered.is_empty() || Instant::now() >= due {
                break;
            }
            changed.wait_until(&mut held, due);
        }
        let (now, closing, question) = (Instant::now(), held.closing.take(), held.unanswered.pop_front());
        let may_write = closing.is_some() || now >= self.no_write_before;
        let records = if may_write { std::mem::take(&mut held.unwritten) } else { Default::default() };
        held.busy_since = Some(now);
        drop(held);

        if !records.is_empty() {
            let written = self.database().and_then(|database| database.write(records.values()));
            self.upkeep_at = self.upkeep_at.min(self.no_upkeep_before);
            if written.is_err() {
                self.no_write_before = Instant::now() + PAUSE;
                records
                    .into_values()
                    .for_each(|record| shared.lock().queue(record, |failed, since| since.after(failed)));
            }
            self.note(written);
        }
        if closing.is_some() {
            self.database = None;
            return false;
        }
        question.into_iter().for_each(|question| self.answer(question));
        if now >= self.upkeep_at {
            self.keep_up();
        }
        true
    }

    fn database(&mut self) -> Outcome<&mut Database> {
        self.database.take_if(|database| !database.is_in_place());
        let database =
            self.database.take().map_or_else(|| Database::open(self.settings.file.as_deref()), Ok)?;
        Ok(self.database.insert(database))
    }

    fn explain(&self, error: &dyn std::error::Error) -> String {
        let file = self.settings.file.as_ref().map(|file| format!(" {}", file.display()));
        format!("cannot use the history{}: {error}", file.unwrap_or_default())
    }

    fn note(&self, outcome: Outcome<()>) {
        let error = outcome.err().map(|error| self.explain(&*error));
        let earlier = std::mem::replace(&mut self.history.0.0.lock().error, error.clone());
        match error {
            _ if error == earlier => {}
            Some(error) => tracing::error!("{error}; jobs go on, and their records wait in memory"),
            None => tracing::info!("the history is being written again"),
        }
    }

    fn keep_up(&mut self) {
        let (began, now, (started, started_at)) = (Instant::now(), SystemTime::now(), self.started);
        let Settings { retention, most_bytes, .. } = self.settings;
        let all_have_come_at = started + limits::RECONNECT_WINDOW;
        let (mut has_more, mut figures) = (false, None);
        let outcome = self.database().and_then(|database| {
            let query = HistoryQuery { within_seconds: WINDOW.as_secs(), ..HistoryQuery::default() };
            let nodes = database.nodes((&query, &Scope::all(), now))?;
            figures = Some(Figures { nodes, usage: database.usage(now - WINDOW)? });
            if began >= all_have_come_at {
                database.give_up_on(started_at.max(now - 3 * REFRESH))?;
            }
            let pruning = Instant::now();
            has_more = true;
            while has_more && pruning.elapsed() < PAUSE / 10 {
                has_more = database.prune(now, retention, most_bytes)?;
            }
            Ok(())
        });
        self.no_upkeep_before = Instant::now() + PAUSE.max(began.elapsed() * UPKEEP_SHARE).min(REFRESH);
        let routine = if began < all_have_come_at { all_have_come_at } else { began + REFRESH };
        self.upkeep_at = if has_more || outcome.is_err() { self.no_upkeep_before } else { routine };
        let mut shared = self.history.0.0.lock();
        figures.into_iter().for_each(|figures| shared.figures = Arc::new(figures));
        // Upkeep may have had nothing to write, which says nothing of the records that wait.
        let is_news = outcome.is_err() || shared.unwritten.is_empty();
        drop(shared);
        if is_news {
            self.note(outcome);
        }
    }

    fn answer(&mut self, Question { query, reader, asker }: Question) {
        let now = SystemTime::now();
        let scope = |database: &Database| database.scope(&query, &reader, now);
        match asker {
            Asker::Records(reply) => self.reply(reply, |database| {
                scope(database)?.map(|it| database.records((&query, &it, now))).transpose()
            }),
            Asker::Nodes(reply) => self.reply(reply, |database| {
                let items = scope(database)?.map(|it| database.nodes((&query, &it, now))).transpose()?;
                Ok(items.map(|items| Listing { items, warning: None }))
            }),
        }
    }

    fn reply<T>(&mut self, reply: Reply<T>, read: impl FnOnce(&Database) -> Outcome<Option<Listing<T>>>) {
        if reply.is_closed() {
            return;
        }
        let listing = self.database().and_then(|database| read(database));
        let error = self.history.0.0.lock().error.clone();
        let _ = reply.send(match listing {
            Ok(Some(listing)) => {
                let lag = error.map(|error| format!("the latest runs may be missing: {error}"));
                Ok(Listing { warning: lag.or(listing.warning), ..listing })
            }
            Ok(None) => Err(Refusal::Denied(OPENS_NOTHING)),
            Err(error) => Err(Refusal::Unavailable(self.explain(&*error))),
        });
    }
}

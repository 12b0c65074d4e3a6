//! Shares one coordinator among streams, and keeps its time.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use paceline_core::coordinator::{Coordinator, Effect, Stranger, StreamId};
use paceline_model::saving::Outcome;
use paceline_model::{
    Announcement, Detail, Directive, Excerpt, JobEvent, JobStatus, LogQuery, Record, Report, limits,
};
use paceline_support::clock;
use paceline_support::metrics::Scrape;
use tokio::sync::{mpsc, oneshot, watch};

use crate::history::{self, History, Refusal};

/// An agent that is this far behind is not reading, and is hung up on.
const UNREAD_DIRECTIVES: usize = 256;
const LOGS_WITHIN: Duration = Duration::from_secs(8);
/// So that readers of logs cannot crowd out an agent's orders.
const LOG_QUERIES_AT_ONCE: usize = 16;
const EVENTS_KEPT: usize = 4096;
/// For a page that is between two requests to come, and for the answers to leave.
const LAST_LOOK: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub struct Hub(Arc<Mutex<Shared>>);

struct Shared {
    core: Coordinator,
    /// The incarnation of the agent that embeds this coordinator, and that logs the job's story itself.
    host: Option<u64>,
    started: Instant,
    closed: bool,
    next_stream: u64,
    streams: HashMap<StreamId, mpsc::Sender<Directive>>,
    stack_requests: HashMap<String, Vec<oneshot::Sender<String>>>,
    /// By the stream that was asked, and the id of the query.
    log_queries: HashMap<(StreamId, u64), oneshot::Sender<Excerpt>>,
    deadline: watch::Sender<Option<Instant>>,
    /// Only a standalone coordinator has these two.
    history: Option<History>,
    events: VecDeque<JobEvent>,
    /// Only a leader has this: of its job, if that has gone with no verdict.
    last_record: Option<Record>,
    /// When the host's job came to its verdict, or the host was done.
    ended: watch::Sender<Option<Instant>>,
    /// Until when a page is known to be open.
    watched_until: Option<Instant>,
}

/// One agent's way in. Dropping it closes the stream.
pub struct AgentStream {
    hub: Hub,
    stream: StreamId,
    reached_at: Option<IpAddr>,
}

impl Hub {
    pub(crate) fn standalone(history: History) -> Self {
        let hub = Self::start(None, Some(history));
        let own = hub.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(history::REFRESH).await;
                own.record_running_jobs();
            }
        });
        hub
    }

    /// For the agent with this incarnation.
    pub fn embedded(host: u64) -> Self {
        Self::start(Some(host), None)
    }

    fn start(host: Option<u64>, history: Option<History>) -> Self {
        let (deadline, deadlines) = watch::channel(None);
        let hub = Self(Arc::new(Mutex::new(Shared {
            core: Coordinator::new(host, fastrand::u64(..)),
            host,
            closed: false,
            next_stream: 0,
            streams: HashMap::new(),
            stack_requests: HashMap::new(),
            log_queries: HashMap::new(),
            deadline,
            history,
            events: VecDeque::new(),
            last_record: None,
            started: Instant::now(),
            ended: watch::Sender::new(None),
            watched_until: None,
        })));
        tokio::spawn(hub.clone().keep_time(deadlines));
        hub
    }

    async fn keep_time(self, mut deadlines: watch::Receiver<Option<Instant>>) {
        loop {
            let deadline = *deadlines.borrow_and_update();
            tokio::select! {
                _ = deadlines.changed() => {}
                () = clock::sleep_until(deadline) => drop(self.step(Coordinator::tick)),
            }
        }
    }

    pub fn attend(&self, reached_at: Option<IpAddr>) -> (AgentStream, mpsc::Receiver<Directive>) {
        let (sender, directives) = mpsc::channel(UNREAD_DIRECTIVES);
        let mut shared = self.lock();
        let stream = StreamId(shared.next_stream);
        shared.next_stream += 1;
        shared.streams.insert(stream, sender);
        (AgentStream { hub: self.clone(), stream, reached_at }, directives)
    }

    /// Whether it serves any job, and not only its host's.
    pub(super) fn is_shared(&self) -> bool {
        self.lock().host.is_none()
    }

    pub(super) fn is_member(&self, job: &str, stranger: Stranger) -> bool {
        self.lock().core.is_member(job, stranger)
    }

    pub fn status(&self, job: &str, detail: Detail) -> Option<JobStatus> {
        self.lock().core.status(Instant::now(), job, detail)
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.lock().core.names()
    }

    pub(super) fn record(&self, job: &str) -> Option<Record> {
        self.lock().core.record(Instant::now(), job).map(|record| record.dated(SystemTime::now()))
    }

    pub(super) fn last_record(&self) -> Option<Record> {
        self.lock().last_record.clone()
    }

    /// Whether agents may still be on their way from the coordinator before.
    pub(super) fn is_new(&self) -> bool {
        self.lock().started.elapsed() < limits::RECONNECT_WINDOW
    }

    pub(crate) fn record_running_jobs(&self) {
        let shared = self.lock();
        shared.core.records(Instant::now()).into_iter().for_each(|record| shared.keep(record));
    }

    pub(super) fn history(&self) -> Result<History, Refusal> {
        let absent = || Refusal::Unavailable("only a standalone coordinator keeps a history".into());
        self.lock().history.clone().ok_or_else(absent)
    }

    /// All of them, if none has that id.
    pub(super) fn events_after(&self, id: u64) -> Vec<JobEvent> {
        let events = &self.lock().events;
        events
            .iter()
            .skip(events.iter().rposition(|it| it.id == id).map_or(0, |place| place + 1))
            .cloned()
            .collect()
    }

    /// Holds a page's request for this long, or until the host's job ends.
    pub(super) async fn hold(&self, time: Duration) {
        let mut ended = {
            let mut shared = self.lock();
            shared.watched_until = shared.watched_until.max(Some(Instant::now() + time + LAST_LOOK));
            shared.ended.subscribe()
        };
        // A page that has yet to see the verdict must not wait for it again.
        if ended.borrow().is_none_or(|at| at.elapsed() > LAST_LOOK) {
            let _ = tokio::time::timeout(time, ended.changed()).await;
        }
    }

    /// Lets an open page read how the job stands before the host exits. With none open, it returns at once.
    pub async fn let_pages_see_the_end(&self) {
        let (ended, watched_until) = {
            let shared = self.lock();
            let ended = shared.ended.borrow().unwrap_or_else(Instant::now);
            shared.ended.send_replace(Some(ended));
            (ended, shared.watched_until)
        };
        if Some(ended) < watched_until {
            tokio::time::sleep_until((ended + LAST_LOOK).into()).await;
        }
    }

    pub(super) fn summaries(&self) -> Vec<JobStatus> {
        self.lock().core.summaries(Instant::now())
    }

    /// Passes the query to the agent that has the logs, and gives its answer.
    pub async fn logs(&self, job: &str, query: LogQuery) -> Result<Excerpt, String> {
        let answer = self.lock().ask_for_logs(job, query)?;
        let answer = tokio::time::timeout(LOGS_WITHIN, answer).await.ok().and_then(Result::ok);
        answer.ok_or_else(|| "the machine that has those logs does not answer".into())
    }

    /// Every rank's stack, grouped. `None` if there is no such job.
    pub async fn stacks(&self, job: &str) -> Option<String> {
        let (sender, answer) = oneshot::channel();
        self.lock().stack_requests.entry(job.into()).or_default().push(sender);
        if self.step(|core, now| core.request_stacks(now, job)) != Some(true) {
            self.lock().stack_requests.remove(job);
        }
        answer.await.ok()
    }

    /// `None` if there is no such job.
    pub fn request_save(&self, job: &str, ticket: u64) -> Option<Outcome> {
        self.step(|core, now| core.request_save(now, job, ticket)).flatten()
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        let jobs = self.lock().core.measurements(Instant::now());
        super::metrics::measure(scrape, &jobs);
        self.history().iter().for_each(|history| super::metrics::measure_history(scrape, history));
    }

    /// Ends every stream after what was sent on it, and decides nothing more.
    pub(super) fn close(&self) {
        let mut shared = self.lock();
        shared.closed = true;
        shared.streams.clear();
        shared.deadline.send_replace(None);
    }

    fn step<T>(&self, step: impl FnOnce(&mut Coordinator, Instant) -> T) -> Option<T> {
        let mut shared = self.lock();
        if shared.closed {
            shared.streams.clear();
            return None;
        }
        // A panic would end the calling task, and if that is the timer's, nothing would ever time out again.
        let result = catch_unwind(AssertUnwindSafe(|| step(&mut shared.core, Instant::now())));
        if result.is_err() {
            tracing::error!(
                "the coordinator has met a bug, and starts afresh; the agents will bring their jobs back"
            );
            shared.core = Coordinator::new(shared.host, fastrand::u64(..));
            shared.streams.clear();
            shared.stack_requests.clear();
        }
        shared.carry_out();
        result.ok()
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    fn ask_for_logs(&mut self, job: &str, query: LogQuery) -> Result<oneshot::Receiver<Excerpt>, String> {
        let (stream, id, (sender, answer)) =
            (self.core.stream_with_logs(job, &query)?, fastrand::u64(..), oneshot::channel());
        self.log_queries.retain(|_, asker| !asker.is_closed());
        let has_room =
            self.log_queries.keys().filter(|(asked, _)| *asked == stream).count() < LOG_QUERIES_AT_ONCE;
        let agent =
            self.streams.get(&stream).filter(|agent| has_room && agent.capacity() > UNREAD_DIRECTIVES / 2);
        let directive = Directive { log_query: Some((id, query).into()), ..Directive::default() };
        agent
            .and_then(|agent| agent.try_send(directive).ok())
            .ok_or("the machine that has those logs is too busy")?;
        self.log_queries.insert((stream, id), sender);
        Ok(answer)
    }

    fn keep(&self, record: Record) {
        self.history.iter().zip([record]).for_each(|(history, it)| history.keep(it.dated(SystemTime::now())));
    }

    fn carry_out(&mut self) {
        for effect in self.core.take_effects() {
            match effect {
                Effect::Send(stream, directive) => {
                    if self.streams.get(&stream).is_some_and(|sender| sender.try_send(directive).is_err()) {
                        self.streams.remove(&stream);
                    }
                }
                Effect::HangUp(stream) => drop(self.streams.remove(&stream)),
                Effect::Log { job, text } if self.host.is_none() => tracing::info!("job {job}: {text}"),
                Effect::Log { .. } => {}
                Effect::Warn { job, text } => tracing::warn!("job {job}: {text}"),
                Effect::Record(record) if self.host.is_some() => {
                    self.last_record = Some(record.dated(SystemTime::now()))
                }
                Effect::Record(record) => self.keep(*record),
                Effect::Announce { job, announcement: Announcement { topic, text, .. } } => match self.host {
                    None => {
                        self.events.drain(..self.events.len().saturating_sub(EVENTS_KEPT - 1));
                        self.events.push_back(JobEvent {
                            id: fastrand::u64(1..),
                            job,
                            topic,
                            text,
                            at: SystemTime::now(),
                        });
                    }
                    Some(_) if topic.is_verdict() => _ = self.ended.send_replace(Some(Instant::now())),
                    Some(_) => {}
                },
                Effect::Stacks { job, text } => {
                    for asker in self.stack_requests.remove(&job).unwrap_or_default() {
                        let _ = asker.send(text.clone());
                    }
                }
            }
        }
        let next = self.core.next_deadline();
        self.deadline.send_if_modified(|deadline| std::mem::replace(deadline, next) != next);
    }
}

impl AgentStream {
    pub(super) fn distrust(&self, stranger: Stranger) {
        self.hub.lock().core.distrust(self.stream, stranger);
    }

    pub fn report(&self, mut report: Report) {
        if let Some((id, excerpt)) = report.excerpt.take().map(|answer| *answer)
            && let Some(asker) = self.hub.lock().log_queries.remove(&(self.stream, id))
        {
            let _ = asker.send(excerpt);
        }
        self.hub.step(|core, now| core.report(now, self.stream, self.reached_at, report));
    }
}

impl Drop for AgentStream {
    fn drop(&mut self) {
        self.hub.lock().streams.remove(&self.stream);
        self.hub.step(|core, now| core.closed(now, self.stream));
    }
}

#[cfg(test)]
mod tests {
    use paceline_model::{FailureKind, Policy, Want};

    use super::*;

    #[tokio::test]
    async fn after_a_panic_the_agents_are_hung_up_on_and_the_timers_still_run() {
        let hub = Hub::standalone(History::default());
        let join = |join_timeout| {
            let (agent, directives) = hub.attend(None);
            let hello = crate::tests::hello(0, 2, Policy { join_timeout, ..crate::tests::policy() });
            agent.report(Report { hello: Some(hello.into()), ..Report::default() });
            (agent, directives)
        };
        let (_agent, mut directives) = join(Duration::from_secs(3600));
        assert_eq!(hub.step::<()>(|_, _| panic!("a bug")), None);
        while directives.recv().await.is_some() {}

        let (_agent, mut directives) = join(Duration::from_millis(1));
        let verdict = loop {
            if let Some(order) =
                directives.recv().await.unwrap().order.filter(|order| order.want == Want::Finish)
            {
                break order.ledger.verdict.clone().unwrap();
            }
        };
        assert_eq!(verdict.cause.unwrap().kind, FailureKind::Absent);
    }
}

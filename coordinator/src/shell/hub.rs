//! Shares one coordinator among streams, and keeps its time.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use paceline_proto::{Directive, JobStatus, Report};
use paceline_support::clock;
use paceline_support::metrics::Scrape;
use tokio::sync::{mpsc, oneshot, watch};

use crate::core::{Coordinator, Effect, StreamId};

/// An agent that is this far behind is not reading, and is hung up on.
const UNREAD_DIRECTIVES: usize = 256;

#[derive(Clone)]
pub struct Hub(Arc<Mutex<Shared>>);

struct Shared {
    core: Coordinator,
    /// An embedded coordinator leaves the job's story to its agent.
    narrates: bool,
    closed: bool,
    next_stream: u64,
    streams: HashMap<StreamId, mpsc::Sender<Directive>>,
    surveys: HashMap<String, Vec<oneshot::Sender<String>>>,
    deadline: watch::Sender<Option<Instant>>,
}

/// One agent's way in. Dropping it closes the stream.
pub struct Attendance {
    hub: Hub,
    stream: StreamId,
    reached_at: Option<IpAddr>,
}

impl Hub {
    pub fn standalone() -> Self {
        Self::start(None)
    }

    /// For the agent with this incarnation.
    pub fn embedded(host: u64) -> Self {
        Self::start(Some(host))
    }

    fn start(host: Option<u64>) -> Self {
        let (deadline, deadlines) = watch::channel(None);
        let hub = Self(Arc::new(Mutex::new(Shared {
            core: Coordinator::new(host, fastrand::u64(..)),
            narrates: host.is_none(),
            closed: false,
            next_stream: 0,
            streams: HashMap::new(),
            surveys: HashMap::new(),
            deadline,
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

    pub fn attend(&self, reached_at: Option<IpAddr>) -> (Attendance, mpsc::Receiver<Directive>) {
        let (sender, directives) = mpsc::channel(UNREAD_DIRECTIVES);
        let mut shared = self.lock();
        let stream = StreamId(shared.next_stream);
        shared.next_stream += 1;
        shared.streams.insert(stream, sender);
        (Attendance { hub: self.clone(), stream, reached_at }, directives)
    }

    pub fn status(&self, job: &str) -> Option<JobStatus> {
        self.lock().core.status(Instant::now(), job)
    }

    /// Every rank's stack, grouped. `None` if there is no such job.
    pub async fn stacks(&self, job: &str) -> Option<String> {
        let (sender, answer) = oneshot::channel();
        self.lock().surveys.entry(job.into()).or_default().push(sender);
        if self.step(|core, now| core.survey(now, job)) != Some(true) {
            self.lock().surveys.remove(job);
        }
        answer.await.ok()
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        let names = self.lock().core.job_names();
        let jobs: Vec<JobStatus> = names.iter().filter_map(|name| self.status(name)).collect();
        super::metrics::measure(scrape, &jobs);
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
        let result = step(&mut shared.core, Instant::now());
        shared.carry_out();
        Some(result)
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shared {
    fn carry_out(&mut self) {
        for effect in self.core.take_effects() {
            match effect {
                Effect::Send(stream, directive) => {
                    if self.streams.get(&stream).is_some_and(|sender| sender.try_send(directive).is_err()) {
                        self.streams.remove(&stream);
                    }
                }
                Effect::HangUp(stream) => drop(self.streams.remove(&stream)),
                Effect::Log { job, text } if self.narrates => tracing::info!("job {job}: {text}"),
                Effect::Log { .. } => {}
                Effect::Warn { job, text } => tracing::warn!("job {job}: {text}"),
                Effect::Stacks { job, text } => {
                    for asker in self.surveys.remove(&job).unwrap_or_default() {
                        let _ = asker.send(text.clone());
                    }
                }
            }
        }
        let next = self.core.next_deadline();
        self.deadline.send_if_modified(|deadline| std::mem::replace(deadline, next) != next);
    }
}

impl Attendance {
    pub fn report(&self, report: Report) {
        self.hub.step(|core, now| core.report(now, self.stream, self.reached_at, report));
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        self.hub.lock().streams.remove(&self.stream);
        self.hub.step(|core, now| core.closed(now, self.stream));
    }
}

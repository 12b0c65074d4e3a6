//! The coordinator's decisions, with no socket and no clock.
//!
//! Call [`Coordinator::report`], [`Coordinator::closed`] or [`Coordinator::tick`], then carry out
//! [`Coordinator::take_effects`], and call `tick` again by [`Coordinator::next_deadline`].

mod admission;
mod agent;
mod agreement;
mod attempt;
mod budget;
mod checkpoints;
mod clock;
mod context;
mod ending;
mod findings;
mod host;
mod job;
mod launch;
mod machines;
mod pace;
mod probes;
mod recovery;
mod rendezvous;
mod replacements;
mod slots;
mod stack_request;
mod state;
mod stragglers;
mod streaks;
mod watch;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

pub use clock::Timings;
use context::{Candidate, Context};
pub use context::{Effect, Stranger, StreamId};
use job::{Job, Offer};
use paceline_model::saving::Outcome;
use paceline_model::{Detail, Directive, JobStatus, Ledger, LogQuery, Record, Report, Want};

const MAX_JOBS: usize = 1024;
/// Verdicts kept for agents that were cut off while their run ended.
const ENDED_RUNS: usize = 1024;
const BIRTHS_KEPT: usize = 64;

struct Entry {
    job: Job,
    deadline: Option<Instant>,
    /// By the machine that each asks for.
    queued: BTreeSet<(Option<u32>, StreamId)>,
}

pub struct Coordinator {
    /// The incarnation of the agent that hosts this coordinator, if one does.
    host: Option<u64>,
    jobs: BTreeMap<String, Entry>,
    /// The job and the machine of each agent that is admitted.
    admitted: HashMap<StreamId, (String, u32)>,
    /// Each waits for a predecessor to go, and is offered again on each report.
    queued: HashMap<StreamId, Candidate>,
    strangers: HashMap<StreamId, Stranger>,
    deadlines: BTreeSet<(Instant, String)>,
    ended: VecDeque<Arc<Ledger>>,
    /// The name and the ledger of the last job that gave way to another run.
    displaced: Option<(String, Arc<Ledger>)>,
    /// By incarnation, of the latest agents to say hello. An earlier hello may have been quicker than the next.
    births: VecDeque<(u64, Instant)>,
    effects: Vec<Effect>,
    rng: fastrand::Rng,
}

impl Coordinator {
    pub fn new(host: Option<u64>, seed: u64) -> Self {
        Self {
            host,
            jobs: BTreeMap::new(),
            admitted: HashMap::new(),
            queued: HashMap::new(),
            strangers: HashMap::new(),
            deadlines: BTreeSet::new(),
            ended: VecDeque::new(),
            displaced: None,
            births: VecDeque::new(),
            effects: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// Says, before its first report, that nothing vouches for a stream.
    pub fn distrust(&mut self, stream: StreamId, stranger: Stranger) {
        self.strangers.insert(stream, stranger);
    }

    /// Whether this peer has become one of the job's machines.
    pub fn is_member(&self, job: &str, stranger: Stranger) -> bool {
        self.jobs.get(job).is_some_and(|entry| entry.job.is_member(stranger))
    }

    pub fn report(&mut self, now: Instant, stream: StreamId, reached_at: Option<IpAddr>, report: Report) {
        // Deadlines come first: a report that waited out our own stall proves nothing about its peers.
        self.tick(now);
        let Report { hello, state, readings, stacks, .. } = report;
        if let Some((name, machine)) = self.admitted.get(&stream).cloned() {
            self.with_job(now, &name, |job, ctx| job.report(ctx, machine, state, readings, stacks));
            self.offer_queued(now, &name, machine);
        } else if let Some(queued) = self.dequeue(stream) {
            let born = agent::born(queued.born, now, &readings);
            self.admit(now, Candidate { heard: now, born, state, readings, ..queued });
        } else if let Some(hello) = hello {
            let earlier = self.births.iter().find(|(its, _)| *its == hello.incarnation);
            let born = agent::born(earlier.map_or(now, |(_, born)| *born), now, &readings);
            self.births.push_front((hello.incarnation, born));
            self.births.truncate(BIRTHS_KEPT);
            let stranger = self.strangers.get(&stream).copied();
            self.admit(
                now,
                Candidate {
                    stream,
                    reached_at,
                    stranger,
                    hello,
                    state,
                    readings,
                    since: now,
                    heard: now,
                    born,
                },
            );
        } else {
            self.effects.push(Effect::HangUp(stream));
        }
    }

    pub fn closed(&mut self, now: Instant, stream: StreamId) {
        self.strangers.remove(&stream);
        if let Some(queued) = self.dequeue(stream) {
            self.with_job(now, &queued.hello.job, |job, ctx| job.parted(ctx, stream));
        }
        if let Some((name, machine)) = self.admitted.remove(&stream) {
            self.with_job(now, &name, |job, ctx| job.closed(ctx, machine));
            self.offer_queued(now, &name, machine);
        }
    }

    pub fn tick(&mut self, now: Instant) {
        let due = self.deadlines.iter().take_while(|(deadline, _)| *deadline <= now);
        for name in due.map(|(_, name)| name.clone()).collect::<Vec<_>>() {
            self.with_job(now, &name, Job::tick);
            let queued = self.jobs.get(&name).into_iter().flat_map(|entry| &entry.queued);
            for machine in queued.filter_map(|(machine, _)| *machine).collect::<Vec<_>>() {
                self.offer_queued(now, &name, machine);
            }
        }
    }

    /// Asks for a job's stacks, which come as [`Effect::Stacks`]. False if there is no such job.
    pub fn request_stacks(&mut self, now: Instant, job: &str) -> bool {
        self.with_job(now, job, Job::request_stacks).is_some()
    }

    /// `None` if there is no such job. The same ticket gives that request's outcome later on.
    pub fn request_save(&mut self, now: Instant, job: &str, ticket: u64) -> Option<Outcome> {
        self.with_job(now, job, |job, ctx| job.request_save(ctx, ticket))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn status(&self, now: Instant, job: &str, detail: Detail) -> Option<JobStatus> {
        self.jobs.get(job).map(|entry| entry.job.status(now, Some(detail)))
    }

    pub fn names(&self) -> Vec<String> {
        self.jobs.keys().cloned().collect()
    }

    /// The job's run so far, without its nodes.
    pub fn record(&self, now: Instant, job: &str) -> Option<Record> {
        self.jobs.get(job).map(|entry| entry.job.record(now))
    }

    /// Of the jobs that go on, for a history that is to outlive this coordinator.
    pub fn records(&self, now: Instant) -> Vec<Record> {
        let unfinished = self.jobs.values().filter(|entry| entry.job.ledger().verdict.is_none());
        unfinished.filter_map(|entry| entry.job.record_to_keep(now)).collect()
    }

    /// Every job's status, without its machines.
    pub fn summaries(&self, now: Instant) -> Vec<JobStatus> {
        let statuses = self.jobs.values().map(|entry| entry.job.status(now, Some(Detail::Only(None))));
        statuses.map(|status| JobStatus { machines: Vec::new(), ..status }).collect()
    }

    pub fn measurements(&self, now: Instant) -> Vec<(JobStatus, Timings)> {
        let measure = |Entry { job, .. }: &Entry| {
            (job.status(now, Some(Detail::Only(None))), job.clock.timings.clone())
        };
        self.jobs.values().map(measure).collect()
    }

    /// The stream of the agent to ask for these logs.
    pub fn stream_with_logs(&self, job: &str, query: &LogQuery) -> Result<StreamId, String> {
        let entry = self.jobs.get(job).ok_or_else(|| format!("the coordinator knows no job named {job}"))?;
        entry.job.stream_with_logs(query)
    }

    fn admit(&mut self, now: Instant, candidate: Candidate) {
        let (name, stream) = (candidate.hello.job.clone(), candidate.stream);
        if let Some(ledger) = self.verdict_elsewhere(&candidate) {
            return self.context(now).turn_away(stream, ledger, Want::Dismiss);
        }
        if !self.jobs.contains_key(&name) && !self.open_job(now, &candidate) {
            return;
        }
        match self.with_job(now, &name, |job, ctx| job.offer(ctx, &candidate)) {
            Some(Offer::Admitted(machine)) => {
                // The job may have hung up on it at once.
                if self.jobs.get(&name).is_some_and(|entry| entry.job.stream_of(machine) == Some(stream)) {
                    self.admitted.insert(stream, (name, machine));
                }
            }
            Some(Offer::Later) => self.enqueue(candidate),
            Some(Offer::Begin) => {
                // All who wait are offered again as the job goes.
                self.enqueue(candidate);
                self.displaced = self.jobs.get(&name).map(|it| (name.clone(), it.job.ledger().clone()));
                self.with_job(now, &name, Job::abandon);
            }
            Some(Offer::TurnedAway) | None => {}
        }
    }

    /// The ledger of this agent's run, if that has ended and is not the job that we hold.
    fn verdict_elsewhere(&mut self, Candidate { hello, state, .. }: &Candidate) -> Option<Arc<Ledger>> {
        let job = self.jobs.get(&hello.job).map(|entry| &entry.job);
        let is_ours = |ended: &&Arc<Ledger>| ended.is_same_job_as(&hello.ledger);
        // Its coordinator was lost before the end was over, so the pods that come now are replacements.
        let brings_success = hello.ledger.has_succeeded()
            && !state.leaving
            && job.is_none_or(|job| job.ledger().run.is_none() && job.ledger().verdict.is_none())
            && !self.ended.iter().any(|ended| is_ours(&ended));
        if brings_success || job.is_some_and(|job| job.includes(hello)) {
            return None;
        }
        if hello.ledger.verdict.is_some() {
            let ledger = Arc::new(hello.ledger.clone());
            if !self.ended.iter().any(|ended| is_ours(&ended)) {
                self.effects.extend(job::record_of(hello).map(|record| Effect::Record(record.into())));
            }
            self.remember(&ledger);
            return Some(ledger);
        }
        self.ended.iter().find(is_ours).filter(|ended| ended.attempts >= hello.ledger.attempts).cloned()
    }

    fn remember(&mut self, ledger: &Arc<Ledger>) {
        if ledger.run.is_some() && ledger.verdict.is_some() {
            self.ended.retain(|ended| ended.run != ledger.run);
            self.ended.truncate(ENDED_RUNS - 1);
            self.ended.push_front(ledger.clone());
        }
    }

    fn open_job(&mut self, now: Instant, Candidate { hello, stream, .. }: &Candidate) -> bool {
        // The host defines its job, and is only a moment away.
        if self.host.is_some_and(|host| host != hello.incarnation) {
            self.effects.push(Effect::HangUp(*stream));
            return false;
        }
        if self.jobs.len() >= MAX_JOBS {
            let Some((name, _)) = self.jobs.iter().find(|(_, entry)| entry.job.is_history()) else {
                let reason = format!("this coordinator has {MAX_JOBS} jobs, which is its limit");
                self.context(now).turn_away(*stream, Arc::default(), Want::Refuse(reason));
                return false;
            };
            self.with_job(now, &name.clone(), Job::abandon);
        }
        let mut job = Job::new(now, hello, self.host.is_some());
        job.former = self.displaced.take_if(|(name, _)| *name == hello.job).map(|(_, ledger)| ledger);
        self.jobs.insert(hello.job.clone(), Entry { job, deadline: None, queued: BTreeSet::new() });
        true
    }

    fn enqueue(&mut self, candidate: Candidate) {
        if let Some(entry) = self.jobs.get_mut(&candidate.hello.job) {
            entry.queued.insert((candidate.hello.machine, candidate.stream));
        }
        self.effects.push(Effect::Send(candidate.stream, Directive::default()));
        self.queued.insert(candidate.stream, candidate);
    }

    fn dequeue(&mut self, stream: StreamId) -> Option<Candidate> {
        let candidate = self.queued.remove(&stream)?;
        if let Some(entry) = self.jobs.get_mut(&candidate.hello.job) {
            entry.queued.remove(&(candidate.hello.machine, stream));
        }
        Some(candidate)
    }

    /// Lets in whoever waited for this machine's agent to go.
    fn offer_queued(&mut self, now: Instant, name: &str, machine: u32) {
        let Some(entry) = self.jobs.get(name).filter(|entry| entry.job.stream_of(machine).is_none()) else {
            return;
        };
        let asking = |id| entry.queued.range((id, StreamId(0))..=(id, StreamId(u64::MAX)));
        let streams = asking(Some(machine)).chain(asking(None).take(1)).map(|(_, stream)| *stream);
        for stream in streams.collect::<Vec<_>>() {
            self.offer_again(now, stream);
        }
    }

    fn offer_again(&mut self, now: Instant, stream: StreamId) {
        if self.queued.get(&stream).is_some_and(|one| now >= one.heard + one.hello.lost_after) {
            // If it lives, it will come again.
            self.effects.push(Effect::HangUp(stream));
            self.closed(now, stream);
        } else if let Some(candidate) = self.dequeue(stream) {
            self.admit(now, candidate);
        }
    }

    fn context(&mut self, now: Instant) -> Context<'_> {
        Context { now, effects: &mut self.effects, rng: &mut self.rng }
    }

    /// Runs one step of a job, and then brings the tables of streams and deadlines up to date.
    fn with_job<T>(
        &mut self,
        now: Instant,
        name: &str,
        step: impl FnOnce(&mut Job, &mut Context) -> T,
    ) -> Option<T> {
        let entry = self.jobs.get_mut(name)?;
        let (first_effect, had_verdict) = (self.effects.len(), entry.job.ledger().verdict.is_some());
        let (milestone, ctx) =
            (entry.job.milestone(), &mut Context { now, effects: &mut self.effects, rng: &mut self.rng });
        let result = step(&mut entry.job, ctx);
        if entry.job.milestone() != milestone {
            entry.job.pass_milestone(ctx, milestone);
        }

        let deadline = entry.job.next_deadline();
        if deadline != entry.deadline {
            entry.deadline.map(|old| self.deadlines.remove(&(old, name.to_owned())));
            self.deadlines.extend(deadline.map(|new| (new, name.to_owned())));
            entry.deadline = deadline;
        }
        let ledger = entry.job.ledger().clone();
        // The verdict is for those who wait to be admitted too.
        let has_ended = !had_verdict && ledger.verdict.is_some() && !entry.job.is_abandoned();
        let waiting = if has_ended { entry.queued.clone() } else { BTreeSet::new() };
        let abandoned = entry.job.is_abandoned().then(|| self.jobs.remove(name)).flatten();
        if !had_verdict {
            self.remember(&ledger);
        }
        for effect in self.effects.iter().skip(first_effect) {
            if let Effect::HangUp(stream) = effect {
                self.admitted.remove(stream);
                self.queued.remove(stream);
            }
        }
        // Those with processes go first, so that no attempt starts behind their backs.
        let mut queued: Vec<_> =
            abandoned.into_iter().flat_map(|entry| entry.queued).chain(waiting).collect();
        queued.sort_by_key(|(_, id)| self.queued.get(id).is_some_and(|one| one.state.stage.is_idle()));
        for (_, stream) in queued {
            self.offer_again(now, stream);
        }
        Some(result)
    }
}

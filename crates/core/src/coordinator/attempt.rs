//! The latest attempt: its ranks, its times, and whether it should make way for a larger one.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use paceline_model::checkpoint::Resume;
use paceline_model::{Account, Failure, FailureKind, Ledger, Replacement, text};

use super::agent::Agent;
use super::findings::Clues;
use super::launch::Launch;
use super::machines::{Group, Machines, Mark};
use super::pace::Pace;
use super::state::{JobState, Phase};
use super::stragglers::Stragglers;
use super::watch::Watch;

pub(super) struct Attempt {
    number: u32,
    since: Instant,
    /// Absent if an earlier coordinator started the attempt.
    pub launch: Option<Launch>,
    /// Both count from its start.
    first_progress: Option<Duration>,
    failed_after: Option<Duration>,
    /// When the last call ends for a larger attempt.
    pub grow_at: Option<Instant>,
    /// The machines whose trainers were killed while they saved.
    saves_killed: BTreeSet<u32>,
    repeats_batches: bool,
    /// The cause to give if nothing better than a peer's error turns up.
    pub hang_behind_error: Option<Failure>,
    /// The stall that it was in, when something ended it.
    pub last_stall: Option<Failure>,
    pub pace: Pace,
    pub stragglers: Stragglers,
    pub clues: Clues,
    /// The machines whose servers listen.
    pub serving: BTreeSet<u32>,
    /// The ledger's, with what this attempt has added.
    pub replacements: Vec<Replacement>,
    /// The machines whose faulty GPUs have been announced.
    pub gpu_warnings: BTreeSet<u32>,
    /// The lowest and the highest.
    pub resumes: Vec<[Resume; 2]>,
    pub has_started_over: bool,
    /// Every machine has made a step from the checkpoint that it was given.
    pub has_resumed: bool,
    /// It went wrong for want of other disks' parts, so nothing that it does counts.
    pub is_void: bool,
    /// Its trainers succeeded, and a machine was then lost with the result.
    pub is_undelivered: bool,
    /// The last that was given after it.
    pub restore_notice: Option<String>,
}

fn earliest(known: &mut Option<Duration>, another: Option<Duration>) {
    *known = known.iter().copied().chain(another).min();
}

impl Attempt {
    pub(super) fn new(now: Instant, ledger: &Ledger, launch: Option<Launch>) -> Self {
        let number = ledger.attempt().unwrap_or(0);
        Self {
            number,
            since: now,
            launch,
            first_progress: None,
            failed_after: None,
            grow_at: None,
            saves_killed: BTreeSet::new(),
            repeats_batches: false,
            hang_behind_error: None,
            last_stall: None,
            pace: Pace::default(),
            stragglers: Stragglers::default(),
            clues: Clues::default(),
            serving: BTreeSet::new(),
            replacements: ledger.replacements.clone(),
            gpu_warnings: BTreeSet::new(),
            resumes: Vec::new(),
            has_started_over: false,
            has_resumed: false,
            is_void: false,
            is_undelivered: false,
            restore_notice: None,
        }
    }

    pub(super) fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.since)
    }

    /// A failure of this attempt, at that moment.
    pub(super) fn dated(&self, at: Instant, failure: Failure) -> Failure {
        failure.during(self.number, self.age(at))
    }

    pub(super) fn observe(&mut self, now: Instant, machine: u32, Agent { state, readings, .. }: &Agent) {
        self.saves_killed.extend(state.save_killed.then_some(machine));
        self.repeats_batches |= state.repeats_batches;
        earliest(&mut self.first_progress, readings.first_progress_after);
        self.pace.observe(machine, &readings.training);
        self.since =
            now.checked_sub(readings.running_for).map_or(self.since, |started| started.min(self.since));
    }

    /// When a silence that ends or holds up the attempt began. None of it was of use.
    fn silent_after(&self, watch: &Watch) -> Option<Duration> {
        watch.useful_until().map(|at| self.age(at))
    }

    /// The earliest sign of trouble dates the attempt's end, whichever turns out to be its first cause.
    pub(super) fn record_failure(&mut self, cause: &Failure, watch: &Watch) {
        let is_silent = cause.kind == FailureKind::Hang || watch.is_stalled();
        let silent_after = self.silent_after(watch).filter(|_| is_silent);
        earliest(&mut self.failed_after, silent_after);
        earliest(&mut self.failed_after, cause.attempt.map(|_| cause.after));
    }

    pub(super) fn with_last_stall(&self, cause: Failure) -> Failure {
        match &self.last_stall {
            Some(stall) => cause.during_stall(&format!("{}\n{}", stall.headline(), stall.detail)),
            None => cause,
        }
    }

    /// When the stall began that it is in, or was stopped in.
    pub(super) fn stalled_after(&self, watch: &Watch) -> Option<Duration> {
        let is_stalled = watch.is_stalled() || self.last_stall.is_some();
        is_stalled.then(|| self.failed_after.or(self.silent_after(watch)).unwrap_or_default())
    }

    /// Enters its steps in the account, and gives the start of its work.
    fn enter_steps(&self, account: &mut Account) -> Option<Duration> {
        account.update_steps(self.pace.steps, self.pace.bad_loss_step);
        if let Some(span) =
            account.spans.last_mut().filter(|span| self.pace.counts_anew && span.ended.is_none())
        {
            span.steps_redone = 0;
        }
        account.start_of_work(self.first_progress, self.pace.steps, self.pace.expects_steps)
    }

    /// The job's, with this attempt as it stands.
    pub(super) fn account(&self, job: &JobState, watch: &Watch) -> Account {
        let mut account = job.ledger.account.clone();
        let stalled_after = self
            .silent_after(watch)
            .filter(|_| watch.is_stalled() && matches!(job.phase, Phase::Running | Phase::Abandoned));
        let began = self.enter_steps(&mut account);
        account.update(began, self.failed_after.or(stalled_after));
        account
    }

    /// Enters its times in the account, as it ends.
    pub(super) fn close(&self, account: &mut Account, lasted: Option<Duration>, has_succeeded: bool) {
        if let Some(span) = account.spans.last_mut().filter(|span| span.ended.is_none()) {
            (span.saves_killed, span.repeats_batches) =
                (self.saves_killed.len() as u32, self.repeats_batches);
        }
        let began = self.enter_steps(account);
        if has_succeeded {
            // A job may do all its work without a step, or without a word.
            account.update(began.or(self.first_progress).min(lasted).or(Some(Duration::ZERO)), lasted);
        } else {
            account.update(began, self.failed_after.min(lasted).or(lasted));
        }
    }

    /// The cause to end it with, when more machines could take part and the last call for yet more is over.
    pub(super) fn growth(&mut self, now: Instant, job: &JobState, machines: &Machines) -> Option<Failure> {
        let (bounds, members) = (job.bounds(), machines.member_count());
        // An attempt in which a machine has finished is too near its end.
        let is_settled = machines.count(Mark::Succeeded) == 0 && machines.count(Mark::Awaited) == 0;
        let at_hand = members - machines.number_in(Group::Vacant) + machines.number_in(Group::Standby);
        let size = bounds.fit(at_hand).filter(|size| *size > members && is_settled);
        self.grow_at = size.map(|_| self.grow_at.unwrap_or(now + job.policy.last_call));
        let size = size.filter(|size| Some(*size) == bounds.fit(u32::MAX) || self.grow_at <= Some(now))?;
        let summary = format!("the job grows from {members} to {}", text::counted(size, "machine"));
        Some(self.dated(now, Failure::new(FailureKind::Resized, None, summary)))
    }
}

//! Notices an attempt that makes no progress, and decides what that is: a pause, a stall, a deadlock or a hang.
//!
//! It acts on proof or on a timeout, and only warns on suspicion.

mod stall;

use std::time::{Duration, Instant};

use paceline_model::libraries::SAME_COLLECTIVES;
use paceline_model::{Activity, Failure, FailureKind, HangTimeout, Pauses, Readings, limits, text};

use super::machines::{Machines, Mark};
use super::pace::Pace;
use super::state::JobState;
use crate::stacks::Analysis;
use stall::Stall;

/// Where no training is to be seen, this much silence is a stall. No history raises the limit for one above it.
const NOTEWORTHY_SILENCE: Duration = Duration::from_secs(600);
const FIRST_LOOK: Duration = Duration::from_secs(15);
/// A deadlock is proven by two looks this far apart.
const BETWEEN_LOOKS: Duration = Duration::from_secs(10);
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(300);
/// The least that `--hang-timeout auto` allows where the awaited ranks are idle.
const IDLE_LIMIT: Duration = Duration::from_secs(35);
/// A silence is a stall, or a hang, at this many times the longest pause that ended well.
const STALL_FACTOR: u32 = 3;
const HANG_FACTOR: u32 = 5;
const BUSY_GPU_PERCENT: u32 = 5;
const RAISE_TIMEOUT: &str = "if that rank was only slow, raise the `timeout` of init_process_group";
const END_THREADS: &str = "the script has ended, so it is not run again; stop that thread or process at its end, or make it a daemon";

pub(super) struct Watch {
    /// The latest progress anywhere, or the start of the attempt.
    quiet_since: Instant,
    progressed: bool,
    /// The latest step, batch or collective anywhere.
    active_since: Option<Instant>,
    pub pauses: Pauses,
    /// In the present silence.
    looked: Option<Looked>,
    stall: Option<Stall>,
    /// One that only output has ended, and when.
    interrupted: Option<(Stall, Instant)>,
}

struct Looked {
    at: Instant,
    /// What `silent_since` was.
    since: Instant,
    /// By this look or an earlier one.
    was_excused: bool,
    /// Its fingerprint, and when that was first seen.
    deadlock: Option<(u64, Instant)>,
    /// Whom the other ranks were waiting for.
    hold_up: Option<Failure>,
    /// Since when every look has found the ranks held up at exit, and none has found them at work.
    held_since: Option<Instant>,
}

/// What the watch goes by.
pub(super) struct Facts<'a> {
    pub job: &'a JobState,
    pub machines: &'a Machines,
    pub pace: &'a Pace,
}

pub(super) enum Finding {
    /// For every agent's log.
    Stall(String),
    Hang(Failure),
}

/// Reports take their time, so a moment that is worked out from them moves a little without any news.
fn is_later(moment: Instant, than: Instant) -> bool {
    moment > than + FIRST_LOOK / 2
}

impl Watch {
    pub(super) fn new(now: Instant, pauses: Pauses) -> Self {
        Self {
            quiet_since: now,
            progressed: false,
            active_since: None,
            pauses,
            looked: None,
            stall: None,
            interrupted: None,
        }
    }

    pub(super) fn observe(&mut self, now: Instant, readings: &Readings, pace: &Pace) {
        let (before, was_under_way) = (self.silent_since(true), self.is_under_way(pace));
        if let Some(at) = readings.quiet_for.and_then(|quiet_for| now.checked_sub(quiet_for)) {
            self.quiet_since = if self.progressed { self.quiet_since.max(at) } else { at };
            self.progressed = true;
        }
        self.active_since =
            self.active_since.max(readings.training.idle_for.and_then(|idle| now.checked_sub(idle)));
        let since = self.silent_since(true);
        let ended = self.looked.take_if(|looked| is_later(since, looked.since));
        let longest = match ended {
            Some(Looked { was_excused: true, .. }) => &mut self.pauses.longest_busy,
            _ => &mut self.pauses.longest,
        };
        if was_under_way {
            *longest = since.saturating_duration_since(before).max(*longest);
        }
        self.end_stall(now);
    }

    /// The wait for the first step is no pause. Call it before `pace` has the same report.
    fn is_under_way(&self, pace: &Pace) -> bool {
        pace.steps.is_some() || (!pace.expects_steps && (self.progressed || self.active_since.is_some()))
    }

    fn silent_since(&self, ignores_output: bool) -> Instant {
        match self.active_since {
            Some(active) if ignores_output => active,
            Some(active) => active.max(self.quiet_since),
            None => self.quiet_since,
        }
    }

    pub(super) fn last_progress(&self) -> Option<Instant> {
        self.progressed.then_some(self.quiet_since)
    }

    fn learned(&self, least: Duration, pause: Duration, slack: Duration) -> Duration {
        let limit = least.max(pause.saturating_mul(HANG_FACTOR)).max(slack.saturating_mul(STALL_FACTOR));
        limit.saturating_mul(2u32.saturating_pow(self.pauses.doublings)).min(limits::DURATION)
    }

    /// When the silence is over its limit, whatever a look shows.
    fn timeout(&self, Facts { job, pace, .. }: &Facts) -> Option<Instant> {
        let longest = self.pauses.longest.max(self.pauses.longest_busy);
        match job.policy.hang_timeout {
            HangTimeout::Off => None,
            HangTimeout::After(timeout) if self.progressed => Some(self.quiet_since + timeout),
            HangTimeout::After(_) => Some(self.quiet_since + job.policy.startup_timeout),
            HangTimeout::Auto => {
                let least =
                    if self.progressed { limits::BUSY_HANG_TIMEOUT } else { job.policy.startup_timeout };
                let slack = pace.slack(&job.ledger.account).unwrap_or_default();
                Some(self.silent_since(false) + self.learned(least, longest, slack))
            }
        }
    }

    /// When it is over its limit if those that hold up the job do nothing.
    fn idle_timeout(&self, Facts { job, pace, .. }: &Facts) -> Option<Instant> {
        let slack =
            pace.slack(&job.ledger.account).filter(|_| job.policy.hang_timeout == HangTimeout::Auto)?;
        Some(self.active_since? + self.learned(IDLE_LIMIT, self.pauses.longest, slack))
    }

    /// When to ask for stacks.
    pub(super) fn alarm(&self, facts @ Facts { job, machines, pace }: &Facts) -> Option<Instant> {
        // A machine that we have yet to hear from may be the one that makes progress.
        let first = machines.members().first().filter(|_| machines.count(Mark::Awaited) == 0)?;
        // Progress arrives with heartbeats, so one more is allowed for.
        let heartbeat = machines.get(*first)?.heartbeat();
        let noteworthy = self.stall.is_none().then(|| self.silent_since(false) + NOTEWORTHY_SILENCE);
        let is_ahead = |at: &Instant| self.looked.as_ref().is_none_or(|looked| looked.at < *at);
        let limits =
            self.timeout(facts).into_iter().chain(noteworthy).map(|at| at + heartbeat).filter(is_ahead);
        let look = match &self.looked {
            Some(Looked { at, deadlock: Some((_, first)), .. }) if *at < *first + BETWEEN_LOOKS => {
                Some(*first + BETWEEN_LOOKS)
            }
            Some(Looked { at, since, .. })
                if self.active_since.is_some() || job.policy.hang_timeout == HangTimeout::Auto =>
            {
                let pause = at.saturating_duration_since(*since) / 4;
                Some(*at + pause.clamp(BETWEEN_LOOKS, LONGEST_BETWEEN_LOOKS))
            }
            _ => self.active_since.map(|since| {
                since + FIRST_LOOK + pace.steps.and(pace.slack(&job.ledger.account)).unwrap_or_default()
            }),
        };
        limits.chain(look).min()
    }

    /// For a look that is due, or that somebody has asked for just then.
    pub(super) fn judge(&mut self, now: Instant, facts: &Facts, stacks: &Analysis) -> Option<Finding> {
        let before = self.looked.take();
        let earlier = before.as_ref().and_then(|before| before.deadlock);
        let first_seen = |new| earlier.filter(|(old, _)| *old == new).unwrap_or((new, now));
        let deadlock = stacks.deadlock.as_ref().map(|deadlock| first_seen(deadlock.fingerprint));
        let is_idle = stacks.idle_machines.is_some() && !stacks.is_excused();
        let held_since = before.as_ref().and_then(|before| before.held_since).filter(|_| is_idle);
        let held_since = stacks.is_held_at_exit.then_some(held_since.unwrap_or(now));
        let was_excused = stacks.is_excused() || before.is_some_and(|before| before.was_excused);
        let hold_up =
            (stacks.has_waiters && stacks.machine.is_some()).then(|| failure(stacks, "", RAISE_TIMEOUT));
        let since = self.silent_since(true);
        self.looked = Some(Looked { at: now, since, was_excused, deadlock, hold_up, held_since });

        let is_deadlock = deadlock.is_some_and(|(_, first)| now >= first + BETWEEN_LOOKS);
        let has_timeout = facts.job.policy.hang_timeout != HangTimeout::Off;
        if is_deadlock && (has_timeout || stacks.deadlock.as_ref().is_some_and(|it| it.is_gloo)) {
            return Some(Finding::Hang(failure(stacks, "deadlock: ", SAME_COLLECTIVES)));
        }
        self.hang(now, facts, stacks)
            .map(Finding::Hang)
            .or_else(|| self.note_stall(now, facts, stacks, is_deadlock))
    }

    fn hang(&mut self, now: Instant, facts: &Facts, stacks: &Analysis) -> Option<Failure> {
        let is_auto = facts.job.policy.hang_timeout == HangTimeout::Auto;
        let is_timed_out = self.timeout(facts).is_some_and(|timeout| now >= timeout);
        if let Some(since) = self.looked.as_ref().and_then(|looked| looked.held_since) {
            // A thread that is at work may take as long as it needs, unless the user has set a limit.
            let is_over = match is_auto {
                true => now >= since + IDLE_LIMIT || (is_timed_out && stacks.idle_machines.is_some()),
                false => is_timed_out,
            };
            let is_over = is_over && stacks.activity != Activity::Debugging;
            return is_over.then(|| failure(stacks, "no exit: ", END_THREADS).permanent());
        }
        let is_idle = self.is_idle_for_too_long(now, facts, stacks);
        if !(is_idle || is_timed_out) || (is_auto && stacks.activity == Activity::Debugging) {
            return None;
        }
        if is_auto {
            let step = Some(facts.pace.steps.map_or(0, |steps| steps.latest));
            let is_again = std::mem::replace(&mut self.pauses.hang_step, step) == step;
            self.pauses.doublings = self.pauses.doublings.saturating_add(is_again.into());
        }
        let since = if is_auto { self.silent_since(is_idle) } else { self.quiet_since };
        let silence = text::duration(now.saturating_duration_since(since));
        let (what, hint) = match (self.progressed || is_idle, is_auto) {
            (false, _) => (
                "no first progress within",
                "if the job is only slow to start, raise --startup-timeout; if it prints, check any --progress-pattern",
            ),
            (true, true) => {
                ("no progress for", "if the job was only waiting, give --hang-timeout a duration")
            }
            (true, false) => ("no progress for", "if the job is only slow, raise --hang-timeout"),
        };
        let hint = if stacks.may_be_deadlock { SAME_COLLECTIVES } else { hint };
        Some(failure(stacks, &format!("{what} {silence}: "), hint))
    }

    fn is_idle_for_too_long(
        &self,
        now: Instant,
        facts @ Facts { machines, pace, .. }: &Facts,
        stacks: &Analysis,
    ) -> bool {
        // What a script does before and after its training has no pace, unless other ranks wait for it.
        let is_training = pace.steps.is_some() && !pace.is_complete() && !stacks.has_exited_rank;
        // A rank that waits under NCCL keeps its GPU busy.
        let has_idle_gpus = |(&machine, &waiting): (&u32, &usize)| {
            let gpus = machines.get(machine).into_iter().flat_map(|agent| &agent.readings.health.gpus);
            gpus.filter(|gpu| gpu.utilization_percent > Some(BUSY_GPU_PERCENT)).count() <= waiting
        };
        self.idle_timeout(facts).is_some_and(|timeout| now >= timeout)
            && (is_training || stacks.has_waiters)
            && !stacks.is_excused()
            && stacks.idle_machines.as_ref().is_some_and(|machines| machines.iter().all(has_idle_gpus))
    }

    /// A rank that gives up on a collective is not at fault. This is the hang behind its error, if a look saw one.
    pub(super) fn hang_behind(&self, now: Instant, error: &Failure) -> Option<Failure> {
        let looked = self.looked.as_ref().filter(|_| error.kind == FailureKind::PeerError)?;
        let hang = looked.hold_up.clone()?;
        let silence = text::duration(now.saturating_duration_since(looked.since));
        let summary = format!("a collective failed after no progress for {silence}: {}", hang.summary);
        let detail = format!("Then {}\n{}", error.headline(), hang.detail);
        let dated = Failure { attempt: error.attempt, after: error.after, ..hang };
        Some(dated.with_summary(&summary).with_detail(&detail))
    }
}

fn failure(stacks: &Analysis, what: &str, hint: &str) -> Failure {
    let (role, rank) = stacks.process.clone().unzip();
    let hang = Failure::new(FailureKind::Hang, stacks.machine, format!("{what}{}", stacks.summary));
    Failure { role, rank, ..hang }.with_detail(&stacks.detail).with_hint(hint)
}

//! How an agent exits: its reason, its verdict, and how long it waits for others first.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, KILLED_SAVE, Stage, Verdict, exit_code, limits};

use super::{Action, Hosting, Lifecycle, Timer, Work};
use crate::DISPLACED;

/// For a last exchange with a coordinator that is in working order.
const FAREWELL: Duration = Duration::from_secs(2);
/// Long enough for three rounds of `agent logs -f`.
const FOLLOWER_PATIENCE: Duration = Duration::from_millis(750);

/// How far the agent is on its way out. It only moves down this list.
#[derive(Debug, Default, PartialEq, Eq)]
enum Progress {
    #[default]
    Pending,
    /// The agent has said how it ended, and will exit with this code.
    Concluded(u8),
    /// `may_stay`: nothing has told this pod to go, as opposed to the job.
    Exited { may_stay: bool },
}

/// Empty until the job has a verdict, or the agent has its own reason to exit.
#[derive(Debug, Default)]
pub(super) struct Leaving {
    progress: Progress,
    departure: Option<Departure>,
    /// Nobody needs to hear from the agent before it exits.
    pub is_free: bool,
    /// The end of the wait for `agent logs -f`, which begins when there is first a verdict to give.
    followed_until: Option<Instant>,
}

/// The agent's own reason to exit, as opposed to the job's. `State::leaving` reports that there is one.
#[derive(Debug)]
struct Departure {
    since: Instant,
    verdict: Verdict,
    motive: Motive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Motive {
    /// The only signal so far was to end the job, and not this pod.
    Cancelled,
    Terminated,
    /// The job's verdict is for the agent's successor.
    Superseded,
    Other,
}

impl Leaving {
    pub(super) fn is_superseded(&self) -> bool {
        self.departure.as_ref().is_some_and(|it| it.motive == Motive::Superseded)
    }

    pub(super) fn has_concluded(&self) -> bool {
        self.progress != Progress::Pending
    }

    pub(super) fn has_exited(&self) -> bool {
        matches!(self.progress, Progress::Exited { .. })
    }
}

impl Lifecycle {
    /// After [`Action::Exit`]: whether to stay until a signal comes, as the controller would run the job again.
    pub fn should_stay(&self) -> bool {
        // After 124 a rerun has a use: it waits again.
        let is_final =
            self.hello.ledger.verdict.as_ref().is_some_and(|end| end.exit_code != exit_code::NEVER_CAME);
        let may_stay = matches!(self.leaving.progress, Progress::Exited { may_stay: true });
        self.rules.stays_after_verdict && is_final && may_stay
    }

    /// The first reason to exit decides the verdict. A later one can change only the motive.
    fn note_departure(&mut self, now: Instant, verdict: Verdict, motive: Motive) {
        self.state.leaving = true;
        let has_exited = self.leaving.has_exited();
        match (&mut self.leaving.departure, motive) {
            _ if has_exited => self.leaving.progress = Progress::Exited { may_stay: false },
            (None, _) => self.leaving.departure = Some(Departure { since: now, verdict, motive }),
            (Some(first), Motive::Superseded) => first.motive = motive,
            // Any second signal is meant for this pod.
            (Some(first), Motive::Cancelled | Motive::Terminated) if first.motive == Motive::Cancelled => {
                first.motive = Motive::Terminated
            }
            _ => {}
        }
    }

    pub(super) fn terminate(&mut self, now: Instant, signal: u8, name: &str) {
        self.signalled_at.get_or_insert(now);
        // The others can finish without a machine that is done, unless it is their coordinator.
        let needed = self.state.stage != Stage::Done || self.rules.hosting == Hosting::Here;
        if needed && self.halt.is_none() {
            let summary = format!("was told to stop by {name}");
            let cause = Failure::new(FailureKind::Preempted, self.hello.machine, summary);
            self.dated(now, cause).into_iter().for_each(|cause| self.consider_own(cause));
        }
        let unit = if self.rules.is_task { "task" } else { "pod" };
        let reason = format!("this {unit} was told to stop by {name}");
        let exit_code = 128u8.saturating_add(signal);
        self.note_departure(now, Verdict { exit_code, reason, cause: None }, Motive::Terminated);
        self.halt(now, self.rules.shutdown_grace, false);
    }

    pub(super) fn cancel(&mut self, now: Instant) {
        let is_second_ctrl_c = self.state.leaving;
        let (exit_code, reason) = (exit_code::CANCELLED, "the job was cancelled by SIGINT".into());
        self.note_departure(now, Verdict { exit_code, reason, cause: None }, Motive::Cancelled);
        if is_second_ctrl_c {
            self.leaving.is_free = true;
            return self.halt(now, Duration::ZERO, true);
        }
        self.consider_own(Failure::new(
            FailureKind::Cancelled,
            self.hello.machine,
            "was interrupted by SIGINT",
        ));
        self.halt(now, self.rules.shutdown_grace, false);
    }

    /// Goes for a reason that the coordinator knows already, or cannot be told.
    pub(super) fn depart(&mut self, now: Instant, verdict: Verdict) {
        self.note_departure(now, verdict, Motive::Other);
        self.leaving.is_free = true;
        self.stop(now);
    }

    /// While we are `admitted`, the successor waits to hear that our processes are gone.
    pub(super) fn give_way(&mut self, now: Instant, admitted: bool) {
        let reason = "a newer agent or a newer run has taken this machine's place".into();
        let verdict = Verdict { exit_code: exit_code::SUPERSEDED, reason, cause: None };
        // A verdict that the agent already has remains its own.
        let motive = if self.hello.ledger.verdict.is_none() { Motive::Superseded } else { Motive::Other };
        self.note_departure(now, verdict, motive);
        self.leaving.is_free |= !admitted;
        if self.halt.is_none() && !self.state.succeeded {
            let cause = Failure::new(FailureKind::Lost, self.hello.machine, DISPLACED);
            self.dated(now, cause).into_iter().for_each(|cause| self.consider_own(cause));
        }
        self.stop(now);
    }

    pub(super) fn save_killed(&mut self) {
        self.state.save_killed = true;
        if let Leaving { progress: Progress::Pending, departure: Some(departure), .. } = &mut self.leaving {
            departure.verdict.reason += &format!("; {KILLED_SAVE}");
        }
    }

    pub(super) fn conclude(&mut self, now: Instant) {
        let verdict = match (&self.hello.ledger.verdict, &self.leaving.departure) {
            _ if self.leaving.has_concluded() => return,
            (Some(verdict), _) => verdict.clone(),
            // Until we may go, the job's own verdict could still come.
            (None, Some(departure)) if self.is_due(Timer::Exit, now) => departure.verdict.clone(),
            _ => return,
        };
        // The log files go with us, and their last lines are the ones that `agent logs -f` waits for.
        let is_followed = self.logs_read_at.is_some_and(|at| now < at + FOLLOWER_PATIENCE);
        let until = if is_followed { now + FOLLOWER_PATIENCE } else { now };
        if now < *self.leaving.followed_until.get_or_insert(until) {
            return;
        }
        self.leaving.progress = Progress::Concluded(verdict.exit_code);
        let is_the_jobs = self.hello.ledger.verdict.is_some();
        if is_the_jobs {
            (self.state.stage, self.idle_since) = (Stage::Finished, now);
        }
        self.actions.push(Action::Conclude(verdict.clone()));
        let is_only_this_pods = verdict.exit_code > 128 && verdict.exit_code != exit_code::CANCELLED;
        if !is_only_this_pods {
            self.announce_end(&verdict);
            // The job's report has one writer. A machine that ends out of touch adds its own.
            self.actions.push(Action::Summarize { verdict, uploads: self.writes_report || !is_the_jobs });
        }
    }

    pub(super) fn exit_if_due(&mut self, now: Instant) {
        if let Progress::Concluded(code) = self.leaving.progress
            && self.is_due(Timer::Exit, now)
        {
            self.actions.push(Action::Exit(code));
            let may_stay = self.leaving.departure.take().is_none_or(|it| it.motive == Motive::Cancelled);
            self.leaving.progress = Progress::Exited { may_stay };
        }
    }

    /// Without the job's verdict, it is the exit that waits for the followers.
    pub(super) fn followers_deadline(&self) -> Option<Instant> {
        let is_pending = !self.leaving.has_concluded() && self.hello.ledger.verdict.is_some();
        self.leaving.followed_until.filter(|_| is_pending)
    }

    /// When an agent with nothing left to do exits, whether or not it has been dismissed.
    pub(super) fn exit_deadline(&self) -> Option<Instant> {
        let leaving = Some(&self.leaving).filter(|it| !it.has_exited() && self.work == Work::None)?;
        let departing = leaving.departure.as_ref().map(|departure| match self.rules.hosting {
            _ if self.stream.is_none() => self.idle_since,
            // The others need their coordinator until they have saved and stopped.
            Hosting::Here => departure.since + self.rules.shutdown_grace + FAREWELL,
            // They may need its part of the last checkpoint.
            _ if self.has_folder() => {
                (departure.since + self.rules.shutdown_grace).max(self.idle_since + FAREWELL)
            }
            Hosting::Leader | Hosting::Standalone => self.idle_since.max(departure.since) + FAREWELL,
        });
        let finished = (self.state.stage == Stage::Finished).then(|| {
            let (latest, patience) =
                (self.idle_since + limits::LINGER + FAREWELL, self.patience().min(limits::RECONNECT_WINDOW));
            // The next coordinator must hear of a success, or it may run the job again.
            if self.hello.ledger.has_succeeded() { latest } else { latest.min(self.heard + patience) }
        });
        let latest = departing.into_iter().chain(finished).min()?;
        let deadline = if leaving.is_free { self.idle_since } else { latest };
        Some(leaving.followed_until.map_or(deadline, |until| until.max(deadline)))
    }
}

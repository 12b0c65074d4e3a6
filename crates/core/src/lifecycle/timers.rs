//! Every deadline that the agent keeps, and what happens when it passes.

use std::time::{Duration, Instant};

use enum_map::Enum;
use paceline_model::{Failure, FailureKind, NO_REPLACEMENT, Readings, Verdict, exit_code, limits, text};

use super::{Action, Hosting, Lifecycle, Severity, Work};

#[derive(Clone, Copy, Enum)]
pub(super) enum Timer {
    Heartbeat,
    /// The coordinator has been silent for so long that the trainers must stop.
    CutOff,
    /// Early enough that a new connection can still keep this machine from being lost.
    Redial,
    Collect,
    LastStacks,
    /// The ranks have not saved on the call, and get the signal all the same.
    SaveRequest,
    /// The trainers' time to save is over, so the services go too.
    Saving,
    Join,
    /// `agent logs -f` has had time to read the last lines.
    Followers,
    Exit,
}

impl Lifecycle {
    pub fn next_deadline(&self) -> Option<Instant> {
        let deadlines = (0..Timer::LENGTH).filter_map(|timer| self.deadline(Timer::from_usize(timer)));
        deadlines.min().filter(|_| !self.leaving.has_exited())
    }

    fn deadline(&self, timer: Timer) -> Option<Instant> {
        match timer {
            Timer::Heartbeat => self.heartbeat_deadline(),
            Timer::CutOff => self.cut_off_deadline(),
            Timer::Redial => Some(self.stream.as_ref()?.heard + self.hello.lost_after * 3 / 5),
            Timer::Collect => self.collect_deadline(),
            Timer::LastStacks => self.last_stacks_deadline(),
            Timer::SaveRequest => self.save_deadline(),
            Timer::Saving => self.halt.filter(|halt| !halt.complete).map(|halt| halt.deadline),
            Timer::Join => self.join_deadline(),
            Timer::Followers => self.followers_deadline(),
            Timer::Exit => self.exit_deadline(),
        }
    }

    pub(super) fn is_due(&self, timer: Timer, now: Instant) -> bool {
        self.deadline(timer).is_some_and(|deadline| now >= deadline)
    }

    /// The other timers are looked at after every event.
    pub(super) fn expire(&mut self, now: Instant) {
        if self.rules.is_task && self.has_overslept(now) {
            // Slurm suspends all tasks of a job together. If it was only this one, the coordinator will say so.
            (self.heard, self.woke_at) = (now, Some(now));
        }
        if self.is_due(Timer::CutOff, now) {
            self.cut_off(now);
        }
        if self.is_due(Timer::Redial, now) {
            self.actions.push(Action::Redial);
            self.disconnected(now, "it does not answer".into());
        }
        if self.is_due(Timer::Collect, now) {
            self.collected(now, None);
        }
        if self.is_due(Timer::SaveRequest, now) {
            let text = "the grace period is ending, and the ranks have not saved yet";
            self.log(Severity::Warning, text.into());
            self.stop_awaiting_save();
        }
        if self.is_due(Timer::LastStacks, now) {
            self.log_last_stacks();
        }
        if self.is_due(Timer::Saving, now) {
            self.stop(now);
        }
        if self.is_due(Timer::Join, now) {
            self.give_up(now);
        }
    }

    /// An agent that gets no answer falls silent before it hangs up, so that it is not taken for one that died.
    fn heartbeat_deadline(&self) -> Option<Instant> {
        let latest = self.stream.as_ref()?.heard + limits::heartbeat_interval(self.hello.lost_after) * 3 / 2;
        self.next_heartbeat().filter(|due| *due <= latest)
    }

    fn next_heartbeat(&self) -> Option<Instant> {
        Some(self.stream.as_ref()?.reported.as_ref()?.0 + limits::heartbeat_interval(self.hello.lost_after))
    }

    pub(super) fn patience(&self) -> Duration {
        match self.rules.hosting {
            Hosting::Here | Hosting::Leader => self.hello.lost_after,
            // Less than this would pass between two heartbeats of a healthy coordinator.
            Hosting::Standalone => self.rules.disconnected_timeout.max(self.hello.lost_after * 3 / 5),
        }
    }

    fn cut_off_deadline(&self) -> Option<Instant> {
        // The only machine of a job cannot be cut off from itself, however long it was frozen.
        let alone = self.rules.hosting == Hosting::Here && self.hello.shape.size.pods() == 1;
        let running = self.work == Work::Attempt && self.halt.is_none();
        (running && !alone).then(|| self.heard + self.patience())
    }

    fn has_overslept(&self, now: Instant) -> bool {
        let earliest = self.next_deadline().into_iter().chain(self.next_heartbeat()).min();
        earliest.is_some_and(|due| now >= due + self.hello.lost_after / 2)
    }

    /// The time for which the trainers were suspended is no silence of theirs.
    pub(super) fn leave_out_suspension(&self, now: Instant, readings: &mut Readings) {
        let Some(awake) = self.woke_at.map(|at| now.saturating_duration_since(at)) else { return };
        for silence in [&mut readings.quiet_for, &mut readings.training.idle_for].into_iter().flatten() {
            *silence = awake.min(*silence);
        }
    }

    fn cut_off(&mut self, now: Instant) {
        let silence = text::duration(now.saturating_duration_since(self.heard));
        let has_overslept = self.has_overslept(now);
        let cause = match self.rules.hosting {
            Hosting::Leader if !has_overslept => {
                let summary =
                    format!("hosts the coordinator, and another machine heard nothing for {silence} from it");
                Failure::new(FailureKind::CutOff, Some(0), summary)
                    .with_last_memory(self.hello.host_memory)
                    .on_node(self.hello.host_node.as_deref())
            }
            Hosting::Standalone if !has_overslept => {
                let summary = format!("heard nothing for {silence} from {}", self.rules.coordinator);
                Failure::new(FailureKind::CutOff, None, summary)
            }
            _ => Failure::new(FailureKind::Lost, self.hello.machine, format!("was frozen for {silence}")),
        };
        if let Some(cause) = self.dated(now, cause) {
            self.log(Severity::Warning, format!("stopping the trainers: {cause}"));
            self.consider_own(cause);
        }
        self.stop(now);
    }

    /// While we are admitted, it is the coordinator that waits for the others.
    fn join_deadline(&self) -> Option<Instant> {
        let is_over = self.state.leaving || self.hello.ledger.verdict.is_some();
        if is_over || self.link_error().is_none() || self.work == Work::Attempt {
            return None;
        }
        let timeout = self.wait_for_return().unwrap_or(self.hello.policy.join_timeout);
        let wait = if self.fatal_cause().is_some() { timeout.min(limits::LINGER) } else { timeout };
        Some(self.heard.max(self.idle_since) + wait)
    }

    /// If the leader that we knew would not be replaced.
    fn wait_for_return(&self) -> Option<Duration> {
        let knew_leader = self.rules.hosting == Hosting::Leader && self.hello.admission > 0;
        self.hello.policy.return_timeout.filter(|_| knew_leader)
    }

    fn fatal_cause(&self) -> Option<&Failure> {
        let unfit = self.state.unfit.as_deref().filter(|_| !self.hello.shape.size.is_flexible());
        self.state.cause.as_ref().filter(|cause| cause.is_fatal()).or(unfit)
    }

    fn give_up(&mut self, now: Instant) {
        let cause = self.fatal_cause().cloned().unwrap_or_else(|| {
            let (coordinator, error) = (&self.rules.coordinator, self.link_error().unwrap_or_default());
            let waited = text::duration(self.wait_for_return().unwrap_or(self.hello.policy.join_timeout));
            let hint =
                "check that it is running, that its name resolves, and that its port is open to this machine";
            let earlier = self.state.cause.as_ref().map(|cause| format!("before that, {cause}"));
            let summary = format!("could not join {coordinator} within {waited}: {error}");
            Failure::new(FailureKind::Absent, None, summary)
                .with_hint(self.wait_for_return().map_or(hint, |_| NO_REPLACEMENT))
                .with_detail(&earlier.unwrap_or_default())
        });
        // A coordinator that has only just heard from us would take our leaving for a preemption.
        self.actions.extend(self.stream.take().map(|_| Action::Redial));
        let (size, hello) = (self.hello.shape.size, &self.hello);
        // If the coordinator is really gone, it is the first machines' replacements that say so.
        let may_be_spared = size.is_flexible() && (hello.admission > 0 || hello.machine >= Some(size.least));
        if may_be_spared && self.wait_for_return().is_none() && cause.kind == FailureKind::Absent {
            let reason = "this pod is exiting, because the job may be going on without it".into();
            return self
                .depart(now, Verdict { exit_code: exit_code::SUPERSEDED, reason, cause: Some(cause) });
        }
        self.depart(now, Verdict::fatal(cause));
    }
}

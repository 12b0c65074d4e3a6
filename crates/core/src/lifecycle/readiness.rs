//! What an agent does between attempts to be ready for the next.

use std::time::{Duration, Instant};

use paceline_model::{Failure, FailureKind, Peer, Probed, Scope, Stage};

use super::{Action, Command, Lifecycle, Severity, Step, Work};

/// How long to wait for word of the GPUs where they may well be at fault, and after any other failure on the machine.
const GPU_PATIENCE: Duration = Duration::from_secs(10);
const BRIEF_GPU_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Preparing {
    /// Once in a pod's life.
    Pod,
    /// `is_blamed`: the last attempt failed on this machine.
    Restart { attempt: u32, is_blamed: bool },
    /// What depends on the slot, in a job where that is not the machine's id.
    Slot(u32),
}

/// A command's failure is of the command's kind, however its process ended.
fn of_command(command: Command, cause: Failure) -> Failure {
    let kind = match (command, cause.kind) {
        (Command::Check, _) => FailureKind::Check,
        (_, FailureKind::CannotRun) => cause.kind,
        _ => FailureKind::Setup,
    };
    Failure { summary: format!("--{}: {}", command.option(), cause.summary), ..cause.of_kind(kind) }
}

impl Lifecycle {
    pub(super) fn prepare(&mut self, what: Preparing) {
        let run = |command, attempt| Step::Command { command, attempt };
        self.steps = match what {
            Preparing::Pod => {
                // With spares, any machine may get any slot.
                let slot = self.hello.machine.filter(|_| self.hello.shape.size.spares == 0);
                let fetch = Step::Fetch { stages: true, part: slot };
                // A job that needs every machine would use this one anyway.
                let patience =
                    if self.hello.shape.size.is_flexible() { GPU_PATIENCE } else { Duration::ZERO };
                let (checks, gpus) = (Step::Checks { slot }, Step::Gpus { patience });
                [fetch, run(Command::Setup, 0), checks, run(Command::Check, 0), gpus, Step::AwaitTpu].into()
            }
            Preparing::Restart { attempt, is_blamed } => {
                let check = is_blamed.then_some(run(Command::Check, attempt));
                let patience = match self.hello.ledger.failures.last() {
                    _ if !is_blamed => Duration::ZERO,
                    Some(cause) if cause.may_be_of_a_gpu() => GPU_PATIENCE,
                    _ => BRIEF_GPU_PATIENCE,
                };
                let commands = [run(Command::BeforeRestart, attempt)].into_iter().chain(check);
                commands.chain([Step::Gpus { patience }, Step::AwaitTpu]).collect()
            }
            Preparing::Slot(slot) => {
                self.state.slot = Some(slot);
                [Step::Fetch { stages: false, part: Some(slot) }, Step::Checks { slot: Some(slot) }].into()
            }
        };
        (self.work, self.state.stage) = (Work::Preparing(what), Stage::Preparing);
        self.actions.extend(self.steps.front().copied().map(Action::Prepare));
    }

    pub(super) fn prepared(&mut self, now: Instant, failure: Option<Failure>) {
        // If it was stopped, `Reaped` is on its way.
        let (Work::Preparing(what), None) = (self.work, self.halt) else { return };
        match (self.steps.pop_front(), failure, self.steps.front()) {
            (_, None, Some(next)) => return self.actions.push(Action::Prepare(*next)),
            (_, None, None) => {}
            (Some(Step::Command { command, .. }), Some(failure), _) => {
                self.cannot_start(of_command(command, failure))
            }
            (_, Some(failure), _) => self.cannot_start(failure),
        }
        if let Preparing::Restart { attempt, .. } = what {
            self.state.ready_for = Some(attempt);
        }
        self.rest(now);
    }

    pub(super) fn cannot_start(&mut self, failure: Failure) {
        // The verdict may be a while, if the other machines are late.
        let size = self.hello.shape.size;
        let outlook = if size.is_flexible() {
            "it will be set aside if the job can run without it"
        } else {
            "reporting it to the coordinator"
        };
        if size.pods() > 1 {
            self.log(Severity::Warning, format!("this machine cannot start ({outlook}): {failure}"));
        }
        let failure = Failure { attempt: None, machine: failure.machine.or(self.hello.machine), ..failure };
        match failure.scope(true) {
            Scope::Job => self.consider(failure),
            // There is no attempt yet to retry.
            Scope::Machine | Scope::Attempt => self.state.unfit = Some(failure.into()),
        }
    }

    /// Begins whatever an idle machine has yet to do.
    pub(super) fn get_ready(&mut self, now: Instant) {
        let open = self.hello.ledger.open_attempt();
        if let Some(assignment) = self.deferred.take().filter(|assignment| Some(assignment.attempt) == open) {
            self.start(now, assignment);
            if self.work != Work::None {
                return;
            }
        }
        let (ledger, state) = (&self.hello.ledger, &self.state);
        if ledger.verdict.is_some() || state.cause.is_some() || state.unfit.is_some() || state.leaving {
            return;
        }
        let is_standing_by = self.link_error().is_none() && self.slot.is_none();
        let blames_us = |cause: &Failure| cause.machine == self.hello.machine && !cause.lets_trainers_save();
        let took_part = self.started_as(ledger.attempt());
        let is_blamed =
            took_part.is_some_and(|own| own.has_failed_here || ledger.failures.last().is_some_and(blames_us));
        // Only a settled ledger shows that every machine has stopped writing.
        let what = match self.slot.filter(|slot| state.needs_slot && state.slot != Some(*slot)) {
            slot if self.deferred.is_some() => slot.map(Preparing::Slot),
            _ if ledger.open => None,
            _ if state.ready_for.is_some_and(|attempt| attempt != ledger.attempts) => {
                Some(Preparing::Restart { attempt: ledger.attempts, is_blamed })
            }
            slot => slot.map(Preparing::Slot),
        };
        if let Some(what) = what {
            self.prepare(what);
        } else if is_standing_by && !std::mem::replace(&mut self.has_stood_by, true) {
            self.actions.push(Action::StandBy);
            self.offer_disk();
        }
    }

    pub(super) fn probe(&mut self, peer: Option<Peer>) {
        if std::mem::replace(&mut self.probing, peer) != peer {
            self.state.probed = None;
            self.actions.push(Action::Probe(peer));
        }
    }

    pub(super) fn probed(&mut self, probed: Probed) {
        if self.probing == Some(probed.peer) {
            self.state.probed = Some(probed);
        }
    }
}

//! What the agent does about the coordinator's directives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use paceline_model::{Assignment, Directive, Failure, Ledger, Order, Stage, Want, text};

use super::{Action, Lifecycle, Preparing, Severity, Started, Work, narrator};

impl Lifecycle {
    pub(super) fn obey(&mut self, now: Instant, directive: Directive) {
        // What comes on a stream that we have given up on is stale.
        let Some(stream) = &mut self.stream else { return };
        stream.heard = now;
        stream.admitted |= directive.order.as_ref().is_some_and(|order| order.admission > 0);
        let admitted = stream.admitted;
        if admitted {
            self.heard = now;
            (self.hello.age, self.aged_at) = (directive.age, now);
            self.stall.hear(now, &directive);
        }
        if self.link_error.take().is_some() && self.work == Work::Attempt {
            self.log(Severity::Info, format!("back in contact with {}", self.rules.coordinator));
        }
        self.hello.host_memory = directive.host_memory.or(self.hello.host_memory);
        self.hello.host_node = directive.host_node.or(self.hello.host_node.take());
        self.waiting = directive.waiting;

        if let Some(notice) = directive.notice {
            let (headline, rest) = notice.split_once('\n').unwrap_or((&notice, ""));
            self.log(Severity::Warning, format!("{headline}{}", text::quoted(rest)));
            if let Some(topic) = directive.topic.filter(|_| self.writes_report) {
                self.announce(topic, headline.into(), None);
            }
        }
        if let Some(order) = directive.order {
            self.follow(now, *order);
        }
        self.note_lateness(now);
        if let Some(request) =
            directive.stack_request.filter(|&request| self.stack_request.replace(request) != Some(request))
        {
            self.actions.push(Action::TakeStacks { request });
        }
        if self.work == Work::None && !self.state.leaving {
            let text = match self.waiting.count {
                _ if !admitted => "waiting for this machine's previous agent to leave the job".into(),
                0 if self.slot.is_none() && self.hello.ledger.open && self.state.unfit.is_none() => {
                    return self.actions.extend(self.narrator.standing_by(&self.hello.ledger));
                }
                0 => return,
                _ => format!("waiting for {}", self.waiting),
            };
            self.actions.extend(self.narrator.waiting(now, text));
        }
    }

    fn follow(
        &mut self,
        now: Instant,
        Order {
            admission,
            machine,
            ledger,
            want,
            writes_report,
            slot,
            probe,
            disk_task,
            call,
            is_delivering,
            all_serve,
        }: Order,
    ) {
        if admission > 0 {
            (self.writes_report, self.slot) = (writes_report, slot);
            self.probe(probe);
            self.hello.admission = self.hello.admission.max(admission);
            self.hello.machine.get_or_insert(machine);
        }
        let is_ours = self.is_current(&ledger);
        let is_for_our_attempt = is_ours && ledger.open && ledger.attempt() == self.state.attempt;
        self.save_requests.ordered = call.filter(|_| is_for_our_attempt);
        self.save_requests.is_stop_ordered = matches!(want, Want::Save(_));
        match want {
            Want::Refuse(reason) => self.refused(now, reason),
            Want::GiveWay => self.give_way(now, admission > 0),
            Want::Dismiss => {
                self.accept(now, ledger);
                self.leaving.is_free |= self.state.leaving || self.hello.ledger.verdict.is_some();
            }
            // A terminating agent can meet a coordinator that has not heard of its run.
            _ if !self.accept(now, ledger) => {}
            Want::Start(assignment) => self.start(now, assignment),
            // The set-up is left to run: it belongs to no attempt.
            Want::Save(cause) | Want::Stop(cause) if self.work != Work::Attempt => self.learn(cause),
            Want::Save(cause) => {
                self.learn(cause);
                self.halt(now, self.rules.shutdown_grace, false);
            }
            Want::Stop(cause) => {
                self.learn(cause);
                self.stop(now);
            }
            Want::Wait | Want::CarryOn | Want::Finish => {}
        }
        if admission > 0 {
            self.take_up(disk_task.filter(|_| is_ours));
        }
        if all_serve && is_for_our_attempt && self.work == Work::Attempt {
            self.actions.push(Action::ReleaseClients);
        }
        if is_delivering && is_for_our_attempt && self.state.succeeded {
            self.take_last_inventory();
        }
    }

    /// Whether a ledger is of our run, and ours is no further on.
    fn is_current(&self, ledger: &Ledger) -> bool {
        self.hello.ledger.run.is_none_or(|run| ledger.covers(run)) && !self.hello.ledger.is_later_than(ledger)
    }

    /// Takes up a ledger unless ours is further on, and stops whatever it shows to be over.
    fn accept(&mut self, now: Instant, ledger: Arc<Ledger>) -> bool {
        let ours = &self.hello.ledger;
        if !self.is_current(&ledger) || ours.verdict.is_some() || self.leaving.is_superseded() {
            return false;
        }
        let findings = ledger.findings.clone();
        if ledger.is_ahead_of(ours) {
            self.actions.extend(narrator::attempt_ended(&self.hello, &ledger, self.rules.is_task));
            let mut ledger = Arc::unwrap_or_clone(ledger);
            if ledger.restarts < ours.restarts {
                // Another coordinator charged for this attempt before this one concluded it.
                (ledger.restarts, ledger.spent) = (ours.restarts, ours.spent);
            }
            if ours.attempts == 0 && ledger.attempts > 0 {
                self.actions.push(Action::CloseProbePort);
            }
            let has_news = self.history.absorb(&ledger.account.spans, &ledger.failures);
            if has_news && ledger.verdict.is_none() && self.writes_report {
                self.actions.push(Action::UploadReport);
            }
            self.announces_verdict = ledger.verdict.as_ref().map(|_| self.writes_report);
            self.hello.ledger = ledger;
        }
        self.hello.ledger.learn_findings(&findings);
        let ledger = &self.hello.ledger;
        let open = ledger.open_attempt();
        self.state.cause.take_if(|cause| cause.attempt.is_some() && cause.attempt != open);
        if ledger.verdict.is_some() || (self.work == Work::Attempt && open != self.state.attempt) {
            self.stop(now);
        }
        true
    }

    pub(super) fn start(&mut self, now: Instant, assignment: Assignment) {
        let is_new = Some(assignment.attempt) > self.state.attempt;
        if !is_new || self.state.leaving || self.state.cause.is_some() || self.state.unfit.is_some() {
            return;
        }
        // Its slot changed and changed back, and the coordinator had yet to hear that it began on the other.
        let lacks_slot = self.state.needs_slot && self.state.slot != Some(assignment.slot);
        if lacks_slot || matches!(self.work, Work::Preparing(Preparing::Slot(_))) {
            self.deferred = Some(assignment);
            return;
        }
        if self.work != Work::None {
            return;
        }
        self.work = Work::Attempt;
        self.state.stage = Stage::Training;
        self.turn_to(Some(assignment.attempt));
        self.started = Some(Started {
            attempt: assignment.attempt,
            since: now,
            late: Duration::ZERO,
            is_up: false,
            lasted: None,
            succeeded_after: None,
            has_failed_here: false,
        });
        self.note_lateness(now);
        // The job's budget is machine 0's.
        self.hello.policy.max_restarts = assignment.max_restarts;
        self.narrator.done_waiting();
        self.announce_start(&assignment);
        self.actions.push(Action::Start(assignment));
    }

    /// Notes that the open attempt is ending. We carry its cause, in case this coordinator is lost.
    fn learn(&mut self, cause: Failure) {
        if self.halt.is_none() && self.work == Work::Attempt {
            self.actions.push(narrator::stopping(&cause));
        }
        self.told_to_stop = self.hello.ledger.attempt();
        self.consider(cause);
    }

    /// Confirms the stop of an attempt that we never started, once nothing earlier is left.
    pub(super) fn confirm_stop(&mut self) {
        if self.told_to_stop > self.state.attempt && self.work != Work::Attempt {
            self.turn_to(self.told_to_stop);
        }
    }

    fn turn_to(&mut self, attempt: Option<u32>) {
        (self.state.attempt, self.state.succeeded, self.state.save_killed) = (attempt, false, false);
        (self.state.resumes, self.state.repeats_batches, self.state.answer) = (Vec::new(), false, None);
        self.state.serves = false;
    }
}

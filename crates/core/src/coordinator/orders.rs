//! What the agents are told, as the job stands.

use std::time::Instant;

use paceline_model::saving::SaveRequest;
use paceline_model::{Directive, Order, Topic, Waiting, Want};

use super::agent::Agent;
use super::attempt::Attempt;
use super::clock::Clock;
use super::machines::{Group, Machines};
use super::state::{JobState, Phase};
use super::turn::{Effect, Turn};

pub(super) struct Orders<'a> {
    pub job: &'a JobState,
    pub machines: &'a Machines,
    pub attempt: &'a Attempt,
    pub clock: &'a Clock,
    pub stack_request: Option<u64>,
    pub call: Option<SaveRequest>,
}

impl Orders<'_> {
    pub(super) fn broadcast(&self, turn: &mut Turn) {
        self.machines.iter().for_each(|(machine, _)| self.instruct(turn, machine));
    }

    /// Tells one machine what is wanted of it now.
    pub(super) fn instruct(&self, turn: &mut Turn, machine: u32) {
        let Some(agent) = self.machines.get(machine) else { return };
        let want = match (&self.job.phase, self.machines.slot(machine)) {
            _ if agent.giving_way => Want::GiveWay,
            (Phase::Abandoned, _) => return,
            (Phase::Finished { .. }, _) => Want::Finish,
            (Phase::Gathering { .. }, _) | (_, None) => Want::Wait,
            (Phase::Running, Some(slot)) => {
                self.attempt.assignment(slot).filter(|_| agent.launched).map_or(Want::CarryOn, Want::Start)
            }
            (Phase::Stopping { cause, saving: true }, _) => Want::Save(cause.clone()),
            (Phase::Stopping { cause, saving: false }, _) => Want::Stop(cause.clone()),
        };
        self.send(turn, machine, want);
    }

    pub(super) fn send(&self, turn: &mut Turn, machine: u32, want: Want) {
        if let Some(&Agent { stream: Some(stream), admission, probe, ref disk_task, .. }) =
            self.machines.get(machine)
        {
            let writes_report = self.machines.first(Group::Connected) == Some(machine);
            let (slot, ledger) = (self.machines.slot(machine), self.job.ledger.clone());
            let order = Order {
                admission,
                machine,
                ledger,
                want,
                writes_report,
                slot,
                probe,
                disk_task: disk_task.clone(),
                call: slot.and(self.call),
            };
            turn.effects
                .push(Effect::Send(stream, Directive { order: Some(order.into()), ..self.pulse(turn.now) }));
        }
    }

    /// Answers a report, unless the effects from `first_effect` on have done that.
    pub(super) fn acknowledge(&self, turn: &mut Turn, machine: u32, first_effect: usize) {
        let Some(agent @ &Agent { stream: Some(stream), .. }) = self.machines.get(machine) else { return };
        // To go by the orders that it has just had spares a restart a third of its messages.
        let has_had_orders = matches!(self.job.phase, Phase::Running | Phase::Stopping { .. })
            && turn.now < self.job.phase_since + agent.heartbeat() / 2;
        let is_to_it = |effect: &Effect| matches!(effect, Effect::Send(to, _) if *to == stream);
        if !has_had_orders && !turn.effects.iter().skip(first_effect).any(is_to_it) {
            turn.effects.push(Effect::Send(stream, self.pulse(turn.now)));
        }
    }

    /// With a notice, it puts a line in every agent's log.
    pub(super) fn pulse_all(&self, turn: &mut Turn, notice: Option<&str>) {
        self.send_to_all(turn, None, notice);
    }

    /// A notice that `--notify` passes on.
    pub(super) fn announce(&self, turn: &mut Turn, topic: Topic, notice: &str) {
        self.send_to_all(turn, Some(topic), Some(notice));
    }

    fn send_to_all(&self, turn: &mut Turn, topic: Option<Topic>, notice: Option<&str>) {
        let directive = Directive { notice: notice.map(Into::into), topic, ..self.pulse(turn.now) };
        let streams = self.machines.iter().filter_map(|(_, agent)| agent.stream);
        turn.effects.extend(streams.map(|stream| Effect::Send(stream, directive.clone())));
        notice.into_iter().for_each(|notice| self.job.log(turn, notice.into()));
    }

    /// A directive with no order.
    fn pulse(&self, now: Instant) -> Directive {
        Directive {
            waiting: if self.job.is_gathering() { self.machines.waiting() } else { Waiting::default() },
            stack_request: self.stack_request,
            age: self.clock.age(now),
            host_memory: self
                .job
                .host
                .as_ref()
                .and(self.machines.get(0))
                .and_then(|host| host.readings.footprint()),
            ..Directive::default()
        }
    }
}

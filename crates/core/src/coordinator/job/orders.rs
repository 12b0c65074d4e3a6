//! What the agents are told, as the job stands.

use std::sync::Arc;
use std::time::Instant;

use paceline_model::{Directive, Order, Topic, Waiting, Want};

use super::Job;
use crate::coordinator::agent::Agent;
use crate::coordinator::context::{Context, Effect};
use crate::coordinator::machines::Group;
use crate::coordinator::state::Phase;

const FOR_MEMBERS: &str = "read the cause on another machine; with no token set, one that comes late is told it only once it has been in an attempt";

impl Job {
    pub(super) fn broadcast(&self, ctx: &mut Context) {
        self.machines.iter().for_each(|(machine, _)| self.instruct(ctx, machine));
    }

    /// Tells one machine what is wanted of it now.
    pub(super) fn instruct(&self, ctx: &mut Context, machine: u32) {
        let Some(agent) = self.machines.get(machine) else { return };
        let want = match (&self.state.phase, self.machines.slot(machine)) {
            _ if agent.giving_way => Want::GiveWay,
            (Phase::Abandoned, _) => return,
            (Phase::Finished { .. }, _) => Want::Finish,
            (Phase::Gathering { .. }, _) | (_, None) => Want::Wait,
            (Phase::Running, Some(slot)) => {
                let launch = self.attempt.launch.as_ref().filter(|_| agent.launched);
                launch.and_then(|launch| launch.assignment(slot)).map_or(Want::CarryOn, Want::Start)
            }
            (Phase::Delivering, Some(_)) => Want::CarryOn,
            (Phase::Stopping { cause, saving: true }, _) => Want::Save(cause.clone()),
            (Phase::Stopping { cause, saving: false }, _) => Want::Stop(cause.clone()),
        };
        self.send(ctx, machine, want);
    }

    pub(super) fn send(&self, ctx: &mut Context, machine: u32, want: Want) {
        let Some(agent @ &Agent { stream: Some(stream), .. }) = self.machines.get(machine) else { return };
        let slot = self.machines.slot(machine);
        let mut order = Order {
            admission: agent.admission,
            machine,
            ledger: self.state.ledger.clone(),
            want,
            writes_report: self.machines.first(Group::Connected) == Some(machine),
            slot,
            probe: agent.probe,
            disk_task: agent.disk_task.clone(),
            call: slot.and(self.agreement.call),
            is_delivering: self.state.phase == Phase::Delivering,
            all_serve: self.do_all_serve(),
        };
        if agent.is_guest {
            withhold_text(&mut order);
        }
        let host_node = self.state.host.as_ref().and(self.machines.node_of(0)).map(Into::into);
        let directive = Directive { order: Some(order.into()), host_node, ..self.pulse(ctx.now) };
        ctx.effects.push(Effect::Send(stream, directive));
    }

    fn do_all_serve(&self) -> bool {
        self.state.phase == Phase::Running && self.attempt.serving.len() == self.machines.members().len()
    }

    /// A trainer that dials a server too early would wait for seconds before it tries again.
    pub(super) fn observe_servers(&mut self, ctx: &mut Context, machine: u32) {
        let serves = self.machines.get(machine).is_some_and(|agent| agent.state.serves);
        if serves && self.attempt.serving.insert(machine) && self.do_all_serve() {
            self.broadcast(ctx);
        }
    }

    /// Answers a report, unless the effects from `first_effect` on have done that.
    pub(super) fn acknowledge(&self, ctx: &mut Context, machine: u32, first_effect: usize) {
        let Some(agent @ &Agent { stream: Some(stream), .. }) = self.machines.get(machine) else { return };
        // To go by the orders that it has just had spares a restart a third of its messages.
        let has_had_orders = matches!(self.state.phase, Phase::Running | Phase::Stopping { .. })
            && ctx.now < self.state.phase_since + agent.heartbeat() / 2;
        let is_to_it = |effect: &Effect| matches!(effect, Effect::Send(to, _) if *to == stream);
        if !has_had_orders && !ctx.effects.iter().skip(first_effect).any(is_to_it) {
            ctx.effects.push(Effect::Send(stream, self.pulse(ctx.now)));
        }
    }

    /// With a notice, it puts a line in every agent's log.
    pub(super) fn pulse_all(&self, ctx: &mut Context, notice: Option<&str>) {
        self.send_to_all(ctx, None, notice);
    }

    /// A notice that `--notify` passes on.
    pub(super) fn announce(&self, ctx: &mut Context, topic: Topic, notice: &str) {
        self.send_to_all(ctx, Some(topic), Some(notice));
        self.publish(ctx, topic, notice.lines().next().unwrap_or_default().into());
    }

    fn send_to_all(&self, ctx: &mut Context, topic: Option<Topic>, notice: Option<&str>) {
        let directive = Directive { notice: notice.map(Into::into), topic, ..self.pulse(ctx.now) };
        for (_, agent) in self.machines.iter() {
            let directive = if agent.is_guest { self.pulse(ctx.now) } else { directive.clone() };
            ctx.effects.extend(agent.stream.map(|stream| Effect::Send(stream, directive)));
        }
        notice.into_iter().for_each(|notice| self.state.log(ctx, notice.into()));
    }

    /// A directive with no order.
    fn pulse(&self, now: Instant) -> Directive {
        let host = self.state.host.as_ref().and(self.machines.get(0));
        Directive {
            waiting: if self.state.is_gathering() { self.machines.waiting() } else { Waiting::default() },
            stack_request: self.stack_request.as_ref().map(|request| request.id),
            age: self.clock.age(now),
            stalled_after: self.attempt.stalled_after(&self.watch).filter(|_| self.state.ledger.open),
            host_memory: host.and_then(|host| host.readings.footprint()),
            ..Directive::default()
        }
    }
}

/// Leaves only the text of a check that this machine failed itself.
fn withhold_text(Order { machine, ledger, want, .. }: &mut Order) {
    let ledger = Arc::make_mut(ledger);
    ledger.remarks.clear();
    ledger.findings.clear();
    let stop = if let Want::Save(cause) | Want::Stop(cause) = want { Some(cause) } else { None };
    let last = ledger.verdict.as_mut().and_then(|verdict| verdict.cause.as_mut());
    for failure in ledger.failures.iter_mut().chain(stop).chain(last) {
        if failure.attempt.is_some() || failure.machine != Some(*machine) {
            *failure = failure.without_text().with_hint(FOR_MEMBERS);
        }
    }
}

use std::sync::Arc;

use paceline_model::checkpoint::DiskTask;
use paceline_model::{Assignment, Directive, Ledger, Order, Peer, Topic, Waiting, Want, limits, text};

use super::{Malformed, at_most, duration, line, micros, parsed, required};
use crate::v1;
use crate::v1::order::{self, Empty};

impl From<Directive> for v1::Directive {
    fn from(directive: Directive) -> Self {
        Self {
            order: directive.order.map(|order| (*order).into()),
            waiting_for: directive.waiting.first,
            waiting_count: directive.waiting.count,
            survey: directive.stack_request.unwrap_or(0),
            notice: directive.notice.as_deref().unwrap_or_default().into(),
            topic: directive.topic.map_or("", Topic::name).into(),
            host_memory: directive.host_memory.map(Into::into),
            host_node: directive.host_node.unwrap_or_default(),
            age: micros(directive.age),
            stalled_after: directive.stalled_after.map(micros),
            log_query_id: directive.log_query.as_ref().map_or(0, |query| query.0),
            log_query: directive.log_query.map(|query| query.1.into()),
        }
    }
}

impl TryFrom<v1::Directive> for Directive {
    type Error = Malformed;

    fn try_from(mut directive: v1::Directive) -> Result<Self, Malformed> {
        directive.waiting_for.truncate(limits::WAITING_LISTED);
        let notice = Some(directive.notice).filter(|notice| !notice.is_empty());
        Ok(Self {
            order: directive.order.map(Order::try_from).transpose()?.map(Box::new),
            waiting: Waiting { first: directive.waiting_for, count: directive.waiting_count },
            stack_request: Some(directive.survey).filter(|&id| id != 0),
            notice: notice.map(|notice| text::block(&notice, limits::DETAIL_BYTES).into()),
            topic: Topic::ALL.iter().copied().find(|topic| topic.name() == directive.topic),
            host_memory: directive.host_memory.map(Into::into),
            host_node: text::node_name(&directive.host_node),
            age: duration(directive.age),
            stalled_after: directive.stalled_after.map(duration),
            log_query: directive.log_query.map(|query| Box::new((directive.log_query_id, query.into()))),
        })
    }
}

impl From<Order> for v1::Order {
    fn from(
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
    ) -> Self {
        let want = match want {
            Want::Wait => order::Want::Wait(Empty {}),
            Want::Start(assignment) => order::Want::Start(assignment.into()),
            Want::CarryOn => order::Want::CarryOn(Empty {}),
            Want::Save(cause) => order::Want::Save(cause.into()),
            Want::Stop(cause) => order::Want::Stop(cause.into()),
            Want::Finish => order::Want::Finish(Empty {}),
            Want::Dismiss => order::Want::Dismiss(Empty {}),
            Want::GiveWay => order::Want::GiveWay(Empty {}),
            Want::Refuse(reason) => order::Want::Refuse(reason),
        };
        Self {
            admission,
            machine,
            ledger: Some(Arc::unwrap_or_clone(ledger).into()),
            want: Some(want),
            scribe: writes_report,
            slot,
            probe: probe.map(Into::into),
            duty: disk_task.as_deref().map(Into::into),
            call: call.map(Into::into),
            is_delivering,
            all_serve,
        }
    }
}

impl TryFrom<v1::Order> for Order {
    type Error = Malformed;

    fn try_from(order: v1::Order) -> Result<Self, Malformed> {
        let want = match required(order.want, "order")? {
            order::Want::Wait(_) => Want::Wait,
            order::Want::Start(assignment) => Want::Start(assignment.try_into()?),
            order::Want::CarryOn(_) => Want::CarryOn,
            order::Want::Save(cause) => Want::Save(cause.try_into()?),
            order::Want::Stop(cause) => Want::Stop(cause.try_into()?),
            order::Want::Finish(_) => Want::Finish,
            order::Want::Dismiss(_) => Want::Dismiss,
            order::Want::GiveWay(_) => Want::GiveWay,
            order::Want::Refuse(reason) => Want::Refuse(line(&reason)),
        };
        let ledger = Ledger::try_from(required(order.ledger, "ledger")?)?;
        Ok(Self {
            admission: order.admission,
            machine: order.machine,
            ledger: ledger.into(),
            want,
            writes_report: order.scribe,
            slot: order.slot.map(|slot| at_most(slot, limits::MACHINES, "the slot")).transpose()?,
            probe: order.probe.map(Peer::try_from).transpose()?,
            disk_task: order.duty.map(DiskTask::try_from).transpose()?.map(Arc::new),
            call: order.call.map(Into::into),
            is_delivering: order.is_delivering,
            all_serve: order.all_serve,
        })
    }
}

impl From<Assignment> for v1::Assignment {
    fn from(assignment: Assignment) -> Self {
        Self {
            attempt: assignment.attempt,
            slot: assignment.slot,
            machines: assignment.machines,
            first_rank: assignment.first_rank,
            world_size: assignment.world_size,
            role_first_rank: assignment.role_first_rank,
            role_size: assignment.role_size,
            max_restarts: assignment.max_restarts,
            address: assignment.address.to_string(),
            store: assignment.store.to_string(),
            roster: assignment.roster.iter().map(ToString::to_string).collect(),
            resume_path: assignment.resume_path,
        }
    }
}

impl TryFrom<v1::Assignment> for Assignment {
    type Error = Malformed;

    fn try_from(assignment: v1::Assignment) -> Result<Self, Malformed> {
        let machines = at_most(assignment.machines, limits::MACHINES, "the number of machines")?;
        let last = required(machines.checked_sub(1), "number of machines")?;
        let world_size = at_most(assignment.world_size, machines * limits::PROCESSES, "the world size")?;
        if ![0, machines as usize].contains(&assignment.roster.len()) {
            return Err(Malformed::Field("roster"));
        }
        Ok(Self {
            attempt: assignment.attempt,
            slot: at_most(assignment.slot, last, "the slot")?,
            machines,
            first_rank: at_most(assignment.first_rank, world_size, "the first rank")?,
            world_size,
            role_first_rank: at_most(assignment.role_first_rank, world_size, "the first rank of the role")?,
            role_size: assignment.role_size,
            max_restarts: assignment.max_restarts,
            address: parsed(&assignment.address, "address")?,
            store: parsed(&assignment.store, "store address")?,
            roster: assignment.roster.iter().map(|peer| parsed(peer, "roster")).collect::<Result<_, _>>()?,
            resume_path: assignment.resume_path,
        })
    }
}

impl From<Peer> for v1::Peer {
    fn from(Peer { machine, address }: Peer) -> Self {
        Self { machine, address: address.to_string() }
    }
}

impl TryFrom<v1::Peer> for Peer {
    type Error = Malformed;

    fn try_from(peer: v1::Peer) -> Result<Self, Malformed> {
        Ok(Self { machine: peer.machine, address: parsed(&peer.address, "peer's address")? })
    }
}

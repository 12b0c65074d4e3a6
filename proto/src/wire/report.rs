use paceline_model::Sizes;
use paceline_model::checkpoint::{self, Inventory};
use paceline_model::facts::Reads;
use paceline_model::{
    Failure, HangTimeout, Hello, Peer, Policy, Probed, Report, Shape, Size, Stage, State, limits, text,
};

use super::{Malformed, PROTOCOL, RELEASE, at_most, duration, line, micros, name, required, saving};
use crate::v1;

const SETTINGS: usize = 32;

impl From<Stage> for v1::Stage {
    fn from(stage: Stage) -> Self {
        match stage {
            Stage::Preparing => Self::Preparing,
            Stage::Ready => Self::Ready,
            Stage::Training => Self::Training,
            Stage::Serving => Self::Serving,
            Stage::Done => Self::Done,
            Stage::Stopping => Self::Stopping,
            Stage::Finished => Self::Finished,
        }
    }
}

/// Decisions rest on it, so a new one needs a new protocol number.
fn stage(wanted: v1::Stage) -> Result<Stage, Malformed> {
    use Stage::*;
    let stages = [Preparing, Ready, Training, Serving, Done, Stopping, Finished];
    required(stages.into_iter().find(|stage| v1::Stage::from(*stage) == wanted), "Stage")
}

impl From<Report> for v1::Report {
    fn from(Report { hello, state, readings, stacks, excerpt }: Report) -> Self {
        Self {
            hello: hello.map(|hello| (*hello).into()),
            state: Some(v1::State {
                stage: v1::Stage::from(state.stage).into(),
                attempt: state.attempt,
                succeeded: state.succeeded,
                save_killed: state.save_killed,
                repeats_batches: state.repeats_batches,
                listens: state.listens,
                answer: state.answer.map(Into::into),
                can_deliver: state.can_deliver,
                serves: state.serves,
                reads: state.reads as u32,
                sizes: state.sizes.map(|Sizes { least, multiple }| v1::Sizes { least, multiple }),
                leaving: state.leaving,
                cause: state.cause.map(Into::into),
                ready_for: state.ready_for,
                unfit: state.unfit.map(|unfit| (*unfit).into()),
                needs_slot: state.needs_slot,
                slot: state.slot,
                probed: state.probed.as_ref().map(|probed| probed.peer.into()),
                probe_error: state.probed.and_then(|probed| probed.error),
                inventory: state.inventory.as_deref().map(Into::into),
                resumes: state.resumes.into_iter().flatten().map(Into::into).collect(),
            }),
            vitals: Some(readings.into()),
            stacks: stacks.map(Into::into),
            log_query_id: excerpt.as_ref().map_or(0, |excerpt| excerpt.0),
            excerpt: excerpt.map(|excerpt| excerpt.1.into()),
        }
    }
}

impl TryFrom<v1::Report> for Report {
    type Error = Malformed;

    fn try_from(report: v1::Report) -> Result<Self, Malformed> {
        // The hello goes first, so that another protocol is named as such.
        let hello = report.hello.map(Hello::try_from).transpose()?.map(Box::new);
        let state = required(report.state, "state")?;
        Ok(Self {
            hello,
            state: State {
                stage: stage(state.stage())?,
                attempt: state.attempt,
                succeeded: state.succeeded,
                save_killed: state.save_killed,
                repeats_batches: state.repeats_batches,
                listens: state.listens,
                answer: state.answer.map(Into::into),
                can_deliver: state.can_deliver,
                serves: state.serves,
                reads: [Reads::OwnPart, Reads::AnyPart, Reads::WhatIsThere]
                    .into_iter()
                    .find(|it| *it as u32 == state.reads)
                    .unwrap_or_default(),
                sizes: state.sizes.map(|v1::Sizes { least, multiple }| Sizes { least, multiple }),
                leaving: state.leaving,
                cause: state.cause.map(Failure::try_from).transpose()?,
                ready_for: state.ready_for,
                unfit: state.unfit.map(Failure::try_from).transpose()?.map(Box::new),
                needs_slot: state.needs_slot,
                slot: state.slot,
                probed: state
                    .probed
                    .map(Peer::try_from)
                    .transpose()?
                    .map(|peer| Probed { peer, error: state.probe_error.as_deref().map(line) }),
                inventory: state.inventory.map(Inventory::try_from).transpose()?.map(Into::into),
                resumes: checkpoint::extremes(&[], state.resumes.into_iter().map(Into::into)),
            },
            readings: required(report.vitals, "vitals")?.try_into()?,
            stacks: report.stacks.map(Into::into),
            excerpt: report.excerpt.map(|excerpt| Box::new((report.log_query_id, excerpt.into()))),
        })
    }
}

impl From<Hello> for v1::Hello {
    fn from(hello: Hello) -> Self {
        let (shape, policy) = (hello.shape, hello.policy);
        Self {
            protocol: PROTOCOL,
            release: RELEASE.into(),
            job: hello.job,
            machine: hello.machine,
            incarnation: hello.incarnation,
            admission: hello.admission,
            role: hello.role,
            trainers: hello.trainers,
            lost_after: micros(hello.lost_after),
            shape: Some(v1::Shape {
                machines: shape.size.most,
                least_machines: Some(shape.size.least),
                step: Some(shape.size.step),
                spares: shape.size.spares,
                needs_roster: shape.needs_roster,
                terms: shape.settings.into_iter().collect(),
            }),
            policy: Some(v1::Policy {
                max_restarts: policy.max_restarts,
                refill_after: micros(policy.refill_after),
                join_timeout: micros(policy.join_timeout),
                return_timeout: policy.return_timeout.map(micros),
                hang_timeout: match policy.hang_timeout {
                    HangTimeout::After(timeout) => Some(micros(timeout)),
                    HangTimeout::Off | HangTimeout::Auto => None,
                },
                learns_hang_timeout: policy.hang_timeout == HangTimeout::Auto,
                replaces_stragglers: policy.replaces_stragglers,
                asks_for_copies: policy.asks_for_copies,
                save_every: saving::save_every_to_wire(policy.save_every),
                startup_timeout: micros(policy.startup_timeout),
                last_call: micros(policy.last_call),
                set_aside_after: policy.set_aside_after,
            }),
            ledger: Some(hello.ledger.into()),
            host_memory: hello.host_memory.map(Into::into),
            node: hello.node.unwrap_or_default(),
            host_node: hello.host_node.unwrap_or_default(),
            age: micros(hello.age),
            silence: micros(hello.silence),
        }
    }
}

impl TryFrom<v1::Hello> for Hello {
    type Error = Malformed;

    fn try_from(hello: v1::Hello) -> Result<Self, Malformed> {
        if hello.protocol != PROTOCOL {
            return Err(Malformed::Protocol { protocol: hello.protocol, release: name(&hello.release) });
        }
        required(text::check_job_name(&hello.job).ok(), "job name")?;
        let (shape, policy) = (required(hello.shape, "shape")?, required(hello.policy, "policy")?);
        let size = Size {
            least: shape.least_machines.unwrap_or(shape.machines),
            most: shape.machines,
            step: shape.step.unwrap_or(1),
            spares: shape.spares,
        };
        required(size.fit(size.most), "number of machines")?;
        let last = at_most(size.pods(), limits::MACHINES, "the number of machines")? - 1;
        if shape.terms.len() > SETTINGS {
            return Err(Malformed::Field("shape"));
        }
        Ok(Self {
            job: hello.job,
            machine: hello.machine.map(|id| at_most(id, last, "the machine id")).transpose()?,
            incarnation: hello.incarnation,
            admission: hello.admission,
            role: hello.role,
            trainers: at_most(hello.trainers, limits::PROCESSES, "the number of trainers")?,
            lost_after: duration(hello.lost_after).max(limits::MIN_LOST_AFTER),
            shape: Shape {
                size,
                needs_roster: shape.needs_roster,
                settings: shape.terms.iter().map(|(key, value)| (name(key), line(value))).collect(),
            },
            policy: Policy {
                max_restarts: policy.max_restarts,
                refill_after: duration(policy.refill_after),
                join_timeout: duration(policy.join_timeout),
                return_timeout: policy.return_timeout.map(duration),
                hang_timeout: match policy.hang_timeout {
                    Some(timeout) => HangTimeout::After(duration(timeout)),
                    None if policy.learns_hang_timeout => HangTimeout::Auto,
                    None => HangTimeout::Off,
                },
                replaces_stragglers: policy.replaces_stragglers,
                asks_for_copies: policy.asks_for_copies,
                save_every: saving::save_every(policy.save_every),
                startup_timeout: duration(policy.startup_timeout),
                last_call: duration(policy.last_call),
                set_aside_after: policy.set_aside_after,
            },
            ledger: required(hello.ledger, "ledger")?.try_into()?,
            host_memory: hello.host_memory.map(Into::into),
            node: text::node_name(&hello.node),
            host_node: text::node_name(&hello.host_node),
            age: duration(hello.age),
            silence: duration(hello.silence),
        })
    }
}

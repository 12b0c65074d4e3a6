//! From an assignment to processes, or to the variables of `agent env`.

use std::net::Ipv4Addr;

use paceline_core::lifecycle::Event;
use paceline_model::{Assignment, Failure, FailureKind, RunId, text};
use paceline_plan::export::Export;
use paceline_plan::identity::Meeting;
use paceline_plan::launch::Launch;
use paceline_plan::process::{Plan, Role};

use super::driver::Driver;
use crate::dry_run::likely_assignment;
use crate::host::network;

impl Driver<'_> {
    fn plan_for(&self, assignment: &Assignment) -> Plan {
        let config = &self.config;
        let interface =
            network::interface_of(assignment.address, &network::addresses()).map(|interface| interface.name);
        let launch = Launch {
            assignment,
            job: &config.identity.job,
            interface: interface.as_deref(),
            folder: config.export.as_ref().map_or(self.supervisor.folder(), |export| &export.folder),
            stage_dir: &self.preparation.stage_dir,
            graph: self.preparation.graph.as_deref(),
            tpu: self.preparation.tpu.as_ref(),
        };
        config.plan(&launch)
    }

    /// Parks interpreters for a guessed slot. Whatever tells slots apart can be handed over later.
    pub(super) fn stand_by(&mut self) {
        if !self.has_started && !self.config.warm.is_empty() {
            // A host learns its address only from an assignment.
            let usual = || {
                network::addresses()
                    .into_iter()
                    .map(|(_, own)| own)
                    .find(|own| own.is_ipv4() && !own.is_loopback())
            };
            let is_local =
                matches!(self.config.identity.meeting, Meeting::Host(address) if address.ip().is_loopback());
            let address =
                self.address.or_else(|| usual().filter(|_| !is_local)).unwrap_or(Ipv4Addr::LOCALHOST.into());
            let plan = self.plan_for(&likely_assignment(&self.config, Some(address)));
            self.supervisor.warm_up(&plan);
        }
    }

    pub(super) fn start(&mut self, assignment: &Assignment) {
        (self.mend_socket)();
        let (config, plan) = (self.config.clone(), self.plan_for(assignment));
        let machine = self.lifecycle.hello().machine.unwrap_or(assignment.slot);
        if !std::mem::replace(&mut self.has_started, true) {
            plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        let Assignment { attempt, slot, machines, address, .. } = assignment;
        match &config.export {
            Some(export) => self.export(export, &plan, assignment),
            None if machine != *slot => tracing::info!(
                "attempt {attempt} starts on machine {machine}, in slot {slot} of {machines}, at {address}: {}",
                roles(&plan)
            ),
            None => tracing::info!(
                "attempt {attempt} starts on machine {slot} of {machines}, at {address}: {}",
                roles(&plan)
            ),
        }
        let (nothing, run) = (Plan::default(), self.lifecycle.hello().ledger.run.unwrap_or(RunId(0)));
        let to_run = if config.export.is_some() { &nothing } else { &plan };
        self.supervisor.start(to_run, *attempt, machine, run);
        self.plan = plan;
        self.evidence.iter_mut().for_each(|evidence| evidence.attempt_started(*attempt));
    }

    fn export(
        &mut self,
        export: &Export,
        plan: &Plan,
        Assignment { attempt, slot, machines, .. }: &Assignment,
    ) {
        let folder = export.folder.display();
        match crate::export::write(export, plan) {
            Ok(_) if export.stays => tracing::info!(
                "wrote the variables of machine {slot} of {machines} to {folder}, as attempt {attempt}"
            ),
            Ok(text) => self.exported = Some(text),
            Err(error) => {
                let cause = Failure::new(
                    FailureKind::Check,
                    Some(*slot),
                    format!("cannot write to {folder}: {error}"),
                );
                self.events.push_back(Event::Failed(cause));
            }
        }
    }
}

/// "server ranks 2 and 3; trainer rank 1".
fn roles(plan: &Plan) -> String {
    let roles = plan.processes.chunk_by(|a, b| a.role == b.role).map(|group| {
        let ranks: Vec<u32> = group.iter().map(|process| process.rank).collect();
        let role = group.first().map_or(Role::Trainer, |process| process.role).name();
        format!("{role} {}", text::numbered("rank", &ranks, ranks.len()))
    });
    roles.collect::<Vec<_>>().join("; ")
}

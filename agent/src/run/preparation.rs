//! Carries out the steps before an attempt, and plans the attempt with what they found.

use std::cell::RefCell;
use std::future::ready;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use futures_util::FutureExt;
use paceline_core::lifecycle::{Command, Event, Step};
use paceline_model::{Assignment, Failure, FailureKind, Fetched, Occasion};
use paceline_plan::config::Config;
use paceline_plan::identity::Meeting;
use paceline_plan::launch::{Launch, Partition};
use paceline_plan::process::{Plan, Variables};
use paceline_plan::tpu_api::Node;
use paceline_process::host::network;
use paceline_process::monitor::Monitors;
use paceline_process::supervisor::Supervisor;
use paceline_store::bucket::{Fetching, Source};
use paceline_store::tpu;

use super::executor::Pending;
use crate::checks::Checks;
use crate::dry_run::likely_assignment;

#[derive(Default)]
struct Found {
    /// The name of DGL's graph.
    graph: Option<String>,
    tpu: Option<Node>,
}

pub(super) struct Preparation {
    config: Rc<Config>,
    stage_dir: PathBuf,
    fetching: Weak<Fetching>,
    found: Rc<RefCell<Found>>,
}

fn skipped() -> Pending {
    ready(Event::Prepared(None)).boxed_local()
}

impl Preparation {
    pub(super) fn new(config: Rc<Config>, state_dir: &Path) -> Self {
        Self { stage_dir: config.stage_dir(state_dir), config, fetching: Weak::new(), found: Rc::default() }
    }

    /// `None` for a command, whose end the supervisor tells. Dropping the future calls the step off.
    pub(super) fn begin(
        &mut self,
        step: Step,
        machine: Option<u32>,
        supervisor: &mut Supervisor,
        monitors: &Monitors,
    ) -> Option<Pending> {
        Some(match step {
            Step::Fetch { stages, part } => self.fetch(stages, part),
            Step::Checks { slot } => self.check(slot),
            Step::AwaitTpu => self.await_tpu(),
            Step::Gpus { patience } if self.config.workload.host.gpus.has_nvidia_smi => monitors
                .collect(Occasion::Restart(patience), supervisor.scene())
                .map(|_| Event::Prepared(None))
                .boxed_local(),
            Step::Gpus { .. } => skipped(),
            Step::Command { command, attempt } => {
                let (text, timeout) = match command {
                    Command::Setup => (&self.config.setup, None),
                    Command::BeforeRestart => (&self.config.before_restart, None),
                    Command::Check => (&self.config.check, Some(self.config.check_timeout)),
                };
                let Some(text) = text else { return Some(skipped()) };
                supervisor.run_command(command.option(), text, self.variables(machine, attempt), timeout);
                return None;
            }
        })
    }

    fn variables(&self, machine: Option<u32>, attempt: u32) -> Variables {
        let mut variables = Variables::default();
        variables
            .set("NUM_MACHINES", self.config.identity.size.most)
            .set("PACELINE_ATTEMPT", attempt)
            .set("PYTHONUNBUFFERED", 1);
        if let Some(machine) = machine {
            variables.set("MACHINE_ID", machine);
        }
        if let Some(url) = self.config.needs.partition.as_ref().and_then(Partition::url) {
            variables.set("DGL_CONF_PATH", url.copy_in(&self.stage_dir).display());
        }
        variables
    }

    fn fetch(&mut self, with_stages: bool, part: Option<u32>) -> Pending {
        let (buckets, machines) = (&self.config.buckets, self.config.identity.size.most);
        let stages = buckets
            .stages
            .iter()
            .filter(|_| with_stages)
            .cloned()
            .map(|(url, folder)| Source::Prefix { url, folder });
        let url = self.config.needs.partition.as_ref().and_then(Partition::url).cloned();
        let partition =
            url.map(|url| Source::Partition { url, stage_dir: self.stage_dir.clone(), machines, part });
        let sources = Vec::from_iter(stages.chain(partition));
        if sources.is_empty() {
            return skipped();
        }
        let (fetching, outcome) = Fetching::begin(buckets, sources);
        let fetching = Rc::new(fetching);
        self.fetching = Rc::downgrade(&fetching);
        let end = move |outcome: Result<(), Box<_>>| {
            drop(fetching);
            Event::Prepared(outcome.err().map(|failure| *failure))
        };
        outcome.map(end).boxed_local()
    }

    pub(super) fn fetched(&self) -> Option<Fetched> {
        self.fetching.upgrade().map(|fetching| fetching.progress())
    }

    fn check(&self, slot: Option<u32>) -> Pending {
        let (checks, found) = (Checks::new(&self.config, Some(&self.stage_dir), slot), self.found.clone());
        let check = async move {
            let checked = match tokio::task::spawn_blocking(move || checks.run()).await {
                Ok(checked) => checked,
                Err(error) => {
                    return Event::Prepared(Some(Failure::new(FailureKind::Check, None, error.to_string())));
                }
            };
            checked.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            found.borrow_mut().graph = checked.graph;
            Event::Prepared(checked.failure)
        };
        check.boxed_local()
    }

    fn await_tpu(&self) -> Pending {
        let (Some(lookup), found) = (self.config.needs.tpu.clone(), self.found.clone()) else {
            return skipped();
        };
        let ask = async move {
            let answer = tpu::await_ready(&lookup).await.map(|node| found.borrow_mut().tpu = Some(node));
            Event::Prepared(answer.err().map(|failure| *failure))
        };
        ask.boxed_local()
    }

    /// `folder` is for the generated files.
    pub(super) fn plan(&self, assignment: &Assignment, folder: &Path) -> Plan {
        let (found, interface) =
            (self.found.borrow(), network::interface_of(assignment.address, &network::addresses()));
        self.config.plan(&Launch {
            assignment,
            job: &self.config.identity.job,
            interface: interface.as_ref().map(|interface| &*interface.name),
            folder,
            stage_dir: &self.stage_dir,
            graph: found.graph.as_deref(),
            tpu: found.tpu.as_ref(),
        })
    }

    /// For a machine with no slot yet. Whatever tells slots apart can be handed to a parked interpreter later.
    pub(super) fn guess_plan(&self, address: Option<IpAddr>, folder: &Path) -> Plan {
        // A host learns its address only from an assignment.
        let is_local =
            matches!(self.config.identity.meeting, Meeting::Host(address) if address.ip().is_loopback());
        let is_usual = |own: &IpAddr| own.is_ipv4() && !own.is_loopback() && !is_local;
        let usual = || network::addresses().into_iter().map(|(_, own)| own).find(is_usual);
        let address = address.or_else(usual).unwrap_or(Ipv4Addr::LOCALHOST.into());
        self.plan(&likely_assignment(&self.config, Some(address)), folder)
    }
}

//! The steps before an attempt: a user's command, the checks, and the TPU's API.

use std::collections::VecDeque;
use std::rc::Rc;

use paceline_proto::{Failure, Hello};
use tokio::task::JoinSet;

use crate::checks::{Checked, Checks};
use crate::config::Config;
use crate::framework::Variables;
use crate::lifecycle::Event;
use crate::supervisor::Supervisor;
use crate::tpu::{Lookup, Node};

enum Step {
    Command { option: &'static str, command: String, variables: Variables },
    Checks,
    Tpu(Box<Lookup>),
}

pub(super) enum Outcome {
    Checked(Checked),
    Tpu(Result<Node, Box<Failure>>),
}

pub(super) struct Preparation {
    config: Rc<Config>,
    steps: VecDeque<Step>,
    running: JoinSet<Outcome>,
    /// The name of DGL's graph.
    pub graph: Option<String>,
    pub tpu: Option<Node>,
}

impl Preparation {
    pub(super) fn new(config: Rc<Config>) -> Self {
        Self { config, steps: VecDeque::new(), running: JoinSet::new(), graph: None, tpu: None }
    }

    /// Lines up the steps for the first attempt, or for a restart as `attempt`.
    pub(super) fn plan(&mut self, hello: &Hello, restart: Option<u32>) {
        let mut variables = Variables::default();
        variables
            .set("NUM_MACHINES", hello.shape.machines)
            .set("PACELINE_ATTEMPT", restart.unwrap_or(0))
            .set("PYTHONUNBUFFERED", 1);
        if let Some(machine) = hello.machine {
            variables.set("MACHINE_ID", machine);
        }
        let (option, command) = if restart.is_some() {
            ("before-restart", &self.config.before_restart)
        } else {
            ("setup", &self.config.setup)
        };
        let steps = [
            command.clone().map(|command| Step::Command { option, command, variables }),
            restart.is_none().then_some(Step::Checks),
            self.config.framework.needs().tpu.map(|lookup| Step::Tpu(lookup.into())),
        ];
        self.steps = steps.into_iter().flatten().collect();
    }

    /// Begins the next step, which ends in [`Event::Prepared`]. False if none is left.
    pub(super) fn advance(&mut self, supervisor: &mut Supervisor) -> bool {
        match self.steps.pop_front() {
            Some(Step::Command { option, command, variables }) => {
                supervisor.run_command(option, &command, variables)
            }
            Some(Step::Checks) => {
                let checks = Checks::new(&self.config);
                self.running.spawn_blocking(move || Outcome::Checked(checks.run()));
            }
            Some(Step::Tpu(lookup)) => {
                _ = self.running.spawn(async move { Outcome::Tpu(lookup.await_ready().await) })
            }
            None => return false,
        }
        true
    }

    pub(super) fn abandon(&mut self) {
        self.steps.clear();
        self.running = JoinSet::new();
    }

    /// The end of a step that runs in the background, if one does.
    pub(super) async fn step_ended(&mut self) -> Option<Event> {
        Some(Event::Prepared(match self.running.join_next().await?.ok()? {
            Outcome::Checked(Checked { failure, warnings, graph }) => {
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                self.graph = graph;
                failure
            }
            Outcome::Tpu(answer) => answer.map(|node| self.tpu = Some(node)).err().map(|failure| *failure),
        }))
    }
}

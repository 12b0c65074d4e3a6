//! The steps before an attempt: fetching, a user's command, the checks, and the TPU's API.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use paceline_proto::{Failure, Fetched, Hello};
use tokio::task::JoinSet;

use crate::bucket::{Fetching, Source};
use crate::checks::{Checked, Checks};
use crate::config::Config;
use crate::framework::{Partition, Variables};
use crate::lifecycle::Event;
use crate::supervisor::Supervisor;
use crate::tpu::{Lookup, Node};

enum Step {
    Fetch(Vec<Source>),
    Command { option: &'static str, command: String, variables: Variables },
    Checks,
    Tpu(Box<Lookup>),
}

pub(super) enum Outcome {
    Fetched(Result<(), Box<Failure>>),
    Checked(Checked),
    Tpu(Result<Node, Box<Failure>>),
}

pub(super) struct Preparation {
    config: Rc<Config>,
    steps: VecDeque<Step>,
    running: JoinSet<Outcome>,
    fetching: Option<Fetching>,
    pub stage_dir: PathBuf,
    /// The name of DGL's graph.
    pub graph: Option<String>,
    pub tpu: Option<Node>,
}

impl Preparation {
    pub(super) fn new(config: Rc<Config>, state_dir: &Path) -> Self {
        Self {
            stage_dir: config.stage_dir(state_dir),
            fetching: None,
            config,
            steps: VecDeque::new(),
            running: JoinSet::new(),
            graph: None,
            tpu: None,
        }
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
        let stages = self.config.buckets.stages.iter().cloned();
        let mut sources = Vec::from_iter(stages.map(|(url, folder)| Source::Prefix { url, folder }));
        if let Some(Partition::Remote(url)) = self.config.framework.needs().partition {
            variables.set("DGL_CONF_PATH", url.copy_in(&self.stage_dir).display());
            let (stage_dir, machines) = (self.stage_dir.clone(), hello.shape.machines);
            sources.push(Source::Partition { url, stage_dir, machines, part: hello.machine });
        }
        let (option, command) = if restart.is_some() {
            ("before-restart", &self.config.before_restart)
        } else {
            ("setup", &self.config.setup)
        };
        let steps = [
            (restart.is_none() && !sources.is_empty()).then_some(Step::Fetch(sources)),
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
            Some(Step::Fetch(sources)) => {
                let (fetching, outcome) = Fetching::begin(&self.config.buckets, sources);
                self.fetching = Some(fetching);
                self.running.spawn(async move { Outcome::Fetched(outcome.await) });
            }
            Some(Step::Checks) => {
                let checks = Checks::new(&self.config, Some(&self.stage_dir));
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
        (self.running, self.fetching) = (JoinSet::new(), None);
    }

    pub(super) fn fetched(&self) -> Option<Fetched> {
        self.fetching.as_ref().map(Fetching::progress)
    }

    /// The end of a step that runs in the background, if one does.
    pub(super) async fn step_ended(&mut self) -> Option<Event> {
        Some(Event::Prepared(match self.running.join_next().await?.ok()? {
            Outcome::Fetched(outcome) => {
                self.fetching = None;
                outcome.err().map(|failure| *failure)
            }
            Outcome::Checked(Checked { failure, warnings, graph }) => {
                warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                self.graph = graph;
                failure
            }
            Outcome::Tpu(answer) => answer.map(|node| self.tpu = Some(node)).err().map(|failure| *failure),
        }))
    }
}

//! The steps before an attempt: fetching, a user's command, the checks, and the TPU's API.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use paceline_core::lifecycle::{Event, Preparing};
use paceline_model::{Failure, Fetched, Hello};
use paceline_plan::config::Config;
use paceline_plan::launch::Partition;
use paceline_plan::location::Location;
use paceline_plan::process::Variables;
use paceline_plan::tpu_api::{Lookup, Node};
use paceline_store::bucket::{Fetching, Source};
use tokio::task::JoinSet;

use crate::checks::{Checked, Checks};
use crate::supervisor::Supervisor;

enum Step {
    Fetch(Vec<Source>),
    Command { option: &'static str, command: String, variables: Variables, timeout: Option<Duration> },
    Checks { slot: Option<u32> },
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

    /// Lines up the steps.
    pub(super) fn plan(&mut self, hello: &Hello, what: Preparing) {
        let (config, needs) = (&self.config, self.config.needs.clone());
        let attempt = if let Preparing::Restart { attempt, .. } = what { attempt } else { 0 };
        let mut variables = Variables::default();
        variables
            .set("NUM_MACHINES", hello.shape.size.most)
            .set("PACELINE_ATTEMPT", attempt)
            .set("PYTHONUNBUFFERED", 1);
        if let Some(machine) = hello.machine {
            variables.set("MACHINE_ID", machine);
        }
        let url = if let Some(Partition::Remote(url)) = needs.partition { Some(url) } else { None };
        if let Some(url) = &url {
            variables.set("DGL_CONF_PATH", url.copy_in(&self.stage_dir).display());
        }
        let fetch = |stages: &[(Location, PathBuf)], part| {
            let (stage_dir, machines) = (self.stage_dir.clone(), hello.shape.size.most);
            let partition = url.clone().map(|url| Source::Partition { url, stage_dir, machines, part });
            let stages = stages.iter().cloned().map(|(url, folder)| Source::Prefix { url, folder });
            Some(Vec::from_iter(stages.chain(partition)))
                .filter(|sources| !sources.is_empty())
                .map(Step::Fetch)
        };
        let run = |option, command: &Option<String>, timeout| {
            command.clone().map(|command| Step::Command {
                option,
                command,
                variables: variables.clone(),
                timeout,
            })
        };
        let check = || run("check", &config.check, Some(config.check_timeout));
        let tpu = needs.tpu.map(|lookup| Step::Tpu(lookup.into()));
        let steps = match what {
            Preparing::Pod => {
                // With spares, any machine may get any slot.
                let slot = hello.machine.filter(|_| hello.shape.size.spares == 0);
                let setup = run("setup", &config.setup, None);
                vec![fetch(&config.buckets.stages, slot), setup, Some(Step::Checks { slot }), check(), tpu]
            }
            Preparing::Restart { is_blamed, .. } => {
                vec![run("before-restart", &config.before_restart, None), check().filter(|_| is_blamed), tpu]
            }
            Preparing::Slot(slot) => vec![fetch(&[], Some(slot)), Some(Step::Checks { slot: Some(slot) })],
        };
        self.steps = steps.into_iter().flatten().collect();
    }

    /// Begins the next step, which ends in [`Event::Prepared`]. False if none is left.
    pub(super) fn advance(&mut self, supervisor: &mut Supervisor) -> bool {
        match self.steps.pop_front() {
            Some(Step::Command { option, command, variables, timeout }) => {
                supervisor.run_command(option, &command, variables, timeout)
            }
            Some(Step::Fetch(sources)) => {
                let (fetching, outcome) = Fetching::begin(&self.config.buckets, sources);
                self.fetching = Some(fetching);
                self.running.spawn(async move { Outcome::Fetched(outcome.await) });
            }
            Some(Step::Checks { slot }) => {
                let checks = Checks::new(&self.config, Some(&self.stage_dir), slot);
                self.running.spawn_blocking(move || Outcome::Checked(checks.run()));
            }
            Some(Step::Tpu(lookup)) => {
                _ = self
                    .running
                    .spawn(async move { Outcome::Tpu(paceline_store::tpu::await_ready(&lookup).await) })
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

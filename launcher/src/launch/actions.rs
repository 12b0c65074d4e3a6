//! Carries out `up`, `down`, `reload` and `print`.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::ArgMatches;
use paceline_model::exit_code;
use paceline_plan::options::TOKEN_VARIABLE;
use paceline_plan::parse;
use paceline_plan::settings::{Env, Reader};
use paceline_support::console;

use super::cli::{
    self, DECODER_CELL, FOLLOW, NAME, RESTRICTED, RUN_AS_USER, TENSORBOARD_CELL, TRAINER_CELL, WAIT,
};
use super::plan::{self, Inputs, Plan};
use super::{Target, targets};
use crate::cluster::{self, Cluster, Destination, Maker, Watched};
use crate::inject;
use crate::manifest::{Manifest, Object};

const SHORTEST_PULL: Duration = Duration::from_secs(600);

struct Launch {
    name: String,
    plan: Plan,
    /// One for each part of the plan.
    destinations: Vec<Destination>,
    follows: bool,
    wait: Duration,
}

pub(crate) fn run(action: &str, flags: &ArgMatches, env: &Env) -> Result<ExitCode, String> {
    let launch = Launch::read(action, flags, env)?;
    launch.plan.notes.iter().for_each(|note| console::note(note));
    if action == "print" {
        return launch.print();
    }
    // A wrong context is a wrong setting, and is found before anything is built.
    launch.destinations.iter().try_for_each(|destination| destination.context().map(drop))?;
    let act = async { launch.fitted_to_namespace(action, flags, env).await?.act(action, env).await };
    Ok(console::try_block_on(exit_code::FAILURE, act))
}

fn new_token(env: &Env) -> Result<String, String> {
    env.get(TOKEN_VARIABLE).map_or_else(inject::token::random, |token| Ok(token.into()))
}

impl Launch {
    fn read(action: &str, flags: &ArgMatches, env: &Env) -> Result<Self, String> {
        let mut reader = Reader::new(flags, env);
        let mut file =
            inject::cli::read_file_name(&mut reader).map(|path| Manifest::load(&path)).transpose()?;
        let (given, has_file) = (reader.get(NAME, plan::parse_name), file.is_some());
        let mut objects = file.as_mut().map(Manifest::objects).unwrap_or_default();
        let mut workload = objects.iter_mut().find(|object| inject::is_workload(object));
        if let (Some(name), Some(workload)) = (&given, &mut workload) {
            match workload.delete("metadata.generateName") {
                _ if workload.name() == name => {}
                Some(_) if workload.name().is_empty() => workload.set("metadata.name", &**name),
                _ => reader.mistake(format!(
                    "--name is {name}, but the manifest has {}; rename it there, or use generateName",
                    workload.title()
                )),
            }
        }
        let stem = workload.map(|workload| workload.stem().to_owned());
        if has_file && stem.is_none() {
            reader.mistake(
                "the manifest has no Job, or other workload that starts at once and that `inject` takes",
            );
        } else if !has_file && !reader.has(NAME) {
            reader.mistake("the job has no name: set --name");
        }
        let name = given.or(stem).unwrap_or_default();

        let mut destination = Destination::read(&mut reader);
        for named in
            objects.iter().map(|object| object.text("metadata.namespace")).filter(|name| !name.is_empty())
        {
            // One namespace holds a job, so that `down` knows where to look.
            let chosen = destination.namespace.get_or_insert_with(|| named.into());
            if chosen != named {
                reader.mistake(format!("the manifest has the namespace {named}, but the job is in {chosen}"));
            }
        }
        let plan = match action {
            "down" => {
                let targets = cli::named_targets(flags).unwrap_or(Target::ALL.into());
                Plan {
                    parts: targets.into_iter().map(|target| (target, Vec::new())).collect(),
                    ..Plan::default()
                }
            }
            _ => {
                let token = (action != "print").then(|| new_token(env)).transpose()?;
                plan::read(&mut reader, flags, Inputs { name: &name, file, token, now: SystemTime::now() })
            }
        };
        let cell = |(target, _): &(Target, _)| {
            let cell = match target {
                Target::Trainer => TRAINER_CELL,
                Target::Decoder => DECODER_CELL,
                Target::Tensorboard => TENSORBOARD_CELL,
            };
            destination.narrowed(reader.sourced(cell, |text| Ok(text.to_owned())))
        };
        let destinations = plan.parts.iter().map(cell).collect();
        let (follows, wait) = (reader.value(FOLLOW, parse::switch), reader.value(WAIT, parse::duration));
        reader.finish().map(|()| Self { name, plan, destinations, follows, wait })
    }

    /// It prints no token: Kubernetes makes one up, as for `inject`.
    fn print(self) -> Result<ExitCode, String> {
        let mut texts = Vec::new();
        for ((target, mut objects), destination) in self.plan.parts.into_iter().zip(&self.destinations) {
            for object in objects.iter_mut().filter(|object| object.kind() != "Namespace") {
                destination.namespace.iter().for_each(|name| object.set("metadata.namespace", &**name));
            }
            let context = destination.chosen_context()?.map(|name| format!(", for the context {name}"));
            texts.push(format!(
                "# The {}{}\n{}",
                target.name(),
                context.unwrap_or_default(),
                Manifest::of(objects).render()
            ));
        }
        Ok(console::print(&texts.join("---\n")))
    }

    /// Plans again if a namespace would refuse pods that are not restricted.
    async fn fitted_to_namespace(self, action: &str, flags: &ArgMatches, env: &Env) -> Result<Self, String> {
        let reader = Reader::new(flags, env);
        let is_settled =
            action == "down" || [inject::cli::FILE, RESTRICTED, RUN_AS_USER].iter().any(|it| reader.has(*it));
        for destination in self.destinations.iter().filter(|_| !is_settled) {
            let namespace = Cluster::connect(destination).await?.own_namespace().await.unwrap_or_default();
            if namespace.lookup("metadata.labels", "pod-security.kubernetes.io/enforce") == Some("restricted")
            {
                console::note(
                    "note: the namespace enforces Pod Security's restricted level, so --restricted is on",
                );
                let mut env = env.clone();
                env.set(&RESTRICTED.variable(), "true");
                return Self::read(action, flags, &env);
            }
        }
        Ok(self)
    }

    async fn act(&self, action: &str, env: &Env) -> Result<ExitCode, String> {
        let mut parts = Vec::new();
        for ((target, objects), destination) in self.plan.parts.iter().zip(&self.destinations) {
            let maker = Maker { job: &self.name, target: target.name() };
            parts.push((*target, maker, Cluster::connect(destination).await?, objects));
        }
        if action != "down" {
            for (_, maker, cluster, objects) in &parts {
                cluster.check(maker, objects, action == "reload").await?;
            }
            self.plan.build.iter().try_for_each(|build| build.run(env))?;
        }
        for (_, _, cluster, objects) in parts.iter().filter(|_| action == "reload") {
            cluster.try_new_images(objects, self.wait.max(SHORTEST_PULL)).await?;
        }
        if action != "up" {
            let mut deleted = 0;
            for (_, maker, cluster, _) in parts.iter().rev() {
                deleted += cluster.remove(maker, self.wait).await?;
            }
            if let (0, Some((_, _, cluster, _))) = (deleted, parts.first()) {
                console::note(&format!("there is nothing that `up` made for {} in {cluster}", self.name));
            }
        }
        if action == "down" {
            return Ok(ExitCode::SUCCESS);
        }
        // A decoder may run for ever beside its trainer.
        let decisive =
            parts.iter().map(|(target, ..)| *target).filter(|target| *target != Target::Tensorboard).min();
        let mut watched = Vec::new();
        for (target, maker, cluster, objects) in &parts {
            let made = cluster
                .make(maker, objects)
                .await
                .map_err(|why| format!("{why}\n`paceline down` deletes what was made so far"))?;
            cluster.tie_to_workloads(maker, &made).await;
            for (collection, workload) in made {
                if *target == Target::Tensorboard && workload.kind() == "Deployment" {
                    console::note(&targets::tensorboard_hint(workload.name()));
                } else if !inject::is_workload(&workload) {
                    continue;
                }
                watched.push(Watched::new(cluster.clone(), collection, workload, Some(*target) == decisive));
            }
        }
        match (self.follows && decisive.is_some(), self.wait) {
            (true, _) => cluster::follow(watched).await,
            (false, Duration::ZERO) => Ok(ExitCode::SUCCESS),
            (false, wait) => cluster::await_start(watched, wait).await,
        }
    }
}

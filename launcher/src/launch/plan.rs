//! From the options to the objects of each target. It talks to no cluster.

use std::time::SystemTime;

use clap::ArgMatches;
use paceline_model::limits;
use paceline_plan::parse;
use paceline_plan::settings::{Reader, Setting};
use serde_json::Value;

use super::cli::*;
use super::image::{self, Build};
use super::lingvo::{self, Lingvo};
use super::pod::PodOptions;
use super::targets::{self, Kind};
use super::tpu::Tpu;
use super::{Target, gpu};
use crate::cluster::token_secret_name;
use crate::inject::{self, Options};
use crate::manifest::{Manifest, Object, quantity};

/// Leaves room for what a JobSet adds to make a pod's name.
const MAX_NAME_BYTES: usize = 42;
/// The agent's options that mean the same for a decoder.
const FOR_THE_DECODER: [&str; 6] =
    ["stage", "setup", "workdir", "max-restarts", "shutdown-grace", "no-python-hook"];

#[derive(Default)]
pub(super) struct Plan {
    pub parts: Vec<(Target, Vec<Value>)>,
    pub build: Option<Build>,
    pub notes: Vec<String>,
}

pub(super) struct Inputs<'a> {
    pub name: &'a str,
    pub file: Option<Manifest>,
    /// For a Secret to be made, unless the job has a token of its own.
    pub token: Option<String>,
    pub now: SystemTime,
}

struct Planner<'a, 'r> {
    reader: &'a mut Reader<'r>,
    name: &'a str,
    agent: Options,
    pods: PodOptions,
    image: String,
    lingvo: Option<Lingvo>,
    plan: Plan,
}

pub(super) fn parse_name(name: &str) -> Result<String, String> {
    let is_label = name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    let name = Some(name.into()).filter(|_| is_label && name.len() <= MAX_NAME_BYTES);
    name.ok_or(format!("it goes into host names, so it takes up to {MAX_NAME_BYTES} lower-case letters, digits and dashes, and begins with a letter"))
}

/// The plan is of use only if the reader has no mistakes.
pub(super) fn read(reader: &mut Reader, flags: &ArgMatches, mut inputs: Inputs) -> Plan {
    let (agent, pods) = (inject::cli::read_options(reader, flags), PodOptions::read(reader));
    let lingvo = reader
        .get(MODEL, parse::text)
        .map(|model| Lingvo { model, logdir: reader.value(LOGDIR, parse::text) });
    if lingvo.is_some() && !reader.has(LOGDIR) {
        reader.mistake("--model needs --logdir");
    }
    let image = reader.value(IMAGE, parse::text);
    let mut planner =
        Planner { reader, name: inputs.name, agent, pods, image, lingvo, plan: Plan::default() };
    let targets = planner.choose_targets(flags, inputs.file.is_some());
    let uses_image =
        targets.contains(&Target::Decoder) || (targets.contains(&Target::Trainer) && inputs.file.is_none());
    if uses_image {
        planner.read_image(inputs.now);
    }
    planner.note_idle_options(&targets, inputs.file.is_some());
    planner.plan.notes.extend(planner.pods.notes());
    for &target in &targets {
        let file = inputs.file.take_if(|_| target == Target::Trainer);
        let is_generated = file.is_none();
        let mut objects = match (target, file) {
            (_, Some(file)) => planner.with_token(file, planner.agent.clone(), inputs.token.as_deref()),
            (Target::Trainer, _) => planner.trainer(inputs.token.as_deref()),
            (Target::Decoder, _) => planner.decoder(!targets.contains(&Target::Trainer)),
            (Target::Tensorboard, _) => planner.tensorboard(),
        };
        objects.iter_mut().filter(|_| is_generated).for_each(|object| planner.pods.mark(object));
        planner.plan.parts.push((target, objects));
    }
    planner.plan
}

impl Planner<'_, '_> {
    fn choose_targets(&mut self, flags: &ArgMatches, has_file: bool) -> Vec<Target> {
        let has_trainer = has_file || self.lingvo.is_some() || !self.agent.command.is_empty();
        let is_described = |target: &Target| match target {
            Target::Trainer => has_trainer,
            Target::Decoder => self.lingvo.is_some() || self.reader.has(DECODER_COMMAND),
            Target::Tensorboard => self.reader.has(LOGDIR),
        };
        let mut targets =
            named_targets(flags).unwrap_or_else(|| Target::ALL.into_iter().filter(is_described).collect());
        if targets.is_empty() || (targets.contains(&Target::Trainer) && !has_trainer) {
            self.reader.mistake("there is nothing to train: give `-- COMMAND`, --model or -f FILE");
            targets.retain(|target| *target != Target::Trainer);
        }
        if targets != [Target::Tensorboard] {
            inject::cli::require_agent_image(self.reader);
        }
        if has_file && targets.contains(&Target::Trainer) {
            let shaping = [POD, SCHEDULING, ACCELERATORS, BUILDING, &[IMAGE, KIND, EXTRA_ENVS]].concat();
            if let Some(given) = self.flags_among(&shaping) {
                let text = format!("with -f, the manifest describes the trainer, and not {given}");
                match targets.len() {
                    1 => self.reader.mistake(text),
                    _ => self.plan.notes.push(format!("note: {text}")),
                }
            }
        }
        targets
    }

    /// Those that were given, as in `--cpu, --spot`.
    fn flags_among(&self, settings: &[Setting]) -> Option<String> {
        let given = settings.iter().filter(|setting| self.reader.has_flag(**setting));
        given.map(|setting| format!("--{}", setting.name)).reduce(|all, next| format!("{all}, {next}"))
    }

    /// No mistake, since one command line may serve for each target in turn.
    fn note_idle_options(&mut self, targets: &[Target], has_file: bool) {
        let mut for_trainer = vec![inject::cli::MACHINES, KIND, TPU_TOPOLOGY, TRAINER_CELL];
        let of_the_agent = self.agent.settings.iter().map(|(setting, _)| *setting);
        for_trainer.extend(of_the_agent.filter(|setting| !FOR_THE_DECODER.contains(&setting.name)));
        let groups: [(&[Setting], bool, &str); 4] = [
            (&for_trainer, targets.contains(&Target::Trainer), "the trainer"),
            (
                &[DECODER_COMMAND, DECODER_GPUS, DECODER_RAM, DECODER_CELL],
                targets.contains(&Target::Decoder),
                "the decoder",
            ),
            (&[BASE_IMAGE, BUILDER], self.reader.has(BUILD), "--build"),
            (&[inject::cli::CONTAINER], has_file, "-f"),
        ];
        for (settings, _, needed) in groups.into_iter().filter(|(_, is_used, _)| !is_used) {
            let idle = self.flags_among(settings);
            self.plan.notes.extend(idle.map(|idle| format!("note: without {needed}, nothing uses {idle}")));
        }
    }

    fn read_image(&mut self, now: SystemTime) {
        if !self.reader.has(IMAGE) {
            self.reader.mistake("the training image is not known: set --image");
        }
        let pairs =
            |list: &str| list.split(',').filter(|pair| !pair.is_empty()).map(inject::cli::pair).collect();
        let env: Vec<_> = self.reader.value(EXTRA_ENVS, pairs);
        let folder = |path: &str| match std::path::absolute(path) {
            _ if path.is_empty() => Ok(None),
            Ok(folder) if folder.is_dir() => Ok(Some(folder)),
            _ => Err("there is no such folder".into()),
        };
        let Some(folder) = self.reader.value(BUILD, folder) else {
            return self.pods.env.extend(env);
        };
        let base = self.reader.get(BASE_IMAGE, parse::text);
        let base = base.or_else(|| self.lingvo.as_ref().map(|_| lingvo::DEFAULT_BASE_IMAGE.into()));
        if base.is_none() {
            self.reader.mistake("--build needs --base-image");
        }
        if !image::has_tag(&self.image) {
            self.image = image::dated(&self.image, now);
        }
        self.plan.build = Some(Build {
            image: self.image.clone(),
            folder,
            base: base.unwrap_or_default(),
            workdir: if self.lingvo.is_some() { lingvo::WORKDIR } else { "/workspace" },
            env,
            builder: self.reader.get(BUILDER, parse::text),
        });
    }

    /// The template and the container of a pod that computes.
    fn pod(&mut self, container: &str, memory: Option<&str>, gpus: u32) -> (Value, Value) {
        let (mut template, mut container) = self.pods.start(container, &self.image);
        // A node may have an older image of that tag.
        if self.plan.build.is_some() {
            container.set("imagePullPolicy", "Always");
        }
        self.pods.size(&mut template, &mut container, memory);
        if gpus > 0 && !self.reader.has(GPU_TYPE) {
            self.plan
                .notes
                .push("note: with no --gpu-type any GPU will do, and Autopilot refuses the pod".into());
        }
        let kind = (gpus > 0).then(|| self.reader.get(GPU_TYPE, gpu::parse_type)).flatten();
        gpu::request(&mut template, &mut container, gpus, kind);
        (template, container)
    }

    fn gpus(&mut self, setting: Setting) -> u32 {
        self.reader.value(setting, parse::number(0..=limits::PROCESSES))
    }

    /// The TPU to ask Kubernetes for, the machines, and the slices that they make.
    fn read_size(&mut self, gpus: u32) -> Result<(Option<Tpu>, u32, u32), String> {
        let slices =
            self.agent.setting("slices").and_then(|slices| parse::number(1..=limits::MACHINES)(slices).ok());
        let (given, slices) = (self.agent.machines.map(|(_, most)| most), slices.unwrap_or(1));
        let default = Some(lingvo::DEFAULT_TPU).filter(|_| self.lingvo.is_some() && gpus == 0);
        // A TPU that --tpu names is not the cluster's to give.
        let kind = self.agent.setting("tpu-type").or(default);
        let kind = kind.filter(|_| self.agent.setting("tpu").is_none_or(|tpu| tpu == "slice"));
        let topology = self.reader.get(TPU_TOPOLOGY, parse::text);
        let Some(kind) = kind else {
            return match topology {
                Some(_) => Err("--tpu-topology needs --tpu-type".into()),
                None => Ok((None, given.unwrap_or(1), 1)),
            };
        };
        let tpu = Tpu::parse(kind, topology.as_deref(), given.map(|machines| machines / slices))?;
        let machines = tpu.hosts().saturating_mul(slices);
        match given {
            _ if gpus > 0 => Err("a machine has GPUs or a TPU, and not both".into()),
            Some(given) if given != machines => {
                Err(format!("{kind} takes {machines} machine(s), and --machines is {given}"))
            }
            _ => Ok((Some(tpu), machines, slices)),
        }
    }

    fn trainer(&mut self, token: Option<&str>) -> Vec<Value> {
        let gpus = self.gpus(GPUS);
        if gpus == 0
            && self.reader.has_flag(GPU_TYPE)
            && self.lingvo.is_none()
            && !self.reader.has(DECODER_GPUS)
        {
            self.reader.mistake("--gpu-type needs --gpus");
        }
        let (tpu, machines, slices) =
            self.read_size(gpus).map_err(|why| self.reader.mistake(why)).unwrap_or((None, 1, 1));
        let kind =
            self.reader.get(KIND, Kind::parse).unwrap_or(if slices > 1 { Kind::JobSet } else { Kind::Job });
        if slices > 1 && kind != Kind::JobSet {
            self.reader.mistake("several slices need --kind jobset");
        }
        let (mut template, mut container) =
            self.pod(kind.container_name(), self.pods.memory.clone().as_deref(), gpus);
        // Spares add to the size that `up` has, even where that is only the default.
        let least = self.agent.machines.map_or(machines, |(least, _)| least);
        let mut agent = Options { machines: Some((least, machines)), container: None, ..self.agent.clone() };
        if let Some(lingvo) = self.lingvo.as_ref().filter(|_| agent.command.is_empty()) {
            agent.command = lingvo.trainer(matches!(tpu, Some(Tpu::Node { .. })));
            agent.offer("framework", "tensorflow");
        }
        if let Some(tpu) = tpu {
            tpu.request(&mut template, &mut container, &self.reader.value(TPU_VERSION, parse::text));
            // The size follows from the type here, and GKE tells the agent the rest.
            agent.settings.retain(|(setting, _)| setting.name != "tpu-type");
            match tpu {
                Tpu::Node { cores: 9.., .. } if agent.setting("framework") != Some("tensorflow") => self.reader.mistake(
                    "GKE gives a TPU Node to one pod, and only --framework tensorflow can drive more than 8 cores from one",
                ),
                Tpu::Node { .. } => {}
                Tpu::Slice { .. } => agent.offer("tpu", "slice"),
            }
        }
        template.put("spec.containers", container);
        let mut workload = kind.workload(self.name, machines, slices, template);
        self.pods.scheduling.apply_to_workload(&mut workload);
        self.with_token(Manifest::of(vec![workload]), agent, token)
    }

    fn decoder(&mut self, is_alone: bool) -> Vec<Value> {
        // Without a trainer, `-- COMMAND` and `--gpus` can be only for it.
        let takes_the_command = is_alone && !self.reader.has(DECODER_COMMAND) && self.lingvo.is_none();
        let gpus =
            self.gpus(if takes_the_command && !self.reader.has(DECODER_GPUS) { GPUS } else { DECODER_GPUS });
        let words = |line: &str| {
            shlex::split(line)
                .filter(|words| !words.is_empty())
                .ok_or_else(|| "expected a command, with its quotes closed".into())
        };
        let Options { agent_image, ephemeral_storage, mut settings, .. } = self.agent.clone();
        settings.retain(|(setting, _)| FOR_THE_DECODER.contains(&setting.name));
        let mut agent = Options { agent_image, ephemeral_storage, settings, ..Options::default() };
        let mut memory = self.pods.memory.as_deref();
        match (self.reader.get(DECODER_COMMAND, words), &self.lingvo) {
            (Some(command), _) => agent.command = command,
            (None, Some(lingvo)) => {
                agent.command = lingvo.decoder(&self.reader.value(DECODER, parse::text), gpus);
                agent.offer("framework", "tensorflow");
                memory = Some(lingvo::DEFAULT_DECODER_RAM);
            }
            (None, None) if takes_the_command && !self.agent.command.is_empty() => {
                agent.command = self.agent.command.clone()
            }
            (None, None) => {
                self.reader.mistake("the decoder has no command: give --decoder-command or --model")
            }
        }
        // One plain process, whatever the variables that it shares with the trainer would imply.
        agent.offer("framework", "torch");
        agent.offer("procs", "1");
        let memory = self.reader.get(DECODER_RAM, quantity::bytes).or(memory.map(String::from));
        let (mut template, container) = self.pod("decoder", memory.as_deref(), gpus);
        template.put("spec.containers", container);
        let mut job = Kind::Job.workload(&format!("{}-decoder", self.name), 1, 1, template);
        self.pods.scheduling.apply_to_workload(&mut job);
        self.injected(Manifest::of(vec![job]), &agent)
    }

    fn tensorboard(&mut self) -> Vec<Value> {
        if !self.reader.has(LOGDIR) {
            self.reader.mistake("TensorBoard needs --logdir");
        }
        let name = format!("{}-tensorboard", self.name);
        let (template, container) =
            self.pods.start("tensorboard", &self.reader.value(TENSORBOARD_IMAGE, parse::text));
        targets::tensorboard(&name, &self.reader.value(LOGDIR, parse::text), template, container)
    }

    fn with_token(&mut self, mut manifest: Manifest, mut agent: Options, token: Option<&str>) -> Vec<Value> {
        let workloads: Vec<_> =
            manifest.objects().into_iter().filter(|object| inject::is_workload(object)).collect();
        let mentions =
            |variable: &str| workloads.iter().any(|workload| workload.to_string().contains(variable));
        let has_own = agent.token_secret.is_some()
            || agent.setting("token-file").is_some()
            || mentions("PACELINE_TOKEN");
        // A coordinator that others share would not know a token that we made up.
        let is_shared = agent.setting("coordinator").is_some() || mentions("PACELINE_COORDINATOR");
        let token =
            token.filter(|_| !has_own && (!is_shared || self.reader.env().get("PACELINE_TOKEN").is_some()));
        let mut secrets = Vec::new();
        for (workload, token) in workloads.iter().filter_map(|workload| Some((workload, token?))) {
            let name = agent.token_secret.insert(token_secret_name(self.name));
            let secret = inject::token::secret(name, workload.at("metadata.namespace"), "token", token);
            secrets.extend((!secrets.contains(&secret)).then_some(secret));
        }
        [secrets, self.injected(manifest, &agent)].concat()
    }

    fn injected(&mut self, mut manifest: Manifest, agent: &Options) -> Vec<Value> {
        // What follows from another mistake would only confuse.
        if self.reader.mistakes_so_far() == 0 {
            match inject::inject(&mut manifest, agent) {
                Ok(lines) => self.plan.notes.extend(lines),
                Err(why) => self.reader.mistake(why),
            }
        }
        manifest.objects().into_iter().map(Value::take).collect()
    }
}

//! The options of `up`, `down`, `reload` and `print`. All four take all of them, so that one command
//! line serves for each.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command};
use paceline_plan::settings;

use super::Target;
use crate::{cluster, inject};

settings!(pub(super) JOB {
    NAME: "name" "NAME", "The job's name [default: with -f, the manifest's]";
    IMAGE: "image" "IMAGE", "The training image";
    KIND: "kind" "job|tfjob|pytorchjob|jobset", "The controller [default: job, or jobset for several slices]";
    FOLLOW: "follow" "", "Stream the logs, and exit with the job's result";
    WAIT: "wait" "DURATION" = "10m", "How long to wait for the pods to start";
});

settings!(pub(super) POD {
    CPU: "cpu" "QUANTITY", "CPUs for each machine, such as 8 or 500m";
    MEMORY: "memory" "QUANTITY", "Memory for each machine, such as 32Gi";
    LABEL: "label" "KEY=VALUE", "A label for the objects and their pods; may be repeated";
    ANNOTATION: "annotation" "KEY=VALUE", "An annotation for the objects and their pods; may be repeated";
    VOLUME: "volume" "CLAIM:DIR[:ro]", "Mount a PersistentVolumeClaim; may be repeated";
    BUCKET: "bucket" "BUCKET[:DIR[:ro]]", "Mount Cloud Storage with GKE's FUSE driver, at /data by default; may be repeated";
    SERVICE_ACCOUNT: "service-account" "NAME", "The pods' Kubernetes service account";
    ENV_FROM_SECRET: "env-from-secret" "NAME", "Make each key of this Secret a variable; may be repeated";
    PULL_SECRET: "pull-secret" "NAME", "A Secret for pulling the images; may be repeated";
    RESTRICTED: "restricted" "", "Meet Pod Security's restricted level [default: in a namespace that enforces it]";
    RUN_AS_USER: "run-as-user" "UID", "Run as this user, and as --restricted does [default: the image's, or 65532 with --restricted]";
    SPOT: "spot" "", "Run on GKE's Spot machines";
});

settings!(pub(super) SCHEDULING {
    NODE_SELECTOR: "node-selector" "KEY=VALUE", "Run only on nodes with this label; may be repeated";
    TOLERATION: "toleration" "KEY[=VALUE][:EFFECT]", "Allow nodes with this taint; may be repeated";
    PRIORITY_CLASS: "priority-class" "NAME", "The pods' priority class";
    QUEUE: "queue" "NAME", "Wait in this LocalQueue of Kueue";
    TTL: "ttl" "DURATION", "Delete the job, and what `up` made for it, this long after it ends";
});

settings!(pub(super) ACCELERATORS {
    GPUS: "gpus" "N", "GPUs for each machine";
    GPU_TYPE: "gpu-type" "TYPE", "On GKE a name such as h100 or nvidia-l4; elsewhere a product such as NVIDIA-L4, or any node label as KEY=VALUE";
    TPU_TOPOLOGY: "tpu-topology" "AxB[xC]", "With --tpu-type, the slice's shape [default: the usual one for its size]";
    TPU_VERSION: "tpu-version" "VERSION" = "nightly", "A TPU Node's software, such as 2.11 or pytorch-1.13";
});

settings!(pub(super) COMPANIONS {
    DECODER_COMMAND: "decoder-command" "COMMAND", "What the decoder runs: an evaluation or a batch prediction";
    DECODER_GPUS: "decoder-gpus" "N" = "0", "The decoder's GPUs";
    DECODER_RAM: "decoder-ram" "QUANTITY", "The decoder's memory [default: --memory; 24G with --model]";
    LOGDIR: "logdir" "DIR|URL", "What TensorBoard shows, and where Lingvo writes";
    TENSORBOARD_IMAGE: "tensorboard-image" "IMAGE" = "tensorflow/tensorflow:2.19.0", "An image with tensorboard on its PATH";
    TRAINER_CELL: "trainer-cell" "TEXT", "The trainer's cluster: the one context that has this in its name [default: --context]";
    DECODER_CELL: "decoder-cell" "TEXT", "The same for the decoder";
    TENSORBOARD_CELL: "tensorboard-cell" "TEXT", "The same for TensorBoard";
});

settings!(pub(super) LINGVO {
    MODEL: "model" "MODEL", "Train and decode this registered Lingvo model, on a v3-8 unless told otherwise";
    DECODER: "decoder" "SPLIT" = "dev", "The data that Lingvo's decoder reads";
    EXTRA_ENVS: "extra-envs" "K=V,K=V", "Variables, for the image if there is --build, and else for the pods";
});

settings!(pub(super) BUILDING {
    BUILD: "build" "DIR", "Build --image from this folder and push it, tagged with the date unless it has a tag";
    BASE_IMAGE: "base-image" "IMAGE", "The image to build on [default: tensorflow:lingvo_lib with --model]";
    BUILDER: "builder" "PROGRAM", "What builds it [default: docker, podman or buildah]";
});

const TARGETS: &str = "targets";
pub(crate) const ACTIONS: [(&str, &str); 4] = [
    ("up", "Start a job on Kubernetes"),
    ("down", "Delete what `up` made, and wait for its pods to go"),
    ("reload", "Do `down` and then `up`, once the new job is known to be valid"),
    ("print", "Print the manifests that `up` would apply"),
];

pub(crate) fn commands() -> impl Iterator<Item = Command> {
    ACTIONS.into_iter().map(|(name, about)| {
        let targets = Arg::new(TARGETS)
            .value_name("TARGET")
            .num_args(0..)
            .value_parser(["trainer", "decoder", "tensorboard", "all"])
            .help("[default: all, which for a start is those that the options describe]");
        let groups = [
            ("Cluster", cluster::SETTINGS),
            ("Pods", POD),
            ("Scheduling", SCHEDULING),
            ("Accelerators", ACCELERATORS),
            ("Decoder and TensorBoard", COMPANIONS),
            ("Building the image", BUILDING),
            ("Lingvo", LINGVO),
        ];
        let grouped = groups.into_iter().flat_map(|(heading, settings)| {
            settings.iter().map(move |setting| setting.arg().help_heading(heading))
        });
        let command =
            Command::new(name).about(about).arg(targets).args(JOB.iter().map(settings::Setting::arg));
        inject::cli::with_options(command)
            .args(grouped)
            .mut_arg(cluster::NAMESPACE.name, |namespace| namespace.short('n'))
            .mut_args(|option| match option.get_long().unwrap_or_default() {
                "tpu-type" => option
                    .help("A slice such as v5litepod-16 or v4-32, or a TPU Node such as v3-8")
                    .help_heading("Accelerators")
                    .hide_short_help(false),
                // Else it would take a target for its value.
                "legacy-launch" => option.require_equals(true),
                _ => option,
            })
            .mut_args(with_underscores)
    })
}

/// As Lingvo's gke_launch spells its flags.
fn with_underscores(option: Arg) -> Arg {
    match option.get_long().filter(|name| name.contains('-')).map(|name| name.replace('-', "_")) {
        Some(alias) => option.alias(alias),
        None => option,
    }
}

/// gke_launch has its flags before the action, and we have them after it.
pub(crate) fn with_action_first(mut words: Vec<OsString>) -> Vec<OsString> {
    let takes_next = |word: &OsString| {
        let name = word.to_string_lossy().trim_start_matches('-').replace('_', "-");
        let is_switch = |option: &Arg| option.get_id() == &name && option.is_require_equals_set();
        !name.contains('=') && !commands().take(1).any(|command| command.get_arguments().any(is_switch))
    };
    let mut position = 1;
    while let Some(word) =
        words.get(position).filter(|word| word.as_encoded_bytes().starts_with(b"-") && *word != "--")
    {
        position += if takes_next(word) { 2 } else { 1 };
    }
    if words.get(position).is_some_and(|word| ACTIONS.iter().any(|(action, _)| word == action)) {
        let action = words.remove(position);
        words.insert(1, action);
    }
    words
}

/// `None` stands for all.
pub(super) fn named_targets(flags: &ArgMatches) -> Option<Vec<Target>> {
    let words: Vec<_> = flags.get_many::<String>(TARGETS)?.map(String::as_str).collect();
    let named = Target::ALL.into_iter().filter(|target| words.contains(&target.name()));
    (!words.contains(&"all")).then(|| named.collect())
}

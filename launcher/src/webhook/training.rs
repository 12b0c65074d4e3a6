//! Which workloads a namespace's label takes: those that are evidently one distributed training.

use serde_json::Value;

use crate::inject;
use crate::manifest::Object;

const CONTROLLERS: [&str; 2] = ["kubeflow.org/", "trainer.kubeflow.org/"];
/// A server may be started by torchrun too.
const SERVERS: [&str; 2] = ["StatefulSet", "LeaderWorkerSet"];
/// The chart's _webhooks.tpl keeps a workload away unless it names a launcher that is known here.
const MODULES: [&str; 3] =
    ["torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"];
/// Words that may come before a program.
const PREFIXES: [&str; 10] = ["exec", "env", "time", "nohup", "then", "else", "do", "uv", "poetry", "run"];
/// A launcher's options and variables for joining other machines.
const RANKS: [&str; 2] = ["node_rank", "machine_rank"];
const SIZES: [&str; 3] = ["nnodes", "num_nodes", "num_machines"];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Evidence {
    Training,
    /// Each of its pods runs a launcher, but nothing joins them.
    SeparatePods,
    None,
}

pub(super) fn evidence(workload: &Value) -> Evidence {
    let specs = inject::pod_specs(workload.at("spec"));
    let containers = specs.iter().flat_map(|it| it.items("containers"));
    let launchers =
        Vec::from_iter(containers.flat_map(|it| launches(it).into_iter().map(move |launch| (it, launch))));
    match workload.text("apiVersion") {
        _ if SERVERS.contains(&workload.kind()) => Evidence::None,
        group if CONTROLLERS.iter().any(|it| group.starts_with(it)) => Evidence::Training,
        _ if inject::is_supervised(workload) => Evidence::Training,
        _ if launchers.is_empty() => Evidence::None,
        _ if launchers.iter().any(|(container, launch)| joins_others(container, launch)) => {
            Evidence::Training
        }
        _ if specs.len() > 1 || has_several_pods(workload.at("spec")) => Evidence::SeparatePods,
        _ => Evidence::Training,
    }
}

/// Each launcher's words in the container, up to its script.
fn launches(container: &Value) -> Vec<Vec<String>> {
    let words = inject::words(container).unwrap_or_default();
    // A shell's script is one word, so each word may have commands of its own.
    let (scripts, plain): (Vec<_>, Vec<_>) =
        words.into_iter().partition(|it| it.contains(char::is_whitespace));
    let lines = Vec::from_iter(scripts.iter().map(|it| it.replace("\\\n", " ")).chain([plain.join(" ")]));
    let launch = |command: &str| {
        let words = command.trim_start_matches([' ', '\t', '(']).split_whitespace();
        let words = Vec::from_iter(words.skip_while(|it| it.contains('=') || PREFIXES.contains(it)));
        let is_launch = match (words.first()?.rsplit('/').next()?, words.get(1..)?) {
            ("torchrun", [_, ..]) | ("accelerate", ["launch", ..]) => true,
            ("deepspeed", rest) => rest.iter().any(|it| it.ends_with(".py")),
            (program, rest) => program.starts_with("python") && rest.iter().any(|it| MODULES.contains(it)),
        };
        is_launch
            .then(|| words.iter().take_while(|it| !it.ends_with(".py")).map(|it| it.to_string()).collect())
    };
    lines.iter().flat_map(|it| it.split(['\n', ';', '&', '|'])).filter_map(launch).collect()
}

fn joins_others(container: &Value, launch: &[String]) -> bool {
    let words =
        Vec::from_iter(launch.iter().flat_map(|it| it.splitn(2, '=')).map(|it| it.trim_matches(['"', '\''])));
    let value = |names: &[&str]| {
        let is_named =
            |flag: &str| flag.strip_prefix("--").is_some_and(|it| names.contains(&&*it.replace('-', "_")));
        let given = words.iter().skip_while(|it| !is_named(it)).nth(1).copied();
        let variable = |name: &&str| container.named("env", &format!("PET_{}", name.to_uppercase()));
        given.or_else(|| names.iter().find_map(variable).map(|it| it.at("value").as_str().unwrap_or("$")))
    };
    // A shell's default, as in ${NNODES:-1}, holds unless the pod has that variable.
    let is_one = |size: &str| match size.strip_prefix("${").and_then(|it| it.split_once(":-")) {
        Some((name, default)) => default == "1}" && container.named("env", name).is_none(),
        None => matches!(size, "1" | "1:1"),
    };
    let is_local = value(&["rdzv_endpoint", "master_addr"])
        .is_some_and(|it| it.starts_with("localhost") || it.starts_with("127."));
    !is_local
        && !words.contains(&"--standalone")
        && value(&SIZES).map_or(value(&RANKS).is_some_and(|it| it != "0"), |it| !is_one(it))
}

fn has_several_pods(value: &Value) -> bool {
    let fields = value.as_object().into_iter().flat_map(|it| it.values());
    ["completions", "parallelism", "replicas"].iter().any(|it| value.at(it).as_u64() > Some(1))
        || fields.chain(value.as_array().into_iter().flatten()).any(has_several_pods)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_launcher_in_a_programs_place_is_evidence() {
        use Evidence::*;
        for (pods, command, expected) in [
            (1, "torchrun t.py", Training),
            (1, "python3 -u -m torch.distributed.run t.py", Training),
            (1, "bash -c 'pip install x && A=1 exec /opt/bin/accelerate launch t.py'", Training),
            (1, "sh -c 'deepspeed t.py | tee log'", Training),
            (2, "torchrun --nnodes=2 t.py", Training),
            (2, "torchrun --nnodes $(SIZE) t.py", Training),
            (2, "sh -c 'accelerate launch --machine_rank $JOB_COMPLETION_INDEX t.py'", Training),
            (3, "torchrun --standalone t.py", SeparatePods),
            (3, "sh -c 'torchrun --nnodes 1 --node-rank 0 t.py'", SeparatePods),
            (3, "accelerate launch infer.py", SeparatePods),
            (1, "python3 train.py --deepspeed config.json", None),
            (1, "sh -c 'pip install deepspeed; echo torchrun'", None),
            (3, "sh -c 'torchrun --rdzv_backend=c10d --rdzv_endpoint=localhost:0 t.py'", SeparatePods),
            (3, "sh -c 'torchrun --nnodes=${NNODES:-1} t.py'", SeparatePods),
            (3, "torchrun --nnodes 1:1 gnn.py --num_nodes 5000", SeparatePods),
            (2, "sh -c 'torchrun \\\n  --nnodes=${NNODES:-2} t.py'", Training),
            (1, "sh -c 'tar c \\\n /ckpt/deepspeed \\\n t.py'", None),
            (1, "sh -c 'cat <<END\ndeepspeed\ntorchrun\nEND'", None),
            (1, "accelerate config default", None),
        ] {
            let pod = json!({"spec": {"containers": [{"command": shlex::split(command)}]}});
            let job = json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"parallelism": pods, "template": pod}});
            assert_eq!(evidence(&job), expected, "{command}");
        }
    }
}

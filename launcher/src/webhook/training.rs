//! Which workloads a namespace's label takes: those that are evidently one distributed training.

use serde_json::Value;

use crate::inject;
use crate::manifest::Object;

const CONTROLLERS: [&str; 2] = ["kubeflow.org/", "trainer.kubeflow.org/"];
/// A server may be started by torchrun too.
const SERVERS: [&str; 2] = ["StatefulSet", "LeaderWorkerSet"];
/// The chart's _webhooks.tpl keeps a workload away unless it has one of these words.
const LAUNCHERS: [&[&str]; 3] = [&["torchrun"], &["deepspeed"], &["accelerate", "launch"]];
const MODULES: [&str; 3] =
    ["torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"];
/// Words that may come before a program.
const PREFIXES: [&str; 10] = ["exec", "env", "time", "nohup", "then", "else", "do", "uv", "poetry", "run"];
/// A launcher's options and variables for joining other machines.
const RANKS: [&str; 3] = ["node_rank", "machine_rank", "rdzv_endpoint"];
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
    let launchers =
        Vec::from_iter(specs.iter().flat_map(|it| it.items("containers")).filter(|it| runs_a_launcher(it)));
    match workload.text("apiVersion") {
        _ if SERVERS.contains(&workload.kind()) => Evidence::None,
        group if CONTROLLERS.iter().any(|it| group.starts_with(it)) => Evidence::Training,
        _ if inject::is_supervised(workload) => Evidence::Training,
        _ if launchers.is_empty() => Evidence::None,
        _ if launchers.into_iter().any(joins_others) => Evidence::Training,
        _ if specs.len() > 1 || has_several_pods(workload.at("spec")) => Evidence::SeparatePods,
        _ => Evidence::Training,
    }
}

fn runs_a_launcher(container: &Value) -> bool {
    let words = inject::words(container).unwrap_or_default();
    // A shell's script is one word, so each word may have commands of its own.
    let lines = [words.join(" ")].into_iter().chain(words.iter().filter(|it| it.contains(' ')).cloned());
    Vec::from_iter(lines).iter().flat_map(|it| it.split(['\n', ';', '&', '|', '('])).any(|command| {
        let words = command.split_whitespace().skip_while(|it| it.contains('=') || PREFIXES.contains(it));
        let words = Vec::from_iter(words.map(|it| it.rsplit('/').next().unwrap_or(it)));
        LAUNCHERS.iter().any(|it| words.starts_with(it))
            || (words.first().is_some_and(|it| it.starts_with("python"))
                && words.iter().any(|it| MODULES.contains(it)))
    })
}

fn joins_others(container: &Value) -> bool {
    let text = container.to_string().to_lowercase().replace('-', "_");
    let words = Vec::from_iter(text.split(|it: char| !it.is_alphanumeric() && !"_:".contains(it)));
    let words = Vec::from_iter(words.into_iter().filter(|it| !matches!(*it, "" | ":" | "value")));
    let sizes = words
        .windows(2)
        .filter(|pair| pair.first().is_some_and(|it| SIZES.iter().any(|size| it.ends_with(size))));
    match sizes.filter_map(|pair| pair.last()).next_back() {
        _ if text.contains("__standalone") => false,
        Some(size) => *size != "1",
        None => RANKS.iter().any(|it| text.contains(it)),
    }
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
            (1, "accelerate config default", None),
        ] {
            let pod = json!({"spec": {"containers": [{"command": shlex::split(command)}]}});
            let job = json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"parallelism": pods, "template": pod}});
            assert_eq!(evidence(&job), expected, "{command}");
        }
    }
}

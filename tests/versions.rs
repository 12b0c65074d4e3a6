//! The suite of `make test-gpu` on gloo, under each PyTorch, and the manual's table of what is tested.

use std::process::Command;

use crate::harness::*;

/// Those that rest most on PyTorch's inner workings.
const CORE: &str = "steps hang_in_backward hang_in_pipeline torn_save loop_through_kill finds_unsynchronized";

/// Each with its distributions, as they are named on PyPI.
const LIBRARIES: [(&str, &[&str]); 13] = [
    ("PyTorch", &["torch"]),
    ("Transformers", &["transformers"]),
    ("Accelerate", &["accelerate"]),
    ("Lightning", &["lightning", "pytorch-lightning"]),
    ("DeepSpeed", &["deepspeed"]),
    ("safetensors", &["safetensors"]),
    ("DGL", &["dgl"]),
    ("TensorFlow", &["tensorflow-cpu"]),
    ("Keras", &["keras"]),
    ("JAX", &["jax"]),
    ("Orbax", &["orbax-checkpoint"]),
    ("MLflow", &["mlflow-skinny"]),
    ("Weights & Biases", &["wandb"]),
];
/// The oldest first.
const ENVIRONMENTS: [&str; 7] = ["dgl", "older", "early", "torch-2.8", "torch-2.14", "recent", "extras"];

fn passes_on_gloo(python: &str, cases: &str) {
    let job = or_skip!(Job::new(1).with_python(python)).env("CI", "true");
    let mut suite = job.on_host(0, "python3");
    suite.arg("-B").arg(repository("tests/gpu/main.py")).args(["--device", "cpu", "--agent", AGENT]);
    let output = suite.args(cases.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_gpu_suite_passes_on_gloo() {
    passes_on_gloo("recent", "");
}

#[test]
#[ignore = "needs PyTorch: run `make test-long`"]
fn long_its_core_passes_under_two_earlier_releases() {
    passes_on_gloo("torch-2.8", &format!("{CORE} deadlock"));
    passes_on_gloo("torch-2.14", CORE);
}

#[test]
#[ignore = "needs PyTorch: run `make test-long`"]
fn long_and_under_the_oldest() {
    passes_on_gloo("dgl", CORE);
}

fn table() -> Result<String, String> {
    let list = "import importlib.metadata as m\nfor it in m.distributions(): print(it.name.replace('_', '-'), it.version)";
    let mut installed = String::new();
    for name in ENVIRONMENTS {
        let output = Command::new(python_env(name)?.join("python3")).args(["-I", "-c", list]).output();
        installed += &String::from_utf8(output.unwrap().stdout).unwrap();
    }
    let row = |(library, names): (&str, &[&str])| {
        let own = installed.lines().filter_map(|it| it.split_once(' ')).filter(|it| names.contains(&it.0));
        let mut versions = Vec::from_iter(own.map(|(_, version)| version));
        versions.dedup();
        format!("| {library} | {} |\n", versions.join(", "))
    };
    Ok(format!("| Library | Tested |\n|---|---|\n{}\n", LIBRARIES.map(row).concat()))
}

#[test]
#[ignore = "needs the frameworks: run `make test`"]
fn the_manual_lists_what_is_tested() {
    let (table, path) = (or_skip!(table()), repository("docs/versions.md"));
    let page = std::fs::read_to_string(&path).unwrap();
    let written = page.split_inclusive("\n\n").find(|block| block.starts_with("| Library")).unwrap();
    match std::env::var_os("PACELINE_TEST_UPDATE") {
        Some(_) => std::fs::write(path, page.replace(written, &table)).unwrap(),
        None => assert_eq!(written, table, "run this test with PACELINE_TEST_UPDATE=1"),
    }
}

//! Counting steps, and judging what they print and log.

use serde_json::{Value, json};

use crate::corpus;
use crate::harness::*;

/// `BODY` trains `model`, and rank 0 then prints its weights.
fn plain(body: &str) -> Result<Job, String> {
    let source = format!(
        "import os, sys, time, warnings, torch, torch.distributed as dist
warnings.simplefilter('always')
dist.init_process_group('gloo')
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)))
def backward(): model(torch.ones(2, 4) * dist.get_rank()).sum().backward()
{body}
print('weights', [float(weights.detach().sum()) for weights in model.parameters()], flush=True)
dist.destroy_process_group()
"
    );
    Ok(Job::new(1).with_python("recent")?.options("--procs 2").python(&source))
}

/// Rank 0's lines, without the time and the pid that torch puts before a warning.
fn printed(log: &str) -> Vec<&str> {
    let lines = log.lines().filter_map(|line| line.strip_prefix("[trainer 0] "));
    lines.map(|line| line.rsplit_once("-packages/").map_or(line, |(_, rest)| rest)).collect()
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn several_optimizers_and_zero_make_one_step_and_change_no_result() {
    let body = "from torch.distributed.optim import ZeroRedundancyOptimizer
first, second = model.module
optimizers = [ZeroRedundancyOptimizer(first.parameters(), torch.optim.Adam), torch.optim.SGD(second.parameters(), lr=0.1)]
for _ in range(12):
    backward()
    for optimizer in optimizers: optimizer.step()";
    let job = or_skip!(plain(body));
    let [with, without] = ["", "--no-python-hook"].map(|options| job.agent_with(0, options).ends(0, &[]));
    assert_has(&with, &["; reached step 12\n"]);
    assert!(
        printed(&with).concat().contains("weights") && printed(&with) == printed(&without),
        "{with}{without}"
    );
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn compilation_breaks_no_more_graphs_and_is_no_goodput() {
    let body = "model = torch.compile(model, backend='aot_eager')
optimizer = torch.optim.Adam(model.parameters())
step = torch.compile(optimizer.step, backend='eager')
print('compiling', flush=True)
for _ in range(5): backward(); step()
counters = torch._dynamo.utils.counters
print('graphs', counters['stats']['unique_graphs'], sum(counters['graph_break'].values()), flush=True)";
    // PyPI's build logs a warning here, by default with the time and the pid.
    let job = or_skip!(plain(body)).env("TORCH_LOGS_FORMAT", "%(message)s");
    let [without, with] = ["--no-python-hook", ""]
        .map(|options| job.agent_with(0, &format!("--report report {options}")).ends(0, &[]));
    assert!(
        printed(&with).concat().contains("graphs") && printed(&with) == printed(&without),
        "{with}{without}"
    );
    let report: Value = serde_json::from_str(&job.read("report")).unwrap();
    assert!(report["step"] == 5 && report["goodput"].as_f64() < Some(0.5), "{report}");
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_plain_script_that_resumes_behind_a_wrapper_has_its_redone_steps_counted() {
    let body = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
first = torch.load('saved')['step'] + 1 if os.path.exists('saved') else 1
for step in range(first, 31):
    backward(); optimizer.step()
    if step == 10 and dist.get_rank() == 0: torch.save({'step': step}, 'saved')
    if step == 17 and first == 1: dist.barrier(); raise KeyError";
    let job = or_skip!(plain(body)).shell("python3 train.py | cat");
    job.agent(0).ends(0, &["; reached step 30, with 7 redone"]);
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn trainers_own_step_and_total_survive_a_resume_and_show_everywhere() {
    let job = or_skip!(corpus::job("trainer", 1)).env("STEPS", "90000").env("SAVE_STEPS", "5");
    job.write("trouble-0", "exit 1");
    let agents = job.agents::<2>();
    let status = agents[1].status_when(|status| status["attempt"] == 1 && status["step"].as_u64() > Some(30));
    assert_eq!(
        [&status["attempts"][1]["first_step"], &status["total_steps"], &status["steps_redone"]],
        [&json!(11), &json!(90_000), &json!(1)]
    );
    assert!(
        status["step_seconds"].as_f64() >= Some(0.02) && status["time_left_seconds"].as_f64() > Some(1700.0)
    );
    assert_has(&agents[0].exec(&["status"]).unwrap(), &["\nAt step ", " of 90000, ", " left, 1 redone\n"]);
}

#[test]
#[ignore = "needs Transformers and Lightning: run `make test`"]
fn a_loss_that_is_not_finite_is_one_warning_and_a_line_of_the_summary() {
    for framework in ["trainer", "lightning"] {
        let job = or_skip!(corpus::job(framework, 1)).env("STEPS", "40");
        job.write("trouble-0", "nan 0");
        for mut agent in job.agents::<2>() {
            let log = agent
                .ends(0, &["go back to a checkpoint with finite weights", "\n  a loss that is not finite"]);
            assert_eq!(log.matches("a loss that is not finite was logged at step").count(), 2, "{log}");
        }
    }
}

#[test]
fn a_pattern_captures_the_step_where_the_hook_sees_none() {
    let script = "for i in $(seq 100000); do echo \"it $((10 * i)) of 9000000\"; sleep 0.05; done";
    let job = Job::new(1)
        .options(r"--lost-after 1s --http 127.0.0.1:0 --progress-pattern 'it (?<step>\d+) of (?<total>\d+)'");
    let job = job.shell(script);
    let mut agent = job.agent(0);
    let status = agent.status_when(|status| status["time_left_seconds"].is_number());
    assert!(status["step"].as_u64().unwrap().is_multiple_of(10) && status["total_steps"] == 9_000_000);
    let metrics = http(&agent.http_address(), "GET", "/metrics").1;
    let names =
        ["job_step", "job_step_seconds", "job_time_left_seconds", "job_steps_redone_total", "agent_step"];
    names.iter().for_each(|name| assert_has(&metrics, &[&format!("\npaceline_{name}{{")]));
}

#[test]
fn a_matching_line_fails_the_attempt_even_as_the_last_words_of_a_success() {
    for line in [
        "echo loss nan; hold",
        "printf 'loss nan'",
        "printf 'loss nan\\r' >&2 | cat",
        "printf 'loss \\033[31mnan\\033[0m'",
    ] {
        let job = Job::new(1).options(
            "--procs 2 --max-restarts 1 --log-ranks none --fail-pattern 'loss (nan|inf)' --fail-pattern OOM",
        );
        let job = job.shell(&format!("echo loss 0.5; [ $RANK = 0 ] && exit; {line}"));
        job.agent(0).ends(
            1,
            &["(restart 1 of 1): machine 0, trainer rank 1: a line matched --fail-pattern: loss nan"],
        );
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for (options, why) in [
        ("--fail-pattern 'nan|'", "it matches every line"),
        ("--fail-pattern '('", "--fail-pattern"),
        ("--hang-timeout automatic", "or auto, or off"),
        ("--replace-stragglers", "it needs --spares"),
    ] {
        Job::new(1).options(options).agent(0).ends(2, &[why]);
    }
}

//! Real JAX and Orbax on two machines.

use crate::harness::*;
use crate::real_frameworks::{job, start};
use crate::real_torch::assert_learned;

const ORBAX: &str = "python3 -B REPOSITORY/examples/jax/with_orbax.py";

fn jax(command: &str) -> Result<Job, String> {
    Ok(job(2)?.options("--framework jax").env("JAX_PLATFORMS", "cpu").command(command))
}

#[test]
#[ignore = "needs JAX: run `make test`"]
fn a_stall_names_the_rank_that_the_other_waits_for() {
    let job = or_skip!(jax("python3 REPOSITORY/tests/programs/stalling_jax.py stuck"));
    let mut agents = start::<2>(&job);
    let words = ["rank 0 waits in step 40", "rank 1 (machine 1) has not entered it", "in read_shard"];
    assert_has(&agents[0].wait_for("the job keeps running"), &words);
    let status = agents[1].status_when(|status| status["stall"].is_object());
    assert!(status["stall"]["rank"] == 1 && status["step"] == 39, "{status}");
}

#[test]
#[ignore = "needs JAX: run `make test-long`"]
fn long_a_slow_rank_is_named() {
    let job = or_skip!(jax("python3 REPOSITORY/tests/programs/stalling_jax.py slow"));
    let status = start::<2>(&job)[0].status_when(|status| status["stragglers"][0].is_object());
    assert_eq!(status["stragglers"][0]["rank"], 1, "{status}");
}

#[test]
#[ignore = "needs Orbax: run `make test`"]
fn orbax_saves_on_request_and_on_a_preemption_and_a_kill_waits_for_no_grace() {
    let job = or_skip!(jax(&format!("{ORBAX} --folder calm"))).options("--auto-resume --restart-grace 10m");
    let calm = start::<2>(&job).map(|mut agent| agent.ends(0, &["reached step 200"])).concat();
    let weights = assert_learned(&calm, 2);

    let job = job.command(&format!("{ORBAX} --folder out --pause 0.05"));
    let mut agents = start::<2>(&job);
    agents[0].status_when(|status| status["step"].as_u64() > Some(3));
    let asked = agents[0].exec(&["checkpoint"]).unwrap();
    send(agents[0].pid_of("trainer", 1), SIGKILL);
    agents[0].wait_for_times("] starting at step", 2);
    agents[0].status_when(|status| status["attempt"] == 1 && status["step"].as_u64() > Some(60));
    agents[1].signal(SIGTERM);
    agents[1].ends(143, &[]);
    agents[1] = job.wrapped_agent(1, crate::real_frameworks::NAMED_HOST);
    let log = agents.map(|mut agent| agent.ends(0, &[])).concat();
    let saved = [words_after(&asked, "saved step ")[0], words_after(&log, "have saved step ")[0]];
    let saved = saved.map(|it| it.trim_end_matches([',', '.']));
    assert_eq!(words_after(&log, "] starting at step ")[1..3], saved, "{log}");
    assert_eq!(assert_learned(&log, 2), weights, "{log}");
}

#[test]
#[ignore = "needs Orbax: run `make test`"]
fn no_save_is_added_where_it_could_cost_one_of_the_scripts() {
    let source = "import os, sys, orbax.checkpoint as ocp
def train(names, **options):
    options = ocp.CheckpointManagerOptions(save_interval_steps=99, max_to_keep=1, **options)
    managers = [ocp.CheckpointManager(os.path.abspath(name), options=options) for name in names]
    for step in range(3):
        for manager in managers: manager.should_save(step)
    for manager in managers: manager.close()
train(['weights', 'optimizer'])
train(['best'], best_fn=lambda it: it['accuracy'])
";
    let job = or_skip!(job(1)).options("--auto-resume").env("JAX_PLATFORMS", "cpu").python(source);
    job.agent(0)
        .ends(0, &["adds no saves, as the script has several", "adds no saves, as Orbax keeps its best"]);
}

#[test]
#[ignore = "needs JAX: run `make test-long`"]
fn long_a_file_that_is_being_written_is_finished_before_the_kill() {
    let source = "import os, time, jax
jax.distributed.initialize()
if os.environ['PACELINE_ATTEMPT'] == '0':
    if jax.process_index() == 0:
        with open('weights', 'w') as file:
            print('begun', flush=True)
            while not os.path.exists('go'): time.sleep(0.05)
            file.write('whole')
    time.sleep(600)
";
    let job = or_skip!(jax("")).options("--restart-grace 10m").python(source);
    let mut agents = start::<2>(&job);
    agents[0].wait_for("] begun");
    send(agents[0].pid_of("trainer", 1), SIGKILL);
    agents[0]
        .status_when(|status| status["phase"] == "stopping" && status["phase_seconds"].as_f64() > Some(1.0));
    job.open("go");
    agents.iter_mut().for_each(|agent| _ = agent.ends(0, &[]));
    assert_eq!(job.read("weights"), "whole");
}

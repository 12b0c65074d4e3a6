//! `paceline.Loop`, under the agent and under torchrun. survivors.rs has its crashes under the agent.

use crate::auto_resume::{
    LOOP, await_batches, batches, costs_no_step, finish, job, names, start, undisturbed,
};
use crate::harness::*;
use crate::real_torch::assert_learned;

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_preemption_costs_no_batch_with_workers_that_persist() {
    costs_no_step(1, "dgl", &format!("python3 {LOOP} --workers 1"), "0", &[20, 110]);
}

#[test]
#[ignore = "needs PyTorch: run `make test-long`"]
fn nor_under_fsdp2() {
    costs_no_step(2, "recent", &format!("python3 {LOOP} --under fsdp --epochs 2"), "0", &[20]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn under_torchrun_it_saves_and_resumes_by_itself_in_files_that_pytorch_loads() {
    let job = or_skip!(Job::new(1).with_python("dgl")).env("FAULTS", "1:30:update:kill");
    // As pip would: the package, and no hook.
    std::os::unix::fs::symlink(repository("python/paceline"), job.path("paceline")).unwrap();
    let script = repository("tests/programs/resuming/with_loop.py");
    let run = |arguments: &[&str]| {
        let mut command = job.on_host(0, "python3");
        job.start(command.env("PYTHONPATH", job.path("")).env("PYTHONDONTWRITEBYTECODE", "1").args(arguments))
    };
    let torchrun =
        ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"];
    let torchrun = [&torchrun[..], &[script.to_str().unwrap(), "--epochs=2"]].concat();
    run(&torchrun).ends(1, &[]);
    job.open("go-on");
    let log = run(&torchrun).ends(0, &["paceline: the training resumes from "]);
    assert_has(&log, &[&undisturbed(2, "dgl", &format!("python3 {LOOP} --epochs 2")).1]);
    assert!(
        names(&job, "out").len() == 2 && names(&job, "out")[1] == "loop-50.pt",
        "{:?}",
        names(&job, "out")
    );
    let load = "import torch; it = torch.load('out/loop-50.pt', weights_only=True); \
                print(it['paceline']['version'], it['totals'], list(it['model'])[0])";
    run(&["-c", load]).ends(0, &["1 {'rows': 400} 0.weight"]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn an_optimizer_that_it_was_not_given_is_refused_before_its_first_update() {
    let job = or_skip!(job(1, "dgl", &format!("python3 {LOOP} --forget"))).options("--max-restarts 0");
    job.agent(0).ends(1, &["this AdamW steps, but paceline.Loop was not given it"]);
    assert_eq!(batches(&job)[0].lines().count(), 2);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_example_needs_no_flag_and_a_second_run_trains_nothing() {
    let job = or_skip!(Job::new(1).with_python("dgl"));
    let job = job.command("python3 REPOSITORY/examples/loop/train.py --folder out --epochs 2");
    let (_, weights) = finish(&job, &mut start(&job, 1));
    let (log, again) = finish(&job, &mut start(&job, 1));
    assert!(weights == again && log.contains("at step 256") && !log.contains("] epoch"), "{log}");
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_sharded_example_is_extended_by_a_second_run() {
    let example = "python3 REPOSITORY/examples/fsdp2/train.py --folder out";
    let job = or_skip!(Job::new(1).with_python("recent")).options("--procs 2");
    let job = job.command(&format!("{example} --steps 40"));
    job.agent(0).ends(0, &[]);
    assert_learned(&job.command(example).agent(0).ends(0, &["loop-40.pt, at step 40"]), 2);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn each_way_to_write_a_loop_resumes_exactly() {
    let job = or_skip!(Job::new(1).with_python("dgl")).env("PYTHONDONTWRITEBYTECODE", "1");
    std::os::unix::fs::symlink(repository("python/paceline"), job.path("paceline")).unwrap();
    let mut command = job.on_host(0, "python3");
    command.env("PYTHONPATH", job.path("")).arg(repository("tests/programs/resuming/loop_styles.py"));
    let log = job.start(&mut command).ends(0, &[]);
    assert_eq!(log.matches("is exact").count(), 6, "{log}");
}

mod long {
    use super::*;

    #[test]
    #[ignore = "needs PyTorch: run `make test-long`"]
    fn sharded_state_goes_back_to_a_periodic_save_and_says_why() {
        for (python, under) in [("recent", "fsdp"), ("dgl", "zero")] {
            let command = format!("python3 {LOOP} --under {under} --by steps");
            let job = or_skip!(job(2, python, &command)).options("--save-every 1s");
            let mut agents = start(&job, 2);
            await_batches(&job, &mut agents[0], 70);
            send(agents[0].pid_of("trainer", 1), SIGKILL);
            let (log, weights) = finish(&job, &mut agents);
            assert_has(&log, &["a crash will go back to the last periodic save, as", "resumes from"]);
            assert_eq!(weights, undisturbed(2, python, &command).1, "{log}");
        }
    }
}

//! Causes and saves behind the real deepspeed, torchrun and Hydra.

use crate::harness::*;

/// Rank 1 runs its last argument when the gate `go` opens, and the other ranks wait.
const TRAIN: &str = "import os, sys, time
import torch, torch.distributed as dist
dist.init_process_group('gloo')
print('joined', flush=True)
while not (dist.get_rank() == 1 and os.path.exists('go')): time.sleep(0.02)
exec(sys.argv[-1])
";

fn deepspeed(machines: u32, arguments: &str) -> Result<Job, String> {
    let job = Job::isolated(machines)?.with_python("recent")?.env("DS_ACCELERATOR", "cpu").python(TRAIN);
    Ok(job
        .options("--max-restarts 0 --restart-grace 2s")
        .command(&format!("deepspeed --num_gpus 2 train.py {arguments}")))
}

#[test]
#[ignore = "needs DeepSpeed: run `make test`"]
fn under_deepspeed_the_stacks_and_the_cause_are_its_workers() {
    for (fault, cause) in [("'{}[7]'", "KeyError: 7"), ("'os.kill(os.getpid(), 9)'", "was killed by SIGKILL")]
    {
        let job = or_skip!(deepspeed(1, fault));
        let mut agent = job.agent(0);
        agent.wait_for_times("joined", 2);
        assert_has(&agent.exec(&["stacks"]).unwrap(), &["ranks 0 and 1", "train.py:5"]);
        job.open("go");
        agent.ends(1, &[&format!("the job failed: machine 0, trainer rank 1: {cause}")]);
    }
}

#[test]
#[ignore = "needs DeepSpeed: run `make test-long`"]
fn plain_deepspeed_spans_the_job_and_one_that_keeps_to_its_hostfile_is_no_success() {
    let job = or_skip!(deepspeed(2, "")).python(
        "import torch, torch.distributed as dist
dist.init_process_group('gloo')
total = torch.ones(1)
dist.all_reduce(total)
torch.optim.SGD([total], lr=1).step()
print('rank', dist.get_rank(), 'of', int(total))
dist.barrier()",
    );
    let job = job.command("bash -c 'deepspeed --num_gpus 2 train.py'");
    for (mut agent, rank) in job.agents::<2>().into_iter().zip([1, 3]) {
        agent.ends(0, &[&format!("rank {rank} of 4")]);
    }

    job.write("hosts", "localhost slots=2\n");
    let job = job.command("deepspeed --hostfile hosts --no_ssh_check --master_addr 127.0.0.1 train.py");
    for mut agent in job.agents::<2>() {
        agent.ends(
            2,
            &["a world of 2 ranks, but the job has at least 3", "try: run the script without deepspeed"],
        );
    }
}

#[test]
#[ignore = "needs Hydra: run `make test`"]
fn an_exception_that_hydra_prints_is_the_cause() {
    let source = "import hydra\n@hydra.main(version_base=None)\ndef main(config):\n    raise ValueError('bad rate')\nmain()\n";
    let job = or_skip!(Job::new(1).with_python("recent")).options("--max-restarts 0").python(source);
    job.agent(0).ends(1, &["trainer rank 0: ValueError: bad rate (node "]);
}

#[test]
#[ignore = "needs PyTorch and DeepSpeed: run `make test`"]
fn a_save_behind_a_launcher_has_the_whole_grace() {
    let source = "import signal, time
signal.signal(15, lambda *_: (time.sleep(33), print('saved', flush=True), exit()))
print('listening', flush=True)
time.sleep(600)
";
    let mut runs = Vec::new();
    for (python, launcher) in
        [("dgl", "torchrun"), ("recent", "torchrun"), ("recent", "deepspeed --num_gpus 1")]
    {
        let job =
            or_skip!(Job::isolated(1).and_then(|job| job.with_python(python))).env("DS_ACCELERATOR", "cpu");
        let job =
            job.options("--shutdown-grace 120s").python(source).command(&format!("{launcher} train.py"));
        let mut agent = job.agent(0);
        agent.wait_for("] listening");
        agent.signal(SIGTERM);
        runs.push((agent, job));
    }
    runs.iter_mut().for_each(|(agent, _)| drop(agent.ends(143, &["] saved"])));
}

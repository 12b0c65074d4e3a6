//! Jobs under a real Slurm, and under Open MPI's mpirun.

use crate::harness::*;

/// Counts its signals, and takes its time to save, with a loader whose workers it still needs.
const SAVES_ON_A_SIGNAL: &str = "import signal, time
import torch, torch.distributed as dist
dist.init_process_group('gloo')
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
stops_at = None
for step, _ in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=2)):
    heard = torch.tensor(len(signals))
    dist.all_reduce(heard)
    stops_at = stops_at or (step + 40 if heard else None)
    if step == 3:
        print('training', flush=True)
    if step == stops_at:
        break
    time.sleep(0.05)
print('saved after', len(signals), 'signal', flush=True)
";

const LIGHTNING: &str = "import os, time, torch, pytorch_lightning as pl
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
";

fn with_python(gpus: u32, name: &str) -> Result<Slurm, String> {
    Slurm::start(gpus)?.with_python(name)
}

#[test]
#[ignore = "needs Slurm: run `make test`"]
fn the_example_loses_no_step_to_a_requeue() {
    let slurm = or_skip!(with_python(2, "dgl"));
    slurm.run(
        "cp $REPOSITORY/examples/pytorch/train.py .
         sbatch $REPOSITORY/examples/slurm/train.sbatch --steps 99999 --save-every 99999 --pause 0.05 --loader-workers 1",
    );
    slurm.wait_for(1, " loss ", 2);
    assert_has(&slurm.run("agent status --slurm-job 1"), &["slurm-1.0", "Attempt 0 running"]);
    slurm.run("scontrol requeue 1");
    let saved = words_after(&slurm.wait_for(1, "saved at step ", 1), "saved at step ")[0].replace(',', "");
    // Slurm would let it wait for two minutes.
    eventually(|| {
        let _ = slurm.try_on("login", "scontrol update job 1 StartTime=now");
        slurm.try_on("login", "scontrol show job 1 | grep JobState=RUNNING")
    });
    slurm.wait_for(1, &format!("starting at step {saved}\n"), 1);
}

#[test]
#[ignore = "needs Slurm: run `make test`"]
fn scancel_and_a_time_limit_give_each_rank_one_signal_and_spare_its_loader() {
    let slurm = or_skip!(with_python(0, "dgl"));
    slurm.write("train.py", SAVES_ON_A_SIGNAL);
    for (job, command, end, state) in [
        (1, "python3 train.py", "scancel 1", "CANCELLED"),
        (2, "sh -c \"python3 train.py; true\"", "scontrol update job 2 EndTime=now+1", "TIMEOUT"),
    ] {
        slurm.run(&format!("sbatch --nodes 2 --time 60 --wrap 'srun agent run --procs 2 -- {command}'"));
        slurm.wait_for(job, "] training", 4);
        slurm.run(end);
        let log = slurm.ends(job, state);
        assert_eq!(log.matches("] saved after 1 signal").count(), 4, "{log}");
        assert!(!["pod", "preempted", "succeeded"].iter().any(|word| log.contains(word)), "{log}");
    }
}

#[test]
#[ignore = "needs Slurm: run `make test`"]
fn a_killed_agent_ends_the_job_unless_there_is_a_spare() {
    let slurm = or_skip!(Slurm::start(0));
    slurm.write(
        "train.sh",
        "[ $PACELINE_ATTEMPT = 1 ] && exit; echo $PPID > agent-$RANK; echo up; exec sleep 600",
    );
    for (job, tasks, spares, lost, state) in
        [(1, 2, 0, 1, "FAILED"), (2, 2, 0, 0, "FAILED"), (3, 3, 1, 1, "")]
    {
        let agent = format!("agent run --lost-after 2s --spares {spares} -- sh train.sh");
        slurm.run(&format!("sbatch --nodes 2 --ntasks {tasks} --wrap 'srun {agent}'"));
        slurm.wait_for(job, "] up", 2);
        slurm.run(&format!("kill -9 $(cat agent-{lost})"));
        match state {
            "" => _ = slurm.wait_for(job, "the job succeeded", 2),
            _ => assert_has(&slurm.ends(job, state), &["no task is started again"]),
        }
    }
}

#[test]
#[ignore = "needs Slurm: run `make test`"]
fn ranks_get_the_gpus_that_the_step_has() {
    let slurm = or_skip!(with_python(2, "dgl"));
    slurm.write(
        "show.py",
        "import os\nprint('has', '/'.join(os.getenv(it, '-') for it in ['LOCAL_RANK', 'CUDA_VISIBLE_DEVICES']))",
    );
    for (step, ranks) in [
        ("", "0/-"),
        ("--gpus-per-node 1", "0/0"),
        ("--gpus-per-node 2", "0/0,1 1/0,1"),
        ("--gpus-per-node 2 --ntasks 2", "0/0,1 1/0,1"),
        ("--gpus-per-task 1 --ntasks 2", "0/0 0/1"),
    ] {
        let log = slurm.run(&format!("srun --nodes 1 {step} agent run -- python3 show.py"));
        let mut seen = words_after(&log, "] has ");
        seen.sort();
        assert_eq!(seen.join(" "), ranks, "{log}");
        assert_eq!(log.contains("Slurm gave this step none"), step.is_empty(), "{log}");
    }
}

#[test]
#[ignore = "needs Slurm: run `make test`"]
fn lightning_runs_by_its_own_recipe_of_a_task_for_each_device() {
    let slurm = or_skip!(with_python(0, "older"));
    slurm.write(
        "train.py",
&format!("{LIGHTNING}{}", "trainer = pl.Trainer(accelerator='cpu', devices=2, num_nodes=2, strategy='ddp', max_steps=3, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 1)))
assert trainer.local_rank == int(os.environ['SLURM_LOCALID']) == int(os.environ['LOCAL_RANK'])
print('one of', trainer.world_size)"),
    );
    let log = slurm.run("srun --nodes 2 --ntasks-per-node 2 agent run --max-restarts 0 -- python3 train.py");
    assert_eq!(log.matches("one of 4").count(), 4, "{log}");
}

#[test]
#[ignore = "needs Slurm: run `make test`"]
fn lightning_still_saves_and_requeues_on_its_signal() {
    let slurm = or_skip!(with_python(0, "older"));
    slurm.write(
        "train.py",
        &format!(
            "{LIGHTNING}{}",
            "class Steps(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        print('step', trainer.global_step, flush=True)
        time.sleep(0.1)
trainer = pl.Trainer(accelerator='cpu', devices=1, max_epochs=-1, logger=False, callbacks=Steps())
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(9999, 1)))"
        ),
    );
    slurm.run(
        "sbatch --requeue --open-mode append --wrap 'srun agent run --max-restarts 0 -- python3 train.py'",
    );
    slurm.wait_for(1, "step 3", 1);
    slurm.run("scancel --signal USR1 1");
    eventually(|| slurm.try_on("login", "scontrol show job 1 | grep Restarts=1"));
    assert_eq!(slurm.run("ls hpc_ckpt_*").trim(), "hpc_ckpt_1.ckpt");
}

#[test]
#[ignore = "needs Slurm: run `make test`"]
fn a_job_goes_on_after_a_suspension_and_its_ranks_hear_each_signal_once() {
    let slurm = or_skip!(Slurm::start(0));
    let trainer = "trap 'echo heard' USR1; until [ -e go ]; do echo step; sleep 0.2 & wait; done";
    slurm.write("train.sh", trainer);
    let options = "--lost-after 4s --hang-timeout 6s --max-restarts 0";
    slurm.run(&format!("sbatch --nodes 2 --wrap 'srun agent run {options} -- bash train.sh'"));
    ["[trainer 0] step", "[trainer 1] step"].iter().for_each(|line| drop(slurm.wait_for(1, line, 1)));
    // It has to last longer than both limits.
    slurm.run("scontrol suspend 1; sleep 12; scontrol resume 1");
    slurm.wait_for(1, "back in contact", 2);
    slurm.run("scancel --signal USR1 1");
    slurm.wait_for(1, "] heard", 2);
    slurm.run("touch go");
    let log = slurm.ends(1, "COMPLETED");
    assert_eq!(log.matches("] heard").count(), 2, "{log}");
}

#[test]
#[ignore = "needs Slurm: run `make test`"]
fn a_job_is_closed_to_other_users_and_its_own_finds_it_among_others() {
    let slurm = or_skip!(Slurm::start(0));
    let by = |user: &str, script: &str| format!("runuser -u {user} -- env HOME=$PWD/{user} {script}");
    slurm.run("for user in user1 user2; do install -d -o $user $user; done");
    for job in [1, 2] {
        slurm.run(&by("user1", "sbatch --nodes 2 --wrap 'srun agent run -- sh -c \"echo up; sleep 600\"'"));
        slurm.wait_for(job, "] up", 2);
    }
    for host in ["login", "node2"] {
        assert_has(&slurm.try_on(host, &by("user1", "SLURM_JOB_ID=2 agent status")).unwrap(), &["slurm-2.0"]);
        slurm.try_on(host, &by("user2", "agent status --slurm-job 2")).unwrap_err();
    }
    let joins = "agent run --job slurm-1.0 --machines 2 --machine-id 1 --leader node1:21007 -- true";
    assert_has(&slurm.try_on("login", &by("user2", joins)).unwrap_err(), &["token"]);
    assert_has(&slurm.run(&by("user1", "agent status --slurm-job 1")), &["Attempt 0 running"]);

    slurm.run(
        "scancel 1 2; sbatch --array 1-2 --nodes 2 --wrap 'srun -N1 -n1 -w node2 agent run -- sleep 600'",
    );
    eventually(|| slurm.try_on("login", "agent status --slurm-job 3_1 | grep 'Attempt 0 running'"));
    slurm.run("scancel 3");

    // Homes that are not shared give no token, and the job still runs.
    let log = slurm.run("HOME=/tmp srun --nodes 2 agent run -- true");
    assert_has(&log, &["the job succeeded", "no token"]);
}

#[test]
#[ignore = "needs Slurm and Open MPI: run `make test`"]
fn the_agents_of_one_mpirun_make_one_job() {
    let slurm = or_skip!(tool("mpirun").and_then(|_| with_python(0, "dgl")));
    slurm.write(
        "train.py",
        "import os, torch, torch.distributed as dist
dist.init_process_group('gloo')
total = torch.ones(1)
dist.all_reduce(total)
assert os.environ['PACELINE_ATTEMPT'] == '1' or dist.get_rank() == 0
dist.barrier()
print('one of', int(total), flush=True)",
    );
    let mpirun =
        "mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2 agent run -- python3 train.py";
    for allocation in ["", "salloc --nodes 2"] {
        let log = slurm.run(&format!("{allocation} {mpirun}"));
        assert!(!log.contains('\x1b'), "{log:?}");
        assert!(log.contains("platform MPI") && log.matches("] one of 2").count() == 2, "{log}");
    }
}

//! Jobs whose commands exit 0 though the training failed, and their healthy look-alikes.

use crate::harness::*;

/// Joins the job's group, or makes a step, or neither, and then runs its second argument.
const TRAIN: &str = "import ctypes, os, subprocess, sys, time
import torch, torch.distributed as dist
def step():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()
def join(): dist.init_process_group('gloo')
def join_alone(): dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)
def probe(): pass
def fail(*_): join(); {}[7]
def trial(then): return subprocess.Popen([sys.executable, 'train.py', 'step', then], stdout=subprocess.PIPE)
if __name__ == '__main__':
    globals()[sys.argv[1]]()
    exec(sys.argv[2])
";

fn job(machines: u32, script: &str) -> Result<Job, String> {
    Ok(Job::new(machines).with_python("dgl")?.options("--max-restarts 0").python(TRAIN).shell(script))
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_trainer_that_dies_fails_the_job_whatever_its_wrapper_exits() {
    for (script, code, cause) in [
        ("python3 train.py join '{}[\"labels\"]' | tee log", 1, "KeyError: 'labels'"),
        (
            "python3 train.py probe 'rank = torch.multiprocessing.Process(target=fail); rank.start(); rank.join()'",
            1,
            "rank 0: KeyError: 7",
        ),
        ("python3 train.py probe 'torch.multiprocessing.spawn(fail)' | cat", 1, "rank 0: KeyError: 7"),
        ("python3 train.py probe 'torch.optim.SGD([torch.zeros(1)], lr=1); {}[8]'; :", 1, "KeyError: 8"),
        ("torchrun train.py probe 'import absent' 2>&1 | tee log", 1, "No module named 'absent'"),
        ("MASTER_PORT=none python3 train.py join pass | cat", 1, "ValueError"),
        ("python3 train.py step 'raise SystemExit(3)' || true", 3, "exited with code 3"),
        ("python3 train.py join 'os._exit(4)'; python3 -c pass", 4, "exited with code 4"),
        ("python3 train.py join 'os.kill(os.getpid(), 9)' | cat", 1, "killed"),
        ("python3 train.py join 'ctypes.string_at(0)' 2>&1 | cat", 1, "was killed by SIGSEGV at "),
        (
            "python3 train.py probe 'subprocess.run([sys.executable, \"train.py\", \"join\", \"1/0\"], check=True)'; :",
            1,
            "ZeroDivisionError",
        ),
        (
            "torchrun --nproc-per-node 2 train.py join '1 / (1 - dist.get_rank()); time.sleep(600)' | cat",
            1,
            "rank 1: ZeroDivisionError",
        ),
        ("python3 train.py join 'open(\"up\", \"w\"); time.sleep(4); 1/0' & gate up", 1, "ZeroDivisionError"),
    ] {
        let job = or_skip!(job(1, script));
        let mut agent = job.agent(0);
        agent.ends(code, &["the job failed: machine 0, trainer rank"]);
        assert_has(agent.termination_log().lines().next().unwrap(), &[cause]);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn what_a_healthy_job_gets_over_fails_nothing() {
    let pool = "worker = torch.multiprocessing.get_context(\"spawn\").Process(target=step); worker.start(); worker.join()";
    for (script, saying) in [
        ("python3 train.py join 1/0 || python3 train.py join 'print(6 * 7)'", "] 42"),
        (
            "python3 train.py probe 1/0; python3 train.py join 'os._exit(0)' | cat",
            "after a Python process of it raised ZeroDivisionError",
        ),
        (
            "python3 train.py join 'worker = torch.multiprocessing.Process(target=lambda: 1/0); worker.start(); worker.join()' | cat",
            "ZeroDivisionError",
        ),
        (
            "python3 train.py join 'subprocess.run([sys.executable, \"train.py\", \"step\", \"1/0\"])' | cat",
            "ZeroDivisionError",
        ),
        ("python3 train.py probe 'print(\"code\", trial(\"1/0\").wait())'", "] code 1"),
        (
            "python3 train.py probe 'it = trial(\"print(); time.sleep(600)\"); it.stdout.read(1); it.kill()'",
            "the job succeeded",
        ),
        ("for rate in 1 0; do python3 train.py step 1/$rate || echo skipped; done", "] skipped"),
        (
            "python3 train.py step 'open(\"on\", \"w\"); time.sleep(600)' & gate on; kill $!; wait",
            "was stopped",
        ),
        ("python3 train.py step pass; echo 1/0 > plot.py; python3 plot.py | tee log", "ZeroDivisionError"),
        ("python3 train.py step 'os.execlp(\"echo\", \"echo\", \"uploaded\")' | cat", "] uploaded"),
        (&format!("python3 train.py probe '{pool}; print(6 * 7)' | cat"), "] 42"),
    ] {
        or_skip!(job(1, script)).agent(0).ends(0, &[saying]);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn ranks_that_train_apart_end_the_job_unless_that_is_meant() {
    for (script, options, code, is_named) in [
        ("torchrun --standalone --nnodes 1 train.py join 'step(); time.sleep(600)'", "", 2, true),
        ("torchrun --standalone --nnodes 1 train.py join 'step()'", "--independent", 0, false),
        ("python3 train.py join_alone 'step()'", "", 0, true),
        ("python3 train.py join_alone pass", "", 0, true),
        ("python3 train.py step pass", "", 0, false),
        ("python3 train.py join_alone pass && python3 train.py join 'step(); dist.barrier()'", "", 0, false),
    ] {
        let job = or_skip!(job(2, script)).options(options);
        for mut agent in job.agents::<2>() {
            let log = agent.ends(code, &[]);
            let saying = ["a world of 1 rank, but the job has at least 2", "--independent"];
            assert_eq!(saying.map(|words| log.contains(words)), [is_named; 2], "{log}");
        }
    }
}

#[test]
fn a_pipeline_hides_no_failure_before_the_training_and_a_probe_fails_nothing() {
    for (script, code, saying) in [
        ("python3 bad.py | tee log", 1, "rank 0: a Python module is missing"),
        ("python3 good.py; python3 -u -m bad 2>&1 | tee log; python3 -c pass", 1, "module is missing"),
        ("timeout 60 python3 -W ignore bad.py | python3 good.py", 1, "module is missing"),
        ("sh -c 'python3 good.py --rate | tee log'", 2, "unrecognized arguments: --rate"),
        ("python3 bad.py | tee log; python3 good.py", 0, ""),
        ("python3 -c 'import absent' | cat", 0, ""),
        ("python3 good.py; python3 bad.py || true", 0, ""),
        ("count=$(python3 bad.py) || count=1", 0, ""),
        ("{ python3 bad.py || true; echo trained; } | tee log", 0, ""),
        ("exec > >(tee log); python3 bad.py || true", 0, ""),
        ("echo 'while 1: print()' > list.py; python3 list.py | head -1", 0, ""),
    ] {
        let job = Job::new(1).options("--max-restarts 0").shell(script);
        job.write("bad.py", "import absent\n");
        job.write("good.py", "import argparse\nargparse.ArgumentParser().parse_args()\n");
        job.agent(0).ends(code, &[saying]);
    }
}

#[test]
fn a_machine_that_is_lost_after_its_part_of_a_success_does_not_train_again() {
    for (job, lost) in [(Job::new(2), 0), (Job::new(2).standalone(), 1)] {
        let job = job.shell("echo training; [ $RANK = 1 ] || gate end");
        let _coordinator = (lost == 1).then(|| job.coordinator(""));
        // The third never comes, so the others stay a while after the verdict.
        let agent = |machine| {
            job.start(&mut job.bare_agent(machine, None, &format!("{} --spares 1", job.identity(machine))))
        };
        let mut agents = [0, 1].map(agent);
        agents[0].status_when(|status| status["machines"][1]["state"] == "done");
        agents[1].signal(SIGSTOP);
        job.open("end");
        agents[0].wait_for("the job succeeded");
        agents[lost].signal(SIGKILL);
        agents[lost].ends(137, &[]);
        if lost == 0 {
            agents[1].signal(SIGCONT);
        }
        let mut replacement = agent(lost as u16);
        replacement.wait_for("the job succeeded");
        if !replacement.has_exited() {
            replacement.signal(SIGTERM);
        }
        assert!(!replacement.ends(0, &[]).contains("] training"));
    }
}

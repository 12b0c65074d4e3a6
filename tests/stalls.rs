//! What becomes of real PyTorch that stops, or slows down, at the default settings.

use serde_json::Value;

use crate::harness::*;
use crate::notify::Hook;

/// On loopback, where a [`Hook`] can be reached.
fn troubled(trouble: &str, options: &str) -> Result<Job, String> {
    let job = Job::new(2).with_python("recent")?.options(options);
    let job = job.command("python3 -B REPOSITORY/tests/programs/corpus/with_ddp.py");
    job.write("trouble-0", trouble);
    Ok(job)
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_stall_is_named_on_every_pod_stops_nothing_and_leaves_its_records() {
    let hook = Hook::start(&[]);
    let job = or_skip!(troubled("stuck_loader 1", "--log-dir logs")).env("PACELINE_NOTIFY", &hook.url);
    let mut agents = job.agents::<2>();
    for agent in &mut agents {
        let words = [
            "rank 0 waits in all_reduce ",
            "; rank 1 (machine 1) has not entered it, and is waiting for its data loader, whose worker is at ",
            "in read_shard",
        ];
        assert_has(&agent.wait_for("the job keeps running"), &words);
    }
    let status = agents[1].status_when(|status| status["stall"].is_object());
    assert!(status["attempt"] == 0 && status["stall"]["rank"] == 1 && status["step"] == 11, "{status}");
    agents[0].signal(SIGINT);
    agents.iter_mut().for_each(|agent| drop(agent.ends(130, &[])));
    assert_eq!(hook.events(), ["stall", "cancelled"]);
    job.start(job.on_host(0, AGENT).args(["history", "test"])).ends(0, &["during a stall", "in read_shard"]);
    for rank in [0, 1] {
        let records =
            job.read(&format!("logs/{}/attempt-0/gloo-records-{rank}.json", status["run"].as_str().unwrap()));
        assert!(serde_json::from_str::<Value>(&records).unwrap()["entries"][20].is_object());
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_scripts_own_timeout_is_blamed_on_the_rank_that_never_came() {
    let source = "import datetime, time, torch, torch.distributed as dist
dist.init_process_group('gloo')
group = dist.new_group(timeout=datetime.timedelta(seconds=30))
dist.barrier()
if dist.get_rank() == 1: time.sleep(600)
dist.all_reduce(torch.ones(1), group=group)
";
    let job = or_skip!(Job::new(2).with_python("recent")).options("--max-restarts 0").python(source);
    let cause = "machine 1, trainer rank 1: a collective failed after no progress for ";
    for mut agent in job.agents::<2>() {
        agent.ends(1, &[cause, "train.py:5", "Then machine 0, trainer rank 0: ", "Timed out waiting"]);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_deadlock_fails_the_attempt_with_no_flag() {
    let job = or_skip!(troubled("extra 0", "--max-restarts 0"));
    for mut agent in job.agents::<2>() {
        agent.ends(
            1,
            &[
                "machine 0, trainer rank 0: deadlock: rank 0 (machine 0) is in barrier ",
                "is in all_reduce ",
                " (2000 Float), at ",
            ],
        );
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn auto_restarts_an_idle_rank_and_spares_one_that_works_or_is_being_debugged() {
    let start = |trouble| troubled(trouble, "--hang-timeout auto").map(|job| (job.agents::<2>(), job));
    let (debugged, _job) = or_skip!(start("debugger 1"));
    let (working, _job) = or_skip!(start("gil 1"));
    debugged[0].status_when(|status| {
        status["stall"]["summary"].as_str().is_some_and(|it| it.contains("in a debugger"))
    });
    working[0].status_when(|status| status["stall"]["rank"] == 1);
    // It begins later than the others, and its restart takes longer than one more look at them.
    let ([mut idle, _other], _job) = or_skip!(start("sleep 1"));
    assert_has(
        &idle.wait_for("attempt 1 starts"),
        &["(restart 1 of 3): machine 1, trainer rank 1: no progress for "],
    );
    for agents in [debugged, working] {
        assert_eq!(agents[0].status_when(|_| true)["failures"][0], Value::Null);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn across_groups_the_end_of_the_chain_is_blamed() {
    let source = "import time, torch, torch.distributed as dist
dist.init_process_group('gloo')
rank, pair, three = dist.get_rank(), dist.new_group([2, 3]), dist.new_group([0, 1, 2])
print('joined')
if rank == 3: time.sleep(600)
if rank == 2: dist.broadcast(torch.ones(1), 3, pair)
dist.all_reduce(torch.ones(1), group=three)
";
    let job = or_skip!(Job::new(2).with_python("recent"))
        .options("--procs 2 --hang-timeout 5s --max-restarts 0")
        .python(source);
    let cause = "machine 1, trainer rank 3: no progress for";
    for mut agent in job.agents::<2>() {
        agent.ends(
            1,
            &[
                cause,
                "rank 2 waits in broadcast 1; rank 3 (machine 1) has not",
                "ranks 0 and 1 wait in other groups",
            ],
        );
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_slow_loader_is_told_from_slow_computing_and_a_spare_takes_over() {
    let hook = Hook::start(&[]);
    let job = or_skip!(troubled("slow_loader 1", "--spares 1 --replace-stragglers --max-restarts 0"))
        .env("PACELINE_NOTIFY", &hook.url);
    let mut agents = [0, 1, 2].map(|machine| job.agent(machine));
    let log = agents[0].wait_for("attempt 1 starts");
    assert_has(
        &log,
        &["does not count as a restart: machine 1: rank 1 is ", "the time goes to waiting for data"],
    );
    agents[2].wait_for("attempt 1 starts on machine 2, in slot 1");
    until("both are posted", || hook.events() == ["straggler", "restart"]);
}

/// Rank 0 alone evaluates for longer than a stall takes to be named, and the ranks save at their own speeds.
#[test]
#[ignore = "needs PyTorch: run `make test-long`"]
fn long_evaluations_and_uneven_saves_on_a_busy_machine_are_left_alone() {
    let source = "import multiprocessing, time, torch, torch.distributed as dist
def burn():
    while True: pass
def evaluate(): time.sleep(50)
def save_checkpoint(): time.sleep(dist.get_rank())
multiprocessing.get_context('fork').Process(target=burn, daemon=True).start()
dist.init_process_group('gloo')
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in range(1, 601):
    model(torch.ones(256, 256)).sum().backward()
    optimizer.step()
    if step % 100 == 0: print('made', step)
    if step % 200 == 0: save_checkpoint()
    if step == 600: multiprocessing.active_children()[0].kill()
if dist.get_rank() == 0: evaluate()
dist.barrier()
";
    let job = or_skip!(Job::new(2).with_python("recent"))
        .options("--procs 2 --hang-timeout auto --max-restarts 0")
        .python(source);
    let mut agents = job.agents::<2>();
    for step in (100..=600).step_by(100) {
        agents[0].wait_for(&format!("made {step}"));
    }
    for mut agent in agents {
        agent.wait_for("rank 0 (machine 0) has not entered it, and is evaluating at ");
        let log = agent.ends(0, &["reached step 600"]);
        assert!(!log.contains("straggler"), "{log}");
    }
}

#[test]
fn a_process_that_outlasts_its_grace_has_its_stack_logged_before_sigkill() {
    let source = "import signal, time\ndef save(*_): time.sleep(600)\nsignal.signal(15, save)\nprint('up')\ntime.sleep(600)\n";
    let job = Job::new(1).options("--shutdown-grace 2s").python(source);
    let mut agent = job.agent(0);
    agent.wait_for("] up");
    agent.signal(SIGTERM);
    agent.ends(143, &["these have not exited:", "train.py:2 in save", "sending SIGKILL"]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_thread_that_holds_up_the_exit_is_named_and_the_training_is_not_repeated() {
    let source = "import os, queue, sys, threading, torch, torch.distributed as dist
def save_when_asked(): queue.Queue().get()
dist.init_process_group('gloo')
torch.optim.SGD([torch.zeros(1)], lr=1).step()
dist.barrier()
if dist.get_rank() == 1:
    threading.Thread(target=save_when_asked).start()
    sys.exit(int(os.environ['CODE']))
";
    let job = |code, options| {
        Job::new(2).with_python("dgl").map(|job| job.env("CODE", code).options(options).python(source))
    };
    let (held, failed) = (or_skip!(job("0", "--hang-timeout auto")), or_skip!(job("3", "--max-restarts 0")));
    let (held, failed) = (held.agents::<2>(), failed.agents::<2>());
    for mut agent in failed {
        agent.ends(3, &["trainer rank 1: SystemExit: 3"]);
    }
    for mut agent in held {
        let cause = "never retried: machine 1, trainer rank 1: no exit: ";
        agent.ends(1, &[cause, "is finished, but held up at ", "train.py:2 in save_when_asked", "1 attempt"]);
    }
}

fn stacks_of_hidden_hang(python: &str, case: &str) -> Result<String, String> {
    let job = Job::new(2).with_python(python)?;
    let job = job.command(&format!("python3 -B REPOSITORY/tests/programs/hidden_hangs.py {case}"));
    let mut agents = job.agents::<2>();
    agents[1].wait_for("] stuck");
    Ok(eventually(|| {
        agents[0]
            .exec(&["stacks"])
            .and_then(|it| if it.contains("rank 0 waits in") { Ok(it) } else { Err(it) })
    }))
}

#[test]
#[ignore = "needs Datasets: run `make test`"]
fn a_hang_in_a_streams_thread_names_the_users_line() {
    for case in ["in_a_stream", "in_a_prefetcher_beside_another_thread"] {
        let stacks = or_skip!(stacks_of_hidden_hang("extras", case));
        assert_has(
            stacks.lines().next().unwrap(),
            &["rank 1 (machine 1) has not entered it", "in get_stuck"],
        );
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_process_that_writes_an_asynchronous_save_is_no_rank() {
    let stacks = or_skip!(stacks_of_hidden_hang("recent", "beside_dcps_helper"));
    assert_has(&stacks, &["rank 1 (machine 1) has not entered it, and is at ", "in get_stuck"]);
    assert_eq!(stacks.matches("\ntrainer rank").count(), 2, "{stacks}");
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_last_rank_may_log_for_the_others() {
    let source = "import time, torch, torch.distributed as dist
dist.init_process_group('gloo')
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0)
for step in range(500):
    model(torch.ones(1) * dist.get_rank()).backward()
    optimizer.step()
    if dist.get_rank() == 1: time.sleep(0.02); print(step, flush=True)
";
    let job = or_skip!(Job::new(2).with_python("dgl")).python(source);
    assert!(!job.agents::<2>().map(|mut agent| agent.ends(0, &[])).concat().contains("straggler"));
}

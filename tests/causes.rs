//! Causes that explain themselves, and what is done between attempts.

use crate::harness::*;

fn once() -> Job {
    Job::new(1).options("--max-restarts 0 --procs 1")
}

#[test]
#[ignore = "needs a cgroup: run `make test`"]
fn out_of_memory_is_named_by_the_cgroups_counter() {
    let limit = or_skip!(Cgroup::new("memory", "memory.limit_in_bytes", "200M"));
    let hog = once().python("hoard = [b'x' * (1 << 20) + b'y' for _ in range(1000)]\nhoard = [item * 2 for item in hoard * 1000]\n");
    hog.wrapped_agent(0, &limit.wrapper())
        .ends(1, &["the pod is out of memory: was killed by SIGKILL", "try: raise the pod's memory limit"]);
    // The counter is not 0 now, and that is no evidence against a later kill.
    let log =
        once().shell("kill -KILL $$").wrapped_agent(0, &limit.wrapper()).ends(1, &["was killed by SIGKILL"]);
    assert!(!log.contains("out of memory"));
}

#[test]
fn well_known_errors_come_with_what_to_try() {
    for (source, cause) in [
        (
            "import no_such_module",
            "a Python module is missing: ModuleNotFoundError: No module named 'no_such_module'",
        ),
        (
            "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')",
            "the GPU is out of memory: RuntimeError",
        ),
    ] {
        once().python(source).agent(0).ends(1, &[cause, "  try: "]);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn torchs_error_file_gives_the_cause_without_the_hook() {
    let source = "from torch.distributed.elastic.multiprocessing.errors import record\n@record\ndef main():\n    raise ValueError('recorded')\nmain()\n";
    let job = or_skip!(once().with_python("dgl")).options("--no-python-hook").python(source);
    job.agent(0).ends(1, &["trainer rank 0: ValueError: recorded (then exited with code 1)"]);
}

#[test]
fn a_fatal_exit_code_is_never_retried() {
    let job = Job::new(2)
        .options("--fatal-exit-codes 3,64-78")
        .shell("[ $RANK = 0 ] && hold; exit $((63 + PACELINE_ATTEMPT))");
    for mut agent in job.agents::<2>() {
        assert!(!agent.ends(64, &["attempt 1 starts", "this cause is never retried"]).contains("attempt 2"));
    }
}

#[test]
fn only_repeated_early_exits_are_spaced_out() {
    let exits = Job::new(1).options("--max-restarts 2").shell("exit 1").agent(0).ends(1, &[]);
    let (_, after_first_restart) = exits.split_once("attempt 1 starts").unwrap();
    assert!(
        exits.matches("the next waits").count() == 1 && after_first_restart.contains("the next waits 1s"),
        "{exits}"
    );
    assert!(
        !Job::new(1)
            .shell("kill -KILL $$")
            .agent(0)
            .ends(1, &["attempt 3 starts"])
            .contains("the next waits")
    );
}

#[test]
fn the_command_before_a_restart_runs_when_every_machine_has_stopped() {
    let job = Job::new(2).options("--before-restart 'cat half-written; rm -f half-written-$MACHINE_ID; echo before $PACELINE_ATTEMPT'").shell(
        "[ $PACELINE_ATTEMPT = 1 ] && exec test ! -e half-written-0 -a ! -e half-written-1
         touch half-written-$RANK; [ $RANK = 0 ] && { gate up; exit 1; }
         trap 'sleep 0.3; echo last write > half-written; exit' TERM; touch up; sleep 600 & wait",
    );
    for mut agent in job.agents::<2>() {
        assert!(
            !agent
                .ends(0, &["[before-restart] last write", "[before-restart] before 1"])
                .contains("attempt 2")
        );
    }
    let failing = Job::new(1).options("--before-restart 'exit 5'").shell("exit 1");
    failing.agent(0).ends(5, &["--before-restart: exited with code 5"]);
}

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
    job.agent(0).ends(1, &["trainer rank 0: ValueError: recorded"]);
}

#[test]
fn an_exceptions_colours_stay_out_of_the_cause() {
    let job = once().python(r"raise ValueError('only if you \x1b[1mtrust\x1b[0m it')");
    let log = job.agent(0).ends(1, &["rank 0: ValueError: only if you trust it"]);
    assert!(!log.contains(char::REPLACEMENT_CHARACTER), "{log}");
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
        exits.matches("the next one waits").count() == 1
            && after_first_restart.contains("the next one waits 1s"),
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

#[test]
fn a_crash_in_native_code_names_the_users_innermost_function() {
    let source = "import ctypes\ndef load():\n    ctypes.string_at(0)\nload()\n";
    for script in ["exec python3 train.py", "python3 train.py; exit $?"] {
        once().python(source).shell(script).agent(0).ends(1, &["SIGSEGV at ", "train.py:3 in load\n"]);
    }
}

#[test]
fn running_out_of_files_is_named_though_no_file_can_be_opened_to_say_so() {
    let job = once()
        .python("kept = [open('/dev/null') for _ in range(99)]")
        .shell("ulimit -n 40; exec python3 train.py");
    job.agent(0).ends(1, &["too many open files: OSError: [Errno 24]", "try: raise `ulimit -n`"]);
}

#[test]
fn a_trainers_own_python_subprocess_is_no_launcher_whatever_its_variables() {
    let source = "import os, subprocess, sys
clean = {name: value for name, value in os.environ.items() if not name.startswith('TORCHELASTIC')}
subprocess.run([sys.executable, '-c', 'import absent'], env=clean)
raise ValueError('the real one')
";
    for procs in [1, 2] {
        let job = once().options(&format!("--procs {procs}")).python(source);
        job.agent(0).ends(1, &[": ValueError: the real one (node "]);
    }
}

#[test]
fn a_rank_that_finished_is_the_cause_of_its_peers_error_and_of_nothing_else() {
    for (error, cause) in [
        (
            "Connection closed by peer",
            "machine 0, trainer rank 0: finished while other ranks still needed it",
        ),
        ("loss is NaN", "machine 1, trainer rank 1: exited with code 1"),
    ] {
        let job = Job::new(2)
            .options("--max-restarts 0")
            .shell(&format!("[ $RANK = 0 ] || {{ gate go; echo {error}; exit 1; }}"));
        let mut agents = job.agents::<2>();
        agents[0].status_when(|status| status["machines"][0]["state"] == "done");
        job.open("go");
        agents.iter_mut().for_each(|agent| drop(agent.ends(1, &[&format!("the job failed: {cause}")])));
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_loader_workers_exception_and_a_full_disk_are_one_short_line() {
    let loader = "import torch
class Rows(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return {}['label']
list(torch.utils.data.DataLoader(Rows(), sampler=[0], num_workers=1))
";
    let job = or_skip!(once().with_python("dgl")).python(loader);
    job.agent(0).ends(1, &["trainer rank 0: KeyError: 'label' (in DataLoader worker process 0) (node "]);

    let job = or_skip!(Job::isolated(1).and_then(|job| job.with_python("dgl"))).options("--max-restarts 0");
    let job = job.python("import torch\ntorch.save(torch.zeros(1 << 20), 'volume/model.pt')\n");
    job.wrapped_agent(0, "mkdir volume && mount -t tmpfs -o size=64k none volume && exec \"$@\"").ends(
        1,
        &[&job.path("volume").display().to_string(), " is full: RuntimeError", "try: remove old checkpoints"],
    );
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_lock_of_an_extension_build_that_was_stopped_does_not_hold_up_the_next_attempt() {
    let source = "import os, time
from torch.utils import cpp_extension
def build(*_, **__):
    open('building', 'w')
    time.sleep(600 if os.environ['PACELINE_ATTEMPT'] == '0' else 0)
cpp_extension._write_ninja_file_and_build_library = build
cpp_extension._import_module_from_library = lambda *_, **__: print('built')
cpp_extension.load_inline('op', '', build_directory='.')
";
    let job = or_skip!(Job::new(2).with_python("dgl")).python(source);
    let job = job.shell("[ $RANK = 0 ] && exec python3 train.py; gate building; [ $PACELINE_ATTEMPT = 1 ]");
    let [mut builder, _other] = job.agents();
    builder.ends(0, &["removed 1 file that attempt 0 left behind", "] built"]);

    // The builder's pod is lost, and no agent knows of its lock.
    let job = or_skip!(Job::new(2).with_python("dgl"))
        .python(source)
        .shell("[ $RANK = 0 ] || exec python3 train.py");
    let [_leader, mut builder] = job.agents();
    until("it builds", || job.path("building").exists());
    builder.signal(SIGKILL);
    builder.ends(137, &[]);
    job.agent(1).ends(0, &["] built"]);
}

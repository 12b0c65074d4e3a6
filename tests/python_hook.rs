//! The Python hook, with the system's Python.

use crate::harness::*;

const LINGERS: &str = "import atexit, time\natexit.register(time.sleep, 600)\n";

fn once(job: Job) -> Job {
    job.options("--max-restarts 0 --procs 1")
}

#[test]
fn an_exception_is_the_cause_with_its_traceback() {
    let job = once(Job::new(1)).python("def step():\n    raise ValueError('boom')\nstep()\n");
    job.agent(0).ends(
        1,
        &["trainer rank 0: ValueError: boom (then exited with code 1)", "|   File ", "line 2, in step"],
    );
}

#[test]
fn a_trainer_that_raises_and_never_exits_is_a_failure_behind_a_wrapper_too() {
    let job = once(Job::new(1))
        .python(&format!("{LINGERS}raise KeyError('x')\n"))
        .shell("python3 train.py; echo unreached");
    assert!(!job.agent(0).ends(1, &["KeyError: 'x' (then did not exit)"]).contains("] unreached"));
}

#[test]
fn under_dgl_a_replaced_excepthook_and_sys_exit_are_seen_too() {
    let replaced = "import sys\nsys.excepthook = lambda *_: None\nraise KeyError('x')\n";
    let exits = "import sys\ndef main():\n    sys.exit(3)\nmain()\n";
    let jobs = [(replaced, "KeyError: 'x'"), (exits, "SystemExit: 3")];
    let jobs = jobs.map(|(source, cause)| {
        (once(Job::new(1)).env("DGL_ROLE", "client").python(&format!("{LINGERS}{source}")), cause)
    });
    for (mut agent, cause) in jobs.each_ref().map(|(job, cause)| (job.agent(0), cause)) {
        agent.ends(1, &[&format!("{cause} (then did not exit)")]);
    }
}

#[test]
fn exceptions_that_the_program_got_over_are_no_cause() {
    let job = once(Job::new(1)).env("DGL_ROLE", "client").python(
        "import multiprocessing, subprocess, sys, threading\n\
         def fail():\n    raise ValueError('handled')\n\
         for kind in threading.Thread, multiprocessing.get_context('fork').Process:\n    task = kind(target=fail)\n    task.start()\n    task.join()\n\
         subprocess.run([sys.executable, '-c', 'raise ValueError(\"handled\")'])\n\
         try:\n    sys.exit(3)\nexcept SystemExit:\n    pass\n",
    );
    let job = job.shell("python3 -c 'import absent'; python3 train.py; exit 6");
    job.agent(0).ends(6, &["the job failed: machine 0, trainer rank 0: exited with code 6"]);
}

#[test]
fn the_users_sitecustomize_still_runs_and_sys_path_is_as_it_was() {
    let job = Job::new(1).python(
        "import sys, sitecustomize\nprint('mine is', sitecustomize.MINE, 'path', ':'.join(sys.path))\n",
    );
    job.write("lib/sitecustomize.py", "MINE = True\n");
    let job = job.env("PYTHONPATH", "lib");
    let paths = ["", "--no-python-hook"]
        .map(|options| words_after(&job.agent_with(0, options).ends(0, &[]), "mine is True path ").concat());
    assert!(paths[0] == paths[1] && paths[0].contains("/lib:"), "{paths:?}");
}

#[test]
#[ignore = "needs Python 3.6: run `make test`"]
fn the_hook_works_on_python_3_6() {
    let job = or_skip!(once(Job::new(1)).with_python("oldest")).python(
        "import os, sys, time\nprint('version', sys.version_info[:2])\nwhile not os.path.exists('go'): time.sleep(0.02)\nraise ValueError('b\\xf6om')\n",
    );
    let mut agent = job.agent(0);
    agent.wait_for("version (3, 6)");
    assert_has(&agent.exec(&["stacks"]).unwrap(), &["train.py:3 in <module>"]);
    job.open("go");
    agent.ends(1, &["ValueError: böom (then exited with code 1)"]);
}

//! The Python hook, with the system's Python.

use crate::harness::*;

const LINGERS: &str = "import atexit, time\natexit.register(time.sleep, 600)\n";

fn once(job: Job) -> Job {
    job.options("--max-restarts 0 --procs 1 --restart-grace 1s")
}

#[test]
fn an_exception_is_the_cause_with_its_traceback() {
    let job = once(Job::new(1)).python("def step():\n    raise ValueError('boom')\nstep()\n");
    job.agent(0).ends(1, &["trainer rank 0: ValueError: boom", "|   File ", "line 2, in step"]);
}

#[test]
fn a_trainer_that_raises_and_never_exits_is_a_failure_behind_a_wrapper_too() {
    let job = once(Job::new(1))
        .python(&format!("{LINGERS}raise KeyError('x')\n"))
        .shell("python3 train.py; echo unreached");
    assert!(!job.agent(0).ends(1, &["KeyError: 'x'"]).contains("] unreached"));
}

#[test]
fn other_pythons_of_the_wrapper_and_an_emptied_temporary_folder_hide_no_exception() {
    let job = once(Job::new(1))
        .options("--setup 'rm -r $TMPDIR/paceline-agent-*'")
        .python(&format!("{LINGERS}raise KeyError('x')\n"));
    let job = job.shell("gate go; (while sleep 0.5; do python3 -c pass; done) & python3 train.py");
    let mut agent = job.agent(0);
    agent.pid_of("trainer", 0);
    job.open("go");
    agent.ends(1, &["KeyError: 'x'"]);
}

#[test]
fn exit_handlers_have_the_restart_grace_to_finish() {
    let source =
        "import atexit, time\natexit.register(lambda: (time.sleep(3.5), print('flushed')))\nraise KeyError\n";
    once(Job::new(1))
        .options("--restart-grace 1m")
        .python(source)
        .agent(0)
        .ends(1, &["] flushed", "trainer rank 0: KeyError"]);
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
    let job = job.shell("python3 train.py; python3 -c 'import absent'; echo disk is full; exit 6");
    job.agent(0).ends(6, &["the job failed: machine 0, trainer rank 0: exited with code 6"]);
}

#[test]
fn excepthook_reports_a_failure_only_when_python_itself_calls_it() {
    let logs = "import code, sys
ours = sys.excepthook
def chained(*error): ours(*error)
sys.excepthook = chained
try: 1 / 0
except Exception: sys.excepthook(*sys.exc_info())
code.InteractiveInterpreter().runsource('[][0]')
";
    let job = once(Job::new(1)).python(&format!("{logs}{LINGERS}raise KeyError('x')\n"));
    job.agent(0).ends(1, &["trainer rank 0: KeyError: 'x'"]);
    assert!(!once(Job::new(1)).python(logs).agent(0).ends(0, &[]).contains("raised"));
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
    agent.ends(1, &["ValueError: böom"]);
}

#[test]
fn a_program_ends_as_it_would_without_the_hook() {
    let source = "import pickle, sys, zipfile
class App:
    exit = pickle.loads(pickle.dumps(sys.exit))
archive = zipfile.ZipFile('never-closed.zip', 'w')
def main():
    archive.writestr('result', 'accuracy')
App().exit(main())
";
    let job = Job::new(1).python(source).shell("python3 train.py && python3 -m zipfile -l never-closed.zip");
    once(job).agent(0).ends(0, &["] result "]);
}

#[test]
fn a_script_can_remove_its_checkpoint_dir_while_the_agent_writes_there() {
    let script = "import os, shutil
rmdir, writes = os.rmdir, ['out/.paceline/late']
def after_a_write(*arguments, **options):
    while writes: os.makedirs(writes.pop())
    rmdir(*arguments, **options)
os.rmdir = after_a_write
shutil.rmtree('out')
print('removed')";
    Job::new(1)
        .options("--checkpoint-dir out --max-restarts 0")
        .python(script)
        .agent(0)
        .ends(0, &["removed"]);
}

#[test]
fn the_signal_that_broke_a_pool_of_processes_is_named() {
    let source = "import concurrent.futures, signal
if __name__ == '__main__':
    concurrent.futures.ProcessPoolExecutor(2).submit(signal.raise_signal, signal.SIGKILL).result()
";
    let job = Job::new(1).options("--max-restarts 0").python(source);
    job.agent(0)
        .ends(1, &["a worker of a process pool (pid ", ") was killed by SIGKILL", "BrokenProcessPool"]);
}

//! `--warm`: restarts in interpreters that were parked beforehand.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::harness::*;
use crate::real_torch::{HELD, assert_learned};
use crate::{real_dgl, real_torch};

/// With a module of its own, named `preloaded`.
fn job(module: &str) -> Job {
    let job = Job::new(1).options("--warm preloaded --max-restarts 2");
    job.write("preloaded.py", module);
    job.write("train.py", include_str!("programs/describe_start.py"));
    job.command("python3 train.py")
}

/// Waits for this many on the agent's own machine, and gives their pids.
#[track_caller]
fn parked(agent: &Process, count: usize) -> Vec<u32> {
    eventually(|| {
        let status: Value = serde_json::from_str(&agent.exec(&["status", "--json", "--local"])?).unwrap();
        let processes = status["machines"][0]["processes"].as_array().into_iter().flatten();
        let parked = processes.filter(|process| process["state"] == "parked");
        let pids: Vec<_> = parked.map(|process| process["pid"].as_u64().unwrap() as u32).collect();
        if pids.len() == count { Ok(pids) } else { Err(format!("{status:#}\n{}", agent.log())) }
    })
}

fn starts_as_a_cold_one_does(command: &str) {
    let job = job("print('importing')").command(command);
    let mut agent = job.agent(0);
    let first = parked(&agent, 1)[0];
    assert_has(&agent.exec(&["status"]).unwrap(), &["parked"]);
    job.open("end-0");
    agent.wait_for("[trainer 0] importing\n[trainer 0] attempt 1 is warm");
    assert_eq!(agent.pid_of("trainer", 0), first);
    assert_has(&agent.exec(&["stacks"]).unwrap(), &["train.py:", "in main"]);
    assert_eq!(job.read("seen-0"), job.read("seen-1"));

    parked(&agent, 1);
    job.open("end-1");
    agent.wait_for("attempt 2 is warm");
    let last = parked(&agent, 1)[0];
    job.open("end-2");
    let log = agent
        .ends(7, &["attempt 0 is cold", "trainer rank 0: ValueError: a bad batch", "exited with code 7"]);
    assert!(!log.contains("_paceline_warm") && !is_running(&last.to_string()), "{log}");
}

#[test]
fn a_script_cannot_tell_a_warm_start_from_a_cold_one() {
    starts_as_a_cold_one_does("python3 -u train.py --flag 'two words' ''");
}

#[test]
fn nor_can_a_module() {
    starts_as_a_cold_one_does("python3 -u -m train one");
}

#[test]
fn arguments_are_those_of_the_new_attempt() {
    let job = job("").command("python3 train.py '$(PACELINE_ATTEMPT)'");
    let mut agent = job.agent(0);
    parked(&agent, 1);
    job.open("end-0");
    agent.wait_for("attempt 1 is warm");
    assert_has(&job.read("seen-1"), &[r#""argv": ["train.py", "1"]"#]);
}

#[test]
fn a_variable_that_was_read_at_import_and_has_changed_makes_the_start_cold() {
    let job = job("import os\nprint('imported in', os.environ['PACELINE_ATTEMPT'])");
    let mut agent = job.agent(0);
    parked(&agent, 1);
    job.open("end-0");
    agent.wait_for("starts cold: PACELINE_ATTEMPT has changed since it was read");
    agent.wait_for("imported in 1\n[trainer 0] attempt 1 is cold");
    assert_eq!(job.read("seen-0"), job.read("seen-1"));
}

#[test]
fn one_that_dies_is_named_and_fails_nothing() {
    let job = job("");
    let mut agent = job.agent(0);
    send(parked(&agent, 1)[0], SIGKILL);
    agent.wait_for("the interpreter that was parked for trainer rank 0 has died");
    assert_eq!(agent.status_when(|_| true)["restarts"], 0);
    job.open("end-0");
    agent.wait_for("attempt 1 is cold");
}

#[test]
fn none_is_kept_if_a_module_is_missing_or_opens_a_gpu() {
    let missing = job("").options("--warm torhc");
    missing.agent(0).wait_for("importing torhc raised ModuleNotFoundError");

    let job = job("device = open('/dev/nvidia0', 'w')");
    let wrapper =
        r#"exec unshare -rm sh -c 'mount -t tmpfs none /dev && touch /dev/null && exec "$@"' - "$@""#;
    if !std::process::Command::new("unshare")
        .args(["-rm", "true"])
        .status()
        .is_ok_and(|status| status.success())
    {
        return skip("namespaces are forbidden here");
    }
    let mut agent = job.wrapped_agent(0, wrapper);
    agent.wait_for("the modules open /dev/nvidia0 as they are imported");
    parked(&agent, 0);
}

/// `script` is followed by a wait for the file end-ATTEMPT, and a failure. The installed package `library` reads CACHE.
fn automatic(script: &str) -> Job {
    let job = Job::new(1).options("--warm auto --max-restarts 9").env("PYTHONPATH", "site-packages");
    let library = "import os\nCACHE = os.environ.get('CACHE')\nopen('imports', 'a').write('library ')\n";
    job.write("site-packages/library.py", library);
    job.write("site-packages/unused.py", "raise SystemExit");
    job.write("own.py", "open('imports', 'a').write('own ')");
    job.python(&format!(
        "import importlib.util, os, sys, time\nattempt = os.environ['PACELINE_ATTEMPT']\n\
         start = 'warm' if 'library' in sys.modules else 'cold'\nimportlib.util.find_spec('unused')\n{script}\n\
         print('attempt', attempt, 'is', start, 'with', library.CACHE, flush=True)\n\
         while not os.path.exists('end-' + attempt): time.sleep(0.02)\nsys.exit(3)"
    ))
}

/// Once an interpreter is parked.
fn restart(job: &Job, agent: &mut Process, attempt: u32, saying: &str) {
    parked(agent, 1);
    job.open(&format!("end-{}", attempt - 1));
    agent.wait_for(&format!("attempt {attempt} is {saying}"));
}

#[test]
fn auto_imports_installed_packages_once_and_under_what_the_script_sets_above_them() {
    let job =
        automatic("assert 'CACHE' not in os.environ\nos.environ['CACHE'] = 'mine'\nimport own, library");
    let mut agent = job.agent(0);
    agent.wait_for("attempt 0 is cold with mine");
    (1..=3).for_each(|attempt| restart(&job, &mut agent, attempt, "warm with mine"));
    assert_eq!(job.read("imports"), "own library library own own own ");
    let last = parked(&agent, 1)[0];
    agent.signal(SIGKILL);
    until("the copy dies with its agent", || !is_running(&last.to_string()));
}

#[test]
fn a_script_that_sets_something_else_this_time_starts_cold_and_is_told_why() {
    for options in ["", "--warm library"] {
        let job = automatic("os.environ['CACHE'] = min(attempt, '1')\nimport library").options(options);
        let mut agent = job.agent(0);
        restart(&job, &mut agent, 1, "cold with 1");
        agent.wait_for("starts cold: the script gives CACHE a new value");
        restart(&job, &mut agent, 2, "warm with 1");
    }
}

#[test]
fn auto_stops_short_of_an_installed_package_that_imports_the_users_code() {
    let job = automatic("import library, plugins");
    job.write("site-packages/plugins.py", "import own");
    let mut agent = job.agent(0);
    agent.wait_for("leaves the later imports to the script: plugins imports ");
    job.write("own.py", "print('edited')");
    restart(&job, &mut agent, 1, "warm");
    agent.wait_for("] edited");
}

#[test]
fn a_quick_exit_still_finalizes_what_the_script_has_left_in_a_cycle() {
    let holds_a_file = "def __init__(self): self.file = open('rows', 'w'); self.file.write('row')";
    let writes_at_its_end =
        "def __del__(self, open=open): print(end='row', file=open('rows', 'w'), flush=True)";
    let is_suspended = "def rows(open=open):\n    try: yield\n    \
        finally: print(end='row', file=open('rows', 'w'), flush=True)\n  rows = rows(); next(rows)";
    for (body, (attempt, stops)) in [holds_a_file, writes_at_its_end, is_suspended]
        .into_iter()
        .flat_map(|body| [(0, true), (1, true), (1, false)].map(|case| (body, case)))
    {
        // A class is always in a cycle, and a warm start has frozen the library's.
        let job = automatic(&format!(
            "import library\nclass Rows:\n  {body}\nif attempt == '{attempt}':\n  library.Holder.rows = Rows()\n  \
             print(start, 'loop', flush=True)\n  \
             while not os.path.exists('go-on'): sys.paceline_should_save(); time.sleep(0.01)\n  sys.exit()"
        ));
        job.write("site-packages/library.py", "CACHE = None\nclass Holder: pass");
        let mut agent = job.agent(0);
        if attempt == 1 {
            parked(&agent, 1);
            job.open("end-0");
        }
        agent.wait_for(["cold loop", "warm loop"][attempt]);
        eventually(|| agent.exec(&["checkpoint"]));
        if stops {
            agent.signal(SIGTERM)
        } else {
            job.open("go-on")
        }
        let log = agent.ends(if stops { 143 } else { 0 }, &[]);
        assert_eq!(job.read("rows"), "row", "{body}\n{log}");
    }
}

#[test]
fn a_quick_exit_still_flushes_a_socket() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let job = automatic(&format!(
        "import library, socket\nrows = socket.create_connection(('127.0.0.1', {})).makefile('w')\n\
         def log(): rows.write('row')\nlog()\nprint('loop', flush=True)\n\
         while True: sys.paceline_should_save(); time.sleep(0.01)",
        server.local_addr().unwrap().port()
    ));
    let mut agent = job.agent(0);
    agent.wait_for("] loop");
    eventually(|| agent.exec(&["checkpoint"]));
    agent.signal(SIGTERM);
    agent.ends(143, &[]);
    assert_eq!(std::io::read_to_string(server.accept().unwrap().0).unwrap(), "row");
}

#[test]
fn a_spare_that_has_run_warm_parks_its_next_interpreter_with_the_same_imports() {
    let job =
        Job::new(1).standalone().options("--warm auto --spares 1").env("PYTHONPATH", "site-packages").python(
            "import os, sys, time\nstart = 'warm' if 'library' in sys.modules else 'cold'\nimport library\n\
         attempt = os.environ['PACELINE_ATTEMPT']\nprint('attempt', attempt, 'is', start, flush=True)\n\
         while not os.path.exists('end-' + attempt): time.sleep(0.02)\nsys.exit(3)",
        );
    // With a second thread it cannot be forked.
    job.write(
        "site-packages/library.py",
        "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
    );
    let _coordinator = job.coordinator("");
    let [mut member, mut spare] = [0, 1].map(|machine| job.agent(machine));
    member.wait_for("attempt 0 is cold");
    parked(&spare, 1);
    member.signal(SIGTERM);
    spare.wait_for("attempt 1 is warm");
    restart(&job, &mut spare, 2, "warm");
}

#[test]
fn a_machine_that_stands_by_is_warm_though_its_first_python_never_got_up() {
    let job = automatic("import library").standalone().options("--spares 1 --lost-after 2s");
    job.write(
        "python3",
        "#!/bin/sh\nmkdir once 2>/dev/null && echo stuck && exec sleep 600\nexec python3 \"$@\"",
    );
    std::fs::set_permissions(job.path("python3"), PermissionsExt::from_mode(0o755)).unwrap();
    let job = job.command("./python3 train.py");
    let _coordinator = job.coordinator("");
    let mut first = job.agent(0);
    first.wait_for("] stuck");
    let mut second = job.agent(1);
    second.wait_for("standing by");
    first.signal(SIGSTOP);
    second.wait_for("attempt 1 is");
    first.signal(SIGCONT);
    first.wait_for("standing by");
    parked(&first, 1);
}

#[test]
fn auto_says_so_behind_a_shell_and_where_memory_is_short() {
    let job = automatic("import library").shell("python3 train.py");
    job.agent(0).wait_for("--warm auto imports nothing, so restarts are cold: the command is bash");

    let (job, cgroup) = (
        automatic("import library\nballast = b'x' * (120 << 20)"),
        or_skip!(Cgroup::new("memory", "memory.limit_in_bytes", "256M")),
    );
    let mut agent = job.wrapped_agent(0, &cgroup.wrapper());
    agent.wait_for("--warm auto imports nothing in this attempt, so a restart will be cold");
    parked(&agent, 0);
}

#[test]
#[ignore = "needs uv: run `make test`"]
fn auto_works_behind_uv_run() {
    for command in ["python train.py", "train.py"] {
        let job = or_skip!(automatic("import library").with_python("older")).env("UV_OFFLINE", "1");
        let job = job.command(&format!("uv run --no-project {command}"));
        let mut agent = job.agent(0);
        (1..=2).for_each(|attempt| restart(&job, &mut agent, attempt, "warm"));
    }
}

#[test]
#[ignore = "needs Lightning: run `make test`"]
fn lightnings_spare_is_warm_and_knows_its_rank() {
    let job = or_skip!(Job::new(2).with_python("older")).options("--warm auto --spares 1").python(
        "import sys, time\nstart = 'warm' if 'pytorch_lightning' in sys.modules else 'cold'\n\
         from pytorch_lightning.utilities import rank_zero_only\n\
         print(start, 'as rank', rank_zero_only.rank, flush=True)\ntime.sleep(600)",
    );
    let [mut leader, mut member, mut spare] = [0, 1, 2].map(|machine| job.agent(machine));
    leader.wait_for("cold as rank 0");
    member.wait_for("cold as rank 1");
    parked(&spare, 1);
    member.signal(SIGTERM);
    spare.wait_for("warm as rank 1");
}

#[test]
fn what_cannot_be_parked_is_refused_with_the_reason() {
    for (options, command, reason) in [
        ("--warm torch", "bash train.sh", "the command is bash, and not Python"),
        ("--warm torch", "python3 -m torch.distributed.run train.py", "which starts the ranks itself"),
        ("--warm torch", "python3 -uI train.py", "python -I leaves out the hook"),
        ("--warm torch --no-python-hook", "python3 train.py", "it needs the hook"),
        ("--warm 'import torch'", "python3 train.py", "expected Python modules"),
    ] {
        Job::new(1).options(options).command(command).agent(0).ends(2, &["--warm", reason]);
    }
}

/// Kills a process once all are parked, and sees the job end well in those very interpreters.
fn restart_warm(job: &Job, each: usize, (role, rank): (&str, u32)) -> String {
    let mut agents = job.agents::<2>();
    let waiting = agents.each_ref().map(|agent| parked(agent, each)).concat();
    send(agents[0].pid_of(role, rank), SIGKILL);
    agents[0].status_when(|status| {
        let machines = status["machines"].as_array().unwrap().iter();
        let processes = machines.flat_map(|machine| machine["processes"].as_array().unwrap());
        let running = processes.filter(|process| process["state"] == "running");
        running.filter(|process| waiting.iter().any(|pid| process["pid"] == *pid)).count() == waiting.len()
    });
    job.open("go-on");
    let log = agents.each_mut().map(|agent| agent.ends(0, &["(restart 1 of 3)"])).concat();
    assert!(!log.contains(" cold"), "{log}");
    log
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn real_pytorch_restarts_warm() {
    let train = real_torch::TRAIN.replace("python3", HELD);
    let job = or_skip!(real_torch::job())
        .options("--warm torch")
        .command(&format!("{train} --steps 200 --loader-workers 1"));
    assert_learned(&restart_warm(&job, 2, ("trainer", 3)), 4);
}

#[test]
#[ignore = "needs DGL: run `make test`"]
fn real_dgl_restarts_warm_with_its_servers_and_samplers() {
    let job = or_skip!(real_dgl::job()).options("--warm dgl --samplers 1");
    let job = job.command(&format!("{HELD} {} --epochs 4", real_dgl::TRAIN));
    assert_learned(&restart_warm(&job, 2, ("server", 1)), 2);
}

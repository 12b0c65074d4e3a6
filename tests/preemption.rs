//! Signals from outside.

use crate::harness::*;

/// Says which signals it gets, and exits 0 once all ranks have had the one named `STOP`.
const LISTENER: &str = r#"
import os, pathlib, signal, time
if os.environ["PACELINE_ATTEMPT"] != "0":
    raise SystemExit
rank = os.environ["RANK"]
def note(number, _):
    os.write(1, f"got {signal.Signals(number).name}\n".encode())
    pathlib.Path(f"{signal.Signals(number).name}-{rank}").touch()
for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, note)
helper = os.fork()
if helper == 0:
    for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_DFL)
    time.sleep(600)
print("listening")
while not all(os.path.exists(f"{os.environ['STOP']}-{rank}") for rank in (0, 1)):
    time.sleep(0.02)
print("saved; helper alive:", os.waitpid(helper, os.WNOHANG) == (0, 0))
"#;

fn listening(job: Job, stop: &str) -> (Job, [Process; 2]) {
    let job = job
        .env("STOP", stop)
        .options("--max-restarts 0")
        .python(LISTENER)
        .shell("python3 train.py; echo wrapper saw $?");
    let mut agents = job.agents();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("] listening")));
    (job, agents)
}

#[test]
fn sigterm_to_either_pod_reaches_python_on_both_and_is_neither_success_nor_failure() {
    for target in [0, 1] {
        let (job, mut agents) = listening(Job::new(2), "SIGTERM");
        agents[target].signal(SIGTERM);
        let saved = ["saved; helper alive: True", "wrapper saw 0"];
        agents[target].ends(143, &saved);
        job.agent(target as u16).ends(0, &["attempt 1 starts"]);
        let log = agents[1 - target]
            .ends(0, &[saved[0], saved[1], "attempt 0 was preempted, which does not count as a restart"]);
        assert_eq!(log.matches("] got SIGTERM").count(), 1);
    }
}

#[test]
fn the_stop_signal_can_be_chosen_and_user_signals_are_forwarded() {
    let (_job, mut agents) = listening(Job::new(2).options("--stop-signal usr1"), "SIGUSR1");
    agents[0].signal(SIGUSR2);
    agents[0].wait_for("] got SIGUSR2");
    agents[1].signal(SIGTERM);
    assert!(!agents[1].ends(143, &["] got SIGUSR1", "helper alive: True"]).contains("] got SIGTERM"));
}

#[test]
fn sigint_on_one_pod_cancels_the_job() {
    let (_job, mut agents) = listening(Job::new(2), "SIGTERM");
    agents[1].signal(SIGINT);
    agents.iter_mut().for_each(|agent| drop(agent.ends(130, &["] saved", "the job was cancelled"])));
}

#[test]
fn services_stay_up_until_the_trainers_of_every_machine_have_saved() {
    let (job, _port) = crate::dgl_stand_ins::on_loopback(2);
    let trainer = "gate server-$RANK; trap '[ $RANK = 1 ] || gate go; kill -0 $(cat server-*) && echo servers are up; exit' TERM
        echo listening; sleep 600 & wait";
    let job =
        crate::dgl_stand_ins::dgl(job, 2, "echo $$ > pid$$; mv pid$$ server-$DGL_SERVER_ID; hold", trainer);
    let mut agents = job.agents::<2>();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("] listening")));
    agents[1].signal(SIGTERM);
    agents[0].status_when(|status| status["machines"][1]["processes"][1]["state"] == "exited");
    job.open("go");
    agents[0].wait_for("] servers are up");
    agents[1].ends(143, &[]);
}

#[test]
fn a_trainer_that_ignores_the_signal_is_killed_at_the_end_of_the_grace() {
    let job = Job::new(1).options("--shutdown-grace 200ms").shell("trap '' TERM; echo deaf; hold");
    let mut agent = job.agent(0);
    agent.wait_for("] deaf");
    agent.signal(SIGTERM);
    agent.ends(
        143,
        &["sending SIGKILL", "by SIGTERM; the trainers were killed at the end of --shutdown-grace"],
    );
}

#[test]
fn a_save_that_was_killed_is_in_every_machines_summary_and_report() {
    let job = Job::new(2).options("--shutdown-grace 200ms --report report.json");
    let job = job.shell("[ $PACELINE_ATTEMPT = 1 ] && exit; [ $RANK = 1 ] && trap '' TERM; echo up; hold");
    let mut agents = job.agents::<2>();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("] up")));
    agents[1].signal(SIGTERM);
    agents[1].ends(143, &[]);
    for agent in [&mut job.agent(1), &mut agents[0]] {
        let log = agent.ends(0, &[]);
        assert_has(
            log.split_once("summary: ").unwrap().1,
            &["by SIGTERM (node ", "); on 1 machine the trainers were killed"],
        );
    }
    assert_has(&job.read("report.json"), &["\"saves_killed\": 1"]);
}

#[test]
fn the_signal_spares_a_python_filter_and_what_the_wrapper_runs_next() {
    let job = Job::new(1).options("--shutdown-grace 10m");
    job.write("save.py", "import signal, time\nsignal.signal(15, lambda *_: exit(print('saved')))\nprint('listening')\ntime.sleep(600)\n");
    let job = job.shell("python3 save.py | python3 -c 'import sys; [print(line.strip()) for line in sys.stdin]'; python3 -c 'print(6 * 7)'");
    let mut agent = job.agent(0);
    agent.wait_for("] listening");
    agent.signal(SIGTERM);
    agent.ends(143, &["] saved", "] 42"]);
}

#[test]
fn a_signal_counts_whichever_thread_gets_it() {
    for thread in ["logs", "output", "tokio-rt-worker"] {
        let job = Job::new(1).options("--lost-after 2s").shell("echo up; hold");
        let mut agent = job.agent(0);
        // By its second reading no helper is left, whose SIGCHLD would bring a lost signal to light.
        agent.status_when(|status| status["machines"][0]["processes"][0]["cpu_cores"].is_number());
        let id = eventually(|| {
            let mut tasks = std::fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap().flatten();
            let is_it = |name: String| name.trim() == thread;
            let task = tasks.find(|task| std::fs::read_to_string(task.path().join("comm")).is_ok_and(is_it));
            task.map(|task| task.file_name()).ok_or(format!("the agent has no thread named {thread}"))
        });
        let tgkill = "import ctypes, sys; sys.exit(ctypes.CDLL(None).tgkill(*map(int, sys.argv[1:]), 15))";
        let mut python = std::process::Command::new("python3");
        assert!(python.args(["-c", tgkill, &agent.pid().to_string()]).arg(id).status().unwrap().success());
        agent.ends(143, &["received SIGTERM"]);
    }
}

//! Restarts, descendants and output.

use std::process::Stdio;

use crate::harness::*;

#[test]
fn a_failure_anywhere_restarts_every_machine_on_one_budget_with_a_new_store() {
    let job = Job::new(2).options("--procs 2 --max-restarts 2").shell(
        "echo port $MASTER_PORT; touch up-$PACELINE_ATTEMPT-$RANK
         [ $RANK = $((PACELINE_ATTEMPT + 1)) ] || hold
         for rank in 0 1 2 3; do gate up-$PACELINE_ATTEMPT-$rank; done
         echo last words of $RANK >&2; exit 4$PACELINE_ATTEMPT",
    );
    let cause = "the job failed with no restart left (of 2): machine 1, trainer rank 3: exited with code 42";
    for mut agent in job.agents::<2>() {
        let log = agent.ends(
            42,
            &[
                "(restart 1 of 2): machine 0, trainer rank 1",
                "(restart 2 of 2): machine 1, trainer rank 2",
                cause,
            ],
        );
        assert_has(&agent.termination_log(), &[cause, "| last words of 3"]);
        let ports: std::collections::HashSet<_> = words_after(&log, "] port ").into_iter().collect();
        assert_eq!(ports.len(), 3);
    }
}

#[test]
fn a_death_by_signal_is_never_an_exit_code_that_kubeflow_retries() {
    let job = Job::new(1).options("--max-restarts 0").shell("kill -SEGV $$");
    job.agent(0).ends(1, &["trainer rank 0: was killed by SIGSEGV"]);
}

#[test]
fn no_descendant_outlives_its_attempt() {
    let job = Job::new(1).options("--restart-grace 200ms").shell(
        r#"if [ $PACELINE_ATTEMPT = 1 ]; then
             for pid in $(cat pids); do [ -e /proc/$pid ] && echo survivor $pid; done
             setsid sleep 600 & echo $! > last; exit 0
           fi
           sleep 600 & echo $! >> pids
           (setsid sleep 600 & echo $! >> pids)
           setsid bash -c 'trap "" TERM; echo $$ >> pids; touch deaf; sleep 600' &
           sleep 600 & echo $! >> pids; kill -STOP $!
           gate deaf; exit 1"#,
    );
    let log = job.agent(0).ends(0, &["sending SIGKILL to the processes that outlasted the grace period"]);
    assert!(!log.contains("survivor") && job.read("pids").lines().count() == 4, "{log}");
    assert!(!is_running(job.read("last").trim()));
}

#[test]
fn sigterm_reaches_the_trainers_and_waits_for_their_descendants() {
    let job = Job::new(1).shell(
        r#"bash -c 'trap "echo saving; until [ -e go ]; do sleep 0.02; done; echo saved; exit" TERM; echo up; sleep 600 & wait' &
           wait"#,
    );
    let mut agent = job.agent(0);
    agent.wait_for("] up");
    agent.signal(SIGTERM);
    agent.wait_for("] saving");
    agent.status_when(|status| status["phase"] == "stopping");
    job.open("go");
    agent.ends(143, &["] saved", "this pod was told to stop by SIGTERM"]);
}

#[test]
fn trainers_die_with_a_killed_agent_whatever_stands_between_and_the_set_ups_daemon_does_not() {
    let source = "import os, subprocess, sys, time
worker = dict(os.environ, TORCHELASTIC_ERROR_FILE='own')
if sys.argv[1:]: subprocess.Popen([sys.executable, 'train.py'], env=worker, start_new_session=True)
os.write(1, b'pid %d\\n' % os.getpid())
time.sleep(600)
";
    let job = Job::new(1).options("--setup 'sleep 600 & echo $! > daemon'").python(source).shell(
        "echo pid $$; sleep 600 & echo pid $!
         python3 train.py | cat & timeout 600 python3 train.py & setsid python3 train.py launch; :",
    );
    let mut agent = job.agent(0);
    let log = agent.wait_for_times("] pid ", 6);
    until("the agent knows of the worker", || {
        agent.exec(&["stacks"]).is_ok_and(|stacks| stacks.contains("train.py:5"))
    });
    agent.signal(SIGKILL);
    until("the trainers are gone", || !words_after(&log, "] pid ").into_iter().any(is_running));
    assert!(is_running(job.read("daemon").trim()));
    send(job.read("daemon").trim().parse().unwrap(), SIGKILL);
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn as_pid_1_it_reaps_orphans_and_obeys_sigterm() {
    let job = or_skip!(Job::isolated(1)).shell(
        "echo parent $PPID; (sleep 0.05 & echo $! > orphan)
         while [ -e /proc/$(cat orphan) ]; do sleep 0.02; done; echo reaped
         trap 'echo asked; exit' TERM; kill -TERM 1; sleep 600 & wait",
    );
    let mut agent = job.wrapped_agent(0, "exec unshare --pid --fork --kill-child --mount-proc \"$@\"");
    agent.ends(143, &["] parent 1", "] reaped", "] asked"]);
}

#[test]
fn output_comes_in_whole_tagged_lines() {
    let job = Job::new(1).options("--procs 4").shell(
        r#"for i in $(seq 300); do printf "$RANK-begin-"; printf "middle-" ; echo "end-$RANK"; done; printf 'no newline %s' $RANK >&2"#,
    );
    let log = job.agent(0).ends(0, &[]);
    for rank in 0..4 {
        let count =
            |text: String| log.lines().filter(|line| *line == format!("[trainer {rank}] {text}")).count();
        assert_eq!(
            (count(format!("{rank}-begin-middle-end-{rank}")), count(format!("no newline {rank}"))),
            (300, 1)
        );
    }
}

#[test]
fn a_blocked_stdout_does_not_stop_supervision() {
    let job = Job::new(1)
        .options("--procs 2")
        .shell("[ $RANK = 0 ] && exec yes; [ $PACELINE_ATTEMPT = 0 ] || hold; gate go; exit 1");
    let mut command = job.bare_agent(0, None, "");
    let folder = job.folder_for(&mut command);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let unread = child.stdout.take();
    let agent = Process::adopt(child, folder);
    let writer = agent.pid_of("trainer", 0);
    until("the writer is held up", || {
        std::fs::read_to_string(format!("/proc/{writer}/stat")).unwrap().contains(") S ")
    });
    job.open("go");
    agent.status_when(|status| status["attempt"] == 1 && status["phase"] == "running");
    drop(unread);
}

#[test]
fn a_filter_that_outlives_a_successful_trainer_loses_no_output() {
    Job::new(1)
        .shell("exec > >(sleep 0.3; cat); echo final accuracy")
        .agent(0)
        .ends(0, &["[trainer 0] final accuracy"]);
}

#[test]
fn a_process_that_kills_itself_when_we_stop_it_is_no_cause() {
    let job = Job::new(2)
        .options("--max-restarts 0")
        .shell("[ $RANK = 0 ] && { gate up; exit 7; }; trap 'kill -KILL 0' TERM; touch up; sleep 600 & wait");
    job.agents::<2>()
        .iter_mut()
        .for_each(|agent| drop(agent.ends(7, &["trainer rank 0: exited with code 7"])));
}

#[test]
fn a_low_soft_limit_on_open_files_binds_the_trainers_and_not_the_agent() {
    let script =
        "echo limit $(ulimit -Sn); [ $PACELINE_ATTEMPT = 1 ] && exit; [ $RANK = 63 ] && exit 1; hold";
    let job = Job::new(1).options("--procs 64").shell(script);
    let mut agent = job.wrapped_agent(0, "ulimit -Sn 128; exec \"$@\"");
    agent.ends(0, &["summary: 2 attempts", "[trainer 63] limit 128\n"]);
}

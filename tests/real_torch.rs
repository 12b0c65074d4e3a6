//! The PyTorch example, with real gloo on two machines of two ranks.

use crate::harness::*;

pub const TRAIN: &str = "python3 REPOSITORY/examples/pytorch/train.py --checkpoint checkpoint.pt";

/// In place of `python3`, it keeps the training from ending before a test's fault is in.
pub const HELD: &str = "python3 REPOSITORY/tests/programs/hold_midway.py";

pub fn job() -> Result<Job, String> {
    Ok(Job::isolated(2)?.with_python("dgl")?.options("--procs 2"))
}

/// Checks the examples' last lines, and gives the digest of the weights. Chance is 0.25 at most.
#[track_caller]
pub fn assert_learned(log: &str, ranks: usize) -> String {
    // Ranks under another launcher share one pipe, so their lines may run together.
    let results = log.split("done: rank ").skip(1).map(|rest| {
        let after = |marker| words_after(rest, marker)[0];
        (
            rest.split(' ').next().unwrap(),
            after(" accuracy ").parse::<f32>().unwrap(),
            after(" weights ").split_at(16).0,
        )
    });
    let results: Vec<_> = results.collect();
    let finished: std::collections::HashSet<_> = results.iter().map(|(rank, ..)| rank).collect();
    assert_eq!(finished.len(), ranks, "{log}");
    assert!(
        results.iter().all(|(_, accuracy, weights)| *accuracy > 0.8 && *weights == results[0].2),
        "{results:?}"
    );
    results[0].2.into()
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_killed_rank_is_the_cause_and_the_job_ends_as_an_undisturbed_one_does() {
    let undisturbed = or_skip!(job()).options("--max-restarts 0").command(&format!("{TRAIN} --steps 200"));
    let expected = assert_learned(&undisturbed.agents::<2>().map(|mut agent| agent.ends(0, &[])).concat(), 4);

    let job =
        or_skip!(job()).command(&format!("{} --steps 200 --save-every 10", TRAIN.replace("python3", HELD)));
    let mut agents = job.agents::<2>();
    let victim = agents[0].pid_of("trainer", 3);
    agents.iter_mut().for_each(|agent| drop(agent.wait_for_times("holding", 2)));
    // Taking the stacks of ranks that are inside collectives must not disturb them.
    for _ in 0..5 {
        assert_has(&agents[1].exec(&["stacks"]).unwrap(), &["train.py:", "in main"]);
    }
    send(victim, SIGKILL);
    job.open("go-on");
    let log = agents
        .map(|mut agent| {
            agent.ends(0, &["(restart 1 of 3): machine 1, trainer rank 3: was killed by SIGKILL"])
        })
        .concat();
    assert_ne!(words_after(&log, "starting at step ")[1], "0");
    assert_eq!(assert_learned(&log, 4), expected);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_preemption_has_all_ranks_checkpoint_behind_a_wrapper_with_loader_workers() {
    let train = TRAIN.replace("python3", &format!("{HELD} REPOSITORY/tests/programs/by_signal.py"));
    let train = train.replace("REPOSITORY/", repository("").to_str().unwrap());
    let script = format!("{train} --steps 150 --save-every 1000 --loader-workers 2; echo wrapper saw $?");
    let job = or_skip!(job()).options("--max-restarts 0").shell(&script);
    let [mut leader, mut worker] = job.agents();
    leader.wait_for_times("holding", 2);
    worker.wait_for_times("holding", 2);
    worker.signal(SIGTERM);
    assert_eq!(worker.ends(143, &["saved at step"]).matches("wrapper saw 0").count(), 2);
    job.open("go-on");

    let replacement = job.start(&mut job.bare_agent(101, None, &job.identity(1))).ends(0, &[]);
    let log = leader.ends(0, &["attempt 0 was preempted, which does not count as a restart: machine 1"])
        + &replacement;
    assert_eq!(
        words_after(&log, "starting at step ")[1],
        words_after(&log, "saved at step ")[0].trim_end_matches(',')
    );
    assert_learned(&log, 4);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_frozen_rank_is_named_among_those_that_wait_for_it() {
    let job = or_skip!(job()).options("--hang-timeout 20s --progress-pattern '^step' --restart-grace 2s");
    let job = job.command(&format!("{} --steps 150", TRAIN.replace("python3", HELD)));
    let mut agents = job.agents::<2>();
    let victim = agents[0].pid_of("trainer", 2);
    agents[1].wait_for_times("holding", 2);
    send(victim, SIGSTOP);
    job.open("go-on");
    let cause = "machine 1, trainer rank 2: no progress for";
    assert_learned(
        &agents.map(|mut agent| agent.ends(0, &[cause, "is stopped by a signal", "train.py:"])).concat(),
        4,
    );
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn an_elastic_job_goes_from_three_machines_to_two_and_back_and_keeps_learning() {
    // Only the third attempt comes to an end.
    let job = or_skip!(Job::isolated(3).and_then(|job| job.with_python("dgl"))).options("--max-restarts 0");
    let train = TRAIN.replace("REPOSITORY/", repository("").to_str().unwrap());
    let job = job.shell(&format!(
        "echo world $WORLD_SIZE; last=$(cat last-step 2>/dev/null)
         exec {train} --save-every 9999 --pause 0.03 --steps $((PACELINE_ATTEMPT < 2 ? 9999 : ${{last:-0}} + 300))"
    ));
    let agent = |host, machine| {
        job.start(&mut job.bare_agent(
            host,
            None,
            &format!("{} --machines 2:3 --last-call 1h", job.identity(machine)),
        ))
    };
    let [mut leader, mut second, mut third] = [0, 1, 2].map(|machine| agent(machine, machine));
    leader.wait_for(" loss ");
    second.signal(SIGTERM);
    second.ends(143, &["saved at step"]);
    let steps = leader.wait_for_times("starting at step", 2).matches(" loss ").count();
    let log = leader.wait_for_times(" loss ", steps + 2);
    job.write("last-step", words_after(&log, "] step ").last().unwrap());

    let mut returned = agent(101, 1);
    let (others, log) = (returned.ends(0, &[]) + &third.ends(0, &[]), leader.ends(0, &["grows from 2 to 3"]));
    assert_eq!(words_after(&log, "] world "), ["3", "2", "3"]);
    let saved: Vec<_> =
        words_after(&log, "saved at step ").iter().map(|step| step.trim_end_matches(',')).collect();
    assert_eq!(words_after(&log, "starting at step ")[1..], saved);
    assert_learned(&(log + &others), 3);
}

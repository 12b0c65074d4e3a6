//! The verdict, and what comes after it.

use super::*;

#[test]
fn an_exit_code_that_the_user_has_named_is_not_retried() {
    let mut job = running(Setup::default());
    job.fail_trainer(1, Exited, Some(FATAL_CODE));
    assert_eq!((job.finish(), job.attempts_of(0)), (vec![FATAL_CODE; 2], vec![0]));
}

#[test]
fn each_machine_uploads_its_logs_and_one_the_report() {
    let mut job = running(Setup::default());
    job.fail_trainer(1, Exited, Some(1));
    job.finish();
    let counts =
        |pod| ["UploadLogs", "UploadReport", "Summarize", "CloseProbePort"].map(|what| job.said(pod, what));
    assert_eq!([counts(0), counts(1)], [[2, 1, 1, 1], [2, 0, 1, 1]]);
}

#[test]
fn an_agent_whose_logs_are_followed_stays_for_the_last_lines() {
    let mut job = running(Setup::default());
    job.run(seconds(200), |job| job.status().unwrap().verdict.is_some());
    let ended = job.now;
    job.handle(1, Event::LogsRead);
    assert_eq!(job.finish(), [0, 0]);
    assert!((750..900).contains(&(job.pods[1].exit.unwrap().0 - ended).as_millis()));
}

#[test]
fn an_agent_stays_after_the_verdict_unless_it_was_told_to_go_or_a_rerun_has_a_use() {
    let mut job = running(Setup::default());
    job.finish();
    let now = job.now;
    job.pods[1].agent.handle(now, Event::Terminate { signal: 15, name: "SIGTERM" });
    assert_eq!([0, 1].map(|pod| job.pods[pod].agent.should_stay()), [true, false]);

    let mut job = World::new(Setup::default(), 1);
    job.start_pod(0);
    assert_eq!((job.finish(), job.pods[0].agent.should_stay()), (vec![124], false));
}

#[test]
fn after_a_success_the_leader_waits_for_a_machine_that_was_lost_before_it_heard() {
    let mut job = running(Setup::default());
    job.run(seconds(200), |job| job.status().unwrap().verdict.is_some());
    job.kill(1);
    job.run_for(seconds(90));
    job.start_pod(1);
    assert_eq!(job.finish(), [0, 137, 0]);
    assert!(job.pods[2].starts.is_empty());
}

/// A job of one or two machines that has succeeded, though no agent has heard yet.
fn just_succeeded(standalone: bool) -> World {
    let mut job = running(Setup { standalone, ..elastic(1, 2) });
    job.run(seconds(200), |job| job.status().unwrap().verdict.is_some());
    job
}

#[track_caller]
fn assert_not_run_again(mut job: World, machine: u32) {
    let replacement = job.start_pod(machine);
    assert_eq!((job.finish()[replacement], job.attempts_of(replacement)), (0, vec![]));
}

#[test]
fn a_member_that_is_replaced_long_after_the_leader_has_gone_gets_the_verdict() {
    for later in [130, 1000] {
        let mut job = just_succeeded(true);
        job.kill(1);
        job.run_for(seconds(later));
        assert!(!job.pods[0].is_alive());
        assert_not_run_again(job, 1);
    }
}

#[test]
fn a_leader_that_is_killed_after_the_verdict_is_told_it_again() {
    for standalone in [false, true] {
        // The third machine never comes, so the leader stays a while.
        let mut job = waiting(Setup { standalone, ..elastic(1, 3) }, &[0, 1]);
        job.run(seconds(200), |job| job.pods.iter().all(|pod| pod.verdict.is_some()));
        job.run_for(seconds(1));
        job.kill(0);
        job.run_for(seconds(90));
        assert_not_run_again(job, 0);
    }
}

#[test]
fn a_new_coordinator_learns_of_the_success_from_the_leader() {
    let mut job = just_succeeded(true);
    job.kill(1);
    job.run_for(seconds(1));
    job.kill_coordinator(true);
    job.run_for(seconds(60));
    job.start_coordinator(None);
    job.run_for(seconds(10));
    assert_not_run_again(job, 1);
}

#[test]
fn a_rerun_is_not_given_the_verdict_that_a_lost_pod_missed() {
    for standalone in [false, true] {
        let mut job = just_succeeded(standalone);
        job.kill(1);
        job.run_for(seconds(1));
        job.sigterm(0);
        job.run_for(seconds(1));
        for machine in [1, 0] {
            job.start_pod(machine);
            job.run_for(seconds(30));
        }
        assert_eq!(job.finish(), [0, 137, 0, 0]);
        assert!(job.pods[2..].iter().all(|pod| !pod.starts.is_empty()));
    }
}

//! Processes that fail, and the budget.

use super::*;

#[test]
fn all_failures_of_one_attempt_cost_one_restart_and_have_one_cause() {
    let mut job = running(Setup { machines: 3, ..Setup::default() });
    job.fail_trainer(0, PeerError, Some(1));
    job.fail_trainer(1, Exception, Some(1));
    job.fail_trainer(2, Killed, None);
    assert_eq!(job.seconds_to_restart(0), 0);
    assert_eq!(job.finish(), [0, 0, 0]);
    for pod in 0..3 {
        assert_eq!(job.causes(pod), [(Killed, Some(2))]);
        assert_eq!(job.said(pod, "attempt 0 failed (restart 1 of 3): machine 2"), 1);
    }
}

#[test]
fn a_spent_budget_ends_the_job_with_the_causes_own_code() {
    let mut job = running(with_policy(|policy| policy.max_restarts = 1));
    job.fail_trainer(0, Exited, Some(3));
    job.run_for(seconds(20));
    job.fail_trainer(1, Exited, Some(7));
    assert_eq!(job.finish(), [7, 7]);
    assert_eq!(job.attempts_of(0), [0, 1]);
}

#[test]
fn the_third_equal_exception_in_a_row_draws_a_remark_on_every_machine() {
    let mut job = running(with_policy(|policy| policy.max_restarts = 20));
    let remarks = [Exception, Exception, Exited, Exception, Exception, Exception].map(|kind| {
        job.fail_trainer(1, kind, Some(1));
        job.seconds_to_restart(1);
        [0, 1].map(|pod| job.said(pod, "restarting is unlikely to help"))
    });
    assert_eq!(remarks, [[0, 0], [0, 0], [0, 0], [0, 0], [0, 0], [1, 1]]);
}

#[test]
fn a_long_attempt_refills_the_budget() {
    let mut job =
        running(with_policy(|policy| (policy.max_restarts, policy.refill_after) = (1, seconds(15))));
    for _ in 0..3 {
        job.fail_trainer(1, Exited, Some(7));
        job.run_for(seconds(20));
    }
    assert_eq!(job.finish(), [0, 0]);
    assert_eq!((job.pods[0].ledger().restarts, job.pods[0].ledger().spent), (3, 1));
}

#[test]
fn where_steps_are_seen_only_getting_further_refills_the_budget() {
    for (times, has_ended) in [([30, 40, 50], false), ([50, 40, 30], true)] {
        let policy = with_policy(|policy| (policy.max_restarts, policy.refill_after) = (2, seconds(15)));
        let mut job = running(stepping(policy));
        for time in times {
            job.run_for(seconds(time));
            job.crash(1);
        }
        assert_eq!(job.pods[0].ledger().verdict.is_some(), has_ended);
    }
}

#[test]
fn only_attempts_that_keep_exiting_early_are_spaced_out() {
    let mut job = running(with_policy(|policy| policy.max_restarts = 20));
    let pauses = [Exited, Exited, Exited, Exited, Exited, Killed, Exited, Exited].map(|kind| {
        job.fail_trainer(1, kind, None);
        let pause = job.seconds_to_restart(1);
        job.run_for(seconds(1));
        pause
    });
    // The first had run for 20 s.
    assert_eq!(pauses, [0, 0, 1, 2, 4, 0, 0, 1]);
}

#[test]
fn the_command_before_a_restart_runs_once_on_every_machine() {
    let mut job = running(Setup { before_restart: true, ..Setup::default() });
    job.kill(1);
    job.start_pod(1);
    assert_eq!(job.finish(), [0, 137, 0]);
    assert_eq!([0, 1, 2].map(|pod| job.said(pod, "before-restart")), [1, 0, 1]);
}

#[test]
fn a_machine_that_started_late_does_not_seem_to_have_failed_first() {
    let mut job = running(Setup { peers_notice: false, collect_time: seconds(5), ..Setup::default() });
    job.fail_trainer(0, Killed, None);
    job.seconds_to_restart(0);
    job.freeze(1, true);
    job.run_for(seconds(4));
    job.freeze(1, false);
    job.run_for(seconds(10));
    job.fail_trainer(0, Exception, Some(1));
    job.run_for(Duration::from_millis(20));
    job.fail_trainer(1, Exception, Some(1));
    assert_eq!((job.finish(), job.causes(1)), (vec![0, 0], vec![(Killed, Some(0)), (Exception, Some(0))]));
}

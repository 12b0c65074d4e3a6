//! Attempts that make no progress.

use super::*;

#[test]
fn a_silent_job_is_restarted_with_the_odd_rank_named_everywhere() {
    let mut job = running(with_policy(|policy| policy.hang_timeout = HangTimeout::After(seconds(30))));
    job.get_stuck(1);
    assert!((30..34).contains(&job.seconds_to_restart(0)));
    assert_eq!((job.finish(), job.causes(0)), (vec![0, 0], vec![(Hang, Some(1))]));
    assert!(
        [0, 1].iter().all(|&pod| job.said(pod, "trainer rank 2 (machine 1) is at train.py:7 in load") == 1)
    );
}

#[test]
fn silence_refills_no_budget_before_or_after_the_first_progress() {
    for progress in [0, 3] {
        let mut job = running(with_policy(|policy| {
            (policy.hang_timeout, policy.startup_timeout) = (HangTimeout::After(seconds(30)), seconds(30));
            (policy.max_restarts, policy.refill_after) = (1, seconds(25));
        }));
        job.get_stuck(1);
        job.seconds_to_restart(1);
        job.run_for(seconds(progress));
        job.get_stuck(1);
        assert_eq!((job.finish(), job.attempts_of(0)), (vec![1, 1], vec![0, 1]));
    }
}

#[test]
fn a_stall_that_ends_in_a_peers_timeout_refills_no_budget() {
    let mut job =
        running(with_policy(|policy| (policy.max_restarts, policy.refill_after) = (1, seconds(900))));
    for _ in 0..2 {
        job.get_stuck(1);
        job.run_for(seconds(1800));
        job.fail_trainer(0, PeerError, Some(1));
        job.run_for(seconds(10));
    }
    assert_eq!((job.finish(), job.attempts_of(0)), (vec![1, 1], vec![0, 1]));
}

#[test]
fn a_stall_is_no_goodput_when_the_job_is_cancelled_in_it() {
    let mut job = running(Setup::default());
    job.get_stuck(1);
    job.run_for(seconds(700));
    let before = job.status().unwrap().time.running;
    job.signal(0, Event::Cancel);
    job.finish();
    assert!((seconds(1)..seconds(30)).contains(&before));
    assert_eq!(job.pods[1].ledger().account.times(seconds(0)).running.as_secs(), before.as_secs());
}

#[test]
fn the_first_progress_has_its_own_allowance() {
    let mut job = World::new(with_policy(|policy| policy.hang_timeout = HangTimeout::After(seconds(30))), 1);
    job.start_all();
    job.seconds_to_restart(1);
    job.get_stuck(1);
    job.run_for(seconds(890));
    assert!((10..14).contains(&job.seconds_to_restart(1)));
    assert_eq!(job.said(1, "no first progress within 15m"), 1);
}

#[test]
fn with_no_timeout_ten_silent_minutes_are_logged_once_and_stop_nothing() {
    let mut job = running(Setup::default());
    job.get_stuck(0);
    job.run_for(seconds(590));
    assert_eq!(job.said(1, "no progress"), 0);
    job.run_for(seconds(5000));
    assert_eq!((job.said(1, "train.py:7 in load"), job.attempts_of(1)), (1, vec![0]));
}

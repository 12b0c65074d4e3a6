//! The monitors' turn before a stop.

use super::*;

fn slow(setup: Setup) -> World {
    running(Setup { collect_time: seconds(10), peers_notice: false, ..setup })
}

fn is_signalled(job: &World) -> bool {
    job.pods[0].processes.as_ref().is_none_or(|processes| processes.asked_to_stop)
}

#[test]
fn what_the_monitors_find_before_the_stop_can_be_the_first_cause() {
    let mut job = slow(Setup::default());
    job.pods[0].evidence = Some(Failure::new(Lost, None, "the TPU is PREEMPTED").permanent());
    job.fail_trainer(1, Exception, Some(1));
    assert_eq!((job.finish(), job.causes(1)), (vec![1, 1], vec![(Lost, None)]));
}

#[test]
fn monitors_that_never_answer_delay_a_stop_by_their_deadline_and_take_none_of_its_grace() {
    let mut job = slow(Setup::default());
    (job.setup.collect_time, job.setup.stop_time) = (seconds(1 << 30), seconds(1 << 30));
    job.fail_trainer(1, Exception, Some(1));
    job.run_for(seconds(10));
    assert!(!is_signalled(&job));
    assert_eq!(job.seconds_to_restart(0), 1 + 10);
}

#[test]
fn a_failure_in_an_attempt_that_the_job_has_put_behind_it_holds_nothing_up() {
    let mut job = slow(Setup { machines: 3, least: Some(1), before_restart: true, ..standalone() });
    job.setup.collect_time = seconds(1 << 30);
    job.partition(2, true);
    assert!(job.run(seconds(60), |job| job.attempts_of(0) == [0, 1]));
    job.partition(2, false);
    assert!(job.run(seconds(60), |job| job.pods[2].ledger().attempts > 1));
    job.fail_trainer(2, PeerError, Some(1));
    assert!(job.run(seconds(60), |job| job.attempts_of(2).len() > 1));
}

#[test]
fn a_second_sigint_does_not_wait_for_them() {
    let mut job = slow(Setup::default());
    job.setup.collect_time = seconds(1 << 30);
    (0..2).for_each(|_| job.signal(0, Event::Cancel));
    assert!(job.run(seconds(1), |job| !job.pods[0].is_alive()));
}

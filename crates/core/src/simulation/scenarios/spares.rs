//! Machines that stand by.

use super::*;

#[test]
fn one_takes_a_preempted_slot_at_once_and_the_pod_that_returns_is_the_next() {
    let mut job = running(Setup { replace_after: Some(seconds(30)), ..with_a_spare() });
    assert_eq!((job.state_of(3), job.said(3, "warming up")), (MachineState::Spare, 1));
    job.sigterm(1);
    assert_eq!((job.seconds_to_restart(0), job.members()), (0, vec![0, 3, 2]));
    job.run_for(seconds(60));
    assert_eq!((job.state_of(1), job.attempts_of(0)), (MachineState::Spare, vec![0, 1]));

    job.power_off(2);
    assert!((8..=10).contains(&job.seconds_to_restart(0)));
    assert_eq!(job.members(), [0, 3, 1]);
    assert_eq!(job.finish(), [0, 143, 137, 0, 0, 0]);
    assert_eq!(job.causes(0), [(Preempted, Some(1)), (Lost, Some(2))]);
}

#[test]
fn a_job_neither_starts_nor_ends_later_for_want_of_one() {
    let mut job = waiting(with_a_spare(), &[0, 1, 2]);
    assert_eq!(job.seconds_to_restart(0), 0);
    assert!(job.run(seconds(106), World::is_over));
}

#[test]
fn one_that_cannot_reach_the_job_asks_to_be_replaced_and_does_not_fail_it() {
    let mut job = running(Setup { work: seconds(5000), ..with_a_spare() });
    job.partition(3, true);
    assert_eq!(job.finish(), [0, 0, 0, 143]);
    assert_eq!(waiting(with_a_spare(), &[1, 3]).finish(), [124, 143]);
}

#[test]
fn losing_one_disturbs_nobody() {
    let mut job = running(Setup { replace_after: Some(seconds(1)), ..with_a_spare() });
    job.sigterm(3);
    job.run_for(seconds(5));
    job.kill(4);
    assert_eq!((job.finish(), job.attempts_of(0)), (vec![0, 0, 0, 143, 137, 0], vec![0]));
}

#[test]
fn one_stands_in_for_a_pod_that_has_not_come_after_a_minute() {
    let mut job = waiting(with_a_spare(), &[0, 2, 3]);
    assert_eq!((job.seconds_to_restart(0), job.members()), (60, vec![0, 3, 2]));
}

#[test]
fn one_fetches_the_lost_slots_data_and_the_pod_that_returns_fetches_none() {
    let mut job =
        running(Setup { slot_data: Some(seconds(7)), replace_after: Some(seconds(1)), ..with_a_spare() });
    job.sigterm(2);
    assert_eq!(job.seconds_to_restart(0), 7);
    job.finish();
    assert_eq!(
        Vec::from_iter(job.pods.iter().map(|pod| &pod.fetched[..])),
        [&[0][..], &[1], &[2], &[2], &[]]
    );
}

#[test]
fn only_a_standalone_coordinator_rides_out_the_loss_of_pod_0() {
    for (standalone, attempts) in [(true, vec![0, 1]), (false, vec![0])] {
        let mut job = running(Setup { standalone, ..with_a_spare() });
        job.sigterm(0);
        job.run_for(seconds(60));
        assert_eq!(job.attempts_of(1), attempts);
    }
}

#[test]
fn a_new_coordinator_finds_each_in_the_slot_that_it_took() {
    let mut job = running(Setup { standalone: true, ..with_a_spare() });
    job.sigterm(1);
    job.run_for(seconds(5));
    job.kill_coordinator(true);
    job.start_coordinator(None);
    job.run_for(seconds(60));
    assert_eq!((job.members(), job.attempts_of(3)), (vec![0, 3, 2], vec![1]));
}

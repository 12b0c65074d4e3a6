//! Jobs that shrink and grow.

use super::*;

#[test]
fn it_starts_at_once_when_full_and_otherwise_after_the_last_call() {
    assert_eq!(waiting(elastic(2, 3), &[0, 1, 2]).seconds_to_restart(0), 0);
    let mut job = waiting(elastic(2, 4), &[0]);
    job.run_for(seconds(60));
    job.start_pod(3);
    job.run_for(seconds(3));
    job.start_pod(1);
    assert_eq!((job.seconds_to_restart(0), job.members()), (2, vec![0, 1, 3]));
}

#[test]
fn it_shrinks_on_a_loss_and_grows_for_free() {
    let mut job = running(Setup { replace_after: Some(seconds(40)), has_services: true, ..elastic(2, 3) });
    job.sigterm(1);
    assert_eq!((job.seconds_to_restart(0), job.members()), (0, vec![0, 2]));
    assert_eq!((job.seconds_to_restart(0), job.members()), (40, vec![0, 1, 2]));
    assert_eq!((job.finish(), job.sizes_of(2)), (vec![0, 143, 0, 0], vec![3, 2, 3]));
    assert_eq!(
        (job.causes(0), job.pods[0].ledger().restarts),
        (vec![(Preempted, Some(1)), (Resized, None)], 0)
    );
    assert_eq!(job.said(2, "asking the trainers to save and stop: the job grows from 2 to 3 machines"), 1);
}

#[test]
fn machines_that_come_close_together_cost_one_stop() {
    let mut job = waiting(elastic(1, 8), &[0]);
    job.run_for(seconds(10));
    for machine in 1..4 {
        job.start_pod(machine);
        job.run_for(seconds(1));
    }
    job.finish();
    assert_eq!(job.sizes_of(0), [1, 4]);
}

#[test]
fn a_step_leaves_the_odd_machine_standing_by() {
    let mut job = running(Setup { step: 2, ..elastic(2, 4) });
    job.sigterm(1);
    job.run_for(seconds(30));
    assert_eq!((job.members(), job.state_of(3)), (vec![0, 2], MachineState::Spare));
    job.sigterm(2);
    assert_eq!((job.seconds_to_restart(0), job.members()), (0, vec![0, 3]));
}

#[test]
fn below_its_least_it_waits_and_in_the_end_names_who_is_missing() {
    let mut job = running(elastic(2, 3));
    [1, 2].into_iter().for_each(|pod| job.sigterm(pod));
    assert_eq!(job.finish()[0], 124);
    assert!(job.verdict(0).contains("machines 1 and 2 did not join"));
}

#[test]
fn a_new_coordinator_waits_for_the_machines_of_the_running_attempt() {
    let mut job = running(Setup { standalone: true, ..elastic(1, 3) });
    job.kill_coordinator(true);
    [1, 2].into_iter().for_each(|pod| job.partition(pod, true));
    job.start_coordinator(None);
    job.run_for(seconds(35));
    assert_eq!(job.status().unwrap().waiting_for, [1, 2]);
    [1, 2].into_iter().for_each(|pod| job.partition(pod, false));
    assert_eq!((job.finish(), job.attempts_of(0)), (vec![0; 3], vec![0]));
}

#[test]
fn pods_that_come_after_the_end_do_not_run_the_job_again_unless_it_is_rerun() {
    for (late, codes) in [(&[2, 3][..], vec![0, 0, 2, 2]), (&[2, 3, 0], vec![0; 5])] {
        let mut job = waiting(Setup { standalone: true, ..elastic(2, 4) }, &[0, 1]);
        job.finish();
        for &machine in late {
            job.run_for(seconds(10));
            job.start_pod(machine);
        }
        assert_eq!((job.finish(), job.pods[2].starts.len()), (codes, late.len() - 2));
    }
}

#[test]
fn two_groups_that_meet_both_stop_and_go_on_above_the_higher_attempt() {
    let mut job = waiting(Setup { machines: 3, least: Some(1), ..standalone() }, &[0, 1]);
    job.run_for(seconds(10));
    job.crash(0);
    job.kill_coordinator(true);
    [0, 1].into_iter().for_each(|pod| job.partition(pod, true));
    job.start_coordinator(None);
    job.start_pod(2);
    job.run_for(seconds(10));
    assert_ne!(job.pods[0].ledger().run, job.pods[2].ledger().run);

    [0, 1].into_iter().for_each(|pod| job.partition(pod, false));
    assert_eq!(job.finish(), [0; 3]);
    assert_eq!([0, 1, 2].map(|pod| job.attempts_of(pod)), [vec![0, 1, 2], vec![0, 1, 2], vec![0, 2]]);
    assert_eq!((job.sizes_of(2), job.pods[2].ledger().restarts), (vec![1, 3], 1));
}

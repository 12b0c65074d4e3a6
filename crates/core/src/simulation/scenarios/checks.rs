//! Machines that are set aside.

use super::*;

#[test]
fn a_check_is_repeated_only_where_the_failure_was_and_a_broken_machine_is_set_aside() {
    let mut job = running(Setup { has_check: true, ..with_a_spare() });
    job.break_machine(1);
    job.crash(1);
    assert_eq!(
        (job.members(), Vec::from_iter(job.pods.iter().map(|pod| pod.checks))),
        (vec![0, 3, 2], vec![1, 2, 1, 1])
    );
    let aside = job.status().unwrap().machines[1].set_aside.clone().unwrap();
    assert_eq!((aside.reason, &*aside.text), (SetAsideReason::Check, "--check: a GPU is gone"));

    job.break_machine(2);
    job.crash(2);
    assert_eq!(job.finish(), [2; 4]);
    assert!(job.verdict(3).contains("machine 2: --check: a GPU is gone"));
}

#[test]
fn a_spare_that_fails_its_check_leaves_the_job_alone() {
    let mut job = waiting(with_a_spare(), &[0, 1, 2]);
    job.run_for(seconds(10));
    let spare = job.start_pod(3);
    job.break_machine(spare);
    assert_eq!((job.finish(), job.attempts_of(0)), (vec![0; 4], vec![0]));
}

#[test]
fn the_first_cause_three_times_running_is_set_aside_only_where_the_job_can_do_without() {
    for (setup, members) in
        [(with_a_spare(), vec![0, 3, 2]), (elastic(2, 3), vec![0, 2]), (elastic(3, 3), vec![0, 1, 2])]
    {
        let mut job =
            running(Setup { policy: paceline_model::Policy { max_restarts: 9, ..setup.policy }, ..setup });
        [1, 1, 2, 1, 1].into_iter().for_each(|pod| job.crash(pod));
        assert_eq!(job.members(), [0, 1, 2]);
        job.crash(1);
        assert_eq!(job.members(), members);
        assert_eq!(job.state_of(1) == MachineState::SetAside, !members.contains(&1));
        assert!(job.finish().iter().all(|code| *code == 0));
    }
}

#[test]
fn a_machine_that_failed_repeatedly_is_used_again_when_the_job_would_have_to_wait() {
    let mut job = running(with_a_spare());
    (0..3).for_each(|_| job.crash(1));
    job.sigterm(3);
    assert_eq!((job.seconds_to_restart(0), job.members()), (0, vec![0, 1, 2]));
}

#[test]
fn behind_an_unfit_machine_it_is_the_spare_that_the_job_waits_for() {
    let mut job = waiting(with_a_spare(), &[0, 1, 2]);
    job.break_machine(1);
    job.run_for(seconds(10));
    assert_eq!(
        (job.status().unwrap().waiting_for, job.said(0, "setting aside machine 1: --check")),
        (vec![3], 1)
    );
}

#[test]
fn a_blocked_path_is_a_named_pair_and_nothing_starts() {
    let mut job = waiting(Setup { machines: 4, ..Setup::default() }, &[0, 1, 2, 3]);
    job.pods[2].is_firewalled = true;
    job.run_for(seconds(10));
    assert_eq!(job.status().unwrap().waiting_for, [1]);
    assert_eq!(job.finish(), [2; 4]);
    assert!(job.verdict(3).contains("machine 1: cannot reach machine 2 at 10.0.0.3:40000"));
    assert!(job.pods.iter().all(|pod| pod.starts.is_empty()));
}

#[test]
fn a_pod_that_dies_while_it_is_dialed_is_waited_for() {
    let mut job = waiting(Setup { replace_after: Some(seconds(60)), ..Setup::default() }, &[0, 1]);
    job.pods[1].is_firewalled = true;
    job.run_for(seconds(5));
    job.kill(1);
    assert_eq!(job.finish(), [0, 137, 0]);
}

#[test]
fn a_process_beyond_sigkill_holds_a_spare_up_for_seconds_and_ends_only_a_job_that_needs_its_machine() {
    for (lasts, state) in [(30, MachineState::Spare), (9999, MachineState::SetAside)] {
        let mut job = running(with_a_spare());
        job.resist_sigkill(1, seconds(lasts));
        job.fail_trainer(1, Exception, Some(1));
        assert_eq!((job.seconds_to_restart(0), job.members()), (10 + 5, vec![0, 3, 2]));
        job.run_for(seconds(70));
        assert_eq!(job.state_of(1), state);
        assert_eq!((job.finish(), job.causes(0)), (vec![0; 4], vec![(Exception, Some(1))]));
    }
    for (setup, lasts, code) in
        [(elastic(2, 3), 9999, 0), (Setup::default(), 30, 0), (Setup::default(), 9999, 1)]
    {
        let mut job = running(setup);
        job.resist_sigkill(1, seconds(lasts));
        job.fail_trainer(1, Exception, Some(1));
        assert!(job.finish().iter().all(|its| *its == code));
    }
}

#[test]
fn a_full_disk_ends_the_job_only_when_no_machine_is_left_to_stand_in() {
    let mut job = running(with_a_spare());
    job.fill_disk(1);
    assert_eq!((job.seconds_to_restart(0), job.members()), (0, vec![0, 3, 2]));
    job.run_for(seconds(1));
    job.fill_disk(2);
    assert_eq!(job.finish(), [2; 4]);
}

#[test]
fn one_machine_that_nobody_can_reach_is_set_aside_and_a_policy_around_all_is_not() {
    for (setup, members) in [(with_a_spare(), vec![0, 1, 3]), (elastic(1, 4), vec![0, 1, 3])] {
        let mut job = waiting(setup.clone(), &[0, 1, 2, 3]);
        job.pods[2].is_firewalled = true;
        assert_eq!(
            (job.seconds_to_restart(0), job.members(), job.state_of(2)),
            (30, members, MachineState::SetAside)
        );
        assert_eq!(job.finish(), [0; 4]);

        let mut job = waiting(setup, &[0, 1, 2, 3]);
        job.pods.iter_mut().for_each(|pod| pod.is_firewalled = true);
        assert_eq!(job.finish(), [2; 4]);
    }
}

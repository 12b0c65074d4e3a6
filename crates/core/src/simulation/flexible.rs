//! Stories of spares, elastic sizes and machine checks, on simulated time.

use paceline_model::FailureKind::*;
use paceline_model::{MachineState, SetAsideReason};

use super::scenarios::{running, standalone};
use super::{Setup, World, seconds};

fn with_a_spare() -> Setup {
    Setup { machines: 3, spares: 1, ..Setup::default() }
}

fn elastic(least: u32, most: u32) -> Setup {
    Setup { machines: most, least: Some(least), ..Setup::default() }
}

fn waiting(setup: Setup, machines: &[u32]) -> World {
    let mut job = World::new(setup, 1);
    job.trace = true;
    machines.iter().for_each(|&machine| _ = job.start_pod(machine));
    job
}

impl World {
    /// The machines of the latest attempt by slot, as the newest coordinator has them.
    fn members(&self) -> Vec<u32> {
        let mut members: Vec<_> =
            self.status().unwrap().machines.iter().filter_map(|one| Some((one.slot?, one.id))).collect();
        members.sort_unstable();
        members.into_iter().map(|(_, id)| id).collect()
    }

    fn state_of(&self, machine: usize) -> MachineState {
        self.status().unwrap().machines[machine].state
    }

    /// The size of each attempt that this pod took part in.
    fn sizes_of(&self, pod: usize) -> Vec<u32> {
        self.pods[pod].starts.iter().map(|(_, assignment)| assignment.machines).collect()
    }

    fn crash(&mut self, pod: usize) {
        self.fail_trainer(pod, Killed, None);
        self.run_for(seconds(15));
    }
}

mod spares {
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
}

mod elastic_size {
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
        let mut job =
            running(Setup { replace_after: Some(seconds(40)), has_services: true, ..elastic(2, 3) });
        job.sigterm(1);
        assert_eq!((job.seconds_to_restart(0), job.members()), (0, vec![0, 2]));
        assert_eq!((job.seconds_to_restart(0), job.members()), (40, vec![0, 1, 2]));
        assert_eq!((job.finish(), job.sizes_of(2)), (vec![0, 143, 0, 0], vec![3, 2, 3]));
        assert_eq!(
            (job.causes(0), job.pods[0].ledger().restarts),
            (vec![(Preempted, Some(1)), (Resized, None)], 0)
        );
        assert_eq!(
            job.said(2, "asking the trainers to save and stop: the job grows from 2 to 3 machines"),
            1
        );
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
}

mod checks {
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
            let mut job = running(Setup {
                policy: paceline_model::Policy { max_restarts: 9, ..setup.policy },
                ..setup
            });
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
}

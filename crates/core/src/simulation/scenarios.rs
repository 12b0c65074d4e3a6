//! One story each, on simulated time.

use paceline_model::FailureKind::{self, *};
use paceline_model::{Failure, MachineState, Policy, Verdict};

use super::pod::FATAL_CODE;
use super::{Setup, World, seconds};
use crate::lifecycle::Event;

/// A job whose first attempt has run for 20 s of its 100. Pod N is machine N.
pub(super) fn running(setup: Setup) -> World {
    let mut job = World::new(setup, 1);
    // The test harness shows the story only if the test fails.
    job.trace = true;
    job.start_all();
    job.run_for(seconds(20));
    job
}

pub(super) fn standalone() -> Setup {
    Setup { standalone: true, ..Setup::default() }
}

fn with_policy(change: impl FnOnce(&mut Policy)) -> Setup {
    let mut setup = Setup::default();
    change(&mut setup.policy);
    setup
}

impl World {
    pub(super) fn start_all(&mut self) {
        (0..self.setup.size().pods()).for_each(|machine| _ = self.start_pod(machine));
    }

    /// Runs to the end, and gives every pod's exit code.
    pub(super) fn finish(&mut self) -> Vec<u8> {
        assert!(self.run(seconds(20_000), World::is_over));
        self.pods.iter().map(|pod| pod.exit.unwrap().1).collect()
    }

    pub(super) fn attempts_of(&self, pod: usize) -> Vec<u32> {
        self.pods[pod].starts.iter().map(|(_, assignment)| assignment.attempt).collect()
    }

    /// The first cause of each attempt and its machine, as this pod knows them.
    pub(super) fn causes(&self, pod: usize) -> Vec<(FailureKind, Option<u32>)> {
        self.pods[pod].ledger().failures.iter().map(|cause| (cause.kind, cause.machine)).collect()
    }

    pub(super) fn said(&self, pod: usize, words: &str) -> usize {
        self.pods[pod].log.iter().filter(|line| line.contains(words)).count()
    }

    pub(super) fn verdict(&self, pod: usize) -> String {
        self.pods[pod].verdict.as_ref().map(Verdict::to_string).unwrap()
    }

    /// Whole seconds until this pod next starts an attempt.
    pub(super) fn seconds_to_restart(&mut self, pod: usize) -> u64 {
        let (since, starts) = (self.now, self.pods[pod].starts.len());
        assert!(self.run(seconds(600), |job| job.pods[pod].starts.len() > starts));
        (self.now - since).as_secs()
    }
}

mod starting {
    use super::*;

    #[test]
    fn machines_come_in_any_order_and_the_leader_exits_last() {
        let mut job = World::new(Setup { machines: 3, ..Setup::default() }, 1);
        let (last, leader) = (job.start_pod(2), 1);
        job.run_for(seconds(60));
        job.start_pod(0);
        job.run_for(seconds(60));
        assert_eq!(job.status().unwrap().waiting_for, [1]);
        assert!(
            job.said(last, "waiting for the coordinator") > 0 && job.said(last, "waiting for machine 1") > 0
        );
        job.start_pod(1);
        assert_eq!(job.finish(), [0, 0, 0]);
        assert_eq!(job.pods[last].starts[0].1.first_rank, 4);
        assert!(
            job.pods.iter().all(|pod| pod.ledger().verdict.is_some()) && job.pods[leader].starts.len() == 1
        );
    }

    #[test]
    fn a_machine_that_never_comes_is_named_by_all() {
        let mut job = World::new(Setup { machines: 3, ..Setup::default() }, 1);
        job.start_pod(0);
        job.start_pod(1);
        assert_eq!(job.finish(), [124, 124]);
        assert!(
            job.verdict(0).contains("machine 2 did not join within 1h") && job.verdict(0) == job.verdict(1)
        );
    }

    #[test]
    fn a_leader_that_never_comes_is_named() {
        let mut job = World::new(Setup::default(), 1);
        job.start_pod(1);
        assert_eq!(job.finish(), [124]);
        assert!(job.verdict(0).contains("could not join the coordinator within 1h: connection refused"));
    }

    #[test]
    fn a_machine_of_another_shape_is_refused_with_both_values_and_the_job_waits_on() {
        let mut job = World::new(Setup::default(), 1);
        job.start_pod(0);
        job.start_altered_pod(1, |hello| hello.shape.size = paceline_model::Size::fixed(3));
        job.run_for(seconds(5));
        assert!(job.verdict(1).contains("--machines is 3 on this machine and 2 in the job"));
        job.start_pod(1);
        assert_eq!(job.finish(), [0, 2, 0]);
    }

    #[test]
    fn a_failed_check_reaches_a_machine_that_is_a_minute_late() {
        let mut job = World::new(Setup::default(), 1);
        job.start_pod(0);
        job.pods[0].defect = Some(Failure::new(Check, Some(0), "port 30050 is taken"));
        job.run_for(seconds(60));
        job.start_pod(1);
        assert_eq!(job.finish(), [2, 2]);
        assert_eq!(job.verdict(1), "the job failed a check: machine 0: --check: port 30050 is taken");
        assert!(job.pods.iter().all(|pod| pod.starts.is_empty()));
    }
}

mod failing {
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
    fn a_leader_that_forgot_its_attempt_does_not_keep_it_going_for_a_machine_that_is_gone() {
        let mut job =
            running(Setup { machines: 3, peers_notice: false, replace_after: None, ..Setup::default() });
        job.kill(2);
        job.run_for(seconds(7));
        job.freeze(0, true);
        job.run_for(seconds(7));
        job.freeze(0, false);
        job.run_for(seconds(5));
        assert!(job.pods[1].processes.is_some());
        job.run_for(seconds(60));
        assert_eq!((job.pods[1].processes.is_none(), job.causes(1)), (true, vec![(Lost, Some(2))]));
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
}

mod collecting {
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
}

mod ending {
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
        let counts = |pod| {
            ["UploadLogs", "UploadReport", "Summarize", "CloseProbePort"].map(|what| job.said(pod, what))
        };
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
}

mod losing_a_pod {
    use super::*;

    #[test]
    fn the_survivors_wait_and_the_replacement_takes_the_same_ranks() {
        let mut job = running(Setup::default());
        job.power_off(1);
        job.run_for(seconds(60));
        assert!(
            job.pods[0].processes.is_none()
                && job.said(0, "last known memory use was 950 MiB of 1.0 GiB") == 1
        );
        assert_eq!(job.status().unwrap().machines[1].state, MachineState::Lost);
        job.start_pod(1);
        assert_eq!(job.finish(), [0, 137, 0]);
        assert_eq!((job.attempts_of(2), job.causes(2)), (vec![1], vec![(Lost, Some(1))]));
    }

    #[test]
    fn a_new_leader_rebuilds_the_job_through_stale_dns_and_charges_one_restart() {
        let mut job = running(Setup { machines: 3, stale_dns: seconds(30), ..Setup::default() });
        job.fail_trainer(1, Exited, Some(1));
        job.run_for(seconds(20));
        job.kill(0);
        job.run_for(seconds(15));
        assert!(job.pods[1].processes.is_none());
        job.start_pod(0);
        assert_eq!(job.finish(), [137, 0, 0, 0]);
        assert_eq!((job.attempts_of(3), job.causes(3)), (vec![2], vec![(Exited, Some(1)), (Lost, Some(0))]));
        assert_eq!(
            job.said(
                1,
                "(restart 2 of 3): machine 0: was lost, and a new pod took its place; its last known memory"
            ),
            1
        );
    }

    #[test]
    fn a_live_old_pod_reaps_before_its_successor_starts() {
        let mut job = running(Setup { stop_time: seconds(8), ..Setup::default() });
        job.start_pod(1);
        assert_eq!(job.finish(), [0, 143, 0]);
        assert_eq!(job.attempts_of(2), [1]);
    }

    #[test]
    fn a_frozen_agent_wakes_to_find_its_attempt_over() {
        let mut job = running(Setup::default());
        job.freeze(1, true);
        job.run_for(seconds(30));
        job.freeze(1, false);
        assert_eq!(job.finish(), [0, 0]);
        assert_eq!((job.attempts_of(1), job.causes(1)), (vec![0, 1], vec![(Lost, Some(1))]));
    }

    #[test]
    fn a_frozen_leader_that_was_replaced_gives_way_to_the_first_agent_that_knows() {
        let mut job = running(Setup { work: seconds(1000), ..Setup::default() });
        job.freeze(0, true);
        job.start_pod(0);
        job.run_for(seconds(60));
        job.freeze(0, false);
        job.run_for(seconds(1));
        job.setup.stale_dns = seconds(65);
        // Stale DNS is a matter of chance.
        for _ in 0..5 {
            job.reset_connection(1);
            job.run_for(std::time::Duration::from_millis(500));
        }
        assert_eq!(job.finish(), [143, 0, 0]);
    }

    #[test]
    fn a_replaced_pod_does_not_win_its_place_back_from_a_new_coordinator() {
        let mut job = running(standalone());
        job.partition(1, true);
        job.start_pod(1);
        job.run_for(seconds(20));
        job.kill_coordinator(true);
        job.partition(2, true);
        job.partition(1, false);
        job.start_coordinator(None);
        job.run_for(seconds(10));
        job.partition(2, false);
        assert_eq!(job.finish(), [0, 143, 0]);
        assert_eq!(job.attempts_of(0), [0, 1]);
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

    #[test]
    fn a_slow_link_and_a_dropped_connection_disturb_nothing() {
        let mut job = running(Setup { latency: seconds(2), ..Setup::default() });
        job.reset_connection(1);
        assert_eq!((job.finish(), job.attempts_of(1)), (vec![0, 0], vec![0]));
    }
}

mod losing_the_coordinator {
    use super::*;

    #[test]
    fn an_outage_disturbs_no_trainer() {
        let mut job = running(Setup { stale_dns: seconds(30), machines: 4, ..standalone() });
        job.kill_coordinator(false);
        job.run_for(seconds(30));
        job.start_coordinator(None);
        assert_eq!((job.finish(), job.attempts_of(3)), (vec![0; 4], vec![0]));
    }

    #[test]
    fn a_failure_during_the_outage_is_handled_after_it() {
        let mut job = running(Setup { peers_notice: false, ..standalone() });
        job.kill_coordinator(true);
        job.fail_trainer(1, Exception, Some(1));
        job.run_for(seconds(30));
        job.start_coordinator(None);
        assert_eq!((job.finish(), job.causes(0)), (vec![0, 0], vec![(Exception, Some(1))]));
    }

    #[test]
    fn trainers_run_on_until_the_disconnected_timeout() {
        let mut job = running(Setup { work: seconds(10_000), ..standalone() });
        job.kill_coordinator(true);
        job.run_for(seconds(890));
        assert!(job.pods[0].processes.is_some());
        job.run_for(seconds(20));
        assert!(job.pods[0].processes.is_none());
        assert_eq!(job.finish(), [124, 124]);
    }

    #[test]
    fn a_rerun_starts_fresh_however_the_last_run_ended() {
        let endings: [fn(&mut World); 3] = [
            |job| _ = job.finish(),
            |job| (0..2).for_each(|pod| job.kill(pod)),
            |job| (0..2).for_each(|pod| job.sigterm(pod)),
        ];
        for end in endings {
            let mut job = running(Setup { stop_time: seconds(5), ..standalone() });
            job.fail_trainer(1, Killed, None);
            job.run_for(seconds(20));
            end(&mut job);
            job.run_for(seconds(1));
            job.start_all();
            assert_eq!(job.finish()[2..], [0, 0]);
            assert_eq!((job.attempts_of(2), job.causes(2)), (vec![0], vec![]));
            assert_ne!(job.pods[0].ledger().run, job.pods[2].ledger().run);
        }
    }

    #[test]
    fn a_finished_job_is_forgotten() {
        let mut job = running(standalone());
        job.finish();
        assert!(job.status().is_some());
        job.run_for(seconds(301));
        assert!(job.status().is_none());
    }
}

mod being_told_to_stop {
    use super::*;

    #[test]
    fn a_preemption_spends_no_budget_even_of_the_leader() {
        for machine in [0, 1] {
            let mut job =
                running(Setup { has_services: true, ..with_policy(|policy| policy.max_restarts = 0) });
            job.sigterm(machine as usize);
            job.run_for(seconds(30));
            job.start_pod(machine);
            let codes = job.finish();
            assert_eq!((codes[machine as usize], codes[2]), (143, 0));
            assert_eq!((job.causes(2), job.pods[2].ledger().restarts), (vec![(Preempted, Some(machine))], 0));
        }
    }

    #[test]
    fn services_stay_until_every_machines_trainers_have_saved() {
        let mut job = running(Setup {
            has_services: true,
            peers_notice: false,
            stop_time: seconds(8),
            machines: 4,
            ..Setup::default()
        });
        job.sigterm(3);
        let stopping = |job: &World| {
            job.pods.iter().any(|pod| pod.agent.state().stage == paceline_model::Stage::Stopping)
        };
        assert!(job.run(seconds(20), stopping));
        assert!(
            job.pods.iter().all(|pod| pod.processes.as_ref().is_some_and(|processes| !processes.training))
        );
    }

    #[test]
    fn the_preemption_mark_outlives_a_leader_that_is_killed_while_it_stops() {
        let mut job =
            running(Setup { stop_time: seconds(20), ..with_policy(|policy| policy.max_restarts = 0) });
        job.sigterm(0);
        job.run(seconds(1), |job| job.said(1, "asking the trainers to save") > 0);
        job.kill(0);
        job.start_pod(0);
        assert_eq!((job.finish(), job.causes(2)), (vec![137, 0, 0], vec![(Preempted, Some(0))]));
    }

    #[test]
    fn sigint_on_any_machine_cancels_the_job() {
        for pod in [0, 1] {
            let mut job = running(Setup::default());
            job.signal(pod, Event::Cancel);
            assert_eq!(job.finish(), [130, 130]);
        }
    }
}

mod hanging {
    use super::*;

    #[test]
    fn a_silent_job_is_restarted_with_the_odd_rank_named_everywhere() {
        let mut job = running(with_policy(|policy| policy.hang_timeout = Some(seconds(30))));
        job.get_stuck(1);
        assert!((30..34).contains(&job.seconds_to_restart(0)));
        assert_eq!((job.finish(), job.causes(0)), (vec![0, 0], vec![(Hang, Some(1))]));
        assert!(
            [0, 1]
                .iter()
                .all(|&pod| job.said(pod, "trainer rank 2 (machine 1) is at train.py:7 in load") == 1)
        );
    }

    #[test]
    fn silence_refills_no_budget_before_or_after_the_first_progress() {
        for progress in [0, 3] {
            let mut job = running(with_policy(|policy| {
                (policy.hang_timeout, policy.startup_timeout) = (Some(seconds(30)), seconds(30));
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
        let mut job = World::new(with_policy(|policy| policy.hang_timeout = Some(seconds(30))), 1);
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
}

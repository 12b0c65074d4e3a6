//! Silences in a job whose steps and collectives are seen.

use paceline_model::{Activity, Gpu};

use super::*;

fn auto() -> Setup {
    stepping(with_policy(|policy| (policy.hang_timeout, policy.max_restarts) = (HangTimeout::Auto, 9)))
}

impl World {
    fn hold_up(&mut self, pod: usize, time: u64) {
        self.get_stuck(pod);
        self.run_for(seconds(time));
        self.pods[pod].processes.as_mut().unwrap().stuck_since = None;
        self.run_for(seconds(5));
    }

    fn seconds_to_stall(&mut self, pod: usize) -> u64 {
        let since = self.now;
        self.get_stuck(pod);
        assert!(self.run(seconds(1000), |job| job.status().unwrap().stall.is_some()));
        (self.now - since).as_secs()
    }

    fn seconds_to_kill(&mut self, pod: usize) -> u64 {
        let since = self.now;
        self.get_stuck(pod);
        assert!(self.run(seconds(9000), |job| {
            job.pods[pod].processes.as_ref().is_some_and(|it| it.stuck_since.is_none())
        }));
        (self.now - since).as_secs()
    }
}

#[test]
fn a_stall_is_named_once_on_every_pod_in_seconds_and_stops_nothing() {
    let mut job = running(stepping(Setup::default()));
    assert_eq!(job.seconds_to_stall(1), 15);
    job.run_for(seconds(5000));
    let words =
        "rank 0 waits in all_reduce 9; rank 2 (machine 1) has not entered it, and is at train.py:7 in load";
    assert_eq!((job.said(0, words), job.said(1, words), job.attempts_of(0)), (1, 1, vec![0]));
    job.hold_up(1, 0);
    assert_eq!(job.status().unwrap().stall, None);
}

#[test]
fn a_collective_that_times_out_is_blamed_on_the_rank_that_never_came() {
    for activity in [Activity::Unknown, Activity::Evaluating] {
        let mut job = running(stepping(Setup::default()));
        job.pods[1].trouble.activity = activity;
        // After this pause, the next is too short to be a stall.
        job.hold_up(1, 100);
        job.get_stuck(1);
        job.run_for(seconds(60));
        job.fail_trainer(0, PeerError, Some(1));
        job.seconds_to_restart(1);
        assert_eq!((job.causes(0), job.said(1, "a collective failed after")), (vec![(Hang, Some(1))], 1));
    }
}

#[test]
fn a_stall_explains_neither_a_later_error_nor_a_crash() {
    let mut job = running(stepping(Setup::default()));
    job.hold_up(1, 60);
    job.fail_trainer(0, PeerError, Some(1));
    job.seconds_to_restart(0);
    job.run_for(seconds(20));
    job.get_stuck(1);
    job.run_for(seconds(60));
    job.crash(0);
    assert_eq!(job.causes(0), [(PeerError, Some(0)), (Killed, Some(0))]);
}

#[test]
fn a_slow_job_and_one_that_has_paused_before_are_given_longer() {
    let mut slow = running(Setup { step_time: Some(seconds(60)), ..stepping(Setup::default()) });
    slow.run_for(seconds(600));
    assert_eq!(slow.said(0, "no progress"), 0);
    assert!((150..200).contains(&slow.seconds_to_stall(1)));
    let mut job = running(stepping(Setup::default()));
    job.hold_up(1, 40);
    job.hold_up(1, 60);
    assert_eq!(job.said(0, "no progress"), 1);
    assert!((180..240).contains(&job.seconds_to_stall(1)));
}

#[test]
fn a_long_evaluation_excuses_only_the_next_evaluation() {
    let mut job = running(stepping(Setup::default()));
    job.pods[1].trouble.activity = Activity::Evaluating;
    (0..3).for_each(|_| job.hold_up(1, 100));
    assert_eq!(job.said(0, "is evaluating at train.py:7"), 1);
    job.pods[1].trouble.activity = Activity::Unknown;
    assert_eq!(job.seconds_to_stall(1), 15);
}

#[test]
fn a_deadlock_fails_the_attempt_on_gloo_and_elsewhere_only_with_a_timeout() {
    for (has_gpus, timeout, fails) in [
        (false, HangTimeout::Off, true),
        (true, HangTimeout::Off, false),
        (true, HangTimeout::After(seconds(900)), true),
    ] {
        let mut job =
            running(stepping(Setup { has_gpus, ..with_policy(|policy| policy.hang_timeout = timeout) }));
        job.pods[1].trouble.collective = Some("broadcast");
        job.get_stuck(1);
        job.run_for(seconds(24));
        assert_eq!(job.attempts_of(0), [0]);
        job.run_for(seconds(6));
        assert_eq!(job.causes(0), Vec::from_iter(fails.then_some((Hang, Some(1)))));
        assert_eq!(job.said(0, "deadlock: rank 2 (machine 1) is in broadcast 9 (8 Float)"), 1);
    }
}

#[test]
fn auto_restarts_within_a_minute_only_if_the_awaited_rank_does_nothing() {
    assert_eq!(running(auto()).seconds_to_kill(1), 35);
    let busy_gpu = Some(Gpu { utilization_percent: Some(90), ..Gpu::default() });
    for (activity, is_working, gpu) in [
        (Activity::Unknown, true, None),
        (Activity::Saving, false, None),
        (Activity::Unknown, false, busy_gpu),
    ] {
        let mut job = running(auto());
        let trouble = &mut job.pods[1].trouble;
        (trouble.activity, trouble.is_working, trouble.gpu) = (activity, is_working, gpu);
        assert!((1800..1805).contains(&job.seconds_to_kill(1)));
    }
}

#[test]
fn auto_never_kills_a_rank_in_a_debugger() {
    let mut job = running(auto());
    job.pods[1].trouble.activity = Activity::Debugging;
    job.hold_up(1, 15_000);
    assert_eq!(job.attempts_of(0), [0]);
}

#[test]
fn a_rank_that_is_held_up_at_exit_is_named_and_ends_the_job_only_if_its_thread_does_nothing() {
    for (timeout, activity, is_working, time, has_ended) in [
        (HangTimeout::Auto, Activity::Unknown, false, 70, true),
        (HangTimeout::Auto, Activity::Unknown, true, 9000, false),
        (HangTimeout::Auto, Activity::Saving, false, 1700, false),
        (HangTimeout::Auto, Activity::Saving, false, 1900, true),
        (HangTimeout::After(seconds(60)), Activity::Unknown, false, 70, true),
        (HangTimeout::Off, Activity::Unknown, false, 9000, false),
    ] {
        let mut job = running(stepping(with_policy(|policy| policy.hang_timeout = timeout)));
        let trouble = &mut job.pods[1].trouble;
        (trouble.is_held_at_exit, trouble.activity, trouble.is_working) = (true, activity, is_working);
        job.get_stuck(1);
        job.run_for(seconds(time));
        assert!(job.said(0, "trainer rank 2 (machine 1) is finished, but held up at train.py:7") > 0);
        assert_eq!((job.is_over(), job.attempts_of(0)), (has_ended, vec![0]), "{timeout:?} {time}");
    }
}

#[test]
fn auto_waits_half_an_hour_where_it_sees_no_steps() {
    let mut job = running(Setup { step_time: None, ..auto() });
    assert!((1800..1805).contains(&job.seconds_to_kill(1)));
}

#[test]
fn auto_carries_what_it_has_learned_and_doubles_its_limit_at_the_same_step() {
    let mut job = running(auto());
    job.hold_up(1, 30);
    job.crash(0);
    assert!((150..200).contains(&job.seconds_to_kill(1)));

    let mut job = running(auto());
    job.fail_trainer(0, Killed, None);
    job.seconds_to_restart(1);
    let waits = [(); 4].map(|()| {
        job.run_for(Duration::from_millis(5050));
        job.seconds_to_kill(1)
    });
    assert!(
        waits[..2] == [35, 35] && (70..90).contains(&waits[2]) && (140..180).contains(&waits[3]),
        "{waits:?}"
    );
}

#[test]
fn steps_that_are_made_again_are_counted_and_are_no_goodput() {
    let mut job = running(stepping(Setup::default()));
    let status = job.status().unwrap();
    assert_eq!((status.step_seconds, status.total_steps, status.steps_redone), (Some(0.1), Some(1 << 20), 0));
    job.fail_trainer(1, Killed, None);
    job.run_for(seconds(40));
    let status = job.status().unwrap();
    assert!((190..=192).contains(&status.steps_redone) && status.step > Some(370), "{status:?}");
    assert!((seconds(37)..seconds(40)).contains(&status.time.running), "{:?}", status.time);
}

#[test]
fn a_bad_loss_is_told_once_and_kept_for_the_summary() {
    let mut job = running(Setup { work: seconds(60), ..stepping(Setup::default()) });
    job.pods.iter_mut().for_each(|pod| pod.trouble.bad_loss_step = Some(7));
    assert_eq!((job.finish(), job.said(1, "not finite was logged at step 7")), (vec![0, 0], 1));
    assert_eq!(job.pods[1].ledger().account.spans[0].bad_loss_step, Some(7));
}

#[test]
fn a_finding_is_told_once_through_a_restart_and_a_new_coordinator() {
    let mut job = running(stepping(standalone()));
    job.pods.iter_mut().for_each(|pod| pod.trouble.bad_loss_step = Some(7));
    job.run_for(seconds(10));
    job.kill_coordinator(true);
    job.start_coordinator(None);
    job.run_for(seconds(60));
    job.crash(0);
    job.run_for(seconds(60));
    assert_eq!((job.attempts_of(1), job.said(1, "not finite")), (vec![0, 1], 1));
    assert_eq!(job.status().unwrap().findings.len(), 1);
}

#[test]
fn auto_ends_a_collective_that_every_gpu_has_entered_unless_data_moves() {
    for (is_transferring, attempts) in [(false, vec![0, 1]), (true, vec![0])] {
        let mut setup = Setup { has_gpus: true, ..stepping(Setup::default()) };
        setup.policy.hang_timeout = HangTimeout::Auto;
        let mut job = running(setup);
        job.run_for(seconds(10));
        let trouble = &mut job.pods[1].trouble;
        (trouble.collective, trouble.is_working, trouble.is_transferring) =
            (Some("all_reduce"), true, is_transferring);
        job.get_stuck(1);
        job.run_for(seconds(60));
        assert_eq!(job.attempts_of(0), attempts);
        assert!(job.said(0, "so a GPU or the link between them is stuck") > 0);
    }
}

#[test]
fn stacks_are_taken_only_of_processes_that_outlast_their_grace() {
    let mut job = running(Setup::default());
    job.resist_sigkill(1, seconds(6));
    job.crash(0);
    assert_eq!([0, 1].map(|pod| job.said(pod, "taking the last stacks")), [0, 1]);
}

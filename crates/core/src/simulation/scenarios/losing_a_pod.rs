//! Pods that die, freeze or are replaced.

use super::*;

#[test]
fn the_survivors_wait_and_the_replacement_takes_the_same_ranks() {
    let mut job = running(Setup::default());
    job.power_off(1);
    job.run_for(seconds(60));
    assert!(
        job.pods[0].processes.is_none() && job.said(0, "last known memory use was 950 MiB of 1.0 GiB") == 1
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
fn a_slow_link_and_a_dropped_connection_disturb_nothing() {
    let mut job = running(Setup { latency: seconds(2), ..Setup::default() });
    job.reset_connection(1);
    assert_eq!((job.finish(), job.attempts_of(1)), (vec![0, 0], vec![0]));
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
fn whichever_machine_is_cut_off_or_frozen_is_the_one_named_however_briefly() {
    for fault in [World::partition, World::freeze] {
        for (machine, lasts) in
            (0..3).flat_map(|machine| (8000..16_000).step_by(250).map(move |lasts| (machine, lasts)))
        {
            let mut job = running(Setup { machines: 3, ..Setup::default() });
            fault(&mut job, machine, true);
            job.run_for(Duration::from_millis(lasts));
            fault(&mut job, machine, false);
            job.finish();
            let named = Vec::from_iter(job.causes(1).into_iter().map(|(_, named)| named));
            assert!(
                named == [Some(machine as u32)] || (named.is_empty() && lasts < 10_000),
                "{machine} for {lasts} ms: {named:?}"
            );
        }
    }
}

#[test]
fn tasks_that_slurm_suspends_together_go_on_and_one_that_freezes_alone_is_named() {
    let tasks = || running(Setup { machines: 3, is_task: true, work: seconds(4000), ..Setup::default() });
    for (first, lasts) in (0..3).flat_map(|first| (1..14).chain([40, 3600]).map(move |lasts| (first, lasts)))
    {
        let mut job = tasks();
        for (is_frozen, then) in [(true, lasts), (false, 60)] {
            for pod in (first..3).chain(0..first) {
                job.freeze(pod, is_frozen);
                job.run_for(Duration::from_millis(200));
            }
            job.run_for(seconds(then));
        }
        assert_eq!(
            (job.causes(first), job.attempts_of(first)),
            (vec![], vec![0]),
            "{first} first, for {lasts} s"
        );
    }
    for machine in 0..3 {
        let mut job = tasks();
        job.freeze(machine, true);
        job.run_for(seconds(20));
        job.freeze(machine, false);
        job.run_for(seconds(20));
        assert!(matches!(job.causes(1)[..], [(_, Some(named))] if named == machine as u32));
        assert_eq!(job.attempts_of(machine), [0, 1]);
    }
}

#[test]
fn a_leader_that_the_others_give_up_on_is_named_and_one_that_outlives_them_is_not() {
    let mut job = running(Setup { machines: 3, ..Setup::default() });
    job.partition(0, true);
    job.run_for(seconds(4));
    // Where packets are dropped one way only, the end of a stream still arrives.
    let stream = job.pods[2].link.unwrap();
    job.with_coordinator(0, |core, now| core.closed(now, crate::coordinator::StreamId(stream)));
    job.run_for(seconds(10));
    assert_eq!(job.causes(0), [(Lost, Some(0))]);

    for after in (0..2000).step_by(100).map(Duration::from_millis) {
        let mut job = running(Setup { machines: 3, ..Setup::default() });
        job.run_for(after);
        (1..3).for_each(|pod| job.pods[pod].deaf = true);
        job.run_for(seconds(16));
        assert_eq!(job.causes(0), [(Lost, Some(0))], "after {after:?}");
    }

    let mut job = running(Setup { machines: 3, ..Setup::default() });
    (1..3).for_each(|pod| job.kill(pod));
    job.run_for(seconds(15));
    assert!(matches!(job.causes(0)[..], [(Lost, Some(1 | 2))]));
}

#[test]
fn an_old_pod_that_was_never_admitted_does_not_evict_its_replacement() {
    // In the second story its hello is held up on the way.
    for has_dialed in [false, true] {
        let mut job = waiting(Setup::default(), &[0, 1]);
        job.run(seconds(1), |job| !has_dialed || job.pods[1].link.is_some());
        job.partition(1, true);
        job.run_for(seconds(5));
        job.start_pod(1);
        job.run_for(seconds(30));
        job.partition(1, false);
        assert_eq!((job.finish(), job.attempts_of(2)), (vec![0, 143, 0], vec![0]));
    }
}

#[test]
fn a_pod_that_waits_for_an_id_does_not_take_that_of_one_that_redials() {
    let mut job = running(Setup { gives_ids: true, ..Setup::default() });
    job.start_pod(1);
    job.run_for(seconds(1));
    job.reset_connection(1);
    job.run_for(seconds(30));
    assert!(job.pods[1].is_alive() && job.attempts_of(0) == [0]);
}

#[test]
fn where_nothing_replaces_one_the_job_ends_soon_unless_it_has_a_spare() {
    let without_replacements = |mut setup: Setup| {
        (setup.replace_after, setup.policy.return_timeout) = (None, Some(seconds(30)));
        running(setup)
    };
    for (lost, left) in [(0, 1), (1, 0)] {
        let mut job = without_replacements(Setup::default());
        job.kill(lost);
        assert!(job.run(seconds(45), World::is_over));
        assert!(job.finish()[left] == 124 && job.verdict(left).contains("no task is started again"));
    }
    let mut job = without_replacements(with_a_spare());
    job.kill(1);
    assert_eq!(job.finish(), [0, 137, 0, 0]);

    let mut job = without_replacements(Setup::default());
    job.partition(1, true);
    job.run_for(seconds(25));
    job.partition(1, false);
    assert!(job.finish().iter().all(|code| *code == 0));
}

#[test]
fn people_hear_once_of_each_restart_and_of_the_verdict_whichever_pods_are_replaced() {
    let mut job = running(Setup::default());
    for (lost, survivor) in [(0, 1), (1, 2)] {
        job.kill(lost);
        job.start_pod(lost as u32);
        job.seconds_to_restart(survivor);
        job.run_for(seconds(5));
    }
    job.finish();
    let lines = job.pods.iter().flat_map(|pod| &pod.log);
    let mut told = Vec::from_iter(lines.filter_map(|line| line.strip_prefix("announcing ")));
    told.sort_unstable();
    assert_eq!(told, ["restart", "restart", "succeeded"]);
}

//! SIGTERM and SIGINT.

use super::*;

#[test]
fn a_preemption_spends_no_budget_even_of_the_leader() {
    for machine in [0, 1] {
        let mut job = running(Setup { has_services: true, ..with_policy(|policy| policy.max_restarts = 0) });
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
    let stopping =
        |job: &World| job.pods.iter().any(|pod| pod.agent.state().stage == paceline_model::Stage::Stopping);
    assert!(job.run(seconds(20), stopping));
    assert!(job.pods.iter().all(|pod| pod.processes.as_ref().is_some_and(|processes| !processes.training)));
}

#[test]
fn the_preemption_mark_outlives_a_leader_that_is_killed_while_it_stops() {
    let mut job = running(Setup { stop_time: seconds(20), ..with_policy(|policy| policy.max_restarts = 0) });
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

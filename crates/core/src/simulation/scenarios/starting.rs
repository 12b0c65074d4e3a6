//! Machines that come, or do not.

use super::*;

#[test]
fn machines_come_in_any_order_and_the_leader_exits_last() {
    let mut job = World::new(Setup { machines: 3, ..Setup::default() }, 1);
    let (last, leader) = (job.start_pod(2), 1);
    job.run_for(seconds(60));
    job.start_pod(0);
    job.run_for(seconds(60));
    assert_eq!(job.status().unwrap().waiting_for, [1]);
    assert!(job.said(last, "waiting for the coordinator") > 0 && job.said(last, "waiting for machine 1") > 0);
    job.start_pod(1);
    assert_eq!(job.finish(), [0, 0, 0]);
    assert_eq!(job.pods[last].starts[0].1.first_rank, 4);
    assert!(job.pods.iter().all(|pod| pod.ledger().verdict.is_some()) && job.pods[leader].starts.len() == 1);
}

#[test]
fn a_machine_that_never_comes_is_named_by_all() {
    let mut job = World::new(Setup { machines: 3, ..Setup::default() }, 1);
    job.start_pod(0);
    job.start_pod(1);
    assert_eq!(job.finish(), [124, 124]);
    assert!(job.verdict(0).contains("machine 2 did not join within 1h") && job.verdict(0) == job.verdict(1));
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
    assert_eq!(
        job.verdict(1),
        "the job failed a check: machine 0: --check: port 30050 is taken (node node-0)"
    );
    assert!(job.pods.iter().all(|pod| pod.starts.is_empty()));
}

use super::checkpoints::{OWN_DISKS, saving, three};
use super::*;
use crate::simulation::storage::Layout;

const UPLOADED: Layout = Layout { has_bucket: true, ..OWN_DISKS };

/// Its trainers have finished, and the store has not answered since the job was 20 s old.
fn delivering(layout: Layout, setup: Setup) -> World {
    let mut job = running(saving(layout, setup));
    job.storage.outage = Some(false);
    assert!(job.run(seconds(200), |job| job.said(0, "the training has finished") > 0));
    job.run_for(seconds(600));
    assert!(job.pods.iter().all(|pod| pod.verdict.is_none()));
    job
}

#[test]
fn an_outage_of_the_store_is_waited_out_and_is_no_hang() {
    for is_shared in [false, true] {
        let policy = Policy { hang_timeout: HangTimeout::After(seconds(20)), ..three().policy };
        let mut job = delivering(Layout { is_shared, ..UPLOADED }, Setup { policy, ..three() });
        job.storage.outage = None;
        assert_eq!((job.finish(), job.attempts_of(1)), (vec![0; 3], vec![0]));
        assert_eq!(job.pods[1].agent.remarks(), [""; 0]);
    }
}

#[test]
fn a_store_that_refuses_everything_fails_the_job_and_nothing_is_trained_again() {
    let mut job = waiting(saving(UPLOADED, three()), &[0, 1, 2]);
    job.storage.outage = Some(true);
    assert_eq!((job.finish(), job.attempts_of(1)), (vec![2; 3], vec![0]));
    for words in ["is not in gs://b/x", "the bucket has no checkpoint", "403 Forbidden"] {
        assert!(job.verdict(2).contains(words), "{}", job.verdict(2));
    }
    assert_eq!((job.said(0, "announcing failed"), job.said(0, "announcing succeeded")), (1, 0));
}

#[test]
fn so_does_the_refusal_of_the_last_checkpoint_alone() {
    let mut job = delivering(UPLOADED, three());
    let arrived = job.storage.newest_whole(job.now, |_| false).unwrap();
    job.storage.outage = Some(true);
    assert_eq!(job.finish(), [2; 3]);
    assert!(job.verdict(1).contains(&format!("has only that of step {arrived}")), "{}", job.verdict(1));
}

#[test]
fn another_coordinator_takes_up_the_wait() {
    let mut job = delivering(UPLOADED, Setup { standalone: true, ..three() });
    job.kill_coordinator(true);
    job.start_coordinator(None);
    job.run_for(seconds(100));
    job.storage.outage = None;
    assert_eq!((job.finish(), job.attempts_of(1)), (vec![0; 3], vec![0]));
}

#[test]
fn a_machine_that_is_lost_meanwhile_is_missed_only_if_its_part_has_no_copy() {
    for (copies, attempts) in [(1, vec![0]), (0, vec![0, 1])] {
        let mut job = delivering(Layout { copies, ..UPLOADED }, three());
        job.kill(1);
        job.run_for(seconds(30));
        job.storage.outage = None;
        assert_eq!((job.finish()[0], job.attempts_of(0)), (0, attempts));
    }
}

#[test]
fn ctrl_c_ends_the_wait() {
    let mut job = delivering(UPLOADED, three());
    job.handle(1, Event::Cancel);
    assert_eq!(job.finish(), [130; 3]);
}

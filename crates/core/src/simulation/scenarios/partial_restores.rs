use paceline_model::facts::{Fact, Reads};

use super::checkpoints::{OWN_DISKS, saving};
use super::*;

fn job_that_reads(reads: Reads, max_restarts: u32) -> World {
    let policy = Policy { max_restarts, ..Setup::default().policy };
    let setup = Setup { machines: 4, policy, work: seconds(100), ..stepping(Setup::default()) };
    let mut job = running(saving(OWN_DISKS, setup));
    (0..4).for_each(|pod| job.handle(pod, Event::Fact(Fact::Reads(reads))));
    job.pods.iter_mut().for_each(|pod| pod.trouble.first_step = Some(1000));
    job.await_copies();
    job
}

fn restart(job: &mut World) {
    job.fail_trainer(1, Killed, None);
    job.seconds_to_restart(2);
}

#[test]
fn a_restart_that_lost_no_disk_brings_only_rank_0s_part() {
    let mut job = job_that_reads(Reads::OwnPart, 2);
    for _ in 0..2 {
        restart(&mut job);
        job.run_for(seconds(20));
    }
    assert_eq!(job.finish(), [0; 4]);
    assert_eq!(job.pods[2].manager.given[1..], [[0, 2], [0, 2]]);
}

#[test]
fn any_other_brings_every_part() {
    for reads in [Reads::Unknown, Reads::AnyPart, Reads::WhatIsThere] {
        let mut job = job_that_reads(reads, 1);
        restart(&mut job);
        assert_eq!(job.pods[2].manager.given[1], [0, 1, 2, 3]);
    }
    let mut job = job_that_reads(Reads::OwnPart, 1);
    job.kill(1);
    job.seconds_to_restart(2);
    assert_eq!(job.pods[2].manager.given[1], [0, 1, 2, 3]);
}

#[test]
fn a_script_that_needed_more_gets_it_at_no_cost_and_from_then_on() {
    let troubles: [fn(&mut World); 4] = [
        |job| job.fail_trainer(2, Exception, Some(1)),
        |job| job.fail_trainer(2, Exception, Some(FATAL_CODE)),
        |job| job.pods.iter_mut().for_each(|pod| pod.trouble.first_step = Some(1)),
        |job| job.handle(3, Event::Fact(Fact::Reads(Reads::WhatIsThere))),
    ];
    for trouble in troubles {
        let mut job = job_that_reads(Reads::OwnPart, 2);
        restart(&mut job);
        job.run_for(Duration::from_millis(100));
        trouble(&mut job);
        job.seconds_to_restart(2);
        job.run_for(seconds(20));
        restart(&mut job);
        assert_eq!(job.finish(), [0; 4]);
        let manager = &job.pods[2].manager;
        assert_eq!(manager.given[1..], [&[0, 2][..], &[0, 1, 2, 3], &[0, 1, 2, 3]]);
        assert_eq!((manager.resumed[2], job.pods[2].ledger().restarts), (manager.resumed[1], 2));
    }
}

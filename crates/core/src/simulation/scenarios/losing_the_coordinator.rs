//! A standalone coordinator that goes away.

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

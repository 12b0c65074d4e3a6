use paceline_model::facts::Fact;
use paceline_model::{Steps, Training};

use super::checkpoints::{OWN_DISKS, saving};
use super::*;
use crate::simulation::storage::Layout;

#[test]
fn copies_of_a_shared_folder_are_said_to_do_nothing_only_if_the_user_asked_for_them() {
    for (is_shared, asks_for_copies, times) in [(true, true, 1), (true, false, 0), (false, true, 0)] {
        let setup = with_policy(|policy| policy.asks_for_copies = asks_for_copies);
        let mut job = running(saving(Layout { is_shared, ..OWN_DISKS }, setup));
        assert_eq!(job.said(1, "--checkpoint-copies does nothing"), times);
        assert_eq!((job.finish(), job.pods[1].agent.remarks().len()), (vec![0; 2], times));
    }
}

#[test]
fn a_job_that_saves_elsewhere_is_told_early_and_succeeds_with_a_remark() {
    for has_bucket in [false, true] {
        let layout = Layout { has_bucket, save_every: seconds(1000), ..OWN_DISKS };
        let mut job = running(saving(layout, Setup::default()));
        job.handle(0, Event::Fact(Fact::SavesElsewhere("/tmp/last.pt".into())));
        for warnings in [0, 1, 1] {
            job.handle(0, Event::Paced(Box::default()));
            assert_eq!(job.said(0, "saves /tmp/last.pt outside it"), warnings);
            job.run_for(seconds(10));
        }
        assert_eq!(job.finish(), [0; 2]);
        assert!(job.pods[1].agent.remarks().concat().contains("the job has saved nothing in that folder"));
    }
}

#[test]
fn a_job_that_saves_in_the_folder_too_is_told_nothing() {
    let mut job = running(saving(OWN_DISKS, Setup { save_time: Some(seconds(1)), ..Setup::default() }));
    job.handle(0, Event::Fact(Fact::SavesElsewhere("/tmp/export.pt".into())));
    job.run_for(seconds(20));
    let steps = Some(Steps { first: 1, latest: 500, ..Steps::default() });
    job.handle(0, Event::Paced(Training { steps, ..Training::default() }.into()));
    assert_eq!((job.finish(), job.said(0, "nothing"), job.pods[0].agent.remarks()), (vec![0; 2], 0, vec![]));
}

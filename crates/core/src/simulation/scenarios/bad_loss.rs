use super::checkpoints::{OWN_DISKS, saving, three};
use super::*;
use crate::simulation::storage::Layout;

/// Gives the step of its last good checkpoint too.
fn diverged(layout: Layout) -> (World, u64) {
    let setup = Setup { work: seconds(200), standalone: true, ..stepping(three()) };
    let mut job = running(saving(layout, setup));
    let good = job.newest_checkpoint();
    job.pods.iter_mut().for_each(|pod| pod.trouble.bad_loss_step = Some(good + 1));
    job.run_for(seconds(100));
    (job, good)
}

fn holders(job: &World, step: u64) -> usize {
    job.storage.disks.values().filter(|disk| job.storage.steps_in(&disk.held).contains(&step)).count()
}

#[test]
fn the_last_checkpoint_before_it_is_copied_and_uploaded_though_transfers_were_skipping_it() {
    let (mut job, good) = diverged(Layout { has_bucket: true, copy_time: seconds(15), ..OWN_DISKS });
    assert_eq!(job.finish(), [0; 3]);
    assert!(holders(&job, good) == 3 && job.storage.steps_in(&job.storage.bucket).contains(&good));
    let remark = job.pods[2].agent.remarks().concat();
    assert!(remark.contains(&format!("of step {good}, is kept in gs://b/x/")), "{remark}");
}

#[test]
fn it_stays_through_another_coordinator_and_attempts_that_resume_from_bad_weights() {
    let (mut job, good) = diverged(OWN_DISKS);
    job.kill_coordinator(true);
    job.start_coordinator(None);
    for _ in 0..10 {
        job.run_for(seconds(30));
        let bad = job.newest_checkpoint();
        job.fail_trainer(1, Preempted, None);
        job.seconds_to_restart(0);
        for pod in &mut job.pods {
            (pod.trouble.bad_loss_step, pod.trouble.first_step) = (Some(bad), Some(bad + 1));
        }
    }
    assert_eq!((job.finish(), holders(&job, good)), (vec![0; 3], 3));
    let remark = job.pods[0].agent.remarks().concat();
    assert!(remark.contains(&format!("of step {good}, is kept in .paceline/held/")), "{remark}");
}

use std::collections::BTreeSet;

use paceline_model::saving::SaveEvery;

use super::*;
use crate::simulation::storage::Layout;

pub(super) const OWN_DISKS: Layout = Layout {
    is_shared: false,
    copies: 1,
    has_bucket: false,
    has_token: true,
    is_sharded: true,
    save_every: seconds(2),
    save_time: Duration::from_millis(100),
    copy_time: Duration::from_millis(100),
};

pub(super) fn saving(layout: Layout, setup: Setup) -> Setup {
    Setup { layout: Some(layout), replace_after: Some(seconds(1)), ..setup }
}

pub(super) fn three() -> Setup {
    Setup { machines: 3, ..Setup::default() }
}

impl World {
    pub(super) fn newest_checkpoint(&self) -> u64 {
        self.storage.newest_whole(self.now, |_| true).unwrap()
    }

    pub(super) fn await_copies(&mut self) -> u64 {
        let is_copied = |job: &Self| job.status().unwrap().checkpoint.is_some_and(|it| it.copies > 0);
        assert!(self.run(seconds(60), is_copied));
        self.status().unwrap().checkpoint.unwrap().step
    }
}

#[test]
fn any_one_machine_may_be_lost_with_its_disk() {
    let lone = Setup { machines: 1, spares: 1, standalone: true, ..Setup::default() };
    for setup in [three(), with_a_spare(), elastic(2, 3), lone] {
        for machine in 0..setup.machines as usize {
            let mut job = running(saving(OWN_DISKS, setup.clone()));
            let step = job.await_copies();
            job.kill(machine);
            assert_eq!(job.finish().last(), Some(&0));
            let resumed =
                Vec::from_iter(job.pods.iter().flat_map(|pod| &pod.manager.resumed).filter(|it| **it > 0));
            assert!(
                resumed.contains(&&step) && resumed.iter().all(|it| **it >= step),
                "{resumed:?}, not {step}"
            );
        }
    }
}

#[test]
fn a_spare_that_comes_late_holds_copies_too() {
    let setup = Setup { machines: 1, spares: 1, standalone: true, work: seconds(1000), ..Setup::default() };
    let mut job = running(saving(OWN_DISKS, setup));
    job.await_copies();
    job.kill(1);
    job.run_for(seconds(60));
    let step = job.await_copies();
    job.kill(0);
    job.seconds_to_restart(2);
    assert!(step > 10 && job.pods[2].manager.resumed[0] >= step, "{:?}", job.pods[2].manager.resumed);
}

/// Every checkpoint is one of `--save-every`, and they come about every two seconds.
fn saving_routinely(layout: Layout) -> World {
    let policy = Policy { save_every: SaveEvery::Interval(seconds(1)), ..Setup::default().policy };
    let setup = Setup { save_time: Some(layout.save_time), work: seconds(1000), policy, ..three() };
    running(saving(layout, stepping(setup)))
}

#[test]
fn extra_saves_are_copied_and_uploaded_every_ten_seconds() {
    let mut job = saving_routinely(Layout { has_bucket: true, save_every: seconds(3), ..OWN_DISKS });
    let (mut copied, uploaded_before) = (BTreeSet::new(), job.storage.bucket.len());
    for _ in 0..300 {
        job.run_for(seconds(1));
        copied.extend(job.storage.disks[&1].held.iter().filter(|(_, it)| it.contains(&0)).map(|(id, _)| *id));
    }
    let counts = [copied.len(), job.storage.bucket.len() - uploaded_before];
    assert!(job.newest_checkpoint() > 80 && counts.iter().all(|it| (29..=33).contains(it)), "{counts:?}");
}

#[test]
fn an_extra_save_that_waits_for_its_copy_outlives_a_preemption_and_the_loss_of_a_small_part() {
    for seconds_in in 30..42 {
        for (is_sharded, suffer) in [(true, World::sigterm as fn(&mut World, usize)), (false, World::kill)] {
            let mut job = saving_routinely(Layout { is_sharded, save_every: seconds(3), ..OWN_DISKS });
            job.run_for(seconds(seconds_in));
            let step = job.newest_checkpoint();
            job.run_for(Duration::from_millis(300));
            suffer(&mut job, 1);
            job.seconds_to_restart(0);
            assert!(job.pods[0].manager.resumed[1] >= step, "{seconds_in} s, {is_sharded}");
        }
    }
}

#[test]
fn a_preempted_pod_stays_until_its_part_has_been_copied() {
    for (setup, machine) in
        [three(), with_a_spare()].iter().flat_map(|setup| (0..3).map(move |it| (setup, it)))
    {
        let mut job = running(saving(Layout { copy_time: seconds(10), ..OWN_DISKS }, setup.clone()));
        job.run_for(seconds(30));
        let step = job.newest_checkpoint();
        job.sigterm(machine);
        job.finish();
        assert!(step > 0 && job.pods[3].manager.resumed[0] >= step, "{:?}", job.pods[3].manager.resumed);
    }
}

#[test]
fn copies_that_are_slower_than_saves_skip_ahead_together() {
    let layout = Layout { copy_time: seconds(30), ..OWN_DISKS };
    let mut job = running(saving(layout, Setup { work: seconds(1000), ..three() }));
    job.run_for(seconds(600));
    let step = job.newest_checkpoint();
    assert!(job.storage.disks.values().all(|disk| disk.held.len() < 7));
    job.kill(1);
    job.seconds_to_restart(0);
    assert!((step - 30..step).contains(&job.pods[0].manager.resumed[1]));
    assert_eq!(job.said(0, "are lost, so the job resumes from step"), 1);
}

#[test]
fn a_rerun_resumes_from_the_last_checkpoint_in_the_bucket() {
    let layout = Layout { has_bucket: true, copy_time: seconds(20), ..OWN_DISKS };
    let mut job = running(saving(layout, Setup { standalone: true, ..three() }));
    assert_eq!(job.finish(), [0; 3]);
    let step = job.newest_checkpoint();
    job.start_all();
    job.seconds_to_restart(3);
    assert_eq!(job.pods[3].manager.resumed, [step]);
}

#[test]
fn a_run_does_not_sign_its_files_as_the_one_that_it_displaced() {
    let mut job = running(Setup { standalone: true, ..three() });
    job.finish();
    job.start_all();
    job.seconds_to_restart(3);
    let [former, next] = [0, 3].map(|pod| job.pods[pod].ledger().run.unwrap().0 % 64);
    assert_eq!(next, (former + 1) % 64);
}

#[test]
fn progress_is_not_given_up_when_too_many_disks_are_lost() {
    let mut job = running(saving(OWN_DISKS, three()));
    job.await_copies();
    (1..3).for_each(|pod| job.kill(pod));
    assert_eq!(job.finish()[0], 2);
    assert!(job.verdict(0).contains("no machine has the files of disk 1"), "{}", job.verdict(0));
    assert!(!job.storage.disks[&0].held.is_empty());
}

#[test]
fn only_disks_of_their_own_need_a_token() {
    let layout = Layout { has_token: false, ..OWN_DISKS };
    let mut job = running(saving(layout, three()));
    assert_eq!(job.finish(), [2; 3]);
    assert!(job.verdict(1).contains("need the job's token"));
    assert_eq!(running(saving(Layout { is_shared: true, ..layout }, three())).finish(), [0; 3]);
    assert_eq!(running(saving(layout, Setup { machines: 1, ..three() })).finish(), [0]);
}

#[test]
fn nor_when_the_lost_disk_had_no_copy_and_took_its_ranks_word_with_it() {
    let mut job = running(saving(Layout { copies: 0, ..OWN_DISKS }, three()));
    job.kill(1);
    assert_eq!(job.finish()[0], 2);
}

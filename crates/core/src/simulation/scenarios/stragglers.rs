//! Ranks that are slower than the rest.

use paceline_model::{Bottleneck, Gpu, Throttling, Warmth};

use super::checkpoints::OWN_DISKS;
use super::*;
use crate::simulation::storage::Layout;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn replacing() -> Setup {
    let mut setup = stepping(with_a_spare());
    setup.policy.replaces_stragglers = true;
    setup
}

#[test]
fn a_tenth_is_found_within_300_steps_and_forgotten_when_it_ends() {
    let mut job = running(stepping(with_a_spare()));
    (job.pods[1].trouble.late, job.pods[1].trouble.data) = (millis(8), millis(7));
    job.run_for(seconds(15));
    let [found] = &*job.status().unwrap().stragglers else { panic!() };
    assert_eq!((found.rank, found.machine, found.slowdown, found.bottleneck), (2, 1, 1.1, Bottleneck::Data));
    job.run_for(seconds(600));
    assert_eq!((job.said(0, "rank 2 is 10% slower than its peers"), job.attempts_of(0)), (1, vec![0]));
    job.pods[1].trouble.late = Duration::ZERO;
    job.run_for(seconds(5));
    assert_eq!(job.status().unwrap().stragglers, []);
}

#[test]
fn a_short_spell_a_small_difference_and_the_luck_of_a_busy_machine_are_none() {
    for (late, cpu_wait, lasts) in [(50, 0, 7), (3, 0, 600), (20, 20, 600)] {
        let mut job = running(replacing());
        (job.pods[1].trouble.late, job.pods[1].trouble.cpu_wait) = (millis(late), millis(cpu_wait));
        job.run_for(seconds(lasts));
        job.pods[1].trouble.late = Duration::ZERO;
        job.run_for(seconds(60));
        assert_eq!((job.said(0, "straggler"), job.attempts_of(0)), (0, vec![0]));
    }
}

#[test]
fn a_spare_takes_the_slot_at_no_cost_and_the_slow_machine_is_set_aside() {
    let mut job = running(replacing());
    job.pods[1].trouble.late = millis(160);
    job.run_for(seconds(600));
    assert_eq!((job.members(), job.causes(0)), (vec![0, 3, 2], vec![(Replaced, Some(1))]));
    assert_eq!((job.status().unwrap().restarts, job.state_of(1)), (0, MachineState::SetAside));
    assert_eq!(
        job.said(2, "asking the trainers to save and stop: machine 1: rank 2 is 3.0 times as slow"),
        1
    );
    job.sigterm(2);
    assert_eq!((job.seconds_to_restart(0), job.members()), (0, vec![0, 3, 1]));
}

#[test]
fn slowness_that_follows_the_slot_is_moved_only_once() {
    let mut job = running(Setup { spares: 2, ..replacing() });
    [1, 3, 4].into_iter().for_each(|pod| job.pods[pod].trouble.late = millis(40));
    job.run_for(seconds(600));
    job.crash(0);
    job.run_for(seconds(600));
    assert_eq!(
        (job.causes(0), job.said(0, "not moved again")),
        (vec![(Replaced, Some(1)), (Killed, Some(0))], 1)
    );
    assert_eq!(job.state_of(1), MachineState::Spare);
}

#[test]
fn a_slot_that_was_cured_can_be_moved_again() {
    let mut job = running(Setup { spares: 2, ..replacing() });
    for pod in [1, 3] {
        job.pods[pod].trouble.late = millis(40);
        job.run_for(seconds(600));
    }
    assert_eq!(job.members(), [0, 4, 2]);
}

#[test]
fn on_gpus_only_the_gpus_own_slowness_replaces_a_machine() {
    let mut job = running(Setup { has_gpus: true, ..replacing() });
    job.pods[1].trouble.late = millis(40);
    job.run_for(seconds(600));
    assert_eq!((job.status().unwrap().stragglers.len(), job.attempts_of(0)), (1, vec![0]));
    job.pods[1].trouble.gpu = Some(Gpu { throttling: Some(Throttling::Thermal), ..Gpu::default() });
    job.run_for(seconds(10));
    assert!(job.members() == [0, 3, 2] && job.said(0, "GPU 0 is slowed down because it is too hot") > 0);
}

#[test]
fn slowness_that_its_own_imports_could_explain_replaces_no_machine() {
    for (importer, late, is_replaced) in [(1, 25, false), (1, 160, true), (2, 25, true)] {
        let mut job = running(replacing());
        job.pods[importer].trouble.warmth = Some(Warmth::Warming);
        job.pods[1].trouble.late = millis(late);
        job.run_for(seconds(60));
        assert_eq!(job.members() == [0, 3, 2], is_replaced);
        assert_eq!(
            job.said(0, "--warm was doing its imports, which may be the cause"),
            usize::from(!is_replaced)
        );
        job.pods[importer].trouble.warmth = Some(Warmth::Parked);
        job.run_for(seconds(5));
        assert_eq!(job.members() == [0, 3, 2], is_replaced);
        job.run_for(seconds(30));
        assert_eq!(job.members(), [0, 3, 2]);
    }
}

#[test]
fn slowness_that_a_copy_could_explain_replaces_no_machine() {
    let (endless, brief) = (seconds(100_000), seconds(1));
    let uploads = Layout { copies: 0, has_bucket: true, ..OWN_DISKS };
    for layout in [OWN_DISKS, uploads] {
        for (copy_time, late, is_replaced) in [(endless, 25, false), (endless, 160, true), (brief, 25, true)]
        {
            let mut job = running(Setup { layout: Some(layout), ..replacing() });
            job.setup.layout = Some(Layout { copy_time, save_every: seconds(5), ..layout });
            job.pods[1].trouble.late = millis(late);
            job.run_for(seconds(60));
            assert_eq!(job.said(0, "asking the trainers to save and stop") > 0, is_replaced);
            assert!(is_replaced || job.said(0, "a checkpoint was being copied, which may be the cause") == 1);
        }
    }
}

#[test]
fn a_machines_first_rank_may_log_or_load_for_the_others() {
    for (is_logging, data, named) in [(true, 0, 0), (false, 20, 0), (false, 0, 1)] {
        let mut job = running(stepping(Setup::default()));
        let trouble = &mut job.pods[0].trouble;
        (trouble.late, trouble.data, trouble.is_logging) = (millis(22), millis(data), is_logging);
        job.run_for(seconds(60));
        assert_eq!(job.status().unwrap().stragglers.len(), named);
    }
}

#[test]
fn the_luck_of_its_heap_makes_no_rank_one() {
    for (late, named) in [(16, 0), (80, 1)] {
        let mut job = running(stepping(Setup::default()));
        (job.pods[1].trouble.late, job.pods[1].trouble.page_faults) = (millis(late), 8700);
        job.run_for(seconds(60));
        assert_eq!(job.status().unwrap().stragglers.len(), named);
    }
}

//! Machines whose GPUs are faulty.

use super::*;

const FAULT: &str = "GPU 0 asks for a reset";

fn on_gpus(setup: Setup) -> Setup {
    Setup { has_gpus: true, work: seconds(1000), ..setup }
}

#[test]
fn a_faulty_machine_is_set_aside_before_the_first_attempt_and_after_a_failure() {
    for (setup, members) in [(with_a_spare(), vec![0, 3, 2]), (elastic(2, 3), vec![0, 2])] {
        let mut job = waiting(on_gpus(setup.clone()), &[]);
        job.start_all();
        job.pods[1].trouble.gpu_fault = Some(FAULT.into());
        job.run_for(seconds(30));
        assert_eq!((job.members(), job.state_of(1)), (members.clone(), MachineState::SetAside));
        assert_eq!(job.status().unwrap().restarts, 0);

        let mut job = running(on_gpus(setup));
        job.run_for(seconds(100));
        job.pods[1].trouble.gpu_fault = Some(FAULT.into());
        job.run_for(seconds(100));
        assert_eq!((job.attempts_of(0), job.said(0, "will be set aside after this attempt")), (vec![0], 1));
        job.crash(1);
        assert_eq!((job.members(), job.attempts_of(0)), (members, vec![0, 1]));
    }
}

#[test]
fn bad_news_that_comes_just_after_the_start_costs_no_restart() {
    let mut job = running(on_gpus(with_a_spare()));
    job.pods[1].trouble.gpu_fault = Some(FAULT.into());
    job.run_for(seconds(10));
    assert_eq!(
        (job.members(), job.causes(0), job.status().unwrap().restarts),
        (vec![0, 3, 2], vec![(Replaced, Some(1))], 0)
    );
}

#[test]
fn a_machine_that_the_job_cannot_do_without_is_used_with_a_warning() {
    for setup in [Setup::default(), with_a_spare(), elastic(2, 3)] {
        let mut job = running(on_gpus(setup));
        job.pods.iter_mut().skip(1).for_each(|pod| pod.trouble.gpu_fault = Some(FAULT.into()));
        job.run_for(seconds(100));
        job.crash(1);
        assert!(job.finish().iter().all(|code| *code == 0));
        assert!(
            job.said(0, "it stays in use, because the job cannot run without it") > 0
                && job.attempts_of(0).len() <= 3
        );
    }
}

#[test]
fn only_a_failure_that_may_be_a_gpus_waits_for_nvidia_smi() {
    let mut job = running(on_gpus(Setup::default()));
    job.fail_trainer(1, Exception, Some(1));
    assert_eq!(job.seconds_to_restart(0), 0);
    job.run_for(seconds(20));
    job.end_trainers_with(1, Failure::new(Exception, None, "RuntimeError: CUDA error"), Event::Failed);
    assert_eq!(job.seconds_to_restart(0), 2);
}

//! Faulty GPUs, as a stand-in for nvidia-smi tells of them.

use crate::harness::*;
use crate::health::with_nvidia_smi;

/// Each agent's stand-in prints the file that the agent's wrapper names, and is of a driver before 570 if `old` exists.
const STAND_IN: &str = r#"case "$*" in *gpu_recovery_action*) [ -e $SCRATCH/old ] && echo 'Field "gpu_recovery_action" is not a valid field to query.' && exit 2; esac
cat $SCRATCH/$GPUS"#;
const SOUND: &str = "0, 0, 1, 9000, 0, GPU-a, 0x0, None";

fn start<const N: usize>(job: &Job, listings: [&str; N]) -> [Process; N] {
    std::array::from_fn(|machine| {
        job.write(&format!("gpus-{machine}"), listings[machine]);
        job.wrapped_agent(machine as u16, &format!("GPUS=gpus-{machine} exec \"$@\""))
    })
}

#[test]
fn a_gpu_that_asks_for_a_reset_sets_its_machine_aside_unless_the_job_needs_it() {
    let faulty = "0, 0, 1, 9000, 0, GPU-a, 0x0, Reset";
    let job = with_nvidia_smi(Job::new(2), STAND_IN).options("--spares 1").shell("hold");
    let agents = start(&job, [SOUND, faulty, SOUND]);
    let status =
        agents[0].status_when(|status| status["phase"] == "running" && status["machines"][2]["slot"] == 1);
    assert_eq!(status["machines"][1]["set_aside"]["text"], "GPU 0 asks for a recovery action: Reset");
    assert_eq!(status["restarts"], 0);

    let job = with_nvidia_smi(Job::new(2), STAND_IN).options("--lost-after 2s").shell("gate done");
    let mut agents = start(&job, [SOUND, faulty]);
    agents[0].wait_for(
        "machine 1: GPU 0 asks for a recovery action: Reset; it stays in use, because the job cannot run without it",
    );
    job.open("done");
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["summary: 1 attempt"])));
}

#[test]
fn new_errors_after_a_failure_set_a_machine_aside_with_an_old_driver_too() {
    let source = "import os, time\nif os.environ['RANK'] + os.environ['PACELINE_ATTEMPT'] == '10':\n    open('gpus-1', 'w').write('0, 0, 1, 9000, 9, GPU-a, 0x0')\n    raise RuntimeError('CUDA error')\ntime.sleep(600)";
    let job = with_nvidia_smi(Job::new(2), STAND_IN).options("--spares 1").python(source);
    job.open("old");
    let agents = start(&job, ["0, 0, 1, 9000, 7, GPU-a, 0x0"; 3]);
    let status = agents[0].status_when(|status| status["machines"][2]["state"] == "running");
    assert_eq!(status["machines"][1]["set_aside"]["text"], "GPU 0 has 2 new uncorrected memory errors");
}

#[test]
fn a_restart_waits_for_the_last_attempts_memory_and_throttling_is_shown() {
    let source = "import os, time\nif os.environ['PACELINE_ATTEMPT'] == '0':\n    while not os.path.exists('fail'): time.sleep(0.02)\n    raise RuntimeError('CUDA error')\ntime.sleep(600)";
    let job = with_nvidia_smi(Job::new(1), STAND_IN).options("--lost-after 2s").python(source);
    let [mut agent] = start(&job, [SOUND]);
    agent.status_when(|status| status["machines"][0]["gpus"][0].is_object());
    job.write("gpus-0", "0, 0, 4097, 9000, 0, GPU-a, 0x0, None");
    job.open("fail");
    let log = agent.wait_for("GPU 0 still has 4.0 GiB in use; waiting");
    assert!(!log.contains("attempt 1 starts"));
    job.write("gpus-0", "0, 0, 1, 9000, 0, GPU-a, 0x0000000000000020, None");
    assert!(!agent.wait_for("attempt 1 starts").contains("starting all the same"));
    agent.status_when(|status| status["machines"][0]["state"] == "running");
    assert_has(&agent.exec(&["status"]).unwrap(), &["GPU 0 is slowed down because it is too hot", "thermal"]);
}

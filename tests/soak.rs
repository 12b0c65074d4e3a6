//! The PyTorch example through random faults. PACELINE_TEST_FAULTS sets how many, and
//! PACELINE_TEST_SEED which.

use crate::harness::*;
use crate::real_torch::{self, HELD, TRAIN, assert_learned};

/// More than an attempt makes before it is held, so that the job outlasts every fault.
const STEPS_PER_FAULT: u64 = 40;

#[test]
#[ignore = "needs PyTorch: run `make test-long`"]
fn random_faults_leave_the_weights_as_they_would_have_been() {
    let (faults, seed) = (setting("PACELINE_TEST_FAULTS", 6), setting("PACELINE_TEST_SEED", 1));
    let train = format!("{TRAIN} --steps {} --save-every 5", (faults + 1) * STEPS_PER_FAULT);
    let undisturbed = or_skip!(real_torch::job()).command(&train);
    let expected = assert_learned(&undisturbed.agents::<2>().map(|mut agent| agent.ends(0, &[])).concat(), 4);

    let job = or_skip!(real_torch::job()).standalone().options("--max-restarts 1000 --restart-grace 1s");
    let job = job.command(&format!("{} --pause 0.05", train.replace("python3", HELD)));
    let (mut coordinator, mut agents) = (job.coordinator("").0, job.agents::<2>());
    let mut rng = fastrand::Rng::with_seed(seed);
    // Every kind comes up before any comes again.
    let mut kinds = ["rank", "rank", "pod", "pod", "preemption", "coordinator"];
    for fault in 0..faults as usize {
        if fault % kinds.len() == 0 {
            rng.shuffle(&mut kinds);
        }
        let is_training = |machine: &serde_json::Value| machine["state"] == "running";
        let status = agents[0].status_when(|status| {
            status["machines"].as_array().is_some_and(|all| all.len() == 2 && all.iter().all(is_training))
        });
        let start = format!("attempt {} starts", status["attempt"]);
        until("it trains", || {
            agents[0].log().split_once(&start).is_some_and(|(_, rest)| rest.contains(" loss "))
        });
        std::thread::sleep(std::time::Duration::from_millis(rng.u64(..400)));

        let (kind, machine) = (kinds[fault % kinds.len()], rng.usize(..2));
        match kind {
            "rank" => send(agents[0].pid_of("trainer", rng.u32(..4)), SIGKILL),
            "coordinator" => {
                coordinator.signal(SIGKILL);
                coordinator.ends(137, &[]);
                coordinator = job.coordinator("").0;
                coordinator.wait_for("recovered from its agents");
                continue;
            }
            _ => {
                let (signal, code) = if kind == "pod" { (SIGKILL, 137) } else { (SIGTERM, 143) };
                agents[machine].signal(signal);
                agents[machine].ends(code, &[]);
                agents[machine] =
                    job.start(&mut job.bare_agent(101 + fault as u16, None, &job.identity(machine as u16)));
            }
        }
        agents[0].status_when(|next| next["attempt"].as_u64() > status["attempt"].as_u64());
    }
    job.open("go-on");
    // The rest may take longer than one wait is allowed to.
    while !agents[0].has_exited() {
        let so_far = agents[0].log().len();
        until("the job goes on", || agents[0].has_exited() || agents[0].log().len() > so_far);
    }
    assert_eq!(assert_learned(&agents.map(|mut agent| agent.ends(0, &[])).concat(), 4), expected);
}

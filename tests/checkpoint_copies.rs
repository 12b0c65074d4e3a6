//! Checkpoints on the machines' own disks, and in the bucket.

use serde_json::{Value, json};

use crate::checkpoints::{files, saving};
use crate::harness::gcs::Gcs;
use crate::harness::*;

const COPIED: &str = "--checkpoint-dir out --lost-after 5s";

/// A machine whose working folder is that of this disk.
pub fn on_disk(job: &Job, machine: u16, disk: u16) -> Process {
    std::fs::create_dir_all(job.path(&format!("disk-{disk}"))).unwrap();
    job.agent_with(machine, &format!("--workdir disk-{disk}"))
}

/// Its first attempt waits after step 25.
fn held(machines: u32, style: &str) -> Result<Job, String> {
    let job = saving(Job::new(machines), style)?.options(COPIED).env("PACELINE_TOKEN", "secret");
    job.write("AFTER-0", "gate('go')");
    Ok(job)
}

fn await_safety(agent: &Process) -> Value {
    let is_safe = |it: &Value| it["step"] == 20 && it["steps_at_risk"] == 5;
    agent.status_when(|status| status["step"] == 25 && is_safe(&status["checkpoint"]))["checkpoint"].take()
}

fn destroy(agent: &mut Process) {
    agent.signal(SIGKILL);
    agent.ends(137, &[]);
}

#[test]
fn own_disks_need_a_token_and_a_shared_folder_does_not() {
    let job = Job::new(2).options(COPIED);
    for mut agent in [0, 1].map(|machine| on_disk(&job, machine, machine)) {
        agent.ends(2, &["copies between machines need the job's token", "PACELINE_TOKEN"]);
    }
    // A copy of a folder is another folder.
    std::fs::copy(job.path("disk-0/out/.paceline/disk"), job.path("disk-1/out/.paceline/disk")).unwrap();
    [0, 1]
        .map(|machine| on_disk(&job, machine, machine))
        .iter_mut()
        .for_each(|agent| drop(agent.ends(2, &[])));
    [0, 1].map(|machine| on_disk(&job, machine, 0)).iter_mut().for_each(|agent| drop(agent.ends(0, &[])));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn any_machine_may_be_lost_with_its_disk() {
    for (style, lost) in [("renamed", 0), ("file", 1), ("folders", 0), ("dcp", 1)] {
        let job = or_skip!(held(2, style)).options("--http 127.0.0.1:0");
        let mut agents = [0, 1].map(|machine| on_disk(&job, machine, machine));
        let checkpoint = await_safety(&agents[0]);
        assert_eq!(
            json!([checkpoint["machines"], checkpoint["copies"], checkpoint["shared"]]),
            json!([[0, 1], 1, false])
        );
        assert_has(&agents[1].exec(&["status"]).unwrap(), &["Last checkpoint: step 20", "5 steps at risk"]);
        let address = agents[0].http_address();
        assert_has(
            &http(&address, "GET", "/metrics").1,
            &["paceline_job_checkpoint_step{job_name=\"test\"} 20"],
        );
        assert_has(
            &http(&address, "GET", "/page.json").1,
            &["survives the loss of any one of machines 0 and 1"],
        );
        destroy(&mut agents[lost]);
        agents[lost] = on_disk(&job, lost as u16, 9);
        agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["step 20 is in place", "resumed at 20."])));
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_rerun_on_the_same_disks_has_the_last_checkpoint_unless_the_user_has_replaced_it() {
    let job = or_skip!(held(2, "file"));
    job.open("go");
    let run = |disks: [u16; 2], step: u32| {
        for mut agent in [0, 1].map(|machine| on_disk(&job, machine, disks[machine as usize])) {
            assert!(!agent.ends(0, &[&format!("resumed at {step}.")]).contains("warning"));
        }
    };
    job.write("DURING-0", "import shutil; shutil.copy2('out/last.pt', f'{SCRATCH}/old.pt')");
    run([0, 1], 0);
    run([0, 9], 30);
    std::fs::remove_file(job.path("DURING-0")).unwrap();
    for disk in [0, 9] {
        let last = job.path(&format!("disk-{disk}/out/last.pt"));
        std::fs::remove_file(&last).and_then(|()| std::fs::hard_link(job.path("old.pt"), &last)).unwrap();
    }
    run([0, 9], 10);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_save_at_a_preemption_outlives_its_pod() {
    let job = or_skip!(held(2, "folders"));
    job.write("AFTER-0", "import signal; signal.signal(15, lambda *_: (save(), sys.exit())); gate('go')");
    let mut agents = [0, 1].map(|machine| on_disk(&job, machine, machine));
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("waiting at go")));
    agents[0].signal(SIGTERM);
    agents[0].ends(143, &[]);
    on_disk(&job, 0, 9).ends(0, &["resumed at 25."]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_spare_and_a_smaller_job_have_the_lost_machines_files() {
    for (machines, options) in [(2, "--spares 1"), (3, "--machines 2:3")] {
        let job = or_skip!(held(machines, "dcp")).standalone();
        let _coordinator = job.coordinator("");
        let mut agents = [0, 1, 2].map(|machine| {
            std::fs::create_dir(job.path(&format!("disk-{machine}"))).unwrap();
            job.agent_with(machine, &format!("{options} --workdir disk-{machine}"))
        });
        await_safety(&agents[1]);
        destroy(&mut agents[0]);
        agents[1..].iter_mut().for_each(|agent| drop(agent.ends(0, &["resumed at 20."])));
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_spare_that_comes_during_an_attempt_holds_a_copy() {
    let job = or_skip!(held(1, "file")).standalone().options("--spares 1");
    let _coordinator = job.coordinator("");
    let mut member = on_disk(&job, 0, 0);
    member.status_when(|status| status["step"] == 25);
    let mut spare = on_disk(&job, 1, 1);
    member.status_when(|status| status["checkpoint"]["step"] == 20 && status["checkpoint"]["copies"] == 1);
    destroy(&mut member);
    spare.ends(0, &["resumed at 20."]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_damaged_copy_is_refused_and_the_one_before_is_used() {
    let job = or_skip!(held(2, "folders"));
    job.write("DURING-0", "gate('first-is-copied')");
    let mut agents = [0, 1].map(|machine| on_disk(&job, machine, machine));
    agents[0].status_when(|status| status["checkpoint"]["copies"] == 1);
    job.open("first-is-copied");
    await_safety(&agents[0]);
    let copy = files(&job, "disk-0/out/.paceline/held")
        .into_iter()
        .find(|it| it.contains("-1280-") && it.ends_with("/1/1"));
    let copy = std::fs::File::options()
        .write(true)
        .open(job.path("disk-0/out/.paceline/held").join(copy.unwrap()))
        .unwrap();
    let date = copy.metadata().unwrap().modified().unwrap();
    std::os::unix::fs::FileExt::write_all_at(&copy, b"rot", 5000)
        .and_then(|()| copy.set_modified(date))
        .unwrap();
    destroy(&mut agents[1]);
    on_disk(&job, 1, 9).ends(0, &["rank1.pt does not match its hash", "resumed at 10."]);
    assert!(files(&job, "disk-0/out/.paceline/set-aside").iter().any(|it| it.ends_with("ckpt-20/rank0.pt")));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_rerun_on_new_disks_resumes_from_the_bucket_unless_that_cannot_be_read() {
    let gcs = Gcs::start();
    for (machines, style) in [(1, "file"), (2, "folders")] {
        let url = format!("--checkpoint-url gs://b/{style}");
        let job = or_skip!(held(machines, style)).options(&gcs.options()).options(&url);
        let start = |first_disk| {
            Vec::from_iter((0..machines as u16).map(|machine| on_disk(&job, machine, first_disk + machine)))
        };
        let mut agents = start(0);
        agents[0].status_when(|status| {
            status["checkpoint"]["step"] == 20 && status["checkpoint"]["in_bucket"] == true
        });
        agents.iter_mut().for_each(destroy);
        job.open("go");
        start(2).iter_mut().for_each(|agent| drop(agent.ends(0, &["resumed at 20."])));
        start(4).iter_mut().for_each(|agent| drop(agent.ends(0, &["resumed at 30."])));
    }
    let job = Job::new(1).options(&gcs.options()).options("--checkpoint-dir out --checkpoint-url gs://b/x");
    gcs.storage().faults = vec![("LIST", [gcs::Fault::Status(403)].into())];
    job.agent(0).ends(2, &["cannot read gs://b/x", "403"]);
}

#[test]
#[ignore = "needs PyTorch and namespaces: run `make test`"]
fn a_full_disk_is_named_and_costs_no_checkpoint() {
    let job = or_skip!(Job::isolated(2).and_then(|job| saving(job, "file")))
        .options(COPIED)
        .env("PACELINE_TOKEN", "secret");
    job.write("AFTER-0", "gate('go')");
    let mut leader = on_disk(&job, 0, 0);
    let mut small = job.wrapped_agent(1, "mkdir out && mount -t tmpfs -o size=200k none out && exec \"$@\"");
    small.wait_for("cannot hold a copy of the checkpoint: from 10.77.0.1");
    small.wait_for("is too full");
    leader.status_when(|status| {
        status["checkpoint"]["step"] == 20 && status["checkpoint"]["steps_at_risk"] == 25
    });
    send(leader.pid_of("trainer", 0), SIGKILL);
    leader.ends(2, &["machine 1: cannot restore the checkpoint", "is too full"]);
    assert!(job.path("disk-0/out/last.pt").exists() && !job.path("disk-0/out/.paceline/set-aside").exists());
}

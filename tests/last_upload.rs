//! With `--checkpoint-url`, a job succeeds only once its last checkpoint is in the bucket.

use serde_json::Value;

use crate::checkpoint_copies::on_disk;
use crate::checkpoints::saving;
use crate::harness::gcs::{Fault, Gcs};
use crate::harness::*;
use crate::notify::Hook;

fn uploading(machines: u32, gcs: &Gcs) -> Result<Job, String> {
    let job = saving(Job::new(machines), "folders")?.options(&gcs.options()).env("PACELINE_TOKEN", "secret");
    Ok(job.options("--checkpoint-dir out --checkpoint-url gs://b/x"))
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_job_that_could_upload_nothing_fails_everywhere_and_keeps_its_files() {
    let (gcs, hook) = (Gcs::start(), Hook::start(&[]));
    let job = or_skip!(uploading(2, &gcs)).env("PACELINE_NOTIFY", &hook.url);
    let report = format!("--report {}", job.path("report.json").display());
    let job = job.options(&report);
    gcs.storage().lasting = Some(("PUT", Fault::Status(403)));
    let words = ["its last checkpoint is not in gs://b/x, and the bucket has no checkpoint", "403"];
    for mut agent in [0, 1].map(|machine| on_disk(&job, machine, machine)) {
        assert_has(&agent.ends(2, &words), &["summary: 1 attempt "]);
        assert_has(&agent.termination_log(), &words);
    }
    let report: Value = serde_json::from_str(&job.read("report.json")).unwrap();
    assert_eq!((&report["verdict"]["exit_code"], hook.events()), (&2.into(), vec!["failed".into()]));
    assert!(job.path("disk-1/out/ckpt-30/rank1.pt").exists());

    gcs.storage().lasting = None;
    for mut agent in [0, 1].map(|machine| on_disk(&job, machine, machine)) {
        agent.ends(0, &["resumed at 30."]);
    }
    assert!(gcs.storage().objects.keys().any(|it| it.ends_with("part-1.json")));
}

#[test]
fn a_result_with_the_name_of_a_draft_is_uploaded_too() {
    let gcs = Gcs::start();
    let job = Job::new(1).options(&gcs.options()).options("--checkpoint-dir out --checkpoint-url gs://b/x");
    job.write("out/old.tmp", "of another run");
    job.shell("echo 1 >out/model.bin; echo 2 >out/table.part").agent(0).ends(0, &[]);
    let has = |name| gcs.storage().objects.keys().any(|it| it.ends_with(name));
    assert_eq!(["model.bin", "table.part", "old.tmp"].map(has), [true, true, false]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn an_outage_is_waited_out_for_as_long_as_the_stage_timeout() {
    for (timeout, code) in [("5m", 0), ("2s", 2)] {
        let gcs = Gcs::start();
        let job = or_skip!(uploading(1, &gcs)).options(&format!("--stage-timeout {timeout}"));
        job.write("AFTER-0", "gate('go')");
        let mut agent = job.agent(0);
        agent.status_when(|it| it["checkpoint"]["step"] == 20 && it["checkpoint"]["in_bucket"] == true);
        assert_has(&agent.exec(&["status"]).unwrap(), &["survives the loss of every machine"]);
        let before = gcs.requests("PUT").len();
        gcs.storage().lasting = Some(("PUT", Fault::Status(503)));
        job.open("go");
        agent.wait_for("the training has finished");
        until("the upload is tried again", || gcs.requests("PUT").len() > before + 2);
        if code == 0 {
            gcs.storage().lasting = None;
        }
        let words = if code == 0 { "the job succeeded" } else { "the bucket has only that of step 20" };
        agent.ends(code, &[words]);
    }
}

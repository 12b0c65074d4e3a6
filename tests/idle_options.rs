//! An option that can do nothing for a job says so, and the job still succeeds.

use crate::checkpoints::saving;
use crate::harness::gcs::Gcs;
use crate::harness::*;

#[test]
fn the_summary_and_the_report_name_each_option_that_did_nothing() {
    let job = Job::new(2).options(&Gcs::start().options()).options("--auto-resume");
    let job =
        job.options("--checkpoint-dir out --checkpoint-copies 1 --checkpoint-url gs://b/x --report r.json");
    let remarks = [
        "--checkpoint-copies does nothing, as all machines share --checkpoint-dir",
        "--checkpoint-dir and --checkpoint-url have done nothing",
        "--auto-resume does nothing",
    ];
    for mut agent in job.agents::<2>() {
        let log = agent.ends(0, &[]);
        let (early, summary) = log.split_once("summary:").unwrap();
        assert_has(early, &remarks[..1]);
        assert_has(summary, &remarks);
    }
    assert_has(&job.read("r.json"), &remarks);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_summary_names_a_checkpoint_outside_the_folder_only_if_none_is_inside() {
    let job = or_skip!(saving(Job::new(1), "file"));
    job.agent_with(0, "--checkpoint-dir other")
        .ends(0, &["the script saved out/last.pt, outside --checkpoint-dir"]);
    std::fs::remove_dir_all(job.path("out")).unwrap();
    job.write("AFTER-0", "torch.save(model.state_dict(), 'export.pt')");
    let log = job.agent_with(0, "--checkpoint-dir out").ends(0, &[]);
    assert!(!log.contains("--checkpoint-dir"), "{log}");
}

//! After a loss that is not finite, the last finite checkpoint outlives every rotation of ours.

use crate::checkpoints::{files, saving};
use crate::harness::gcs::Gcs;
use crate::harness::*;

fn keeps_the_last_finite_checkpoint(framework: &str, python: &str) {
    let gcs = Gcs::start();
    let mut job = or_skip!(Job::new(1).with_python(python)).options(&gcs.options());
    job = job.options("--auto-resume --save-every 1s --checkpoint-dir out --checkpoint-url gs://b/x");
    let mut kept = Vec::new();
    // The second run resumes from weights that are NaN, and saves three times more.
    for steps in [11, 18] {
        job = job
            .command(&format!("python3 REPOSITORY/tests/programs/resuming/diverging.py {framework} {steps}"));
        let log = job.agent(0).ends(0, &[]);
        assert!(!log.contains("hook cannot"), "{log}");
        let summary = log.split_once("summary:").unwrap().1;
        assert_has(summary, &["with finite weights is ", "is kept in gs://b/x/"]);
        let path = words_after(summary, "with finite weights is ")[0].trim_end_matches(',');
        let id = words_after(summary, "is kept in gs://b/x/")[0];
        for words in ["from before the bad loss, of step ", &format!("{path}, of step ")] {
            let step: u32 = words_after(summary, words)[0].trim_end_matches(',').parse().unwrap();
            assert!(step < 4, "{log}");
        }
        assert!(job.path(path).exists(), "{log}");
        assert!(files(&job, "out/.paceline/held").iter().any(|it| it.starts_with(id)), "{log}");
        assert!(gcs.requests("PUT").iter().any(|it| it.contains(id)), "{log}");
        kept.push([path, id].map(String::from));
    }
    assert_eq!(kept[0], kept[1]);
}

#[test]
#[ignore = "needs Transformers: run `make test`"]
fn trainer_keeps_its_last_finite_checkpoint_through_a_rerun() {
    keeps_the_last_finite_checkpoint("trainer", "older");
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_bucket_keeps_a_plain_loops_last_finite_checkpoint() {
    let gcs = Gcs::start();
    let job = or_skip!(saving(Job::new(1), "folders")).options(&gcs.options());
    let job = job.options("--checkpoint-dir out --checkpoint-url gs://b/x");
    job.write("AFTER-0", "model.bias.data[0] = float('nan')");
    job.agent(0).ends(0, &["from before the bad loss, of step 20, is kept in gs://b/x/"]);
}

#[test]
#[ignore = "needs Lightning: run `make test-long`"]
fn lightning_keeps_its_last_finite_checkpoint_through_a_rerun() {
    keeps_the_last_finite_checkpoint("lightning", "recent");
}

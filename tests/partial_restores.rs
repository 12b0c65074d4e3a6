//! A restart that lost no disk fetches no shard, unless the script turns out to need it.

use crate::checkpoint_copies::on_disk;
use crate::checkpoints::{files, saving};
use crate::harness::*;

const FETCHES_ALL: &str = "so every machine now fetches them all";

/// Rank 0 is killed after step 25, and the attempts after that run `start` first. Gives machine 1's log.
fn restarted(style: &str, start: &str) -> Result<(Job, String), String> {
    let job = saving(Job::new(3), style)?.options("--checkpoint-dir out --max-restarts 1");
    let job = job.env("PACELINE_TOKEN", "secret");
    job.write("AFTER-0", "gate('never')");
    ["START-1", "START-2"].into_iter().for_each(|name| job.write(name, start));
    let mut agents = [0, 1, 2].map(|machine| on_disk(&job, machine, machine));
    agents[0].status_when(|it| it["checkpoint"]["step"] == 20 && it["checkpoint"]["copies"] == 1);
    send(agents[0].pid_of("trainer", 0), SIGKILL);
    let [_, log, _] = agents.each_mut().map(|agent| agent.ends(0, &["resumed at 20."]));
    Ok((job, log))
}

fn has_rank_2s_shard(job: &Job) -> bool {
    files(job, "disk-1/out").contains(&"ckpt-20/rank2.pt".into())
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn ranks_that_read_their_own_files_and_rank_0s_get_no_others() {
    let (job, log) = or_skip!(restarted("folders", "torch.load('out/ckpt-20/rank0.pt')"));
    assert_has(&log, &["fetched 0", "summary: 2 attempts"]);
    assert!(!has_rank_2s_shard(&job));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_script_that_reads_other_shards_gets_them_at_no_cost_whether_or_not_it_would_notice() {
    let by_name = "[torch.load(f'out/ckpt-20/rank{it}.pt') for it in range(3)]";
    let by_listing = "import glob; [torch.load(it) for it in glob.glob('out/ckpt-20/rank*.pt')]";
    for start in [by_name, by_listing] {
        let (job, log) = or_skip!(restarted("folders", start));
        assert_has(&log, &[FETCHES_ALL, "summary: 3 attempts"]);
        assert!(has_rank_2s_shard(&job));
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn dcp_borrows_what_only_another_rank_has_written() {
    let (job, log) = or_skip!(restarted("dcp", ""));
    assert_has(&log, &["fetched 0", "summary: 2 attempts"]);
    assert!(!job.path("disk-1/out/last/__2_0.distcp").exists());
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_script_that_counts_dcps_shards_or_catches_a_failed_load_gets_them_all() {
    let counts = "import glob; glob.glob('out/last/*.distcp')";
    let catches = "import torch.distributed.checkpoint as dcp\n\
                   try: dcp.load_state_dict({'ema': torch.ones(1)}, dcp.FileSystemReader('out/last'), no_dist=True)\n\
                   except BaseException: pass";
    for start in [counts, catches] {
        assert_has(&or_skip!(restarted("dcp", start)).1, &[FETCHES_ALL, "summary: 3 attempts"]);
    }
}

/// Machine 1 gets no file with `shard` in its name.
fn resumes_with_the_same_weights(command: &str, options: &str, shard: &str) {
    let weights = [false, true].map(|is_killed| {
        let job = Job::isolated(3)?.with_python("recent")?.command(&format!("python3 REPOSITORY/{command}"));
        let job = job.options("--checkpoint-dir out").options(options).env("PACELINE_TOKEN", "secret");
        let mut agents = [0, 1, 2].map(|machine| on_disk(&job, machine, machine));
        if is_killed {
            agents[0].status_when(|it| it["checkpoint"]["step"].as_u64() > Some(0));
            send(agents[0].pid_of("trainer", 0), SIGKILL);
        }
        let [_, log, _] = agents.each_mut().map(|agent| agent.ends(0, &[]));
        assert!(!log.contains(FETCHES_ALL) && !log.contains("began again"), "{log}");
        assert_eq!(log.contains("summary: 2 attempts"), is_killed, "{log}");
        let has_it = |disk| files(&job, disk).iter().any(|it| it.contains(shard));
        assert!(has_it("disk-2/out") && !has_it("disk-1/out"));
        Ok::<_, String>(words_after(&log, " weights ")[0].to_owned())
    });
    let [undisturbed, resumed] = weights;
    assert_eq!(or_skip!(undisturbed), or_skip!(resumed));
}

mod long {
    use super::*;

    #[test]
    #[ignore = "slow: run `make test-long`"]
    fn deepspeed_resumes_from_its_own_shard() {
        resumes_with_the_same_weights(
            "examples/deepspeed/train.py --folder out --steps 100",
            "",
            "pp_rank_2",
        );
    }

    #[test]
    #[ignore = "slow: run `make test-long`"]
    fn so_does_fsdp2() {
        resumes_with_the_same_weights("tests/programs/writers/with_dcp.py --folder out", "", "__2_0");
    }
}

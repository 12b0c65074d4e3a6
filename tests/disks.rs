//! The guard on mounted buckets, which rename no folder and have no hard links and no shared lock.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use crate::checkpoints::{KILL, files, saving};
use crate::generated_scripts::{compare_healthy_scripts, kill_at_each_operation};
use crate::harness::*;

/// Each machine's `disk-N` is a mount of the same store.
fn mount(job: &Job, disk: Disk, machines: u16) -> Result<Mounts, String> {
    disk.mount(&Vec::from_iter((0..machines).map(|machine| job.path(&format!("disk-{machine}")))))
}

const FLAG: &str = "--checkpoint-dir out";

fn agent(job: &Job, machine: u16) -> Process {
    agent_on(job, machine, machine)
}

/// Every machine has its own mount under the same path.
fn agent_on(job: &Job, machine: u16, disk: u16) -> Process {
    job.wrapped_agent(
        machine,
        &format!(r#"mkdir -p work && mount --bind disk-{disk} work && cd work && exec "$@""#),
    )
}

/// Two machines, whose rank 0 is killed in its save of step 20.
fn kill_during_a_save(disk: Disk, style: &str, options: &str) {
    let job = or_skip!(Job::isolated(2).and_then(|job| saving(job, style))).options(options);
    let _mounts = or_skip!(mount(&job, disk, 2));
    job.write("DURING-0", KILL);
    let log = [0, 1].map(|it| agent(&job, it)).map(|mut it| it.ends(0, &["resumed at 10."])).concat();
    assert!(!log.contains("cannot put"), "{log}");
    let (ours, theirs): (Vec<_>, Vec<_>) =
        files(&job, "disk-1").into_iter().partition(|it| it.contains(".paceline"));
    let (aside, left) = match style {
        "file" => ("last.part", 1),
        "renamed" => ("next.part", 1),
        "folders" => ("ckpt-20/rank0.pt", 12),
        _ => ("", 3),
    };
    assert!(aside.is_empty() || ours.iter().any(|it| it.ends_with(aside)), "{style}: {ours:?}");
    assert!(
        ours.iter().all(|it| it.contains(".paceline/set-aside/") || it == "out/.paceline/disk"),
        "{style}: {ours:?}"
    );
    assert_eq!(theirs.len(), left, "{style}: {theirs:?}");
}

fn lose_every_agent(disk: Disk) {
    let job = or_skip!(Job::isolated(1).and_then(|job| saving(job, "folders"))).options(FLAG);
    let _mounts = or_skip!(mount(&job, disk, 2));
    job.write("DURING-0", "os.remove(f'{SCRATCH}/DURING-0'); os.kill(os.getppid(), 9); time.sleep(600)");
    agent(&job, 0).ends(137, &[]);
    agent_on(&job, 0, 1).ends(0, &["ckpt-20, as the save of step 20 is incomplete", "resumed at 10."]);
}

fn fall_back_from_a_corrupt_file(disk: Disk, style: &str) {
    let job = or_skip!(Job::isolated(1).and_then(|job| saving(job, style))).options(FLAG);
    let _mounts = or_skip!(mount(&job, disk, 1));
    job.write("AFTER-0", &format!("os.truncate('out/last.pt', 100000); {KILL}"));
    agent(&job, 0)
        .ends(0, &["step 20 is truncated or corrupt, and the job falls back to step 10", "resumed at 10."]);
}

#[test]
#[ignore = "needs PyTorch and FUSE: run `make test`"]
fn two_machines_set_a_folder_aside_though_none_can_be_renamed() {
    kill_during_a_save(Disk::Strict, "folders", "");
}

#[test]
#[ignore = "needs PyTorch and FUSE: run `make test`"]
fn two_machines_go_back_to_what_a_save_had_replaced_in_a_bucket() {
    kill_during_a_save(Disk::Bucket, "dcp", FLAG);
}

#[test]
#[ignore = "needs PyTorch and FUSE: run `make test`"]
fn where_nothing_can_be_renamed_a_job_runs_with_one_warning() {
    for options in ["", FLAG] {
        let job = or_skip!(Job::isolated(1).and_then(|job| saving(job, "file"))).options(options);
        let _mounts = or_skip!(mount(&job, Disk::NoRename, 1));
        let log = agent(&job, 0).ends(0, &["renames no file, so saves are written as under torchrun"]);
        assert_eq!(log.matches("warning").count(), 1, "{log}");
        assert_eq!(files(&job, "disk-0"), ["out/last.pt"]);
    }
}

#[test]
#[ignore = "needs PyTorch and FUSE: run `make test`"]
fn a_healthy_script_finds_the_same_files() {
    compare_healthy_scripts(Some(Disk::Strict), 10);
}

#[test]
#[ignore = "needs PyTorch and FUSE: run `make test`"]
fn a_kill_at_any_file_operation_loses_nothing() {
    kill_at_each_operation(Some(Disk::Strict), true, 40);
}

/// Every scenario and property on each disk.
mod long {
    use super::*;

    /// Each machine has a store of its own, and the parts of steps 20 and 30 have one file in common.
    fn lose_a_disk(disk: Disk) {
        let job = or_skip!(Job::isolated(2).and_then(|job| saving(job, "file")));
        let job = job.options(FLAG).options("--lost-after 5s").env("PACELINE_TOKEN", "secret");
        let mounts = [0, 1, 9].map(|it| disk.mount(&[job.path(&format!("disk-{it}"))]));
        let _mounts: Vec<_> = or_skip!(mounts.into_iter().collect::<Result<_, _>>());
        job.write("DURING-0", "open('out/base.bin', 'w').write('frozen'); os.utime('out/base.bin', (9, 9))");
        job.write("AFTER-0", "gate('go')");
        let mut agents = [0, 1].map(|it| agent(&job, it));
        agents[0].status_when(|it| it["checkpoint"]["step"] == 20 && it["checkpoint"]["steps_at_risk"] == 5);
        agents[0].signal(SIGKILL);
        agents[0].ends(137, &[]);
        agents[0] = agent_on(&job, 0, 9);
        agents.iter_mut().for_each(|it| drop(it.ends(0, &["step 20 is in place", "resumed at 20."])));
        assert_eq!(job.read("disk-9/out/base.bin"), "frozen");
        let held = files(&job, "disk-1/out/.paceline/held");
        let copies =
            held.iter().filter(|it| job.read(&format!("disk-1/out/.paceline/held/{it}")) == "frozen");
        assert!(copies.count() == 1 && held.iter().any(|it| it.ends_with(".same")), "{held:?}");
    }

    fn scenarios(disk: Disk) {
        for style in ["file", "renamed", "folders", "dcp"] {
            ["", FLAG].into_iter().for_each(|options| kill_during_a_save(disk, style, options));
        }
        lose_every_agent(disk);
        ["file", "renamed"].into_iter().for_each(|style| fall_back_from_a_corrupt_file(disk, style));
    }

    /// On s3fs, each look at a file takes several requests.
    fn cases(disk: Disk, usual: u64) -> u64 {
        if disk == Disk::Bucket { usual / 10 } else { usual }
    }

    macro_rules! on_each_disk {
        ($($name:ident: $test:expr;)*) => {$(
            mod $name {
                use super::*;

                #[test]
                #[ignore = "slow: run `make test-long`"]
                fn strict() {
                    $test(Disk::Strict);
                }

                #[test]
                #[ignore = "slow: run `make test-long`"]
                fn bucket() {
                    $test(Disk::Bucket);
                }
            }
        )*};
    }

    on_each_disk! {
        kills: scenarios;
        a_disk_each: lose_a_disk;
        healthy: |disk| compare_healthy_scripts(Some(disk), cases(disk, 200));
        killed_without_a_flag: |disk| kill_at_each_operation(Some(disk), false, cases(disk, 800));
        killed_in_a_checkpoint_dir: |disk| kill_at_each_operation(Some(disk), true, cases(disk, 800));
    }
}

#[test]
#[ignore = "needs FUSE: run `make test`"]
fn machines_that_start_at_once_find_that_they_share_the_disk() {
    let job = Job::new(4).options(FLAG);
    let _mounts = or_skip!(mount(&job, Disk::Strict, 4));
    // With two names for it, they would ask for a token.
    for mut agent in [0, 1, 2, 3].map(|it| crate::checkpoint_copies::on_disk(&job, it, it)) {
        agent.ends(0, &[]);
    }
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_folder_of_ours_that_is_read_only_or_full_ends_no_job() {
    for options in ["ro", "nr_inodes=1"] {
        let job = or_skip!(Job::isolated(1)).options(FLAG).shell("[ $PACELINE_ATTEMPT = 1 ]");
        let prepare = format!("mkdir -p out/.paceline && mount -t tmpfs -o {options} none out/.paceline");
        job.wrapped_agent(0, &format!(r#"{prepare} && exec "$@""#)).ends(0, &["cannot write the journal"]);
    }
}

#[test]
#[ignore = "needs FUSE: run `make test`"]
fn the_tests_disks_have_the_gaps_that_they_are_for() {
    for disk in [Disk::Strict, Disk::NoRename] {
        let job = Job::new(2);
        let _mounts = or_skip!(mount(&job, disk, 2));
        let [own, other] = ["disk-0", "disk-1"].map(|it| job.path(it));
        job.write("disk-0/a/file", "old");
        let mut file = File::create(own.join("a/file")).unwrap();
        file.write_all(b"new").unwrap();
        assert_ne!(job.read("disk-1/a/file"), "new");
        drop(file);
        assert_eq!(job.read("disk-1/a/file"), "new");
        let locks = [&own, &other].map(|it| File::open(it.join("a/file")).unwrap());
        assert!(locks.iter().all(|it| it.try_lock().is_ok()));
        drop(locks);
        assert!(fs::hard_link(own.join("a/file"), own.join("link")).is_err());
        assert_eq!(fs::metadata(other.join("a/file")).unwrap().mtime_nsec(), 0);
        assert!(fs::rename(own.join("a"), own.join("b")).is_err());
        assert_eq!(fs::rename(own.join("a/file"), own.join("moved")).is_ok(), disk != Disk::NoRename);
    }
}

//! The guard on mounted buckets, which rename no folder and have no hard links and no shared lock.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use crate::harness::*;

/// Each machine's `disk-N` is a mount of the same store.
fn mount(job: &Job, disk: Disk, machines: u16) -> Result<Mounts, String> {
    disk.mount(&Vec::from_iter((0..machines).map(|machine| job.path(&format!("disk-{machine}")))))
}

#[test]
#[ignore = "needs FUSE: run `make test`"]
fn the_tests_disks_have_the_gaps_that_they_are_for() {
    for disk in [Disk::Strict, Disk::NoRename, Disk::Bucket] {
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
        if disk != Disk::Bucket {
            assert_eq!(fs::metadata(other.join("a/file")).unwrap().mtime_nsec(), 0);
            assert!(fs::rename(own.join("a"), own.join("b")).is_err());
        }
        assert_eq!(fs::rename(own.join("a/file"), own.join("moved")).is_ok(), disk != Disk::NoRename);
    }
}

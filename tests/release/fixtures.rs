//! This build opens archives of what the release stored in `stored`, so these tests do not need the release.

use std::path::PathBuf;

use super::stored::{COPIES, CUT_OFF, MARKED, UPLOADS, guarded, resumes_at, with_bucket};
use crate::checkpoints::files;
use crate::harness::gcs::Gcs;
use crate::harness::*;

/// Stands in for train.py's `resume`. Both ranks' files must be, byte for byte, those that one step saved.
const LOADER: &str = r#"
newest=$(ls -d ${FOLDER/'{}'/*} | tail -1)
for step in 10 20; do
  same=0
  for file in "$newest"/{model,optimizer}-{0,1}.pt; do
    cmp -s "$file" "$SCRATCH/saved/$step/$file" && same=$((same + 1))
  done
  [ $same = 4 ] && echo "resumed at $step." && exit
done
find out; exit 1"#;

pub fn path(name: &str) -> PathBuf {
    repository(&format!("tests/release/fixtures/{name}.tar.gz"))
}

fn unpack(job: Job, name: &str) -> Job {
    let mut tar = job.on_host(0, "tar");
    tar.args(["--no-same-owner", "--warning=no-timestamp", "-xzf"]).arg(path(name));
    assert!(tar.status().unwrap().success());
    job
}

fn loading((name, folder): (&str, &str)) -> Job {
    unpack(guarded().env("FOLDER", folder).shell(LOADER), name)
}

#[test]
fn a_save_that_was_cut_off_gives_way_to_the_last_whole_one_and_no_file_is_lost() {
    for (name, folder) in CUT_OFF {
        let job = loading((name, folder));
        resumes_at(&job, [0, 0], 10);
        let read = |root: &str| {
            let content = |file: &String| std::fs::read(job.path(root).join(file)).unwrap();
            Vec::from_iter(files(&job, root).iter().map(content))
        };
        let (saved, left) = (read("saved"), read("disk-0"));
        assert!(saved.len() == 6 && saved.iter().all(|file| left.contains(file)), "{name}");
    }
}

#[test]
fn a_copy_makes_up_for_either_disk() {
    for fixture in COPIES {
        for disks in [[0, 9], [9, 1], [0, 1]] {
            resumes_at(&loading(fixture), disks, 20);
        }
    }
}

#[test]
fn new_disks_get_the_upload() {
    for fixture in UPLOADS {
        let gcs = Gcs::start();
        let job = with_bucket(loading(fixture), &gcs);
        for object in files(&job, "bucket") {
            gcs.storage().put(&object, std::fs::read(job.path("bucket").join(&object)).unwrap());
        }
        resumes_at(&job, [8, 9], 20);
    }
}

#[test]
#[ignore = "needs Transformers and Lightning: run `make test`"]
fn auto_resume_goes_on_from_the_marks() {
    for case in MARKED {
        let Some(name) = case.fixture else { continue };
        case.goes_on(&unpack(or_skip!(case.job()), name));
    }
}

//! The release stores something, and this build opens it. Only the script and the user's files are judged.

use std::fs;

use crate::checkpoint_copies::on_disk;
use crate::checkpoints::files;
use crate::harness::gcs::Gcs;
use crate::harness::*;

/// The names of fixtures, each with the folder that its script saves in.
pub const CUT_OFF: [(&str, &str); 2] = [("cut-off-fixed", "out"), ("cut-off-numbered", "out/ckpt-{}")];
pub const COPIES: [(&str, &str); 2] = [("copies-fixed", "out"), ("copies-numbered", "out/ckpt-{}")];
pub const UPLOADS: [(&str, &str); 2] = [("uploads-fixed", "out"), ("uploads-numbered", "out/ckpt-{}")];

pub fn guarded() -> Job {
    Job::new(2).options("--checkpoint-dir out").env("PACELINE_TOKEN", "secret")
}

pub fn with_bucket(job: Job, gcs: &Gcs) -> Job {
    job.options(&gcs.options()).options("--checkpoint-url gs://b/run")
}

/// Runs the job to its end, with each machine on that disk.
#[track_caller]
pub fn resumes_at(job: &Job, disks: [u16; 2], step: u32) {
    for mut agent in [0, 1].map(|machine| on_disk(job, machine, disks[usize::from(machine)])) {
        let log = agent.ends(0, &[]);
        assert_eq!(words_after(&log, "resumed at ").last(), Some(&&*format!("{step}.")), "{log}");
    }
}

fn train(job: Job, folder: &str, stop: &str) -> Job {
    job.command(&format!("python3 REPOSITORY/tests/release/train.py {folder} {stop}"))
}

/// Has the release train until it is at `stop` and its status is as wanted, and then kills every agent.
fn kill_the_release(
    job: Job,
    (folder, stop): (&str, &str),
    disks: [u16; 2],
    is_ready: impl Fn(&serde_json::Value) -> bool,
) -> Result<Job, String> {
    let job = train(job.with_python("dgl")?, folder, stop);
    job.switch_to(&Build::released()?);
    let mut agents = [0, 1].map(|machine| on_disk(&job, machine, disks[usize::from(machine)]));
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("waiting for a kill")));
    agents[0].status_when(|status| is_ready(&status["checkpoint"]));
    let trainers = [0, 1].map(|rank| agents[0].pid_of("trainer", rank).to_string());
    // Both are frozen first, so that neither tidies up after the other's death.
    for signal in [SIGSTOP, SIGKILL] {
        agents.iter().for_each(|agent| agent.signal(signal));
    }
    agents.iter_mut().for_each(|agent| drop(agent.ends(137, &[])));
    until("the trainers have died with their agents", || !trainers.iter().any(|pid| is_running(pid)));
    job.switch_to(&Build::current());
    Ok(train(job, folder, "nowhere"))
}

/// Writes a fixture, if that is asked for. The archive keeps hard links and nanoseconds, which git would lose.
fn keep(job: &Job, name: &str, contents: &[&str]) {
    if setting("PACELINE_TEST_NEW_FIXTURES", 0) == 1 {
        let mut tar = job.on_host(0, "tar");
        tar.args(["--format=posix", "--pax-option=delete=atime,delete=ctime", "--sort=name"]);
        tar.args(["--owner=0", "--group=0", "--numeric-owner", "-czf"]).arg(super::fixtures::path(name));
        assert!(tar.args(contents).status().unwrap().success());
    }
}

#[test]
#[ignore = "needs the release and PyTorch: run `make test-release`"]
fn a_save_that_the_release_left_cut_off_gives_way_to_the_last_whole_one() {
    for (name, folder) in CUT_OFF {
        let job = or_skip!(kill_the_release(guarded(), (folder, "saving"), [0, 0], |_| true));
        keep(&job, name, &["disk-0", "saved"]);
        resumes_at(&job, [0, 0], 10);
    }
}

#[test]
#[ignore = "needs the release and PyTorch: run `make test-release`"]
fn the_releases_copy_makes_up_for_a_lost_disk() {
    for ((name, folder), disks) in COPIES.into_iter().zip([[0, 9], [9, 1]]) {
        let is_copied = |it: &serde_json::Value| it["step"] == 20 && it["copies"] == 1;
        let job = or_skip!(kill_the_release(guarded(), (folder, "training"), [0, 1], is_copied));
        keep(&job, name, &["disk-0", "disk-1", "saved"]);
        resumes_at(&job, disks, 20);
    }
}

#[test]
#[ignore = "needs the release and PyTorch: run `make test-release`"]
fn new_disks_get_the_releases_upload() {
    for (name, folder) in UPLOADS {
        let gcs = Gcs::start();
        let is_uploaded = |it: &serde_json::Value| it["step"] == 20 && it["in_bucket"] == true;
        let job = with_bucket(guarded(), &gcs);
        let job = or_skip!(kill_the_release(job, (folder, "training"), [0, 1], is_uploaded));
        for (object, (content, _)) in &gcs.storage().objects {
            let path = job.path("bucket").join(object);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
        }
        keep(&job, name, &["bucket", "saved"]);
        resumes_at(&job, [8, 9], 20);
    }
}

/// A script with no resume code, whose training goes on rightly only if the marks in its checkpoints are read.
pub struct Marked {
    pub fixture: Option<&'static str>,
    script: &'static str,
    /// The training that is preempted, and after how many batches of the whole script.
    moment: (&'static str, usize),
}

pub const MARKED: [Marked; 4] = [
    // Only the marks tell which of the two trainings a checkpoint is of. The usual `logging_dir` names the host.
    Marked {
        fixture: Some("marks-trainer"),
        script: r#"with_trainer.py --folders out out --settings '{"logging_dir": "logs"}'"#,
        moment: ("1", 310),
    },
    // The mark lets an epoch go on from its middle. A `ModelCheckpoint` would store its absolute folder.
    Marked {
        fixture: Some("marks-lightning"),
        script: r#"with_lightning.py --package pytorch_lightning --settings '{"enable_checkpointing": false, "logger": false}'"#,
        moment: ("0", 10),
    },
    // Only the mark leads to an earlier run's folder. It holds for one working folder, so these have no fixture.
    Marked { fixture: None, script: "with_trainer.py --folders run-%Y%m%d-%H%M%S", moment: ("0", 10) },
    Marked { fixture: None, script: "with_lightning.py --package pytorch_lightning", moment: ("0", 10) },
];

impl Marked {
    pub fn job(&self) -> Result<Job, String> {
        let command = format!("python3 REPOSITORY/tests/programs/resuming/{}", self.script);
        // A fixture's weights come from another CPU, whose own kernels would round in another way.
        let job = Job::new(1).env("ATEN_CPU_CAPABILITY", "default").env("OPENBLAS_CORETYPE", "Nehalem");
        Ok(job.with_python("older")?.env("HELD_STAGE", self.moment.0).command(&command))
    }

    /// The batches of both runs together, and the weights, must be those of one undisturbed run.
    #[track_caller]
    pub fn goes_on(&self, job: &Job) {
        let finish = |job: &Job, options| {
            job.open("go-on");
            let log = job.agent_with(0, options).ends(0, &[]);
            (job.read("steps-0"), words_after(&log, "done: weights ")[0].to_owned(), log)
        };
        assert!(job.read("steps-0").lines().count() >= self.moment.1);
        let (batches, weights, log) = finish(job, "--auto-resume");
        let undisturbed = finish(&self.job().unwrap(), "");
        assert!(batches == undisturbed.0, "{log}\n{batches}");
        assert_eq!(weights, undisturbed.1, "{log}");
    }
}

#[test]
#[ignore = "needs the release, Transformers and Lightning: run `make test-release`"]
fn auto_resume_goes_on_from_the_releases_marks() {
    for case in MARKED {
        let job = or_skip!(case.job());
        let mut agent = job.switch_to(&or_skip!(Build::released())).agent_with(0, "--auto-resume");
        eventually(|| {
            assert!(!agent.has_exited(), "{}", agent.log());
            (job.read("steps-0").lines().count() >= case.moment.1).then_some(()).ok_or_else(|| agent.log())
        });
        agent.signal(SIGTERM);
        agent.ends(143, &["the ranks have saved step "]);
        if let Some(name) = case.fixture {
            let folder = if files(&job, "out").is_empty() { "checkpoints" } else { "out" };
            keep(&job, name, &[folder, "steps-0"]);
        }
        case.goes_on(job.switch_to(&Build::current()));
    }
}

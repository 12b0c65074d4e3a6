//! `--checkpoint-dir` with real writers, most of which the hook does not know.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::checkpoint_copies::on_disk;
use crate::harness::gcs::Gcs;
use crate::harness::*;

const FLAG: &str = "--checkpoint-dir out";

/// Preloads `generated/countdown.c`.
pub fn with_countdown(job: Job) -> Result<Job, String> {
    let (source, library) = (repository("tests/programs/generated/countdown.c"), job.path("countdown.so"));
    let mut compiler = std::process::Command::new(tool("cc")?);
    compiler.args(["-shared", "-fPIC", "-w", "-o"]).args([&library, &source]).arg("-ldl");
    assert!(compiler.status().unwrap().success());
    Ok(job.env("LD_PRELOAD", library.to_str().unwrap()))
}

/// Runs `writers/train.py`, whose libraries are told to look for no cloud.
pub fn writing(job: Job, script: &str) -> Result<Job, String> {
    let python = if script.starts_with("dgl") { "dgl" } else { "recent" };
    let job = with_countdown(job.with_python(python)?)?.env("AGENT", AGENT).env("JAX_PLATFORMS", "cpu");
    let job = job.env("NO_GCE_CHECK", "true").env("TPU_SKIP_MDS_QUERY", "1").env("TF_CPP_MIN_LOG_LEVEL", "2");
    let options = if script.starts_with("orbax") { "--procs 2" } else { "" };
    Ok(job
        .options(options)
        .command(&format!("python3 -B REPOSITORY/tests/programs/writers/train.py {script}")))
}

/// For jobs that mostly wait. It runs every case, also after one has failed.
pub fn side_by_side<T: Sync + std::fmt::Debug>(cases: &[T], test: impl Fn(&T) + Sync) {
    let next = AtomicUsize::new(0);
    let work = || {
        let own = std::iter::from_fn(|| cases.get(next.fetch_add(1, Ordering::Relaxed)));
        Vec::from_iter(
            own.filter(|it| std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(it))).is_err()),
        )
    };
    let failed =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(work)).map(|it| it.join().unwrap()).concat());
    assert!(failed.is_empty(), "these have failed: {failed:?}");
}

#[track_caller]
fn resumes(agent: &mut Process, step: u32) -> String {
    let log = agent.ends(0, &[&format!("resumed at {step}.")]);
    assert!(!log.contains("WRONG") && !log.contains("does not load"), "{log}");
    log
}

fn destroy(agent: &mut Process) {
    agent.signal(SIGKILL);
    agent.ends(137, &[]);
}

/// It is killed in its save of step 30. It then goes on from step 20 on a new disk, and on its own.
fn outlive_a_kill_and_a_disk(script: &str, options: &str) {
    outlive_them_under("recent", script, options);
}

fn outlive_them_under(python: &str, script: &str, options: &str) {
    let gcs = Gcs::start();
    let job = or_skip!(writing(Job::new(1), script).and_then(|job| job.with_python(python)))
        .options(FLAG)
        .options(options)
        .options(&gcs.options());
    let address = gcs.url.replace("http://", "");
    let job = job.env("GCE_METADATA_HOST", &address).env("GCE_METADATA_IP", &address);
    let job = job.options("--checkpoint-url gs://b/run");
    job.write("plan", "kill=30 needs=in_bucket");
    resumes(&mut on_disk(&job, 0, 0), 20);
    // Keras has removed its backup, and the bucket has the last that was seen.
    let is_keras = script.starts_with("keras");
    job.write("plan", "last=50");
    let log = on_disk(&job, 0, 1).ends(0, &[]);
    let is_resumed = log.contains("resumed at 40.") || (is_keras && log.contains("resumed at 30."));
    assert!(is_resumed && !log.contains("WRONG"), "{log}");
}

#[test]
#[ignore = "needs NumPy: run `make test`"]
fn files_that_the_script_writes_itself_outlive_a_kill_and_a_disk() {
    let scripts = [
        ("safetensors", ""),
        ("pickle folders rotates", ""),
        ("savez extras", "--no-python-hook"),
        ("json", ""),
    ];
    side_by_side(&scripts, |(script, options)| outlive_a_kill_and_a_disk(script, options));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn so_does_a_file_beside_a_torch_save() {
    outlive_a_kill_and_a_disk("beside stepped", "");
}

#[test]
#[ignore = "needs Keras: run `make test`"]
fn so_does_the_backup_of_keras() {
    outlive_a_kill_and_a_disk("keras", "");
}

#[test]
fn so_do_the_files_of_a_program_that_is_not_python() {
    let gcs = Gcs::start();
    let job = Job::new(1).options(FLAG).options(&gcs.options()).options("--checkpoint-url gs://b/run");
    let job = job.command("REPOSITORY/tests/programs/writers/train.sh");
    job.open("kill");
    let mut agent = on_disk(&job, 0, 0);
    for step in [10, 20, 30] {
        let is_uploaded =
            || gcs.storage().objects.values().any(|it| it.0.starts_with(format!("{step}\n").as_bytes()));
        eventually(|| is_uploaded().then_some(()).ok_or_else(|| agent.log()));
        job.open(&format!("go-{step}"));
    }
    job.open("go-40");
    resumes(&mut agent, 20);
    resumes(&mut on_disk(&job, 0, 1), 40);
}

fn lose_the_agent_too(disk: Option<Disk>, script: &str) {
    let job = or_skip!(Job::isolated(1).and_then(|job| writing(job, script))).options(FLAG);
    let _mounts = or_skip!(disk.map(|it| it.mount(&[job.path("disk-0")])).transpose());
    job.write("plan", "kill=30 victim=agent");
    on_disk(&job, 0, 0).ends(137, &[]);
    job.write("plan", "last=30");
    resumes(&mut on_disk(&job, 0, 0), 20);
}

#[test]
#[ignore = "needs NumPy and FUSE: run `make test`"]
fn the_agent_may_be_killed_with_the_writer() {
    let cases = [
        (None, "savez"),
        (None, "pickle numbered"),
        (Some(Disk::Strict), "safetensors"),
        (Some(Disk::Strict), "savez folders"),
    ];
    side_by_side(&cases, |(disk, script)| lose_the_agent_too(*disk, script));
}

/// Each rank writes its own files to its own disk.
fn with_a_disk_each(script: &str, plan: &str) {
    let job = or_skip!(writing(Job::new(2), script)).options(FLAG).options("--lost-after 5s");
    let job = job.env("PACELINE_TOKEN", "secret");
    job.write("plan", &format!("{plan} needs=copies last=30"));
    let mut agents = [0, 1].map(|it| on_disk(&job, it, it));
    if plan.contains("hold") {
        agents.iter_mut().for_each(|it| drop(it.wait_for("holding")));
        destroy(&mut agents[1]);
        agents[1] = on_disk(&job, 1, 9);
    }
    agents.iter_mut().for_each(|it| drop(resumes(it, 20)));
}

#[test]
#[ignore = "needs NumPy: run `make test`"]
fn with_a_disk_each_all_ranks_go_back_to_one_save() {
    let cases = [
        ("savez", "hold=20"),
        ("safetensors", "kill=30 victim=idle"),
        ("pickle folders", "kill=30 victim=idle"),
        ("pickle", "kill=30"),
    ];
    side_by_side(&cases, |(script, plan)| with_a_disk_each(script, plan));
}

#[test]
fn nothing_of_ours_comes_back_while_the_script_removes_the_folder() {
    let job = Job::new(1).options(FLAG).options("--max-restarts 0").shell(
        "set -e; save() { echo $1 >out/weights; echo $1 >out/checkpoint; }
        save 1; gate seen; rm out/.paceline/watch.json; save 2; sleep 0.5; [ ! -e out/.paceline/watch.json ]
        rm -r out; mkdir out; save 3; until [ -e out/.paceline/watch.json ]; do sleep 0.02; done
        until [ -e out/.paceline/alive ]; do sleep 0.02; done; mv out old",
    );
    let mut agent = job.agent(0);
    agent.status_when(|it| it["checkpoint"].is_object());
    job.open("seen");
    agent.ends(0, &[]);
    assert!(!job.path("out").exists());
}

/// A plain script that saves `checkpoint-N` folders, up to the step in its settings.
const EXTENSIBLE: &str = r#"
import glob, os, sys, torch
if not os.path.exists("out/config.yaml"):
    with open("out/config.yaml", "w") as file:
        file.write("20")
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
saved = max((int(it.split("-")[1]) for it in glob.glob("out/checkpoint-*")), default=0)
step = torch.load(f"out/checkpoint-{saved}/model.pt") if saved else 0
print(f"resumed at {step}.")
for step in range(step + 1, int(open("out/config.yaml").read()) + 1):
    optimizer.step()
    if step % 10 == 0:
        os.makedirs(f"out/checkpoint-{step}")
        torch.save(step, f"out/checkpoint-{step}/model.pt")
        torch.save(optimizer.state_dict(), f"out/checkpoint-{step}/optimizer.pt")
print(f"trained to {step}.")
"#;

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_finished_run_is_extended_by_an_edit_of_its_settings() {
    let gcs = Gcs::start();
    let job = or_skip!(Job::new(1).with_python("dgl")).python(EXTENSIBLE).options(FLAG);
    let job = job.options(&gcs.options()).options("--checkpoint-url gs://b/run");
    job.agent(0).ends(0, &["trained to 20."]);
    job.write("out/config.yaml", "40");
    let log = job.agent(0).ends(0, &["resumed at 20.", "trained to 40."]);
    assert!(!log.contains("set aside"), "{log}");
    // The restore has to fetch the checkpoint, with the old settings in it.
    job.write("new/out/config.yaml", "50");
    std::fs::copy(job.path("train.py"), job.path("new/train.py")).unwrap();
    job.agent_with(0, "--workdir new").ends(0, &["resumed at 40.", "trained to 50."]);
}

mod long {
    use super::*;

    #[test]
    #[ignore = "slow: run `make test-long`"]
    fn so_do_the_oldest_keras_and_orbax() {
        side_by_side(&["keras", "orbax rotates"], |it| outlive_them_under("early", it, ""));
    }

    #[test]
    #[ignore = "needs the frameworks: run `make test-long`"]
    fn tensorflow_and_orbax_outlive_a_kill_and_a_disk() {
        side_by_side(&["tensorflow rotates", "orbax rotates"], |it| outlive_a_kill_and_a_disk(it, ""));
    }

    #[test]
    #[ignore = "slow: run `make test-long`"]
    fn so_do_writers_with_an_optimizer_with_the_hook_and_without() {
        let cases = [
            ("accelerate stepped", ""),
            ("accelerate stepped folders", "--no-python-hook"),
            ("opened stepped", ""),
            ("savez stepped", ""),
        ];
        side_by_side(&cases, |(script, options)| outlive_a_kill_and_a_disk(script, options));
    }

    #[test]
    #[ignore = "slow: run `make test-long`"]
    fn the_agent_may_be_killed_with_a_framework_or_on_a_bucket() {
        let cases = [
            (Some(Disk::Strict), "keras"),
            (Some(Disk::Bucket), "savez"),
            (None, "tensorflow"),
            (None, "beside stepped"),
        ];
        side_by_side(&cases, |(disk, script)| lose_the_agent_too(*disk, script));
    }
}

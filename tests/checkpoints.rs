//! The guard: what the next attempt finds after a save that was cut short.

use crate::harness::*;

pub const KILL: &str = "os.kill(os.getpid(), 9)";
const ZIP_CUT_SHORT: &str = "PK\x03\x04 and no more";

/// tests/programs/saving.py, in one of its styles.
pub fn saving(job: Job, style: &str) -> Result<Job, String> {
    Ok(job.with_python("dgl")?.command(&format!("python3 REPOSITORY/tests/programs/saving.py {style}")))
}

pub fn files(job: &Job, folder: &str) -> Vec<String> {
    let listing = job.on_host(0, "find").args([folder, "-type", "f", "-printf", "%P\\n"]).output().unwrap();
    let mut names = Vec::from_iter(String::from_utf8(listing.stdout).unwrap().lines().map(String::from));
    names.sort();
    names
}

/// For a job of two machines, whose leader waits at the gate `go` in its save of step 20.
pub fn stop_during_a_save(job: &Job) {
    let [mut leader, mut other] = job.agents();
    leader.wait_for("waiting at go");
    other.signal(SIGTERM);
    leader.wait_for("a save is under way, so the stop waits for it");
    job.open("go");
    other.ends(143, &[]);
    job.agent(1).ends(0, &["resumed at 20."]);
    leader.ends(0, &["resumed at 20."]);
}

#[test]
fn with_no_record_a_writers_own_markers_tell_what_is_torn() {
    let job = Job::new(1).options("--checkpoint-dir out --procs 2").shell("true");
    let sound = [
        ("hf/checkpoint-20/trainer_state.json", "{}"),
        ("hf/checkpoint-20/rng_state_0.pth", "x"),
        ("hf/checkpoint-20/rng_state_1.pth", "x"),
        ("hf/checkpoint-10/optimizer.pt", "pruned on purpose"),
        ("dcp/step-1/__0_0.distcp", "x"),
        ("dcp/step-1/.metadata", "x"),
        ("ds/global_step8/zero_pp_rank_0_mp_rank_00_optim_states.pt", "x"),
        ("ds/global_step8/zero_pp_rank_1_mp_rank_00_optim_states.pt", "x"),
        ("accelerate/checkpoint-5/optimizer.bin", "an unknown layout"),
        ("notes.zip", ZIP_CUT_SHORT),
        ("legacy.pt", "a pickle"),
        ("plain/checkpoint-500/optimizer.pt", "not Trainer's"),
    ];
    let torn = [
        ("hf/checkpoint-40/model.safetensors", "x"),
        ("hf/checkpoint-60/trainer_state.json", "{\"glo"),
        ("hf/checkpoint-60/optimizer.pt", "x"),
        ("hf/checkpoint-80/trainer_state.json", "{}"),
        ("hf/checkpoint-80/checkpoint-is-incomplete.txt", ""),
        ("dcp/step-2/__0_0.distcp", "x"),
        ("ds/global_step16/zero_pp_rank_0_mp_rank_00_optim_states.pt", "x"),
        ("ds/latest", "global_step16"),
        ("epoch=3.ckpt", ZIP_CUT_SHORT),
    ];
    sound.iter().chain(&torn).for_each(|(name, text)| job.write(&format!("out/{name}"), text));
    job.agent(0).ends(0, &["checkpoint-40, which is incomplete: it has no whole trainer_state.json"]);
    sound.iter().for_each(|(name, text)| assert_eq!(job.read(&format!("out/{name}")), *text));
    torn.iter().for_each(|(name, text)| {
        assert_eq!(job.read(&format!("out/.paceline/set-aside/found/{name}")), *text, "{name}")
    });
    assert_eq!(
        (job.read("out/ds/latest"), files(&job, "out").len()),
        ("global_step8".into(), sound.len() + torn.len() + 2)
    );
}

#[test]
fn listings_are_patched_only_where_we_may_have_files() {
    let job = Job::new(1).options("--checkpoint-dir out --max-restarts 0").python(
        "import glob, os, pathlib, pickle, shutil
assert os.path.isdir('out/.paceline')
os.makedirs('out')
assert os.listdir('out') == os.listdir(b'out') == list(pathlib.Path('out').rglob('*')) == glob.glob('out/.*') == []
assert list(os.walk('out')) == [('out', [], [])] and pickle.loads(pickle.dumps(os.rename)) is os.rename
shutil.rmtree('out')
assert not os.path.exists('out')",
    );
    job.agent(0).ends(0, &[]);
    let plain = "import os; assert type(os.listdir) is type(os.scandir) is type(len)";
    Job::new(1).options("--max-restarts 0").python(plain).agent(0).ends(0, &[]);
}

#[test]
fn bad_settings_are_named() {
    for (options, why) in [
        ("--checkpoint-url gs://b/c", "--checkpoint-url needs --checkpoint-dir"),
        ("--checkpoint-dir s3://b/c", "a bucket goes in --checkpoint-url"),
        ("--checkpoint-dir out --independent", "does not go with --independent"),
        ("--checkpoint-dir /etc/passwd/out", "/etc/passwd/out: Not a directory"),
    ] {
        Job::new(1).options(options).agent(0).ends(2, &[why]);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_kill_during_a_save_leaves_the_one_before_and_loses_no_file() {
    for (style, aside, left) in [
        ("file", "last.part", &["last.pt"][..]),
        ("renamed", "next.part", &["last.pt"]),
        ("folders", "ckpt-20/rank0.pt", &[]),
        ("dcp", "", &["last/.metadata", "last/__0_0.distcp", "last/__1_0.distcp"]),
    ] {
        let job = or_skip!(saving(Job::new(2), style));
        job.write("DURING-0", KILL);
        job.agents::<2>().iter_mut().for_each(|agent| drop(agent.ends(0, &["resumed at 10."])));
        let (ours, theirs) = (files(&job, ".paceline"), files(&job, "out"));
        assert!(aside.is_empty() || ours.iter().any(|it| it.ends_with(aside)), "{style}: {ours:?}");
        assert!(ours.iter().all(|it| it.starts_with("set-aside")), "{style}: {ours:?}");
        assert!(theirs == left || (left.is_empty() && theirs.len() == 12), "{style}: {theirs:?}");
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_healthy_job_gets_the_same_file_as_without_us_and_nothing_else() {
    let [with, without] = ["", "--no-python-hook"].map(|options| {
        let job = saving(Job::new(1), "file")?.options(options);
        assert!(!job.agent(0).ends(0, &[]).contains("warning"));
        assert_eq!(std::fs::read_dir(job.path("out")).unwrap().count(), 1);
        Ok::<_, String>(std::fs::read(job.path("out/last.pt")).unwrap())
    });
    assert!(or_skip!(with) == or_skip!(without));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_second_scripts_saves_come_after_those_of_the_first() {
    let train = format!("python3 {:?} folders", repository("tests/programs/saving.py"));
    let job = or_skip!(Job::new(1).with_python("dgl"));
    let job = job.shell(&format!("mkdir -p a b; (cd a; SCRATCH=none {train}) && cd b && {train}"));
    job.write("DURING-0", KILL);
    job.agent(0).ends(0, &["b/out/ckpt-20, as the save of step 20 is incomplete", "resumed at 10."]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn temporary_files_and_emptied_folders_work_as_they_do_without_us() {
    let job = or_skip!(Job::new(1).with_python("dgl")).python(
        "import os, tempfile, torch
torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()
with tempfile.NamedTemporaryFile() as file:
    for number in 1, 2:
        torch.save(number, file.name)
        file.seek(0)
        assert torch.load(file) == number
for remove in os.rmdir, lambda folder: os.replace(tempfile.mkdtemp(dir='.'), folder):
    os.mkdir('out')
    torch.save(1, 'out/a.pt'), torch.save(2, 'out/a.pt'), os.remove('out/a.pt'), remove('out')
torch.save(1, 'x' * 255)",
    );
    assert!(!job.agent(0).ends(0, &[]).contains("warning"));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_fault_in_a_later_save_of_the_step_spares_a_checkpoint_that_is_in_use() {
    let job = or_skip!(saving(Job::new(1), "pointer"));
    job.write("DURING-0", KILL);
    job.write("AFTER-1", &format!("os.truncate('out/ckpt-20.pt', 100000); {KILL}"));
    job.agent(0).ends(0, &["best.part", "resumed at 20.", "latest.txt, which names", "resumed at 10."]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_stop_waits_for_a_save_that_is_under_way() {
    let job = or_skip!(saving(Job::new(2), "file")).options("--shutdown-grace 10m");
    job.write("DURING-0", "gate('go')");
    stop_during_a_save(&job);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn after_the_loss_of_every_agent_the_folder_itself_tells_what_is_torn() {
    let job = or_skip!(saving(Job::new(1), "folders")).options("--checkpoint-dir out");
    job.write("DURING-0", "os.remove(f'{SCRATCH}/DURING-0'); os.kill(os.getppid(), 9); time.sleep(600)");
    job.agent(0).ends(137, &[]);
    job.agent(0).ends(0, &["ckpt-20, as the save of step 20 is incomplete", "resumed at 10."]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_corrupt_checkpoint_is_fallen_back_from_once_and_only_on_proof() {
    let cut = |path: &str| format!("os.truncate('{path}', 100000)");
    for (style, path) in
        [("file", "out/last.pt"), ("renamed", "out/last.pt"), ("folders", "out/ckpt-20/rank0.pt")]
    {
        // Without the flag, nothing keeps a file that the script has replaced.
        let flag = if style == "folders" { "" } else { "--checkpoint-dir out" };
        let job = or_skip!(saving(Job::new(1), style)).options("--max-restarts 4").options(flag);
        job.write("AFTER-0", &format!("{}; {KILL}", cut(path)));
        job.write("AFTER-2", &format!("{}; {KILL}", cut(path)));
        let said = ["step 20 is truncated or corrupt, and the job falls back to step 10", "resumed at 10."];
        job.agent(0).ends(1, &[&said[..], &["fallen back once already"]].concat());
    }

    let job = or_skip!(saving(Job::new(1), "file")).options("--max-restarts 2");
    job.write("AFTER-0", KILL);
    job.write("START-1", "model.bias = None");
    assert!(!job.agent(0).ends(0, &["Unexpected key", "resumed at 20."]).contains("corrupt"));

    // Those of an earlier run, of which no record is left.
    let job = or_skip!(saving(Job::new(1), "folders")).options("--checkpoint-dir out --max-restarts 1");
    job.agent(0).ends(0, &[]);
    let spoil = |step| job.write(&format!("out/ckpt-{step}/rank0.pt"), "not a pickle");
    spoil(30);
    job.agent(0).ends(0, &["falls back to step 20", "resumed at 20."]);
    [20, 30]
        .into_iter()
        .for_each(|step| std::fs::remove_dir_all(job.path(&format!("out/ckpt-{step}"))).unwrap());
    spoil(10);
    assert!(!job.agent(0).ends(1, &[]).contains("resumed at"));
    assert!(job.path("out/ckpt-10").exists());
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn ranks_that_resume_from_different_steps_end_the_job_and_nothing_is_moved() {
    let job = or_skip!(saving(Job::new(2), "file"));
    job.write("AFTER-0", KILL);
    let agents = [0, 1].map(|machine| crate::checkpoint_copies::on_disk(&job, machine, machine));
    for mut agent in agents {
        agent.ends(2, &["rank 0 from step 20, and rank 1 from step 0", "or in --checkpoint-dir"]);
    }
    assert_eq!(files(&job, "disk-0/out"), ["last.pt"]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_script_that_does_not_resume_is_warned_of() {
    let job = or_skip!(saving(Job::new(1), "forgetful"));
    job.write("AFTER-0", KILL);
    job.agent(0)
        .ends(0, &["began again at step 0, after it had reached step 25", "its checkpoint of step 20"]);
}

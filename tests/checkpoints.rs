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

/// A plain loop of 30 steps with Adam. `resume()` gives the step to go on from, and `save()` comes every 10.
fn plain(job: Job, python: &str, functions: &str) -> Result<Job, String> {
    Ok(job.with_python(python)?.python(&format!(
        "import glob, os, shutil, sys, time, torch, torch.distributed as dist
dist.init_process_group('gloo')
rank, attempt = dist.get_rank(), int(os.environ['PACELINE_ATTEMPT'])
model = torch.nn.Linear(300, 4)
optimizer = torch.optim.Adam(model.parameters())
os.makedirs('out', exist_ok=True)
def gate(name):
    print('waiting at', name, flush=True)
    while not os.path.exists(name): time.sleep(0.02)
class Trap:
    def __init__(self, act): self.act = act
    def __reduce__(self):
        if (attempt, step) == (0, 20): self.act()
        return int, ()
def die(): os.kill(os.getpid(), 9)
def after_step(): pass
{functions}
step = resume()
print(f'resumed at {{step}}.')
parallel = torch.nn.parallel.DistributedDataParallel(model)
while step < 30:
    parallel(torch.ones(300)).square().sum().backward()
    optimizer.step()
    step += 1
    if step % 10 == 0: save()
    after_step()
dist.barrier()"
    )))
}

const ONE_FILE: &str = "
def save():
    if rank == 0: torch.save({'step': step, 'optimizer': optimizer.state_dict()}, 'out/last.pt')
def resume():
    if not os.path.exists('out/last.pt'): return 0
    state = torch.load('out/last.pt')
    optimizer.load_state_dict(state['optimizer'])
    return state['step']";

/// `path(part, step)` names the files of a save by rank 0, and the second of them runs `trouble()` in step 20.
const TWO_FILES: &str = "
def save():
    for part in ['model', 'optimizer'] if rank == 0 else []:
        os.makedirs(os.path.dirname(path(part, step)), exist_ok=True)
        trap = Trap(trouble) if part == 'optimizer' else 0
        torch.save({'step': step, 'state': globals()[part].state_dict(), 'trap': trap}, path(part, step))
def resume():
    found = sorted(glob.glob(path('model', '*')))
    if not found: return 0
    weights = torch.load(found[-1])
    model.load_state_dict(weights['state'])
    optimizer.load_state_dict(torch.load(path('optimizer', weights['step']))['state'])
    return weights['step']";

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_only_pod_that_saves_may_die_in_the_midst_of_it() {
    for (path, code) in [("out/step-{step}/{part}.pt", 0), ("out/{part}-{step}.pt", 0), ("out/{part}.pt", 2)]
    {
        let functions =
            format!("{TWO_FILES}\npath, trouble = lambda part, step: f'{path}', lambda: gate('never')");
        let job = or_skip!(plain(Job::new(2), "dgl", &functions)).options("--max-restarts 1");
        let [mut leader, mut other] = job.agents();
        leader.wait_for("waiting at never");
        leader.signal(SIGKILL);
        leader.ends(137, &[]);
        let saying: &[&str] = match code {
            0 => &["does not count as a restart", "resumed at 10."],
            _ => &["out/model.pt of step 20 with ", "out/optimizer.pt from before"],
        };
        job.agent(0).ends(code, saying);
        other.ends(code, &[]);
        // The draft tells the next run of the mixed pair.
        let ours = Vec::from_iter(files(&job, "out").into_iter().filter(|it| it.contains(".paceline")));
        assert_eq!(ours.len(), usize::from(code == 2), "{ours:?}");
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn the_next_run_does_not_train_on_from_a_mixed_pair() {
    let functions = format!("{TWO_FILES}\npath, trouble = lambda part, step: f'out/{{part}}.pt', die");
    let job = or_skip!(plain(Job::new(1), "dgl", &functions)).options("--max-restarts 0");
    job.agent(0).ends(1, &["killed by SIGKILL"]);
    job.agent(0).ends(2, &["out/model.pt of step 20 with ", "out/optimizer.pt from before"]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_missing_file_that_is_no_part_of_a_save_moves_nothing() {
    for (first, missing) in [(0, "out/best.pt"), (29, "out/test.csv")] {
        let functions = format!(
            "{ONE_FILE}\nload = resume\ndef after_step():\n    if step == 30: open('{missing}')
def resume():\n    return open('{missing}') if load() else {first}"
        );
        let job = or_skip!(plain(Job::new(1), "dgl", &functions)).options("--max-restarts 1");
        assert!(!job.agent(0).ends(1, &[missing]).contains("set aside"));
        assert_eq!(files(&job, "out"), ["last.pt"]);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_stop_waits_for_the_rest_of_a_pair() {
    let functions = format!(
        "{TWO_FILES}\npath, trouble = lambda part, step: f'out/{{part}}.pt', lambda: None
state_dict = model.state_dict
model.state_dict = lambda: {{**state_dict(), **({{'trap': Trap(lambda: gate('go'))}} if (attempt, step) == (0, 20) else {{}})}}
model.load_state_dict = lambda state: torch.nn.Linear.load_state_dict(model, state, strict=False)"
    );
    let job = or_skip!(plain(Job::new(2), "dgl", &functions)).options("--shutdown-grace 10m");
    let [mut leader, mut other] = job.agents();
    leader.wait_for("waiting at go");
    other.signal(SIGTERM);
    leader.wait_for("a save is under way, so the stop waits for it");
    job.open("go");
    other.ends(143, &[]);
    job.agent(1).ends(0, &["resumed at 20."]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn ranks_do_not_train_on_from_their_own_files_of_two_saves() {
    let functions = "
def save():
    if (rank, attempt, step) == (1, 0, 20): gate('saved'), die()
    torch.save({'step': step, 'optimizer': optimizer.state_dict()}, f'out/rank-{rank}.pt')
    if step == 20: open('saved', 'w').close()
def resume():
    if not attempt: return 0
    state = torch.load(f'out/rank-{rank}.pt')
    optimizer.load_state_dict(state['optimizer'])
    return state['step']";
    let job = or_skip!(plain(Job::new(2), "dgl", functions));
    job.agents::<2>()
        .iter_mut()
        .for_each(|it| drop(it.ends(2, &["rank 0 from step 20, and rank 1 from step 10"])));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn ranks_that_only_seem_to_resume_apart_train_on() {
    let crash = "\ndef after_step():\n    if (attempt, step, rank) == (0, 25, 1): die()";
    let reads_best = "
load_last, save_last = resume, save
def save():
    save_last()
    if (rank, step) == (0, 10): torch.save({'step': step}, 'out/best.pt')
def resume():
    step = load_last()
    if step and rank == 0: torch.load('out/best.pt')
    return step";
    let loads_for_all = "
def resume():
    step = torch.tensor(torch.load('out/last.pt')['step'] if attempt and rank == 0 else 0)
    dist.all_reduce(step)
    return int(step)";
    for more in [reads_best, loads_for_all] {
        let job = or_skip!(plain(Job::new(2), "dgl", &[ONE_FILE, crash, more].concat()));
        job.agents::<2>()
            .iter_mut()
            .for_each(|it| assert!(!it.ends(0, &["resumed at 20."]).contains("a copy is kept")));
    }
    let uneven = "
def resume():
    if os.path.exists(f'out/{rank}.pt'): optimizer.load_state_dict(torch.load(f'out/{rank}.pt'))
    joined = torch.nn.parallel.DistributedDataParallel(model)
    with joined.join():
        for _ in range(5 + rank):
            joined(torch.ones(300)).square().sum().backward()
            optimizer.step()
    torch.save(optimizer.state_dict(), f'out/{rank}.pt')
    return 30";
    let job = or_skip!(plain(Job::new(2), "dgl", uneven));
    (0..2).for_each(|_| job.agents::<2>().iter_mut().for_each(|it| drop(it.ends(0, &[]))));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_later_file_outlives_a_script_that_begins_again() {
    let functions = format!(
        "{ONE_FILE}\ndef resume(): return 0\ndef after_step():\n    if step == (15 if attempt else 25): sys.exit(1)"
    );
    let job = or_skip!(plain(Job::new(1), "dgl", &functions)).options("--max-restarts 2");
    let log = job.agent(0).ends(1, &["may overwrite ", "out/last.pt of step 20"]);
    let [kept] = *words_after(&log, "a copy is kept as ") else { panic!("{log}") };
    let check = "import sys, torch; assert [torch.load(it)['step'] for it in sys.argv[1:]] == [20, 10]";
    assert!(job.on_host(0, "python3").args(["-c", check, kept, "out/last.pt"]).status().unwrap().success());
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_superseded_attempt_replaces_no_file() {
    let opens = "\ndef save():\n    with open('out/last.pt', 'wb') as file: torch.save({'step': step, 'optimizer': optimizer.state_dict()}, file)";
    let renames = "\ndef save():\n    torch.save({'step': step, 'optimizer': optimizer.state_dict()}, 'next')\n    os.replace('next', 'out/last.pt')";
    let waits = "\ndef after_step():\n    if step == 15 and not os.path.exists('successor'): gate('go')";
    for (style, procs) in [("", 1), (opens, 1), (renames, 1), ("", 2)] {
        let job = or_skip!(plain(Job::new(1), "dgl", &[ONE_FILE, style, waits].concat()));
        let job = job.standalone().options(&format!("--lost-after 2s --procs {procs}"));
        let _coordinator = job.coordinator("");
        let mut old = job.agent(0);
        old.wait_for("[trainer 0] waiting at go");
        let trainer = old.pid_of("trainer", 0);
        old.signal(SIGSTOP);
        job.open("successor");
        job.agent(0).ends(0, &["resumed at 10."]);
        let last = std::fs::read(job.path("out/last.pt")).unwrap();
        let switches =
            || std::fs::read_to_string(format!("/proc/{trainer}/task/{trainer}/status")).unwrap_or_default();
        job.open("go");
        // Its main thread then sleeps for good, where the gate woke it 50 times a second.
        until("the old trainer is still at work", || {
            let before = switches();
            std::thread::sleep(std::time::Duration::from_millis(300));
            before == switches()
        });
        assert!(is_running(&trainer.to_string()), "{style} {procs}");
        assert!(std::fs::read(job.path("out/last.pt")).unwrap() == last, "{style} {procs}");
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn an_outage_of_the_coordinator_holds_up_no_save_even_if_all_ranks_write_one_file() {
    let functions = format!(
        "{ONE_FILE}\ndef save(): torch.save(step, 'out/last.pt'), torch.save(step, f'out/ckpt-{{step}}.pt')
def after_step():\n    if step == 15: gate('go')\n    if step == 30: print('saved all')"
    );
    let job = or_skip!(plain(Job::new(2), "dgl", &functions)).standalone().options("--lost-after 2s");
    let (coordinator, _) = job.coordinator("");
    let mut agents = job.agents::<2>();
    agents.iter_mut().for_each(|it| drop(it.wait_for("waiting at go")));
    coordinator.signal(SIGSTOP);
    agents.iter_mut().for_each(|it| drop(it.status_when(|it| it["coordinator_error"].is_string())));
    job.open("go");
    agents.iter_mut().for_each(|it| drop(it.wait_for("saved all")));
    coordinator.signal(SIGCONT);
    agents.iter_mut().for_each(|it| assert!(!it.ends(0, &[]).contains("attempt 1")));
}

#[test]
#[ignore = "needs Accelerate: run `make test`"]
fn accelerates_state_is_whole_or_gone_whichever_rank_is_killed() {
    for (folder, victim) in [("out/step-{step}", 0), ("out/step-{step}", 1), ("out/last", 0)] {
        let functions = format!(
            "import accelerate
accelerator = accelerate.Accelerator(cpu=True)
accelerator._models.append(model), accelerator._optimizers.append(optimizer)
write = torch.serialization._save
def write_and_die(*arguments):
    if (attempt, step, rank) == (0, 20, {victim}): die()
    write(*arguments)
torch.serialization._save = write_and_die
def save(): accelerator.save_state(f'{folder}')
def resume():
    found = sorted(glob.glob('out/*'))
    if found: accelerator.load_state(found[-1], map_location='cpu')
    return int(optimizer.state[model.bias]['step']) if found else 0"
        );
        let job = or_skip!(plain(Job::new(2), "older", &functions)).options("--max-restarts 1");
        for mut agent in job.agents::<2>() {
            assert!(!agent.ends(0, &["resumed at 10."]).contains("attempt 2"));
        }
        assert!(files(&job, "out").iter().all(|it| !it.contains(".paceline")), "{:?}", files(&job, "out"));
    }
}

#[test]
#[ignore = "needs PyTorch and namespaces: run `make test`"]
fn a_job_that_fits_its_disk_has_room_and_a_script_that_dies_in_a_save_keeps_the_last() {
    let grows = "import torch
torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()
for size in 100, 200, 200, 200: torch.save(torch.ones(size * 1024), 'out/last.pt')
torch.save(1, 'out/small.pt')
torch.save(lambda: 2, 'out/small.pt')";
    let job = or_skip!(Job::isolated(1).and_then(|job| job.with_python("dgl")))
        .options("--max-restarts 0")
        .python(grows);
    let check = "python3 -c 'import torch; print(\"left\", len(torch.load(\"out/last.pt\")), torch.load(\"out/small.pt\"))'";
    job.wrapped_agent(
        0,
        &format!("mkdir out && mount -t tmpfs -o size=1m none out && {{ \"$@\"; {check}; }}"),
    )
    .ends(0, &["Can't pickle", "left 204800 1"]);
}

//! The guard, for loops that save and resume in their own ways.

use crate::checkpoints::{files, stop_during_a_save};
use crate::harness::*;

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

/// The kernel dates files by a clock that ticks every few milliseconds.
const SLOW_STEPS: &str = "\ndef after_step(): time.sleep(0.005)";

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
#[ignore = "needs PyTorch: run `make test-long`"]
fn or_between_two_of_its_files() {
    let opens = "\nwrite = torch.save\ndef save_opened(state, path):\n    with open(path, 'wb') as file: write(state, file)\ntorch.save = save_opened";
    let between = "\ntrouble = int\nstate_dict = optimizer.state_dict\noptimizer.state_dict = lambda: Trap(lambda: gate('never')).__reduce__() and state_dict()";
    let within = "\ntrouble = lambda: gate('never')";
    for (path, style, code) in [
        ("out/step-{step}/{part}.pt", between, 0),
        ("out/{part}-{step}.pt", between, 0),
        ("out/step-{step}/{part}.pt", &[within, opens].concat(), 0),
        ("out/{part}-{step}.pt", &[within, opens].concat(), 0),
        ("out/{part}.pt", between, 2),
    ] {
        let functions = format!("{TWO_FILES}{SLOW_STEPS}\npath = lambda part, step: f'{path}'{style}");
        let job = or_skip!(plain(Job::new(2), "dgl", &functions)).options("--max-restarts 1");
        let [mut leader, mut other] = job.agents();
        leader.wait_for("waiting at never");
        leader.signal(SIGKILL);
        leader.ends(137, &[]);
        let saying = if code == 0 { "resumed at 10." } else { "out/optimizer.pt from before" };
        job.agent(0).ends(code, &[saying]);
        other.ends(code, &[]);
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_whole_save_is_not_taken_for_a_short_one_by_a_machine_that_did_not_see_it() {
    let job = |path: &str, more: &str| {
        let functions = format!(
            "{TWO_FILES}\npath, trouble, save_pair, load = lambda part, step: f'{path}', int, save, resume
def save():
    save_pair()
    if rank == 0: time.sleep(0.01), torch.save(step, 'out/scheduler.pt')
def after_step():
    time.sleep(0.005)
    if (attempt, step, rank) == (0, 25, 1): die()\n{more}"
        );
        plain(Job::new(2), "dgl", &functions).map(|job| job.options("--max-restarts 2"))
    };
    let three = or_skip!(job("out/{part}.pt", ""));
    three.agents::<2>().iter_mut().for_each(|it| drop(it.ends(0, &["resumed at 20."])));
    let mistaken = or_skip!(job(
        "out/step-{step}/{part}.pt",
        "def resume(): return load() and torch.load('out/step-20/scaler.pt')"
    ));
    mistaken
        .agents::<2>()
        .iter_mut()
        .for_each(|it| assert!(!it.ends(1, &["scaler.pt"]).contains("set aside")));
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_finished_job_whose_last_save_has_no_optimizer_can_be_extended() {
    let functions = format!(
        "{TWO_FILES}{SLOW_STEPS}\npath, trouble = lambda part, step: f'out/{{part}}.pt', int
save_both = save
def save(): save_both() if step < 30 else torch.save({{'step': 25, 'state': model.state_dict()}}, 'out/model.pt')"
    );
    let job = or_skip!(plain(Job::new(1), "dgl", &functions));
    job.agent(0).ends(0, &[]);
    job.agent(0).ends(0, &["resumed at 25."]);
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn a_file_of_the_scripts_own_does_not_get_ahead_of_its_checkpoint() {
    let job = |acts: &str, trouble: &str, reads: &str, restarts: u32| {
        let functions = format!(
            "import pathlib{SLOW_STEPS}
note = pathlib.Path('out/state.json')
def write_note(): note.write_text(str(step))
def write_model(): torch.save({{'model': model.state_dict(), 'step': step, 'trap': Trap({trouble})}}, 'out/last.pt')
def await_copy():
    while step == 20 and not list(note.parent.glob('.paceline/versions/[0-9a-f]*')): time.sleep(0.01)
def save(): {acts}
def resume():
    if not note.exists(): return 0
    state = torch.load('out/last.pt')
    model.load_state_dict(state['model'])
    return {reads}"
        );
        plain(Job::new(1), "dgl", &functions).map(|job| job.options(&format!("--max-restarts {restarts}")))
    };
    let (note_first, from_note) = ("write_note(), write_model()", "int(note.read_text())");
    let both = ["state.json with ", "last.pt from before"];
    let unflagged = or_skip!(job(note_first, "die", from_note, 1));
    (0..2).for_each(|_| drop(unflagged.agent(0).ends(2, &both)));
    for trouble in ["lambda: 1 / 0", "die"] {
        let job = or_skip!(job(&format!("await_copy(), {note_first}"), trouble, from_note, 1));
        job.options("--checkpoint-dir out").agent(0).ends(0, &["out/state.json that this", "resumed at 10."]);
    }
    let rerun = or_skip!(job(note_first, "die", from_note, 0));
    rerun.agent(0).ends(1, &[]);
    rerun.agent(0).ends(2, &both);
    let rerun = or_skip!(job(note_first, "lambda: 1 / 0", from_note, 0));
    rerun.agent(0).ends(1, &["last.pt, which is whole, but older"]);
    assert!(!rerun.agent(0).ends(1, &[]).contains("resumed at"));

    let (history, with_history) =
        ("note.write_text(str([0.5] * step)), write_model()", "note.read_text() and state['step']");
    for (acts, reads) in
        [("write_model(), write_note()", from_note), (note_first, "state['step']"), (history, with_history)]
    {
        let job = or_skip!(job(acts, "die", reads, 1));
        job.agent(0).ends(0, &["resumed at 10."]);
        assert_eq!(files(&job, "out"), ["last.pt", "state.json"]);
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
    stop_during_a_save(&job);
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

//! `--resume-args`, for a script that resumes only when it is told to.

use crate::auto_resume::on_disk;
use crate::harness::*;

/// As timm's: it renames its checkpoint, and saves the weights alone later. Rank 1 fails once.
const SCRIPT: &str = "
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group('gloo')
model = torch.nn.Linear(64, 64)
optimizer, step = torch.optim.Adam(model.parameters()), 0
if sys.argv[1:]:
    saved = torch.load(sys.argv[2])
    optimizer.load_state_dict(saved['optimizer'])
    step = saved['step']
print('begins at', step, 'with', [os.path.basename(it) for it in sys.argv[1:]], flush=True)
os.makedirs('out', exist_ok=True)
for step in range(step + 1, 31):
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    if step % 10 == 0 and dist.get_rank() == 0:
        torch.save({'model': model.state_dict(), 'optimizer': optimizer.state_dict(), 'step': step}, 'out/tmp.pt')
        os.replace('out/tmp.pt', 'out/last one.pt')
    if step == 12 and dist.get_rank() == 0:
        torch.save(model.state_dict(), 'out/best.pt')
    dist.barrier()
    while step == 15 and not os.path.exists('go-on'):
        time.sleep(0.05)
";
const OPTION: &str = "--resume-args '--resume $(CHECKPOINT)'";
const RESUMED: &str = "begins at 10 with ['--resume', 'last one.pt']";

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn every_machine_is_given_the_checkpoint_that_rank_0_saved_and_starts_warm() {
    let job = or_skip!(Job::new(2).with_python("dgl")).python(SCRIPT).options(OPTION).options("--warm auto");
    let mut agents = job.agents::<2>();
    agents[1].wait_for("begins at 0 with []");
    agents[1].status_when(|status| status.to_string().matches("\"parked\"").count() == 2);
    send(agents[0].pid_of("trainer", 1), SIGKILL);
    agents[1].wait_for(RESUMED);
    job.open("go-on");
    for agent in &mut agents {
        assert!(
            !agent
                .ends(0, &[RESUMED, "1 of this machine's 1 rank had an interpreter ready"])
                .contains("cold")
        );
    }
}

#[test]
#[ignore = "needs PyTorch and namespaces: run `make test`"]
fn with_a_folder_it_outlives_rank_0s_disk_and_the_run() {
    let job = or_skip!(Job::isolated(2).and_then(|it| it.with_python("dgl"))).python(SCRIPT);
    let job = job.options(OPTION).options("--checkpoint-dir out").env("PACELINE_TOKEN", "secret");
    let mut agents = [on_disk(&job, 0, "a"), on_disk(&job, 1, "b")];
    until("best.pt is saved", || job.path("a/best.pt").exists());
    agents[0].signal(SIGTERM);
    agents[0].ends(143, &[]);
    agents[0] = on_disk(&job, 0, "c");
    job.open("go-on");
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &[RESUMED])));
    for mut agent in [on_disk(&job, 0, "c"), on_disk(&job, 1, "b")] {
        agent.ends(0, &["begins at 30 with ['--resume', 'last one.pt']"]);
    }
}

#[test]
fn a_folder_with_no_checkpoint_adds_nothing_and_one_from_before_paceline_counts() {
    let job = Job::new(1).command("echo got").options(OPTION).options("--checkpoint-dir out");
    std::fs::create_dir_all(job.path("out/step-20")).unwrap();
    job.write("out/config.yaml", "lr: 1");
    job.agent(0).ends(0, &["] got\n"]);
    job.write("out/step-20/model.pt", "weights");
    job.write("out/step-20/optimizer.pt", "moments");
    job.agent(0).ends(0, &["] got --resume /", "/out/step-20\n"]);
}

#[test]
fn words_that_cannot_reach_the_script_are_refused() {
    Job::new(1)
        .command("sh -c 'python3 train.py'")
        .options(OPTION)
        .agent(0)
        .ends(2, &["the shell would not pass"]);
    Job::new(1).options(r#"--resume-args '"open'"#).agent(0).ends(2, &["with each quote closed"]);
}

//! `agent torchrun`, beside the real torchrun and on its own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use paceline_support::port::Reservation;
use serde_json::Value;

use crate::harness::*;

/// Each is run by both launchers. `NAME=VALUE` words set variables, and `;` separates machines.
const COMMAND_LINES: &[&str] = &[
    "show.py",
    "--standalone --nproc_per_node=2 show.py --rank '${local_rank}' '$local_rank$$' --nnodes 9 -- -m",
    "OMP_NUM_THREADS=3 --nproc-per 2 --nnode 1 --role learner --max-r 2 --monitor_interval 0.5 -- show.py",
    "PET_NPROC_PER_NODE=3 PET_ROLE=a PET_MODULE=1 --role b show x",
    "-m --rdzv_backend c10d --rdzv_endpoint localhost:0 --rdzv_id 'my run' show",
    "--no-python --nproc-per-node cpu python3 show.py '${local_rank}'",
    "--run-path show.py a",
    "CUDA_VISIBLE_DEVICES=4,6 --nproc-per-node 2 --virtual-local-rank --signals-to-handle SIGTERM,SIGUSR1 show.py",
    "--nproc-per-node 3 --log-dir logs -r 0:1,1:3 -t1:2,2:3 --rdzv-id run --master-port 29555 show.py",
    "--nproc-per-node 3 --log_dir=logs --tee 1 --local-ranks-filter 0,2 --log-line-prefix-template '<${rank}/$role_name> ' show.py",
    "--max-restarts 1 show.py fail",
    "--nnodes 2 --master-port 29555 --nproc-per-node 2 show.py ; --nnodes 2 --master_addr 127.0.0.1 --master-port 29555 --node_rank 1 show.py",
    "--nnodes 2:2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29555 --rdzv-id j show.py ; --nnodes 2:2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29555 --rdzv-id j show.py",
    "--nnodes 3 --master-port 29555 --role a --nproc-per-node 2 show.py ; --nnodes 3 --master-port 29555 --node-rank 1 --role b show.py ; --nnodes 3 --master-port 29555 --node-rank 2 --role a show.py",
    "--nproc 2 show.py",
    "--no-such-flag show.py",
    "--no-python -m show",
    "--nproc-per-node gpu show.py",
];

/// docs/torchrun.md lists these. Only ours has the first kind, and the second has other values.
const ONLY_OURS: &[&str] = &[
    "MACHINE_ID",
    "NUM_MACHINES",
    "MASTER_ADDRESS",
    "PYTHONUNBUFFERED",
    "GLOO_SOCKET_IFNAME",
    "PYTHONPATH",
    "PACELINE_ATTEMPT",
    "PACELINE_HEARTBEAT_FILE",
    "PACELINE_RUN_ID",
    "PACELINE_HOOK",
    "PACELINE_HOOK_OWNER",
    "PACELINE_HOOK_SPANS",
    "PACELINE_HOOK_SAVES",
];
const OTHER_VALUES: &[&str] =
    &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE"];
/// The harness's, and what merely importing torch leaves in torchrun's environment.
const INCIDENTAL: &[&str] = &[
    "SCRATCH",
    "HOME",
    "PWD",
    "TMPDIR",
    "PACELINE_TERMINATION_LOG",
    "LC_CTYPE",
    "KMP_",
    "__KMP_",
    "TORCHINDUCTOR_",
];

#[derive(Debug, Default, PartialEq)]
struct Observed {
    exit_codes: Vec<i32>,
    /// By worker and attempt.
    arguments: BTreeMap<String, Value>,
    variables: BTreeSet<String>,
    console: BTreeSet<String>,
    log_files: BTreeSet<(String, String)>,
}

fn observe(job: Job, launcher: &[&str], line: &str) -> Observed {
    job.write("show.py", &std::fs::read_to_string(repository("tests/programs/show_worker.py")).unwrap());
    std::fs::create_dir(job.path("seen")).unwrap();
    let start = |machine: &str| {
        let words = shlex::split(machine).unwrap();
        let (variables, words) = words.split_at(
            words.iter().take_while(|word| word.starts_with(|c: char| c.is_ascii_uppercase())).count(),
        );
        let mut command = job.in_the_network(launcher[0]);
        command
            .env_remove("OMP_NUM_THREADS")
            .env("SEEN", "seen")
            .envs(variables.iter().filter_map(|pair| pair.split_once('=')));
        job.start(command.args(&launcher[1..]).args(words))
    };
    let mut observed = Observed::default();
    for mut machine in line.split(" ; ").map(start).collect::<Vec<_>>() {
        observed.exit_codes.push(machine.exit_code());
        observed.console.extend(
            machine
                .log()
                .lines()
                .filter(|line| line.contains("marker") && !line.contains("  | "))
                .map(String::from),
        );
    }
    for file in std::fs::read_dir(job.path("seen")).unwrap().flatten() {
        let (worker, seen) = (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap());
        let seen: Value = serde_json::from_slice(&seen).unwrap();
        observed.arguments.insert(
            worker.clone(),
            seen[if line.contains("--run-path") { "argv" } else { "arguments" }].clone(),
        );
        for (name, value) in seen["variables"].as_object().unwrap() {
            let is_random = name == "TORCHELASTIC_RUN_ID" && value.as_str().unwrap().len() >= 32;
            let is_extra = launcher[0] == AGENT && ONLY_OURS.contains(&name.as_str());
            if !is_extra && !INCIDENTAL.iter().any(|prefix| name.starts_with(prefix)) {
                let differs = is_random || OTHER_VALUES.contains(&name.as_str());
                observed
                    .variables
                    .insert(format!("{worker} {name}={}", if differs { &Value::Null } else { value }));
            }
        }
    }
    for run in std::fs::read_dir(job.path("logs")).into_iter().flatten().flatten() {
        collect_logs(&run.path(), &run.path(), &mut observed.log_files);
    }
    observed
}

fn collect_logs(root: &Path, folder: &Path, files: &mut BTreeSet<(String, String)>) {
    for path in std::fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path()) {
        match std::fs::read_to_string(&path) {
            Ok(text) => drop(files.insert((path.strip_prefix(root).unwrap().display().to_string(), text))),
            Err(_) => collect_logs(root, &path, files),
        }
    }
}

#[test]
#[ignore = "needs PyTorch: run `make test`"]
fn workers_see_what_they_would_under_the_real_torchrun() {
    let job = || Job::isolated(1)?.with_python("recent");
    let mut workers = 0;
    for line in COMMAND_LINES {
        let (theirs, ours) = (
            observe(or_skip!(job()), &["torchrun"], line),
            observe(or_skip!(job()), &[AGENT, "torchrun"], line),
        );
        assert_eq!(Vec::from_iter(theirs.variables.symmetric_difference(&ours.variables)), [""; 0], "{line}");
        assert_eq!(theirs, ours, "{line}");
        workers += theirs.arguments.len();
    }
    assert!(workers >= 25);
    let manual = std::fs::read_to_string(repository("docs/torchrun.md")).unwrap();
    assert_has(&manual, &[ONLY_OURS, OTHER_VALUES].concat());
}

fn torchrun(job: &Job, line: &str, script: &str) -> Process {
    job.start(job.on_host(0, AGENT).arg("torchrun").args(line.split(' ')).args([
        "--no-python",
        "bash",
        "-c",
        script,
    ]))
}

#[test]
fn under_its_name_it_has_torchruns_exit_codes_and_plain_output() {
    let job = Job::new(1);
    std::os::unix::fs::symlink(AGENT, job.path("torchrun")).unwrap();
    job.write("train.py", "import sys\nsys.stdout.write('10%\\r20%\\r')\nsys.exit(7)\n");
    let run =
        |codes| job.start(job.on_host(0, "./torchrun").arg("train.py").env("PACELINE_EXIT_CODES", codes));
    assert!(!run("").ends(1, &["10%\r20%\r", "exited with code 7"]).contains("attempt 1"));
    run("paceline").ends(7, &[]);

    let mut held = torchrun(&job, "--standalone", "echo up; exec sleep 600");
    held.wait_for("up\n");
    held.signal(SIGTERM);
    held.ends(1, &[]);
}

#[test]
fn on_one_host_ids_are_given_out_and_then_kept_through_the_loss_of_any() {
    let (job, endpoint) = (Job::new(1), Reservation::new().unwrap());
    let line = format!(
        "--nnodes 3 --max-restarts 2 --rdzv-backend c10d --rdzv-endpoint localhost:{}",
        endpoint.port
    );
    let script = "echo id $GROUP_RANK in attempt $PACELINE_ATTEMPT port $MASTER_PORT; [ $PACELINE_ATTEMPT = 2 ] || exec sleep 600";
    let id = |agent: &mut Process, attempt| {
        words_after(&agent.wait_for(&format!(" in attempt {attempt}")), "id ")
            .last()
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    let mut agents = [(); 3].map(|()| torchrun(&job, &line, script));
    let ids = agents.each_mut().map(|agent| id(agent, 0));
    assert_eq!(BTreeSet::from(ids), [0, 1, 2].into());

    for (attempt, lost) in [(1, 1), (2, 0)] {
        let victim = &mut agents[ids.iter().position(|&id| id == lost).unwrap()];
        victim.signal(SIGKILL);
        victim.ends(137, &[]);
        *victim = torchrun(&job, &line, script);
        assert_eq!(agents.each_mut().map(|agent| id(agent, attempt)), ids);
    }
    assert!(agents.iter_mut().all(|agent| !agent.ends(0, &[]).contains(&format!("port {}", endpoint.port))));
}

#[test]
fn is_host_says_who_leads() {
    let (job, endpoint) = (Job::new(1), Reservation::new().unwrap());
    let line = |is_host| {
        format!(
            "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{} --rdzv-conf is_host={is_host}",
            endpoint.port
        )
    };
    let mut guest = torchrun(&job, &line(0), "echo id $GROUP_RANK");
    guest.wait_for("waiting for the leader");
    torchrun(&job, &line(1), "echo id $GROUP_RANK").ends(0, &["id 0"]);
    guest.ends(0, &["id 1"]);
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn the_usual_slips_under_slurm_are_named_at_once() {
    let job = or_skip!(Job::isolated(2)).env("SLURM_JOB_ID", "7").env("SLURM_JOB_NUM_NODES", "2");
    let start = |node: u16, is_step: bool, options: &str| {
        let mut command = job.on_host(node, AGENT);
        let step = [
            ("SLURM_STEP_NUM_NODES", "2".into()),
            ("SLURM_STEP_NUM_TASKS", "2".into()),
            ("SLURM_NODEID", node.to_string()),
        ];
        command.envs(step.into_iter().filter(|_| is_step));
        job.start(command.args(format!("torchrun --nnodes 2 {options} --no-python true").split(' ')))
    };
    let first_node = format!("--master-addr {}", job.address(0));
    for mut agent in [0, 1].map(|node| start(node, true, &first_node)) {
        agent.ends(1, &["the node rank is 0 on node 1 too"]);
    }
    start(2, true, "--rdzv-backend c10d --rdzv-endpoint localhost")
        .ends(1, &["another host on each of the step's 2 nodes"]);
    start(3, false, &first_node).wait_for("put `srun --ntasks-per-node=1` before this command");
}

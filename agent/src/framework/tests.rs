use std::ffi::OsStr;

use super::*;
use crate::config::tests::{mistakes, read};

const DGL: &[(&str, &str)] = &[
    ("DGL_CONF_PATH", "/data/g.json"),
    ("DGL_NUM_TRAINER", "2"),
    ("DGL_NUM_SERVER", "2"),
    ("DGL_NUM_SAMPLER", "2"),
];

/// The plan for machine 1 of 4 in attempt 5, where every machine has as many trainers.
pub(super) fn plan(line: &str, env: &[(&str, &str)]) -> Plan {
    let config = read(line, env).unwrap();
    let trainers = config.framework.needs().trainers;
    let assignment = Assignment {
        attempt: 5,
        slot: 1,
        machines: 4,
        first_rank: trainers,
        world_size: 4 * trainers,
        max_restarts: 3,
        address: [10, 0, 0, 2].into(),
        store: "10.0.0.1:40000".parse().unwrap(),
        roster: (1..=4).map(|host| ([10, 0, 0, host], 30050).into()).collect(),
    };
    let launch =
        Launch { assignment: &assignment, job: "j", interface: Some("eth7"), folder: Path::new("/state") };
    Plan::new(&*config.framework, &config.workload, &launch)
}

/// `expected` is `NAME=VALUE` for what is set, and a bare name for what is not.
#[track_caller]
pub(super) fn assert_variables(process: &ProcessPlan, expected: &str) {
    for word in expected.split_whitespace() {
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        assert_eq!(process.variables.get(name), value, "{name}");
    }
}

fn command(process: &ProcessPlan) -> String {
    process.command.join(OsStr::new(" ")).into_string().unwrap()
}

#[test]
fn torch_trainers_get_torchruns_variables_over_inherited_ones() {
    let plan = plan("--procs 2 -- python train.py", &[("RANK", "9"), ("MASTER_PORT", "tcp://10.0.0.5:7000")]);
    assert_eq!(plan.processes.iter().map(|process| process.rank).collect::<Vec<_>>(), [2, 3]);
    assert_variables(
        &plan.processes[1],
        "RANK=3 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 GROUP_WORLD_SIZE=4 ROLE_NAME=default \
         ROLE_RANK=3 ROLE_WORLD_SIZE=8 MASTER_ADDR=10.0.0.1 MASTER_PORT=40000 TORCHELASTIC_RUN_ID=j \
         TORCHELASTIC_RESTART_COUNT=5 TORCHELASTIC_MAX_RESTARTS=3 TORCHELASTIC_USE_AGENT_STORE=False \
         TORCHELASTIC_ERROR_FILE=/state/error-1.json TORCH_NCCL_ASYNC_ERROR_HANDLING=1 GLOO_SOCKET_IFNAME=eth7 \
         OMP_NUM_THREADS=8 MACHINE_ID=1 NUM_MACHINES=4 MASTER_ADDRESS=10.0.0.1 PACELINE_ATTEMPT=5 \
         PYTHONUNBUFFERED=1 NODE_RANK PET_NNODES",
    );
}

#[test]
fn what_the_user_tuned_is_kept() {
    let env = [DGL, &[("OMP_NUM_THREADS", "24"), ("DGL_GRAPH_FORMAT", "coo"), ("GLOO_SOCKET_IFNAME", "ib0")]]
        .concat();
    let plan = plan("-- python train.py", &env);
    assert_variables(&plan.processes[0], "OMP_NUM_THREADS=24 DGL_GRAPH_FORMAT=coo");
    assert_variables(&plan.processes[3], "OMP_NUM_THREADS=24 GLOO_SOCKET_IFNAME=ib0");
}

#[test]
fn only_a_direct_python_command_is_started_once_for_each_gpu() {
    for (command, expected) in [
        ("python3.11 -u train.py", 4),
        ("/opt/venv/bin/python -m accelerate_my_model", 4),
        ("./deepspeed.py", 4),
        ("bash train.sh", 1),
        ("torchrun train.py", 1),
        ("python -u -m torch.distributed.run train.py", 1),
        ("python -m accelerate.commands.launch train.py", 1),
        ("python /usr/bin/torchrun train.py", 1),
    ] {
        assert_eq!(plan(&format!("-- {command}"), &[]).processes.len(), expected, "{command}");
    }
    assert!(mistakes("--procs 2 -- torchrun train.py", &[]).contains("would multiply"));
}

#[test]
fn a_wrapper_gets_what_a_nested_torchrun_needs() {
    let plan = plan("-- bash train.sh", &[("PET_RDZV_ENDPOINT", "elsewhere")]);
    let expected = "NODE_RANK=1 PET_NNODES=4 PET_NODE_RANK=1 PET_MASTER_ADDR=10.0.0.1 PET_MASTER_PORT=40000 PET_MAX_RESTARTS=0";
    assert_variables(&plan.processes[0], expected);
    assert_eq!(plan.processes[0].variables.0["PET_RDZV_ENDPOINT"], None);
}

#[test]
fn the_legacy_local_rank_comes_before_the_scripts_own_arguments() {
    for (line, expected) in [
        ("--legacy-launch -- python train.py --lr 1", "python train.py --local-rank=1 --lr 1"),
        (
            "--legacy-launch underscore -- python -u -W ignore t.py x",
            "python -u -W ignore t.py --local_rank=1 x",
        ),
        ("--legacy-launch=dash -- python -um pkg.train x", "python -um pkg.train --local-rank=1 x"),
        ("--legacy-launch -- python -Xdev -mtrain x", "python -Xdev -mtrain --local-rank=1 x"),
        ("--legacy-launch -- bash train.sh x", "bash train.sh x --local-rank=1"),
    ] {
        assert_eq!(command(&plan(&format!("--procs 2 {line}"), &[]).processes[1]), expected);
    }
}

#[test]
fn dgl_gets_what_the_forum_script_made_by_hand() {
    let plan = plan("-- python3 train_dist.py --ip_config '$(DGL_IP_CONFIG)'", DGL);
    let lines = "10.0.0.1 30050\n10.0.0.2 30050\n10.0.0.3 30050\n10.0.0.4 30050\n";
    assert_eq!(plan.files, [("/state/ip_config.txt".into(), lines.into())]);
    let roles: Vec<_> = plan.processes.iter().map(|process| (process.role.name(), process.rank)).collect();
    assert_eq!(roles, [("server", 2), ("server", 3), ("trainer", 2), ("trainer", 3)]);
    for process in &plan.processes {
        assert_eq!(command(process), "python3 train_dist.py --ip_config /state/ip_config.txt");
        assert_variables(
            process,
            "DGL_DIST_MODE=distributed DGL_NUM_CLIENT=24 DGL_NUM_SERVER=2 DGL_NUM_SAMPLER=2 DGL_GRAPH_FORMAT=csc \
             DGL_CONF_PATH=/data/g.json MACHINE_ID=1 NUM_MACHINES=4 MASTER_ADDRESS=10.0.0.1",
        );
    }
    assert_variables(&plan.processes[1], "DGL_ROLE=server DGL_SERVER_ID=3 OMP_NUM_THREADS=1 RANK");
    assert_variables(
        &plan.processes[3],
        "DGL_ROLE=client DGL_GROUP_ID=0 DGL_SERVER_ID OMP_NUM_THREADS=4 RANK=3",
    );
}

#[test]
fn dgl_servers_can_have_a_command_of_their_own() {
    let plan = plan(
        "--workdir /w --part-config g.json --server-command 'serve $(DGL_SERVER_ID)' -- python t.py",
        &[],
    );
    assert_eq!(plan.processes.iter().map(command).collect::<Vec<_>>(), ["/bin/sh -c serve 1", "python t.py"]);
    assert_variables(&plan.processes[0], "DGL_CONF_PATH=/w/g.json");
    assert!(mistakes("--servers 2 -- python t.py", &[]).contains("set --part-config or DGL_CONF_PATH"));
}

#[test]
fn only_generated_names_are_replaced_and_only_once() {
    let mut variables = Variables::default();
    variables.set("A", "$(B)").set("B", "b");
    let pieces = [
        ("$(A)", "$(B)"),
        ("$(B)", "b"),
        ("$(HOME)", "$(HOME)"),
        ("$(", "$("),
        ("$", "$"),
        ("é", "é"),
        ("$(B ", "$(B "),
    ];
    let mut rng = fastrand::Rng::with_seed(11);
    for _ in 0..2000 {
        let (text, expected): (String, String) =
            (0..rng.usize(..6)).filter_map(|_| rng.choice(pieces)).unzip();
        assert_eq!(variables.expand(text.as_ref()), *expected);
    }
}

use std::ffi::OsStr;
use std::path::Path;

use paceline_model::Assignment;

use super::*;
use crate::config::Config;
use crate::tests::{CHIEF, PS, WORKERS, host, mistakes, read, read_on, tf_config};

const DGL: &[(&str, &str)] = &[
    ("DGL_CONF_PATH", "/data/g.json"),
    ("DGL_NUM_TRAINER", "2"),
    ("DGL_NUM_SERVER", "2"),
    ("DGL_NUM_SAMPLER", "2"),
];

/// The plan for machine 1 of 4 in attempt 5, where every machine has as many trainers.
fn plan(line: &str, env: &[(&str, &str)]) -> Plan {
    plan_of(&read(&format!("--machines 4 --machine-id 1 --leader a {line}"), env).unwrap(), None)
}

/// Machine N is at 10.0.0.N+1.
pub(crate) fn plan_of(config: &Config, tpu: Option<&crate::tpu_api::Node>) -> Plan {
    let (slot, machines) = (config.identity.machine.unwrap_or(0), config.identity.size.most);
    let trainers = config.needs.trainers;
    let assignment = Assignment {
        resume_path: None,
        attempt: 5,
        slot,
        machines,
        first_rank: slot * trainers,
        world_size: machines * trainers,
        role_first_rank: slot * trainers,
        role_size: machines * trainers,
        max_restarts: 3,
        address: [10, 0, 0, slot as u8 + 1].into(),
        store: "10.0.0.1:40000".parse().unwrap(),
        roster: (1..=machines as u8).map(|host| ([10, 0, 0, host], 30050).into()).collect(),
    };
    let launch = Launch {
        assignment: &assignment,
        job: "j",
        interface: Some("eth7"),
        stage_dir: Path::new("/staged"),
        folder: Path::new("/state"),
        graph: None,
        tpu,
    };
    config.plan(&launch)
}

/// `expected` is `NAME=VALUE` for what is set, and a bare name for what is not.
#[track_caller]
pub(crate) fn assert_variables(process: &ProcessPlan, expected: &str) {
    for word in expected.split_whitespace() {
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        assert_eq!(process.variables.get(name), value, "{name}");
    }
}

pub(crate) fn command(process: &ProcessPlan) -> String {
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
    assert_variables(&plan.processes[0], "DGL_GRAPH_FORMAT=coo");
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

#[test]
fn the_platform_gives_the_trainers_only_for_a_direct_python_command() {
    let env =
        [("PET_NNODES", "4"), ("PET_NODE_RANK", "1"), ("PET_MASTER_ADDR", "a"), ("PET_NPROC_PER_NODE", "2")];
    let trainers = |line| read(line, &env).unwrap().needs.trainers;
    assert_eq!(
        ["-- python t.py", "--procs 3 -- python t.py", "-- bash t.sh", "-- torchrun t.py"].map(trainers),
        [2, 3, 1, 1]
    );
}

#[test]
fn gpus_that_are_missing_fail_the_checks_and_idle_ones_are_a_warning() {
    let needs = |gpus, line, env: &[_]| {
        let host =
            crate::host::Host { gpus: crate::host::Gpus { visible: gpus, ..Default::default() }, ..host() };
        let needs = read_on(host, line, env).unwrap().needs;
        (needs.problems.concat(), needs.warnings.concat())
    };
    assert!(needs(0, "--procs gpu -- python t.py", &[]).0.contains("this container has none"));
    assert!(
        needs(0, "--framework jax -- python t.py", &[("CUDA_VISIBLE_DEVICES", "0,1")])
            .0
            .contains("has no such GPU")
    );
    assert!(
        needs(4, "--procs 2 -- python t.py", &[])
            .1
            .contains("4 GPUs and runs 2 trainers, so some GPUs will probably sit unused")
    );
    for (gpus, line, list) in [
        (0, "-- python t.py", "-1"),
        (4, "-- python t.py", "0,1,2,3"),
        (4, "--procs 1 -- bash t.sh", "0,1,2,3"),
    ] {
        assert_eq!(needs(gpus, line, &[("CUDA_VISIBLE_DEVICES", list)]), Default::default(), "{line}");
    }
}

#[test]
fn an_agent_inside_one_of_several_ranks_is_refused() {
    assert!(
        mistakes("-- python t.py", &[("LOCAL_RANK", "1"), ("LOCAL_WORLD_SIZE", "8")])
            .contains("would multiply them")
    );
}

#[test]
fn a_tfjob_keeps_its_tf_config_and_what_never_returns_is_a_service() {
    let all = format!(r#"{CHIEF}, {WORKERS}, {PS}, "evaluator": ["j-evaluator-0.ns.svc:2222"]"#);
    for (cluster, task, expected) in [
        (&all, "chief", (0, 6, Role::Trainer)),
        (&all, "worker", (1, 6, Role::Service("worker"))),
        (&all, "ps", (3, 6, Role::Service("ps"))),
        (&all, "evaluator", (5, 6, Role::Service("evaluator"))),
        (&format!("{WORKERS}, {PS}"), "worker", (0, 4, Role::Trainer)),
    ] {
        let config = read("-- python t.py", &[("TF_CONFIG", &tf_config(cluster, task, "0"))]).unwrap();
        let [process] = &plan_of(&config, None).processes[..] else { panic!() };
        assert_eq!(
            (config.identity.machine.unwrap(), config.identity.size.most, process.role),
            expected,
            "{task}"
        );
        assert_eq!(config.needs.trainers, u32::from(process.role == Role::Trainer));
        assert_variables(process, "TF_CONFIG RANK");
    }
}

#[test]
fn elsewhere_tf_config_is_generated() {
    let at = |hosts: &[u8]| hosts.iter().map(|host| format!("10.0.0.{host}:30050")).collect::<Vec<_>>();
    for (line, cluster, kind, index, role) in [
        (
            "--framework tensorflow",
            serde_json::json!({"worker": at(&[1, 2, 3, 4])}),
            "worker",
            1,
            Role::Trainer,
        ),
        (
            "--ps 1",
            serde_json::json!({"chief": at(&[1]), "worker": at(&[2, 3]), "ps": at(&[4])}),
            "worker",
            0,
            Role::Service("worker"),
        ),
        (
            "--ps 3",
            serde_json::json!({"worker": at(&[1]), "ps": at(&[2, 3, 4])}),
            "ps",
            0,
            Role::Service("ps"),
        ),
    ] {
        let process = plan(&format!("{line} -- python t.py"), &[]).processes.remove(0);
        let config: serde_json::Value =
            serde_json::from_str(process.variables.get("TF_CONFIG").unwrap()).unwrap();
        assert_eq!(
            (config, process.role),
            (serde_json::json!({"cluster": cluster, "task": {"type": kind, "index": index}}), role)
        );
    }
    assert!(mistakes("--ps 1 -- python t.py", &[]).contains("leaves none of the 1 machines"));
    assert!(
        mistakes("--framework tensorflow --procs 2 -- python t.py", &[])
            .contains("one process on each machine")
    );
}

#[test]
fn jax_gets_its_place_and_all_of_its_gpus() {
    let expected = "JAX_COORDINATOR_ADDRESS=10.0.0.1:40000 JAX_NUM_PROCESSES=4 JAX_PROCESS_ID=1 SLURM_NTASKS=4 SLURM_PROCID=1 \
                    JAX_LOCAL_DEVICE_IDS=0,1,2,3 RANK";
    assert_variables(&plan("--framework jax -- python t.py", &[]).processes[0], expected);
    let one_for_each = plan("--framework jax --procs auto -- python t.py", &[]);
    assert_variables(
        &one_for_each.processes[3],
        "JAX_NUM_PROCESSES=16 JAX_PROCESS_ID=7 SLURM_LOCALID=3 JAX_LOCAL_DEVICE_IDS",
    );
}

#[test]
fn a_tf_config_that_tensorflow_would_misread_is_corrected_or_refused() {
    let under_tensorflow = |text: &str| {
        read("--framework tensorflow --machines 2 --machine-id 1 --leader a -- t", &[("TF_CONFIG", text)])
    };
    let plain = tf_config(WORKERS, "worker", "1");
    for typed in [
        format!("\u{feff}{plain}"),
        tf_config(WORKERS, "Worker", "\"1\"").replace("cluster", "Cluster").replace("\"worker", "\"WORKER"),
    ] {
        let process = plan_of(&under_tensorflow(&typed).unwrap(), None).processes.remove(0);
        let json = |text| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(json(process.variables.get("TF_CONFIG").unwrap()), json(&plain));
    }
    assert!(
        under_tensorflow(&tf_config(r#""worker": {"1": "a:1"}"#, "worker", "1"))
            .err()
            .unwrap()
            .contains("sparse form")
    );
}

#[test]
fn an_evaluator_that_the_cluster_does_not_list_runs_to_its_end() {
    let config =
        read("--framework tensorflow -- t", &[("TF_CONFIG", &tf_config(WORKERS, "evaluator", "0"))]).unwrap();
    assert_eq!(plan_of(&config, None).processes[0].role, Role::Trainer);
}

#[test]
fn another_frameworks_flag_is_never_dropped() {
    for flags in
        ["--framework torch --tpu-type v4-8", "--framework jax --ps 1", "--framework torch --servers 2"]
    {
        assert!(
            mistakes(&format!("{flags} -- t"), &[]).contains("has no meaning under the framework"),
            "{flags}"
        );
    }
}

#[test]
fn dgls_servers_have_one_thread_unless_asked() {
    let env = [DGL, &[("OMP_NUM_THREADS", "8")]].concat();
    for (flag, threads) in [("", 1), ("--server-threads 3", 3)] {
        assert_variables(
            &plan(&format!("{flag} -- python t.py"), &env).processes[0],
            &format!("OMP_NUM_THREADS={threads}"),
        );
    }
}

#[test]
fn idle_gpus_and_variables_that_the_set_up_loses_are_warned_of() {
    let warnings = |line| read(line, &[]).unwrap().needs.warnings.concat();
    assert!(warnings("-- sh -c 'python t.py'").contains("has 4 GPUs and runs the command once"));
    assert!(warnings("--setup 'cd /; conda activate x' -- python t.py").contains("`conda activate x` sets"));
    assert!(!warnings("--setup 'export KEY=secret' -- python t.py").contains("secret"));
    for line in
        ["--procs 1 -- ./run.sh", "-- sh -c 'torchrun t.py'", "--setup 'pip install .' -- python t.py"]
    {
        assert_eq!(warnings(line), "", "{line}");
    }
}

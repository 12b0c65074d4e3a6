use super::slurm::first_node;
use crate::config::Config;
use crate::framework::tests::{assert_variables, plan_of};
use crate::host::Host;
use crate::identity::Meeting;
use crate::tests::{WORKERS, host, read_on, tf_config};

/// `name` may have a cluster's domain, and `env` is words of `NAME=VALUE`.
fn read(name: &str, env: &str, flags: &str) -> Result<Config, String> {
    let (name, domain) =
        name.split_once('.').map_or((name, None), |(name, domain)| (name, Some(domain.into())));
    let env: Vec<_> = env.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
    read_on(Host { name: name.into(), domain, ..host() }, &format!("{flags} -- python t.py"), &env)
}

const IN_KUBERNETES: &str = "KUBERNETES_SERVICE_HOST=10.96.0.1";
const PYTORCH_JOB: &str =
    "MASTER_ADDR=j-master-0 MASTER_PORT=23456 PET_MASTER_ADDR=j-master-0 RANK=2 PET_NODE_RANK=2";
const SLURM: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_STEP_NODELIST=n[08-10,12],x SLURM_STEP_NUM_NODES=5";

#[test]
fn each_platform_gives_the_job_its_size_this_machine_and_the_leader() {
    for (name, env, flags, expected) in [
        (
            "j-worker-1",
            &*format!("{PYTORCH_JOB} PET_NNODES=3 WORLD_SIZE=24"),
            "",
            "PyTorchJob j 2/3 j-master-0:29410",
        ),
        ("j-worker-1", "MASTER_ADDR=j-master-0 RANK=2 WORLD_SIZE=3", "", "PyTorchJob j 2/3 j-master-0:29410"),
        (
            "j-worker-1",
            "PET_NNODES=2:2 PET_RDZV_ENDPOINT=j-worker-0:23456",
            "",
            "PyTorchJob j 1/2 j-worker-0:29410",
        ),
        (
            "j-worker-1",
            "MASTER_ADDR=j-master-0 RANK=2 WORLD_SIZE=3 LOCAL_RANK=0",
            "",
            "PyTorchJob j 2/3 j-master-0:29410",
        ),
        (
            "exp-1-3.p.ns.svc",
            "JOB_COMPLETION_INDEX=3",
            "--machines 4 --slices 2",
            "Indexed Job exp-1 3/4 exp-1-0.p.ns.svc:29410",
        ),
        (
            "j-w-1-1.j.ns.svc",
            "JOB_COMPLETION_INDEX=1 TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES=a,b,",
            "--machines 4 --slices 2",
            "JobSet j-w 3/4 j-w-0-0.j.ns.svc:29410",
        ),
        (
            "j-ps-0",
            "VC_PS_HOSTS=j-ps-0.j VC_WORKER_HOSTS=j-worker-0.j,j-worker-1.j",
            "",
            "Volcano j 2/3 j-worker-0.j:29410",
        ),
        (
            "node",
            "VC_TASK_INDEX=1 VC_WORKER_HOSTS=j-worker-0.j,j-worker-1.j",
            "",
            "Volcano j 1/2 j-worker-0.j:29410",
        ),
        ("j-worker-1", "PET_NNODES=1:4", "--machines 4", "PyTorchJob j 1/4 j-worker-0:29410"),
        (
            "j-node-0-1.j.ns.svc",
            "PET_NODE_RANK=1 PET_NNODES=2 PET_MASTER_ADDR=j-node-0-0.j JOB_COMPLETION_INDEX=1",
            "",
            "TrainJob j 1/2 j-node-0-0.j:29410",
        ),
        (
            "j-node-0-1",
            "JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=2 JAX_COORDINATOR_ADDRESS=j-node-0-0.j:29500",
            "",
            "TrainJob j 1/2 j-node-0-0.j:29410",
        ),
        (
            "j-2.peers.ns.svc",
            "JOB_COMPLETION_INDEX=2",
            "--machines 3",
            "Indexed Job j 2/3 j-0.peers.ns.svc:29410",
        ),
        (
            "run-7-2.peers.ns.svc",
            "JOB_COMPLETION_INDEX=2",
            "--machines 3",
            "Indexed Job run-7 2/3 run-7-0.peers.ns.svc:29410",
        ),
        (
            "j-w-0-1.j.ns.svc",
            "JOB_COMPLETION_INDEX=1",
            "--machines 4",
            "JobSet j-w 1/4 j-w-0-0.j.ns.svc:29410",
        ),
        (
            "j-w-1-1.j.ns.svc",
            "JOB_COMPLETION_INDEX=1",
            "--machines 4 --child-jobs 2",
            "JobSet j-w 3/4 j-w-0-0.j.ns.svc:29410",
        ),
        (
            "j-w-1-1.j.ns.svc",
            "JOB_COMPLETION_INDEX=1",
            "--machines 4 --slices 2",
            "JobSet j-w 3/4 j-w-0-0.j.ns.svc:29410",
        ),
        (
            "j-w-1-1.j.ns.svc",
            "JOB_COMPLETION_INDEX=1",
            "--machines 2 --child-jobs 1",
            "JobSet j-w-1 1/2 j-w-1-0.j.ns.svc:29410",
        ),
        (
            "j-3-1.j.ns.svc",
            "LWS_WORKER_INDEX=1 LWS_GROUP_SIZE=2 LWS_LEADER_ADDRESS=j-3.j.ns",
            "",
            "LeaderWorkerSet j-3 1/2 j-3.j.ns:29410",
        ),
        ("j-1.peers.ns.svc", IN_KUBERNETES, "--machines 2", "StatefulSet j 1/2 j-0.peers.ns.svc:29410"),
        (
            "j-aux-1.j.ns.svc",
            "VC_TASK_INDEX=1 VC_AUX_HOSTS=j-aux-0.j,j-aux-1.j VC_MASTER_HOSTS=j-master-0.j",
            "",
            "Volcano j 2/3 j-master-0.j:29410",
        ),
        ("n09", &*format!("{SLURM} SLURM_NTASKS=5 SLURM_PROCID=1"), "", "Slurm slurm-7.1 1/5 n08:21050"),
        (
            "n09",
            &*format!("{SLURM} SLURM_STEP_NUM_TASKS=5 SLURM_PROCID=1 PMI_RANK=1 PMI_SIZE=5"),
            "",
            "Slurm slurm-7.1 1/5 n08:21050",
        ),
        ("b", "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=2 MASTER_ADDR=a", "", "MPI default 3/4 a:29410"),
        (
            "b",
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=9 OMPI_MCA_orte_hnp_uri=8.0;tcp://10.0.0.1,10.1.0.1:40000",
            "",
            "MPI mpi-57 1/2 10.0.0.1:21057",
        ),
        (
            "j-worker-1",
            "COORDINATOR_ADDRESS=j-worker-0 COORDINATOR_PORT=6666 NUM_PROCESSES=2 PROCESS_ID=1",
            "",
            "JAXJob j 1/2 j-worker-0:29410",
        ),
        (
            "j-1.svc.ns.svc",
            "JOB_COMPLETION_INDEX=1 TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES=j-0.svc,j-1.svc",
            "",
            "TPU slice j 1/2 j-0.svc:29410",
        ),
        (
            "j-s-1-0.j.ns.svc",
            "TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=a,b MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=1 MEGASCALE_COORDINATOR_ADDRESS=j-s-0-0.j:8080",
            "",
            "TPU slice j-s 2/4 j-s-0-0.j:29410",
        ),
    ] {
        let identity =
            read(name, env, flags).unwrap_or_else(|mistake| panic!("{expected}: {mistake}")).identity;
        let Meeting::Leader(leader) = &identity.meeting else { panic!("{identity:?}") };
        let platform = identity.provenance.trim_start_matches("platform ").split(':').next().unwrap();
        assert_eq!(
            format!(
                "{platform} {} {}/{} {leader}",
                identity.job,
                identity.machine.unwrap(),
                identity.size.most
            ),
            expected
        );
    }
}

#[test]
fn the_first_line_says_where_each_value_came_from() {
    let identity =
        read("j-2.peers.ns.svc", "JOB_COMPLETION_INDEX=2 PACELINE_MACHINES=3", "").unwrap().identity;
    let expected = "platform Indexed Job: job j (the host name), machine 2 (JOB_COMPLETION_INDEX), size 3 (PACELINE_MACHINES), \
                    leader j-0.peers.ns.svc:29410 (the host name)";
    assert_eq!(identity.provenance, expected);
}

#[test]
fn one_of_many_never_runs_alone_and_is_shown_what_is_missing() {
    for (name, env, flags, expected) in [
        (
            "j-0",
            "JOB_COMPLETION_INDEX=0",
            "",
            "- name: PACELINE_MACHINES\n      value: \"4\"  # spec.completions",
        ),
        (
            "j-0",
            "JOB_COMPLETION_INDEX=0",
            "--machines 2",
            "publishNotReadyAddresses: true\n      selector: {job-name: j}",
        ),
        ("j-w-0-0.j.ns.svc", "JOB_COMPLETION_INDEX=0", "", "replicas times completions"),
        ("j-w-1-0.j.ns.svc", "JOB_COMPLETION_INDEX=0", "--machines 4", "- name: PACELINE_CHILD_JOBS"),
        ("j-0.peers.ns.svc", IN_KUBERNETES, "", "podManagementPolicy: Parallel"),
        ("j-1", IN_KUBERNETES, "--machines 2", "spec.serviceName"),
        ("j-worker-0", "VC_TASK_INDEX=0", "", "svc: [\"--publish-not-ready-addresses\"]"),
        ("n1", "SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2", "", "srun --ntasks-per-node=1"),
        ("j-worker-0", "PET_NNODES=4:1", "", "PET_NNODES is \"4:1\": in MIN:MAX the smaller"),
        ("node", "PET_NNODES=4 PET_RDZV_ENDPOINT=j-worker-0:23456", "", "set --machine-id"),
        ("node", "TPU_WORKER_ID=3", "", "the slice's hosts"),
        ("a", "PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2", "", "have mpirun pass MASTER_ADDR"),
        ("j-0", "JOB_COMPLETION_INDEX=first", "", "JOB_COMPLETION_INDEX is \"first\""),
    ] {
        let mistake = read(name, env, flags).err().unwrap_or_else(|| panic!("{env} runs"));
        assert!(mistake.contains(expected), "{mistake}");
        assert_eq!(read(name, env, "--machines 1").unwrap().identity.meeting, Meeting::Alone);
    }
}

#[test]
fn a_pod_that_is_alone_needs_no_settings() {
    for (name, env) in [
        ("j-worker-0", IN_KUBERNETES),
        ("j-7d9f8-24568", IN_KUBERNETES),
        ("laptop-2", ""),
        ("n1", "SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=1"),
        ("j", "TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=localhost"),
        ("j", "RANK= MASTER_ADDR= TF_CONFIG={}"),
    ] {
        assert_eq!(read(name, env, "").unwrap().identity.meeting, Meeting::Alone, "{name} {env}");
    }
}

#[test]
fn outside_tensorflow_the_evaluator_is_a_job_apart() {
    let cluster = format!(r#"{WORKERS}, "evaluator": ["j-evaluator-0.ns.svc:2222"]"#);
    let identity = |task| {
        read_on(host(), "-- true", &[("TF_CONFIG", &tf_config(&cluster, task, "0"))]).unwrap().identity
    };
    assert_eq!((identity("worker").size.most, identity("evaluator").meeting), (2, Meeting::Alone));
}

#[test]
fn only_controllers_that_rerun_containers_have_the_agent_park() {
    let parks = |name, env, flags| read(name, env, flags).unwrap().stays_after_verdict;
    assert!(parks("j-0.peers.ns.svc", IN_KUBERNETES, "--machines 2"));
    assert!(!parks("j-0.peers.ns.svc", IN_KUBERNETES, "--machines 2 --park=false"));
    assert!(!parks("j-0.peers.ns.svc", "JOB_COMPLETION_INDEX=0", "--machines 2"));
}

#[test]
fn several_slurm_tasks_on_a_node_are_one_rank_each() {
    let trainers = |tasks| {
        read("n08", &format!("{SLURM} SLURM_PROCID=0 SLURM_NTASKS={tasks}"), "").unwrap().needs.trainers
    };
    assert_eq!([5, 20].map(trainers), [4, 1]);
    for (more, list, variables) in [
        ("SLURM_NTASKS=20", None, "LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 GROUP_RANK=2 GROUP_WORLD_SIZE=5"),
        ("SLURM_NTASKS=23 SLURM_STEP_TASKS_PER_NODE=5(x2),4(x2),5", None, "LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"),
        ("SLURM_NTASKS=10 CUDA_VISIBLE_DEVICES=4,5,6,7", Some("6,7"), "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"),
        (
            "SLURM_NTASKS=10 CUDA_VISIBLE_DEVICES=4,5,6,7 SLURM_GPUS_PER_TASK=4",
            Some("4,5,6,7"),
            "LOCAL_RANK=0",
        ),
    ] {
        let env = format!("{SLURM} SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_NODEID=2 {more}");
        let config = read("n10", &env, "").unwrap();
        assert_eq!(config.workload.env.get("CUDA_VISIBLE_DEVICES"), list, "{more}");
        assert_variables(&plan_of(&config, None).processes[0], variables);
    }
}

#[test]
fn the_first_of_a_packed_node_list_is_found_whatever_follows() {
    assert_eq!(first_node("rack[1-2]node[007-015,020]b,other").as_deref(), Ok("rack1node007b"));
    let mut rng = fastrand::Rng::with_seed(13);
    for _ in 0..5000 {
        let tail: String =
            (0..rng.usize(..8)).filter_map(|_| rng.choice(["a", "1", "-", ",", "[", "]", "é"])).collect();
        assert_eq!(first_node(&format!("n[01,05-07],{tail}")).as_deref(), Ok("n01"));
        assert!(first_node(&tail).ok().is_none_or(|name| !name.contains(',')), "{tail}");
    }
}

#[test]
fn a_machines_id_may_be_worked_out_from_a_pods_indexes() {
    for (text, id) in [("7", 7), ("1+2*4+3", 12), ("12 - 10", 2), ("0*8+0", 0)] {
        assert_eq!(super::machine_id(text), Ok(id), "{text}");
    }
    for text in ["", "-1", "1-2", "1+", "$(INDEX)+1", "32768", "9999999999*9999999999*9", "1.5"] {
        assert!(super::machine_id(text).is_err(), "{text}");
    }
}

#[test]
fn a_platforms_count_includes_the_spares_and_may_be_elastic() {
    for (env, flags, expected) in [
        ("PET_NNODES=4", "--spares 1", "3 with 1 spare"),
        ("PET_NNODES=4", "--spares 1 --machines 4", "4 with 1 spare"),
        ("PET_NNODES=2:4", "", "2:4"),
        ("PET_NNODES=4:5", "--spares 2", "3 with 2 spares"),
        ("PET_NNODES=4", "--spares 4", "leaves none to train"),
        ("PET_NNODES=4", "--machines 2 --spares 1", "the machine id is 3"),
        ("PET_NNODES=5:7", "--machines-step 4", "no multiple of it fits the size 5:7"),
        ("PET_NNODES=2:4", "--part-config g.json", "cannot be elastic (2:4), because DGL"),
        ("PET_NNODES=2:4", "--framework jax --tpu slice", "cannot be elastic (2:4), because a TPU"),
        ("PET_NNODES=4", "--ps 1 --spares 1", "no --spares, because with --ps"),
    ] {
        let said =
            read("j-worker-3", env, flags).map_or_else(|why| why, |config| config.identity.size.to_string());
        assert!(said.contains(expected), "{env} {flags}: {said}");
    }
}

use super::*;
use crate::framework::tests::{assert_variables, command, plan_of};
use crate::process::Plan;
use crate::tests::{mistakes, read};
use crate::tpu_api::{LookupError, interpret};

const POD: &str = "grpc://10.8.0.2:8470,grpc://10.8.0.3";

fn plan(machine: u32, machines: u32, flags: &str, env: &[(&str, &str)]) -> Plan {
    let identity = format!("--machines {machines} --machine-id {machine} --leader a");
    plan_of(&read(&format!("{identity} {flags} -- fairseq-train --tpu"), env).unwrap(), None)
}

#[test]
fn one_tpu_node_is_found_in_any_of_the_usual_places() {
    for (flags, env) in [
        ("", ("TPU_IP_ADDRESS", "10.8.0.2")),
        ("", ("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", " grpc://10.8.0.2:8470\n")),
        ("", ("TPU_NAME", "grpc://10.8.0.2:8470")),
        ("--tpu 10.8.0.2", ("TPU_IP_ADDRESS", "10.9.9.9")),
    ] {
        let plan = plan(0, 1, flags, &[env, ("RANK", "0")]);
        let [trainer] = &plan.processes[..] else { panic!() };
        assert_variables(
            trainer,
            "XRT_TPU_CONFIG=tpu_worker;0;10.8.0.2:8470 PJRT_DEVICE XRT_SHARD_ORDINAL TORCHELASTIC_RUN_ID MASTER_ADDR",
        );
        assert_eq!(trainer.variables.0["RANK"], None);
    }
}

#[test]
fn in_a_pod_only_the_first_host_has_the_list() {
    let host =
        |machine| plan(machine, 2, "", &[("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", POD)]).processes.remove(0);
    assert_variables(
        &host(0),
        "XRT_TPU_CONFIG=c_tpu_worker;0;10.8.0.2:8470|c_tpu_worker;1;10.8.0.3:8470 XRT_LOCAL_WORKER=c_tpu_worker:0",
    );
    assert_variables(
        &host(1),
        "XRT_TPU_CONFIG XRT_LOCAL_WORKER=c_tpu_worker:1 XRT_MESH_SERVICE_ADDRESS=10.0.0.1:8477 XRT_SHARD_WORLD_SIZE=2 \
         XRT_SHARD_ORDINAL=1 TPU_NUM_DEVICES=8 XLA_EMIT_STEPLOG=1 XRT_HOST_ORDINAL TPUVM_MODE",
    );
}

#[test]
fn tpu_vms_under_xrt_serve_themselves() {
    let alone = plan(0, 1, "--tpu local", &[]);
    assert_variables(&alone.processes[0], "XRT_TPU_CONFIG=localservice;0;localhost:51011 TPUVM_MODE");
    let pod = plan(0, 2, "--tpu local --tpu-type v4-16", &[]);
    assert_eq!(command(&pod.processes[0]), "python3 -m torch_xla.core.xrt_run_server --port 51011");
    assert_variables(
        &pod.processes[1],
        "XRT_TPU_CONFIG=c_localservice;0;10.0.0.1:51011|c_localservice;1;10.0.0.2:51011 XRT_LOCAL_WORKER=c_localservice:0 \
         TPU_NUM_DEVICES=4 TPUVM_MODE=1 CLOUD_TPU_TASK_ID=0 TPU_CHIPS_PER_HOST_BOUNDS=2,2,1 TPU_HOST_BOUNDS=1,1,2 \
         TPU_MESH_CONTROLLER_ADDRESS=10.0.0.1:8476 TPU_MESH_CONTROLLER_PORT=8476",
    );
    assert_variables(&plan(3, 4, "--tpu local", &[]).processes[1], "TPU_HOST_BOUNDS=2,2,1 TPU_NUM_DEVICES=8");
}

#[test]
fn slices_are_the_same_under_each_framework() {
    for framework in ["xla", "jax", "tensorflow"] {
        assert_variables(
            &plan(3, 4, &format!("--framework {framework} --slices 2 --tpu-type v4-16"), &[]).processes[0],
            "PJRT_DEVICE=TPU TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES=10.0.0.3,10.0.0.4 MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=1 \
             MEGASCALE_COORDINATOR_ADDRESS=10.0.0.1 XRT_TPU_CONFIG SLURM_JOB_ID",
        );
    }
}

#[test]
fn what_gke_or_the_user_has_set_is_kept() {
    let gke = [
        ("TPU_WORKER_ID", "0"),
        ("TPU_WORKER_HOSTNAMES", "j-0.s,j-1.s"),
        ("TPU_NAME", "a-group"),
        ("TPU_ACCELERATOR_TYPE", "v9-1"),
    ];
    assert_variables(
        &plan(1, 2, "", &gke).processes[0],
        "TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=j-0.s,j-1.s MEGASCALE_NUM_SLICES",
    );
    assert!(read("--machines 2 --machine-id 1 --leader a -- t", &gke).unwrap().needs.tpu.is_none());
    let own = plan(0, 1, "", &[("XRT_TPU_CONFIG", "mine;0;a:1"), ("TPU_IP_ADDRESS", "10.8.0.2")]);
    assert_variables(&own.processes[0], "XRT_TPU_CONFIG PJRT_DEVICE");
}

#[test]
fn a_host_count_that_does_not_fit_is_refused() {
    for (flags, env, expected) in [
        ("--tpu-type v3-32", ("A", ""), "v3-32 (--tpu-type) has 4 TPU host(s), but the job has 3"),
        ("", ("TPU_ACCELERATOR_TYPE", "v5litepod-8"), "has 1 or 2 TPU host(s)"),
        ("", ("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", POD), "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS lists 2 TPU host(s)"),
        ("--slices 2", ("A", ""), "3 machines do not make 2 equal slices"),
        ("--tpu local", ("A", ""), "XRT knows no pod"),
        ("--tpu [fd00::1]:8470", ("A", ""), "XRT takes no IPv6"),
        ("--tpu-type v3-7", ("A", ""), "expected a TPU type"),
    ] {
        let mistake = mistakes(&format!("--machines 3 --machine-id 0 {flags} -- t"), &[env]);
        assert!(mistake.contains(expected), "{mistake}");
    }
    for (kind, hosts) in [
        ("v2-8", 1),
        ("preemptible-v3-8", 1),
        ("v4-32", 4),
        ("v5p-128", 16),
        ("v6e-1", 1),
        ("v5litepod-16", 4),
    ] {
        assert_eq!(Kind::parse(kind).unwrap().hosts(), [hosts]);
    }
}

#[test]
fn a_named_tpu_vm_is_a_slice_in_the_apis_order() {
    let body = br#"{"state": "READY", "apiVersion": "V2", "networkEndpoints": [{"ipAddress": "10.0.0.2"}, {"ipAddress": "10.0.0.1"}]}"#;
    let config = read("--machines 2 --machine-id 0 --tpu mine -- t", &[]).unwrap();
    let plan = plan_of(&config, Some(&interpret(200, body).unwrap()));
    assert_variables(
        &plan.processes[0],
        "TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES=10.0.0.2,10.0.0.1 XRT_TPU_CONFIG",
    );
}

#[test]
fn the_apis_answers_are_told_apart() {
    let answer = |status, body: &str| interpret(status, body.as_bytes());
    let version_1 = answer(200, r#"{"state": "READY", "ipAddress": "10.8.0.2", "port": "8471"}"#).unwrap();
    assert_eq!(version_1.endpoints[0].to_string(), "10.8.0.2:8471");
    assert!(matches!(
        answer(200, r#"{"state": "READY", "health": "UNHEALTHY_MAINTENANCE"}"#),
        Err(LookupError::NotReady(_))
    ));
    assert!(matches!(answer(200, r#"{"state": "A_STATE_TO_COME"}"#), Err(LookupError::NotReady(_))));
    assert!(matches!(answer(200, r#"{"state": "TERMINATED"}"#), Err(LookupError::Gone(_))));
    assert!(matches!(answer(200, "<html>"), Err(LookupError::NoAnswer(_))));
    assert!(matches!(answer(400, ""), Err(LookupError::Refused(..))));
}

#[test]
fn one_tensorflow_process_may_drive_every_worker_of_a_node() {
    let env = [("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "grpc://10.0.0.2:8470,grpc://10.0.0.3:8470")];
    assert!(crate::tests::read("--framework tensorflow -- python t.py", &env).is_ok());
    assert!(crate::tests::mistakes("-- python t.py", &env).contains("lists 2 TPU host(s)"));
}

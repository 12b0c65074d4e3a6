use std::ffi::OsString;
use std::time::Duration;

use super::arguments::substitute;
use super::*;
use crate::config::{Config, Mode};
use crate::framework::tests::{assert_variables, plan_of};
use crate::identity::Meeting;
use crate::settings::{Env, Reader};
use crate::tests::host;

fn read(line: &str, env: &[(&str, &str)]) -> Result<Config, String> {
    let (words, env): (Vec<OsString>, Env) =
        (line.split(' ').map(Into::into).collect(), env.iter().copied().collect());
    let translation = translate(&Arguments::parse(&words, &env)?, &env, &host(), "python".into(), "unique")?;
    Reader::read(&Default::default(), &env, |reader| {
        Config::read(reader, host(), Mode::Torchrun(translation.into()))
    })
}

#[test]
fn the_defaults_are_torchruns_until_a_variable_of_ours_says_otherwise() {
    let timing = |line, env| {
        let config = read(line, env).unwrap();
        (config.policy.max_restarts, config.policy.join_timeout.as_secs(), config.shutdown_grace.as_secs())
    };
    let ours =
        [("PACELINE_MAX_RESTARTS", "5"), ("PACELINE_JOIN_TIMEOUT", "1m"), ("PACELINE_HANG_TIMEOUT", "1m")];
    assert_eq!(timing("t.py", &[]), (0, 900, 30));
    assert_eq!(timing("t.py", &ours), (5, 60, 30));
    assert_eq!(
        timing("--max_restarts=2 --rdzv-conf join_timeout=9 --shutdown-timeout 4 t.py", &ours),
        (2, 9, 4)
    );
    assert_eq!(
        read("t.py", &ours).unwrap().policy.hang_timeout,
        paceline_model::HangTimeout::After(Duration::from_secs(60))
    );
}

#[test]
fn the_coordinator_is_at_torchruns_endpoint() {
    let meeting = |line| {
        let identity =
            read(&format!("--nnodes 2 {line} t.py"), &[("TF_CONFIG", "not ours to read")]).unwrap().identity;
        let Meeting::Leader(leader) = identity.meeting else { panic!("{identity:?}") };
        (identity.machine, leader.to_string())
    };
    assert_eq!(meeting("--node-rank 1 --master-addr a"), (Some(1), "a:29500".into()));
    assert_eq!(
        meeting("--node-rank 1 --master-addr a --master-port 1 --rdzv-endpoint b:2"),
        (Some(1), "b:2".into())
    );
    assert_eq!(
        meeting("--node-rank 1 --rdzv-backend c10d --rdzv-endpoint [fd00::1]"),
        (None, "[fd00::1]:29400".into())
    );
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for flags in [
        "--numa-binding node",
        "--logs-specs mine",
        "--event-log-handler console",
        "--duplicate-stdout-filters loss",
        "--duplicate-stderr-filters loss",
        "--exit-barrier-timeout 9",
        "--print-completion bash",
        "--rdzv-backend etcd",
        "--rdzv-conf store_type=file",
        "--signals-to-handle SIGTERM,SIGALRM",
        "--start-method fork --run-path",
        "--rdzv-conf join_timeout=0",
        "--rdzv-conf keep_alive_interval=0",
        "--master-port abc",
        "--nnodes 4:1",
        "--nproc-per-node xpu",
        "--standalone --nnodes 2",
    ] {
        let mistake =
            read(&format!("{flags} t.py"), &[]).err().unwrap_or_else(|| panic!("{flags} was dropped"));
        assert!(mistake.contains(flags.split(' ').next().unwrap()), "{mistake}");
    }
    assert!(read("t.py", &[("PET_RDZV_BACKEND", "etcd")]).err().unwrap().contains("PET_RDZV_BACKEND"));
}

#[test]
fn a_virtual_local_rank_sees_one_gpu() {
    let config =
        read("--nproc-per-node gpu --virtual-local-rank t.py", &[("CUDA_VISIBLE_DEVICES", "4,5, 6,7")])
            .unwrap();
    assert_variables(&plan_of(&config, None).processes[2], "RANK=2 LOCAL_RANK=0 CUDA_VISIBLE_DEVICES=6");
}

#[test]
fn whatever_follows_the_script_is_the_scripts() {
    let mut rng = fastrand::Rng::with_seed(14);
    let words = ["--nnodes", "2", "-m", "--", "--nproc", "-t3", "-", "--tee=", "é", "-é", "--help"];
    for _ in 0..1000 {
        let tail: Vec<OsString> =
            (0..rng.usize(..5)).filter_map(|_| rng.choice(words)).map(Into::into).collect();
        let line = [vec!["t.py".into()], tail.clone()].concat();
        assert_eq!(Arguments::parse(&line, &Env::default()).unwrap().command, line);
        assert!(
            Arguments::parse(&tail, &Env::default())
                .ok()
                .is_none_or(|parsed| tail.ends_with(&parsed.command))
        );
    }
}

#[test]
fn templates_are_pythons() {
    assert_eq!(substitute("${r}-$r.$rr $$r ${x} ${r $", &[("r", "1")]), "1-1.$rr $r ${x} ${r $");
}

#[test]
fn our_variables_give_the_identity_that_the_command_line_leaves_out() {
    let ours = [("PACELINE_MACHINES", "4"), ("PACELINE_MACHINE_ID", "1+2"), ("PACELINE_LEADER", "first")];
    let place = |line| {
        let identity = read(line, &ours).unwrap().identity;
        let leader =
            if let Meeting::Leader(leader) = identity.meeting { leader.to_string() } else { "".into() };
        (identity.size.most, identity.machine, leader)
    };
    assert_eq!(place("t.py"), (4, Some(3), "first:29410".into()));
    assert_eq!(place("--rdzv-backend c10d t.py"), (4, Some(3), "first:29410".into()));
    assert_eq!(place("--nnodes 2 --node-rank 1 --master-addr a t.py"), (2, Some(1), "a:29500".into()));
    assert_eq!(place("--standalone t.py"), (1, Some(0), "".into()));
}

#[test]
fn an_elastic_size_and_its_last_call_are_taken_and_an_operators_count_includes_the_spares() {
    let config =
        read("--nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint a --rdzv-conf last_call_timeout=9 t.py", &[])
            .unwrap();
    assert_eq!((config.identity.size.to_string(), config.policy.last_call.as_secs()), ("2:4".into(), 9));
    let size = |line, more| read(line, &[("PACELINE_SPARES", "1"), more]).unwrap().identity.size.to_string();
    assert_eq!(size("--nnodes 4 t.py", ("", "")), "4 with 1 spare");
    assert_eq!(size("t.py", ("PET_NNODES", "4")), "3 with 1 spare");
}

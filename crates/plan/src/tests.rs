use std::time::Duration;

use nix::sys::signal::Signal;
use paceline_model::Policy;

use crate::address::HostPort;
use crate::config::{Config, Mode, exit_codes};
use crate::host::Host;
use crate::identity::Meeting;
use crate::settings::Reader;
use crate::usage;

/// A host with 16 CPUs and 4 GPUs.
pub(crate) fn host() -> Host {
    Host { cpus: 16, gpus: crate::host::Gpus { visible: 4, ..Default::default() }, ..Host::default() }
}

/// Reads `agent run LINE`.
pub(crate) fn read(line: &str, env: &[(&str, &str)]) -> Result<Config, String> {
    read_on(host(), line, env)
}

pub(crate) fn read_on(host: Host, line: &str, env: &[(&str, &str)]) -> Result<Config, String> {
    let flags = usage::run_command()
        .try_get_matches_from(shlex::split(line).unwrap())
        .map_err(|error| error.to_string())?;
    let env = env.iter().copied().collect();
    Reader::read(&flags, &env, |reader| {
        Config::read(reader, host, Mode::Run(usage::training_command(&flags)))
    })
}

pub(crate) fn mistakes(line: &str, env: &[(&str, &str)]) -> String {
    read(line, env).err().unwrap()
}

pub(crate) fn tf_config(cluster: &str, task: &str, index: &str) -> String {
    format!(
        r#"{{"cluster": {{{cluster}}}, "task": {{"type": "{task}", "index": {index}}}, "environment": "cloud"}}"#
    )
}

pub(crate) const WORKERS: &str = r#""worker": ["j-worker-0.ns.svc:2222", "j-worker-1.ns.svc:2222"]"#;
pub(crate) const PS: &str = r#""ps": ["j-ps-0.ns.svc:2222", "j-ps-1.ns.svc:2222"]"#;
pub(crate) const CHIEF: &str = r#""chief": ["j-chief-0.ns.svc:2222"]"#;

#[test]
fn a_sparse_tf_config_is_made_whole_from_the_cluster_that_inject_wrote() {
    let sparse = tf_config(r#""worker": {"1": "j-worker-1.ns.svc:2222"}, "ps": null"#, "worker", "1");
    let env = [("TF_CONFIG", &*sparse), (crate::TF_CLUSTER, &format!("{{{WORKERS}}}"))].into_iter().collect();
    let env = crate::with_whole_tf_config(env);
    let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert_eq!(json(env.get("TF_CONFIG").unwrap()), json(&tf_config(WORKERS, "worker", "1")));
    assert_eq!(env.get(crate::TF_CLUSTER), None);
}

fn leader(host: &str) -> Meeting {
    Meeting::Leader(HostPort { host: host.into(), port: 29410 })
}

#[test]
fn with_no_settings_it_is_one_machine_with_the_designs_defaults() {
    let config = read("-- true", &[]).unwrap();
    assert_eq!(
        (config.identity.size.most, &config.identity.meeting, config.framework_name),
        (1, &Meeting::Alone, "torch")
    );
    let Policy { max_restarts, refill_after, join_timeout, hang_timeout, startup_timeout, .. } =
        config.policy;
    assert_eq!(
        (max_restarts, hang_timeout, config.stop_signal),
        (3, paceline_model::HangTimeout::Off, Signal::SIGTERM)
    );
    let durations = [
        refill_after,
        join_timeout,
        startup_timeout,
        config.lost_after,
        config.disconnected_timeout,
        config.restart_grace,
        config.shutdown_grace,
    ];
    assert_eq!(durations, [3600, 3600, 900, 10, 900, 10, 25].map(Duration::from_secs));
}

#[test]
fn a_tfjob_gives_the_identity() {
    let host = Meeting::Host("[::]:29410".parse().unwrap());
    for (cluster, task, index, expected) in [
        (PS.to_owned(), "ps", "0", (2, 0, host.clone())),
        (PS.to_owned(), "ps", "1", (2, 1, leader("j-ps-0.ns.svc"))),
        (WORKERS.to_owned(), "worker", "1", (2, 1, leader("j-worker-0.ns.svc"))),
        (format!("{WORKERS}, {CHIEF}"), "chief", "0", (3, 0, host)),
        (format!("{WORKERS}, {CHIEF}"), "worker", "0", (3, 1, leader("j-chief-0.ns.svc"))),
        (format!("{PS}, {WORKERS}, {CHIEF}"), "ps", "1", (5, 4, leader("j-chief-0.ns.svc"))),
        (WORKERS.replacen("worker", "Worker", 1), "WORKER", "\"1\"", (2, 1, leader("j-worker-0.ns.svc"))),
    ] {
        let text = format!("\u{feff}{}\r\n", tf_config(&cluster, task, index));
        let identity = read("-- true", &[("TF_CONFIG", &text)]).unwrap().identity;
        assert_eq!((identity.size.most, identity.machine.unwrap(), identity.meeting), expected, "{text}");
        assert!(identity.job == "j" && identity.provenance.starts_with("platform TFJob: job j (TF_CONFIG)"));
    }
}

#[test]
fn on_a_shared_coordinator_the_namespace_is_part_of_the_name() {
    let text = tf_config(WORKERS, "worker", "1");
    assert_eq!(read("--coordinator c -- true", &[("TF_CONFIG", &text)]).unwrap().identity.job, "ns/j");
}

#[test]
fn a_tf_config_that_cannot_be_used_says_why() {
    for (text, expected) in [
        ("{".into(), "TF_CONFIG is not JSON"),
        (tf_config(WORKERS, "worker", "2"), "this is worker 2, but its cluster lists 2"),
        (tf_config(WORKERS, "worker", "-1"), "not a whole number"),
        (tf_config(WORKERS, "boss", "0"), "the type \"boss\""),
        (tf_config(r#""worker": {"1": "j-worker-1:2222"}"#, "worker", "1"), "sparse form"),
        (format!(r#"{{"cluster": {{{WORKERS}}}}}"#), "has no \"task\""),
    ] {
        let error = mistakes("-- true", &[("TF_CONFIG", &text)]);
        assert!(error.contains(expected), "{error}");
        assert!(read("--machines 2 --machine-id 1 --leader a -- true", &[("TF_CONFIG", &text)]).is_ok());
    }
}

#[test]
fn a_damaged_tf_config_is_an_error_or_a_machine_of_the_job() {
    let mut rng = fastrand::Rng::with_seed(9);
    let whole = tf_config(&format!("{PS}, {WORKERS}, {CHIEF}"), "ps", "1");
    for _ in 0..1000 {
        let mut text = whole.clone();
        let at = rng.usize(..text.len());
        text.replace_range(
            at..(at + rng.usize(..30)).min(text.len()),
            rng.choice(["", "\"", "9", "[]", "{}", ","]).unwrap(),
        );
        if let Ok(Config { identity, .. }) = read("-- true", &[("TF_CONFIG", &text)]) {
            assert!(identity.machine < Some(identity.size.most), "{text}");
        }
    }
}

#[test]
fn a_flag_beats_its_variable_which_beats_the_platform() {
    let text = tf_config(WORKERS, "worker", "1");
    let env = [
        ("TF_CONFIG", &*text),
        ("PACELINE_JOB", " padded\n"),
        ("PACELINE_MACHINES", "4"),
        ("PACELINE_LEADER", ""),
    ];
    let identity = read("--machines 3 -- true", &env).unwrap().identity;
    assert_eq!(
        (&*identity.job, identity.size.most, identity.meeting),
        ("padded", 3, leader("j-worker-0.ns.svc"))
    );
}

#[test]
fn all_mistakes_are_reported_together_with_their_sources() {
    let error = mistakes(
        "--lost-after 10 --procs 0 --stop-signal KILL --log-size 1 -- true",
        &[("PACELINE_MAX_RESTARTS", "-1")],
    );
    for expected in [
        "--lost-after is \"10\"",
        "--procs is \"0\"",
        "--stop-signal",
        "PACELINE_MAX_RESTARTS is \"-1\"",
        "--log-size is \"1\"",
    ] {
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn half_an_identity_names_the_missing_setting() {
    for (line, expected) in [
        ("--machines 2", "set --machine-id"),
        ("--machine-id 1 --leader a", "set --machines"),
        ("--machines 2 --machine-id 1", "set --leader"),
        ("--machines 2 --machine-id 2 --leader a", "ids start at 0"),
        ("--coordinator c", "set --job"),
        ("--advertise pod.ns.svc", "expected an IP address"),
    ] {
        let error = mistakes(&format!("{line} -- true"), &[]);
        assert!(error.contains(expected), "{line}: {error}");
    }
}

#[test]
fn service_links_are_ignored_and_our_settings_are_not_inherited() {
    let env = [
        ("PACELINE_COORDINATOR_PORT", "tcp://10.0.0.5:7000"),
        ("PACELINE_TOKEN", "secret"),
        ("PACELINE_PROCS", "2"),
    ];
    let inherited = read("-- true", &env).unwrap().workload.env;
    assert_eq!(inherited, env.into_iter().take(1).collect());
    assert!(usage::all_options().all(|setting| !setting.variable().ends_with("_PORT")));
}

#[test]
fn exit_codes_are_read_back_as_they_were_written() {
    let mut rng = fastrand::Rng::with_seed(10);
    for _ in 0..500 {
        let ranges: Vec<_> =
            (0..rng.usize(1..4)).map(|_| rng.u8(1..=250)).map(|first| first..=first + first % 5).collect();
        let text = ranges
            .iter()
            .map(|range| format!("{}-{}", range.start(), range.end()))
            .collect::<Vec<_>>()
            .join(", ");
        assert_eq!(exit_codes(&text), Ok(ranges.into_iter().flatten().collect()));
    }
    assert_eq!(exit_codes("3,64-65"), Ok([3, 64, 65].into()));
    assert!(["0", "256", "5-3", "a", "1-"].iter().all(|text| exit_codes(text).is_err()));
}

#[test]
fn the_manual_has_every_option_with_its_default() {
    let manual = include_str!("../../../docs/settings.md");
    for setting in usage::all_options() {
        let start = format!("| `--{}", setting.name);
        let is_its_row =
            |row: &&str| row.strip_prefix(&start).is_some_and(|rest| rest.starts_with([' ', '`']));
        let row = manual
            .lines()
            .find(is_its_row)
            .unwrap_or_else(|| panic!("--{} is not in docs/settings.md", setting.name));
        assert!(row.contains(setting.default), "{row}");
    }
}

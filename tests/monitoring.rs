//! The metrics, with the real Prometheus, and the files of images/monitoring.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use paceline_support::port::Reservation;
use serde_json::Value;

use crate::checkpoints::saving;
use crate::harness::*;
use crate::health::with_nvidia_smi;

fn monitoring_file(name: &str) -> String {
    std::fs::read_to_string(repository("images/monitoring").join(name)).unwrap()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("paceline_"))
        .collect()
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&monitoring_file("dashboard.json")).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    targets.map(|target| target["expr"].as_str().unwrap().replace("$job", "test")).collect()
}

#[test]
#[ignore = "needs Prometheus: run `make test`"]
fn prometheus_scrapes_a_job_through_a_restart_and_its_series_leave_with_it() {
    let (prometheus, promtool, port) =
        (or_skip!(tool("prometheus")), or_skip!(tool("promtool")), Reservation::new().unwrap());
    let script = "echo step; [ $RANK$PACELINE_ATTEMPT = 10 ] && gate fail && exit 7; hold";
    let job = with_nvidia_smi(Job::new(2), "echo '0, 90, 100, 200, 0'")
        .standalone()
        .options("--http 127.0.0.1:0 --lost-after 3s")
        .shell(script);
    job.write("scraper", "secret\n");
    let (_coordinator, coordinator_http) = job.coordinator("--metrics-token-file scraper");
    assert_eq!(http(&coordinator_http, "GET", "/metrics").0, 401);
    let mut first = job.agent(0);
    let (targets, address) =
        (format!("'{coordinator_http}', '{}'", first.http_address()), format!("127.0.0.1:{}", port.port));
    job.write(
        "prometheus.yaml",
        &format!("{{global: {{scrape_interval: 500ms}}, scrape_configs: [{{job_name: pods, authorization: {{credentials_file: scraper}}, static_configs: [{{targets: [{targets}]}}]}}]}}"),
    );
    let flags = [
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ];
    let _prometheus = job.start(job.on_host(101, prometheus).args(flags));
    let query = |query: &str| -> Result<Vec<f64>, String> {
        let output = Command::new(&promtool)
            .args(["query", "instant", "-o", "json", &format!("http://{address}"), query])
            .env_clear()
            .output()
            .unwrap();
        let series: Vec<Value> =
            serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr))?;
        Ok(series.iter().map(|series| series["value"][1].as_str().unwrap().parse().unwrap()).collect())
    };
    let expect = |expected: &[(&str, f64)]| {
        for (text, value) in expected {
            eventually(|| {
                query(text)
                    .and_then(|found| (found == [*value]).then_some(()).ok_or(format!("{text} is {found:?}")))
            });
        }
    };

    expect(&[
        ("paceline_job_phase{job_name='test', phase='waiting'}", 1.0),
        ("paceline_job_machines{state='missing'}", 1.0),
        ("paceline_job_machines_joined", 1.0),
        ("paceline_job_goodput_ratio", 0.0),
    ]);
    let second = job.agent(1);
    expect(&[("paceline_job_machines{state='running'}", 2.0), ("paceline_job_restarts_total", 0.0)]);
    job.open("fail");
    expect(&[
        ("paceline_job_attempt", 1.0),
        ("paceline_job_restarts_total", 1.0),
        ("paceline_job_restarts_left", 2.0),
        ("paceline_job_failures_total{kind='exited'}", 1.0),
        ("sum(paceline_job_failures_total)", 1.0),
        ("paceline_job_rendezvous_seconds_count", 2.0),
        ("paceline_job_recovery_seconds_bucket{le='+Inf'}", 1.0),
        ("paceline_job_progress_age_seconds > bool 1", 1.0),
        ("count(paceline_job_time_seconds{activity=~'waiting|running|recovering'} > 0)", 3.0),
        (
            "abs(sum(paceline_job_goodput_ratio) - sum(paceline_job_time_seconds{activity='running'}) / sum(paceline_job_time_seconds)) < bool 0.01",
            1.0,
        ),
        ("paceline_agent_processes{machine='0', role='trainer'}", 1.0),
        ("paceline_agent_gpu_utilization_ratio{gpu='0'}", 0.9),
    ]);
    dashboard_queries().iter().for_each(|text| _ = query(text).unwrap());

    second.signal(SIGKILL);
    expect(&[
        ("paceline_job_machines{state='lost'}", 1.0),
        ("paceline_job_failures_total{kind='lost'}", 1.0),
    ]);
    first.signal(SIGTERM);
    expect(&[("paceline_coordinator_jobs", 0.0), ("absent({job_name='test'})", 1.0)]);
}

#[test]
#[ignore = "needs promtool, cgroups and PyTorch: run `make test`"]
fn promtool_accepts_the_metrics_and_nothing_names_one_that_does_not_exist() {
    let promtool = or_skip!(tool("promtool"));
    let memory = or_skip!(Cgroup::new("memory", "memory.limit_in_bytes", "1G"));
    let quota = or_skip!(Cgroup::new("cpu", "cpu.cfs_quota_us", "100000"));
    let job = with_nvidia_smi(Job::new(1), "echo '0, 90, 100, 200, 0'")
        .options(r"--http 127.0.0.1:0 --progress-pattern '(?<step>\d+)/(?<total>\d+)'")
        .shell("for i in $(seq 9000); do echo $i/9000; sleep 0.1; done");
    let mut leader =
        job.wrapped_agent(0, &format!("{}; {}", memory.wrapper().replace("exec", ":"), quota.wrapper()));
    leader.status_when(|status| status["time_left_seconds"].is_number());
    leader.status_when(|status| {
        status["machines"][0]["gpus"][0].is_object() && status["machines"][0]["cpu_throttled"].is_number()
    });
    // Some metrics are there only once a job has a checkpoint.
    let saving = or_skip!(saving(Job::new(1), "folders")).options("--http 127.0.0.1:0");
    saving.write("AFTER-0", "gate('never')");
    let mut saver = saving.agent(0);
    saver.status_when(|status| status["checkpoint"].is_object());

    // And some only once a standalone coordinator has seen a node fail.
    let shared = Job::new(1).standalone().options("--max-restarts 0").shell("exit 7");
    let (_coordinator, standalone) = shared.coordinator("");
    shared.agent(0).ends(7, &[]);
    until("it has", || http(&standalone, "GET", "/metrics").1.contains("node_suspect{"));

    let scrapes =
        [leader.http_address(), saver.http_address(), standalone].map(|it| http(&it, "GET", "/metrics").1);
    for scrape in &scrapes {
        let mut check =
            Command::new(&promtool).args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
        check.stdin.take().unwrap().write_all(scrape.as_bytes()).unwrap();
        assert!(check.wait().unwrap().success());
    }
    let metrics = scrapes.concat();

    let samples: String = metrics.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect();
    for file in ["dashboard.json", "alerts.yaml"].map(monitoring_file) {
        let named = metric_names(&file);
        assert!(named.len() > 8);
        assert_eq!(Vec::from_iter(named.difference(&metric_names(&samples))), Vec::<&&str>::new());
    }
    let manual = std::fs::read_to_string(repository("docs/metrics.md")).unwrap();
    let families = words_after(&metrics, "# TYPE ");
    assert_eq!(families.iter().find(|name| !manual.contains(&format!("`{name}`"))), None);
}

#[test]
#[ignore = "needs promtool: run `make test`"]
fn each_alert_fires_when_it_should() {
    let cases = repository("tests/programs/alerts_test.yaml");
    let output =
        Command::new(or_skip!(tool("promtool"))).args(["test", "rules"]).arg(&cases).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    let cases = std::fs::read_to_string(cases).unwrap();
    assert_eq!(
        words_after(&monitoring_file("alerts.yaml"), "- alert: ")
            .into_iter()
            .find(|alert| !cases.contains(&format!("- alertname: {alert}\n"))),
        None
    );
}

#[test]
#[ignore = "needs Prometheus: run `make test`"]
fn the_failure_alert_fires_for_a_job_that_fails_between_two_scrapes() {
    let (prometheus, ports) = (or_skip!(tool("prometheus")), [(); 2].map(|()| Reservation::new().unwrap()));
    let [address, target] = [0, 1].map(|index| format!("127.0.0.1:{}", ports[index].port));
    let job = Job::new(2)
        .env("KUBERNETES_SERVICE_HOST", "unused")
        .options("--max-restarts 0 --park=false")
        .shell("exit 7");
    job.write("alerts.yaml", &monitoring_file("alerts.yaml"));
    let scrapes = format!("[{{job_name: pods, static_configs: [{{targets: ['{target}']}}]}}]");
    job.write(
        "prometheus.yaml",
        &format!("{{global: {{scrape_interval: 3s, evaluation_interval: 5s}}, rule_files: [alerts.yaml], scrape_configs: {scrapes}}}"),
    );
    let flags = [
        "--config.file=prometheus.yaml",
        &format!("--web.listen-address={address}"),
        "--storage.tsdb.path=data",
    ];
    let mut prometheus = job.start(job.on_host(101, prometheus).args(flags));
    prometheus.wait_for("ready to receive");
    until("it scrapes", || http(&address, "GET", "/api/v1/targets").1.contains("\"down\""));

    let mut leader = job.agent_with(0, &format!("--http {target}"));
    job.agent(1).ends(7, &[]);
    // As a controller does to the other pods.
    leader.signal(SIGTERM);
    leader.ends(7, &[]);
    until("the alert fires", || http(&address, "GET", "/api/v1/alerts").1.contains("test has failed"));
}

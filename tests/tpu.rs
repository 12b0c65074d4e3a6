//! `--tpu NAME`, against a mock of the Cloud TPU API, the token endpoint and the metadata server.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::http::StatusCode;
use serde_json::json;

use crate::harness::*;

const NODE: &str = "/v2/projects/p/locations/z-a/nodes/mine";
const STATES: [&str; 4] = ["CREATING", "READY", "REPAIRING", "PREEMPTED"];

#[derive(Clone, Copy)]
enum Reply {
    /// With the last byte of the endpoint's address.
    Node(&'static str, u8),
    Error(u16),
    Stall,
    /// The token in hand expires.
    Expire,
}

fn node(state: &str, host: u8) -> String {
    assert!(STATES.contains(&state));
    let endpoints = [json!({"ipAddress": format!("10.8.0.{host}"), "port": 8470})];
    json!({"name": NODE.trim_start_matches("/v2/"), "state": state, "health": "HEALTHY", "acceleratorType": "v3-8", "apiVersion": "V1", "networkEndpoints": endpoints}).to_string()
}

#[derive(Default)]
struct Cloud {
    /// The last one repeats.
    replies: VecDeque<Reply>,
    token: u32,
    paths: Vec<String>,
}

impl Cloud {
    /// `None` is no answer.
    fn answer(&mut self, request: &Request) -> Option<(u16, String)> {
        let (path, header) =
            (request.uri().path(), |name| request.headers().get(name).and_then(|value| value.to_str().ok()));
        self.paths.push(path.into());
        let token = json!({"access_token": format!("token-{}", self.token), "expires_in": 3600}).to_string();
        let error = |code: u16| {
            Some((code, json!({"error": {"code": code, "message": format!("mock says {code}")}}).to_string()))
        };
        match path.strip_prefix("/computeMetadata/v1/") {
            Some(_) if header("metadata-flavor") != Some("Google") => return error(403),
            Some("project/project-id") => return Some((200, "p".into())),
            Some("instance/zone") => return Some((200, "projects/1/zones/z-a".into())),
            Some("instance/service-accounts/default/token") => return Some((200, token)),
            _ if path == "/token" => return Some((200, token)),
            _ if path != NODE => return error(404),
            _ if header("authorization") != Some(&format!("Bearer token-{}", self.token)) => {
                return error(401);
            }
            _ => {}
        }
        match if self.replies.len() > 1 { self.replies.pop_front()? } else { self.replies[0] } {
            Reply::Node(state, host) => Some((200, node(state, host))),
            Reply::Error(code) => error(code),
            Reply::Stall => None,
            Reply::Expire => {
                self.token += 1;
                error(401)
            }
        }
    }
}

/// A job of one machine whose every Google endpoint is the mock's.
fn job(replies: &[Reply], script: &str) -> (Job, Arc<Mutex<Cloud>>) {
    let cloud =
        Arc::new(Mutex::new(Cloud { replies: replies.iter().copied().collect(), ..Cloud::default() }));
    let socket = paceline_support::listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (url, shared) = (format!("http://{}", socket.local_addr().unwrap()), cloud.clone());
    let handle = async move |request: Request| {
        let answer = shared.lock().unwrap().answer(&request);
        let Some((status, body)) = answer else { return std::future::pending().await };
        (StatusCode::from_u16(status).unwrap(), body)
    };
    let serve = async move {
        axum::serve(tokio::net::TcpListener::from_std(socket).unwrap(), axum::Router::new().fallback(handle))
            .await
    };
    std::thread::spawn(|| block_on(serve));
    let options = format!(
        "--tpu mine --tpu-api-url {url}/v2 --google-metadata-url {url} --google-token-url {url}/token"
    );
    (
        Job::new(1)
            .env("PACELINE_NODE", "here")
            .options(&options)
            .shell(&format!("echo config $XRT_TPU_CONFIG; {script}")),
        cloud,
    )
}

#[test]
fn it_waits_for_ready_through_throttling_errors_and_an_expired_token() {
    use Reply::*;
    let (job, _) = job(&[Error(429), Error(503), Expire, Node("CREATING", 0), Node("READY", 2)], "");
    job.agent(0).ends(0, &["answers 429", "the TPU mine is CREATING", "config tpu_worker;0;10.8.0.2:8470"]);
}

#[test]
fn a_stalled_request_is_given_up_and_made_again() {
    let (job, _) = job(&[Reply::Stall, Reply::Node("READY", 2)], "");
    job.agent_with(0, "--tpu-timeout 8s").ends(0, &["the request timed out", "config tpu_worker"]);
}

#[test]
fn what_waiting_cannot_mend_is_named_before_the_start() {
    for (reply, code, words) in [
        (
            Reply::Error(403),
            2,
            "answers 403: mock says 403 (node here)\n  try: give this pod's service account roles/tpu.viewer",
        ),
        (Reply::Error(404), 2, "the TPU mine does not exist"),
        (Reply::Expire, 2, "answers 401"),
        (Reply::Node("PREEMPTED", 0), 2, "the TPU mine is PREEMPTED"),
        (Reply::Error(500), 124, "after 2s, the TPU mine cannot be looked up yet"),
    ] {
        assert!(
            !job(&[reply], "")
                .0
                .agent_with(0, if code == 124 { "--tpu-timeout 2s" } else { "" })
                .ends(code, &[words])
                .contains("] config")
        );
    }
}

#[test]
fn more_machines_than_the_tpu_has_hosts_are_refused() {
    let (job, _) = job(&[Reply::Node("READY", 2)], "");
    for mut agent in [0, 1].map(|machine| job.agent_with(machine, "--machines 2")) {
        agent.ends(2, &["the TPU mine has 1 TPU host(s), but the job has 2"]);
    }
}

#[test]
fn a_preempted_tpu_is_the_cause_of_its_trainers_failure() {
    let (job, _) = job(&[Reply::Node("READY", 2), Reply::Node("PREEMPTED", 2)], "echo Socket closed; exit 1");
    assert!(!job.agent(0).ends(1, &["never retried: the TPU mine is PREEMPTED"]).contains("attempt 1"));
}

#[test]
fn a_repaired_tpu_is_waited_for_and_found_at_its_new_address() {
    use Reply::Node;
    let (job, _) = job(
        &[Node("READY", 2), Node("REPAIRING", 2), Node("REPAIRING", 2), Node("READY", 3)],
        "[ $PACELINE_ATTEMPT = 1 ]",
    );
    job.agent(0)
        .ends(0, &["(restart 1 of 3): the TPU mine is REPAIRING", "config tpu_worker;0;10.8.0.3:8470"]);
}

pub fn with_key(job: Job) -> Result<Job, String> {
    let key = std::process::Command::new(tool("openssl")?)
        .args(["genpkey", "-algorithm", "RSA"])
        .output()
        .unwrap()
        .stdout;
    let key = json!({"private_key": String::from_utf8(key).unwrap(), "client_email": "test@p.invalid", "project_id": "p", "token_uri": "http://127.0.0.1:1"});
    job.write("key.json", &key.to_string());
    Ok(job.env("GOOGLE_APPLICATION_CREDENTIALS", "key.json"))
}

#[test]
#[ignore = "needs openssl: run `make test`"]
fn a_key_file_gets_its_tokens_without_the_metadata_server() {
    let (job, cloud) = job(&[Reply::Expire, Reply::Node("READY", 2)], "");
    let job = or_skip!(with_key(job)).options("--tpu-zone z-a");
    job.agent(0).ends(0, &["config tpu_worker"]);
    assert_eq!(cloud.lock().unwrap().paths, ["/token", NODE, "/token", NODE]);
    job.write("key.json", "{}");
    job.agent(0).ends(2, &["GOOGLE_APPLICATION_CREDENTIALS is not a service account's key"]);
}

#[test]
#[ignore = "needs Google's client library: run `make test`"]
fn the_mock_fits_the_published_discovery_document() {
    let job = or_skip!(Job::new(1).with_python("recent"));
    let help = job.start(job.on_host(0, AGENT).args(["run", "--help"])).ends(0, &[]);
    let default_url = format!("https://tpu.{}", words_after(&help, "https://tpu.")[0].trim_end_matches(']'));
    let check = |replies: &[String]| {
        job.start(
            job.on_host(0, "python3")
                .arg(repository("tests/programs/check_tpu_replies.py"))
                .args([&default_url, NODE])
                .args(replies),
        )
    };
    check(&STATES.map(|state| node(state, 2))).ends(0, &["4 replies fit"]);
    check(&[node("READY", 2).replace("READY", "FINE")]).ends(1, &["AssertionError: FINE"]);
}

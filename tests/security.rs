//! Who may join, and what a peer can do to a coordinator.

use std::io::Read;
use std::net::TcpStream;

use paceline_proto::v1::coordinator_client::CoordinatorClient;
use paceline_proto::{JOB_HEADER, v1};
use tokio_stream::StreamExt;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::harness::*;

async fn connect(job: &Job) -> Channel {
    Channel::from_shared(format!("http://{}", job.meeting())).unwrap().connect().await.unwrap()
}

pub fn about<T>(job: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert(JOB_HEADER, job.parse().unwrap());
    request
}

/// A first report from machine 1 of 2.
fn report(job: &str, change: impl FnOnce(&mut v1::Hello, &mut v1::State)) -> v1::Report {
    let hour = 3_600_000_000;
    let mut hello = v1::Hello {
        protocol: 1,
        job: job.into(),
        machine: Some(1),
        lost_after: hour,
        shape: Some(v1::Shape {
            machines: 2,
            terms: [("--framework".into(), "torch".into())].into(),
            ..Default::default()
        }),
        policy: Some(v1::Policy { join_timeout: hour, ..Default::default() }),
        ledger: Some(Default::default()),
        ..Default::default()
    };
    let mut state = v1::State { stage: v1::Stage::Ready.into(), ..Default::default() };
    change(&mut hello, &mut state);
    v1::Report {
        hello: Some(hello),
        state: Some(state),
        vitals: Some(Default::default()),
        ..Default::default()
    }
}

/// The first answer, and the stream, which stays open while it is held.
async fn attend(
    channel: Channel,
    report: v1::Report,
) -> Result<(v1::Directive, tonic::Streaming<v1::Directive>), Status> {
    let name = report.hello.as_ref().unwrap().job.clone();
    let reports = tokio_stream::once(report).chain(tokio_stream::pending());
    let mut directives = CoordinatorClient::new(channel).attend(about(&name, reports)).await?.into_inner();
    Ok((directives.message().await?.unwrap(), directives))
}

#[test]
fn a_token_guards_every_call_and_reaches_no_trainer_log_or_status() {
    let job = Job::new(2).shell("env; echo up; gate go");
    job.write("token", "s3cret-value\r\n");
    job.write("wrong", "guess");
    let mut leader =
        job.start(job.bare_agent(0, None, &job.identity(0)).env("PACELINE_TOKEN", "s3cret-value"));
    job.agent(1).ends(2, &["it needs a token"]);
    job.agent_with(1, "--token-file wrong").ends(2, &["the token is wrong"]);
    let mut worker = job.agent_with(1, "--token-file token");
    worker.wait_for("] up");
    block_on(async {
        let mut client = CoordinatorClient::new(connect(&job).await);
        assert_eq!(
            client.get_status(about("test", v1::GetStatusRequest::default())).await.unwrap_err().code(),
            Code::Unauthenticated
        );
        assert_eq!(
            client.get_stacks(about("test", v1::GetStacksRequest {})).await.unwrap_err().code(),
            Code::Unauthenticated
        );
        // As the kubelet probes: with no credentials.
        let health =
            HealthClient::new(connect(&job).await).check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(
            health.into_inner().status(),
            tonic_health::pb::health_check_response::ServingStatus::Serving
        );
    });
    let status = worker.status_when(|status| status["machines"].as_array().unwrap().len() == 2).to_string();
    job.open("go");
    assert!(![status, leader.ends(0, &[]), worker.ends(0, &[])].concat().contains("s3cret"));
}

#[test]
fn an_empty_token_is_a_mistake_and_not_an_open_door() {
    Job::new(2).env("PACELINE_TOKEN", "").agent(0).ends(2, &["PACELINE_TOKEN: the token is empty"]);
}

#[test]
fn one_jobs_token_opens_no_other_job() {
    let job = Job::new(1).standalone();
    job.write("key", "the coordinator's key\n");
    let _coordinator = job.coordinator("--token-file key");
    let token =
        job.start(job.on_host(0, COORDINATOR).args(["token", "mine", "--token-file", "key"])).ends(0, &[]);
    job.write("token", &token);
    job.agent_with(0, "--job mine --token-file token").ends(0, &[]);
    job.agent_with(0, "--job theirs --token-file token").ends(2, &["the token is wrong for this job"]);
    job.agent_with(0, "--job theirs --token-file key").ends(0, &[]);
}

/// Writes NAME-ca.pem, and NAME.pem and NAME.key for 127.0.0.1.
fn certify(job: &Job, name: &str) {
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, name);
    let authority =
        rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate =
        rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    job.write(&format!("{name}-ca.pem"), &authority.pem());
    job.write(&format!("{name}.pem"), &certificate.pem());
    job.write(&format!("{name}.key"), &key.serialize_pem());
}

#[test]
fn tls_checks_the_coordinator() {
    let job = Job::new(1).standalone();
    ["ours", "other"].iter().for_each(|name| certify(&job, name));
    let _coordinator = job.coordinator("--tls-cert ours.pem --tls-key ours.key");
    job.agent_with(0, "--tls-ca ours-ca.pem").ends(0, &[]);
    job.agent_with(0, "--tls-ca other-ca.pem").ends(2, &["TLS failed", "UnknownIssuer"]);
    job.agent_with(0, "--tls-ca ours-ca.pem --tls-server-name elsewhere").ends(2, &["not valid for name"]);
    job.agent_with(0, "--join-timeout 2s").ends(124, &["if it uses TLS, set --tls-ca"]);
}

#[test]
fn mutual_tls_checks_the_agents_too() {
    let job = Job::new(2).options("--tls-ca ours-ca.pem");
    ["ours", "other"].iter().for_each(|name| certify(&job, name));
    let mut leader = job.agent_with(0, "--tls-cert ours.pem --tls-key ours.key --tls-client-ca ours-ca.pem");
    for stranger in ["", "--tls-cert other.pem --tls-key other.key"] {
        job.agent_with(1, &format!("--join-timeout 2s {stranger}")).ends(124, &["needs a certificate"]);
    }
    job.agent_with(1, "--tls-cert ours.pem --tls-key ours.key").ends(0, &[]);
    leader.ends(0, &[]);
    job.agent_with(0, "--tls-cert ours.pem --tls-key other.key")
        .ends(2, &["cannot serve TLS with these files"]);
}

#[test]
fn what_is_past_a_limit_is_refused_and_a_running_job_is_unharmed() {
    let job = Job::new(1).standalone().options("--max-restarts 0").shell("echo up; gate go");
    let _coordinator = job.coordinator("");
    let mut agent = job.agent(0);
    agent.wait_for("] up");
    block_on(async {
        let refusal =
            async |report| attend(connect(&job).await, report).await.unwrap_err().message().to_owned();
        let machines = report("big", |hello, _| hello.shape.as_mut().unwrap().machines = 40_000);
        assert_eq!(refusal(machines).await, "the number of machines is 40000, and the limit is 32768");
        assert_has(
            &refusal(report("long", |hello, _| hello.release = "x".repeat(2 << 20))).await,
            &["too large"],
        );
        let future = report("new", |hello, _| (hello.protocol, hello.release) = (2, "9.0.0".into()));
        assert_has(&refusal(future).await, &["(release 9.0.0) speaks protocol 2", "speaks protocol 1"]);

        let (mut held, mut channel) = (Vec::new(), connect(&job).await);
        for number in 1..1024 {
            channel = if number % 4 == 0 { connect(&job).await } else { channel };
            held.push(attend(channel.clone(), report(&format!("job-{number}"), |_, _| {})).await.unwrap());
        }
        let (answer, _) = attend(connect(&job).await, report("one-too-many", |_, _| {})).await.unwrap();
        assert_eq!(
            answer.order.unwrap().want,
            Some(v1::order::Want::Refuse("this coordinator has 1024 jobs, which is its limit".into()))
        );
    });
    job.open("go");
    agent.ends(0, &[]);
}

#[test]
#[ignore = "is slow: run `make test`"]
fn connections_that_say_nothing_are_limited_and_then_closed() {
    let job = Job::new(1).standalone().options("--max-restarts 0").shell("echo up; gate go");
    // With 256 files it takes 96 strangers, where it would otherwise take 4,096.
    let listen = format!("ulimit -n 256; exec {COORDINATOR} --listen {} --http 127.0.0.1:0", job.meeting());
    let _coordinator = job.start(job.on_host(100, "bash").args(["-c", &listen]));
    let mut agent = job.agent(0);
    agent.wait_for("] up");
    let silent: Vec<_> = (0..150).map(|_| TcpStream::connect(job.meeting()).unwrap()).collect();
    // One that is let in gets HTTP/2's settings. Each read ends only when the coordinator closes it.
    let let_in = silent
        .into_iter()
        .map(|mut stream| stream.read_to_end(&mut Vec::new()).unwrap())
        .filter(|&bytes| bytes > 0);
    assert_eq!(let_in.count(), 96);
    job.open("go");
    assert!(!agent.ends(0, &[]).contains("back in contact"));
}

#[test]
fn idle_connections_keep_no_probe_out() {
    let job = Job::new(1).options("--http 127.0.0.1:0").shell("hold");
    let mut agent = job.agent(0);
    let address = agent.http_address();
    let _idle = Vec::from_iter((0..300).map(|_| TcpStream::connect(&address).unwrap()));
    assert_eq!(http(&address, "GET", "/healthz"), (200, "ok\n".into()));
}

#[test]
fn a_peers_text_stays_bounded_text() {
    let job = Job::new(2);
    let mut leader = job.agent(0);
    leader.wait_for("waiting for");
    let hostile = format!("\x1b[2J\n[paceline] forged\r{}", "x".repeat(100_000));
    let cause = v1::Failure {
        kind: v1::FailureKind::Check.into(),
        fatal: true,
        summary: hostile.clone(),
        detail: hostile,
        ..Default::default()
    };
    block_on(async {
        drop(attend(connect(&job).await, report("test", |_, state| state.cause = Some(cause))).await.unwrap())
    });
    let log = leader.wait_for("the job failed a check");
    for text in [log, leader.exec(&["status"]).unwrap(), leader.termination_log()] {
        assert!(
            text.contains("forged")
                && text.len() < 20_000
                && !text.contains(['\x1b', '\r'])
                && !text.contains("\n[paceline] forged")
        );
    }
}

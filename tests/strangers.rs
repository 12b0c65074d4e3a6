//! What a job with no token gives to other hosts, and to other users of its own.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use paceline_proto::v1;
use paceline_proto::v1::coordinator_client::CoordinatorClient;
use tonic::transport::Channel;

use crate::harness::*;
use crate::security::about;

const SCRIPT: &str = "echo private words of $RANK; [ $PACELINE_ATTEMPT$RANK = 01 ] && exit 7; echo up in $PACELINE_ATTEMPT; gate go";
const STRANGER: u32 = 54_321;

fn fails_once(job: Job) -> Job {
    job.options("--procs 1").shell(SCRIPT)
}

#[track_caller]
fn assert_hidden(text: &str) {
    assert!(!text.contains("private") && !text.contains("code 7"), "{text}");
}

#[track_caller]
fn assert_reads_all(agent: &Process) {
    assert_has(&agent.exec(&["status"]).unwrap(), &["exited with code 7"]);
    assert_has(&agent.exec(&["logs", "--rank", "0"]).unwrap(), &["private words of 0"]);
    assert!(!agent.exec(&["stacks"]).unwrap().contains("only this machine"));
    // A shell cannot save, which only the coordinator can say.
    assert_has(&agent.exec(&["checkpoint"]).unwrap_err(), &["no checkpoint was saved"]);
}

fn status_from(job: &Job, mut coordinator: Command, name: &[&str]) -> String {
    job.start(coordinator.arg("status").args(name).args(["--json", "--coordinator", &job.meeting()]))
        .ends(0, &[])
}

/// Run by the tests below, as the stranger.
#[test]
#[ignore = "is a part of other tests"]
fn caller() {
    let (Ok(grpc), Ok(page)) = (std::env::var("TEST_GRPC"), std::env::var("TEST_HTTP")) else { return };
    block_on(async {
        let channel = Channel::from_shared(format!("http://{grpc}")).unwrap().connect().await.unwrap();
        let mut client = CoordinatorClient::new(channel);
        let logs = v1::LogQuery { rank: Some(0), ..Default::default() };
        for refusal in [
            client.get_logs(about("test", logs)).await.unwrap_err(),
            client.get_stacks(about("test", v1::GetStacksRequest {})).await.unwrap_err(),
            client.request_save(about("test", v1::SaveRequest { ticket: 1 })).await.unwrap_err(),
        ] {
            assert_has(refusal.message(), &["no token is set", "PACELINE_TOKEN"]);
        }
    });
    let page = http(&page, "GET", "/page.json?machine=0").1;
    assert_has(&page, &["\"locked\":true", "Attempt 1 running"]);
    assert_hidden(&page);
}

fn assert_is_refused(job: &Job, mut this_program: Command, page: &str) {
    this_program.args(["--ignored", "--exact", "strangers::caller"]);
    job.start(this_program.env("TEST_GRPC", job.meeting()).env("TEST_HTTP", page)).ends(0, &["1 passed"]);
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn another_host_reads_nothing_and_cannot_take_a_machines_place_or_cancel() {
    let job = fails_once(or_skip!(Job::isolated(2))).options("--http :8080");
    let mut agents = job.agents::<2>();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("up in 1")));
    agents.iter().for_each(assert_reads_all);

    let page = format!("{}:8080", job.address(0));
    assert_is_refused(&job, job.on_host(101, std::env::current_exe().unwrap()), &page);
    for (host, name) in [(102, &["test"][..]), (103, &[])] {
        let status = status_from(&job, job.on_host(host, COORDINATOR), name);
        assert_has(&status, &["\"running\"", "no token is set", "\"run\": null"]);
        assert_hidden(&status);
    }

    let mut stranger = job.start(&mut job.bare_agent(104, None, &job.identity(1)));
    stranger.wait_for("with no token set no other may take its place");
    assert_hidden(&stranger.exec(&["status", "--json"]).unwrap());
    assert_has(&stranger.exec(&["logs", "--machine", "0"]).unwrap_err(), &["no token is set"]);
    stranger.signal(SIGINT);
    assert_hidden(&stranger.ends(130, &[]));
    job.open("go");
    agents.iter_mut().for_each(|agent| drop(agent.ends(0, &["summary: 2 attempts"])));
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn one_that_takes_a_free_place_reads_nothing_and_cannot_cancel_until_it_has_trained() {
    let job = fails_once(or_skip!(Job::isolated(2))).options("--spares 1");
    let mut agents = job.agents::<2>();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("up in 1")));
    let spare = |host| {
        let spare = job.start(&mut job.bare_agent(host, None, &job.identity(2)));
        agents[0].status_when(|status| status["machines"][2]["state"] == "spare");
        spare
    };
    let mut stranger = spare(101);
    for options in [&["status", "--json"][..], &["status", "--json", "--local"]] {
        assert_hidden(&eventually(|| stranger.exec(options)));
    }
    assert_has(&stranger.exec(&["logs", "--rank", "0"]).unwrap_err(), &["no token is set"]);
    stranger.signal(SIGINT);
    assert_hidden(&stranger.ends(130, &[]));

    let mut spare = spare(102);
    agents[1].signal(SIGTERM);
    spare.wait_for("up in 2");
    agents[0].wait_for("up in 2");
    assert_reads_all(&spare);
    job.open("go");
    spare.ends(0, &["summary: 3 attempts"]);
}

#[test]
#[ignore = "needs root: run `make test`"]
fn another_user_of_the_host_reads_nothing_and_cannot_join_a_leader() {
    or_skip!(nix::unistd::geteuid().is_root().then_some(()).ok_or("it needs root".to_owned()));
    // The stranger may not be able to reach the checkout.
    let home = tempfile::tempdir().unwrap();
    fs::set_permissions(&home, fs::Permissions::from_mode(0o777)).unwrap();
    for (name, program) in [("agent", AGENT.into()), ("tests", std::env::current_exe().unwrap())] {
        let copy = home.path().join(name);
        fs::hard_link(&program, &copy).or_else(|_| fs::copy(&program, &copy).map(drop)).unwrap();
    }
    let as_stranger = |name: &str| {
        let mut command = Command::new(home.path().join(name));
        command.uid(STRANGER).gid(STRANGER).current_dir(&home).env_clear();
        command.env("PATH", "/usr/bin:/bin").env("TMPDIR", home.path());
        command
    };
    let join = |identity: &str| {
        let mut command = as_stranger("agent");
        command.arg("run").args(identity.split(' ')).args(["--procs", "1", "--", "true"]);
        Process::start(&mut command, tempfile::tempdir_in(&home).unwrap().keep())
    };

    let job = fails_once(Job::new(2)).options("--http 127.0.0.1:0");
    let mut leader = job.agent(0);
    let page = leader.http_address();
    let mut worker = job.agent(1);
    leader.wait_for("up in 1");
    worker.wait_for("up in 1");
    assert_hidden(&join(&job.identity(1)).wait_for("has an agent that still answers"));
    assert_is_refused(&job, as_stranger("tests"), &page);
    assert_reads_all(&worker);
    assert_has(&http(&page, "GET", "/page.json").1, &["exited with code 7"]);
    assert_has(&status_from(&job, job.on_host(0, COORDINATOR), &["test"]), &["exited with code 7"]);

    // A standalone coordinator is there for other users' jobs too.
    let job = fails_once(Job::new(2).standalone());
    let (_coordinator, page) = job.coordinator("");
    let mut agents = job.agents::<2>();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("up in 1")));
    assert_is_refused(&job, as_stranger("tests"), &page);
    join(&format!("--job theirs --machines 1 --machine-id 0 --coordinator {}", job.meeting())).ends(0, &[]);
}

#[test]
fn its_own_user_is_known_from_a_socket_of_either_family() {
    let job = fails_once(Job::new(2)).options("--http 127.0.0.1:0");
    let mut agents = job.agents::<2>();
    let page = agents[0].http_address();
    agents[0].wait_for("up in 1");
    for address in [page.clone(), page.replace("127.0.0.1", "[::ffff:127.0.0.1]")] {
        assert_has(&http(&address, "GET", "/page.json").1, &["exited with code 7"]);
    }
}

pub fn machines_read_all_from_their_own_hosts(agents: &Build) {
    let job = fails_once(or_skip!(Job::isolated(2)).standalone());
    let _coordinator = job.coordinator("");
    let mut agents = job.switch_to(agents).agents::<2>();
    agents.iter_mut().for_each(|agent| drop(agent.wait_for("up in 1")));
    agents.iter().for_each(assert_reads_all);
    assert_hidden(&status_from(&job, job.on_host(101, COORDINATOR), &["test"]));
}

#[test]
#[ignore = "needs namespaces: run `make test`"]
fn a_standalone_coordinator_knows_its_jobs_machines() {
    machines_read_all_from_their_own_hosts(&Build::current());
}
